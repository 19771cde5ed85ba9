"""What an operator's inference rule is given: a *site*, which is a node with its inputs' facts.

A rule is a function from an `InferContext` to the facts of the node's outputs. For example:

    def _softmax(site: InferContext) -> Fact:
        return site.result(site.shape(0))
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import facts, ops
from ..facts import Fact, Formula

Assume: TypeAlias = Callable[[Int, int, int], None]
"""Takes `(x, lo, hi)`, and undertakes to check later that `lo <= x <= hi`."""

Wrap: TypeAlias = Callable[[Int, ir.DataType], Int]
"""Gives an expression for what an integer type stores, when a value may not fit it."""

RULE_FAILURES = (ops.Unknown, ArithmeticError, LookupError, TypeError, ValueError)
"""What a rule raises when too little is known, or when the node is malformed."""

COMPARISONS = frozenset(
    ["Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"]
)
_GIVING_INT64 = frozenset(["ArgMax", "ArgMin", "NonZero", "SequenceLength", "Shape", "Size"])
_TYPED_BY_SECOND_INPUT = ("CastLike", "RMSNormalization", "Where")
_TYPE_BY_NUMBER = {int(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


@dataclass(frozen=True)
class InferContext:
    """A node with the facts of its inputs.

    The accessors raise `ops.Unknown`, so a rule can be written as if everything were known.
    """

    node: ir.Node
    inputs: Sequence[Fact | None]
    fresh: Callable[[], Int]
    """Gives a new symbol, for a size that cannot be inferred."""
    assume: Assume | None = None
    wrap: Wrap | None = None

    def __getitem__(self, index: int) -> Fact:
        """Return an input's fact, which is empty if the input is absent."""
        fact = self.inputs[index] if index < len(self.inputs) else None
        return fact or Fact()

    @property
    def dtype(self) -> ir.DataType | None:
        """The element type of the first output."""
        name = self.node.op_type
        if name in COMPARISONS:
            return ir.DataType.BOOL
        if name in _GIVING_INT64:
            return ir.DataType.INT64
        if name == "Cast":
            return _TYPE_BY_NUMBER.get(self.attribute("to"))
        if name == "SequenceEmpty":
            return _TYPE_BY_NUMBER.get(self.attribute("dtype", ir.DataType.FLOAT))
        if name == "ConstantOfShape":
            fill = self.attribute("value")
            return ir.DataType.FLOAT if fill is None else ir.DataType(fill.dtype)
        return self[1 if name in _TYPED_BY_SECOND_INPUT else 0].dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        return ops.attribute(self.node, name, default)

    def shape(self, index: int = 0) -> Shape:
        """Return an input's shape."""
        shape = self[index].shape
        if shape is None:
            raise ops.Unknown(f"the rank of input {index} is unknown")
        return shape

    def axis(self, default: int = 0) -> int:
        """Return the `axis` attribute, counted from the front of the first input."""
        return ops.axis(self.attribute("axis", default), len(self.shape()))

    def elements(self, index: int) -> tuple[Int | None, ...]:
        """Return the elements of a small input, with None for each unknown one."""
        elements = self[index].elements
        if elements is None:
            raise ops.Unknown(f"the length of input {index} is unknown")
        return elements

    def sizes(self, index: int) -> Shape:
        """Return the elements of an input that lists sizes, with a symbol for each unknown one."""
        return tuple(self.fresh() if x is None else sym.maximum(x, 0) for x in self.elements(index))

    def result(self, shape: Iterable[Int], formula: Formula | None = None) -> Fact:
        """Return the fact of an output with this shape, whose elements `formula` may give."""
        if formula is None:
            return Fact(self.dtype, tuple(shape))
        return facts.of_formula(self.dtype, tuple(shape), formula, self.inputs)

    def view(
        self, shape: Iterable[Int], input_index: Callable[[Shape], Sequence[Int] | None]
    ) -> Fact:
        """Return the fact of an output that only rearranges the elements of the first input.

        `input_index` maps an index of the output to one of the input, or to None if it cannot.
        """

        def formula(index: Shape) -> Int | None:
            source = input_index(index)
            return None if source is None else self[0].at(source)

        return self.result(shape, None if self[0].formula is None else formula)


Rule: TypeAlias = Callable[[InferContext], Fact | list[Fact]]


def simplest_size(sizes: Iterable[Int]) -> Int:
    """Return the simplest of several sizes that an operator requires to be equal."""
    return min(sizes, key=lambda size: (isinstance(size, sym.Polynomial), len(str(size))))
