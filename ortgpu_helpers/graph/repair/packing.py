"""Keeps the weights that a loop reads close enough to their readers for ORT to pack them.

ORT packs a matrix for speed only if it is a constant in its reader's graph, or in the next one out.
A Scan's guard (see `empty_scan`) puts one more graph between the two. So the weight moves inwards:

    w = Constant(...)                   if not empty:
    if not empty:                 ->        w = Constant(...)
        Scan: MatMul(h, w)                  Scan: MatMul(h, w)

A weight that cannot move, such as a hoisted Transpose or one with readers elsewhere, gets a Reshape
there instead. ORT folds the Reshape into a constant of that graph while it loads the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder

_PACKING_OPS = frozenset(
    """Conv ConvInteger ConvTranspose DequantizeLinear Gemm GRU LSTM MatMul MatMulInteger
    QLinearConv QLinearMatMul""".split()
)
"""ONNX's operators that pack a weight, or that ORT fuses into one that does."""

_NEVER_FOLDED = ops.RANDOM | {"DequantizeLinear"}
_MAX_FOLD_DEPTH = 16  # Nodes between a constant and the weight made of it. This bounds the search.


def bring_weights_near(analysis: Analysis, nodes: list[ir.Node]) -> None:
    """Bring each weight that one of these nodes packs in a loop to within one graph of the node."""
    copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    folds_to_constant = _constant_folding_test()
    for node in filter(_may_pack, nodes):
        graphs = list(analysis.enclosing(node.graph))  # The node's own graph is first.
        if analysis.enclosing_loop(node.graph) is None or any(g.name == ops.EMPTY for g in graphs):
            continue  # Speed matters only in a loop, and not in a guard's branch for empty tensors.
        for index, weight in enumerate(node.inputs):
            if weight is None or weight.graph not in graphs[2:] or not folds_to_constant(weight):
                continue
            parent = graphs[1]
            if _can_move(analysis, weight, parent):
                _move_to_start(weight, parent)
            elif _is_worth_copying(analysis, weight, graphs):
                if (weight, parent) not in copies:
                    copies[weight, parent] = _copy_at_start(analysis, weight, parent)
                node.replace_input_with(index, copies[weight, parent])


def _may_pack(node: ir.Node) -> bool:
    """Return whether a node may pack a weight. Any of ORT's contributed operators is taken to."""
    is_contributed = node.domain == "com.microsoft" and node.op_type != "EPContext"
    return is_contributed or ops.op(node) in _PACKING_OPS


def _constant_folding_test() -> Callable[[ir.Value], bool]:
    """Return a cached function that tells whether ORT will fold a value into a constant."""

    @functools.cache
    def folds(value: ir.Value, depth: int = 0) -> bool:
        if ops.is_constant(value):
            return True
        node = value.producer()
        if node is None or depth > _MAX_FOLD_DEPTH:
            return False
        if not ops.op(node) or node.op_type in _NEVER_FOLDED or ops.subgraphs(node):
            return False
        return all(folds(operand, depth + 1) for operand in node.inputs if operand is not None)

    return folds


def _can_move(analysis: Analysis, weight: ir.Value, graph: ir.Graph) -> bool:
    """Return whether a weight is a plain constant that is read only within `graph`."""
    if ops.fixed_tensor(weight) is None or weight.is_graph_output():
        return False
    return all(graph in analysis.enclosing(reader.graph) for reader in weight.consumers())


def _is_worth_copying(analysis: Analysis, weight: ir.Value, graphs: list[ir.Graph]) -> bool:
    """Return whether a weight can be copied, and may be too far away through our own doing.

    A plain constant that is too far even without the guards was not packed in the original model
    either, so it is not given the memory of a copy.
    """
    fact = analysis[weight]
    if not fact.rank or fact.dtype not in ops.RESHAPE_TYPES:
        return False
    between = graphs[: graphs.index(weight.graph)] if weight.graph is not None else graphs
    distance_without_guards = len([graph for graph in between if graph.name != ops.GUARDED])
    return ops.fixed_tensor(weight) is None or distance_without_guards <= 1


def _move_to_start(weight: ir.Value, graph: ir.Graph) -> None:
    """Move a Constant node or an initializer into a graph."""
    node = weight.producer()
    if node is not None:
        ops.home(node).remove(node)
        graph.insert_before(graph[0], node)
    elif weight.graph is not None:
        ops.adopt(graph, weight.graph.initializers.pop(weight.name or ""))


def _copy_at_start(analysis: Analysis, weight: ir.Value, graph: ir.Graph) -> ir.Value:
    """Return a Reshape of a weight that keeps every size, as the first thing in a graph."""
    build = Builder(analysis, graph, graph[0], None)
    return build.op("Reshape", weight, build.constant([0] * len(analysis.shape(weight))))
