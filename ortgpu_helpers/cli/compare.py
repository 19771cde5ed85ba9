"""Takes a model's outputs and the expected ones, and describes the first difference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .files import flatten

# From sm_80 on, the CUDA provider's products have 10 bits of precision unless it is told this.
NO_TF32 = {"use_tf32": "0"}

# These are relative and absolute. They allow for sums in another order, over many steps of a loop.
_TOLERANCES = 1e-3, 1e-4
_NARROW_TOLERANCES = 1e-2, 1e-2  # for floats of under 32 bits, which have 3 digits at most


def difference(
    names: Sequence[str],
    got: Sequence[Any],
    wanted: Sequence[Any],
    rtol: float | None = None,
    atol: float | None = None,
) -> str:
    """Describe the first thing that differs, or return "". Only floats have a tolerance."""
    if len(got) != len(wanted):
        return f"there are {len(got)} outputs, but {len(wanted)} expected ones"
    for name, got_value, wanted_value in zip(names, got, wanted, strict=True):
        got_arrays, wanted_arrays = flatten(name, got_value), flatten(name, wanted_value)
        if got_arrays.keys() != wanted_arrays.keys():
            return f"{name!r} has {len(got_arrays)} items, not {len(wanted_arrays)}"
        for key, array in got_arrays.items():
            if problem := _array_difference(array, wanted_arrays[key], rtol, atol):
                return f"{key!r} {problem}"
    return ""


def _array_difference(got: Any, wanted: Any, rtol: float | None, atol: float | None) -> str:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
    if "float" in got.dtype.name or got.dtype.kind == "c":
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        default_rtol, default_atol = _NARROW_TOLERANCES if got.dtype.itemsize < 4 else _TOLERANCES
        rtol = default_rtol if rtol is None else rtol
        atol = default_atol if atol is None else atol
        right = np.isclose(got.astype(wide), wanted.astype(wide), rtol, atol, equal_nan=True)
    else:
        right = np.asarray(got == wanted)
    if right.all():
        return ""
    at = tuple(map(int, np.unravel_index(np.argmin(right), got.shape)))
    wrong = right.size - np.count_nonzero(right)
    return f"differs in {wrong:,} of {got.size:,} items; at {at} it is {got[at]}, not {wanted[at]}"
