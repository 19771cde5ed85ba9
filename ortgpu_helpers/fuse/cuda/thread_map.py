"""Shares an index space among threads, and writes the code that finds a thread's place in it.

The space is cut into tiles, which are numbered in row-major order. In each pass, each *worker*
takes one tile. A worker is a thread, or several threads that share a reduction. For a space of
6 x 32, tiles of 1 x 4 and 32 workers:

    for (run = 0; run < 2; ++run) {     // the passes
      c = run * 32 + thread;            // the number of the tile
      c0 = least(c / 8, 5), c1 = c % 8;
      if (c < 48) for (c1_ = 0; c1_ < 4; ++c1_) ... x[c0][4 * c1 + c1_] ...
    }

A worker past the end is given a valid place too, so that it may load, though it must not store.
"""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..cxx import integer
from ..ir import expr
from ..ir.expr import Expr
from ..ir.program import Axes, Axis
from ..ir.shapes import Values, value
from .code import Code
from .sizes import ceil_div, is_multiple, static_bound


@dataclass(frozen=True)
class ThreadMap:
    """Assigns the tiles of an index space to workers and passes."""

    extents: Shape
    tile_shape: tuple[int, ...]
    workers: int
    worker: str
    """The C++ for the number of this thread's worker."""
    letter: str
    """The generated variables are named after this."""

    @cached_property
    def _tile_counts(self) -> Shape:
        """The number of tiles along each dimension."""
        return tuple(map(sym.ceildiv, self.extents, self.tile_shape))

    @cached_property
    def _radices(self) -> Shape:
        """The radices in which tiles are numbered.

        They are bounds where possible, so that a worker has the same tiles whatever the sizes.
        """
        counts = self._tile_counts
        return (*counts[:1], *(static_bound(count) or count for count in counts[1:]))

    @cached_property
    def count(self) -> Int:
        """The number of tiles, with any that lie between an extent and its bound."""
        return sym.product(self._radices)

    @cached_property
    def passes(self) -> int | None:
        """The largest number of passes, or None if that has no static bound."""
        bound = static_bound(self.count)
        return None if bound is None else ceil_div(bound, self.workers)

    def passes_for(self, values: Values) -> int:
        return ceil_div(value(self.count, values), self.workers)

    def loop_head(self, name: str, step: int = 1) -> str:
        """Return the `for (...)` of a loop over the passes."""
        if self.passes is not None:
            return f"for (u32 {name} = 0; {name} < {self.passes}; {name} += {step})"
        has_more = f"{name} * {self.workers} < {integer(self.count)}"
        return f"for (i64 {name} = 0; {has_more}; {name} += {step})"

    def _coordinate(self, dim: int) -> str:
        """Return the name of the variable that says which tile a worker has along a dimension."""
        return f"{self.letter}{dim}"

    @cached_property
    def _tile_axes(self) -> list[Axis]:
        return [
            Axis.named(f"{self._coordinate(dim)}_", length)
            for dim, length in enumerate(self.tile_shape)
        ]

    @property
    def tile(self) -> Axes:
        """The axes that run over one tile. A dimension in which it is 1 long has none."""
        return tuple(axis for axis in self._tile_axes if axis.extent != 1)

    @cached_property
    def _indices(self) -> list[Int]:
        """The index along each dimension, which is past the end where a tile overhangs."""
        indices = []
        for dim, (count, axis) in enumerate(zip(self._tile_counts, self._tile_axes, strict=True)):
            coordinate = 0 if count == 1 else Axis.named(self._coordinate(dim), count).value
            offset = 0 if axis.extent == 1 else axis.value
            indices.append(coordinate * axis.extent + offset)
        return indices

    def places(self, axes: Axes) -> dict[sym.Symbol, Int]:
        """Return each axis of the space in terms of the tile, clamped where a tile overhangs."""
        return {
            axis.symbol: index if is_multiple(extent, length) else sym.minimum(index, extent - 1)
            for axis, index, extent, length in zip(
                axes, self._indices, self.extents, self.tile_shape, strict=True
            )
        }

    @property
    def in_bounds(self) -> Expr:
        """The condition that is false where a tile overhangs the space."""
        dims = zip(self._indices, self.extents, self.tile_shape, strict=True)
        return expr.every(
            expr.index(index) < expr.index(extent)
            for index, extent, length in dims
            if not is_multiple(extent, length)
        )

    def _dims_used(self, symbols: Set[sym.Symbol] | None) -> list[int]:
        """Return the dimensions whose coordinates are among `symbols`, or all that have one."""
        dims = [dim for dim, count in enumerate(self._tile_counts) if count != 1]
        if symbols is None:
            return dims
        names = {symbol.name for symbol in symbols}
        return [dim for dim in dims if self._coordinate(dim) in names]

    def extents_used(self, symbols: Set[sym.Symbol]) -> Shape:
        """Return the extents that `define` reads to declare these symbols."""
        return tuple(self.extents[dim] for dim in self._dims_used(symbols))

    def define(
        self,
        code: Code,
        pass_number: str,
        symbols: Set[sym.Symbol] | None = None,
        depth: int = 1,
    ) -> str:
        """Declare the coordinates of a pass's tile, or only those among `symbols`.

        Return the C++ that tests whether the worker has a tile in this pass. The passes are made
        `depth` at a time, so some may lie wholly past the end.
        """
        if self.count == self.workers == 1:
            return "true"
        number, c_type = self.letter, "u64" if self.passes is None else "u32"
        code.line(f"const {c_type} {number} = {pass_number} * {self.workers} + {self.worker};")
        fills_passes = is_multiple(self.count, self.workers * depth)
        has_spare_workers = not fills_passes or self.count != static_bound(self.count)
        tests = []
        if has_spare_workers:
            tests.append(f"{number} < {c_type}({integer(self.count)})")
        for dim in self._dims_used(symbols):
            stride, count = sym.product(self._radices[dim + 1 :]), self._tile_counts[dim]
            coordinate = number if stride == 1 else f"{number} / {c_type}({integer(stride)})"
            if dim == 0:
                may_overrun = has_spare_workers
            else:
                coordinate += f" % {c_type}({integer(self._radices[dim])})"
                may_overrun = count != self._radices[dim]
                if may_overrun:
                    tests.append(f"{coordinate} < {integer(count)}")
            if may_overrun:
                coordinate = f"least({c_type}({coordinate}), {c_type}({integer(count - 1)}))"
            code.define(self._coordinate(dim), coordinate)
        return " && ".join(tests) or "true"
