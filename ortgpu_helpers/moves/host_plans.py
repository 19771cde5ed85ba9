"""Takes a checked move, and gives the bytes of a `Plan` for native/moves/python.c.

A plan holds no address, so it is cached. It has one of two forms:

- If every input is a matrix of bytes, the plan lists groups, and C joins all inputs in one pass.
  A matrix has contiguous rows that are evenly spaced, and each is one input's part of a row of the
  output. A group is a run of consecutive inputs with the same matrix layout.
- Otherwise the plan lists each input's axes, and C moves the inputs one after another.
"""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import NamedTuple

from ..device.views import contiguous_strides
from .plan.axes import MoveAxis, simplify
from .plan.checks import Concatenation, Layout, Transposition, bounds_of


def _int64_fields(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


# These mirror the structs of the same names in python.c and moves.h, less their trailing arrays.
class _Plan(ctypes.Structure):
    _fields_ = _int64_fields("inputs", "bytes", "height", "group_count")


class _Group(ctypes.Structure):
    _fields_ = _int64_fields("count", "bytes", "pitch")


class _InputLayout(ctypes.Structure):
    _fields_ = _int64_fields("count", "low", "high", "dst_step", "rank")


class _Axis(ctypes.Structure):
    _fields_ = _int64_fields("extent", "src", "dst")


class _Input(NamedTuple):
    """How one input moves. The defaults describe an empty input."""

    bounds: tuple[int, int] = (0, 0)
    """The start and end of its bytes, as offsets from its address."""
    dst_step: int = 0
    """The bytes from its place in the output to that of the next input."""
    axes: Sequence[MoveAxis] = ()
    """The axes of its move, whose items are single bytes."""


_Runs = list[tuple[int, _Input]]  # Each entry is a number of consecutive inputs that move alike.


@lru_cache(maxsize=1024)
def transpose(job: Transposition) -> bytes:
    """Return the plan of a transpose."""
    if not job.nbytes:
        return _pack(0, [(1, _Input())])
    shape = [job.shape[axis] for axis in job.axes]
    src_strides = [job.strides[axis] for axis in job.axes]
    axes = _byte_axes(shape, src_strides, contiguous_strides(shape, job.itemsize), job.itemsize)
    return _pack(job.nbytes, [(1, _Input(job.bounds, job.nbytes, axes))])


@lru_cache(maxsize=256)
def concatenate(job: Concatenation) -> bytes:
    """Return the plan of a concatenate."""
    runs = _input_runs(job)
    groups = []
    for count, source in runs:
        if not source.dst_step:
            continue
        pitch = _matrix_pitch(source)
        if pitch is None:
            return _pack(job.nbytes, runs)
        groups.append(_Group(count=count, bytes=source.dst_step, pitch=pitch))
    return _pack(job.nbytes, runs, groups, height=prod(job.shape[: job.axis]))


@lru_cache(maxsize=1024)
def stack(count: int, nbytes: int) -> bytes:
    """Return the plan of a stack of `count` inputs of `nbytes` each. Both must be positive."""
    runs = [(count, _Input(bounds=(0, nbytes), dst_step=nbytes))]
    return _pack(count * nbytes, runs, [_Group(count=count, bytes=nbytes, pitch=0)], height=1)


def _input_runs(job: Concatenation) -> _Runs:
    """Return how the inputs of a concatenate move, including the empty ones."""
    dst_strides = contiguous_strides(job.shape, job.itemsize)
    by_layout: dict[Layout | None, _Input] = {None: _Input()}  # None stands for an empty input.
    for source in set(job.sources):
        by_layout[source] = _Input(
            bounds=bounds_of(source, job.itemsize),
            dst_step=source.shape[job.axis] * dst_strides[job.axis],
            axes=_byte_axes(source.shape, source.strides, dst_strides, job.itemsize),
        )
    layouts: list[Layout | None] = [None] * job.inputs
    for position, source in zip(job.nonempty, job.sources, strict=True):
        layouts[position] = source
    return [(len(list(run)), by_layout[layout]) for layout, run in groupby(layouts)]


def _byte_axes(
    shape: Sequence[int], src_strides: Sequence[int], dst_strides: Sequence[int], itemsize: int
) -> list[MoveAxis]:
    """Return the fewest axes that describe a move in single bytes."""
    axes, _ = simplify(map(MoveAxis, shape, src_strides, dst_strides), itemsize, alignment=1)
    return axes


def _matrix_pitch(source: _Input) -> int | None:
    """Return the distance between the rows of an input, or None if it is not a matrix."""
    inner = source.axes[0]
    if inner.src == inner.dst == 1:
        row_bytes, outer = inner.extent, source.axes[1:]
    else:
        row_bytes, outer = 1, source.axes
    if row_bytes != source.dst_step or len(outer) > 1:
        return None
    return outer[0].src if outer else 0


def _pack(nbytes: int, runs: _Runs, groups: Sequence[_Group] = (), height: int = 0) -> bytes:
    """Return the bytes of a plan. With `groups`, it is a join of matrices with `height` rows."""
    header = _Plan(
        inputs=sum(count for count, _ in runs),
        bytes=nbytes,
        height=height if groups else 0,
        group_count=len(groups),
    )
    records: list[ctypes.Structure] = [header, *groups]
    for count, source in runs:
        low, high = source.bounds
        axes = () if groups else source.axes
        records.append(
            _InputLayout(count=count, low=low, high=high, dst_step=source.dst_step, rank=len(axes))
        )
        records += [_Axis(extent=axis.extent, src=axis.src, dst=axis.dst) for axis in axes]
    return b"".join(records)
