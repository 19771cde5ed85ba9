"""The two rewrites from which the back ends build their tiles.

*Narrowing* turns the code for all values of an axis into the code for one tile of them. A buffer
that only this tile uses shrinks too. With a tile of 4 that begins at `start`,

    for i < 64: a[i] = x[i] * 2

becomes

    for p < 4: a[p] = x[start + p] * 2

*Widening* goes the other way. It turns the code for one value of a symbol into the code for
several, and gives each local buffer that depends on the symbol one more dimension. For 4 values of
`r` from `start` on,

    for i0 < 8: a[i0] = x[r, i0] * 2

becomes

    for i0 < 4, i1 < 8: a[i0, i1] = x[start + i0, i1] * 2
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import expr, program
from ..ir.expr import Buffer, Expr, Index
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Block, Program, Statement

T = TypeVar("T")


class Tile(NamedTuple):
    """The run of values that narrowed code handles: `start + axis`."""

    start: Int
    axis: Axis
    capacity: int
    """The largest extent that `axis` can have."""

    @property
    def kept_axis(self) -> Axis | None:
        """The axis that narrowed statements get. A tile of a single value needs none."""
        return self.axis if self.capacity > 1 else None


TiledAxes: TypeAlias = tuple[Axes, ...]
"""For each `Tile` of the narrowed code, the axes of one statement that it is cut from.

Narrowed code has one `Tile` for each direction in which the work is cut. Several axes count as one,
in row-major order. None at all means that the statement is repeated in that direction.
"""
TiledDims: TypeAlias = tuple[tuple[int, ...], ...]
"""For each tile, the dimensions of one buffer that it is cut from."""


class NarrowBuffer(NamedTuple):
    """A buffer that holds only one tile, and the dimensions of the original that were cut."""

    buffer: Buffer
    dims: TiledDims


def tiled_dims(at: Index, tiled_axes: TiledAxes) -> TiledDims:
    """Return where an index has each tile's axes unchanged. A tile that lacks one gets ()."""
    return tuple(
        tuple(at.index(a.index) for a in axes) if all(a.index in at for a in axes) else ()
        for axes in tiled_axes
    )


def _collapse(items: Sequence[T], dims: TiledDims, new: Sequence[T | None]) -> tuple[T, ...]:
    """Replace the items at each tile's `dims` with its one `new` item, or with nothing for None."""
    result: list[T | None] = list(items)
    for positions, replacement in zip(dims, new, strict=True):
        for position in positions:
            result[position] = replacement if position == positions[0] else None
    return tuple(item for item in result if item is not None)


def narrow_buffer(buffer: Buffer, dims: TiledDims, tiles: Sequence[Tile]) -> NarrowBuffer:
    """Return the buffer with room for only one tile along these dimensions."""
    capacities = [tile.capacity if tile.kept_axis else None for tile in tiles]
    return NarrowBuffer(replace(buffer, shape=_collapse(buffer.shape, dims, capacities)), dims)


class Narrower:
    """Rewrites statements for the given tiles. The `private` buffers hold only those tiles."""

    def __init__(self, tiles: Sequence[Tile], private: Mapping[Buffer, NarrowBuffer]) -> None:
        self._tiles, self._private = tiles, private
        self._axes = [tile.kept_axis for tile in tiles]
        self._indices = [axis.index if axis else None for axis in self._axes]

    def loads(self, x: Expr) -> Expr:
        """Return the expression with each load of a private buffer made from its narrow form."""
        return expr.transform(x, self._load)

    def _load(self, x: Expr) -> Expr:
        if x.buffer is None or x.buffer not in self._private:
            return x
        buffer, dims = self._private[x.buffer]
        return buffer[_collapse(x.args, dims, self._indices)]

    def assignment(self, assign: Assign, tiled_axes: TiledAxes, renumber: bool = False) -> Assign:
        """Return the part of an assignment that falls in the tiles.

        Where a tile is cut from a reduced axis, the result is the reduction of that tile alone.
        With `renumber`, the axes of the result are named `i0`, `i1` and so on.
        """
        axes = self._remaining(assign.axes, tiled_axes)
        reduce_axes = self._remaining(assign.reduce_axes, tiled_axes)
        places = self._places(tiled_axes)
        if renumber:
            numbered = _numbered(axes)
            places |= {old.symbol: new.value for old, new in zip(axes, numbered, strict=True)}
            axes = numbered
        target, value, predicate = (
            expr.substitute(self.loads(x), places)
            for x in (assign.target[assign.at], assign.value, assign.predicate)
        )
        if assign.reduce_op in ARG_OPS and not reduce_axes:
            value = expr.ZERO  # The extreme of a single element is at its place 0.
        assert target.buffer is not None
        reduce_op = assign.reduce_op if reduce_axes else ""
        return Assign(axes, target.buffer, target.args, value, predicate, reduce_op, reduce_axes)

    def _remaining(self, axes: Axes, tiled_axes: TiledAxes) -> Axes:
        return _collapse(axes, tiled_dims(program.indices(axes), tiled_axes), self._axes)

    def _places(self, tiled_axes: TiledAxes) -> dict[sym.Symbol, Int]:
        """Return the value of each tiled axis in terms of its tile."""
        places: dict[sym.Symbol, Int] = {}
        for axes, tile in zip(tiled_axes, self._tiles, strict=True):
            flat = tile.start + (tile.axis.value if tile.kept_axis else 0)
            for k, axis in enumerate(axes):
                place = flat // sym.product(program.extents(axes[k + 1 :]))
                places[axis.symbol] = place % axis.extent if k else place
        return places


@dataclass(frozen=True)
class TiledAxis:
    """An axis of which widened code handles `count` values at once, from `start` on."""

    axis: Axis
    start: Int
    count: Int
    capacity: Int
    """The largest value that `count` can have."""

    @property
    def is_cut(self) -> bool:
        """Whether there may be several tiles. If not, the only one starts at 0 and is the axis."""
        return self.start != 0


class Widener:
    """Rewrites statements so that they handle several values of each tiled axis at once.

    No branch or inner loop may depend on a tiled axis.
    """

    def __init__(
        self,
        tiled_axes: Sequence[TiledAxis],
        block: Block = (),
        always: Iterable[Buffer] = (),
        innermost: TiledAxis | None = None,
        padded: bool = False,
    ) -> None:
        """Plan the new dimensions, which come first, except that the `innermost` one comes last.

        Each local buffer that `block` writes gets those along which it varies, and each buffer in
        `always` gets them all. A dimension is as long as its axis's `count` or, if `padded`, as its
        `capacity`.
        """
        self._tiled_axes, self._innermost = tiled_axes, innermost
        self._varies_along: dict[Buffer, set[TiledAxis]] = defaultdict(set)
        self._varies_along.update((buffer, set(tiled_axes)) for buffer in always)
        self._propagate(block)
        self.buffers: dict[Buffer, Buffer] = {}
        """The wide form of each buffer that has one."""
        for buffer, along in self._varies_along.items():
            if along:
                sizes = {tiled: tiled.capacity if padded else tiled.count for tiled in along}
                self.buffers[buffer] = replace(buffer, shape=self._extend(buffer.shape, sizes))

    def _propagate(self, block: Block) -> None:
        """Find the tiled axes along which each local buffer varies, by iterating to a fixpoint."""
        local = [assign for assign in program.assignments(block) if assign.target.kind == "local"]
        changed = True
        while changed:
            changed = False
            for assign in local:
                needed = self._axes_needed(assign)
                changed |= needed != self._varies_along[assign.target]
                self._varies_along[assign.target] = needed

    def _axes_needed(self, assign: Assign) -> set[TiledAxis]:
        """Return the tiled axes that an assignment names, or along which its buffers vary."""
        symbols = frozenset().union(*(x.symbols for x in assign.expressions))
        named = {tiled for tiled in self._tiled_axes if tiled.axis.symbol in symbols}
        touched = [assign.target, *(buffer for buffer, _ in program.loads(assign))]
        return named.union(*(self._varies_along.get(buffer, ()) for buffer in touched))

    def _extend(self, items: Sequence[T], new: Mapping[TiledAxis, T]) -> tuple[T, ...]:
        """Add an item for some tiled axes to a shape, an index or an index space."""
        present = [tiled for tiled in self._tiled_axes if tiled in new]
        front = (new[tiled] for tiled in present if tiled is not self._innermost)
        back = (new[tiled] for tiled in present if tiled is self._innermost)
        return (*front, *items, *back)

    def _loads_at(self, x: Expr, places: Mapping[TiledAxis, Expr]) -> Expr:
        """Return the expression with each wide buffer read at these places."""

        def load(node: Expr) -> Expr:
            if node.buffer is None or node.buffer not in self.buffers:
                return node
            indices = {tiled: places[tiled] for tiled in self._varies_along[node.buffer]}
            return self.buffers[node.buffer][self._extend(node.args, indices)]

        return expr.transform(x, load)

    def widen(self, assign: Assign) -> Assign:
        """Return the assignment with an axis for each tiled axis that it depends on."""
        needed = self._axes_needed(assign)
        if not needed:
            return assign
        added = {tiled: Axis(tiled.axis.symbol, tiled.count) for tiled in needed}
        extended = self._extend(assign.axes, added)
        axes = _numbered(extended)
        renamed = {old.symbol: new for old, new in zip(extended, axes, strict=True)}
        values = {symbol: axis.value for symbol, axis in renamed.items()}
        for tiled in needed:
            values[tiled.axis.symbol] += tiled.start
        places = {tiled: renamed[tiled.axis.symbol].index for tiled in needed}
        target, value, predicate = (
            self._loads_at(expr.substitute(x, values), places)
            for x in (assign.target[assign.at], assign.value, assign.predicate)
        )
        assert target.buffer is not None
        return replace(
            assign,
            axes=axes,
            target=target.buffer,
            at=target.args,
            value=value,
            predicate=predicate,
        )

    def widen_program(self, loop_program: Program) -> Program:
        """Return the program with all its assignments, and its states, widened."""
        states = tuple(self.buffers.get(state, state) for state in loop_program.states)
        block = program.map_assignments(loop_program.block, self.widen)
        return replace(loop_program.with_block(block), states=states)

    def at_places(self, statement: Statement, places: Mapping[TiledAxis, Expr]) -> Statement:
        """Return a statement that is not widened itself, but uses one slice of each wide buffer."""
        statement = program.map_expressions(statement, lambda x: self._loads_at(x, places))
        if not isinstance(statement, Assign):
            return program.with_blocks(
                statement, lambda block: tuple(self.at_places(inner, places) for inner in block)
            )
        target = self._loads_at(statement.target[statement.at], places)
        assert target.buffer is not None
        return replace(statement, target=target.buffer, at=target.args)


def group_rows(row: Program, last: Axis, *, size: int, count: Int) -> tuple[Axis, Widener]:
    """Plan code that handles a group of neighbouring rows along the axis `last`.

    A full group has `size` rows. The current group has `count`, as the last may be short.
    Return the axis that numbers the groups, and the widener for the program of one row.
    """
    groups = Axis.named(last.symbol.name, sym.ceildiv(last.extent, size))
    tiled = TiledAxis(last, size * groups.value, count, size)
    return groups, Widener([tiled], row.block, padded=True)


def _numbered(axes: Axes) -> Axes:
    """Return axes of the same extents, named `i0`, `i1` and so on."""
    return tuple(Axis.named(f"i{k}", axis.extent) for k, axis in enumerate(axes))
