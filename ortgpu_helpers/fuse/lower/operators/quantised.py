"""Lowers ONNX's operators on quantised tensors.

A quantised tensor holds integer *levels*, each of which stands for `(level - zero point) * scale`.
The scale and the zero point are its *parameters*. Each is one value, or one for each index on an
axis, or one for each block along an axis.

Dequantised weights are never stored. They stay an expression, which a product evaluates as it reads
the levels.
"""

from dataclasses import replace
from typing import NamedTuple

from onnx_ir import DataType

from .... import symbolic as sym
from ...ir import expr
from ...ir.expr import FLOAT, Expr, Index, apply, cast, clamp, where
from ...refusal import invalid
from ..builder import LazyTensor, splice, supported
from ..call import LowerContext, Operator
from .convolution import convolution
from .elementwise import pointwise

_INT32, _UINT8 = DataType.INT32, DataType.UINT8
_BYTES = (DataType.INT8, _UINT8)

SCALE_MISFIT = "a scale does not fit its tensor"


class Quantised(NamedTuple):
    """A quantised operand, as a node's inputs give it. Any part may be absent."""

    levels: LazyTensor | None
    scale: LazyTensor | None
    zero: LazyTensor | None


def per_tensor(parameter: LazyTensor | None) -> LazyTensor | None:
    """Return a parameter that has one element as a scalar, which broadcasts to any shape."""
    if parameter is None:
        return None
    return replace(LazyTensor.filled((), parameter.item), inferred=None)


def _per_axis(
    call: LowerContext, parameter: LazyTensor | None, x: LazyTensor, axis: int
) -> LazyTensor | None:
    """Return a parameter, of one value or of one for each index on an axis, shaped to fit `x`."""
    if parameter is None or parameter.size == 1:
        return per_tensor(parameter)
    if parameter.rank == 1:
        call.sizes.unify(parameter.size, x.shape[axis], SCALE_MISFIT)
        trailing_ones = [1] * (x.rank - 1 - axis)
        return parameter.view((parameter.size, *trailing_ones), lambda at: at[:1])
    # In a batch of matrices, each has its own parameters: [..., rows, 1] or [..., 1, columns].
    matrix_axes = (x.rank - 2, x.rank - 1)
    expected = tuple(1 if k in matrix_axes and k != axis else n for k, n in enumerate(x.shape))
    call.sizes.unify_shapes(parameter.shape, expected, SCALE_MISFIT)
    return parameter


def per_row_and_column(
    call: LowerContext,
    a: LazyTensor,
    b: LazyTensor,
    of_a: LazyTensor | None,
    of_b: LazyTensor | None,
) -> tuple[LazyTensor | None, LazyTensor | None]:
    """Shape the parameters of `a @ b`, which may differ between rows of `a` and columns of `b`."""
    return _per_axis(call, of_a, a, a.rank - 2), _per_axis(call, of_b, b, b.rank - 1)


def _linear_parameter(call: LowerContext, position: int) -> LazyTensor | None:
    """Return a parameter of QuantizeLinear or DequantizeLinear, shaped to broadcast to input 0."""
    x, parameter = call[0], call.optional(position)
    if parameter is None or parameter.size == 1:
        return per_tensor(parameter)
    axis, block_size = call.axis(1), call.attribute("block_size", 0)
    if not block_size:
        call.sizes.require(parameter.rank, 1, 1, SCALE_MISFIT)
        return _per_axis(call, parameter, x, axis)
    blocks = splice(x.shape, axis, sym.ceildiv(x.shape[axis], block_size))
    call.sizes.unify_shapes(parameter.shape, blocks, SCALE_MISFIT)
    return parameter.view(x.shape, lambda at: splice(at, axis, at[axis] / block_size))


def _centred(levels: LazyTensor, zero: LazyTensor | None, dtype: DataType = _INT32) -> LazyTensor:
    """Return `levels - zero`, computed in `dtype`."""
    if not levels.dtype.is_integer() or (zero and zero.dtype != levels.dtype):
        raise invalid("a quantised tensor and its zero point are not integers of one type")

    def element(at: Index) -> Expr:
        level = cast(levels.at(at), dtype)
        zero_point = zero.broadcast(at) if zero else expr.ZERO
        return level if zero_point.number == 0 else level - cast(zero_point, dtype)

    return LazyTensor(dtype, levels.shape, element)


def dequantised(
    levels: LazyTensor, scale: LazyTensor | None, zero: LazyTensor | None, dtype: DataType = FLOAT
) -> LazyTensor:
    """Return `(levels - zero) * scale`, computed in float32 and not stored."""
    if scale is None:
        raise invalid("a scale is missing")
    centred = _centred(levels, zero, FLOAT)

    def element(at: Index) -> Expr:
        return cast(centred.at(at) * cast(scale.broadcast(at), FLOAT), dtype)

    return LazyTensor(dtype, levels.shape, element)


def _nearest_level(scaled: Expr, zero: Expr, dtype: DataType) -> Expr:
    """Round a value that is divided by its scale, add the zero point, and saturate."""
    level = apply("rint", scaled) + cast(zero, scaled.dtype)
    return cast(clamp(level, int(dtype.min), int(dtype.max)), dtype)


def quantise(
    call: LowerContext,
    x: LazyTensor,
    scale: LazyTensor | None,
    zero: LazyTensor | None,
    dtype: DataType,
) -> LazyTensor:
    """Return the levels of `dtype` that are nearest to `x`."""
    if not dtype.is_integer() or dtype.bitwidth > 16 or (zero and zero.dtype != dtype):
        raise invalid("its result and its zero point are not short integers of one type")

    def element(at: Index) -> Expr:
        scaled = cast(x.at(at), FLOAT)
        if scale:
            scaled /= cast(scale.broadcast(at), FLOAT)
        return _nearest_level(scaled, zero.broadcast(at) if zero else expr.ZERO, dtype)

    return call.builder.compute(x.shape, element)


def quantise_result(call: LowerContext, x: LazyTensor, scale_position: int) -> LazyTensor:
    """Quantise a node's result, by the scale at this input and the zero point at the next."""
    scale, zero = call[scale_position], call[scale_position + 1]
    return quantise(call, x, per_tensor(scale), per_tensor(zero), zero.dtype)


def _dequantize_linear(call: LowerContext) -> LazyTensor:
    dtype = supported(DataType(call.attribute("output_dtype") or call[1].dtype))
    x = dequantised(call[0], _linear_parameter(call, 1), _linear_parameter(call, 2), dtype)
    return call.builder.compute(x.shape, x.at) if x.reads_locals else x


def _quantize_linear(call: LowerContext) -> LazyTensor:
    zero = _linear_parameter(call, 2)
    dtype = supported(DataType(call.attribute("output_dtype") or (zero.dtype if zero else _UINT8)))
    return quantise(call, call[0], _linear_parameter(call, 1), zero, dtype)


def _dynamic_quantize_linear(call: LowerContext) -> list[LazyTensor]:
    """Return uint8 levels that span the input's range and 0, with their scale and zero point."""
    x, builder = call[0], call.builder

    def extreme(reduce_op: str) -> Expr:
        of_input = builder.reduce(reduce_op, (), x.shape, lambda _, at: x.at(at))
        return apply(reduce_op, of_input.item, 0)

    low, high = extreme("min"), extreme("max")
    scale = builder.compute((), lambda _: where(high.equals(low), 1, (high - low) / 255))
    zero = builder.compute((), lambda _: _nearest_level(-low / scale.item, expr.ZERO, _UINT8))
    return [quantise(call, x, scale, zero, _UINT8), scale, zero]


def integer_product(
    call: LowerContext,
    a: LazyTensor,
    b: LazyTensor,
    a_zero: LazyTensor | None,
    b_zero: LazyTensor | None,
) -> LazyTensor:
    """Return `(a - a_zero) @ (b - b_zero)` in int32."""
    if a.dtype not in _BYTES or b.dtype not in _BYTES:
        raise invalid("its operands are not bytes")
    a_zero, b_zero = per_row_and_column(call, a, b, a_zero, b_zero)
    return call.op("MatMul", _centred(a, a_zero), _centred(b, b_zero))


def _rescaled(total: Expr, a_scale: Expr, b_scale: Expr) -> Expr:
    return cast(total, FLOAT) * (a_scale * b_scale)


def scaled_product(call: LowerContext, a: Quantised, b: Quantised) -> LazyTensor:
    """Return the float32 product of two quantised matrices. Its sums are exact, in int32."""
    if not (a.levels and b.levels and a.scale and b.scale):
        raise invalid("an operand or its scale is missing")
    sums = integer_product(call, a.levels, b.levels, a.zero, b.zero)
    scales = filter(None, per_row_and_column(call, a.levels, b.levels, a.scale, b.scale))
    product = pointwise(call, _rescaled, [sums, *scales], FLOAT, lazy=True)
    call.sizes.unify_shapes(product.shape, sums.shape, SCALE_MISFIT)
    return product


def _matmul_integer(call: LowerContext) -> LazyTensor:
    return integer_product(call, call[0], call[1], call.optional(2), call.optional(3))


def _qlinear_matmul(call: LowerContext) -> LazyTensor:
    a, b = Quantised(call[0], call[1], call[2]), Quantised(call[3], call[4], call[5])
    return quantise_result(call, scaled_product(call, a, b), scale_position=6)


def _integer_convolution(
    call: LowerContext,
    x: LazyTensor,
    weights: LazyTensor,
    x_zero: LazyTensor | None,
    weights_zero: LazyTensor | None,
) -> LazyTensor:
    """Return the int32 convolution, with this node's attributes. A zero point may be per filter."""
    x = _centred(x, per_tensor(x_zero))
    weights = _centred(weights, _per_axis(call, weights_zero, weights, 0))
    return convolution(replace(call, inputs=[x, weights]))


def _conv_integer(call: LowerContext) -> LazyTensor:
    return _integer_convolution(call, call[0], call[1], call.optional(2), call.optional(3))


def _qlinear_conv(call: LowerContext) -> LazyTensor:
    """Lower QLinearConv, whose bias is an int32 that is added before the scales are applied."""
    x, x_scale, x_zero, weights, weights_scale, weights_zero = (call[k] for k in range(6))
    sums = _integer_convolution(call, x, weights, x_zero, weights_zero)
    bias = call.optional(8) or LazyTensor.filled((), expr.const(0, _INT32))
    parameters = [
        per_tensor(x_scale),
        _per_axis(call, weights_scale, sums, 1),
        _per_axis(call, bias, sums, 1),
    ]

    def formula(total: Expr, x_factor: Expr, weights_factor: Expr, offset: Expr) -> Expr:
        return _rescaled(total + offset, x_factor, weights_factor)

    y = pointwise(call, formula, [sums, *filter(None, parameters)], FLOAT, lazy=True)
    return quantise_result(call, y, scale_position=6)


OPERATORS: dict[str, Operator] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize_linear,
}
