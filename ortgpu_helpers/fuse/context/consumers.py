"""Finds the nodes after a counted Loop that only rearrange one of its scan outputs.

Those nodes can join the fused node, whose kernel then writes each piece straight to its final
place.

    Before:  stack = Loop(...);  y = Transpose(stack)
    After:   y = EPContext(...)                         # holds both the Loop and the Transpose

A Scan needs none of this, because its attributes can say where its pieces go.
"""

import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis

# These copy the data, so absorbing one saves a pass. A Slice must keep the shape, as a flip does.
_COPYING = ("Slice", "Transpose")
# These cost nothing by themselves, but may stand between the loop and a copy.
_RESHAPING = ("Identity", "Squeeze", "Unsqueeze")


def to_absorb(loop: ir.Node, analysis: Analysis) -> dict[ir.Value, list[ir.Node]]:
    """Return the chain of nodes to absorb, for each scan output of a well-formed loop with one."""
    ports = ops.Ports(loop)
    if ports.is_scan or analysis[ports.goes_on].scalar != 1:
        return {}  # A loop that may stop early does not know where its pieces end up.
    chains = {}
    for stack in ports.stacks:
        chain = _rearranging_chain(stack, analysis)
        if any(node.op_type in _COPYING for node in chain):
            chains[stack] = chain
    return chains


def _rearranging_chain(value: ir.Value, analysis: Analysis) -> list[ir.Node]:
    """Return the nodes that rearrange `value` in turn, each the only reader of the one before."""
    if value.is_graph_output() or len(value.uses()) != 1:
        return []
    (node,) = value.consumers()
    if node.graph is not value.graph or ops.op(node) not in _COPYING + _RESHAPING:
        return []
    if not all(argument is None or ops.is_constant(argument) for argument in node.inputs[1:]):
        return []
    result, shape = node.outputs[0], analysis[value].shape
    if shape is None or not ops.is_used(result):
        return []
    if node.op_type == "Slice" and analysis[result].shape != shape:
        return []
    return [node, *_rearranging_chain(result, analysis)]
