"""The `bernoulli` repair makes Bernoulli give 1 with probability p, as ONNX specifies.

ORT has no kernel for it, and runs ONNX's function, whose comparison is the wrong way round.

    y = Bernoulli(p)    ->    y = Cast(Less(RandomUniformLike(p), p))
"""

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder
from ..records import Rewrite, note


def expand(model: ir.Model, nodes: list[ir.Node]) -> Iterator[Rewrite]:
    """Replace each Bernoulli among these nodes."""
    draws = [node for node in nodes if ops.op(node) == "Bernoulli" and node.inputs[0] is not None]
    if not draws:
        return
    analysis = Analysis.of(model)
    for node in draws:
        result = _draw(Builder.before(analysis, node), node)
        owner = analysis.enclosing_loop(node.graph) or node
        yield note(owner, "bernoulli", "made Bernoulli give 1 with probability p, and not 1 - p")
        ir.convenience.replace_nodes_and_values(
            ops.home(node), node, [node], [], node.outputs, [result]
        )


def _draw(build: Builder, node: ir.Node) -> ir.Value:
    """Return a Bernoulli node's result, drawn with the node's seed if it has one."""
    operand = node.inputs[0]
    operand_type = build.analysis[operand].dtype
    # A float16 draw would round up to 1, and is too coarse for a small p.
    precision = ir.DataType.DOUBLE if operand_type == ir.DataType.DOUBLE else ir.DataType.FLOAT
    probability = build.op("Cast", operand, to=int(precision))
    seed = {"seed": node.attributes["seed"]} if "seed" in node.attributes else {}
    is_one = build.op("Less", build.op("RandomUniformLike", probability, **seed), probability)
    result_type = ops.attribute(node, "dtype", operand_type)
    if result_type is None:
        return build.op("CastLike", is_one, operand)
    return build.op("Cast", is_one, to=int(result_type))
