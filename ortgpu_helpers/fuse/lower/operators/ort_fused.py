"""Lowers the operators of com.microsoft that ORT's optimiser makes of several of ONNX's own.

Each is taken apart again, into the operators that it was made of.
"""

from functools import partial

from ...refusal import Kind, Name, Refusal
from ..builder import LazyTensor
from ..call import LowerContext, Operator
from .elementwise import pointwise, swish

_CONV_ATTRIBUTES = "auto_pad", "dilations", "group", "pads", "strides"
# The attributes of an activation that FusedConv's `activation_params` lists, in order.
_ACTIVATION_PARAMETERS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}


def _add_inputs(call: LowerContext, x: LazyTensor, *positions: int) -> LazyTensor:
    """Return `x` plus those of these inputs that are present. None may be larger than `x`."""
    terms = [*filter(None, map(call.optional, positions))]
    total = call.op("Sum", x, *terms) if terms else x
    call.sizes.unify_shapes(total.shape, x.shape, "its bias is larger than its input")
    return total


def _activated(call: LowerContext, x: LazyTensor, attributes: dict[str, float]) -> LazyTensor:
    """Apply the operator that the node's `activation` names, if it names one."""
    name = call.attribute("activation")
    if not name:
        return x
    if name not in call.operators:
        raise Refusal(Kind.UNUSUAL_FORM, "its activation {} is not fused", (Name(name),))
    return call.op(name, x, **attributes)


def _fused_matmul(call: LowerContext) -> LazyTensor:
    """Lower a MatMul with a factor, and with either operand transposed."""
    operands = []
    for x, side in zip(call.operands, "AB", strict=True):
        perm = list(range(x.rank))
        if call.attribute(f"transBatch{side}"):  # The first axis moves behind the batch axes.
            perm.insert(x.rank - 2, perm.pop(0))
        if call.attribute(f"trans{side}"):
            perm[-2:] = reversed(perm[-2:])
        operands.append(x.transposed(perm))
    product, alpha = call.op("MatMul", *operands), call.attribute("alpha", 1)
    return product if alpha == 1 else pointwise(call, lambda y: y * alpha, [product])


def _fused_gemm(call: LowerContext) -> LazyTensor:
    y = call.op("Gemm", *call.inputs, **call.attributes("alpha", "beta", "transA", "transB"))
    attributes = {
        name: value
        for name in ("alpha", "beta", "gamma")
        if (value := call.attribute(f"activation_{name}")) is not None
    }
    return _activated(call, y, attributes)


def _fused_conv(call: LowerContext) -> LazyTensor:
    """Lower a Conv that is followed by the addition of input 3, and then by an activation."""
    y = call.op("Conv", *call.inputs[:3], **call.attributes(*_CONV_ATTRIBUTES))
    y = _add_inputs(call, y, 3)
    names = _ACTIVATION_PARAMETERS.get(call.attribute("activation"), ())
    values = call.attribute("activation_params", ())
    return _activated(call, y, dict(zip(names, values, strict=False)))


def _bias_gelu(call: LowerContext, approximate: str) -> LazyTensor:
    return call.op("Gelu", _add_inputs(call, call[0], 1), approximate=approximate)


def _quick_gelu(call: LowerContext) -> LazyTensor:
    return pointwise(call, partial(swish, alpha=call.attribute("alpha", 1.702)))


def _skip_normalization(
    call: LowerContext, op: str, parameters: tuple[int, ...], bias: int
) -> list[LazyTensor]:
    """Normalise the sum of input 0, the skip connection and a bias. That sum is the last result.

    `parameters` and `bias` are positions among the node's inputs.
    """
    total = _add_inputs(call, call[0], 1, bias)
    epsilon = call.attribute("epsilon", 1e-12)
    return [*call.apply(op, total, *map(call.optional, parameters), epsilon=epsilon), total]


OPERATORS: dict[str, Operator] = {
    "BiasGelu": partial(_bias_gelu, approximate="none"),
    "FastGelu": partial(_bias_gelu, approximate="tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda call: call.op("Gelu", call[0]),
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": partial(
        _skip_normalization, op="LayerNormalization", parameters=(2, 3), bias=4
    ),
    "SkipSimplifiedLayerNormalization": partial(
        _skip_normalization, op="RMSNormalization", parameters=(2,), bias=3
    ),
    "TransposeMatMul": _fused_matmul,
}
