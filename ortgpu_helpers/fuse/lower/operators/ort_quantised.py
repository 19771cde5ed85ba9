"""The operators of com.microsoft that ORT's optimiser makes of quantised graphs."""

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
from .layers import Cell, lstm, recurrent
from .quantised import dequantised, integer_product, scaled_product, sides, single

_UINT8 = DataType.UINT8


def _three(call: LowerContext, k: int) -> list[LazyTensor | None]:
    """A tensor, its scale and its zero point."""
    return [call.optional(k + n) for n in range(3)]


def _real(call: LowerContext, k: int) -> LazyTensor:
    return dequantised(call[k], single(call[k + 1]), single(call.optional(k + 2)))


def _on_reals(lower: Callable[[LowerContext], LazyTensor], out: int, like: int = 0) -> Operator:
    """The result is of the type of one input, and its scale is the input `out`."""
    return lambda call: quantised.rounded(
        call, lower(call), single(call[out]), single(call.optional(out + 1)), call[like].dtype
    )


def _softmax(call: LowerContext) -> LazyTensor:
    if call.attribute("opset") < 13 and call.axis(-1) != call[0].rank - 1:
        raise Refusal(Kind.UNUSUAL_FORM, "a softmax over several axes is not fused")
    return call.op("Softmax", _real(call, 0), axis=call.axis(-1))


def _concat(call: LowerContext) -> LazyTensor:
    parts = (_real(call, k) for k in range(2, len(call.inputs), 3))
    return call.op("Concat", *parts, axis=call.attribute("axis"))


def _to_float(
    call: LowerContext, product: LazyTensor, bias: LazyTensor | None, dtype: DataType
) -> LazyTensor:
    if bias:
        call.sizes.same_shape(bias.shape, product.shape[-1:], "its bias does not fit its weights")
    operands = [product, *filter(None, [bias])]
    return pointwise(call, lambda y, shift=None: y if shift is None else y + shift, operands, dtype)


def _scales_in_order(first: LazyTensor, second: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Return the input's scale and then the weights'.

    ORT's optimiser saves the two in the order in which the model multiplied them. Its kernel tells
    them apart by their shapes, and so must we.
    """
    first_is_by_column = first.size != 1 and first.shape[-1] != 1
    second_is_by_row = second.rank > 1 and second.shape[-2] != 1
    is_reversed = first_is_by_column or (first.size == 1 and second_is_by_row)
    return (second, first) if is_reversed else (first, second)


def _integer_to_float(call: LowerContext) -> LazyTensor:
    a, b = ([call.optional(k + n) for n in (0, 2, 4)] for k in (0, 1))
    a[1], b[1] = _scales_in_order(call[2], call[3])
    return _to_float(call, scaled_product(call, a, b), call.optional(6), call[2].dtype)


def _dynamic_matmul(call: LowerContext) -> LazyTensor:
    product = scaled_product(call, [*call.apply("DynamicQuantizeLinear", call[0])], _three(call, 1))
    return _to_float(call, product, call.optional(4), call[0].dtype)


def _gemm(call: LowerContext) -> LazyTensor:
    a, b = (
        call[k].transposed((1, 0) if call.attribute(name) else (0, 1))
        for k, name in ((0, "transA"), (3, "transB"))
    )
    sums = integer_product(call, a, b, call[2], call.optional(5))
    sums = call.op("Add", sums, call[6]) if call.optional(6) else sums
    scales, alpha = sides(call, a, b, call[1], call[4]), call.attribute("alpha", 1.0)
    y = pointwise(
        call, lambda y, p, q: cast(y, FLOAT) * (p * q * alpha), [sums, *filter(None, scales)], FLOAT
    )
    if call.optional(7) is None:
        return y
    return quantised.rounded(call, y, single(call[7]), single(call[8]), call[8].dtype)


def _matmul_n_bits(call: LowerContext) -> LazyTensor:
    """The weights of each column lie in blocks, each with its own scale."""
    depth, width, block = (call.attribute(name) for name in ("K", "N", "block_size"))
    bits, zeros = call.attribute("bits", 4), call.optional(3)
    if bits not in (2, 4, 8) or call.optional(4) or call.attribute("weight_prepacked"):
        raise Refusal(Kind.UNUSUAL_FORM, "this packing of weights is not fused")
    blocks, each = -(-depth // block), 8 // bits

    def rows(x: LazyTensor, length: int) -> Callable[[Expr, Expr], Expr]:
        call.sizes.same(x.size, width * length, "its weights do not fit its attributes")
        return lambda row, k: x.at(expr.unflatten(row * length + k, x.shape))

    def packed(x: LazyTensor, count: int) -> Callable[[Expr, Expr], Expr]:
        byte = rows(x, -(-count // each))
        if x.dtype != _UINT8 or bits == 8:
            return byte
        return lambda row, k: apply(
            "and", apply("shr", byte(row, k / each), cast(k % each * bits, _UINT8)), 2**bits - 1
        )

    level, scale = packed(call[1], blocks * block), rows(call[2], blocks)
    zero = zeros and (packed if zeros.dtype == _UINT8 else rows)(zeros, blocks)

    def element(at: Index) -> Expr:
        k, n = at
        middle = cast(zero(n, k / block), FLOAT) if zero else 2 ** (bits - 1)
        return (cast(level(n, k), FLOAT) - middle) * widen(scale(n, k / block))

    x = LazyTensor(FLOAT, call[0].shape, lambda at: widen(call[0].at(at)))
    product = call.op("MatMul", x, LazyTensor(FLOAT, (depth, width), element))
    return _to_float(call, product, call.optional(5), call[0].dtype)


def _coarse(call: LowerContext, x: LazyTensor) -> LazyTensor:
    return call.op("DequantizeLinear", *call.apply("DynamicQuantizeLinear", x))


def _lstm(call: LowerContext) -> LazyTensor | list[LazyTensor]:
    """Its weights are [directions, inputs, gates], with a scale for each direction or gate."""

    def weights(x: LazyTensor, scale: LazyTensor, zero: LazyTensor) -> LazyTensor:
        def spread(given: LazyTensor) -> LazyTensor:
            wanted = x.shape[::2][: given.rank]
            call.sizes.same_shape(given.shape, wanted, "a scale does not fit its tensor")
            return given.view(x.shape, lambda at: at[::2][: given.rank])

        return dequantised(x, spread(scale), spread(zero)).transposed((0, 2, 1))

    def step(cell: Cell, x: LazyTensor, h: LazyTensor, c: LazyTensor) -> list[LazyTensor]:
        return lstm(cell, x, _coarse(call, h), c)

    given = (
        _coarse(call, call[0]),
        weights(call[1], call[8], call[9]),
        weights(call[2], call[10], call[11]),
    )
    plain = replace(call, inputs=[*given, *call.inputs[3:8]])
    return recurrent(step, 4, "Sigmoid", "Tanh", "Tanh")(plain)


OPERATORS: dict[str, Operator] = {
    "DequantizeLinear": quantised.OPERATORS["DequantizeLinear"],
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _integer_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _gemm,
    "QLinearAdd": _on_reals(lambda call: call.op("Add", _real(call, 0), _real(call, 3)), 6),
    "QLinearConcat": _on_reals(_concat, 0, 1),
    "QLinearLeakyRelu": _on_reals(
        lambda call: call.op("LeakyRelu", _real(call, 0), **call.attributes("alpha")), 3
    ),
    "QLinearMul": _on_reals(lambda call: call.op("Mul", _real(call, 0), _real(call, 3)), 6),
    "QLinearSigmoid": _on_reals(lambda call: call.op("Sigmoid", _real(call, 0)), 3),
    "QLinearSoftmax": _on_reals(_softmax, 3),
    "QLinearWhere": _on_reals(
        lambda call: call.op("Where", call[0], _real(call, 1), _real(call, 4)), 7, 1
    ),
    "QuantizeLinear": quantised.OPERATORS["QuantizeLinear"],
}
