"""Gives the graph of other operators that ONNX defines an operator by, made for one node.

ONNX calls such a graph a *function*. It refers to the calling node's attributes by name, and may
differ with the types of the inputs. The graph that this module gives has all that filled in.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ...graph import ops
from ...graph.facts import Fact
from ..refusal import invalid

_MAX_CACHED = 256  # Graphs. The layers of a model repeat a few, and every pass asks again.


class _Definition(NamedTuple):
    schema: Any
    opset: int
    """The newest that the schema has a function for, up to the model's own."""


@cache
def _definition(op_type: str, opset: int) -> _Definition | None:
    """Return where ONNX's function for an operator is, or None if it has none in this opset."""
    if not op_type.isidentifier() or not onnx.defs.has(op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    usable = [version for version in versions if version <= opset]
    return _Definition(schema, max(usable)) if usable else None


def is_function(node: ir.Node, opset: int) -> bool:
    """Return whether ONNX defines this node by a function. One that holds a graph never counts."""
    return not ops.subgraphs(node) and _definition(ops.op(node), opset) is not None


def proto_of(node: ir.Node, inputs: Sequence[Fact | None], opset: int) -> tuple[bytes, int]:
    """Return the serialised graph that defines this node, and that graph's opset.

    The graph has an input for each of the node's that is present.
    """
    call = onnx.helper.make_node(
        node.op_type,
        [f"in{k}" if fact else "" for k, fact in enumerate(inputs)],
        [f"out{k}" if value.name != "" else "" for k, value in enumerate(node.outputs)],
    )
    call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return _instantiate(call.SerializeToString(), opset, *map(_serialised_type, inputs))


@lru_cache(_MAX_CACHED)
def parse(data: bytes) -> ir.Graph:
    """Return the graph for a result of `proto_of`. It is shared, so it must not be changed."""
    return ir.from_proto(onnx.GraphProto.FromString(data))


def _serialised_type(fact: Fact | None) -> bytes:
    if fact is None or fact.dtype is None:
        return b""
    shape = None
    if fact.shape is not None:
        shape = [size if isinstance(size, int) else None for size in fact.shape]
    return onnx.helper.make_tensor_type_proto(fact.dtype, shape).SerializeToString()


@lru_cache(_MAX_CACHED)
def _instantiate(serialised_call: bytes, opset: int, *types: bytes) -> tuple[bytes, int]:
    """Do the work of `proto_of`, on arguments that can be a cache's key."""
    call = onnx.NodeProto.FromString(serialised_call)
    definition = _definition(call.op_type, opset)
    assert definition is not None
    schema, version = definition
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        data = schema.get_context_dependent_function_with_opset_version(
            version, serialised_call, types
        )
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise invalid("ONNX does not define it for these inputs and attributes")

    attributes = {name: formal.default_value for name, formal in schema.attributes.items()}
    attributes |= {attribute.name: attribute for attribute in call.attribute}
    present = [name for name, actual in zip(function.input, call.input, strict=False) if actual]
    _substitute(function.node, attributes, absent={*function.input} - {*present})

    graph = onnx.helper.make_graph(function.node, call.op_type, [], [])
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in present)
    defined = {name for node in function.node for name in node.output}
    for name in function.output[: len(call.output)]:
        # The function may lack an output that the node leaves out. Any value can stand for it.
        graph.output.add(name=name if name in defined else function.output[0])
    return graph.SerializeToString(), version


def _substitute(
    nodes: Iterable[onnx.NodeProto], attributes: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    """Put the caller's attributes in place of references to them, and blank out absent inputs."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            _substitute(attribute.g.node, attributes, absent)
            if not attribute.ref_attr_name:
                continue
            actual, name = attributes[attribute.ref_attr_name], attribute.name
            if actual.type == onnx.AttributeProto.UNDEFINED:  # It is not given and has no default.
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(actual)
                attribute.name = name
