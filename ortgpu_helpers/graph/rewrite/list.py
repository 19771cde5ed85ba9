"""A list that a loop appends to, and that is stacked, joined or indexed later, is a scan output."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder
from ..facts import RAGGED
from . import chain
from .chain import Addition, Link, LoopLink, Piece, Tracer
from .unbind import read

_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
_SPLIT_TYPES = [ir.DataType[name] for name in "FLOAT16 FLOAT DOUBLE INT32 INT64".split()]


def _insertion(analysis: Analysis, node: ir.Node) -> Addition | None:
    if ops.op(node) != "SequenceInsert" or node.inputs[1] is None:
        return None
    where = "back"
    if any(node.inputs[2:]):
        index, length = (
            analysis[node.inputs[2]].scalar,
            (analysis[node.inputs[0]].shape or [None])[0],
        )
        where = "back" if index is not None and index == length else "front" if index == 0 else ""
    return Addition([node], 0, [Piece(node, node.inputs[1], where)])


def tracer_of(analysis: Analysis) -> Tracer:
    """Each piece's `where` is "front", "back", or empty."""
    return Tracer(partial(_insertion, analysis))


def _later_values(start: ir.Value) -> list[ir.Value]:
    """A list, and all that are made from it by adding more."""
    found = [start]
    for value in found:
        for node, index in value.uses():
            if ops.op(node) in ("Identity", "SequenceInsert"):
                found.append(node.outputs[0])
            elif ops.op(node) == "Loop" and ops.has_plain_body(node):
                found.append(node.outputs[index - 2])
            elif ops.op(node) not in _READERS:
                raise ops.Unknown(f"it is read by {node.op_type}")
    return found


def collect(analysis: Analysis, node: ir.Node, state: ops.Carried) -> str | None:
    """Says what was done; `None` if this is not such a list. Raises `Unknown` with why not."""
    if not (analysis[state.initial].sequence or isinstance(state.current.type, ir.SequenceType)):
        return None
    later = _later_values(state.final)
    if escaped := [value for value in later if value.is_graph_output()]:
        if analysis.loop_round(node.graph) is not None:
            return None  # The outer loop's list.
        raise ops.Unknown(f"the list itself is an output, {escaped[0].name!r}")
    tracer = tracer_of(analysis)
    readers = {value: found for value in later if (found := _readers(value))}
    chains = {value: _whole_chain(tracer, value) for value in readers}
    runs = {
        link.current: (link, links[:k])
        for links in chains.values()
        for k, link in enumerate(links)
        if isinstance(link, LoopLink)
    }
    if state.current not in runs:
        return None
    for value, links in chains.items():
        _check_shapes(analysis, value, links, readers[value])
    lookbacks = {run: _check_run(analysis, run, before) for run, before in runs.values()}

    stacked = {}
    for run in lookbacks:
        build = Builder.after(analysis, run.node)
        whole = chain.stack(analysis, run, build)
        stacked[run.current] = build.flip(whole) if _where(run) == "front" else whole
    for value, links in chains.items():
        _replace_readers(analysis, links, stacked, readers[value])
    # Last loop first: a new state renews a loop's outputs, which a later loop may start from.
    for run, (looks, earlier) in reversed(lookbacks.items()):
        if looks:
            history = chain.remember(analysis, run.node, chain.single(analysis, run.links), earlier)
            for reader, distance in looks.items():
                loop.replace(analysis, reader.outputs[0], history[distance])
    return "the list that it builds is now a scan output"


def _readers(value: ir.Value) -> list[ir.Node]:
    return [n for n in value.consumers() if ops.op(n) in _READERS and ops.is_used(*n.outputs)]


def _where(link: Link) -> object:
    where, *others = {piece.where for piece in chain.pieces([link])}
    if others or not where:
        raise ops.Unknown("its pieces do not all go at one end")
    return where


def _whole_chain(tracer: Tracer, value: ir.Value) -> list[Link]:
    origin, links = tracer.trace(value)
    maker = origin.producer()
    if maker is None or ops.op(maker) not in ("SequenceEmpty", "SequenceConstruct"):
        raise ops.Unknown("it is not built by appending alone, from an empty or a written-out list")
    if any(isinstance(link, chain.Choice) for link in links):
        raise ops.Unknown("an If outside the loop adds to it")
    for link in links:
        _where(link)
    return [*(Piece(maker, first, "back") for first in maker.inputs if first), *links]


def _check_shapes(
    analysis: Analysis, value: ir.Value, links: list[Link], readers: list[ir.Node]
) -> None:
    """A scan output needs pieces of one shape. That may be proved, or needed by a reader anyway."""
    shape = analysis[value].shape
    if shape is not None and RAGGED not in shape:
        return
    if len(links) > 1 and not any(isinstance(link, Piece) for link in links):
        for piece in chain.pieces(links):
            analysis.shape(piece.value)  # An empty scan output could be of another rank.
    joins = [n for n in readers if n.op_type == "ConcatFromSequence" and n.graph is value.graph]
    if any(isinstance(link, LoopLink) and link.node.graph is not value.graph for link in links):
        joins = []
    if any(ops.attribute(n, "new_axis", 0) for n in joins):
        return
    if joins != readers:
        raise ops.Unknown("its pieces are not proved to have one shape")
    for run in (link for link in links if isinstance(link, LoopLink)):
        for axis in (ops.attribute(n, "axis") for n in joins):
            shapes = [analysis.shape(piece.value) for piece in chain.pieces([run])]
            size, *others = {shape[ops.axis(axis, len(shape))] for shape in shapes}
            if others or analysis.varies(size, ops.body(run.node)):
                raise ops.Unknown(f"its pieces are not proved to have one size on axis {axis}")


def _check_run(
    analysis: Analysis, run: LoopLink, before: Sequence[Link]
) -> tuple[dict[ir.Node, int], list[ir.Value]]:
    """The body's reads of recent pieces, by how many iterations back, and the pieces before it."""
    chain.check(analysis, run)
    tracer = tracer_of(analysis)
    ports = ops.Ports(run.node)
    tracer.body(run.node, ports.state(ports.body.inputs.index(run.current) - ports.first_input))
    looks = {}
    for reader, _ in tracer.readers(list(tracer.values)):
        shape, index = analysis[reader.inputs[0]].shape, analysis[reader.inputs[-1]].scalar
        simple = isinstance(run.links[0], Piece) and len(run.links) == 1 and _where(run) == "back"
        if ops.op(reader) == "SequenceAt" and simple and index is not None:
            offset = index if isinstance(index, int) or not shape else index - shape[0]
            if isinstance(offset, int) and offset < 0:
                looks[reader] = -offset - (reader.inputs[0] in tracer.added_to)
                continue
        raise ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")
    depth = max(looks.values(), default=0)
    recent = before[::-1][:depth]
    earlier = [link.value for link in recent if isinstance(link, Piece) and link.where == "back"]
    if len(earlier) < depth:
        raise ops.Unknown("the body reads pieces that it did not start with")
    return looks, earlier


def _replace_readers(
    analysis: Analysis, links: list[Link], stacked: dict[ir.Value, ir.Value], readers: list[ir.Node]
) -> None:
    fronts = [link for link in links if _where(link) == "front"]
    ordered = [*fronts[::-1], *(link for link in links if _where(link) == "back")]
    last = links[-1].node
    ranked = all(analysis[piece.value].shape is not None for piece in chain.pieces(links))

    def joined(build: Builder, axis: int | None) -> ir.Value:
        """The pieces side by side on one of their axes, or on a new first one."""
        parts = []
        for link in ordered:
            if isinstance(link, Piece):
                parts.append(link.value if axis is not None else build.unsqueeze(link.value, 0))
            elif isinstance(link, LoopLink):
                whole = stacked[link.current]
                parts.append(whole if axis is None else chain.merge(build, whole, axis))
        sure = [part for part, link in zip(parts, ordered, strict=True) if isinstance(link, Piece)]
        conform = partial(chain.conform, axis=axis or 0) if ranked else _like
        return build.concat(
            [p if p in sure or not sure else conform(build, p, sure[0]) for p in parts],
            axis or 0,
        )

    # One copy serves every reader, placed after the last addition and what was built for it.
    ready = stacked[links[-1].current].producer() if isinstance(links[-1], LoopLink) else last
    build, whole = Builder.after(analysis, ready or last), None
    for reader in readers:
        axis, joins = ops.attribute(reader, "axis", 0), reader.op_type == "ConcatFromSequence"
        if joins and not ranked and (axis or not ops.attribute(reader, "new_axis", 0)):
            whole = whole or joined(build, None)
            loop.replace(analysis, reader.outputs[0], _rejoined(analysis, reader, whole))
            continue
        if joins and not ops.attribute(reader, "new_axis", 0):
            loop.replace(
                analysis, reader.outputs[0], joined(Builder.before(analysis, reader), axis)
            )
            continue
        whole = whole or joined(build, None)
        if joins:
            loop.replace(
                analysis,
                reader.outputs[0],
                Builder.before(analysis, reader).move_axis(whole, 0, axis),
            )
        else:
            read(analysis, reader, whole, 0, keep=False)


def _like(build: Builder, stacked: ir.Value, one: ir.Value) -> ir.Value:
    """Pieces of an unknown rank, which has to be that of `one` even if there are none."""
    sizes = [build.length(stacked, 0), build.slice(build.op("Shape", one), 0, 1, END)]
    return build.reshape_as(stacked, sizes)


def _rejoined(analysis: Analysis, reader: ir.Node, whole: ir.Value) -> ir.Value:
    """A ConcatFromSequence, which needs no rank, of the list made again at one go."""
    build, dtype = Builder.before(analysis, reader), analysis[whole].dtype
    if dtype is None or dtype.name.startswith("COMPLEX"):
        raise ops.Unknown("a rank is not known before the model runs")
    wide = build.cast(whole, dtype if dtype in _SPLIT_TYPES else ir.DataType.INT64)
    pieces = build.op("SplitToSequence", wide, keepdims=0)
    return build.cast(build.op(reader.op_type, pieces, **reader.attributes), dtype)
