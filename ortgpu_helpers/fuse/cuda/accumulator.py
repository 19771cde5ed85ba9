"""Writes the C++ that starts, updates and merges the running result of a reduction.

For `add over k: a[k] * b[k]`, that is:

    float total[1];  fill(total, float{0});       // declare
    total[0] = fma(a[k], b[k], total[0]);         // add
    [](float a, float b) { return a + b; }        // combiner, for the results of two threads
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from ... import symbolic as sym
from .. import cxx
from ..cxx import TYPES, strip_parens
from ..ir import expr
from ..ir.expr import Expr
from ..ir.program import ARG_OPS, Assign
from .code import Code, boolean


@dataclass(frozen=True)
class Accumulator:
    """The running result of a reduction. A max and an argmax of the same values share one."""

    op: str
    value: Expr
    place: Expr | None
    """The index along the reduced axis, if an argmin or an argmax needs it."""

    @staticmethod
    def key(assign: Assign) -> Hashable:
        """Return a value that is equal for reductions that can share an accumulator."""
        op = ARG_OPS.get(assign.reduce_op, assign.reduce_op)
        return op, assign.value, assign.axes, assign.reduce_axes

    @classmethod
    def of(
        cls, assigns: Sequence[Assign], value: Expr, places: Mapping[sym.Symbol, sym.Int]
    ) -> Accumulator:
        """Return the accumulator of reductions with the same key, in terms of a thread's tile.

        `value` is in those terms already, and `places` gives the axes in them.
        """
        first, place = assigns[0], None
        if any(assign.reduce_op in ARG_OPS for assign in assigns):
            axis = first.reduce_axes[0]
            place = expr.substitute(axis.index, places)
            if sym.le(axis.extent, 2**31):  # The place then takes one register, not two.
                place = Expr("cast", DataType.INT32, (place,))
        return cls(ARG_OPS.get(first.reduce_op, first.reduce_op), value, place)

    @property
    def c_type(self) -> str:
        element = TYPES[self.value.dtype]
        if self.place is None:
            return element
        return f"Best<{element}, {TYPES[self.place.dtype]}, {boolean(self.op == 'max')}>"

    def declare(self, code: Code, name: str, count: int) -> None:
        """Declare an array of `count` results, each set to the reduction's identity."""
        identity = code.text(expr.identity(self.op, self.value.dtype))
        code.line(f"{self.c_type} {name}[{count}];")
        code.line(f"fill({name}, {self.c_type}{{{identity}}});")

    def add(self, code: Code, cell: str) -> None:
        """Fold the value into `cell`, which is the C++ for one result."""
        value = self.value
        if self.place is not None:
            code.line(f"{cell}.take({code.bare_text(value)}, {code.bare_text(self.place)});")
        elif (self.op, value.op) == ("add", "mul") and value.dtype.is_floating_point():
            code.line(f"{cell} = fma({', '.join(map(code.text, value.args))}, {cell});")
        else:
            updated = cxx.operation(self.op, value.dtype, cell, code.text(value))
            code.line(f"{cell} = {strip_parens(updated)};")

    @property
    def combiner(self) -> str:
        """The C++ lambda that merges two partial results."""
        if self.place is None:
            merged = strip_parens(cxx.operation(self.op, self.value.dtype, "a", "b"))
        else:
            merged = "a.better(b)"
        return f"[]({self.c_type} a, {self.c_type} b) {{ return {merged}; }}"

    def result(self, assign: Assign, cell: str) -> str:
        """Return the C++ for what one of the reductions takes from a finished `cell`."""
        if self.place is None:
            return cell
        return f"i64({cell}.place)" if assign.reduce_op in ARG_OPS else f"{cell}.value"
