"""A write to `[i : min(i + 1, n)]` of a buffer that stays a state gets shapes that do not vary."""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder
from .writes import locate_clipped


def steady(analysis: Analysis, node: ir.Node) -> bool:
    """Past the end, the last slice is written back as it was."""
    found = locate_clipped(analysis, node) if ops.op(node) == "ScatterElements" else None
    buffer = node.inputs[0]
    if found is None or buffer is None or analysis[buffer].dtype in (None, ir.DataType.STRING):
        return False
    (write, piece), shape = found, analysis.shape(buffer)
    axis = ops.axis(ops.attribute(node, "axis", 0), len(shape))
    index, build = write.indices[axis], Builder.before(analysis, node)
    whole = analysis[piece].shape == (*shape[:axis], 1, *shape[axis + 1 :])
    if index is None or not whole or not sym.le(1, shape[axis]):
        return False
    at = sym.minimum(index, shape[axis] - 1)
    both = build.concat([piece, build.op("Gather", buffer, build.size(at), axis=axis)], axis)
    chosen = build.op("Gather", both, build.size(sym.minimum(index - at, 1)), axis=axis)
    places = build.op("Expand", build.size(at), build.sizes(analysis.shape(piece)))
    loop.replace(
        analysis, node.outputs[0], build.op(node.op_type, buffer, places, chosen, axis=axis)
    )
    return True
