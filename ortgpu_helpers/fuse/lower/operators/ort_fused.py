"""The operators of com.microsoft that ORT's optimiser makes of several of ONNX's own."""

from ...ir.expr import apply
from ...refusal import Kind, Name, Refusal
from ..builder import LazyTensor
from ..call import LowerContext, Operator
from .elementwise import pointwise

_CONVOLUTION = "auto_pad", "dilations", "group", "pads", "strides"
_SETTINGS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}


def _plus(call: LowerContext, x: LazyTensor, *others: int) -> LazyTensor:
    """`x` and those of these inputs that are given, none of which may be larger."""
    terms = [*filter(None, map(call.optional, others))]
    total = call.op("Sum", x, *terms) if terms else x
    call.sizes.same_shape(total.shape, x.shape, "its bias is larger than its input")
    return total


def _activated(call: LowerContext, x: LazyTensor, settings: dict[str, float]) -> LazyTensor:
    name = call.attribute("activation")
    if name and name not in call.operators:
        raise Refusal(Kind.UNUSUAL_FORM, "its activation {} is not fused", (Name(name),))
    return call.op(name, x, **settings) if name else x


def _matmul(call: LowerContext) -> LazyTensor:
    operands = []
    for x, side in zip(call.operands, "AB", strict=True):
        perm = [*range(x.rank)]
        if call.attribute(f"transBatch{side}"):
            perm.insert(x.rank - 2, perm.pop(0))
        if call.attribute(f"trans{side}"):
            perm[-2:] = perm[-2:][::-1]
        operands.append(x.transposed(perm))
    product, alpha = call.op("MatMul", *operands), call.attribute("alpha", 1)
    return product if alpha == 1 else pointwise(call, lambda y: y * alpha, [product])


def _gemm(call: LowerContext) -> LazyTensor:
    y = call.op("Gemm", *call.inputs, **call.attributes("alpha", "beta", "transA", "transB"))
    given = call.attributes("activation_alpha", "activation_beta", "activation_gamma")
    return _activated(call, y, {name.removeprefix("activation_"): x for name, x in given.items()})


def _convolution(call: LowerContext) -> LazyTensor:
    y = _plus(call, call.op("Conv", *call.inputs[:3], **call.attributes(*_CONVOLUTION)), 3)
    names = _SETTINGS.get(call.attribute("activation"), ())
    return _activated(
        call, y, dict(zip(names, call.attribute("activation_params", ()), strict=False))
    )


def _skip(op: str, *parameters: int) -> Operator:
    """The bias is the input after the normalisation's own."""

    def lower(call: LowerContext) -> list[LazyTensor]:
        total = _plus(call, call[0], 1, parameters[-1] + 1)
        epsilon = call.attribute("epsilon", 1e-12)
        return [*call.apply(op, total, *map(call.optional, parameters), epsilon=epsilon), total]

    return lower


OPERATORS: dict[str, Operator] = {
    "BiasGelu": lambda call: call.op("Gelu", _plus(call, call[0], 1)),
    "FastGelu": lambda call: call.op("Gelu", _plus(call, call[0], 1), approximate="tanh"),
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": lambda call: call.op("Gelu", call[0]),
    "QuickGelu": lambda call: pointwise(
        call, lambda x: x * apply("sigmoid", x * call.attribute("alpha", 1.702))
    ),
    "SkipLayerNormalization": _skip("LayerNormalization", 2, 3),
    "SkipSimplifiedLayerNormalization": _skip("RMSNormalization", 2),
    "TransposeMatMul": _matmul,
}
