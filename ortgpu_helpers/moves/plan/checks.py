"""Takes the arguments of a move as a user gave them, and gives them back validated.

A bad argument raises a TypeError or a ValueError that names it. The checks have two levels:

- `transposition` and `concatenation` check the shapes, and give a *job*. Jobs are cached, so the
  same shapes give the same object, and plans are cached by that object's identity.
- `transpose`, `concatenate` and `stack` check the addresses as well. They run in every GPU call,
  so they are written for speed, and return plain tuples.
"""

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
from .hardware import SECTOR_BYTES
from .launch import Pointers

Addresses: TypeAlias = "Sequence[int] | NDArray[np.uint64]"

MAX_RANK = 32
MAX_BYTES = 1 << 40  # For the output, and for the span of each source.
_ADDRESS_LIMIT = 1 << 63
_MAX_LOOPED_ADDRESSES = 24  # Up to this many, a Python loop checks them faster than NumPy does.
_MAX_CACHED_ADDRESSES = 512  # Up to this many, hashing a stack's addresses beats checking them.


class Layout(NamedTuple):
    """The shape of an array, and its strides in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


# Where the bytes of some sources lie, as offsets from each source's address. It holds the lowest
# start, the highest end, and the (start, end) of each source in an array that broadcasts to [n, 2].
Bounds: TypeAlias = tuple[int, int, ArrayLike]


@dataclass(frozen=True, eq=False)
class Transposition:
    """The job of a transpose. `shape` and `strides` are the source's."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axes: tuple[int, ...]
    """The permutation, with no negative entry."""
    itemsize: int
    nbytes: int
    bounds: tuple[int, int]
    """The start and end of the source's bytes, as offsets from its address."""


@dataclass(frozen=True, eq=False)
class Concatenation:
    """The job of a concatenate. `shape` and `nbytes` are the output's."""

    shape: tuple[int, ...]
    axis: int
    itemsize: int
    nbytes: int
    inputs: int
    """The number of inputs, including the empty ones."""
    nonempty: list[int]
    """The indices of the inputs that have items. `sources` and `bounds` describe only those."""
    sources: list[Layout]
    bounds: Bounds


def transposition(shape: Any, axes: Any, itemsize: int, src_strides: Any) -> Transposition:
    """Check the shape arguments of a transpose, and return its job."""
    try:
        return _cached_transposition(shape, axes, itemsize, src_strides)
    except TypeError:
        # A list cannot be a cache key, so convert to tuples. A truly wrong type raises again here.
        return _cached_transposition(
            _integers("shape", shape),
            None if axes is None else _integers("axes", axes),
            _integer("itemsize", itemsize),
            None if src_strides is None else _integers("src_strides", src_strides),
        )


def concatenation(shapes: Any, axis: int, itemsize: int, src_strides: Any) -> Concatenation:
    """Check the shape arguments of a concatenate, and return its job."""
    try:
        strides = None if src_strides is None else tuple(src_strides)
        return _cached_concatenation(tuple(shapes), axis, itemsize, strides)
    except TypeError:
        # A list cannot be a cache key, so convert to tuples. A truly wrong type raises again here.
        strides = None if src_strides is None else _nested_tuples("src_strides", src_strides)
        axis, itemsize = _integer("axis", axis), _integer("itemsize", itemsize)
        return _cached_concatenation(_nested_tuples("shapes", shapes), axis, itemsize, strides)


def transpose(
    src: int, dst: int, shape: Any, axes: Any, itemsize: int, src_strides: Any
) -> tuple[Transposition, Pointers, int]:
    """Check a transpose, and return its job, the source's address in an array, and `dst`."""
    job = transposition(shape, axes, itemsize, src_strides)
    src, dst = _address("src", src), _output_address(dst, job.nbytes)
    if job.nbytes:
        _check_source("src", src, *job.bounds, dst, job.nbytes)
    return job, array("Q", (src,)), dst


def concatenate(
    srcs: Addresses, dst: int, shapes: Any, axis: int, itemsize: int, src_strides: Any
) -> tuple[Concatenation, Pointers, int, int]:
    """Check a concatenate, and return its job followed by what `concatenate_addresses` returns."""
    job = concatenation(shapes, axis, itemsize, src_strides)
    return job, *concatenate_addresses(job, srcs, dst)


def concatenate_addresses(
    job: Concatenation, srcs: Addresses, dst: int
) -> tuple[Pointers, int, int]:
    """Check the addresses, and return the nonempty sources, `dst`, and the sources' alignment."""
    pointers, dst = _pointers(srcs), _output_address(dst, job.nbytes)
    if len(pointers) != job.inputs:
        raise ValueError(f"srcs has {len(pointers)} addresses, but shapes has {job.inputs} shapes")
    if len(job.nonempty) < job.inputs:
        pointers = np.asarray(pointers)[job.nonempty]
    return pointers, dst, _check_sources(pointers, job.nonempty, job.bounds, dst, job.nbytes)


def stack(srcs: Addresses, dst: int, nbytes: int) -> tuple[Pointers, int, int, int]:
    """Check a stack, and return its sources, `dst`, `nbytes`, and the alignment of all addresses.

    The returned `nbytes` is 0 if there is nothing to move.
    """
    pointers, nbytes = _pointers(srcs), _integer("nbytes", nbytes)
    if nbytes < 0:
        raise ValueError(f"nbytes must not be negative, but it is {nbytes}")
    total = _output_size(nbytes * len(pointers))
    dst = _output_address(dst, total)
    if not total:
        return pointers, dst, 0, 1
    if _MAX_LOOPED_ADDRESSES < len(pointers) <= _MAX_CACHED_ADDRESSES:
        return pointers, dst, nbytes, _check_stack_cached(pointers.tobytes(), dst, nbytes)
    return pointers, dst, nbytes, _check_stack(pointers, dst, nbytes)


def _check_stack(pointers: Pointers, dst: int, nbytes: int) -> int:
    """Check the sources of a stack, and return the alignment that they and the output share."""
    count = len(pointers)
    bounds = 0, nbytes, (0, nbytes)
    return alignment(dst | _check_sources(pointers, range(count), bounds, dst, count * nbytes))


@lru_cache(maxsize=64)
def _check_stack_cached(table: bytes, dst: int, nbytes: int) -> int:
    """Cache `_check_stack`, since a memory pool tends to give each run the same addresses."""
    return _check_stack(array("Q", table), dst, nbytes)


def alignment(address: int) -> int:
    """Return the largest power of two that divides an address, up to the size of a sector.

    No plan depends on a greater alignment. For the alignment that several addresses share, pass
    their bitwise OR.
    """
    bits = address | SECTOR_BYTES
    return bits & -bits


@lru_cache(maxsize=1024)
def _cached_transposition(shape: Any, axes: Any, itemsize: Any, strides: Any) -> Transposition:
    itemsize = _itemsize(itemsize)
    source = _layout("shape", shape, "src_strides", strides, itemsize)
    rank = len(source.shape)
    axes = tuple(reversed(range(rank))) if axes is None else _integers("axes", axes)
    order = tuple(axis + rank if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(
            f"axes {axes} is not a permutation of the {rank} axes of shape {source.shape}"
        )
    return Transposition(
        shape=source.shape,
        strides=source.strides,
        axes=order,
        itemsize=itemsize,
        nbytes=_output_size(itemsize * prod(source.shape)),
        bounds=bounds_of(source, itemsize),
    )


@lru_cache(maxsize=256)
def _cached_concatenation(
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

    layouts = _input_layouts(shapes, strides or [None] * len(shapes), first, axis, itemsize)
    shape = (*first[:axis], sum(layout.shape[axis] for layout in layouts), *first[axis + 1 :])
    nbytes = _output_size(itemsize * prod(shape))
    nonempty = [i for i, layout in enumerate(layouts) if nbytes and layout.shape[axis]]
    sources = [layouts[i] for i in nonempty]
    return Concatenation(
        shape=shape,
        axis=axis,
        itemsize=itemsize,
        nbytes=nbytes,
        inputs=len(shapes),
        nonempty=nonempty,
        sources=sources,
        bounds=_bounds_of_all(sources, itemsize),
    )


def _input_layouts(
    shapes: Sequence[Any], strides: Sequence[Any], first: tuple[int, ...], axis: int, itemsize: int
) -> list[Layout]:
    """Return each input's layout, after checking that its shape matches `first` off `axis`."""
    before, after = first[:axis], first[axis + 1 :]
    inputs = list(zip(shapes, strides, strict=True))
    checked: dict[Any, Layout] = {}  # Thousands of inputs often share a few layouts.
    for i, key in enumerate(inputs):
        if key in checked:
            continue
        input_shape, input_strides = key
        layout = _layout(f"shapes[{i}]", input_shape, f"src_strides[{i}]", input_strides, itemsize)
        shape = layout.shape
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"input {i} has shape {shape} but input 0 has {first}. "
                f"With axis={axis}, all other sizes must match."
            )
        checked[key] = layout
    return [checked[key] for key in inputs]


def _layout(name: str, shape: Any, strides_name: str, strides: Any, itemsize: int) -> Layout:
    """Check one source's shape and strides (None means contiguous). The names go in errors."""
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
    """Return the start and end of a nonempty array's bytes, as offsets from its address."""
    low, high = 0, itemsize
    for extent, stride in zip(source.shape, source.strides, strict=True):
        last_offset = (extent - 1) * stride
        if last_offset < 0:
            low += last_offset
        else:
            high += last_offset
    return low, high


def _bounds_of_all(sources: Sequence[Layout], itemsize: int) -> Bounds:
    by_layout = {source: bounds_of(source, itemsize) for source in set(sources)}
    lowest = min((low for low, _ in by_layout.values()), default=0)
    highest = max((high for _, high in by_layout.values()), default=0)
    return lowest, highest, np.array([by_layout[source] for source in sources], np.int64)


def _output_size(nbytes: int) -> int:
    if nbytes > MAX_BYTES:
        raise ValueError(f"the output would have {nbytes:,} bytes, but the limit is {MAX_BYTES:,}")
    return nbytes


def _itemsize(itemsize: Any) -> int:
    size = _integer("itemsize", itemsize)
    if size < 1:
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


def _nested_tuples(name: str, values: Any) -> tuple[Any, ...]:
    """Return the shapes or strides of all inputs as a cache key. An entry of None stays None."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence with an entry for each input, not {values!r}")
    return tuple(
        None if entry is None else _integers(f"{name}[{i}]", entry)
        for i, entry in enumerate(values)
    )


def _address(name: str, value: Any) -> int:
    address = value if type(value) is int else _integer(name, value)
    if not 0 <= address < _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {address:#x}, which is not an address")
    return address


def _output_address(dst: Any, nbytes: int) -> int:
    """Return `dst` as an int. It may be null only if the output is empty."""
    if type(dst) is int and 0 < dst < _ADDRESS_LIMIT:
        return dst
    address = _address("dst", dst)
    if nbytes and not address:
        raise ValueError(f"dst is a null pointer, but {nbytes:,} bytes are to be written")
    return address


def _pointers(srcs: Any) -> Pointers:
    """Return a sequence or a vector of addresses as contiguous 64-bit integers."""
    if isinstance(srcs, np.ndarray):
        if srcs.ndim != 1 or srcs.dtype.kind not in "iu":
            raise TypeError(f"srcs must be a vector of addresses, not {srcs.dtype} {srcs.shape}")
        return np.ascontiguousarray(srcs, np.uint64)
    if isinstance(srcs, (str, bytes, bytearray, set, dict)) or not hasattr(srcs, "__len__"):
        raise TypeError(f"srcs must be a sequence of addresses, not {srcs!r}")
    try:
        return array("Q", srcs)
    except (TypeError, OverflowError):  # Convert one at a time, so that the error names the entry.
        return array("Q", [_address(f"srcs[{i}]", src) for i, src in enumerate(srcs)])


def _check_source(name: str, src: int, low: int, high: int, dst: int, nbytes: int) -> None:
    """Raise unless the bytes from `src + low` to `src + high` exist and are outside the output."""
    if not src:
        raise ValueError(f"{name} is a null pointer, but that input is not empty")
    if src + low <= 0 or src >= _ADDRESS_LIMIT:
        raise ValueError(f"{name} is {src:#x}, so its bytes {low:,} to {high:,} have no address")
    if src + low < dst + nbytes and dst < src + high:
        raise ValueError(
            f"dst ({dst:#x} to {dst + nbytes:#x}) overlaps {name} ({src + low:#x} to "
            f"{src + high:#x}). The output must be separate memory."
        )


def _check_sources(
    pointers: Pointers, indices: Sequence[int], bounds: Bounds, dst: int, nbytes: int
) -> int:
    """Do `_check_source` for many sources quickly, and return the alignment that they share.

    A quick test takes every source to be as large as the largest. Only if that test finds a suspect
    is each source checked by its own bounds. `indices` gives their places in `srcs`, for errors.
    """
    low, high, per_source = bounds
    first, last = dst - high + 1, dst + nbytes - low - 1  # A source in this range might overlap.
    if len(pointers) <= _MAX_LOOPED_ADDRESSES:
        bits, suspect = 0, False
        for src in pointers.tolist():
            bits |= src
            if first <= src <= last or src <= -low:
                suspect = True
    else:
        vector = np.frombuffer(pointers, np.uint64)
        bits = int(np.bitwise_or.reduce(vector))
        first = max(first, 0)
        # The subtraction wraps round below `first`, so one comparison tests both ends of the range.
        # For short vectors, `item(argmin())` is quicker than `min()`.
        distances = vector - first
        may_overlap = distances.item(distances.argmin()) <= last - first
        suspect = may_overlap or vector.item(vector.argmin()) <= -low
    if suspect or bits >= _ADDRESS_LIMIT:
        _check_sources_exactly(pointers, indices, per_source, dst, nbytes)
    return alignment(bits)


def _check_sources_exactly(
    pointers: Pointers, indices: Sequence[int], per_source: ArrayLike, dst: int, nbytes: int
) -> None:
    bounds = np.broadcast_to(per_source, (len(pointers), 2))
    starts, ends = np.frombuffer(pointers, np.int64) + bounds.T
    overlaps = (starts < dst + nbytes) & (ends > dst)
    for i in np.flatnonzero((starts <= 0) | overlaps).tolist():
        low, high = bounds[i].tolist()
        _check_source(f"srcs[{indices[i]}]", int(pointers[i]), low, high, dst, nbytes)
