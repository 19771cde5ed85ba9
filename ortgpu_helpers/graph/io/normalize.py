"""Bringing a freshly read model into the form that the rewrites expect."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from .. import ops
from ..analysis import schema
from ..edit import names
from ..records import ModelError


def normalize(model: ir.Model) -> None:
    """Inline functions, sort nodes and make names unique. A model with no loop stays as it is."""
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    if not any(ops.iterates(node) for graph in bodies for node in graph.all_nodes()):
        return
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for graph in bodies:
        _bind_outputs(graph, [])
    _inline(model, model.graph)
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    if model.ir_version < 4:  # Every initializer had to be listed as an input, yet was constant.
        model.ir_version = 4
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    if "" not in model.opset_imports:
        raise ModelError("The model has a Loop or a Scan, but imports no opset of ONNX's own.")
    for node in model.graph.all_nodes():
        if fault := schema.fault(node, model.opset_imports[""]):
            raise ModelError(f"{node.op_type} {node.name!r} {fault}.")
        for value in node.inputs:
            if value is not None and value.graph is None:
                raise ModelError(
                    f"{node.op_type} {node.name!r} reads {value.name!r}, which nothing defines."
                )
    model.graph.sort()
    names.make_unique(model)


def _bind_outputs(graph: ir.Graph, scopes: list[dict[str | None, ir.Value]]) -> None:
    """onnx-ir leaves a subgraph's output dangling if it names an outer value."""
    own = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    scopes = [{value.name: value for value in own}, *scopes]
    for value in dict.fromkeys(graph.outputs):
        if value.name not in scopes[0]:
            outer = next((scope[value.name] for scope in scopes if value.name in scope), None)
            if outer is None:
                raise ModelError(f"Nothing defines {value.name!r}, an output of {graph.name!r}.")
            graph.append(ir.node("Identity", [outer], outputs=[value], name=""))
    for node in graph:
        for inner in ops.subgraphs(node):
            _bind_outputs(inner, scopes)


def _inline(model: ir.Model, graph: ir.Graph) -> None:
    """ORT inlines local functions too, but for those in its own domains that it has kernels for."""
    for node in graph:  # The walk goes on into the nodes that replace a call.
        function = model.functions.get(node.op_identifier())
        if function is not None and (
            node.domain not in ("", "com.microsoft") or any(map(ops.iterates, function.all_nodes()))
        ):
            for domain, version in function.opset_imports.items():
                model.opset_imports.setdefault(domain, version)
            _expand(graph, node, function)
        else:
            for inner in ops.subgraphs(node):
                _inline(model, inner)


def _expand(graph: ir.Graph, call: ir.Node, function: ir.Function) -> None:
    """onnx-ir's inliner takes time quadratic in the calls, and refuses graphs as attributes."""
    copy = function.graph.clone()
    given = {**function.attributes, **call.attributes}
    for node in list(copy.all_nodes()):
        for name, reference in list(node.attributes.items()):
            if reference.is_ref():
                del node.attributes[name]
                found = given.get(reference.ref_attr_name or "")
                if found is not None and (value := found.value) is not None:
                    if isinstance(value, ir.Graph):
                        value = value.clone(allow_outer_scope_values=True)
                    node.attributes[name] = ir.Attr(name, found.type, value)
    results = list(copy.outputs)
    copy.outputs.clear()
    for result, output in zip(results, call.outputs, strict=False):
        if output.name:
            if result.producer() is None or results.count(result) > 1:
                copy.append(bridge := ir.node("Identity", [result], name=""))
                (result,) = bridge.outputs
            ops.take_over(output, result)
    for k, parameter in enumerate(copy.inputs):
        for user, index in parameter.uses():
            user.replace_input_with(index, call.inputs[k] if k < len(call.inputs) else None)
    nodes = list(copy)
    copy.remove(nodes)
    graph.insert_after(call, nodes)
    ops.discard(call)
