"""Moving work that is the same in every iteration out of the body."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.safety import cannot_fail
from ..edit import loop
from ..records import Rewrite, count, note

_STAY = ops.RANDOM | {"DequantizeLinear", "QuantizeLinear"}  # ORT fuses these with a neighbour.


def hoist(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """A node that could fail moves only if the loop is sure to run it."""
    body = ops.body(node)
    moved, risky = [], []

    def is_inside(value: ir.Value) -> bool:
        return body in analysis.enclosing(value.graph)

    def walk(graph: ir.Graph, certain: bool) -> None:
        for inner in list(graph):
            inside = [value for value in ops.reads(inner) if is_inside(value)]
            pure = all(ops.op(n) and n.op_type not in _STAY for n in ops.nodes_within(inner))
            if pure and inner.op_type != "Constant" and all(map(ops.is_constant, inside)):
                if inner.op_type == "Identity" and inner.outputs[0].is_graph_output():
                    continue
                if certain or cannot_fail(analysis, inner):
                    for value in [*dict.fromkeys(inside), inner.outputs[0]]:
                        loop.move_out(value, node)
                    moved.append(inner)
                    continue
                risky.append(inner.op_type)
            if ops.op(inner) == "If":
                for branch in ops.branches(inner):
                    walk(branch, certain=False)

    walk(body, certain=sym.le(1, analysis.loops[node].trips))
    if moved:
        yield note(node, "hoist", f"moved {count(len(moved), 'node')} out of the body")
    if risky:
        kinds = ", ".join(sorted(set(risky)))
        detail = f"{kinds} gives the same result each time, but could fail where it never ran"
        yield note(node, "hoist", detail, made=False)
