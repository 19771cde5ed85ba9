"""Splits axes where a Reshape or a Split takes them apart, so that each index becomes one axis.

    for j < 2304: qkv[j] = ...
    for head < 12, d < 64: key[head, d] = qkv[768 + 64*head + d]

becomes

    for i0 < 3, i1 < 12, i2 < 64: qkv[i0, i1, i2] = ...
    for head < 12, d < 64: key[head, d] = qkv[1, head, d]

No element moves in memory. But an analysis can then see that no value passes from one head to
another, so a back end can give each head its own threads.

A split is described by its *strides*, which are 768 and 64 here, and gives *factors*, here 3, 12
and 64. All members of an axis class (see `analysis.axis_classes`) are split alike.

An index is *remapped* if it is anything but one whole axis, as `768 + 64*head + d` is. It joins no
class, so strides must be passed across it, between the dimension and the axes that it sums.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..analysis.axis_classes import AxisClass, AxisClasses, RemappedIndex
from ..ir import expr, program
from ..ir.expr import FALSE, TRUE, Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Block, Program, Statement, all_axes
from ..ir.shapes import typical
from ..ir.verify import checked

_MIN_SLICE = 8  # elements. A shorter offset is taken to be a stencil's, and causes no split.


@checked
def factor_axes(loop_program: Program) -> Program:
    """Return the program with its axes, and the dimensions of its local buffers, split."""
    splitter = _Splitter(loop_program.block)
    states = tuple(splitter.buffers.get(state, state) for state in loop_program.states)
    return replace(loop_program.with_block(splitter.block(loop_program.block)), states=states)


class _Term(NamedTuple):
    """An axis that an index has as one term of a sum, `slope * axis`."""

    axis_class: AxisClass
    extent: Int
    slope: Int


class _Strides:
    """Finds the strides at which to split each axis class. Each of them divides the next larger."""

    def __init__(self, block: Block) -> None:
        self.classes = AxisClasses(block)
        self._strides: dict[AxisClass, list[Int]] = defaultdict(list)
        assigns = program.assignments(block)
        self._unsplittable = self._find_unsplittable(assigns)
        for assign in assigns:
            self._add_divisors(assign)
        changed = True
        while changed:
            changed = False
            for index in self.classes.remapped:
                changed |= self._propagate(index)

    def factors(self, size: Int, axis_class: AxisClass) -> Shape:
        """Return the sizes into which a member of the class is split, the outermost first."""
        strides = sorted(self._strides[axis_class], key=typical, reverse=True)
        return tuple(a // b for a, b in zip([size, *strides], [*strides, 1], strict=True))

    def _find_unsplittable(self, assigns: list[Assign]) -> set[AxisClass]:
        """Return the classes that the data indexes, or that an ArgMin or ArgMax reduces."""
        unsplittable = {
            self.classes.of_dim(index.buffer, index.dim)
            for index in self.classes.remapped
            if index.position.symbolic is None
        }
        for assign in assigns:
            if assign.reduce_op in ARG_OPS:
                unsplittable.add(self.classes.of_axis(assign, assign.reduce_axes[0]))
        return unsplittable

    def _add_divisors(self, assign: Assign) -> None:
        """Split an axis `i` at the stride `n` wherever a formula has `i // n` or `i % n`."""
        axes: dict[Int, Axis] = {axis.value: axis for axis in all_axes(assign)}
        formulas = (node.symbolic or 0 for x in assign.expressions for node in x.nodes())
        for formula in dict.fromkeys(formulas):
            for call in _calls(formula):
                dividend, divisor = _as_quotient(call.a)
                if call.op in ("floordiv", "mod") and dividend in axes:
                    axis = axes[dividend]
                    self._add(self.classes.of_axis(assign, axis), axis.extent, divisor * call.b)

    def _add(self, axis_class: AxisClass, extent: Int, stride: Int) -> bool:
        """Add a stride if it is new and fits those that the class has. Return whether it did."""
        strides = self._strides[axis_class]
        if stride in (1, extent, *strides) or axis_class in self._unsplittable:
            return False
        if not _divides(stride, extent):
            return False
        if not all(_divides(stride, other) or _divides(other, stride) for other in strides):
            return False
        strides.append(stride)
        return True

    def _propagate(self, index: RemappedIndex) -> bool:
        """Pass strides both ways between a dimension and the axes that an index into it sums.

        Return whether any class gained a stride.
        """
        terms, offset = self._as_sum(index)
        if not terms or not isinstance(offset, int):
            return False
        dim_class = self.classes.of_dim(index.buffer, index.dim)
        size = index.buffer.shape[index.dim]

        # The dimension is split where each axis begins, and wherever that axis is itself split.
        wanted = [term.slope for term in terms]
        for term in terms:
            wanted += (term.slope * stride for stride in self._strides[term.axis_class])
        # It is also split into slices like the one that this index covers.
        slices = [term.slope * term.extent for term in terms]
        if isinstance(size, int):
            slices.append(math.gcd(offset, size))
        wanted += (length for length in slices if sym.le(_MIN_SLICE, length))

        changed = False
        for stride in wanted:
            changed |= self._add(dim_class, size, stride)
        for term in terms:
            for stride in list(self._strides[dim_class]):
                if _divides(term.slope, stride):
                    changed |= self._add(term.axis_class, term.extent, stride // term.slope)
        return changed

    def _as_sum(self, index: RemappedIndex) -> tuple[list[_Term], Int]:
        """Return the terms of an index that are multiples of an axis, and the rest of it."""
        terms = []
        rest = index.position.symbolic or 0
        for axis in all_axes(index.statement):
            if axis.symbol not in index.position.symbols:
                continue
            slope_and_rest = sym.linear(rest, axis.symbol)
            if slope_and_rest is not None:
                slope, rest = slope_and_rest
                terms.append(_Term(self.classes.of_axis(index.statement, axis), axis.extent, slope))
        return terms, rest


def _divides(part: Int, total: Int) -> bool:
    """Return whether `part` is proved to be a divisor of `total` that is not negative."""
    return part != 0 and sym.le(0, part) and total % part == 0


def _calls(x: Int) -> Iterator[sym.Call]:
    """Yield the calls in a formula, and those nested in their first operands."""
    if isinstance(x, int):
        return
    for atoms, _ in x.terms:
        for atom in atoms:
            if isinstance(atom, sym.Call):
                yield atom
                yield from _calls(atom.a)


def _as_quotient(x: Int) -> tuple[Int, Int]:
    """Return `(a, b)` with `x == a // b`, through any chain of divisions. `b` may be 1."""
    atom = sym.as_atom(x)
    if not isinstance(atom, sym.Call) or atom.op != "floordiv":
        return x, 1
    dividend, divisor = _as_quotient(atom.a)
    return dividend, divisor * atom.b


class _Splitter:
    """Rewrites the statements of one block with the splits that `_Strides` finds for it."""

    def __init__(self, block: Block) -> None:
        self._strides = _Strides(block)
        self._factors: dict[Buffer, list[Shape]] = {}
        self.buffers: dict[Buffer, Buffer] = {}
        """The new form of each buffer that has a dimension to split."""
        for buffer in program.buffers(block):
            if buffer.kind != "local":
                continue
            factors = [
                self._strides.factors(size, self._strides.classes.of_dim(buffer, dim))
                for dim, size in enumerate(buffer.shape)
            ]
            shape = tuple(size for sizes in factors for size in sizes)
            if len(shape) > len(buffer.shape):
                self._factors[buffer] = factors
                self.buffers[buffer] = replace(buffer, shape=shape)

    def block(self, block: Block) -> Block:
        return tuple(map(self._statement, block))

    def _statement(self, old: Statement) -> Statement:
        if isinstance(old, Assign):
            return self._assignment(old)
        new = program.map_expressions(old, lambda x: expr.transform(x, self._load))
        return program.with_blocks(new, self.block)

    def _load(self, x: Expr) -> Expr:
        """Return a load of a buffer that is split as a load of its new form, and `x` otherwise."""
        if x.buffer is None or x.buffer not in self.buffers:
            return x
        at: list[Expr] = []
        for position, factors in zip(x.args, self._factors[x.buffer], strict=True):
            at += _split_position(position, factors)
        return self.buffers[x.buffer][at]

    def _assignment(self, old: Assign) -> Assign:
        """Return the assignment with its axes split, and with the new forms of its buffers."""
        axes, places = self._split_axes(old, old.axes, "i")
        reduce_axes, reduced_places = self._split_axes(old, old.reduce_axes, "k")
        places |= reduced_places
        if not places and self.buffers.keys().isdisjoint(program.buffers((old,))):
            return old
        binary_axes = [axis.symbol for axis in axes + reduce_axes if axis.extent == 2]

        def rewrite(x: Expr) -> Expr:
            x = expr.substitute(x, places)
            x = expr.transform(x, lambda node: _specialise_guard(node, binary_axes))
            return expr.transform(x, self._load)

        target = rewrite(old.target[old.at])
        assert target.buffer is not None
        value, predicate = rewrite(old.value), rewrite(old.predicate)
        return Assign(
            axes, target.buffer, target.args, value, predicate, old.reduce_op, reduce_axes
        )

    def _split_axes(
        self, assign: Assign, axes: Axes, letter: str
    ) -> tuple[Axes, dict[sym.Symbol, Int]]:
        """Return the new axes, and the value in terms of those of each old axis that changed."""
        new_axes: list[Axis] = []
        places: dict[sym.Symbol, Int] = {}
        for axis in axes:
            sizes = self._strides.factors(axis.extent, self._strides.classes.of_axis(assign, axis))
            parts = [Axis.named(f"{letter}{k}", n) for k, n in enumerate(sizes, len(new_axes))]
            if parts != [axis]:
                places[axis.symbol] = expr.flatten(program.indices(parts), sizes).symbolic or 0
            new_axes += parts
        return tuple(new_axes), places


def _split_position(position: Expr, factors: Shape) -> list[Expr]:
    """Return an index into one dimension as an index into the factors of that dimension."""
    if len(factors) == 1:
        return [position]
    assert position.symbolic is not None, "a dimension that the data indexes is never split"
    at = []
    for k, size in enumerate(factors):
        quotient = position.symbolic // sym.product(factors[k + 1 :])
        at.append(expr.index(quotient if k == 0 else quotient % size))
    return at


def _specialise_guard(x: Expr, binary_axes: list[sym.Symbol]) -> Expr:
    """If a guard tells the two values of an axis apart, put that value into each of its sides.

    A Concat of two halves leaves `guard(8*h + d < 8, a[8*h + d], b[8*h + d - 8])`, with `h < 2`
    and `d < 8`. That becomes `guard(h == 0, a[d], b[d])`.
    """
    if x.op != "guard":
        return x
    condition, then, otherwise = x.args
    for symbol in binary_axes:
        outcomes = [expr.substitute(condition, {symbol: value}) for value in (0, 1)]
        if set(outcomes) == {TRUE, FALSE}:
            when_true, when_false = outcomes.index(TRUE), outcomes.index(FALSE)
            return expr.guard(
                expr.index(sym.of(symbol)).equals(when_true),
                expr.substitute(then, {symbol: when_true}),
                expr.substitute(otherwise, {symbol: when_false}),
            )
    return x
