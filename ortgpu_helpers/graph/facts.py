"""What is known about one value: its type, its shape, and its elements where they are integers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from .. import symbolic as sym
from ..symbolic import Int, Shape

Formula: TypeAlias = Callable[[Shape], Int | None]

SMALL = 64
"""Integer tensors of up to this many elements have them all worked out at once."""

RAGGED = -1
"""In a sequence's shape: a size on which the pieces may differ."""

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
        found = None if self.formula is None else self.formula(tuple(index))
        return None if found is None or len(str(found)) > _LONGEST_TEXT else found

    @functools.cached_property
    def elements(self) -> tuple[Int | None, ...] | None:
        """A small tensor's elements in row-major order, with `None` for each unknown one."""
        sizes = small_sizes(self.shape, SMALL)
        return None if sizes is None else tuple(map(self.at, _indices(sizes)))

    @property
    def values(self) -> Shape | None:
        """`elements`, if all are known."""
        known = tuple(x for x in self.elements or () if x is not None)
        return known if self.elements is not None and len(known) == len(self.elements) else None

    @property
    def scalar(self) -> Int | None:
        """The value of a tensor of one element."""
        return self.elements[0] if self.elements and len(self.elements) == 1 else None

    def __repr__(self) -> str:
        values = "" if self.values is None else f" = {list(self.values)}"
        return f"{self.dtype}{'[...]' if self.shape is None else list(self.shape)}{values}"


def small_sizes(shape: Shape | None, limit: int) -> tuple[int, ...] | None:
    """The shape as plain numbers, if it is constant and holds at most `limit` elements."""
    sizes = tuple(size for size in shape or () if isinstance(size, int) and 0 <= size <= limit)
    return sizes if shape == sizes and math.prod(sizes) <= limit else None


def _indices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, sizes))


def tracked(dtype: ir.DataType | None, shape: Shape | None) -> bool:
    """Whether the elements of such a tensor are followed at all."""
    if dtype is None or shape is None:
        return False
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return small_sizes(shape, _SMALL_FLOAT) is not None
    return dtype == ir.DataType.BOOL or dtype.is_integer()


def of_values(dtype: ir.DataType | None, shape: Shape, values: Iterable[Int | None]) -> Fact:
    """A tensor of constant shape with these elements, in row-major order."""
    table = np.empty(sym.evaluate(sym.product(shape), {}), object)
    table[:] = list(values)
    return _of_table(dtype, table.reshape([sym.evaluate(size, {}) for size in shape]))


def _of_table(dtype: ir.DataType | None, table: np.ndarray) -> Fact:
    def look_up(index: Shape) -> Int | None:
        if any(
            isinstance(i, int) and not 0 <= i < n for i, n in zip(index, table.shape, strict=True)
        ):
            return None
        part = table[(*(i if isinstance(i, int) else slice(None) for i in index), ...)]
        if part.size == 0 or any(x is None for x in part.flat):
            return None
        found: Int = part.flat[0]
        # A symbolic index can be followed where the elements rise evenly, as in a folded Range.
        for axis, i in enumerate(i for i in index if not isinstance(i, int)):
            step, *others = set(np.diff(part, axis=axis).flat) or {0}
            if others:
                return None
            found += i * step
        return found

    return Fact(dtype, table.shape, look_up)


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    """A constant. Weights are not read."""
    shape = tuple(size for size in tensor.shape.numpy())
    if not tracked(tensor.dtype, shape) or tensor.size > _LARGEST_TABLE:
        return Fact(tensor.dtype, shape)

    @functools.cache
    def table() -> Fact:
        numbers = tensor.numpy().ravel().tolist()
        whole = (int(x) if math.isfinite(x) and x == int(x) else None for x in numbers)
        return of_values(tensor.dtype, shape, whole)

    return Fact(tensor.dtype, shape, lambda index: table().at(index))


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
