"""Editing a Loop or a Scan: its states, its scan outputs, and the values round it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..facts import Fact
from .build import Builder, new_value


def loops(graph: ir.Graph) -> Iterator[ir.Node]:
    """The loops that can be edited, each after those within it."""
    for node in list(graph):
        for inner in ops.subgraphs(node):
            yield from loops(inner)
        if ops.has_plain_body(node):
            yield node


def complete(node: ir.Node) -> int:
    """Give a Loop, Scan or If all its inputs and outputs. Returns how many outputs it named."""
    if ops.op(node) == "Loop":
        node.resize_inputs(max(len(node.inputs), 2))
    count = len(ops.subgraphs(node)[0].outputs) - (ops.op(node) == "Loop")
    node.resize_outputs(max(count, len(node.outputs)))
    unnamed = [value for value in node.outputs if not value.name]
    for value in unnamed:
        value.name = new_value().name
    return len(unnamed)


def loses_rank(analysis: Analysis, old: ir.Value, new: ir.Value) -> bool:
    """Whether only the declaration of `old` tells a shape, which ORT may need."""
    return old.shape is not None and analysis[new].shape is None and old.shape != new.shape


def replace(analysis: Analysis, old: ir.Value, new: ir.Value) -> None:
    """Use `new` wherever `old` is. It must be computed before anything that reads `old`."""
    graph = old.graph
    if new.name == new_value().name and new.shape is None and loses_rank(analysis, old, new):
        new.type, new.shape = old.type, old.shape
    if old.is_graph_output() and graph is not None:
        taken = new.is_graph_output() or new.graph is not graph or new.producer() is None
        output = Builder.at_end(analysis, graph).op("Identity", new) if taken else new
        output.name, old.name = old.name, new_value().name
        output.type, output.shape, output.doc_string = old.type, old.shape, old.doc_string
        output.metadata_props.update(old.metadata_props)
        ops.swap_output(old, output)
    old.replace_all_uses_with(new)


def bypass(analysis: Analysis, node: ir.Node) -> bool:
    """Use a node's first input for its output, unless that `loses_rank`."""
    operand, output = node.inputs[0], node.outputs[0]
    if operand is None or loses_rank(analysis, output, operand):
        return False
    replace(analysis, output, operand)
    return True


def wrap(analysis: Analysis, old: ir.Value, readers: Collection[ops.Use], new: ir.Value) -> None:
    """`replace`, where `new` is computed from `old`: only `readers` and outputs move."""
    others = [use for use in old.uses() if use not in readers]
    replace(analysis, old, new)
    for node, index in others:
        node.replace_input_with(index, old)


def move_out(value: ir.Value, before: ir.Node) -> None:
    """Move an initializer or a node from within `before`'s subgraphs to just in front of it."""
    graph, node = value.graph, value.producer()
    assert graph is not None
    for output in [value] if node is None else node.outputs:
        if output.is_graph_output():
            stand_in = ir.node("Identity", [output], outputs=[new_value()], name="")
            graph.append(stand_in)
            (copy,) = stand_in.outputs
            copy.type, copy.shape = output.type, output.shape
            ops.swap_output(output, copy)
    if node is None:
        ops.adopt(ops.home(before), graph.initializers.pop(value.name or ""))
    else:
        graph.remove(node)
        ops.home(before).insert_before(before, node)


def declare(value: ir.Value, fact: Fact) -> ir.Value:
    """Declare a tensor's type, and the sizes that are constant."""
    if fact.dtype is None and value.type is None:
        return value
    value.type = value.type if fact.dtype is None else ir.TensorType(fact.dtype)
    sizes = [size if isinstance(size, int) else None for size in fact.shape or ()]
    value.shape = value.shape if fact.shape is None else ir.Shape(sizes)
    return value


def export(analysis: Analysis, graph: ir.Graph, value: ir.Value) -> ir.Value:
    """A value of its own, fit to be an output of a subgraph."""
    if value.graph is not graph or value.producer() is None or value.is_graph_output():
        value = Builder.at_end(analysis, graph).op("Identity", value)
    return declare(value, analysis[value])


def choose(
    build: Builder, condition: ir.Value | None, *names: str
) -> tuple[ir.Node, ir.Graph, ir.Graph]:
    """An If with blank branches of these names, and no outputs yet."""
    then, otherwise = (ir.Graph([], [], nodes=[], name=name) for name in names)
    branches = {"then_branch": then, "else_branch": otherwise}
    node = ir.node("If", [condition], branches, num_outputs=0, name="")
    build.add(node)
    build.analysis.adopt(node)
    return node, then, otherwise


def add_output(node: ir.Node) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = new_value().name
    return node.outputs[-1]


def add_scan_output(analysis: Analysis, loop: ir.Node, piece: ir.Value) -> ir.Value:
    """Stack a value of the body along a new first axis."""
    body = ops.body(loop)
    body.outputs.append(export(analysis, body, piece))
    for name in ("scan_output_axes", "scan_output_directions"):
        if given := ops.attribute(loop, name):
            loop.attributes[name] = ir.AttrInt64s(name, [*given, 0])
    output = add_output(loop)
    analysis.facts[output] = analysis.stacked(loop, piece, 0, analysis.namer(loop.graph, output))
    return output


def new_state(dtype: ir.DataType | None) -> ir.Value:
    """A body input for `add_state`, so that its next value can be computed from it first."""
    return declare(new_value(), Fact(dtype))


def add_state(
    analysis: Analysis, loop: ir.Node, initial: ir.Value, current: ir.Value, result: ir.Value
) -> None:
    """Carry one more tensor. The loop's outputs become new values."""
    ports = ops.Ports(loop)
    body, count, start, skip = ports.body, ports.state_count, ports.first_input, ports.first_result
    body.inputs.insert(start + count, current)
    body.outputs.insert(skip + count, export(analysis, body, result))
    inputs, outputs = list(loop.inputs), list(loop.outputs)
    inputs.insert(start + count, initial)
    outputs.insert(count, new_value())
    _rewire(analysis, loop, inputs, outputs)


def remove(analysis: Analysis | None, node: ir.Node, dead: Collection[int]) -> None:
    """Remove unused outputs of a Loop, Scan or If, and with a state's output the state."""
    inputs = list(node.inputs)
    count = start = skip = 0
    if ops.is_loop(node):
        ports = ops.Ports(node)
        count, start, skip = ports.state_count, ports.first_input, ports.first_result
    for graph in ops.subgraphs(node):
        graph.outputs[:] = [v for k, v in enumerate(graph.outputs, -skip) if k not in dead]
        for k in sorted((k for k in dead if k < count), reverse=True):
            graph.inputs.pop(start + k)
            inputs.pop(start + k)
    for name in ("scan_output_axes", "scan_output_directions"):
        if given := ops.attribute(node, name):
            del node.attributes[name]
            if kept := [x for k, x in enumerate(given, count) if k not in dead]:
                node.attributes[name] = ir.AttrInt64s(name, kept)
    _rewire(analysis, node, inputs, [v for k, v in enumerate(node.outputs) if k not in dead])


def _rewire(
    analysis: Analysis | None, node: ir.Node, inputs: list[ir.Value | None], outputs: list[ir.Value]
) -> None:
    """Reorder a node's ends in place. A value is tied to its position, so each is handed on."""
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:
            node.replace_input_with(index, value)
    holders = [new_value() for _ in outputs]

    def hand_on(olds: list[ir.Value], news: list[ir.Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            ops.take_over(old, new)
            if analysis is not None:
                analysis.facts[new] = analysis[old]

    hand_on(outputs, holders)
    for value in node.outputs:
        value.replace_all_uses_with(new_value())  # Only dead nodes read these.
    node.resize_outputs(0)
    node.resize_outputs(len(outputs))
    hand_on(holders, list(node.outputs))
