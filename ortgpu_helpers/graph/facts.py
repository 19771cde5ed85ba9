"""The `Fact`, which says what is proved about one ONNX value before the model runs.

A fact holds an element type, a symbolic shape and, for tensors of integers, a formula that maps an
index to the element there. The formulas let shape arithmetic be followed through a graph:

    x: float[batch, 32]
    s = Shape(x)            # INT64[2] = [batch, 32]
    r = Range(0, s[0], 1)   # INT64[batch], whose formula maps (i,) to i

The `of_*` functions make facts. `analysis` infers one for every value of a model.
"""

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
"""Maps an index, which may be symbolic, to the element there, or to None if that is unknown."""

MAX_LISTED_ELEMENTS = 64
"""A tensor of up to this many elements has them all listed. That covers shapes, axes and pads."""

RAGGED = -1
"""In the shape of a sequence, this marks an axis on which its tensors may differ in size."""

_INTEGER_TYPES = frozenset(
    [ir.DataType.BOOL, *(t for t in ir.DataType if t.is_integer() and t.bitwidth >= 8)]
)
_MAX_TRACKED_FLOATS = 4  # elements. Exporters pass sizes through floats; longer tensors are data.
_MAX_TABLE_SIZE = 1 << 16  # elements. A larger constant is a weight, which is costly to read.
_MAX_ELEMENT_TEXT = 400  # characters. Dropping longer expressions bounds the work per node.
_MAX_FORMULA_DEPTH = 32  # nested formulas. This bounds the recursion behind one element.


@dataclass(frozen=True, eq=False)
class Fact:
    """What is proved about one value. A field is None where nothing is.

    Boolean elements are 0 and 1. A float element is known only if it is a whole number.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    formula: Formula | None = None
    """The elements. Read them through `at`, `elements`, `values` or `scalar`."""
    sequence: bool = False
    """Whether the value is a sequence. Its shape is then its length, then its tensors' shape."""
    ratio: tuple[Int, int] | None = None
    """A single float as a numerator and a denominator, so that Ceil and Floor can be followed."""
    rank_varies: bool = False
    """Whether the rank changes as the model runs, so that no declared rank can be right."""
    depth: int = 0
    """How many formulas one call of `formula` goes through."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def at(self, index: Sequence[Int]) -> Int | None:
        """Return the element at an index, which may be symbolic and must be in range."""
        if self.formula is None:
            return None
        try:
            return _drop_if_long(self.formula(tuple(index)))
        except OverflowError:
            return None

    @functools.cached_property
    def elements(self) -> tuple[Int | None, ...] | None:
        """A small tensor's elements in row-major order, with None for each unknown one."""
        sizes = small_sizes(self.shape, MAX_LISTED_ELEMENTS)
        if sizes is None:
            return None
        if isinstance(self.formula, _Table):
            return self.formula.elements
        return tuple(map(self.at, _indices(sizes)))

    @property
    def values(self) -> Shape | None:
        """A small tensor's elements in row-major order, or None unless all are known."""
        elements = self.elements
        return None if elements is None or None in elements else cast(Shape, elements)

    @property
    def key(self) -> Hashable:
        """A hashable summary. Two facts with equal keys make the same claims."""
        return self.dtype, self.shape, self.formula, self.sequence, self.ratio, self.rank_varies

    @property
    def scalar(self) -> Int | None:
        """The only element of a tensor that has exactly one, whatever its rank."""
        return self.elements[0] if self.elements and len(self.elements) == 1 else None

    def __repr__(self) -> str:
        shape = "[...]" if self.shape is None else list(self.shape)
        values = "" if self.values is None else f" = {list(self.values)}"
        return f"{self.dtype}{shape}{values}"


def _drop_if_long(x: Int | None) -> Int | None:
    return None if isinstance(x, sym.Polynomial) and len(x.text) > _MAX_ELEMENT_TEXT else x


def small_sizes(shape: Shape | None, limit: int) -> tuple[int, ...] | None:
    """Return a constant shape of at most `limit` elements as plain numbers, or else None."""
    if shape is None:
        return None
    for size in shape:
        if not isinstance(size, int) or not 0 <= size <= limit:
            return None
    sizes = cast(tuple[int, ...], shape)
    return sizes if math.prod(sizes) <= limit else None


def _indices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield every index of a shape, in row-major order."""
    return itertools.product(*map(range, sizes))


def _is_tracked(dtype: ir.DataType | None, shape: Shape | None) -> bool:
    """Return whether facts record the elements of a tensor of this type and shape."""
    if dtype is None or shape is None:
        return False
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return small_sizes(shape, _MAX_TRACKED_FLOATS) is not None
    return dtype in _INTEGER_TYPES


@dataclass(frozen=True)
class _Table:
    """The formula of a tensor whose elements are listed, in row-major order."""

    sizes: tuple[int, ...]
    elements: tuple[Int | None, ...]

    def __call__(self, index: Shape) -> Int | None:
        offset = 0
        is_symbolic = False
        for i, size in zip(index, self.sizes, strict=True):
            if not isinstance(i, int):
                is_symbolic = True
            elif 0 <= i < size:
                offset = offset * size + i
            else:
                return None
        return self._at_symbolic(index) if is_symbolic else self.elements[offset]

    def _at_symbolic(self, index: Shape) -> Int | None:
        """Return the element at a symbolic index, or None unless the elements are evenly spaced.

        A folded Range gives such a table: `[3, 5, 7]` at index `i` is `3 + 2*i`.
        """
        table = np.array(self.elements, object).reshape(self.sizes)
        selection = [i if isinstance(i, int) else slice(None) for i in index]
        reachable = table[(*selection, ...)]
        if reachable.size == 0 or any(x is None for x in reachable.flat):
            return None
        element: Int = reachable.flat[0]
        symbolic_indices = [i for i in index if not isinstance(i, int)]
        for axis, i in enumerate(symbolic_indices):
            steps = set(np.diff(reachable, axis=axis).flat) or {0}
            if len(steps) > 1:
                return None
            element += i * steps.pop()
        return element


def of_values(dtype: ir.DataType | None, shape: Shape, values: Iterable[Int | None]) -> Fact:
    """Return the fact of a tensor of constant shape with these elements, in row-major order."""
    sizes = tuple(sym.evaluate(size, {}) for size in shape)
    return Fact(dtype, sizes, _Table(sizes, tuple(map(_drop_if_long, values))))


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    """Return the fact of a constant. Weights are never read, and large tables only on demand."""
    dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
    size = math.prod(shape)
    if not _is_tracked(dtype, shape) or size > _MAX_TABLE_SIZE:
        return Fact(dtype, shape)

    def read_table() -> Fact:
        numbers = tensor.numpy().ravel().tolist()
        integers = (int(x) if math.isfinite(x) and x == int(x) else None for x in numbers)
        return of_values(dtype, shape, integers)

    if size <= MAX_LISTED_ELEMENTS:
        return read_table()
    read_table_once = functools.cache(read_table)
    return Fact(dtype, shape, lambda index: read_table_once().at(index))


def of_formula(
    dtype: ir.DataType | None, shape: Shape, formula: Formula, sources: Iterable[Fact | None] = ()
) -> Fact:
    """Return the fact of a tensor whose elements `formula` computes from those of `sources`."""
    if not _is_tracked(dtype, shape):
        return Fact(dtype, shape)
    sizes = small_sizes(shape, MAX_LISTED_ELEMENTS)
    if sizes is not None:
        return of_values(dtype, shape, map(formula, _indices(sizes)))
    depth = 1 + max((source.depth for source in sources if source), default=0)
    if depth >= _MAX_FORMULA_DEPTH:
        return Fact(dtype, shape)
    return Fact(dtype, shape, functools.cache(formula), depth=depth)


def broadcast_index(index: Shape, shape: Shape, result: Shape) -> Shape | None:
    """Map an index of a broadcast's `result` to an index of its operand, which has `shape`.

    Return None if that depends on whether some symbolic size is 1.
    """
    new_axes = len(result) - len(shape)
    operand_index: list[Int] = []
    for i, size, result_size in zip(index[new_axes:], shape, result[new_axes:], strict=True):
        if size != 1 and size != result_size and sym.bounds(size)[0] < 2:
            return None
        operand_index.append(0 if size == 1 else i)
    return tuple(operand_index)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to, assuming that they are compatible."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(sym.broadcast, sizes) for sizes in zip(*padded, strict=True))
