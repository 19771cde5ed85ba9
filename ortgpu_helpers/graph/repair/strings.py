"""The `string-output` repair gathers a Loop's scan output of strings in a state.

ORT 1.25 copies such an output as plain bytes, and so frees each string twice.

    for i in range(n):                 for i in range(n):
        scan_output(words)    # y  ->      s.append(flatten(words))
                                           scan_output(zeros(Shape(words)))    # z
                                       y = Reshape(concat(s), Shape(z))

The zeros give the result its shape, and ORT still checks through them that all pieces have one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def carry_as_state(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Repair each of a Loop's scan outputs that holds strings."""
    pieces = ops.Ports(loop_node).pieces
    # Outputs are counted from the end, since each new state goes in before them.
    for from_end in range(-len(pieces), 0):
        if analysis[pieces[from_end]].dtype == ir.DataType.STRING:
            _repair_output(analysis, loop_node, from_end)
            detail = "a scan output of strings is carried as a state"
            yield note(loop_node, "string-output", detail)


def _repair_output(analysis: Analysis, loop_node: ir.Node, from_end: int) -> None:
    """Make one scan output of strings from a new state, and stack zeros in its place."""
    body = ops.body(loop_node)
    inside, piece = Builder.at_end(analysis, body), body.outputs[from_end]
    as_list = inside.opset >= 13  # Before then a Loop carries no list, so a tensor has to grow.
    gathered = _add_gathering_state(inside, loop_node, piece, as_list=as_list)

    # A placeholder keeps the output's name and readers, while the output itself turns to zeros.
    zeros = inside.op("Expand", inside.constant(0), inside.op("Shape", piece))
    stacked, placeholder = loop_node.outputs[from_end], new_value()
    analysis.facts[placeholder] = analysis[stacked]
    ops.take_over(stacked, placeholder)
    body.outputs[from_end] = zeros
    zeros.shape = piece.shape
    stacked.name, stacked.shape = new_value().name, None
    zeros.type, stacked.type = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.INT64)
    analysis.facts[zeros] = replace(analysis[piece], dtype=ir.DataType.INT64)
    analysis.facts[stacked] = replace(analysis[stacked], dtype=ir.DataType.INT64)

    after, rank = Builder.after(analysis, loop_node), analysis[stacked].rank
    flat = after.op("ConcatFromSequence", gathered, axis=0) if as_list else gathered
    if rank is None:
        result = after.op("Reshape", flat, after.op("Shape", stacked))
    else:
        result = after.reshape(flat, [after.length(stacked, axis) for axis in range(rank)])
    ops.take_over(placeholder, result)
    analysis.facts[result] = analysis[placeholder]


def _add_gathering_state(
    inside: Builder, loop_node: ir.Node, piece: ir.Value, *, as_list: bool
) -> ir.Value:
    """Add a state to which each iteration adds its flattened piece, and return its final value."""
    before = Builder.before(inside.analysis, loop_node)
    initial = before.op("Constant", value=ir.StringTensor([], shape=ir.Shape([0])))
    flat = inside.op("Reshape", piece, inside.constant([-1]))
    current = loop.new_state(ir.DataType.STRING)
    if as_list:
        # The list starts with an empty tensor, as ConcatFromSequence fails on an empty list.
        initial = before.op("SequenceConstruct", initial)
        result = inside.op("SequenceInsert", current, flat)
    else:
        result = inside.concat([current, flat], 0)
    loop.add_state(inside.analysis, loop_node, initial, current, result)
    if as_list:
        for value in current, result:
            value.type, value.shape = ir.SequenceType(ir.TensorType(ir.DataType.STRING)), None
    return loop_node.outputs[ops.Ports(loop_node).state_count - 1]
