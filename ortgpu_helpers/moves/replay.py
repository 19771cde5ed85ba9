"""Plans the GPU moves of Loop's ConcatOutput and Scan's Transpose, for native/run/slots.c to run.

Each function takes sizes and alignments, loads the kernels, and gives a plan as 64-bit words. The
C code caches those words, and launches from them without calling Python again. A plan is the
number of its steps, and then, for each step, a `_StepHeader` and the kernel's geometry.
"""

import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import replace

from ..device import Device
from .plan import checks, stack, transpose
from .plan.hardware import SECTOR_BYTES, ceil_div
from .plan.launch import Step
from .plan.tuning import DEFAULT

# Choosing a box takes milliseconds. A box gains little if the items are whole sectors and the
# array fits the L2 cache, so this tuning sends such arrays to `rows`, up to 16 MiB.
_AVOID_BOXES = replace(DEFAULT, small_bytes=16 << 20)
_WORD_BYTES = 8
_NO_SCALING = stack.Scaling(units_offset=0, units_per_input=0, units_per_block=0)


class _StepHeader(ctypes.Structure):
    """Mirrors `struct Step` of native/run/slots.c, up to its geometry."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("kernel", "blocks", "threads", "shared_bytes", "cooperative"),  # a `struct Launch`
            *("table", "offset"),
            *("units_offset", "units_per_input", "units_per_block"),
            "geometry_words",
        )
    )


def for_stack(gpu: Device, nbytes: int, alignment: int) -> list[int]:
    """Return a plan that stacks any number of inputs of `nbytes` each.

    Its steps are alternatives, one for each size of address table, and all their kernels are
    loaded here.
    """
    steps, scaling = stack.for_any_count(nbytes, alignment)
    return _pack(gpu, steps, scaling)


def for_swap(
    gpu: Device, rows: int, columns: int, item_bytes: int, src_alignment: int, dst_alignment: int
) -> list[int]:
    """Return a plan that transposes a contiguous matrix whose items have `item_bytes` bytes."""
    job = checks.transposition((rows, columns, item_bytes), (1, 0, 2), 1, None)
    tuning = _AVOID_BOXES if item_bytes >= SECTOR_BYTES else DEFAULT
    return _pack(gpu, transpose.steps(job, src_alignment, dst_alignment, tuning), _NO_SCALING)


def _pack(gpu: Device, steps: Sequence[Step], scaling: stack.Scaling) -> list[int]:
    """Load the kernels of the steps, and return the words of their plan."""
    words = array("q", [len(steps)])
    for step in steps:
        geometry = step.geometry.tobytes()
        geometry_words = ceil_div(len(geometry), _WORD_BYTES)
        header = _StepHeader(
            kernel=gpu.load(*step.variant).handle,
            blocks=step.grid[0],
            threads=step.block[0],
            shared_bytes=step.shared_bytes,
            cooperative=False,
            table=step.table,
            offset=step.dst_offset,
            units_offset=scaling.units_offset,
            units_per_input=scaling.units_per_input,
            units_per_block=scaling.units_per_block,
            geometry_words=geometry_words,
        )
        words.frombytes(bytes(header))
        words.frombytes(geometry.ljust(geometry_words * _WORD_BYTES, b"\0"))
    return words.tolist()
