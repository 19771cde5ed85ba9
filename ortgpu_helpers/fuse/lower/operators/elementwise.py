"""Arithmetic, comparisons, logic, activations and casts, with broadcasting."""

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


def pointwise(
    call: LowerContext,
    formula: Formula,
    operands: list[LazyTensor] | None = None,
    dtype: ir.DataType | None = None,
    *,
    lazy: bool = False,
) -> LazyTensor:
    """Half-precision operands are widened, and the result is rounded once."""
    operands = operands or call.operands
    dtype = supported(dtype or call.inferred[0].dtype or operands[0].dtype)

    def element(at: Index) -> Expr:
        return cast(formula(*(widen(x.broadcast(at)) for x in operands)), dtype)

    shape = call.sizes.broadcast(*(x.shape for x in operands))
    return LazyTensor(dtype, shape, element) if lazy else call.builder.compute(shape, element)


def _for_products(value: ir.Value) -> bool:
    """Whether only matrix products read it, which take it as it is stored."""
    return not value.is_graph_output() and all(
        user.op_type in ("FusedMatMul", "Gemm", "MatMul")
        or (user.op_type == "Transpose" and _for_products(user.outputs[0]))
        for user in value.consumers()
    )


def _multiply(call: LowerContext) -> LazyTensor:
    """Exports of attention scale the whole cache of keys, which must not copy it."""
    factor, x = sorted(call.operands, key=lambda x: x.size != 1)
    lazy = factor.size == 1 != x.size and x.rank > 2 and _for_products(call.node.outputs[0])
    return pointwise(call, operator.mul, lazy=lazy and x.element.buffer is not None)


def _plain(formula: Formula) -> Operator:
    return lambda call: pointwise(call, formula)


def _tuned(formula: Formula, **defaults: float | str) -> Operator:
    """An operator whose attributes follow its operands as arguments."""
    return lambda call: pointwise(
        call, lambda *xs: formula(*xs, *(call.attribute(*item) for item in defaults.items()))
    )


def _variadic(op: str) -> Formula:
    def formula(*xs: Expr) -> Expr:
        return reduce(partial(apply, op), xs)

    return formula


def real(op: str, x: Expr) -> Expr:
    """A function of the C library. Integers go through float64."""
    return apply(op, x if x.dtype.is_floating_point() else cast(x, DOUBLE))


def _dividing(formula: Formula) -> Operator:
    def lower(call: LowerContext) -> LazyTensor | list[LazyTensor]:
        divisor = call[1]
        if divisor.dtype.is_integer():

            def nonzero(at: Index) -> Expr:
                x = divisor.broadcast(at)
                return ~x.equals(0) if x.number is None else const(x.number != 0, BOOL)

            fault = call.fault(ValueError, "integer division by zero")
            shape = call.sizes.broadcast(call[0].shape, divisor.shape)
            call.builder.check(shape, nonzero, lambda _: expr.ZERO, fault)
        return _tuned(formula, fmod=0)(call)

    return lower


def _mod(a: Expr, b: Expr, fmod: int) -> Expr:
    return a % b if fmod else apply("mod", a, b)


def _pow(a: Expr, b: Expr) -> Expr:
    if b.number in (1, 2, 3):
        return reduce(operator.mul, [a] * int(b.number or 0))
    if a.dtype.is_integer() and b.dtype.is_integer():
        return apply("ipow", cast(a, expr.INT64), cast(b, expr.INT64))
    dtype = a.dtype if a.dtype == b.dtype else DOUBLE
    power = apply("pow", cast(a, dtype), cast(b, dtype))
    if not a.dtype.is_integer():
        return power
    # CUDA's pow may fall just short of a whole result, which would then lose 1.
    whole = apply("rint", power)
    near = where(apply("abs", power - whole) <= apply("abs", whole) * 2.0**-50, whole, power)
    exact = apply("ipow", cast(a, expr.INT64), cast(b, expr.INT64))
    return where(apply("rint", b).equals(b), exact, cast(near, expr.INT64))


def _softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        curve = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


def _elu(x: Expr, alpha: float) -> Expr:
    return where(x < 0, apply("expm1", x) * alpha, x)


def _shrink(x: Expr, lambd: float, bias: float) -> Expr:
    x = x if x.dtype.is_floating_point() else cast(x, DOUBLE)
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, const(0, x.dtype)))


def _is_inf(x: Expr, negative: int, positive: int) -> Expr:
    return apply("isinf", x) & where(x < 0, const(negative, BOOL), const(positive, BOOL))


def _clip(call: LowerContext) -> LazyTensor:
    def formula(x: Expr) -> Expr:
        for k, name, op in ((1, "min", "max"), (2, "max", "min")):
            if (bound := call.optional(k)) is not None:
                x = apply(op, x, widen(bound.item))
            elif call.attribute(name) is not None:
                x = apply(op, x, call.attribute(name))
        return x

    return pointwise(call, formula, [call[0]])


def _is_cast(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type in ("Cast", "CastLike")


def _cast(call: LowerContext) -> LazyTensor:
    dtype = call[1].dtype if call.node.op_type == "CastLike" else ir.DataType(call.attribute("to"))
    if dtype == call[0].dtype:
        return call[0]
    if call[0].dtype == FLOAT16 and _is_cast(call.node.inputs[0]):
        # A model casts to float16 and straight back in order to round, on any device.
        held = LazyTensor(FLOAT16, call[0].shape, lambda at: apply("rounded", call[0].at(at)))
        return pointwise(call, lambda x: x, [held])
    weights = call[0].element.buffer
    lazy = weights is not None and weights.kind == "input" and _for_products(call.node.outputs[0])
    return pointwise(call, lambda x: x, [call[0]], lazy=lazy)


_LIBRARY = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sigmoid
    Sin Sinh Sqrt Tan Tanh""".split()

_FORMULAS: dict[str, Formula] = {
    **{name: partial(real, name.lower()) for name in _LIBRARY},
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
    "Abs": partial(apply, "abs"),
    "Add": operator.add,
    "Equal": Expr.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsNaN": partial(apply, "isnan"),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": _variadic("max"),
    "Mean": lambda *xs: _variadic("add")(*xs) / len(xs),
    "Min": _variadic("min"),
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Neg": operator.neg,
    "Pow": _pow,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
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
    **{name: _plain(formula) for name, formula in _FORMULAS.items()},
    "BitShift": _tuned(
        lambda x, n, way: apply("shl" if way == "LEFT" else "shr", x, n), direction=""
    ),
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": _tuned(lambda x, a: where(x < 0, apply("expm1", x / a) * a, x), alpha=1.0),
    "Clip": _clip,
    "Div": _dividing(lambda a, b, _: a / b),
    "Elu": _tuned(_elu, alpha=1.0),
    "Gelu": _tuned(_gelu, approximate="none"),
    "HardSigmoid": _tuned(lambda x, a, b: clamp(x * a + b, 0, 1), alpha=0.2, beta=0.5),
    "IsInf": _tuned(_is_inf, detect_negative=1, detect_positive=1),
    "LeakyRelu": _tuned(lambda x, a: where(x < 0, x * a, x), alpha=0.01),
    "Mod": _dividing(_mod),
    "Mul": _multiply,
    "Selu": _tuned(lambda x, a, g: _elu(x, a) * g, alpha=1.67326319217, gamma=1.05070102214),
    "Shrink": _tuned(_shrink, lambd=0.5, bias=0.0),
    "Swish": _tuned(lambda x, a: x * apply("sigmoid", x * a), alpha=1.0),
    "ThresholdedRelu": _tuned(lambda x, a: where(x > a, x, const(0, x.dtype)), alpha=1.0),
}
