"""Chooses the size of a tile, the steps of a block and the threads, for the sizes of one run.

A kernel takes these as parameters, so one compiled kernel serves every batch size. The classes
here hold only numbers, names and symbolic formulas. They can be pickled, and so a launch can be
planned in a process that has neither the program nor its schedule.

`schedule` defines tiles of rows and blocks of steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...symbolic import Int
from ..cpu_cost import L2_BYTES
from ..ir.program import NotFusable
from ..ir.shapes import Values, value
from ..kernel import Geometry
from .config import TileConfig
from .tiles import BLOCK_CAPACITY, BLOCK_START, BLOCK_STEPS

CACHE_LINE_FLOATS = 16
"""The float32 values in a cache line, which is also the widest vector."""

_MIN_THREADED_CYCLES = 250_000  # of a launch. Under 0.1 ms, waking threads costs what they save.
_BALANCED_TILES = 8  # for each thread. With so many, one tile more or less hardly matters.
_FAR_REUSE = 4  # times `product_rows`. Weights that are slower to fetch need more rows to repay it.
_STEP_OVERHEAD = 4  # cycles, for one iteration of the loop over steps

_BLOCK_START, _BLOCK_STEPS, _BLOCK_CAPACITY = map(str, (BLOCK_START, BLOCK_STEPS, BLOCK_CAPACITY))


class CutAxis(NamedTuple):
    """A row axis that each run cuts into tiles, and the names of the symbols of a tile along it."""

    extent: Int
    start_name: str
    count_name: str
    capacity_name: str
    is_vectorised: bool


def tile_values(axes: tuple[CutAxis, ...], sizes: list[int], steps: int) -> dict[str, int]:
    """Return the symbols' values in a first tile of these `sizes`, and a first block of `steps`."""
    values = {_BLOCK_START: 0, _BLOCK_STEPS: steps, _BLOCK_CAPACITY: steps}
    for axis, size in zip(axes, sizes, strict=True):
        values |= {axis.start_name: 0, axis.count_name: size, axis.capacity_name: size}
    return values


@dataclass(frozen=True)
class TileSizer:
    """What the size of a tile depends on. The formulas are in the sizes of a run and of a tile."""

    config: TileConfig
    cut_axes: tuple[CutAxis, ...]
    row_extents: tuple[Int, ...]
    """The extents of all row axes, whether they are cut or not."""
    scratch_bytes: Int
    weight_bytes: Int
    has_products: bool
    all_weights_packed: bool
    strided_tile_rows: int
    """The rows that suit a tile whose steps lie side by side in memory, or 0 for other tiles."""
    block_cycles: Int
    """The cycles of the code that a tile runs once for each block of steps."""
    step_cycles: Int
    """The cycles of the code that a tile runs in each step."""

    def cycles(self, values: Values) -> float:
        """Return the estimated cycles of one step of all rows, on one thread."""
        tile, tile_count = self.choose(values, threads=1)
        values = {**values, **tile}
        hoisted = value(self.block_cycles, values) / tile[_BLOCK_STEPS]
        return tile_count * (hoisted + value(self.step_cycles, values) + _STEP_OVERHEAD)

    def choose(self, values: Values, threads: int) -> tuple[dict[str, int], int]:
        """Return the values of a full tile's symbols, and the number of tiles."""
        extents = [value(axis.extent, values) for axis in self.cut_axes]
        if any(value(extent, values) == 0 for extent in self.row_extents):
            raise NotFusable("it has no rows")
        one_row = {**values, **tile_values(self.cut_axes, [1] * len(extents), steps=1)}
        weight_bytes = value(self.weight_bytes, one_row)
        weights_fit_l2 = weight_bytes <= L2_BYTES

        rows = self._wanted_rows(value(self.scratch_bytes, one_row), weight_bytes)
        sizes = self._spread_rows(rows, extents)
        # Large weights are better shared out by columns, so that each thread reads only a part.
        if weights_fit_l2 or math.prod(extents) >= self.config.product_rows * threads:
            sizes = self._balanced(sizes, extents, threads)

        steps = _ceil_div(self._rows_of_a_block(weights_fit_l2), math.prod(sizes))
        steps = min(steps, max(values["last"] - values["first"], 1))
        return tile_values(self.cut_axes, sizes, steps), math.prod(map(_ceil_div, extents, sizes))

    def _wanted_rows(self, row_bytes: int, weight_bytes: int) -> int:
        """Return how many rows a tile should have in all, if each needs `row_bytes` of scratch."""
        config = self.config
        rows_in_l1 = max(config.l1_bytes // max(row_bytes, 1), 1)
        if weight_bytes <= config.l1_bytes:
            return self.strided_tile_rows or rows_in_l1
        # Every tile reads all the weights again, which costs more than a state that leaves L1.
        if weight_bytes <= L2_BYTES and self.all_weights_packed:
            return max(rows_in_l1, config.product_rows)
        return max(rows_in_l1, _FAR_REUSE * config.product_rows)

    def _spread_rows(self, rows: int, extents: list[int]) -> list[int]:
        """Return a size along each axis, so that a tile has about so many `rows`.

        The vectorised axis is served first, and then the others from the last to the first.
        """
        sizes = [1] * len(extents)
        order = sorted(range(len(extents)), key=lambda k: self.cut_axes[k].is_vectorised)
        for k in reversed(order):
            sizes[k] = self._piece_size(self.cut_axes[k], extents[k], _ceil_div(extents[k], rows))
            rows = max(rows // sizes[k], 1)
        return sizes

    def _balanced(self, sizes: list[int], extents: list[int], threads: int) -> list[int]:
        """Return the sizes, shrunk where that gives each thread the same number of tiles."""
        sizes = list(sizes)
        for k, axis in enumerate(self.cut_axes):
            counts = list(map(_ceil_div, extents, sizes))
            tile_count = math.prod(counts)
            if tile_count % threads and tile_count < _BALANCED_TILES * threads:
                multiple = threads // math.gcd(tile_count // counts[k], threads)
                pieces = _ceil_div(counts[k], multiple) * multiple
                sizes[k] = self._piece_size(axis, extents[k], pieces)
        return sizes

    def _piece_size(self, axis: CutAxis, extent: int, pieces: int) -> int:
        """Return the size that cuts an axis into `pieces`. Vectors get whole cache lines."""
        size = _ceil_div(extent, pieces)
        if axis.is_vectorised:
            unit = min(self.strided_tile_rows or CACHE_LINE_FLOATS, CACHE_LINE_FLOATS)
            size = _ceil_div(size, unit) * unit
        return min(size, extent)

    def _rows_of_a_block(self, weights_fit_l2: bool) -> int:
        """Return how many rows, times steps, the hoisted code should handle at once."""
        config = self.config
        if not self.has_products:
            return config.transposed_rows * config.transposed_steps
        return config.product_rows if weights_fit_l2 else _FAR_REUSE * config.product_rows


@dataclass(frozen=True)
class CpuGeometry:
    """The `geometry` of a CPU kernel. It gives the values of these parameters for a launch:

    - the size of a tile along each cut axis, and the steps of a block;
    - `tasks`, the threads that share out the tiles;
    - `helpers`, the threads that share each large stage, if the tiles are not shared out;
    - `packs`, which is 1 in the launch that packs the weights.
    """

    sizer: TileSizer
    threads: int
    packs: bool

    def check(self, values: Values) -> None:
        """Raise `NotFusable` for a run that has no rows."""
        self.sizer.choose(values, threads=1)

    def __call__(self, values: Values, resident: int) -> Geometry:
        """Return the geometry of one launch. Only a GPU has a use for `resident`."""
        launch_cycles = self.sizer.cycles(values) * (values["last"] - values["first"])
        tile_threads = self.threads if launch_cycles >= _MIN_THREADED_CYCLES else 1
        tile, tile_count = self.sizer.choose(values, tile_threads)
        tasks = min(tile_count, tile_threads)
        helpers = self.threads if tasks == 1 else 1
        return Geometry(1, values={**tile, "tasks": tasks, "helpers": helpers, "packs": self.packs})


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
