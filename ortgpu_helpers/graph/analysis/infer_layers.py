"""Shape rules for convolutions and pools, and for what ORT's optimiser and scikit-learn write.

These rules give a type and a shape, but no elements. Only `Analysis` uses them. Where an operator
has no rule here either, or its rule finds no shape, `Analysis` asks ONNX through `schema`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import facts, ops
from ..facts import Fact
from . import infer_math
from .infer_math import product_shape
from .site import InferContext, Rule


def _window_counts(site: InferContext, kernel: Sequence[Int], *, pool: bool = False) -> list[Int]:
    """Return how many positions a window takes on each spatial axis, as ORT counts them."""
    sizes = site.shape()[2:]
    rank = len(sizes)
    auto_pad = site.attribute("auto_pad", "NOTSET")
    ceil_mode = site.attribute("ceil_mode", 0)
    strides = site.attribute("strides") or [1] * rank
    dilations = site.attribute("dilations") or [1] * rank
    pads = site.attribute("pads")
    if auto_pad != "NOTSET" or not pads:
        pads = [0] * (2 * rank)
    counts: list[Int] = []
    for k, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        extent = dilations[k] * (kernel[k] - 1) + 1
        slack = size + pads[k] + pads[rank + k] - extent  # how far the window can move
        if auto_pad.startswith("SAME"):
            is_simple = dilations[k] == 1 and not ceil_mode and sym.le(stride, kernel[k])
            counts.append(sym.ceildiv(size, stride) if is_simple else site.fresh())
        elif pool and stride > 1 and not sym.le(0, slack):
            counts.append(site.fresh())  # ORT's releases differ on a window longer than the input.
        elif ceil_mode:  # The last window counts only if it starts before the padding at the end.
            last = sym.ceildiv(slack, stride)
            counts.append(sym.maximum(last + sym.less(last * stride, size + pads[k]), 0))
        else:
            counts.append(sym.maximum(slack // stride + 1, 0))
    return counts


def _conv(site: InferContext) -> Fact:
    filters, _, *kernel = site.shape(1)
    return site.result((site.shape()[0], filters, *_window_counts(site, kernel)))


def _pool(site: InferContext) -> list[Fact]:
    """Infer a pool's values and, for MaxPool, their indices."""
    shape = (*site.shape()[:2], *_window_counts(site, site.attribute("kernel_shape"), pool=True))
    return [site.result(shape), Fact(ir.DataType.INT64, shape)]


def _fused_matmul(site: InferContext) -> Fact:
    """Infer a MatMul whose operands may have their last two axes swapped first."""
    a, b = site.shape(0), site.shape(1)
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        raise ops.Unknown("its batch axes are transposed")
    if site.attribute("transA"):
        a = (*a[:-2], *reversed(a[-2:]))
    if site.attribute("transB"):
        b = (*b[:-2], *reversed(b[-2:]))
    return site.result(product_shape(a, b))


def _scaled_matmul(site: InferContext) -> Fact:
    """Infer a quantised MatMul whose result has the type of the scale in input 2."""
    a, b = site[0].shape, site[1].shape
    return Fact(site[2].dtype, a and b and product_shape(a, b))


def _same(site: InferContext) -> Fact:
    """Infer a result with the type and the shape of the first input."""
    return site.result(site.shape())


def _same_as_float(site: InferContext) -> Fact:
    return Fact(ir.DataType.FLOAT, site[0].shape)


def _skip_normalization(site: InferContext) -> list[Fact]:
    """Infer the normalised result, and the sum in output 3. The two statistics stay unknown."""
    return [_same(site), Fact(), Fact(), _same(site)]


_ONNX: dict[str, Rule] = {
    "BitCast": lambda site: Fact(ir.DataType(site.attribute("to")), site[0].shape),
    "CumProd": _same,
    "Conv": _conv,
    "SimplifiedLayerNormalization": lambda site: replace(_same(site), dtype=site[1].dtype),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
}

_MICROSOFT: dict[str, Rule] = {
    **dict.fromkeys(
        """BiasGelu BiasSoftmax FastGelu Gelu QLinearLeakyRelu QLinearSigmoid QLinearSoftmax
        QuickGelu RotaryEmbedding""".split(),
        _same,
    ),
    **dict.fromkeys(
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_normalization
    ),
    **dict.fromkeys(
        ("QLinearAdd", "QLinearMul"),
        lambda site: site.result(facts.broadcast_shapes(site.shape(0), site.shape(3))),
    ),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _scaled_matmul),
    "FusedConv": _conv,
    "FusedGemm": infer_math.RULES["Gemm"],
    "FusedMatMul": _fused_matmul,
    "MatMulNBits": lambda site: site.result((*site.shape()[:-1], site.attribute("N"))),
}

_ML: dict[str, Rule] = {
    **dict.fromkeys(("Normalizer", "Scaler"), _same_as_float),
    **dict.fromkeys(("Binarizer", "Imputer"), _same),
}

RULES = {"": _ONNX, "com.microsoft": _MICROSOFT, "ai.onnx.ml": _ML}
"""The rules by domain, and then by operator."""
