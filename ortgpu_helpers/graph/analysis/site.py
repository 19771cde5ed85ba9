"""One node with the facts of its inputs: what an operator's rule is given."""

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
Wrap: TypeAlias = Callable[[Int, ir.DataType], Int]

COMPARISONS = frozenset(
    ["Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"]
)
_TYPES = {int(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}
_INDICES = frozenset(["ArgMax", "ArgMin", "NonZero", "SequenceLength", "Shape", "Size"])


@dataclass(frozen=True)
class InferContext:
    """Its accessors raise `ops.Unknown`, so a rule is written as if everything were known."""

    node: ir.Node
    inputs: Sequence[Fact | None]
    fresh: Callable[[], Int]
    assume: Assume | None = None
    wrap: Wrap | None = None

    def __getitem__(self, index: int) -> Fact:
        return (self.inputs[index] if index < len(self.inputs) else None) or Fact()

    @property
    def dtype(self) -> ir.DataType | None:
        """The type of the first output."""
        name = self.node.op_type
        if name in COMPARISONS:
            return ir.DataType.BOOL
        if name in _INDICES:
            return ir.DataType.INT64
        if name == "Cast":
            return _TYPES.get(self.attribute("to"))
        if name == "SequenceEmpty":
            return _TYPES.get(self.attribute("dtype", ir.DataType.FLOAT))
        if name == "ConstantOfShape":
            fill = self.attribute("value")
            return ir.DataType.FLOAT if fill is None else ir.DataType(fill.dtype)
        return self[1 if name in ("CastLike", "RMSNormalization", "Where") else 0].dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        return ops.attribute(self.node, name, default)

    def shape(self, index: int = 0) -> Shape:
        shape = self[index].shape
        if shape is None:
            raise ops.Unknown(f"the rank of input {index} is unknown")
        return shape

    def axis(self, default: int = 0) -> int:
        return ops.axis(self.attribute("axis", default), len(self.shape()))

    def elements(self, index: int) -> tuple[Int | None, ...]:
        elements = self[index].elements
        if elements is None:
            raise ops.Unknown(f"the length of input {index} is unknown")
        return elements

    def sizes(self, index: int) -> Shape:
        """An input that lists sizes, with a new symbol for each unknown one."""
        return tuple(self.fresh() if x is None else sym.maximum(x, 0) for x in self.elements(index))

    def result(self, shape: Iterable[Int], formula: Formula | None = None) -> Fact:
        if formula is None:
            return Fact(self.dtype, tuple(shape))
        return facts.of_formula(self.dtype, tuple(shape), formula, self.inputs)

    def view(self, shape: Iterable[Int], place: Callable[[Shape], Sequence[Int] | None]) -> Fact:
        """A result whose element at each index is the first input's at `place(index)`."""

        def formula(index: Shape) -> Int | None:
            found = place(index)
            return None if found is None else self[0].at(found)

        return self.result(shape, None if self[0].formula is None else formula)


Rule: TypeAlias = Callable[[InferContext], Fact | list[Fact]]


def agreed(sizes: Iterable[Int]) -> Int:
    """The simplest of several sizes that an operator needs to be equal."""
    return min(sizes, key=lambda size: (isinstance(size, sym.Polynomial), len(str(size))))
