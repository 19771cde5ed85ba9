"""Lowers the operators that draw random numbers.

A draw is a hash of the run's seed, the node, the counters of the loops round it, and the element's
position. So it needs no state, and is the same whichever thread or launch computes it.
"""

import hashlib
import math
from collections.abc import Callable

from onnx_ir import DataType

from ....symbolic import Shape
from ...ir import expr
from ...ir.expr import DOUBLE, FLOAT, Expr, Index, apply, cast, const, index, where, widen
from ...ir.shapes import SEED
from ...refusal import Kind, Refusal, invalid
from ..builder import Element, LazyTensor, supported
from ..call import LowerContext, Operator

_UINT64 = DataType.UINT64
# The shifts and the factors of SplitMix64's output function.
_MIXING_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_SIGNIFICANT_BITS = {FLOAT: 24, DOUBLE: 53}


def _odd_constant(label: str) -> int:
    """Return an arbitrary 64-bit number for a label. Multiplying by an odd one loses no bits."""
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little") | 1


def _random_bits(call: LowerContext, shape: Shape) -> Element:
    """Return a new stream of 64 bits for each element. The upper bits are the best mixed."""
    if call.attribute("seed") is not None:
        raise Refusal(Kind.SEEDED, "its seed promises ORT's own numbers")
    stream = call.builder.name("draw")
    seed_and_counters = [index(SEED), *(counter.index for counter in call.builder.counters)]

    def element(at: Index) -> Expr:
        x = const(_odd_constant(stream), _UINT64)
        for k, number in enumerate([*seed_and_counters, expr.flatten(at, shape)]):
            x += cast(number, _UINT64) * _odd_constant(f"{stream} {k}")
        for shift, factor in _MIXING_ROUNDS:
            x = (x ^ apply("shr", x, shift)) * factor
        return x

    return element


def _unit_uniform(call: LowerContext, shape: Shape, dtype: DataType) -> Element:
    """Return draws from [0, 1), in float64 if `dtype` is that and otherwise in float32."""
    bits = _random_bits(call, shape)
    float_type = DOUBLE if dtype == DOUBLE else FLOAT
    count = _SIGNIFICANT_BITS[float_type]
    return lambda at: cast(apply("shr", bits(at), 64 - count), float_type) * 2.0**-count


def _uniform(call: LowerContext, shape: Shape, dtype: DataType) -> Element:
    low, high = call.attribute("low", 0.0), call.attribute("high", 1.0)
    fraction = _unit_uniform(call, shape, dtype)
    return lambda at: fraction(at) * (high - low) + low


def _normal(call: LowerContext, shape: Shape, dtype: DataType) -> Element:
    """Return normal draws, each made of two uniform ones by the Box-Muller transform."""
    for_radius = _unit_uniform(call, shape, dtype)
    for_angle = _unit_uniform(call, shape, dtype)

    def element(at: Index) -> Expr:
        radius = apply("sqrt", apply("log", 1 - for_radius(at)) * -2)
        standard = radius * apply("cos", for_angle(at) * math.tau)
        return standard * float(call.attribute("scale", 1)) + float(call.attribute("mean", 0))

    return element


def _sampling(distribution: Callable[[LowerContext, Shape, DataType], Element]) -> Operator:
    """Return the operator that fills a tensor from a distribution. It serves the Like form too."""

    def lower(call: LowerContext) -> LazyTensor:
        like = call.optional(0)
        shape = like.shape if like else tuple(call.attribute("shape"))
        dtype = supported(DataType(call.attribute("dtype", like.dtype if like else FLOAT)))
        if not dtype.is_floating_point() or any(isinstance(n, int) and n < 0 for n in shape):
            raise invalid("its type or its shape is not valid")
        draw = distribution(call, shape, dtype)
        return call.builder.store(LazyTensor(dtype, shape, lambda at: cast(draw(at), dtype)))

    return lower


def _bernoulli(call: LowerContext) -> LazyTensor:
    """Give 1 with probability p, as the specification says. ONNX's function for it has 1 - p."""
    p = call[0]
    dtype = supported(DataType(call.attribute("dtype", p.dtype)))
    draw = _unit_uniform(call, p.shape, p.dtype)
    return call.builder.store(
        LazyTensor(dtype, p.shape, lambda at: cast(draw(at) < widen(p.at(at)), dtype))
    )


def _multinomial(call: LowerContext) -> LazyTensor:
    """Sample by the Gumbel-max trick: take the class with the largest `logit - log(e)`.

    Each `e` is an exponential draw.
    """
    logits, samples = call[0], call.attribute("sample_size", 1)
    batch, classes = logits.shape
    dtype = DataType(call.attribute("dtype", DataType.INT32))
    if dtype not in (DataType.INT32, expr.INT64) or samples < 1:
        raise invalid("its type or its sample_size is not valid")
    call.sizes.require_at_least(classes, 1, "its axis is empty")
    bits = _random_bits(call, (batch, samples, classes))

    def score(at: Index, inner: Index) -> Expr:
        logit = widen(logits.at((at[0], *inner)))
        # The smallest draws win. Made of 63 bits, they have a float32's full precision near 0.
        upper_bits = cast(apply("shr", bits((*at, *inner)), 1), expr.INT64)
        uniform = cast(upper_bits, logit.dtype) * 2.0**-63
        exponential = -apply("log1p", -expr.clamp(uniform, 2.0**-63, 1 - 2.0**-24))
        is_excluded = apply("isnan", logit) | apply("isinf", logit)  # As in ORT.
        return where(is_excluded, -math.inf, logit - apply("log", exponential))

    chosen = call.builder.reduce("argmax", (batch, samples), (classes,), score)
    return call.builder.compute(chosen.shape, lambda at: cast(chosen.at(at), dtype))


def _dropout(call: LowerContext) -> list[LazyTensor]:
    """Return the result and the mask. Whether it is training may come from the data."""
    x, ratio_input, training = call[0], call.optional(1), call.optional(2)
    if (
        training is None
        or training.item == expr.FALSE
        or (ratio_input and ratio_input.item.number == 0)
    ):
        return [x, LazyTensor.filled(x.shape, expr.TRUE)]
    in_training = cast(ratio_input.item, FLOAT) if ratio_input else 0.5
    ratio = where(training.item, in_training, const(0, FLOAT))
    fault = call.fault(ValueError, "its ratio is not at least 0 and below 1")
    call.builder.check((), lambda _: (ratio >= 0) & (ratio < 1), lambda _: expr.ZERO, fault)
    draw = _unit_uniform(call, x.shape, FLOAT)
    mask = call.builder.store(LazyTensor(expr.BOOL, x.shape, lambda at: draw(at) >= ratio))

    def element(at: Index) -> Expr:
        value = widen(x.at(at))
        return cast(value * cast(mask.at(at), value.dtype) / cast(1 - ratio, value.dtype), x.dtype)

    return [call.builder.compute(x.shape, element), mask]


OPERATORS: dict[str, Operator] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _sampling(_normal)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _sampling(_uniform)),
}
