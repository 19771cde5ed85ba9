"""The evaluator's rules for operators that compute: elementwise, reductions and products."""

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
from .overflow import WHOLE_FLOATS
from .site import COMPARISONS, InferContext, Rule

UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf
    Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""".split()
)
"""Elementwise, with the shape of the first input."""

BROADCASTING = (COMPARISONS - UNARY) | frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub
    Sum Where Xor""".split()
)

_SAME_SHAPE = """CumSum Hardmax LogSoftmax LpNormalization RMSNormalization ReverseSequence Scatter
    ScatterElements ScatterND Softmax TensorScatter Trilu""".split()


def _fit(site: InferContext, x: Int | None) -> Int | None:
    """`x` as the node's output type holds it."""
    dtype = site.dtype
    if x is None or dtype is None:
        return None
    if dtype == ir.DataType.BOOL:
        return x if site.node.op_type not in ("Cast", "CastLike") else _truth(x)
    if overflow.fits(x, dtype):
        return x
    wraps = dtype not in WHOLE_FLOATS and site[0].dtype not in WHOLE_FLOATS
    if isinstance(x, int):
        if dtype == ir.DataType.FLOAT and abs(x) <= WHOLE_FLOATS[ir.DataType.DOUBLE]:
            return int(np.float32(x))
        return overflow.wrapped(x, dtype) if wraps else None
    lo, hi = overflow.value_range(dtype)
    if site.assume is not None and lo <= -(2**24):
        site.assume(x, lo, hi)
        return x
    return site.wrap(x, dtype) if wraps and site.wrap else None


def _in_doubles(site: InferContext, xs: Iterable[Int]) -> bool:
    """Whether these integers are the same if the kernel takes them through float64."""
    narrow = site.dtype is not None and site.dtype.bitwidth < 64
    return narrow or all(overflow.fits(x * 2**10, ir.DataType.INT64) for x in xs)


def _truth(x: Int) -> Int:
    lo, hi = sym.bounds(x)
    return x if lo >= 0 and hi <= 1 else 1 - sym.equal(x, 0)


def _truncated(a: Int, b: Int) -> Int | None:
    """`a / b` rounded towards zero."""
    if sym.le(b, -1):
        a, b = -a, -b
    if b == 0 or not sym.le(0, b):
        return None
    return a if b == 1 else sym.maximum(a, 0) // b - sym.maximum(-a, 0) // b


def _divide(site: InferContext, a: Int, b: Int) -> Int | None:
    if site.dtype not in WHOLE_FLOATS:
        return _truncated(a, b)
    return a // b if isinstance(b, int) and b != 0 and a % b == 0 else None


def _remainder(site: InferContext, a: Int, b: Int) -> Int | None:
    if not site.attribute("fmod", 0):
        return None if b == 0 else a % b
    quotient = _truncated(a, b)
    return None if quotient is None or not _in_doubles(site, (a, b)) else a - quotient * b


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


def _element(site: InferContext, operands: list[Int | None]) -> Int | None:
    name = site.node.op_type
    if name == "Where" and operands[0] in (0, 1):
        return operands[1] if operands[0] else operands[2]
    if name in ("And", "Or") and int(name == "Or") in operands:
        return int(name == "Or")
    known = [x for x in operands if x is not None]
    if len(known) < len(operands):
        return None
    if name == "Sum" and len(known) > 2:  # Each partial sum is rounded.
        return None
    if name == "Clip":
        return _clip(site, known[0])
    if name in ("Div", "Mod"):
        return (_divide if name == "Div" else _remainder)(site, *known)
    return _ARITHMETIC[name](*known) if name in _ARITHMETIC else None


def _clip(site: InferContext, x: Int) -> Int | None:
    for name, limit in (("min", sym.maximum), ("max", sym.minimum)):
        index = ops.position(site.node, name)
        bound = x if index is None else site[index].scalar
        if bound is None or name in site.node.attributes:
            return None
        x = limit(x, bound)
    return x


def _elementwise(site: InferContext) -> Fact:
    name = site.node.op_type
    count = 1 if name in UNARY else len(site.inputs)
    shape = facts.broadcast_shapes(*(site.shape(k) for k in range(count)))

    def formula(index: Shape) -> Int | None:
        if site[0].ratio is not None and name in ("Ceil", "Floor"):
            return (sym.ceildiv if name == "Ceil" else sym.floordiv)(*site[0].ratio)
        places = [facts.broadcast_index(index, site.shape(k), shape) for k in range(count)]
        operands = [None if at is None else site[k].at(at) for k, at in enumerate(places)]
        return _fit(site, _element(site, operands))

    result = site.result(shape, formula if any(site[k].formula for k in range(count)) else None)
    if name == "Div" and site.dtype in WHOLE_FLOATS and result.formula:
        a, b = site[0].scalar, site[1].scalar
        if a is not None and isinstance(b, int) and b != 0 and _fit(site, 2 * a) is not None:
            return replace(result, ratio=(a, b) if b > 0 else (-a, -b))
    return result


_FOLDS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def _reduce(site: InferContext) -> Fact:
    shape = site.shape()
    folded = ops.reduced_axes(site.node, site.inputs, len(shape))
    keep = site.attribute("keepdims", 1)
    sizes = [1 if k in folded else n for k, n in enumerate(shape) if keep or k not in folded]
    fold, values = _FOLDS.get(site.node.op_type), site[0].values
    if fold and values and sym.product(sizes) == 1 and site.dtype not in (None, *WHOLE_FLOATS):
        total = functools.reduce(_ARITHMETIC[fold], values)
        # Past its type's range, a kernel may wrap or saturate.
        if site.dtype and overflow.fits(total, site.dtype) and _in_doubles(site, values):
            return site.result(sizes, lambda _: total)
    return site.result(sizes)


def _layer_normalization(site: InferContext) -> list[Fact]:
    shape, axis = site.shape(), site.axis(-1)
    moment = Fact(
        ir.DataType(site.attribute("stash_type", 1)), shape[:axis] + (1,) * (len(shape) - axis)
    )
    return [site.result(shape), moment, moment]


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of a MatMul."""
    return facts.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]


def _gemm(site: InferContext) -> Fact:
    if site[0].rank not in (None, 2):
        raise ops.Unknown("only matrices are followed")
    sides = ((0, bool(site.attribute("transA"))), (1, not site.attribute("transB")))
    return site.result(site.shape(k)[axis] if site[k].shape else site.fresh() for k, axis in sides)


def _einsum(site: InferContext) -> Fact:
    shapes = [site.shape(k) for k in range(len(site.inputs))]
    operands, result = ops.einsum_labels(site.attribute("equation"), [*map(len, shapes)])
    sizes: dict[str, Int] = {}
    for labels, shape in zip(operands, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = sym.broadcast(sizes.get(label, 1), size)
    return site.result(sizes[label] for label in result)


def _top_k(site: InferContext) -> list[Fact]:
    shape = list(site.shape())
    shape[site.axis(-1)] = site.attribute("k") if len(site.inputs) == 1 else site.sizes(1)[0]
    return [site.result(shape), Fact(ir.DataType.INT64, tuple(shape))]


def _range(site: InferContext) -> Fact:
    start, limit, step = (site[k].scalar for k in range(3))
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return site.result([site.fresh()])
    span = limit - start if step > 0 else start - limit
    return site.result(
        [sym.maximum(sym.ceildiv(span, abs(step)), 0)], lambda i: start + i[0] * step
    )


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
