"""Lowers arithmetic, comparisons, logic, activations and casts.

Most are one *formula*: a function from an expression for each operand's element to the result's.
`pointwise` does the rest, which is broadcasting, and computing half precision in float32.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import onnx_ir as ir

from ...ir import expr
from ...ir.expr import BOOL, DOUBLE, FLOAT16, Expr, Index, apply, cast, clamp, const, where, widen
from ..builder import LazyTensor, supported
from ..call import LowerContext, Operator

Formula = Callable[..., Expr]

_POW_TOLERANCE = 2.0**-50  # Relative: a few units in the last place of a float64.


def pointwise(
    call: LowerContext,
    formula: Formula,
    operands: list[LazyTensor] | None = None,
    dtype: ir.DataType | None = None,
    *,
    lazy: bool = False,
) -> LazyTensor:
    """Apply a formula to broadcast operands, which by default are the node's inputs.

    Half-precision operands are widened, and the result is rounded once. A `lazy` result is not
    stored, so whatever reads it computes it.
    """
    operands = operands or call.operands
    dtype = supported(dtype or call.inferred[0].dtype or operands[0].dtype)

    def element(at: Index) -> Expr:
        return cast(formula(*(widen(x.broadcast(at)) for x in operands)), dtype)

    shape = call.sizes.broadcast(*(x.shape for x in operands))
    return LazyTensor(dtype, shape, element) if lazy else call.builder.compute(shape, element)


def _operator(formula: Formula, **defaults: float | str) -> Operator:
    """Return the operator for a formula, which takes these attributes after its operands."""

    def lower(call: LowerContext) -> LazyTensor:
        attributes = [call.attribute(name, default) for name, default in defaults.items()]
        return pointwise(call, lambda *operands: formula(*operands, *attributes))

    return lower


def _only_feeds_products(value: ir.Value) -> bool:
    """Return whether only matrix products read a value. They can compute it as they load it."""
    return not value.is_graph_output() and all(
        user.op_type in ("FusedMatMul", "Gemm", "MatMul")
        or (user.op_type == "Transpose" and _only_feeds_products(user.outputs[0]))
        for user in value.consumers()
    )


def _multiply(call: LowerContext) -> LazyTensor:
    """Lower Mul. Exports of attention scale the whole cache of keys, which must not copy it."""
    factor, x = call.operands
    if factor.size != 1:
        factor, x = x, factor
    scales_a_cache = (
        factor.size == 1
        and x.size != 1
        and x.rank > 2
        and _only_feeds_products(call.node.outputs[0])
        and x.element.buffer is not None
    )
    return pointwise(call, operator.mul, lazy=scales_a_cache)


def _divide(call: LowerContext) -> LazyTensor:
    _check_integer_divisor(call)
    return pointwise(call, operator.truediv)


def _modulo(call: LowerContext) -> LazyTensor:
    """Lower Mod. The result has the divisor's sign, or with `fmod` the dividend's."""
    _check_integer_divisor(call)
    return pointwise(call, partial(apply, "rem" if call.attribute("fmod") else "mod"))


def _check_integer_divisor(call: LowerContext) -> None:
    """Emit a run-time check that input 1 has no zero, if it holds integers."""
    divisor = call[1]
    if not divisor.dtype.is_integer():
        return

    def is_nonzero(at: Index) -> Expr:
        x = divisor.broadcast(at)
        return ~x.equals(0) if x.number is None else const(x.number != 0, BOOL)

    fault = call.fault(ValueError, "integer division by zero")
    shape = call.sizes.broadcast(call[0].shape, divisor.shape)
    call.builder.check(shape, is_nonzero, lambda _: expr.ZERO, fault)


def _clip(call: LowerContext) -> LazyTensor:
    """Lower Clip, whose bounds are inputs, or before opset 11 attributes."""

    def formula(x: Expr) -> Expr:
        for position, attribute, op in ((1, "min", "max"), (2, "max", "min")):
            bound = call.optional(position)
            if bound is not None:
                x = apply(op, x, widen(bound.item))
            elif call.attribute(attribute) is not None:
                x = apply(op, x, call.attribute(attribute))
        return x

    return pointwise(call, formula, [call[0]])


def _comes_from_a_cast(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type in ("Cast", "CastLike")


def _cast(call: LowerContext) -> LazyTensor:
    """Lower Cast and CastLike. Weights that only products read are converted as they are loaded."""
    x = call[0]
    dtype = call[1].dtype if call.node.op_type == "CastLike" else ir.DataType(call.attribute("to"))
    if dtype == x.dtype:
        return x
    if x.dtype == FLOAT16 and _comes_from_a_cast(call.node.inputs[0]):
        # A model casts to float16 and straight back in order to round, on any device.
        rounded = LazyTensor(FLOAT16, x.shape, lambda at: apply("rounded", x.at(at)))
        return pointwise(call, lambda element: element, [rounded])
    source = x.element.buffer
    is_input = source is not None and source.kind == "input"
    lazy = is_input and _only_feeds_products(call.node.outputs[0])
    return pointwise(call, lambda element: element, [x], lazy=lazy)


# Formulas


def _variadic(op: str) -> Formula:
    """Return the formula that folds any number of operands with a binary operation."""
    return lambda *operands: reduce(partial(apply, op), operands)


def _as_float(x: Expr) -> Expr:
    return x if x.dtype.is_floating_point() else cast(x, DOUBLE)


def _math_function(op: str, x: Expr) -> Expr:
    """Return a function of the C library at `x`. Integers go through float64."""
    return apply(op, _as_float(x))


def _pow(base: Expr, exponent: Expr) -> Expr:
    """Return a power. That of an integer is exact wherever the exponent is a whole number."""
    if exponent.number is not None and exponent.number in (1, 2, 3):
        return reduce(operator.mul, [base] * int(exponent.number))
    if base.dtype.is_integer() and exponent.dtype.is_integer():
        return _integer_pow(base, exponent)
    dtype = base.dtype if base.dtype == exponent.dtype else DOUBLE
    power = apply("pow", cast(base, dtype), cast(exponent, dtype))
    if not base.dtype.is_integer():
        return power
    # CUDA's pow may fall just short of an integer, and the cast would then lose 1.
    nearest = apply("rint", power)
    is_close = apply("abs", power - nearest) <= apply("abs", nearest) * _POW_TOLERANCE
    inexact = cast(where(is_close, nearest, power), expr.INT64)
    return where(apply("rint", exponent).equals(exponent), _integer_pow(base, exponent), inexact)


def _integer_pow(base: Expr, exponent: Expr) -> Expr:
    return apply("ipow", cast(base, expr.INT64), cast(exponent, expr.INT64))


def _softplus(x: Expr) -> Expr:
    """Return log(1 + exp(x)), in a form that cannot overflow."""
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        curve = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


def _elu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, apply("expm1", x) * alpha, x)


def _celu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, apply("expm1", x / alpha) * alpha, x)


def _selu(x: Expr, alpha: float, gamma: float) -> Expr:
    return _elu(x, alpha) * gamma


def _leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return where(x < 0, x * slope, x)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clamp(x * alpha + beta, 0, 1)


def swish(x: Expr, alpha: float) -> Expr:
    return x * apply("sigmoid", x * alpha)


def _shrink(x: Expr, threshold: float, bias: float) -> Expr:
    x = _as_float(x)
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, const(0, x.dtype)))


def _is_inf(x: Expr, detect_negative: int, detect_positive: int) -> Expr:
    wanted = where(x < 0, const(detect_negative, BOOL), const(detect_positive, BOOL))
    return apply("isinf", x) & wanted


def _bit_shift(x: Expr, amount: Expr, direction: str) -> Expr:
    return apply("shl" if direction == "LEFT" else "shr", x, amount)


# The IR has an operation for each of these, under the same name in lower case.
_MATH_FUNCTIONS = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p
    Sigmoid Sin Sinh Sqrt Tan Tanh""".split()

_FORMULAS: dict[str, Formula] = {
    **{name: partial(_math_function, name.lower()) for name in _MATH_FUNCTIONS},
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
    "Abs": partial(apply, "abs"),
    "Add": operator.add,
    "Equal": Expr.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "IsNaN": partial(apply, "isnan"),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": _variadic("max"),
    "Mean": lambda *operands: _variadic("add")(*operands) / len(operands),
    "Min": _variadic("min"),
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Neg": operator.neg,
    "Pow": _pow,
    "PRelu": _leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: apply("max", x, 0),
    "Round": partial(apply, "rint"),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Sub": operator.sub,
    "Sum": _variadic("add"),
    "Where": where,
}

OPERATORS: dict[str, Operator] = {
    **{name: _operator(formula) for name, formula in _FORMULAS.items()},
    "BitShift": _operator(_bit_shift, direction=""),
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": _operator(_celu, alpha=1.0),
    "Clip": _clip,
    "Div": _divide,
    "Elu": _operator(_elu, alpha=1.0),
    "Gelu": _operator(_gelu, approximate="none"),
    "HardSigmoid": _operator(_hard_sigmoid, alpha=0.2, beta=0.5),
    "IsInf": _operator(_is_inf, detect_negative=1, detect_positive=1),
    "LeakyRelu": _operator(_leaky_relu, alpha=0.01),
    "Mod": _modulo,
    "Mul": _multiply,
    "Selu": _operator(_selu, alpha=1.67326319217, gamma=1.05070102214),
    "Shrink": _operator(_shrink, lambd=0.5, bias=0.0),
    "Swish": _operator(swish, alpha=1.0),
    "ThresholdedRelu": _operator(
        lambda x, alpha: where(x > alpha, x, const(0, x.dtype)), alpha=1.0
    ),
}
