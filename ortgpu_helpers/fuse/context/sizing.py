"""Predicts the shapes that each fused node would be given, without running the model.

`input_shapes` takes a model whose loops are wrapped, and the arrays that it would be fed. It gives
the input shapes of each fused node. The `explain` command plans kernels from them.
"""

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
    """The predicted input shapes of one fused node."""

    shapes: Shapes
    is_exact: bool
    """Whether they are exact. If not, some size depends on the data and a typical one was used."""


class _SizingAnalysis(Analysis):
    """An analysis that also infers shapes through fused nodes, and records their inputs' shapes."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports)
        self.predictions: dict[str, Sized] = {}
        self._has_guessed = False

    def evaluate_node(self, node: ir.Node) -> None:
        inputs = [self[operand] for operand in node.inputs]
        if stored.is_ours(node):
            self._evaluate_fused(node, inputs)
        elif ops.op(node) == "Unique" and inputs[0].shape in ((), (1,)):
            self._evaluate_trip_count(node, inputs[0])
        else:
            super().evaluate_node(node)

    def _evaluate_trip_count(self, node: ir.Node, fact: Fact) -> None:
        """Follow a single number through the Unique that `extract` applies to a trip count."""
        count = fact.scalar
        if not isinstance(count, int):
            count = TYPICAL
            self._has_guessed = True
        self.facts[node.outputs[0]] = facts.of_values(fact.dtype, (1,), [count])

    def _evaluate_fused(self, node: ir.Node, inputs: list[Fact]) -> None:
        """Record a fused node's input shapes, and lower its loop to find its output shapes."""
        symbolic_shapes = [fact.shape for fact in inputs if fact.shape is not None]
        if len(symbolic_shapes) < len(inputs):
            return
        if any(sym.symbols(size) for shape in symbolic_shapes for size in shape):
            self._has_guessed = True
        shapes = [tuple(max(typical(size), 0) for size in shape) for shape in symbolic_shapes]
        self.predictions[stored.name_of(node)] = Sized(shapes, not self._has_guessed)
        try:
            lowered, sizes = loop.parse(stored.read_node(node, None).loop).for_shapes(shapes)
        except NotFusable:
            return
        steps = lowered.likely_steps(sizes)
        values = lowered.for_span(sizes, 0, steps, steps)
        for output, buffer in zip(node.outputs, lowered.program.outputs, strict=True):
            shape = [value(size, values) for size in buffer.shape]
            if buffer in lowered.program.stacked:
                shape = [steps, *shape[1:]]
            self.facts[output] = Fact(buffer.dtype, tuple(shape))


def input_shapes(model: ir.Model, feeds: Mapping[str, Any]) -> dict[str, Sized]:
    """Return each fused node's input shapes, by its name. One with an unknown rank is left out."""
    analysis = _SizingAnalysis(model)
    inputs = []
    for model_input in model.graph.inputs:
        array = feeds.get(model_input.name or "")
        if isinstance(array, np.ndarray):
            inputs.append(facts.of_tensor(ir.Tensor(array)))
        else:
            inputs.append(analysis[model_input])
    analysis.run(model.graph, inputs)
    return analysis.predictions
