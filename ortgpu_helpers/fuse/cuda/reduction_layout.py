"""Decides how the threads of a block share a reduction that has many results.

Each thread gets a tile of the results, so that it uses what it loads several times, and a share of
the terms. The threads that share a tile are some *lanes* of a warp, in each of several *parts* of
the block. For `y[j] = add over k < 512: x[k] * w[k, j]`, with 64 results, 256 threads and float32
weights that are read from global memory:

    a tile is 4 neighbouring columns, which one vector loads, so there are 16 tiles;
    16 threads share the terms of each tile: 4 lanes of a warp, in each of 4 parts;
    those lanes lie 8 apart, so that 8 neighbouring lanes read 128 neighbouring bytes.
"""

from dataclasses import replace
from typing import NamedTuple

from ...symbolic import Int
from ..analysis.matmul import contiguous_axis, widest_load
from ..ir import program
from ..ir.program import Assign, Axes, Axis
from ..ir.shapes import TYPICAL
from .phase import PhaseContext
from .sizes import VECTOR_BYTES, WARP, ceil_power_of_two, is_multiple, static_bound
from .tensor_cores import LANE_DEPTH, QUAD_LANES
from .thread_map import ThreadMap

_TILE = 4  # results or terms of a thread along one axis. Longer tiles would spill registers.
_COALESCED_LANES = 8  # neighbouring lanes, whose vectors then fill a cache line of 128 bytes
# The lanes that must share a result for a warp to read global memory in runs of 64 bytes or more.
_MIN_VECTOR_SHARERS, _MIN_SCALAR_SHARERS = 4, 16
_MIN_TENSOR_TILES = WARP // QUAD_LANES  # Each quad of a warp gives one tile of columns to a call.
_MIN_TENSOR_COLUMNS = 2  # of one tile, as a call takes 16 columns from 8 quads
_MAX_SHARERS = 256  # threads, which is the largest block


class Layout(NamedTuple):
    """Which thread has which results and which terms."""

    results: ThreadMap
    terms: ThreadMap
    lanes: int
    """The lanes of a warp that share a tile of results. They merge by shuffles."""
    lane_stride: int
    """How far apart those lanes lie."""
    parts: int
    """The runs of warps that share a tile of results. They merge in shared memory."""


def _dividing_power_of_two(extent: Int, limit: int) -> int:
    """Return the largest power of two up to `limit`, which is one, that divides `extent`."""
    while not is_multiple(extent, limit):
        limit //= 2
    return limit


def _padded_count(thread_map: ThreadMap) -> int:
    """Return a power of two that holds a map's tiles, or a large one if they have no bound."""
    return ceil_power_of_two(static_bound(thread_map.count) or TYPICAL * TYPICAL)


class LayoutPlanner:
    """Plans one reduction. `axes` are those of its results, less the `row` axis if it has one.

    The *main* load is the one that varies along most axes, such as a product's weights. The layout
    is chosen so that this load is coalesced.
    """

    def __init__(
        self,
        context: PhaseContext,
        assign: Assign,
        row: Axis | None,
        axes: Axes,
        on_tensor_cores: bool,
    ) -> None:
        self._threads, self._assign, self._axes = context.threads, assign, axes
        self._has_rows, self._on_tensor_cores = row is not None, on_tensor_cores
        self._main = main = widest_load(assign.value, axes + assign.reduce_axes)
        contiguous = contiguous_axis(main, axes + assign.reduce_axes)
        self._columns_are_contiguous = contiguous in axes
        """Whether neighbours in memory go to different results."""
        self._column = contiguous if contiguous and self._columns_are_contiguous else axes[-1]

        keeps_weights = context.hoister is not None and context.hoister.keeps_weights
        self._vector, self._is_streamed = _TILE, False
        if main is not None and not keeps_weights:
            self._vector = VECTOR_BYTES // int(main.dtype.itemsize)
            self._is_streamed = main.buffer not in context.shared

    def plan(self) -> Layout:
        results = ThreadMap(program.extents(self._axes), self._result_tile(), 1, "", "c")
        terms = ThreadMap(program.extents(self._assign.reduce_axes), self._term_tile(), 1, "", "q")
        interleaves = (
            self._is_streamed and self._columns_are_contiguous and not self._on_tensor_cores
        )
        sharers, lanes = self._sharers(results, terms, interleaves)
        parts = sharers // lanes
        part_threads = self._threads // parts
        if interleaves:  # Neighbouring lanes have neighbouring tiles.
            stride = WARP // lanes
            result_worker = f"thread % {part_threads} / 32 * {stride} + thread % {stride}"
        else:  # Neighbouring lanes share a tile.
            stride = 1
            result_worker = f"thread % {part_threads} / {lanes}"
        term_worker = f"thread / {part_threads} * {lanes} + thread / {stride} % {lanes}"
        return Layout(
            results=replace(results, workers=part_threads // lanes, worker=result_worker),
            terms=replace(terms, workers=sharers, worker=term_worker),
            lanes=lanes,
            lane_stride=stride,
            parts=parts,
        )

    def _columns(self) -> int:
        """Return the length of a thread's tile along the column axis."""
        column, vector = self._column, self._vector
        padded_extent = ceil_power_of_two(static_bound(column.extent) or TYPICAL)
        if self._on_tensor_cores:
            if not self._columns_are_contiguous:
                return _MIN_TENSOR_COLUMNS
            limit = min(vector, max(padded_extent // _MIN_TENSOR_TILES, 1))
            return max(_dividing_power_of_two(column.extent, limit), _MIN_TENSOR_COLUMNS)
        if self._columns_are_contiguous:
            limit = min(vector, _TILE) if self._has_rows else vector
            return _dividing_power_of_two(column.extent, limit)
        # Several columns pay only if something that is loaded for one serves the others.
        nodes = self._assign.value.nodes()
        has_common_part = any(column.symbol not in node.symbols for node in nodes if node.args)
        return min(_TILE, padded_extent) if has_common_part else 1

    def _result_tile(self) -> tuple[int, ...]:
        """Return the shape of a thread's tile of results."""
        lengths = {self._column: self._columns()}
        if self._main is not None and not self._has_rows:
            # For want of rows, reuse the main load along another axis that it does not vary along.
            for axis in reversed(self._axes):
                if axis != self._column and axis.symbol not in self._main.symbols:
                    lengths[axis] = _TILE
                    break
        return tuple(lengths.get(axis, 1) for axis in self._axes)

    def _term_tile(self) -> tuple[int, ...]:
        """Return the shape of the tile of terms that a thread takes in one pass."""
        if self._on_tensor_cores:
            limit = LANE_DEPTH
        elif self._columns_are_contiguous or self._has_rows:
            limit = _TILE
        else:
            limit = max(self._vector, _TILE)
        *outer, last = self._assign.reduce_axes
        return (*[1] * len(outer), _dividing_power_of_two(last.extent, limit))

    def _sharers(self, results: ThreadMap, terms: ThreadMap, interleaves: bool) -> tuple[int, int]:
        """Return how many threads share a tile of results, and how many of them share a warp."""
        result_tiles = _padded_count(results)
        if self._on_tensor_cores:
            available = max(self._threads // max(result_tiles, _MIN_TENSOR_TILES), QUAD_LANES)
            return min(available, _dividing_power_of_two(terms.count, _MAX_SHARERS)), QUAD_LANES
        sharers = max(self._threads // result_tiles, 1)
        if interleaves:
            sharers = min(sharers, _padded_count(terms))
            return sharers, min(sharers, WARP // min(result_tiles, _COALESCED_LANES))
        if self._is_streamed:
            loads_vectors = terms.tile_shape[-1] > 1
            sharers = max(sharers, _MIN_VECTOR_SHARERS if loads_vectors else _MIN_SCALAR_SHARERS)
        sharers = min(sharers, _padded_count(terms))
        return sharers, min(sharers, WARP)
