"""The two things that operators are lowered with: `LazyTensor` and `ProgramBuilder`.

A lazy tensor is a function from an index to the expression for that element. An operator that only
moves data composes such functions and emits nothing. One that computes asks the builder to store
its result, which appends a statement to the program:

    y = Transpose(x)    y.at((i, j)) is in0[j, i]
    z = Exp(y)          for i0 < n1, i1 < n0: v0[i0, i1] = exp(in0[i1, i0])

Local buffers leave out their axes of size 1, and so do the index spaces of statements.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts
from ...graph.facts import Fact
from ...symbolic import Shape
from ..ir import expr
from ..ir.expr import TRUE, Buffer, Expr, Index
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Fault, Loop, Statement, indices, space
from ..refusal import Refusal, invalid, unsupported_type
from .sizes import Sizes, broadcasts_in_first_step

MAX_INLINE_INTEGERS = 8
"""Elements. An integer tensor this short is usually a shape, and stays an expression."""

Element = Callable[[Index], Expr]
"""From an index to the expression for the element there."""
Term = Callable[[Index, Index], Expr]
"""From an index into a reduction's result, and one along its reduced axes, to the term there."""


class InPlaceUpdate(NamedTuple):
    """Says that a tensor is another one with a few elements changed or added."""

    base: Element
    """The other tensor's `at`, which identifies it."""
    apply: Callable[[Buffer], None]
    """Emits the statements that make the change in a buffer that holds the other tensor."""


class Concatenation(NamedTuple):
    axis: int
    parts: Sequence[LazyTensor]


@dataclass
class SpareCapacity:
    """The unused end of a growing state's buffer. No reader of the state looks at it."""

    buffer: Buffer
    state: Element
    """The state's `at`, which identifies it."""
    reserve: Callable[[int, sym.Int], bool]
    """Takes an axis and a length, and says whether the buffer can be filled that far."""
    filled: Shape
    """The state's shape with what has been appended in this step. Only this may be extended."""


@dataclass(frozen=True)
class LazyTensor:
    """A tensor as a function of its index. The last three fields let users avoid copies."""

    dtype: ir.DataType
    shape: Shape
    at: Element
    inferred: Fact | None = None
    """What the symbolic evaluator of `graph.analysis` knows of the elements."""
    update: InPlaceUpdate | None = None
    concatenation: Concatenation | None = None
    spare: SpareCapacity | None = None
    """Set for a growing state, and for the result of appending to one."""

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape | None = None) -> LazyTensor:
        """Return a buffer's contents. A `shape` is the buffer's own with axes of size 1 added."""
        if shape is None:
            return cls(buffer.dtype, buffer.shape, buffer.__getitem__)
        return cls(buffer.dtype, shape, lambda at: buffer[without_ones(at, shape)])

    @classmethod
    def filled(cls, shape: Shape, value: Expr) -> LazyTensor:
        """Return a tensor whose every element is `value`."""
        formula = value.symbolic
        if value.dtype == expr.BOOL and value.number is not None:
            formula = int(value.number)
        fact = None if formula is None else facts.of_formula(value.dtype, shape, lambda _: formula)
        return cls(value.dtype, shape, lambda _: value, fact)

    @classmethod
    def of_sizes(cls, sizes: Sequence[sym.Int]) -> LazyTensor:
        """Return the int64 vector that lists these sizes."""

        def element(at: Index) -> Expr:
            chosen = expr.index(sizes[-1] if sizes else 0)
            for k in range(len(sizes) - 1):
                chosen = expr.where(at[0].equals(k), expr.index(sizes[k]), chosen)
            return chosen

        shape = (len(sizes),)
        return cls(expr.INT64, shape, element).with_fact(facts.of_values(expr.INT64, shape, sizes))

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
        """The only element. A tensor of any other size is refused."""
        if self.size != 1:
            raise invalid("a tensor of shape {} stands where one value must", self.shape)
        return self.at((expr.ZERO,) * self.rank)

    @cached_property
    def element(self) -> Expr:
        """The element at the general index `(i0, i1, ...)` that `space` gives for the shape."""
        return self.at(space(self.shape)[1])

    @property
    def reads_locals(self) -> bool:
        """Whether it reads a buffer that the program writes, and not just inputs and tables."""
        return any(buffer.kind == "local" for buffer, _ in self.element.loads())

    def broadcast(self, at: Index) -> Expr:
        """Return the element for an index into a shape that this tensor is broadcast to."""
        trailing = zip(at[len(at) - self.rank :], self.shape, strict=True)
        return self.at(tuple(_broadcast_index(i, size) for i, size in trailing))

    def view(
        self, shape: Sequence[sym.Int], source: Callable[[Index], Sequence[Expr]]
    ) -> LazyTensor:
        """Return a tensor whose element at an index is this one's at `source` of that index."""
        return LazyTensor(self.dtype, tuple(shape), lambda at: self.at(tuple(source(at))))

    def sliced(self, axis: int, start: sym.Int, length: sym.Int) -> LazyTensor:
        shape = splice(self.shape, axis, length)
        return self.view(shape, lambda at: splice(at, axis, at[axis] + expr.index(start)))

    def transposed(self, perm: Sequence[int]) -> LazyTensor:
        inverse = [perm.index(k) for k in range(self.rank)]
        return self.view([self.shape[k] for k in perm], lambda at: [at[k] for k in inverse])

    def squeezed(self, axes: Sequence[int]) -> LazyTensor:
        """Return the tensor without these axes, whose sizes must be 1."""
        kept = [k for k in range(self.rank) if k not in axes]
        return self.view(
            [self.shape[k] for k in kept],
            lambda at: [at[kept.index(k)] if k in kept else expr.ZERO for k in range(self.rank)],
        )

    def with_fact(self, fact: Fact) -> LazyTensor:
        """Return this tensor with the evaluator's formulas in place of its integer elements.

        An element such as `Shape(x)[0] + 1` then is the formula `n0 + 1`, which proofs can use.
        """
        if fact.formula is None or (fact.dtype, fact.shape) != (self.dtype, self.shape):
            return self
        if self.dtype.is_floating_point():
            return replace(self, inferred=fact)

        def element(at: Index) -> Expr:
            symbolic = [i.symbolic for i in at if i.symbolic is not None]
            formula = fact.at(symbolic) if len(symbolic) == len(at) else None
            if formula is None or (self.dtype == expr.BOOL and not isinstance(formula, int)):
                return self.at(at)
            return expr.cast(expr.index(formula), self.dtype)

        return replace(self, at=element, inferred=fact)


def _broadcast_index(i: Expr, size: sym.Int) -> Expr:
    """Return the index into an axis of `size`, given the index into the axis it broadcasts to."""
    if broadcasts_in_first_step(size):
        return i * expr.index(sym.minimum(size - 1, 1))  # 0 while the size is 1, and then i.
    return expr.ZERO if size == 1 else i


def reindexed(element: Expr, shape: Shape, at: Index) -> Expr:
    """Return a tensor's `element` at another index, which must be made of sizes and counters."""
    symbols = (axis.symbol for axis in space(shape)[0])
    formulas = (i.symbolic or 0 for i in without_ones(at, shape))
    return expr.substitute(element, dict(zip(symbols, formulas, strict=True)))


def facts_of(tensors: Sequence[LazyTensor | None]) -> list[Fact | None]:
    return [None if x is None else x.fact for x in tensors]


def without_ones(at: Index, shape: Shape) -> Index:
    """Return the index into a local buffer, which lacks the axes of size 1 in `shape`."""
    return tuple(i for i, size in zip(at, shape, strict=True) if size != 1)


def splice(items: Sequence[Any], axis: int, *new: Any, drop: int = 1) -> tuple[Any, ...]:
    """Return a shape or an index with `drop` entries from `axis` on replaced by `new`.

    So `splice(at, 1, i)` replaces an entry, `splice(at, 1)` removes it, and with `drop=0` the new
    ones are inserted before it.
    """
    return (*items[:axis], *new, *items[axis + drop :])


def supported(dtype: ir.DataType | None) -> ir.DataType:
    """Return an element type if it fuses, and refuse it otherwise."""
    if dtype is None or dtype not in expr.DTYPES:
        raise unsupported_type(dtype)
    return dtype


class ProgramBuilder:
    """Collects the statements of one pass over a loop, in the order in which they must run."""

    def __init__(self, sizes: Sizes, opset: int) -> None:
        self.sizes, self.opset = sizes, opset
        self.faults: dict[Buffer, Fault] = {}
        self.refusals: list[Refusal] = []
        """Why nodes could not be lowered. With any, the pass goes on only to find the others."""
        self.lazy = False
        """Whether elementwise results stay expressions, as the loop reads them a step at a time."""
        self.caller: ir.Node | None = None
        """The user's node, while the operators that define it are lowered. Errors name it."""
        self.counters: list[Axis] = []
        """The counters of the loops round the present block."""
        self.depth = 0
        """How many loops and branches are round the present block."""
        self.block: list[Statement] = []
        self._serial = itertools.count()
        # These three let a block reuse what it has emitted already.
        self.lowered_nodes: dict[Hashable, list[LazyTensor]] = {}
        self._stored: dict[tuple[Axes, Axes, str, Expr], Buffer] = {}
        self._checked: set[tuple[Axes, Expr]] = set()

    def name(self, prefix: str) -> str:
        """Return a name that is new in this program."""
        return f"{prefix}{next(self._serial)}"

    def counter(self, extent: sym.Int) -> Axis:
        """Return the counter for a new inner loop."""
        return Axis.named(self.name("t"), extent)

    @contextmanager
    def nested(self, *counter: Axis) -> Iterator[list[Statement]]:
        """Collect the statements of a branch, or of the body of a loop with this counter."""
        outer = self.block, self._stored, self._checked, self.lowered_nodes, self.counters
        self.block, self._stored, self._checked, self.lowered_nodes = [], {}, set(), {}
        self.counters = [*self.counters, *counter]
        self.depth += 1
        try:
            yield self.block
        finally:
            self.block, self._stored, self._checked, self.lowered_nodes, self.counters = outer
            self.depth -= 1

    @contextmanager
    def defining(self, node: ir.Node, opset: int) -> Iterator[None]:
        """Lower `node` by way of other operators, which are of this opset."""
        outer = self.caller, self.opset
        self.caller = self.caller or node
        self.opset = opset
        try:
            yield
        finally:
            self.caller, self.opset = outer

    def local(self, dtype: ir.DataType, shape: Shape, prefix: str = "v") -> Buffer:
        """Return a new buffer for a tensor of this shape."""
        return Buffer(self.name(prefix), "local", dtype, tuple(n for n in shape if n != 1))

    def constant(self, tensor: ir.TensorProtocol) -> LazyTensor:
        """Return a constant tensor. Its table is only read where the index is not a number."""
        dtype, shape = supported(tensor.dtype), tuple(tensor.shape.numpy())
        numbers = tuple(tensor.numpy().ravel().tolist())
        table = Buffer(self.name("table"), "table", dtype, shape, numbers)
        is_uniform = len({*map(repr, numbers)}) <= 1  # Text tells 0.0 from -0.0, and matches NaNs.

        def element(at: Index) -> Expr:
            offset = 0 if is_uniform else expr.flatten(at, shape).symbolic
            if not isinstance(offset, int):
                return table[at]
            # An offset that is out of range stands under a guard, so its value is never used.
            return expr.const(numbers[offset] if 0 <= offset < len(numbers) else 0, dtype)

        return LazyTensor(dtype, shape, element).with_fact(facts.of_tensor(tensor))

    def write(self, buffer: Buffer, x: LazyTensor, target: Callable[[Index], Index]) -> None:
        """Emit `buffer[target(i)] = x[i]` for every index `i` of `x`."""
        axes, at = space(x.shape)
        if x.size != 0:
            self.block.append(Assign(axes, buffer, target(at), x.at(at)))

    def fill(self, buffer: Buffer, x: LazyTensor, shape: Shape | None = None) -> None:
        """Emit a copy of `x` to a local buffer.

        `shape` is the one that the buffer was made for, if that has other formulas than `x` has.
        """
        axes, at = space(shape or x.shape)
        if x.size != 0:
            self.block.append(Assign(axes, buffer, indices(axes), x.at(at)))

    def store(self, x: LazyTensor) -> LazyTensor:
        """Emit a copy of `x` to a new buffer, and return the tensor that reads that."""
        return self.reduce("", x.shape, (), lambda at, _: x.at(at)).with_fact(x.fact)

    def compute(self, shape: Shape, element: Element) -> LazyTensor:
        """Return a new tensor. It is stored, unless it is one value or a few integers."""
        x = LazyTensor(element(space(shape)[1]).dtype, shape, element)
        limit = MAX_INLINE_INTEGERS if x.dtype.is_integer() else 1
        if self.lazy or facts.small_sizes(shape, limit) is not None:
            return self.make_cheap(x)
        return self.store(x)

    def make_cheap(self, x: LazyTensor) -> LazyTensor:
        """Return `x` in a form whose `at` does not get slower along a chain of operators.

        A long expression is stored. A short one is built once, and then only reindexed.
        """
        if x.size == 0:
            return LazyTensor.filled(x.shape, expr.const(0, x.dtype))
        element = x.element
        if element.weight > expr.MAX_INLINED_WEIGHT:
            return self.store(x)
        # Formulas and tables are asked afresh, since a constant index then gives a constant.
        if x.inferred or any(buffer.table for buffer, _ in element.loads()):
            return x

        def from_element(at: Index) -> Expr:
            if all(i.symbolic is not None for i in at):
                return reindexed(element, x.shape, at)
            return x.at(at)

        return replace(x, at=from_element)

    def reduce(self, reduce_op: str, shape: Shape, along: Shape, term: Term) -> LazyTensor:
        """Emit a reduction of the terms over `along`, for each index into `shape`.

        `reduce_op` is one of those of `Assign`. Return the tensor that reads the result.
        """
        axes, at = space(shape)
        reduce_axes, inner = space(along, "k")
        value = term(at, inner)
        dtype = expr.INT64 if reduce_op in ARG_OPS else value.dtype
        if reduce_op in ARG_OPS and (0 in shape or not reduce_axes):
            return LazyTensor.filled(shape, expr.ZERO)
        if not reduce_axes:
            reduce_op = ""
        if 0 in shape or 0 in along:
            return LazyTensor.filled(shape, expr.identity(reduce_op or "add", dtype))
        if reduce_op == "mul" and dtype.is_floating_point():
            return self.product_in_order(shape, along, term)
        key = axes, reduce_axes, reduce_op, value
        if key not in self._stored:
            target = self._stored[key] = self.local(dtype, shape)
            assign = Assign(axes, target, indices(axes), value, TRUE, reduce_op, reduce_axes)
            self.block.append(assign)
        return LazyTensor.of(self._stored[key], shape)

    def product_in_order(
        self,
        shape: Shape,
        along: Shape,
        term: Term,
        after_each: Callable[[Expr, LazyTensor], None] = lambda position, total: None,
    ) -> LazyTensor:
        """Multiply floats from first to last, in an inner loop.

        In another order, a part of the product can overflow where no prefix does, and that times 0
        is NaN. `after_each` may add statements that read the product up to a position.
        """
        counter = self.counter(sym.product(along))
        inner = expr.unflatten(counter.index, along)
        dtype = term(space(shape)[1], inner).dtype
        buffer = self.local(dtype, shape)
        total = LazyTensor.of(buffer, shape)
        self.fill(buffer, LazyTensor.filled(shape, expr.const(1, dtype)))
        with self.nested(counter) as block:
            self.fill(buffer, LazyTensor(dtype, shape, lambda at: total.at(at) * term(at, inner)))
            after_each(counter.index, total)
        count = expr.index(counter.extent)
        self.block.append(Loop(counter, count, TRUE, tuple(block), is_within_operator=True))
        return total

    def check(self, shape: Shape, is_valid: Element, value: Element, fault: Fault) -> None:
        """Emit a run-time check of every index into `shape`. A failure reports its `value`."""
        if 0 in shape:
            return
        axes, at = space(shape)
        condition = is_valid(at)
        if condition == TRUE or (axes, condition) in self._checked:
            return
        self._checked.add((axes, condition))
        flag = Buffer(self.name("fault"), "fault", expr.INT64, ())
        self.faults[flag] = fault
        self.block.append(Assign(axes, flag, (), expr.cast(value(at), expr.INT64), ~condition))
