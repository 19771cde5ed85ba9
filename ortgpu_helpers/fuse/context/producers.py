"""Finds the nodes before a loop that are better computed inside its steps.

There are two kinds. The first are elementwise nodes that make a tensor larger than their inputs,
which only the loop reads, one slice per step. Exports of Mamba have two such tensors of shape
`[batch, steps, channels, states]`. In the fused node the large tensor is never stored:

    Before:  a = Exp(Mul(dt, A));  y = Scan(a)
    After:   y = EPContext(dt, A)                   # holds the Mul, the Exp and the Scan

The second kind dequantise weights. A fused product can read the quantised weights directly.
"""

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.analysis.infer_math import BROADCASTING, UNARY
from ...graph.facts import Fact
from ..ir.expr import DTYPES
from ..lower.call import operator_of
from ..lower.operators import OPERATORS

_MAX_CHAIN_LENGTH = 8  # nodes. Each adds to every step, and exporters' chains are short.


def to_absorb(loop: ir.Node, analysis: Analysis) -> set[ir.Node]:
    """Return the elementwise nodes that expand a tensor which only this loop reads, in slices."""
    loop_nodes = set(ops.nodes_within(loop))

    def reads_one_slice_per_step(reader: ir.Node, input_index: int) -> bool:
        if reader is loop:
            return loop.op_type == "Scan" and input_index >= ops.ScanLayout.of(loop).states
        if ops.op(reader) == "Shape":  # It reads no element, but outside it would keep the tensor.
            return reader in loop_nodes or not ops.is_used(*reader.outputs)
        if reader not in loop_nodes or ops.op(reader) not in ("Gather", "Slice"):
            return False
        if input_index != 0 or len(reader.inputs) < 2:
            return False
        index = analysis[reader.inputs[1]].scalar
        return index is not None and sym.symbols(analysis.loops[loop].counter) <= sym.symbols(index)

    absorbed: set[ir.Node] = set()
    for value in ops.reads(loop):
        if all(reads_one_slice_per_step(*use) for use in value.uses()):
            absorbed.update(_expanding_chain(value, loop, analysis, _MAX_CHAIN_LENGTH))
    return absorbed


def is_dequantised(value: ir.Value, analysis: Analysis) -> bool:
    """Return whether a value comes from a fusable DequantizeLinear, perhaps through Transposes."""
    node = value.producer()
    while node and ops.op(node) in ("Identity", "Transpose") and node.inputs[0]:
        node = node.inputs[0].producer()
    if node is None or node.op_type != "DequantizeLinear" or operator_of(node) not in OPERATORS:
        return False
    return all(_is_fusable_tensor(fact) for fact in analysis.inputs(node) if fact is not None)


def is_fusable_elementwise(node: ir.Node) -> bool:
    """Return whether a node is an elementwise operator that the compiler can lower."""
    name = ops.op(node)
    return (name in UNARY or name in BROADCASTING) and name in OPERATORS


def _is_fusable_tensor(fact: Fact) -> bool:
    return fact.shape is not None and fact.dtype in DTYPES


def _expanding_chain(
    value: ir.Value, loop: ir.Node, analysis: Analysis, max_length: int
) -> list[ir.Node]:
    """Return the nodes that compute `value` from tensors with fewer axes, or else an empty list."""
    node, dtype = value.producer(), analysis[value].dtype
    if node is None or node.graph is not loop.graph or value.is_graph_output() or max_length == 0:
        return []
    operands = [operand for operand in node.inputs if operand is not None]
    if not all(_is_fusable_tensor(analysis[tensor]) for tensor in (value, *operands)):
        return []
    if dtype is None or not dtype.is_floating_point():
        return []
    if not (is_fusable_elementwise(node) or _is_einsum_without_sum(node, analysis)):
        return []
    chain = [node]
    for operand in operands:
        if _effective_rank(analysis, operand) < _effective_rank(analysis, value):
            continue
        # This operand is as large as the result, so nothing is saved unless it is absorbed too.
        if any(reader is not node for reader in operand.consumers()):
            return []
        earlier = _expanding_chain(operand, loop, analysis, max_length - 1)
        if not earlier:
            return []
        chain += earlier
    return chain


def _effective_rank(analysis: Analysis, value: ir.Value) -> int:
    """Return how many axes of a tensor have a size other than 1."""
    return len([size for size in analysis.shape(value) if size != 1])


def _is_einsum_without_sum(node: ir.Node, analysis: Analysis) -> bool:
    """Return whether a node is an Einsum of two operands that only multiplies them."""
    if ops.op(node) != "Einsum":
        return False
    ranks = [analysis[value].rank or 0 for value in node.inputs]
    operands, result = ops.einsum_labels(ops.attribute(node, "equation"), ranks)
    return len(operands) == 2 and all({*labels} <= {*result} for labels in operands)
