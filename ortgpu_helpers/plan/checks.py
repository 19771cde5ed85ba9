"""Checks a call's arguments. What follows from shapes is cached; addresses are checked each time."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .axes import contiguous_strides
from .launch import Pointers

Addresses: TypeAlias = "Sequence[int] | NDArray[np.uint64]"

MAX_RANK = 32
MAX_BYTES = 1 << 40
_ADDRESS_LIMIT = 1 << 63
_FEW = 24  # up to this many addresses, a Python loop is quicker than NumPy


class Source(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Transposition:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axes: tuple[int, ...]
    itemsize: int
    nbytes: int
    bounds: tuple[int, int]  # of the source's bytes, from its address


@dataclass(frozen=True, eq=False)
class Concatenation:
    shape: tuple[int, ...]  # of the output
    axis: int
    itemsize: int
    nbytes: int
    inputs: int
    kept: list[int]  # the inputs that are not empty
    sources: list[Source]  # their layouts
    bounds: NDArray[np.int64]  # and their bounds, [low or high, input]


def transpose(
    src: int, dst: int, shape: Any, axes: Any, itemsize: int, src_strides: Any
) -> tuple[Transposition, Pointers, int]:
    """The checked job, its source and its output."""
    try:
        job = _transposition(shape, axes, itemsize, src_strides)
    except TypeError:  # Lists cannot be a key. A wrong type raises again, below.
        job = _transposition(
            _integers("shape", shape),
            None if axes is None else _integers("axes", axes),
            _integer("itemsize", itemsize),
            None if src_strides is None else _integers("src_strides", src_strides),
        )
    src, dst = _address("src", src), _output(dst, job.nbytes)
    if job.nbytes:
        _apart("src", src, *job.bounds, dst, job.nbytes)
    return job, array("Q", (src,)), dst


def concatenate(
    srcs: Addresses, dst: int, shapes: Any, axis: int, itemsize: int, src_strides: Any
) -> tuple[Concatenation, Pointers, int, int]:
    """The checked job, its sources that are not empty, its output, and the sources' alignment."""
    strides = None if src_strides is None else _tuples("src_strides", src_strides)
    axis, itemsize = _integer("axis", axis), _integer("itemsize", itemsize)
    job = _concatenation(_tuples("shapes", shapes), axis, itemsize, strides)
    pointers, dst = _pointers(srcs), _output(dst, job.nbytes)
    if len(pointers) != job.inputs:
        raise ValueError(f"srcs has {len(pointers)} addresses, but shapes has {job.inputs} shapes")
    if len(job.kept) < job.inputs:
        pointers = np.asarray(pointers)[job.kept]
    return job, pointers, dst, _all_apart(pointers, job.kept, *job.bounds, dst, job.nbytes)


def stack(srcs: Addresses, dst: int, nbytes: int) -> tuple[Pointers, int, int, int]:
    """The checked sources, output and size, and the least alignment of them all."""
    pointers, nbytes = _pointers(srcs), _integer("nbytes", nbytes)
    if nbytes < 0:
        raise ValueError(f"nbytes must not be negative, but it is {nbytes}")
    total = _limited(nbytes * len(pointers))
    dst = _output(dst, total)
    if not total:
        return pointers, dst, 0, 1
    least = _all_apart(pointers, range(len(pointers)), 0, nbytes, dst, total)
    return pointers, dst, nbytes, alignment(least | dst)


def alignment(address: int) -> int:
    """As far as any plan cares: up to a sector."""
    return (address | 32) & -(address | 32)


@lru_cache(maxsize=1024)
def _transposition(shape: Any, axes: Any, itemsize: Any, strides: Any) -> Transposition:
    itemsize = _itemsize(itemsize)
    source = _source("shape", shape, "src_strides", strides, itemsize)
    rank = len(source.shape)
    given = tuple(reversed(range(rank))) if axes is None else _integers("axes", axes)
    order = tuple(axis + rank if axis < 0 else axis for axis in given)
    if sorted(order) != list(range(rank)):
        raise ValueError(
            f"axes {given} is not a permutation of the {rank} axes of shape {source.shape}"
        )
    nbytes = _limited(itemsize * prod(source.shape))
    return Transposition(*source, order, itemsize, nbytes, _bounds(source, itemsize))


@lru_cache(maxsize=256)
def _concatenation(
    shapes: tuple[Any, ...], axis: int, itemsize: int, strides: tuple[Any, ...] | None
) -> Concatenation:
    itemsize = _itemsize(itemsize)
    if not shapes:
        raise ValueError("shapes is empty: there must be at least one input to concatenate")
    if strides is not None and len(strides) != len(shapes):
        raise ValueError(f"src_strides has {len(strides)} entries, but shapes has {len(shapes)}")
    first = _integers("shapes[0]", shapes[0])
    if not -len(first) <= axis < len(first):
        raise ValueError(f"axis {axis} is out of range for inputs of shape {first}")
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    layouts = list(zip(shapes, strides or [None] * len(shapes), strict=True))
    known: dict[Any, Source] = {}
    for i, layout in enumerate(layouts):
        if layout in known:
            continue
        source = _source(f"shapes[{i}]", layout[0], f"src_strides[{i}]", layout[1], itemsize)
        shape = source.shape
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"input {i} has shape {shape} but input 0 has {first}. "
                f"With axis={axis}, all other sizes must match."
            )
        known[layout] = source
    sources = [known[layout] for layout in layouts]
    shape = (*before, sum(source.shape[axis] for source in sources), *after)
    nbytes = _limited(itemsize * prod(shape))
    kept = [i for i, source in enumerate(sources) if nbytes and source.shape[axis]]
    sources = [sources[i] for i in kept]
    bounds = {source: _bounds(source, itemsize) for source in set(sources)}
    table = np.array([bounds[source] for source in sources], np.int64).reshape(-1, 2).T
    return Concatenation(shape, axis, itemsize, nbytes, len(shapes), kept, sources, table)


def _source(name: str, shape: Any, strides_name: str, strides: Any, itemsize: int) -> Source:
    shape = _integers(name, shape)
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name} has {len(shape)} axes, but the limit is {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise ValueError(f"{name} {shape} has a negative size")
    if strides is None:
        return Source(shape, contiguous_strides(shape, itemsize))
    strides = _integers(strides_name, strides)
    if len(strides) != len(shape):
        raise ValueError(f"{strides_name} {strides} does not match {name} {shape}")
    low, high = _bounds(Source(shape, strides), itemsize)
    if high - low > MAX_BYTES and prod(shape):
        raise ValueError(
            f"{strides_name} {strides} spread {name} {shape} over {high - low:,} bytes, "
            f"but the limit is {MAX_BYTES:,}"
        )
    return Source(shape, strides)


def _bounds(source: Source, itemsize: int) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(*source, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def _limited(nbytes: int) -> int:
    if nbytes > MAX_BYTES:
        raise ValueError(f"the output would have {nbytes:,} bytes, but the limit is {MAX_BYTES:,}")
    return nbytes


def _itemsize(itemsize: Any) -> int:
    if (size := _integer("itemsize", itemsize)) < 1:
        raise ValueError(f"itemsize must be at least 1, not {size}")
    return size


def _integer(name: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}") from None


def _tuples(name: str, values: Any) -> tuple[Any, ...]:
    """As a key. None stands for the strides of a contiguous input."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence with an entry for each input, not {values!r}")
    key = tuple(values)
    try:
        hash(key)
    except TypeError:
        return tuple(v if v is None else _integers(f"{name}[{i}]", v) for i, v in enumerate(key))
    return key


def _address(name: str, value: Any) -> int:
    address = value if type(value) is int else _integer(name, value)
    if not 0 <= address < _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {address:#x}, which is not an address")
    return address


def _output(dst: Any, nbytes: int) -> int:
    address = _address("dst", dst)
    if nbytes and not address:
        raise ValueError(f"dst is a null pointer, but {nbytes:,} bytes are to be written")
    return address


def _pointers(srcs: Any) -> Pointers:
    if isinstance(srcs, np.ndarray):
        if srcs.ndim != 1 or srcs.dtype.kind not in "iu":
            raise TypeError(f"srcs must be a vector of addresses, not {srcs.dtype} {srcs.shape}")
        return np.ascontiguousarray(srcs, np.uint64)
    if isinstance(srcs, str | bytes | bytearray) or not hasattr(srcs, "__len__"):
        raise TypeError(f"srcs must be a sequence of addresses, not {srcs!r}")
    try:
        return array("Q", srcs)
    except (TypeError, OverflowError):  # Find the one to blame.
        return array("Q", [_address(f"srcs[{i}]", src) for i, src in enumerate(srcs)])


def _apart(name: str, src: int, low: int, high: int, dst: int, nbytes: int) -> None:
    if not src:
        raise ValueError(f"{name} is a null pointer, but that input is not empty")
    if src + low <= 0 or src + high > _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {src:#x}, so its bytes {low:,} to {high:,} have no address")
    if src + low < dst + nbytes and dst < src + high:
        raise ValueError(
            f"dst ({dst:#x} to {dst + nbytes:#x}) overlaps {name} ({src + low:#x} to "
            f"{src + high:#x}). The output must be separate memory."
        )


def _all_apart(
    pointers: Pointers, numbers: Sequence[int], low: Any, high: Any, dst: int, nbytes: int
) -> int:
    """Check each source, and give their least alignment. The bounds are scalars or vectors."""
    end, bits, suspect = dst + nbytes, 0, False
    if len(pointers) <= _FEW:
        count = len(pointers)
        bounds = (
            ([low] * count, [high] * count) if type(low) is int else (low.tolist(), high.tolist())
        )
        for src, start, stop in zip(pointers.tolist(), *bounds, strict=True):
            bits |= src
            suspect |= src + start <= 0 or (src + start < end and dst < src + stop)
    else:
        signed = np.frombuffer(pointers, np.int64)
        bits, starts = int(np.bitwise_or.reduce(signed)), signed + low
        suspect = starts.min() <= 0 or bool(((starts < end) & (signed + high > dst)).any())
    if suspect or not 0 <= bits < _ADDRESS_LIMIT:
        lows, highs = (np.broadcast_to(bound, len(pointers)).tolist() for bound in (low, high))
        for i, *source in zip(numbers, pointers.tolist(), lows, highs, strict=True):
            _apart(f"srcs[{i}]", source[0], source[1], source[2], dst, nbytes)
    return alignment(bits)
