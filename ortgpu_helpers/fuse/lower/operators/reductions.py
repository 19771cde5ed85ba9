"""Lowers the Reduce operators, ArgMax and ArgMin, global pooling, and the forms of Softmax.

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
from ..builder import Element, LazyTensor, ProgramBuilder, splice
from ..call import LowerContext, Operator


@dataclass(frozen=True)
class Reducer:
    """Emits reductions along some axes of a tensor.

    Each reduction is returned as an `Element` that takes an index into the tensor, and ignores the
    reduced axes. So `lambda at: reducer.value(at) - mean(at)` needs no further broadcasting.
    """

    builder: ProgramBuilder
    tensor: LazyTensor
    axes: Sequence[int]

    def value(self, at: Index) -> Expr:
        """Return the tensor's element, in a type that has arithmetic."""
        return widen(self.tensor.at(at))

    @property
    def reduced_shape(self) -> Shape:
        """The tensor's shape with a 1 on each reduced axis."""
        return tuple(1 if k in self.axes else size for k, size in enumerate(self.tensor.shape))

    @property
    def count(self) -> Int:
        """The number of terms in each reduction."""
        return sym.product(self.tensor.shape[k] for k in self.axes)

    def reduce(self, reduce_op: str, element: Element | None = None) -> Element:
        """Emit a reduction of the tensor's values, or of other elements of its shape."""
        element = element or self.value

        def term(outer: Index, inner: Index) -> Expr:
            on_reduced_axes = dict(zip(self.axes, inner, strict=True))
            return element(tuple(on_reduced_axes.get(k, i) for k, i in enumerate(outer)))

        along = tuple(self.tensor.shape[k] for k in self.axes)
        return self.builder.reduce(reduce_op, self.reduced_shape, along, term).broadcast

    def sum_of(self, function: Callable[[Expr], Expr]) -> Element:
        """Emit the sum of a function of the tensor's values."""
        return self.reduce("add", _then(self.value, function))

    def mean(self, element: Element) -> Element:
        """Emit the mean of some elements. That of none is 0, as in ORT."""
        count = index(sym.maximum(self.count, 1))
        return _then(self.reduce("add", element), lambda total: total / cast(count, total.dtype))

    def result(
        self, shape: Shape, element: Element, dtype: ir.DataType | None = None
    ) -> LazyTensor:
        """Return an operator's result, rounded to `dtype` or else to the tensor's own type."""
        return self.builder.compute(shape, lambda at: cast(element(at), dtype or self.tensor.dtype))


_Reduction = Callable[[Reducer], Element]


def _then(element: Element, function: Callable[[Expr], Expr]) -> Element:
    return lambda at: function(element(at))


def square(x: Expr) -> Expr:
    return x * x


def _mean(x: Reducer) -> Element:
    """Emit ReduceMean. For integers it is exact, and rounds towards 0."""
    dtype = x.tensor.dtype
    if dtype.is_floating_point():
        return x.mean(x.value)
    if dtype.bitwidth < 64:
        return x.mean(lambda at: cast(x.value(at), INT64))
    # No wider type holds the sum, so each term is divided first, and the remainders summed apart.
    count = cast(index(sym.maximum(x.count, 1)), dtype)
    quotients = x.sum_of(lambda term: term / count)
    remainders = x.sum_of(lambda term: term % count)

    def element(at: Index) -> Expr:
        mean = quotients(at) + remainders(at) / count
        left_over = remainders(at) % count
        too_high = (mean > 0) & (left_over < 0)
        too_low = (mean < 0) & (left_over > 0)
        return mean - cast(too_high, dtype) + cast(too_low, dtype)

    return element


def _in_floats(reduction: _Reduction) -> _Reduction:
    """Wrap a reduction so that integers go through float64 and then saturate, as in ORT."""

    def wrapped(x: Reducer) -> Element:
        dtype = x.tensor.dtype
        if dtype.is_floating_point():
            return reduction(x)
        doubles = LazyTensor(DOUBLE, x.tensor.shape, lambda at: cast(x.value(at), DOUBLE))
        low, high = const(int(dtype.min), dtype), const(int(dtype.max), dtype)

        def saturated(y: Expr) -> Expr:
            not_too_low = guard(y > float(dtype.min), cast(y, dtype), low)
            return guard(y >= float(dtype.max), high, not_too_low)

        return _then(reduction(replace(x, tensor=doubles)), saturated)

    return wrapped


def l1_norm(x: Reducer) -> Element:
    return x.sum_of(partial(apply, "abs"))


@_in_floats
def l2_norm(x: Reducer) -> Element:
    return _then(x.sum_of(square), partial(apply, "sqrt"))


@_in_floats
def _log_sum(x: Reducer) -> Element:
    return _then(x.reduce("add"), partial(apply, "log"))


@_in_floats
def _log_sum_exp(x: Reducer) -> Element:
    """The terms are shifted by their maximum, unless that is infinite, so that none overflows."""
    shift = _then(x.reduce("max"), lambda maximum: where(apply("isinf", maximum), 0, maximum))
    total = x.reduce("add", lambda at: apply("exp", x.value(at) - shift(at)))
    return lambda at: apply("log", total(at)) + shift(at)


def _reduce_operator(
    reduction: _Reduction, call: LowerContext, dtype: ir.DataType | None = None
) -> LazyTensor:
    """Lower a node that has `keepdims`, and either `axes` or `axis`."""
    axes = sorted(set(ops.reduced_axes(call.node, call.facts, call[0].rank)))
    x = Reducer(call.builder, call[0], axes)
    result = x.result(x.reduced_shape, reduction(x), dtype)
    return result if call.attribute("keepdims", 1) else result.squeezed(axes)


def _arg_extreme(reduce_op: str, call: LowerContext) -> LazyTensor:
    """Lower ArgMax or ArgMin. The IR finds the first extreme, so the last needs a reversal."""
    call.sizes.require_at_least(call[0].shape[call.axis()], 1, "its axis is empty")

    def position(x: Reducer) -> Element:
        if not call.attribute("select_last_index", 0):
            return x.reduce(reduce_op)
        (axis,) = x.axes
        last = index(x.count - 1)
        from_end = x.reduce(reduce_op, lambda at: x.value(splice(at, axis, last - at[axis])))
        return _then(from_end, lambda i: last - i)

    return _reduce_operator(position, call, INT64)


def _global_pool(reduction: _Reduction, call: LowerContext) -> LazyTensor:
    x = Reducer(call.builder, call[0], range(2, call[0].rank))
    return x.result(x.reduced_shape, reduction(x))


def _softmax(call: LowerContext) -> LazyTensor:
    """Lower Softmax or LogSoftmax. Before opset 13 they run over their axis and all later ones."""
    shape = call[0].shape
    axes = [call.axis(-1)] if call.builder.opset >= 13 else range(call.axis(1), len(shape))
    x = Reducer(call.builder, call[0], axes)
    maximum = x.reduce("max")
    powers = call.builder.compute(shape, lambda at: apply("exp", x.value(at) - maximum(at)))
    total = x.reduce("add", powers.at)
    if call.node.op_type == "Softmax":
        return x.result(shape, lambda at: powers.at(at) / total(at))

    def logarithm(at: Index) -> Expr:
        log_total = apply("log", total(at))
        if log_total.dtype == DOUBLE:  # Beside an infinity ORT gives -inf, but in float32 NaN.
            log_total = where(maximum(at).equals(math.inf), 0, log_total)
        return x.value(at) - maximum(at) - log_total

    return x.result(shape, logarithm)


def _hardmax(call: LowerContext) -> LazyTensor:
    """Lower Hardmax. Before opset 13 it runs over its axis and all later ones."""
    shape = call[0].shape
    if call.builder.opset < 13:
        cut = call.axis(1)
        matrix = call.op("Hardmax", call.op("Flatten", call[0], axis=cut))
        return matrix.view(
            shape,
            lambda at: [expr.flatten(at[:cut], shape[:cut]), expr.flatten(at[cut:], shape[cut:])],
        )
    axis = call.axis(-1)
    x = Reducer(call.builder, call[0], [axis])
    best = x.reduce("argmax")
    return x.result(shape, lambda at: best(at).equals(at[axis]))


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": l1_norm,
    "ReduceL2": l2_norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x: x.reduce("max"),
    "ReduceMean": _mean,
    "ReduceMin": lambda x: x.reduce("min"),
    "ReduceProd": lambda x: x.reduce("mul"),
    "ReduceSum": lambda x: x.reduce("add"),
    "ReduceSumSquare": lambda x: x.sum_of(square),
}

OPERATORS: dict[str, Operator] = {
    **{name: partial(_reduce_operator, reduction) for name, reduction in _REDUCTIONS.items()},
    "ArgMax": partial(_arg_extreme, "argmax"),
    "ArgMin": partial(_arg_extreme, "argmin"),
    "GlobalAveragePool": partial(_global_pool, _REDUCTIONS["ReduceMean"]),
    "GlobalMaxPool": partial(_global_pool, _REDUCTIONS["ReduceMax"]),
    "Hardmax": _hardmax,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
