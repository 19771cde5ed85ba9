"""What is known about one value: its type, its shape, and its elements where they are integers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import numpy as np
import onnx_ir as ir

from .. import symbolic as sym
from ..symbolic import Int, Shape

Formula: TypeAlias = Callable[[Shape], Int | None]

SMALL = 64
"""Integer tensors of up to this many elements have them all worked out at once."""

RAGGED = -1
"""In a sequence's shape: a size on which the pieces may differ."""

_WHOLE = frozenset(
    [ir.DataType.BOOL, *(each for each in ir.DataType if each.is_integer() and each.bitwidth >= 8)]
)
_SMALL_FLOAT = 4  # Exporters pass sizes through floats. Longer float tensors are data.
_LARGEST_TABLE = 1 << 16
_LONGEST_TEXT = 400  # Dropping longer expressions keeps the work per node bounded.


@dataclass(frozen=True, eq=False)
class Fact:
    """Each field is `None` where unknown. Booleans are 0 and 1; a float is known only if whole."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    formula: Formula | None = None
    """From an index to the element there. Read it through `at` and `values`."""
    sequence: bool = False
    """A sequence's shape is its length followed by the shape of its pieces."""
    ratio: tuple[Int, int] | None = None
    """A lone float that is a quotient of integers, on its way to Ceil or Floor."""
    unsteady: bool = False
    """The rank is unknown because it changes as the model runs, so no declared one holds."""
    depth: int = 0
    """How many formulas one call of `formula` goes through."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def at(self, index: Sequence[Int]) -> Int | None:
        """The element at an index, which may be symbolic and must be in range."""
        try:
            return None if self.formula is None else _brief(self.formula(tuple(index)))
        except OverflowError:
            return None

    @functools.cached_property
    def elements(self) -> tuple[Int | None, ...] | None:
        """A small tensor's elements in row-major order, with `None` for each unknown one."""
        sizes = small_sizes(self.shape, SMALL)
        if sizes is not None and isinstance(self.formula, _Table):
            return self.formula.elements
        return None if sizes is None else tuple(map(self.at, _indices(sizes)))

    @property
    def values(self) -> Shape | None:
        """`elements`, if all are known."""
        elements = self.elements
        return None if elements is None or None in elements else cast(Shape, elements)

    @property
    def key(self) -> Hashable:
        """Facts with equal keys say the same."""
        return self.dtype, self.shape, self.formula, self.sequence, self.ratio, self.unsteady

    @property
    def scalar(self) -> Int | None:
        """The value of a tensor of one element."""
        return self.elements[0] if self.elements and len(self.elements) == 1 else None

    def __repr__(self) -> str:
        values = "" if self.values is None else f" = {list(self.values)}"
        return f"{self.dtype}{'[...]' if self.shape is None else list(self.shape)}{values}"


def _brief(x: Int | None) -> Int | None:
    return None if isinstance(x, sym.Polynomial) and len(x.text) > _LONGEST_TEXT else x


def small_sizes(shape: Shape | None, limit: int) -> tuple[int, ...] | None:
    """The shape as plain numbers, if it is constant and holds at most `limit` elements."""
    for size in shape or ():
        if not isinstance(size, int) or not 0 <= size <= limit:
            return None
    sizes = cast(tuple[int, ...] | None, shape)
    return sizes if sizes is not None and math.prod(sizes) <= limit else None


def _indices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, sizes))


def tracked(dtype: ir.DataType | None, shape: Shape | None) -> bool:
    """Whether the elements of such a tensor are followed at all."""
    if dtype is None or shape is None:
        return False
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return small_sizes(shape, _SMALL_FLOAT) is not None
    return dtype in _WHOLE


def of_values(dtype: ir.DataType | None, shape: Shape, values: Iterable[Int | None]) -> Fact:
    """A tensor of constant shape with these elements, in row-major order."""
    sizes = tuple(sym.evaluate(size, {}) for size in shape)
    return Fact(dtype, sizes, _Table(sizes, tuple(map(_brief, values))))


@dataclass(frozen=True)
class _Table:
    """The formula of a tensor whose elements are listed."""

    sizes: tuple[int, ...]
    elements: tuple[Int | None, ...]

    def __call__(self, index: Shape) -> Int | None:
        offset: int | None = 0
        for i, size in zip(index, self.sizes, strict=True):
            if isinstance(i, int) and not 0 <= i < size:
                return None
            offset = offset * size + i if offset is not None and isinstance(i, int) else None
        return self._follow(index) if offset is None else self.elements[offset]

    def _follow(self, index: Shape) -> Int | None:
        """A symbolic index can be followed where the elements rise evenly, as in a folded Range."""
        table = np.array(self.elements, object).reshape(self.sizes)
        part = table[(*(i if isinstance(i, int) else slice(None) for i in index), ...)]
        if part.size == 0 or any(x is None for x in part.flat):
            return None
        found: Int = part.flat[0]
        for axis, i in enumerate(i for i in index if not isinstance(i, int)):
            step, *others = set(np.diff(part, axis=axis).flat) or {0}
            if others:
                return None
            found += i * step
        return found


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    """A constant. Weights are not read."""
    dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
    if not tracked(dtype, shape) or (size := math.prod(shape)) > _LARGEST_TABLE:
        return Fact(dtype, shape)

    def table() -> Fact:
        numbers = tensor.numpy().ravel().tolist()
        whole = (int(x) if math.isfinite(x) and x == int(x) else None for x in numbers)
        return of_values(dtype, shape, whole)

    if size <= SMALL:
        return table()
    later = functools.cache(table)
    return Fact(dtype, shape, lambda index: later().at(index))


def of_formula(
    dtype: ir.DataType | None, shape: Shape, formula: Formula, sources: Iterable[Fact | None] = ()
) -> Fact:
    """A tensor whose elements follow from those of `sources`."""
    if not tracked(dtype, shape):
        return Fact(dtype, shape)
    if (sizes := small_sizes(shape, SMALL)) is not None:
        return of_values(dtype, shape, map(formula, _indices(sizes)))
    depth = 1 + max((source.depth for source in sources if source), default=0)
    return (
        Fact(dtype, shape, functools.cache(formula), depth=depth)
        if depth < 32
        else Fact(dtype, shape)
    )


def broadcast_index(index: Shape, shape: Shape, result: Shape) -> Shape | None:
    """Where a tensor of `shape`, broadcast to `result`, is read for `index`."""
    skipped = len(result) - len(shape)
    places: list[Int] = []
    for i, size, whole in zip(index[skipped:], shape, result[skipped:], strict=True):
        if size != 1 and size != whole and sym.bounds(size)[0] < 2:
            return None
        places.append(0 if size == 1 else i)
    return tuple(places)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to, given that they do."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(sym.broadcast, sizes) for sizes in zip(*padded, strict=True))
