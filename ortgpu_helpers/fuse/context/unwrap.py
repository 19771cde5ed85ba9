"""Puts stored loops back into a model as ordinary nodes, for sessions that do not fuse."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from ...graph import ops
from ...graph.edit import names
from . import stored


def unwrap(model: ir.Model, folder: Path | None) -> None:
    nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    for node in nodes:
        context = stored.read_node(node, folder)
        inline(model, node, ir.from_proto(stored.model_of(stored.name_of(node), context)))
    if nodes:
        names.make_unique(model)


def inline(model: ir.Model, node: ir.Node, held: ir.Model) -> None:
    """Put what a fused node holds in its place. Names may then repeat."""
    sides = (node.inputs, held.graph.inputs), (node.outputs, held.graph.outputs)
    if any(len(a) != len(b) for a, b in sides) or None in node.inputs:
        name = stored.name_of(node)
        raise stored.ContextError(f"EPContext {name!r}: the node does not match its context")
    for domain, version in held.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    for graph in list(held.graph.subgraphs()):
        _skip_copies(graph)
        _take_constants(graph, held.graph)
    nodes, results = inlined(held.graph, [*filter(None, node.inputs)])
    ir.convenience.replace_nodes_and_values(
        ops.home(node), node, [node], nodes, node.outputs, results
    )
    localise_quantised_weights(inner for new in nodes for inner in ops.nodes_within(new))


def localise_quantised_weights(nodes: Iterable[ir.Node]) -> None:
    """Gives each DequantizeLinear among these nodes its constants in its own graph.

    ORT merges one with the product that reads it, and fails if they are in an outer graph.
    """
    copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    for node in [node for node in nodes if node.op_type == "DequantizeLinear"]:
        graph, readers = ops.home(node), node.outputs[0].consumers()
        if not any(reader.graph is graph and reader.op_type != "Gather" for reader in readers):
            continue
        for k, value in enumerate(node.inputs):
            if value is None or value.graph is graph or (tensor := ops.fixed_tensor(value)) is None:
                continue
            if (value, graph) not in copies:
                graph.insert_before(graph[0], copy := ir.node("Constant", [], {"value": tensor}))
                copies[value, graph] = copy.outputs[0]
            node.replace_input_with(k, copies[value, graph])
            _drop_if_unread(value)


def _drop_if_unread(constant: ir.Value) -> None:
    """ORT would log a warning."""
    if constant.uses() or constant.is_graph_output():
        return
    if (producer := constant.producer()) is not None:
        ops.discard(producer)
    elif constant.graph is not None:
        del constant.graph.initializers[constant.name or ""]


def inlined(inner: ir.Graph, arguments: Sequence[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
    """Takes a graph apart, and gives its nodes and its results for these arguments."""
    inputs, outputs, nodes = list(inner.inputs), list(inner.outputs), list(inner)
    constants = list(inner.initializers.values())
    inner.inputs.clear()
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    # An Identity lets an output be an input, a constant, or the same as another.
    copies = {
        k: ir.node("Identity", [value])
        for k, value in enumerate(outputs)
        if value.producer() is None or value in outputs[:k]
    }
    results = [copies[k].outputs[0] if k in copies else value for k, value in enumerate(outputs)]
    head = [ir.node("Constant", [], {"value": value.const_value}) for value in constants]
    for value, made in zip(constants, head, strict=True):
        value.replace_all_uses_with(made.outputs[0], replace_graph_outputs=True)
    for formal, actual in zip(inputs, arguments, strict=True):
        formal.replace_all_uses_with(actual, replace_graph_outputs=True)
    return [*head, *nodes, *copies.values()], results


def _skip_copies(graph: ir.Graph) -> None:
    """A stored graph ends in an Identity for each output, and on a GPU each would be a copy."""
    for k, value in enumerate(graph.outputs):
        copy = value.producer()
        source = copy.inputs[0] if copy is not None and copy.op_type == "Identity" else None
        if copy is None or source is None or value.uses() or graph.outputs.count(value) > 1:
            continue
        if source.graph is graph and source.producer() is not None and not source.is_graph_output():
            source.type, source.shape, graph.outputs[k] = value.type, value.shape, source
            graph.remove(copy, safe=True)


def _take_constants(graph: ir.Graph, top: ir.Graph) -> None:
    """ORT keeps an outer constant on one device, and copies it in each step that needs another."""
    own: dict[ir.Value, ir.Node] = {}
    for node in list(graph):
        for k, value in enumerate(node.inputs):
            source = value.producer() if value else None
            if (
                value
                and source is not None
                and source.graph is top
                and source.op_type == "Constant"
            ):
                if value not in own:
                    own[value] = ir.node("Constant", [], source.attributes)
                    graph.insert_before(node, own[value])
                node.replace_input_with(k, own[value].outputs[0])
                _drop_if_unread(value)
