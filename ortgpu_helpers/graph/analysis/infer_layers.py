"""Shapes for windows, and for the operators that ORT's optimiser and scikit-learn write.

Only `Analysis` uses these. It asks ONNX about any operator that has no rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import facts, ops
from ..facts import Fact
from . import infer_math
from .infer_math import product_shape
from .site import InferContext, Rule


def _windows(site: InferContext, kernel: Sequence[Int], *, pool: bool = False) -> list[Int]:
    """How many places a window takes on each spatial axis, as ORT's kernels count them."""
    sizes, mode = site.shape()[2:], site.attribute("auto_pad", "NOTSET")
    rank, up = len(sizes), site.attribute("ceil_mode", 0)
    strides, dilations = (site.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and site.attribute("pads")) or [0] * 2 * rank
    found: list[Int] = []
    for k, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        slack = size + pads[k] + pads[rank + k] - dilations[k] * (kernel[k] - 1) - 1
        if mode.startswith("SAME"):
            plain = dilations[k] == 1 and not up and sym.le(stride, kernel[k])
            found.append(sym.ceildiv(size, stride) if plain else site.fresh())
        elif pool and stride > 1 and not sym.le(0, slack):
            found.append(site.fresh())  # Releases differ on a window that is longer than the input.
        elif up:  # A last window must start before the padding.
            last = sym.ceildiv(slack, stride)
            found.append(sym.maximum(last + sym.less(last * stride, size + pads[k]), 0))
        else:
            found.append(sym.maximum(slack // stride + 1, 0))
    return found


def _conv(site: InferContext, weight: int = 1) -> Shape:
    filters, _, *kernel = site.shape(weight)
    return site.shape()[0], filters, *_windows(site, kernel)


def _pool(site: InferContext) -> list[Fact]:
    shape = (*site.shape()[:2], *_windows(site, site.attribute("kernel_shape"), pool=True))
    return [site.result(shape), Fact(ir.DataType.INT64, shape)]


def _fused_matmul(site: InferContext) -> Fact:
    a, b = site.shape(0), site.shape(1)
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        raise ops.Unknown("its batch axes are transposed")
    a, b = (
        (*shape[:-2], *shape[-2:][::-1]) if site.attribute(name) else shape
        for shape, name in ((a, "transA"), (b, "transB"))
    )
    return site.result(product_shape(a, b))


def _same(site: InferContext) -> Fact:
    return site.result(site.shape())


def _floats(site: InferContext) -> Fact:
    return Fact(ir.DataType.FLOAT, site[0].shape)


def _skip_normalization(site: InferContext) -> list[Fact]:
    return [_same(site), Fact(), Fact(), _same(site)]


_ONNX: dict[str, Rule] = {
    "BitCast": lambda site: Fact(ir.DataType(site.attribute("to")), site[0].shape),
    "CumProd": _same,
    "Conv": lambda site: site.result(_conv(site)),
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
    **dict.fromkeys(
        ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        lambda site: Fact(
            site[2].dtype,
            site[0].shape and site[1].shape and product_shape(site.shape(0), site.shape(1)),
        ),
    ),
    "FusedConv": _ONNX["Conv"],
    "FusedGemm": infer_math.RULES["Gemm"],
    "FusedMatMul": _fused_matmul,
    "MatMulNBits": lambda site: site.result((*site.shape()[:-1], site.attribute("N"))),
}

_ML: dict[str, Rule] = {
    **dict.fromkeys(("Normalizer", "Scaler"), _floats),
    **dict.fromkeys(("Binarizer", "Imputer"), _same),
}

RULES = {"": _ONNX, "com.microsoft": _MICROSOFT, "ai.onnx.ml": _ML}
"""By domain, then by operator."""
