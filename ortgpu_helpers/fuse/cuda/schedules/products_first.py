"""Matrix products that need no state run first, for all steps of a span at once, in a grid."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ...backend import Candidate
from ...ir.program import NotFusable
from ...ir.shapes import Values
from ...kernel import KernelSource
from ...passes.hoist_matmuls import hoist_to_program
from ..rows import MANY_STEPS
from ..schedule import Schedule, ScheduleInput
from .block import BlockSchedule, EightRowSchedule
from .grid import GridSchedule

_PENALTY = 1.2  # It takes a second kernel, a second launch and much scratch.


class ProductsFirst(Candidate):
    """The rest of the loop runs in blocks if one can hold its weights, and else in a grid."""

    def __init__(self, schedule_input: ScheduleInput) -> None:
        early, rest = hoist_to_program(schedule_input.program)
        self._early = GridSchedule(replace(schedule_input, program=early, prefix="early_"))
        self._rest, self._hertz = (
            self._for_rest(replace(schedule_input, program=rest)),
            schedule_input.card.hertz,
        )
        self.scope = self._rest.scope

    @staticmethod
    def _for_rest(schedule_input: ScheduleInput) -> Schedule:
        for kind in EightRowSchedule, BlockSchedule:
            with suppress(NotFusable):
                if (found := kind(schedule_input)).holds_weights:
                    return found
        return GridSchedule(schedule_input)

    def seconds(self, values: Values) -> float:
        early = self._early.cycles_before({**values, "first": 0, "last": MANY_STEPS}) / MANY_STEPS
        return _PENALTY * (early / self._hertz + self._rest.seconds(values))

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return [*self._early.kernels, *self._rest.kernels]

    def __str__(self) -> str:
        return f"{self._early}\nand then: {self._rest}"
