"""The intermediate form: assignments over index spaces, inside loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias, TypeVar

from onnx_ir import DataType

from ... import symbolic as sym
from ...symbolic import Int, Shape
from . import expr
from .expr import TRUE, Buffer, Expr, Index

ENDLESS = 2**63 - 1
"""The extent of a counter whose trip count is absent, or comes from the data."""


STEP = "t"
"""The name of the outermost loop's counter."""
STEPS_TAKEN = sym.symbol(STEP)
"""The counter as the code round the loop sees it.

The counter's own symbol is proved to be below the trip count, which is false once the loop has
ended. This one has the same name in generated code, and no bound.
"""

ARG_OPS = {"argmin": "min", "argmax": "max"}
"""These reduce along one axis to the first place of the extreme. A NaN is the extreme."""


class NotFusable(Exception):
    """The loop cannot be fused."""


@dataclass(frozen=True)
class Axis:
    """A variable that takes every value below `extent`."""

    symbol: sym.Symbol
    extent: Int

    @classmethod
    def named(cls, name: str, extent: Int) -> Axis:
        most = min(max(sym.bounds(extent)[1] - 1, 0), sym.MAX_SIZE)
        return cls(sym.Symbol(name, 0, most, extent), extent)

    @property
    def value(self) -> Int:
        return sym.of(self.symbol)

    @property
    def index(self) -> Expr:
        return expr.index(self.value)


Axes: TypeAlias = tuple[Axis, ...]


@lru_cache(maxsize=1 << 10)
def space(shape: Shape, letter: str = "i") -> tuple[Axes, Index]:
    """Axes for the sizes that are not 1, and the index that they make in `shape`."""
    axes = tuple(Axis.named(f"{letter}{k}", n) for k, n in enumerate(n for n in shape if n != 1))
    unused = iter(axes)
    return axes, tuple(expr.ZERO if n == 1 else next(unused).index for n in shape)


def extents(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def indices(axes: Iterable[Axis]) -> Index:
    return tuple(axis.index for axis in axes)


@lru_cache(1024)
def stride(load: Expr, along: sym.Symbol) -> Int | None:
    """In elements, from one value of a symbol to the next, if that is always the same."""
    assert load.buffer is not None
    at = [i if along in i.symbols or i.symbolic is not None else expr.ZERO for i in load.args]
    offset = expr.flatten(at, load.buffer.shape).symbolic
    line = None if offset is None else sym.linear(offset, along)
    return line[0] if line else None


def is_affine(x: Expr, axes: Axes) -> bool:
    """Whether every load in `x` that sizes and counters place has a stride along each axis."""
    offsets = (expr.flatten(at, buffer.shape).symbolic for buffer, at in x.loads())
    return all(
        sym.linear(offset, axis.symbol) is not None
        for offset in filter(None, offsets)
        for axis in axes
    )


@dataclass(frozen=True)
class Assign:
    """`target[at] = value` for all `axes` at once, wherever `predicate` holds.

    With a `reduce_op` (add, mul, min, max, argmin or argmax), the value is first reduced along
    `reduce_axes`.
    """

    axes: Axes
    target: Buffer
    at: Index
    value: Expr
    predicate: Expr = TRUE
    reduce_op: str = ""
    reduce_axes: Axes = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.at, self.value, self.predicate)

    @property
    def work(self) -> Int:
        """How many times the value is evaluated."""
        return sym.product(extents(self.axes + self.reduce_axes))

    @property
    def stored_from(self) -> DataType:
        """The type that the value must have."""
        return self.value.dtype if self.reduce_op in ARG_OPS else self.target.dtype

    @property
    def is_product(self) -> bool:
        """Whether it sums products into many results. `analysis.matmul` describes such a sum."""
        return self.reduce_op == "add" and self.value.op == "mul" and bool(self.axes)

    def __str__(self) -> str:
        value = (
            f"{self.reduce_op} over {_ranges(self.reduce_axes)}: {self.value}"
            if self.reduce_op
            else self.value
        )
        head = f"for {_ranges(self.axes)}: " if self.axes else ""
        when = "" if self.predicate == TRUE else f"if {self.predicate}: "
        return f"{head}{when}{self.target[self.at]} = {value}"


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(frozen=True)
class Growing:
    """A size that is `first` in step 0, and `base + step * t` in any later step t.

    Before the loop it is that of the launch's first step; after it, that of the step to come.
    """

    symbol: sym.Symbol
    first: Int
    base: Int
    step: Int

    @property
    def room(self) -> Int:
        """A symbol for the most that it comes to in one launch."""
        assert self.symbol.below is not None
        return self.symbol.below - 1

    @property
    def current(self) -> Int:
        """Its formula for generated code, which holds before, inside and after the loop."""
        return self.at(STEPS_TAKEN)

    def at(self, t: Int) -> Int:
        return self.base + self.step * t + (self.first - self.base) * (1 - sym.minimum(t, 1))


@dataclass(frozen=True)
class Loop:
    """Runs `body` while `counter` is below `count` and `go`, which the body may change, holds."""

    counter: Axis
    count: Expr
    go: Expr
    body: Block
    scatters: bool = False
    """It stands for one node whose work must keep its order, as a scatter's updates must."""
    growing: tuple[Growing, ...] = ()
    """Only the outermost loop has any. Buffers that last for a step have them in their shapes;
    states have their `room` instead, so that an element stays where it is."""

    @property
    def varying(self) -> set[sym.Symbol]:
        return {self.counter.symbol, *(size.symbol for size in self.growing)}

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.count, self.go


Statement: TypeAlias = Assign | If | Loop
Block: TypeAlias = tuple[Statement, ...]
S = TypeVar("S", bound=Statement)


@dataclass(frozen=True)
class Fault:
    """What a write to a fault buffer means. The message takes the `value` written, and `limit`."""

    error: type[Exception]
    message: str
    limit: Int = 0


@dataclass(frozen=True)
class Condition:
    """`low <= size <= high` must hold in a step, which the host finds out before it launches."""

    size: Int
    low: int
    high: int
    otherwise: str


@dataclass(frozen=True)
class Program:
    """One Loop or Scan. The outermost counter's extent is the trip count."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    """An input stands here for a state that passes through unchanged."""
    stacked: tuple[Buffer, ...]
    """A Loop's scan outputs, whose first axis is as long as the loop turns out to be."""
    states: tuple[Buffer, ...]
    faults: dict[Buffer, Fault]
    before: Block
    loop: Loop
    after: Block
    conditions: tuple[Condition, ...] = ()
    rows: Axes = ()
    """If this is the code of one row, the axes whose values say which."""

    @property
    def block(self) -> Block:
        return (*self.before, self.loop, *self.after)

    def map(self, change: Callable[[Block], Block]) -> Program:
        """Changes the code before, inside and after the loop, each by itself."""
        loop = replace(self.loop, body=change(self.loop.body))
        return replace(self, before=change(self.before), loop=loop, after=change(self.after))

    def with_block(self, block: Block) -> Program:
        """The same program with other code, in which the loop must still stand."""
        ((at, loop),) = (
            (at, statement)
            for at, statement in enumerate(block)
            if isinstance(statement, Loop) and statement.counter == self.loop.counter
        )
        return replace(self, before=block[:at], loop=loop, after=block[at + 1 :])

    def __str__(self) -> str:
        declared = [f"{buffer.kind} {buffer}" for buffer in buffers(self.block)]
        declared += (f"size {size.symbol} = {size.current}" for size in self.loop.growing)
        return "\n".join([*sorted(declared), *lines(self.block)])


def all_axes(statement: Statement) -> Axes:
    """Return the axes of an assignment, and then its reduced axes. An If or a Loop has none."""
    return statement.axes + statement.reduce_axes if isinstance(statement, Assign) else ()


def _ranges(axes: Axes) -> str:
    return ", ".join(f"{axis.symbol} < {axis.extent}" for axis in axes)


def lines(block: Block, indent: str = "") -> Iterator[str]:
    for statement in block:
        if isinstance(statement, Assign):
            yield f"{indent}{statement}"
        elif isinstance(statement, If):
            yield f"{indent}if {statement.condition}:"
            yield from lines(statement.then, indent + "  ")
            yield f"{indent}else:"
            yield from lines(statement.otherwise, indent + "  ")
        else:
            go = "" if statement.go == TRUE else f" while {statement.go}"
            yield f"{indent}loop {statement.counter.symbol} < {statement.count}{go}:"
            yield from lines(statement.body, indent + "  ")


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from walk(statement.then + statement.otherwise)
        elif isinstance(statement, Loop):
            yield from walk(statement.body)


def assignments(block: Iterable[Statement]) -> list[Assign]:
    return [statement for statement in walk(block) if isinstance(statement, Assign)]


def loads(statement: Statement) -> Iterator[tuple[Buffer, Index]]:
    """What a statement itself reads, apart from the statements inside it."""
    for x in statement.expressions:
        yield from x.loads()


def reads(block: Iterable[Statement]) -> list[Buffer]:
    """Each buffer that is read, once for each load."""
    return [buffer for statement in walk(block) for buffer, _ in loads(statement)]


def writes(block: Iterable[Statement]) -> list[Buffer]:
    """Each buffer that is written, once for each assignment."""
    return [assign.target for assign in assignments(block)]


def buffers(block: Block) -> list[Buffer]:
    return list(dict.fromkeys(writes(block) + reads(block)))


def symbols(block: Iterable[Statement]) -> set[sym.Symbol]:
    """Those of every expression, index space and layout."""
    found: set[sym.Symbol] = set()
    for statement in walk(block):
        found.update(*(x.symbols for x in statement.expressions))
        sizes = [size for buffer, _ in loads(statement) for size in buffer.shape]
        if isinstance(statement, Assign):
            sizes += extents(statement.axes + statement.reduce_axes) + statement.target.shape
        found.update(*map(sym.symbols, sizes))
    return found


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement, with the blocks directly inside it changed."""
    if isinstance(statement, If):
        return If(statement.condition, change(statement.then), change(statement.otherwise))
    if isinstance(statement, Loop):
        return replace(statement, body=change(statement.body))
    return statement


def map_assignments(block: Block, change: Callable[[Assign], Assign]) -> Block:
    return tuple(
        change(statement)
        if isinstance(statement, Assign)
        else with_blocks(statement, lambda inner: map_assignments(inner, change))
        for statement in block
    )


def map_expressions(statement: S, change: Callable[[Expr], Expr]) -> S:
    """Changes those of the statement itself, and not of the statements inside it."""
    new = [change(x) for x in statement.expressions]
    if isinstance(statement, Assign):
        return replace(statement, at=tuple(new[:-2]), value=new[-2], predicate=new[-1])
    if isinstance(statement, If):
        return replace(statement, condition=new[0])
    return replace(statement, count=new[0], go=new[1])
