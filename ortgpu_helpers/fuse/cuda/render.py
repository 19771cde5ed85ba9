"""From a schedule to the source of a kernel: its parameters, its rows, and the loop over steps."""

from functools import partial

from ... import symbolic as sym
from .. import cxx, kernel, launch
from ..cxx import TYPES, bare, integer
from ..cxx.prelude import prelude
from ..ir import program
from ..ir.expr import TRUE, Buffer
from ..ir.program import Assign, NotFusable, Program
from ..ir.shapes import Values, upper, value
from ..kernel import ENTRY, Geometry, KernelSource, Parameter, Role
from ..passes.work import operations
from .code import Code
from .phases import Barrier, Steps
from .schedule import TILE, Schedule

# A multiply and an add of different nodes must round as they do in ORT.
OPTIONS = ("--fmad=false", "--ftz=false")

_MOST_PARAMETERS = 4000  # within 32,764 bytes
_MOST_ROWS = 64  # of one thread
_BLOCKS = sym.symbol("blocks")


def render(whole: Program, schedule: Schedule, multiprocessors: int) -> KernelSource:
    used, team = program.buffers(schedule.block), schedule.team
    body = _Kernel(schedule)
    with body.braces():
        body.everything(used)
    parameters = _parameters(whole, schedule, body)
    if len(parameters) > _MOST_PARAMETERS:
        raise NotFusable(f"its kernel would have more than {_MOST_PARAMETERS:,} parameters")
    # A grid has few blocks, so the assembler should not spill registers to make room for more.
    bounds = f"{team.threads}{', 1' * (team.scope == 'grid')}"
    lines = [
        *prelude(schedule.block, "#define FUNCTION __device__ __forceinline__"),
        *(cxx.table(buffer) for buffer in used if buffer.kind == "table"),
        *[cxx.header("team.cuh", str(__package__))] * (team.scope != "thread"),
        f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}(',
        ",\n".join(f"    {_c_type(p)} {p.name}" for p in parameters) + ")",
        *body.lines,
    ]
    geometry = partial(_geometry, schedule, multiprocessors)
    size = team.threads, schedule.shared_bytes
    return KernelSource(
        "\n".join(lines) + "\n", OPTIONS, (*parameters,), team.scope, geometry, *size
    )


def _parameters(whole: Program, schedule: Schedule, body: Code) -> list[Parameter]:
    scope, block = schedule.team.scope, schedule.block
    found = kernel.buffer_parameters(whole, program.buffers(block))
    found += kernel.number_parameters(whole, block) + kernel.numbers(["each"] * (scope == "thread"))
    if (nbytes := schedule.scratch_bytes) != 0:
        found.append(Parameter("pitch", Role.NUMBER, nbytes))
        name = f"scratch_of_{'rows' if schedule.steps_are_rows else 'steps'}"
        found.append(Parameter(name, Role.WORK, nbytes * (_BLOCKS if scope == "block" else 1)))
    if scope == "grid":
        found.append(Parameter("slots", Role.WORK, 16 * _BLOCKS))
    if scope == "grid" or body.has_fuel or body.faults or schedule.row.loop.go != TRUE:
        found.append(Parameter("status", Role.STATUS))
    return found


def _c_type(parameter: Parameter) -> str:
    if buffer := parameter.buffer:
        return f"{'const ' * (buffer.kind == 'input')}{TYPES[buffer.dtype]}* __restrict__"
    return {Role.NUMBER: "const i64", Role.SEED: "const i64", Role.STATUS: "Status*"}.get(
        parameter.role, "char*"
    )


def _geometry(schedule: Schedule, multiprocessors: int, values: Values, resident: int) -> Geometry:
    team, rows, each = schedule.team, schedule.row_count(values), 0
    rows *= values["last"] - values["first"] if schedule.steps_are_rows else 1
    if team.scope == "thread":  # Many short waves leave fewer multiprocessors idle at the end.
        each = team.threads * min(rows // (team.threads * 16 * resident) + 1, _MOST_ROWS)
        blocks = -(-rows // each)
    elif team.scope == "block":
        affordable = 16 * launch.ROOM // (value(schedule.scratch_bytes, values) + 1)
        blocks = min(rows, resident, max(affordable, multiprocessors))
    else:
        wanted = value(operations(schedule.row.loop.body), values) // launch.BLOCK_WORK
        most = min(resident, 2 * multiprocessors, wanted, value(team.band or wanted, values))
        blocks = max(most, 1) if wanted > 8 else 1
    return Geometry(blocks, team.scope == "grid" and blocks > 1, {"blocks": blocks, "each": each})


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
        if schedule.scratch_bytes != 0:
            start = f"scratch_of_{'rows' if schedule.steps_are_rows else 'steps'}"
            self.line(f"char* scratch = {start}{' + blockIdx.x * pitch' * (scope == 'block')};")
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
                size = integer(sym.product(map(upper, buffer.shape)))
                self.line(f"{kind}* const {name} = take<{kind}>(scratch, {size});")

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
        self._grow("first", "i64 ")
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
        self._grow("t")

    def _grow(self, step: str, kind: str = "") -> None:
        for size in self.schedule.row.loop.growing:
            self.line(f"{kind}{size.symbol} = {bare(integer(size.at(sym.symbol(step))))};")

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
