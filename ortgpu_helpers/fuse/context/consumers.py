"""Finds the nodes after a counted Loop that only rearrange a scan output.

The kernel can write each piece straight to its final place. A Scan has attributes for that.
"""

import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis

_MOVING = ("Slice", "Transpose")
_RESHAPING = ("Identity", "Squeeze", "Unsqueeze")


def moving_in(loop: ir.Node, analysis: Analysis) -> dict[ir.Value, list[ir.Node]]:
    """For each scan output that has any, the chain of those nodes."""
    if loop.op_type != "Loop" or analysis[ops.body(loop).outputs[0]].scalar != 1:
        return {}
    chains = {value: _chain(value, analysis) for value in loop.outputs[len(loop.inputs) - 2 :]}
    return {
        value: chain for value, chain in chains.items() if any(n.op_type in _MOVING for n in chain)
    }


def _chain(value: ir.Value, analysis: Analysis) -> list[ir.Node]:
    if value.is_graph_output() or len(value.uses()) != 1:
        return []
    (node,) = value.consumers()
    if node.graph is not value.graph or ops.op(node) not in _MOVING + _RESHAPING:
        return []
    result, shape = node.outputs[0], analysis[value].shape
    constant = all(given is None or ops.is_constant(given) for given in node.inputs[1:])
    whole = shape is not None and (node.op_type != "Slice" or analysis[result].shape == shape)
    return [node, *_chain(result, analysis)] if constant and whole and ops.is_used(result) else []
