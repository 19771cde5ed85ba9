"""Puts stored loops back into a model as ordinary nodes, for sessions that do not fuse."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from . import stored


def unwrap(model: ir.Model, folder: Path | None) -> None:
    nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    for node in nodes:
        name = stored.name_of(node)
        inner = ir.from_proto(stored.model_of(name, stored.read_node(node, folder)))
        _inline(node, name, inner.graph)
        for domain, version in inner.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    if nodes:
        NameFixPass()(model)


def _inline(node: ir.Node, name: str, inner: ir.Graph) -> None:
    outer = node.graph
    assert outer is not None
    inputs, outputs, nodes = list(inner.inputs), list(inner.outputs), list(inner)
    if (len(inputs), len(outputs)) != (len(node.inputs), len(node.outputs)) or None in node.inputs:
        raise stored.ContextError(f"EPContext {name!r}: the node does not match its context")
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
    for formal, actual in zip(inputs, node.inputs, strict=True):
        assert actual is not None
        formal.replace_all_uses_with(actual, replace_graph_outputs=True)
    head, tail = copies[: len(constants)], copies[len(constants) :]
    results = [copy.outputs[0] for copy in tail]
    ir.convenience.replace_nodes_and_values(
        outer, node, [node], [*head, *nodes, *tail], node.outputs, results
    )
