"""Reductions and normalisations.

Half precision accumulates in float32. A sum or a product of integers wraps round in their own type,
and so is exact whenever its result fits. Other reductions of integers use a wider type.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import DOUBLE, INT64, Expr, Index, apply, cast, const, guard, index, where, widen
from ..builder import Element, LazyTensor, ProgramBuilder, put, supported
from ..call import LowerContext, Operator

_SHORT_SUM = 4096
"""A float32 sum of up to this many like terms is right to a few units in the last place."""


@dataclass(frozen=True)
class _Along:
    """Some axes of a tensor. Each result keeps them, with size 1, so that it broadcasts back."""

    builder: ProgramBuilder
    x: LazyTensor
    axes: Sequence[int]

    def __call__(self, at: Index) -> Expr:
        return widen(self.x.at(at))

    @property
    def kept(self) -> Shape:
        return tuple(1 if k in self.axes else size for k, size in enumerate(self.x.shape))

    @property
    def count(self) -> Int:
        return sym.product(self.x.shape[k] for k in self.axes)

    def fold(self, fold: str, element: Element) -> Element:
        def whole(outer: Index, inner: Index) -> Expr:
            folded = dict(zip(self.axes, inner, strict=True))
            return element(tuple(folded.get(k, i) for k, i in enumerate(outer)))

        along = tuple(self.x.shape[k] for k in self.axes)
        return self.builder.reduce(fold, self.kept, along, whole).broadcast

    def total(self, of: Callable[[Expr], Expr]) -> Element:
        return self.fold("add", lambda at: of(self(at)))

    def mean(self, element: Element) -> Element:
        """Of nothing it is 0, as in ORT."""
        count = index(sym.maximum(self.count, 1))
        return _then(self.fold("add", element), lambda x: x / cast(count, x.dtype))

    def centre(self) -> Element:
        """Return the mean, right to a small part of the spread however far from 0 the values lie.

        A long sum of large values rounds away their differences, so it is taken from the first.
        """
        if sym.le(self.count, _SHORT_SUM):
            return self.mean(self)

        def first(at: Index) -> Expr:
            place = (expr.ZERO if k in self.axes else i for k, i in enumerate(at))
            return guard(index(self.count) > 0, self(tuple(place)))

        offset = self.mean(lambda at: self(at) - first(at))
        return self.builder.compute(self.kept, lambda at: first(at) + offset(at)).broadcast

    def result(
        self, shape: Shape, element: Element, dtype: ir.DataType | None = None
    ) -> LazyTensor:
        return self.builder.compute(shape, lambda at: cast(element(at), dtype or self.x.dtype))


def _then(element: Element, change: Callable[[Expr], Expr]) -> Element:
    return lambda at: change(element(at))


def _square(x: Expr) -> Expr:
    return x * x


def _mean(x: _Along) -> Element:
    """For integers it is exact, and rounds towards 0."""
    dtype, count = x.x.dtype, index(sym.maximum(x.count, 1))
    if dtype.is_floating_point():
        return x.mean(x)
    if dtype.bitwidth < 64:
        return x.mean(lambda at: cast(x(at), INT64))
    # No wider type holds the sum, so each term is divided first, and the remainders summed apart.
    count = cast(count, dtype)
    quotients, remainders = x.total(lambda y: y / count), x.total(lambda y: y % count)

    def element(at: Index) -> Expr:
        mean, left = quotients(at) + remainders(at) / count, remainders(at) % count
        too_high, too_low = (mean > 0) & (left < 0), (mean < 0) & (left > 0)
        return mean - cast(too_high, dtype) + cast(too_low, dtype)

    return element


def _in_floats(build: Callable[[_Along], Element]) -> Callable[[_Along], Element]:
    """Take integers through float64, and saturate the result, as ORT does."""

    def reduction(x: _Along) -> Element:
        dtype = x.x.dtype
        if dtype.is_floating_point():
            return build(x)
        reals = LazyTensor(DOUBLE, x.x.shape, lambda at: cast(x(at), DOUBLE))
        low, high = (const(int(limit), dtype) for limit in (dtype.min, dtype.max))

        def saturated(y: Expr) -> Expr:
            inside = guard(y > float(dtype.min), cast(y, dtype), low)
            return guard(y >= float(dtype.max), high, inside)

        return _then(build(replace(x, x=reals)), saturated)

    return reduction


def _log_sum_exp(x: _Along) -> Element:
    top = _then(x.fold("max", x), lambda top: where(apply("isinf", top), 0, top))
    total = x.fold("add", lambda at: apply("exp", x(at) - top(at)))
    return lambda at: apply("log", total(at)) + top(at)


def _place_of_extreme(x: _Along, fold: str, last: bool) -> Element:
    (axis,), end = x.axes, index(x.count - 1)
    if not last:
        return x.fold(fold, x)
    return _then(x.fold(fold, lambda at: x(put(at, axis, end - at[axis]))), lambda i: end - i)


def _reduction(
    build: Callable[[_Along], Element], call: LowerContext, dtype: ir.DataType | None = None
) -> LazyTensor:
    axes = sorted({*ops.reduced_axes(call.node, call.facts, call[0].rank)})
    x = _Along(call.builder, call[0], axes)
    result = x.result(x.kept, build(x), dtype)
    return result if call.attribute("keepdims", 1) else result.without(axes)


def _arg(fold: str, call: LowerContext) -> LazyTensor:
    call.sizes.require(call[0].shape[call.axis()], 1, 2**63, "its axis is empty")
    last = call.attribute("select_last_index", 0)
    return _reduction(lambda x: _place_of_extreme(x, fold, last), call, expr.INT64)


def _softmax_axes(call: LowerContext) -> _Along:
    axes = [call.axis(-1)] if call.builder.opset >= 13 else range(call.axis(1), call[0].rank)
    return _Along(call.builder, call[0], axes)


def _softmax(call: LowerContext) -> LazyTensor:
    x = _softmax_axes(call)
    top = x.fold("max", x)
    powers = call.builder.compute(x.x.shape, lambda at: apply("exp", x(at) - top(at)))
    total = x.fold("add", powers.at)
    if call.node.op_type == "LogSoftmax":

        def element(at: Index) -> Expr:
            shift = apply("log", total(at))
            if shift.dtype == expr.DOUBLE:  # Beside an infinity ORT gives -inf, but in float32 NaN.
                shift = where(top(at).equals(math.inf), 0, shift)
            return x(at) - top(at) - shift

        return x.result(x.x.shape, element)
    return x.result(x.x.shape, lambda at: powers.at(at) / total(at))


def _normalization(call: LowerContext) -> list[LazyTensor]:
    x = _Along(call.builder, call[0], range(call.axis(-1), call[0].rank))
    shape, scale, bias = x.x.shape, call[1], call.optional(2)
    wide = call.sizes.broadcast(shape, *(given.shape for given in (scale, bias) if given))
    call.sizes.same_shape(shape, wide, "its scale or bias is larger than its input")
    centred = call.node.op_type == "LayerNormalization"
    mean = x.centre() if centred else lambda at: const(0, x(at).dtype)
    deviation: Element = (lambda at: x(at) - mean(at)) if centred else x
    variance = x.mean(_then(deviation, _square))
    epsilon = call.attribute("epsilon", 1e-5)
    inverse = call.builder.compute(x.kept, lambda at: 1 / apply("sqrt", variance(at) + epsilon))

    def element(at: Index) -> Expr:
        normal = deviation(at) * inverse.broadcast(at)
        y = normal * cast(scale.broadcast(at), normal.dtype)
        return y if bias is None else y + widen(bias.broadcast(at))

    stash = supported(ir.DataType(call.attribute("stash_type", 1)))
    moments = [x.result(x.kept, moment, stash) for moment in (mean, inverse.at)]
    return [x.result(shape, element, scale.dtype), *moments]


def _simplified_normalization(call: LowerContext) -> list[LazyTensor]:
    y, _, inverse = _normalization(call)
    return [y, inverse]


def _hardmax(call: LowerContext) -> LazyTensor:
    x = call[0]
    if call.builder.opset < 13:
        rows = call.op("Flatten", x, axis=call.axis(1))
        flat, cut = call.op("Hardmax", rows), call.axis(1)
        return flat.view(
            x.shape,
            lambda at: [
                expr.flatten(at[part], x.shape[part]) for part in (slice(cut), slice(cut, None))
            ],
        )
    along = _Along(call.builder, x, [axis := call.axis(-1)])
    best = along.fold("argmax", along)
    return along.result(x.shape, lambda at: best(at).equals(at[axis]))


def _lp_normalization(call: LowerContext) -> LazyTensor:
    x = _Along(call.builder, call[0], [call.axis(-1)])
    norm = _REDUCTIONS[{1: "ReduceL1", 2: "ReduceL2"}[call.attribute("p", 2)]](x)
    return x.result(x.x.shape, lambda at: where(norm(at).equals(0), 0, x(at) / norm(at)))


def _instance_normalization(call: LowerContext) -> LazyTensor:
    x, *parameters = call.operands
    for given in parameters:
        call.sizes.same_shape(given.shape, (x.shape[1],), "its parameters do not fit its channels")
    scale, bias = (p.view((*p.shape, *[1] * (x.rank - 2)), lambda at: at[:1]) for p in parameters)
    return call.op("LayerNormalization", x, scale, bias, axis=2, **call.attributes("epsilon"))


def _group_normalization(call: LowerContext) -> LazyTensor:
    """ONNX's own function takes the variance as `E[x * x] - E[x] * E[x]`, which cancels."""
    x, scale, bias = call.operands
    groups, (batch, channels, *rest) = call.attribute("num_groups"), x.shape
    width = channels // groups
    call.sizes.same(channels, width * groups, "its channels do not divide into its groups")
    per_group = call.builder.opset < 21
    for given in scale, bias:
        wanted = (groups if per_group else channels,)
        call.sizes.same_shape(given.shape, wanted, "its parameters do not fit its channels")
    grouped = x.view(
        (batch, groups, width, *rest), lambda at: (at[0], at[1] * index(width) + at[2], *at[3:])
    )
    along = _Along(call.builder, grouped, range(2, grouped.rank))
    standard = _standardised(along, call.attribute("epsilon", 1e-5))

    def element(at: Index) -> Expr:
        group = at[1] / index(width)
        own = (group if per_group else at[1],)
        y = standard((at[0], group, at[1] % index(width), *at[2:]))
        return y * widen(scale.at(own)) + widen(bias.at(own))

    return along.result(x.shape, element)


def _mean_variance_normalization(call: LowerContext) -> LazyTensor:
    """ONNX's function cancels here too. ORT's kernel does not, and has no default epsilon."""
    axes = sorted({ops.axis(axis, call[0].rank) for axis in call.attribute("axes", (0, 2, 3))})
    x = _Along(call.builder, call[0], axes)
    return x.result(x.x.shape, _standardised(x, 0, call.attribute("epsilon", 0)))


def _standardised(x: _Along, epsilon: float, least_spread: float = 0) -> Element:
    """Return each value's distance from the mean, in standard deviations. Like values give 0."""
    mean = x.centre()
    variance = x.mean(lambda at: _square(x(at) - mean(at)))
    spread = x.builder.compute(
        x.kept, lambda at: apply("sqrt", variance(at) + epsilon) + least_spread
    ).broadcast
    return lambda at: where(spread(at).equals(0), 0, (x(at) - mean(at)) / spread(at))


def _global_pool(name: str, call: LowerContext) -> LazyTensor:
    x = _Along(call.builder, call[0], range(2, call[0].rank))
    return x.result(x.kept, _REDUCTIONS[name](x))


_REDUCTIONS: dict[str, Callable[[_Along], Element]] = {
    "ReduceL1": lambda x: x.total(partial(apply, "abs")),
    "ReduceL2": _in_floats(lambda x: _then(x.total(_square), partial(apply, "sqrt"))),
    "ReduceLogSum": _in_floats(lambda x: _then(x.fold("add", x), partial(apply, "log"))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": lambda x: x.fold("max", x),
    "ReduceMean": _mean,
    "ReduceMin": lambda x: x.fold("min", x),
    "ReduceProd": lambda x: x.fold("mul", x),
    "ReduceSum": lambda x: x.fold("add", x),
    "ReduceSumSquare": lambda x: x.total(_square),
}

OPERATORS: dict[str, Operator] = {
    **{name: partial(_reduction, build) for name, build in _REDUCTIONS.items()},
    "ArgMax": partial(_arg, "argmax"),
    "ArgMin": partial(_arg, "argmin"),
    "GlobalAveragePool": partial(_global_pool, "ReduceMean"),
    "GlobalMaxPool": partial(_global_pool, "ReduceMax"),
    "GroupNormalization": _group_normalization,
    "Hardmax": _hardmax,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _normalization,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": _normalization,
    "SimplifiedLayerNormalization": _simplified_normalization,
    "Softmax": _softmax,
}
