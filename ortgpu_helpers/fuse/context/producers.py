"""Finds the nodes before a loop that are better computed in its steps.

Some are elementwise, make a tensor larger than their inputs, and the loop alone reads that, a step
at a time. Mamba's exports make two of `[batch, steps, channels, states]`. Others make floats of
quantised weights, which a product can do without.
"""

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.analysis.infer_math import BROADCASTING, UNARY
from ..ir.expr import DTYPES
from ..lower.call import operator_of
from ..lower.operators import OPERATORS

_LONGEST_CHAIN = 8


def moving_in(loop: ir.Node, analysis: Analysis) -> set[ir.Node]:
    inside, found = set(ops.nodes_within(loop)), set[ir.Node]()

    def sliced(user: ir.Node, position: int) -> bool:
        if user is loop:
            return user.op_type == "Scan" and position >= ops.ScanLayout.of(loop).states
        if ops.op(user) == "Shape":
            return user in inside or not ops.is_used(*user.outputs)
        if user not in inside or position or ops.op(user) not in ("Gather", "Slice"):
            return False
        index = analysis[user.inputs[1]].scalar if len(user.inputs) > 1 else None
        return index is not None and sym.symbols(analysis.loops[loop].counter) <= sym.symbols(index)

    for value in ops.reads(loop):
        if all(sliced(*use) for use in value.uses()):
            found.update(_chain(value, loop, analysis, _LONGEST_CHAIN))
    return found


def dequantises(value: ir.Value, analysis: Analysis) -> bool:
    """Whether it is a dequantised tensor, or a view of one."""
    node = value.producer()
    while node and ops.op(node) in ("Identity", "Transpose") and node.inputs[0]:
        node = node.inputs[0].producer()
    if node is None or node.op_type != "DequantizeLinear" or operator_of(node) not in OPERATORS:
        return False
    given = filter(None, analysis.inputs(node))
    return all(fact.dtype in DTYPES and fact.shape is not None for fact in given)


def _chain(value: ir.Value, loop: ir.Node, analysis: Analysis, depth: int) -> list[ir.Node]:
    """The nodes that make this value from smaller ones, if there are such."""
    node, fact = value.producer(), analysis[value]
    if node is None or node.graph is not loop.graph or value.is_graph_output() or not depth:
        return []
    inputs = [given for given in node.inputs if given is not None]
    facts = [analysis[given] for given in (value, *inputs)]
    if not all(f.shape is not None and f.dtype and f.dtype in DTYPES for f in facts):
        return []
    if not (fact.dtype and fact.dtype.is_floating_point() and _is_elementwise(node, analysis)):
        return []
    found = [node]
    for given in inputs:
        if _axes(analysis, given) >= _axes(analysis, value):
            alone = all(user is node for user in given.consumers())
            if not (alone and (earlier := _chain(given, loop, analysis, depth - 1))):
                return []
            found += earlier
    return found


def _axes(analysis: Analysis, value: ir.Value) -> int:
    return sum(size != 1 for size in analysis.shape(value))


def _is_elementwise(node: ir.Node, analysis: Analysis) -> bool:
    if ops.op(node) == "Einsum":
        ranks = [analysis[value].rank or 0 for value in node.inputs]
        operands, result = ops.einsum_labels(ops.attribute(node, "equation"), ranks)
        return len(operands) == 2 and all({*labels} <= {*result} for labels in operands)
    return ops.op(node) in UNARY | BROADCASTING and ops.op(node) in OPERATORS
