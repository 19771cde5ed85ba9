"""How a list, a growing tensor or a buffer is added to, through Ifs and inner loops.

A chain is the list of additions between two values, oldest first. The rules that collect results
differ only in what one addition looks like, and in what they do with the stacked pieces.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder, Size
from ..facts import Fact, small_sizes

_MOST_FLAGS = 8  # Conditions whose every combination is tried.
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
# A blank may stand for each skipped piece of this many elements, in up to this many iterations.
_SMALL_PIECE, _FEW_TRIPS = 64, 2**16


@dataclass(frozen=True)
class Piece:
    """One addition."""

    node: ir.Node
    value: ir.Value
    where: Any
    """The rule's own note of where the piece goes."""


@dataclass(frozen=True, eq=False)
class LoopLink:
    """A loop, and what each iteration adds."""

    node: ir.Node
    current: ir.Value
    links: list[Link]


@dataclass(frozen=True, eq=False)
class Choice:
    """An If, and what each branch adds."""

    node: ir.Node
    branches: list[list[Link]]


Link: TypeAlias = Piece | LoopLink | Choice


@dataclass(frozen=True)
class Addition:
    """What a rule sees in one node: it adds `pieces` to input `index` of the last of `nodes`."""

    nodes: Sequence[ir.Node]
    index: int
    pieces: list[Piece]


@dataclass
class Tracer:
    """Walks chains backwards, and remembers their values and how those are used."""

    recognise: Callable[[ir.Node], Addition | None]
    values: dict[ir.Value, None] = field(default_factory=dict)
    added_to: set[ir.Value] = field(default_factory=set)
    """The values that hold the newest piece."""
    midway: set[ir.Value] = field(default_factory=set)
    """The values within an addition, whose axes may be in another order."""
    _uses: set[ops.Use] = field(default_factory=set)
    _results: set[ir.Value] = field(default_factory=set)

    def body(self, node: ir.Node, state: ops.Carried) -> LoopLink | None:
        """What each iteration adds to a state; `None` if it does something else with it."""
        origin, links = self._result(state.result)
        return LoopLink(node, state.current, links) if origin is state.current else None

    def _result(self, value: ir.Value) -> tuple[ir.Value, list[Link]]:
        self._results.add(value)
        return self.trace(value, value.graph)

    def trace(self, value: ir.Value, within: ir.Graph | None = None) -> tuple[ir.Value, list[Link]]:
        """Where a value's chain starts, and its links."""
        links: list[Link] = []
        while True:
            self.values[value] = None
            node = value.producer()
            inside = node is not None and (within is None or node.graph is within)
            found = self._back(node, value.index() or 0) if node is not None and inside else None
            if found is None:
                return value, links[::-1]
            value = found[0]
            links += found[1][::-1]

    def _back(self, node: ir.Node, k: int) -> tuple[ir.Value, Sequence[Link]] | None:
        if ops.op(node) == "If":
            traced = [self._result(branch.outputs[k]) for branch in ops.branches(node)]
            if traced[0][0] is not traced[1][0]:
                return None
            branches = [links for _, links in traced]
            return traced[0][0], [Choice(node, branches)] if any(branches) else []
        if ops.op(node) == "Loop" and ops.has_plain_body(node) and k < ops.Ports(node).state_count:
            state = ops.Ports(node).state(k)
            run = self.body(node, state)
            self._uses.add((node, 2 + k))
            return None if run is None else (state.initial, [run] if run.links else [])
        step = Addition([node], 0, []) if ops.op(node) == "Identity" else self.recognise(node)
        if step is None or (previous := step.nodes[-1].inputs[step.index]) is None:
            return None
        if step.pieces and not self.added_to:
            self.added_to.update(self.values)
        self.midway.update(inner.outputs[0] for inner in step.nodes[1:])
        self.values.update((inner.outputs[0], None) for inner in step.nodes)
        self._uses.update((inner, step.index) for inner in step.nodes)
        return previous, step.pieces

    def readers(self, values: Sequence[ir.Value]) -> list[ops.Use]:
        """The uses of these values that are no part of a chain. Raises if one is an output too."""
        for value in values:
            outputs = 0 if value.graph is None else value.graph.outputs.count(value)
            if outputs > (value in self._results):
                raise ops.Unknown("it is also an output as a whole")
        return [use for value in values for use in value.uses() if use not in self._uses]


def pieces(links: Sequence[Link]) -> Iterator[Piece]:
    """Every piece, at any depth."""
    for link in links:
        if isinstance(link, Piece):
            yield link
        else:
            yield from pieces(
                link.links if isinstance(link, LoopLink) else [*itertools.chain(*link.branches)]
            )


def is_single(links: Sequence[Link]) -> bool:
    """Whether at most one piece is added, whichever branches are taken."""
    match links:
        case [] | [Piece()]:
            return True
        case [Choice(branches=branches)]:
            return all(map(is_single, branches))
    return False


def steady_shape(analysis: Analysis, links: Sequence[Link], body: ir.Graph) -> tuple[Int, ...]:
    """The one shape that all these pieces have in every iteration, or `Unknown`."""
    shape, *others = {analysis[piece.value].shape for piece in pieces(links)}
    if shape is None or others or any(analysis.varies(size, body) for size in shape):
        raise ops.Unknown("its pieces are not proved to have one shape")
    return shape


def straightened(analysis: Analysis, node: ir.Node, index: Int) -> Int:
    """An index as if its counter never wrapped. If it does, an index is out of range anyway."""
    (counter,) = sym.symbols(analysis.loops[node].counter)
    wraps = analysis.moving_wraps(index, ops.body(node))
    for found, exact in wraps.items() if len(wraps) == 1 else ():
        dtype, (step, first) = analysis.residues[found][1], sym.linear(exact, counter) or (0, 0)
        outer, _ = sym.linear(index, found) or (0, 0)
        if (
            dtype in _INDEX_TYPES
            and outer in (1, -1)
            and isinstance(step, int)
            and 0 < abs(step) < 2**16
        ):
            straight = analysis.wrap(first, dtype) + step * sym.of(counter)
            return sym.substitute(index, {found: straight})
    return index


def _adds(analysis: Analysis, links: Sequence[Link]) -> Int:
    """For a single chain: 1 where it adds its piece, and 0 where it does not."""
    if not links or not isinstance(links[0], Choice):
        return len(links)
    condition = analysis[links[0].node.inputs[0]].scalar
    then, otherwise = (_adds(analysis, branch) for branch in links[0].branches)
    return sym.select(sym.fresh(hi=1) if condition is None else condition, then, otherwise)


def _blanks_are_cheap(analysis: Analysis, run: LoopLink) -> bool:
    """Whether the pieces are small, and the iterations no more than an input is long."""
    (counter,) = sym.symbols(analysis.loops[run.node].counter)
    most = counter.below
    few = most is not None and (most <= _FEW_TRIPS if isinstance(most, int) else from_sizes(most))
    return few and all(
        small_sizes(analysis[x.value].shape, _SMALL_PIECE) is not None for x in pieces(run.links)
    )


def check(analysis: Analysis, run: LoopLink, *, inner: bool = False, gaps: bool = True) -> None:
    """Raise `Unknown` unless `stack` can turn this run into a scan output.

    Without `gaps`, only the last iteration may add nothing.
    """
    body = ops.body(run.node)
    held = [run.current, *(piece.value for piece in pieces(run.links))]
    if any(analysis[value].dtype == ir.DataType.STRING for value in held):
        raise ops.Unknown("it holds strings")
    if is_single(run.links):
        if (adds := _adds(analysis, run.links)) == 1:
            return
        # Storing a blank for each skipped iteration could take far more memory than the model did.
        goes_on = analysis[body.outputs[0]].scalar if run.node.op_type == "Loop" else None
        flags = [s for s in sym.symbols(adds) if (s.lo, s.hi) == (0, 1)][:_MOST_FLAGS]
        cases = (
            dict(zip(flags, bits, strict=True))
            for bits in itertools.product((0, 1), repeat=len(flags))
        )
        only_last = goes_on is not None and all(
            sym.le(sym.substitute(goes_on, case), sym.substitute(adds, case)) for case in cases
        )
        if inner or not (only_last or (gaps and _blanks_are_cheap(analysis, run))):
            raise ops.Unknown("some iterations add nothing to it")
        steady_shape(analysis, run.links, body)
        return
    for link in run.links:
        if isinstance(link, LoopLink):
            check(analysis, link, inner=True)
            if analysis.varies(analysis.loops[link.node].trips, body):
                raise ops.Unknown("an inner loop adds a varying number of pieces")
        elif not is_single([link]) or _adds(analysis, [link]) != 1:
            raise ops.Unknown("iterations add different numbers of pieces")


def single(analysis: Analysis, links: Sequence[Link], blank: ir.Value | None = None) -> ir.Value:
    """The piece that a single chain adds, as a value of the graph that the chain is in."""
    (link,) = links
    if isinstance(link, Piece):
        return link.value
    assert isinstance(link, Choice)
    blank = blank or next(pieces(links)).value
    for graph, branch in zip(ops.branches(link.node), link.branches, strict=True):
        build = Builder.at_end(analysis, graph)
        value = single(analysis, branch, blank) if branch else _blank(build, blank)
        graph.outputs.append(loop.export(analysis, graph, value))
    output = loop.add_output(link.node)
    analysis.visit(link.node)
    return output


def _blank(build: Builder, like: ir.Value) -> ir.Value:
    shape = build.sizes(build.analysis.shape(like))
    return build.filled(0, build.analysis[like].dtype, shape)


def _flag(analysis: Analysis, links: Sequence[Link], build: Builder) -> ir.Value:
    if not links or not isinstance(links[0], Choice):
        return build.constant(bool(links), bool)
    node = links[0].node
    for graph, branch in zip(ops.branches(node), links[0].branches, strict=True):
        graph.outputs.append(
            loop.export(analysis, graph, _flag(analysis, branch, Builder.at_end(analysis, graph)))
        )
    output = loop.add_output(node)
    analysis.visit(node)
    return output


def stack(
    analysis: Analysis, run: LoopLink, build: Builder, piece: ir.Value | None = None
) -> ir.Value:
    """All that a checked run adds, oldest first along a new first axis. `build` is after it."""
    inside = Builder.at_end(analysis, ops.body(run.node))
    if is_single(run.links):
        stacked = loop.add_scan_output(analysis, run.node, piece or single(analysis, run.links))
        if _adds(analysis, run.links) == 1:
            return stacked
        flags = loop.add_scan_output(analysis, run.node, _flag(analysis, run.links, inside))
        # Compress takes fewer types.
        kept = build.op("Gather", stacked, build.squeeze(build.op("NonZero", flags), 0))
        count = analysis.namer(build.graph, kept)()
        analysis.facts[kept] = Fact(
            analysis[stacked].dtype, (count, *build.analysis.shape(stacked)[1:])
        )
        return kept
    parts = [
        stack(analysis, link, inside)
        if isinstance(link, LoopLink)
        else inside.unsqueeze(single(analysis, [link]), 0)
        for link in run.links
    ]
    return merge(build, loop.add_scan_output(analysis, run.node, inside.concat(parts, 0)), 0)


def merge(build: Builder, stacked: ir.Value, axis: int) -> ir.Value:
    """Pieces stacked on axis 0, as one tensor in which they lie side by side on their `axis`."""
    shape = build.analysis.shape(stacked)
    axis = ops.axis(axis, len(shape) - 1)
    if shape[axis + 1] == 1:
        return build.move_axis(build.squeeze(stacked, axis + 1), 0, axis)
    count, *sizes = (build.length(stacked, k) for k in range(len(shape)))
    sizes[axis] = build.op("Mul", count, sizes[axis])
    wanted: list[Size] = [*sizes]
    return build.reshape(build.move_axis(stacked, 0, axis), wanted)


def conform(build: Builder, part: ir.Value, other: ir.Value, axis: int) -> ir.Value:
    """If `part` is empty on `axis`, give it the other sizes of `other`, so that the two join."""
    mine, theirs = build.analysis[part].shape, build.analysis[other].shape
    if mine is None or theirs is None or len(mine) != len(theirs):
        raise ops.Unknown("the rank of a piece is not known before the model runs")
    kept = [int(k != axis % len(mine)) for k in range(len(mine))]
    if sym.le(1, mine[axis]) or all(
        a == b for a, b, k in zip(mine, theirs, kept, strict=True) if k
    ):
        return part
    empty = build.cast(
        build.op("Equal", build.length(part, axis % len(mine)), build.size(0)), ir.DataType.INT64
    )
    wanted = build.op("Mul", build.op("Shape", other), build.constant(kept))
    result = build.op("Reshape", part, build.op("Mul", wanted, empty))  # 0 keeps a size.
    build.analysis.facts[result] = build.analysis[part]
    return result


def remember(
    analysis: Analysis, node: ir.Node, piece: ir.Value, earlier: Sequence[ir.Value]
) -> list[ir.Value]:
    """Carry the last pieces, newest first. `earlier` holds those from before the loop."""
    history = [piece]
    for initial in earlier:
        history.append(loop.new_state(analysis[initial].dtype))
        loop.add_state(analysis, node, initial, history[-1], history[-2])
    return history
