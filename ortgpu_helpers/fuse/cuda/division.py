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
from ..ir import program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Loop, Program
from ..ir.shapes import FIRST, TYPICAL, value
from ..passes import products
from ..passes.families import accesses, own_axes
from ..passes.products import ProductAxes, inner_axis, widest_load
from ..passes.shares import Held
from .code import power_below
from .reduction import ROWS

MOST_WORK = 1 << 15
"""The elements of one statement that a block may take on to spare the grid a barrier."""
PARTS = "z"
"""The name of an axis along which tasks have left their parts of a reduction."""
_HUGE, _LONG_REDUCTION, _LEAST_WEIGHTS = 1 << 20, 1 << 13, 1 << 12
_SHORT_TILE, _LONG_TILE = 1024, 4096  # elements of a task: 16 or 64 bytes for each thread
_MOST_GATES = 8


class Division(NamedTuple):
    held: Held
    tiles: tuple[int, ...]
    product: bool = False
    """Then the first share is of its rows, if it has any."""


def fixed_part(axes: Axes) -> int:
    return math.prod(n for n in program.extents(axes) if isinstance(n, int))


def is_fixed(axes: Axes) -> bool:
    return all(isinstance(n, int) for n in program.extents(axes))


class Steadiness:
    """Tells what is the same in every step."""

    def __init__(self, whole: Program) -> None:
        loops = (found for found in program.walk((whole.loop,)) if isinstance(found, Loop))
        self.changing = {*program.writes(whole.loop.body), *whole.states}
        self.varying = {symbol for loop in loops for symbol in loop.varying}
        every = (loop for loop in program.walk(whole.block) if isinstance(loop, Loop))
        self.counters = {symbol for loop in every for symbol in loop.varying}
        """Those of the loops before and after the steps too."""

    def __call__(self, x: Expr) -> bool:
        read = (buffer for buffer, _ in x.loads())
        return self.varying.isdisjoint(x.symbols) and self.changing.isdisjoint(read)

    def product(self, assign: Assign) -> ProductAxes | None:
        """One with a matrix of fixed size that is worth cutting into slices."""
        found = products.match(assign, self)
        if not found or not found.n or not is_fixed(found.n + found.k):
            return None
        size = fixed_part(found.n + found.k)
        shared = all(isinstance(axis.extent, int) for axis in found.batch) and self(found.right)
        return found if size > MOST_WORK or (size >= _LEAST_WEIGHTS and shared) else None


class Divider:
    """Products are cut into so many `slices`."""

    def __init__(self, whole: Program, wide: bool, slices: int) -> None:
        self.wide, self._slices, self.product = wide, slices, Steadiness(whole).product
        assigns, self.serial = program.assignments(whole.block), itertools.count()
        sizes = (a.extent for assign in assigns for a in own_axes(assign)[: None if wide else 1])
        self._huge = {s for size in sizes for s in sym.symbols(size) if s.below is None}
        self._tied = defaultdict[Buffer, set[int]](set)
        for assign in reversed(assigns):
            if not self.product(assign) and not self.is_long(assign):
                free = {a.index for a in assign.axes if not self._is_tied(assign, a)}
                for buffer, at, writes in accesses(assign):
                    if not writes:
                        self._tied[buffer].update(d for d, i in enumerate(at) if i not in free)

    def _is_tied(self, assign: Assign, axis: Axis) -> bool:
        """Whether a statement soon after it mixes the results along this axis."""
        return any(assign.at[d] == axis.index for d in self._tied[assign.target])

    def guess(self, x: Int) -> int:
        sizes = {s.name: _HUGE if s in self._huge else TYPICAL for s in sym.symbols(x)}
        return max(value(x, sizes | {str(FIRST): 0}), 1)

    def size(self, axes: Axes) -> int:
        return math.prod(
            min(self.guess(a.extent), TYPICAL if a.symbol.name[0] == PARTS else 2**62) for a in axes
        )

    def work(self, assign: Assign, held: Held) -> int:
        """For one value of the held axes."""
        return self.size(tuple(a for a in own_axes(assign) if not any(a in axes for axes in held)))

    def is_long(self, assign: Assign) -> bool:
        """Whether it is a reduction that should span blocks."""
        over = assign.reduce_axes
        if not over or over[0].symbol.name[0] == PARTS or self.product(assign):
            return False
        few = self.wide or self.size(assign.axes) < _HUGE
        return (self.size(over) if few else fixed_part(over)) > _LONG_REDUCTION

    def _task_size(self, assign: Assign, last: Axis) -> int:
        endless = not isinstance(last.extent, int) and last is own_axes(assign)[-1]
        large = self.wide or endless or fixed_part(own_axes(assign)) >= 128 * _LONG_TILE
        return _LONG_TILE if large else _SHORT_TILE

    def tile(self, assign: Assign, held: Held) -> int:
        """For the last share."""
        last, work, every = held[-1][-1], self.work(assign, held), own_axes(assign)
        across = inner_axis(widest_load(assign.value, every), every) == last or work >= _HUGE
        least = TYPICAL if last in assign.reduce_axes else 8 if across and assign.reduce_op else 1
        return max(power_below(self._task_size(assign, last) // work), least)

    def divide(self, assign: Assign) -> Division:
        if product := self.product(assign):
            return self._sliced(assign, product)
        axes, long = list(assign.axes), self.is_long(assign)
        if long:  # in the order in which memory has them
            inner = inner_axis(widest_load(assign.value, own_axes(assign)), assign.axes)
            axes = sorted(own_axes(assign), key=lambda axis: axis == inner)
        while axes:
            last, rest = axes[-1], tuple((axis,) for axis in axes[:-1])
            whole = last in assign.axes and self._is_tied(assign, last)
            if self.work(assign, rest) > (MOST_WORK if whole else self._task_size(assign, last)):
                held = (*rest, (last,))
                return Division(held, (*[1] * len(rest), self.tile(assign, held)))
            axes.pop()
        return Division((), ())

    def _sliced(self, assign: Assign, product: ProductAxes) -> Division:
        """A task has up to 8 rows, and some columns with all their gates."""
        gates: Axes = ()
        for axis in product.n:
            if self._is_tied(assign, axis) and fixed_part((*gates, axis)) <= _MOST_GATES:
                gates += (axis,)
        columns = [axis for axis in product.n if axis not in gates] or list(product.n)
        main = widest_load(product.right, own_axes(assign))
        unit = 4
        if main and inner_axis(main, own_axes(assign)) == columns[-1]:  # whole sectors, or vectors
            unit = 8 if main.dtype.itemsize > 2 else 16
        while len(columns) > 1 and fixed_part((*product.batch, *columns[:-1])) > self._slices:
            columns, unit = columns[:-1], 1
        room = max(self._slices // fixed_part((*product.batch, *columns[:-1])), 1)
        tile = -(-fixed_part((columns[-1],)) // (room * unit)) * unit
        shares = [((axis,), 1) for axis in (*product.batch, *columns[:-1])]
        shares += [((columns[-1],), tile)] * (tile < fixed_part((columns[-1],)))
        every = [(product.m, ROWS)] * bool(product.m) + shares
        return Division(tuple(axes for axes, _ in every), tuple(n for _, n in every), True)
