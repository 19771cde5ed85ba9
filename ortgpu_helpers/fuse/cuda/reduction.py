"""Writes the kind of phase that makes many results of a long reduction, as a matrix product does.

    for i < 8, j < 512: y[i, j] = add over k < 512: x[i, k] * w[k, j]

becomes, for each thread,

    for (round ...) {                     // over its tiles of results
      float totals[8 * 4] = {};           // all 8 rows of 4 columns
      for (run ...)                       // over its share of k
        totals[m, c] += x[m, k] * w[k, c];
      deliver(totals, store);             // merges the shares, and stores each result once
    }

`reduction_layout` decides which thread has which tile and which share.

The package's docstring defines phases, tiles, passes and packs.
"""

from collections.abc import Sequence

from ... import symbolic as sym
from ..analysis.matmul import widest_load
from ..cxx import TYPES
from ..ir import expr, program
from ..ir.program import Assign, Axes, Axis, all_axes
from ..ir.shapes import Values
from .accumulator import Accumulator
from .code import DO_NOT_UNROLL, UNROLL_FULLY, Code, position
from .cost import COST_PARAMS, SHUFFLE_CYCLES, Cost
from .phase import Phase, PhaseContext
from .reduction_layout import LayoutPlanner
from .sizes import ceil_div, ceil_power_of_two, static_bound, tile_volume
from .tensor_cores import QUAD_LANES, ROWS, suits_tensor_cores

_QUAD = sym.symbol("quad", 0, ROWS - 1)  # which four lanes of its warp a thread is among

# These phases do little but load, so they keep more bytes in flight than others: this many times.
_PRODUCT_FLIGHT, _OTHER_FLIGHT = 4, 2
_PLACED_TOTAL_BYTES = 16  # at most, for an extreme and its place
_MIN_TOTAL_BYTES = 4  # which is one bank of shared memory

_TENSOR_CORE_SPEEDUP = 32  # multiply-adds of a thread for the price of one instruction
_MERGE_INSTRUCTIONS = 4  # to merge one total across lanes, over all rounds of shuffles
_STORE_INSTRUCTIONS = 10  # to find the place of one result, and store it
_PART_INSTRUCTIONS = 2  # to load one part's total from shared memory, and fold it


def _row_axis(assign: Assign) -> Axis | None:
    """Return a short axis along which the largest operand stays the same, or None.

    A thread takes that whole axis, so that each load of the operand serves all its values.
    """
    if assign.is_product:  # The weights are the factor that varies along the results' last axis.
        last = assign.axes[-1].symbol
        main = max(reversed(assign.value.args), key=lambda factor: last in factor.symbols)
    elif (widest := widest_load(assign.value, all_axes(assign))) is not None:
        main = widest
    else:
        return None
    for axis in assign.axes[:-1]:
        if axis.symbol not in main.symbols and sym.le(1, axis.extent) and sym.le(axis.extent, ROWS):
            return axis
    return None


def _tensor_core_factors(assign: Assign, row: Axis | None, arch: str) -> tuple[int, int] | None:
    """Return which factor has the rows and which the columns, or None for no tensor cores."""
    if row is None or not suits_tensor_cores(assign, arch):
        return None
    factors = assign.value.args
    left, right = sorted((0, 1), key=lambda k: row.symbol not in factors[k].symbols)
    if any(axis.symbol in factors[left].symbols for axis in assign.axes if axis != row):
        return None
    return left, right


class Reduction(Phase):
    """A phase of one reduction. `assigns` has two if it gives both an extreme and its place."""

    def __init__(self, context: PhaseContext, assigns: Sequence[Assign]) -> None:
        super().__init__(context)
        first = assigns[0]
        row = _row_axis(first)
        axes = tuple(axis for axis in first.axes if axis != row)
        self._tensor_factors = _tensor_core_factors(first, row, context.card.arch)
        self.uses_tensor_cores = self._tensor_factors is not None
        self._layout = LayoutPlanner(context, first, row, axes, self.uses_tensor_cores).plan()
        results, terms = self._layout.results, self._layout.terms
        self.thread_maps = results, terms
        self.max_bytes_in_flight *= _PRODUCT_FLIGHT if first.is_product else _OTHER_FLIGHT
        self.ends_in_barrier = self._layout.parts > 1 and bool(results.passes)

        places = results.places(axes) | terms.places(first.reduce_axes)
        rows: Axes = ()
        self._in_bounds = results.in_bounds
        if row is not None:  # The rows are padded to a power of two, by repeating the last.
            padded = ceil_power_of_two(static_bound(row.extent) or ROWS)
            rows = (Axis.named("m", ROWS if self.uses_tensor_cores else padded),)
            places[row.symbol] = sym.minimum(rows[0].value, row.extent - 1)
            self._in_bounds &= rows[0].index < expr.index(row.extent)
        self._result_tile = rows + results.tile
        self._assigns = [
            program.map_expressions(assign, lambda x: expr.substitute(x, places))
            for assign in assigns
        ]

        term = self._assigns[0].value
        if self.uses_tensor_cores:  # A thread loads only the row of its quad.
            term = expr.substitute(term, {axis.symbol: _QUAD for axis in rows})
            loaded_tile = results.tile + terms.tile
        else:
            loaded_tile = self._result_tile + terms.tile
        self._accumulator = Accumulator.of(assigns, self.with_packs(term, loaded_tile), places)

    @property
    def _totals_after_shuffles(self) -> int:
        """The totals that a thread still has once the lanes of its warp have merged theirs."""
        return max(tile_volume(self._result_tile) // self._layout.lanes, 1)

    @property
    def merge_bytes(self) -> int:
        """The shared memory in which the parts of the block merge their totals."""
        if self._layout.parts <= 1:
            return 0
        if self._accumulator.place is not None:
            itemsize = _PLACED_TOTAL_BYTES
        else:
            itemsize = max(int(self._accumulator.value.dtype.itemsize), _MIN_TOTAL_BYTES)
        return self.context.threads * self._totals_after_shuffles * itemsize

    def emit(self, code: Code) -> None:
        results, terms = self._layout.results, self._layout.terms
        unroll = UNROLL_FULLY if self.hoisted or results.passes == 1 else DO_NOT_UNROLL
        with code.braces(results.loop_head("round"), unroll):
            has_tile = results.define(code, "round")
            code.line(f"const bool real = {has_tile};")
            earlier_passes = f"round * {terms.passes or 0} + "
            if self._tensor_factors:
                self._accumulate_on_tensor_cores(code, earlier_passes, self._tensor_factors)
            else:
                self._accumulate(code, earlier_passes)
            self._deliver(code)

    def _accumulate(self, code: Code, earlier_passes: str) -> None:
        """Fold this thread's share of the terms into `totals`."""
        terms, tile = self._layout.terms, self._result_tile
        self._accumulator.declare(code, "totals", tile_volume(tile))
        cell = f"totals[{code.bare_text(position(tile))}]"
        with (
            code.only_if("real"),
            self.each_pass(code, terms, earlier_passes),
            code.unrolled(terms.tile + tile),
        ):
            self._accumulator.add(code, cell)

    def _accumulate_on_tensor_cores(
        self, code: Code, earlier_passes: str, factors: tuple[int, int]
    ) -> None:
        """Fill `totals` with tensor cores, which every lane must reach.

        The four lanes of a quad load one row and the same columns. Each ends with the totals of
        those columns for two rows.
        """
        columns, depth = self._layout.results.tile, self._layout.terms.tile
        # Each factor is a cast, and tensor cores take the 16-bit value under it.
        left, right = (self._accumulator.value.args[k].args[0] for k in factors)
        self._accumulator.declare(code, "totals", ROWS // QUAD_LANES * tile_volume(columns))
        with self.each_pass(code, self._layout.terms, earlier_passes):
            code.line(f"{TYPES[left.dtype]} row[8], columns[{tile_volume(columns)}][8];")
            with code.unrolled(depth):
                code.line(f"row[{depth[0].symbol}] = {code.bare_text(left)};")
                with code.unrolled(columns):
                    cell = f"columns[{columns[0].symbol}][{depth[0].symbol}]"
                    code.line(f"{cell} = {code.bare_text(right)};")
            code.line("on_tensor_cores(totals, row, columns);")

    def _deliver(self, code: Code) -> None:
        """Merge the totals of all threads that share a tile, and store the results."""
        layout, accumulator, tile = self._layout, self._accumulator, self._result_tile
        with code.braces(f"const auto store = [&](int at, {accumulator.c_type} total)"):
            code.unravel(tile, "at")
            for assign in self._assigns:
                result = accumulator.result(assign, "total")
                code.store(assign, result, "real", code.text(self._in_bounds))
        code.lines[-1] += ";"
        if self.uses_tensor_cores:  # They have merged the lanes, and left each a quarter.
            lanes, first = 1, f"thread % {QUAD_LANES} * {tile_volume(tile) // QUAD_LANES}"
        else:
            lanes, first = layout.lanes, "0"
        shape = f"{lanes}, {layout.lane_stride}, {layout.parts}, {self.context.threads}"
        code.line(f"deliver<{shape}>(totals, {accumulator.combiner}, store, shared, {first});")

    def cost(self, values: Values) -> Cost:
        results, terms = self._layout.results, self._layout.terms
        depth, elements = self.depth(terms), tile_volume(self._result_tile + terms.tile)
        if self.uses_tensor_cores:
            elements //= _TENSOR_CORE_SPEEDUP
        per_pass = self.pass_cost([self._accumulator.value], elements, depth)
        passes = ceil_div(terms.passes_for(values), depth) * depth
        return (per_pass * passes + self._delivery_cost()) * results.passes_for(values)

    def _delivery_cost(self) -> Cost:
        lanes, parts = self._layout.lanes, self._layout.parts
        total = Cost(_STORE_INSTRUCTIONS * self._totals_after_shuffles)
        if lanes > 1:
            rounds = lanes.bit_length() - 1
            total += Cost(
                _MERGE_INSTRUCTIONS * tile_volume(self._result_tile), SHUFFLE_CYCLES * rounds
            )
        if parts > 1:  # One barrier follows the stores of the parts, and one their loads.
            total += Cost(_PART_INSTRUCTIONS * parts, 2 * COST_PARAMS.block_barrier)
        return total
