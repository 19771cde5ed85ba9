"""The rewrites that make exported loops run in linear time and reach the helpers."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..edit.build import Builder
from ..records import Rewrite, count, note
from . import concat, invariant_state, scan_axes, scatter, sequence_map, unbind, whole_slice
from .dead_state import sweep
from .fold import Folder
from .hoist import hoist
from .list import collect as collect_list

_COLLECTORS = {"list": collect_list, "concat": concat.collect, "scatter": scatter.collect}

_ROUNDS = 6  # Collecting in an inner loop can open the way for the one round it.


def rewrite(model: ir.Model) -> list[Rewrite]:
    """Rewrite a model from `io.load` in place. `repair` must follow before ORT runs it."""
    records = list(sequence_map.expand(model))
    if not any(loop.loops(model.graph)):
        return []
    for node in ops.nodes(model.graph):
        if ops.op(node) == "If" or ops.has_plain_body(node):
            loop.complete(node)
    records += [
        note(node, "dead-state", f"removed {count(lost, 'output')} that nothing read")
        for node, lost in sweep(model).items()
    ]
    analysis = Analysis.of(model)
    for _ in range(_ROUNDS):
        for rule in (invariant_state.capture, _simplify):
            records += [r for node in loop.loops(model.graph) for r in rule(analysis, node)]
        sweep(model, analysis)
        collected = [r for node in loop.loops(model.graph) for r in _collect(analysis, node)]
        if collected:
            sweep(model, analysis)
        records += [record for record in collected if record.made]
        if not any(record.made for record in collected):
            break
        analysis = Analysis.of(model)
    records += [record for record in collected if not record.made]
    for node in loop.loops(model.graph):
        records += [*hoist(analysis, node), *scan_axes.fold(analysis, node)]
    sweep(model, analysis)
    for node in loop.loops(model.graph):
        if node.op_type == "Loop" and analysis.opsets[""] < 11 and not ops.Ports(node).state_count:
            unused = loop.new_state(ir.DataType.FLOAT)  # These opsets require a state.
            loop.add_state(
                analysis,
                node,
                Builder.before(analysis, node).constant(0, np.float32),
                unused,
                unused,
            )
    names.make_unique(model)
    return records


def _simplify(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Try on each node of a body the rules that keep every value as it is."""
    rules: dict[str, tuple[Callable[[Analysis, ir.Node], bool], str, str]] = {
        "whole-slice": (whole_slice.remove, "Slice", "removed {} that kept everything"),
        "unbind": (unbind.index, "SequenceAt", "turned {} into Gather"),
        "fold": (Folder(), "node", "folded {} that measured shapes or changed nothing"),
    }
    done: collections.Counter[str] = collections.Counter()

    def walk(graph: ir.Graph) -> None:
        for inner in list(graph):
            for branch in ops.branches(inner) if ops.op(inner) == "If" else ():
                walk(branch)
            if not (inner.inputs and ops.op(inner) and ops.is_used(*inner.outputs)) or ops.is_loop(
                inner
            ):
                continue
            with contextlib.suppress(ops.Unknown, OverflowError):
                for name, (rule, _, _) in rules.items():
                    if rule(analysis, inner):
                        done[name] += 1
                        break

    walk(ops.body(node))
    for name, (_, noun, text) in rules.items():
        if done[name]:
            yield note(node, name, text.format(count(done[name], noun)))


def _collect(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Turn each state that only gathers results into a scan output."""
    for k in range(ops.Ports(node).state_count):
        for rule, collect in _COLLECTORS.items():
            state = ops.Ports(node).state(k)
            name = state.current.name
            try:
                if detail := collect(analysis, node, state):
                    yield note(node, rule, f"{name!r}: {detail}")
                    break
            except (ops.Unknown, OverflowError) as reason:
                yield note(node, rule, f"{name!r} stays a state: {reason}", made=False)
                break
