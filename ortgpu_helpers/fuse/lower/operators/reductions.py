"""Reductions and normalisations. Half precision accumulates in float32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, const, index, where, widen
from ..builder import Element, LazyTensor, ProgramBuilder, put, supported
from ..call import LowerContext, Operator
from .elementwise import real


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

    def result(
        self, shape: Shape, element: Element, dtype: ir.DataType | None = None
    ) -> LazyTensor:
        return self.builder.compute(shape, lambda at: cast(element(at), dtype or self.x.dtype))


def _then(element: Element, change: Callable[[Expr], Expr]) -> Element:
    return lambda at: change(element(at))


def _square(x: Expr) -> Expr:
    return x * x


def _log_sum_exp(x: _Along) -> Element:
    top = x.fold("max", x)
    if x.x.dtype.is_floating_point():
        top = _then(top, lambda top: where(apply("isinf", top), 0, top))
    total = x.fold("add", lambda at: real("exp", x(at) - top(at)))
    return lambda at: apply("log", total(at)) + cast(top(at), total(at).dtype)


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
    mean = x.mean(x) if centred else lambda at: const(0, x(at).dtype)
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


def _global_pool(name: str, call: LowerContext) -> LazyTensor:
    x = _Along(call.builder, call[0], range(2, call[0].rank))
    return x.result(x.kept, _REDUCTIONS[name](x))


_REDUCTIONS: dict[str, Callable[[_Along], Element]] = {
    "ReduceL1": lambda x: x.total(partial(apply, "abs")),
    "ReduceL2": lambda x: _then(x.total(_square), partial(real, "sqrt")),
    "ReduceLogSum": lambda x: _then(x.fold("add", x), partial(real, "log")),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x: x.fold("max", x),
    "ReduceMean": lambda x: x.mean(x),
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
    "Hardmax": _hardmax,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _normalization,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_normalization,
    "RMSNormalization": _normalization,
    "SimplifiedLayerNormalization": _simplified_normalization,
    "Softmax": _softmax,
}
