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

BLOCK_START, BLOCK_STEPS, BLOCK_CAPACITY = (sym.symbol(name) for name in ("from", "steps", "ahead"))
"""The first of the steps that are taken at once, how many they are, and how many they can be."""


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
def tile_program(row: Program, tiled_axes: Sequence[TiledAxis], inner: TiledAxis | None) -> Program:
    """Along the `inner` axis, rows lie side by side, so that vectors can run along them."""
    if inner:
        row = _with_copies(row, inner.axis.symbol)
    return replace(Widener(tiled_axes, row.block, innermost=inner).widen_program(row), rows=())


@checked
def _with_copies(row: Program, inner: sym.Symbol) -> Program:
    """Where rows lie apart in an input or an output, they go through a copy in which they do not.

    That is worth it for what every step reads alike, and for what lies along time.
    """
    loop, step = row.loop, row.loop.counter.symbol
    copies: dict[tuple[Expr, Shape], Assign] = {}
    body: list[Statement] = []

    def is_apart(x: Expr) -> bool:
        plain = all(i.symbolic is not None for i in x.args) and stride(x, inner) not in (0, 1)
        return plain and x.buffer is not None and x.buffer.kind != "local"

    def copied(x: Expr, axes: Axes) -> Expr:
        if x.buffer is None:
            return x if x.op == "guard" else expr.rebuild(x, [copied(arg, axes) for arg in x.args])
        if not is_apart(x) or stride(x, step) not in (0, 1, -1):
            return x
        free = [axis for axis in axes if axis.symbol in x.symbols]
        shape = program.extents(free)
        if any(map(varies, shape)):
            return x
        own = tuple(Axis.named(f"i{k}", size) for k, size in enumerate(shape))
        value = expr.substitute(x, {a.symbol: b.value for a, b in zip(free, own, strict=True)})
        if (value, shape) not in copies:
            target = Buffer(f"transposed{len(copies)}", "local", x.dtype, shape, staging="input")
            copies[value, shape] = Assign(own, target, program.indices(own), value)
            body.extend([copies[value, shape]] * (step in x.symbols))
        return copies[value, shape].target[program.indices(free)]

    for found in loop.body:
        if not isinstance(found, Assign):
            body.append(found)
            continue
        assign = replace(found, value=copied(found.value, found.axes + found.reduce_axes))
        place, at = assign.target[assign.at], program.indices(assign.axes)
        if (
            is_apart(place)
            and stride(place, step) in (1, -1)
            and loop.go == assign.predicate == TRUE
        ):
            held = Buffer(
                f"transposed_{assign.target.name}",
                "local",
                place.dtype,
                program.extents(assign.axes),
                staging="output",
            )
            body.append(replace(assign, target=held, at=at))
            assign = Assign(assign.axes, assign.target, assign.at, held[at])
        body.append(assign)
    invariant = (copy for copy in copies.values() if step not in copy.value.symbols)
    return replace(row, before=(*row.before, *invariant), loop=replace(loop, body=tuple(body)))


def stages_input(assign: Assign) -> bool:
    """Return whether the assignment fills the staging copy of an input."""
    return assign.target.staging == "input"


def delivers_output(statement: Statement) -> bool:
    """Return whether the statement copies the staging copy of an output to its real place."""
    source = statement.value.buffer if isinstance(statement, Assign) else None
    return source is not None and source.staging == "output"
