"""TopK of any size.

An element's rank is the number of those that come before it. Counting that is quadratic, so a long
axis is first cut into chunks: the best k elements lie in the k chunks with the best maxima.
Where that leaves many, they go through a bitonic sorting network instead.
"""

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int
from ...ir import expr
from ...ir.expr import INT64, Buffer, Expr, Index, cast, guard, index, where
from ...ir.program import Assign, Axis, Loop, space
from ...refusal import Kind, Refusal
from ..builder import LazyTensor, ProgramBuilder, put, without_ones
from ..call import LowerContext, Operator

_CHUNK = 16
_MOST_RANKED = 2048
_INT32 = ir.DataType.INT32


def _precedes(keys: LazyTensor, places: LazyTensor, a: Index, b: Index) -> Expr:
    """Of equal keys, the one with the lower place comes first."""
    return where(places.at(a) < places.at(b), keys.at(a) >= keys.at(b), keys.at(a) > keys.at(b))


def _sorted(builder: ProgramBuilder, keys: LazyTensor, places: LazyTensor) -> LazyTensor:
    """All the places, in order. In each round, element i meets element `i ^ mask`."""
    shape, length = keys.shape, keys.shape[-1]
    stages = (builder.sizes.now(length) - 1).bit_length()
    builder.sizes.require(length, 0, 2**stages, Refusal(Kind.LONG_AXIS, "its axis is too long"))
    masks = [m for s in range(stages) for m in (2 ** (s + 1) - 1, *(2**j for j in range(s)[::-1]))]
    masks += [0] * (len(masks) % 2)
    table = Buffer(builder.name("table"), "table", _INT32, (len(masks),), tuple(masks))
    table = replace(table, holds_positions=True)
    turn = Axis.named(builder.name("t"), len(masks) // 2)
    first, second = (replace(builder.local(_INT32, shape), holds_positions=True) for _ in range(2))

    def follow(order: Buffer, at: Index) -> Index:
        return (*at[:-1], cast(order[without_ones(at, shape)], INT64))

    def kept(order: Buffer, mask: Expr, at: Index) -> Expr:
        other = at[-1] ^ cast(mask, INT64)
        other = where(other < index(length), other, at[-1])
        mine, theirs = follow(order, at), follow(order, (*at[:-1], other))
        swap = _precedes(keys, places, theirs, mine).equals(at[-1] < other)
        return cast(where(swap, theirs[-1], mine[-1]), _INT32)

    builder.fill(first, LazyTensor(_INT32, shape, lambda at: cast(at[-1], _INT32)))
    with builder.nested(turn) as block:
        for k, (old, new) in enumerate([(first, second), (second, first)]):
            mask = table[(turn.index * 2 + k,)]
            builder.fill(new, LazyTensor(_INT32, shape, partial(kept, old, mask)))
    builder.block.append(Loop(turn, index(turn.extent), expr.TRUE, tuple(block)))
    return LazyTensor(INT64, shape, lambda at: cast(places.at(follow(first, at)), INT64))


def _best(builder: ProgramBuilder, keys: LazyTensor, places: LazyTensor, k: Int) -> LazyTensor:
    """Along the last axis, the places of the k largest keys."""
    many = sym.less(_MOST_RANKED, keys.shape[-1])
    if builder.sizes.fixed(many) and builder.sizes.decide(many):
        return builder.store(_sorted(builder, keys, places).part(keys.rank - 1, 0, k))

    def precedes(at: Index, inner: Index) -> Expr:
        return cast(_precedes(keys, places, (*at[:-1], *inner), at), _INT32)

    ranks = builder.reduce("add", keys.shape, keys.shape[-1:], precedes)
    (axes, at), shape = space(keys.shape), (*keys.shape[:-1], k)
    rank, result = cast(ranks.at(at), INT64), builder.local(INT64, shape)
    place = without_ones((*at[:-1], rank), shape)
    builder.block.append(Assign(axes, result, place, cast(places.at(at), INT64), rank < index(k)))
    return LazyTensor.of(result, shape)


def _top(builder: ProgramBuilder, keys: LazyTensor, k: Int) -> LazyTensor:
    *lead, length = keys.shape
    long = sym.less(2 * _CHUNK * k, length)
    if not (builder.sizes.fixed(long) and builder.sizes.decide(long)):
        return _best(
            builder, keys, LazyTensor(_INT32, keys.shape, lambda at: cast(at[-1], _INT32)), k
        )

    def key(at: Index, place: Expr) -> Expr:
        inside = (place >= 0) & (place < index(length))
        return guard(inside, keys.at((*at[:-1], place)), expr.identity("max", keys.dtype))

    chunks = (*lead, sym.ceildiv(length, _CHUNK))
    tops = builder.reduce("max", chunks, (_CHUNK,), lambda at, i: key(at, at[-1] * _CHUNK + i[0]))
    chosen, shape = _top(builder, tops, k), (*lead, k * _CHUNK)

    def place(at: Index) -> Expr:
        return cast(chosen.at((*at[:-1], at[-1] / _CHUNK)) * _CHUNK + at[-1] % _CHUNK, _INT32)

    places = builder.store(LazyTensor(_INT32, shape, place))
    few = LazyTensor(keys.dtype, shape, lambda at: key(at, cast(places.at(at), INT64)))
    return _best(builder, builder.store(few), places, k)


def _top_k(call: LowerContext) -> list[LazyTensor]:
    x, axis, builder = call[0], call.axis(-1), call.builder
    (k,), length = ops.integers(call.node, "k", call.facts) or (), x.shape[axis]
    if not call.sizes.bounded(k):
        raise Refusal(Kind.DATA_DEPENDENT, "its k depends on the data")
    call.sizes.require(k, 0, 2**63, "its k is negative")
    call.sizes.require(length - k, 0, 2**63, "its k is larger than its axis")
    call.sizes.require(
        length, 0, 2**31 - _CHUNK, Refusal(Kind.LONG_AXIS, "its axis has 2^31 elements or more")
    )
    shape = put(x.shape, axis, k)
    if 0 in shape:
        return [LazyTensor.filled(shape, expr.const(0, dtype)) for dtype in (x.dtype, INT64)]

    def key(at: Index) -> Expr:
        value = expr.widen(x.at(put(at[:-1], axis, at[-1], drop=0)))
        value = expr.apply("order", value) if value.dtype.is_floating_point() else value
        return value if call.attribute("largest", 1) else ~value

    best = _top(builder, builder.compute((*put(x.shape, axis), length), key), k)

    def place(at: Index) -> Expr:
        return expr.clamp(best.at((*put(at, axis), at[axis])), 0, index(length - 1))

    values = builder.compute(shape, lambda at: x.at(put(at, axis, place(at))))
    return [values, LazyTensor(INT64, shape, place)]


OPERATORS: dict[str, Operator] = {"TopK": _top_k}
