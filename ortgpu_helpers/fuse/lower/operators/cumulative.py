"""Running sums and products of any length, in a fixed number of parallel steps.

Each element folds those before it in its own chunk, onto the running total of the earlier chunks.
Products of floats keep their order instead, as a later chunk could overflow by itself.
"""

from functools import partial

from .... import symbolic as sym
from ....graph import ops
from ...ir import expr
from ...ir.expr import Expr, Index, cast, guard, index, where, widen
from ...ir.program import Assign, space
from ...refusal import Kind, Refusal
from ..builder import LazyTensor, ProgramBuilder, put, without_ones
from ..call import LowerContext, Operator

_SHORT, _CHUNK = 256, 32
_LONGEST = 2**24  # of an axis whose length is not a plain number, which gets two levels of chunks


def _running(
    builder: ProgramBuilder, fold: str, x: LazyTensor, axis: int, strict: int, levels: int
) -> LazyTensor:
    length, neutral = x.shape[axis], expr.identity(fold, x.dtype)

    def short(at: Index, inner: Index) -> Expr:
        return where(inner[0] + strict <= at[axis], x.at(put(at, axis, inner[0])), neutral)

    def whole(at: Index, inner: Index) -> Expr:
        place = at[axis] * _CHUNK + inner[0]
        return guard(place < index(length), x.at(put(at, axis, place)), neutral)

    def own(at: Index, inner: Index) -> Expr:
        place = at[axis] - at[axis] % _CHUNK + inner[0]
        return guard(inner[0] + strict <= at[axis] % _CHUNK, x.at(put(at, axis, place)), neutral)

    if not levels or sym.le(length, _SHORT):
        return builder.reduce(fold, x.shape, (length,), short)
    totals = builder.reduce(fold, put(x.shape, axis, sym.ceildiv(length, _CHUNK)), (_CHUNK,), whole)
    earlier = _running(builder, fold, totals, axis, 1, levels - 1)
    within = builder.reduce(fold, x.shape, (_CHUNK,), own)
    return builder.compute(
        x.shape,
        lambda at: expr.apply(fold, earlier.at(put(at, axis, at[axis] / _CHUNK)), within.at(at)),
    )


def _running_product(builder: ProgramBuilder, x: LazyTensor, axis: int, strict: int) -> LazyTensor:
    result, lanes = builder.local(x.dtype, x.shape), put(x.shape, axis)

    def factor(at: Index, inner: Index) -> Expr:
        place = inner[0] - strict
        return guard(place >= 0, x.at(put(at, axis, place, drop=0)), expr.const(1, x.dtype))

    def keep(position: Expr, total: LazyTensor) -> None:
        axes, at = space(lanes)
        place = without_ones(put(at, axis, position, drop=0), x.shape)
        builder.block.append(Assign(axes, result, place, total.at(at)))

    if x.size != 0:
        builder.product_in_order(lanes, (x.shape[axis],), factor, keep)
    return LazyTensor.of(result, x.shape)


def _levels(call: LowerContext, length: sym.Int) -> int:
    """Return how many times an axis of this length may be cut into chunks."""
    if isinstance(length, int):
        return length.bit_length()
    long = sym.less(_SHORT, length)
    if call.sizes.fixed(long) and not call.sizes.decide(long):
        return 0
    call.sizes.require(
        length, 0, _LONGEST, Refusal(Kind.LONG_AXIS, f"its axis is longer than {_LONGEST:,}")
    )
    return 2


def _cumulative(fold: str, call: LowerContext) -> LazyTensor:
    x, given = call[0], call[1].item.number
    if given is None:
        raise Refusal(Kind.NOT_CONSTANT, "its axis is not constant")
    axis = ops.axis(int(given), x.rank)
    length, strict = x.shape[axis], int(bool(call.attribute("exclusive")))

    def place(at: Index) -> Index:
        return put(at, axis, index(length - 1) - at[axis]) if call.attribute("reverse") else at

    terms = LazyTensor(widen(x.element).dtype, x.shape, lambda at: widen(x.at(place(at))))
    if fold == "mul" and terms.dtype.is_floating_point():
        total = _running_product(call.builder, terms, axis, strict)
    else:
        total = _running(call.builder, fold, terms, axis, strict, _levels(call, length))
    return call.builder.compute(x.shape, lambda at: cast(total.at(place(at)), x.dtype))


OPERATORS: dict[str, Operator] = {
    "CumProd": partial(_cumulative, "mul"),
    "CumSum": partial(_cumulative, "add"),
}
