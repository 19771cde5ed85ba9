"""Lays the constant weights of products out in the order in which the micro-kernel reads them.

A *panel* is a strip of columns, a few vectors wide. Packing stores each panel contiguously, and
pads the last one with zeros. With panels of 64 columns,

    c[m, n] = sum over k of a[m, k] * w[k, n]

becomes

    once:       packed0[p, k, j] = w[k, 64 * p + j]
    each step:  c[m, n] = sum over k of a[m, k] * packed0[n // 64, k, n % 64]
"""

from collections.abc import Set
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Shape
from ..cpu_cost import L2_BYTES
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axis, Block
from ..ir.shapes import Values, value
from .products import MAX_STREAMING_ROWS, MatmulCall

# ORT keeps the originals, so packed weights are in memory twice. Larger ones are not packed.
_MAX_PACKED_BYTES = 32 << 20
# Larger weights come from main memory, which delivers the several runs of an unpacked matrix faster
# than the single run of a panel. That decides the speed of a product with few rows.
_MAX_CACHED_BYTES = 4 * L2_BYTES


class Packer:
    """Decides which products of one schedule get packed weights, and collects the packing code."""

    def __init__(self, weights: Set[Buffer], vector_bytes: int, tuning_sizes: Values) -> None:
        """`weights` are the constant inputs that are factors of products."""
        self._vector_bytes = vector_bytes
        self._tuning_sizes = tuning_sizes
        self._weight_bytes = sum(w.nbytes for w in weights if isinstance(w.nbytes, int))
        self._weights = weights if self._weight_bytes <= _MAX_PACKED_BYTES else frozenset()
        self._bytes_left = _MAX_PACKED_BYTES
        self._packings: dict[tuple[Expr, Shape], Assign] = {}

    @property
    def statements(self) -> Block:
        """The assignments that fill the packed buffers."""
        return tuple(self._packings.values())

    def may_pack(self, call: MatmulCall) -> bool:
        """Return whether the right operand is one constant matrix, which is worth packing."""
        b, n, k = call.b, call.n, call.k
        if self._weight_bytes > _MAX_CACHED_BYTES and self._has_few_rows(call):
            return False
        if b.buffer is None or not (b.buffer in self._weights or b.buffer.kind == "table"):
            return False
        if not b.symbols <= {n.symbol, k.symbol} or any(i.symbolic is None for i in b.args):
            return False
        return call.valid == TRUE and isinstance(n.extent * k.extent, int)

    def _has_few_rows(self, call: MatmulCall) -> bool:
        return value(call.rows, self._tuning_sizes) <= MAX_STREAMING_ROWS

    def pack(self, call: MatmulCall) -> MatmulCall:
        """Return the call so that it reads packed weights, or unchanged if they are not packed."""
        if not self.may_pack(call):
            return call
        packed = self._packed_buffer(call)
        if packed is None:
            return call
        prefetches = self._weight_bytes > L2_BYTES and not self._has_few_rows(call)
        first_element = packed[expr.ZERO, expr.ZERO, expr.ZERO]
        return replace(call, b=first_element, kernel="packed", prefetches=prefetches)

    def _packed_buffer(self, call: MatmulCall) -> Buffer | None:
        """Return the buffer of the call's panels, or None if a new one would exceed the budget."""
        b, n, k = call.b, call.n, call.k
        width = call.panel_vectors * self._vector_bytes // int(call.c.dtype.itemsize)
        shape = sym.ceildiv(n.extent, width), k.extent, width
        axes = tuple(Axis.named(f"i{j}", size) for j, size in enumerate(shape))
        panel, row, lane = axes
        column = panel.value * width + lane.value
        source = expr.substitute(b, {n.symbol: column, k.symbol: row.value})
        source = expr.guard(expr.index(column) < expr.index(n.extent), source)
        if (source, shape) not in self._packings:
            target = Buffer(f"packed{len(self._packings)}", "packed", b.dtype, shape)
            if not sym.le(target.nbytes, self._bytes_left):
                return None
            self._bytes_left -= value(target.nbytes, {})
            self._packings[source, shape] = Assign(axes, target, program.indices(axes), source)
        return self._packings[source, shape].target
