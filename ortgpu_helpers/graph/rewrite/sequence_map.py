"""The `sequence-map` rule writes a SequenceMap as a Loop, so that the other rules see its lists.

    ys = SequenceMap(xs, w, body=f)    ->    ys = SequenceEmpty()
                                             for i in range(SequenceLength(xs)):
                                                 ys = SequenceInsert(ys, f(SequenceAt(xs, i), w))

ORT has no kernel for SequenceMap, and would make the same Loop while it loads the model.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def expand(model: ir.Model) -> Iterator[Rewrite]:
    """Replace each SequenceMap that can be replaced by a Loop."""
    maps = [node for node in ops.nodes(model.graph) if ops.op(node) == "SequenceMap"]
    if not maps:
        return
    analysis = Analysis.of(model)
    for node in maps:
        if _can_expand(analysis, node):
            yield note(_replace_with_loop(analysis, node), "sequence-map", "a Loop stands for it")


def _is_list(analysis: Analysis, value: ir.Value | None) -> bool | None:
    """Return whether a value is a list, or None if neither its facts nor its declaration tell."""
    producer = None if value is None else value.producer()
    if analysis[value].sequence or ops.op(producer) == "SequenceMap":
        return True
    if value is not None and value.type is not None:
        return isinstance(value.type, ir.SequenceType)
    return False if analysis[value].shape is not None else None


def _can_expand(analysis: Analysis, node: ir.Node) -> bool:
    """Return whether a SequenceMap is well formed, and each input is known as a list or not."""
    subgraphs = ops.subgraphs(node)
    if len(subgraphs) != 1 or not node.inputs or node.inputs[0] is None:
        return False
    (body,) = subgraphs
    return (
        len(body.inputs) == len(node.inputs)
        and len(body.outputs) == len(node.outputs)
        and all(isinstance(value.type, ir.TensorType) for value in body.outputs)
        and all(_is_list(analysis, value) is not None for value in node.inputs[1:])
    )


def _replace_with_loop(analysis: Analysis, node: ir.Node) -> ir.Node:
    """Replace a SequenceMap by a Loop that takes over its body, and return the Loop."""
    (body,) = ops.subgraphs(node)
    list_types = [
        ir.SequenceType(ir.TensorType(value.dtype or ir.DataType.FLOAT)) for value in body.outputs
    ]
    _make_loop_body(analysis, node, body, list_types)
    before = Builder.before(analysis, node)
    inputs = [
        before.op("SequenceLength", node.inputs[0]),
        before.constant(True, bool),
        *(before.op("SequenceEmpty", dtype=list_type.dtype) for list_type in list_types),
    ]
    node.attributes.clear()  # Otherwise discarding the node would empty the body too.
    outputs = [new_value() for _ in list_types]
    name = node.name or "SequenceMap"
    loop_node = ir.node("Loop", inputs, {"body": body}, outputs=outputs, name=name)
    before.add(loop_node)
    analysis.adopt(loop_node)
    for old, new, list_type in zip(node.outputs, outputs, list_types, strict=True):
        new.type = list_type
        ops.take_over(old, new)
    ops.discard(node)
    return loop_node


def _make_loop_body(
    analysis: Analysis, node: ir.Node, body: ir.Graph, list_types: list[ir.SequenceType]
) -> None:
    """Change a SequenceMap's body into a Loop's, which carries one list for each result."""
    parameters, results = list(body.inputs), list(body.outputs)
    counter, condition = _scalar_input(ir.DataType.INT64), _scalar_input(ir.DataType.BOOL)
    lists = [ir.Value(name="mapped", type=list_type) for list_type in list_types]
    body.outputs.clear()
    body.inputs[:] = [counter, condition, *lists]

    # A parameter takes one piece of a list, or all of a tensor.
    at_start = Builder(analysis, body, body[0] if len(body) else None, None)
    for k, (argument, parameter) in enumerate(zip(node.inputs, parameters, strict=True)):
        if k == 0 or _is_list(analysis, argument):
            value = at_start.op("SequenceAt", argument, counter)
        else:
            value = at_start.op("Identity", argument)
        ops.take_over(parameter, value)
        results = [value if result is parameter else result for result in results]

    at_end = Builder.at_end(analysis, body)
    body.outputs.append(at_end.op("Identity", condition))
    body.outputs[0].type = condition.type
    for current, result in zip(lists, results, strict=True):
        body.outputs.append(at_end.op("SequenceInsert", current, result))
        body.outputs[-1].type = current.type


def _scalar_input(dtype: ir.DataType) -> ir.Value:
    value = new_value()
    value.type, value.shape = ir.TensorType(dtype), ir.Shape([])
    return value
