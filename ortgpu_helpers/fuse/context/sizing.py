"""The shapes that each fused node would be given, from a model's inputs, without running it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts, ops
from ...graph.analysis import Analysis
from ...graph.facts import Fact
from .. import loop
from ..ir.program import NotFusable
from ..ir.shapes import TYPICAL, Shapes, typical, value
from . import stored


class Sized(NamedTuple):
    shapes: Shapes
    sure: bool
    """Else a size depends on the data, and a usual one stands for it."""


class _Sizing(Analysis):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports)
        self.found: dict[str, Sized] = {}
        self._guessed = False

    def evaluate_node(self, node: ir.Node) -> None:
        given = [self[x] for x in node.inputs]
        if stored.is_ours(node):
            self._fused(node, given)
        elif ops.op(node) == "Unique" and given[0].shape in ((), (1,)):  # as of a trip count
            count = given[0].scalar
            self._guessed |= not isinstance(count, int)
            known = [count if isinstance(count, int) else TYPICAL]
            self.facts[node.outputs[0]] = facts.of_values(given[0].dtype, (1,), known)
        else:
            super().evaluate_node(node)

    def _fused(self, node: ir.Node, given: list[Fact]) -> None:
        if any(fact.shape is None for fact in given):
            return
        sizes = [fact.shape or () for fact in given]
        shapes = [tuple(max(typical(n), 0) for n in shape) for shape in sizes]
        self._guessed |= any(sym.symbols(n) for shape in sizes for n in shape)
        self.found[stored.name_of(node)] = Sized(shapes, not self._guessed)
        try:
            lowered, known = loop.parse(stored.read_node(node, None).loop).for_shapes(shapes)
        except NotFusable:
            return
        whole, steps = lowered.program, lowered.likely_steps(known)
        values = lowered.for_span(known, 0, steps, steps)
        for out, buffer in zip(node.outputs, whole.outputs, strict=True):
            shape = [value(n, values) for n in buffer.shape]
            shape[: buffer in whole.stacked] = [steps] * (buffer in whole.stacked)
            self.facts[out] = Fact(buffer.dtype, tuple(shape))


def input_shapes(model: ir.Model, feeds: Mapping[str, Any]) -> dict[str, Sized]:
    """By node name. One is left out if the rank of an input cannot be told."""
    sizing, given = _Sizing(model), []
    for x in model.graph.inputs:
        array = feeds.get(x.name or "")
        given.append(
            facts.of_tensor(ir.Tensor(array)) if isinstance(array, np.ndarray) else sizing[x]
        )
    sizing.run(model.graph, given)
    return sizing.found
