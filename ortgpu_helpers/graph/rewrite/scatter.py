"""The `scatter` rule turns a buffer that a loop fills index by index into a scan output.

Each scatter copies the whole buffer, so the first form takes quadratic time.

    for i in range(n):                      for i in range(n):
        s[:, first + step * i] = v    ->        scan_output(v)          # stacked
                                            s[:, first + step * arange(n)] = stacked

If the loop is proved to fill all of the buffer, the stacked pieces are the result, and no scatter
is left. The body may read the last few indices that it wrote, as in `s[:, t] = f(s[:, t - 1])`, and
those become states. It may also read indices that it has yet to write, from the initial buffer.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import ops
from ..analysis import Analysis
from ..analysis.infer_layout import from_front, slice_ranges
from ..edit import loop
from ..edit.build import END, Builder, Size
from . import chain, stacking
from .chain import Addition, IfLink, Link, LoopLink, Piece, Tracer
from .counters import iteration_symbol, without_wrapping
from .writes import SCATTERS, Write, locate, locate_clipped

_MAX_LOOKBACK = 16  # Iterations back that a body may read. Each one costs a state.

_NOT_YET_WRITTEN = -1
"""The age of an index that the loop has yet to write. Any negative age means the same."""

_INDEX_BITS = 32  # Valid indices that agree in this many low bits are equal, as axes are shorter.


@dataclass(frozen=True)
class _MovingWrite:
    """A write whose index on `axis` is `first + step * iteration`."""

    write: Write
    axis: int
    first: Int
    step: int
    mixed_signs: bool
    """Whether indices of both signs may occur, so that two of them could name one place."""


def collect(analysis: Analysis, loop_node: ir.Node, state: ops.Carried) -> str | None:
    """Turn a state that is a buffer into a scan output, and return a sentence that says so.

    Returns None if the state is no such buffer. Raises `ops.Unknown` if it is one but has to stay.
    """
    tracer = Tracer(partial(_recognise_scatter, analysis))
    traced = tracer.trace_state(loop_node, state)
    if traced is None or not traced.body_chain:
        return None
    # An iteration may write several times, and each write gets a scan output of its own.
    writes = [_moving_write(analysis, loop_node, link) for link in traced.body_chain]
    if not all(a.write.is_disjoint_from(b.write) for a, b in itertools.combinations(writes, 2)):
        raise ops.Unknown("its writes may overlap")
    loop_links = [
        LoopLink(loop_node, traced.current, [_with_one_shape(analysis, link)])
        for link in traced.body_chain
    ]
    shape = analysis.shape(state.initial)
    for link in loop_links:
        stacking.check_stackable(analysis, link, allow_gaps=False)
    uses = tracer.readers()
    if uses and not (
        chain.is_one_piece(traced.body_chain) and _fills_a_slice(writes[0].write, shape)
    ):
        raise ops.Unknown("the body reads it")
    ages = {use[0]: _age_of_read(analysis, loop_node, tracer, use, writes[0]) for use in uses}

    after, buffer = Builder.after(analysis, loop_node), state.initial
    for link, moving in zip(loop_links, writes, strict=True):
        stacked = stacking.stack(analysis, link, after)
        if moving.write.clipped:
            stacked = after.slice(stacked, 0, 0, sym.maximum(shape[moving.axis] - moving.first, 0))
        buffer = _write_stacked(after, buffer, stacked, moving, shape)
    if ages:
        (piece,) = chain.pieces(traced.body_chain)
        _replace_with_history(analysis, loop_node, state, buffer, piece, writes[0], ages)
    else:
        loop.replace(analysis, state.final, buffer)
    direction = "forwards" if writes[-1].step > 0 else "backwards"
    return f"the buffer that it fills {direction} on axis {writes[-1].axis} is now a scan output"


# Finding the writes.


def _recognise_scatter(analysis: Analysis, node: ir.Node) -> Addition | None:
    """Recognise a scatter, which may stand between a Transpose and its inverse.

    The piece's `position` is a `Write`, or None if the scatter's indices are not understood.
    """
    nodes, scatter, perm = [node], node, None
    producer = _data_producer(node) if ops.op(node) == "Transpose" else None
    if producer is not None and ops.op(producer) in SCATTERS:
        scatter, transpose = producer, _data_producer(producer)
        if transpose is None or ops.op(transpose) != "Transpose":
            return None
        perm, inverse = ops.attribute(transpose, "perm"), ops.attribute(node, "perm")
        if not perm or not inverse or [perm[k] for k in inverse] != sorted(perm):
            return None
        nodes = [node, scatter, transpose]
    if ops.op(scatter) not in SCATTERS or scatter.inputs[2] is None:
        return None

    write: Write | None
    if clipped := locate_clipped(analysis, scatter):
        write, piece = clipped
    else:
        write, piece = locate(analysis, scatter), scatter.inputs[2]
    if write is not None and perm:
        write = write.before_transpose(list(perm))
    return Addition(nodes, 0, [Piece(scatter, _before_reshaping(analysis, piece), write)])


def _data_producer(node: ir.Node) -> ir.Node | None:
    return None if node.inputs[0] is None else node.inputs[0].producer()


def _before_reshaping(analysis: Analysis, value: ir.Value) -> ir.Value:
    """Return a value as it was before any nodes that only add or remove axes of size 1.

    The stacked pieces are reshaped once after the loop, so the body can do without those nodes.
    """
    while True:
        node = value.producer()
        if node is None or ops.op(node) not in ("Reshape", "Unsqueeze") or node.inputs[0] is None:
            return value
        before, after = analysis[node.inputs[0]].shape, analysis[value].shape
        if before is None or after is None:
            return value
        if [size for size in before if size != 1] != [size for size in after if size != 1]:
            return value
        value = node.inputs[0]


def _moving_write(analysis: Analysis, loop_node: ir.Node, link: Link) -> _MovingWrite:
    """Describe a link as a write that moves along one axis, or raise `ops.Unknown`."""
    write, *others = {piece.position for piece in chain.pieces([link])}
    if others or not isinstance(write, Write) or not chain.adds_at_most_one([link]):
        raise ops.Unknown("an iteration does not overwrite one index and all of the other axes")
    body = ops.body(loop_node)
    if any(analysis.varies(size, body) for size in write.span_sizes):
        raise ops.Unknown("its pieces are not proved to have one shape")
    varying = [
        (axis, index)
        for axis, index in enumerate(write.indices)
        if index is not None and analysis.varies(index, body)
    ]
    if len(varying) == 1:
        ((axis, index),) = varying
        index = without_wrapping(analysis, loop_node, index)
        step, first = sym.linear(index, iteration_symbol(analysis, loop_node)) or (0, 0)
        if isinstance(step, int) and step != 0 and not analysis.varies(first, body):
            mixed_signs = not (sym.le(0, index) or sym.lt(index, 0))
            if not mixed_signs or abs(step) == 1:
                return _MovingWrite(write, axis, first, step, mixed_signs)
    raise ops.Unknown("its index is not proved to move by a fixed step")


def _with_one_shape(analysis: Analysis, link: Link) -> Link:
    """Return the link, with its pieces flattened if the branches of an If differ in shape."""
    if len({analysis[piece.value].shape for piece in chain.pieces([link])}) == 1:
        return link
    return _flattened(analysis, link)


def _flattened(analysis: Analysis, link: Link) -> Link:
    if isinstance(link, IfLink):
        branches = [[_flattened(analysis, inner) for inner in branch] for branch in link.branches]
        return IfLink(link.node, branches)
    assert isinstance(link, Piece)
    build = Builder.before(analysis, link.node)
    return replace(link, value=build.op("Reshape", link.value, build.constant([-1])))


# Writing all the pieces after the loop.


def _write_stacked(
    build: Builder, buffer: ir.Value, stacked: ir.Value, moving: _MovingWrite, shape: Shape
) -> ir.Value:
    """Return `buffer`, whose shape is `shape`, with all the stacked pieces written into it."""
    write, axis_size = moving.write, shape[moving.axis]
    for k, (axis, span) in enumerate(zip(write.span_axes, write.span_sizes, strict=True)):
        if span != shape[axis]:
            # The pieces cover only the head of this axis. Write to that, and put the rest back.
            head, rest = build.slice(buffer, axis, 0, span), build.slice(buffer, axis, span, END)
            head_shape = build.analysis.shape(head)
            span_sizes = (*write.span_sizes[:k], head_shape[axis], *write.span_sizes[k + 1 :])
            head_write = replace(moving, write=replace(write, span_sizes=span_sizes))
            head = _write_stacked(build, head, stacked, head_write, head_shape)
            return build.concat([head, rest], axis)

    stacked_shape = build.analysis[stacked].shape
    piece_count = stacked_shape[0] if stacked_shape else None
    if stacked_shape != (piece_count, *(shape[axis] for axis in write.span_axes)):
        sizes: list[Size] = [build.length(stacked, 0)]
        sizes += [build.length(buffer, axis) for axis in write.span_axes]
        stacked = build.reshape(stacked, sizes)

    # ScatterND indexes the leading axes, so `perm` brings the indexed axes to the front.
    indexed_axes = [axis for axis, index in enumerate(write.indices) if index is not None]
    perm = [*indexed_axes, *write.span_axes]
    inverse = [perm.index(axis) for axis in range(len(perm))]
    start = from_front(moving.first, axis_size)
    starts_at_an_end = (moving.step, start) in ((1, 0), (-1, axis_size - 1))
    if len(indexed_axes) == 1 and piece_count == axis_size and starts_at_an_end:
        # The pieces fill the buffer, so nothing of its old contents is left.
        return build.transpose(stacked if moving.step > 0 else build.flip(stacked), inverse)

    indices, stacked = _written_indices(build, buffer, stacked, moving)
    moving_column = build.unsqueeze(indices, 1)
    columns = []
    for axis in indexed_axes:
        if axis == moving.axis:
            columns.append(moving_column)
        else:
            index = build.size(write.indices[axis] or 0)
            columns.append(build.op("Expand", index, build.op("Shape", moving_column)))
    transposed = build.transpose(buffer, perm)
    scattered = build.op("ScatterND", transposed, build.concat(columns, 1), stacked)
    return build.transpose(scattered, inverse)


def _written_indices(
    build: Builder, buffer: ir.Value, stacked: ir.Value, moving: _MovingWrite
) -> tuple[ir.Value, ir.Value]:
    """Return the indices that the loop writes on the moving axis, and the piece for each.

    No place occurs twice, as ScatterND does not say which of two updates stays.
    """

    def arange(end: ir.Value) -> ir.Value:
        return build.op("Range", build.constant(0), build.scalar(end), build.constant(1))

    offsets = build.op("Mul", arange(build.length(stacked, 0)), build.size(moving.step))
    indices = build.op("Add", offsets, build.size(moving.first))
    if not moving.mixed_signs:
        return indices, stacked
    # This Gather counts each index from the front, and fails if any is out of range. The step is
    # 1 or -1, so the last `length` indices are the last write to each place.
    length = build.length(buffer, moving.axis)
    indices = build.op("Gather", arange(length), indices)
    start = build.op("Neg", length)
    return build.slice(indices, 0, start, END), build.slice(stacked, 0, start, END)


# Reading the buffer within the body.


def _fills_a_slice(write: Write, shape: Shape) -> bool:
    """Return whether a write is never skipped, and spans all of the axes that it has a span on."""
    # A span that was broadcast with the buffer's size equals that size, or does not fit in it.
    return not write.clipped and all(
        set(sym.broadcast_parts(shape[axis])) <= set(sym.broadcast_parts(span))
        for axis, span in zip(write.span_axes, write.span_sizes, strict=True)
    )


def _age_of_read(
    analysis: Analysis, loop_node: ir.Node, tracer: Tracer, use: ops.Use, moving: _MovingWrite
) -> int:
    """Return how many iterations ago the index that a node reads was written.

    The age is negative if the index is yet to be written. Raises `ops.Unknown` unless the age is
    the same small number in every iteration.
    """
    reader, input_index = use
    refusal = ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")
    if input_index != 0 or reader.inputs[0] in tracer.intermediates:
        raise refusal
    index = _index_read(analysis, reader, moving)
    if index is None:
        raise refusal
    index, was_clamped = _without_clamp(analysis, reader, index, moving.axis)
    index = without_wrapping(analysis, loop_node, index)
    write_index = moving.first + moving.step * analysis.loops[loop_node].counter
    gap = analysis.unwrap(write_index - index, _INDEX_BITS)
    # The clamp can be ignored only for an index at or above the written one, which is in range.
    if not isinstance(gap, int) or abs(moving.step) != 1 or (was_clamped and gap > 0):
        raise refusal

    age = gap * moving.step
    sees_newest = reader.inputs[0] in tracer.after_addition
    if (age == 0 and sees_newest) or (age in (1, 2) and not sees_newest):
        return age
    # Further away, a negative index could name a place that a positive one has written since.
    is_never_negative = not moving.mixed_signs and sym.le(0, index) and sym.le(0, index + gap)
    if not is_never_negative or age > _MAX_LOOKBACK:
        raise refusal
    return _NOT_YET_WRITTEN if age == 0 else age


def _index_read(analysis: Analysis, reader: ir.Node, moving: _MovingWrite) -> Int | None:
    """Return the one index that a Gather or a Slice takes on the moving axis, or else None."""
    rank = len(moving.write.indices)
    if len(moving.write.span_axes) != rank - 1:
        return None  # A piece is less than all that the buffer has at one index.
    if ops.op(reader) == "Gather" and ops.attribute(reader, "axis", 0) % rank == moving.axis:
        return analysis[reader.inputs[1]].scalar
    if ops.op(reader) == "Slice":
        ranges = slice_ranges(reader, analysis.inputs(reader))
        taken = ranges.pop(moving.axis, None)
        if taken is not None and taken.length == 1 and not ranges:
            return taken.start
    return None


def _without_clamp(analysis: Analysis, reader: ir.Node, index: Int, axis: int) -> tuple[Int, bool]:
    """Return `(i, True)` for the index `max(i, -size)` that `index-slice` writes.

    Any other index is returned as it is, with False.
    """
    shape = analysis[reader.inputs[0]].shape
    lowest = -shape[axis] if shape else 0
    clamp = sym.as_atom(index)
    if isinstance(clamp, sym.Call) and clamp.op == "max" and lowest in (clamp.a, clamp.b):
        return (clamp.b if clamp.a == lowest else clamp.a), True
    return index, False


def _replace_with_history(
    analysis: Analysis,
    loop_node: ir.Node,
    state: ops.Carried,
    final_buffer: ir.Value,
    piece: Piece,
    moving: _MovingWrite,
    ages: dict[ir.Node, int],
) -> None:
    """Replace the state's final value, and have the body read new states with its last pieces."""
    before = Builder.before(analysis, loop_node)
    # A reader in a branch may never meet the indices that are out of range, so those must not fail
    # by themselves. They get a blank, and the reader checks its own index.
    is_guarded = any(reader.graph is not ops.body(loop_node) for reader in ages)
    initials = [
        _slice_before_first(before, state.initial, moving, age, blank_if_missing=is_guarded)
        for age in range(1, max(ages.values()) + 1)
    ]
    newest = _piece_as_slice(analysis, piece, moving, analysis.shape(state.initial))
    # Adding a state renews the loop's outputs, so `state.final` has to be replaced first.
    loop.replace(analysis, state.final, final_buffer)
    history = stacking.carry_history(analysis, loop_node, newest, initials)

    for reader, age in ages.items():
        if age < 0:
            reader.replace_input_with(0, state.initial)
        elif reader.op_type == "Slice":
            loop.replace(analysis, reader.outputs[0], history[age])
        else:
            # A Gather stays, and takes index 0 of a slice that has one index.
            inside, old_index = Builder.before(analysis, reader), reader.inputs[1]
            if is_guarded:
                zeros = before.op(
                    "Expand", before.constant(0), before.length(state.initial, moving.axis)
                )
                zero = inside.op("Gather", zeros, old_index)  # This fails where the reader did.
            else:
                zero = inside.unsqueeze(inside.constant(0), *range(analysis[old_index].rank or 0))
            reader.replace_input_with(0, history[age])
            reader.replace_input_with(1, zero)


def _slice_before_first(
    build: Builder, buffer: ir.Value, moving: _MovingWrite, age: int, *, blank_if_missing: bool
) -> ir.Value:
    """Return the slice of the initial buffer that lies `age` steps before the first write.

    If that index is out of range, the slice is empty, so that reading it fails as it did in the
    original model. With `blank_if_missing` it is zeros instead.
    """
    shape, axis = build.analysis.shape(buffer), moving.axis
    index = from_front(moving.first - moving.step * age, shape[axis])
    start = sym.select(sym.less(index, 0), shape[axis], index)
    taken = build.slice(buffer, axis, start, start + 1)
    if not blank_if_missing:
        return taken
    sizes = [1 if k == axis else build.length(buffer, k) for k in range(len(shape))]
    blank = build.filled(0, build.analysis[buffer].dtype, build.sizes(sizes))
    padded = build.concat([taken, blank], axis)
    return build.op("Gather", padded, build.constant([0]), axis=axis)


def _piece_as_slice(
    analysis: Analysis, piece: Piece, moving: _MovingWrite, shape: Shape
) -> ir.Value:
    """Return a piece with the buffer's axes in the buffer's order, and size 1 on the moving one."""
    build, span_axes = Builder.before(analysis, piece.node), moving.write.span_axes
    sizes = tuple(shape[axis] for axis in span_axes)
    if sorted(span_axes) == list(span_axes) and analysis[piece.value].shape == sizes:
        return build.unsqueeze(piece.value, moving.axis)
    order = (moving.axis, *span_axes)
    reshaped = build.reshape(piece.value, [1, *sizes])
    return build.transpose(reshaped, [order.index(axis) for axis in range(len(order))])
