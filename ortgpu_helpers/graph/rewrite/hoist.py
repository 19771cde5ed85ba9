"""The `hoist` rule moves work that is the same in every iteration out of the body.

    for i in range(n):              t = Transpose(w)
        t = Transpose(w)      ->    for i in range(n):
        h = MatMul(h, t)                h = MatMul(h, t)

A hoisted node runs even if the loop has no iterations, or never takes the node's branch. So a node
that could fail or exhaust memory moves only if the loop is proved to run it.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.safety import cannot_fail
from ..edit import loop
from ..records import Rewrite, count, note

# Random operators give a new result each time. ORT fuses the other two with a neighbouring node.
_NEVER_MOVED = ops.RANDOM | {"DequantizeLinear", "QuantizeLinear"}


def hoist_invariants(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Move a body's invariant nodes, including those in If branches, to just before the loop."""
    body = ops.body(loop_node)
    moved: list[ir.Node] = []
    risky_ops: set[str] = set()

    def walk(graph: ir.Graph, sure_to_run: bool) -> None:
        for node in list(graph):
            inner_reads = [x for x in ops.reads(node) if body in analysis.enclosing(x.graph)]
            if _is_movable(node) and all(map(ops.is_constant, inner_reads)):
                if sure_to_run or cannot_fail(analysis, node):
                    # The constants that the node reads go with it.
                    for value in [*dict.fromkeys(inner_reads), node.outputs[0]]:
                        loop.move_out(value, loop_node)
                    moved.append(node)
                    continue
                risky_ops.add(node.op_type)
            if ops.op(node) == "If":
                for branch in ops.branches(node):
                    walk(branch, sure_to_run=False)

    walk(body, sure_to_run=sym.le(1, analysis.loops[loop_node].trips))
    if moved:
        yield note(loop_node, "hoist", f"moved {count(len(moved), 'node')} out of the body")
    if risky_ops:
        names = ", ".join(sorted(risky_ops))
        detail = f"{names} gives the same result each time, but could fail where it never ran"
        yield note(loop_node, "hoist", detail, made=False)


def _is_movable(node: ir.Node) -> bool:
    """Return whether a node depends on its inputs alone, and is worth moving."""
    if node.op_type == "Constant":
        return False  # It costs nothing to run, and moves only with a reader.
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        return False  # Another Identity would have to take its place.
    return all(ops.op(x) and x.op_type not in _NEVER_MOVED for x in ops.nodes_within(node))
