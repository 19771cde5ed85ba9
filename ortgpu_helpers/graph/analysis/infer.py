"""Takes one node with the facts of its inputs, and gives the facts of its outputs.

    x = Fact(ir.DataType.FLOAT, (sym.symbol("batch"), 32))      # or facts.of_tensor(weight)
    i = facts.of_values(ir.DataType.INT64, (), [sym.symbol("i", below=trips)])
    (y,) = infer(node, [x, i])                                  # None for an absent input
    y.dtype, y.shape, y.values, y.scalar, y.at(index)           # each None where unknown

Every fact holds on the condition that the node succeeds. So sizes that must agree are not compared,
and indices are taken to be in range. Declared shapes are never read. A size that cannot be inferred
becomes a new symbol, and an element that cannot be inferred stays None.

To support another operator, add a rule to `infer_layout` or `infer_math`, or to `infer_layers` if
it only gives a shape. If, Loop and Scan have their rules in `control`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..facts import Fact
from . import infer_layout, infer_math
from .infer_layout import slice_ranges
from .site import RULE_FAILURES, Assume, InferContext, Rule, Wrap

__all__ = ["RULES", "infer", "slice_ranges"]

RULES = {**infer_layout.RULES, **infer_math.RULES}

_GIVING_SEQUENCES = ("SequenceConstruct", "SequenceInsert", "SplitToSequence")


def infer(
    node: ir.Node,
    inputs: Sequence[Fact | None],
    *,
    fresh: Callable[[], Int] = sym.fresh,
    assume: Assume | None = None,
    wrap: Wrap | None = None,
    rule: Rule | None = None,
) -> list[Fact]:
    """Return a fact for each output of the node. They are empty if its operator has no rule.

    `fresh` makes the new symbols, and `rule` overrides the operator's entry in `RULES`.

    An integer element that may overflow its type is dropped, unless one of two callbacks is given.
    With `assume`, it keeps its exact value, and `assume(x, lo, hi)` tells the caller what to check.
    With `wrap`, it becomes the expression that `wrap(x, dtype)` returns.
    """
    rule = rule or RULES.get(ops.op(node))
    if rule is None:
        return [Fact() for _ in node.outputs]
    site = InferContext(node, inputs, fresh, assume, wrap)
    try:
        result = rule(site)
    except RULE_FAILURES:  # If the node is malformed, the runtime will say so.
        type_only = Fact(site.dtype, sequence=node.op_type in _GIVING_SEQUENCES)
        result = [type_only] * len(node.outputs) if node.op_type == "Split" else type_only
    results = [result] if isinstance(result, Fact) else result
    return [results[k] if k < len(results) else Fact() for k in range(len(node.outputs))]
