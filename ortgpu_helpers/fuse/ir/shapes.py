"""Connects a program's symbolic sizes with the numbers of one run.

A program's shapes are formulas in symbols such as `n0`. A `Signature` takes the shapes of a run's
inputs, and gives the value of each symbol. With the signature `[n0], [n1, n0]`:

    match([(4,), (100, 4)])     # {"n0": 4, "n1": 100}
    match([(4,), (100, 5)])     # None: these shapes need another program

The other functions evaluate a formula, or bound it over the steps of a launch. A size *varies* if
it differs from step to step. The steps that one launch runs are called its *span*.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import lt
from typing import Any, NamedTuple

import numpy as np

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int, Shape
from .expr import Buffer
from .formulas import Formulas, compiled
from .program import STEP, Assign, NotFusable, buffers, extents

TYPICAL = 64
"""The size, in elements, that stands in for an unknown one where a decision cannot wait for data.

It is large enough to outweigh a small fixed axis, and too small to outweigh a large one.
"""

Values = Mapping[str, int]
"""The value of each symbol, by name."""
Shapes = Sequence[tuple[int, ...]]

FIRST, LAST, KEEP = (sym.symbol(name) for name in ("first", "last", "keep"))
"""A launch runs the steps in `range(first, last)`. Unless `keep` is 0, it then saves its states."""
FUEL = sym.symbol("fuel")
"""How many iterations the long inner loops make before the kernel looks at the `STOP` word."""
STOP = sym.symbol("stop")
"""The address of a word that the host sets to end a launch.

If the address is 0, the launch ends as soon as its fuel is spent.
"""
SEED = sym.symbol("seed")
"""The seed of the random operators, which is new in each run."""
INNER = sym.symbol("inner")
"""The trip count that estimates use for an inner loop whose length depends on the data."""


class _Matcher(NamedTuple):
    """What `Signature.match` works out once. Positions count through the sizes of all inputs."""

    ranks: list[int]
    symbol_positions: list[tuple[str, int]]
    """The name of each size that is a lone symbol, and the position that gives its value."""
    min_sizes: list[int]
    formulas: Formulas
    """Evaluates the size at each position, and then the formula of each range."""


@dataclass(frozen=True)
class Signature:
    """The input shapes for which a program is right."""

    shapes: tuple[Shape, ...]
    ranges: tuple[tuple[Int, int, int], ...]
    """Further conditions, each a `(formula, low, high)` for which `low <= formula <= high`."""

    def __reduce__(self) -> tuple[type["Signature"], tuple[object, ...]]:
        """Pickle only the fields, as the cached matcher holds a generated function."""
        return Signature, (self.shapes, self.ranges)

    @property
    def symbols(self) -> list[str]:
        """The names of the sizes that the inputs' shapes give, in order of first appearance."""
        atoms = (sym.as_atom(size) for shape in self.shapes for size in shape)
        return list(dict.fromkeys(atom.name for atom in atoms if isinstance(atom, sym.Symbol)))

    @cached_property
    def _matcher(self) -> _Matcher:
        sizes = [size for shape in self.shapes for size in shape]
        return _Matcher(
            ranks=[len(shape) for shape in self.shapes],
            symbol_positions=[
                (str(size), k) for k, size in enumerate(sizes) if sym.as_atom(size) is not None
            ],
            min_sizes=[sym.bounds(size)[0] for size in sizes],
            formulas=compiled([*sizes, *(formula for formula, _, _ in self.ranges)]),
        )

    def match(self, shapes: Shapes) -> Values | None:
        """Return the value of each symbol, or None if the program is not right for these shapes."""
        ranks, symbol_positions, min_sizes, formulas = self._matcher
        actual = tuple(chain.from_iterable(shapes))
        if [*map(len, shapes)] != ranks or any(map(lt, actual, min_sizes)):
            return None
        values = {name: actual[k] for name, k in symbol_positions}
        try:
            results = formulas(values)
        except NotFusable:
            return None
        if results[: len(actual)] != actual:
            return None
        for (_, low, high), result in zip(self.ranges, results[len(actual) :], strict=True):
            if not low <= result <= high:
                return None
        return values


def value(x: Int, values: Values) -> int:
    """Return the value of a formula. Raise `NotFusable` if it divides by 0."""
    try:
        return sym.evaluate(x, values)
    except ZeroDivisionError:
        raise NotFusable("a size is divided by a size of 0") from None


def typical(x: Int, size: int = TYPICAL) -> int:
    """Return the value of a formula when every symbol in it is `size`."""
    return value(x, {symbol.name: size for symbol in sym.symbols(x)})


def varies(x: Int) -> bool:
    """Return whether a formula contains a counter, an axis or a growing size."""
    return any(symbol.below is not None for symbol in sym.symbols(x))


def follows_step(assign: Assign) -> bool:
    """Return whether the index space, or the shape of a buffer in use, differs between steps."""
    sizes = [*extents(assign.axes + assign.reduce_axes)]
    for buffer in buffers((assign,)):
        sizes += buffer.shape
    return any(map(varies, sizes))


def capacity_bytes(buffer: Buffer) -> Int:
    """Return the most bytes that the buffer needs in any step of a launch."""
    return sym.product(map(upper_bound, buffer.shape)) * int(buffer.dtype.itemsize)


def upper_bound(x: Int) -> Int:
    """Return a formula that does not vary, and that is at least `x` in every step of a launch.

    For example, `2*t + n` gives `2*last + n`. Raise `NotFusable` if no bound is known.
    """
    if isinstance(x, int) or not varies(x):
        return x
    total: Int = 0
    for atoms, coefficient in x.terms:
        factors = [*map(sym.of, atoms)]
        depends_on_signs = coefficient < 0 or len(atoms) > 1
        if not any(map(varies, factors)):
            total += coefficient * sym.product(factors)
        elif depends_on_signs and not all(sym.le(0, factor) for factor in factors):
            raise NotFusable(f"no bound is known for a size of {x}")
        elif coefficient > 0:  # A negative term is at most 0, and so adds nothing.
            total += coefficient * sym.product(map(_upper_atom, atoms))
    return sym.maximum(total, 0)


def _upper_atom(atom: sym.Atom) -> Int:
    """Return a bound of one symbol or call that holds in every step of a launch."""
    if not varies(sym.of(atom)):
        return sym.of(atom)
    if isinstance(atom, sym.Symbol):
        assert atom.below is not None
        # A launch binds symbols by name, and `STEP` is reserved for the outermost counter.
        return LAST if atom.name == STEP else upper_bound(atom.below - 1)
    a, b = upper_bound(atom.a), upper_bound(atom.b)
    if atom.op == "floordiv":
        return a // b if isinstance(atom.b, int) and atom.b > 0 else a
    if atom.op == "min":
        return sym.minimum(a, b)
    if atom.op == "mod":
        return b
    return sym.maximum(a, b)


_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


def evaluate_on_arrays(x: Int, values: Mapping[str, Any]) -> Any:
    """Return the exact value of a formula whose symbols may be NumPy arrays, which broadcast."""
    # Python's own integers are slow, so only a formula that could overflow gets them.
    return _evaluate_as(np.int64 if fits_int64(x) else object, x, values)


def _evaluate_as(dtype: type, x: Int, values: Mapping[str, Any]) -> Any:
    def atom_value(atom: sym.Atom) -> Any:
        if isinstance(atom, sym.Symbol):
            return np.asarray(values[atom.name]).astype(dtype)
        a, b = (_evaluate_as(dtype, operand, values) for operand in (atom.a, atom.b))
        if atom.op in ("floordiv", "mod"):
            # As NumPy's own integers do, a division by 0 gives 0.
            return np.where(b == 0, 0, _CALLS[atom.op](a, np.where(b == 0, 1, b)))
        return _CALLS[atom.op](a, b)

    if isinstance(x, int):
        return np.asarray(x, dtype)
    return sum(coefficient * math.prod(map(atom_value, atoms)) for atoms, coefficient in x.terms)
