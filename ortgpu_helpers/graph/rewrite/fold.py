"""The `fold` rule replaces a node of a body whose result the analysis already knows.

With `x` of shape [B, 3] outside the loop, and a float state `h` of the same shape:

    Gather(Shape(h), 1)                ->    Constant(3)
    Shape(h)                           ->    the same sizes, read from x
    If(Equal(3, 3), then, else)        ->    the nodes of `then`
    Cast(h, FLOAT)                     ->    h

Only integers and booleans become constants. Floats are left to ORT.
"""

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
    """Folds the nodes of one body, which it must be given in order.

    Nodes of one graph that have the same value share the constant that was made for the first.
    """

    def __init__(self) -> None:
        self._constants: dict[tuple[ir.Graph | None, Fact], ir.Value] = {}

    def __call__(self, analysis: Analysis, node: ir.Node) -> bool:
        """Fold a node if possible, and return whether that is worth a record."""
        if ops.op(node) == "If":
            return _inline_taken_branch(analysis, node)
        operand, output = node.inputs[0], node.outputs[0]
        if operand is None or len(node.outputs) > 1:
            return False
        if node.op_type == "Identity":
            # Its readers skip it. The node stays if a graph outputs it, so it is not counted.
            if not loop.loses_rank(analysis, output, operand):
                for reader, index in output.uses():
                    reader.replace_input_with(index, operand)
            return False
        if _changes_nothing(analysis, node):
            return loop.bypass(analysis, node)

        fact = analysis[output]
        values, dtype = fact.values, fact.dtype
        if not values or dtype is None or dtype.is_floating_point() or fact.sequence:
            return False
        if not all(isinstance(x, int) for x in values):
            return _measure_outside(analysis, node, values)
        key = (node.graph, fact)
        if key not in self._constants:
            array = np.array(values, dtype.numpy()).reshape(np.array(fact.shape, int))
            self._constants[key] = Builder.before(analysis, node).constant(array, array.dtype)
        loop.replace(analysis, output, self._constants[key])
        return True


def _changes_nothing(analysis: Analysis, node: ir.Node) -> bool:
    """Return whether a node's output is proved to equal its first input."""
    operand, output = analysis[node.inputs[0]], analysis[node.outputs[0]]
    match node.op_type:
        case "Cast" | "CastLike":
            return operand.dtype is not None and operand.dtype == output.dtype
        case "Concat":
            return len(node.inputs) == 1
        case "Expand" | "Reshape" | "Tile" if operand.shape == output.shape:
            return cannot_fail(analysis, node)
    return False


def _measure_outside(analysis: Analysis, node: ir.Node, sizes: sym.Shape) -> bool:
    """Compute a Shape, Size or SequenceLength from values outside the loop, and return whether so.

    Measuring a buffer or a list counts as reading it, which would keep it from becoming a scan
    output. The new form may use the iteration number, but nothing else that varies.
    """
    operand = node.inputs[0]
    if node.op_type not in ("Shape", "Size", "SequenceLength") or operand is None:
        return False
    loop_node = analysis.enclosing_loop(operand.graph)
    if loop_node is None:
        return False
    unknowns = {sym.of(symbol) for size in sizes for symbol in sym.symbols(size)}
    unknowns.discard(analysis.loops[loop_node].counter)
    if any(analysis.varies(unknown, ops.body(loop_node)) for unknown in unknowns):
        return False
    build = Builder.before(analysis, node)
    result = build.sizes(sizes) if node.op_type == "Shape" else build.scalar(sizes[0])
    loop.replace(analysis, node.outputs[0], result)
    return True


def _inline_taken_branch(analysis: Analysis, if_node: ir.Node) -> bool:
    """Replace an If whose condition is constant by the branch that runs, and return whether so."""
    condition, graph = analysis[if_node.inputs[0]].scalar, ops.home(if_node)
    if not isinstance(condition, int):
        return False
    then_branch, else_branch = ops.branches(if_node)
    branch = then_branch if condition else else_branch
    replacements = list(zip(if_node.outputs, branch.outputs, strict=True))
    for output, result in replacements:
        if isinstance(output.type, ir.OptionalType) or loop.loses_rank(analysis, output, result):
            return False

    nodes = list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        ops.adopt(graph, branch.initializers.pop(name))
    branch.remove(nodes)
    graph.insert_before(if_node, nodes)
    for output, result in replacements:
        loop.replace(analysis, output, result)
    ops.discard(if_node)
    return True
