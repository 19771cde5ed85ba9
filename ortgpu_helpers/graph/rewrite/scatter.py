"""A buffer of which each iteration fills one index is a scan output, written once afterwards."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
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

_FURTHEST = 16  # How many iterations back a body may read. Each costs a state.
_SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class _Write:
    """Where a scatter writes: for each axis of the buffer its one index, or `None` for all."""

    indices: tuple[Int | None, ...]
    order: tuple[int, ...]
    """The buffer's axes that are written whole, as the piece's elements are ordered."""


@dataclass(frozen=True)
class _Sweep:
    """A write whose index on `axis` is `first + step * iteration`."""

    write: _Write
    axis: int
    first: Int
    step: int
    wraps: bool
    """Whether indices of both signs may occur, so that two could name one place."""


def _scatter(analysis: Analysis, node: ir.Node) -> Addition | None:
    """A scatter, which may stand between a Transpose and its inverse."""
    nodes, perm = [node], None
    if ops.op(node) == "Transpose" and (inner := _producer(node)) and ops.op(inner) in _SCATTERS:
        first, back = _producer(inner), ops.attribute(node, "perm")
        perm = ops.attribute(first, "perm") if first and ops.op(first) == "Transpose" else None
        if not first or not perm or not back or [perm[k] for k in back] != sorted(perm):
            return None
        nodes, node = [node, inner, first], inner
    if ops.op(node) not in _SCATTERS or node.inputs[2] is None:
        return None
    write = _locate(analysis, node) if ops.attribute(node, "reduction", "none") == "none" else None
    if write is not None and perm:
        indices = tuple(write.indices[list(perm).index(k)] for k in range(len(perm)))
        write = _Write(indices, tuple(perm[k] for k in write.order))
    return Addition(nodes, 0, [Piece(node, _unshaped(analysis, node.inputs[2]), write)])


def _producer(node: ir.Node) -> ir.Node | None:
    return None if node.inputs[0] is None else node.inputs[0].producer()


def _locate(analysis: Analysis, node: ir.Node) -> _Write | None:
    """Evaluate the indices at a symbolic position, and see which axes that position runs along."""
    shape, table = analysis[node.inputs[0]].shape, analysis[node.inputs[1]]
    if not shape or not table.shape:
        return None
    lead = table.shape[:-1] if node.op_type == "ScatterND" else table.shape
    place = [0 if size == 1 else sym.fresh(below=size) for size in lead]
    if node.op_type == "ScatterElements":
        found: list[Int | None] = [*place]
        found[ops.attribute(node, "axis", 0)] = table.at(place)
    elif isinstance(table.shape[-1], int):
        found = [table.at([*place, k]) for k in range(table.shape[-1])]
    else:
        return None
    if None in found or len(found) > len(shape):
        return None
    order = []
    for position, size in zip(place, lead, strict=True):
        if size != 1:
            axes = [k for k, x in enumerate(found) if x and sym.symbols(position) & sym.symbols(x)]
            if len(axes) != 1 or found[axes[0]] != position:
                return None
            # Sizes that were broadcast with the buffer's equal it, or do not fit in it.
            whole = shape[axes[0]]
            if whole != size and (
                isinstance(size, int) or sym.broadcast(whole, size) != size or whole == 1
            ):
                return None
            order += axes
    order += [k for k, x in enumerate(found) if x == 0 and shape[k] == 1]
    order += range(len(found), len(shape))
    return _Write(tuple(None if k in order else found[k] for k in range(len(shape))), tuple(order))


def _unshaped(analysis: Analysis, value: ir.Value) -> ir.Value:
    """The same elements before any reshaping, which is done once, after the loop."""
    while (
        (node := value.producer()) and ops.op(node) in ("Reshape", "Unsqueeze") and node.inputs[0]
    ):
        before, after = analysis[node.inputs[0]].shape, analysis[value].shape
        if (
            before is None
            or after is None
            or [n for n in before if n != 1] != [n for n in after if n != 1]
        ):
            break
        value = node.inputs[0]
    return value


def _sweep(analysis: Analysis, node: ir.Node, links: list[chain.Link]) -> _Sweep:
    write, *others = {piece.where for piece in chain.pieces(links)}
    if others or not isinstance(write, _Write) or not chain.is_single(links):
        raise ops.Unknown("an iteration does not overwrite one index and all of the other axes")
    body, (counter,) = ops.body(node), sym.symbols(analysis.loops[node].counter)
    moving = {
        k: x for k, x in enumerate(write.indices) if x is not None and analysis.varies(x, body)
    }
    for axis, index in moving.items():
        step, first = sym.linear(index, counter) or (0, 0)
        if len(moving) == 1 and isinstance(step, int) and step and not analysis.varies(first, body):
            wraps = not (sym.le(0, index) or sym.lt(index, 0))
            if not wraps or abs(step) == 1:
                return _Sweep(write, axis, first, step, wraps)
    raise ops.Unknown("its index is not proved to move by a fixed step")


def _are_apart(a: _Write, b: _Write) -> bool:
    pairs = zip(a.indices, b.indices, strict=True)
    return any(
        isinstance(x, int) and isinstance(y, int) and x != y and min(x, y) >= 0 for x, y in pairs
    )


def collect(analysis: Analysis, node: ir.Node, state: loop.Carried) -> str | None:
    """Says what was done; `None` if this is not such a buffer. Raises `Unknown` with why not."""
    tracer = Tracer(partial(_scatter, analysis))
    run = tracer.body(node, state)
    if run is None or not run.links:
        return None
    runs = {
        LoopLink(node, run.current, [link]): _sweep(analysis, node, [link]) for link in run.links
    }
    if not all(_are_apart(a.write, b.write) for a, b in itertools.combinations(runs.values(), 2)):
        raise ops.Unknown("its writes may overlap")
    build = Builder.after(analysis, node)
    shape = build.analysis.shape(state.initial)
    for each in runs:
        chain.check(analysis, each)
    readers = tracer.readers(list(tracer.values))
    if readers and (len(runs) > 1 or not isinstance(run.links[0], Piece)):
        raise ops.Unknown("the body reads it")
    sweep = next(iter(runs.values()))
    looks = {use[0]: _distance(analysis, run, use, sweep) for use in readers}

    result = state.initial
    for each, sweep in runs.items():
        result = _write(build, result, chain.stack(analysis, each, build), sweep, shape)
    earlier = _earlier(
        Builder.before(analysis, node), state.initial, sweep, max(looks.values(), default=0)
    )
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
            zero = inside.unsqueeze(
                inside.constant(0), *range(analysis[reader.inputs[1]].rank or 0)
            )
            reader.replace_input_with(0, history[distance])
            reader.replace_input_with(1, zero)
    way = "forwards" if sweep.step > 0 else "backwards"
    return f"the buffer that it fills {way} on axis {sweep.axis} is now a scan output"


def _write(
    build: Builder, buffer: ir.Value, stacked: ir.Value, sweep: _Sweep, shape: Shape
) -> ir.Value:
    """The buffer after the loop."""
    write, size = sweep.write, shape[sweep.axis]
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


def _distance(analysis: Analysis, run: LoopLink, use: ops.Use, sweep: _Sweep) -> int:
    """How many iterations ago the index that a node reads was written; negative if not yet."""
    (reader, slot), rank, index = use, len(sweep.write.indices), None
    if slot == 0 and len(sweep.write.order) == rank - 1:
        if ops.op(reader) == "Gather" and ops.attribute(reader, "axis", 0) % rank == sweep.axis:
            index = analysis[reader.inputs[1]].scalar
        elif ops.op(reader) == "Slice":
            ranges = slice_ranges(reader, analysis.inputs(reader))
            taken = ranges.pop(sweep.axis, None)
            index = taken.start if taken and taken.length == 1 and not ranges else None
    if index is not None:
        behind = sweep.first + sweep.step * analysis.loops[run.node].counter - index
        if isinstance(behind, int) and abs(sweep.step) == 1:
            distance = behind * sweep.step
            written = ops.source(reader.inputs[0] or run.current) is not run.current
            if distance == 0 and written:
                return 0
            # With indices of both signs, one further away could be another's second name.
            plain = not sweep.wraps and sym.le(0, index) and sym.le(0, index + behind)
            if (distance in (1, 2) and not written) or (plain and distance <= _FURTHEST):
                return distance or -1
    raise ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")


def _earlier(build: Builder, buffer: ir.Value, sweep: _Sweep, depth: int) -> list[ir.Value]:
    """The slices behind the first index. One out of range is empty: reading it fails, as it did."""
    found = []
    for distance in range(1, depth + 1):
        size = build.analysis.shape(buffer)[sweep.axis]
        index = from_front(sweep.first - sweep.step * distance, size)
        start = sym.select(sym.less(index, 0), size, index)
        found.append(build.slice(buffer, sweep.axis, start, start + 1))
    return found


def _as_slice(analysis: Analysis, link: chain.Link, sweep: _Sweep, shape: Shape) -> ir.Value:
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
