"""Lowers the normalisation operators.

A variance is always the mean of squared distances from the mean. ONNX's functions for some of these
operators take it as `E[x * x] - E[x] * E[x]`, which cancels, so they are not used.
"""

from functools import partial

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, const, guard, index, where, widen
from ...refusal import Kind, Refusal
from ..builder import Element, LazyTensor, supported
from ..call import LowerContext, Operator
from .reductions import Reducer, l1_norm, l2_norm, square

_MAX_UNSHIFTED_TERMS = 4096
"""A float32 sum of up to this many like terms is right to a few units in the last place."""
_DEFAULT_EPSILON = 1e-5  # ONNX's, for every operator here that has one.


def _accurate_mean(x: Reducer) -> Element:
    """Emit the mean, right to a small part of the spread however far from 0 the values lie.

    A long sum of large values rounds away their differences. So the first value is subtracted from
    each term, and added back to the mean.
    """
    if sym.le(x.count, _MAX_UNSHIFTED_TERMS):
        return x.mean(x.value)

    def first(at: Index) -> Expr:
        origin = tuple(expr.ZERO if k in x.axes else i for k, i in enumerate(at))
        return guard(index(x.count) > 0, x.value(origin))

    offset = x.mean(lambda at: x.value(at) - first(at))
    return x.builder.compute(x.reduced_shape, lambda at: first(at) + offset(at)).broadcast


def _standardised(x: Reducer, variance_epsilon: float, deviation_epsilon: float = 0) -> Element:
    """Return each value's distance from the mean, in standard deviations. Equal values give 0."""
    mean = _accurate_mean(x)
    variance = x.mean(lambda at: square(x.value(at) - mean(at)))
    deviation = x.builder.compute(
        x.reduced_shape,
        lambda at: apply("sqrt", variance(at) + variance_epsilon) + deviation_epsilon,
    ).broadcast
    return lambda at: where(deviation(at).equals(0), 0, (x.value(at) - mean(at)) / deviation(at))


def _require_vectors(call: LowerContext, parameters: list[LazyTensor], length: Int) -> None:
    for parameter in parameters:
        detail = "its parameters do not fit its channels"
        call.sizes.unify_shapes(parameter.shape, (length,), detail)


def _layer_normalization(call: LowerContext, *, subtracts_mean: bool) -> list[LazyTensor]:
    """Return the result, the mean and the inverse standard deviation.

    RMSNormalization is the same with a mean of 0.
    """
    x = Reducer(call.builder, call[0], range(call.axis(-1), call[0].rank))
    shape, scale, bias = call[0].shape, call[1], call.optional(2)
    widest = call.sizes.broadcast(shape, *(p.shape for p in (scale, bias) if p))
    call.sizes.unify_shapes(shape, widest, "its scale or bias is larger than its input")
    mean: Element = _accurate_mean(x) if subtracts_mean else lambda at: const(0, x.value(at).dtype)

    def centred(at: Index) -> Expr:
        return x.value(at) - mean(at) if subtracts_mean else x.value(at)

    variance = x.mean(lambda at: square(centred(at)))
    epsilon = call.attribute("epsilon", _DEFAULT_EPSILON)
    inverse = call.builder.compute(
        x.reduced_shape, lambda at: 1 / apply("sqrt", variance(at) + epsilon)
    )

    def element(at: Index) -> Expr:
        normalised = centred(at) * inverse.broadcast(at)
        y = normalised * cast(scale.broadcast(at), normalised.dtype)
        return y if bias is None else y + widen(bias.broadcast(at))

    stash_type = supported(ir.DataType(call.attribute("stash_type", ir.DataType.FLOAT)))
    statistics = [x.result(x.reduced_shape, moment, stash_type) for moment in (mean, inverse.at)]
    return [x.result(shape, element, scale.dtype), *statistics]


def _simplified_layer_normalization(call: LowerContext) -> list[LazyTensor]:
    """Lower ORT's form of RMSNormalization, whose second result is the inverse deviation."""
    y, _, inverse = _layer_normalization(call, subtracts_mean=False)
    return [y, inverse]


def _instance_normalization(call: LowerContext) -> LazyTensor:
    """Lower InstanceNormalization as a LayerNormalization with parameters for each channel."""
    x, *parameters = call.operands
    _require_vectors(call, parameters, x.shape[1])
    spatial_ones = [1] * (x.rank - 2)
    scale, bias = (p.view((*p.shape, *spatial_ones), lambda at: at[:1]) for p in parameters)
    return call.op("LayerNormalization", x, scale, bias, axis=2, **call.attributes("epsilon"))


def _group_normalization(call: LowerContext) -> LazyTensor:
    """Lower GroupNormalization. Its parameters are per channel, or before opset 21 per group."""
    x, scale, bias = call.operands
    groups = call.attribute("num_groups")
    batch, channels, *spatial = x.shape
    width = channels // groups
    call.sizes.unify(channels, width * groups, "its channels do not divide into its groups")
    is_per_group = call.builder.opset < 21
    _require_vectors(call, [scale, bias], groups if is_per_group else channels)
    by_group = x.view(
        (batch, groups, width, *spatial), lambda at: (at[0], at[1] * index(width) + at[2], *at[3:])
    )
    reducer = Reducer(call.builder, by_group, range(2, by_group.rank))
    standardised = _standardised(reducer, call.attribute("epsilon", _DEFAULT_EPSILON))

    def element(at: Index) -> Expr:
        channel = at[1]
        group = channel / index(width)
        y = standardised((at[0], group, channel % index(width), *at[2:]))
        parameter_index = (group if is_per_group else channel,)
        return y * widen(scale.at(parameter_index)) + widen(bias.at(parameter_index))

    return reducer.result(x.shape, element)


def _mean_variance_normalization(call: LowerContext) -> LazyTensor:
    """Follow ORT's kernel, which adds no epsilon unless the node gives one."""
    axes = sorted({ops.axis(axis, call[0].rank) for axis in call.attribute("axes", (0, 2, 3))})
    x = Reducer(call.builder, call[0], axes)
    return x.result(call[0].shape, _standardised(x, 0, call.attribute("epsilon", 0)))


def _lp_normalization(call: LowerContext) -> LazyTensor:
    x = Reducer(call.builder, call[0], [call.axis(-1)])
    norm = {1: l1_norm, 2: l2_norm}[call.attribute("p", 2)](x)
    return x.result(call[0].shape, lambda at: where(norm(at).equals(0), 0, x.value(at) / norm(at)))


def _batch_normalization(call: LowerContext) -> LazyTensor:
    """Lower BatchNormalization for inference, in which the mean and the variance are inputs."""
    x, *parameters = call.operands
    if call.attribute("training_mode") or len(call.node.outputs) > 1:
        raise Refusal(Kind.TRAINING, "it is in training mode")
    _require_vectors(call, parameters, x.shape[1])

    def element(at: Index) -> Expr:
        value = widen(x.at(at))
        scale, bias, mean, variance = (cast(p.at(at[1:2]), value.dtype) for p in parameters)
        deviation = apply("sqrt", variance + call.attribute("epsilon", _DEFAULT_EPSILON))
        return cast((value - mean) / deviation * scale + bias, x.dtype)

    return call.builder.compute(x.shape, element)


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_normalization,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": partial(_layer_normalization, subtracts_mean=True),
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": partial(_layer_normalization, subtracts_mean=False),
    "SimplifiedLayerNormalization": _simplified_layer_normalization,
}
