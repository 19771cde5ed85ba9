"""Plans kernels/tile.cu, for the transposes that suit it."""

import struct
from collections.abc import Sequence
from math import prod

import numpy as np

from . import variants
from .axes import INDEX_LIMIT, MoveAxis, ceil_div, divisor, filled, nearest_first
from .launch import Step
from .tuning import Tuning, by_width

_LEAST_FILL = 0.55  # below this share of a tile in use, a box fits the array better
_ENOUGH_FILL = 0.95


def plan(axes: Sequence[MoveAxis], width: int, alignment: int, tuning: Tuning) -> Step | None:
    """Nothing, unless the inner axis moves and each side's rows are aligned and long enough."""
    y, *batch = axes
    x = next((axis for axis in batch if axis.src == width), None)
    if x is None or y.dst != width or alignment % 16:
        return None
    batch.remove(x)
    rows = max(4, 16 // width)  # of a thread's block
    stored = 8 if width == 1 else rows
    if y.extent % rows or x.extent % stored:
        return None

    tile_x, tile_y = tuning.tile_shape[by_width(width)]
    xs, ys = [x], [y]
    for _ in range(2):
        turns = [(xs, tile_x, 1), (ys, tile_y, 2)]
        for group, size, side in sorted(turns, key=lambda turn: _fill(*turn[:2])):
            follower = next((a for a in batch if a[side] == width * _extent(group)), None)
            if follower and _fill(group, size) < _ENOUGH_FILL:
                group.append(follower)
                batch.remove(follower)
    strides = [a.src for a in ys + batch] + [a.dst for a in xs + batch]
    if (
        any(stride % 16 for stride in strides)
        or _fill(xs, tile_x) * _fill(ys, tile_y) < _LEAST_FILL
        or max(_extent(xs), _extent(ys)) >= INDEX_LIMIT
    ):
        return None

    # A group's offset on its strided side is found in the kernel, so its step there is zero.
    across, down = ceil_div(_extent(xs), tile_x), ceil_div(_extent(ys), tile_y)
    step_x, step_y = tile_x * width, tile_y * width
    grid = [
        (MoveAxis(across, step_x, tile_x * x.dst), (tile_x, 0, step_x, 0)),
        (MoveAxis(down, tile_y * y.src, step_y), (0, tile_y, 0, step_y)),
        *((axis, (0, 0, axis.src, axis.dst)) for axis in batch),
    ]
    grid = sorted((g for g in grid if g[0].extent > 1), key=lambda g: nearest_first(g[0]))
    steps = (divisor(axis.extent) + struct.pack("=2H2q", *step) for axis, step in grid)
    geometry = (
        _group(xs, [a.dst for a in xs])
        + _group(ys, [a.src for a in ys])
        + struct.pack("I12x", len(grid))
        + filled(steps, 32 * 32)
    )
    blocks, threads = (
        prod(axis.extent for axis, _ in grid),
        tile_x * tile_y * width // (16 * stored),
    )
    why = f"the inner axis moves, and rows are aligned: tiles of {tile_x} x {tile_y} items"
    return Step(variants.tile(width, tuning), (blocks,), (threads,), np.void(geometry), why)


def _extent(group: Sequence[MoveAxis]) -> int:
    return prod(axis.extent for axis in group)


def _fill(group: Sequence[MoveAxis], size: int) -> float:
    return _extent(group) / (size * ceil_div(_extent(group), size))


def _group(group: Sequence[MoveAxis], strides: list[int]) -> bytes:
    inner = [*(axis.extent for axis in group), 1][:2]
    head = struct.pack("2I3q", _extent(group), len(group), *[*strides, 0, 0][:3])
    return head + b"".join(map(divisor, inner))
