"""The rewrites that make exported loops run in linear time and reach the helpers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgpu_helpers.graph import axes, buffers, growth, lists, loop, names, ops
from ortgpu_helpers.graph.analysis import Analysis
from ortgpu_helpers.graph.build import Builder
from ortgpu_helpers.graph.hoist import hoist
from ortgpu_helpers.graph.records import Rewrite, count, note
from ortgpu_helpers.graph.simplify import capture_invariant_state, simplify
from ortgpu_helpers.graph.sweep import sweep

_COLLECTORS = {"list": lists.collect, "concat": growth.collect, "scatter": buffers.collect}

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
    known = Analysis.of(model)
    for _ in range(_ROUNDS):
        for rule in (capture_invariant_state, simplify):
            records += [r for node in loop.loops(model.graph) for r in rule(known, node)]
        sweep(model, known)
        collected = [r for node in loop.loops(model.graph) for r in _collect(known, node)]
        sweep(model, known)
        records += [record for record in collected if record.made]
        if not any(record.made for record in collected):
            break
        known = Analysis.of(model)
    records += [record for record in collected if not record.made]
    for node in loop.loops(model.graph):
        records += [*hoist(known, node), *axes.fold(known, node)]
    sweep(model, known)
    for node in loop.loops(model.graph):
        if node.op_type == "Loop" and known.opsets[""] < 11 and not loop.state_count(node):
            unused = loop.new_state(ir.DataType.FLOAT)  # These opsets require a state.
            loop.add_state(
                known, node, Builder.before(known, node).constant(0, np.float32), unused, unused
            )
    names.make_unique(model)
    return records


def _collect(known: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Turn each state that only gathers results into a scan output."""
    for k in range(loop.state_count(node)):
        for rule, collect in _COLLECTORS.items():
            state = loop.state(node, k)
            name = state.current.name
            try:
                if detail := collect(known, node, state):
                    yield note(node, rule, f"{name!r}: {detail}")
                    break
            except ops.Unknown as reason:
                yield note(node, rule, f"{name!r} stays a state: {reason}", made=False)
                break
