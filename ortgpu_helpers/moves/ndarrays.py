"""Planners for python.c's `on_arrays`, which moves plain NumPy arrays with no Python in between.

It hands them the layouts as a key. For what is wrong or unusual they give nothing, and the general
array calls take over.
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

_NO_AXES, _ONE_AXIS = -1, -2  # as in python.c
_Runs: TypeAlias = list[tuple[int, Layout]]  # of alike arrays
_Planned: TypeAlias = tuple[bytes, tuple[int, ...]]  # and the result's shape


def _planner(
    plan: Callable[[_Runs, Any, int], _Planned],
) -> Callable[[bytes, np.dtype[Any]], _Planned | None]:
    @lru_cache(maxsize=1024)
    def planner(key: bytes, dtype: np.dtype[Any]) -> _Planned | None:
        count, *words = array("q", key)
        at = 1 if count == _ONE_AXIS else max(count, 0)
        axes = None if count == _NO_AXES else words[0] if count == _ONE_AXIS else tuple(words[:at])
        runs = []
        while at < len(words):
            count, rank = words[at : at + 2]
            at += 2 + 2 * rank
            shape, strides = words[at - 2 * rank : at - rank], words[at - rank : at]
            runs.append((count, Layout(tuple(shape), tuple(strides))))
        try:
            return None if dtype.hasobject else plan(runs, axes, dtype.itemsize)
        except (ValueError, TypeError, OverflowError):
            return None

    return planner


@_planner
def transpose(runs: _Runs, axes: Any, itemsize: int) -> _Planned:
    shape, strides = runs[0][1]
    job = checks.transposition(shape, axes, itemsize, strides)
    return host_plans.transpose(job), tuple([shape[axis] for axis in job.axes])


@_planner
def concatenate(runs: _Runs, axis: Any, itemsize: int) -> _Planned:
    if axis is not None:
        return _joined(runs, axis, itemsize)
    if not all(_dense(layout, itemsize) for _, layout in runs):
        raise ValueError("a strided array is flattened by a move of its own")
    flat = [(count, Layout((prod(layout.shape),), (itemsize,))) for count, layout in runs]
    return _joined(flat, 0, itemsize)


@_planner
def stack(runs: _Runs, axis: Any, itemsize: int) -> _Planned:
    count, first = runs[0]
    at = normalize_axis_index(axis, len(first.shape) + 1)
    nbytes = itemsize * prod(first.shape)
    if len(runs) == 1 and at == 0 and nbytes and _dense(first, itemsize):
        return host_plans.stack(count, nbytes), (count, *first.shape)
    widened = [
        (count, Layout((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:])))
        for count, (shape, strides) in runs
    ]
    return _joined(widened, at, itemsize)


def _dense(layout: Layout, itemsize: int) -> bool:
    return layout.strides == contiguous_strides(layout.shape, itemsize)


def _joined(runs: _Runs, axis: int, itemsize: int) -> _Planned:
    shapes, strides = zip(*(layout for count, layout in runs for _ in range(count)), strict=True)
    job = checks.concatenation(shapes, axis, itemsize, strides)
    return host_plans.concatenate(job), job.shape
