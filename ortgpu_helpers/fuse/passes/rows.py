"""Finds the axes along which a loop falls into independent rows, and gives the code of one row.

    loop t:
      for i < n, j < 8: state[i, j] = state[i, j] + x[t, i, j]
      for i < n: out[t, i] = max over k < 8: state[i, k]

No value moves along `i`, so each of its values is a row. The code of row `r0` is

    loop t:
      for i0 < 8: state[i0] = state[i0] + x[t, r0, i0]
      out[t, r0] = max over k < 8: state[k]

A statement that lacks a row axis is repeated by every row along that axis.
"""

from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis.axis_classes import AxisClass, AxisClasses
from ..ir import expr, program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Axis, Block, Program, Statement
from ..ir.shapes import typical, varies
from ..ir.verify import checked
from .tiling import Narrower, Tile, TiledDims, narrow_buffer

# The elements that a repeated statement may have, even if it is then a row's largest.
_MAX_REPEATED_EACH_STEP = 64  # little beside the fixed cost of a step
_MAX_REPEATED_ONCE = 1 << 18  # outside the loop, where a whole run pays for it once


class _RowClasses(AxisClasses):
    """Axis classes that also know along which of them no value ever moves."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.assigns = program.assignments(block)
        self.extents: dict[AxisClass, Int] = {}
        self._mixed = self.remapped_classes()
        for assign in self.assigns:
            classes = self.along(assign)
            self.extents.update(zip(classes, program.extents(assign.axes), strict=True))
            self._mixed.update(repeated for repeated in classes if classes.count(repeated) > 1)
            self._mixed.update(self.of_axis(assign, axis) for axis in _mixing_axes(assign))

    def along(self, assign: Assign) -> list[AxisClass]:
        """Return the class of each axis of the assignment that is not reduced."""
        return [self.of_axis(assign, axis) for axis in assign.axes]

    def separable(self, assign: Assign) -> list[AxisClass]:
        """Return the assignment's classes along which nothing reduces, shifts or gathers."""
        return [axis_class for axis_class in self.along(assign) if axis_class not in self._mixed]

    def work_in_row(self, assign: Assign, rows: list[AxisClass]) -> Int:
        """Return how many times one row evaluates the assignment's value."""
        sizes = [self.extents[other] for other in self.along(assign) if other not in rows]
        return sym.product((*sizes, *program.extents(assign.reduce_axes)))


def _mixing_axes(assign: Assign) -> list[Axis]:
    """Return the axes that cannot number rows because of how this one assignment uses them."""
    target = assign.target
    mixing = list(assign.reduce_axes)
    filled = set(zip(assign.at, target.shape, strict=True))
    for axis in assign.axes:
        if target.kind == "local":
            keeps_apart = (axis.index, axis.extent) in filled
        else:
            keeps_apart = target.kind == "fault" or axis.index in assign.at
        # A row lasts for the whole loop, so the number of rows cannot follow the step.
        if not keeps_apart or varies(axis.extent):
            mixing.append(axis)
    return mixing


def _choose(loop_program: Program, classes: _RowClasses, leading_only: bool) -> list[AxisClass]:
    """Return the classes that become row axes. They are those of the step's widest statement."""

    def width(assign: Assign) -> tuple[int, bool]:
        """Return how many rows the statement would give. Of equals, an output's store wins."""
        count = sym.product(classes.extents[row] for row in classes.separable(assign))
        return typical(count), assign.target.kind == "output"

    step = program.assignments(loop_program.loop.body)
    if not step:
        return []
    widest = max(step, key=width)
    rows = classes.separable(widest)
    if leading_only:
        leading = [row for k, row in enumerate(rows) if classes.along(widest)[k] == row]
        rows = leading or rows[:1]
    _merge_parallel(classes, rows)
    return _affordable(classes, rows, {id(assign) for assign in step})


def _merge_parallel(classes: _RowClasses, rows: list[AxisClass]) -> None:
    """Let recurrences that never meet share their rows, if they have equally many."""

    def meet(first: AxisClass, second: AxisClass) -> bool:
        return any({first, second} <= set(classes.along(assign)) for assign in classes.assigns)

    separable = (other for assign in classes.assigns for other in classes.separable(assign))
    for other in dict.fromkeys(separable):
        for row in rows:
            if classes.extents[other] == classes.extents[row] and not meet(other, row):
                classes.merge(other, row)
                break


def _affordable(classes: _RowClasses, rows: list[AxisClass], in_step: set[int]) -> list[AxisClass]:
    """Drop the row axes along which a large statement would be repeated.

    `in_step` has the `id` of each assignment inside the loop.
    """

    def is_affordable(row: AxisClass) -> bool:
        works = [(assign, classes.work_in_row(assign, rows)) for assign in classes.assigns]
        largest = max(typical(work) for assign, work in works if row in classes.along(assign))
        for assign, work in works:
            limit = _MAX_REPEATED_EACH_STEP if id(assign) in in_step else _MAX_REPEATED_ONCE
            is_small = isinstance(work, int) and work <= max(largest, limit)
            if not is_small and row not in classes.along(assign):
                return False
        return True

    # Without one of the axes a row is larger, so the others must be judged again.
    while True:
        affordable = [row for row in rows if is_affordable(row)]
        if affordable == rows:
            return rows
        rows = affordable


@checked
def split(loop_program: Program, leading_only: bool) -> tuple[Axes, Program]:
    """Return the row axes, and the program of one row, whose local buffers have lost those axes.

    With `leading_only`, no row axis follows another kind, so each row's elements lie together.
    """
    classes = _RowClasses(loop_program.block)
    chosen = _choose(loop_program, classes, leading_only)
    rows = tuple(Axis.named(f"r{k}", classes.extents[row]) for k, row in enumerate(chosen))
    tiles = [Tile(axis.value, axis, 1) for axis in rows]

    def row_dims(buffer: Buffer) -> TiledDims:
        """Return, for each row axis, the dimensions of the buffer that lie along it."""
        dims = range(len(buffer.shape))
        return tuple(tuple(d for d in dims if classes.of_dim(buffer, d) == row) for row in chosen)

    private = {
        buffer: narrow_buffer(buffer, row_dims(buffer), tiles)
        for buffer in program.buffers(loop_program.block)
        if buffer.kind == "local"
    }
    narrower = Narrower(tiles, private)

    def narrow(statement: Statement) -> Statement:
        """Return the part of a statement that one row does."""
        if not isinstance(statement, Assign):
            statement = program.map_expressions(statement, narrower.loads)
            return program.with_blocks(statement, lambda block: tuple(map(narrow, block)))
        axis_of = dict(zip(classes.along(statement), statement.axes, strict=True))
        tiled_axes = tuple((axis_of[row],) if row in axis_of else () for row in chosen)
        assign = narrower.assignment(statement, tiled_axes, renumber=True)
        if assign.target.kind != "output":
            return assign
        # Of the rows that repeat a store to an output, only the first makes it.
        repeating = (axis for axis, axes in zip(rows, tiled_axes, strict=True) if not axes)
        is_first = expr.every(axis.index.equals(0) for axis in repeating)
        return replace(assign, predicate=assign.predicate & is_first)

    states = tuple(private[state].buffer for state in loop_program.states)
    block = tuple(map(narrow, loop_program.block))
    return rows, replace(loop_program.with_block(block), states=states, rows=rows)
