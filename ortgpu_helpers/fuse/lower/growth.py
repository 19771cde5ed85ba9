"""States whose shapes change: a cache that grows, or ids that are a whole prompt at first.

Two trial passes over the body give the shapes after one step and after two. From then on each size
must go up by a fixed amount, which the third pass proves. One body then serves every step.
"""

from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..ir import expr
from ..ir.program import Axis, Growing, NotFusable
from .builder import LazyTensor
from .sizes import SPREAD, Restart, Sizes


def changes(name: str, old: Shape, new: Shape) -> str:
    return f"the state {name} changes its shape from {list(old)} to {list(new)}"


class Growth:
    """It outlasts the passes."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._later: list[list[Shape]] = []  # of all states, after one step and after two
        self._found: dict[tuple[Int, ...], Growing] = {}

    @property
    def sizes(self) -> tuple[Growing, ...]:
        return tuple(self._found.values())

    def bind(self, counter: Axis, initial: list[LazyTensor]) -> list[LazyTensor]:
        """The states as this pass takes them to be."""
        self._found = {}
        self._sizes.steady[counter.symbol] = 1
        if not self._later:
            return initial
        if len(self._later) == 1:
            pairs = zip(initial, self._later[0], strict=True)
            return [
                x if x.shape == shape else _blank(x, (*map(self._sizes.current, shape),))
                for x, shape in pairs
            ]
        shapes = [
            tuple(map(self._size, x.shape, *later))
            for x, *later in zip(initial, *self._later, strict=True)
        ]
        return [
            x if x.shape == shape else LazyTensor(x.dtype, shape, x.at)
            for x, shape in zip(initial, shapes, strict=True)
        ]

    def _size(self, *seen: Int) -> Int:
        sizes = self._sizes
        first, second, third = key = tuple(map(sizes.current, seen))
        if first == second == third:
            return first
        if key not in self._found:
            step, k = third - second, len(self._found)
            for size in first, second:
                sizes.expect_positive(size)
            name = SPREAD if (first, step) == (1, 0) else "g"
            least = int(sym.le(1, first) and sym.le(1, second))
            symbol = sym.Symbol(f"{name}{k}", least, below=sym.symbol(f"room{k}") + 1)
            self._found[key] = Growing(symbol, first, second - step, step)
            sizes.steady[symbol] = second
        return sym.of(self._found[key].symbol)

    def check(self, counter: Axis, names: list[str], old: list[Shape], new: list[Shape]) -> None:
        """Given the shapes before and after the body. Raises `Restart` for another pass."""
        sizes, step = self._sizes, len(self._later)
        if step == 2:
            return self._prove(counter, names, old, new)
        rows = [(changes(name, a, b), a, b) for name, a, b in zip(names, old, new, strict=True)]
        rough = step or any(
            self._differ(*pair) for _, a, b in rows for pair in zip(a, b, strict=True)
        )
        after = [
            tuple(
                sym.substitute(n, {counter.symbol: step})
                if self._differ(m, n) or (rough and n == 1)
                else sizes.same(m, n, why)
                for m, n in zip(a, b, strict=True)
            )
            for why, a, b in rows
        ]
        if rough:
            self._later.append(after)
            raise Restart
        return None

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

    def _prove(self, counter: Axis, names: list[str], old: list[Shape], new: list[Shape]) -> None:
        t = sym.symbol("later", lo=1)
        now = {counter.symbol: t, **{size.symbol: size.at(t) for size in self.sizes}}
        then = {size.symbol: size.at(t + 1) for size in self.sizes}
        uneven = []
        for k, (name, before, after) in enumerate(zip(names, old, new, strict=True)):
            why = changes(name, self._later[0][k], self._later[1][k])
            why += ", and not by the same amount in each step"
            for m, n in zip(before, after, strict=True):
                gap = self._sizes.current(sym.substitute(n, now) - sym.substitute(m, then))
                if self._sizes.fixed(gap):
                    self._sizes.same(gap, 0, why)
                else:
                    uneven.append(why)
        if uneven:
            raise NotFusable("; ".join(dict.fromkeys(uneven)))
        for size in self.sizes:
            self._sizes.require(size.step, 0, 2**63, "a state shrinks in each step")


def _blank(x: LazyTensor, shape: Shape) -> LazyTensor:
    return replace(LazyTensor.filled(shape, expr.const(0, x.dtype)), inferred=None)
