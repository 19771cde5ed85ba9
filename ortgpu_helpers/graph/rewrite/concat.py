"""The `concat` rule turns a tensor that a loop extends by Concat into a scan output.

Each Concat copies all that came before, so the first form takes quadratic time.

    for i in range(n):                  for i in range(n):
        s = Concat(s, v, axis)    ->        scan_output(v)          # stacked
    y = s                               y = Concat(s0, join(stacked, axis), axis)

The body may read the end of the tensor, as in `s[-1]` or `s[-3:]`. The loop then carries a
*window*, which is as much of the end as any reader needs. A reader's *reach* is how many indices
from the end it starts to read.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder
from . import chain, stacking
from .chain import Addition, Piece, Tracer
from .counters import without_wrapping

# Indices from the end, for a Gather whose reach depends on an input's size. The window has the
# largest reach possible and is copied in each iteration, so it has to be short.
_MAX_VARIABLE_REACH = 16

_INT32_MAX = 2**31 - 1  # ORT reads this end of a Slice as "to the end", however long the axis.


class Side(NamedTuple):
    """The side of a tensor on which a piece is added."""

    axis: int
    at_front: bool


def tracer_of(analysis: Analysis, state: ops.Carried) -> Tracer:
    """Return a tracer for a growing state. A piece's `position` is a `Side`."""
    return Tracer(partial(_recognise_concat, analysis, _extensions(state.current)))


def _extensions(start: ir.Value) -> set[ir.Value]:
    """Return the values that may be `start` with more added."""
    extensions: set[ir.Value] = set()
    pending = [start]
    while pending:
        value = pending.pop()
        if value in extensions:
            continue
        extensions.add(value)
        for node, index in value.uses():
            if ops.op(node) in ("Concat", "Identity"):
                pending.append(node.outputs[0])
            elif ops.op(node) == "Loop" and ops.has_plain_body(node):
                state_index = index - ops.Ports(node).first_input
                if state_index >= 0:
                    pending += [ops.body(node).inputs[index], node.outputs[state_index]]
    return extensions


def _recognise_concat(
    analysis: Analysis, extensions: set[ir.Value], node: ir.Node
) -> Addition | None:
    """Recognise a Concat whose first or last input is the growing tensor.

    Its other inputs are the piece. If there are several, a new Concat joins them.
    """
    parts = [value for value in node.inputs if value is not None]
    if ops.op(node) != "Concat" or len(parts) < 2:
        return None
    ends = (0, len(parts) - 1)
    candidates = [k for k in ends if parts[k] in extensions]
    if not candidates:
        # `_extensions` does not follow a value out of an If. The tracer will check this guess.
        candidates = [k for k in ends if ops.op(parts[k].producer()) == "If"][:1]
    if len(candidates) != 1:
        return None
    (tensor_index,) = candidates
    at_front = tensor_index != 0
    axis, rank = ops.attribute(node, "axis"), analysis[node.outputs[0]].rank
    if rank:
        axis %= rank
    piece = Builder.before(analysis, node).concat(parts[:-1] if at_front else parts[1:], axis)
    return Addition([node], tensor_index, [Piece(node, piece, Side(axis, at_front))])


def collect(analysis: Analysis, loop_node: ir.Node, state: ops.Carried) -> str | None:
    """Turn a state that grows by Concat into a scan output, and return a sentence that says so.

    Returns None if the state is no such tensor. Raises `ops.Unknown` if it is one but has to stay.
    """
    if loop_node.op_type != "Loop":
        return None  # A Scan's state cannot change its shape.
    tracer = tracer_of(analysis, state)
    link = tracer.trace_state(loop_node, state)
    if link is None or not link.body_chain or not ops.is_used(state.final):
        return None
    side, *other_sides = {piece.position for piece in chain.pieces(link.body_chain)}
    if other_sides:
        raise ops.Unknown("it grows on several sides")
    axis, at_front = side
    stacking.check_stackable(analysis, link)
    stacking.check_one_size(analysis, link, axis)
    uses = tracer.readers()
    reaches = {reader: reach_of(analysis, loop_node, reader, axis) for reader, _ in uses}
    is_read_as_data = all(input_index == 0 for _, input_index in uses)
    if reaches and (at_front or not is_read_as_data or not chain.is_one_piece(link.body_chain)):
        raise ops.Unknown("the body reads it")

    after = Builder.after(analysis, loop_node)
    stacked = stacking.stack(analysis, link, after)
    added = stacking.join_stacked(after, after.flip(stacked) if at_front else stacked, axis)
    added = stacking.conform_if_empty(after, added, state.initial, axis)
    parts = [added, state.initial] if at_front else [state.initial, added]
    loop.replace(analysis, state.final, after.concat(parts, axis))
    if reaches:
        piece = stacking.added_piece(analysis, link.body_chain)
        _carry_window(analysis, loop_node, state.initial, piece, axis, reaches, tracer)
    return f"the tensor that it grows on axis {axis} is now a scan output"


def reach_of(analysis: Analysis, loop_node: ir.Node, reader: ir.Node, axis: int) -> int:
    """Return how many indices from the end of `axis` a node reads at most, or raise `Unknown`."""
    shape, reach = analysis[reader.inputs[0]].shape, None
    if shape is not None and ops.op(reader) == "Gather":
        reach = _gather_reach(analysis, loop_node, reader, axis)
    elif shape is not None and ops.op(reader) == "Slice":
        reach = _slice_reach(analysis, reader, axis, len(shape))
    if reach is None or reach <= 0:
        raise ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")
    return reach


def _gather_reach(analysis: Analysis, loop_node: ir.Node, gather: ir.Node, axis: int) -> int | None:
    """Return a Gather's largest reach, or None if that is unbounded or varies by iteration."""
    distance = _distance_from_end(analysis, loop_node, gather, axis)
    lowest, highest = sym.bounds(distance)
    is_bounded = lowest >= 0 and (lowest == highest or highest <= _MAX_VARIABLE_REACH)
    if not is_bounded or analysis.varies(distance, ops.body(loop_node)):
        return None
    return highest if isinstance(highest, int) else None


def _slice_reach(analysis: Analysis, node: ir.Node, axis: int, rank: int) -> int | None:
    """Return `k` for a Slice that takes `[-k:]` or `[-k:-j]` of `axis` alone, or else None."""
    inputs = analysis.inputs(node)
    if ops.axes(node, inputs, rank) != (axis,):
        return None
    (start,) = ops.constants(node, "starts", inputs) or (1,)
    (end,) = ops.constants(node, "ends", inputs) or (1,)
    steps = ops.constants(node, "steps", inputs) or (1,)
    runs_to_end = end == _INT32_MAX or end >= sym.MAX_SIZE
    return -start if steps[0] > 0 and (end < 0 or runs_to_end) else None


def _distance_from_end(analysis: Analysis, loop_node: ir.Node, gather: ir.Node, axis: int) -> Int:
    """Return how far from the end of `axis` a Gather reads, where the last index is 1 away."""
    shape, index = analysis[gather.inputs[0]].shape, analysis[gather.inputs[1]].scalar
    if shape is None or index is None or ops.attribute(gather, "axis", 0) % len(shape) != axis:
        raise ops.Unknown("the body reads more than its last pieces, by Gather")
    if isinstance(index, int):
        return -index
    return shape[axis] - without_wrapping(analysis, loop_node, index)


def _carry_window(
    analysis: Analysis,
    loop_node: ir.Node,
    initial: ir.Value,
    piece: ir.Value,
    axis: int,
    reaches: dict[ir.Node, int],
    tracer: Tracer,
) -> None:
    """Add a state that holds the end of the tensor, and have the body's readers read that."""
    window_size = max(reaches.values())
    window = loop.new_state(analysis[initial].dtype)

    def with_piece(build: Builder, reach: int) -> ir.Value:
        """Return at least the last `reach` indices of the tensor, once the piece is added."""
        if sym.le(reach, analysis.shape(piece)[axis]):
            return piece
        return build.concat([window, piece], axis)

    for reader, reach in reaches.items():
        build = Builder.before(analysis, reader)
        tail = with_piece(build, reach) if reader.inputs[0] in tracer.after_addition else window
        if reader.op_type == "Gather":
            distance = _distance_from_end(analysis, loop_node, reader, axis)
            _reindex_gather(build, reader, tail, axis, distance, reach)
        reader.replace_input_with(0, tail)

    inside = Builder.at_end(analysis, ops.body(loop_node))
    next_window = with_piece(inside, window_size)
    if next_window is not piece or analysis.shape(piece)[axis] != window_size:
        next_window = inside.slice(next_window, axis, -window_size, END)
    first_window = Builder.before(analysis, loop_node).slice(initial, axis, -window_size, END)
    loop.add_state(analysis, loop_node, first_window, window, next_window)


def _reindex_gather(
    build: Builder, gather: ir.Node, tail: ir.Value, axis: int, distance: Int, reach: int
) -> None:
    """Give a Gather the index that is `distance` from the end of `tail`."""
    old_index = build.analysis[gather.inputs[1]]
    index = build.scalar(-distance)
    # An index `length - distance` is negative while the tensor is shorter than `distance`, and then
    # counts from the end once more. The window is then the whole tensor, so that form is kept.
    formula = old_index.scalar
    may_be_negative = isinstance(formula, sym.Polynomial) and not sym.le(0, formula)
    if distance != reach or (reach > 1 and may_be_negative):
        index = build.op("Add", index, build.scalar(build.length(tail, axis)))
    gather.replace_input_with(1, build.unsqueeze(index, *range(old_index.rank or 0)))
