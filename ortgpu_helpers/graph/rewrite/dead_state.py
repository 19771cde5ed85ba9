"""The `dead-state` rule removes all that the model's outputs do not depend on.

That covers nodes, weights, states, and the outputs of loops and Ifs. A state that only feeds itself
is dead too:

    for i in range(n):              for i in range(n):
        a = Tanh(a)           ->        b = Add(b, x)
        b = Add(b, x)               return b
    return b

The engine also runs this after the other rules, which leave behind the nodes that they replace.
"""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop


def remove_dead_code(model: ir.Model, analysis: Analysis | None = None) -> dict[ir.Node, int]:
    """Remove what is dead, and return how many states and scan outputs each loop lost.

    If `analysis` is given, its facts follow the loops' outputs that are renewed.
    """
    live_values, live_nodes = _find_live(model.graph)
    removed_outputs: dict[ir.Node, int] = {}

    def clean(graph: ir.Graph) -> None:
        dead_nodes = [node for node in graph if node not in live_nodes]
        for node in dead_nodes:
            for inner in filter(ops.is_loop, ops.nodes_within(node)):
                removed_outputs[inner] = len(inner.outputs)
        ops.discard(*dead_nodes)
        for node in reversed(graph):
            dead_outputs = {k for k, value in enumerate(node.outputs) if value not in live_values}
            if dead_outputs and (ops.op(node) == "If" or ops.has_plain_body(node)):
                loop.remove(analysis, node, dead_outputs)
                if ops.is_loop(node):
                    removed_outputs[node] = len(dead_outputs)
            for subgraph in ops.subgraphs(node):
                clean(subgraph)
        for name, weight in list(graph.initializers.items()):
            if weight not in live_values and not weight.is_graph_input():
                del graph.initializers[name]

    clean(model.graph)
    return removed_outputs


def _find_live(main: ir.Graph) -> tuple[set[ir.Value], set[ir.Node]]:
    """Return the values and the nodes that the main graph's outputs depend on."""
    value_needs, node_needs = _control_flow_dependencies(main)
    live_values: set[ir.Value] = set()
    live_nodes: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(main.outputs)
    while pending:
        value = pending.pop()
        if value is None or value in live_values:
            continue
        live_values.add(value)
        pending += value_needs.get(value, ())
        producer = value.producer()
        if producer is not None and producer not in live_nodes:
            live_nodes.add(producer)
            pending += node_needs.get(producer, producer.inputs)
    return live_values, live_nodes


def _control_flow_dependencies(
    main: ir.Graph,
) -> tuple[dict[ir.Value, list[ir.Value]], dict[ir.Node, list[ir.Value | None]]]:
    """Return what values and nodes need, where that is not simply the inputs of a node.

    The first table gives the values that one state or output needs. The second gives the values
    that a node needs in order to run at all, whichever of its outputs is wanted.
    """
    value_needs: dict[ir.Value, list[ir.Value]] = {}
    node_needs: dict[ir.Node, list[ir.Value | None]] = {}
    for node in main.all_nodes():
        if ops.has_plain_body(node):
            ports = ops.Ports(node)
            for state in ports.states:
                value_needs[state.current] = [state.final]  # A state stays or goes as a whole.
                value_needs[state.final] = [state.initial, state.result]
            for scan_output, piece in zip(ports.stacks, ports.pieces, strict=False):
                value_needs[scan_output] = [piece]
            node_needs[node] = [*ports.controls, ports.goes_on, *ports.scanned]
        elif ops.op(node) == "If":
            branch_outputs = [branch.outputs for branch in ops.branches(node)]
            for output, *alternatives in zip(node.outputs, *branch_outputs, strict=False):
                value_needs[output] = alternatives
        elif subgraphs := ops.subgraphs(node):
            # Nothing is known of how this operator uses its subgraphs, so it needs all of them.
            node_needs[node] = [*node.inputs, *(x for graph in subgraphs for x in graph.outputs)]
    return value_needs, node_needs
