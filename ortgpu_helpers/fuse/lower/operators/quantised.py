"""Quantised tensors and their products.

A dequantised weight is only an expression, which a product evaluates as it reads the stored bytes.
"""

from dataclasses import replace

from onnx_ir import DataType

from .... import symbolic as sym
from ...ir import expr
from ...ir.expr import FLOAT, Expr, Index, apply, cast, clamp, where
from ...refusal import invalid
from ..builder import LazyTensor, put, supported
from ..call import LowerContext, Operator
from .elementwise import pointwise

_INT32, _UINT8 = DataType.INT32, DataType.UINT8
_BYTES = (DataType.INT8, _UINT8)


def single(x: LazyTensor | None) -> LazyTensor | None:
    return x and replace(LazyTensor.filled((), x.item), inferred=None)


def along(
    call: LowerContext, given: LazyTensor | None, x: LazyTensor, axis: int
) -> LazyTensor | None:
    """A scale or a zero point for all of `x`, or for each index on an axis. It will broadcast."""
    if given is None or given.size == 1:
        return single(given)
    if given.rank != 1:
        wanted = [
            1 if k in (x.rank - 2, x.rank - 1) and k != axis else n for k, n in enumerate(x.shape)
        ]
        call.sizes.same_shape(given.shape, tuple(wanted), "a scale does not fit its tensor")
        return given
    call.sizes.same(given.size, x.shape[axis], "a scale does not fit its tensor")
    return given.view((given.size, *[1] * (x.rank - 1 - axis)), lambda at: at[:1])


def _parameter(call: LowerContext, k: int) -> LazyTensor | None:
    """That of a QuantizeLinear or a DequantizeLinear."""
    x, given, block = call[0], call.optional(k), call.attribute("block_size", 0)
    if given is None or given.size == 1:
        return single(given)
    axis = call.axis(1)
    if not block:
        call.sizes.require(given.rank, 1, 1, "a scale does not fit its tensor")
        return along(call, given, x, axis)
    blocks = put(x.shape, axis, sym.ceildiv(x.shape[axis], block))
    call.sizes.same_shape(given.shape, blocks, "a scale does not fit its tensor")
    return given.view(x.shape, lambda at: put(at, axis, at[axis] / block))


def centred(x: LazyTensor, zero: LazyTensor | None, dtype: DataType = _INT32) -> LazyTensor:
    if not x.dtype.is_integer() or (zero and zero.dtype != x.dtype):
        raise invalid("a quantised tensor and its zero point are not integers of one type")

    def element(at: Index) -> Expr:
        middle = zero.broadcast(at) if zero else expr.ZERO
        return (
            cast(x.at(at), dtype) - cast(middle, dtype)
            if middle.number != 0
            else cast(x.at(at), dtype)
        )

    return LazyTensor(dtype, x.shape, element)


def dequantised(
    x: LazyTensor, scale: LazyTensor | None, zero: LazyTensor | None, dtype: DataType = FLOAT
) -> LazyTensor:
    if scale is None:
        raise invalid("a scale is missing")
    steps = centred(x, zero, FLOAT)
    return LazyTensor(
        dtype, x.shape, lambda at: cast(steps.at(at) * cast(scale.broadcast(at), FLOAT), dtype)
    )


def _saturated(steps: Expr, zero: Expr, dtype: DataType) -> Expr:
    whole = apply("rint", steps) + cast(zero, steps.dtype)
    return cast(clamp(whole, int(dtype.min), int(dtype.max)), dtype)


def rounded(
    call: LowerContext,
    x: LazyTensor,
    scale: LazyTensor | None,
    zero: LazyTensor | None,
    dtype: DataType,
) -> LazyTensor:
    if not dtype.is_integer() or dtype.bitwidth > 16 or (zero and zero.dtype != dtype):
        raise invalid("its result and its zero point are not short integers of one type")

    def element(at: Index) -> Expr:
        steps = cast(x.at(at), FLOAT)
        steps = steps / cast(scale.broadcast(at), FLOAT) if scale else steps
        return _saturated(steps, zero.broadcast(at) if zero else expr.ZERO, dtype)

    return call.builder.compute(x.shape, element)


def _dequantize(call: LowerContext) -> LazyTensor:
    dtype = supported(DataType(call.attribute("output_dtype") or call[1].dtype))
    x = dequantised(call[0], _parameter(call, 1), _parameter(call, 2), dtype)
    changing = any(buffer.kind == "local" for buffer, _ in x.element.loads())
    return call.builder.compute(x.shape, x.at) if changing else x


def _quantize(call: LowerContext) -> LazyTensor:
    zero = _parameter(call, 2)
    dtype = supported(DataType(call.attribute("output_dtype") or (zero.dtype if zero else _UINT8)))
    return rounded(call, call[0], _parameter(call, 1), zero, dtype)


def _dynamic_quantize(call: LowerContext) -> list[LazyTensor]:
    x, builder = call[0], call.builder
    low, high = (
        apply(fold, builder.reduce(fold, (), x.shape, lambda _, at: x.at(at)).item, 0)
        for fold in ("min", "max")
    )
    scale = builder.compute((), lambda _: where(high.equals(low), 1, (high - low) / 255))
    zero = builder.compute((), lambda _: _saturated(-low / scale.item, expr.ZERO, _UINT8))
    return [rounded(call, x, scale, zero, _UINT8), scale, zero]


def sides(
    call: LowerContext,
    a: LazyTensor,
    b: LazyTensor,
    rows: LazyTensor | None,
    columns: LazyTensor | None,
) -> tuple[LazyTensor | None, LazyTensor | None]:
    """Scales or zero points, for the rows of `a` and the columns of `b`."""
    return along(call, rows, a, a.rank - 2), along(call, columns, b, b.rank - 1)


def integer_product(
    call: LowerContext, a: LazyTensor, b: LazyTensor, *zeros: LazyTensor | None
) -> LazyTensor:
    if a.dtype not in _BYTES or b.dtype not in _BYTES:
        raise invalid("its operands are not bytes")
    rows, columns = sides(call, a, b, *zeros)
    return call.op("MatMul", centred(a, rows), centred(b, columns))


def scaled_product(
    call: LowerContext, a: list[LazyTensor | None], b: list[LazyTensor | None]
) -> LazyTensor:
    """Each side is a tensor, its scale and its zero point. The result is float32."""
    (x, *left), (y, *right) = a, b
    if not (x and y and left[0] and right[0]):
        raise invalid("an operand or its scale is missing")
    sums = integer_product(call, x, y, left[1], right[1])
    scales = [*filter(None, sides(call, x, y, left[0], right[0]))]
    real = pointwise(
        call, lambda total, p, q: cast(total, FLOAT) * (p * q), [sums, *scales], FLOAT, lazy=True
    )
    call.sizes.same_shape(real.shape, sums.shape, "a scale does not fit its tensor")
    return real


def _qlinear_matmul(call: LowerContext) -> LazyTensor:
    product = scaled_product(call, [*call.operands[:3]], [*call.operands[3:6]])
    return rounded(call, product, single(call[6]), single(call[7]), call[7].dtype)


def _convolve(
    call: LowerContext, x: LazyTensor, w: LazyTensor, *zeros: LazyTensor | None
) -> LazyTensor:
    inputs = centred(x, single(zeros[0])), centred(w, along(call, zeros[1], w, 0))
    made = call.operators["Conv"](replace(call, inputs=inputs))
    assert isinstance(made, LazyTensor)
    return made


def _qlinear_conv(call: LowerContext) -> LazyTensor:
    sums = _convolve(call, call[0], call[3], call[2], call[5])
    bias = call.optional(8) or LazyTensor.filled((), expr.const(0, _INT32))
    factors = [single(call[1]), along(call, call[4], sums, 1), along(call, bias, sums, 1)]
    real = pointwise(
        call,
        lambda total, p, q, shift: cast(total + shift, FLOAT) * (p * q),
        [sums, *filter(None, factors)],
        FLOAT,
        lazy=True,
    )
    return rounded(call, real, single(call[6]), single(call[7]), call[7].dtype)


OPERATORS: dict[str, Operator] = {
    "ConvInteger": lambda call: _convolve(call, call[0], call[1], *map(call.optional, (2, 3))),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": lambda call: integer_product(
        call, call[0], call[1], *map(call.optional, (2, 3))
    ),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
