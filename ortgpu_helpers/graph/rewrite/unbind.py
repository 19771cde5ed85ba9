"""The `unbind` rule indexes a tensor directly, where the model splits it into a list first.

    parts = SplitToSequence(x, axis=1, keepdims=0)
    for i in range(n):                                  for i in range(n):
        v = SequenceAt(parts, i)                  ->        v = Gather(x, i, axis=1)

A SequenceConstruct of tensors that have one shape is stacked into a tensor, and indexed likewise.
"""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder
from ..facts import RAGGED


def to_gather(analysis: Analysis, node: ir.Node) -> bool:
    """Replace a SequenceAt, and the other readers of its list. Returns whether it could."""
    if ops.op(node) != "SequenceAt" or node.inputs[0] is None:
        return False
    sequence = ops.source(node.inputs[0])
    producer, shape = sequence.producer(), analysis[sequence].shape
    # ORT's Gather copies only the first string of each row.
    if producer is None or analysis[sequence].dtype in (None, ir.DataType.STRING):
        return False
    operands = [value for value in producer.inputs if value is not None]
    is_split = ops.op(producer) == "SplitToSequence"
    if is_split and ops.splits_into_unit_pieces(producer, analysis.inputs(producer)):
        tensor, axis = operands[0], ops.attribute(producer, "axis", 0)
        keep_axis = bool(ops.attribute(producer, "keepdims", 1))
    elif ops.op(producer) == "SequenceConstruct" and shape and RAGGED not in shape:
        build = Builder.before(analysis, producer)
        tensor = build.concat([build.unsqueeze(piece, 0) for piece in operands], 0)
        axis, keep_axis = 0, False
    else:
        return False
    for reader in dict.fromkeys([node, *sequence.consumers()]):
        read_from_tensor(analysis, reader, tensor, axis, keep_axis=keep_axis)
    return True


def read_from_tensor(
    analysis: Analysis, reader: ir.Node, tensor: ir.Value, axis: int, *, keep_axis: bool
) -> None:
    """Replace a SequenceAt or a SequenceLength whose list is the slices of `tensor` along `axis`.

    Any other node is left alone. An index out of range still fails, as Gather checks it too.
    """
    build = Builder.before(analysis, reader)
    if ops.op(reader) == "SequenceLength":
        loop.replace(analysis, reader.outputs[0], build.scalar(build.length(tensor, axis)))
    elif ops.op(reader) == "SequenceAt":
        index = reader.inputs[1]
        index_shape = (1,) if keep_axis else ()
        if analysis[index].shape != index_shape:
            index = build.op("Reshape", index, build.constant(index_shape))
        loop.replace(analysis, reader.outputs[0], build.op("Gather", tensor, index, axis=axis))
