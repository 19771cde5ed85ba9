"""Edits a Loop, a Scan or an If in place, and redirects the values round it.

ONNX ties a loop's inputs and outputs to those of its body by position, so adding or removing one
touches several lists and attributes. These functions keep them in step. Those that take an
`Analysis` also give a fact to each value that they create. See `ops` for "state" and "piece".
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..facts import Fact
from .build import PLACEHOLDER_NAME, Builder, new_value

# These attributes of a Scan have one entry for each scan output.
_SCAN_OUTPUT_ATTRIBUTES = ("scan_output_axes", "scan_output_directions")


def loops(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the well-formed loops at every depth, each after the loops that it contains."""
    for node in list(graph):
        for subgraph in ops.subgraphs(node):
            yield from loops(subgraph)
        if ops.has_plain_body(node):
            yield node


def complete(node: ir.Node) -> int:
    """Give a Loop, Scan or If the inputs and outputs that it omits.

    ONNX marks an omitted output by an empty name. Each such output gets the placeholder name, and
    so becomes a real value that nothing reads. Return how many there were.
    """
    output_count = len(ops.subgraphs(node)[0].outputs)
    if ops.op(node) == "Loop":
        node.resize_inputs(max(len(node.inputs), 2))  # the trip count and the condition
        output_count -= 1  # The body's condition is not an output of the node.
    node.resize_outputs(max(output_count, len(node.outputs)))
    omitted = [value for value in node.outputs if not value.name]
    for value in omitted:
        value.name = PLACEHOLDER_NAME
    return len(omitted)


# Redirecting values


def loses_rank(analysis: Analysis, old: ir.Value, new: ir.Value) -> bool:
    """Return whether replacing `old` by `new` would lose a shape that is declared but not proved.

    ORT may need that declaration, for example to know the rank of a Scan's input.
    """
    return old.shape is not None and analysis[new].shape is None and old.shape != new.shape


def replace(analysis: Analysis, old: ir.Value, new: ir.Value) -> None:
    """Use `new` wherever `old` is used. `new` must be computed before every reader of `old`.

    If `old` is an output of its graph, that output keeps its name and its declaration.
    """
    graph = old.graph
    if new.name == PLACEHOLDER_NAME and new.shape is None and loses_rank(analysis, old, new):
        new.type, new.shape = old.type, old.shape
    if old.is_graph_output() and graph is not None:
        output = _as_output_of(analysis, graph, new)
        output.name = old.name
        old.name = PLACEHOLDER_NAME
        output.type, output.shape, output.doc_string = old.type, old.shape, old.doc_string
        output.metadata_props.update(old.metadata_props)
        ops.swap_output(old, output)
    old.replace_all_uses_with(new)


def _as_output_of(analysis: Analysis, graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Return `value` if it can become a new output of `graph`, or else an Identity of it.

    An output must come from a node of that graph, and must not be an output already.
    """
    if value.graph is not graph or value.producer() is None or value.is_graph_output():
        return Builder.at_end(analysis, graph).op("Identity", value)
    return value


def bypass(analysis: Analysis, node: ir.Node) -> bool:
    """Replace a node's first output by its first input. Return False if that `loses_rank`."""
    operand, output = node.inputs[0], node.outputs[0]
    if operand is None or loses_rank(analysis, output, operand):
        return False
    replace(analysis, output, operand)
    return True


def wrap(analysis: Analysis, old: ir.Value, readers: Collection[ops.Use], new: ir.Value) -> None:
    """Redirect `readers` and graph outputs from `old` to `new`, which is computed from `old`.

    Before:  new = Reshape(old);  y = Neg(old)
    After:   new = Reshape(old);  y = Neg(new)      # `readers` holds the Neg's use
    """
    other_uses = [use for use in old.uses() if use not in readers]
    replace(analysis, old, new)
    for node, index in other_uses:
        node.replace_input_with(index, old)


def move_out(value: ir.Value, before: ir.Node) -> None:
    """Move an initializer, or a value's node, out of the subgraphs of `before` to just ahead of it.

    A subgraph cannot return an outer value, so an Identity stays behind for each output:

    Before:  Loop { k = Neg(w);  return k }
    After:   k = Neg(w);  Loop { return Identity(k) }
    """
    graph, node = value.graph, value.producer()
    assert graph is not None
    moving = [value] if node is None else node.outputs
    for output in moving:
        if output.is_graph_output():
            copy = new_value()
            graph.append(ir.node("Identity", [output], outputs=[copy], name=""))
            copy.type, copy.shape = output.type, output.shape
            ops.swap_output(output, copy)
    if node is None:
        ops.adopt(ops.home(before), graph.initializers.pop(value.name or ""))
    else:
        graph.remove(node)
        ops.home(before).insert_before(before, node)


def declare(value: ir.Value, fact: Fact) -> ir.Value:
    """Declare a tensor's type, its rank and its constant sizes from a fact, and return it."""
    if fact.dtype is not None:
        value.type = ir.TensorType(fact.dtype)
    if fact.shape is not None and value.type is not None:  # ONNX has no shape without a type.
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in fact.shape])
    return value


def export(analysis: Analysis, graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Return `value` or a copy of it, declared and ready to be added to a subgraph's outputs."""
    output = _as_output_of(analysis, graph, value)
    return declare(output, analysis[output])


# Adding and removing inputs and outputs


def add_empty_if(
    build: Builder, condition: ir.Value | None, *names: str
) -> tuple[ir.Node, ir.Graph, ir.Graph]:
    """Add an If with no outputs. Return it and its two empty branches, which take `names`."""
    then, otherwise = (ir.Graph([], [], nodes=[], name=name) for name in names)
    branches = {"then_branch": then, "else_branch": otherwise}
    node = ir.node("If", [condition], branches, num_outputs=0, name="")
    build.add(node)
    build.analysis.adopt(node)
    return node, then, otherwise


def add_output(node: ir.Node) -> ir.Value:
    """Append an output to a node, and return it. The caller extends the subgraphs to match."""
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = PLACEHOLDER_NAME
    return node.outputs[-1]


def add_scan_output(analysis: Analysis, loop: ir.Node, piece: ir.Value) -> ir.Value:
    """Stack a value of the body along a new first axis, and return the new scan output.

    Before:  y = Loop(n, x) { return s }
    After:   y, stack = Loop(n, x) { return s, piece }
    """
    body = ops.body(loop)
    body.outputs.append(export(analysis, body, piece))
    for name in _SCAN_OUTPUT_ATTRIBUTES:
        if entries := ops.attribute(loop, name):
            loop.attributes[name] = ir.AttrInt64s(name, [*entries, 0])
    output = add_output(loop)
    analysis.facts[output] = analysis.stacked(loop, piece, 0, analysis.namer(loop.graph, output))
    return output


def new_state(dtype: ir.DataType | None) -> ir.Value:
    """Return a future body input. Compute its next value from it, then call `add_state`."""
    return declare(new_value(), Fact(dtype))


def add_state(
    analysis: Analysis, loop: ir.Node, initial: ir.Value, current: ir.Value, result: ir.Value
) -> None:
    """Add a state after the existing ones. All the loop's outputs are replaced by new objects.

    Before:  y, stack = Loop(n, x) { (s) -> s2, piece }
    After:   y, final, stack = Loop(n, x, initial) { (s, current) -> s2, result, piece }
    """
    ports = ops.Ports(loop)
    index = ports.state_count
    ports.body.inputs.insert(ports.first_input + index, current)
    ports.body.outputs.insert(ports.first_result + index, export(analysis, ports.body, result))
    inputs, outputs = list(loop.inputs), list(loop.outputs)
    inputs.insert(ports.first_input + index, initial)
    outputs.insert(index, new_value())
    _rewire(analysis, loop, inputs, outputs)


def remove(analysis: Analysis | None, node: ir.Node, dead: Collection[int]) -> None:
    """Remove the unused outputs of a Loop, Scan or If that have the indices in `dead`.

    Removing a state's output removes the whole state. The other outputs are replaced by new
    objects.

    Before:  a9, b9, stack = Loop(n, a0, b0) { (a, b) -> a2, b2, piece }
    After:   b9 = Loop(n, b0) { (b) -> b2 }                                 # dead = {0, 2}
    """
    state_count = first_input = first_result = 0
    if ops.is_loop(node):
        ports = ops.Ports(node)
        state_count = ports.state_count
        first_input, first_result = ports.first_input, ports.first_result
    dead_states = sorted((k for k in dead if k < state_count), reverse=True)
    inputs = list(node.inputs)
    for graph in ops.subgraphs(node):
        graph.outputs[:] = [
            value for k, value in enumerate(graph.outputs) if k - first_result not in dead
        ]
        for k in dead_states:
            graph.inputs.pop(first_input + k)
            inputs.pop(first_input + k)
    for name in _SCAN_OUTPUT_ATTRIBUTES:
        if entries := ops.attribute(node, name):
            del node.attributes[name]
            kept = [entry for k, entry in enumerate(entries) if state_count + k not in dead]
            if kept:
                node.attributes[name] = ir.AttrInt64s(name, kept)
    outputs = [value for k, value in enumerate(node.outputs) if k not in dead]
    _rewire(analysis, node, inputs, outputs)


def _rewire(
    analysis: Analysis | None, node: ir.Node, inputs: list[ir.Value | None], outputs: list[ir.Value]
) -> None:
    """Give a node these inputs, and new outputs that take the place of `outputs`, in that order.

    In onnx-ir an output cannot change its position. So each output's uses, name and fact move to a
    temporary value, the node's outputs are made anew, and everything moves back.
    """
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:
            node.replace_input_with(index, value)

    def transfer(old_values: list[ir.Value], new_values: list[ir.Value]) -> None:
        for old, new in zip(old_values, new_values, strict=True):
            ops.take_over(old, new)
            if analysis is not None:
                analysis.facts[new] = analysis[old]

    temporaries = [new_value() for _ in outputs]
    transfer(outputs, temporaries)
    for value in node.outputs:
        value.replace_all_uses_with(new_value())  # Only dead nodes still read these.
    node.resize_outputs(0)
    node.resize_outputs(len(outputs))
    transfer(temporaries, list(node.outputs))
