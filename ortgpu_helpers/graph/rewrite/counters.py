"""Takes a loop and an index in its body, and gives the index as a function of the iteration."""

from __future__ import annotations

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)

# Positions per iteration. A counter that moves by less cannot leap from one valid index, over all
# the invalid ones, and wrap round to another valid index.
_STEP_LIMIT = 2**16


def iteration_symbol(analysis: Analysis, loop_node: ir.Node) -> sym.Symbol:
    """Return the symbol for a loop's iteration number. Its `below` bounds the trip count."""
    (symbol,) = sym.symbols(analysis.loops[loop_node].counter)
    return symbol


def without_wrapping(analysis: Analysis, loop_node: ir.Node, index: Int) -> Int:
    """Return an index as if the counter in it never wrapped, or unchanged if that is not safe.

    The analysis knows an int32 counter only as `wrap(first + step * i)`, and this gives
    `first + step * i`. Before the counter could wrap, it would leave the axis that it indexes, and
    the model would fail. So the result holds only if every iteration uses the counter as an index.
    """
    iteration = iteration_symbol(analysis, loop_node)
    wrapping = analysis.varying_residues(index, ops.body(loop_node))
    if len(wrapping) != 1:
        return index
    ((counter, exact),) = wrapping.items()
    _, dtype = analysis.residues[counter]
    step, first = sym.linear(exact, iteration) or (0, 0)
    coefficient, _ = sym.linear(index, counter) or (0, 0)
    has_small_step = isinstance(step, int) and 0 < abs(step) < _STEP_LIMIT
    if dtype not in _INDEX_TYPES or coefficient not in (1, -1) or not has_small_step:
        return index
    unwrapped = analysis.wrap(first, dtype) + step * sym.of(iteration)
    return sym.substitute(index, {counter: unwrapped})
