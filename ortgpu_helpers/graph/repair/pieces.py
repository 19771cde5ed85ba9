"""Takes a loop and a piece of one of its scan outputs, and gives that piece's shape with no run.

After no iterations a scan output should have the shape [0, *piece shape], though no piece was ever
made. `zero_trip` and `empty_scan` both need that shape. It comes from three places, best first:

1. The analysis, where it knows a size in terms of values from outside the loop.
2. A `DryRun`, where the analysis has no rule for some operator. It is a copy of the last few nodes
   before the piece, which the model runs on tensors of ones just to measure the result.
3. The model's declaration.
"""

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

_Recipe: TypeAlias = Callable[[Builder], ir.Value]
"""Builds a dry run's stand-in for one value of the body."""

_MAX_DRY_RUN_NODES = 100  # Nodes that one dry run may copy. This bounds how much the model grows.
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)

_TAKES_ANY_INTEGERS = ("Cast", "DequantizeLinear", "Identity", "Squeeze", "Transpose", "Unsqueeze")
"""Operators whose integer data are never indices, so that ones can stand for them."""


def sizes(
    build: Builder, loop_node: ir.Node, piece: ir.Value, declared: Declared
) -> list[Size | None] | None:
    """Return each size of a piece as it is proved, or else as it is declared, or else None.

    Returns None if not even the rank is proved or declared.
    """
    analysis = build.analysis
    proved = analysis.piece(loop_node, piece).shape
    declaration = declared.get(piece, piece.shape)
    result: list[Size | None] = [x if isinstance(x, int) else None for x in declaration or ()]
    if proved is None:
        return None if declaration is None else result
    if len(result) != len(proved):
        result = [None] * len(proved)
    # A size may divide by another that is 0. The piece is then empty, whatever the quotient.
    build.allows_zero_divisor = True
    for axis, size in enumerate(proved):
        if not analysis.varies(size, ops.body(loop_node)):
            with contextlib.suppress(ops.Unknown):
                result[axis] = size if isinstance(size, int) else build.size(size)
    return result


class DryRun:
    """Gets a piece's shape from ORT's own kernels, by running the last nodes before the piece.

    The nodes are copied into an If that runs only when the loop has no iterations. Tensors of ones
    stand in for the values of the body whose shapes are known. For a piece `Op(f(x[i]), w)`:

        if trips == 0:
            shape = Shape(Op(ones(shape of f(x[i])), w))

    The constructor only plans the dry run, and changes nothing. `shape` then builds it.
    """

    def __init__(self, analysis: Analysis, loop_node: ir.Node, piece: ir.Value) -> None:
        self._analysis, self._loop, self._piece = analysis, loop_node, piece
        self._body = ops.body(loop_node)
        ports = ops.Ports(loop_node)
        self._initials = dict(zip(ports.currents, ports.initials, strict=True))
        # A recipe for each value that the piece needs, with operands before their readers.
        self._recipes: dict[ir.Value, _Recipe] = {}
        # An ordered set of the outer tensors that must not be empty, and the sizes that must not be
        # 0. Not every kernel takes an empty tensor.
        self._must_be_nonzero: dict[ir.Value | Int, None] = {}
        self._stand_ins: dict[ir.Value, ir.Value] = {}
        self._follows_shapes: dict[ir.Value, bool] = {}
        self._copied_nodes = 0
        self._plan(piece)

    @classmethod
    def of(cls, analysis: Analysis, loop_node: ir.Node, piece: ir.Value) -> DryRun | None:
        """Plan a dry run, or return None if the data could decide the shape or make it fail."""
        try:
            return cls(analysis, loop_node, piece)
        except ops.Unknown:
            return None

    def shape(self, build: Builder, length: ir.Value, otherwise: ir.Value) -> ir.Value:
        """Build the dry run, and return the shape that it finds.

        The result is `otherwise` unless `length` is 0 and none of the dry run's inputs is empty.
        """
        analysis = self._analysis
        # This Identity gives the result, whether or not the If before it can be built.
        result = ir.node("Identity", [otherwise], outputs=[new_value()], name="")
        build.add(result)
        if_node, then_branch, else_branch = loop.add_empty_if(
            Builder.before(analysis, result), None, "dry_run", "no_dry_run"
        )
        before = Builder(analysis, build.graph, if_node, self._loop)
        inside = Builder(analysis, then_branch, None, self._loop)
        self._length = length
        try:
            for value, recipe in self._recipes.items():
                if value not in self._stand_ins:
                    self._stand_ins[value] = recipe(inside)
            counts = [
                before.op("Size", x) if isinstance(x, ir.Value) else before.size(x)
                for x in self._must_be_nonzero
            ]
        except ops.Unknown:
            ops.discard(if_node)
            return result.outputs[0]

        conditions = [before.cast(x, ir.DataType.BOOL) for x in (before.is_zero(length), *counts)]
        if_node.replace_input_with(0, before.fold("And", conditions))
        measured = inside.op("Shape", self._stand_ins[self._piece])
        for branch, shape in (then_branch, measured), (else_branch, otherwise):
            branch.outputs.append(loop.export(analysis, branch, shape))
            branch.outputs[0].shape = ir.Shape([None])
        result.replace_input_with(0, loop.add_output(if_node))
        return result.outputs[0]

    def _plan(self, value: ir.Value) -> None:
        if value not in self._recipes:
            self._recipes[value] = self._choose_recipe(value)

    def _choose_recipe(self, value: ir.Value) -> _Recipe:
        """Return how to build a value's stand-in, having planned all that it needs first."""
        fact, tensor = self._analysis[value], ops.fixed_tensor(value)
        if fact.sequence or isinstance(value.type, ir.SequenceType | ir.OptionalType):
            raise ops.Unknown("it reads what is not a tensor")
        # A small constant may hold sizes or axes, so it keeps its values.
        if tensor is not None and tensor.size <= facts.MAX_LISTED_ELEMENTS:
            return lambda build: build.op("Constant", value=tensor)
        # A state is what it would be in the first iteration.
        if value in self._initials:
            self._plan(self._initials[value])
            return lambda _: self._stand_ins[self._initials[value]]
        # A value from outside the loop is used as it is.
        if tensor is None and value.graph is not self._body:
            self._must_be_nonzero[value] = None
            return lambda _: value
        # Integers that the analysis knows are computed afresh.
        if fact.dtype in _INDEX_TYPES and fact.values and self._is_invariant(fact.values):
            return partial(_known_integers, fact, fact.dtype)
        # Any other tensor of known shape becomes ones, unless its values may set a later shape.
        if self._is_invariant(fact.shape) and not (fact.elements and self._is_from_shapes(value)):
            shape = fact.shape or ()
            self._must_be_nonzero.update((size, None) for size in shape if not sym.le(1, size))
            return partial(self._ones, fact.dtype, shape)
        return self._plan_copy(value)

    def _plan_copy(self, value: ir.Value) -> _Recipe:
        """Plan to copy the node that makes a value. Raises `ops.Unknown` if that is not safe."""
        node = value.producer()
        self._copied_nodes += 1
        is_too_many = self._copied_nodes > _MAX_DRY_RUN_NODES
        if node is None or node.domain not in ops.ORT_DOMAINS or is_too_many:
            raise ops.Unknown("it is not made by a few of ORT's operators")
        indices = [x for x in node.inputs if self._analysis[x].dtype in _INDEX_TYPES]
        is_safe = node.op_type in _TAKES_ANY_INTEGERS or all(map(self._is_from_shapes, indices))
        if (
            not is_safe
            or node.op_type in (*ops.DATA_DEPENDENT_SIZE, "EPContext")
            or ops.subgraphs(node)
        ):
            raise ops.Unknown("the data may decide its shape, or make it fail")
        for operand in node.inputs:
            if operand is not None:
                self._plan(operand)
        return partial(self._copy, node, value)

    def _is_invariant(self, numbers: Shape | None) -> bool:
        """Return whether these integers are known, and the same in every iteration."""
        if numbers is None:
            return False
        return not any(self._analysis.varies(x, self._body) for x in numbers)

    def _is_from_shapes(self, value: ir.Value | None, depth: int = 0) -> bool:
        """Return whether a value is absent, or a few numbers that follow from shapes alone."""
        if value is None:
            return True
        if value not in self._follows_shapes:
            node, tensor = value.producer(), ops.fixed_tensor(value)
            if tensor is not None:
                answer = tensor.size <= facts.MAX_LISTED_ELEMENTS
            elif self._is_invariant(self._analysis[value].values):
                answer = True
            elif node is None or value.graph is not self._body or depth > _MAX_DRY_RUN_NODES:
                answer = False
            elif ops.op(node) in ("Shape", "Size"):
                answer = True
            else:
                answer = ops.op(node) in RULES and all(
                    self._is_from_shapes(operand, depth + 1) for operand in node.inputs
                )
            self._follows_shapes[value] = answer
        return self._follows_shapes[value]

    def _ones(self, dtype: ir.DataType | None, shape: Shape, build: Builder) -> ir.Value:
        """Build a tensor of ones.

        The length is 0 whenever the dry run runs. Adding it keeps the shape from being constant, as
        ORT would then run the dry run while it loads the model.
        """
        return build.filled(1, dtype, build.op("Add", build.sizes(shape), self._length))

    def _copy(self, node: ir.Node, value: ir.Value, build: Builder) -> ir.Value:
        """Build a copy of a node that reads stand-ins, and return the stand-in for `value`."""
        inputs = [None if x is None else self._stand_ins[x] for x in node.inputs]
        outputs = [new_value() if x.name else ir.Value(name="") for x in node.outputs]
        attributes = node.attributes.values()
        build.add(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=""))
        self._stand_ins.update(zip(node.outputs, outputs, strict=True))
        return self._stand_ins[value]


def _known_integers(fact: facts.Fact, dtype: ir.DataType, build: Builder) -> ir.Value:
    """Build the small integer tensor whose elements a fact lists."""
    flat = build.sizes(fact.values or ())
    return build.cast(build.op("Reshape", flat, build.constant(fact.shape)), dtype)
