"""ORT packs a matrix for speed only if it is a constant at most one graph away from its reader.

A Scan's guard adds a graph, and so does hoisting the Transpose of a weight.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder

_PACKING = frozenset(
    """Conv ConvInteger ConvTranspose DequantizeLinear Gemm GRU LSTM MatMul MatMulInteger
    QLinearConv QLinearMatMul""".split()
)
_DEEPEST = 16  # nodes between a weight and what is made of it


def bring_weights_near(analysis: Analysis, nodes: list[ir.Node]) -> None:
    """Move such a weight next to its reader. If others read it, have ORT fold a Reshape of it."""
    copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}

    @functools.cache
    def folds(value: ir.Value, depth: int = 0) -> bool:
        node = value.producer()
        if ops.is_constant(value) or node is None or depth > _DEEPEST:
            return ops.is_constant(value)
        plain = ops.op(node) not in ("", "DequantizeLinear", *ops.RANDOM) and not ops.subgraphs(
            node
        )
        return plain and all(folds(x, depth + 1) for x in node.inputs if x)

    for node in nodes:
        if ops.op(node) not in _PACKING and (
            node.domain != "com.microsoft" or node.op_type == "EPContext"
        ):
            continue
        graphs = list(analysis.enclosing(node.graph))
        if analysis.loop_round(node.graph) is None or any(g.name == ops.EMPTY for g in graphs):
            continue
        for index, value in enumerate(node.inputs):
            if value is None or value.graph not in graphs[2:] or not folds(value):
                continue
            near, fact, tensor = graphs[1], analysis[value], ops.fixed_tensor(value)
            between = [g for g in graphs[: graphs.index(value.graph)] if g.name != ops.GUARDED]
            inside = (near in analysis.enclosing(reader.graph) for reader in value.consumers())
            if tensor is not None and not value.is_graph_output() and all(inside):
                _move(value, near)
            elif (tensor is None or len(between) < 2) and fact.rank and fact.dtype in ops.RESHAPED:
                if (value, near) not in copies:
                    build = Builder(analysis, near, near[0], None)
                    copies[value, near] = build.op(
                        "Reshape", value, build.constant([0] * fact.rank)
                    )
                node.replace_input_with(index, copies[value, near])


def _move(value: ir.Value, graph: ir.Graph) -> None:
    if (node := value.producer()) is not None:
        ops.home(node).remove(node)
        graph.insert_before(graph[0], node)
    elif value.graph is not None:
        ops.adopt(graph, value.graph.initializers.pop(value.name or ""))
