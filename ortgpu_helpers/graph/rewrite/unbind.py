"""Every reader of a split tensor, or of a list of like tensors, indexes one tensor."""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder
from ..facts import RAGGED


def index(analysis: Analysis, node: ir.Node) -> bool:
    if ops.op(node) != "SequenceAt" or node.inputs[0] is None:
        return False
    pieces = ops.source(node.inputs[0])
    maker, shape = pieces.producer(), analysis[pieces].shape
    # ORT's Gather copies only the first string of each row.
    if maker is None or analysis[pieces].dtype in (None, ir.DataType.STRING):
        return False
    parts = [value for value in maker.inputs if value is not None]
    if ops.op(maker) == "SplitToSequence" and ops.splits_singly(maker, analysis.inputs(maker)):
        whole, axis, keep = (
            parts[0],
            ops.attribute(maker, "axis", 0),
            ops.attribute(maker, "keepdims", 1),
        )
    elif ops.op(maker) == "SequenceConstruct" and shape and RAGGED not in shape:
        build = Builder.before(analysis, maker)
        whole, axis, keep = build.concat([build.unsqueeze(part, 0) for part in parts], 0), 0, 0
    else:
        return False
    for reader in dict.fromkeys([node, *pieces.consumers()]):
        read(analysis, reader, whole, axis, keep=bool(keep))
    return True


def read(analysis: Analysis, reader: ir.Node, whole: ir.Value, axis: int, *, keep: bool) -> None:
    """Replace a SequenceAt or SequenceLength of the slices of `whole`. Gather checks the index."""
    build = Builder.before(analysis, reader)
    if ops.op(reader) == "SequenceLength":
        loop.replace(analysis, reader.outputs[0], build.scalar(build.length(whole, axis)))
    elif ops.op(reader) == "SequenceAt":
        index, wanted = reader.inputs[1], (1,) * keep
        if analysis[index].shape != wanted:
            index = build.op("Reshape", index, build.constant(wanted))
        loop.replace(analysis, reader.outputs[0], build.op("Gather", whole, index, axis=axis))
