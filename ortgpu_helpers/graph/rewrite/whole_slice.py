"""The `whole-slice` rule removes a Slice that keeps everything.

TorchScript exports the colon of `x[:, t]` as such a Slice, which copies all of `x` in each step.

    a = Slice(x, starts=[0], ends=[INT64_MAX], axes=[0])    ->    v = Gather(x, t, axis=1)
    v = Gather(a, t, axis=1)
"""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop


def remove(analysis: Analysis, node: ir.Node) -> bool:
    """Have the readers of a Slice that keeps everything read its input. Returns whether so."""
    if ops.op(node) != "Slice" or not _keeps_everything(analysis, node):
        return False
    return loop.bypass(analysis, node)


def _keeps_everything(analysis: Analysis, node: ir.Node) -> bool:
    """Return whether a Slice is proved to keep all elements, in their order."""
    inputs, shape = analysis.inputs(node), analysis[node.inputs[0]].shape
    if shape is None:
        # With no sizes to go by, only the range that covers an axis of any size will do.
        starts, ends, steps = (
            ops.integers(node, name, inputs) or () for name in ("starts", "ends", "steps")
        )
        ends_are_open = all(sym.le(sym.MAX_SIZE, end) for end in ends)
        return set(starts) == {0} and set(steps) <= {1} and ends_are_open
    return shape == analysis[node.outputs[0]].shape and all(
        taken is not None and taken.step > 0 for taken in slice_ranges(node, inputs).values()
    )
