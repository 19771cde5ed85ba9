"""Repairs for values that ORT keeps in one place where it needs two, or in two where it needs one.

They are `aliased-output`, `aliased-input` and `fed-default`. Each one inserts a copy.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def separate_outputs(node: ir.Node, opset: int) -> int:
    """Give each output of a node's subgraphs a node of its own, and return how many were copied.

    ORT gives wrong values for an output that is also an input, an outer value or another output.

        body(h) => (n, n, h)    ->    body(h) => (n, Identity(n), Identity(h))
    """
    copied = 0
    for graph in ops.subgraphs(node):
        seen = set()
        for k, value in enumerate(list(graph.outputs)):
            # Identity takes no list before opset 14.
            can_copy = opset >= 14 or not isinstance(value.type, ir.SequenceType)
            if can_copy and (value in seen or value.producer() is None):
                copy = new_value()
                copy.type, copy.shape = value.type, value.shape
                graph.append(ir.node("Identity", [value], outputs=[copy], name=""))
                graph.outputs[k] = copy
                copied += 1
            seen.add(value)
    return copied


def separate_controls(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Copy a Loop's trip count or condition if it is also the initial value of a state.

    A GPU Loop reads those two on the host and its states on the device. ORT puts a value that
    enters a graph from outside in one memory only.

        Loop(n, go, n)    ->    Loop(copy(n), go, n)
    """
    ports = ops.Ports(loop_node)
    for k, role in enumerate(("trip count", "condition")):
        value = ports.controls[k]
        if value is None or ops.is_constant(value):
            continue
        if ops.source(value).producer() is not None and value.graph is loop_node.graph:
            continue  # ORT can put a node's result in both memories.
        if ops.source(value) in map(ops.source, ports.initials):
            loop_node.replace_input_with(k, _copy(Builder.before(analysis, loop_node), value))
            yield note(loop_node, "aliased-input", f"copied the {role}, which is also a state")


def join_defaults(model: ir.Model) -> Iterator[Rewrite]:
    """Have all readers of an input with a default read one copy of it, if one of them may be ours.

    Where two providers read such an input, ORT gives one of them a second initializer, which a
    feed does not override. With one reader left, that cannot happen.

        y = Loop(..., w)          c = copy(w)
        z = Mul(w, v)       ->    y = Loop(..., c)
                                  z = Mul(c, v)
    """
    graph = model.graph
    defaults = {value: value.const_value for value in graph.inputs if value.is_initializer()}
    if not defaults or "" not in model.opset_imports:
        return
    # ORT looks at each graph by itself, so readers are grouped by input and by graph.
    groups: dict[tuple[ir.Value, ir.Graph], list[ir.Node]] = {}
    for node in ops.nodes(graph):
        for value in ops.reads(node):
            if value in defaults:
                groups.setdefault((value, ops.home(node)), []).append(node)

    for (value, _), readers in groups.items():
        ours = [node for node in readers if _may_be_ours(node)]
        if len(readers) < 2 or not ours or all(node.op_type == "EPContext" for node in readers):
            continue  # One provider takes all of the readers.
        tensor = defaults.pop(value, None)
        if tensor is None or tensor.dtype not in ops.RESHAPE_TYPES:
            continue  # The input has its copy already, or no node of ours takes its type.
        uses = value.uses()
        copy = _copy(Builder(Analysis(model.opset_imports), graph, graph[0], None), value)
        copy.type, copy.shape = value.type, value.shape
        for node, index in uses:
            node.replace_input_with(index, copy)
        yield note(ours[0], "fed-default", f"all readers of {value.name!r} see it if it is fed")


def _copy(build: Builder, value: ir.Value) -> ir.Value:
    """Return a copy of a tensor. It is a Reshape, as ORT's optimiser would remove an Identity."""
    return build.op("Reshape", value, build.op("Shape", value))


def _may_be_ours(node: ir.Node) -> bool:
    """Return whether our provider could take a node: a loop, a fused loop or a custom operator."""
    return ops.is_loop(node) or node.op_type == "EPContext" or node.domain not in ops.ORT_DOMAINS
