"""Turns the program of one row into that of a tile of rows, and takes products some steps ahead.

Both give statements one more axis, and the local buffers that depend on it one more dimension.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Block, Program, Statement, stride
from ..ir.shapes import varies
from ..ir.verify import checked
from ..passes.simplify import batchable, defined_once, prune

T = TypeVar("T")

_TURNED = "turned"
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

    def __init__(
        self,
        block: Block,
        cuts: Sequence[Cut],
        inner: Cut | None = None,
        wide: Sequence[Buffer] = (),
    ) -> None:
        """The buffers of `block` are widened as they need, and those in `wide` along every cut."""
        self._cuts, self._inner = cuts, inner
        self._along = _dependence(block, cuts) | {buffer: set(cuts) for buffer in wide}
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


@checked
def tiled(row: Program, cuts: Sequence[Cut], inner: Cut | None) -> Program:
    """Along an `inner` cut, rows lie side by side, so that vectors can run along them."""
    if inner:
        row = _with_copies(row, inner.axis.symbol)
    widen = _Widener(row.block, cuts, inner).widen
    return replace(row.map(lambda block: program.map_assignments(block, widen)), rows=())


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
            target = Buffer(f"{_TURNED}{len(copies)}", "local", x.dtype, shape)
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
                f"{_TURNED}_{assign.target.name}",
                "local",
                place.dtype,
                program.extents(assign.axes),
            )
            body.append(replace(assign, target=held, at=at))
            assign = Assign(assign.axes, assign.target, assign.at, held[at])
        body.append(assign)
    steady = (copy for copy in copies.values() if step not in copy.value.symbols)
    return replace(row, before=(*row.before, *steady), loop=replace(loop, body=tuple(body)))


def _is_fetch(assign: Assign) -> bool:
    return assign.target.name.removeprefix(_TURNED).isdecimal()


def _is_delivery(statement: Statement) -> bool:
    held = statement.value.buffer if isinstance(statement, Assign) else None
    return held is not None and held.name.startswith(f"{_TURNED}_")


def in_blocks(whole: Program, is_large: Callable[[Assign], bool]) -> tuple[Block, Program, Block]:
    """What is done for a block of steps before them, the program less that, and what follows them.

    The first has the products that need no state. Both have the copies that run along time.
    """
    body, counter = whole.loop.body, whole.loop.counter
    free = batchable(whole.loop, defined_once(whole.block), ())
    roots = [
        assign.target
        for assign in program.assignments(free)
        if (assign.is_product and is_large(assign)) or _is_fetch(assign)
    ]
    early = program.assignments(prune(free, roots))
    late = program.assignments(filter(_is_delivery, body))
    cut, moved = Cut(counter, FROM, STEPS, AHEAD), {*map(id, early + late)}
    wide = [*program.writes(early), *program.reads(late)]
    widener, now = _Widener((), [cut], wide=wide), {cut: counter.index - expr.index(FROM)}

    def in_step(statement: Statement) -> Statement:
        statement = program.map_expressions(statement, lambda x: widener.reading(x, now))
        if not isinstance(statement, Assign):
            return program.with_blocks(statement, lambda block: tuple(map(in_step, block)))
        place = widener.reading(statement.target[statement.at], now)
        return replace(statement, target=place.buffer or statement.target, at=place.args)

    if moved:
        rest = tuple(in_step(statement) for statement in body if id(statement) not in moved)
        whole = replace(whole, loop=replace(whole.loop, body=rest))
    return tuple(map(widener.widen, early)), whole, tuple(map(widener.widen, late))
