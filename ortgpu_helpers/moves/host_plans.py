"""Plans for the native kernels, as plain data: the `Plan` of native/moves/python.c."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby
from math import prod
from typing import NamedTuple

from ..device.views import contiguous_strides
from .plan.axes import MoveAxis, simplify
from .plan.checks import Concatenation, Layout, Transposition, bounds_of


class _Input(NamedTuple):
    bounds: tuple[int, int] = (0, 0)
    step: int = 0  # how far it takes the output on
    axes: Sequence[MoveAxis] = ()  # of single bytes


@lru_cache(maxsize=1024)
def transpose(job: Transposition) -> bytes:
    shape = [job.shape[axis] for axis in job.axes]
    strides = [job.strides[axis] for axis in job.axes]
    axes = _merged(shape, strides, contiguous_strides(shape, job.itemsize), job.itemsize)
    only = _Input(job.bounds, job.nbytes, axes) if job.nbytes else _Input()
    return _packed(job.nbytes, 0, [], [(1, only)])


@lru_cache(maxsize=256)
def concatenate(job: Concatenation) -> bytes:
    layouts: list[Layout | None] = [None] * job.inputs
    for position, source in zip(job.kept, job.sources, strict=True):
        layouts[position] = source
    out = contiguous_strides(job.shape, job.itemsize)
    known: dict[Layout | None, _Input] = {None: _Input()}
    for source in set(job.sources):
        step, axes = source.shape[job.axis] * out[job.axis], _merged(*source, out, job.itemsize)
        known[source] = _Input(bounds_of(source, job.itemsize), step, axes)
    runs = [(len(list(run)), known[layout]) for layout, run in groupby(layouts)]
    groups = [(count, one.step, _pitch(one)) for count, one in runs if one.step]
    matrices = [(count, step, pitch) for count, step, pitch in groups if pitch is not None]
    height = prod(job.shape[: job.axis])
    return _packed(job.nbytes, height, matrices if matrices == groups else [], runs)


@lru_cache(maxsize=1024)
def stack(count: int, nbytes: int) -> bytes:
    """Neither may be 0."""
    return _packed(count * nbytes, 1, [(count, nbytes, 0)], [(count, _Input((0, nbytes), nbytes))])


def _merged(
    shape: Sequence[int], src: Sequence[int], dst: Sequence[int], itemsize: int
) -> list[MoveAxis]:
    return simplify(map(MoveAxis, shape, src, dst), itemsize, 1)[0]


def _pitch(one: _Input) -> int | None:
    """Nothing, unless it is a matrix: evenly spaced rows, each of which lies together."""
    row, *outer = one.axes if one.axes[0][1:] == (1, 1) else (MoveAxis(1, 1, 1), *one.axes)
    if row.extent != one.step or len(outer) > 1:
        return None
    return outer[0].src if outer else 0


def _packed(
    nbytes: int, height: int, groups: list[tuple[int, int, int]], runs: list[tuple[int, _Input]]
) -> bytes:
    parts: list[Iterable[int]] = [(sum(count for count, _ in runs), nbytes)]
    parts += (height if groups else 0, len(groups)), *groups
    for count, one in runs:
        axes = () if groups else one.axes
        parts += (count, *one.bounds, one.step, len(axes)), *axes
    return array("q", chain.from_iterable(parts)).tobytes()
