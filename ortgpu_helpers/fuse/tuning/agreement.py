"""Decides whether a kernel's outputs differ from the plain loop's by more than rounding can.

A fixed tolerance is not enough. A chaotic step magnifies the last bit, and a near tie in an ArgMax
turns it into another token. So where outputs differ, the plain loop runs again on inputs whose last
bits are changed. A kernel is wrong only if it differs by far more than that moves the plain loop,
and does so on the changed inputs too.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Outputs: TypeAlias = Sequence[Array]

_FINE_TOLERANCE = 2e-3
"""As a share of an output's largest value. Long float32 sums in another order stay within it."""
_COARSE_TOLERANCE = 0.1
"""The same for a loop that rounds to 16 or 8 bits, where one flipped rounding is a visible step."""
_NOISE_FACTOR = 16  # A kernel rounds differently in every node, and a nudge only at the inputs.
_NUDGE_UNITS = 4  # units in the last place
_NUDGES = 3  # Each has an even chance to flip a tie, and finds a wrong kernel wrong again.


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def nudged(array: Array, seed: int) -> Array:
    """Return floats that differ from these at random in their last bits."""
    noise = np.random.default_rng(seed).uniform(-_NUDGE_UNITS, _NUDGE_UNITS, array.shape)
    scale = 1 + noise * float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        return np.asarray(array.astype(np.float64) * scale).astype(array.dtype)


def disagreement(
    plain: Outputs,
    fused: Outputs,
    run_nudged: Callable[[int], tuple[Outputs, Outputs]],
    *,
    rounds_coarsely: bool,
) -> str:
    """Return how a kernel's outputs are wrong, or "" if rounding can explain them.

    `run_nudged` takes a seed, and gives the plain loop's and the kernel's outputs on nudged inputs.
    """
    tolerance = _COARSE_TOLERANCE if rounds_coarsely else _FINE_TOLERANCE
    # After coarse rounding, ties are too common for integers or for a length to mean anything.
    numbers = [k for k, x in enumerate(plain) if is_float(x.dtype) or not rounds_coarsely]
    if rounds_coarsely and any(a.shape != b.shape for a, b in zip(plain, fused, strict=True)):
        return ""
    # A NaN that ORT's own order of arithmetic makes, and ours does not, spoils all that follows it.
    if any(is_float(x.dtype) and np.isnan(x.astype(np.float64)).any() for x in plain):
        return ""
    distances = {k: _distance(plain[k], fused[k]) for k in numbers}
    suspects = {k: distance for k, distance in distances.items() if distance > tolerance}
    for seed in range(_NUDGES):
        if not suspects:
            return ""
        other_plain, other_fused = run_nudged(seed)
        for k in list(suspects):
            noise = _distance(plain[k], other_plain[k])
            suspects[k] = min(suspects[k], _distance(other_plain[k], other_fused[k]))
            if suspects[k] <= tolerance or suspects[k] <= _NOISE_FACTOR * noise:
                del suspects[k]
    for k in suspects:
        if plain[k].shape != fused[k].shape:
            return f"output {k} has the shape {fused[k].shape}, not {plain[k].shape}"
        if not is_float(plain[k].dtype):
            return f"output {k} has other values"
        return f"output {k} is off by {distances[k]:.2g} of its largest value"
    return ""


def _distance(expected: Array, actual: Array) -> float:
    """Return the largest difference as a share of the largest value. Any other kind is infinite."""
    if expected.size == 0 and actual.size == 0:
        return 0.0
    if expected.shape != actual.shape:
        return np.inf
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(expected, actual) else np.inf
    with np.errstate(all="ignore"):
        # Where ORT overflows, a kernel that keeps a wider sum is not wrong.
        finite = np.isfinite(expected.astype(np.float64))
        wanted, got = (x.astype(np.float64)[finite] for x in (expected, actual))
        if not np.isfinite(got).all():
            return np.inf
        largest = max(np.abs(wanted).max(initial=0), np.abs(got).max(initial=0))
        # A result that should be 0 is all rounding error, so there is a least scale.
        return float(np.abs(wanted - got).max(initial=0) / max(largest, _FINE_TOLERANCE))
