"""Makes Bernoulli give 1 with probability p, as ONNX specifies.

ORT has no kernel for it, and runs ONNX's function, whose comparison is the wrong way round.

    y = Bernoulli(p)   becomes   y = Cast(Less(RandomUniformLike(p), p))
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
        given, builder = node.inputs[0], Builder.before(analysis, node)
        # A float16 draw would round up to 1, and is too coarse for a small p.
        precision = (
            ir.DataType.DOUBLE if analysis[given].dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        )
        chance = builder.op("Cast", given, to=int(precision))
        seed = {"seed": node.attributes["seed"]} if "seed" in node.attributes else {}
        hit = builder.op("Less", builder.op("RandomUniformLike", chance, **seed), chance)
        if (dtype := ops.attribute(node, "dtype", analysis[given].dtype)) is None:
            result = builder.op("CastLike", hit, given)
        else:
            result = builder.op("Cast", hit, to=int(dtype))
        owner = analysis.loop_round(node.graph) or node
        yield note(owner, "bernoulli", "made Bernoulli give 1 with probability p, and not 1 - p")
        ir.convenience.replace_nodes_and_values(
            ops.home(node), node, [node], [], node.outputs, [result]
        )
