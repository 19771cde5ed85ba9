"""Lowers TopK, of any size, to parallel statements.

Each value becomes an integer *key*, such that the wanted values have the largest keys. Each key
keeps its *position* on the original axis, which breaks ties. There are three methods:

- Ranking counts, for each key, the keys that come before it. That is quadratic.
- Chunking first shortens a long axis: the best k keys lie in the k chunks with the best maxima.
- A bitonic sorting network takes over where too many keys are left to rank.
"""

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int
from ...ir import expr
from ...ir.expr import INT64, Buffer, Expr, Index, cast, guard, index, where
from ...ir.program import Assign, Loop, space
from ...refusal import Kind, Refusal
from ..builder import LazyTensor, ProgramBuilder, splice, without_ones
from ..call import LowerContext, Operator

_CHUNK = 16  # Keys. A level of chunking shortens the axis this much, and leaves 16 * k to rank.
_MAX_RANKED = 2048  # Keys. Ranking more takes over 4 million comparisons for each row.
_MAX_LENGTH = 2**31 - _CHUNK  # Keys. Positions are int32, and the last chunk may pass the end.
_INT32 = ir.DataType.INT32


def _precedes(keys: LazyTensor, positions: LazyTensor, a: Index, b: Index) -> Expr:
    """Return whether the key at `a` comes before that at `b`. A tie goes to the lower position."""
    is_lower = positions.at(a) < positions.at(b)
    return where(is_lower, keys.at(a) >= keys.at(b), keys.at(a) > keys.at(b))


def _bitonic_masks(stages: int) -> list[int]:
    """Return a mask for each round of a network that sorts up to `2**stages` elements.

    In a round, element i is compared with element `i ^ mask`, and the lower index gets the winner.
    """
    masks = []
    for stage in range(stages):
        masks.append(2 ** (stage + 1) - 1)
        masks += [2**bit for bit in reversed(range(stage))]
    if len(masks) % 2:
        masks.append(0)  # Rounds run in pairs. With this mask, each element stays where it is.
    return masks


def _sort(builder: ProgramBuilder, keys: LazyTensor, positions: LazyTensor) -> LazyTensor:
    """Return all the positions along the last axis, best first.

    The keys stay in place. The rounds permute indices into them, to and fro between two buffers.
    """
    shape, length = keys.shape, keys.shape[-1]
    stages = (builder.sizes.concrete(length) - 1).bit_length()
    builder.sizes.require(length, 0, 2**stages, Refusal(Kind.LONG_AXIS, "its axis is too long"))
    masks = tuple(_bitonic_masks(stages))
    table = Buffer(
        builder.name("table"), "table", _INT32, (len(masks),), masks, holds_positions=True
    )
    pair = builder.counter(len(masks) // 2)
    front = replace(builder.local(_INT32, shape), holds_positions=True)
    back = replace(builder.local(_INT32, shape), holds_positions=True)

    def key_index(order: Buffer, at: Index) -> Index:
        return (*at[:-1], cast(order[without_ones(at, shape)], INT64))

    def after_round(order: Buffer, mask: Expr, at: Index) -> Expr:
        partner = at[-1] ^ cast(mask, INT64)
        partner = where(partner < index(length), partner, at[-1])
        here, there = key_index(order, at), key_index(order, (*at[:-1], partner))
        swaps = _precedes(keys, positions, there, here).equals(at[-1] < partner)
        return cast(where(swaps, there[-1], here[-1]), _INT32)

    builder.fill(front, _own_positions(keys))
    with builder.nested(pair) as block:
        for parity, (source, target) in enumerate([(front, back), (back, front)]):
            mask = table[(pair.index * 2 + parity,)]
            builder.fill(target, LazyTensor(_INT32, shape, partial(after_round, source, mask)))
    builder.block.append(Loop(pair, index(pair.extent), expr.TRUE, tuple(block)))
    return LazyTensor(INT64, shape, lambda at: cast(positions.at(key_index(front, at)), INT64))


def _own_positions(keys: LazyTensor) -> LazyTensor:
    return LazyTensor(_INT32, keys.shape, lambda at: cast(at[-1], _INT32))


def _select(builder: ProgramBuilder, keys: LazyTensor, positions: LazyTensor, k: Int) -> LazyTensor:
    """Return the positions of the k largest keys along the last axis, by ranking or by sorting."""
    if builder.sizes.holds_throughout(sym.less(_MAX_RANKED, keys.shape[-1])):
        return builder.store(_sort(builder, keys, positions).sliced(keys.rank - 1, 0, k))

    def comes_before(at: Index, other: Index) -> Expr:
        return cast(_precedes(keys, positions, (*at[:-1], *other), at), _INT32)

    ranks = builder.reduce("add", keys.shape, keys.shape[-1:], comes_before)
    shape = (*keys.shape[:-1], k)
    result = builder.local(INT64, shape)
    # Each key whose rank is below k writes its position to that rank.
    axes, at = space(keys.shape)
    rank = cast(ranks.at(at), INT64)
    target = without_ones((*at[:-1], rank), shape)
    position = cast(positions.at(at), INT64)
    builder.block.append(Assign(axes, result, target, position, rank < index(k)))
    return LazyTensor.of(result, shape)


def _top_positions(builder: ProgramBuilder, keys: LazyTensor, k: Int) -> LazyTensor:
    """Return the positions of the k largest keys along the last axis.

    The axis is chunked first if that at least halves the keys that are left.
    """
    *rows, length = keys.shape
    if not builder.sizes.holds_throughout(sym.less(2 * _CHUNK * k, length)):
        return _select(builder, keys, _own_positions(keys), k)

    def key_at(at: Index, position: Expr) -> Expr:
        inside = (position >= 0) & (position < index(length))
        return guard(inside, keys.at((*at[:-1], position)), expr.identity("max", keys.dtype))

    chunks = (*rows, sym.ceildiv(length, _CHUNK))
    maxima = builder.reduce(
        "max", chunks, (_CHUNK,), lambda at, inner: key_at(at, at[-1] * _CHUNK + inner[0])
    )
    best_chunks = _top_positions(builder, maxima, k)

    def position_of(at: Index) -> Expr:
        chunk = best_chunks.at((*at[:-1], at[-1] / _CHUNK))
        return cast(chunk * _CHUNK + at[-1] % _CHUNK, _INT32)

    shape = (*rows, k * _CHUNK)
    positions = builder.store(LazyTensor(_INT32, shape, position_of))
    candidates = LazyTensor(keys.dtype, shape, lambda at: key_at(at, cast(positions.at(at), INT64)))
    return _select(builder, builder.store(candidates), positions, k)


def _top_k(call: LowerContext) -> list[LazyTensor]:
    x, axis, builder, sizes = call[0], call.axis(-1), call.builder, call.sizes
    (k,) = ops.integers(call.node, "k", call.facts) or ()
    length = x.shape[axis]
    if not sizes.is_computable(k):
        raise Refusal(Kind.DATA_DEPENDENT, "its k depends on the data")
    sizes.require_at_least(k, 0, "its k is negative")
    sizes.require_at_least(length - k, 0, "its k is larger than its axis")
    too_long = Refusal(Kind.LONG_AXIS, "its axis has 2^31 elements or more")
    sizes.require(length, 0, _MAX_LENGTH, too_long)
    shape = splice(x.shape, axis, k)
    if 0 in shape:
        return [LazyTensor.filled(shape, expr.const(0, dtype)) for dtype in (x.dtype, INT64)]

    def key(at: Index) -> Expr:
        """Return the key for an index that has the axis last."""
        value = expr.widen(x.at(splice(at[:-1], axis, at[-1], drop=0)))
        if value.dtype.is_floating_point():
            value = expr.apply("order", value)
        return value if call.attribute("largest", 1) else ~value

    keys = builder.compute((*splice(x.shape, axis), length), key)
    best = _top_positions(builder, keys, k)

    def position(at: Index) -> Expr:
        """Return a result's position. The clamp changes none, but proves the load in range."""
        return expr.clamp(best.at((*splice(at, axis), at[axis])), 0, index(length - 1))

    values = builder.compute(shape, lambda at: x.at(splice(at, axis, position(at))))
    return [values, LazyTensor(INT64, shape, position)]


OPERATORS: dict[str, Operator] = {"TopK": _top_k}
