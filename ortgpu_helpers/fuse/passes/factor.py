"""Splits axes where a Reshape or a Split takes them apart, so that indices become plain.

A buffer of 2304 that is read at `64 * head + d + 768` becomes 3 x 12 x 64, read at [1, head, d].
No element moves.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..analysis.axis_classes import AxisClass, AxisClasses
from ..ir import expr, program
from ..ir.expr import FALSE, TRUE, Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Block, Program, Statement, all_axes
from ..ir.shapes import typical
from ..ir.verify import checked

_MIN_SLICE = 8  # A shorter offset is a stencil's, and splits nothing.


def _divides(part: Int, total: Int) -> bool:
    return part != 0 and sym.le(0, part) and total % part == 0


def _calls(x: Int) -> Iterator[sym.Call]:
    for atoms, _ in () if isinstance(x, int) else x.terms:
        for atom in atoms:
            if isinstance(atom, sym.Call):
                yield from (atom, *_calls(atom.a))


def _undivided(x: Int) -> tuple[Int, Int]:
    """The a and b of `a // b`."""
    atom = sym.as_atom(x)
    if not isinstance(atom, sym.Call) or atom.op != "floordiv":
        return x, 1
    a, b = _undivided(atom.a)
    return a, b * atom.b


class _Strides:
    """For each axis class, the strides at which it is split. Each divides the next."""

    def __init__(self, block: Block) -> None:
        self.classes = classes = AxisClasses(block)
        self._found: dict[AxisClass, list[Int]] = defaultdict(list)
        self._frozen = {
            classes.of_dim(b, d) for _, b, d, i in classes.remapped if i.symbolic is None
        }
        assigns = program.assignments(block)
        self._frozen |= {
            classes.of_axis(a, a.reduce_axes[0]) for a in assigns if a.reduce_op in ARG_OPS
        }
        for assign in assigns:
            axes: dict[Int, Axis] = {axis.value: axis for axis in all_axes(assign)}
            indices = (x.symbolic or 0 for root in assign.expressions for x in root.nodes())
            for call in (call for i in dict.fromkeys(indices) for call in _calls(i)):
                divided, stride = _undivided(call.a)
                if call.op in ("floordiv", "mod") and (axis := axes.get(divided)):
                    self._add(classes.of_axis(assign, axis), axis.extent, stride * call.b)
        while any([self._follow(*access) for access in classes.remapped]):  # noqa: C419
            pass

    def _add(self, axis_class: AxisClass, extent: Int, stride: Int) -> bool:
        known = self._found[axis_class]
        new = stride not in (1, extent, *known) and axis_class not in self._frozen
        if new := new and _divides(stride, extent):
            new = all(_divides(stride, other) or _divides(other, stride) for other in known)
        known += [stride] * new
        return new

    def _follow(self, statement: Statement, buffer: Buffer, dim: int, i: Expr) -> bool:
        """Passes strides between a dimension and the axes that its index sums."""
        axis_class, size, rest = (
            self.classes.of_dim(buffer, dim),
            buffer.shape[dim],
            i.symbolic or 0,
        )
        terms = []
        for axis in all_axes(statement):
            if axis.symbol in i.symbols and (line := sym.linear(rest, axis.symbol)):
                terms.append((self.classes.of_axis(statement, axis), axis.extent, line[0]))
                rest = line[1]
        if not terms or not isinstance(rest, int):
            return False
        wanted = [slope for _, _, slope in terms]
        wanted += (slope * part for own, _, slope in terms for part in self._found[own])
        slices = [slope * extent for _, extent, slope in terms]
        slices += [math.gcd(rest, size)] if isinstance(size, int) else []
        wanted += (part for part in slices if sym.le(_MIN_SLICE, part))
        changes = [self._add(axis_class, size, stride) for stride in wanted]
        changes += (
            self._add(own, extent, stride // slope)
            for own, extent, slope in terms
            for stride in [*self._found[axis_class]]
            if _divides(slope, stride)
        )
        return any(changes)

    def parts(self, size: Int, axis_class: AxisClass) -> Shape:
        strides = sorted(self._found[axis_class], key=typical, reverse=True)
        return tuple(a // b for a, b in zip([size, *strides], [*strides, 1], strict=True))


@checked
def factor_axes(loop_program: Program) -> Program:
    strides = _Strides(loop_program.block)
    parts = {
        buffer: [
            strides.parts(size, strides.classes.of_dim(buffer, dim))
            for dim, size in enumerate(buffer.shape)
        ]
        for buffer in program.buffers(loop_program.block)
        if buffer.kind == "local"
    }
    split = {
        buffer: replace(buffer, shape=sum(sizes, ()))
        for buffer, sizes in parts.items()
        if any(len(each) > 1 for each in sizes)
    }

    def digits(i: Expr, sizes: Shape) -> Iterator[Expr]:
        for k, size in enumerate(sizes):
            above = (i.symbolic or 0) // sym.product(sizes[k + 1 :])
            yield i if len(sizes) == 1 else expr.index(above % size if k else above)

    def load(x: Expr) -> Expr:
        if x.buffer is None or x.buffer not in split:
            return x
        pairs = zip(x.args, parts[x.buffer], strict=True)
        return split[x.buffer][(digit for pair in pairs for digit in digits(*pair))]

    def change(old: Statement) -> Statement:
        if not isinstance(old, Assign):
            new = program.map_expressions(old, lambda x: expr.transform(x, load))
            return program.with_blocks(new, lambda block: tuple(map(change, block)))
        places: dict[sym.Symbol, Int] = {}
        spaces: list[Axes] = []
        for letter, axes in ("i", old.axes), ("k", old.reduce_axes):
            made: list[Axis] = []
            for axis in axes:
                sizes = strides.parts(axis.extent, strides.classes.of_axis(old, axis))
                own = [Axis.named(f"{letter}{len(made) + k}", n) for k, n in enumerate(sizes)]
                if own != [axis]:
                    places[axis.symbol] = expr.flatten(program.indices(own), sizes).symbolic or 0
                made += own
            spaces.append(tuple(made))
        if not places and split.keys().isdisjoint(program.buffers((old,))):
            return old
        pairs = [axis.symbol for axes in spaces for axis in axes if axis.extent == 2]

        def rewrite(x: Expr) -> Expr:
            x = expr.transform(expr.substitute(x, places), lambda y: _by_halves(y, pairs))
            return expr.transform(x, load)

        target = rewrite(old.target[old.at])
        assert target.buffer is not None
        rest = rewrite(old.value), rewrite(old.predicate), old.reduce_op, spaces[1]
        return Assign(spaces[0], target.buffer, target.args, *rest)

    states = tuple(split.get(state, state) for state in loop_program.states)
    return replace(loop_program.with_block(tuple(map(change, loop_program.block))), states=states)


def _by_halves(x: Expr, pairs: list[sym.Symbol]) -> Expr:
    """Where a guard tells the two values of an axis apart, each side knows its own."""
    for symbol in pairs if x.op == "guard" else ():
        cases = [expr.substitute(x.args[0], {symbol: k}) for k in (0, 1)]
        if {*cases} == {TRUE, FALSE}:
            k = cases.index(TRUE)
            sides = (
                expr.substitute(y, {symbol: n}) for y, n in ((x.args[1], k), (x.args[2], 1 - k))
            )
            return expr.guard(expr.index(sym.of(symbol)).equals(k), *sides)
    return x
