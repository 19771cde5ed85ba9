"""Checks a call's arguments. What follows from shapes is cached apart from the addresses."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...device.views import contiguous_strides
from .launch import Pointers

Addresses: TypeAlias = "Sequence[int] | NDArray[np.uint64]"

MAX_RANK = 32
MAX_BYTES = 1 << 40
_ADDRESS_LIMIT = 1 << 63
_REMEMBERED = 512  # up to this many addresses of a stack are a key
_FEW = 24  # up to this many addresses, a Python loop is quicker than NumPy


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# Where sources' bytes lie, from their addresses: the lowest start, the highest end, and each
# one's own start and end.
Bounds: TypeAlias = tuple[int, int, ArrayLike]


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
    sources: list[Layout]  # their layouts
    bounds: Bounds


def transposition(shape: Any, axes: Any, itemsize: int, src_strides: Any) -> Transposition:
    try:
        return _transposition(shape, axes, itemsize, src_strides)
    except TypeError:  # Lists cannot be a key. A wrong type raises again, below.
        return _transposition(
            _integers("shape", shape),
            None if axes is None else _integers("axes", axes),
            _integer("itemsize", itemsize),
            None if src_strides is None else _integers("src_strides", src_strides),
        )


def concatenation(shapes: Any, axis: int, itemsize: int, src_strides: Any) -> Concatenation:
    try:
        strides = None if src_strides is None else tuple(src_strides)
        return _concatenation(tuple(shapes), axis, itemsize, strides)
    except TypeError:  # as in `transposition`
        strides = None if src_strides is None else _tuples("src_strides", src_strides)
        axis, itemsize = _integer("axis", axis), _integer("itemsize", itemsize)
        return _concatenation(_tuples("shapes", shapes), axis, itemsize, strides)


def transpose(
    src: int, dst: int, shape: Any, axes: Any, itemsize: int, src_strides: Any
) -> tuple[Transposition, Pointers, int]:
    """The checked job, its source and its output."""
    job = transposition(shape, axes, itemsize, src_strides)
    src, dst = _address("src", src), _output(dst, job.nbytes)
    if job.nbytes:
        _apart("src", src, *job.bounds, dst, job.nbytes)
    return job, array("Q", (src,)), dst


def concatenate(
    srcs: Addresses, dst: int, shapes: Any, axis: int, itemsize: int, src_strides: Any
) -> tuple[Concatenation, Pointers, int, int]:
    """The checked job, its sources that are not empty, its output, and the sources' alignment."""
    job = concatenation(shapes, axis, itemsize, src_strides)
    return job, *concatenated(job, srcs, dst)


def concatenated(job: Concatenation, srcs: Addresses, dst: int) -> tuple[Pointers, int, int]:
    pointers, dst = _pointers(srcs), _output(dst, job.nbytes)
    if len(pointers) != job.inputs:
        raise ValueError(f"srcs has {len(pointers)} addresses, but shapes has {job.inputs} shapes")
    if len(job.kept) < job.inputs:
        pointers = np.asarray(pointers)[job.kept]
    return pointers, dst, _all_apart(pointers, job.kept, job.bounds, dst, job.nbytes)


def stack(srcs: Addresses, dst: int, nbytes: int) -> tuple[Pointers, int, int, int]:
    """The checked sources, output and size, and the least alignment of them all."""
    pointers, nbytes = _pointers(srcs), _integer("nbytes", nbytes)
    if nbytes < 0:
        raise ValueError(f"nbytes must not be negative, but it is {nbytes}")
    total = _limited(nbytes * len(pointers))
    dst = _output(dst, total)
    if not total:
        return pointers, dst, 0, 1
    if _FEW < len(pointers) <= _REMEMBERED:
        return pointers, dst, nbytes, _stack_seen(pointers.tobytes(), dst, nbytes)
    return pointers, dst, nbytes, _stack_apart(pointers, dst, nbytes)


def _stack_apart(pointers: Pointers, dst: int, nbytes: int) -> int:
    count, bounds = len(pointers), (0, nbytes, (0, nbytes))
    return alignment(dst | _all_apart(pointers, range(count), bounds, dst, count * nbytes))


@lru_cache(maxsize=64)
def _stack_seen(table: bytes, dst: int, nbytes: int) -> int:
    """A memory pool gives each run the same addresses, and a look-up is quicker than NumPy."""
    return _stack_apart(array("Q", table), dst, nbytes)


def alignment(address: int) -> int:
    """As far as any plan cares: up to a sector."""
    return address & -address & 31 or 32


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
    return Transposition(*source, order, itemsize, nbytes, bounds_of(source, itemsize))


@lru_cache(maxsize=256)
def _concatenation(
    shapes: tuple[Any, ...], axis: int, itemsize: int, strides: tuple[Any, ...] | None
) -> Concatenation:
    itemsize, axis = _itemsize(itemsize), _integer("axis", axis)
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
    known: dict[Any, Layout] = {}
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
    bounds = {source: bounds_of(source, itemsize) for source in set(sources)}
    lows, highs = zip((0, 0), *bounds.values(), strict=True)
    every = min(lows), max(highs), np.array([bounds[source] for source in sources], np.int64)
    return Concatenation(shape, axis, itemsize, nbytes, len(shapes), kept, sources, every)


def _source(name: str, shape: Any, strides_name: str, strides: Any, itemsize: int) -> Layout:
    shape = _integers(name, shape)
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name} has {len(shape)} axes, but the limit is {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise ValueError(f"{name} {shape} has a negative size")
    if strides is None:
        return Layout(shape, contiguous_strides(shape, itemsize))
    strides = _integers(strides_name, strides)
    if len(strides) != len(shape):
        raise ValueError(f"{strides_name} {strides} does not match {name} {shape}")
    low, high = bounds_of(Layout(shape, strides), itemsize)
    if high - low > MAX_BYTES and prod(shape):
        raise ValueError(
            f"{strides_name} {strides} spread {name} {shape} over {high - low:,} bytes, "
            f"but the limit is {MAX_BYTES:,}"
        )
    return Layout(shape, strides)


def bounds_of(source: Layout, itemsize: int) -> tuple[int, int]:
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
    return tuple(v if v is None else _integers(f"{name}[{i}]", v) for i, v in enumerate(values))


def _address(name: str, value: Any) -> int:
    address = value if type(value) is int else _integer(name, value)
    if not 0 <= address < _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {address:#x}, which is not an address")
    return address


def _output(dst: Any, nbytes: int) -> int:
    if type(dst) is int and 0 < dst < _ADDRESS_LIMIT:
        return dst
    address = _address("dst", dst)
    if nbytes and not address:
        raise ValueError(f"dst is a null pointer, but {nbytes:,} bytes are to be written")
    return address


def _pointers(srcs: Any) -> Pointers:
    if isinstance(srcs, np.ndarray):
        if srcs.ndim != 1 or srcs.dtype.kind not in "iu":
            raise TypeError(f"srcs must be a vector of addresses, not {srcs.dtype} {srcs.shape}")
        return np.ascontiguousarray(srcs, np.uint64)
    if isinstance(srcs, (str, bytes, bytearray, set, dict)) or not hasattr(srcs, "__len__"):
        raise TypeError(f"srcs must be a sequence of addresses, not {srcs!r}")
    try:
        return array("Q", srcs)
    except (TypeError, OverflowError):  # Find the one to blame.
        return array("Q", [_address(f"srcs[{i}]", src) for i, src in enumerate(srcs)])


def _apart(name: str, src: int, low: int, high: int, dst: int, nbytes: int) -> None:
    if not src:
        raise ValueError(f"{name} is a null pointer, but that input is not empty")
    if src + low <= 0 or src >= _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {src:#x}, so its bytes {low:,} to {high:,} have no address")
    if src + low < dst + nbytes and dst < src + high:
        raise ValueError(
            f"dst ({dst:#x} to {dst + nbytes:#x}) overlaps {name} ({src + low:#x} to "
            f"{src + high:#x}). The output must be separate memory."
        )


def _all_apart(
    pointers: Pointers, numbers: Sequence[int], bounds: Bounds, dst: int, nbytes: int
) -> int:
    """Check each source, and give their least alignment."""
    # A first pass takes every source to be as large as the largest.
    low, high, each = bounds
    first, last = dst - high + 1, dst + nbytes - low - 1  # the addresses that would overlap
    if len(pointers) <= _FEW:
        bits, suspect = 0, False
        for src in pointers.tolist():
            bits |= src
            if first <= src <= last or src <= -low:
                suspect = True
    else:
        vector, first = np.frombuffer(pointers, np.uint64), max(first, 0)
        bits = int(np.bitwise_or.reduce(vector))
        above = vector - first  # This wraps round, so one comparison tests both ends.
        suspect = above.item(above.argmin()) <= last - first or vector.item(vector.argmin()) <= -low
    if suspect or bits >= _ADDRESS_LIMIT:
        own = np.broadcast_to(each, (len(pointers), 2))
        starts, ends = np.frombuffer(pointers, np.int64) + own.T
        for i in np.flatnonzero((starts <= 0) | (starts < dst + nbytes) & (ends > dst)).tolist():
            low, high = own[i].tolist()
            _apart(f"srcs[{numbers[i]}]", int(pointers[i]), low, high, dst, nbytes)
    return alignment(bits)
