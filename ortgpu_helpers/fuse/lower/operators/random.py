"""Random draws. Each is a hash of the run's seed, the node, the step and the element's position.

So a draw needs no state, and is the same whichever thread or launch works it out.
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

_BITS = DataType.UINT64
_MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # SplitMix64's


def _odd(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") | 1


def _bits(call: LowerContext, shape: Shape) -> Element:
    """64 for each element, of which the upper ones are the best mixed."""
    if call.attribute("seed") is not None:
        raise Refusal(Kind.SEEDED, "its seed promises ORT's own numbers")
    own = call.builder.name("draw")
    counts = [index(SEED), *(counter.index for counter in call.builder.counters)]

    def element(at: Index) -> Expr:
        x = const(_odd(own), _BITS)
        for k, count in enumerate([*counts, expr.flatten(at, shape)]):
            x += cast(count, _BITS) * _odd(f"{own} {k}")
        for shift, factor in _MIXING:
            x = (x ^ apply("shr", x, shift)) * factor
        return x

    return element


def _uniform(call: LowerContext, shape: Shape, dtype: DataType) -> LazyTensor:
    """From 0 up to, and without, 1."""
    bits, count = _bits(call, shape), 53 if dtype == DOUBLE else 24
    kind = DOUBLE if dtype == DOUBLE else FLOAT
    return LazyTensor(
        kind, shape, lambda at: cast(apply("shr", bits(at), 64 - count), kind) * 2.0**-count
    )


def _between(call: LowerContext, shape: Shape, dtype: DataType) -> Element:
    low, high = call.attribute("low", 0.0), call.attribute("high", 1.0)
    share = _uniform(call, shape, dtype)
    return lambda at: share.at(at) * (high - low) + low


def _normal(call: LowerContext, shape: Shape, dtype: DataType) -> Element:
    """By Box and Muller's method."""
    far, turn = (_uniform(call, shape, dtype) for _ in range(2))

    def element(at: Index) -> Expr:
        radius = apply("sqrt", apply("log", 1 - far.at(at)) * -2)
        drawn = radius * apply("cos", turn.at(at) * math.tau)
        return drawn * float(call.attribute("scale", 1)) + float(call.attribute("mean", 0))

    return element


def _drawing(draw: Callable[[LowerContext, Shape, DataType], Element]) -> Operator:
    def lower(call: LowerContext) -> LazyTensor:
        like = call.optional(0)
        shape = like.shape if like else tuple(call.attribute("shape"))
        dtype = supported(DataType(call.attribute("dtype", like.dtype if like else FLOAT)))
        if not dtype.is_floating_point() or any(isinstance(n, int) and n < 0 for n in shape):
            raise invalid("its type or its shape is not valid")
        element = draw(call, shape, dtype)
        return call.builder.store(LazyTensor(dtype, shape, lambda at: cast(element(at), dtype)))

    return lower


def _bernoulli(call: LowerContext) -> LazyTensor:
    """It gives 1 with probability p, as specified. ONNX's function for it gives 1 - p."""
    chance, dtype = call[0], supported(DataType(call.attribute("dtype", call[0].dtype)))
    draw = _uniform(call, chance.shape, chance.dtype)
    return call.builder.store(
        LazyTensor(dtype, chance.shape, lambda at: cast(draw.at(at) < widen(chance.at(at)), dtype))
    )


def _multinomial(call: LowerContext) -> LazyTensor:
    """Each class waits for an exponential time, at its own rate, and the first wins."""
    logits, count = call[0], call.attribute("sample_size", 1)
    (batch, classes), dtype = logits.shape, DataType(call.attribute("dtype", DataType.INT32))
    if dtype not in (DataType.INT32, expr.INT64) or count < 1:
        raise invalid("its type or its sample_size is not valid")
    call.sizes.require(classes, 1, 2**63, "its axis is empty")
    bits = _bits(call, (batch, count, classes))

    def score(at: Index, inner: Index) -> Expr:
        logit = widen(logits.at((at[0], *inner)))
        # Short waits decide, and float32 holds them to its full precision.
        share = cast(cast(apply("shr", bits((*at, *inner)), 1), expr.INT64), logit.dtype) * 2.0**-63
        wait = -apply("log1p", -expr.clamp(share, 2.0**-63, 1 - 2.0**-24))
        never = apply("isnan", logit) | apply("isinf", logit)  # as in ORT
        return where(never, -math.inf, logit - apply("log", wait))

    chosen = call.builder.reduce("argmax", (batch, count), (classes,), score)
    return call.builder.compute(chosen.shape, lambda at: cast(chosen.at(at), dtype))


def _dropout(call: LowerContext) -> list[LazyTensor]:
    x, given, training = call[0], call.optional(1), call.optional(2)
    if training is None or training.item == expr.FALSE or (given and given.item.number == 0):
        return [x, LazyTensor.filled(x.shape, expr.TRUE)]
    ratio = where(training.item, cast(given.item, FLOAT) if given else 0.5, const(0, FLOAT))
    fault = call.fault(ValueError, "its ratio is not at least 0 and below 1")
    call.builder.check((), lambda _: (ratio >= 0) & (ratio < 1), lambda _: expr.ZERO, fault)
    share = _uniform(call, x.shape, FLOAT)
    kept = call.builder.store(LazyTensor(expr.BOOL, x.shape, lambda at: share.at(at) >= ratio))

    def element(at: Index) -> Expr:
        value = widen(x.at(at))
        return cast(value * cast(kept.at(at), value.dtype) / cast(1 - ratio, value.dtype), x.dtype)

    return [call.builder.compute(x.shape, element), kept]


OPERATORS: dict[str, Operator] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _drawing(_normal)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _drawing(_between)),
}
