"""Takes the sizes and weights that a session's options give, and writes them into the model.

ONNX Runtime (ORT) would apply them only after our edits. By then a rewrite may have renamed or
folded a weight, and the loop compiler would have missed the sizes.
"""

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
    """What the caller's SessionOptions hold for one model."""

    sizes_by_name: Mapping[str, int] = field(default_factory=dict)
    sizes_by_denotation: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """These take the place of the model's weights with the same names."""
    holds_external: bool = False
    """Whether ORT will fill in the main graph's external weights, by their names or locations."""


def open_axes(proto: onnx.ModelProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    """Yield each axis of the model's inputs that has no fixed size."""
    for value in proto.graph.input:
        yield from (d for d in value.type.tensor_type.shape.dim if not d.HasField("dim_value"))


def fix_sizes(proto: onnx.ModelProto, given: Given) -> None:
    """Put the sizes into the inputs, and what ORT would infer from them into the outputs."""
    any_fixed = False
    for axis in open_axes(proto):
        by_name = given.sizes_by_name.get(axis.dim_param)
        size = given.sizes_by_denotation.get(axis.denotation, by_name)
        if size is not None:
            axis.dim_value = size
            any_fixed = True
    if not any_fixed:
        return
    inferred_outputs = onnx.shape_inference.infer_shapes(proto).graph.output
    for output, inferred in zip(proto.graph.output, inferred_outputs, strict=True):
        axes = output.type.tensor_type.shape.dim
        for axis, inferred_axis in zip(axes, inferred.type.tensor_type.shape.dim, strict=False):
            if inferred_axis.HasField("dim_value"):
                axis.dim_value = inferred_axis.dim_value


def substitute(model: ir.Model, weights: Mapping[str, NDArray[Any]]) -> None:
    """Put these arrays in place of the initializers and Constants with the same names.

    ORT would do that only for a weight that keeps its name and stays in host memory.
    """
    if not weights:
        return
    for graph in model.graphs():
        for name in weights.keys() & graph.initializers.keys():
            value = graph.initializers[name]
            value.const_value = ir.tensor(weights[name], name=name)
            if not value.is_graph_input():
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in graph:
            constant_name = node.outputs[0].name if ops.op(node) == "Constant" else None
            if constant_name and constant_name in weights:
                tensor = ir.tensor(weights[constant_name])
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", tensor)


def pin(model: ir.Model) -> None:
    """List external weights as inputs until `release`, so no rule reads, moves or renames them."""
    pinned = [
        value
        for value in model.graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor) and not value.is_graph_input()
    ]
    model.meta["pinned"] = pinned
    model.graph.inputs.extend(pinned)


def release(model: ir.Model, given: Given) -> None:
    """Undo `pin` once the edits are done, and free the names of the given weights.

    If a node's output had such a name, and ORT folded it to a constant, ORT would replace that too.
    """
    if given.weights:
        for node in model.graph.all_nodes():
            for value in node.outputs:
                if value.name in given.weights and not value.is_graph_output():
                    value.name = new_value().name
        names.make_unique(model)
    pinned = dict.fromkeys(model.meta.pop("pinned", ()))
    model.graph.inputs[:] = [value for value in model.graph.inputs if value not in pinned]
    for value in pinned:
        if not ops.is_used(value):  # ORT would drop the weight, and then fail to fill it in.
            model.graph.append(ir.node("Shape", [value], name=""))
