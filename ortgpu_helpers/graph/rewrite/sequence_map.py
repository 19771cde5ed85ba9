"""A SequenceMap is the Loop that ORT would make of it, so that the other rules see its lists."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def expand(model: ir.Model) -> Iterator[Rewrite]:
    found = [node for node in ops.nodes(model.graph) if ops.op(node) == "SequenceMap"]
    analysis = Analysis.of(model) if found else None
    for node in found:
        if analysis is not None and _is_plain(analysis, node):
            yield note(_as_loop(analysis, node), "sequence-map", "a Loop stands for it")


def _is_list(analysis: Analysis, value: ir.Value | None) -> bool | None:
    """`None` where nothing tells."""
    producer = None if value is None else value.producer()
    if analysis[value].sequence or ops.op(producer) == "SequenceMap":
        return True
    if value is not None and value.type is not None:
        return isinstance(value.type, ir.SequenceType)
    return False if analysis[value].shape is not None else None


def _is_plain(analysis: Analysis, node: ir.Node) -> bool:
    return (
        len(graphs := ops.subgraphs(node)) == 1
        and (len(graphs[0].inputs), len(graphs[0].outputs)) == (len(node.inputs), len(node.outputs))
        and all(isinstance(value.type, ir.TensorType) for value in graphs[0].outputs)
        and all(_is_list(analysis, value) is not None for value in node.inputs[1:])
        and any(node.inputs[:1])
    )


def _as_loop(analysis: Analysis, node: ir.Node) -> ir.Node:
    (body,), before = ops.subgraphs(node), Builder.before(analysis, node)
    parameters, results = list(body.inputs), list(body.outputs)
    counter, go = (
        ir.Value(name="ortgpu", type=ir.TensorType(dtype), shape=ir.Shape([]))
        for dtype in (ir.DataType.INT64, ir.DataType.BOOL)
    )
    kinds = [ir.SequenceType(ir.TensorType(value.dtype or ir.DataType.FLOAT)) for value in results]
    lists = [ir.Value(name="mapped", type=kind) for kind in kinds]
    body.outputs.clear()
    body.inputs[:] = [counter, go, *lists]
    inside = Builder.at_end(analysis, body)
    first = Builder(analysis, body, body[0] if len(body) else None, None)
    for k, (given, parameter) in enumerate(zip(node.inputs, parameters, strict=True)):
        if k == 0 or _is_list(analysis, given):
            piece = first.op("SequenceAt", given, counter)
        else:
            piece = first.op("Identity", given)
        ops.take_over(parameter, piece)
        results = [piece if value is parameter else value for value in results]
    body.outputs.append(inside.op("Identity", go))
    body.outputs[0].type = go.type
    for current, result in zip(lists, results, strict=True):
        body.outputs.append(inside.op("SequenceInsert", current, result))
        body.outputs[-1].type = current.type
    inputs = [
        before.op("SequenceLength", node.inputs[0]),
        before.constant(True, bool),
        *(before.op("SequenceEmpty", dtype=kind.dtype) for kind in kinds),
    ]
    node.attributes.clear()
    outputs = [new_value() for _ in kinds]
    made = ir.node("Loop", inputs, {"body": body}, outputs=outputs, name=node.name or "SequenceMap")
    before.add(made)
    analysis.adopt(made)
    for old, new, kind in zip(node.outputs, outputs, kinds, strict=True):
        new.type = kind
        ops.take_over(old, new)
    ops.discard(node)
    return made
