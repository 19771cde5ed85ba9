"""A buffer of which each iteration fills one index is a scan output, written once afterwards."""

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
from . import chain
from .chain import Addition, LoopLink, Piece, Tracer
from .writes import SCATTERS, Write, locate, locate_clipped, unshaped

_FURTHEST = 16  # How many iterations back a body may read. Each costs a state.


@dataclass(frozen=True)
class _MovingWrite:
    """A write whose index on `axis` is `first + step * iteration`."""

    write: Write
    axis: int
    first: Int
    step: int
    wraps: bool
    """Whether indices of both signs may occur, so that two could name one place."""


def _scatter(analysis: Analysis, node: ir.Node) -> Addition | None:
    """A scatter, which may stand between a Transpose and its inverse."""
    nodes, perm = [node], None
    if ops.op(node) == "Transpose" and (inner := _producer(node)) and ops.op(inner) in SCATTERS:
        first, back = _producer(inner), ops.attribute(node, "perm")
        perm = ops.attribute(first, "perm") if first and ops.op(first) == "Transpose" else None
        if not first or not perm or not back or [perm[k] for k in back] != sorted(perm):
            return None
        nodes, node = [node, inner, first], inner
    if ops.op(node) not in SCATTERS or node.inputs[2] is None:
        return None
    write, piece = locate_clipped(analysis, node) or (locate(analysis, node), node.inputs[2])
    write = write.transposed(list(perm)) if write is not None and perm else write
    return Addition(nodes, 0, [Piece(node, unshaped(analysis, piece), write)])


def _producer(node: ir.Node) -> ir.Node | None:
    return None if node.inputs[0] is None else node.inputs[0].producer()


def _sweep(analysis: Analysis, node: ir.Node, links: list[chain.Link]) -> _MovingWrite:
    write, *others = {piece.where for piece in chain.pieces(links)}
    if others or not isinstance(write, Write) or not chain.is_single(links):
        raise ops.Unknown("an iteration does not overwrite one index and all of the other axes")
    body, (counter,) = ops.body(node), sym.symbols(analysis.loops[node].counter)
    if any(analysis.varies(size, body) for size in write.sizes):
        raise ops.Unknown("its pieces are not proved to have one shape")
    moving = {
        k: x for k, x in enumerate(write.indices) if x is not None and analysis.varies(x, body)
    }
    for axis, index in moving.items():
        index = chain.straightened(analysis, node, index)
        step, first = sym.linear(index, counter) or (0, 0)
        if len(moving) == 1 and isinstance(step, int) and step and not analysis.varies(first, body):
            wraps = not (sym.le(0, index) or sym.lt(index, 0))
            if not wraps or abs(step) == 1:
                return _MovingWrite(write, axis, first, step, wraps)
    raise ops.Unknown("its index is not proved to move by a fixed step")


def _alike(analysis: Analysis, link: chain.Link) -> chain.Link:
    """The link with pieces of one shape, where the branches of an If lay theirs out differently."""
    if len({analysis[piece.value].shape for piece in chain.pieces([link])}) == 1:
        return link

    def flat(each: chain.Link) -> chain.Link:
        if isinstance(each, chain.Choice):
            return chain.Choice(each.node, [[*map(flat, branch)] for branch in each.branches])
        assert isinstance(each, Piece)
        build = Builder.before(analysis, each.node)
        return replace(each, value=build.op("Reshape", each.value, build.constant([-1])))

    return flat(link)


def collect(analysis: Analysis, node: ir.Node, state: ops.Carried) -> str | None:
    """Says what was done; `None` if this is not such a buffer. Raises `Unknown` with why not."""
    tracer = Tracer(partial(_scatter, analysis))
    run = tracer.body(node, state)
    if run is None or not run.links:
        return None
    sweeps = [_sweep(analysis, node, [link]) for link in run.links]
    if not all(a.write.is_apart_from(b.write) for a, b in itertools.combinations(sweeps, 2)):
        raise ops.Unknown("its writes may overlap")
    runs = {
        LoopLink(node, run.current, [_alike(analysis, link)]): sweep
        for link, sweep in zip(run.links, sweeps, strict=True)
    }
    build = Builder.after(analysis, node)
    shape = build.analysis.shape(state.initial)
    for each in runs:
        chain.check(analysis, each, gaps=False)
    readers = tracer.readers(list(tracer.values))
    sweep = sweeps[0]
    # A size that was broadcast with the buffer's equals it, or does not fit in it.
    runs_whole = zip(sweep.write.order, sweep.write.sizes, strict=True)
    whole = all(
        {*sym.broadcast_parts(shape[k])} <= {*sym.broadcast_parts(n)} for k, n in runs_whole
    )
    if readers and (
        len(runs) > 1 or not isinstance(run.links[0], Piece) or not whole or sweep.write.clipped
    ):
        raise ops.Unknown("the body reads it")
    looks = {use[0]: _distance(analysis, node, tracer, use, sweep) for use in readers}
    # A read in a branch may never meet the indices that are out of range.
    guarded = any(reader.graph is not ops.body(node) for reader in looks)

    result = state.initial
    for each, sweep in runs.items():
        stacked = chain.stack(analysis, each, build)
        if sweep.write.clipped:
            stacked = build.slice(stacked, 0, 0, sym.maximum(shape[sweep.axis] - sweep.first, 0))
        result = _write(build, result, stacked, sweep, shape)
    before = Builder.before(analysis, node)
    earlier = [
        _earlier(before, state.initial, sweep, distance, filled=guarded)
        for distance in range(1, max(looks.values(), default=0) + 1)
    ]
    piece = _as_slice(analysis, run.links[0], sweep, shape) if looks else state.current
    loop.replace(analysis, state.final, result)
    history = chain.remember(analysis, node, piece, earlier)
    for reader, distance in looks.items():
        if distance < 0:
            reader.replace_input_with(0, state.initial)
        elif reader.op_type == "Slice":
            loop.replace(analysis, reader.outputs[0], history[distance])
        else:
            inside = Builder.before(analysis, reader)
            if guarded:  # This Gather checks the index.
                zeros = before.op(
                    "Expand", before.constant(0), before.length(state.initial, sweep.axis)
                )
                zero = inside.op("Gather", zeros, reader.inputs[1])
            else:
                rank = analysis[reader.inputs[1]].rank or 0
                zero = inside.unsqueeze(inside.constant(0), *range(rank))
            reader.replace_input_with(0, history[distance])
            reader.replace_input_with(1, zero)
    way = "forwards" if sweep.step > 0 else "backwards"
    return f"the buffer that it fills {way} on axis {sweep.axis} is now a scan output"


def _write(
    build: Builder, buffer: ir.Value, stacked: ir.Value, sweep: _MovingWrite, shape: Shape
) -> ir.Value:
    """The buffer after the loop."""
    write, size = sweep.write, shape[sweep.axis]
    for j, (k, part) in enumerate(zip(write.order, write.sizes, strict=True)):
        if part != shape[k]:  # The rest of the axis stays as it was.
            head, rest = (build.slice(buffer, k, *ends) for ends in ((0, part), (part, END)))
            fitting = build.analysis.shape(head)
            write = replace(write, sizes=(*write.sizes[:j], fitting[k], *write.sizes[j + 1 :]))
            head = _write(build, head, stacked, replace(sweep, write=write), fitting)
            return build.concat([head, rest], k)
    count = (build.analysis[stacked].shape or [None])[0]
    if build.analysis[stacked].shape != (count, *(shape[k] for k in write.order)):
        sizes: list[Size] = [
            build.length(stacked, 0),
            *(build.length(buffer, k) for k in write.order),
        ]
        stacked = build.reshape(stacked, sizes)
    picked = [k for k, index in enumerate(write.indices) if index is not None]
    perm = [*picked, *write.order]
    back = [perm.index(k) for k in range(len(perm))]
    covers = (sweep.step, from_front(sweep.first, size)) in ((1, 0), (-1, size - 1))
    if len(picked) == 1 and count == size and covers:
        return build.transpose(stacked if sweep.step > 0 else build.flip(stacked), back)

    def up_to(end: ir.Value) -> ir.Value:
        return build.op("Range", build.constant(0), build.scalar(end), build.constant(1))

    steps = build.op("Mul", up_to(build.length(stacked, 0)), build.size(sweep.step))
    moving = build.op("Add", steps, build.size(sweep.first))
    if sweep.wraps:  # Gather checks them all. Of those that name one place, the last one stays.
        length = build.length(buffer, sweep.axis)
        moving, start = build.op("Gather", up_to(length), moving), build.op("Neg", length)
        moving, stacked = (build.slice(x, 0, start, END) for x in (moving, stacked))
    column = build.unsqueeze(moving, 1)
    columns = [
        column
        if k == sweep.axis
        else build.op("Expand", build.size(write.indices[k] or 0), build.op("Shape", column))
        for k in picked
    ]
    scattered = build.op(
        "ScatterND", build.transpose(buffer, perm), build.concat(columns, 1), stacked
    )
    return build.transpose(scattered, back)


def _distance(
    analysis: Analysis, node: ir.Node, tracer: Tracer, use: ops.Use, sweep: _MovingWrite
) -> int:
    """How many iterations ago the index that a node reads was written; negative if not yet."""
    (reader, slot), rank, index = use, len(sweep.write.indices), None
    if slot == 0 and reader.inputs[0] not in tracer.midway and len(sweep.write.order) == rank - 1:
        if ops.op(reader) == "Gather" and ops.attribute(reader, "axis", 0) % rank == sweep.axis:
            index = analysis[reader.inputs[1]].scalar
        elif ops.op(reader) == "Slice":
            ranges = slice_ranges(reader, analysis.inputs(reader))
            taken = ranges.pop(sweep.axis, None)
            index = taken.start if taken and taken.length == 1 and not ranges else None
    if index is not None:
        clamp, lowest = (
            sym.as_atom(index),
            -(analysis[reader.inputs[0]].shape or [0] * rank)[sweep.axis],
        )
        clamped = isinstance(clamp, sym.Call) and clamp.op == "max" and lowest in (clamp.a, clamp.b)
        if isinstance(clamp, sym.Call) and clamped:
            index = clamp.a + clamp.b - lowest
        index, now = chain.straightened(analysis, node, index), analysis.loops[node].counter
        behind = analysis.unwrap(sweep.first + sweep.step * now - index, 32)
        # An index above the one that is written needs no clamping.
        if isinstance(behind, int) and abs(sweep.step) == 1 and not (clamped and behind > 0):
            distance = behind * sweep.step
            written = reader.inputs[0] in tracer.added_to
            if distance == 0 and written:
                return 0
            # With indices of both signs, one further away could be another's second name.
            plain = not sweep.wraps and sym.le(0, index) and sym.le(0, index + behind)
            if (distance in (1, 2) and not written) or (plain and distance <= _FURTHEST):
                return distance or -1
    raise ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")


def _earlier(
    build: Builder, buffer: ir.Value, sweep: _MovingWrite, distance: int, *, filled: bool
) -> ir.Value:
    """A slice behind the first index. One out of range is empty, so reading it fails as it did."""
    fact, shape = build.analysis[buffer], build.analysis.shape(buffer)
    index = from_front(sweep.first - sweep.step * distance, shape[sweep.axis])
    start = sym.select(sym.less(index, 0), shape[sweep.axis], index)
    found = build.slice(buffer, sweep.axis, start, start + 1)
    if not filled:
        return found
    sizes = [1 if k == sweep.axis else build.length(buffer, k) for k in range(len(shape))]
    blank = build.filled(0, fact.dtype, build.sizes(sizes))
    both = build.concat([found, blank], sweep.axis)
    return build.op("Gather", both, build.constant([0]), axis=sweep.axis)


def _as_slice(analysis: Analysis, link: chain.Link, sweep: _MovingWrite, shape: Shape) -> ir.Value:
    """The piece, shaped as a slice of the buffer."""
    assert isinstance(link, Piece)
    build, order = Builder.before(analysis, link.node), (sweep.axis, *sweep.write.order)
    piece, sizes = link.value, [shape[k] for k in sweep.write.order]
    if sorted(sweep.write.order) == list(sweep.write.order) and analysis[piece].shape == tuple(
        sizes
    ):
        return build.unsqueeze(piece, sweep.axis)
    return build.transpose(
        build.reshape(piece, [1, *sizes]), [order.index(k) for k in range(len(order))]
    )
