"""The planners for `host.on_arrays`, the C function that moves plain NumPy arrays.

That function packs a call's axes and layouts into a key, and calls a planner with the key and the
dtype. The planner returns a host plan and the output's shape. Planners are cached, so a repeated
call runs no Python code. If a call is wrong or unusual, the planner returns None, and the general
array functions handle the call or explain the error.
"""

from array import array
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..device.views import contiguous_strides
from . import host_plans
from .plan import checks
from .plan.checks import Layout

_NO_AXES, _ONE_AXIS = -1, -2  # These match native/moves/python.c.

_Runs: TypeAlias = list[tuple[int, Layout]]  # Each is a number of consecutive arrays of one layout.
_PlanAndShape: TypeAlias = tuple[bytes, tuple[int, ...]]


def _decode_key(key: bytes) -> tuple[int | tuple[int, ...] | None, _Runs]:
    """Return the axes argument and the arrays' layouts, from the key of python.c's `write_key`."""
    words = iter(array("q", key))

    def take(count: int) -> tuple[int, ...]:
        return tuple([next(words) for _ in range(count)])

    axes: int | tuple[int, ...] | None
    axis_count = next(words)
    if axis_count == _NO_AXES:
        axes = None
    elif axis_count == _ONE_AXIS:
        axes = next(words)
    else:
        axes = take(axis_count)
    runs = []
    for count in words:
        rank = next(words)
        runs.append((count, Layout(shape=take(rank), strides=take(rank))))
    return axes, runs


def _planner(
    plan: Callable[[_Runs, Any, int], _PlanAndShape],
) -> Callable[[bytes, np.dtype[Any]], _PlanAndShape | None]:
    """Make a cached planner from a function of (runs, axes, itemsize) that raises on bad input."""

    @lru_cache(maxsize=1024)
    def planner(key: bytes, dtype: np.dtype[Any]) -> _PlanAndShape | None:
        if dtype.hasobject:
            return None
        axes, runs = _decode_key(key)
        try:
            return plan(runs, axes, dtype.itemsize)
        except (ValueError, TypeError, OverflowError):
            return None

    return planner


@_planner
def transpose(runs: _Runs, axes: Any, itemsize: int) -> _PlanAndShape:
    """Plan `oh.transpose`."""
    _, source = runs[0]
    job = checks.transposition(source.shape, axes, itemsize, source.strides)
    return host_plans.transpose(job), tuple([source.shape[axis] for axis in job.axes])


@_planner
def concatenate(runs: _Runs, axis: Any, itemsize: int) -> _PlanAndShape:
    """Plan `oh.concatenate`. As in NumPy, an `axis` of None flattens the inputs first."""
    if axis is not None:
        return _plan_join(runs, axis, itemsize)
    if not all(_is_contiguous(layout, itemsize) for _, layout in runs):
        raise ValueError("flattening a strided array takes a separate move")
    flat = [(count, Layout((prod(layout.shape),), (itemsize,))) for count, layout in runs]
    return _plan_join(flat, 0, itemsize)


@_planner
def stack(runs: _Runs, axis: Any, itemsize: int) -> _PlanAndShape:
    """Plan `oh.stack`. In general, that is a concatenate along a new axis of extent 1."""
    count, first = runs[0]
    axis = normalize_axis_index(axis, len(first.shape) + 1)
    nbytes = itemsize * prod(first.shape)
    if len(runs) == 1 and axis == 0 and nbytes and _is_contiguous(first, itemsize):
        return host_plans.stack(count, nbytes), (count, *first.shape)
    expanded = [(count, _with_new_axis(layout, axis)) for count, layout in runs]
    return _plan_join(expanded, axis, itemsize)


def _with_new_axis(layout: Layout, axis: int) -> Layout:
    shape, strides = layout
    return Layout((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))


def _is_contiguous(layout: Layout, itemsize: int) -> bool:
    return layout.strides == contiguous_strides(layout.shape, itemsize)


def _plan_join(runs: _Runs, axis: int, itemsize: int) -> _PlanAndShape:
    layouts = [layout for count, layout in runs for _ in range(count)]
    shapes, strides = zip(*layouts, strict=True)
    job = checks.concatenation(shapes, axis, itemsize, strides)
    return host_plans.concatenate(job), job.shape
