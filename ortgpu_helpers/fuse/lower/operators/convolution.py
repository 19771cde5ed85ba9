"""Lowers a small Conv, such as a stencil, to one reduction over its channels and its window.

In one dimension, with one group:

    sums[b, f, i] = add over c, k: x[b, c, i * stride + k * dilation - pad] * w[f, c, k]
"""

from typing import NamedTuple

from .... import symbolic as sym
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import Expr, Index, cast, guard, index, widen
from ...refusal import Kind, Refusal
from ..builder import LazyTensor
from ..call import LowerContext, Operator

_MAX_TERMS = 64  # In one element of the result. ORT's and cuDNN's kernels should win past that.


class _SpatialAxis(NamedTuple):
    """How the window moves along one axis of the input."""

    pad_before: Int
    stride: int
    dilation: int
    output_size: Int


def _spatial_axes(call: LowerContext, input_sizes: Shape, window: Shape) -> list[_SpatialAxis]:
    rank = len(input_sizes)
    strides = call.attribute("strides") or [1] * rank
    dilations = call.attribute("dilations") or [1] * rank
    pads = call.attribute("pads") or [0] * 2 * rank
    auto_pad = call.attribute("auto_pad", "NOTSET")
    axes = []
    for k, (size, taps) in enumerate(zip(input_sizes, window, strict=True)):
        stride, reach = strides[k], dilations[k] * (taps - 1) + 1
        pad_before, pad_total = pads[k], pads[k] + pads[rank + k]
        if auto_pad in ("SAME_LOWER", "SAME_UPPER"):
            pad_total = sym.maximum((sym.ceildiv(size, stride) - 1) * stride + reach - size, 0)
            pad_before = (pad_total + 1) // 2 if auto_pad == "SAME_LOWER" else pad_total // 2
        slack = size + pad_total - reach
        call.sizes.require_at_least(slack, 0, "its window is larger than its input")
        axes.append(_SpatialAxis(pad_before, stride, dilations[k], slack // stride + 1))
    return axes


def convolution(call: LowerContext) -> LazyTensor:
    x, weights, bias = call[0], call[1], call.optional(2)
    groups = call.attribute("group", 1)
    filters, channels, *window = weights.shape  # `channels` counts those of one group.
    if not sym.le(channels * sym.product(window), _MAX_TERMS):
        detail = f"each element sums more than {_MAX_TERMS} terms, or an unknown number"
        raise Refusal(Kind.LARGE_LAYER, detail)
    call.sizes.unify(x.shape[1], channels * groups, "its weights do not fit its input")
    call.sizes.unify(filters % groups, 0, "its filters do not divide into its groups")
    if bias is not None:
        call.sizes.unify_shapes(bias.shape, (filters,), "its bias does not fit its weights")
    axes = _spatial_axes(call, x.shape[2:], tuple(window))

    def term(at: Index, inner: Index) -> Expr:
        batch, output_channel, *output_position = at
        channel, *tap = inner
        if groups > 1:
            channel += output_channel / index(filters // groups) * index(channels)
        position = [
            index(-axis.pad_before) + i * axis.stride + k * axis.dilation
            for axis, i, k in zip(axes, output_position, tap, strict=True)
        ]
        inside = expr.every(
            (i >= 0) & (i < index(size)) for i, size in zip(position, x.shape[2:], strict=True)
        )
        value = guard(inside, x.at((batch, channel, *position)))
        return widen(value) * widen(weights.at((output_channel, *inner)))

    shape = (x.shape[0], filters, *(axis.output_size for axis in axes))
    sums = call.builder.reduce("add", shape, (channels, *window), term)

    def element(at: Index) -> Expr:
        total = sums.at(at)
        if bias is not None:
            total += widen(bias.at(at[1:2]))
        return cast(total, x.dtype)

    return call.builder.compute(shape, element)


OPERATORS: dict[str, Operator] = {"Conv": convolution}
