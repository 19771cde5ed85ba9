"""Times other values for the planner's table, one constant at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.moves.plan.tuning import DEFAULT, Tuning, by_width

from .cases import Case
from .contenders import Contender
from .timing import Referee
from .workload import Workload

_CASES = 4  # for each kernel


def kernels(cases: Sequence[Case]) -> dict[tuple[str, int], list[Case]]:
    """A few cases for each family and width that the cases use. Width 0 stands for any."""
    found: dict[tuple[str, int], list[Case]] = {}
    for case in cases:
        if case.group != "latency" and case.nbytes < 1 << 30:
            variant = case.steps()[0][0].variant
            width = dict(option.split("=") for option in variant.options).get("-DWIDTH", 0)
            found.setdefault((variant.entry.partition("_")[0], int(width)), []).append(case)
    return {key: all_[:: -(-len(all_) // _CASES)] for key, all_ in sorted(found.items())}


def sweep(
    referee: Referee, family: str, width: int, cases: Sequence[Case]
) -> Iterator[dict[str, Any]]:
    """For each constant, the geometric mean of the cases' microseconds at each value."""
    trials = [(name, value) for name, values in _choices(family, width).items() for value in values]
    times: dict[tuple[str, Any], list[float]] = {trial: [] for trial in trials}
    for case in cases:
        work, entered = Workload(referee.card, case), []
        for name, value in trials:
            steps, srcs = case.steps(
                work.pool.data.ptr, work.out.data.ptr, _tuning(name, width, value)
            )
            card, dst = referee.card, work.out.data.ptr
            run = partial(dispatch.launch, card.gpu, steps, srcs, dst, card.stream.ptr)
            if not work.is_right(run):
                raise RuntimeError(f"{case.name} is wrong with {name} = {value}")
            entered.append(Contender(f"{name} = {value}", run))
        for trial, record in zip(trials, referee.time(work, entered).values(), strict=True):
            times[trial].append(record["us"])
    for name, values in _choices(family, width).items():
        means = {str(value): prod(times[name, value]) ** (1 / len(cases)) for value in values}
        yield {"constant": name, "width": width, "now": str(_value(name, width)), "us": means}


def _choices(family: str, width: int) -> dict[str, list[Any]]:
    if family == "tile":
        x, y = _value("tile_shape", width)
        shapes = [(a, b) for a in _around(x) for b in _around(y) if min(a, b) * width >= 128]
        return {"tile_shape": [s for s in shapes if prod(s) * width <= 32768]}
    names = {
        "rows": ["rows_threads", "rows_unroll"],
        "box": ["box_bytes", "box_slots"],
        "pieces": ["pieces_threads", "pieces_unroll"],
        "columns": ["columns_threads", "columns_passes"],
    }[family] + ["long_run_bytes"] * (width == 16 and family in ("rows", "box"))
    most = {"box_bytes": 32768, "box_slots": 64}
    if family == "columns":  # Its shared memory is static.
        items = 32768 // width
        most["columns_threads"] = items // _value("columns_passes", width)
        most["columns_passes"] = items // _value("columns_threads", width)
    return {
        name: sorted({min(value, most.get(name, value)) for value in _around(_value(name, width))})
        for name in names
    }


def _around(value: int) -> tuple[int, ...]:
    return value // 2, value, value * 2


def _value(name: str, width: int) -> Any:
    entry = getattr(DEFAULT, name)
    return entry[by_width(width)] if isinstance(entry, tuple) else entry


def _tuning(name: str, width: int, value: Any) -> Tuning:
    entry = getattr(DEFAULT, name)
    if isinstance(entry, tuple):
        value = (*entry[: by_width(width)], value, *entry[by_width(width) + 1 :])
    return replace(DEFAULT, **{name: value})
