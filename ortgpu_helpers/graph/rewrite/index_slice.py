"""The `index-slice` rule turns TensorFlow's form of `x[i]` into a Gather.

    r = Slice(x, starts=[i], ends=[i + 1], axes=[0])    ->    r = Gather(x, [i], axis=0)
    y = Squeeze(r, axes=[0])                                  y = Squeeze(r, axes=[0])

A Slice clamps its range, so the analysis seldom knows its size. A Gather has a fixed shape. The two
agree because the Squeeze fails unless the Slice took one index, and that can only be its start.
"""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop
from ..edit.build import Builder
from .counters import without_wrapping


def to_gather(analysis: Analysis, node: ir.Node) -> bool:
    """Replace a Slice that only Squeeze nodes read by a Gather. Returns whether it was one."""
    if ops.op(node) != "Slice" or len(node.inputs) < 3:
        return False
    data, squeeze, loop_node = (
        node.inputs[0],
        _squeeze_of(node),
        analysis.enclosing_loop(node.graph),
    )
    if data is None or squeeze is None or loop_node is None:
        return False
    if analysis[data].dtype in (None, ir.DataType.STRING):
        return False  # ORT's Gather copies only the first string of each row.

    inputs, shape = analysis.inputs(node), analysis.shape(data)
    starts, ends = (analysis[x].elements or () for x in node.inputs[1:3])
    axes = ops.axes(node, inputs, len(shape)) or range(len(starts))
    steps = ops.constants(node, "steps", inputs) or [1] * len(starts)
    squeezed_axes = ops.axes(squeeze, analysis.inputs(squeeze), len(shape)) or ()
    squeezed = [k for k, axis in enumerate(axes) if axis in squeezed_axes]
    if len(squeezed) != 1 or not len(starts) == len(ends) == len(axes) == len(steps):
        return False
    (k,) = squeezed
    axis, start = axes[k], starts[k]
    taken = slice_ranges(node, inputs)[axis]
    if start is None or steps[k] < 1 or (taken is not None and taken.length == 1):
        return False  # A Slice that is known to take one index is as good as a Gather.

    other_ranges = []  # These stay as Slices, so they have to be constant.
    for other_axis, first, last, step in zip(axes, starts, ends, steps, strict=True):
        if other_axis != axis:
            if not isinstance(first, int) or not isinstance(last, int):
                return False
            other_ranges.append((other_axis, first, last, step))

    build, index = Builder.before(analysis, node), node.inputs[1]
    if _may_be_clamped(analysis, loop_node, node, start, ends[k]):
        index = build.size(sym.maximum(start, -shape[axis]))
    elif other_ranges:
        index = build.op("Gather", index, build.constant([k]))
    result = build.op("Gather", data, index, axis=axis)
    for other_range in other_ranges:
        result = build.slice(result, *other_range)
    loop.replace(analysis, node.outputs[0], result)
    return True


def _squeeze_of(node: ir.Node) -> ir.Node | None:
    """Return a Squeeze of a node's output, or None if anything but such Squeezes reads it.

    They must be in the node's own graph, so that they run whenever the node does.
    """
    output = node.outputs[0]
    readers = [reader for reader in output.consumers() if ops.is_used(*reader.outputs)]
    if output.is_graph_output() or not readers:
        return None
    for reader in readers:
        is_squeezed = ops.op(reader) == "Squeeze" and reader.inputs[0] is output
        if not is_squeezed or reader.graph is not node.graph:
            return None
    return readers[0]


def _may_be_clamped(
    analysis: Analysis, loop_node: ir.Node, node: ir.Node, start: Int, end: Int | None
) -> bool:
    """Return whether a Slice could raise a start below `-size` to 0, and still take an index."""
    if end == start + 1:
        return False  # The end would be raised to 0 as well.
    if node.graph is ops.body(loop_node):
        # Only a Slice that runs in every iteration is sure to fail before its counter wraps.
        start = without_wrapping(analysis, loop_node, start)
    return not sym.le(-1, start)
