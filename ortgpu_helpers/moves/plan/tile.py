"""Takes a simplified move, and gives a step of kernels/tile.cu if that kernel suits it.

The kernel does out[x][y] = in[y][x], where x is contiguous in the source and y in the output. Each
of x and y is a *group* of up to three axes that follow one another on that side, so that short axes
can fill a tile together. The other axes are the *batch*.

The package's docstring defines widths, runs and steps.
"""

import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from . import packing, variants
from .axes import MoveAxis, item_count, locality_key
from .hardware import VECTOR_BYTES, ceil_div
from .launch import Step
from .tuning import Tuning, width_index

# A fill is the fraction of the tiles' area, or of their side, that the array covers.
_MIN_FILL = 0.55  # With a smaller fill, too many threads idle, and a box fits the array better.
_ENOUGH_FILL = 0.95  # Another axis in the group would then not repay the divisions that it costs.

# These match tile.cu.
_MAX_GROUP_AXES = 3
_MAX_GRID_AXES, _GRID_AXIS_BYTES = 32, 32


class _GridAxis(NamedTuple):
    """One digit of a block's number, and what a step of that digit adds. It is tile.cu's `Step`."""

    extent: int
    x: int
    y: int
    src: int
    dst: int


def plan(axes: Sequence[MoveAxis], width: int, alignment: int, tuning: Tuning) -> Step | None:
    """Return a step, or None unless the inner axis moves and all rows are aligned and long."""
    y, *batch = axes
    x = next((axis for axis in batch if axis.src == width), None)
    if x is None or y.dst != width or alignment % VECTOR_BYTES:
        return None
    batch.remove(x)

    # Each thread loads some rows and stores some vectors. The kernel checks bounds once for all of
    # them, so they must lie all inside the array or all outside. See ROWS and HELD in tile.cu.
    rows_per_thread = max(4, VECTOR_BYTES // width)
    vectors_per_thread = 8 if width == 1 else rows_per_thread
    if y.extent % rows_per_thread or x.extent % vectors_per_thread:
        return None

    tile_x, tile_y = tuning.tile_shape[width_index(width)]
    xs, ys = [x], [y]
    _grow_groups(xs, ys, batch, tile_x, tile_y, width)
    row_strides = [axis.src for axis in ys + batch] + [axis.dst for axis in xs + batch]
    if (
        any(stride % VECTOR_BYTES for stride in row_strides)
        or _fill(xs, tile_x) * _fill(ys, tile_y) < _MIN_FILL
        or max(item_count(xs), item_count(ys)) >= packing.INDEX_LIMIT
    ):
        return None

    grid = _grid(xs, ys, batch, tile_x, tile_y, width)
    geometry = (  # `Tiling` in tile.cu
        _pack_group(xs, [axis.dst for axis in xs])
        + _pack_group(ys, [axis.src for axis in ys])
        + struct.pack("I12x", len(grid))
        + packing.zero_padded(map(_pack_grid_axis, grid), _MAX_GRID_AXES * _GRID_AXIS_BYTES)
    )
    return Step(
        family="tile",
        width=width,
        variant=variants.tile(width, tuning),
        grid=(prod(axis.extent for axis in grid),),
        block=(tile_x * tile_y * width // (VECTOR_BYTES * vectors_per_thread),),
        geometry=np.void(geometry),
        why=f"the inner axis moves, and rows are aligned: tiles of {tile_x} x {tile_y} items",
    )


def _fill(group: Sequence[MoveAxis], tile_side: int) -> float:
    """Return the fraction of their side that the tiles along this group use."""
    extent = item_count(group)
    return extent / (tile_side * ceil_div(extent, tile_side))


def _grow_groups(
    xs: list[MoveAxis],
    ys: list[MoveAxis],
    batch: list[MoveAxis],
    tile_x: int,
    tile_y: int,
    width: int,
) -> None:
    """Move axes from `batch` to the groups that fill their tiles badly.

    For example, x alone fills 40 of a tile's 64 columns. With the next axis of the source, of
    extent 8, the group fills five tiles exactly.
    """

    def grow(group: list[MoveAxis], tile_side: int, *, in_source: bool) -> None:
        if _fill(group, tile_side) >= _ENOUGH_FILL:
            return
        group_bytes = width * item_count(group)
        for axis in batch:
            if (axis.src if in_source else axis.dst) == group_bytes:
                group.append(axis)
                batch.remove(axis)
                return

    for _ in range(_MAX_GROUP_AXES - 1):
        # One axis may continue both groups, so the group with the worse fill chooses first.
        if _fill(xs, tile_x) <= _fill(ys, tile_y):
            grow(xs, tile_x, in_source=True)
            grow(ys, tile_y, in_source=False)
        else:
            grow(ys, tile_y, in_source=False)
            grow(xs, tile_x, in_source=True)


def _grid(
    xs: list[MoveAxis],
    ys: list[MoveAxis],
    batch: list[MoveAxis],
    tile_x: int,
    tile_y: int,
    width: int,
) -> list[_GridAxis]:
    """Return the digits of a block's number, fastest first."""
    # The kernel works out a group's offset on its strided side, so the grid adds 0 on that side.
    across = _GridAxis(ceil_div(item_count(xs), tile_x), x=tile_x, y=0, src=tile_x * width, dst=0)
    down = _GridAxis(ceil_div(item_count(ys), tile_y), x=0, y=tile_y, src=0, dst=tile_y * width)
    # The order of the digits depends on the distances on both sides.
    keyed = [
        (locality_key(MoveAxis(across.extent, across.src, tile_x * xs[0].dst)), across),
        (locality_key(MoveAxis(down.extent, tile_y * ys[0].src, down.dst)), down),
    ]
    for axis in batch:
        digit = _GridAxis(axis.extent, x=0, y=0, src=axis.src, dst=axis.dst)
        keyed.append((locality_key(axis), digit))
    keyed.sort(key=lambda pair: pair[0])
    return [digit for _, digit in keyed if digit.extent > 1]


def _pack_grid_axis(axis: _GridAxis) -> bytes:
    return packing.divisor(axis.extent) + struct.pack("=2H2q", axis.x, axis.y, axis.src, axis.dst)


def _pack_group(group: Sequence[MoveAxis], strides: list[int]) -> bytes:
    """Return tile.cu's `Group`. `strides` are those of the side where it is not contiguous."""
    second_extent = group[1].extent if len(group) > 1 else 1
    return (
        struct.pack("2I", item_count(group), len(group))
        + packing.number_array("q", strides, _MAX_GROUP_AXES)
        + packing.divisor(group[0].extent)
        + packing.divisor(second_extent)
    )
