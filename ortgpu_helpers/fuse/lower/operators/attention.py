"""ONNX's Attention. Its caches are appended to in place, and grouped queries share their keys."""

import math

from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, const, guard, index, where, widen
from ...refusal import invalid
from ..builder import LazyTensor
from ..call import LowerContext, Operator
from .products import contract


def _heads(call: LowerContext, x: LazyTensor, attribute: str) -> LazyTensor:
    """As [batch, heads, length, width]."""
    count = call.attribute(attribute, 0)
    if x.rank != call[0].rank or not (x.rank == 4 or (x.rank == 3 and count > 0)):
        raise invalid("its inputs need 4 axes, or 3 and the numbers of heads")
    if x.rank == 4:
        return x
    batch, length, hidden = x.shape
    width = hidden // count
    call.sizes.same(hidden, width * count, "its inputs do not divide into its heads")
    return x.view(
        (batch, count, length, width), lambda at: (at[0], at[2], at[1] * index(width) + at[3])
    )


def _masked(call: LowerContext, scores: LazyTensor) -> LazyTensor:
    """What may not be attended to is at minus infinity."""
    mask, past, lengths = call.optional(3), call.optional(4), call.optional(6)
    batch, _, queries, keys = scores.shape
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right, never = 0 if call.attribute("is_causal") else right, const(-math.inf, scores.dtype)
    if mask:
        wide = call.sizes.broadcast(scores.shape[:-1], mask.shape[:-1])
        call.sizes.same_shape(scores.shape[:-1], wide, "its mask is larger than its scores")
        call.sizes.require(keys - mask.shape[-1], 0, 2**63, "its mask is larger than its scores")
    if lengths:
        call.sizes.same_shape(lengths.shape, (batch,), "its lengths do not fit its batch")

    def element(at: Index) -> Expr:
        score, key, allowed = scores.at(at), at[3], expr.TRUE
        query = at[2] + index(past.shape[2] if past else 0)
        if lengths:
            query, allowed = at[2] + lengths.at(at[:1]) - index(queries), key < lengths.at(at[:1])
        if left >= 0:
            allowed &= query - key <= left
        if right >= 0:
            allowed &= key - query <= right
        if mask:
            row = mask.view(mask.shape[:-1], lambda lead: (*lead, key))
            inside = key < index(mask.shape[-1])
            if mask.dtype == expr.BOOL:
                allowed &= guard(inside, row.broadcast(at[:-1]))
            else:
                score += guard(inside, cast(row.broadcast(at[:-1]), score.dtype), never)
        return where(allowed, score, never)

    return call.builder.store(LazyTensor(scores.dtype, scores.shape, element))


def _attention(call: LowerContext) -> list[LazyTensor]:
    builder, sizes, q = call.builder, call.sizes, _heads(call, call[0], "q_num_heads")
    k, v = (_heads(call, call[n], "kv_num_heads") for n in (1, 2))
    if call.optional(4) or call.optional(5):
        if call.optional(6):
            raise invalid("it has both a past and nonpad_kv_seqlen")
        k, v = (call.op("Concat", call[n], x, axis=2) for n, x in ((4, k), (5, v)))
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    sizes.same_shape(k.shape, (batch, groups, keys, width), "its keys do not fit its queries")
    sizes.same_shape(v.shape[:3], k.shape[:3], "its values do not fit its keys")
    sizes.require(groups, 1, 2**63, "it has no heads")
    share = heads // groups
    sizes.same(heads, groups * share, "its heads do not divide into groups")

    def product(x: LazyTensor, labels: str, y: LazyTensor, theirs: str, last: str) -> LazyTensor:
        cut = (batch, groups, share, *x.shape[2:])
        x = x.view(cut, lambda at: (at[0], at[1] * index(share) + at[2], *at[3:]))
        made = contract(call, [(x, f"bgh{labels}"), (y, f"bg{theirs}")], f"bghq{last}")
        return made.view(
            (batch, heads, *made.shape[3:]),
            lambda at: (at[0], at[1] / index(share), at[1] % index(share), *at[2:]),
        )

    raw = product(q, "qd", k, "kd", "k")
    if (given := call.attribute("scale")) is not None:
        scale = const(given, raw.dtype)
    elif isinstance(width, int):
        scale = const(max(width, 1) ** -0.5, raw.dtype)
    else:
        scale = 1 / apply("sqrt", cast(index(width), raw.dtype))
    scaled = capped = LazyTensor(raw.dtype, raw.shape, lambda at: raw.at(at) * scale)
    if (cap := call.attribute("softcap", 0)) > 0:
        capped = LazyTensor(
            raw.dtype, raw.shape, lambda at: apply("tanh", scaled.at(at) / cap) * cap
        )
    scores, rows = _masked(call, capped), raw.shape[:3]
    top = builder.reduce("max", rows, (keys,), lambda at, key: scores.at(at + key))

    def power(at: Index) -> Expr:
        most = top.at(at[:3])
        return apply("exp", scores.at(at) - where(most.equals(-math.inf), 0, most))

    powers = builder.compute(raw.shape, power)
    total = builder.reduce("add", rows, (keys,), lambda at, key: powers.at(at + key))

    # A query that may attend to nothing gets zeros. The weights are normalised before they meet the
    # values, so that the sum stays within the values' own range.
    weights = builder.compute(
        raw.shape, lambda at: powers.at(at) / apply("max", total.at(at[:3]), 1)
    )

    def rounded(x: LazyTensor) -> LazyTensor:
        return builder.compute(x.shape, lambda at: cast(x.at(at), q.dtype))

    wide = LazyTensor(raw.dtype, v.shape, lambda at: cast(widen(v.at(at)), raw.dtype))
    y = product(weights, "qk", wide, "kd", "d")
    if call[0].rank == 3:
        size = index(v.shape[3])
        y = y.view(
            (batch, queries, heads * v.shape[3]),
            lambda at: (at[0], at[2] / size, at[1], at[2] % size),
        )
    stage = [scaled, capped, scores, weights][call.attribute("qk_matmul_output_mode", 0)]
    return [rounded(y), k, v, *map(rounded, [stage][: len(call.node.outputs) > 3])]


OPERATORS: dict[str, Operator] = {"Attention": _attention}
