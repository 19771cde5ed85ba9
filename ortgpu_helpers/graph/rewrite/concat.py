"""A tensor that a loop only extends by Concat is its first value joined with a scan output."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder
from . import chain
from .chain import Addition, Piece, Tracer

_FURTHEST = 16  # How far back a body may read, where that depends on the first tensor's size.


def _extensions(start: ir.Value) -> set[ir.Value]:
    """The values that may be `start` with more added."""
    found, work = set(), [start]
    while work:
        value = work.pop()
        if value in found:
            continue
        found.add(value)
        for node, index in value.uses():
            if ops.op(node) in ("Concat", "Identity"):
                work.append(node.outputs[0])
            elif ops.op(node) == "Loop" and ops.has_plain_body(node) and index >= 2:
                work += [ops.body(node).inputs[index], node.outputs[index - 2]]
    return found


def _extension(analysis: Analysis, grown: set[ir.Value], node: ir.Node) -> Addition | None:
    parts = [value for value in node.inputs if value is not None]
    if ops.op(node) != "Concat" or len(parts) < 2:
        return None
    ends = [k for k in (0, len(parts) - 1) if parts[k] in grown]
    ends = ends or [k for k in (0, len(parts) - 1) if ops.op(parts[k].producer()) == "If"][:1]
    if len(ends) != 1:
        return None
    axis, rank = ops.attribute(node, "axis"), analysis[node.outputs[0]].rank
    axis, build = axis % rank if rank else axis, Builder.before(analysis, node)
    piece = build.concat(parts[:-1] if ends[0] else parts[1:], axis)
    return Addition([node], ends[0], [Piece(node, piece, (axis, bool(ends[0])))])


def tracer_of(analysis: Analysis, state: ops.Carried) -> Tracer:
    """Each piece's `where` is its axis, and whether it goes in front."""
    return Tracer(partial(_extension, analysis, _extensions(state.current)))


def collect(analysis: Analysis, node: ir.Node, state: ops.Carried) -> str | None:
    """Says what was done; `None` if this is not such a tensor. Raises `Unknown` with why not."""
    tracer = tracer_of(analysis, state)
    run = tracer.body(node, state) if node.op_type == "Loop" else None
    if run is None or not run.links or not ops.is_used(state.final):
        return None
    body = ops.body(node)
    where, *others = {piece.where for piece in chain.pieces(run.links)}
    if others:
        raise ops.Unknown("it grows on several sides")
    axis, front = where
    chain.check(analysis, run)
    shapes = [analysis.shape(p.value) for p in chain.pieces(run.links)]
    width, *widths = {shape[ops.axis(axis, len(shape))] for shape in shapes}
    if widths or analysis.varies(width, body):
        raise ops.Unknown(f"its pieces are not proved to have one size on axis {axis}")
    readers = tracer.readers(list(tracer.values))
    reach = {reader: reach_of(analysis, node, reader, axis) for reader, _ in readers}
    if reach and (
        front
        or any(index for _, index in readers)
        or len(run.links) > 1
        or not isinstance(run.links[0], Piece)
    ):
        raise ops.Unknown("the body reads it")

    build = Builder.after(analysis, node)
    stacked = chain.stack(analysis, run, build)
    added = chain.merge(build, build.flip(stacked) if front else stacked, axis)
    added = chain.conform(build, added, state.initial, axis)
    parts = [added, state.initial] if front else [state.initial, added]
    loop.replace(analysis, state.final, build.concat(parts, axis))
    if reach:
        _keep_window(analysis, node, state, chain.single(analysis, run.links), axis, reach, tracer)
    return f"the tensor that it grows on axis {axis} is now a scan output"


def _behind(analysis: Analysis, owner: ir.Node, gather: ir.Node, axis: int) -> Int:
    """How far from the end of `axis` a Gather reads."""
    shape, index = analysis[gather.inputs[0]].shape, analysis[gather.inputs[1]].scalar
    if shape is None or index is None or ops.attribute(gather, "axis", 0) % len(shape) != axis:
        raise ops.Unknown("the body reads more than its last pieces, by Gather")
    return (
        -index
        if isinstance(index, int)
        else shape[axis] - chain.straightened(analysis, owner, index)
    )


def reach_of(analysis: Analysis, owner: ir.Node, node: ir.Node, axis: int) -> int:
    """How far from the end of `axis` a node reads, at most."""
    inputs, shape = analysis.inputs(node), analysis[node.inputs[0]].shape
    back = None
    if shape is not None:
        if ops.op(node) == "Gather":
            behind = _behind(analysis, owner, node, axis)
            least, most = sym.bounds(behind)
            bounded = least >= 0 and (least == most or most <= _FURTHEST)
            back = -most if bounded and not analysis.varies(behind, ops.body(owner)) else None
        elif ops.op(node) == "Slice" and ops.axes(node, inputs, len(shape)) == (axis,):
            (start,), (end,), steps = (
                ops.constants(node, name, inputs) or (1,) for name in ("starts", "ends", "steps")
            )
            is_open = end == 2**31 - 1 or end >= sym.MAX_SIZE
            back = start if steps[0] > 0 and (end < 0 or is_open) else None
    if not isinstance(back, int) or back >= 0:
        raise ops.Unknown(f"the body reads more than its last pieces, by {node.op_type}")
    return -back


def _keep_window(
    analysis: Analysis,
    node: ir.Node,
    state: ops.Carried,
    piece: ir.Value,
    axis: int,
    reach: dict[ir.Node, int],
    tracer: Tracer,
) -> None:
    """Carry only the end of the tensor, for the body to read."""
    size = max(reach.values())
    window = loop.new_state(analysis[state.initial].dtype)

    def extended(build: Builder, last: int) -> ir.Value:
        if sym.le(last, build.analysis.shape(piece)[axis]):
            return piece
        return build.concat([window, piece], axis)

    for reader, back in reach.items():
        build = Builder.before(analysis, reader)
        seen = extended(build, back) if reader.inputs[0] in tracer.added_to else window
        if reader.op_type == "Gather":
            old, behind = analysis[reader.inputs[1]], _behind(analysis, node, reader, axis)
            index = build.scalar(-behind)
            # `length - behind` wraps round if the tensor is shorter than that. So does the window.
            may_wrap = isinstance(old.scalar, sym.Polynomial) and not sym.le(0, old.scalar)
            if behind != back or (back > 1 and may_wrap):
                index = build.op("Add", index, build.scalar(build.length(seen, axis)))
            reader.replace_input_with(1, build.unsqueeze(index, *range(old.rank or 0)))
        reader.replace_input_with(0, seen)
    inside = Builder.at_end(analysis, ops.body(node))
    result = extended(inside, size)
    if result is not piece or analysis.shape(piece)[axis] != size:
        result = inside.slice(result, axis, -size, END)
    loop.add_state(
        analysis,
        node,
        Builder.before(analysis, node).slice(state.initial, axis, -size, END),
        window,
        result,
    )
