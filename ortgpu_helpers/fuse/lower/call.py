"""Lowers one node that is not control flow: it takes the lowered inputs, and gives the results.

`lower_operator` checks the inputs' types, asks the symbolic evaluator of `graph.analysis` for the
outputs' shapes, and calls the operator's function with a `LowerContext`. It then attaches to each
result what the evaluator knows of its elements.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts, ops
from ...graph.analysis.infer import infer
from ...graph.facts import Fact
from ...symbolic import Shape
from ..ir.expr import INT64, index
from ..ir.program import Fault
from ..refusal import Kind, Name, Refusal, data_dependent_shape, invalid
from .builder import MAX_INLINE_INTEGERS, LazyTensor, ProgramBuilder, facts_of
from .sizes import Sizes

# These cannot fail once the evaluator knows every element of the result, so they need no lowering.
_FOLDED_BY_EVALUATOR = frozenset(["Gather", "Shape", "Unsqueeze"])
# These make a shape of the elements of an input.
_TAKING_A_SHAPE = frozenset(["ConstantOfShape", "Expand", "Range", "Reshape"])
# ORT's optimiser writes these into any opset. Each has the types of this operator in the newest.
_IN_ANY_OPSET = {
    "LayerNormalization": "LayerNormalization",
    "SimplifiedLayerNormalization": "RMSNormalization",
}
_NEWEST_OPSET = onnx.defs.onnx_opset_version()
_MAX_FLOAT_SIZES = 4  # Elements. The evaluator follows no longer float tensor into a shape.
_MAX_APPLIED_RESULTS = 3  # As many as any operator has that another one is lowered by.


@dataclass(frozen=True)
class LowerContext:
    """One node with its lowered inputs, as an operator's function is given it.

    `call[k]` is input k, which must be present.
    """

    builder: ProgramBuilder
    node: ir.Node
    inputs: Sequence[LazyTensor | None]
    inferred: Sequence[Fact]
    """What the evaluator knows of each output."""
    operators: Mapping[str, Operator]

    def __getitem__(self, k: int) -> LazyTensor:
        x = self.optional(k)
        if x is None:
            raise invalid(f"input {k} is missing")
        return x

    def optional(self, k: int) -> LazyTensor | None:
        return self.inputs[k] if k < len(self.inputs) else None

    @property
    def operands(self) -> list[LazyTensor]:
        """All the inputs, none of which may be left out."""
        return [self[k] for k in range(len(self.inputs))]

    @property
    def facts(self) -> list[Fact | None]:
        return facts_of(self.inputs)

    @property
    def sizes(self) -> Sizes:
        return self.builder.sizes

    def attribute(self, name: str, default: Any = None) -> Any:
        return ops.attribute(self.node, name, default)

    def attributes(self, *names: str) -> dict[str, Any]:
        """Return the values of those of these attributes that the node has."""
        return {name: self.attribute(name) for name in names if name in self.node.attributes}

    def axis(self, default: int = 0) -> int:
        """Return the `axis` attribute, counted from the front of input 0."""
        return ops.axis(self.attribute("axis", default), self[0].rank)

    def shape(self, k: int = 0) -> Shape:
        """Return the evaluator's shape for output k."""
        return self.checked_shape(self.inferred[k].shape)

    def checked_shape(self, shape: Shape | None) -> Shape:
        """Return a shape, after refusing one that depends on the data or has a negative size."""
        if shape is None or not all(map(self.sizes.is_computable, shape)):
            raise data_dependent_shape()
        for size in shape:
            self.sizes.require_at_least(size, 0, "a size is negative")
        return shape

    def fault(self, error: type[Exception], message: str, limit: sym.Int = 0) -> Fault:
        """Return a run-time error that names this node, for `ProgramBuilder.check`.

        The message may hold `{value}`, and also `{limit}` if the limit is invariant. The host does
        not learn in which step a fault happened, so it cannot work out any other limit.
        """
        node = str(Name.of(self.builder.caller or self.node))
        escaped = node.replace("{", "{{").replace("}", "}}")
        return Fault(error, f"{escaped}: {message}", limit if self.sizes.is_invariant(limit) else 0)

    def apply(self, op: str, *inputs: LazyTensor | None, **attributes: Any) -> list[LazyTensor]:
        """Lower one of ONNX's operators, in its newest form, as a part of this node."""
        values = [ir.Value() if x else None for x in inputs]
        node = ir.node(op, values, attributes, num_outputs=_MAX_APPLIED_RESULTS)
        with self.builder.defining(self.node, _NEWEST_OPSET):
            return _lower(self.builder, node, inputs, self.operators)

    def op(self, op: str, *inputs: LazyTensor | None, **attributes: Any) -> LazyTensor:
        """Return the first result of `apply`."""
        return self.apply(op, *inputs, **attributes)[0]


Operator = Callable[[LowerContext], LazyTensor | list[LazyTensor]]


def operator_of(node: ir.Node) -> str:
    """Return a node's key in a table of operators."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def lower_operator(
    builder: ProgramBuilder,
    node: ir.Node,
    inputs: Sequence[LazyTensor | None],
    operators: Mapping[str, Operator],
) -> list[LazyTensor]:
    """Return a node's results, from an earlier node like it where that is possible.

    The layers of a model repeat their arithmetic on sizes, which is lowered only once. A throwaway
    pass needs nothing but shapes, so it reuses any node whose inputs had the same shapes.
    """
    only_shapes_matter = builder.sizes.is_throwaway or ops.op(node) == "Shape"
    key = (
        operator_of(node),
        len(node.outputs),
        *((name, _hashable(attribute.value)) for name, attribute in node.attributes.items()),
        *(x and _input_key(x, by_shape=only_shapes_matter) for x in inputs),
    )
    results = builder.lowered_nodes.get(key)
    if results is None:
        results = _lower(builder, node, inputs, operators)
        if only_shapes_matter or all(_integer_values(x) is not None for x in results):
            builder.lowered_nodes[key] = results
    return results


def _hashable(value: Any) -> Hashable:
    return tuple(value) if isinstance(value, list) else value


def _integer_values(x: LazyTensor) -> Shape | None:
    """Return a formula for each element, or None if the evaluator lacks one or they are floats."""
    return None if x.inferred is None or x.dtype.is_floating_point() else x.inferred.values


def _input_key(x: LazyTensor, *, by_shape: bool) -> Hashable:
    """Return a key that is equal for inputs that give the same results, or `by_shape` shapes."""
    values = _integer_values(x)
    if values is not None:
        return x.dtype, x.shape, values
    limit = _MAX_FLOAT_SIZES if x.dtype.is_floating_point() else facts.MAX_LISTED_ELEMENTS
    may_hold_sizes = facts.small_sizes(x.shape, limit) is not None
    return (x.dtype, x.shape) if by_shape and not may_hold_sizes else (x.shape, x.at)


def _lower(
    builder: ProgramBuilder,
    node: ir.Node,
    inputs: Sequence[LazyTensor | None],
    operators: Mapping[str, Operator],
) -> list[LazyTensor]:
    """Return a node's results, with no look at earlier nodes."""
    sizes, op = builder.sizes, ops.op(node)
    if sizes.unit_formulas:
        inputs = [x and _with_plain_ones(sizes, x) for x in inputs]
    if op in _TAKING_A_SHAPE and sizes.growing_symbols:
        inputs = [x and _with_growing_symbols(sizes, x) for x in inputs]
    dtypes = [x and x.dtype for x in inputs]
    if op in _IN_ANY_OPSET:
        _check_types(_IN_ANY_OPSET[op], _NEWEST_OPSET, *dtypes)
    elif op:
        _check_types(op, builder.opset, *dtypes)
    inferred = _infer(sizes, node, facts_of(inputs))
    if op in _FOLDED_BY_EVALUATOR and (folded := _as_list_of_sizes(inferred[0], sizes)):
        return [folded]
    returned = operators[operator_of(node)](
        LowerContext(builder, node, inputs, inferred, operators)
    )
    results = [returned] if isinstance(returned, LazyTensor) else returned
    if not all(sizes.is_computable(size) for x in results for size in x.shape):
        raise data_dependent_shape()
    # An input that passes through stays the same object, which is how states are recognised.
    return [
        result if any(result is x for x in inputs) else _finish(builder, result, fact)
        for result, fact in zip(results, inferred, strict=False)
    ]


def _finish(builder: ProgramBuilder, x: LazyTensor, fact: Fact) -> LazyTensor:
    """Return a result with all that either the evaluator or its lowering knows of its elements."""
    if x.dtype == INT64 and x.shape in ((), (1,)) and fact.values is None:
        formula = x.item.symbolic
        if formula is not None:
            fact = facts.of_values(INT64, x.shape, [formula])
    if fact.shape == x.shape and (folded := _as_list_of_sizes(fact, builder.sizes)):
        return folded
    return builder.make_cheap(x.with_fact(fact))


def _with_plain_ones(sizes: Sizes, x: LazyTensor) -> LazyTensor:
    """Return `x` with a plain 1 for each size of its shape that is one of the unit formulas."""
    shape = tuple(map(sizes.one_if_unit, x.shape))
    return x if shape == x.shape else x.view(shape, tuple)


def _with_growing_symbols(sizes: Sizes, x: LazyTensor) -> LazyTensor:
    """Return a list of sizes with its elements in terms of growing sizes, where that is shorter."""
    values = _integer_values(x) or ()
    rewritten = tuple(map(sizes.in_growing_symbols, values))
    if rewritten == values:
        return x
    return replace(x, inferred=facts.of_values(x.dtype, x.shape, rewritten))


def _as_list_of_sizes(fact: Fact, sizes: Sizes) -> LazyTensor | None:
    """Return a size, or a short list of them, built from the evaluator's formulas alone.

    Return None for any other tensor. Most nodes of an exported model give such lists.
    """
    values = fact.values if fact.dtype == INT64 and fact.rank in (0, 1) else None
    if not values or len(values) > MAX_INLINE_INTEGERS or not all(map(sizes.is_computable, values)):
        return None
    return LazyTensor.of_sizes(values) if fact.rank else LazyTensor.filled((), index(values[0]))


@cache
def _check_types(op_type: str, opset: int, *dtypes: ir.DataType | None) -> None:
    """Refuse input types that the operator's schema forbids.

    ORT never sees a fused body. So a loop with such a node is left to ORT, which reports it.
    """
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        raise invalid(f"opset {opset} has no such operator") from None
    formals = schema.inputs
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    bound: dict[str, ir.DataType] = {}  # Inputs that share a type parameter must agree.
    for k, dtype in enumerate(dtypes):
        parameter = formals[min(k, len(formals) - 1)].type_str  # The last may be variadic.
        if not dtype:
            continue
        is_allowed = f"tensor({dtype.name.lower()})" in allowed.get(parameter, [parameter])
        if not is_allowed or bound.setdefault(parameter, dtype) != dtype:
            raise invalid(f"input {k} cannot be of type {dtype}")


def _infer(sizes: Sizes, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
    """Return what the evaluator knows of a node's outputs.

    TensorFlow's exports pass sizes through int32, where the evaluator loses them unless it can
    prove that they fit. It is then allowed to assume so, and the program depends on that.
    """
    proved = infer(node, inputs)
    first = proved[0]
    # A large tensor's formula runs later, when nothing would check what it assumes.
    if first.dtype != ir.DataType.INT32 or first.elements is None or first.values is not None:
        return proved
    assumptions: list[tuple[sym.Int, int, int]] = []
    assumed = infer(node, inputs, assume=lambda *bounds: assumptions.append(bounds))
    if assumed[0].values is None or not all(sizes.is_computable(x) for x, _, _ in assumptions):
        return proved
    for x, low, high in assumptions:
        sizes.require(x, low, high, Refusal(Kind.LONG_AXIS, "a size does not fit int32"))
    return assumed
