"""A run's sizes: the input shapes for which a program is right, and what formulas come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .program import NotFusable

TYPICAL = 64
"""Stands in for an unknown size where a decision cannot wait for the data."""

Values = Mapping[str, int]
Shapes = Sequence[tuple[int, ...]]

FIRST, LAST, KEEP = (sym.symbol(name) for name in ("first", "last", "keep"))
"""A launch runs the steps from `first` to `last`. With `keep`, it leaves its state for the next."""
FUEL = sym.symbol("fuel")
"""How many iterations the long inner loops may make in one step, before the launch gives up."""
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

    def match(self, shapes: Shapes) -> Values | None:
        """The value of each symbol, if the program is right for these shapes."""
        if [*map(len, shapes)] != [*map(len, self.shapes)]:
            return None
        pairs = [
            pair
            for both in zip(self.shapes, shapes, strict=True)
            for pair in zip(*both, strict=True)
        ]
        values = {str(size): actual for size, actual in pairs if sym.as_atom(size) is not None}
        ranges = (*((size, actual, actual) for size, actual in pairs), *self.ranges)
        return values if all(lo <= value(x, values) <= hi for x, lo, hi in ranges) else None


def value(x: Int, values: Values) -> int:
    try:
        return sym.evaluate(x, values)
    except ZeroDivisionError:
        raise NotFusable("a size is divided by a size of 0") from None


def typical(x: Int) -> int:
    """`x` where every unknown size is a usual one."""
    return value(x, {found.name: TYPICAL for found in sym.symbols(x)})
