"""Takes the ScatterND that PyTorch exports for `old[mask] = new[mask]`, and gives a selection.

The exported form has sizes that depend on the data, so it cannot be fused:

    indices = Transpose(NonZero(mask))
    picked  = GatherND(new, indices)
    result  = ScatterND(old, indices, picked)

becomes

    result = Where(mask, new, old)

Elementwise arithmetic between the GatherND and the ScatterND is done on all elements instead. The
"dense" form of a picked value is that tensor of all elements, from which the mask would pick it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer_math import BROADCASTING, UNARY
from ..edit import loop
from ..edit.build import Builder

_FLOATS = ir.DataType.DOUBLE, ir.DataType.FLOAT, ir.DataType.FLOAT16
# These are the types that ORT can select between.
_TYPES = *_FLOATS, ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT8
_MAX_DEPTH = 16  # Elementwise nodes from the GatherND to the ScatterND. It bounds the search.

DenseBuilder = Callable[[], ir.Value]
"""Adds the nodes of a dense form. It is called only once the whole pattern has matched."""


def select(analysis: Analysis, node: ir.Node) -> bool:
    """Replace this node if it is a masked assignment, and return whether it was."""
    if ops.op(node) != "ScatterND" or ops.attribute(node, "reduction", "none") != "none":
        return False
    old, indices, updates = node.inputs
    expanded_mask = _mask_of(indices)
    if old is None or expanded_mask is None or analysis[old].dtype not in _TYPES:
        return False
    build, shape = Builder.before(analysis, node), analysis.shape(old)
    mask = _unexpanded(analysis, expanded_mask)
    mask_rank = len(analysis.shape(mask))
    # A size that was broadcast with that of `old` exceeds it only if no element there is chosen.
    if not 0 < mask_rank <= len(shape) or not _covers(analysis.shape(expanded_mask), shape):
        return False
    build_dense = _match_dense(build, _unflattened(analysis, updates), mask, shape[mask_rank:], 0)
    if build_dense is None:
        return False

    def cropped(value: ir.Value) -> ir.Value:
        for axis, size in enumerate(analysis.shape(value)):
            if size not in (1, shape[axis]):
                value = build.slice(value, axis, 0, build.length(old, axis))
        return value

    condition = build.unsqueeze(build.cast(mask, ir.DataType.BOOL), *range(mask_rank, len(shape)))
    result = _exact_where(build, cropped(condition), cropped(build_dense()), old)
    fact = analysis[node.outputs[0]]
    loop.replace(analysis, node.outputs[0], result)
    analysis.facts[result] = fact
    return True


def _exact_where(build: Builder, condition: ir.Value, new: ir.Value, old: ir.Value) -> ir.Value:
    """Add nodes that give `new` where the condition holds and `old` elsewhere, on ORT too."""
    dtype = build.analysis[old].dtype
    if dtype == ir.DataType.BOOL:  # ORT has no Where for it.
        kept = build.op("And", build.op("Not", condition), old)
        return build.op("Or", build.op("And", condition, new), kept)
    if dtype is None or dtype not in _FLOATS:
        return build.op("Where", condition, new, old)
    # ORT's Where turns -0.0 into 0.0 in its first branch, but not in its second. So each operand
    # goes through a second branch, and is then multiplied by the other selection's 1. The condition
    # is negated by Xor, as ORT would fold a Not into the Where by swapping the branches back.
    one = build.constant(1, dtype.numpy())
    negated = build.op("Xor", condition, build.constant(True, np.bool_))
    new_or_one = build.op("Where", negated, one, new)
    old_or_one = build.op("Where", condition, one, old)
    return build.op("Mul", new_or_one, old_or_one)


def _covers(larger: sym.Shape, smaller: sym.Shape) -> bool:
    """Return whether each leading size of `larger` is a broadcast that includes the other's."""
    pairs = zip(larger, smaller, strict=False)
    return all({*sym.broadcast_parts(b)} <= {*sym.broadcast_parts(a)} for a, b in pairs)


def _mask_of(indices: ir.Value | None) -> ir.Value | None:
    """Return `mask` if the indices are `Transpose(NonZero(mask))`, or else None."""
    transpose = ops.producer_of_type(indices, "Transpose")
    if transpose is None or ops.attribute(transpose, "perm", (1, 0))[0] != 1:
        return None
    nonzero = ops.producer_of_type(transpose.inputs[0], "NonZero")
    if nonzero is None or nonzero.inputs[0] is None:
        return None
    return ops.source(nonzero.inputs[0])


def _unexpanded(analysis: Analysis, mask: ir.Value) -> ir.Value:
    """Return the mask as it was before an Expand stretched it, or an Unsqueeze added last axes."""
    for op_type in "Expand", "Unsqueeze":
        node = ops.producer_of_type(mask, op_type)
        operand = None if node is None else node.inputs[0]
        if operand is None:
            continue
        before, after = analysis.shape(operand), analysis.shape(mask)
        if op_type == "Expand":
            keeps_axes = len(before) == len(after)
        else:
            keeps_axes = before == after[: len(before)]
        if keeps_axes:
            mask = ops.source(operand)
    return mask


def _unflattened(analysis: Analysis, updates: ir.Value | None) -> ir.Value | None:
    """Look through the `Slice(Reshape(x, [-1]), 0, count)` that PyTorch puts on the updates.

    The Slice drops nothing, as there are just as many updates as chosen elements.
    """
    node = ops.producer_of_type(updates, "Slice")
    if node and analysis[updates].rank == 1:
        starts = ops.constants(node, "starts", analysis.inputs(node))
        steps = ops.constants(node, "steps", analysis.inputs(node))
        if starts == (0,) and steps in (None, (1,)):
            updates = node.inputs[0]
    node = ops.producer_of_type(updates, "Reshape")
    return node.inputs[0] if node and analysis[updates].rank == 1 else updates


def _match_dense(
    build: Builder, value: ir.Value | None, mask: ir.Value, item_shape: sym.Shape, depth: int
) -> DenseBuilder | None:
    """Return a builder of the dense form of `value`, or None if `mask` did not pick that value.

    Each element of the mask picks an item of `item_shape`.
    """
    analysis = build.analysis
    node = None if value is None else ops.source(value).producer()
    if node is None or depth > _MAX_DEPTH:
        return None
    if ops.op(node) == "GatherND" and not ops.attribute(node, "batch_dims", 0):
        data, mask_shape = node.inputs[0], analysis.shape(mask)
        if data is None or _mask_of(node.inputs[1]) is not mask:
            return None
        shape = analysis.shape(data)
        fits = shape[len(mask_shape) :] == item_shape and _covers(mask_shape, shape)
        return (lambda: data) if fits else None
    if ops.op(node) not in UNARY | BROADCASTING or node.op_type == "CastLike":
        return None
    if node.op_type in ("Div", "Mod") and analysis[value].dtype not in _FLOATS:
        return None  # A division of integers could fail on an element that is not picked.

    operands: dict[ir.Value, DenseBuilder] = {}
    for operand in node.inputs:
        if operand is not None and analysis[operand].shape != ():  # A scalar serves as it is.
            builder = _match_dense(build, operand, mask, item_shape, depth + 1)
            if builder is None:
                return None
            operands[operand] = builder
    if not operands:
        return None

    def build_dense() -> ir.Value:
        dense = {operand: builder() for operand, builder in operands.items()}
        inputs = [None if x is None else dense.get(x, x) for x in node.inputs]
        return build.op(node.op_type, *inputs, **node.attributes)

    return build_dense
