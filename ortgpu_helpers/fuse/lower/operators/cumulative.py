"""Lowers CumSum and CumProd, of any length, to a few parallel statements.

A short axis takes one reduction, in which each element sums all those before it. A long axis is cut
into chunks, which makes the work linear:

    totals[c]  = the sum of chunk c
    earlier[c] = the sum of totals[:c]          (the same problem, on a shorter axis)
    y[i]       = earlier[i // 32] + the sum of i's own chunk up to i

Products of floats run in order in an inner loop instead, as a later chunk could overflow by itself.
"""

from functools import partial

from .... import symbolic as sym
from ....graph import ops
from ...ir import expr
from ...ir.expr import Expr, Index, cast, guard, index, where, widen
from ...ir.program import Assign, space
from ...refusal import Kind, Refusal
from ..builder import LazyTensor, ProgramBuilder, splice, without_ones
from ..call import LowerContext, Operator

_MAX_UNCHUNKED = 256  # Elements. Up to here, quadratic work is accepted to save statements.
_CHUNK = 32  # Elements. Each result costs about this many terms.
# An axis whose length is not a plain number gets a fixed number of levels of chunks. The last level
# is quadratic, so a limit on the axis, in elements, keeps that level's work near the first's.
_SYMBOLIC_LEVELS = 2
_MAX_SYMBOLIC_LENGTH = 2**24


def _prefix_scan(
    builder: ProgramBuilder, reduce_op: str, x: LazyTensor, axis: int, lag: int, levels: int
) -> LazyTensor:
    """Return at each position i the reduction of `x` up to position `i - lag`.

    `lag` is 1 for an exclusive scan and otherwise 0. The axis is chunked at most `levels` times.
    """
    length, identity = x.shape[axis], expr.identity(reduce_op, x.dtype)

    def of_prefix(at: Index, inner: Index) -> Expr:
        return where(inner[0] + lag <= at[axis], x.at(splice(at, axis, inner[0])), identity)

    def of_chunk(at: Index, inner: Index) -> Expr:
        position = at[axis] * _CHUNK + inner[0]
        return guard(position < index(length), x.at(splice(at, axis, position)), identity)

    def of_prefix_in_chunk(at: Index, inner: Index) -> Expr:
        offset = at[axis] % _CHUNK
        position = at[axis] - offset + inner[0]
        return guard(inner[0] + lag <= offset, x.at(splice(at, axis, position)), identity)

    if levels == 0 or sym.le(length, _MAX_UNCHUNKED):
        return builder.reduce(reduce_op, x.shape, (length,), of_prefix)
    chunks = splice(x.shape, axis, sym.ceildiv(length, _CHUNK))
    totals = builder.reduce(reduce_op, chunks, (_CHUNK,), of_chunk)
    earlier = _prefix_scan(builder, reduce_op, totals, axis, lag=1, levels=levels - 1)
    within = builder.reduce(reduce_op, x.shape, (_CHUNK,), of_prefix_in_chunk)

    def element(at: Index) -> Expr:
        chunk = splice(at, axis, at[axis] / _CHUNK)
        return expr.apply(reduce_op, earlier.at(chunk), within.at(at))

    return builder.compute(x.shape, element)


def _ordered_product(builder: ProgramBuilder, x: LazyTensor, axis: int, lag: int) -> LazyTensor:
    """Return what `_prefix_scan` does for a product, but multiply from first to last."""
    result = builder.local(x.dtype, x.shape)
    other_axes = splice(x.shape, axis)

    def factor(at: Index, inner: Index) -> Expr:
        position = inner[0] - lag
        element = x.at(splice(at, axis, position, drop=0))
        return guard(position >= 0, element, expr.const(1, x.dtype))

    def write_prefix(position: Expr, total: LazyTensor) -> None:
        axes, at = space(other_axes)
        target = without_ones(splice(at, axis, position, drop=0), x.shape)
        builder.block.append(Assign(axes, result, target, total.at(at)))

    if x.size != 0:
        builder.product_in_order(other_axes, (x.shape[axis],), factor, write_prefix)
    return LazyTensor.of(result, x.shape)


def _levels(call: LowerContext, length: sym.Int) -> int:
    """Return how many times an axis of this length may be cut into chunks."""
    if isinstance(length, int):
        return length.bit_length()  # More than enough, as chunking stops at a short axis.
    is_long = sym.less(_MAX_UNCHUNKED, length)
    if call.sizes.is_invariant(is_long) and not call.sizes.branch_on(is_long):
        return 0
    too_long = Refusal(Kind.LONG_AXIS, f"its axis is longer than {_MAX_SYMBOLIC_LENGTH:,}")
    call.sizes.require(length, 0, _MAX_SYMBOLIC_LENGTH, too_long)
    return _SYMBOLIC_LEVELS


def _cumulative(reduce_op: str, call: LowerContext) -> LazyTensor:
    x, signed_axis = call[0], call[1].item.number
    if signed_axis is None:
        raise Refusal(Kind.NOT_CONSTANT, "its axis is not constant")
    axis = ops.axis(int(signed_axis), x.rank)
    length = x.shape[axis]
    lag = 1 if call.attribute("exclusive") else 0

    def in_scan_order(at: Index) -> Index:
        """Mirror an index if the scan runs backwards. This is its own inverse."""
        return splice(at, axis, index(length - 1) - at[axis]) if call.attribute("reverse") else at

    terms = LazyTensor(widen(x.element).dtype, x.shape, lambda at: widen(x.at(in_scan_order(at))))
    if reduce_op == "mul" and terms.dtype.is_floating_point():
        totals = _ordered_product(call.builder, terms, axis, lag)
    else:
        totals = _prefix_scan(call.builder, reduce_op, terms, axis, lag, _levels(call, length))
    return call.builder.compute(x.shape, lambda at: cast(totals.at(in_scan_order(at)), x.dtype))


OPERATORS: dict[str, Operator] = {
    "CumProd": partial(_cumulative, "mul"),
    "CumSum": partial(_cumulative, "add"),
}
