"""The inference rules for operators that compute: elementwise ones, reductions and products.

Each rule takes a site (see `site`) and gives the facts of the node's outputs. Where the inputs'
elements are known integers, so are the result's, provided that ORT's kernel computes them exactly:

    s = [batch, 4];  Mul(s, 2)   ->   INT64[2] = [2*batch, 8]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import facts, ops
from ..facts import Fact
from . import overflow
from .overflow import MAX_EXACT_INTEGER
from .site import COMPARISONS, InferContext, Rule

UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf
    Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""".split()
)
"""The elementwise operators whose result has the shape of their first input."""

BROADCASTING = (COMPARISONS - UNARY) | frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub
    Sum Where Xor""".split()
)
"""The elementwise operators that broadcast their inputs together."""

_SAME_SHAPE = """CumSum Hardmax LogSoftmax LpNormalization RMSNormalization ReverseSequence Scatter
    ScatterElements ScatterND Softmax TensorScatter Trilu""".split()

_FLOATS = tuple(MAX_EXACT_INTEGER)  # The only float types whose elements are followed.

# `assume` is offered only for types that reach this far below zero. A narrower or an unsigned type
# wraps in ordinary use, so the check would often fail.
_MIN_RANGE_TO_ASSUME = 2**24

# An int64 has this many more bits of magnitude than a float64 holds exactly.
_BITS_LOST_IN_FLOAT64 = 63 - 53


def _in_output_type(site: InferContext, x: Int | None) -> Int | None:
    """Return `x` as the node's output type stores it, or None if that is unknown."""
    dtype = site.dtype
    if x is None or dtype is None:
        return None
    if dtype == ir.DataType.BOOL:
        return _as_boolean(x) if site.node.op_type in ("Cast", "CastLike") else x
    if overflow.fits(x, dtype):
        return x
    wraps = dtype not in _FLOATS and site[0].dtype not in _FLOATS
    if isinstance(x, int):
        if dtype == ir.DataType.FLOAT and abs(x) <= MAX_EXACT_INTEGER[ir.DataType.DOUBLE]:
            return int(np.float32(x))
        return overflow.wrapped(x, dtype) if wraps else None
    lo, hi = overflow.value_range(dtype)
    if site.assume is not None and lo <= -_MIN_RANGE_TO_ASSUME:
        site.assume(x, lo, hi)
        return x
    return site.wrap(x, dtype) if wraps and site.wrap else None


def _exact_in_float64(site: InferContext, values: Iterable[Int]) -> bool:
    """Return whether these integers keep their values if the kernel computes in float64."""
    if site.dtype is not None and site.dtype.bitwidth < 64:
        return True
    return all(overflow.fits(x * 2**_BITS_LOST_IN_FLOAT64, ir.DataType.INT64) for x in values)


def _as_boolean(x: Int) -> Int:
    """Return an expression that is 0 where `x` is 0, and 1 elsewhere."""
    lo, hi = sym.bounds(x)
    return x if lo >= 0 and hi <= 1 else 1 - sym.equal(x, 0)


def _truncating_divide(a: Int, b: Int) -> Int | None:
    """Return `a / b` rounded towards zero, or None if `b` is 0 or its sign is unknown."""
    if sym.le(b, -1):
        a, b = -a, -b
    if b == 0 or not sym.le(0, b):
        return None
    if b == 1:
        return a
    return sym.maximum(a, 0) // b - sym.maximum(-a, 0) // b


def _divide(site: InferContext, a: Int, b: Int) -> Int | None:
    """Return an element of a Div. A quotient of floats is known only if it is a whole number."""
    if site.dtype not in _FLOATS:
        return _truncating_divide(a, b)
    return a // b if isinstance(b, int) and b != 0 and a % b == 0 else None


def _remainder(site: InferContext, a: Int, b: Int) -> Int | None:
    """Return an element of a Mod, which has the sign of `b` or, with `fmod`, the sign of `a`."""
    if not site.attribute("fmod", 0):
        return None if b == 0 else a % b
    quotient = _truncating_divide(a, b)
    if quotient is None or not _exact_in_float64(site, (a, b)):
        return None
    return a - quotient * b


# What each operator does to whole numbers, before the result is stored in the output's type.
_ARITHMETIC: dict[str, Callable[..., Int]] = {
    **dict.fromkeys(("Cast", "CastLike", "Ceil", "Floor", "Round"), lambda a: a),
    "Abs": lambda a: sym.maximum(a, -a),
    "Add": lambda a, b: a + b,
    "And": sym.minimum,
    "Equal": sym.equal,
    "Greater": lambda a, b: sym.less(b, a),
    "GreaterOrEqual": lambda a, b: sym.less(b - 1, a),
    "Less": sym.less,
    "LessOrEqual": lambda a, b: sym.less(a, b + 1),
    "Max": lambda *xs: functools.reduce(sym.maximum, xs),
    "Min": lambda *xs: functools.reduce(sym.minimum, xs),
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Not": lambda a: 1 - a,
    "Or": sym.maximum,
    "Relu": lambda a: sym.maximum(a, 0),
    "Sign": lambda a: sym.less(0, a) - sym.less(a, 0),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *xs: sum(xs),
    "Where": sym.select,
    "Xor": lambda a, b: 1 - sym.equal(a, b),
}


def _exact_element(site: InferContext, operands: list[Int | None]) -> Int | None:
    """Return one element of an elementwise result before any overflow, or None if it is unknown."""
    name = site.node.op_type
    # In these cases one operand decides the result, whatever the others are.
    if name == "Where" and operands[0] in (0, 1):
        return operands[1] if operands[0] else operands[2]
    if name == "And" and 0 in operands:
        return 0
    if name == "Or" and 1 in operands:
        return 1
    values = [x for x in operands if x is not None]
    if len(values) < len(operands):
        return None
    if name == "Sum" and len(values) > 2:  # The kernel rounds each partial sum.
        return None
    if name == "Clip":
        return _clip(site, values[0])
    if name == "Div":
        return _divide(site, *values)
    if name == "Mod":
        return _remainder(site, *values)
    return _ARITHMETIC[name](*values) if name in _ARITHMETIC else None


def _clip(site: InferContext, x: Int) -> Int | None:
    """Return an element of a Clip, or None if a limit is unknown or is a float attribute."""
    for name, apply_limit in (("min", sym.maximum), ("max", sym.minimum)):
        if name in site.node.attributes:
            return None
        index = ops.position(site.node, name)
        if index is None:
            continue
        limit = site[index].scalar
        if limit is None:
            return None
        x = apply_limit(x, limit)
    return x


def _elementwise(site: InferContext) -> Fact:
    """Infer any operator of `UNARY` or `BROADCASTING`."""
    name = site.node.op_type
    operands = range(1 if name in UNARY else len(site.inputs))
    shape = facts.broadcast_shapes(*(site.shape(k) for k in operands))
    if not any(site[k].formula for k in operands):
        return site.result(shape)

    def operand_at(k: int, index: Shape) -> Int | None:
        operand_index = facts.broadcast_index(index, site.shape(k), shape)
        return None if operand_index is None else site[k].at(operand_index)

    def formula(index: Shape) -> Int | None:
        ratio = site[0].ratio
        if ratio is not None and name in ("Ceil", "Floor"):
            return sym.ceildiv(*ratio) if name == "Ceil" else sym.floordiv(*ratio)
        elements = [operand_at(k, index) for k in operands]
        return _in_output_type(site, _exact_element(site, elements))

    result = site.result(shape, formula)
    if name == "Div" and site.dtype in _FLOATS and result.formula:
        return _with_ratio(site, result)
    return result


def _with_ratio(site: InferContext, quotient: Fact) -> Fact:
    """Add a float Div's operands to its fact, if a later Ceil or Floor would be exact."""
    a, b = site[0].scalar, site[1].scalar
    if a is None or not isinstance(b, int) or b == 0:
        return quotient
    # With one bit to spare in `a`, rounding cannot turn a fraction into a whole number.
    if _in_output_type(site, 2 * a) is None:
        return quotient
    return replace(quotient, ratio=(a, b) if b > 0 else (-a, -b))


# The reductions whose value is followed, each with the operator that it applies.
_COMBINERS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def _reduce(site: InferContext) -> Fact:
    """Infer a reduction. Its value is known if it reduces a few known integers to one."""
    shape = site.shape()
    reduced = ops.reduced_axes(site.node, site.inputs, len(shape))
    if site.attribute("keepdims", 1):
        sizes = [1 if axis in reduced else size for axis, size in enumerate(shape)]
    else:
        sizes = [size for axis, size in enumerate(shape) if axis not in reduced]
    combiner, values, dtype = _COMBINERS.get(site.node.op_type), site[0].values, site.dtype
    if combiner and values and sym.product(sizes) == 1 and dtype and dtype not in _FLOATS:
        total = functools.reduce(_ARITHMETIC[combiner], values)
        # Past its type's range, a kernel may either wrap or saturate.
        if overflow.fits(total, dtype) and _exact_in_float64(site, values):
            return site.result(sizes, lambda _: total)
    return site.result(sizes)


def _layer_normalization(site: InferContext) -> list[Fact]:
    """Infer the normalised result, the mean, and the inverse standard deviation."""
    shape, axis = site.shape(), site.axis(-1)
    stash_type = ir.DataType(site.attribute("stash_type", ir.DataType.FLOAT))
    statistic = Fact(stash_type, shape[:axis] + (1,) * (len(shape) - axis))
    return [site.result(shape), statistic, statistic]


def product_shape(a: Shape, b: Shape) -> Shape:
    """Return the shape of a MatMul's result. An operand of rank 1 contributes no axis."""
    rows = a[-2:-1]
    columns = b[-1:] if len(b) > 1 else ()
    return facts.broadcast_shapes(a[:-2], b[:-2]) + rows + columns


def _gemm(site: InferContext) -> Fact:
    """Infer a Gemm, whose result has rank 2 even if its operands' ranks are unknown."""
    if site[0].rank not in (None, 2):
        raise ops.Unknown("only matrices are followed")
    a, b = site[0].shape, site[1].shape
    rows = a[1 if site.attribute("transA") else 0] if a else site.fresh()
    columns = b[0 if site.attribute("transB") else 1] if b else site.fresh()
    return site.result((rows, columns))


def _einsum(site: InferContext) -> Fact:
    """Infer an Einsum, in which all the axes that share a label broadcast together."""
    shapes = [site.shape(k) for k in range(len(site.inputs))]
    operands, result = ops.einsum_labels(site.attribute("equation"), [*map(len, shapes)])
    sizes: dict[str, Int] = {}
    for labels, shape in zip(operands, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = sym.broadcast(sizes.get(label, 1), size)
    return site.result(sizes[label] for label in result)


def _top_k(site: InferContext) -> list[Fact]:
    """Infer the values and their indices. Before opset 10, `k` is an attribute."""
    shape = list(site.shape())
    shape[site.axis(-1)] = site.attribute("k") if len(site.inputs) == 1 else site.sizes(1)[0]
    return [site.result(shape), Fact(ir.DataType.INT64, tuple(shape))]


def _range(site: InferContext) -> Fact:
    """Infer a Range. Its length and its elements are known only if its step is a constant."""
    start, limit, step = (site[k].scalar for k in range(3))
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return site.result([site.fresh()])
    span = limit - start if step > 0 else start - limit
    length = sym.maximum(sym.ceildiv(span, abs(step)), 0)
    return site.result([length], lambda index: start + index[0] * step)


RULES: dict[str, Rule] = {
    **dict.fromkeys(UNARY | BROADCASTING, _elementwise),
    **dict.fromkeys((*ops.REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(_SAME_SHAPE, lambda site: site.result(site.shape())),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "MatMul": lambda site: site.result(product_shape(site.shape(0), site.shape(1))),
    "NonZero": lambda site: site.result([max(len(site.shape()), 1), site.fresh()]),
    "Range": _range,
    "TopK": _top_k,
}
