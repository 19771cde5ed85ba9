"""Plans kernels/box.cu, which takes any move of two items or more."""

import struct
from collections.abc import Sequence
from math import prod

import numpy as np

from .. import variants
from ..axes import MoveAxis, ceil_div, divisor, filled, nearest_first
from ..launch import Step
from ..tuning import Tuning
from . import banks, shapes
from .sides import MOST_SLOTS, MOST_THREADS, Side

_DIGITS, _STEPS = 12, 33


def plan(
    axes: Sequence[MoveAxis], width: int, alignments: tuple[int, int], why: str, tuning: Tuning
) -> Step:
    box = shapes.choose(axes, width, alignments, tuning)
    layout = banks.arrange(box, width)
    grid = sorted(shapes.grid(axes, box.extents), key=lambda pair: nearest_first(pair[0]))
    steps = (
        divisor(step.extent) + struct.pack("=I4q", step.extent - 1, *step[1:], *back[1:])
        for step, back in grid
    )
    geometry = (
        _side(box.loads, [axis.src for axis in axes], layout, width)
        + _side(box.stores, [axis.dst for axis in axes], layout, width)
        + struct.pack("I12x", len(grid))
        + filled(steps, 48 * _STEPS)
    )
    shape = " x ".join(str(edge.extent) for edge in reversed(box.edges))
    why += ": boxes of {} items, read in runs of {:,} bytes and written in runs of {:,}".format(
        shape, *box.run_bytes
    )
    blocks = prod(step.extent for step, _ in grid)
    threads, shared_bytes = max(box.loads.threads, box.stores.threads), int(layout.size[0])
    return Step(variants.box(width), (blocks,), (threads,), np.void(geometry), why, shared_bytes)


def _side(side: Side, strides: list[int], layout: banks.BankLayout, width: int) -> bytes:
    """The kernel's Side."""
    slots = np.zeros((MOST_SLOTS, len(strides)), np.int64)
    rest = np.arange(side.slot_count)
    for axis, count, step in side.slots:
        rest, digit = np.divmod(rest, count)
        slots[: side.slot_count, axis] = digit * step
    long_runs, fewer_slots = side.runs, 0
    if side.last_slot:
        long_runs = side.runs // side.digits[-1].extent * side.last_slot
        fewer_slots = side.slot_count - side.slot_count // side.slots[-1].number
    head = struct.pack(
        "8I",
        *(side.inner, len(side.digits), side.runs, long_runs, side.slot_count, fewer_slots),
        side.first_loose if side.loose else MOST_THREADS,
        3 if side.inner and side.loose else 0,
    )
    packed = struct.pack("I4x", side.words * max(1, 4 // width))
    digits = (
        struct.pack("2I", extent, ceil_div(1 << 32, extent))
        + struct.pack("3I4x", layout.strides[0, axis], layout.pads[0, axis], layout.shifts[0, axis])
        + struct.pack("q", stride)
        for axis, extent, stride in side.digits
    )
    return b"".join(
        [
            *(head, divisor(side.word_threads or 1), divisor(side.loose or 1), packed),
            filled(digits, 32 * _DIGITS),
            (slots @ np.array(strides, np.int64)).tobytes(),
            layout.place(slots).astype(np.uint32).tobytes(),
        ]
    )
