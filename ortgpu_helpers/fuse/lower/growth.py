"""States whose shapes change: a cache that grows, or ids that are a whole prompt at first.

Two trial passes over the body guess the shapes after one step and after two. From then on each size
must go up by a fixed amount, perhaps as far as a cap, which the third pass proves. One body then
serves every step.

A tally is a state that adds up sizes, such as the number of tokens so far. It grows as they do.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...symbolic import Int, Shape
from ..ir.expr import INT64
from ..ir.program import Axis, Growing
from ..refusal import Kind, Name, Refusal, RefusalGroup
from .builder import LazyTensor
from .sizes import SPREAD, Restart, Sizes

Tallies: TypeAlias = dict[int, Int]
"""The value of each, by the number of its state."""
_Place: TypeAlias = tuple[int, int]
"""The number of a state, and an axis. A tally's value counts as the axis -1."""

_LATER = sym.symbol("later", lo=1)


def changes(name: Name, old: Shape, new: Shape, remark: str = "") -> Refusal:
    detail = "the state {} changes its shape from {} to {}"
    return Refusal(Kind.CHANGING_SHAPE, detail + remark, (name, old, new))


def _places(tensors: Sequence[LazyTensor], tallies: Tallies) -> dict[_Place, Int]:
    found = {(k, axis): size for k, x in enumerate(tensors) for axis, size in enumerate(x.shape)}
    return found | {(k, -1): now for k, now in tallies.items()}


def _shape(sizes: Mapping[_Place, Int], k: int, rank: int) -> Shape:
    return tuple(sizes[k, axis] for axis in range(rank))


class Growth:
    """It outlasts the passes."""

    def __init__(self, sizes: Sizes, loop: ir.Node) -> None:
        self._sizes = sizes
        self._later: list[dict[_Place, Int]] = []  # after one step, and after two
        self._caps: dict[_Place, tuple[Int, Int]] = {}  # each with the step up to it
        self._found: dict[tuple[Int, ...], Growing] = {}
        self._no_tallies: set[int] = set()
        makers = (ops.source(value).producer() for value in ops.body(loop).outputs)
        self._expected = any(ops.op(node) in ("Attention", "Concat") for node in makers)

    @property
    def sizes(self) -> tuple[Growing, ...]:
        return tuple(self._found.values())

    def tallies(
        self,
        carried: Sequence[tuple[ir.Value, LazyTensor, ir.Value]],
        outer: Mapping[ir.Value, LazyTensor],
    ) -> Tallies:
        """The states that start as a size, and to which a step adds something of its own."""
        found = {}
        for k, (state, x, returned) in enumerate(carried):
            node = ops.source(returned).producer()
            if node and ops.op(node) == "Add" and x.dtype == INT64 and k not in self._no_tallies:
                terms, first = [ops.source(term) for term in node.inputs if term], x.fact.scalar
                own = state in terms and not any(term in outer for term in terms)
                if own and first is not None and sym.le(0, first):
                    found[k] = first
        return found

    def bind(
        self, counter: Axis, initial: list[LazyTensor], tallies: Tallies
    ) -> tuple[list[LazyTensor], Tallies]:
        """The states as this pass takes them to be."""
        sizes, self._found, self._counter = self._sizes, {}, counter.symbol
        sizes.steady[counter.symbol] = min(len(self._later), 1)
        sizes.trial = len(self._later) == 1 or (not self._later and self._expected)
        taken = _places(initial, tallies)
        if len(self._later) == 1:
            taken = {place: sizes.current(self._later[0][place]) for place in taken}
        elif self._later:
            taken = {place: self._size(place, first) for place, first in taken.items()}
        states = [
            x
            if (shape := _shape(taken, k, x.rank)) == x.shape
            else LazyTensor(x.dtype, shape, x.at)
            for k, x in enumerate(initial)
        ]
        return states, {k: taken[k, -1] for k in tallies}

    def _size(self, place: _Place, first: Int) -> Int:
        sizes = self._sizes
        first, second, third = map(sizes.current, (first, *(seen[place] for seen in self._later)))
        cap, step = map(sizes.current, self._caps.get(place, (-1, third - second)))
        if (first, step) == (second, 0):
            return first
        if (key := (first, second, step)) not in self._found:
            k, name = len(self._found), SPREAD if (first, step) == (1, 0) else "g"
            for size in first, second:
                sizes.expect_positive(size)
            least = int(sym.le(1, first) and sym.le(1, second))
            symbol = sym.Symbol(f"{name}{k}", least, below=sym.symbol(f"room{k}") + 1)
            self._found[key] = found = Growing(symbol, first, second - step, step)
            sizes.steady[symbol] = second
            sizes.aliases[found.at(sym.of(self._counter))] = sym.of(symbol)
        size = sym.of(self._found[key].symbol)
        if place not in self._caps:
            return size
        sizes.require(
            cap - first,
            0,
            2**63,
            Refusal(Kind.CHANGING_SHAPE, "a state starts longer than the window that it keeps"),
        )
        return sym.minimum(size, cap)

    def _in_step(self, x: Int, t: Int) -> Int:
        values = {self._counter: t, **{size.symbol: size.at(t) for size in self.sizes}}
        return self._sizes.current(sym.substitute(x, values))

    def holds(self, shape: Shape, axis: int, length: Int) -> bool:
        """Whether a state of this shape is at least that long in the next step."""
        sizes = self._sizes
        spare = [self._in_step(shape[axis], t + 1) - self._in_step(length, t) for t in (0, _LATER)]
        if not all(sym.le(0, x) or sizes.may_hold(x) for x in spare):
            return False
        for x in spare:
            sizes.require(x, 0, 2**63, Refusal(Kind.CHANGING_SHAPE, "a state shrinks in each step"))
        return True

    def check(self, rows: Sequence[tuple[Name, LazyTensor, LazyTensor]], tallies: Tallies) -> None:
        """Given each state's name, before the body and after. Raises `Restart` for another pass."""
        sizes, step = self._sizes, len(self._later)
        sums = {k: found for k in tallies if (found := rows[k][2].fact.scalar) is not None}
        added = {k: sums[k] - tallies[k] for k in sums if sizes.bounded(sums[k])}
        if others := {k for k in tallies if not sym.le(0, added.get(k, -1))}:
            self._give_up(others)
        old, new = _places([a for _, a, _ in rows], tallies), _places([b for *_, b in rows], sums)
        if step == 2:
            return self._prove([(name, a.rank) for name, a, _ in rows], old, new)
        rough = step or tallies or any(self._differ(old[place], new[place]) for place in old)
        after = {}
        for (k, axis), m in old.items():
            name, a, b = rows[k]
            if self._differ(m, n := new[k, axis]) or axis < 0 or (rough and n == 1):
                after[k, axis] = sym.substitute(n, {self._counter: step})
            else:
                after[k, axis] = m if m == n else sizes.same(m, n, changes(name, a.shape, b.shape))
        if rough:
            self._later.append(after)
        self._expected = False
        if rough or sizes.trial:
            raise Restart
        return None

    def _give_up(self, tallies: set[int]) -> None:
        self._no_tallies |= tallies
        self._later, self._caps = [], {}
        raise Restart

    def _differ(self, old: Int, new: Int) -> bool:
        """False for sizes that can be taken to be equal."""
        sizes = self._sizes
        old, new = sizes.current(old), sizes.current(new)
        if old == new:
            return False
        if not sizes.fixed(new) or sym.lt(old, new) or sym.lt(new, old):
            return True
        if sizes.actual:
            return sizes.now(old) != sizes.now(new)
        return old in (0, 1) or (sym.le(old, new) and sym.as_atom(new) is None)

    def _prove(
        self, states: Sequence[tuple[Name, int]], old: dict[_Place, Int], new: dict[_Place, Int]
    ) -> None:
        sizes, uneven, caps = self._sizes, {}, dict(self._caps)
        for place, m in old.items():
            if (n := new[place]) == m and sizes.fixed(m):
                continue
            name, rank = states[place[0]]
            before, after = (_shape(seen, place[0], rank) for seen in self._later)
            why = changes(name, before, after, ", and not by the same amount in each step")
            gaps = [self._in_step(n, t) - self._in_step(m, t + 1) for t in (0, _LATER)]
            if (window := self._window(m, n)) and place in caps:
                # min(min(x, cap) + step, cap) is min(x + step, cap).
                gaps[1:] = (a - sizes.current(b) for a, b in zip(window, caps[place], strict=True))
            elif window and place[1] >= 0 and not all(gap == 0 for gap in gaps):
                self._caps[place] = window
                continue
            if all(map(sizes.fixed, gaps)):
                for gap in gaps:
                    sizes.same(gap, 0, why)
            else:
                uneven[place] = why
        if self._caps != caps:
            raise Restart
        if tallies := {k for k, axis in uneven if axis < 0}:
            self._give_up(tallies)
        if uneven:
            raise RefusalGroup(uneven.values())
        for size in self.sizes:
            sizes.require(
                size.step, 0, 2**63, Refusal(Kind.CHANGING_SHAPE, "a state shrinks in each step")
            )

    def _window(self, old: Int, new: Int) -> tuple[Int, Int] | None:
        """A cap and a step, if `new` is `min(old + step, cap)` after the first step."""
        atom = sym.as_atom(new)
        if isinstance(atom, sym.Call) and atom.op == "min":
            for cap, grown in (atom.a, atom.b), (atom.b, atom.a):
                if self._sizes.fixed(cap) and not self._sizes.fixed(grown):
                    step = self._in_step(grown - old, _LATER)
                    return (cap, step) if self._sizes.fixed(step) else None
        return None
