"""A Slice that keeps everything is a copy, which TorchScript makes of `x` for each `x[:, t]`."""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop


def remove(analysis: Analysis, node: ir.Node) -> bool:
    return ops.op(node) == "Slice" and _is_whole(analysis, node) and loop.bypass(analysis, node)


def _is_whole(analysis: Analysis, node: ir.Node) -> bool:
    inputs, shape = analysis.inputs(node), analysis[node.inputs[0]].shape
    if shape is None:
        starts, ends, steps = (
            ops.integers(node, name, inputs) or () for name in ("starts", "ends", "steps")
        )
        return {*starts} == {0} and {*steps} <= {1} and all(sym.le(sym.MAX_SIZE, x) for x in ends)
    return shape == analysis[node.outputs[0]].shape and all(
        taken is not None and taken.step > 0 for taken in slice_ranges(node, inputs).values()
    )
