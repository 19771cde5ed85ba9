"""Removing what no output depends on: nodes, weights, states, and outputs of loops and Ifs."""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop


def _live(main: ir.Graph) -> tuple[set[ir.Value], set[ir.Node]]:
    """Follow each output back. A state keeps alive only what feeds that state."""
    feeds: dict[ir.Value, list[ir.Value]] = {}
    needs: dict[ir.Node, list[ir.Value | None]] = {}
    values: set[ir.Value] = set()
    nodes: set[ir.Node] = set()
    work: list[ir.Value | None] = list(main.outputs)
    for node in main.all_nodes():
        if ops.has_plain_body(node):
            ports = ops.Ports(node)
            for state in ports.states:
                feeds[state.current] = [state.final]
                feeds[state.final] = [state.initial, state.result]
            feeds.update((x, [piece]) for x, piece in zip(ports.stacks, ports.pieces, strict=False))
            needs[node] = [*ports.controls, ports.goes_on, *ports.scanned]
        elif ops.op(node) == "If":
            for output, *both in zip(
                node.outputs, *(g.outputs for g in ops.branches(node)), strict=False
            ):
                feeds[output] = both
        elif graphs := ops.subgraphs(node):
            needs[node] = [*node.inputs, *(value for graph in graphs for value in graph.outputs)]
    while work:
        value = work.pop()
        if value is not None and value not in values:
            values.add(value)
            work += feeds.get(value, ())
            if (producer := value.producer()) is not None and producer not in nodes:
                nodes.add(producer)
                work += needs.get(producer, producer.inputs)
    return values, nodes


def sweep(model: ir.Model, analysis: Analysis | None = None) -> dict[ir.Node, int]:
    """Returns how many states and scan outputs each loop lost."""
    values, nodes = _live(model.graph)
    lost = {}

    def clean(graph: ir.Graph) -> None:
        unused = [node for node in graph if node not in nodes]
        within = (inner for node in unused for inner in ops.nodes_within(node))
        lost.update({inner: len(inner.outputs) for inner in within if ops.is_loop(inner)})
        ops.discard(*unused)
        for node in reversed(graph):
            dead = {k for k, value in enumerate(node.outputs) if value not in values}
            if dead and (ops.op(node) == "If" or ops.has_plain_body(node)):
                loop.remove(analysis, node, dead)
                if ops.is_loop(node):
                    lost[node] = len(dead)
            for inner in ops.subgraphs(node):
                clean(inner)
        for name, weight in list(graph.initializers.items()):
            if weight not in values and not weight.is_graph_input():
                del graph.initializers[name]

    clean(model.graph)
    return lost
