"""Describes a move from one source as a list of axes, and simplifies that list.

The package's docstring defines widths, runs and steps.
"""

from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple

from .hardware import VECTOR_BYTES


class MoveAxis(NamedTuple):
    """One axis of a move: its length, and its strides in bytes in the source and the output."""

    extent: int
    src: int
    dst: int


def simplify(axes: Iterable[MoveAxis], itemsize: int, alignment: int) -> tuple[list[MoveAxis], int]:
    """Return the fewest axes and the greatest width that describe the same move.

    The axes come back in the output's order, innermost first. `alignment` must divide the addresses
    of both arrays. For example, for float32 of shape [5, 6, 2, 4] and the permutation [1, 0, 2, 3]:

        before   (6, 32, 160) (5, 192, 32) (2, 16, 16) (4, 4, 4)    items of 4 bytes
        after    (2, 16, 16) (5, 192, 32) (6, 32, 160)              a width of 16
    """
    merged = _merge_adjacent([MoveAxis(itemsize, 1, 1), *axes])
    if not merged:
        return [MoveAxis(1, 1, 1)], 1
    inner, *outer = merged
    if not inner.src == inner.dst == 1:
        return merged, 1
    run_bytes = inner.extent
    strides = [stride for axis in outer for stride in (axis.src, axis.dst)]
    width = gcd(VECTOR_BYTES, alignment, run_bytes, *strides)
    if run_bytes == width and outer:
        return outer, width
    return [MoveAxis(run_bytes // width, width, width), *outer], width


def _merge_adjacent(axes: Iterable[MoveAxis]) -> list[MoveAxis]:
    """Sort axes by output stride, drop those of extent 1, and merge neighbours on both sides."""
    merged: list[MoveAxis] = []
    for axis in sorted(axes, key=lambda axis: axis.dst):
        if axis.extent == 1:
            continue
        last = merged[-1] if merged else None
        if last and (axis.src, axis.dst) == (last.extent * last.src, last.extent * last.dst):
            merged[-1] = last._replace(extent=last.extent * axis.extent)
        else:
            merged.append(axis)
    return merged


def item_count(axes: Iterable[MoveAxis]) -> int:
    return prod(axis.extent for axis in axes)


def kept_run_bytes(axes: Sequence[MoveAxis], width: int) -> int:
    """Return how many bytes stay contiguous in a simplified move, or 0 if its inner axis moves."""
    inner = axes[0]
    return width * inner.extent if inner.src == inner.dst == width else 0


def locality_key(axis: MoveAxis) -> tuple[int, int]:
    """Return a sort key for a grid's axes, such that consecutive blocks touch nearby memory."""
    return min(abs(axis.src), axis.dst) * axis.extent, axis.dst
