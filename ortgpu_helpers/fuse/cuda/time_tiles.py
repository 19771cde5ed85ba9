"""Where time is the inner axis, neighbouring threads would load and store a whole sequence apart.

So a warp moves 32 steps of its 32 rows at once, a lane for each step, through shared memory.
"""

from dataclasses import replace

from ... import symbolic as sym
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Program, Statement
from ..ir.shapes import typical
from .code import Code
from .fetch import Fetch, replace_loads
from .rows import runs_along_time
from .steps import StepLoop

_STEPS = 32
_MAX_BYTES = 20  # of one row and step, which keeps the tiles within 48 KiB
_TOGETHER = 3  # tiles whose loads are under way at once
_OWN, _MOMENT, _OTHER = (expr.index(sym.symbol(name)) for name in ("own", "moment", "other"))
_LANE = Axis.named("j", 32)


def _odd_pitch(itemsize: int) -> int:
    """A row length at which the elements of a column lie in different banks."""
    per_word = max(4 // itemsize, 1)
    return (_STEPS // per_word | 1) * per_word


class TimeTiles:
    def __init__(self, rows: Axes, row: Program, threads: int, wanted: bool) -> None:
        self._rows, self._threads, self.row = rows, threads, row
        self.moves: list[tuple[Expr, Buffer]] = []
        """A load or a place of the output, and its tile."""
        if wanted:
            body = tuple(map(self._loading, map(self._storing, row.loop.body)))
            self.row = replace(row, loop=replace(row.loop, body=body))
        self.buffers = {tile for _, tile in self.moves}
        self.shared_bytes = sum(typical(tile.nbytes) for tile in self.buffers)

    def _cell(self, access: Expr, far: Expr) -> Expr | None:
        used = sum(tile.dtype.itemsize for _, tile in self.moves) + far.dtype.itemsize
        known = dict(self.moves)
        if far not in known:
            own = {self.row.loop.counter.symbol, *(axis.symbol for axis in self._rows)}
            by_row = any(axis.symbol in access.symbols for axis in self._rows)
            plain = all(s in own or s.below is None for s in far.symbols)
            plain &= all(buffer.kind != "local" for buffer, _ in far.loads())
            if not (by_row and plain and used <= _MAX_BYTES and runs_along_time(access, self.row)):
                return None
            shape = self._threads, _odd_pitch(int(far.dtype.itemsize))
            known[far] = Buffer(f"tile{len(known)}", "local", far.dtype, shape)
            self.moves.append((far, known[far]))
        return known[far][_OWN, _MOMENT]

    def _storing(self, old: Statement) -> Statement:
        if isinstance(old, Assign) and old.target.kind == "output" and old.predicate == TRUE:
            place = old.target[old.at]
            if (cell := self._cell(place, place)) and cell.buffer:
                return replace(old, target=cell.buffer, at=cell.args)
        return old

    def _loading(self, old: Statement) -> Statement:
        def take(fetch: Fetch) -> Expr | None:
            given = fetch.load.buffer and fetch.load.buffer.kind == "input"
            return self._cell(fetch.load, expr.guard(fetch.path, fetch.load)) if given else None

        if isinstance(old, Assign) and not old.axes + old.reduce_axes:
            return replace(old, value=replace_loads(old.value, (), (), take))
        return program.with_blocks(old, lambda block: tuple(map(self._loading, block)))

    def declare(self, code: Code) -> None:
        at = 0
        if self.moves:
            code.define("own", "thread")
        for _, tile in self.moves:
            kind = TYPES[tile.dtype]
            code.line(f"{kind}* const {tile.name} = ({kind}*)(shared + {at});")
            at += typical(tile.nbytes)

    def run(self, steps: StepLoop) -> None:
        code = steps.code
        stores = [m for m in self.moves if m[0].buffer and m[0].buffer.kind == "output"]
        loads = [move for move in self.moves if move not in stores]
        with code.braces(f"while ({steps.running()})", 1):
            code.define("start", "t")
            code.line("__syncwarp();")
            for k in range(0, len(loads), _TOGETHER):
                self._load(code, loads[k : k + _TOGETHER])
            code.line("__syncwarp();")
            code.line(f"const int count = least(last - t, {_STEPS}LL);")
            head = (
                f"for (int u = 0; {' && '.join(['u < count', *steps.continue_conditions()])}; ++u)"
            )
            with code.braces(head, 4):
                code.define("moment", "u")
                steps.step()
            code.line("__syncwarp();")
            with code.only_if("start + thread % 32 < t"):
                code.define("t", "start + thread % 32")
                with code.braces("for (i64 j = 0; j < 32; ++j)", 8):
                    self._name_other(code)
                    for far, tile in stores:
                        code.line(f"{self._text(code, far)} = {self._own_cell(tile)};")

    def _name_other(self, code: Code) -> None:
        code.define("other", "least(lead + j, rows - 1)")

    def _text(self, code: Code, far: Expr) -> str:
        at = expr.unflatten(_OTHER, program.extents(self._rows))
        places = {axis.symbol: i.symbolic or 0 for axis, i in zip(self._rows, at, strict=True)}
        return strip_parens(code.text(expr.substitute(far, places)))

    @staticmethod
    def _own_cell(tile: Buffer) -> str:
        return f"{tile.name}[(thread / 32 * 32 + j) * {tile.shape[1]} + thread % 32]"

    def _load(self, code: Code, moves: list[tuple[Expr, Buffer]]) -> None:
        """Lanes past the last step repeat it, so that no load waits for a test or for a store."""
        with code.braces():
            code.define("t", "least(start + thread % 32, last - 1)")
            for far, tile in moves:
                code.line(f"{TYPES[far.dtype]} {tile.name}_got[32];")
            with code.unrolled((_LANE,)):
                self._name_other(code)
                for far, tile in moves:
                    code.line(f"{tile.name}_got[j] = {self._text(code, far)};")
            with code.unrolled((_LANE,)):
                for _, tile in moves:
                    code.line(f"{self._own_cell(tile)} = {tile.name}_got[j];")
