"""Takes a freshly read model, and leaves it in the form that the rewrites expect.

In that form, calls of local functions are inlined, every value is defined before it is read, names
are unique across all graphs, and each subgraph defines its own outputs.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from .. import ops
from ..analysis import schema
from ..edit import names
from ..records import ModelError

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4  # Before it, each had to be listed as an input too.


def normalize(model: ir.Model) -> None:
    """Edit a model in place, or raise `ModelError`. A model with no loop stays as it is."""
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    if not any(ops.iterates(node) for graph in bodies for node in graph.all_nodes()):
        return
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for graph in bodies:
        _bind_outputs(graph, [])
    _inline(model, model.graph)
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    if model.ir_version < _FIRST_IR_WITH_PLAIN_INITIALIZERS:
        model.ir_version = _FIRST_IR_WITH_PLAIN_INITIALIZERS
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    _check_nodes(model)
    model.graph.sort()
    names.make_unique(model)


def _check_nodes(model: ir.Model) -> None:
    """Raise `ModelError` for a node that breaks its schema, or reads an undefined value."""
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


def _bind_outputs(graph: ir.Graph, scopes: list[dict[str | None, ir.Value]]) -> None:
    """Add an Identity for each output that names a value of an outer graph.

    onnx-ir leaves such an output undefined. `scopes` holds the outer values, innermost graph first.
    """
    local = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    scopes = [{value.name: value for value in local}, *scopes]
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
    """Replace each call of a local function by the function's nodes.

    In its own domains, ONNX Runtime prefers a kernel to a function of the same name. So a call in
    those is inlined only if the function holds a loop.
    """
    for node in graph:  # The walk goes on into the nodes that replace a call.
        function = model.functions.get(node.op_identifier())
        may_have_kernel = node.domain in ("", "com.microsoft")
        if function is not None and (
            not may_have_kernel or any(map(ops.iterates, function.all_nodes()))
        ):
            for domain, version in function.opset_imports.items():
                model.opset_imports.setdefault(domain, version)
            _expand(graph, node, function)
        else:
            for inner in ops.subgraphs(node):
                _inline(model, inner)


def _expand(graph: ir.Graph, call: ir.Node, function: ir.Function) -> None:
    """Inline one call.

    onnx-ir's own inliner takes time quadratic in the calls, and refuses graphs as attributes.
    """
    body = function.graph.clone()
    _resolve_references(body, {**function.attributes, **call.attributes})
    results = list(body.outputs)
    body.outputs.clear()
    for result, output in zip(results, call.outputs, strict=False):
        if not output.name:
            continue
        if result.producer() is None or results.count(result) > 1:
            # An input that is returned, or a value that is returned twice, needs a second name.
            identity = ir.node("Identity", [result], name="")
            body.append(identity)
            result = identity.outputs[0]
        ops.take_over(output, result)
    for position, parameter in enumerate(body.inputs):
        argument = call.inputs[position] if position < len(call.inputs) else None
        for reader, index in parameter.uses():
            reader.replace_input_with(index, argument)
    nodes = list(body)
    body.remove(nodes)
    graph.insert_after(call, nodes)
    ops.discard(call)


def _resolve_references(body: ir.Graph, attributes: Mapping[str, ir.Attr]) -> None:
    """Replace each attribute that refers to one of the call's by its value, or else drop it."""
    for node in list(body.all_nodes()):
        for name, reference in list(node.attributes.items()):
            if not reference.is_ref():
                continue
            del node.attributes[name]
            attribute = attributes.get(reference.ref_attr_name or "")
            if attribute is None or attribute.value is None:
                continue
            value = attribute.value
            if isinstance(value, ir.Graph):
                value = value.clone(allow_outer_scope_values=True)
            node.attributes[name] = ir.Attr(name, attribute.type, value)
