"""The `clipped-write` rule gives fixed shapes to a write that Paddle clips at the buffer's end.

The slice that is written has one index while `i < n` and none after. A shape that changes keeps a
loop from being fused. So past the end, the new form writes the last index back as it was.

    s[i : min(i + 1, n)] = v    ->    j = min(i, n - 1)
                                      s[j] = v if i < n else s[j]

The rule meets only the buffers that `scatter` could not turn into scan outputs.
"""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder
from .writes import locate_clipped


def fix_shapes(analysis: Analysis, node: ir.Node) -> bool:
    """Replace a clipped ScatterElements by one of fixed shape. Returns whether it was one."""
    if ops.op(node) != "ScatterElements":
        return False
    clipped, buffer = locate_clipped(analysis, node), node.inputs[0]
    if clipped is None or buffer is None or analysis[buffer].dtype in (None, ir.DataType.STRING):
        return False
    write, piece = clipped
    shape = analysis.shape(buffer)
    axis = ops.axis(ops.attribute(node, "axis", 0), len(shape))
    index = write.indices[axis]
    is_full_slice = analysis[piece].shape == (*shape[:axis], 1, *shape[axis + 1 :])
    if index is None or not is_full_slice or not sym.le(1, shape[axis]):
        return False

    build, clamped = Builder.before(analysis, node), sym.minimum(index, shape[axis] - 1)
    old_slice = build.op("Gather", buffer, build.size(clamped), axis=axis)
    # A Gather picks the new or the old slice. Unlike Where, it takes every type and keeps each bit.
    new_and_old = build.concat([piece, old_slice], axis)
    is_past_end = sym.minimum(index - clamped, 1)
    update = build.op("Gather", new_and_old, build.size(is_past_end), axis=axis)
    indices = build.op("Expand", build.size(clamped), build.sizes(analysis.shape(piece)))
    result = build.op("ScatterElements", buffer, indices, update, axis=axis)
    loop.replace(analysis, node.outputs[0], result)
    return True
