"""Shape arithmetic, Ifs that it decides, and nodes that change nothing."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..analysis.safety import cannot_fail
from ..edit import loop
from ..edit.build import Builder
from ..facts import Fact


class Folder:
    """For one walk over a body, in order. Nodes of one value share one constant."""

    def __init__(self) -> None:
        self._constants: dict[tuple[ir.Graph | None, Fact], ir.Value] = {}

    def __call__(self, analysis: Analysis, node: ir.Node) -> bool:
        if ops.op(node) == "If":
            return _inline_decided(analysis, node)
        operand, output = node.inputs[0], node.outputs[0]
        if operand is None or len(node.outputs) > 1:
            return False
        if node.op_type == "Identity":
            for user, index in () if loop.loses_rank(analysis, output, operand) else output.uses():
                user.replace_input_with(index, operand)
            return False
        if _changes_nothing(analysis, node):
            return loop.bypass(analysis, node)
        fact = analysis[output]
        values, dtype = fact.values, fact.dtype
        if not values or dtype is None or dtype.is_floating_point() or fact.sequence:
            return False
        if not all(isinstance(x, int) for x in values):
            return _measure_outside(analysis, node, values)
        if (node.graph, fact) not in self._constants:
            array = np.array(values, dtype.numpy()).reshape(np.array(fact.shape, int))
            made = Builder.before(analysis, node).constant(array, array.dtype)
            self._constants[node.graph, fact] = made
        loop.replace(analysis, output, self._constants[node.graph, fact])
        return True


def _changes_nothing(analysis: Analysis, node: ir.Node) -> bool:
    before, after = analysis[node.inputs[0]], analysis[node.outputs[0]]
    match node.op_type:
        case "Cast" | "CastLike":
            return before.dtype is not None and before.dtype == after.dtype
        case "Concat":
            return len(node.inputs) == 1
        case "Expand" | "Reshape" | "Tile" if before.shape == after.shape:
            return cannot_fail(analysis, node)
    return False


def _measure_outside(analysis: Analysis, node: ir.Node, values: sym.Shape) -> bool:
    """Measuring a value of the body would keep it alive: a buffer, a list, a slice of either."""
    home = analysis.loop_round(node.inputs[0].graph if node.inputs[0] else None)
    if node.op_type not in ("Shape", "Size", "SequenceLength") or home is None:
        return False
    unknowns = {sym.of(s) for x in values for s in sym.symbols(x)} - {analysis.loops[home].counter}
    if any(analysis.varies(x, ops.body(home)) for x in unknowns):
        return False
    build = Builder.before(analysis, node)
    sizes = build.sizes(values) if node.op_type == "Shape" else build.scalar(values[0])
    loop.replace(analysis, node.outputs[0], sizes)
    return True


def _inline_decided(analysis: Analysis, node: ir.Node) -> bool:
    condition, graph = analysis[node.inputs[0]].scalar, ops.home(node)
    if not isinstance(condition, int):
        return False
    taken = ops.branches(node)[not condition]
    pairs, inner = list(zip(node.outputs, taken.outputs, strict=True)), list(taken)
    if any(
        isinstance(x.type, ir.OptionalType) or loop.loses_rank(analysis, x, y) for x, y in pairs
    ):
        return False
    taken.outputs.clear()
    for name in list(taken.initializers):
        ops.adopt(graph, taken.initializers.pop(name))
    taken.remove(inner)
    graph.insert_before(node, inner)
    for output, result in pairs:
        loop.replace(analysis, output, result)
    ops.discard(node)
    return True
