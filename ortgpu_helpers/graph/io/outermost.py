"""Takes weights back to the main graph, after the repairs have moved them near their readers.

ORT treats a subgraph's weights worse. It does not read them through a link, as in a Hugging Face
cache, and it keeps a second copy of embedded ones. A Reshape to the same shape takes the weight's
place. ORT folds that into a constant, which it still packs.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .. import ops
from ..edit import names
from . import weights

_MARK = "outermost"


def mark(model: ir.Model) -> None:
    """Note which weights the main graph has."""
    for tensor in weights.tensors_of(model.graph):
        tensor.meta[_MARK] = True


def restore(model: ir.Model, kind: type = object) -> None:
    """Move each large, marked weight of this kind out of any subgraph that now has it."""
    moved = [
        (graph, value, tensor)
        for graph in model.graph.subgraphs()
        for value in (*graph.initializers.values(), *(x for node in graph for x in node.outputs))
        if ops.is_constant(value) and (tensor := ops.fixed_tensor(value)) is not None
        if isinstance(tensor, kind) and tensor.meta.get(_MARK)
        if weights.is_large(tensor) and tensor.dtype in ops.RESHAPED
    ]
    for graph, value, tensor in moved:
        outer = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)
        ops.adopt(model.graph, outer)
        shape = ir.tensor(np.array(tensor.shape.numpy(), np.int64))
        sizes = ir.node("Constant", [], {"value": shape}, name="")
        stand_in = ir.node("Reshape", [outer, sizes.outputs[0]], name="")
        graph.insert_before(graph[0], [sizes, stand_in])
        value.replace_all_uses_with(stand_in.outputs[0], replace_graph_outputs=True)
        if (constant := value.producer()) is not None:
            graph.remove(constant)
        else:
            del graph.initializers[value.name or ""]
    if moved:
        names.make_unique(model)
