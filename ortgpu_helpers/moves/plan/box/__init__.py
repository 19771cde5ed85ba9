"""Takes any simplified move of two or more items, and gives a step of kernels/box.cu.

A *box* is the part of the array that one block carries through shared memory. It has an extent
along every axis, so it can hold long runs of both the source and the output. Planning has three
parts, and this module packs their results:

- `shapes` chooses the box's extents.
- `sides` divides the box's loads, and its stores, among threads. It defines the terms for that.
- `banks` lays the box out in shared memory.
"""

import struct
from collections.abc import Sequence
from math import prod

import numpy as np

from .. import packing, variants
from ..axes import MoveAxis, locality_key
from ..conflicts import Ints
from ..hardware import WORD_BYTES, ceil_div, items_per_word
from ..launch import Step
from ..tuning import Tuning
from . import banks, shapes
from .sides import MAX_SLOTS, MAX_THREADS, Edge, Side

# The lengths of two arrays in box.cu, and the sizes of their entries.
_MAX_DIGITS, _DIGIT_BYTES = 12, 32
_MAX_GRID_AXES, _GRID_AXIS_BYTES = 33, 48


def plan(
    axes: Sequence[MoveAxis], width: int, alignments: tuple[int, int], why: str, tuning: Tuning
) -> Step:
    """Return the step for a move. `alignments` holds the source's, and then the output's."""
    box = shapes.choose(axes, width, alignments, tuning)
    layout = banks.arrange(box, width)
    grid = sorted(shapes.grid(axes, box.extents), key=lambda axis: locality_key(axis.step))
    geometry = (  # `Boxes` in box.cu
        _pack_side(box.loads, [axis.src for axis in axes], layout, width)
        + _pack_side(box.stores, [axis.dst for axis in axes], layout, width)
        + struct.pack("I12x", len(grid))
        + packing.zero_padded(map(_pack_grid_axis, grid), _MAX_GRID_AXES * _GRID_AXIS_BYTES)
    )
    shape = " x ".join(str(edge.extent) for edge in reversed(box.edges))
    return Step(
        family="box",
        width=width,
        variant=variants.box(width),
        grid=(prod(axis.step.extent for axis in grid),),
        block=(max(box.loads.threads, box.stores.threads),),
        geometry=np.void(geometry),
        why=(
            f"{why}: boxes of {shape} items, read in runs of {box.read_run_bytes:,} bytes "
            f"and written in runs of {box.write_run_bytes:,}"
        ),
        shared_bytes=int(layout.nbytes[0]),
    )


def _pack_grid_axis(axis: shapes.GridAxis) -> bytes:
    """Return box.cu's `Step`."""
    step, overlap = axis
    last = step.extent - 1
    return packing.divisor(step.extent) + struct.pack(
        "=I4q", last, step.src, step.dst, overlap.src, overlap.dst
    )


def _pack_side(side: Side, strides: list[int], layout: banks.BankLayout, width: int) -> bytes:
    """Return box.cu's `Side`. `strides` are those of the side's array in global memory."""
    # If the last slot axis ends unevenly, the threads past `long_runs` skip its last step.
    long_runs, fewer_slots = side.runs, 0
    if side.remainder:
        long_runs = side.runs // side.digits[-1].extent * side.remainder
        fewer_slots = side.slot_count - side.slot_count // side.slot_axes[-1].steps
    first_loose = side.first_loose_thread if side.loose_items else MAX_THREADS
    # A packed run with loose items may start inside a word.
    skew_mask = WORD_BYTES - 1 if side.packed_rank and side.loose_items else 0
    positions = _slot_positions(side, len(strides))
    digits = (_pack_digit(digit, layout) for digit in side.digits)
    return b"".join(
        [
            struct.pack("2I", side.packed_rank, len(side.digits)),
            struct.pack("2I", side.runs, long_runs),
            struct.pack("2I", side.slot_count, fewer_slots),
            struct.pack("2I", first_loose, skew_mask),
            packing.divisor(side.word_threads or 1),
            packing.divisor(side.loose_items or 1),
            struct.pack("I4x", side.words * items_per_word(width)),
            packing.zero_padded(digits, _MAX_DIGITS * _DIGIT_BYTES),
            (positions @ np.array(strides, np.int64)).tobytes(),  # Each slot's global offset.
            layout.offsets(positions).astype(np.uint32).tobytes(),  # Each slot's shared offset.
        ]
    )


def _slot_positions(side: Side, rank: int) -> Ints:
    """Return each slot's position relative to a thread's first, in the shape [MAX_SLOTS, axis]."""
    positions = np.zeros((MAX_SLOTS, rank), np.int64)
    numbers = np.arange(side.slot_count)
    for slot_axis in side.slot_axes:
        numbers, digit = np.divmod(numbers, slot_axis.steps)
        positions[: side.slot_count, slot_axis.axis] = digit * slot_axis.spacing
    return positions


def _pack_digit(digit: Edge, layout: banks.BankLayout) -> bytes:
    """Return box.cu's `Digit`."""
    magic = ceil_div(1 << 32, digit.extent)  # The high half of a product with this is a quotient.
    at = 0, digit.axis
    return (
        struct.pack("2I", digit.extent, magic)
        + struct.pack("3I4x", layout.strides[at], layout.pads[at], layout.shifts[at])
        + struct.pack("q", digit.stride)
    )
