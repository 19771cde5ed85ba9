"""The rewrites that make exported loops run in linear time and reach the helpers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..edit.build import Builder
from ..records import Rewrite, count, note
from . import concat, lists, scan_axes, scatter
from .dead_code import sweep
from .hoist import hoist
from .simplify import capture_invariant_state, simplify

_COLLECTORS = {"list": lists.collect, "concat": concat.collect, "scatter": scatter.collect}

_ROUNDS = 6  # Collecting in an inner loop can open the way for the one round it.


def rewrite(model: ir.Model) -> list[Rewrite]:
    """Rewrite a model from `io.load` in place. `repair` must follow before ORT runs it."""
    if not any(loop.loops(model.graph)):
        return []
    for node in model.graph.all_nodes():
        if ops.op(node) == "If" or ops.has_plain_body(node):
            loop.complete(node)
    records = [
        note(node, "dead-state", f"removed {count(lost, 'output')} that nothing read")
        for node, lost in sweep(model).items()
    ]
    analysis = Analysis.of(model)
    for _ in range(_ROUNDS):
        for rule in (capture_invariant_state, simplify):
            records += [r for node in loop.loops(model.graph) for r in rule(analysis, node)]
        sweep(model, analysis)
        collected = [r for node in loop.loops(model.graph) for r in _collect(analysis, node)]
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
        if node.op_type == "Loop" and analysis.opsets[""] < 11 and not loop.state_count(node):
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


def _collect(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Turn each state that only gathers results into a scan output."""
    for k in range(loop.state_count(node)):
        for rule, collect in _COLLECTORS.items():
            state = loop.state(node, k)
            name = state.current.name
            try:
                if detail := collect(analysis, node, state):
                    yield note(node, rule, f"{name!r}: {detail}")
                    break
            except ops.Unknown as reason:
                yield note(node, rule, f"{name!r} stays a state: {reason}", made=False)
                break
