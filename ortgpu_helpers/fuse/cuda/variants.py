"""The few kernels of one program, and which to use for given sizes."""

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from ...graph import ops
from .. import launch
from ..ir.expr import Buffer
from ..ir.program import Axes, Program
from ..lower import lower
from ..lower.sizes import TYPICAL, Shapes, Values, value
from ..passes import rows
from ..passes.simplify import simplify
from . import cost, schedule, staging
from .cost import operations
from .render import Source, render
from .schedule import Schedule

EARLY_BYTES = 1 << 30
"""The most scratch that `SPAN` steps of early products may take."""


@dataclass(frozen=True)
class Variant:
    """A kernel, perhaps with one that runs before it and passes it some buffers."""

    main: Source
    early: Source | None = None
    passed: tuple[Buffer, ...] = ()

    @property
    def sources(self) -> list[Source]:
        return [self.main] if self.early is None else [self.main, self.early]


class Compiled:
    """A stored loop, lowered for all input shapes that match its signature."""

    def __init__(self, model: ir.Model, shapes: Shapes | None, shared_bytes: int = 0) -> None:
        lowered, self.signature = lower(model, shapes)
        self.program = simplify(lowered)
        self._shared_bytes = shared_bytes
        self._nodes = len(ops.body(model.graph[-1]))

    @cached_property
    def _resumable(self) -> Program:
        return staging.resumable(self.program)

    @cached_property
    def _thread(self) -> Schedule | None:
        return schedule.for_thread(*rows.split(self._resumable, leading_only=False))

    @cached_property
    def _block_rows(self) -> tuple[Axes, Program]:
        return rows.split(self._resumable, leading_only=True)

    @cached_property
    def narrow(self) -> Variant | None:
        """Each row on a thread or a block; `None` if the rows are not independent."""
        if self._thread is not None:
            return Variant(render(self._thread))
        axes, row = self._block_rows
        if axes or schedule.stateless(row) or isinstance(operations(row.loop.body), int):
            return Variant(render(schedule.for_block(axes, row, self._shared_bytes)))
        return None

    @cached_property
    def in_two(self) -> Variant | None:
        """As `narrow`, with the products that need no state done first, for all steps at once."""
        if self.narrow is None or self._thread is not None:
            return None
        axes, row = self._block_rows
        parts = None if schedule.stateless(row) else staging.early_products(row, axes)
        if parts is None:
            return None
        early, main = (render(schedule.for_block(axes, p, self._shared_bytes)) for p in parts[:2])
        return Variant(main, early, tuple(parts[2]))

    @cached_property
    def grid(self) -> Variant:
        return Variant(render(schedule.for_grid(self._resumable)))

    def choose(self, values: Values) -> Variant:
        """The choice never depends on the number of steps."""
        if self.narrow is None:
            return self.grid
        values = {**values, "first": 0, "last": launch.SPAN}
        variant = self.narrow
        if self.in_two and sum(value(b.nbytes, values) for b in self.in_two.passed) <= EARLY_BYTES:
            variant = self.in_two
        plan = variant.main.schedule
        count = plan.row_count(values)
        if count == 0 or cost.too_few_rows(count, value(operations(plan.row.loop.body), values)):
            return self.grid
        return variant

    def usual(self, size: int = TYPICAL) -> Values:
        """Values for a run in which every size that is not fixed is `size`."""
        return dict.fromkeys(self.signature.symbols, size)

    def refuse_if_slower(self, values: Values) -> None:
        cost.refuse_if_slower(self.program, self._nodes, values)
