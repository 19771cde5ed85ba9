"""Changes that make ORT's own Loop and Scan kernels give the answers that ONNX specifies."""

from __future__ import annotations

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..records import Rewrite, count, note
from . import aliases, bernoulli, empty_expand, empty_scan, packing, stale_shape, strings, zero_trip


def repair(model: ir.Model) -> list[Rewrite]:
    """Repair a model from `io.load` in place, fused or not. Repeating it adds nothing."""
    nodes = ops.nodes(model.graph)
    found = [node for node in nodes if ops.is_loop(node) and "body" in node.attributes]
    records = _repair_loops(model, nodes, found) if found else []
    records += bernoulli.expand(model, ops.nodes(model.graph))
    records += aliases.join_defaults(model)  # last, as other repairs add readers
    if found or records:
        names.make_unique(model)
    return records


def _repair_loops(model: ir.Model, nodes: list[ir.Node], found: list[ir.Node]) -> list[Rewrite]:
    records = []
    for node in [*found, *(node for node in nodes if ops.op(node) == "If")]:
        unnamed = loop.complete(node)
        copied = aliases.separate_outputs(node, model.opset_imports[""])
        if unnamed and ops.is_loop(node):
            records.append(note(node, "unnamed-output", f"named {count(unnamed, 'output')}"))
        if copied and ops.is_loop(node):
            detail = f"copied {count(copied, 'body output')} that shared another value's memory"
            records.append(note(node, "aliased-output", detail))
    analysis = Analysis.of(model)
    for node in nodes:
        if ops.op(node) == "SplitToSequence" and ops.splits_singly(node, analysis.inputs(node)):
            # Given a split of 1, ORT honours `keepdims` but infers shapes as if it did not.
            node.resize_inputs(1)
            node.outputs[0].shape = None
        elif ops.op(node) == "Expand":
            records += empty_expand.cut(analysis, node)
    declared = {value: value.shape for node in found for value in ops.body(node).outputs}
    records += stale_shape.correct(analysis, model, found)
    # A guard may copy its Scan, so the Loops within come first, and then Scans from the outside in.
    for node in found:
        if node.op_type == "Loop" and ops.has_plain_body(node):
            records += aliases.separate_controls(analysis, node)
            records += strings.carry(analysis, node)
            records += zero_trip.restore(analysis, node, declared)
    for node in found:
        if node.op_type == "Scan" and (done := empty_scan.guard(analysis, node, declared)):
            records.append(note(node, "empty-scan", done))
    packing.bring_weights_near(analysis, nodes)
    return records
