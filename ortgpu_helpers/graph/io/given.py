"""What a caller gives beside the model: sizes for open axes, and weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from .. import ops
from ..edit import names
from ..edit.build import new_value


@dataclass(frozen=True)
class Given:
    sizes_by_name: Mapping[str, int] = field(default_factory=dict)
    sizes_by_denotation: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # in place of the model's
    # ORT will fill in the main graph's external weights, which it finds by name or location.
    holds_external: bool = False


def open_axes(proto: onnx.ModelProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    for value in proto.graph.input:
        yield from (d for d in value.type.tensor_type.shape.dim if not d.HasField("dim_value"))


def fix_sizes(proto: onnx.ModelProto, given: Given) -> None:
    """Put the sizes into the inputs, and what ORT would infer from them into the outputs."""
    fixed = False
    for axis in open_axes(proto):
        by_name = given.sizes_by_name.get(axis.dim_param)
        if (size := given.sizes_by_denotation.get(axis.denotation, by_name)) is not None:
            axis.dim_value, fixed = size, True
    if not fixed:
        return
    inferred = onnx.shape_inference.infer_shapes(proto).graph.output
    for output, found in zip(proto.graph.output, inferred, strict=True):
        axes = (value.type.tensor_type.shape.dim for value in (output, found))
        for declared, known in zip(*axes, strict=False):
            if known.HasField("dim_value"):
                declared.dim_value = known.dim_value


def substitute(model: ir.Model, weights: Mapping[str, NDArray[Any]]) -> None:
    """ORT would only do it for a weight that keeps its name and stays in host memory."""
    for graph in model.graphs() if weights else ():
        for name in weights.keys() & graph.initializers.keys():
            value, tensor = graph.initializers[name], ir.tensor(weights[name], name=name)
            value.const_value = tensor
            if not value.is_graph_input():
                value.shape = ir.Shape(tensor.shape.numpy())
        for node in graph:
            if ops.op(node) == "Constant" and (found := node.outputs[0].name or "") in weights:
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", ir.tensor(weights[found]))


def pin(model: ir.Model) -> None:
    """Until `release`, external weights pass for inputs, which no rule reads, moves or renames."""
    model.meta["pinned"] = pinned = [
        value
        for value in model.graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor) and not value.is_graph_input()
    ]
    model.graph.inputs.extend(pinned)


def release(model: ir.Model, given: Given) -> None:
    """After the edits: undo `pin`, and keep new constants from taking a given weight's name."""
    if given.weights:
        for value in (x for node in model.graph.all_nodes() for x in node.outputs):
            if value.name in given.weights and not value.is_graph_output():
                value.name = new_value().name
        names.make_unique(model)
    pinned = dict.fromkeys(model.meta.pop("pinned", ()))
    model.graph.inputs[:] = [value for value in model.graph.inputs if value not in pinned]
    for value in pinned:
        if not ops.is_used(value):  # ORT would drop it, and then miss it.
            model.graph.append(ir.node("Shape", [value], name=""))
