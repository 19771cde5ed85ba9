"""One operator's node: what its lowering is given, and what is done before and after that."""

from __future__ import annotations

import re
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
from .builder import LazyTensor, ProgramBuilder, facts_of
from .sizes import Sizes

# These cannot fail once the evaluator knows every element of the result.
_ON_SIZES = frozenset(["Gather", "Shape", "Unsqueeze"])
_SHAPING = frozenset(["ConstantOfShape", "Expand", "Range", "Reshape"])
# ORT's optimiser writes these into any opset.
_EARLY = {
    "LayerNormalization": "LayerNormalization",
    "SimplifiedLayerNormalization": "RMSNormalization",
}
_NEWEST = onnx.defs.onnx_opset_version()


@dataclass(frozen=True)
class LowerContext:
    """One node with its lowered inputs: what an operator is given."""

    builder: ProgramBuilder
    node: ir.Node
    inputs: Sequence[LazyTensor | None]
    inferred: Sequence[Fact]
    operators: Mapping[str, Operator]

    def __getitem__(self, k: int) -> LazyTensor:
        found = self.optional(k)
        if found is None:
            raise invalid(f"input {k} is missing")
        return found

    def optional(self, k: int) -> LazyTensor | None:
        return self.inputs[k] if k < len(self.inputs) else None

    @property
    def operands(self) -> list[LazyTensor]:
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
        """Those of these that the node has."""
        return {name: self.attribute(name) for name in names if name in self.node.attributes}

    def axis(self, default: int = 0) -> int:
        return ops.axis(self.attribute("axis", default), self[0].rank)

    def shape(self, k: int = 0) -> Shape:
        """The evaluator's shape for an output."""
        shape = self.inferred[k].shape
        if shape is None or not all(map(self.sizes.bounded, shape)):
            raise data_dependent_shape()
        for size in shape:
            self.sizes.require(size, 0, 2**63, "a size is negative")
        return shape

    def fault(self, error: type[Exception], message: str, limit: sym.Int = 0) -> Fault:
        place = str(Name.of(self.builder.caller or self.node)).replace("{", "{{").replace("}", "}}")
        if not self.sizes.fixed(limit):  # The host does not learn in which step it was.
            message, limit = re.sub(r"size (of )?\{limit\}", "changing size", message), 0
        return Fault(error, f"{place}: {message}", limit)

    def apply(self, op: str, *inputs: LazyTensor | None, **attributes: Any) -> list[LazyTensor]:
        """The first three results of one of ONNX's operators."""
        node = ir.node(op, [ir.Value() if x else None for x in inputs], attributes, num_outputs=3)
        with self.builder.defining(self.node, _NEWEST):
            return _lower(self.builder, node, inputs, self.operators)

    def op(self, op: str, *inputs: LazyTensor | None, **attributes: Any) -> LazyTensor:
        return self.apply(op, *inputs, **attributes)[0]


Operator = Callable[[LowerContext], LazyTensor | list[LazyTensor]]


def operator_of(node: ir.Node) -> str:
    """Its key in a table of operators."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def lower_operator(
    builder: ProgramBuilder,
    node: ir.Node,
    inputs: Sequence[LazyTensor | None],
    operators: Mapping[str, Operator],
) -> list[LazyTensor]:
    """A model's layers repeat their arithmetic on sizes, which is done once.

    So is everything else that they repeat, in a pass that only learns shapes.
    """
    alike = builder.sizes.guessing or ops.op(node) == "Shape"
    key = (
        operator_of(node),
        len(node.outputs),
        *((name, _hashable(found.value)) for name, found in node.attributes.items()),
        *(x and _identity(x, by_shape=alike) for x in inputs),
    )
    if (results := builder.results.get(key)) is None:
        results = _lower(builder, node, inputs, operators)
        if alike or all(x.inferred and _integers(x) is not None for x in results):
            builder.results[key] = results
    return results


def _hashable(value: Any) -> Hashable:
    return tuple(value) if isinstance(value, list) else value


def _integers(x: LazyTensor) -> Shape | None:
    return None if x.inferred is None or x.dtype.is_floating_point() else x.inferred.values


def _identity(x: LazyTensor, *, by_shape: bool) -> Hashable:
    """Shapes can depend on the elements of a tensor that has few."""
    if (values := _integers(x)) is not None:
        return x.dtype, x.shape, values
    few = facts.small_sizes(x.shape, 4 if x.dtype.is_floating_point() else facts.SMALL)
    return (x.dtype, x.shape) if by_shape and few is None else (x.shape, x.at)


def _lower(
    builder: ProgramBuilder,
    node: ir.Node,
    inputs: Sequence[LazyTensor | None],
    operators: Mapping[str, Operator],
) -> list[LazyTensor]:
    sizes, name = builder.sizes, ops.op(node)
    if sizes.ones:
        inputs = [x and _with_ones(sizes, x) for x in inputs]
    if name in _SHAPING and sizes.aliases:
        inputs = [x and _with_aliases(sizes, x) for x in inputs]
    if name:
        schema = (_EARLY[name], _NEWEST) if name in _EARLY else (name, builder.opset)
        _check_types(*schema, *(x and x.dtype for x in inputs))
    inferred = _infer(sizes, node, facts_of(inputs))
    if name in _ON_SIZES and (known := _sizes_in(inferred[0], sizes)):
        return [known]
    made = operators[operator_of(node)](LowerContext(builder, node, inputs, inferred, operators))
    results = [made] if isinstance(made, LazyTensor) else made
    if not all(sizes.bounded(size) for x in results for size in x.shape):
        raise data_dependent_shape()
    return [
        x if any(x is given for given in inputs) else _settled(builder, x, fact)
        for x, fact in zip(results, inferred, strict=False)
    ]


def _settled(builder: ProgramBuilder, x: LazyTensor, fact: Fact) -> LazyTensor:
    if x.dtype == INT64 and x.shape in ((), (1,)) and fact.values is None:
        fact = (
            facts.of_values(INT64, x.shape, [x.item.symbolic])
            if x.item.symbolic is not None
            else fact
        )
    if fact.shape == x.shape and (known := _sizes_in(fact, builder.sizes)):
        return known
    return builder.settle(x.knowing(fact))


def _with_ones(sizes: Sizes, x: LazyTensor) -> LazyTensor:
    shape = tuple(map(sizes.unit, x.shape))
    return x if shape == x.shape else x.view(shape, tuple)


def _with_aliases(sizes: Sizes, x: LazyTensor) -> LazyTensor:
    values = _integers(x) or ()
    if (renamed := tuple(map(sizes.alias, values))) == values:
        return x
    return replace(x, inferred=facts.of_values(x.dtype, x.shape, renamed))


def _sizes_in(fact: Fact, sizes: Sizes) -> LazyTensor | None:
    """A short list of sizes, straight from the evaluator. Exports are mostly such nodes."""
    values = fact.values if fact.dtype == INT64 and fact.rank in (0, 1) else None
    if not values or len(values) > 8 or not all(map(sizes.bounded, values)):
        return None
    return LazyTensor.of_sizes(values) if fact.rank else LazyTensor.filled((), index(values[0]))


@cache
def _check_types(op_type: str, opset: int, *dtypes: ir.DataType | None) -> None:
    """ORT never sees a fused body, so a node that it would refuse has to be left to it."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        raise invalid(f"opset {opset} has no such operator") from None
    formals, chosen = schema.inputs, dict[str, ir.DataType]()
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    for k, dtype in enumerate(dtypes):
        kind = formals[min(k, len(formals) - 1)].type_str
        if dtype and (
            f"tensor({dtype.name.lower()})" not in allowed.get(kind, [kind])
            or chosen.setdefault(kind, dtype) != dtype
        ):
            raise invalid(f"input {k} cannot be of type {dtype}")


def _infer(sizes: Sizes, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
    """TensorFlow's exports pass sizes through int32. The program then depends on their fitting."""
    proved = infer(node, inputs)
    first = proved[0]
    # A large tensor's formula runs later, when nothing would check what it assumes.
    if first.dtype != ir.DataType.INT32 or first.elements is None or first.values is not None:
        return proved
    assumed: list[tuple[sym.Int, int, int]] = []
    hoped = infer(node, inputs, assume=lambda *span: assumed.append(span))
    if hoped[0].values is None or not all(sizes.bounded(x) for x, _, _ in assumed):
        return proved
    for span in assumed:
        sizes.require(*span, Refusal(Kind.LONG_AXIS, "a size does not fit int32"))
    return hoped
