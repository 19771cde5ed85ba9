"""Lowers ONNX's Attention to two products with a softmax between them.

    scores  = mask(softcap(Q @ K^T * scale))     [batch, heads, queries, keys]
    weights = softmax(scores)
    Y       = weights @ V

The past keys and values are extended by Concat, which appends to a growing state in place. With
grouped queries, the heads of one group read the same keys, which are never repeated.
"""

import math

from onnx_ir import DataType

from ....symbolic import Int
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, const, guard, index, where, widen
from ...refusal import invalid
from ..builder import LazyTensor, ProgramBuilder
from ..call import LowerContext, Operator
from .products import contract

_QUERIES, _KEYS, _VALUES, _MASK, _PAST_KEYS, _PAST_VALUES, _KEY_COUNTS = range(7)  # The inputs.


def _split_heads(call: LowerContext, position: int, count_attribute: str) -> LazyTensor:
    """Return an input as [batch, heads, length, width]. With 3 axes, it has its heads last."""
    x, heads = call[position], call.attribute(count_attribute, 0)
    if x.rank != call[_QUERIES].rank or not (x.rank == 4 or (x.rank == 3 and heads > 0)):
        raise invalid("its inputs need 4 axes, or 3 and the numbers of heads")
    if x.rank == 4:
        return x
    batch, length, hidden = x.shape
    width = hidden // heads
    call.sizes.unify(hidden, width * heads, "its inputs do not divide into its heads")
    return x.view(
        (batch, heads, length, width), lambda at: (at[0], at[2], at[1] * index(width) + at[3])
    )


def _merge_heads(x: LazyTensor) -> LazyTensor:
    """Return [batch, heads, length, width] as [batch, length, heads * width]."""
    batch, heads, length, width = x.shape
    return x.view(
        (batch, length, heads * width),
        lambda at: (at[0], at[2] / index(width), at[1], at[2] % index(width)),
    )


def _keys_and_values(call: LowerContext) -> tuple[LazyTensor, LazyTensor]:
    """Return the keys and the values, each after its past if there is one."""
    keys = _split_heads(call, _KEYS, "kv_num_heads")
    values = _split_heads(call, _VALUES, "kv_num_heads")
    if call.optional(_PAST_KEYS) or call.optional(_PAST_VALUES):
        if call.optional(_KEY_COUNTS):
            raise invalid("it has both a past and nonpad_kv_seqlen")
        keys = call.op("Concat", call[_PAST_KEYS], keys, axis=2)
        values = call.op("Concat", call[_PAST_VALUES], values, axis=2)
    return keys, values


def _grouped_product(
    call: LowerContext, x: LazyTensor, shared: LazyTensor, labels: tuple[str, str, str]
) -> LazyTensor:
    """Multiply each head of `x` by the head of `shared` that its group uses.

    `labels` are the Einsum labels for the last two axes of `x`, of `shared` and of the result.
    """
    batch, heads = x.shape[:2]
    groups = shared.shape[1]
    per_group = heads // groups
    by_group = x.view(
        (batch, groups, per_group, *x.shape[2:]),
        lambda at: (at[0], at[1] * index(per_group) + at[2], *at[3:]),
    )
    left, right, result = labels
    product = contract(call, [(by_group, f"bgh{left}"), (shared, f"bg{right}")], f"bgh{result}")
    return product.view(
        (batch, heads, *product.shape[3:]),
        lambda at: (at[0], at[1] / index(per_group), at[1] % index(per_group), *at[2:]),
    )


def _scale(call: LowerContext, width: Int, dtype: DataType) -> Expr:
    """Return the factor on the scores, which by default is 1 / sqrt(width)."""
    scale = call.attribute("scale")
    if scale is not None:
        return const(scale, dtype)
    if isinstance(width, int):
        return const(max(width, 1) ** -0.5, dtype)
    return 1 / apply("sqrt", cast(index(width), dtype))


def _softcapped(call: LowerContext, scores: LazyTensor) -> LazyTensor:
    cap = call.attribute("softcap", 0)
    if cap > 0:
        return LazyTensor(
            scores.dtype, scores.shape, lambda at: apply("tanh", scores.at(at) / cap) * cap
        )
    return scores


def _masked(call: LowerContext, scores: LazyTensor) -> LazyTensor:
    """Store the scores, with minus infinity wherever a query may not attend to a key."""
    mask, past, key_counts = map(call.optional, (_MASK, _PAST_KEYS, _KEY_COUNTS))
    batch, _, query_count, key_count = scores.shape
    reach_back = call.attribute("left_window_size", -1)  # In positions. -1 is no limit.
    reach_ahead = 0 if call.attribute("is_causal") else call.attribute("right_window_size", -1)
    excluded = const(-math.inf, scores.dtype)
    if mask:
        too_large = "its mask is larger than its scores"
        rows = call.sizes.broadcast(scores.shape[:-1], mask.shape[:-1])
        call.sizes.unify_shapes(scores.shape[:-1], rows, too_large)
        call.sizes.require_at_least(key_count - mask.shape[-1], 0, too_large)
    if key_counts:
        call.sizes.unify_shapes(key_counts.shape, (batch,), "its lengths do not fit its batch")

    def element(at: Index) -> Expr:
        score, key, allowed = scores.at(at), at[3], expr.TRUE
        # `query` is the query's position among the keys.
        if key_counts:
            count = key_counts.at(at[:1])
            query = at[2] + count - index(query_count)
            allowed = key < count
        else:
            query = at[2] + index(past.shape[2] if past else 0)
        if reach_back >= 0:
            allowed &= query - key <= reach_back
        if reach_ahead >= 0:
            allowed &= key - query <= reach_ahead
        if mask:
            # A mask may be shorter than the keys, and then excludes those past its end.
            in_mask = key < index(mask.shape[-1])
            entry = mask.view(mask.shape[:-1], lambda row: (*row, key)).broadcast(at[:-1])
            if mask.dtype == expr.BOOL:
                allowed &= guard(in_mask, entry)
            else:
                score += guard(in_mask, cast(entry, score.dtype), excluded)
        return where(allowed, score, excluded)

    return call.builder.store(LazyTensor(scores.dtype, scores.shape, element))


def _softmax(builder: ProgramBuilder, scores: LazyTensor) -> LazyTensor:
    """Return the softmax along the keys. A query that may attend to nothing gets zeros."""
    rows, keys = scores.shape[:3], scores.shape[3:]
    maxima = builder.reduce("max", rows, keys, lambda row, key: scores.at(row + key))

    def power(at: Index) -> Expr:
        maximum = maxima.at(at[:3])
        return apply("exp", scores.at(at) - where(maximum.equals(-math.inf), 0, maximum))

    powers = builder.compute(scores.shape, power)
    totals = builder.reduce("add", rows, keys, lambda row, key: powers.at(row + key))
    # A total is 0 if every key is excluded, and otherwise at least 1.
    return builder.compute(
        scores.shape, lambda at: powers.at(at) / apply("max", totals.at(at[:3]), 1)
    )


def _attention(call: LowerContext) -> list[LazyTensor]:
    builder, sizes = call.builder, call.sizes
    queries = _split_heads(call, _QUERIES, "q_num_heads")
    keys, values = _keys_and_values(call)
    batch, heads, _, width = queries.shape
    _, groups, length, _ = keys.shape
    expected = (batch, groups, length, width)
    sizes.unify_shapes(keys.shape, expected, "its keys do not fit its queries")
    sizes.unify_shapes(values.shape[:3], keys.shape[:3], "its values do not fit its keys")
    sizes.require_at_least(groups, 1, "it has no heads")
    sizes.unify(heads, groups * (heads // groups), "its heads do not divide into groups")

    dots = _grouped_product(call, queries, keys, ("qd", "kd", "qk"))
    scale = _scale(call, width, dots.dtype)
    scaled = LazyTensor(dots.dtype, dots.shape, lambda at: dots.at(at) * scale)
    capped = _softcapped(call, scaled)
    masked = _masked(call, capped)
    # The weights are normalised before they meet the values, so that the sum stays within the
    # values' own range.
    weights = _softmax(builder, masked)
    widened = LazyTensor(
        dots.dtype, values.shape, lambda at: cast(widen(values.at(at)), dots.dtype)
    )
    y = _grouped_product(call, weights, widened, ("qk", "kd", "qd"))
    if call[_QUERIES].rank == 3:
        y = _merge_heads(y)

    def rounded(x: LazyTensor) -> LazyTensor:
        return builder.compute(x.shape, lambda at: cast(x.at(at), queries.dtype))

    stage = [scaled, capped, masked, weights][call.attribute("qk_matmul_output_mode", 0)]
    results = [rounded(y), keys, values]
    if len(call.node.outputs) > len(results):
        results.append(rounded(stage))
    return results


OPERATORS: dict[str, Operator] = {"Attention": _attention}
