"""`a[mask] = b[mask]`, which exports as NonZero, GatherND and ScatterND, is a Where."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer_math import BROADCASTING, UNARY
from ..edit import loop
from ..edit.build import Builder

_TYPES = [ir.DataType[name] for name in "BOOL DOUBLE FLOAT FLOAT16 INT32 INT64 UINT8".split()]
_DEEPEST = 16  # elementwise nodes between the picking and the assignment

Dense = Callable[[], ir.Value]


def select(analysis: Analysis, node: ir.Node) -> bool:
    if ops.op(node) != "ScatterND" or ops.attribute(node, "reduction", "none") != "none":
        return False
    old, places, new = node.inputs
    mask, dtype = _mask(places), analysis[old].dtype
    if old is None or mask is None or dtype not in _TYPES:
        return False
    build, shape = Builder.before(analysis, node), analysis.shape(old)
    root = _unexpanded(analysis, mask)
    lead = analysis.shape(root)
    # A size that was broadcast with that of `old` exceeds it only if no element there is chosen.
    if not 0 < len(lead) <= len(shape) or not _covers(analysis.shape(mask), shape):
        return False
    dense = _dense(build, _unflattened(analysis, new), root, shape[len(lead) :], 0)
    if dense is None:
        return False

    def cropped(value: ir.Value) -> ir.Value:
        for axis, size in enumerate(analysis.shape(value)):
            if size not in (1, shape[axis]):
                value = build.slice(value, axis, 0, build.length(old, axis))
        return value

    chosen = build.unsqueeze(build.cast(root, ir.DataType.BOOL), *range(len(lead), len(shape)))
    chosen, new = cropped(chosen), cropped(dense())
    if dtype == ir.DataType.BOOL:  # ORT has no Where for it.
        kept = build.op("And", build.op("Not", chosen), old)
        result = build.op("Or", build.op("And", chosen, new), kept)
    else:
        result = build.op("Where", chosen, new, old)
    fact = analysis[node.outputs[0]]
    loop.replace(analysis, node.outputs[0], result)
    analysis.facts[result] = fact
    return True


def _covers(larger: sym.Shape, smaller: sym.Shape) -> bool:
    pairs = zip(larger, smaller, strict=False)
    return all({*sym.broadcast_parts(b)} <= {*sym.broadcast_parts(a)} for a, b in pairs)


def _mask(places: ir.Value | None) -> ir.Value | None:
    """The tensor whose nonzero elements' places these are, one to a row."""
    turn = ops.is_made_of(places, "Transpose")
    found = ops.is_made_of(turn.inputs[0], "NonZero") if turn else None
    if turn is None or found is None or ops.attribute(turn, "perm", (1, 0))[0] != 1:
        return None
    return found.inputs[0] and ops.source(found.inputs[0])


def _unexpanded(analysis: Analysis, mask: ir.Value) -> ir.Value:
    """The mask before it was stretched, or given further last axes."""
    for name in "Expand", "Unsqueeze":
        node = ops.is_made_of(mask, name)
        if node is None or (operand := node.inputs[0]) is None:
            continue
        before, after = analysis.shape(operand), analysis.shape(mask)
        if len(before) == len(after) if name == "Expand" else before == after[: len(before)]:
            mask = ops.source(operand)
    return mask


def _unflattened(analysis: Analysis, value: ir.Value | None) -> ir.Value | None:
    """PyTorch takes the first elements of the flattened values. There are no others."""
    if (node := ops.is_made_of(value, "Slice")) and analysis[value].rank == 1:
        starts, steps = (ops.constants(node, x, analysis.inputs(node)) for x in ("starts", "steps"))
        value = node.inputs[0] if starts == (0,) and steps in (None, (1,)) else value
    node = ops.is_made_of(value, "Reshape")
    return node.inputs[0] if node and analysis[value].rank == 1 else value


def _dense(
    build: Builder, value: ir.Value | None, mask: ir.Value, rest: sym.Shape, depth: int
) -> Dense | None:
    """A maker of the whole tensor from which `mask` picks `value`, with sizes `rest` in each."""
    analysis, node = build.analysis, value and ops.source(value).producer()
    if not isinstance(node, ir.Node) or depth > _DEEPEST:
        return None
    if ops.op(node) == "GatherND" and not ops.attribute(node, "batch_dims", 0):
        whole, lead = node.inputs[0], analysis.shape(mask)
        if whole is None or _mask(node.inputs[1]) is not mask:
            return None
        shape = analysis.shape(whole)
        return (lambda: whole) if shape[len(lead) :] == rest and _covers(lead, shape) else None
    divides = node.op_type in ("Div", "Mod") and analysis[value].dtype not in _TYPES[1:4]
    if ops.op(node) not in UNARY | BROADCASTING or divides or node.op_type == "CastLike":
        return None  # A division of integers could fail on an element that is not picked.
    picked = [x for x in node.inputs if x is not None and analysis[x].shape != ()]
    makers = {x: made for x in picked if (made := _dense(build, x, mask, rest, depth + 1))}
    if not picked or makers.keys() != {*picked}:
        return None

    def make() -> ir.Value:
        made = {x: maker() for x, maker in makers.items()}
        return build.op(
            node.op_type, *(x and made.get(x, x) for x in node.inputs), **node.attributes
        )

    return make
