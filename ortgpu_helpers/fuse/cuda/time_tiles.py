"""Moves inputs and outputs whose inner axis is time through shared memory, 32 steps at once.

With a thread for each row, neighbouring lanes would touch `x[row, t]` a whole sequence apart. So

    loop t: y[row, t] = f(x[row, t])

becomes, for each warp,

    for each run of 32 steps from `start` on:
      for j < 32: tile0[j, lane] = x[first_row + j, start + lane]     # coalesced
      for u < 32: tile1[lane, u] = f(tile0[lane, u])                  # the steps of one row
      for j < 32: y[first_row + j, start + lane] = tile1[j, lane]     # coalesced
"""

from dataclasses import replace
from typing import NamedTuple

from ... import symbolic as sym
from ..cxx import TYPES
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Program, Statement, all_axes
from ..ir.shapes import typical
from .code import DO_NOT_UNROLL, Code
from .fetch import Fetch, replace_loads
from .rows import runs_along_time
from .sizes import WARP
from .steps import StepLoop

_STEPS = WARP  # of one tile, so that each lane moves one
_MAX_BYTES = 20  # of one row and step, in all tiles, which keeps the tiles within 48 KiB
_TILES_IN_FLIGHT = 3  # Each takes 32 registers or more while it is loaded.
_UNROLLED_STEPS, _UNROLLED_STORES = 4, 8  # enough to overlap the latencies of shared memory
_BANK_BYTES = 4

_TILE_ROW = expr.index(sym.symbol("own"))  # the thread's own row of a tile
_TILE_STEP = expr.index(sym.symbol("moment"))  # the current step's column of a tile
_MOVED_ROW = expr.index(sym.symbol("other"))  # the row of the loop that the warp is moving
_WARP_ROWS = Axis.named("j", WARP)


class Move(NamedTuple):
    """A load of an input, or an element of an output, and the tile that it passes through."""

    access: Expr
    tile: Buffer

    @property
    def is_store(self) -> bool:
        return self.access.buffer is not None and self.access.buffer.kind == "output"


def _odd_pitch(itemsize: int) -> int:
    """Return a row length at which the elements of a column lie in different banks."""
    per_bank = max(_BANK_BYTES // itemsize, 1)
    banks = _STEPS // per_bank | 1
    return banks * per_bank


class TimeTiles:
    """The tiles of one kernel. If they are not `wanted`, or suit no access, there are none."""

    def __init__(self, rows: Axes, row: Program, threads: int, wanted: bool) -> None:
        self._rows, self._threads = rows, threads
        self.row = row
        """The program of a row, with tiles in place of the accesses that they serve."""
        self.moves: list[Move] = []
        if wanted:
            body = tuple(self._with_tiled_loads(self._with_tiled_store(x)) for x in row.loop.body)
            self.row = replace(row, loop=replace(row.loop, body=body))
        self.buffers = {move.tile for move in self.moves}
        self.shared_bytes = sum(typical(tile.nbytes) for tile in self.buffers)

    def _cell(self, element: Expr, access: Expr) -> Expr | None:
        """Return the cell of a tile that stands for an access, or None if it gets no tile.

        `element` is the access without any guard round it.
        """
        tile = next((move.tile for move in self.moves if move.access == access), None)
        if tile is None:
            if not self._suits_tile(element, access):
                return None
            shape = self._threads, _odd_pitch(int(access.dtype.itemsize))
            tile = Buffer(f"tile{len(self.moves)}", "local", access.dtype, shape)
            self.moves.append(Move(access, tile))
        return tile[_TILE_ROW, _TILE_STEP]

    def _suits_tile(self, element: Expr, access: Expr) -> bool:
        """Return whether an access would gain by a tile, and any lane could make it for any row."""
        row_symbols = {axis.symbol for axis in self._rows}
        if row_symbols.isdisjoint(element.symbols) or not runs_along_time(element, self.row):
            return False
        counters = {symbol for symbol in access.symbols if symbol.below is not None}
        if not counters <= {self.row.loop.counter.symbol, *row_symbols}:
            return False
        if any(buffer.kind == "local" for buffer, _ in access.loads()):
            return False
        taken = sum(move.tile.dtype.itemsize for move in self.moves)
        return taken + access.dtype.itemsize <= _MAX_BYTES

    def _with_tiled_store(self, statement: Statement) -> Statement:
        if not isinstance(statement, Assign):
            return statement
        if statement.target.kind == "output" and statement.predicate == TRUE:
            element = statement.target[statement.at]
            cell = self._cell(element, element)
            if cell and cell.buffer:
                return replace(statement, target=cell.buffer, at=cell.args)
        return statement

    def _with_tiled_loads(self, statement: Statement) -> Statement:
        if isinstance(statement, Assign) and not all_axes(statement):
            return replace(statement, value=replace_loads(statement.value, (), (), self._load_cell))
        return program.with_blocks(statement, lambda block: (*map(self._with_tiled_loads, block),))

    def _load_cell(self, fetch: Fetch) -> Expr | None:
        if fetch.load.buffer is None or fetch.load.buffer.kind != "input":
            return None
        return self._cell(fetch.load, expr.guard(fetch.condition, fetch.load))

    def declare(self, code: Code) -> None:
        """Declare the tiles, which lie at the start of shared memory."""
        if self.moves:
            code.define("own", "thread")
        offset = 0
        for _, tile in self.moves:
            c_type = TYPES[tile.dtype]
            code.line(f"{c_type}* const {tile.name} = ({c_type}*)(shared + {offset});")
            offset += typical(tile.nbytes)

    def run(self, steps: StepLoop) -> None:
        """Write the loop over all steps. The C++ must have `rows`, and the warp's first, `lead`."""
        code = steps.code
        loads = [move for move in self.moves if not move.is_store]
        with code.braces(f"while ({steps.running()})", DO_NOT_UNROLL):
            code.define("start", "t")
            code.line("__syncwarp();")
            for k in range(0, len(loads), _TILES_IN_FLIGHT):
                self._load(code, loads[k : k + _TILES_IN_FLIGHT])
            code.line("__syncwarp();")
            code.line(f"const int count = least(last - t, {_STEPS}LL);")
            with code.braces(
                f"for (int u = 0; {steps.condition('u < count')}; ++u)", _UNROLLED_STEPS
            ):
                code.define("moment", "u")
                steps.step()
            code.line("__syncwarp();")
            self._store(code, [move for move in self.moves if move.is_store])

    def _load(self, code: Code, moves: list[Move]) -> None:
        """Fill some tiles, by way of registers, so that no load waits for a store.

        Lanes past the last step repeat it, so that no load waits for a test either.
        """
        with code.braces():
            code.define("t", "least(start + thread % 32, last - 1)")
            for access, tile in moves:
                code.line(f"{TYPES[access.dtype]} {tile.name}_got[32];")
            with code.unrolled((_WARP_ROWS,)):
                _define_moved_row(code)
                for access, tile in moves:
                    code.line(f"{tile.name}_got[j] = {self._in_moved_row(code, access)};")
            with code.unrolled((_WARP_ROWS,)):
                for _, tile in moves:
                    code.line(f"{_moved_cell(tile)} = {tile.name}_got[j];")

    def _store(self, code: Code, moves: list[Move]) -> None:
        """Copy the steps that have run from some tiles to their outputs."""
        with code.only_if("start + thread % 32 < t"):
            code.define("t", "start + thread % 32")
            with code.braces("for (i64 j = 0; j < 32; ++j)", _UNROLLED_STORES):
                _define_moved_row(code)
                for access, tile in moves:
                    code.line(f"{self._in_moved_row(code, access)} = {_moved_cell(tile)};")

    def _in_moved_row(self, code: Code, access: Expr) -> str:
        """Return the C++ for an access in the row that is being moved, not in the thread's own."""
        at = expr.unflatten(_MOVED_ROW, program.extents(self._rows))
        places = {axis.symbol: i.symbolic or 0 for axis, i in zip(self._rows, at, strict=True)}
        return code.bare_text(expr.substitute(access, places))


def _define_moved_row(code: Code) -> None:
    code.define("other", "least(lead + j, rows - 1)")


def _moved_cell(tile: Buffer) -> str:
    """Return the C++ for this lane's step in row `j` of its warp."""
    return f"{tile.name}[(thread / 32 * 32 + j) * {tile.shape[1]} + thread % 32]"
