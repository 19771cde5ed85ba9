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
from ..schedule import Schedule, Setting
from .block import BlockSchedule, EightRowSchedule
from .grid import GridSchedule

_CAUTION = 1.2  # It takes a second kernel, a second launch and much scratch.


class ProductsFirst(Candidate):
    """The rest of the loop runs in blocks if one can hold its weights, and else in a grid."""

    def __init__(self, setting: Setting) -> None:
        early, rest = hoist_to_program(setting.whole)
        self._early = GridSchedule(replace(setting, whole=early, prefix="early_"))
        self._rest, self._hertz = self._for_rest(replace(setting, whole=rest)), setting.card.hertz
        self.scope = self._rest.scope

    @staticmethod
    def _for_rest(setting: Setting) -> Schedule:
        for kind in EightRowSchedule, BlockSchedule:
            with suppress(NotFusable):
                if (found := kind(setting)).holds_weights:
                    return found
        return GridSchedule(setting)

    def seconds(self, values: Values) -> float:
        early = self._early.cycles_before({**values, "first": 0, "last": MANY_STEPS}) / MANY_STEPS
        return _CAUTION * (early / self._hertz + self._rest.seconds(values))

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return [*self._early.kernels, *self._rest.kernels]

    def __str__(self) -> str:
        return f"{self._early}\nand then: {self._rest}"
