"""The `blocks` rule keeps a growing list or tensor short, where no scan output can hold it.

A scan output needs one piece of one shape from each iteration. A loop that appends only sometimes,
or appends pieces of different sizes, has to keep its state, and ORT copies that state at each
append. So a new outer Loop runs the old one for a block of iterations at a time. After each block
it moves what was added to an *archive*, which is a list with one tensor for each block.

    for i in range(n):                  archive = []
        if wanted:                      for start in range(0, n, BLOCK):
            s.append(f(s[-1]))    ->        for i in range(start, min(start + BLOCK, n)):
    y = join(s)                                 if wanted:
                                                    s.append(f(s[-1]))
                                            archive.append(join(s[:-1]))
                                            s = s[-1:]
                                        y = join(archive + s)

The state keeps as much of its end as the body reads, which is called its *reach*. The old loop's
scan outputs are archived block by block too. `chain` finds what each iteration adds to a state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, new_value
from ..facts import Fact
from ..records import Rewrite, count, note
from . import chain, concat
from .chain import Piece
from .counters import iteration_symbol
from .list import tracer_of as list_tracer_of

BLOCK = 32
"""Iterations in a block. More make the state longer, and fewer copy the archive more often."""

_MIN_BLOCKS = 4  # A loop that is proved to need no more blocks than this has little to gain.
_MAX_LIST_REACH = 16  # Pieces from the end. Each one adds two nodes to the outer loop.

_OUTER_BODY_NAME = "block_of_iterations"
"""Marks the outer loop, also in a saved model, so that it is never split in its turn."""

_SEQUENCE_TYPES = [t for t in ir.DataType if ir.DataType.FLOAT <= t <= ir.DataType.UINT64]
"""The element types that an archive can have: all that ONNX defines up to UINT64."""


@dataclass(frozen=True)
class _GrowingTensor:
    """A tensor state that is only added to at the end of `axis`, and read only there."""

    dtype: ir.DataType
    axis: int
    reach: int
    """How many indices from the end the body reads."""


@dataclass(frozen=True)
class _GrowingList:
    """A list state that is only appended to, and that is joined after the loop."""

    dtype: ir.DataType
    axis: int
    new_axis: int
    """With `axis`, the attributes of the ConcatFromSequence that joins the list."""
    reach: int
    """How many pieces from the end any SequenceAt reads."""
    whole_readers: list[ir.Node]
    """The nodes that measure or join the list, and so must see the archived pieces too."""


def split(analysis: Analysis, loop_node: ir.Node, *, tensors: bool) -> Iterator[Rewrite]:
    """Run a Loop in blocks if it has growing states, all of which can be kept short.

    Without `tensors`, only a loop that carries a list is split, as any other may yet be fused.
    """
    if loop_node.op_type != "Loop" or ops.body(loop_node).name == _OUTER_BODY_NAME:
        return
    if analysis.opsets[""] < 13:
        return  # Before then a Loop cannot carry the archive, which is a list.
    ports, max_trips = ops.Ports(loop_node), iteration_symbol(analysis, loop_node).below
    if max_trips is not None and sym.le(max_trips, _MIN_BLOCKS * BLOCK):
        return
    if not tensors and not any(analysis[initial].sequence for initial in ports.initials):
        return
    with contextlib.suppress(ops.Unknown):
        growing = {}
        for k, state in enumerate(ports.states):
            if growth := _describe_growth(analysis, loop_node, state):
                growing[k] = growth
        if growing and all(analysis[piece].dtype in _SEQUENCE_TYPES for piece in ports.pieces):
            _nest_in_outer_loop(analysis, loop_node, growing)
            states = count(len(growing), "state")
            yield note(
                loop_node, "blocks", f"it runs in blocks of {BLOCK}, which keep {states} short"
            )


# Finding the states that grow.


def _describe_growth(
    analysis: Analysis, loop_node: ir.Node, state: ops.Carried
) -> _GrowingTensor | _GrowingList | None:
    """Return how a state grows, or None if it does not.

    Raises `ops.Unknown` if the state grows and has to be kept whole.
    """
    is_list, dtype = analysis[state.initial].sequence, analysis[state.initial].dtype
    tracer = list_tracer_of(analysis) if is_list else concat.tracer_of(analysis, state)
    link = tracer.trace_state(loop_node, state)
    if link is None or not link.body_chain:
        return None
    uses, pieces = tracer.readers(), list(chain.pieces(link.body_chain))
    origin = ops.source(state.initial)
    if origin.is_graph_input() and analysis.owner(origin.graph) is not None:
        raise ops.Unknown("an outer loop carries it")
    if dtype is None or dtype not in _SEQUENCE_TYPES:
        raise ops.Unknown("a list cannot hold its type")
    if any(input_index != 0 for _, input_index in uses):
        raise ops.Unknown("the body reads all of it")
    readers = [reader for reader, _ in uses]
    if is_list:
        return _describe_list(analysis, state, dtype, pieces, readers)
    return _describe_tensor(analysis, loop_node, state, dtype, pieces, readers)


def _describe_tensor(
    analysis: Analysis,
    loop_node: ir.Node,
    state: ops.Carried,
    dtype: ir.DataType,
    pieces: list[Piece],
    body_readers: list[ir.Node],
) -> _GrowingTensor:
    """Describe a tensor that is only added to and read at its end, or raise `ops.Unknown`."""
    side, *other_sides = {piece.position for piece in pieces}
    if other_sides or side.at_front or analysis[state.final].shape is None:
        raise ops.Unknown("it is not added to at its end")
    # An index that is computed, say from the iteration number, would not fit the shortened tensor.
    gathers = [reader for reader in body_readers if ops.op(reader) == "Gather"]
    if not all(isinstance(analysis[gather.inputs[1]].scalar, int) for gather in gathers):
        raise ops.Unknown("it is not read by a constant index")
    reaches = [concat.reach_of(analysis, loop_node, reader, side.axis) for reader in body_readers]
    return _GrowingTensor(dtype, side.axis, max(reaches, default=0))


def _describe_list(
    analysis: Analysis,
    state: ops.Carried,
    dtype: ir.DataType,
    pieces: list[Piece],
    body_readers: list[ir.Node],
) -> _GrowingList:
    """Describe a list that is appended to and joined in one way, or raise `ops.Unknown`."""
    if any(any(piece.node.inputs[2:]) for piece in pieces):
        raise ops.Unknown("its pieces go at an index")
    reach, joins, whole_readers = 0, set(), []
    for reader in [*body_readers, *_readers_after_loop(state.final)]:
        index = analysis[reader.inputs[-1]].scalar
        is_near_end = isinstance(index, int) and -_MAX_LIST_REACH <= index < 0
        if ops.op(reader) == "SequenceAt" and is_near_end:
            assert isinstance(index, int)
            reach = max(reach, -index)
        elif ops.op(reader) == "ConcatFromSequence" and reader.graph is state.final.graph:
            joins.add((ops.attribute(reader, "axis"), ops.attribute(reader, "new_axis", 0)))
            whole_readers.append(reader)
        elif ops.op(reader) == "SequenceLength":
            whole_readers.append(reader)
        else:
            raise ops.Unknown(f"it is read by {reader.op_type}")
    if len(joins) != 1:
        raise ops.Unknown("it is not joined in one way")
    ((axis, new_axis),) = joins
    return _GrowingList(dtype, axis, new_axis, reach, whole_readers)


def _readers_after_loop(final: ir.Value) -> list[ir.Node]:
    """Return the readers of a finished list, looking through copies and further appends."""
    versions, readers = [final], []
    for value in versions:  # This also visits the values that it appends.
        if value.is_graph_output():
            raise ops.Unknown("the list itself is an output")
        for node in value.consumers():
            if ops.op(node) in ("Identity", "SequenceInsert") and not any(node.inputs[2:]):
                versions.append(node.outputs[0])
            else:
                readers.append(node)
    return readers


# Building the outer loop.


@dataclass(frozen=True)
class _OuterState:
    """A state of the outer loop, as it enters the body and as it is after the loop."""

    current: ir.Value
    final: ir.Value


@dataclass(frozen=True)
class _Archive:
    """The outer loop's states that hold what has been moved out of one growing state."""

    blocks: _OuterState
    piece_count: _OuterState | None
    """For a list, how many pieces the blocks hold together. It is None for a tensor."""


class _OuterLoop:
    """The new Loop, which starts empty just after the old one. All its outputs are states."""

    def __init__(self, analysis: Analysis, inner: ir.Node) -> None:
        self.analysis = analysis
        self.body = ir.Graph([], [], nodes=[], name=_OUTER_BODY_NAME)
        name = f"{inner.name} (blocks)"
        self.node = ir.node("Loop", [None, None], {"body": self.body}, num_outputs=0, name=name)
        ops.home(inner).insert_after(inner, self.node)
        analysis.adopt(self.node)
        self.before = Builder.before(analysis, self.node)
        self.after = Builder.after(analysis, self.node)
        self.inside = Builder.at_end(analysis, self.body)
        self.block_number = self._add_body_input(Fact(ir.DataType.INT64, ()))
        self._add_body_input(Fact(ir.DataType.BOOL, ()))  # The condition, which nothing reads.

    def _add_body_input(self, fact: Fact) -> ir.Value:
        value = new_value()
        self.body.inputs.append(value)
        self.analysis.facts[value] = fact
        return value if fact.sequence or fact.shape is None else loop.declare(value, fact)

    def add_state(self, initial: ir.Value) -> _OuterState:
        """Add a state. The caller must give the body the states' outputs, in the same order."""
        fact = Fact(self.analysis[initial].dtype, sequence=self.analysis[initial].sequence)
        self.node.resize_inputs(len(self.node.inputs) + 1)
        self.node.replace_input_with(len(self.node.inputs) - 1, initial)
        final = loop.add_output(self.node)
        self.analysis.facts[final] = fact
        return _OuterState(self._add_body_input(fact), final)

    def add_empty_list(self, dtype: ir.DataType | None) -> _OuterState:
        """Add a state that starts as an empty list."""
        return self.add_state(self.before.op("SequenceEmpty", dtype=dtype))


def _as_scalar(build: Builder, value: ir.Value) -> ir.Value:
    """Return a tensor of one element with rank 0."""
    if build.analysis[value].shape == ():
        return value
    return build.op("Reshape", value, build.constant([]))


def _nest_in_outer_loop(
    analysis: Analysis, inner: ir.Node, growing: dict[int, _GrowingTensor | _GrowingList]
) -> None:
    """Move a Loop into a new one that runs it block by block. `growing` is by the state's index.

    The outer loop carries the inner one's states, then their archives, then a list of blocks for
    each scan output.
    """
    ports, outer = ops.Ports(inner), _OuterLoop(analysis, inner)
    before, inside, after = outer.before, outer.inside, outer.after
    trip_count, condition = (None if x is None else _as_scalar(before, x) for x in ports.controls)
    block_start = inside.op("Mul", outer.block_number, inside.constant(BLOCK))
    block_size = inside.constant(BLOCK)
    remaining = None if trip_count is None else inside.op("Sub", trip_count, block_start)
    _offset_counter(analysis, ports.body, block_start)
    _carry_condition(before, inner, condition)

    # Have all that follows the loop read the outer loop's outputs.
    states = []
    for state in ports.states:
        states.append(outer.add_state(state.initial))
        loop.replace(analysis, state.final, states[-1].final)
    archives = {
        k: _add_archive(outer, growth, states[k].final, ports.body) for k, growth in growing.items()
    }
    scan_archives = [outer.add_empty_list(analysis[piece].dtype) for piece in ports.pieces]
    for scan_output, blocks in zip(ports.stacks, scan_archives, strict=True):
        loop.replace(analysis, scan_output, after.op("ConcatFromSequence", blocks.final, axis=0))

    # Move the loop in. `running` is the first value of its last state, and also its condition.
    # ORT's GPU Loop wants a state on the device and its condition on the host, and keeps a body's
    # input in only one of the two. So the condition is a copy, which `And(x, x)` makes.
    running = states[-1].current
    block_condition = inside.op("And", running, running)
    block_trips = block_size if remaining is None else inside.op("Min", remaining, block_size)
    for index, value in enumerate([block_trips, block_condition, *(x.current for x in states)]):
        inner.replace_input_with(index, value)
    ops.home(inner).remove(inner)
    outer.body.append(inner)

    # After each block, archive what it added, and go on unless the inner loop is finished.
    next_states, next_archives = [state.final for state in ports.states], []
    for k, growth in growing.items():
        next_states[k], *archived = _archive_block(inside, growth, next_states[k], archives[k])
        next_archives += archived
    for scan_output, blocks in zip(ports.stacks, scan_archives, strict=True):
        next_archives.append(inside.op("SequenceInsert", blocks.current, scan_output))
    running = next_states[-1]
    has_more = running if remaining is None else inside.op("Greater", remaining, block_size)
    outer.body.outputs.extend([inside.op("And", running, has_more), *next_states, *next_archives])


def _offset_counter(analysis: Analysis, body: ir.Graph, block_start: ir.Value) -> None:
    """Have a body see the iteration numbers that it saw before, though each block counts from 0."""
    counter = body.inputs[0]
    at_start = Builder(analysis, body, body[0], None)
    uses = counter.uses()
    loop.wrap(analysis, counter, uses, at_start.op("Add", counter, block_start))


def _carry_condition(before: Builder, loop_node: ir.Node, initial: ir.Value | None) -> None:
    """Add a last state that holds the Loop's condition, and so tells whether it stopped early."""
    analysis, body = before.analysis, ops.body(loop_node)
    continues = _as_scalar(Builder.at_end(analysis, body), body.outputs[0])
    if initial is None:
        initial = before.constant(True, bool)
    loop.add_state(analysis, loop_node, initial, loop.new_state(ir.DataType.BOOL), continues)


def _add_archive(
    outer: _OuterLoop, growth: _GrowingTensor | _GrowingList, final: ir.Value, inner_body: ir.Graph
) -> _Archive:
    """Add the archive for a growing state, and have those who read all of the state see it too.

    `final` is the short end of the state that is left after the outer loop.
    """
    analysis, blocks = outer.analysis, outer.add_empty_list(growth.dtype)
    if isinstance(growth, _GrowingTensor):
        uses = final.uses()
        all_blocks = outer.after.op("SequenceInsert", blocks.final, final)
        joined = outer.after.op("ConcatFromSequence", all_blocks, axis=growth.axis)
        loop.wrap(analysis, final, uses, joined)
        return _Archive(blocks, None)

    piece_count = outer.add_state(outer.before.constant(0))
    for reader in growth.whole_readers:
        build, result = Builder.after(analysis, reader), reader.outputs[0]
        if reader.op_type == "SequenceLength":
            is_in_body = inner_body in analysis.enclosing(reader.graph)
            archived = piece_count.current if is_in_body else piece_count.final
            uses = result.uses()
            loop.wrap(analysis, result, uses, build.op("Add", result, archived))
        elif reader.inputs[0] is not None:
            # Archive the rest of the list as a last block, and join the blocks.
            _, all_blocks, _ = _archive_pieces(
                build, replace(growth, reach=0), reader.inputs[0], blocks.final, piece_count.final
            )
            joined = build.op("ConcatFromSequence", all_blocks, axis=growth.axis)
            loop.replace(analysis, result, joined)
    return _Archive(blocks, piece_count)


def _archive_block(
    build: Builder, growth: _GrowingTensor | _GrowingList, state: ir.Value, archive: _Archive
) -> list[ir.Value]:
    """Return the end of a state that the body may still read, then its archive's next values."""
    if isinstance(growth, _GrowingList):
        assert archive.piece_count is not None
        blocks, piece_count = archive.blocks.current, archive.piece_count.current
        return _archive_pieces(build, growth, state, blocks, piece_count)
    if growth.reach:
        block = build.slice(state, growth.axis, 0, -growth.reach)
        kept = build.slice(state, growth.axis, -growth.reach, END)
    else:
        block, kept = state, build.slice(state, growth.axis, 0, 0)
    return [kept, build.op("SequenceInsert", archive.blocks.current, block)]


def _archive_pieces(
    build: Builder, growth: _GrowingList, pieces: ir.Value, blocks: ir.Value, piece_count: ir.Value
) -> list[ir.Value]:
    """Join all but the last `growth.reach` pieces of a list into a block, and archive the block.

    Returns the new values of `pieces`, `blocks` and `piece_count`. An If leaves all three as they
    are when no piece is to go, as ConcatFromSequence fails on an empty list.
    """
    analysis, reach = build.analysis, growth.reach
    excess = build.op("Sub", build.op("SequenceLength", pieces), build.constant(reach))
    has_excess = build.op("Greater", excess, build.constant(0))
    if_node, then_branch, else_branch = loop.add_empty_if(build, has_excess, "some", "none")

    then = Builder.at_end(analysis, then_branch)
    last_pieces = [then.op("SequenceAt", pieces, then.constant(k)) for k in range(-reach, 0)]
    older_pieces = pieces
    for _ in range(reach):
        older_pieces = then.op("SequenceErase", older_pieces)
    block = then.op("ConcatFromSequence", older_pieces, axis=growth.axis, new_axis=growth.new_axis)
    if last_pieces:
        kept = then.op("SequenceConstruct", *last_pieces)
    else:
        kept = then.op("SequenceEmpty", dtype=growth.dtype)
    then_branch.outputs.extend(
        [kept, then.op("SequenceInsert", blocks, block), then.op("Add", piece_count, excess)]
    )

    # Identity would copy every tensor of a list. Adding a dummy and erasing it copies none.
    otherwise = Builder.at_end(analysis, else_branch)
    dummy = otherwise.cast(otherwise.constant(0), growth.dtype)
    for unchanged in pieces, blocks:
        longer = otherwise.op("SequenceInsert", unchanged, dummy)
        else_branch.outputs.append(otherwise.op("SequenceErase", longer))
    else_branch.outputs.append(otherwise.op("Identity", piece_count))
    return [loop.add_output(if_node) for _ in then_branch.outputs]
