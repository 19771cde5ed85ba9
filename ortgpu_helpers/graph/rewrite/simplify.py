"""Small rewrites within a body that keep every value as it is."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..analysis.safety import cannot_fail
from ..edit import loop
from ..edit.build import Builder
from ..records import Rewrite, count, note


def capture_invariant_state(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Read a state that passes through unchanged from outside the body."""
    unchanged = [s for s in loop.states(node) if ops.source(s.result) is s.current]
    # Optionals are unwrapped on the way through a body, so the two ends may differ in type.
    unchanged = [s for s in unchanged if not isinstance(s.current.type, ir.OptionalType)]
    if analysis.opsets[""] < 14:  # Identity takes no sequence, and `replace` may need one.
        unchanged = [
            s for s in unchanged if not (analysis[s.initial].sequence and s.final.is_graph_output())
        ]
    unchanged = unchanged[: len(node.outputs) - 1]  # The loop itself stays.
    for state in unchanged:
        loop.replace(analysis, state.current, state.initial)
        loop.replace(analysis, state.final, state.initial)
    if unchanged:
        detail = f"stopped carrying {count(len(unchanged), 'state')} that never changed"
        yield note(node, "invariant-state", detail)


def simplify(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Drop copies, fold shape arithmetic, and index a tensor in place of its pieces."""
    done: collections.Counter[str | None] = collections.Counter()
    _simplify_graph(analysis, ops.body(node), done)
    for rule, before, noun, after in (
        ("whole-slice", "removed", "Slice", "that kept everything"),
        ("unbind", "turned", "SequenceAt", "into Gather"),
        ("fold", "folded", "node", "that measured shapes or changed nothing"),
    ):
        if done[rule]:
            yield note(node, rule, f"{before} {count(done[rule], noun)} {after}")


def _simplify_graph(
    analysis: Analysis, graph: ir.Graph, done: collections.Counter[str | None]
) -> None:
    for node in list(graph):
        if ops.op(node) == "If":
            for branch in ops.branches(node):
                _simplify_graph(analysis, branch, done)
            done[_inline_decided_if(analysis, node)] += 1
        elif ops.op(node) not in ("", "Constant", "Loop", "Scan") and len(node.outputs) == 1:
            with contextlib.suppress(ops.Unknown):
                done[_simplify_node(analysis, node)] += 1


def _simplify_node(analysis: Analysis, node: ir.Node) -> str | None:
    (output,), operand = node.outputs, next(iter(node.inputs), None)
    fact, name, build = analysis[output], node.op_type, Builder.before(analysis, node)
    if operand is None or not ops.is_used(output):
        return None
    if name == "Identity":
        for user, index in output.uses():
            user.replace_input_with(index, operand)
        return None
    if _changes_nothing(analysis, node, operand):
        loop.replace(analysis, output, operand)
        return "whole-slice" if name == "Slice" else "fold"
    if name == "SequenceAt":
        return _unbind(analysis, ops.source(operand))
    values, dtype = fact.values, fact.dtype
    if not values or dtype is None or dtype.is_floating_point() or fact.sequence:
        return None
    if all(isinstance(x, int) for x in values):
        array = np.array(values, dtype.numpy()).reshape(np.array(fact.shape, int))
        loop.replace(analysis, output, build.constant(array, array.dtype))
        return "fold"
    home = analysis.loop_round(operand.graph)
    if name in ("Shape", "Size", "SequenceLength") and home is not None:
        # Measuring a value of the body would keep it alive: a buffer, a list, a slice of either.
        counter = analysis.loops[home].counter
        unknowns = {sym.of(symbol) for x in values for symbol in sym.symbols(x)} - {counter}
        if not any(analysis.varies(x, ops.body(home)) for x in unknowns):
            loop.replace(
                analysis, output, build.sizes(values) if fact.shape else build.scalar(values[0])
            )
            return "fold"
    return None


def _changes_nothing(analysis: Analysis, node: ir.Node, operand: ir.Value) -> bool:
    before, after = analysis[operand], analysis[node.outputs[0]]
    match node.op_type:
        case "Cast" | "CastLike":
            return before.dtype is not None and before.dtype == after.dtype
        case "Concat":
            return len(node.inputs) == 1
        case "Slice" if before.shape is None:
            return _has_open_ends(analysis, node)
        case "Slice" if before.shape == after.shape:
            ranges = slice_ranges(node, analysis.inputs(node)).values()
            return all(taken is not None and taken.step > 0 for taken in ranges)
        case "Expand" | "Reshape" | "Tile" if before.shape == after.shape:
            return cannot_fail(analysis, node)
    return False


def _has_open_ends(analysis: Analysis, node: ir.Node) -> bool:
    starts, ends, steps = (
        ops.integers(node, name, analysis.inputs(node)) or ()
        for name in ("starts", "ends", "steps")
    )
    return {*starts} == {0} and {*steps} <= {1} and all(sym.le(sym.MAX_SIZE, end) for end in ends)


def _inline_decided_if(analysis: Analysis, node: ir.Node) -> str | None:
    condition, graph = analysis[node.inputs[0]].scalar, ops.home(node)
    if not isinstance(condition, int) or any(
        isinstance(v.type, ir.OptionalType) for v in node.outputs
    ):
        return None
    taken = ops.branches(node)[not condition]
    results, inner = list(taken.outputs), list(taken)
    taken.outputs.clear()
    for name in list(taken.initializers):
        ops.adopt(graph, taken.initializers.pop(name))
    taken.remove(inner)
    graph.insert_before(node, inner)
    for output, result in zip(node.outputs, results, strict=True):
        loop.replace(analysis, output, result)
    ops.discard(node)
    return "fold"


def _unbind(analysis: Analysis, pieces: ir.Value) -> str | None:
    """Have every reader of a split tensor, or of a list of like tensors, index one tensor."""
    maker, shape = pieces.producer(), analysis[pieces].shape
    if maker is None or maker.inputs[:1] in ((), (None,)):
        return None
    parts = [value for value in maker.inputs if value is not None]
    if ops.op(maker) == "SplitToSequence" and ops.splits_singly(maker, analysis.inputs(maker)):
        whole, axis, keep = (
            parts[0],
            ops.attribute(maker, "axis", 0),
            ops.attribute(maker, "keepdims", 1),
        )
    elif ops.op(maker) == "SequenceConstruct" and shape and -1 not in shape:
        build = Builder.before(analysis, maker)
        whole, axis, keep = build.concat([build.unsqueeze(part, 0) for part in parts], 0), 0, 0
    else:
        return None
    for reader in pieces.consumers():
        read(analysis, reader, whole, axis, keep=bool(keep))
    return "unbind"


def read(analysis: Analysis, reader: ir.Node, whole: ir.Value, axis: int, *, keep: bool) -> None:
    """Replace a SequenceAt or SequenceLength of the slices of `whole`. Gather checks the index."""
    build = Builder.before(analysis, reader)
    if ops.op(reader) == "SequenceLength":
        loop.replace(analysis, reader.outputs[0], build.scalar(build.length(whole, axis)))
    elif ops.op(reader) == "SequenceAt":
        index, wanted = reader.inputs[1], (1,) * keep
        if analysis[index].shape != wanted:
            index = build.op("Reshape", index, build.constant(wanted))
        loop.replace(analysis, reader.outputs[0], build.op("Gather", whole, index, axis=axis))
