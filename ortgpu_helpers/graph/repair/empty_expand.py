"""The `empty-expand` repair empties an axis before an Expand takes it from size 1 to size 0.

ORT's optimiser takes such an Expand for one that changes nothing, and removes it. Folding sizes can
make a constant 0 where the original model had none. With `x` of shape [1, 3]:

    y = Expand(x, [0, 3])    ->    y = Expand(x[0:0], [0, 3])
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..analysis import Analysis
from ..edit.build import Builder
from ..records import Rewrite, note


def slice_first(analysis: Analysis, expand: ir.Node) -> Iterator[Rewrite]:
    """Put an empty Slice before an Expand, on each axis whose target size is a constant 0."""
    value, shape = expand.inputs[0], analysis[expand.inputs[0]].shape
    target = analysis[expand.inputs[1]].values
    if value is None or not shape or not target or len(target) > len(shape):
        return
    first_axis = len(shape) - len(target)  # The target lines up with the last axes.
    axes = [k for k, size in enumerate(target, first_axis) if size == 0 and shape[k] != 0]
    if not axes:
        return
    for axis in axes:
        value = Builder.before(analysis, expand).slice(value, axis, 0, 0)
    expand.replace_input_with(0, value)
    owner = analysis.enclosing_loop(expand.graph) or expand
    yield note(owner, "empty-expand", "a Slice empties an axis before an Expand to 0")
