"""How one statement of a grid is best divided into tasks, each for one block.

Source cannot wait for the data, so sizes are guessed. One that leads some index space may be huge,
as a batch may. Any other is taken to be short, unless the plan is for `wide` rows.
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
from .code import floor_power_of_two
from .reduction import ROWS

MAX_WORK = 1 << 15
"""The elements of one statement that a block may take on to spare the grid a barrier."""
_HUGE, _LONG_REDUCTION, _LEAST_WEIGHTS = 1 << 20, 1 << 13, 1 << 12
_SHORT_TILE, _LONG_TILE = 1024, 4096  # elements of a task: 16 or 64 bytes for each thread
_MAX_GATES = 8


class Division(NamedTuple):
    tiled_axes: TiledAxes
    tile_sizes: tuple[int, ...]
    product: bool = False
    """Then the first tile is of its rows, if it has any."""


def fixed_part(axes: Axes) -> int:
    return math.prod(n for n in program.extents(axes) if isinstance(n, int))


def is_fixed(axes: Axes) -> bool:
    return all(isinstance(n, int) for n in program.extents(axes))


def sliced_matmul(assign: Assign, invariance: Invariance) -> Matmul | None:
    """Return the assignment as a product, if its matrix has a fixed size that is worth slicing."""
    product = matmul.match(assign, is_weight=invariance.is_invariant)
    if not product or not product.n or not is_fixed(product.n + product.k):
        return None
    size = fixed_part(product.n + product.k)
    has_weights = is_fixed(product.batch) and invariance.is_invariant(product.right)
    return product if size > MAX_WORK or (size >= _LEAST_WEIGHTS and has_weights) else None


class Divider:
    """Products are cut into so many `slices`."""

    def __init__(self, loop_program: Program, wide: bool, slices: int) -> None:
        self.wide, self._slices, self._invariance = wide, slices, Invariance(loop_program)
        self._partial_axes: set[Axis] = set()
        assigns, self.serial = program.assignments(loop_program.block), itertools.count()
        sizes = (a.extent for assign in assigns for a in all_axes(assign)[: None if wide else 1])
        self._huge = {s for size in sizes for s in sym.symbols(size) if s.below is None}
        self._tied = defaultdict[Buffer, set[int]](set)
        for assign in reversed(assigns):
            if not self.product(assign) and not self.is_long(assign):
                free = {a.index for a in assign.axes if not self._is_tied(assign, a)}
                for buffer, at, writes in local_accesses(assign):
                    if not writes:
                        self._tied[buffer].update(d for d, i in enumerate(at) if i not in free)

    def product(self, assign: Assign) -> Matmul | None:
        return sliced_matmul(assign, self._invariance)

    def partial_axis(self, k: int, tasks: Int) -> Axis:
        """Return an axis along which so many tasks leave their partial results of a reduction."""
        axis = Axis.named(f"z{k}", tasks)
        self._partial_axes.add(axis)
        return axis

    def _is_tied(self, assign: Assign, axis: Axis) -> bool:
        """Whether a statement soon after it mixes the results along this axis."""
        return any(assign.at[d] == axis.index for d in self._tied[assign.target])

    def guess(self, x: Int) -> int:
        sizes = {s.name: _HUGE if s in self._huge else TYPICAL for s in sym.symbols(x)}
        return max(value(x, sizes | {str(FIRST): 0}), 1)

    def size(self, axes: Axes) -> int:
        return math.prod(
            min(self.guess(a.extent), TYPICAL if a in self._partial_axes else 2**62) for a in axes
        )

    def work(self, assign: Assign, tiled_axes: TiledAxes) -> int:
        """For one value of the tiled axes."""
        return self.size(
            tuple(a for a in all_axes(assign) if not any(a in axes for axes in tiled_axes))
        )

    def is_long(self, assign: Assign) -> bool:
        """Whether it is a reduction that should span blocks."""
        over = assign.reduce_axes
        if not over or over[0] in self._partial_axes or self.product(assign):
            return False
        few = self.wide or self.size(assign.axes) < _HUGE
        return (self.size(over) if few else fixed_part(over)) > _LONG_REDUCTION

    def _task_size(self, assign: Assign, last: Axis) -> int:
        endless = not isinstance(last.extent, int) and last is all_axes(assign)[-1]
        large = self.wide or endless or fixed_part(all_axes(assign)) >= 128 * _LONG_TILE
        return _LONG_TILE if large else _SHORT_TILE

    def tile_size(self, assign: Assign, tiled_axes: TiledAxes) -> int:
        """For the last tile."""
        last, work, every = tiled_axes[-1][-1], self.work(assign, tiled_axes), all_axes(assign)
        across = contiguous_axis(widest_load(assign.value, every), every) == last or work >= _HUGE
        least = TYPICAL if last in assign.reduce_axes else 8 if across and assign.reduce_op else 1
        return max(floor_power_of_two(self._task_size(assign, last) // work), least)

    def divide(self, assign: Assign) -> Division:
        if product := self.product(assign):
            return self._sliced(assign, product)
        axes, long = list(assign.axes), self.is_long(assign)
        if long:  # in the order in which memory has them
            inner = contiguous_axis(widest_load(assign.value, all_axes(assign)), assign.axes)
            axes = sorted(all_axes(assign), key=lambda axis: axis == inner)
        while axes:
            last, rest = axes[-1], tuple((axis,) for axis in axes[:-1])
            is_tied = last in assign.axes and self._is_tied(assign, last)
            if self.work(assign, rest) > (MAX_WORK if is_tied else self._task_size(assign, last)):
                tiled_axes = (*rest, (last,))
                return Division(tiled_axes, (*[1] * len(rest), self.tile_size(assign, tiled_axes)))
            axes.pop()
        return Division((), ())

    def _sliced(self, assign: Assign, product: Matmul) -> Division:
        """A task has up to 8 rows, and some columns with all their gates."""
        gates: Axes = ()
        for axis in product.n:
            if self._is_tied(assign, axis) and fixed_part((*gates, axis)) <= _MAX_GATES:
                gates += (axis,)
        columns = [axis for axis in product.n if axis not in gates] or list(product.n)
        main = widest_load(product.right, all_axes(assign))
        unit = 4
        if (
            main and contiguous_axis(main, all_axes(assign)) == columns[-1]
        ):  # whole sectors, or vectors
            unit = 8 if main.dtype.itemsize > 2 else 16
        while len(columns) > 1 and fixed_part((*product.batch, *columns[:-1])) > self._slices:
            columns, unit = columns[:-1], 1
        room = max(self._slices // fixed_part((*product.batch, *columns[:-1])), 1)
        tile_size = -(-fixed_part((columns[-1],)) // (room * unit)) * unit
        tiles = [((axis,), 1) for axis in (*product.batch, *columns[:-1])]
        tiles += [((columns[-1],), tile_size)] * (tile_size < fixed_part((columns[-1],)))
        every = [(product.m, ROWS)] * bool(product.m) + tiles
        return Division(tuple(axes for axes, _ in every), tuple(n for _, n in every), True)
