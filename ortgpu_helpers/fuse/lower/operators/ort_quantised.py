"""Lowers the quantised operators of com.microsoft, which ORT's quantiser and optimiser write.

`quantised` defines the terms. Most of these operators take each operand as three inputs in a row:
its levels, its scale and its zero point.
"""

import operator
from collections.abc import Callable
from dataclasses import replace

from onnx_ir import DataType

from ...ir import expr
from ...ir.expr import FLOAT, Expr, Index, apply, cast, widen
from ...refusal import Kind, Refusal
from ..builder import LazyTensor
from ..call import LowerContext, Operator
from . import quantised
from .elementwise import pointwise
from .quantised import (
    SCALE_MISFIT,
    Quantised,
    dequantised,
    integer_product,
    per_row_and_column,
    per_tensor,
    quantise,
    quantise_result,
    scaled_product,
)
from .recurrent import LSTM, Cell, lstm_step

_UINT8 = DataType.UINT8

_Matrix = Callable[[Expr, Expr], Expr]
"""From a row and a position in it to the element there."""


# Operators that dequantise their operands, apply one of ONNX's operators, and quantise its result


def _float_operand(call: LowerContext, position: int) -> LazyTensor:
    """Return the dequantised operand whose three inputs start at this position."""
    scale, zero = call[position + 1], call.optional(position + 2)
    return dequantised(call[position], per_tensor(scale), per_tensor(zero))


def _requantised(
    in_floats: Callable[[LowerContext], LazyTensor], scale_position: int, type_position: int = 0
) -> Operator:
    """Return the operator that quantises a result. Two inputs give its scale and its type."""

    def lower(call: LowerContext) -> LazyTensor:
        y = in_floats(call)
        scale, zero = call[scale_position], call.optional(scale_position + 1)
        return quantise(call, y, per_tensor(scale), per_tensor(zero), call[type_position].dtype)

    return lower


def _add(call: LowerContext) -> LazyTensor:
    return call.op("Add", _float_operand(call, 0), _float_operand(call, 3))


def _multiply(call: LowerContext) -> LazyTensor:
    return call.op("Mul", _float_operand(call, 0), _float_operand(call, 3))


def _leaky_relu(call: LowerContext) -> LazyTensor:
    return call.op("LeakyRelu", _float_operand(call, 0), **call.attributes("alpha"))


def _sigmoid(call: LowerContext) -> LazyTensor:
    return call.op("Sigmoid", _float_operand(call, 0))


def _where(call: LowerContext) -> LazyTensor:
    return call.op("Where", call[0], _float_operand(call, 1), _float_operand(call, 4))


def _softmax(call: LowerContext) -> LazyTensor:
    """Lower QLinearSoftmax. Before opset 13, it runs over its axis and all later ones together."""
    if call.attribute("opset") < 13 and call.axis(-1) != call[0].rank - 1:
        raise Refusal(Kind.UNUSUAL_FORM, "a softmax over several axes is not fused")
    return call.op("Softmax", _float_operand(call, 0), axis=call.axis(-1))


def _concat(call: LowerContext) -> LazyTensor:
    """Lower QLinearConcat, whose result's scale and zero point come before the operands."""
    parts = (_float_operand(call, k) for k in range(2, len(call.inputs), 3))
    return call.op("Concat", *parts, axis=call.attribute("axis"))


# Products


def _with_bias(
    call: LowerContext, product: LazyTensor, bias: LazyTensor | None, dtype: DataType
) -> LazyTensor:
    """Return a product as `dtype`, after adding the bias for each column if there is one."""
    if bias is None:
        return pointwise(call, lambda y: y, [product], dtype)
    call.sizes.unify_shapes(bias.shape, product.shape[-1:], "its bias does not fit its weights")
    return pointwise(call, operator.add, [product, bias], dtype)


def _scales_in_order(first: LazyTensor, second: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Return the input's scale and then the weights'.

    ORT's optimiser saves the two in the order in which the model multiplied them. Its kernel tells
    them apart by their shapes, and so must we.
    """
    first_is_by_column = first.size != 1 and first.shape[-1] != 1
    second_is_by_row = second.rank > 1 and second.shape[-2] != 1
    is_reversed = first_is_by_column or (first.size == 1 and second_is_by_row)
    return (second, first) if is_reversed else (first, second)


def _matmul_integer_to_float(call: LowerContext) -> LazyTensor:
    """Lower a product whose inputs are both levels, both scales, both zero points, and a bias."""
    a_scale, b_scale = _scales_in_order(call[2], call[3])
    a = Quantised(call.optional(0), a_scale, call.optional(4))
    b = Quantised(call.optional(1), b_scale, call.optional(5))
    return _with_bias(call, scaled_product(call, a, b), call.optional(6), call[2].dtype)


def _dynamic_quantize_matmul(call: LowerContext) -> LazyTensor:
    """Lower a product whose inputs are a float matrix, the quantised weights, and a bias."""
    a = Quantised(*call.apply("DynamicQuantizeLinear", call[0]))
    b = Quantised(call.optional(1), call.optional(2), call.optional(3))
    return _with_bias(call, scaled_product(call, a, b), call.optional(4), call[0].dtype)


def _qgemm(call: LowerContext) -> LazyTensor:
    """Lower QGemm. After its operands come an int32 bias and the result's parameters, if any."""
    a = call[0].transposed((1, 0) if call.attribute("transA") else (0, 1))
    b = call[3].transposed((1, 0) if call.attribute("transB") else (0, 1))
    sums = integer_product(call, a, b, call[2], call.optional(5))
    if bias := call.optional(6):
        sums = call.op("Add", sums, bias)
    scales = per_row_and_column(call, a, b, call[1], call[4])
    alpha: float = call.attribute("alpha", 1.0)

    def formula(total: Expr, a_scale: Expr, b_scale: Expr) -> Expr:
        return cast(total, FLOAT) * (a_scale * b_scale * alpha)

    y = pointwise(call, formula, [sums, *filter(None, scales)], FLOAT)
    return y if call.optional(7) is None else quantise_result(call, y, scale_position=7)


def _matmul_n_bits(call: LowerContext) -> LazyTensor:
    """Lower a product with [K, N] weights of 2, 4 or 8 bits.

    The weights are stored a column at a time, packed into bytes from the low bits up. A column is
    cut into blocks, each of which has its own scale and zero point.
    """
    depth, columns, block_size = (call.attribute(name) for name in ("K", "N", "block_size"))
    bits, group_indices = call.attribute("bits", 4), call.optional(4)
    if bits not in (2, 4, 8) or group_indices or call.attribute("weight_prepacked"):
        raise Refusal(Kind.UNUSUAL_FORM, "this packing of weights is not fused")
    blocks, per_byte = -(-depth // block_size), 8 // bits

    def by_column(x: LazyTensor, length: int) -> _Matrix:
        """Read a tensor of any shape as `length` elements for each column."""
        call.sizes.unify(x.size, columns * length, "its weights do not fit its attributes")
        return lambda column, k: x.at(expr.unflatten(column * length + k, x.shape))

    def unpacked(x: LazyTensor, length: int) -> _Matrix:
        """Read a tensor of bytes as `length` levels for each column."""
        byte = by_column(x, -(-length // per_byte))
        if x.dtype != _UINT8 or bits == 8:
            return byte

        def level(column: Expr, k: Expr) -> Expr:
            shifted = apply("shr", byte(column, k / per_byte), cast(k % per_byte * bits, _UINT8))
            return apply("and", shifted, 2**bits - 1)

        return level

    levels = unpacked(call[1], blocks * block_size)
    scales = by_column(call[2], blocks)
    zeros, stored_zeros = None, call.optional(3)
    if stored_zeros is not None:
        read = unpacked if stored_zeros.dtype == _UINT8 else by_column
        zeros = read(stored_zeros, blocks)

    def weight(at: Index) -> Expr:
        k, column = at
        block = k / block_size
        zero = cast(zeros(column, block), FLOAT) if zeros else 2 ** (bits - 1)
        return (cast(levels(column, k), FLOAT) - zero) * widen(scales(column, block))

    x = LazyTensor(FLOAT, call[0].shape, lambda at: widen(call[0].at(at)))
    product = call.op("MatMul", x, LazyTensor(FLOAT, (depth, columns), weight))
    return _with_bias(call, product, call.optional(5), call[0].dtype)


def _through_uint8(call: LowerContext, x: LazyTensor) -> LazyTensor:
    """Return `x` with the error that quantising it dynamically gives it."""
    return call.op("DequantizeLinear", *call.apply("DynamicQuantizeLinear", x))


def _lstm_weights(
    call: LowerContext, levels: LazyTensor, scale: LazyTensor, zero: LazyTensor
) -> LazyTensor:
    """Return the weights of a DynamicQuantizeLSTM as floats, in the layout of ONNX's LSTM.

    They are stored as [directions, inputs, gates], with parameters of [directions] or of
    [directions, gates].
    """

    def expanded(parameter: LazyTensor) -> LazyTensor:
        axes = (0, 2)[: parameter.rank]
        call.sizes.unify_shapes(parameter.shape, tuple(levels.shape[k] for k in axes), SCALE_MISFIT)
        return parameter.view(levels.shape, lambda at: [at[k] for k in axes])

    return dequantised(levels, expanded(scale), expanded(zero)).transposed((0, 2, 1))


def _dynamic_quantize_lstm(call: LowerContext) -> list[LazyTensor]:
    """Lower an LSTM whose last four inputs are the scale and the zero point of W and of R."""

    def step(cell: Cell, x: LazyTensor, h: LazyTensor, c: LazyTensor) -> list[LazyTensor]:
        return lstm_step(cell, x, _through_uint8(call, h), c)

    x = _through_uint8(call, call[0])
    input_weights = _lstm_weights(call, call[1], call[8], call[9])
    recurrent_weights = _lstm_weights(call, call[2], call[10], call[11])
    as_lstm = replace(call, inputs=[x, input_weights, recurrent_weights, *call.inputs[3:8]])
    return replace(LSTM, step=step)(as_lstm)


OPERATORS: dict[str, Operator] = {
    "DequantizeLinear": quantised.OPERATORS["DequantizeLinear"],
    "DynamicQuantizeLSTM": _dynamic_quantize_lstm,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _qgemm,
    "QLinearAdd": _requantised(_add, scale_position=6),
    "QLinearConcat": _requantised(_concat, scale_position=0, type_position=1),
    "QLinearLeakyRelu": _requantised(_leaky_relu, scale_position=3),
    "QLinearMul": _requantised(_multiply, scale_position=6),
    "QLinearSigmoid": _requantised(_sigmoid, scale_position=3),
    "QLinearSoftmax": _requantised(_softmax, scale_position=3),
    "QLinearWhere": _requantised(_where, scale_position=7, type_position=1),
    "QuantizeLinear": quantised.OPERATORS["QuantizeLinear"],
}
