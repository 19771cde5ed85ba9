"""The GPU back end: every schedule that applies to a program, and what ORT would take."""

from collections.abc import Set
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...device.base import Limits
from ..analysis import work
from ..backend import Backend, Candidate, Lowered
from ..ir import program
from ..ir.program import Assign, Block, NotFusable
from ..ir.shapes import Values, value
from ..passes.resumable import resumable
from . import cost
from .cards import completed, limits_of
from .schedule import ScheduleInput, mean_step
from .schedules import SCHEDULES

_Offered = dict[str, Candidate | str]
_planned = WeakKeyDictionary[Lowered, dict[tuple[Limits, bool], _Offered]]()


class CudaBackend(Backend):
    """An emulator's `limits` size its launches, but it plans and chooses as an H100 would.

    Without `parallel_scan`, steps keep their order. `cpu_alternative` says that a loop which is not
    fused would run on ORT's CPU provider, as in standalone mode, and not on its CUDA provider.
    """

    alignment = 16

    def __init__(
        self, limits: Limits, *, parallel_scan: bool = True, cpu_alternative: bool = False
    ) -> None:
        self.limits = limits
        if limits.arch.startswith("sm_"):
            self.card = completed(limits)
        else:
            self.card = replace(limits_of("sm_90"), shared_bytes=limits.shared_bytes)
        self._parallel_scan, self._cpu_alternative = parallel_scan, cpu_alternative

    def candidates(self, lowered: Lowered, values: Values, constants: Set[int]) -> _Offered:
        known, key = _planned.setdefault(lowered, {}), (self.limits, self._parallel_scan)
        if key not in known:
            programs = lowered.program, resumable(lowered.program).map(_without_empty)
            schedule_input = ScheduleInput(
                *programs, self.card, self.limits.multiprocessors, key[1]
            )
            known[key] = {name: _offer(name, schedule_input) for name in SCHEDULES}
        return known[key]

    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        loop_program, on_cpu = lowered.program, self._cpu_alternative
        seconds = mean_step(
            loop_program, values, lambda at: cost.step_by_step(lowered, self.card, at, on_cpu)
        )
        products = value(work.multiply_adds(loop_program.loop.body), values)
        if products > value(work.operations(loop_program.loop.body), values) / 4 and not on_cpu:
            return seconds, (
                f"its matrix products are large ({products:,} multiply-adds a step), "
                "so they should be faster step by step on cuBLAS"
            )
        return seconds, (
            "it scatters, or does so much of its work in turn, "
            "that ORT's kernels should be faster step by step"
        )


def _without_empty(block: Block) -> Block:
    kept = (x for x in block if not (isinstance(x, Assign) and 0 in program.extents(x.axes)))
    return tuple(program.with_blocks(x, _without_empty) for x in kept)


def _offer(name: str, schedule_input: ScheduleInput) -> Candidate | str:
    try:
        candidate = SCHEDULES[name](schedule_input)
    except NotFusable as reason:
        return str(reason)
    candidate.name = name
    return candidate
