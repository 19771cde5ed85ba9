"""Arithmetic on the sizes of tiles, blocks and index spaces."""

import math

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.program import Axes

WARP = 32  # lanes
VECTOR_BYTES = 16  # the widest load or store of one thread
SECTOR_BYTES = 32  # the unit in which global memory is moved

_MAX_STATIC_BOUND = 1 << 24  # elements. A looser bound says too little to write loops for.


def static_bound(x: Int) -> int | None:
    """Return the largest value that `x` can have, or None if source cannot be written for that."""
    bound = sym.bounds(x)[1]
    return bound if isinstance(x, int) or bound <= _MAX_STATIC_BOUND else None


def is_multiple(x: Int, factor: int) -> bool:
    """Return whether `x` is proved to be a multiple of `factor`."""
    return factor == 1 or x % factor == 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def floor_power_of_two(x: int) -> int:
    """Return the largest power of two up to `x`, and at least 1."""
    return 1 << (max(x, 1).bit_length() - 1)


def ceil_power_of_two(x: int) -> int:
    """Return the smallest power of two from `x` on."""
    return 1 << max(x - 1, 0).bit_length()


def volume(axes: Axes) -> Int:
    """Return the number of points in an index space."""
    return sym.product(program.extents(axes))


def tile_volume(axes: Axes) -> int:
    """Return the number of points in an index space whose extents are all fixed."""
    return sym.evaluate(volume(axes), {})


def fixed_volume(axes: Axes) -> int:
    """Return the product of those extents that are fixed."""
    return math.prod(extent for extent in program.extents(axes) if isinstance(extent, int))


def is_fixed(axes: Axes) -> bool:
    """Return whether no extent depends on a run's sizes."""
    return all(isinstance(extent, int) for extent in program.extents(axes))
