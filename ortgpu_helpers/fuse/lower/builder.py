"""What operators are lowered with: tensors as functions of an index, and a growing program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts
from ...graph.facts import Fact
from ...symbolic import Shape
from ..ir import expr
from ..ir.expr import TRUE, Buffer, Expr, Index
from ..ir.program import (
    ARG_OPS,
    Assign,
    Axes,
    Axis,
    Fault,
    Loop,
    Statement,
    indices,
    space,
)
from ..refusal import Refusal, invalid, unsupported_type
from .sizes import Sizes, spreads

Element = Callable[[Index], Expr]


@dataclass(frozen=True)
class LazyTensor:
    dtype: ir.DataType
    shape: Shape
    at: Element
    inferred: Fact | None = None
    """What the symbolic evaluator knows of the elements."""
    patch: tuple[Element, Callable[[Buffer], None]] | None = None
    """Another tensor's `at`, and how to turn a buffer that holds it into this one."""
    joined: tuple[int, Sequence[LazyTensor]] | None = None
    """An axis, and the tensors that were concatenated along it to make this one."""
    room: Room | None = None
    """For a growing state, and for what has been appended to one."""

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape | None = None) -> LazyTensor:
        """A buffer's contents. Given a `shape`, the buffer has that one without its 1s."""
        if shape is None:
            return cls(buffer.dtype, buffer.shape, buffer.__getitem__)
        return cls(buffer.dtype, shape, lambda at: buffer[without_ones(at, shape)])

    @classmethod
    def filled(cls, shape: Shape, value: Expr) -> LazyTensor:
        known = (
            value.symbolic
            if value.dtype != expr.BOOL or value.number is None
            else int(value.number)
        )
        fact = None if known is None else facts.of_formula(value.dtype, shape, lambda _: known)
        return cls(value.dtype, shape, lambda _: value, fact)

    @classmethod
    def of_sizes(cls, sizes: Sequence[sym.Int]) -> LazyTensor:
        def element(at: Index) -> Expr:
            found = expr.index(sizes[-1] if sizes else 0)
            for k in range(len(sizes) - 1):
                found = expr.where(at[0].equals(k), expr.index(sizes[k]), found)
            return found

        fact = facts.of_values(expr.INT64, (len(sizes),), sizes)
        return cls(expr.INT64, (len(sizes),), element).knowing(fact)

    @cached_property
    def fact(self) -> Fact:
        return self.inferred or Fact(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> sym.Int:
        return sym.product(self.shape)

    @property
    def item(self) -> Expr:
        """The element of a tensor that has one."""
        if self.size != 1:
            raise invalid("a tensor of shape {} stands where one value must", self.shape)
        return self.at((expr.ZERO,) * self.rank)

    @cached_property
    def element(self) -> Expr:
        """At the index that `space` gives for its shape."""
        return self.at(space(self.shape)[1])

    def broadcast(self, at: Index) -> Expr:
        """The element that an index into a wider shape meets."""
        own = zip(at[len(at) - self.rank :], self.shape, strict=True)
        return self.at(tuple(_stretched(i, size) for i, size in own))

    def view(
        self, shape: Sequence[sym.Int], place: Callable[[Index], Sequence[Expr]]
    ) -> LazyTensor:
        return LazyTensor(self.dtype, tuple(shape), lambda at: self.at(tuple(place(at))))

    def part(self, axis: int, start: sym.Int, length: sym.Int) -> LazyTensor:
        shape = put(self.shape, axis, length)
        return self.view(shape, lambda at: put(at, axis, at[axis] + expr.index(start)))

    def transposed(self, perm: Sequence[int]) -> LazyTensor:
        back = [perm.index(k) for k in range(self.rank)]
        return self.view([self.shape[k] for k in perm], lambda at: [at[k] for k in back])

    def without(self, axes: Sequence[int]) -> LazyTensor:
        """The tensor less some axes of size 1."""
        rest = [k for k in range(self.rank) if k not in axes]
        return self.view(
            [self.shape[k] for k in rest],
            lambda at: [at[rest.index(k)] if k in rest else expr.ZERO for k in range(self.rank)],
        )

    def knowing(self, fact: Fact) -> LazyTensor:
        """The same tensor, whose integers are the evaluator's formulas wherever it has one."""
        if fact.formula is None or (fact.dtype, fact.shape) != (self.dtype, self.shape):
            return self

        def element(at: Index) -> Expr:
            places = [i.symbolic for i in at if i.symbolic is not None]
            found = fact.at(places) if len(places) == len(at) else None
            if found is None or (self.dtype == expr.BOOL and not isinstance(found, int)):
                return self.at(at)
            return expr.cast(expr.index(found), self.dtype)

        return replace(
            self, at=self.at if self.dtype.is_floating_point() else element, inferred=fact
        )


@dataclass
class Room:
    """The unused part of a growing state's buffer, which no reader of the state looks at."""

    buffer: Buffer
    state: Element
    holds: Callable[[int, sym.Int], bool]
    """Whether there is room for this length on that axis."""
    taken: Shape


def _stretched(i: Expr, size: sym.Int) -> Expr:
    if spreads(size):
        return i * expr.index(sym.minimum(size - 1, 1))
    return expr.ZERO if size == 1 else i


def moved(element: Expr, shape: Shape, to: Index) -> Expr:
    """A tensor's `element` at another index, which sizes and counters must give."""
    axes, places = space(shape)[0], (i.symbolic or 0 for i in without_ones(to, shape))
    return expr.substitute(element, dict(zip((a.symbol for a in axes), places, strict=True)))


def facts_of(tensors: Sequence[LazyTensor | None]) -> list[Fact | None]:
    return [None if x is None else x.fact for x in tensors]


def without_ones(at: Index, shape: Shape) -> Index:
    return tuple(i for i, size in zip(at, shape, strict=True) if size != 1)


def put(items: Sequence[Any], axis: int, *new: Any, drop: int = 1) -> tuple[Any, ...]:
    """A shape or an index with `drop` entries from `axis` on replaced."""
    return (*items[:axis], *new, *items[axis + drop :])


class ProgramBuilder:
    """Collects statements in the order in which they must run."""

    def __init__(self, sizes: Sizes, opset: int) -> None:
        self.sizes, self.opset = sizes, opset
        self.faults: dict[Buffer, Fault] = {}
        self.block: list[Statement] = []
        self._stored: dict[tuple[Axes, Axes, str, Expr], Buffer] = {}
        self._checked: set[tuple[Axes, Expr]] = set()
        self._serial = itertools.count()
        self.counters: list[Axis] = []
        """Those of the loops round the present block."""
        self.lazy = False
        """Leave elementwise results as expressions, as they will be read a step at a time."""
        self.depth = 0
        """How many loops and branches are round the present block."""
        self.caller: ir.Node | None = None
        """The model's node, while the operators that define it are lowered."""
        self.results: dict[Hashable, list[LazyTensor]] = {}
        """Those of the nodes that need not be lowered again."""
        self.blockers: list[Refusal] = []

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    @contextmanager
    def nested(self, *counter: Axis) -> Iterator[list[Statement]]:
        """Collects the statements of a branch, or of the body of a loop with this counter."""
        outer = self.block, self._stored, self._checked, self.results, self.counters
        self.block, self._stored, self._checked, self.results = [], {}, set(), {}
        self.counters, self.depth = [*self.counters, *counter], self.depth + 1
        try:
            yield self.block
        finally:
            self.block, self._stored, self._checked, self.results, self.counters = outer
            self.depth -= 1

    @contextmanager
    def defining(self, node: ir.Node, opset: int) -> Iterator[None]:
        """For lowering a node by way of other operators."""
        outer = self.caller, self.opset
        self.caller, self.opset = self.caller or node, opset
        try:
            yield
        finally:
            self.caller, self.opset = outer

    def local(self, dtype: ir.DataType, shape: Shape, prefix: str = "v") -> Buffer:
        return Buffer(self.name(prefix), "local", dtype, tuple(n for n in shape if n != 1))

    def constant(self, tensor: ir.TensorProtocol) -> LazyTensor:
        dtype, shape = supported(tensor.dtype), tuple(tensor.shape.numpy())
        numbers = tuple(tensor.numpy().ravel().tolist())
        table = Buffer(self.name("table"), "table", dtype, shape, numbers)
        uniform = len({*map(repr, numbers)}) <= 1

        def element(at: Index) -> Expr:
            place = 0 if uniform else expr.flatten(at, shape).symbolic
            if isinstance(place, int):
                return expr.const(numbers[place] if 0 <= place < len(numbers) else 0, dtype)
            return table[at]

        return LazyTensor(dtype, shape, element).knowing(facts.of_tensor(tensor))

    def fill(self, buffer: Buffer, x: LazyTensor, shape: Shape | None = None) -> None:
        """Writes all of a local buffer made for `shape`, whose sizes equal those of `x`."""
        axes, at = space(shape or x.shape)
        if x.size != 0:
            self.block.append(Assign(axes, buffer, indices(axes), x.at(at)))

    def store(self, x: LazyTensor) -> LazyTensor:
        return self.reduce("", x.shape, (), lambda at, _: x.at(at)).knowing(x.fact)

    def compute(self, shape: Shape, element: Element) -> LazyTensor:
        """A new tensor. Single values and short lists of integers stay expressions."""
        x = LazyTensor(element(space(shape)[1]).dtype, shape, element)
        few = facts.small_sizes(shape, 8 if x.dtype.is_integer() else 1)
        return self.store(x) if few is None and not self.lazy else self.settle(x)

    def settle(self, x: LazyTensor) -> LazyTensor:
        """`x` in a form that is cheap to build on."""
        if x.size == 0:
            return LazyTensor.filled(x.shape, expr.const(0, x.dtype))
        element = x.element
        if element.weight > expr.LONGEST_EXPRESSION:
            return self.store(x)
        # A small table is read afresh, since a constant index then gives a constant.
        if x.inferred or any(b.table for b, _ in element.loads()):
            return x

        def remembered(place: Index) -> Expr:
            plain = all(i.symbolic is not None for i in place)
            return moved(element, x.shape, place) if plain else x.at(place)

        return replace(x, at=remembered)

    def reduce(
        self, fold: str, shape: Shape, along: Shape, element: Callable[[Index, Index], Expr]
    ) -> LazyTensor:
        """For each index into `shape`, folds the elements for every index into `along`."""
        (axes, at), (over, inner) = space(shape), space(along, "k")
        value = element(at, inner)
        dtype = expr.INT64 if fold in ARG_OPS else value.dtype
        if fold in ARG_OPS and (0 in shape or not over):
            return LazyTensor.filled(shape, expr.ZERO)
        fold = fold if over else ""
        if 0 in shape or 0 in along:
            return LazyTensor.filled(shape, expr.identity(fold or "add", dtype))
        if fold == "mul" and dtype.is_floating_point():
            return self.product_in_order(shape, along, element)
        key = axes, over, fold, value
        if key not in self._stored:
            self._stored[key] = target = self.local(dtype, shape)
            self.block.append(Assign(axes, target, indices(axes), value, TRUE, fold, over))
        return LazyTensor.of(self._stored[key], shape)

    def product_in_order(
        self,
        shape: Shape,
        along: Shape,
        element: Callable[[Index, Index], Expr],
        after_each: Callable[[Expr, LazyTensor], None] = lambda position, total: None,
    ) -> LazyTensor:
        """Multiply floats from first to last, in an inner loop.

        In another order, a part of the product can overflow where no prefix does, and that times 0
        is NaN. `after_each` may add statements that read the product up to a position.
        """
        counter = Axis.named(self.name("t"), sym.product(along))
        inner = expr.unflatten(counter.index, along)
        dtype = element(space(shape)[1], inner).dtype
        buffer = self.local(dtype, shape)
        total = LazyTensor.of(buffer, shape)
        self.fill(buffer, LazyTensor.filled(shape, expr.const(1, dtype)))
        with self.nested(counter) as block:
            self.fill(
                buffer, LazyTensor(dtype, shape, lambda at: total.at(at) * element(at, inner))
            )
            after_each(counter.index, total)
        count = expr.index(counter.extent)
        self.block.append(Loop(counter, count, TRUE, tuple(block), scatters=True))
        return total

    def check(self, shape: Shape, holds: Element, value: Element, fault: Fault) -> None:
        """Reports `fault`, with `value`, for any index where something does not hold."""
        axes, at = space(shape)
        if 0 not in shape and (test := holds(at)) != TRUE and (axes, test) not in self._checked:
            self._checked.add((axes, test))
            flag = Buffer(self.name("fault"), "fault", expr.INT64, ())
            self.faults[flag] = fault
            self.block.append(Assign(axes, flag, (), expr.cast(value(at), expr.INT64), ~test))


def supported(dtype: ir.DataType | None) -> ir.DataType:
    if dtype is None or dtype not in expr.DTYPES:
        raise unsupported_type(dtype)
    return dtype
