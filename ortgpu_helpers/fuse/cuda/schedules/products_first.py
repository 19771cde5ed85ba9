"""The products-first schedule: matrix products that need no state run in a kernel of their own.

    loop t:
      h = tanh(x[t] @ w + h @ r)

becomes two launches for each span of steps:

    a = x[first:last] @ w                    # one large product, in a grid
    loop t: h = tanh(a[t - first] + h @ r)   # which has only r to keep on chip
"""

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

_PENALTY = 1.2  # times the estimate, as it takes a second kernel, a second launch and much scratch


class ProductsFirst(Candidate):
    """Runs one kernel for the hoisted products, and another for the rest of the loop."""

    def __init__(self, schedule_input: ScheduleInput) -> None:
        products, rest = hoist_to_program(schedule_input.program)
        self._products = GridSchedule(replace(schedule_input, program=products, prefix="early_"))
        self._rest = _schedule_rest(replace(schedule_input, program=rest))
        self.scope = self._rest.scope

    def seconds(self, values: Values) -> float:
        span_cycles = self._products.cycles_before({**values, "first": 0, "last": MANY_STEPS})
        products_seconds = span_cycles / MANY_STEPS / self._products.card.hertz
        return _PENALTY * (products_seconds + self._rest.seconds(values))

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return [*self._products.kernels, *self._rest.kernels]

    def __str__(self) -> str:
        return f"{self._products}\nand then: {self._rest}"


def _schedule_rest(schedule_input: ScheduleInput) -> Schedule:
    """Return a block schedule if a block can hold the remaining weights, and else a grid."""
    for schedule_type in EightRowSchedule, BlockSchedule:
        with suppress(NotFusable):
            schedule = schedule_type(schedule_input)
            if schedule.holds_weights:
                return schedule
    return GridSchedule(schedule_input)
