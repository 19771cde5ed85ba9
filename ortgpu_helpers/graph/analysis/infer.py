"""The symbolic evaluator, one node at a time.

    x = Fact(ir.DataType.FLOAT, (sym.symbol("batch"), 32))      # or facts.of_tensor(weight)
    i = facts.of_values(ir.DataType.INT64, (), [sym.symbol("i", below=trips)])
    (y,) = infer(node, [x, i])                                  # None for an absent input
    y.dtype, y.shape, y.values, y.scalar, y.at(index)           # each None where unknown

Every fact is of the form "if the node succeeds, then...": sizes that must agree are not compared,
and indices are taken to be in range. Declared shapes are never read. A size that depends on the
data, or on a value that was not given, is a new symbol from `fresh`. Elements are never invented.

An integer keeps its value only where `overflow.fits` says that its type holds it. With `assume`, it
keeps it anyway, and `assume(x, lo, hi)` is told what the caller has to check. With `wrap`, it is
whatever `wrap(x, dtype)` calls it.

`infer` knows nothing of If, Loop and Scan: `analysis.Analysis` walks whole graphs. `ops` reads
arguments across opsets, and `slice_ranges` gives a Slice's ranges after clamping.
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
from .site import Assume, InferContext, Rule, Wrap

__all__ = ["RULES", "infer", "slice_ranges"]

RULES = {**infer_layout.RULES, **infer_math.RULES}

_SEQUENCES = ("SequenceConstruct", "SequenceInsert", "SplitToSequence")


def infer(
    node: ir.Node,
    inputs: Sequence[Fact | None],
    *,
    fresh: Callable[[], Int] = sym.fresh,
    assume: Assume | None = None,
    wrap: Wrap | None = None,
    rule: Rule | None = None,
) -> list[Fact]:
    """A fact for each of the node's outputs; empty facts for an operator that has no rule."""
    rule = rule or RULES.get(ops.op(node))
    if rule is None:
        return [Fact() for _ in node.outputs]
    site = InferContext(node, inputs, fresh, assume, wrap)
    try:
        result = rule(site)
    except (ops.Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        # Too little is known, or the node is malformed and the runtime will say so.
        blank = Fact(site.dtype, sequence=node.op_type in _SEQUENCES)
        result = [blank] * (len(node.outputs) if node.op_type == "Split" else 1)
    found = [result] if isinstance(result, Fact) else result
    return [found[k] if k < len(found) else Fact() for k in range(len(node.outputs))]
