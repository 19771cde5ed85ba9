"""Describes an assignment as a matrix product: its axes, and how each operand is stored.

    for b < 2, i < 8, j < 64: y[b, i, j] =
        add over k < 128: x[b, i, k] * ((f32(w[k, j]) - zero[j]) * scale[k // 32, j])

Here `b` and `i` are M axes, `j` is an N axis and `k` is a K axis. The right operand is stored as
8-bit integers, with a zero point for each channel and a scale for each block of 32 along K. A
convolution is a product with several K axes.

Each back end has a table that gives a micro-kernel for the encodings that it knows. A product
that has no entry there is compiled like any other reduction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from onnx_ir import DataType

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.expr import TRUE, Expr
from ..ir.program import Assign, Axes, Axis
from ..ir.shapes import typical


class Granularity(Enum):
    """How many elements of an operand share one scale, or one zero point."""

    ABSENT = auto()
    CHANNEL = auto()  # all along K, which includes one value for the whole tensor
    BLOCK = auto()  # a run of neighbours along K


class Encoding(NamedTuple):
    """How an operand's elements are stored. Tables of micro-kernels are keyed by this."""

    dtype: DataType
    bits: int
    """The width of an element. It is less than that of `dtype` if several are packed into one."""
    scale: Granularity = Granularity.ABSENT
    zero_point: Granularity = Granularity.ABSENT

    @classmethod
    def plain(cls, dtype: DataType) -> "Encoding":
        """Return the encoding of elements that need at most a cast."""
        return cls(dtype, dtype.bitwidth)


@dataclass(frozen=True)
class Operand:
    """A factor taken apart: it equals `(cast(stored) - zero_point) * scale`.

    Where `valid` does not hold, `stored` must not be evaluated, and counts as 0.
    """

    encoding: Encoding
    stored: Expr
    """A load if the operand lies in memory, or else whatever computes it.

    For packed elements this is the word that holds the element, before it is shifted and masked.
    """
    valid: Expr
    """A condition that is the same for all elements of the product."""
    scale: Expr | None
    zero_point: Expr | None
    block: Int | None
    """How many neighbours along K share the scale, or else the zero point, if that is a block."""


@dataclass(frozen=True)
class Matmul:
    """For each value of the `batch` axes, the result at [m, n] sums `left[m, k] * right[k, n]`."""

    assign: Assign
    left: Expr
    right: Expr
    batch: Axes
    m: Axes
    n: Axes
    k: Axes

    @property
    def accumulator(self) -> DataType:
        """The type in which the factors are multiplied and summed."""
        return self.assign.value.dtype

    @cached_property
    def left_operand(self) -> Operand:
        return _decode(self.left, self.assign)

    @cached_property
    def right_operand(self) -> Operand:
        return _decode(self.right, self.assign)


def match(assign: Assign, is_weight: Callable[[Expr], bool] = lambda _: False) -> Matmul | None:
    """Return the assignment as a matrix product, or None if it is not a sum of products.

    A factor that `is_weight` goes on the right. Otherwise the one that varies along the result's
    last axis does.
    """
    if not assign.is_product:
        return None
    last = assign.axes[-1].symbol
    left, right = sorted(assign.value.args, key=lambda x: (is_weight(x), last in x.symbols))
    m = tuple(axis for axis in assign.axes if axis.symbol not in right.symbols)
    n = tuple(axis for axis in assign.axes if axis not in m and axis.symbol not in left.symbols)
    batch = tuple(axis for axis in assign.axes if axis not in m + n)
    return Matmul(assign, left, right, batch, m, n, assign.reduce_axes)


def widest_load(x: Expr, axes: Axes) -> Expr | None:
    """Return the load in `x` that varies along most of the axes, or None if `x` has no load."""
    symbols = {axis.symbol for axis in axes}
    loads = [node for node in x.nodes() if node.buffer is not None]
    return max(reversed(loads), key=lambda load: len(load.symbols & symbols), default=None)


def contiguous_axis(load: Expr | None, axes: Axes) -> Axis | None:
    """Return the first of the axes along which the load has a stride of 1, or None."""
    if load is None:
        return None
    return next((axis for axis in axes if program.stride(load, axis.symbol) == 1), None)


def _decode(factor: Expr, assign: Assign) -> Operand:
    """Peel the scale, the zero point, the cast and any unpacking off a factor, in that order."""
    k = assign.reduce_axes
    stored, scale, zero_point = factor, None, None
    if stored.op == "mul":
        slower, faster = sorted(stored.args, key=lambda x: -_typical_run(x, k))
        if _typical_run(slower, k) > 1:
            scale, stored = slower, faster
    if stored.op == "sub" and _typical_run(stored.args[1], k) > 1:
        stored, zero_point = stored.args
    stored, valid = _without_guards(stored, assign, TRUE)
    if stored.op == "cast":
        stored, valid = _without_guards(stored.args[0], assign, valid)
    stored, bits = _unpacked(stored)
    encoding = Encoding(stored.dtype, bits, _granularity(scale, k), _granularity(zero_point, k))
    runs = (_run_along(x, k) for x in (scale, zero_point) if x is not None)
    block = next((run for run in runs if run is not None), None)
    return Operand(encoding, stored, valid, scale, zero_point, block)


def _without_guards(x: Expr, assign: Assign, valid: Expr) -> tuple[Expr, Expr]:
    """Peel off the guards that choose 0 for all elements alike, and add their tests to `valid`."""
    axes = {axis.symbol for axis in program.all_axes(assign)}
    while x.op == "guard" and x.args[2].number == 0 and axes.isdisjoint(x.args[0].symbols):
        valid &= x.args[0]
        x = x.args[1]
    return x, valid


def _unpacked(x: Expr) -> tuple[Expr, int]:
    """Return `word` and `bits` for `(word >> shift) & (2**bits - 1)`, or else `x` and its width."""
    mask = x.args[1].number if x.op == "and" and x.args[0].op == "shr" else None
    if isinstance(mask, int):
        bits = mask.bit_length()
        if mask == 2**bits - 1 and 0 < bits < x.dtype.bitwidth:
            return x.args[0].args[0], bits
    return x, x.dtype.bitwidth


def _granularity(x: Expr | None, k: Axes) -> Granularity:
    if x is None:
        return Granularity.ABSENT
    return Granularity.CHANNEL if _run_along(x, k) is None else Granularity.BLOCK


def _typical_run(x: Expr, k: Axes) -> float:
    """Return `_run_along` as a number that can be compared."""
    run = _run_along(x, k)
    return math.inf if run is None else typical(run)


def _run_along(x: Expr, k: Axes) -> Int | None:
    """Return for how many neighbours along K the expression keeps its value, or None if for all."""
    inner: Int = 1
    for axis in reversed(k):
        if axis.symbol in x.symbols:
            indices = (node.symbolic for node in x.nodes() if node.symbolic is not None)
            return inner * math.gcd(*(_period(i, axis.symbol) for i in indices))
        inner *= axis.extent
    return None


def _period(index: Int, symbol: sym.Symbol) -> int:
    """Return `b` if the index uses the symbol only as `symbol // b`, 0 if not at all, or else 1."""
    if isinstance(index, int) or symbol not in sym.symbols(index):
        return 0
    period = 0
    for atom in (atom for atoms, _ in index.terms for atom in atoms):
        if atom == symbol:
            return 1
        if not isinstance(atom, sym.Call):
            continue
        if atom.op == "floordiv" and atom.a == sym.of(symbol) and isinstance(atom.b, int):
            period = math.gcd(period, atom.b)
        else:
            period = math.gcd(period, _period(atom.a, symbol), _period(atom.b, symbol))
    return period
