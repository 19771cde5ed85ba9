"""Statements and programs: assignments over index spaces, inside loops and branches.

This is how a `Program` prints. It keeps a running sum of the rows of `in1`, and outputs the largest
element of that sum in each step:

    input in0: f32[n0]
    input in1: f32[n1, n0]
    local state0: f32[n0]
    output out0: f32[n1]
    for i0 < n0: state0[i0] = in0[i0]
    loop t < n1:
      for i0 < n0: state0[i0] = add(state0[i0], in1[t, i0])
      out0[t] = max over k0 < n0: state0[k0]

- `n0` and `n1` are *sizes*. They come from the shapes of the inputs, and stay kernel arguments.
- `i0` and `k0` are *axes*, and `n0` is their *extent*. The axes of an assignment are its *index
  space*. Their values have no order, so a back end may give them to different threads.
- `k0` is a *reduced* axis: the values along it are combined into one.
- `t` is a *counter*, whose values are taken in order. A *step* is one iteration of the outermost
  loop.
- `state0` is a *state*: a local buffer whose contents pass from one step to the next.
- A *block* is a tuple of statements, which run in order.

The functions at the end of this module walk over blocks and rebuild them.
"""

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
"""The reductions that give a position, each with the reduction that gives the value there.

They reduce along one axis, and give the first position of the extreme. A NaN counts as the extreme.
"""


class NotFusable(Exception):
    """The loop cannot be fused, or not in the way that was tried. The message gives the reason."""


@dataclass(frozen=True)
class Axis:
    """A variable that takes every value in `range(extent)`."""

    symbol: sym.Symbol
    extent: Int

    @classmethod
    def named(cls, name: str, extent: Int) -> Axis:
        """Return an axis whose symbol carries its bound, so that proofs can rely on it."""
        largest = min(max(sym.bounds(extent)[1] - 1, 0), sym.MAX_SIZE)
        return cls(sym.Symbol(name, 0, largest, extent), extent)

    @property
    def value(self) -> Int:
        """The variable as a formula."""
        return sym.of(self.symbol)

    @property
    def index(self) -> Expr:
        """The variable as an expression."""
        return expr.index(self.value)


Axes: TypeAlias = tuple[Axis, ...]


@lru_cache(maxsize=1 << 10)
def space(shape: Shape, letter: str = "i") -> tuple[Axes, Index]:
    """Return axes that cover a shape, and the index of an element in terms of those axes.

    A size of 1 gets no axis. So `[n, 1, 8]` gives `i0 < n, i1 < 8`, and the index `[i0, 0, i1]`.
    """
    sizes = [size for size in shape if size != 1]
    axes = tuple(Axis.named(f"{letter}{k}", size) for k, size in enumerate(sizes))
    unused = iter(axes)
    return axes, tuple(expr.ZERO if n == 1 else next(unused).index for n in shape)


def extents(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def indices(axes: Iterable[Axis]) -> Index:
    return tuple(axis.index for axis in axes)


@lru_cache(1024)
def stride(load: Expr, along: sym.Symbol) -> Int | None:
    """Return how many elements a load moves when a symbol rises by 1, or None if that varies."""
    assert load.buffer is not None
    # An index that comes from the data, and does not use the symbol, only shifts the start.
    at = [i if along in i.symbols or i.symbolic is not None else expr.ZERO for i in load.args]
    offset = expr.flatten(at, load.buffer.shape).symbolic
    slope_and_rest = None if offset is None else sym.linear(offset, along)
    return slope_and_rest[0] if slope_and_rest else None


def is_affine(x: Expr, axes: Axes) -> bool:
    """Return whether every load in `x` has a fixed stride along each of the axes.

    Loads whose index comes from the data are not judged.
    """
    offsets = (expr.flatten(at, buffer.shape).symbolic for buffer, at in x.loads())
    return all(
        sym.linear(offset, axis.symbol) is not None
        for offset in filter(None, offsets)
        for axis in axes
    )


@dataclass(frozen=True)
class Assign:
    """Sets `target[at] = value` for all values of `axes` at once, wherever `predicate` holds.

    With a `reduce_op` (add, mul, min, max, argmin or argmax), the value is first reduced along
    `reduce_axes`. With all its parts, it prints as

        for <axes>: if <predicate>: <target>[<at>] = <reduce_op> over <reduce_axes>: <value>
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
        """The indices of the store, the value and the predicate, in that order."""
        return (*self.at, self.value, self.predicate)

    @property
    def work(self) -> Int:
        """The number of times that the value is evaluated."""
        return sym.product(extents(self.axes + self.reduce_axes))

    @property
    def stored_from(self) -> DataType:
        """The type that the value must have. It is the target's, unless a position is stored."""
        return self.value.dtype if self.reduce_op in ARG_OPS else self.target.dtype

    @property
    def is_product(self) -> bool:
        """Whether it sums products into many results. `analysis.matmul` describes such a sum."""
        return self.reduce_op == "add" and self.value.op == "mul" and bool(self.axes)

    def __str__(self) -> str:
        head = f"for {_ranges(self.axes)}: " if self.axes else ""
        condition = "" if self.predicate == TRUE else f"if {self.predicate}: "
        reduction = f"{self.reduce_op} over {_ranges(self.reduce_axes)}: " if self.reduce_op else ""
        return f"{head}{condition}{self.target[self.at]} = {reduction}{self.value}"


@dataclass(frozen=True)
class If:
    """Runs `then` if a scalar condition holds, and `otherwise` if it does not."""

    condition: Expr
    then: Block
    otherwise: Block

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(frozen=True)
class Growing:
    """A size that is `first` in step 0, and `base + step * t` in any later step t.

    The length of a key-value cache is one. Before the loop, `symbol` has the size of the launch's
    first step. After the loop, it has the size of the step that would come next.
    """

    symbol: sym.Symbol
    first: Int
    base: Int
    step: Int

    @property
    def capacity(self) -> Int:
        """The symbol for the largest value that this size has in one launch."""
        assert self.symbol.below is not None
        return self.symbol.below - 1

    @property
    def current(self) -> Int:
        """The formula that generated code uses, which holds before, inside and after the loop."""
        return self.at(STEPS_TAKEN)

    def at(self, t: Int) -> Int:
        """Return the size in step `t`."""
        is_first_step = 1 - sym.minimum(t, 1)
        return self.base + self.step * t + (self.first - self.base) * is_first_step


@dataclass(frozen=True)
class Loop:
    """Runs `body` for `counter` = 0, 1, ... while the counter is below `count` and `go` holds.

    `count` is evaluated once, and `go` before each iteration, so the body can end the loop early.
    """

    counter: Axis
    count: Expr
    go: Expr
    body: Block
    is_within_operator: bool = False
    """Whether it comes from one operator that must work in order, and not from a Loop or a Scan.

    A scatter whose indices may repeat needs such a loop. ORT would run all of it as one node.
    """
    growing: tuple[Growing, ...] = ()
    """The sizes that change from step to step. Only the outermost loop has any.

    A buffer that lasts for one step has such a size in its shape. A state has that size's largest
    value there instead, so that its elements stay where they are as it grows.
    """

    @property
    def varying(self) -> set[sym.Symbol]:
        """The symbols whose values change from one iteration to the next."""
        return {self.counter.symbol, *(size.symbol for size in self.growing)}

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.count, self.go


Statement: TypeAlias = Assign | If | Loop
Block: TypeAlias = tuple[Statement, ...]
S = TypeVar("S", bound=Statement)


@dataclass(frozen=True)
class Fault:
    """The error that the host raises when a kernel has written to a fault buffer.

    In `message`, `{value}` stands for the number that was written, and `{limit}` for `limit`.
    """

    error: type[Exception]
    message: str
    limit: Int = 0


@dataclass(frozen=True)
class Condition:
    """A range in which a size must lie in every step, with both ends included.

    The host checks it before each launch. `otherwise` says what is wrong if it does not hold.
    """

    size: Int
    low: int
    high: int
    otherwise: str


@dataclass(frozen=True)
class Program:
    """One Loop or Scan: the loop over its steps, and the code before and after that loop.

    The extent of the loop's counter is the trip count.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    """The node's outputs. A state that no step changes is represented by its input buffer."""
    stacked: tuple[Buffer, ...]
    """A Loop's scan outputs, whose first axis is as long as the loop turns out to be."""
    states: tuple[Buffer, ...]
    faults: dict[Buffer, Fault]
    before: Block
    loop: Loop
    after: Block
    conditions: tuple[Condition, ...] = ()
    rows: Axes = ()
    """If this is the code of a single row (see `passes.rows`), the axes that number the rows."""

    @property
    def block(self) -> Block:
        """All the code, as one block."""
        return (*self.before, self.loop, *self.after)

    def map(self, change: Callable[[Block], Block]) -> Program:
        """Return the program with `change` applied to the blocks before, in and after the loop."""
        loop = replace(self.loop, body=change(self.loop.body))
        return replace(self, before=change(self.before), loop=loop, after=change(self.after))

    def with_block(self, block: Block) -> Program:
        """Return the program with other code, which must still have the loop at its top level."""
        loops = [
            (position, statement)
            for position, statement in enumerate(block)
            if isinstance(statement, Loop) and statement.counter == self.loop.counter
        ]
        assert len(loops) == 1, "the block must have the program's loop exactly once"
        position, loop = loops[0]
        return replace(self, before=block[:position], loop=loop, after=block[position + 1 :])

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
    """Yield the printed form of a block, line by line."""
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
    """Yield every statement at any depth, each before the statements inside it."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from walk(statement.then + statement.otherwise)
        elif isinstance(statement, Loop):
            yield from walk(statement.body)


def assignments(block: Iterable[Statement]) -> list[Assign]:
    """Return every assignment at any depth, in order."""
    return [statement for statement in walk(block) if isinstance(statement, Assign)]


def loads(statement: Statement) -> Iterator[tuple[Buffer, Index]]:
    """Yield the buffer and index of each load in a statement, but not in those inside it."""
    for x in statement.expressions:
        yield from x.loads()


def reads(block: Iterable[Statement]) -> list[Buffer]:
    """Return the buffers that the block reads, with one entry for each load."""
    return [buffer for statement in walk(block) for buffer, _ in loads(statement)]


def writes(block: Iterable[Statement]) -> list[Buffer]:
    """Return the buffers that the block writes, with one entry for each assignment."""
    return [assign.target for assign in assignments(block)]


def buffers(block: Block) -> list[Buffer]:
    """Return each buffer that the block touches, once. Those that it writes come first."""
    return list(dict.fromkeys(writes(block) + reads(block)))


def symbols(block: Iterable[Statement]) -> set[sym.Symbol]:
    """Return the symbols in all the block's expressions, index spaces and shapes of buffers."""
    used: set[sym.Symbol] = set()
    for statement in walk(block):
        used.update(*(x.symbols for x in statement.expressions))
        sizes = [size for buffer, _ in loads(statement) for size in buffer.shape]
        if isinstance(statement, Assign):
            sizes += extents(all_axes(statement)) + statement.target.shape
        used.update(*map(sym.symbols, sizes))
    return used


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """Return the statement with `change` applied to each block directly inside it."""
    if isinstance(statement, If):
        return If(statement.condition, change(statement.then), change(statement.otherwise))
    if isinstance(statement, Loop):
        return replace(statement, body=change(statement.body))
    return statement


def map_assignments(block: Block, change: Callable[[Assign], Assign]) -> Block:
    """Return the block with `change` applied to every assignment, at any depth."""
    return tuple(
        change(statement)
        if isinstance(statement, Assign)
        else with_blocks(statement, lambda inner: map_assignments(inner, change))
        for statement in block
    )


def map_expressions(statement: S, change: Callable[[Expr], Expr]) -> S:
    """Return the statement with `change` applied to its expressions, but not to nested blocks."""
    if isinstance(statement, Assign):
        at = tuple(map(change, statement.at))
        value, predicate = change(statement.value), change(statement.predicate)
        return replace(statement, at=at, value=value, predicate=predicate)
    if isinstance(statement, If):
        return replace(statement, condition=change(statement.condition))
    return replace(statement, count=change(statement.count), go=change(statement.go))
