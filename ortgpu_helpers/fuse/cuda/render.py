"""From a schedule to the source of a kernel: its parameters, its rows, and the loop over steps."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from ... import symbolic as sym
from .. import cxx
from ..cxx import bare, integer
from ..ir import program
from ..ir.expr import HALVES, TRUE, TYPES, Buffer
from ..ir.program import Assign, NotFusable
from .code import Code
from .phases import Barrier, Steps
from .schedule import TILE, Schedule

ENTRY = "fused_loop"
OPTIONS: tuple[str, ...] = ()

_MOST_PARAMETERS = 500  # within 4 KiB
_OTHER_PARAMETERS = {
    **dict.fromkeys(("first", "last", "keep", "fuel", "pitch", "each"), "const i64"),
    "scratch": "char*",
    "status": "Status*",
}


@dataclass(frozen=True)
class Source:
    """A kernel. Each of its parameters is a pointer or an integer of 8 bytes."""

    schedule: Schedule
    text: str
    parameters: tuple[str, ...]


@cache
def _header(name: str) -> str:
    home = files(__package__ if name == "team" else cxx.__package__)
    return home.joinpath(f"{name}.cuh").read_text(encoding="utf-8")


def render(schedule: Schedule) -> Source:
    used = program.buffers(schedule.block)
    body = _Kernel(schedule)
    with body.braces():
        body.everything(used)
    words = set(re.findall(r"\w+", "\n".join(body.lines)))
    passed = sorted(used, key=lambda buffer: (buffer.kind, len(buffer.name), buffer.name))
    parameters = {
        buffer.name: f"{'const ' * (buffer.kind == 'input')}{TYPES[buffer.dtype]}* __restrict__"
        for buffer in passed
        if buffer.kind in ("input", "output")
    }
    sizes = sorted((len(word), word) for word in words if re.fullmatch(r"n\d+", word))
    parameters |= {name: "const i64" for _, name in sizes}
    parameters |= {name: kind for name, kind in _OTHER_PARAMETERS.items() if name in words}
    if len(parameters) > _MOST_PARAMETERS:
        raise NotFusable(f"its kernel would have more than {_MOST_PARAMETERS} parameters")

    halves = words & {TYPES[dtype] for dtype in HALVES} or any(b.dtype in HALVES for b in used)
    headers = ["scalar", *["half"] * bool(halves), *["team"] * (schedule.team.scope != "thread")]
    # A grid has few blocks, so the assembler should not spill registers to make room for more.
    bounds = f"{schedule.team.threads}{', 1' * (schedule.team.scope == 'grid')}"
    lines = [
        *map(_header, headers),
        *(cxx.table(buffer) for buffer in used if buffer.kind == "table"),
        f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}(',
        ",\n".join(f"    {kind} {name}" for name, kind in parameters.items()) + ")",
        *body.lines,
    ]
    return Source(schedule, "\n".join(lines) + "\n", tuple(parameters))


class _Kernel(Code):
    def everything(self, used: list[Buffer]) -> None:
        self._declare(used)
        self._clear_padding()
        setup, *_ = self.schedule.parts
        self._part(setup)
        if self.team.scope == "grid":
            self._row()
            return
        rows, threads = self.schedule.rows, self.team.threads
        self.line(f"const i64 rows = {bare(integer(sym.product(program.extents(rows))))};")
        if self.team.scope == "block":
            head = "for (i64 row = blockIdx.x; row < rows; row += gridDim.x)"
        else:
            name, own = ("lead", "thread / 32 * 32") if self.schedule.tiles else ("row", "thread")
            self.line("const i64 end = least(rows, each * (blockIdx.x + 1LL));")
            head = (
                f"for (i64 {name} = each * blockIdx.x + {own}; {name} < end; {name} += {threads})"
            )
        with self.braces(head):
            if self.schedule.tiles:
                self.line("// Spare lanes repeat the last row.")
                self.line("const i64 row = least(lead + thread % 32, rows - 1);")
            self.unravel(rows, "row")
            self._row()

    def _declare(self, used: list[Buffer]) -> None:
        schedule, scope, threads = self.schedule, self.team.scope, self.team.threads
        self.line("const u32 thread = threadIdx.x;")
        if scope == "grid":
            self.line(f"const i64 worker = {threads}LL * blockIdx.x + thread;")
            self.line(f"const i64 workers = {threads}LL * gridDim.x;")
            self.line("int grid_turn = 0;")
        if scope != "thread":
            self.line("int turn = 0;")
        if self.team.band is not None:
            band = integer(self.team.band)
            self.line(f"const i64 band_start = {band} * i64(blockIdx.x) / gridDim.x;")
            self.line(f"const i64 band_end = {band} * (blockIdx.x + 1LL) / gridDim.x;")
        if scope == "block" and schedule.scratch_bytes != 0:
            self.line("scratch += blockIdx.x * pitch;")
        if schedule.offsets:
            self.line("extern __shared__ __align__(16) char shared[];")
        for buffer, offset in schedule.offsets.items():
            kind, name = TYPES[buffer.dtype], buffer.name + "_tile" * (scope == "thread")
            self.line(f"{kind}* const {name} = ({kind}*)(shared + {offset});")
        for buffer in used:
            place, kind, name = schedule.places.get(buffer), TYPES[buffer.dtype], buffer.name
            if buffer.kind in ("input", "output"):
                self.line(f"{name} = aligned({name});")
            elif place == "registers":
                self.line(f"{kind} {name}{f'[{buffer.size}]' * bool(buffer.shape)} = {{}};")
            elif place == "scratch":
                self.line(f"{kind}* const {name} = take<{kind}>(scratch, {integer(buffer.size)});")

    def _clear_padding(self) -> None:
        """The compiler widens shared loads to 16 bytes, and should never read undefined ones."""
        if self.team.scope != "block":
            return
        ends = [
            sym.evaluate(at + buffer.nbytes, {}) for buffer, at in self.schedule.offsets.items()
        ]
        ragged = [end for end in ends if end % 16]
        for end in ragged:
            self.line(f"if (thread < {-end % 16}) shared[{end} + thread] = 0;")
        if ragged:
            self.line("__syncthreads();")

    def _part(self, steps: Steps) -> None:
        """Code whose memory the next part may read or overwrite from any thread."""
        self.steps(steps)
        self._barrier(steps)

    def _barrier(self, steps: Steps) -> None:
        if steps and self.team.scope != "thread":
            self.steps((Barrier.GRID if self.team.scope == "grid" else Barrier.BLOCK,))

    def _row(self) -> None:
        schedule = self.schedule
        _, before, body, after = schedule.parts
        if self.has_fuel:
            self.line("i64 left = fuel;")
        self._part(before)
        if schedule.steps_are_rows:
            self.line("const i64 t = first + step;")
            self._part(body)
        else:
            self._loop()
            self._barrier(body)
        if self.has_fuel:
            with self.provided("left < 0"):
                self.line("status->starved = 1;")
        if schedule.row.loop.go != TRUE:
            with self.provided(self.leader, "row == 0" if self.team.scope != "grid" else "true"):
                self.line("status->steps = t;")
                self.line(f"status->go = {self.text(schedule.row.loop.go)};")
        self.steps(after)
        if self.team.scope == "block":
            self._barrier(after)

    def _loop(self) -> None:
        schedule, go = self.schedule, self.schedule.row.loop.go
        running = " && ".join(
            ["t < last", *[self.text(go)] * (go != TRUE), *["left >= 0"] * self.has_fuel]
        )
        self.line("i64 t = first;")
        for stream in schedule.streams:
            each = sym.ceildiv(stream.work, 1 if self.team.scope == "thread" else self.team.threads)
            name, sizes = stream.target.name, f"[{schedule.depth}][{each}]"
            self.line(f"{TYPES[stream.target.dtype]} {name}_now{sizes}, {name}_next{sizes} = {{}};")
        if schedule.streams:
            self._fetch("first")
        with self.braces(f"while ({running})", 1):
            if schedule.streams or schedule.tiles:
                self.line("const i64 start = t;")
            if schedule.streams:
                self._hand_over()
                self._fetch(f"start + {schedule.depth}")
                with self.braces(f"for (int u = 0; u < {schedule.depth}; ++u) if ({running})", 0):
                    self._step()
            elif schedule.tiles:
                self._move_tiles("local", "last")
                with self.braces(f"for (int u = 0; u < {TILE} && {running}; ++u)", 4):
                    self._step()
                self._move_tiles("output", "done")
            else:
                self._step()

    def _step(self) -> None:
        if self.has_fuel:
            self.line("left = fuel;")
        self.steps(self.schedule.parts[2])
        self.line("++t;")

    def _fetch(self, start: str) -> None:
        """Starts the loads of the next few steps. Nothing waits for them until they are used."""
        head = f"for (int u = 0; u < {self.schedule.depth}; ++u) if ({start} + u < last)"
        with self.braces(head, 0):
            self.line(f"const i64 t = {start} + u;")
            for stream in self.schedule.streams:
                with self.sweep(stream.axes) as slot:
                    self.line(
                        f"{stream.target.name}_next[u][{slot}] = {bare(self.text(stream.value))};"
                    )

    def _hand_over(self) -> None:
        for stream in self.schedule.streams:
            self.line(f"hand_over({stream.target.name}_now, {stream.target.name}_next);")

    def _move_tiles(self, kind: str, end: str) -> None:
        """The warp goes through its rows, with a lane for each step."""
        tiles: list[Assign] = [tile for tile in self.schedule.tiles if tile.target.kind == kind]
        self.line("__syncwarp();")
        if not tiles:
            return
        rows = [axis.symbol for axis in self.schedule.rows]
        with self.braces():
            self.line(f"const i64 done = t, {', '.join(f'own_{row} = {row}' for row in rows)};")
            with self.braces("for (int j = 0; j < 32; ++j)", 8):
                self.line(
                    f"const i64 {', '.join(f'{r} = __shfl_sync(~0u, own_{r}, j)' for r in rows)};"
                )
                self.line("const i64 t = start + thread % 32;")
                with self.provided(f"t < {end}"):
                    for tile in tiles:
                        at = f"(thread / 32 * 32 + j) * {self.schedule.pitch(tile)} + thread % 32"
                        cell = f"{tile.target.name}_tile[{at}]"
                        if kind == "output":
                            self.store(tile, cell)
                        else:
                            self.line(f"{cell} = {bare(self.text(tile.value))};")
        self.line("__syncwarp();")
