"""Turns the program of one row into that of a tile of rows, and takes products some steps ahead.

Both give statements one more axis, and the local buffers that depend on it one more dimension.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Block, Program
from ..passes.simplify import defined_once, independent, prune

T = TypeVar("T")

_WHOLE_AXIS = 64  # An inner row axis up to this size is never cut.

FROM, STEPS, AHEAD = (sym.symbol(name) for name in ("from", "steps", "ahead"))
"""The first of the steps that are taken at once, how many they are, and how many they can be."""


@dataclass(frozen=True)
class Cut:
    """An axis whose values from `start` on are taken `count` at a time: at most `size`."""

    axis: Axis
    start: Int
    count: Int
    size: Int

    @classmethod
    def of_rows(cls, rows: Axes) -> list["Cut"]:
        return [
            cls(axis, 0, axis.extent, axis.extent)
            if k and sym.le(axis.extent, _WHOLE_AXIS)
            else cls(axis, *(sym.symbol(f"{name}{k}") for name in ("start", "rows", "tile")))
            for k, axis in enumerate(rows)
        ]


def _dependence(block: Block, cuts: Sequence[Cut]) -> dict[Buffer, set[Cut]]:
    """The cuts along which each local buffer varies."""
    along: dict[Buffer, set[Cut]] = defaultdict(set)
    local = [assign for assign in program.assignments(block) if assign.target.kind == "local"]
    changed = True
    while changed:
        changed = False
        for assign in local:
            found = _needs(assign, cuts, along)
            changed |= found != along[assign.target]
            along[assign.target] = found
    return along


def _needs(assign: Assign, cuts: Sequence[Cut], along: Mapping[Buffer, set[Cut]]) -> set[Cut]:
    symbols = frozenset().union(*(x.symbols for x in assign.expressions))
    touched = [assign.target, *(buffer for buffer, _ in program.loads(assign))]
    own = {cut for cut in cuts if cut.axis.symbol in symbols}
    return own.union(*(along.get(buffer, ()) for buffer in touched))


class _Widener:
    """The new axes come first, in their order, but for `inner`, which comes last."""

    def __init__(self, block: Block, cuts: Sequence[Cut], inner: Cut | None = None) -> None:
        self._cuts, self._inner, self._along = cuts, inner, _dependence(block, cuts)
        self._wide = {
            buffer: replace(buffer, shape=self._around(buffer.shape, {c: c.count for c in along}))
            for buffer, along in self._along.items()
            if along
        }

    def _around(self, middle: Sequence[T], new: Mapping[Cut, T]) -> tuple[T, ...]:
        front = (new[cut] for cut in self._cuts if cut in new and cut is not self._inner)
        return (
            *front,
            *middle,
            *([new[self._inner]] if self._inner and self._inner in new else []),
        )

    def reading(self, x: Expr, places: Mapping[Cut, Expr]) -> Expr:
        """`x`, with the wide buffers read at these places."""

        def load(x: Expr) -> Expr:
            if x.buffer is None or x.buffer not in self._wide:
                return x
            own = {cut: places[cut] for cut in self._along[x.buffer]}
            return self._wide[x.buffer][self._around(x.args, own)]

        return expr.transform(x, load)

    def widen(self, assign: Assign) -> Assign:
        if not (needed := _needs(assign, self._cuts, self._along)):
            return assign
        old = self._around(assign.axes, {cut: Axis(cut.axis.symbol, cut.count) for cut in needed})
        axes = tuple(Axis.named(f"i{k}", axis.extent) for k, axis in enumerate(old))
        new = {before.symbol: axis for before, axis in zip(old, axes, strict=True)}
        values = {symbol: axis.value for symbol, axis in new.items()}
        for cut in needed:
            values[cut.axis.symbol] += cut.start
        places = {cut: new[cut.axis.symbol].index for cut in needed}

        def change(x: Expr) -> Expr:
            return self.reading(expr.substitute(x, values), places)

        target = change(assign.target[assign.at])
        value, predicate = change(assign.value), change(assign.predicate)
        assert target.buffer is not None
        return replace(
            assign,
            axes=axes,
            target=target.buffer,
            at=target.args,
            value=value,
            predicate=predicate,
        )


def tiled(row: Program, cuts: Sequence[Cut], inner: Cut | None) -> Program:
    """Along an `inner` cut, rows lie side by side, so that vectors can run along them."""
    if inner:
        row = _with_copies(row, inner.axis.symbol)
    widen = _Widener(row.block, cuts, inner).widen
    return row.map(lambda block: program.map_assignments(block, widen))


def _with_copies(row: Program, inner: sym.Symbol) -> Program:
    """What each step reads alike, with a stride between rows, is copied before the loop."""
    copies: dict[tuple[Expr, tuple[Int, ...]], Assign] = {}
    counters = {s.counter.symbol for s in program.walk(row.block) if isinstance(s, program.Loop)}

    def change(assign: Assign) -> Assign:
        def copied(x: Expr) -> Expr:
            if x.buffer is None:
                return x if x.op == "guard" else expr.rebuild(x, [*map(copied, x.args)])
            plain = all(i.symbolic is not None for i in x.args) and not x.symbols & counters
            if x.buffer.kind == "local" or not plain or program.stride(x, inner) in (0, 1):
                return x
            free = [axis for axis in assign.axes + assign.reduce_axes if axis.symbol in x.symbols]
            shape = program.extents(free)
            axes = tuple(Axis.named(f"i{k}", size) for k, size in enumerate(shape))
            value = expr.substitute(x, {a.symbol: b.value for a, b in zip(free, axes, strict=True)})
            target = Buffer(f"copy{len(copies)}", "local", x.dtype, shape)
            copy = copies.setdefault(
                (value, shape), Assign(axes, target, program.indices(axes), value)
            )
            return copy.target[program.indices(free)]

        return replace(assign, value=copied(assign.value))

    body = tuple(change(s) if isinstance(s, Assign) else s for s in row.loop.body)
    return replace(row, before=(*row.before, *copies.values()), loop=replace(row.loop, body=body))


def products_first(whole: Program, is_large: Callable[[Assign], bool]) -> tuple[Block, Program]:
    """The products that need no state, for the steps from `FROM` on, and the program less those."""
    body, counter = whole.loop.body, whole.loop.counter
    growing = whole.loop.varying - {counter.symbol}
    free, _ = independent(body, defined_once(whole.block), (), growing)
    products = [a.target for a in program.assignments(free) if a.is_product and is_large(a)]
    early = program.assignments(prune(free, products))
    if not early:
        return (), whole
    cut, moved = Cut(counter, FROM, STEPS, AHEAD), set(map(id, early))
    widener, now = _Widener(tuple(early), [cut]), {cut: counter.index - expr.index(FROM)}

    def rest(block: Block) -> Block:
        kept = (program.with_blocks(s, rest) for s in block if id(s) not in moved)
        return tuple(program.map_expressions(s, lambda x: widener.reading(x, now)) for s in kept)

    return tuple(map(widener.widen, early)), replace(
        whole, loop=replace(whole.loop, body=rest(body))
    )
