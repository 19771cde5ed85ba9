"""A move as a list of axes, and the arithmetic that every family's planner shares."""

import struct
from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple

INDEX_LIMIT = 1 << 31  # what a kernel's Divisor can divide
WALK_RANK = 16


class MoveAxis(NamedTuple):
    extent: int
    src: int  # strides, in bytes
    dst: int


def simplify(axes: Iterable[MoveAxis], itemsize: int, alignment: int) -> tuple[list[MoveAxis], int]:
    """The fewest axes and the widest item that make the same move. The output's inner is first."""
    merged: list[MoveAxis] = []
    for axis in sorted([MoveAxis(itemsize, 1, 1), *axes], key=lambda axis: axis.dst):
        if axis.extent == 1:
            continue
        last = merged[-1] if merged else None
        if last and (axis.src, axis.dst) == (last.extent * last.src, last.extent * last.dst):
            merged[-1] = last._replace(extent=last.extent * axis.extent)
        else:
            merged.append(axis)
    if not merged or merged[0][1:] != (1, 1):
        return merged or [MoveAxis(1, 1, 1)], 1
    (run, _, _), *outer = merged
    width = gcd(16, alignment, run, *(stride for axis in outer for stride in axis[1:]))
    return outer if run == width and outer else [
        MoveAxis(run // width, width, width),
        *outer,
    ], width


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def whole_warps(threads: int) -> int:
    return 32 * ceil_div(threads, 32)


def divisor(value: int) -> bytes:
    """The kernels' Divisor."""
    shift = (value - 1).bit_length()
    return struct.pack("3I", value, ceil_div(INDEX_LIMIT << shift, value), shift)


def filled(records: Iterable[bytes], size: int) -> bytes:
    """A C array of `size` bytes that starts with these records."""
    return b"".join(records).ljust(size, b"\0")


def c_array(code: str, values: Sequence[int], length: int) -> bytes:
    return filled([struct.pack(f"{len(values)}{code}", *values)], length * struct.calcsize(code))


def walk(axes: Iterable[MoveAxis]) -> bytes:
    """The kernels' array of Axis."""
    records = (divisor(axis.extent) + struct.pack("=4x2q", axis.src, axis.dst) for axis in axes)
    return filled(records, 32 * WALK_RANK)


def kept_run(axes: Sequence[MoveAxis], width: int) -> int:
    """The bytes that stay together, after `simplify`. Zero if the inner axis moves."""
    return width * axes[0].extent if axes[0].src == axes[0].dst == width else 0


def nearest_first(axis: MoveAxis) -> tuple[int, int]:
    """Orders a grid's axes so that blocks which run together lie close in both arrays."""
    return min(abs(axis.src), axis.dst) * axis.extent, axis.dst
