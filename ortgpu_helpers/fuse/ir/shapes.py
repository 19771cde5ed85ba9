"""A run's sizes: the input shapes for which a program is right, and what formulas come to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import lt
from typing import Any

import numpy as np

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .expr import Buffer
from .formulas import Formulas, compiled
from .program import STEP, Assign, NotFusable, buffers, extents

TYPICAL = 64
"""Stands in for an unknown size where a decision cannot wait for the data."""

Values = Mapping[str, int]
Shapes = Sequence[tuple[int, ...]]

FIRST, LAST, KEEP = (sym.symbol(name) for name in ("first", "last", "keep"))
"""A launch runs the steps from `first` to `last`. With `keep`, it leaves its state for the next."""
FUEL = sym.symbol("fuel")
"""How many iterations the long inner loops make before the kernel looks at the `STOP` word."""
STOP = sym.symbol("stop")
"""The address of a word that the host sets to end a launch. With 0, it ends when its fuel does."""
SEED = sym.symbol("seed")
"""Random bits, which are new in each run."""
INNER = sym.symbol("inner")
"""In estimates: the iterations of an inner loop whose length only the data can tell."""


@dataclass(frozen=True)
class Signature:
    """The input shapes for which a program is right."""

    shapes: tuple[Shape, ...]
    ranges: tuple[tuple[Int, int, int], ...]

    @property
    def symbols(self) -> list[str]:
        atoms = (sym.as_atom(size) for shape in self.shapes for size in shape)
        return list(dict.fromkeys(atom.name for atom in atoms if isinstance(atom, sym.Symbol)))

    @cached_property
    def _checks(self) -> tuple[list[int], list[tuple[str, int]], list[int], Formulas]:
        """The ranks; where each symbol stands; each size's least; the sizes, then the ranges."""
        sizes = [size for shape in self.shapes for size in shape]
        places = [(str(size), k) for k, size in enumerate(sizes) if sym.as_atom(size) is not None]
        formulas = compiled([*sizes, *(size for size, _, _ in self.ranges)])
        return [*map(len, self.shapes)], places, [sym.bounds(n)[0] for n in sizes], formulas

    def match(self, shapes: Shapes) -> Values | None:
        """The value of each symbol, if the program is right for these shapes."""
        ranks, places, least, formulas = self._checks
        actual = tuple(chain.from_iterable(shapes))
        if [*map(len, shapes)] != ranks or any(map(lt, actual, least)):
            return None
        values = {name: actual[k] for name, k in places}
        try:
            found = formulas(values)
        except NotFusable:
            return None
        ranges = zip(self.ranges, found[len(actual) :], strict=True)
        fits = found[: len(actual)] == actual and all(lo <= n <= hi for (_, lo, hi), n in ranges)
        return values if fits else None


def value(x: Int, values: Values) -> int:
    try:
        return sym.evaluate(x, values)
    except ZeroDivisionError:
        raise NotFusable("a size is divided by a size of 0") from None


def typical(x: Int, size: int = TYPICAL) -> int:
    """`x` where every unknown size is a usual one."""
    return value(x, {found.name: size for found in sym.symbols(x)})


def varies(x: Int) -> bool:
    """Whether it holds a counter or a growing size."""
    return any(found.below is not None for found in sym.symbols(x))


def follows_step(assign: Assign) -> bool:
    """Whether its index space, or the layout of a buffer that it touches, differs between steps."""
    sizes = [*extents(assign.axes + assign.reduce_axes)]
    for buffer in buffers((assign,)):
        sizes += buffer.shape
    return any(map(varies, sizes))


def room(buffer: Buffer) -> Int:
    """The most bytes that it needs in one launch."""
    return sym.product(map(upper, buffer.shape)) * int(buffer.dtype.itemsize)


def upper(x: Int) -> Int:
    """A bound that holds in every step of a launch."""
    if isinstance(x, int) or not varies(x):
        return x
    total: Int = 0
    for atoms, scale in x.terms:
        factors = [*map(sym.of, atoms)]
        if not any(map(varies, factors)):
            total += scale * sym.product(factors)
        elif (scale < 0 or len(atoms) > 1) and not all(sym.le(0, factor) for factor in factors):
            raise NotFusable(f"no bound is known for a size of {x}")
        elif scale > 0:
            total += scale * sym.product(map(_upper_atom, atoms))
    return sym.maximum(total, 0)


def _upper_atom(atom: sym.Atom) -> Int:
    if not varies(sym.of(atom)):
        return sym.of(atom)
    if isinstance(atom, sym.Symbol):
        assert atom.below is not None
        return LAST if atom.name == STEP else upper(atom.below - 1)
    a, b = upper(atom.a), upper(atom.b)
    if atom.op == "floordiv":
        return a // b if isinstance(atom.b, int) and atom.b > 0 else a
    return {"min": sym.minimum(a, b), "mod": b}.get(atom.op, sym.maximum(a, b))


_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


def over(x: Int, values: Mapping[str, Any]) -> Any:
    """`value`, where some symbols are arrays."""

    def atom(found: sym.Atom) -> Any:
        if isinstance(found, sym.Symbol):
            return np.asarray(values[found.name], np.int64)
        with np.errstate(divide="ignore"):
            return _CALLS[found.op](over(found.a, values), over(found.b, values))

    if isinstance(x, int):
        return np.int64(x)
    return sum(scale * math.prod(map(atom, atoms)) for atoms, scale in x.terms)
