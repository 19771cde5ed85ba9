"""Takes a loop's link of a chain (see `chain`), and gives all its pieces as one stacked tensor.

    for i in range(n):                 for i in range(n):
        s = append(s, v)        ->         scan_output(v)          # stacked[i] = v

If some iterations add nothing, each of them outputs a *blank*, which is a piece of zeros. A second
scan output says which pieces are real:

    for i in range(n):                 for i in range(n):
        if wanted:              ->         scan_output(v if wanted else blank)
            s = append(s, v)               scan_output(wanted)     # flags
                                       stacked = stacked[nonzero(flags)]

A rule calls `check_stackable` before it changes anything, and then `stack`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder, Size
from ..facts import Fact, small_sizes
from . import chain
from .chain import IfLink, Link, LoopLink, Piece
from .counters import iteration_symbol

# Unknown conditions in one proof. Every combination of them is tried, so this allows 256 cases.
_MAX_CONDITIONS = 8

# Blanks take memory that the original model did not. These limits, in elements of a piece and in
# iterations of a constant trip count, keep that to about 4 million elements.
_MAX_BLANK_ELEMENTS = 64
_MAX_BLANK_TRIPS = 2**16


def check_stackable(
    analysis: Analysis, link: LoopLink, *, nested: bool = False, allow_gaps: bool = True
) -> None:
    """Raise `ops.Unknown` unless `stack` can turn this link into a scan output.

    Without `allow_gaps`, only the last iteration may add nothing. A `nested` loop's pieces become
    one piece of the loop round it, so there every iteration must add the same number.
    """
    body = ops.body(link.node)
    values = [link.current, *(piece.value for piece in chain.pieces(link.body_chain))]
    if any(analysis[value].dtype == ir.DataType.STRING for value in values):
        raise ops.Unknown("it holds strings")

    if chain.adds_at_most_one(link.body_chain):
        added = _count_added(analysis, link.body_chain)
        if added == 1:
            return
        may_skip = _only_last_skips(analysis, link.node, added) or (
            allow_gaps and _blanks_are_cheap(analysis, link)
        )
        if nested or not may_skip:
            raise ops.Unknown("some iterations add nothing to it")
        _check_one_shape(analysis, link.body_chain, body)
        return

    for inner in link.body_chain:
        if isinstance(inner, LoopLink):
            check_stackable(analysis, inner, nested=True)
            if analysis.varies(analysis.loops[inner.node].trips, body):
                raise ops.Unknown("an inner loop adds a varying number of pieces")
        elif not chain.adds_at_most_one([inner]) or _count_added(analysis, [inner]) != 1:
            raise ops.Unknown("iterations add different numbers of pieces")


def check_one_size(analysis: Analysis, link: LoopLink, axis: int) -> None:
    """Raise `ops.Unknown` unless all pieces have one size on `axis`, in every iteration."""
    shapes = [analysis.shape(piece.value) for piece in chain.pieces(link.body_chain)]
    size, *others = {shape[ops.axis(axis, len(shape))] for shape in shapes}
    if others or analysis.varies(size, ops.body(link.node)):
        raise ops.Unknown(f"its pieces are not proved to have one size on axis {axis}")


def _check_one_shape(analysis: Analysis, links: Sequence[Link], body: ir.Graph) -> None:
    """Raise `ops.Unknown` unless all pieces have one shape, in every iteration."""
    shape, *others = {analysis[piece.value].shape for piece in chain.pieces(links)}
    if shape is None or others or any(analysis.varies(size, body) for size in shape):
        raise ops.Unknown("its pieces are not proved to have one shape")


def _count_added(analysis: Analysis, links: Sequence[Link]) -> Int:
    """Return how many pieces a chain of at most one adds, as an expression in its conditions."""
    if not links or not isinstance(links[0], IfLink):
        return len(links)
    condition = analysis[links[0].node.inputs[0]].scalar
    then_count, else_count = (_count_added(analysis, branch) for branch in links[0].branches)
    if condition is None:
        condition = sym.fresh(hi=1)
    return sym.select(condition, then_count, else_count)


def _only_last_skips(analysis: Analysis, loop_node: ir.Node, added: Int) -> bool:
    """Return whether the loop is proved to stop after any iteration in which `added` is 0."""
    if loop_node.op_type != "Loop":
        return False
    continues = analysis[ops.body(loop_node).outputs[0]].scalar
    if continues is None:
        return False
    conditions = [x for x in sym.symbols(added) if (x.lo, x.hi) == (0, 1)][:_MAX_CONDITIONS]
    for bits in itertools.product((0, 1), repeat=len(conditions)):
        case = dict(zip(conditions, bits, strict=True))
        if not sym.le(sym.substitute(continues, case), sym.substitute(added, case)):
            return False
    return True


def _blanks_are_cheap(analysis: Analysis, link: LoopLink) -> bool:
    """Return whether the pieces are small, and the iterations few or bounded by an input's size."""
    max_trips = iteration_symbol(analysis, link.node).below
    if max_trips is None:
        return False
    is_short = (
        max_trips <= _MAX_BLANK_TRIPS if isinstance(max_trips, int) else from_sizes(max_trips)
    )
    return is_short and all(
        small_sizes(analysis[piece.value].shape, _MAX_BLANK_ELEMENTS) is not None
        for piece in chain.pieces(link.body_chain)
    )


def stack(analysis: Analysis, link: LoopLink, after: Builder) -> ir.Value:
    """Return all that a checked link adds, oldest first along a new first axis.

    `after` must add its nodes after the loop.
    """
    inside = Builder.at_end(analysis, ops.body(link.node))
    if chain.adds_at_most_one(link.body_chain):
        stacked = loop.add_scan_output(analysis, link.node, added_piece(analysis, link.body_chain))
        if _count_added(analysis, link.body_chain) == 1:
            return stacked
        flags = loop.add_scan_output(analysis, link.node, _added_flag(inside, link.body_chain))
        return _drop_blanks(after, stacked, flags)

    # An iteration adds several pieces. It outputs them stacked, and the two axes are then merged.
    parts = []
    for inner in link.body_chain:
        if isinstance(inner, LoopLink):
            parts.append(stack(analysis, inner, inside))
        else:
            parts.append(inside.unsqueeze(added_piece(analysis, [inner]), 0))
    stacked = loop.add_scan_output(analysis, link.node, inside.concat(parts, 0))
    return join_stacked(after, stacked, 0)


def added_piece(
    analysis: Analysis, links: Sequence[Link], template: ir.Value | None = None
) -> ir.Value:
    """Return the piece that a chain of at most one adds, as a value of the chain's own graph.

    Each If on the way gains an output. A branch that adds nothing gives a blank like `template`,
    which by default is the chain's first piece.
    """
    (link,) = links
    if isinstance(link, Piece):
        return link.value
    assert isinstance(link, IfLink)
    if template is None:
        template = next(chain.pieces(links)).value
    for graph, branch in zip(ops.branches(link.node), link.branches, strict=True):
        if branch:
            value = added_piece(analysis, branch, template)
        else:
            value = _blank(Builder.at_end(analysis, graph), template)
        graph.outputs.append(loop.export(analysis, graph, value))
    output = loop.add_output(link.node)
    analysis.visit(link.node)
    return output


def _blank(build: Builder, template: ir.Value) -> ir.Value:
    """Return zeros of the type and shape of `template`, without reading that value."""
    shape = build.sizes(build.analysis.shape(template))
    return build.filled(0, build.analysis[template].dtype, shape)


def _added_flag(build: Builder, links: Sequence[Link]) -> ir.Value:
    """Return a boolean that says whether a chain of at most one adds its piece."""
    if not links or not isinstance(links[0], IfLink):
        return build.constant(bool(links), bool)
    analysis, if_node = build.analysis, links[0].node
    for graph, branch in zip(ops.branches(if_node), links[0].branches, strict=True):
        flag = _added_flag(Builder.at_end(analysis, graph), branch)
        graph.outputs.append(loop.export(analysis, graph, flag))
    output = loop.add_output(if_node)
    analysis.visit(if_node)
    return output


def _drop_blanks(build: Builder, stacked: ir.Value, flags: ir.Value) -> ir.Value:
    """Return the pieces whose flag is set. Compress would do, but takes fewer types than Gather."""
    analysis = build.analysis
    kept = build.op("Gather", stacked, build.squeeze(build.op("NonZero", flags), 0))
    kept_count = analysis.namer(build.graph, kept)()
    analysis.facts[kept] = Fact(analysis[stacked].dtype, (kept_count, *analysis.shape(stacked)[1:]))
    return kept


def join_stacked(build: Builder, stacked: ir.Value, axis: int) -> ir.Value:
    """Return the pieces that are stacked on axis 0, concatenated on their own `axis`.

    For example, `n` pieces of shape [a, b] joined on axis 1 go from [n, a, b] to [a, n * b].
    """
    shape = build.analysis.shape(stacked)
    axis = ops.axis(axis, len(shape) - 1)
    if shape[axis + 1] == 1:
        return build.move_axis(build.squeeze(stacked, axis + 1), 0, axis)
    piece_count, *piece_sizes = (build.length(stacked, k) for k in range(len(shape)))
    joined_sizes: list[Size] = [*piece_sizes]
    joined_sizes[axis] = build.op("Mul", piece_count, piece_sizes[axis])
    return build.reshape(build.move_axis(stacked, 0, axis), joined_sizes)


def conform_if_empty(build: Builder, part: ir.Value, other: ir.Value, axis: int) -> ir.Value:
    """Return `part`, which takes the other sizes of `other` whenever it is empty on `axis`.

    After no iterations a scan output's other sizes may be anything, and Concat would refuse it.
    """
    shape, other_shape = build.analysis[part].shape, build.analysis[other].shape
    if shape is None or other_shape is None or len(shape) != len(other_shape):
        raise ops.Unknown("the rank of a piece is not known before the model runs")
    axis %= len(shape)
    axes = range(len(shape))
    if sym.le(1, shape[axis]) or all(shape[k] == other_shape[k] for k in axes if k != axis):
        return part
    is_empty = build.op("Equal", build.length(part, axis), build.size(0))
    is_empty = build.cast(is_empty, ir.DataType.INT64)
    mask = [0 if k == axis else 1 for k in axes]
    sizes_if_empty = build.op("Mul", build.op("Shape", other), build.constant(mask))
    # Reshape keeps a size that is given as 0, so a target of all zeros changes nothing.
    result = build.op("Reshape", part, build.op("Mul", sizes_if_empty, is_empty))
    build.analysis.facts[result] = build.analysis[part]
    return result


def carry_history(
    analysis: Analysis, loop_node: ir.Node, piece: ir.Value, initials: Sequence[ir.Value]
) -> list[ir.Value]:
    """Add a state for each of the last few pieces, so that the body can still read them.

    `initials` holds the pieces from before the loop, newest first. In the list that is returned,
    item `k` is the piece from `k` iterations ago, and item 0 is `piece` itself.
    """
    history = [piece]
    for initial in initials:
        older = loop.new_state(analysis[initial].dtype)
        loop.add_state(analysis, loop_node, initial, older, history[-1])
        history.append(older)
    return history
