"""Writes the C++ that controls a kernel's loops, which is the same in every back end.

The generated code has these variables:

- `t` is the step. A launch runs the steps from `first` up to `last`.
- Each size that grows has a variable, which is computed anew whenever `t` changes.
- `fuel` is an argument of the kernel: the inner iterations between two checks for a stop.
- `status` points to what the host reads after the launch (see `kernel`).
- `left` is the fuel that metered inner loops still have (see `analysis.work`). It is negative
  once the launch must end.
"""

from collections.abc import Callable
from typing import TypeAlias

from ..analysis import work
from ..ir.expr import TRUE, Expr
from ..ir.program import Loop
from . import integer, strip_parens
from .writer import Writer

ExpressionWriter: TypeAlias = Callable[[Expr], str]

HAS_FUEL = "left >= 0"


class StepControl:
    """Writes the bookkeeping of the loop over steps. Each back end puts its own loops around it."""

    def __init__(self, writer: Writer, loop: Loop, text: ExpressionWriter) -> None:
        """`text` writes an expression as the back end reads its buffers."""
        self.loop = loop
        self.is_fuelled = work.has_metered_loop(loop.body)
        self._writer, self._text = writer, text

    def declare_growing_sizes(self) -> None:
        """Declare the variable of each growing size. `t` must be declared already."""
        self._set_growing_sizes("i64 ")

    def advance(self) -> None:
        """Write the end of a step."""
        self._writer.line("++t;")
        self._set_growing_sizes("")

    def _set_growing_sizes(self, declaration: str) -> None:
        for size in self.loop.growing:
            self._writer.line(
                f"{declaration}{size.symbol} = {strip_parens(integer(size.current))};"
            )

    def continue_conditions(self) -> list[str]:
        """Return the tests, other than a bound on `t`, that must hold for another step to run."""
        conditions = []
        if self.loop.go != TRUE:
            conditions.append(self._text(self.loop.go))
        if self.is_fuelled:
            conditions.append(HAS_FUEL)
        return conditions

    def condition(self, bound: str) -> str:
        """Return the whole test of a loop over steps, given its `bound` on `t`."""
        return " && ".join([bound, *self.continue_conditions()])

    def status_updates(self) -> list[str]:
        """Return the assignments that tell the host where a loop that may stop early has ended."""
        if self.loop.go == TRUE:
            return []
        return ["status->steps = t", f"status->go = {self._text(self.loop.go)}"]


def inner_loop_head(loop: Loop, text: ExpressionWriter, must_stop: str) -> str:
    """Return the `for (...)` of a loop inside a step.

    A metered loop spends fuel. When none is left it evaluates `must_stop`, which is C++, and takes
    more fuel unless that is true.
    """
    counter = loop.counter.symbol
    conditions = [f"{counter} < {counter}_count"]
    if loop.go != TRUE:
        conditions.append(text(loop.go))
    if work.is_metered(loop):
        conditions.append(f"(--left >= 0 || (left = {must_stop} ? -1 : fuel) >= 0)")
    start = f"i64 {counter} = 0, {counter}_count = {text(loop.count)}"
    return f"for ({start}; {' && '.join(conditions)}; ++{counter})"
