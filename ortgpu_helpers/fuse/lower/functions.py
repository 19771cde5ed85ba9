"""Operators that ONNX defines by a graph of others."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import onnx
import onnx_ir as ir

from ...graph import ops
from ...graph.facts import Fact
from ..refusal import invalid


@cache
def _definition(op_type: str, opset: int) -> tuple[Any, int] | None:
    """The schema, and the newest opset up to this one for which it has a function."""
    if not op_type.isidentifier() or not onnx.defs.has(op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    return (schema, max(usable)) if (usable := [v for v in versions if v <= opset]) else None


def is_function(node: ir.Node, opset: int) -> bool:
    return not [*ops.subgraphs(node)] and _definition(ops.op(node), opset) is not None


def proto_of(node: ir.Node, inputs: Sequence[Fact | None], opset: int) -> tuple[bytes, int]:
    """The graph that defines this node, with an input for each that is given, and its opset."""
    call = onnx.helper.make_node(
        node.op_type,
        [f"in{k}" if fact else "" for k, fact in enumerate(inputs)],
        [f"out{k}" if value.name != "" else "" for k, value in enumerate(node.outputs)],
    )
    call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return _bound(call.SerializeToString(), opset, *map(_type, inputs))


parse = lru_cache(256)(lambda data: ir.from_proto(onnx.GraphProto.FromString(data)))
"""For those who only read the graph."""


def _type(fact: Fact | None) -> bytes:
    if fact is None or fact.dtype is None:
        return b""
    sizes = [size if isinstance(size, int) else None for size in fact.shape or ()]
    known = None if fact.shape is None else sizes
    return onnx.helper.make_tensor_type_proto(fact.dtype, known).SerializeToString()


@lru_cache(256)
def _bound(data: bytes, opset: int, *types: bytes) -> tuple[bytes, int]:
    call = onnx.NodeProto.FromString(data)
    found = _definition(call.op_type, opset)
    assert found is not None
    schema, version = found
    function = onnx.FunctionProto.FromString(
        schema.get_function_with_opset_version(version)
        if version in schema.function_opset_versions
        else schema.get_context_dependent_function_with_opset_version(version, data, types)
    )
    if not function.node:
        raise invalid("ONNX does not define it for these inputs and attributes")
    given = {name: found.default_value for name, found in schema.attributes.items()}
    given |= {found.name: found for found in call.attribute}
    present = [name for name, actual in zip(function.input, call.input, strict=False) if actual]
    _bind(function.node, given, {*function.input} - {*present})
    made = {name for node in function.node for name in node.output}
    graph = onnx.helper.make_graph(function.node, call.op_type, [], [])
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in present)
    for name in function.output[: len(call.output)]:  # One that nobody asked for may be missing.
        graph.output.add(name=name if name in made else function.output[0])
    return graph.SerializeToString(), version


def _bind(
    nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for found in list(node.attribute):
            _bind(found.g.node, given, absent)
            if found.ref_attr_name and given[found.ref_attr_name].type:
                name = found.name
                found.CopyFrom(given[found.ref_attr_name])
                found.name = name
            elif found.ref_attr_name:
                node.attribute.remove(found)
