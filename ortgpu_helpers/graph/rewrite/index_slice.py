"""A Slice of one index that is then squeezed, as TensorFlow writes `x[i]`, is a Gather."""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop
from ..edit.build import Builder
from .chain import straightened


def gather(analysis: Analysis, node: ir.Node) -> bool:
    """The Squeeze fails unless there is one element, and that can only be the Slice's first."""
    data, output = node.inputs[0], node.outputs[0]
    if ops.op(node) != "Slice" or len(node.inputs) < 3 or output.is_graph_output():
        return False
    readers = [reader for reader in output.consumers() if ops.is_used(*reader.outputs)]
    if not readers or any(ops.op(x) != "Squeeze" or x.graph is not node.graph for x in readers):
        return False
    if any(x.inputs[0] is not output for x in readers):
        return False
    if data is None or analysis[data].dtype in (None, ir.DataType.STRING):
        return False
    inputs, shape = analysis.inputs(node), analysis.shape(data)
    starts, ends = (analysis[x].elements or () for x in node.inputs[1:3])
    axes = ops.axes(node, inputs, len(shape)) or range(len(starts))
    steps = ops.constants(node, "steps", inputs) or [1] * len(starts)
    squeezed = ops.axes(readers[0], analysis.inputs(readers[0]), len(shape)) or ()
    found = [k for k, axis in enumerate(axes) if axis in squeezed]
    if len(found) != 1 or not len(starts) == len(ends) == len(axes) == len(steps):
        return False
    (k,), loop_node = found, analysis.loop_round(node.graph)
    start, end, taken = starts[k], ends[k], slice_ranges(node, inputs)[axes[k]]
    if start is None or loop_node is None or steps[k] < 1 or (taken and taken.length == 1):
        return False
    others = [(axes[j], starts[j], ends[j], steps[j]) for j in range(len(axes)) if j != k]
    fixed = [
        (axis, a, b, step)
        for axis, a, b, step in others
        if isinstance(a, int) and isinstance(b, int)
    ]
    if fixed != others:
        return False
    build, index = Builder.before(analysis, node), node.inputs[1]
    lowest = (
        straightened(analysis, loop_node, start) if node.graph is ops.body(loop_node) else start
    )
    if end != start + 1 and not sym.le(-1, lowest):
        index = build.size(sym.maximum(start, -shape[axes[k]]))  # as a Slice clamps it
    elif others:
        index = build.op("Gather", index, build.constant([k]))
    result = build.op("Gather", data, index, axis=axes[k])
    for axis, a, b, step in fixed:
        result = build.slice(result, axis, a, b, step)
    loop.replace(analysis, output, result)
    return True
