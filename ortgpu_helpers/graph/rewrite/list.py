"""The `list` rule turns a list that a loop adds to into a scan output.

ORT copies a list at each SequenceInsert, so the first form takes quadratic time.

    s = SequenceEmpty()
    for i in range(n):                        for i in range(n):
        s = SequenceInsert(s, v)        ->        scan_output(v)          # stacked
    y = ConcatFromSequence(s, new_axis=1)     y = stacked

Pieces may go at either end, and may also be added before, between and after several loops. The
finished list may be joined, indexed or measured. A body may read its last few pieces, as in
`SequenceAt(s, -2)`, and those become states.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder
from ..facts import RAGGED
from . import chain, stacking, unbind
from .chain import Addition, IfLink, Link, LoopLink, Piece, Tracer

_READER_OPS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
"""The operators whose results can be computed from the stacked pieces."""

_SPLIT_TYPES = [ir.DataType[name] for name in "FLOAT16 FLOAT DOUBLE INT32 INT64".split()]
"""The numeric types that ORT's SplitToSequence takes."""


class _End(enum.Enum):
    """The end of a list at which a piece is inserted."""

    FRONT = enum.auto()
    BACK = enum.auto()


@dataclass(frozen=True)
class _Lookbacks:
    """A body's reads of the last few pieces of its list."""

    distances: dict[ir.Node, int]
    """For each SequenceAt, how many iterations ago its piece was added."""
    initials: list[ir.Value]
    """The pieces from before the loop that the first iterations read, newest first."""


def tracer_of(analysis: Analysis) -> Tracer:
    """Return a tracer for lists. A piece's `position` is an `_End`, or None if it is at neither."""
    return Tracer(partial(_recognise_insert, analysis))


def _recognise_insert(analysis: Analysis, node: ir.Node) -> Addition | None:
    if ops.op(node) != "SequenceInsert" or node.inputs[1] is None:
        return None
    return Addition([node], 0, [Piece(node, node.inputs[1], _insertion_end(analysis, node))])


def _insertion_end(analysis: Analysis, insert: ir.Node) -> _End | None:
    """Return the end at which a SequenceInsert is proved to add, or None if there is none."""
    if not any(insert.inputs[2:]):
        return _End.BACK
    index, list_shape = analysis[insert.inputs[2]].scalar, analysis[insert.inputs[0]].shape
    if list_shape and index == list_shape[0]:
        return _End.BACK
    return _End.FRONT if index == 0 else None


def collect(analysis: Analysis, loop_node: ir.Node, state: ops.Carried) -> str | None:
    """Turn a state that is a list into a scan output, and return a sentence that says so.

    Returns None if the state is no such list. Raises `ops.Unknown` if it is one but has to stay.
    """
    if not (analysis[state.initial].sequence or isinstance(state.current.type, ir.SequenceType)):
        return None
    versions = _later_versions(state.final)
    if outputs := [value for value in versions if value.is_graph_output()]:
        if analysis.enclosing_loop(loop_node.graph) is not None:
            return None  # The list belongs to the outer loop, which is tried later.
        raise ops.Unknown(f"the list itself is an output, {outputs[0].name!r}")

    # Each version of the list that is read gets its own chain. The chains may share loops.
    tracer = tracer_of(analysis)
    readers = {value: nodes for value in versions if (nodes := _readers(value))}
    chains = {value: _chain_from_creation(tracer, value) for value in readers}
    loops: dict[ir.Value, tuple[LoopLink, list[Link]]] = {}  # A link, and the chain before it.
    for links in chains.values():
        for k, link in enumerate(links):
            if isinstance(link, LoopLink):
                loops[link.current] = link, links[:k]
    if state.current not in loops:
        return None

    for value, links in chains.items():
        _check_shapes(analysis, value, links, readers[value])
    lookbacks: dict[LoopLink, _Lookbacks] = {}
    for link, earlier_links in loops.values():
        stacking.check_stackable(analysis, link)
        lookbacks[link] = _find_lookbacks(analysis, link, earlier_links)

    stacks = {link.current: _stack_in_list_order(analysis, link) for link in lookbacks}
    for value, links in chains.items():
        _replace_readers(analysis, links, stacks, readers[value])
    # The last loop goes first. A new state renews a loop's outputs, which a later loop may read.
    for link in reversed(lookbacks):
        _replace_lookbacks(analysis, link, lookbacks[link])
    return "the list that it builds is now a scan output"


def _later_versions(start: ir.Value) -> list[ir.Value]:
    """Return a list, and every list that is made from it by adding more."""
    versions = [start]
    for value in versions:  # This also visits the values that it appends.
        for node, index in value.uses():
            if ops.op(node) in ("Identity", "SequenceInsert"):
                versions.append(node.outputs[0])
            elif ops.op(node) == "Loop" and ops.has_plain_body(node):
                versions.append(node.outputs[index - ops.Ports(node).first_input])
            elif ops.op(node) not in _READER_OPS:
                raise ops.Unknown(f"it is read by {node.op_type}")
    return versions


def _readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that join, index or measure a list, and whose results are used."""
    consumers = value.consumers()
    return [x for x in consumers if ops.op(x) in _READER_OPS and ops.is_used(*x.outputs)]


def _end_of(link: Link) -> _End:
    """Return the end at which all of a link's pieces go, or raise `ops.Unknown`."""
    end, *others = {piece.position for piece in chain.pieces([link])}
    if others or not isinstance(end, _End):
        raise ops.Unknown("its pieces do not all go at one end")
    return end


def _chain_from_creation(tracer: Tracer, value: ir.Value) -> list[Link]:
    """Return the chain of all that a list holds, starting with the pieces it was created with."""
    origin, links = tracer.trace(value)
    creator = origin.producer()
    if creator is None or ops.op(creator) not in ("SequenceEmpty", "SequenceConstruct"):
        raise ops.Unknown("it is not built by appending alone, from an empty or a written-out list")
    if any(isinstance(link, IfLink) for link in links):
        raise ops.Unknown("an If outside the loop adds to it")
    for link in links:
        _end_of(link)  # This raises unless the link adds at one end.
    return [*(Piece(creator, piece, _End.BACK) for piece in creator.inputs if piece), *links]


def _check_shapes(
    analysis: Analysis, value: ir.Value, links: list[Link], readers: list[ir.Node]
) -> None:
    """Raise `ops.Unknown` unless the pieces of the list `value` may be taken to have one shape.

    A scan output needs that. Either the analysis proves it, or a ConcatFromSequence demands it, so
    that the original model would fail too on pieces that differ.
    """
    shape = analysis[value].shape
    if shape is not None and RAGGED not in shape:
        return
    if len(links) > 1 and not any(isinstance(link, Piece) for link in links):
        # Only loops add to the list, so no piece is sure to exist and lend an empty one its rank.
        for piece in chain.pieces(links):
            analysis.shape(piece.value)  # This raises if the rank is unknown.

    # A join demands something only if it is sure to run. One in a branch that lacks a loop is not.
    loop_links = [link for link in links if isinstance(link, LoopLink)]
    joins = []
    if all(link.node.graph is value.graph for link in loop_links):
        joins = [x for x in readers if x.op_type == "ConcatFromSequence" and x.graph is value.graph]
    if any(ops.attribute(join, "new_axis", 0) for join in joins):
        return
    if joins != readers:
        raise ops.Unknown("its pieces are not proved to have one shape")
    # A join along an existing axis demands equal sizes on every axis but that one.
    for link in loop_links:
        for join in joins:
            stacking.check_one_size(analysis, link, ops.attribute(join, "axis"))


def _find_lookbacks(
    analysis: Analysis, link: LoopLink, earlier_links: Sequence[Link]
) -> _Lookbacks:
    """Return the body's reads of its last few pieces. Raises `ops.Unknown` if it reads more."""
    tracer, ports = tracer_of(analysis), ops.Ports(link.node)
    tracer.trace_state(link.node, ports.state(ports.currents.index(link.current)))
    distances = {}
    for reader, _ in tracer.readers():
        appends_one_piece = chain.is_one_piece(link.body_chain) and _end_of(link) is _End.BACK
        from_end = _places_from_end(analysis, reader) if appends_one_piece else None
        if from_end is None:
            raise ops.Unknown(f"the body reads more than its last pieces, by {reader.op_type}")
        # Once this iteration has added its piece, the last piece is 0 iterations old.
        sees_newest = reader.inputs[0] in tracer.after_addition
        distances[reader] = from_end - 1 if sees_newest else from_end

    depth = max(distances.values(), default=0)
    recent = earlier_links[::-1][:depth]
    initials = [x.value for x in recent if isinstance(x, Piece) and x.position is _End.BACK]
    if len(initials) < depth:
        raise ops.Unknown("the body reads pieces that it did not start with")
    return _Lookbacks(distances, initials)


def _places_from_end(analysis: Analysis, reader: ir.Node) -> int | None:
    """Return the constant `k` if a node reads `s[-k]` or `s[len(s) - k]`, and otherwise None."""
    list_shape, index = analysis[reader.inputs[0]].shape, analysis[reader.inputs[-1]].scalar
    if ops.op(reader) != "SequenceAt" or index is None:
        return None
    if list_shape and not isinstance(index, int):
        index -= list_shape[0]
    return -index if isinstance(index, int) and index < 0 else None


def _replace_lookbacks(analysis: Analysis, link: LoopLink, lookbacks: _Lookbacks) -> None:
    """Have the body read its last few pieces from new states, and not from the list."""
    if not lookbacks.distances:
        return
    piece = stacking.added_piece(analysis, link.body_chain)
    history = stacking.carry_history(analysis, link.node, piece, lookbacks.initials)
    for reader, distance in lookbacks.distances.items():
        loop.replace(analysis, reader.outputs[0], history[distance])


def _stack_in_list_order(analysis: Analysis, link: LoopLink) -> ir.Value:
    """Return a loop's pieces stacked in the order that they have in the list."""
    after = Builder.after(analysis, link.node)
    stacked = stacking.stack(analysis, link, after)
    return after.flip(stacked) if _end_of(link) is _End.FRONT else stacked


def _replace_readers(
    analysis: Analysis, links: list[Link], stacks: dict[ir.Value, ir.Value], readers: list[ir.Node]
) -> None:
    """Compute each reader's result from the pieces. `stacks` has each loop's, by its state."""
    ranks_known = _ranks_are_known(analysis, links)
    # One stack of the whole list serves every reader. It goes after the last addition.
    last = links[-1]
    anchor = stacks[last.current].producer() if isinstance(last, LoopLink) else None
    after_last = Builder.after(analysis, anchor or last.node)
    stacked = None

    for reader in readers:
        is_join = reader.op_type == "ConcatFromSequence"
        axis, new_axis = ops.attribute(reader, "axis", 0), ops.attribute(reader, "new_axis", 0)
        before = Builder.before(analysis, reader)
        if is_join and ranks_known and not new_axis:
            loop.replace(analysis, reader.outputs[0], _join(before, links, stacks, axis))
            continue
        if stacked is None:
            stacked = _join(after_last, links, stacks, None)
        if not is_join:
            unbind.read_from_tensor(analysis, reader, stacked, 0, keep_axis=False)
        elif ranks_known or (new_axis and axis == 0):
            loop.replace(analysis, reader.outputs[0], before.move_axis(stacked, 0, axis))
        else:
            loop.replace(analysis, reader.outputs[0], _split_and_join(before, reader, stacked))


def _ranks_are_known(analysis: Analysis, links: list[Link]) -> bool:
    return all(analysis[piece.value].shape is not None for piece in chain.pieces(links))


def _join(
    build: Builder, links: list[Link], stacks: dict[ir.Value, ir.Value], axis: int | None
) -> ir.Value:
    """Return all pieces concatenated on their `axis`, or stacked on a new first axis for None."""
    fronts = [link for link in links if _end_of(link) is _End.FRONT]
    backs = [link for link in links if _end_of(link) is _End.BACK]
    parts, lone_pieces = [], []
    for link in [*reversed(fronts), *backs]:
        if isinstance(link, Piece):
            part = build.unsqueeze(link.value, 0) if axis is None else link.value
            lone_pieces.append(part)
        else:
            assert isinstance(link, LoopLink)
            stacked = stacks[link.current]
            part = stacked if axis is None else stacking.join_stacked(build, stacked, axis)
        parts.append(part)

    # A loop that never ran gives a part of some other shape. A lone piece has the right one.
    ranks_known = _ranks_are_known(build.analysis, links)
    for k, part in enumerate(parts):
        if not lone_pieces or part in lone_pieces:
            continue
        if ranks_known:
            parts[k] = stacking.conform_if_empty(build, part, lone_pieces[0], axis or 0)
        else:
            parts[k] = _reshape_like(build, part, lone_pieces[0])
    return build.concat(parts, axis or 0)


def _reshape_like(build: Builder, stacked: ir.Value, template: ir.Value) -> ir.Value:
    """Return `stacked` with the sizes of `template` after the first. No rank need be known."""
    sizes = [build.length(stacked, 0), build.slice(build.op("Shape", template), 0, 1, END)]
    return build.reshape_as(stacked, sizes)


def _split_and_join(build: Builder, join: ir.Node, stacked: ir.Value) -> ir.Value:
    """Return the result of a ConcatFromSequence on pieces whose rank is unknown.

    A Transpose needs a rank and ConcatFromSequence does not. So the list is made again from the
    stacked pieces, in one step, which takes linear time.
    """
    dtype = build.analysis[stacked].dtype
    if dtype in (None, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        raise ops.Unknown("a rank is not known before the model runs")
    assert dtype is not None
    # A list's other types are integers and bool, which survive a round trip through int64.
    splittable = build.cast(stacked, dtype if dtype in _SPLIT_TYPES else ir.DataType.INT64)
    pieces = build.op("SplitToSequence", splittable, keepdims=0)
    return build.cast(build.op(join.op_type, pieces, **join.attributes), dtype)
