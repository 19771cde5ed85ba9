"""Puts stored loops back into a model as ordinary nodes, for sessions that do not fuse."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ...graph import ops
from . import stored


def unwrap(model: ir.Model, folder: Path | None) -> None:
    ours = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    for node in ours:
        name = stored.name_of(node)
        inner = ir.from_proto(stored.model_of(name, stored.read_node(node, folder)))
        sides = (node.inputs, inner.graph.inputs), (node.outputs, inner.graph.outputs)
        if any(len(a) != len(b) for a, b in sides) or None in node.inputs:
            raise stored.ContextError(f"EPContext {name!r}: the node does not match its context")
        nodes, results = inlined(inner.graph, [*filter(None, node.inputs)])
        ir.convenience.replace_nodes_and_values(
            ops.home(node), node, [node], nodes, node.outputs, results
        )
        for domain, version in inner.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    if ours:
        NameFixPass()(model)


def inlined(inner: ir.Graph, arguments: Sequence[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
    """Takes a graph apart, and gives its nodes and its results for these arguments."""
    inputs, outputs, nodes = list(inner.inputs), list(inner.outputs), list(inner)
    constants = list(inner.initializers.values())
    inner.inputs.clear()
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    # An Identity for each output lets one be an input, a constant, or the same as another.
    copies = [ir.node("Identity", [value]) for value in outputs]
    for value in constants:
        copies.insert(0, made := ir.node("Constant", [], {"value": value.const_value}))
        value.replace_all_uses_with(made.outputs[0], replace_graph_outputs=True)
    for formal, actual in zip(inputs, arguments, strict=True):
        formal.replace_all_uses_with(actual, replace_graph_outputs=True)
    head, tail = copies[: len(constants)], copies[len(constants) :]
    return [*head, *nodes, *tail], [copy.outputs[0] for copy in tail]
