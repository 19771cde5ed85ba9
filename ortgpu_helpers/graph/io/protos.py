"""Takes a `ModelProto`, and makes it safe for onnx-ir to read.

It refuses models past our limits, and removes what onnx-ir cannot represent: text that is not
UTF-8, sparse tensors, and the map and opaque types, which this module calls "exotic".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from ..records import ModelError

MAX_NODES = 500_000
"""The nodes in all graphs, with a function's counted at each call. It bounds time and memory."""

MAX_NESTING = 28
"""Levels of graphs within graphs, of which protobuf reads about 32.

A Scan counts twice, as its repair may put it inside an If.
"""

MAX_CALL_DEPTH = 100
"""Calls within calls. It stops a function that calls itself, well within Python's stack."""

MAX_SPARSE_ELEMENTS = 2**31
"""The elements of a sparse tensor, which a few bytes could otherwise inflate without bound."""


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _nested_graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for graph in _subgraphs(node):
            yield graph
            yield from _nested_graphs(graph.node)


def graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Return the main graph and every subgraph."""
    tops = [proto.graph.node, *(function.node for function in proto.functions)]
    return [proto.graph, *(graph for top in tops for graph in _nested_graphs(top))]


def nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of every graph and function."""
    yield from (node for graph in graphs(proto) for node in graph.node)
    yield from (node for function in proto.functions for node in function.node)


def messages(message: Message) -> Iterator[Message]:
    """Yield a message, and all that are inside it."""
    waiting = [message]
    while waiting:
        current = waiting.pop()
        yield current
        for field, value in current.ListFields():
            if field.message_type:
                waiting += [value] if isinstance(value, Message) else value


def mend_text(message: Message) -> None:
    """Escape bytes that are not UTF-8 in names and doc strings. ORT takes them; onnx-ir cannot."""
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                mend_text(inner)
        elif field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        elif isinstance(value, bytes):
            setattr(message, field.name, value.decode(errors="backslashreplace"))
        else:
            for k, text in enumerate(value):
                if isinstance(text, bytes):
                    value[k] = text.decode(errors="backslashreplace")


def check_limits(
    proto: onnx.ModelProto, max_nodes: int = MAX_NODES, max_nesting: int = MAX_NESTING
) -> None:
    """Refuse a model that is too large or too deep, without expanding it."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}  # so each function is walked once

    def measure(nodes: list[onnx.NodeProto], level: int, calls: int) -> tuple[int, int]:
        """Return how many nodes these stand for, and how many levels of graphs lie below them."""
        if calls > MAX_CALL_DEPTH:
            raise ModelError(
                f"The model's local functions call themselves, or nest more than {MAX_CALL_DEPTH} "
                "calls deep."
            )
        count, depth = len(nodes), 0
        if count <= max_nodes and level <= max_nesting:
            for node in nodes:
                levels = 2 if node.op_type == "Scan" else 1
                for graph in _subgraphs(node):
                    inner_count, inner_depth = measure(list(graph.node), level + levels, calls)
                    count += inner_count
                    depth = max(depth, inner_depth + levels)
                key = node.domain, node.op_type, node.overload
                if key in functions:
                    if key not in measured:
                        measured[key] = measure(list(functions[key].node), level, calls + 1)
                    inner_count, inner_depth = measured[key]
                    count += inner_count
                    depth = max(depth, inner_depth)
        if count > max_nodes:
            raise ModelError(f"The model has {count:,} nodes or more. The limit is {MAX_NODES:,}.")
        if level + depth > max_nesting:
            raise ModelError(
                f"The model nests Loop, Scan and If {level + depth} levels deep or more, where a "
                f"Scan counts as two. The limit is {MAX_NESTING}."
            )
        return count, depth

    measure(list(proto.graph.node), 0, 0)


def _declarations(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in graphs(proto):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _is_exotic(kind: onnx.TypeProto) -> bool:
    """Return whether a type is, or holds, a map or an opaque type."""
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _is_exotic(getattr(kind, which).elem_type)
    return which in ("map_type", "opaque_type")


def _sparse_constants(proto: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for node in nodes(proto):
        if node.op_type == "Constant":
            yield from (a for a in node.attribute if a.HasField("sparse_tensor"))


def remove_exotic_parts(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Make sparse weights dense, as ONNX Runtime does, and take out the exotic types.

    Returns those types by their values' names, for `restore_types`. They are not rare, as
    classifiers from scikit-learn give maps.
    """
    for graph in graphs(proto):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in _sparse_constants(proto):
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    types: dict[str, onnx.TypeProto] = {}
    for info in _declarations(proto):
        if _is_exotic(info.type):
            types[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
            info.ClearField("type")
    return types


def restore_types(proto: onnx.ModelProto, types: dict[str, onnx.TypeProto]) -> None:
    """Put back the types that `remove_exotic_parts` took."""
    if not types:
        return
    for info in _declarations(proto):
        if info.name in types:
            info.type.CopyFrom(types[info.name])


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Return the ordinary tensor that a sparse one stands for."""
    size = math.prod(sparse.dims)
    if size > MAX_SPARSE_ELEMENTS:
        raise ModelError(
            f"Sparse tensor {sparse.values.name!r} stands for {size:,} elements. "
            f"The limit is {MAX_SPARSE_ELEMENTS:,}."
        )
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    if indices.ndim != 1:  # Each row holds one element's coordinates.
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)
