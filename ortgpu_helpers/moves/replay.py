"""Plans for the two slots on a GPU, as ort/shim/run/slots.c replays them."""

from array import array
from collections.abc import Sequence

from ..device import Device
from .plan import checks, stack, transpose
from .plan.launch import Step


def for_stack(gpu: Device, nbytes: int, alignment: int) -> list[int]:
    """It serves any number of inputs, so the kernels for all are loaded now."""
    steps, growth = stack.for_any_count(nbytes, alignment)
    return _words(gpu, steps, growth)


def for_swap(gpu: Device, a: int, b: int, item: int, *alignments: int) -> list[int]:
    """From [a, b, item bytes] to [b, a, item bytes]."""
    job = checks.transposition((a, b, item), (1, 0, 2), 1, None)
    return _words(gpu, transpose.steps(job, *alignments), (0, 0, 0))


def _words(gpu: Device, steps: Sequence[Step], growth: tuple[int, int, int]) -> list[int]:
    words = [len(steps)]
    for step in steps:
        geometry = step.geometry.tobytes()
        padded = array("q", geometry + bytes(-len(geometry) % 8))
        words += gpu.load(*step.variant).handle, *step.grid, *step.block, step.shared_bytes, False
        words += step.table, step.offset, *growth, len(padded), *padded
    return words
