"""Values that ORT keeps in one place where it needs two, or in two where it needs one."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder, new_value
from ..records import Rewrite, note


def separate_outputs(node: ir.Node, opset: int) -> int:
    """ORT needs each output of a subgraph to come from a node of its own."""
    copied = 0
    for graph in ops.subgraphs(node):
        seen = set()
        for k, value in enumerate(list(graph.outputs)):
            copyable = opset >= 14 or not isinstance(value.type, ir.SequenceType)
            if copyable and (value in seen or value.producer() is None):
                copy = new_value()
                copy.type, copy.shape = value.type, value.shape
                graph.append(ir.node("Identity", [value], outputs=[copy], name=""))
                graph.outputs[k] = copy
                copied += 1
            seen.add(value)
    return copied


def _copy(build: Builder, value: ir.Value) -> ir.Value:
    return build.op("Reshape", value, build.op("Shape", value))  # ORT would remove an Identity.


def separate_controls(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """ORT puts a graph's input in one memory only, but a GPU Loop reads these two on the host."""
    ports = ops.Ports(node)
    for k, (name, value) in enumerate(
        zip(("trip count", "condition"), ports.controls, strict=True)
    ):
        if value is None or (ops.source(value).producer() and value.graph is node.graph):
            continue
        if not ops.is_constant(value) and ops.source(value) in map(ops.source, ports.initials):
            node.replace_input_with(k, _copy(Builder.before(analysis, node), value))
            yield note(node, "aliased-input", f"copied the {name}, which is also a state")


def join_defaults(model: ir.Model) -> Iterator[Rewrite]:
    """For reads on two devices, ORT makes a second initializer, which no feed overrides."""
    graph = model.graph
    defaults = {value: value.const_value for value in graph.inputs if value.is_initializer()}
    readers: dict[tuple[ir.Value, ir.Graph], list[ir.Node]] = {}  # It does so in each graph.
    for node in ops.nodes(graph) if defaults and "" in model.opset_imports else ():
        for value in filter(defaults.__contains__, ops.reads(node)):
            readers.setdefault((value, ops.home(node)), []).append(node)
    for (value, _), nodes in readers.items():
        ours = [node for node in nodes if _may_be_ours(node)]
        if len(nodes) < 2 or not ours or all(node.op_type == "EPContext" for node in nodes):
            continue
        tensor = defaults.pop(value, None)
        if tensor is None or tensor.dtype not in ops.RESHAPED:
            continue  # It has been joined, or no node of ours takes it.
        uses = value.uses()
        copy = _copy(Builder(Analysis(model.opset_imports), graph, graph[0], None), value)
        copy.type, copy.shape = value.type, value.shape
        for node, index in uses:
            node.replace_input_with(index, copy)
        yield note(ours[0], "fed-default", f"all readers of {value.name!r} see it if it is fed")


def _may_be_ours(node: ir.Node) -> bool:
    return ops.is_loop(node) or node.op_type == "EPContext" or node.domain not in ops.ORT_DOMAINS
