"""Shapes for operators that have no rule of ours (Conv, LSTM, Resize...), from ONNX's inference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgpu_helpers.graph import facts, ops
from ortgpu_helpers.graph.facts import Fact
from ortgpu_helpers.graph.sym import Int


def infer(
    node: ir.Node,
    inputs: Sequence[Fact | None],
    opsets: Mapping[str, int],
    fresh: Callable[[], Int],
) -> list[Fact]:
    """A fact for each output, or none at all if ONNX cannot tell."""
    if [*ops.subgraphs(node)] or not onnx.defs.has(node.op_type, node.domain):
        return []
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
        tensor = ir.convenience.get_const_tensor(value) if ops.is_constant(value) else None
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
