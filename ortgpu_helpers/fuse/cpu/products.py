"""Turns matrix products into calls of the micro-kernels of `product.h`, and packs their weights.

`analysis.matmul` describes a product. `_MICRO_KERNELS` says which kernel takes which encoding and
layout of the right operand. The left operand is first copied, unless it is a plain load.
"""

from collections.abc import Set
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

from onnx_ir import DataType

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis import matmul
from ..analysis.matmul import Encoding, Granularity, Matmul
from ..cpu_cost import read_cycles
from ..ir import expr, program
from ..ir.expr import DOUBLE, FLOAT, HALVES, TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, stride
from ..ir.shapes import Values, value
from .config import TileConfig

MAX_STREAMING_ROWS = 16  # Up to so many rows, a product is as fast as its weights can be read.
_TRANSPOSING_ROWS = 32  # From so many rows on, it pays to transpose `a` and `c` for a `b` along K.

KernelName: TypeAlias = Literal["packed", "in_place", "dots", "turned"]
"""The name of a function in `product.h`."""

_BYTES = (DataType.INT8, DataType.UINT8)
_STORED_TYPES = {
    FLOAT: (FLOAT, *HALVES, *_BYTES),
    DOUBLE: (DOUBLE,),
    DataType.INT32: (DataType.INT32, *_BYTES),
}
"""For each type of accumulator, the types that the kernels can convert as they load them."""
_PER_CHANNEL = (Granularity.ABSENT, Granularity.CHANNEL)
_CONVERTIBLE = frozenset(
    (accumulator, Encoding(stored, stored.bitwidth, scale, zero_point))
    for accumulator, stored_types in _STORED_TYPES.items()
    for stored in stored_types
    for scale in _PER_CHANNEL
    for zero_point in _PER_CHANNEL
)


class _MicroKernel(NamedTuple):
    """A function of `product.h`, and the products that it takes."""

    name: KernelName
    encodings: Set[tuple[DataType, Encoding]]
    """Each accumulator that it has, with an encoding of `b`."""
    along_k: bool
    """Whether `b` is contiguous along K, and not along N."""
    min_rows: int = 0


_MICRO_KERNELS = (
    _MicroKernel("turned", {(FLOAT, Encoding.plain(FLOAT))}, True, _TRANSPOSING_ROWS),
    _MicroKernel("dots", _CONVERTIBLE, along_k=True),
    _MicroKernel("in_place", _CONVERTIBLE, along_k=False),
)
"""The first that fits is taken. `Packer` may then replace it with `packed`."""


@dataclass(frozen=True)
class MatmulCall:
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
    kernel: KernelName
    panel_vectors: int
    """How many a panel is wide."""
    copies: tuple[Assign, ...] = ()
    """They make `a`, if the product's own factor is no plain load, and fill the `coding`."""
    coding: tuple[Expr, ...] = ()
    """Loads of a zero point and a scale, if `b` stands for `(b - zero) * scale`."""
    prefetches: bool = False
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

    def compute_cycles(self, vector_bytes: int, values: Values) -> Int:
        """The cycles of its multiply-adds, at two vectors a cycle."""
        lanes = vector_bytes // int(self.c.dtype.itemsize)
        n, k, rows = self.n.extent, self.k.extent, self.rows
        nbytes = n * k * int(self.b.dtype.itemsize)
        if self.kernel == "dots":
            work = rows * n * (sym.ceildiv(k, lanes) * 3 + 16) // 4
        else:  # With few sums under way, each waits 4 cycles for the last.
            work = (
                k
                * sym.ceildiv(n, self.panel_vectors * lanes)
                * sym.maximum(rows * self.panel_vectors * 9 // 16, 4)
            )
        if self.kernel == "turned":
            work += rows * (n + k)
        elif self.kernel == "in_place" and stride(self.b, self.n.symbol) != 1:
            work += 2 * n * k
        elif self.kernel == "in_place" and self.prefetches:
            work += nbytes // 16
        work *= 1 if self.c.dtype.is_floating_point() else 4
        return sym.product(program.extents(self.outer)) * (work + 40)

    def cycles(self, vector_bytes: int, values: Values) -> Int:
        return sym.maximum(
            self.compute_cycles(vector_bytes, values), read_cycles(self.assign, values)
        )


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


def match(
    assign: Assign, vector_bytes: int, config: TileConfig, name: str, usual: Values
) -> MatmulCall | None:
    """Return the assignment as a call of a micro-kernel, or None if no kernel takes it.

    Any buffers that the call needs are named after `name`. `usual` are the sizes to tune for.
    """
    product = matmul.match(assign)
    if product is None or not _has_kernel_layout(product):
        return None
    *others, n = assign.axes
    (k,), right = product.k, product.right_operand
    m = _run_of(tuple(axis for axis in others if axis in product.m), assign.target[assign.at])
    outer = tuple(axis for axis in others if axis not in m)
    rows = value(sym.product(program.extents(m)), usual)
    kernel = _micro_kernel(product, rows)
    if kernel is None:
        return None

    copies, a = [], product.left_operand.stored
    if not _reads_left_in_place(product, m, kernel):
        varying = (axis for axis in outer if axis.symbol in product.left.symbols)
        copy, a = _copied(product.left, (*varying, *m, k), name)
        copies.append(copy)
    coding = []
    for role, x in _coding(product).items():
        varying = (axis for axis in others if axis.symbol in x.symbols)
        copy, column = _copied(x, (*varying, n), f"{name}_{role}")
        copies.append(copy)
        coding.append(column)

    vectors = _panel_vectors(n, vector_bytes // int(product.accumulator.itemsize), config)
    prefetches = not kernel.along_k and rows > MAX_STREAMING_ROWS
    return MatmulCall(
        assign, outer, m, n, k, a, right.stored, right.valid, kernel.name, vectors,
        tuple(copies), tuple(coding), prefetches,
    )  # fmt: skip


def _has_kernel_layout(product: Matmul) -> bool:
    """Return whether there is one K axis, `b` is a strided load, and `c` is contiguous along N."""
    assign, n = product.assign, product.assign.axes[-1]
    if len(product.k) != 1 or n.symbol in product.left.symbols:
        return False
    right, c = product.right_operand, assign.target[assign.at]
    if right.valid != TRUE and _coding(product):
        return False  # The kernels give 0 where `b` is not valid, and not `-zero * scale`.
    is_strided = _has_strides(right.stored, (n, *product.k)) and _has_strides(c, assign.axes)
    return is_strided and stride(c, n.symbol) == 1


def _micro_kernel(product: Matmul, rows: int) -> _MicroKernel | None:
    """Return the first kernel that takes the encoding and layout of `b`, and so many rows."""
    right, n, (k,) = product.right_operand, product.assign.axes[-1], product.k
    along_k = stride(right.stored, k.symbol) == 1 and stride(right.stored, n.symbol) != 1
    for kernel in _MICRO_KERNELS:
        takes_encoding = (product.accumulator, right.encoding) in kernel.encodings
        if takes_encoding and kernel.along_k == along_k and rows >= kernel.min_rows:
            return kernel
    return None


def _reads_left_in_place(product: Matmul, m: Axes, kernel: _MicroKernel) -> bool:
    """Return whether the kernel can read the left operand where it lies, with no copy."""
    left, (k,) = product.left_operand, product.k
    if left.encoding != Encoding.plain(product.accumulator) or left.valid != TRUE:
        return False
    if not _has_strides(left.stored, (*m, k)) or _run_of(m, left.stored) != m:
        return False
    return not kernel.along_k or stride(left.stored, k.symbol) == 1


def _coding(product: Matmul) -> dict[str, Expr]:
    """Return the zero point and the scale of `b`. The kernels take both, or neither."""
    right = product.right_operand
    if right.scale is None and right.zero_point is None:
        return {}
    return {
        "zero": right.zero_point or expr.const(0, product.accumulator),
        "scale": right.scale or expr.const(1, product.accumulator),
    }


def _panel_vectors(n: Axis, lanes: int, config: TileConfig) -> int:
    """Return how many vectors wide a panel of `b` is: 1, 2 or 4."""
    if isinstance(n.extent, int) and n.extent <= 2 * lanes:
        return min(-(-n.extent // lanes), config.max_panel_vectors)
    return config.max_panel_vectors
