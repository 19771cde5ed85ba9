"""Turns the program of one row into that of a tile of rows.

`passes.tiling` does the widening. This module chooses how the row axes are tiled, and adds staging
copies where vectors run across rows that do not lie side by side in an input or an output.
"""

from collections.abc import Sequence
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Shape
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Program, Statement, stride
from ..ir.shapes import varies
from ..ir.verify import checked
from ..passes.tiling import TiledAxis, Widener
from .config import TileConfig

BLOCK_START = sym.symbol("from")
"""The first step of the current block."""
BLOCK_STEPS = sym.symbol("steps")
"""The number of steps in the current block."""
BLOCK_CAPACITY = sym.symbol("ahead")
"""The most steps that a block has in this launch."""


def tile_rows(rows: Axes, config: TileConfig) -> list[TiledAxis]:
    """Return how each row axis is tiled. The size of a tile is a symbol, which each run sets."""
    tiled_axes = []
    for k, axis in enumerate(rows):
        if k > 0 and sym.le(axis.extent, config.max_uncut_extent):
            tiled_axes.append(TiledAxis(axis, 0, axis.extent, axis.extent))
        else:
            start, count, capacity = (sym.symbol(f"{x}{k}") for x in ("start", "rows", "tile"))
            tiled_axes.append(TiledAxis(axis, start, count, capacity))
    return tiled_axes


@checked
def tile_program(
    row: Program, tiled_axes: Sequence[TiledAxis], vector_axis: TiledAxis | None
) -> Program:
    """Return the program of a tile, given that of one `row`.

    In each local buffer the `vector_axis` comes last, so that vectors can run along it. Thus

        for i < 3: s[i] = s[i] * x[t, r]

    becomes, with `r` as the vector axis,

        for i < 3, j < rows0: s[i, j] = s[i, j] * x[t, start0 + j]
    """
    if vector_axis:
        row = _add_staging_copies(row, vector_axis.axis.symbol)
    widener = Widener(tiled_axes, row.block, innermost=vector_axis)
    return replace(widener.widen_program(row), rows=())


@checked
def _add_staging_copies(row_program: Program, row: sym.Symbol) -> Program:
    """Route inputs and outputs through local buffers, where consecutive rows lie apart in them.

        y[r, t] = s + x[r, t]

    becomes

        transposed0 = x[r, t]
        transposed_y = s + transposed0
        y[r, t] = transposed_y

    Widening then puts the rows side by side in those buffers. The schedule hoists the first and
    the last statement out of the step, so that each transposes a whole block of steps. A copy is
    made only where it can be hoisted like that, or where every step reads the same elements.
    """
    stager = _Stager(row_program, row)
    for statement in row_program.loop.body:
        stager.add(statement)
    loop = replace(row_program.loop, body=tuple(stager.body))
    return replace(row_program, before=(*row_program.before, *stager.before), loop=loop)


class _Stager:
    """Builds a step's body anew, with staging copies."""

    def __init__(self, row_program: Program, row: sym.Symbol) -> None:
        self._row = row
        self._step = row_program.loop.counter.symbol
        self._runs_every_step = row_program.loop.go == TRUE
        self._staged_inputs: dict[tuple[Expr, Shape], Buffer] = {}
        self.before: list[Assign] = []
        """The copies that are the same in every step."""
        self.body: list[Statement] = []

    def add(self, statement: Statement) -> None:
        """Append a statement to the body, with the copies that it needs."""
        if not isinstance(statement, Assign):
            self.body.append(statement)
            return
        axes = statement.axes + statement.reduce_axes
        assign = replace(statement, value=self._stage_loads(statement.value, axes))
        if not self._should_stage_store(assign):
            self.body.append(assign)
            return
        target, at = assign.target, program.indices(assign.axes)
        shape = program.extents(assign.axes)
        staged = Buffer(f"transposed_{target.name}", "local", target.dtype, shape, staging="output")
        self.body.append(replace(assign, target=staged, at=at))
        self.body.append(Assign(assign.axes, target, assign.at, staged[at]))

    def _has_rows_apart(self, access: Expr) -> bool:
        """Return whether consecutive rows are not adjacent in this input or output."""
        if access.buffer is None or access.buffer.kind == "local":
            return False
        is_direct = all(index.symbolic is not None for index in access.args)
        return is_direct and stride(access, self._row) not in (0, 1)

    def _should_stage_store(self, assign: Assign) -> bool:
        if not self._runs_every_step or assign.predicate != TRUE:
            return False
        store = assign.target[assign.at]
        return self._has_rows_apart(store) and stride(store, self._step) in (1, -1)

    def _stage_loads(self, x: Expr, axes: Axes) -> Expr:
        """Return `x` so that it reads staging copies. `axes` are those of its assignment."""
        if x.op == "guard":
            return x  # A copy would read what the guard protects.
        if x.buffer is None:
            return expr.rebuild(x, [self._stage_loads(arg, axes) for arg in x.args])
        if not self._has_rows_apart(x) or stride(x, self._step) not in (0, 1, -1):
            return x
        used_axes = [axis for axis in axes if axis.symbol in x.symbols]
        if any(map(varies, program.extents(used_axes))):
            return x
        return self._staged_input(x, used_axes)[program.indices(used_axes)]

    def _staged_input(self, load: Expr, axes: Sequence[Axis]) -> Buffer:
        """Return the buffer that holds a load along `axes`. Add its copy if it is new."""
        shape = program.extents(axes)
        copy_axes = tuple(Axis.named(f"i{k}", size) for k, size in enumerate(shape))
        renaming = {old.symbol: new.value for old, new in zip(axes, copy_axes, strict=True)}
        source = expr.substitute(load, renaming)
        if (source, shape) not in self._staged_inputs:
            name = f"transposed{len(self._staged_inputs)}"
            staged = Buffer(name, "local", load.dtype, shape, staging="input")
            self._staged_inputs[source, shape] = staged
            copy = Assign(copy_axes, staged, program.indices(copy_axes), source)
            if self._step in load.symbols:
                self.body.append(copy)
            else:
                self.before.append(copy)
        return self._staged_inputs[source, shape]


def stages_input(assign: Assign) -> bool:
    """Return whether the assignment fills the staging copy of an input."""
    return assign.target.staging == "input"


def delivers_output(statement: Statement) -> bool:
    """Return whether the statement copies the staging copy of an output to its real place."""
    source = statement.value.buffer if isinstance(statement, Assign) else None
    return source is not None and source.staging == "output"
