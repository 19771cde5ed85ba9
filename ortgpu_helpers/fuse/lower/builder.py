"""What operators are lowered with: tensors as functions of an index, and a growing program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts, ops
from ...graph.facts import Fact
from ...symbolic import Shape
from ..ir import expr
from ..ir.expr import TRUE, Buffer, Expr, Index
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Fault, NotFusable, Statement, indices, space
from .sizes import VARYING, Sizes, spreads

Element = Callable[[Index], Expr]


@dataclass(frozen=True)
class LazyTensor:
    dtype: ir.DataType
    shape: Shape
    at: Element
    inferred: Fact | None = None
    """What the symbolic evaluator knows of the elements."""
    patch: tuple[LazyTensor, Callable[[Buffer], None]] | None = None
    """Another tensor, and how to turn a buffer that holds that one into this one."""
    joined: tuple[int, Sequence[LazyTensor]] | None = None
    """An axis, and the tensors that were concatenated along it to make this one."""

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

    @property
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
            raise NotFusable(f"a tensor of shape {list(self.shape)} stands where one value must")
        return self.at((expr.ZERO,) * self.rank)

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


def _stretched(i: Expr, size: sym.Int) -> Expr:
    if spreads(size):
        return i * expr.index(sym.minimum(size - 1, 1))
    return expr.ZERO if size == 1 else i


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
        self.appends: dict[ir.Node, tuple[LazyTensor, Buffer]] = {}
        """Each Concat that extends a state, with that state and its buffer."""
        self.blockers: list[str] = []

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    @contextmanager
    def nested(self, *counter: Axis) -> Iterator[list[Statement]]:
        """Collects the statements of a branch, or of the body of a loop with this counter."""
        outer = self.block, self._stored, self._checked, self.counters
        self._checked = set()
        self.block, self._stored, self.counters = [], {}, [*self.counters, *counter]
        try:
            yield self.block
        finally:
            self.block, self._stored, self._checked, self.counters = outer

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
        axes, at = space(x.shape)
        element = x.at(at)
        if element.weight > expr.LONGEST_EXPRESSION:
            return self.store(x)

        def remembered(place: Index) -> Expr:
            if any(i.symbolic is None for i in place):
                return x.at(place)
            known = [i.symbolic or 0 for i in without_ones(place, x.shape)]
            return expr.substitute(element, dict(zip((a.symbol for a in axes), known, strict=True)))

        # A small table is read afresh, since a constant index then gives a constant.
        return (
            x
            if x.inferred or any(b.table for b, _ in element.loads())
            else replace(x, at=remembered)
        )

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
        key = axes, over, fold, value
        if key not in self._stored:
            self._stored[key] = target = self.local(dtype, shape)
            self.block.append(Assign(axes, target, indices(axes), value, TRUE, fold, over))
        return LazyTensor.of(self._stored[key], shape)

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
        raise NotFusable(f"tensors of type {dtype} are not fused")
    return dtype


@dataclass(frozen=True)
class LowerContext:
    """One node with its lowered inputs: what an operator is given."""

    builder: ProgramBuilder
    node: ir.Node
    inputs: Sequence[LazyTensor | None]
    inferred: Sequence[Fact]

    def __getitem__(self, k: int) -> LazyTensor:
        found = self.optional(k)
        if found is None:
            raise NotFusable(f"input {k} is missing")
        return found

    def optional(self, k: int) -> LazyTensor | None:
        return self.inputs[k] if k < len(self.inputs) else None

    @property
    def operands(self) -> list[LazyTensor]:
        return [self[k] for k in range(len(self.inputs))]

    @property
    def facts(self) -> list[Fact | None]:
        return facts_of(self.inputs)

    @property
    def sizes(self) -> Sizes:
        return self.builder.sizes

    def attribute(self, name: str, default: Any = None) -> Any:
        return ops.attribute(self.node, name, default)

    def axis(self, default: int = 0) -> int:
        return ops.axis(self.attribute("axis", default), self[0].rank)

    def shape(self, k: int = 0) -> Shape:
        """The evaluator's shape for an output."""
        shape = self.inferred[k].shape
        if shape is None or not all(map(self.sizes.bounded, shape)):
            raise NotFusable(VARYING)
        for size in shape:
            self.sizes.require(size, 0, 2**63, "a size is negative")
        return shape

    def fault(self, error: type[Exception], message: str, limit: sym.Int = 0) -> Fault:
        place = describe(self.node).replace("{", "{{").replace("}", "}}")
        return Fault(error, f"{place}: {message}", limit)


def describe(node: ir.Node) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type


Operator = Callable[[LowerContext], LazyTensor | list[LazyTensor]]
