"""The one table that says both which operators fuse and how each is lowered.

Each entry takes a `LowerContext` and returns the node's results as `LazyTensor`s. The key of an
operator that is not ONNX's own starts with its domain. If, Loop and Scan are in `control`.
"""

from ..call import Operator
from . import (
    attention,
    convolution,
    cumulative,
    elementwise,
    indexing,
    layout,
    normalisations,
    ort_fused,
    ort_quantised,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    top_k,
)

_OF_ONNX = (
    attention,
    convolution,
    cumulative,
    elementwise,
    indexing,
    layout,
    normalisations,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    top_k,
)
_OF_ORT = (ort_fused, ort_quantised)

OPERATORS: dict[str, Operator] = {
    **{name: lower for module in _OF_ONNX for name, lower in module.OPERATORS.items()},
    **{
        f"com.microsoft.{name}": lower
        for module in _OF_ORT
        for name, lower in module.OPERATORS.items()
    },
}
