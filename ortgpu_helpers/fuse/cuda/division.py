"""Decides how one statement of a grid is best divided into tasks, each for one block.

    for b < B, i < 100000: y[b, i] = x[b, i] * 2       a task has one b and 1,024 values of i
    for b < B: m[b] = max over k < 100: x[b, k]        a task has 8 values of b
    for b < B, j < 4096: y[b, j] = add over k < 1024: x[b, k] * w[k, j]
                                                       a task has 8 rows and a *slice* of columns

Each direction in which a statement is divided is a *cut*, and a task has one *tile* of each cut.
The last example has two cuts: `b` in tiles of 8, and `j` in tiles of one slice.

Source is written before the data is seen, so unknown sizes are guessed. A size that is the first
extent of some statement is taken to be huge, as a batch may be. Any other is taken to be short,
except in a *wide* grid, which takes them all to be huge.

An axis is *mixed* if a later statement reads the results along it at other than its own index, as
a softmax does, or as an LSTM does with its four gates. Dividing such an axis costs a grid barrier.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis import matmul
from ..analysis.dependence import Invariance, local_accesses
from ..analysis.matmul import Matmul, contiguous_axis, widest_load
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Axis, Program, all_axes
from ..ir.shapes import FIRST, TYPICAL, value
from ..passes.tiling import TiledAxes
from .sizes import ceil_div, fixed_volume, floor_power_of_two, is_fixed
from .tensor_cores import ROWS

MAX_WORK = 1 << 15
"""The elements of one statement that a block may take on to spare the grid a barrier."""
_HUGE = 1 << 20  # the guess for a size that could fill any card
_ENDLESS = 2**62  # No guess for an extent goes beyond this.
_LONG_REDUCTION = 1 << 13  # terms. More than this repay the barrier that sharing them takes.
_MIN_WEIGHTS = 1 << 12  # elements. A smaller matrix is not worth slicing to keep it on chip.
_SHORT_TILE, _LONG_TILE = 1024, 4096  # elements of a task: 16 or 64 bytes for each thread
_MIN_LONG_TASKS = 128  # Long tiles are used if there are this many, which about fill a card.
_MAX_GATES = 8  # results of a product that stay in one task with each of its columns
_MIN_CONTIGUOUS_RESULTS = 8  # of a reduction in one task, so that float32 loads fill a sector

# A slice has a multiple of this many columns: one tile of a thread or, where columns are neighbours
# in memory, whole sectors or vectors.
_COLUMN_UNIT, _CONTIGUOUS_COLUMN_UNIT, _NARROW_COLUMN_UNIT = 4, 8, 16
_MAX_NARROW_BYTES = 2  # of an element that counts as narrow


class Division(NamedTuple):
    """The axes along which a statement is cut, and the length of a task's tile along each."""

    tiled_axes: TiledAxes
    tile_sizes: tuple[int, ...]
    is_product: bool = False
    """Whether it slices a matrix product. The first cut is then of its rows, if it has any."""


UNDIVIDED = Division((), ())


def sliced_matmul(assign: Assign, invariance: Invariance) -> Matmul | None:
    """Return the assignment as a product, if its matrix has a fixed size that is worth slicing."""
    product = matmul.match(assign, is_weight=invariance.is_invariant)
    if not product or not product.n or not is_fixed(product.n + product.k):
        return None
    size = fixed_volume(product.n + product.k)
    has_weights = is_fixed(product.batch) and invariance.is_invariant(product.right)
    return product if size > MAX_WORK or (size >= _MIN_WEIGHTS and has_weights) else None


class Divider:
    """Divides the statements of one program. Each product is cut into about `slices` slices."""

    def __init__(self, loop_program: Program, all_sizes_are_huge: bool, slices: int) -> None:
        self.all_sizes_are_huge = all_sizes_are_huge
        """Whether this is for the wide grid, which takes every unknown size to be huge."""
        self._slices, self._invariance = slices, Invariance(loop_program)
        self.serial_numbers = itertools.count()
        """They make the names of new buffers unique."""
        self._partial_axes: set[Axis] = set()
        assigns = program.assignments(loop_program.block)

        self._huge: set[sym.Symbol] = set()
        for assign in assigns:
            for axis in all_axes(assign) if all_sizes_are_huge else all_axes(assign)[:1]:
                self._huge.update(s for s in sym.symbols(axis.extent) if s.below is None)

        self._mixed_dims = defaultdict[Buffer, set[int]](set)
        for assign in reversed(assigns):
            # Products and long reductions come after a barrier in any case.
            if not self.product(assign) and not self.is_long(assign):
                self._note_mixed_dims(assign)

    def _note_mixed_dims(self, assign: Assign) -> None:
        """Note the dimensions of its operands that a statement mixes, or passes on to be mixed."""
        unmixed = {axis.index for axis in assign.axes if not self._is_mixed(assign, axis)}
        for buffer, at, writes in local_accesses(assign):
            if not writes:
                self._mixed_dims[buffer].update(d for d, i in enumerate(at) if i not in unmixed)

    def _is_mixed(self, assign: Assign, axis: Axis) -> bool:
        return any(assign.at[dim] == axis.index for dim in self._mixed_dims[assign.target])

    def product(self, assign: Assign) -> Matmul | None:
        """Return the assignment as a product, or None if it is not one that gets sliced."""
        return sliced_matmul(assign, self._invariance)

    def partial_axis(self, k: int, tasks: Int) -> Axis:
        """Return an axis along which so many tasks leave their partial results of a reduction."""
        axis = Axis.named(f"z{k}", tasks)
        self._partial_axes.add(axis)
        return axis

    def guess(self, size: Int) -> int:
        """Return the value that a size is taken to have."""
        guesses = {s.name: _HUGE if s in self._huge else TYPICAL for s in sym.symbols(size)}
        return max(value(size, guesses | {str(FIRST): 0}), 1)

    def guess_volume(self, axes: Axes) -> int:
        """Return the guess for an index space. Partial results are always taken to be few."""
        return math.prod(
            min(self.guess(axis.extent), TYPICAL if axis in self._partial_axes else _ENDLESS)
            for axis in axes
        )

    def work(self, assign: Assign, tiled_axes: TiledAxes) -> int:
        """Return the elements that a statement computes for one value of the tiled axes."""
        untiled = (a for a in all_axes(assign) if not any(a in axes for axes in tiled_axes))
        return self.guess_volume(tuple(untiled))

    def is_long(self, assign: Assign) -> bool:
        """Return whether a statement is a reduction whose terms should be shared among blocks."""
        reduced = assign.reduce_axes
        if not reduced or reduced[0] in self._partial_axes or self.product(assign):
            return False
        if self.all_sizes_are_huge or self.guess_volume(assign.axes) < _HUGE:
            return self.guess_volume(reduced) > _LONG_REDUCTION
        return fixed_volume(reduced) > _LONG_REDUCTION  # Its results alone may fill the card.

    def _task_size(self, assign: Assign, last: Axis) -> int:
        """Return the elements that a task should have, if `last` is the last axis to be cut."""
        axes = all_axes(assign)
        is_unbounded = not isinstance(last.extent, int) and last is axes[-1]
        if (
            self.all_sizes_are_huge
            or is_unbounded
            or fixed_volume(axes) >= _MIN_LONG_TASKS * _LONG_TILE
        ):
            return _LONG_TILE
        return _SHORT_TILE

    def tile_size(self, assign: Assign, tiled_axes: TiledAxes) -> int:
        """Return the tile size of the last cut, if all other cuts have tiles of 1."""
        last, work, axes = tiled_axes[-1][-1], self.work(assign, tiled_axes), all_axes(assign)
        is_contiguous = contiguous_axis(widest_load(assign.value, axes), axes) == last
        if last in assign.reduce_axes:
            minimum = TYPICAL  # Each task leaves a partial result, so it must shrink its terms.
        elif assign.reduce_op and (is_contiguous or work >= _HUGE):
            minimum = _MIN_CONTIGUOUS_RESULTS
        else:
            minimum = 1
        return max(floor_power_of_two(self._task_size(assign, last) // work), minimum)

    def divide(self, assign: Assign) -> Division:
        """Return the best division of a statement by itself.

        A task takes as many of the inner axes whole as fit it, and a tile of the next axis.
        """
        if product := self.product(assign):
            return self._slice(assign, product)
        axes = list(assign.axes)
        if self.is_long(assign):  # The reduced axes are cut too, in the order that memory has.
            inner = contiguous_axis(widest_load(assign.value, all_axes(assign)), assign.axes)
            axes = sorted(all_axes(assign), key=lambda axis: axis == inner)
        while axes:
            last = axes.pop()
            outer = tuple((axis,) for axis in axes)
            is_mixed = last in assign.axes and self._is_mixed(assign, last)
            if self.work(assign, outer) > (MAX_WORK if is_mixed else self._task_size(assign, last)):
                tiled_axes = (*outer, (last,))
                return Division(tiled_axes, (*[1] * len(outer), self.tile_size(assign, tiled_axes)))
        return UNDIVIDED

    def _slice(self, assign: Assign, product: Matmul) -> Division:
        """Divide a product into tasks of up to 8 rows, and some columns with all their gates."""
        gates: Axes = ()
        for axis in product.n:
            if self._is_mixed(assign, axis) and fixed_volume((*gates, axis)) <= _MAX_GATES:
                gates += (axis,)
        columns = [axis for axis in product.n if axis not in gates] or list(product.n)
        unit = _column_unit(assign, product, columns[-1])
        while len(columns) > 1 and fixed_volume((*product.batch, *columns[:-1])) > self._slices:
            columns.pop()  # The outer axes alone give enough slices.
            unit = 1

        outer, last = (*product.batch, *columns[:-1]), columns[-1]
        slices_along_last = max(self._slices // fixed_volume(outer), 1)
        length = fixed_volume((last,))
        slice_length = ceil_div(length, slices_along_last * unit) * unit

        tiles: list[tuple[Axes, int]] = []
        if product.m:
            tiles.append((product.m, ROWS))
        tiles += (((axis,), 1) for axis in outer)
        if slice_length < length:
            tiles.append(((last,), slice_length))
        tiled_axes, tile_sizes = tuple(axes for axes, _ in tiles), tuple(size for _, size in tiles)
        return Division(tiled_axes, tile_sizes, is_product=True)


def _column_unit(assign: Assign, product: Matmul, column: Axis) -> int:
    """Return the number of columns of which a slice should have a multiple."""
    weights = widest_load(product.right, all_axes(assign))
    if weights is None or contiguous_axis(weights, all_axes(assign)) != column:
        return _COLUMN_UNIT
    is_narrow = weights.dtype.itemsize <= _MAX_NARROW_BYTES
    return _NARROW_COLUMN_UNIT if is_narrow else _CONTIGUOUS_COLUMN_UNIT
