"""The custom ops of the domain `ortgpu`, which every session has: Transpose and Concat.

Each is a shape function and a call into `arrays`, put together by the public `custom_op`.
"""

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from . import arrays
from .ort.custom import OpArg, OpContext, custom_op

DOMAIN = "ortgpu"
ArrayShape = tuple[int, ...]


def _transposed_shape(shape: ArrayShape, *, perm: Sequence[int] | None = None) -> ArrayShape:
    return tuple(shape[axis] for axis in arrays.permutation(perm, len(shape)))


@custom_op(DOMAIN, "Transpose", inputs=["any"], outputs=["any"], shape=_transposed_shape)
def _transpose(x: Any, *, out: Any, context: OpContext, perm: Sequence[int] | None = None) -> None:
    arrays.transpose(x, perm, out=out, stream=context.stream, device=context.device)


def _concatenated_shape(*shapes: ArrayShape, axis: int = 0) -> ArrayShape:
    """Return the output's shape. Inputs that do not fit are reported when the op runs."""
    first = shapes[0]
    axis = normalize_axis_index(axis, len(first), "axis")
    total = sum(shape[axis] for shape in shapes if len(shape) == len(first))
    return (*first[:axis], total, *first[axis + 1 :])


def _concatenate(*pieces: Any, out: Any, context: OpContext, axis: int = 0) -> None:
    arrays.concatenate(pieces, axis, out=out, stream=context.stream, device=context.device)


BUILT_IN = (
    _transpose,
    # ONNX's name for it, and NumPy's.
    *(
        custom_op(
            DOMAIN,
            name,
            inputs=[OpArg("any", variadic=True)],
            outputs=["any"],
            shape=_concatenated_shape,
        )(_concatenate)
        for name in ("Concat", "Concatenate")
    ),
)
