"""Turns a matrix product into a call of one of the micro-kernels in `product.h`.

A *micro-kernel* keeps a small tile of the result in registers while it runs along K. It takes an
address and strides for each operand, so a left operand that is no plain load is first copied:

    y[i, j] = sum over k of tanh(x[i, k]) * w[k, j]

becomes

    factor1[i, k] = tanh(x[i, k])
    y = in_place(a=factor1, b=w)

`analysis.matmul` describes the product. `_MICRO_KERNELS` says which kernel takes which encoding
and layout of the right operand.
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

MAX_STREAMING_ROWS = 16
"""Up to so many rows, a product is as fast as its weights can be read."""
_MIN_TRANSPOSING_ROWS = 32  # From here on, it pays to transpose `a` and `c` for a `b` along K.

# The prices in `MatmulCall.compute_cycles`.
_CALL_CYCLES = 40  # to set up a call
_FMA_LATENCY = 4  # cycles for which a multiply-add waits for the one before it in the same sum
_FOLD_CYCLES = 4  # to add up the lanes of one dot product
_GATHER_CYCLES = 2  # to copy one element of a `b` that is contiguous along neither axis
_COPIED_BYTES_A_CYCLE = 16  # when a contiguous `b` is packed block by block
_INTEGER_SLOWDOWN = 4  # Integers have no fused multiply-add, and their multiply is slow.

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
    """The pairs of an accumulator's type and an encoding of `b` that it takes."""
    along_k: bool
    """Whether `b` is contiguous along K, and not along N."""
    min_rows: int = 0


_MICRO_KERNELS = (
    _MicroKernel("turned", {(FLOAT, Encoding.plain(FLOAT))}, True, _MIN_TRANSPOSING_ROWS),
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
    """The axes that together make the rows. They are contiguous with each other in `a` and `c`."""
    n: Axis
    k: Axis
    a: Expr
    """The load of the left operand."""
    b: Expr
    """The load of the right operand. Of packed weights, it is the first element."""
    valid: Expr
    """The condition under which `b` may be read. Where it fails, the result is 0."""
    kernel: KernelName
    panel_vectors: int
    """The width, in vectors, of the strips of columns that the kernel takes one after another."""
    copies: tuple[Assign, ...] = ()
    """The assignments that must run first, to fill the buffers of `a` and `zero_and_scale`."""
    zero_and_scale: tuple[Expr, ...] = ()
    """The loads of a zero point and a scale, if `b` stands for `(b - zero) * scale`."""
    prefetches: bool = False
    """Whether there are enough rows to fetch the next panel of `b` while they are multiplied."""

    @property
    def c(self) -> Expr:
        """The element of the result."""
        return self.assign.target[self.assign.at]

    @property
    def term(self) -> Expr:
        """The expression that is summed, in terms of the buffers that the kernel reads."""
        right = expr.cast(self.b, self.c.dtype)
        if self.zero_and_scale:
            zero, scale = self.zero_and_scale
            right = (right - zero) * scale
        return expr.guard(self.valid, expr.cast(self.a, self.c.dtype) * right)

    @property
    def rows(self) -> Int:
        return sym.product(program.extents(self.m))

    def compute_cycles(self, vector_bytes: int) -> Int:
        """Return the cycles of its arithmetic and copies, if no operand must be waited for."""
        lanes = vector_bytes // int(self.c.dtype.itemsize)
        n, k, rows = self.n.extent, self.k.extent, self.rows
        if self.kernel == "dots":  # A multiply-add of vectors takes 3/4 cycle, with its loads.
            cycles = rows * n * (sym.ceildiv(k, lanes) * 3 + 4 * _FOLD_CYCLES) // 4
        else:  # Here it takes 9/16 cycle, a little over the peak of two in a cycle.
            panels = sym.ceildiv(n, self.panel_vectors * lanes)
            cycles = k * panels * sym.maximum(rows * self.panel_vectors * 9 // 16, _FMA_LATENCY)
        if self.kernel == "turned":
            cycles += rows * (n + k)  # to transpose `a` and `c`
        elif self.kernel == "in_place" and stride(self.b, self.n.symbol) != 1:
            cycles += _GATHER_CYCLES * n * k
        elif self.kernel == "in_place" and self.prefetches:
            cycles += n * k * int(self.b.dtype.itemsize) // _COPIED_BYTES_A_CYCLE
        if not self.c.dtype.is_floating_point():
            cycles *= _INTEGER_SLOWDOWN
        return sym.product(program.extents(self.outer)) * (cycles + _CALL_CYCLES)

    def cycles(self, vector_bytes: int, tuning_sizes: Values) -> Int:
        """Return its estimated cycles. The arithmetic overlaps the reading of the operands."""
        reading = read_cycles(self.assign, tuning_sizes)
        return sym.maximum(self.compute_cycles(vector_bytes), reading)


def _copied(x: Expr, axes: Axes, name: str) -> tuple[Assign, Expr]:
    """Return a statement that stores `x` for these axes, and the load that then stands for it."""
    copy_axes = tuple(Axis.named(f"i{j}", axis.extent) for j, axis in enumerate(axes))
    target = Buffer(name, "local", x.dtype, program.extents(axes))
    renaming = {old.symbol: new.value for old, new in zip(axes, copy_axes, strict=True)}
    copy = Assign(copy_axes, target, program.indices(copy_axes), expr.substitute(x, renaming))
    return copy, target[program.indices(axes)]


def _has_strides(x: Expr, axes: Axes) -> bool:
    """Return whether `x` is a load with a fixed stride along each axis."""
    return x.buffer is not None and all(stride(x, axis.symbol) is not None for axis in axes)


def _mergeable_axes(axes: Axes, load: Expr) -> Axes:
    """Return the most trailing axes that a load steps through as if they were one."""
    for first in range(len(axes)):
        trailing = axes[first:]
        if all(
            stride(load, outer.symbol) == (stride(load, inner.symbol) or 0) * inner.extent
            for outer, inner in pairwise(trailing)
        ):
            return trailing
    return ()


def match(
    assign: Assign, vector_bytes: int, config: TileConfig, name: str, tuning_sizes: Values
) -> MatmulCall | None:
    """Return the assignment as a call of a micro-kernel, or None if no kernel takes it.

    Any buffers that the call needs are named after `name`.
    """
    product = matmul.match(assign)
    if product is None or not _has_kernel_layout(product):
        return None
    *others, n = assign.axes
    (k,), right = product.k, product.right_operand
    row_axes = tuple(axis for axis in others if axis in product.m)
    m = _mergeable_axes(row_axes, assign.target[assign.at])
    outer = tuple(axis for axis in others if axis not in m)
    rows = value(sym.product(program.extents(m)), tuning_sizes)
    kernel = _micro_kernel(product, rows)
    if kernel is None:
        return None

    copies, a = [], product.left_operand.stored
    if not _reads_left_in_place(product, m, kernel):
        varying = (axis for axis in outer if axis.symbol in product.left.symbols)
        copy, a = _copied(product.left, (*varying, *m, k), name)
        copies.append(copy)
    zero_and_scale = []
    for role, x in _zero_and_scale(product).items():
        varying = (axis for axis in others if axis.symbol in x.symbols)
        copy, column = _copied(x, (*varying, n), f"{name}_{role}")
        copies.append(copy)
        zero_and_scale.append(column)

    lanes = vector_bytes // int(product.accumulator.itemsize)
    return MatmulCall(
        assign=assign,
        outer=outer,
        m=m,
        n=n,
        k=k,
        a=a,
        b=right.stored,
        valid=right.valid,
        kernel=kernel.name,
        panel_vectors=_panel_vectors(n, lanes, config),
        copies=tuple(copies),
        zero_and_scale=tuple(zero_and_scale),
        prefetches=not kernel.along_k and rows > MAX_STREAMING_ROWS,
    )


def _has_kernel_layout(product: Matmul) -> bool:
    """Return whether there is one K axis, `b` is a strided load, and `c` is contiguous along N."""
    assign, n = product.assign, product.assign.axes[-1]
    if len(product.k) != 1 or n.symbol in product.left.symbols:
        return False
    right, c = product.right_operand, assign.target[assign.at]
    if right.valid != TRUE and _zero_and_scale(product):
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
    if not _has_strides(left.stored, (*m, k)) or _mergeable_axes(m, left.stored) != m:
        return False
    return not kernel.along_k or stride(left.stored, k.symbol) == 1


def _zero_and_scale(product: Matmul) -> dict[str, Expr]:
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
