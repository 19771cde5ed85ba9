"""The GPU's `Backend`: it offers every schedule that applies to a loop, and prices ORT's way."""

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
from .cards import limits_of, with_typical_figures
from .schedule import ScheduleInput, mean_step_seconds
from .schedules import SCHEDULES

_PRODUCT_SHARE = 1 / 4  # of a step's operations. Above this, a refusal puts it down to products.

_Offered = dict[str, Candidate | str]
_offered = WeakKeyDictionary[Lowered, dict[tuple[Limits, bool], _Offered]]()
"""The candidates of each loop, by device and by `parallel_scan`. They serve for all sizes."""


class CudaBackend(Backend):
    """Plans for the device that has these `limits`.

    An emulator's limits size its launches, but it plans and chooses as an H100 would.

    Without `parallel_scan`, steps keep their order. `cpu_alternative` says that a loop which is not
    fused would run on ORT's CPU provider, as in standalone mode, and not on its CUDA provider.
    """

    alignment = 16

    def __init__(
        self, limits: Limits, *, parallel_scan: bool = True, cpu_alternative: bool = False
    ) -> None:
        self.limits = limits
        if limits.arch.startswith("sm_"):
            self.card = with_typical_figures(limits)
        else:
            self.card = replace(limits_of("sm_90"), shared_bytes=limits.shared_bytes)
        self._parallel_scan, self._cpu_alternative = parallel_scan, cpu_alternative

    @property
    def identity(self) -> str:
        return repr((self.limits, self._parallel_scan, self._cpu_alternative))

    def candidates(self, lowered: Lowered, values: Values, constants: Set[int]) -> _Offered:
        by_device = _offered.setdefault(lowered, {})
        key = self.limits, self._parallel_scan
        if key not in by_device:
            schedule_input = ScheduleInput(
                original=lowered.program,
                program=resumable(lowered.program).map(_without_empty),
                card=self.card,
                multiprocessors=self.limits.multiprocessors,
                parallel_scan=self._parallel_scan,
            )
            by_device[key] = {name: _offer(name, schedule_input) for name in SCHEDULES}
        return by_device[key]

    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        body, on_cpu = lowered.program.loop.body, self._cpu_alternative
        seconds = mean_step_seconds(
            lowered.program, values, lambda at: cost.step_by_step(lowered, self.card, at, on_cpu)
        )
        products = value(work.multiply_adds(body), values)
        if products > _PRODUCT_SHARE * value(work.operations(body), values) and not on_cpu:
            return seconds, (
                f"its matrix products are large ({products:,} multiply-adds a step), "
                "so they should be faster step by step on cuBLAS"
            )
        return seconds, (
            "it scatters, or does so much of its work in sequence, "
            "that ORT's kernels should be faster step by step"
        )


def _without_empty(block: Block) -> Block:
    """Return the block without the assignments, at any depth, that have an axis of length 0."""
    kept = (x for x in block if not (isinstance(x, Assign) and 0 in program.extents(x.axes)))
    return tuple(program.with_blocks(statement, _without_empty) for statement in kept)


def _offer(name: str, schedule_input: ScheduleInput) -> Candidate | str:
    """Return the schedule of this name, or the reason why it does not apply."""
    try:
        candidate = SCHEDULES[name](schedule_input)
    except NotFusable as reason:
        return str(reason)
    candidate.name = name
    return candidate
