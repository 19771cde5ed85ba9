"""Which reductions are matrix products for `product.h`, and the packing of their weights."""

from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import expr, program
from ..ir.expr import DOUBLE, FLOAT, HALVES, TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, stride
from ..ir.shapes import Values, value

_MOST_PACKED = 32 << 20  # bytes. ORT keeps the originals, so larger weights are used as they lie.
L2_BYTES = 1 << 20  # that weights may count on
_STREAMING_ROWS, _TURNED_ROWS = 16, 32
_RATES = ((1 << 15, 128), (L2_BYTES, 32), (1 << 24, 8))  # up to so many bytes, so many a cycle
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_STORED_AS = {
    FLOAT: (FLOAT, *HALVES, *_BYTES),
    DOUBLE: (DOUBLE,),
    ir.DataType.INT32: (ir.DataType.INT32, *_BYTES),
}


@dataclass(frozen=True)
class MatrixProduct:
    """For each value of the `outer` axes, c[m, n] is the sum of a[m, k] * b[k, n]."""

    assign: Assign
    outer: Axes
    m: Axes
    n: Axis
    k: Axis
    a: Expr
    b: Expr
    """Plain loads, which are valid if `valid` holds. Else the result is 0."""
    valid: Expr
    kind: Literal["packed", "in_place", "dots", "turned"]
    vectors: int
    """How many a panel is wide."""
    copies: tuple[Assign, ...] = ()
    """They make `a`, if the product's own factor is no plain load, and fill the `coding`."""
    coding: tuple[Expr, ...] = ()
    """Loads of a zero point and a scale, if `b` stands for `(b - zero) * scale`."""
    fetches: bool = False
    """It has many rows, during which it fetches the next panel of `b`."""

    @property
    def c(self) -> Expr:
        return self.assign.target[self.assign.at]

    @property
    def term(self) -> Expr:
        """What is summed, in terms of the buffers that the kernel reads."""
        right = expr.cast(self.b, self.c.dtype)
        if self.coding:
            zero, scale = self.coding
            right = (right - zero) * scale
        return expr.guard(self.valid, expr.cast(self.a, self.c.dtype) * right)

    @property
    def rows(self) -> Int:
        return sym.product(program.extents(self.m))

    def working(self, vector_bytes: int, values: Values) -> Int:
        """The cycles of its multiply-adds, at two vectors a cycle."""
        lanes = vector_bytes // int(self.c.dtype.itemsize)
        n, k, rows = self.n.extent, self.k.extent, self.rows
        nbytes = n * k * int(self.b.dtype.itemsize)
        if self.kind == "dots":
            work = rows * n * (sym.ceildiv(k, lanes) * 3 + 16) // 4
        else:  # With few sums under way, each waits 4 cycles for the last.
            work = (
                k
                * sym.ceildiv(n, self.vectors * lanes)
                * sym.maximum(rows * self.vectors * 9 // 16, 4)
            )
        if self.kind == "turned":
            work += rows * (n + k)
        elif self.kind == "in_place" and stride(self.b, self.n.symbol) != 1:
            work += 2 * n * k
        elif self.kind == "in_place" and self.fetches:
            work += nbytes // 16
        work *= 1 if self.c.dtype.is_floating_point() else 4
        return sym.product(program.extents(self.outer)) * (work + 40)

    def cycles(self, vector_bytes: int, values: Values) -> Int:
        return sym.maximum(self.working(vector_bytes, values), reading(self.assign, values))


def reading(assign: Assign, values: Values) -> Int:
    """The cycles that a product's larger factor takes to come from a cache, or from memory."""
    axes = assign.axes + assign.reduce_axes
    sizes = (
        sym.product(axis.extent for axis in axes if axis.symbol in x.symbols)
        * int(x.dtype.itemsize)
        for x in assign.value.nodes()
        if x.buffer is not None
    )
    nbytes = max(sizes, key=lambda size: value(size, values), default=0)
    return nbytes // next((r for most, r in _RATES if value(nbytes, values) <= most), 4)


def _unwrapped(x: Expr, own: Set[sym.Symbol]) -> tuple[Expr, Expr]:
    """What lies under its casts and under guards that are the same for all elements; and those."""
    valid = TRUE
    while True:
        if x.op == "cast" and x.args[0].dtype in _STORED_AS.get(x.dtype, ()):
            x = x.args[0]
        elif x.op == "guard" and x.args[2].number == 0 and not x.args[0].symbols & own:
            valid, x = valid & x.args[0], x.args[1]
        else:
            return x, valid


def _decoded(x: Expr, k: sym.Symbol) -> tuple[Expr, tuple[Expr, ...]]:
    """Split `(stored - zero) * scale`, if the last two are the same all along the summed axis."""
    stored, zero, scale = x, expr.const(0, x.dtype), expr.const(1, x.dtype)
    if stored.op == "mul" and not all(k in arg.symbols for arg in stored.args):
        scale, stored = sorted(stored.args, key=lambda arg: k in arg.symbols)
    if stored.op == "sub" and k not in stored.args[1].symbols:
        stored, zero = stored.args
    return stored, (() if stored is x else (zero, scale))


def _copied(x: Expr, axes: Axes, name: str) -> tuple[Assign, Expr]:
    """Return a statement that stores `x` for these axes, and the load that then stands for it."""
    own = tuple(Axis.named(f"i{j}", axis.extent) for j, axis in enumerate(axes))
    target = Buffer(name, "local", x.dtype, program.extents(axes))
    places = {old.symbol: new.value for old, new in zip(axes, own, strict=True)}
    copy = Assign(own, target, program.indices(own), expr.substitute(x, places))
    return copy, target[program.indices(axes)]


def _has_strides(x: Expr, axes: Axes) -> bool:
    return x.buffer is not None and all(stride(x, axis.symbol) is not None for axis in axes)


def _run_of(axes: Axes, *loads: Expr) -> Axes:
    """The most trailing axes that every load steps through as if they were one."""
    for first in range(len(axes)):
        run = axes[first:]
        if all(
            stride(x, outer.symbol) == (stride(x, inner.symbol) or 0) * inner.extent
            for x in loads
            for outer, inner in pairwise(run)
        ):
            return run
    return ()


def match(assign: Assign, vector_bytes: int, name: str, usual: Values) -> MatrixProduct | None:
    """`name` is for a buffer that it may need. `usual` are the sizes to tune for."""
    dtype, c = assign.value.dtype, assign.target[assign.at]
    if not assign.is_product or len(assign.reduce_axes) != 1 or dtype not in _STORED_AS:
        return None
    *others, n = assign.axes
    (k,), own = assign.reduce_axes, {axis.symbol for axis in assign.axes + assign.reduce_axes}
    left, right = sorted(assign.value.args, key=lambda x: n.symbol in x.symbols)
    stored, coding = _decoded(right, k.symbol)
    (a, a_valid), (b, valid) = _unwrapped(left, own), _unwrapped(stored, own)
    if coding and valid != TRUE:
        return None
    fits = n.symbol not in left.symbols and _has_strides(b, (n, k)) and b.dtype in _STORED_AS[dtype]
    if not fits or stride(c, n.symbol) != 1 or not _has_strides(c, assign.axes):
        return None
    dots = stride(b, k.symbol) == 1 and stride(b, n.symbol) != 1
    m = _run_of(tuple(axis for axis in others if axis.symbol not in right.symbols), c)
    plain = a.dtype == dtype and _has_strides(a, (*m, k)) and _run_of(m, a) == m
    copies, columns = [], []
    if not plain or a_valid != TRUE or (dots and stride(a, k.symbol) != 1):
        free = (*(axis for axis in others if axis not in m and axis.symbol in left.symbols), *m, k)
        copy, a = _copied(left, free, name)
        copies.append(copy)
    for role, x in zip(("zero", "scale"), coding, strict=False):
        free = (*(axis for axis in others if axis.symbol in x.symbols), n)
        copy, column = _copied(x, free, f"{name}_{role}")
        copies.append(copy)
        columns.append(column)
    lanes = vector_bytes // int(dtype.itemsize)
    vectors = min(-(-n.extent // lanes), 4) if isinstance(n.extent, int) else 4
    outer, vectors = tuple(axis for axis in others if axis not in m), vectors + (vectors == 3)
    found = MatrixProduct(
        assign, outer, m, n, k, a, b, valid, "in_place", vectors, tuple(copies), tuple(columns)
    )
    rows = value(found.rows, usual)
    if not dots:
        return replace(found, fetches=rows > _STREAMING_ROWS)
    turns = b.dtype == dtype == FLOAT and rows >= _TURNED_ROWS and not coding
    return replace(found, kind="turned" if turns else "dots")


class Packer:
    """Lays constant weights out as panels, once, if they are few enough to hold twice."""

    def __init__(self, constants: Set[Buffer], vector_bytes: int, usual: Values) -> None:
        self._vector_bytes, self._usual, self._left = vector_bytes, usual, _MOST_PACKED
        self._total = sum(n for buffer in constants if isinstance(n := buffer.nbytes, int))
        self._constants = constants if self._total <= _MOST_PACKED else frozenset()
        self.made: dict[object, Assign] = {}

    def may_pack(self, product: MatrixProduct) -> bool:
        b, n, k = product.b, product.n, product.k
        if self._total > 4 * L2_BYTES and self._has_few_rows(product):
            return False  # Several runs side by side come faster from memory than one.
        steady = b.buffer in self._constants or (b.buffer is not None and b.buffer.kind == "table")
        alone = b.symbols <= {n.symbol, k.symbol} and all(i.symbolic is not None for i in b.args)
        return steady and alone and product.valid == TRUE and isinstance(n.extent * k.extent, int)

    def _has_few_rows(self, product: MatrixProduct) -> bool:
        return value(product.rows, self._usual) <= _STREAMING_ROWS

    def packed(self, product: MatrixProduct) -> MatrixProduct:
        if not self.may_pack(product):
            return product
        b, n, k = product.b, product.n, product.k
        width = product.vectors * self._vector_bytes // int(product.c.dtype.itemsize)
        shape = sym.ceildiv(n.extent, width), k.extent, width
        panel, row, lane = axes = tuple(Axis.named(f"i{j}", size) for j, size in enumerate(shape))
        column = panel.value * width + lane.value
        source = expr.substitute(b, {n.symbol: column, k.symbol: row.value})
        source = expr.guard(expr.index(column) < expr.index(n.extent), source)
        if (source, shape) not in self.made:
            target = Buffer(f"packed{len(self.made)}", "packed", b.dtype, shape)
            if not sym.le(target.nbytes, self._left):
                return product
            self._left -= value(target.nbytes, {})
            self.made[source, shape] = Assign(axes, target, program.indices(axes), source)
        panels = self.made[source, shape].target[(expr.ZERO,) * 3]
        fetches = self._total > L2_BYTES and not self._has_few_rows(product)
        return replace(product, b=panels, kind="packed", fetches=fetches)
