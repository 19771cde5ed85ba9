"""The shape of a scan output's piece, where the body never runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import facts, ops
from ..analysis import Analysis
from ..analysis.infer import RULES
from ..edit import loop
from ..edit.build import Builder, Size, new_value

Declared: TypeAlias = Mapping[ir.Value, ir.Shape | None]
"""The pieces' shapes as the model declared them, true or not."""

_MOST_NODES = 100  # that one trial copies
_INDICES = (ir.DataType.INT32, ir.DataType.INT64)
_ANY_INTEGERS = ("Cast", "DequantizeLinear", "Identity", "Squeeze", "Transpose", "Unsqueeze")


def sizes(
    build: Builder, node: ir.Node, piece: ir.Value, declared: Declared
) -> list[Size | None] | None:
    """Each as it is proved, or else declared. `None` for what is neither."""
    analysis, shape = build.analysis, build.analysis.piece(node, piece).shape
    given = declared.get(piece, piece.shape)
    found: list[Size | None] = [size if isinstance(size, int) else None for size in given or ()]
    if shape is None:
        return None if given is None else found
    build.divides_by_zero = True  # Such a piece is empty, whatever its other sizes.
    found = found if len(shape) == len(found) else [None] * len(shape)
    for k, size in enumerate(shape):
        if not analysis.varies(size, ops.body(node)):
            with contextlib.suppress(ops.Unknown):
                found[k] = size if isinstance(size, int) else build.size(size)
    return found


class Trial:
    """A piece's shape from ORT's own kernels, for operators that the evaluator has no rule for.

    The last nodes before the piece run once, on tensors of ones.
    """

    def __init__(self, analysis: Analysis, node: ir.Node, piece: ir.Value) -> None:
        self._analysis, self._node, self._piece, self._body = analysis, node, piece, ops.body(node)
        self._given: dict[ir.Value | Int, None] = {}  # The tensors and sizes that it starts from.
        self._steps: dict[ir.Value, Callable[[Builder], ir.Value]] = {}
        self._made: dict[ir.Value, ir.Value] = {}
        self._measures: dict[ir.Value, bool] = {}
        self._copied = 0
        ports = ops.Ports(node)
        self._initials = dict(zip(ports.currents, ports.initials, strict=True))
        self._plan(piece)

    @classmethod
    def of(cls, analysis: Analysis, node: ir.Node, piece: ir.Value) -> Trial | None:
        """`None` where the data could decide the shape, or make the trial fail."""
        with contextlib.suppress(ops.Unknown):
            return cls(analysis, node, piece)
        return None

    def shape(self, build: Builder, length: ir.Value, otherwise: ir.Value) -> ir.Value:
        """An If that makes the trial where `length` is 0 and none of its inputs would be empty."""
        analysis, last = (
            self._analysis,
            ir.node("Identity", [otherwise], outputs=[new_value()], name=""),
        )
        build.add(last)
        choice, then, other = loop.choose(Builder.before(analysis, last), None, "trial", "no_trial")
        before = Builder(analysis, build.graph, choice, self._node)
        inside = Builder(analysis, then, None, self._node)
        self._zero = length  # Were its inputs constant, ORT would make it on loading the model.
        try:
            for value, step in self._steps.items():
                self._made[value] = self._made.get(value) or step(inside)
            counts = [
                before.op("Size", x) if isinstance(x, ir.Value) else before.size(x)
                for x in self._given
            ]
        except ops.Unknown:
            ops.discard(choice)
            return last.outputs[0]
        flags = [before.cast(x, ir.DataType.BOOL) for x in (before.is_zero(length), *counts)]
        choice.replace_input_with(0, before.fold("And", flags))
        for graph, value in (then, inside.op("Shape", self._made[self._piece])), (other, otherwise):
            graph.outputs.append(loop.export(analysis, graph, value))
            graph.outputs[0].shape = ir.Shape([None])
        last.replace_input_with(0, loop.add_output(choice))
        return last.outputs[0]

    def _plan(self, value: ir.Value) -> None:
        if value not in self._steps:
            self._steps[value] = self._step(value)

    def _step(self, value: ir.Value) -> Callable[[Builder], ir.Value]:
        fact, tensor = self._analysis[value], ops.fixed_tensor(value)
        if fact.sequence or isinstance(value.type, ir.SequenceType | ir.OptionalType):
            raise ops.Unknown("it reads what is not a tensor")
        if tensor is not None and tensor.size <= facts.SMALL:
            return lambda build: build.op("Constant", value=tensor)
        if value in self._initials:
            self._plan(self._initials[value])
            return lambda _: self._made[self._initials[value]]
        if tensor is None and value.graph is not self._body:
            self._given[value] = None
            return lambda _: value
        if fact.dtype in _INDICES and fact.values and self._is_fixed(fact.values):
            return partial(_numbers, fact, fact.dtype)
        if self._is_fixed(fact.shape) and not (fact.elements and self._is_measure(value)):
            shape = fact.shape or ()
            self._given.update((size, None) for size in shape if not sym.le(1, size))
            return lambda b: b.filled(1, fact.dtype, b.op("Add", b.sizes(shape), self._zero))
        node, self._copied = value.producer(), self._copied + 1
        if node is None or node.domain not in ops.ORT_DOMAINS or self._copied > _MOST_NODES:
            raise ops.Unknown("it is not made by a few of ORT's operators")
        indices = [x for x in node.inputs if self._analysis[x].dtype in _INDICES]
        harmless = node.op_type in _ANY_INTEGERS or all(map(self._is_measure, indices))
        if not harmless or node.op_type in (*ops.SELECTING, "EPContext") or ops.subgraphs(node):
            raise ops.Unknown("the data may decide its shape, or make it fail")
        for operand in filter(None, node.inputs):
            self._plan(operand)
        return partial(self._copy, node, value)

    def _is_fixed(self, numbers: Shape | None) -> bool:
        return numbers is not None and not any(
            self._analysis.varies(x, self._body) for x in numbers
        )

    def _is_measure(self, value: ir.Value | None, depth: int = 0) -> bool:
        """Whether these are a few numbers that follow from shapes alone."""
        if value is not None and value not in self._measures:
            node, tensor = value.producer(), ops.fixed_tensor(value)
            if tensor is not None or self._is_fixed(self._analysis[value].values):
                found = tensor is None or tensor.size <= facts.SMALL
            elif node is None or value.graph is not self._body or depth > _MOST_NODES:
                found = False
            else:
                plain = ops.op(node) in RULES
                found = ops.op(node) in ("Shape", "Size") or (
                    plain and all(self._is_measure(x, depth + 1) for x in node.inputs)
                )
            self._measures[value] = found
        return value is None or self._measures[value]

    def _copy(self, node: ir.Node, value: ir.Value, build: Builder) -> ir.Value:
        inputs = [x and self._made[x] for x in node.inputs]
        outputs = [new_value() if x.name else ir.Value(name="") for x in node.outputs]
        attributes = node.attributes.values()
        build.add(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=""))
        self._made.update(zip(node.outputs, outputs, strict=True))
        return self._made[value]


def _numbers(fact: facts.Fact, dtype: ir.DataType, build: Builder) -> ir.Value:
    flat = build.sizes(fact.values or ())
    return build.cast(build.op("Reshape", flat, build.constant(fact.shape)), dtype)
