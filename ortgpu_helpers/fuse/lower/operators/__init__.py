"""The one table that both accepts and translates operators. If, Loop and Scan are in `control`.

An operator of another domain than ONNX's own has that before its name.
"""

from ..call import Operator
from . import (
    attention,
    cumulative,
    elementwise,
    indexing,
    layers,
    layout,
    ort_fused,
    ort_quantised,
    products,
    quantised,
    random,
    reductions,
    top_k,
)

_ONNX = (
    attention,
    cumulative,
    elementwise,
    indexing,
    layers,
    layout,
    products,
    quantised,
    random,
    reductions,
    top_k,
)

OPERATORS: dict[str, Operator] = {
    **{name: lower for module in _ONNX for name, lower in module.OPERATORS.items()},
    **{
        f"com.microsoft.{name}": lower
        for module in (ort_fused, ort_quantised)
        for name, lower in module.OPERATORS.items()
    },
}
