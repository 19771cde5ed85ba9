"""Uses ONNX's own operator schemas, in two ways.

`fault` takes a node and says what is malformed about it. `infer` takes a node that has no rule of
ours, with its inputs' facts, and gives what ONNX's shape inference finds for its outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import onnx
import onnx_ir as ir

from ...symbolic import Int
from .. import facts, ops
from ..facts import Fact
from .infer import RULES

# The operators whose inputs and attributes the analysis and the rewrites read without checking.
_CHECKED_OPERATORS = frozenset([*RULES, "If", "Loop", "Scan"])

# ONNX infers the right sizes for these operators. For any other, only the rank is used, because
# ONNX takes some unknown sizes for 0, as it does in Attention.
_TRUSTED_OPERATORS = frozenset(
    """BatchNormalization Bernoulli ConvInteger ConvTranspose DepthToSpace DequantizeLinear Det
    Dropout DynamicQuantizeLinear EyeLike GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization GRU InstanceNormalization LRN LSTM MatMulInteger MeanVarianceNormalization
    OneHot QLinearConv QLinearMatMul QuantizeLinear RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike RNN RotaryEmbedding SpaceToDepth""".split()
)

_INFERENCE_ERRORS = (
    KeyError,
    ValueError,
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class _AttributeSchema(NamedTuple):
    """What an operator's schema says about one attribute."""

    name: str
    type: ir.AttributeType
    required: bool


@functools.cache
def _requirements(op_type: str, opset: int) -> tuple[dict[int, str], list[_AttributeSchema]]:
    """Return the names of an operator's required inputs, by index, and all of its attributes."""
    schema = onnx.defs.get_schema(op_type, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    required_inputs = {
        index: formal.name
        for index, formal in enumerate(schema.inputs)
        if formal.option != optional and formal.min_arity
    }
    attributes = [
        _AttributeSchema(name, ir.AttributeType(int(cast(int, attr.type))), attr.required)
        for name, attr in schema.attributes.items()
    ]
    return required_inputs, attributes


def fault(node: ir.Node, opset: int) -> str | None:
    """Return what is malformed about a node, as a phrase to follow its name, or None if nothing is.

    This checks only what the analysis and the rewrites rely on.
    """
    if ops.op(node) not in _CHECKED_OPERATORS or not onnx.defs.has(node.op_type, opset):
        return None
    required_inputs, attributes = _requirements(node.op_type, opset)
    for index, name in required_inputs.items():
        if index >= len(node.inputs) or node.inputs[index] is None:
            return f"lacks its input {name}"
    if not node.outputs:
        return "has no output"
    for expected in attributes:
        actual = node.attributes.data.get(expected.name)
        is_missing = actual is None and expected.required
        if is_missing or (actual is not None and actual.type != expected.type):
            return f"needs an attribute {expected.name} of type {expected.type.name}"
    if node.op_type == "If" and len({len(graph.outputs) for graph in ops.branches(node)}) > 1:
        return "has branches with different numbers of outputs"
    needed = len(node.outputs)
    if node.op_type == "Loop":
        needed += 1  # The body also returns the condition.
    if any(len(graph.outputs) < needed for graph in ops.subgraphs(node)):
        return "has more outputs than its subgraph gives"
    return None


def infer(
    node: ir.Node,
    inputs: Sequence[Fact | None],
    opsets: Mapping[str, int],
    fresh: Callable[[], Int],
) -> list[Fact]:
    """Return a fact for each output of the node, or an empty list if ONNX cannot tell."""
    if ops.subgraphs(node):
        return []
    if not onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain):
        return [_declared_rank(value, fresh) for value in node.outputs]
    output_types = _ask_onnx(node, inputs, opsets)
    if output_types is None:
        return []
    size_by_name = {_dim_name(size): size for fact in inputs if fact for size in fact.shape or ()}

    def size_of(dim: onnx.TensorShapeProto.Dimension) -> Int:
        if not _has_trusted_sizes(node):
            return fresh()
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return size_by_name[dim.dim_param] if dim.dim_param in size_by_name else fresh()

    results = []
    for value in node.outputs:
        tensor = output_types.get(value.name or "", onnx.TypeProto()).tensor_type
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        shape = tuple(map(size_of, tensor.shape.dim)) if tensor.HasField("shape") else None
        results.append(Fact(dtype, shape))
    return results


def _declared_rank(value: ir.Value, fresh: Callable[[], Int]) -> Fact:
    """Return the declared type and rank of a custom operator's output, with unknown sizes."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return Fact()
    return Fact(value.dtype, tuple(fresh() for _ in value.shape))


def _has_trusted_sizes(node: ir.Node) -> bool:
    """Return whether the sizes that ONNX infers for this node can be used, besides its ranks."""
    padding = ops.attribute(node, "auto_pad", "NOTSET")
    return ops.op(node) in _TRUSTED_OPERATORS and not padding.startswith("SAME")


def _dim_name(size: Int) -> str:
    """Return the name under which a size passes through ONNX's inference."""
    return f"={size}"


def _ask_onnx(
    node: ir.Node, inputs: Sequence[Fact | None], opsets: Mapping[str, int]
) -> dict[str, onnx.TypeProto] | None:
    """Return the types that ONNX infers, by output name, or None if it cannot infer them."""
    input_types, input_data = {}, {}
    for value, fact in zip(node.inputs, inputs, strict=True):
        if value is None or fact is None:
            continue
        if fact.dtype is None or fact.sequence or not value.name:
            return None
        dims = [size if isinstance(size, int) else _dim_name(size) for size in fact.shape or ()]
        input_types[value.name] = onnx.helper.make_tensor_type_proto(
            fact.dtype, None if fact.shape is None else dims
        )
        tensor = ops.fixed_tensor(value)
        if tensor is not None and tensor.size <= facts.MAX_LISTED_ELEMENTS:
            input_data[value.name] = onnx.numpy_helper.from_array(tensor.numpy())
        elif fact.values and all(isinstance(x, int) for x in fact.values):
            array = np.array(fact.values, fact.dtype.numpy()).reshape(np.array(dims, int))
            input_data[value.name] = onnx.numpy_helper.from_array(array)
    try:
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
            ir.serde.serialize_node(node),
            input_types,
            input_data,
            opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
        )
    except _INFERENCE_ERRORS:
        return None
