"""Repairs that take a model from `io.load` and change it in place, so that ORT runs it rightly.

Each one works round a case in which ORT's own kernels crash, or give an answer that ONNX does not
specify. Each has a module that shows the graph before and after. The terms *state*, *scan output*
and *piece* mean what they do in `rewrite`.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..records import Rewrite, count, note
from . import aliases, bernoulli, empty_expand, empty_scan, packing, stale_shape, strings, zero_trip


def repair(model: ir.Model) -> list[Rewrite]:
    """Repair a model in place, fused or not, and return the records. A second call adds nothing."""
    nodes = ops.nodes(model.graph)
    loops = [node for node in nodes if ops.is_loop(node) and "body" in node.attributes]
    records = _repair_loops(model, nodes, loops) if loops else []
    records += bernoulli.expand(model, ops.nodes(model.graph))
    records += aliases.join_defaults(model)  # This goes last, as the other repairs add readers.
    if loops or records:
        names.make_unique(model)
    return records


def _repair_loops(model: ir.Model, nodes: list[ir.Node], loops: list[ir.Node]) -> list[Rewrite]:
    """Make the repairs that only a model with loops gets. Both lists have outer nodes first."""
    records: list[Rewrite] = []
    for node in [*loops, *(node for node in nodes if ops.op(node) == "If")]:
        records += _repair_outputs(node, model.opset_imports[""])

    analysis = Analysis.of(model)
    for node in nodes:
        if ops.op(node) == "SplitToSequence":
            _drop_split_of_one(analysis, node)
        elif ops.op(node) == "Expand":
            records += empty_expand.slice_first(analysis, node)

    # The declared shapes are about to be corrected, but remain the best guess for an empty result.
    declared = {value: value.shape for node in loops for value in ops.body(node).outputs}
    records += stale_shape.correct(analysis, model, loops)

    # A guard may copy its Scan. So the Loops within go first, and then Scans from the outside in.
    for node in loops:
        if node.op_type == "Loop" and ops.has_plain_body(node):
            records += aliases.separate_controls(analysis, node)
            records += strings.carry_as_state(analysis, node)
            records += zero_trip.restore_shapes(analysis, node, declared)
    for node in loops:
        if node.op_type == "Scan" and (detail := empty_scan.guard(analysis, node, declared)):
            records.append(note(node, "empty-scan", detail))
    packing.bring_weights_near(analysis, nodes)
    return records


def _repair_outputs(node: ir.Node, opset: int) -> Iterator[Rewrite]:
    """Make the `unnamed-output` and `aliased-output` repairs. An If gets them without a record.

    ORT crashes on a loop's output that has no name:

        "", y = Loop(...)    ->    unused, y = Loop(...)
    """
    named = loop.complete(node)
    copied = aliases.separate_outputs(node, opset)
    if named and ops.is_loop(node):
        yield note(node, "unnamed-output", f"named {count(named, 'output')}")
    if copied and ops.is_loop(node):
        detail = f"copied {count(copied, 'body output')} that shared another value's memory"
        yield note(node, "aliased-output", detail)


def _drop_split_of_one(analysis: Analysis, node: ir.Node) -> None:
    """Remove a SplitToSequence's split of 1, which is the default.

    Given that split, ORT's kernel honours `keepdims`, but its shape inference does not.

        SplitToSequence(x, 1, keepdims=0)    ->    SplitToSequence(x, keepdims=0)
    """
    if ops.splits_into_unit_pieces(node, analysis.inputs(node)):
        node.resize_inputs(1)
        node.outputs[0].shape = None
