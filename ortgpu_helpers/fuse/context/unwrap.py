"""Puts stored loops back into a model as ordinary nodes, for sessions that do not fuse.

    Before:  y = EPContext(n, x)
    After:   y = Loop(n, "", x) { ... }

The stored model suits our compiler, so it is adjusted on the way for ORT's own kernels: the
Identity nodes at the end of each subgraph go, and constants move to the graphs that read them.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from ...graph import ops
from ...graph.edit import names
from ...graph.repair import repair
from ...graph.rewrite import rewrite_unfused
from . import stored


def unwrap(model: ir.Model, folder: Path | None) -> None:
    """Replace every fused node by the nodes that it stores. `folder` holds any side files."""
    fused_nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    for node in fused_nodes:
        context = stored.read_node(node, folder)
        inline(model, node, ir.from_proto(stored.model_of(stored.name_of(node), context)))
    if fused_nodes:
        names.make_unique(model)


def inline(model: ir.Model, node: ir.Node, loop_model: ir.Model) -> None:
    """Replace one fused node by the nodes of its stored model. Names may repeat afterwards."""
    inner = loop_model.graph
    if (
        len(node.inputs) != len(inner.inputs)
        or len(node.outputs) != len(inner.outputs)
        or None in node.inputs
    ):
        name = stored.name_of(node)
        raise stored.ContextError(f"EPContext {name!r}: the node does not match its context")
    for domain, version in loop_model.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    for subgraph in list(inner.subgraphs()):
        _remove_output_copies(subgraph)
        _localise_constants(subgraph, inner)
    nodes, results = take_apart(inner, [*filter(None, node.inputs)])
    ir.convenience.replace_nodes_and_values(
        ops.home(node), node, [node], nodes, node.outputs, results
    )
    localise_quantised_weights(nested for new in nodes for nested in ops.nodes_within(new))


def plain_model(loop: bytes, weights: Mapping[int, ir.TensorProtocol], optimize: bool) -> ir.Model:
    """Return a stored loop as a model for ORT alone, with `weights` in place of those inputs."""
    model = ir.from_proto(onnx.load_model_from_string(loop))
    graph = model.graph
    for position in sorted(weights, reverse=True):
        value = graph.inputs.pop(position)
        value.const_value = weights[position]
        graph.register_initializer(value)
    for subgraph in list(graph.subgraphs()):
        _remove_output_copies(subgraph)
        _localise_constants(subgraph, graph)
    localise_quantised_weights(graph.all_nodes())
    names.make_unique(model)
    if optimize:
        rewrite_unfused(model)
    repair(model)
    return model


def take_apart(
    graph: ir.Graph, arguments: Sequence[ir.Value]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Empty a graph, and return its nodes, reading `arguments` for its inputs, and its outputs."""
    inputs, outputs, nodes = list(graph.inputs), list(graph.outputs), list(graph)
    initializers = list(graph.initializers.values())
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)

    # Each result must be a node's output of its own, so that it can take a name.
    results = []
    for index, value in enumerate(outputs):
        if value.producer() is None or value in outputs[:index]:
            nodes.append(ir.node("Identity", [value]))
            results.append(nodes[-1].outputs[0])
        else:
            results.append(value)
    constants = [ir.node("Constant", [], {"value": value.const_value}) for value in initializers]
    for value, constant in zip(initializers, constants, strict=True):
        value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
    for formal, actual in zip(inputs, arguments, strict=True):
        formal.replace_all_uses_with(actual, replace_graph_outputs=True)
    return [*constants, *nodes], results


def localise_quantised_weights(nodes: Iterable[ir.Node]) -> None:
    """Copy the constants of each DequantizeLinear among these nodes into that node's own graph.

    ORT merges such a node with the product that reads it, and fails if they are in an outer graph.
    """
    copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    for node in [node for node in nodes if node.op_type == "DequantizeLinear"]:
        graph, readers = ops.home(node), node.outputs[0].consumers()
        if not any(reader.graph is graph and reader.op_type != "Gather" for reader in readers):
            continue
        for index, value in enumerate(node.inputs):
            if value is None or value.graph is graph:
                continue
            tensor = ops.fixed_tensor(value)
            if tensor is None:
                continue
            if (value, graph) not in copies:
                constant = ir.node("Constant", [], {"value": tensor})
                graph.insert_before(graph[0], constant)
                copies[value, graph] = constant.outputs[0]
            node.replace_input_with(index, copies[value, graph])
            _drop_if_unused(value)


def _drop_if_unused(constant: ir.Value) -> None:
    """Remove a constant that nothing reads, about which ORT would log a warning."""
    if ops.is_used(constant):
        return
    producer = constant.producer()
    if producer is not None:
        ops.discard(producer)
    elif constant.graph is not None:
        del constant.graph.initializers[constant.name or ""]


def _remove_output_copies(graph: ir.Graph) -> None:
    """Remove the Identity before each output where ONNX allows. On a GPU each would be a copy."""
    for index, output in enumerate(graph.outputs):
        identity = output.producer()
        if identity is None or identity.op_type != "Identity":
            continue
        source = identity.inputs[0]
        if source is None or output.uses() or graph.outputs.count(output) > 1:
            continue
        if source.graph is graph and source.producer() is not None and not source.is_graph_output():
            source.type, source.shape = output.type, output.shape
            graph.outputs[index] = source
            graph.remove(identity, safe=True)


def _localise_constants(subgraph: ir.Graph, main: ir.Graph) -> None:
    """Give a subgraph its own copy of each Constant of `main` that it reads.

    ORT keeps an outer constant on one device, and copies it in every step that needs it on another.
    """
    copies: dict[ir.Value, ir.Node] = {}
    for node in list(subgraph):
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            producer = value.producer()
            if producer is None or producer.graph is not main or producer.op_type != "Constant":
                continue
            if value not in copies:
                copies[value] = ir.node("Constant", [], producer.attributes)
                subgraph.insert_before(node, copies[value])
            node.replace_input_with(index, copies[value].outputs[0])
            _drop_if_unused(value)
