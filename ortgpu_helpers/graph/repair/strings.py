"""A Loop's scan outputs of strings. ORT 1.25 copies them as plain bytes, and frees them twice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def carry(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Gather the strings in a state. Numbers take their place, so ORT still checks the shapes."""
    pieces = ops.Ports(node).pieces
    for k in range(-len(pieces), 0):
        if analysis[pieces[k]].dtype == ir.DataType.STRING:
            _carry(analysis, node, k)
            yield note(node, "string-output", "a scan output of strings is carried as a state")


def _carry(analysis: Analysis, node: ir.Node, k: int) -> None:
    body = ops.body(node)
    before, inside = Builder.before(analysis, node), Builder.at_end(analysis, body)
    piece, as_list = body.outputs[k], before.opset >= 13
    initial = before.op("Constant", value=ir.StringTensor([], shape=ir.Shape([0])))
    flat = inside.op("Reshape", piece, inside.constant([-1]))
    current = loop.new_state(ir.DataType.STRING)
    if as_list:
        initial = before.op("SequenceConstruct", initial)
        result = inside.op("SequenceInsert", current, flat)
    else:
        result = inside.concat([current, flat], 0)
    loop.add_state(analysis, node, initial, current, result)
    for value in (current, result) if as_list else ():
        value.type, value.shape = ir.SequenceType(ir.TensorType(ir.DataType.STRING)), None

    numbers = inside.op("Expand", inside.constant(0), inside.op("Shape", piece))
    stacked, final = node.outputs[k], node.outputs[ops.Ports(node).state_count - 1]
    strings = new_value()
    analysis.facts[strings] = analysis[stacked]
    ops.take_over(stacked, strings)
    body.outputs[k], numbers.shape = numbers, piece.shape
    stacked.name, stacked.shape = new_value().name, None
    for value, like in ((numbers, piece), (stacked, stacked)):
        value.type = ir.TensorType(ir.DataType.INT64)
        analysis.facts[value] = replace(analysis[like], dtype=ir.DataType.INT64)

    after, rank = Builder.after(analysis, node), analysis[stacked].rank
    joined = after.op("ConcatFromSequence", final, axis=0) if as_list else final
    if rank is None:
        shaped = after.op("Reshape", joined, after.op("Shape", stacked))
    else:
        shaped = after.reshape(joined, [after.length(stacked, axis) for axis in range(rank)])
    ops.take_over(strings, shaped)
    analysis.facts[shaped] = analysis[strings]
