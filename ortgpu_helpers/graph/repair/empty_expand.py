"""ORT's optimiser takes an Expand from 1 to a constant 0 for one that changes nothing."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..analysis import Analysis
from ..edit.build import Builder
from ..records import Rewrite, note


def cut(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Empty those axes first. Folding sizes makes such a constant where there was none."""
    value, shape = node.inputs[0], analysis[node.inputs[0]].shape
    target = analysis[node.inputs[1]].values
    if value is None or not shape or not target or len(target) > len(shape):
        return
    axes = [k for k, n in enumerate(target, len(shape) - len(target)) if n == 0 and shape[k] != 0]
    for axis in axes:
        value = Builder.before(analysis, node).slice(value, axis, 0, 0)
    node.replace_input_with(0, value)
    if axes:
        owner = analysis.loop_round(node.graph) or node
        yield note(owner, "empty-expand", "a Slice empties an axis before an Expand to 0")
