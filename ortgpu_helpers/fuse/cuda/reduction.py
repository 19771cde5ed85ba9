"""A phase that reduces to many values: a matrix product, or the like.

Each thread has a tile of the results, so that it uses what it loads several times, and a part of
the reduced axes. The parts meet by shuffles, and in shared memory if they span warps.
"""

from collections.abc import Sequence
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis import matmul
from ..analysis.matmul import Encoding, contiguous_axis, widest_load
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import FLOAT, HALVES
from ..ir.program import Assign, Axes, Axis
from ..ir.shapes import TYPICAL, Values
from .cards import number_of
from .code import Code, ceil_power_of_two, position, static_bound
from .cost import PRICES, Cost
from .fetch import VECTOR_BYTES
from .phase import Accumulator, Phase, PhaseContext, size_of
from .thread_map import ThreadMap, is_multiple

ROWS = 8
"""A product takes this many rows at once."""
_TILE = 4
_QUAD = sym.symbol("quad", 0, ROWS - 1)  # which four lanes of its warp a thread is among

_TENSOR_CORE_KERNELS = {(FLOAT, Encoding.plain(half), Encoding.plain(half)): 80 for half in HALVES}
"""The products that `tensor.cuh` has, and the number of the first architecture that runs each.

A key is the type of the accumulator, and the encodings of the left and right operands.
"""
_TENSOR_CORE_DEPTH = 32  # elements along K that one call takes, 8 from each of 4 lanes


def _factor(extent: Int, most: int) -> int:
    """The largest power of two up to `most` that divides it."""
    while not is_multiple(extent, most):
        most //= 2
    return most


def _row_axis(assign: Assign) -> Axis | None:
    """A short axis along which the largest operand stays the same."""
    main = widest_load(assign.value, assign.axes + assign.reduce_axes)
    if assign.is_product:  # Of two as wide, the weights have the last axis.
        main = max(reversed(assign.value.args), key=lambda x: assign.axes[-1].symbol in x.symbols)
    short = (a for a in assign.axes[:-1] if sym.le(1, a.extent) and sym.le(a.extent, ROWS))
    return next((axis for axis in short if main and axis.symbol not in main.symbols), None)


def tensor_core_architecture(assign: Assign) -> int | None:
    """Return the first architecture whose tensor cores take these operands, or None if none do."""
    product = matmul.match(assign)
    # The kernel reads what lies directly under each factor's cast, so no guard may lie above that.
    if product is None or not product.left.op == product.right.op == "cast":
        return None
    encodings = product.left_operand.encoding, product.right_operand.encoding
    return _TENSOR_CORE_KERNELS.get((product.accumulator, *encodings))


def suits_tensor_cores(assign: Assign, arch: str) -> bool:
    """Return whether the assignment is a product that this architecture's tensor cores take."""
    first = tensor_core_architecture(assign)
    if first is None or number_of(arch) < first:
        return False
    length = sym.product(program.extents(assign.reduce_axes))
    fills_calls = isinstance(length, int) and length % _TENSOR_CORE_DEPTH == 0
    return fills_calls and is_multiple(assign.reduce_axes[-1].extent, _TENSOR_CORE_DEPTH // 4)


class Reduction(Phase):
    """`assigns` is one reduction, or an extreme and its place."""

    def __init__(self, context: PhaseContext, assigns: Sequence[Assign]) -> None:
        super().__init__(context)
        first, row = assigns[0], _row_axis(assigns[0])
        axes = tuple(axis for axis in first.axes if axis != row)
        self._operands = self._for_tensor_cores(first, row, axes)
        self._lay_out(first, row, axes)
        self.max_bytes_in_flight *= 4 if first.is_product else 2
        places = self._outer.places(axes) | self._inner.places(first.reduce_axes)
        self._rows: Axes = ()
        self._within = self._outer.within
        if row:
            rows = ROWS if self._operands else ceil_power_of_two(static_bound(row.extent) or ROWS)
            self._rows = (Axis.named("m", rows),)
            places[row.symbol] = sym.minimum(self._rows[0].value, row.extent - 1)
            self._within &= self._rows[0].index < expr.index(row.extent)
        tile = self._rows * (not self._operands) + self._outer.tile + self._inner.tile
        self._assigns = [
            program.map_expressions(a, lambda x: expr.substitute(x, places)) for a in assigns
        ]
        value = self._assigns[0].value
        if self._operands:
            value = expr.substitute(value, {axis.symbol: _QUAD for axis in self._rows})
        self._total = Accumulator.of(assigns, self.with_fetches(value, tile), places)
        self.waits = self._parts > 1 and bool(self._outer.passes)

    @property
    def uses_tensor_cores(self) -> bool:
        return bool(self._operands)

    def _for_tensor_cores(self, assign: Assign, row: Axis | None, axes: Axes) -> list[int]:
        """Which operand has the rows, and which the columns; or nothing."""
        if not row or not suits_tensor_cores(assign, self.context.card.arch):
            return []
        order = sorted((0, 1), key=lambda k: row.symbol not in assign.value.args[k].symbols)
        left = assign.value.args[order[0]]
        return [] if any(axis.symbol in left.symbols for axis in axes) else order

    def _lay_out(self, assign: Assign, row: Axis | None, axes: Axes) -> None:
        context, over = self.context, assign.reduce_axes
        main = widest_load(assign.value, axes + over)
        inner, keeps_weights = (
            contiguous_axis(main, axes + over),
            bool(context.hoister and context.hoister.keeps_weights),
        )
        vector = VECTOR_BYTES // int(main.dtype.itemsize) if main and not keeps_weights else _TILE
        streams = not keeps_weights and main is not None and main.buffer not in context.shared
        across = inner in axes  # Neighbours in memory go to different results.
        # Columns: what is loaded for one serves the others, or else they lie side by side.
        column = inner if inner and across else axes[-1]
        shared = any(column.symbol not in x.symbols for x in assign.value.nodes() if x.args)
        room = ceil_power_of_two(static_bound(column.extent) or TYPICAL)
        if self._operands:
            columns = max(_factor(column.extent, min(vector, max(room // 8, 1))) * across, 2)
        elif across:
            columns = _factor(column.extent, min(vector, _TILE) if row else vector)
        else:
            columns = min(_TILE, room) if shared else 1
        others = [
            axis
            for axis in axes
            if axis != column and main and axis.symbol not in main.symbols and not row
        ][-1:]
        factors = tuple(columns if a == column else _TILE if a in others else 1 for a in axes)
        most = 8 if self._operands else _TILE if across or row else max(vector, _TILE)
        depth = _factor(over[-1].extent, most)
        depths = (*[1] * (len(over) - 1), depth)
        outer = ThreadMap(program.extents(axes), factors, 1, "", "c")
        along = ThreadMap(program.extents(over), depths, 1, "", "q")
        tiles = ceil_power_of_two(static_bound(outer.count) or TYPICAL * TYPICAL)
        chunks = ceil_power_of_two(static_bound(along.count) or TYPICAL * TYPICAL)
        split = max(context.threads // tiles, 1)
        if self._operands:
            lanes, across = 4, False
            split = min(max(context.threads // max(tiles, 8), 4), _factor(along.count, 256))
        elif streams and across:
            split = min(split, chunks)
            lanes = min(split, 32 // min(tiles, 8))
        else:  # From global memory, a warp reads runs of 64 bytes or more.
            split = min(max(split, (4 if depth > 1 else 16) * streams), chunks)
            lanes, across = min(split, 32), False
        self._lanes, self._parts = lanes, split // lanes
        self._apart, each = 32 // lanes if across else 1, context.threads // self._parts
        if across:
            slot = f"thread % {each} / 32 * {self._apart} + thread % {self._apart}"
        else:
            slot = f"thread % {each} / {lanes}"
        part = f"thread / {each} * {lanes} + thread / {self._apart} % {lanes}"
        self._outer = replace(outer, workers=each // lanes, worker=slot)
        self._inner = replace(along, workers=split, worker=part)
        self.thread_maps = self._outer, self._inner

    @property
    def slot_bytes(self) -> int:
        """Of shared memory, in which the parts of several warps meet."""
        left = max(size_of(self._rows + self._outer.tile) // self._lanes, 1)
        itemsize = 16 if self._total.place else max(int(self._total.value.dtype.itemsize), 4)
        return (self._parts > 1) * self.context.threads * left * itemsize

    def emit(self, code: Code) -> None:
        outer, total, results = self._outer, self._total, self._rows + self._outer.tile
        with code.braces(outer.loop("round"), 0 if self.hoisted or outer.passes == 1 else 1):
            code.line(f"const bool real = {outer.define(code, 'round')};")
            number = f"round * {self._inner.passes or 0} + "
            if self._operands:
                self._on_tensor_cores(code, number)
            else:
                total.declare(code, "totals", size_of(results))
                tile, slot = self._inner.tile + results, strip_parens(code.text(position(results)))
                with (
                    code.only_if("real"),
                    self.each_pass(code, self._inner, number),
                    code.unrolled(tile),
                ):
                    total.add(code, f"totals[{slot}]")
            with code.braces(f"const auto store = [&](int at, {total.kind} total)"):
                code.unravel(results, "at")
                for assign in self._assigns:
                    code.store(
                        assign, total.result(assign, "total"), "real", code.text(self._within)
                    )
            code.lines[-1] += ";"
            lanes = 1 if self._operands else self._lanes
            shape = f"{lanes}, {self._apart}, {self._parts}, {self.context.threads}"
            start = f"thread % 4 * {size_of(results) // 4}" if self._operands else "0"
            code.line(f"deliver<{shape}>(totals, {total.folder}, store, shared, {start});")

    def _on_tensor_cores(self, code: Code, number: str) -> None:
        """Each four lanes have one row and the same columns, and end with two rows each."""
        columns, depth = self._outer.tile, self._inner.tile
        left, right = (self._total.value.args[k].args[0] for k in self._operands)
        self._total.declare(code, "totals", 2 * size_of(columns))
        with self.each_pass(code, self._inner, number):
            code.line(f"{TYPES[left.dtype]} row[8], columns[{size_of(columns)}][8];")
            with code.unrolled(depth):
                code.line(f"row[{depth[0].symbol}] = {strip_parens(code.text(left))};")
                with code.unrolled(columns):
                    cell = f"columns[{columns[0].symbol}][{depth[0].symbol}]"
                    code.line(f"{cell} = {strip_parens(code.text(right))};")
            code.line("on_tensor_cores(totals, row, columns);")

    def cost(self, values: Values) -> Cost:
        results, depth = size_of(self._rows + self._outer.tile), self.depth(self._inner)
        elements = results * size_of(self._inner.tile) // (32 if self._operands else 1)
        each = self.pass_cost([self._total.value], elements, depth)
        passes = -(-self._inner.passes_for(values) // depth) * depth
        rounds = self._lanes.bit_length() - 1
        end = Cost(4 * results * bool(rounds) + 10 * max(results // self._lanes, 1), 25 * rounds)
        end += Cost(2 * self._parts, 2 * PRICES.block_barrier) * (self._parts > 1)
        return (each * passes + end) * self._outer.passes_for(values)
