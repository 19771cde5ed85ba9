"""Plans for the two slots on a GPU, as native/run/slots.c replays them."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from ..device import Device
from .plan import checks, stack, transpose
from .plan.launch import Step
from .plan.tuning import DEFAULT

# The search for a box takes milliseconds. It gains little where whole sectors move within L2.
_SECTOR, _NO_SEARCH = 32, replace(DEFAULT, small_bytes=16 << 20)


def for_stack(gpu: Device, nbytes: int, alignment: int) -> list[int]:
    """It serves any number of inputs, so the kernels for all are loaded now."""
    steps, growth = stack.for_any_count(nbytes, alignment)
    return _words(gpu, steps, growth)


def for_swap(gpu: Device, a: int, b: int, item: int, src: int, dst: int) -> list[int]:
    """From [a, b, item bytes] to [b, a, item bytes], given the alignments of both."""
    job = checks.transposition((a, b, item), (1, 0, 2), 1, None)
    tuning = _NO_SEARCH if item >= _SECTOR else DEFAULT
    return _words(gpu, transpose.steps(job, src, dst, tuning), (0, 0, 0))


def _words(gpu: Device, steps: Sequence[Step], growth: tuple[int, int, int]) -> list[int]:
    words = [len(steps)]
    for step in steps:
        geometry = step.geometry.tobytes()
        padded = array("q", geometry + bytes(-len(geometry) % 8))
        words += gpu.load(*step.variant).handle, *step.grid, *step.block, step.shared_bytes, False
        words += step.table, step.offset, *growth, len(padded), *padded
    return words
