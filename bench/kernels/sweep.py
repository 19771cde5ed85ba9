"""Times other values for the GPU planner's `Tuning`, one constant at a time.

It takes the benchmark's cases, and gives one record for each constant of each kernel that they use.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.moves.plan.box.sides import MAX_SLOTS
from ortgpu_helpers.moves.plan.hardware import SHARED_LINE_BYTES, VECTOR_BYTES, ceil_div
from ortgpu_helpers.moves.plan.tuning import DEFAULT, Tuning, width_index

from .cases import HUGE_BYTES, Case
from .contenders import Contender
from .timing import GpuTimer
from .workload import Workload

_CASES_PER_KERNEL = 4  # Every trial value is timed on each, so more would make the sweep slow.
_MAX_SHARED_BYTES = 32 << 10  # With padding added, a trial must still fit a block's 48 KiB.
_CONSTANTS = {
    "rows": ("rows_threads", "rows_unroll"),
    "box": ("box_bytes", "box_slots"),
    "pieces": ("pieces_threads", "pieces_unroll"),
    "columns": ("columns_threads", "columns_passes"),
}


def cases_by_kernel(cases: Sequence[Case]) -> dict[tuple[str, int], list[Case]]:
    """Return a few cases for each family and width in use. A width of 0 stands for any width."""
    by_kernel: dict[tuple[str, int], list[Case]] = {}
    for case in cases:
        if case.group != "latency" and case.nbytes < HUGE_BYTES:
            steps, _ = case.steps()
            by_kernel.setdefault((steps[0].family, steps[0].width), []).append(case)
    return {
        kernel: members[:: ceil_div(len(members), _CASES_PER_KERNEL)]
        for kernel, members in sorted(by_kernel.items())
    }


def sweep(
    timer: GpuTimer, family: str, width: int, cases: Sequence[Case]
) -> Iterator[dict[str, Any]]:
    """Yield a record for each constant, with the cases' geometric mean time at each trial value."""
    trial_values = _trial_values(family, width)
    trials = [(name, value) for name, values in trial_values.items() for value in values]
    times: dict[tuple[str, Any], list[float]] = {trial: [] for trial in trials}
    for case in cases:
        work = Workload(timer.card, case)
        contenders = [_checked_trial(work, name, width, value) for name, value in trials]
        for trial, record in zip(trials, timer.time(work, contenders).values(), strict=True):
            times[trial].append(record["us"])
    for name, values in trial_values.items():
        means = {str(value): prod(times[name, value]) ** (1 / len(cases)) for value in values}
        yield {"constant": name, "width": width, "now": str(_default(name, width)), "us": means}


def _checked_trial(work: Workload, name: str, width: int, value: Any) -> Contender:
    """Return our call with one constant changed, after checking that its result is right."""
    card, dst = work.card, work.out.data.ptr
    steps, srcs = work.case.steps(work.pool.data.ptr, dst, _tuning_with(name, width, value))
    run = partial(dispatch.launch, card.gpu, steps, srcs, dst, card.stream.ptr)
    if not work.is_right(run):
        raise RuntimeError(f"{work.case.name} is wrong with {name} = {value}")
    return Contender(f"{name} = {value}", run)


def _trial_values(family: str, width: int) -> dict[str, list[Any]]:
    """Return the values to try for each constant that affects a kernel, within its limits."""
    if family == "tile":
        default_x, default_y = _default("tile_shape", width)
        shapes = [
            (x, y)
            for x in _half_same_double(default_x)
            for y in _half_same_double(default_y)
            if min(x, y) * width >= SHARED_LINE_BYTES and x * y * width <= _MAX_SHARED_BYTES
        ]
        return {"tile_shape": shapes}

    names = list(_CONSTANTS[family])
    if width == VECTOR_BYTES and family in ("rows", "box"):
        names.append("long_run_bytes")  # It decides between those two families.
    limits = {"box_bytes": _MAX_SHARED_BYTES, "box_slots": MAX_SLOTS}
    if family == "columns":  # Its shared memory holds one item for each thread and pass.
        items = _MAX_SHARED_BYTES // width
        limits["columns_threads"] = items // _default("columns_passes", width)
        limits["columns_passes"] = items // _default("columns_threads", width)
    trial_values = {}
    for name in names:
        values = _half_same_double(_default(name, width))
        trial_values[name] = sorted({min(value, limits.get(name, value)) for value in values})
    return trial_values


def _half_same_double(value: int) -> tuple[int, ...]:
    return value // 2, value, value * 2


def _default(name: str, width: int) -> Any:
    """Return the default value of a constant at this width."""
    entry = getattr(DEFAULT, name)
    return entry[width_index(width)] if isinstance(entry, tuple) else entry


def _tuning_with(name: str, width: int, value: Any) -> Tuning:
    """Return the default tuning, with one constant changed at this width."""
    entry = getattr(DEFAULT, name)
    if isinstance(entry, tuple):
        position = width_index(width)
        value = (*entry[:position], value, *entry[position + 1 :])
    return replace(DEFAULT, **{name: value})
