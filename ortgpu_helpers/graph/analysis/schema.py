"""What ONNX's schemas tell: a node's form, and shapes for operators with no rule of ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from ...symbolic import Int
from .. import facts, ops
from ..facts import Fact
from .infer import RULES

_READ = frozenset([*RULES, "If", "Loop", "Scan"])


# For other operators only the rank is taken: ONNX takes some unknown sizes for 0, as in Attention.
_TRUSTED = frozenset(
    """BatchNormalization Bernoulli ConvInteger ConvTranspose DepthToSpace DequantizeLinear Det
    Dropout DynamicQuantizeLinear EyeLike GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization GRU InstanceNormalization LRN LSTM MatMulInteger MeanVarianceNormalization
    OneHot QLinearConv QLinearMatMul QuantizeLinear RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike RNN RotaryEmbedding SpaceToDepth""".split()
)


def _is_trusted(node: ir.Node) -> bool:
    padding = ops.attribute(node, "auto_pad", "NOTSET")
    return ops.op(node) in _TRUSTED and not padding.startswith("SAME")


@functools.cache
def _form(name: str, opset: int) -> tuple[dict[int, str], list[tuple[str, ir.AttributeType, bool]]]:
    """An operator's required inputs, and each attribute's type and whether it is required."""
    found = onnx.defs.get_schema(name, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return (
        {k: p.name for k, p in enumerate(found.inputs) if p.option != optional and p.min_arity},
        [
            (key, ir.AttributeType(int(cast(int, wanted.type))), wanted.required)
            for key, wanted in found.attributes.items()
        ],
    )


def fault(node: ir.Node, opset: int) -> str | None:
    """What is wrong with the form of one of ONNX's nodes, as far as the rewrites rely on it."""
    if ops.op(node) not in _READ or not onnx.defs.has(node.op_type, opset):
        return None
    inputs, attributes = _form(node.op_type, opset)
    for k, name in inputs.items():
        if not any(node.inputs[k : k + 1]):
            return f"lacks its input {name}"
    if not node.outputs:
        return "has no output"
    for name, kind, required in attributes:
        given = node.attributes.data.get(name)
        if required if given is None else given.type != kind:
            return f"needs an attribute {name} of type {kind.name}"
    if node.op_type == "If" and len({len(graph.outputs) for graph in ops.branches(node)}) > 1:
        return "has branches with different numbers of outputs"
    counts = (len(graph.outputs) - (node.op_type == "Loop") for graph in ops.subgraphs(node))
    if any(count < len(node.outputs) for count in counts):
        return "has more outputs than its subgraph gives"
    return None


def infer(
    node: ir.Node,
    inputs: Sequence[Fact | None],
    opsets: Mapping[str, int],
    fresh: Callable[[], Int],
) -> list[Fact]:
    """A fact for each output, or none at all if ONNX cannot tell."""
    if ops.subgraphs(node):
        return []
    if not onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain):
        # The declared rank is all there is to go by.
        return [
            Fact(value.dtype, tuple(fresh() for _ in value.shape))
            if isinstance(value.type, ir.TensorType) and value.shape is not None
            else Fact()
            for value in node.outputs
        ]
    sizes: dict[str, Int] = {}
    types, data = {}, {}
    for value, fact in zip(node.inputs, inputs, strict=True):
        if value is None or fact is None:
            continue
        if fact.dtype is None or fact.sequence or not value.name:
            return []
        sizes.update({f"={size}": size for size in fact.shape or ()})
        dims = [size if isinstance(size, int) else f"={size}" for size in fact.shape or ()]
        types[value.name] = onnx.helper.make_tensor_type_proto(
            fact.dtype, None if fact.shape is None else dims
        )
        tensor = ops.fixed_tensor(value)
        if tensor is not None and tensor.size <= facts.SMALL:
            data[value.name] = onnx.numpy_helper.from_array(tensor.numpy())
        elif fact.values and all(isinstance(x, int) for x in fact.values):
            array = np.array(fact.values, fact.dtype.numpy()).reshape(np.array(dims, int))
            data[value.name] = onnx.numpy_helper.from_array(array)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
        )
    except (
        KeyError,
        ValueError,
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return []

    def size_of(dim: onnx.TensorShapeProto.Dimension) -> Int:
        if not _is_trusted(node):
            return fresh()
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return sizes[dim.dim_param] if dim.dim_param in sizes else fresh()

    tensors = (found.get(value.name or "", onnx.TypeProto()).tensor_type for value in node.outputs)
    return [
        Fact(
            ir.DataType(tensor.elem_type) if tensor.elem_type else None,
            tuple(map(size_of, tensor.shape.dim)) if tensor.HasField("shape") else None,
        )
        for tensor in tensors
    ]
