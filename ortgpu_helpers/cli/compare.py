"""Compares a model's outputs with the expected ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .files import flatten

# From sm_80 on, the CUDA provider's products have 10 bits of precision unless it is told this.
NO_TF32 = {"use_tf32": "0"}


def difference(
    names: Sequence[str],
    got: Sequence[Any],
    wanted: Sequence[Any],
    rtol: float | None = None,
    atol: float | None = None,
) -> str:
    """The first thing that differs, or nothing. Only floating-point types have a tolerance."""
    if len(got) != len(wanted):
        return f"there are {len(got)} outputs, but {len(wanted)} expected ones"
    for name, ours, theirs in zip(names, got, wanted, strict=True):
        mine, right = flatten(name, ours), flatten(name, theirs)
        if mine.keys() != right.keys():
            return f"{name!r} has {len(mine)} items, not {len(right)}"
        for key in mine:
            if problem := _array_difference(mine[key], right[key], rtol, atol):
                return f"{key!r} {problem}"
    return ""


def _array_difference(got: Any, wanted: Any, rtol: float | None, atol: float | None) -> str:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
    if "float" in got.dtype.name or got.dtype.kind == "c":
        narrow, wide = got.dtype.itemsize < 4, np.complex128 if got.dtype.kind == "c" else float
        rtol = (1e-2 if narrow else 1e-3) if rtol is None else rtol
        atol = (1e-2 if narrow else 1e-4) if atol is None else atol
        right = np.isclose(got.astype(wide), wanted.astype(wide), rtol, atol, equal_nan=True)
    else:
        right = np.asarray(got == wanted)
    if right.all():
        return ""
    at = tuple(map(int, np.unravel_index(np.argmin(right), got.shape)))
    wrong = right.size - np.count_nonzero(right)
    return f"differs in {wrong:,} of {got.size:,} items; at {at} it is {got[at]}, not {wanted[at]}"
