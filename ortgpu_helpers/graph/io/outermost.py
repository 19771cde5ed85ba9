"""Moves weights back to the main graph, after the repairs have moved them near their readers.

ONNX Runtime (ORT) treats a subgraph's weights worse. It does not read external ones through a
symbolic link, as in a Hugging Face cache, and it keeps a second copy of embedded ones.

    main:                     main:
      Scan body:                w = <weight>
        w = <weight>    ->      Scan body:
        MatMul(x, w)              near = Reshape(w, <its own shape>)
                                  MatMul(x, near)

ORT folds that Reshape into a constant of the body, which is near enough for it to prepack.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .. import ops
from ..edit import names
from . import weights

_MARK = "outermost"  # This is a key in the `meta` of values and tensors.


class _Weight(NamedTuple):
    """A large initializer, or the output of a Constant."""

    graph: ir.Graph
    value: ir.Value
    tensor: ir.TensorProtocol


def mark(model: ir.Model) -> None:
    """Note which weights the main graph has. A copy of one shares only the mark of its tensor."""
    for _, value, tensor in _weights_of(model.graph):
        value.meta[_MARK] = tensor.meta[_MARK] = True


def restore_all(model: ir.Model) -> None:
    """Restore the main graph's weights in a model that the user will keep.

    A type of under 8 bits has no Reshape, so its readers go back to reading it directly. A copy of
    such a weight stays, as it was made because ORT needs one in that graph.
    """
    moved = _moved(model)
    _restore(
        model, [x for x in moved if x.tensor.dtype in ops.RESHAPE_TYPES or x.value.meta.get(_MARK)]
    )


def restore_embedded(model: ir.Model) -> None:
    """Restore the weights that ORT would keep twice, wherever that costs no speed."""
    embedded = [x for x in _moved(model) if isinstance(x.tensor, weights.Embedded)]
    _restore(model, [x for x in embedded if x.tensor.dtype in ops.RESHAPE_TYPES])


def _weights_of(graph: ir.Graph) -> Iterator[_Weight]:
    outputs = [value for node in graph for value in node.outputs]
    for value in [*graph.initializers.values(), *outputs]:
        tensor = ops.fixed_tensor(value) if ops.is_constant(value) else None
        if tensor is not None and weights.is_large(tensor):
            yield _Weight(graph, value, tensor)


def _moved(model: ir.Model) -> list[_Weight]:
    """Return the weights of subgraphs that came from the main graph."""
    inner = (weight for graph in model.graph.subgraphs() for weight in _weights_of(graph))
    return [weight for weight in inner if weight.tensor.meta.get(_MARK)]


def _restore(model: ir.Model, moved: list[_Weight]) -> None:
    for graph, value, tensor in moved:
        outer = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)
        ops.adopt(model.graph, outer)
        replacement = (
            _reshaped(graph, outer, tensor) if tensor.dtype in ops.RESHAPE_TYPES else outer
        )
        value.replace_all_uses_with(replacement, replace_graph_outputs=True)
        constant = value.producer()
        if constant is not None:
            graph.remove(constant)
        else:
            del graph.initializers[value.name or ""]
    if moved:
        names.make_unique(model)


def _reshaped(graph: ir.Graph, outer: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    """Add a Reshape of an outer weight to its own shape, at the start of a graph."""
    shape = ir.tensor(np.array(tensor.shape.numpy(), np.int64))
    sizes = ir.node("Constant", [], {"value": shape}, name="")
    reshape = ir.node("Reshape", [outer, sizes.outputs[0]], name="")
    graph.insert_before(graph[0], [sizes, reshape])
    return reshape.outputs[0]
