"""Decides who owns a row (a thread, a block or the grid), and where each buffer lives."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Block, Program
from ..ir.shapes import FIRST, LAST, Values, room, typical, value
from ..passes.simplify import defined_once, independent
from . import phases, staging
from .phases import Barrier, Phase, Steps, ThreadGroup

# What one thread may take on, unrolled: the work of a statement, of a step, and values of state.
THREAD_STATEMENT, THREAD_STEP, THREAD_STATE = 64, 1024, 48
TILE = 32
"""Where time is the inner axis, a warp moves this many steps of its rows through shared memory."""
MOST_PASSES = 4
"""A block's phase is unrolled if no thread has more elements than this."""

_THREAD_BLOCK, _GRID_BLOCK, _WIDEST_BLOCK = 64, 256, 512
_RESERVED_SHARED = 1024  # for the slots of `across_block`
_TILED_BYTES = 20  # of one row and step, which keeps the tiles within 48 KiB
_BAND_WORK = 1 << 15

Place: TypeAlias = Literal["value", "registers", "shared", "scratch"]


@dataclass(frozen=True)
class Schedule:
    """One kernel: `row` is the program of one row, and the steps are its statements in phases."""

    team: ThreadGroup
    rows: Axes
    row: Program
    setup: Block = ()
    """What all rows have in common. A team does it once."""
    streams: tuple[Assign, ...] = ()
    """Loads that are made `depth` steps ahead."""
    depth: int = 1
    tiles: tuple[Assign, ...] = ()
    """Loads and stores that go through a tile."""
    shared_limit: int = 0

    @property
    def steps_are_rows(self) -> bool:
        return any(axis.symbol.name == "step" for axis in self.rows)

    @property
    def block(self) -> Block:
        return self.setup + self.row.block

    @cached_property
    def parts(self) -> tuple[Steps, Steps, Steps, Steps]:
        """The setup, and the code before, inside and after the loop."""
        once = self.team.arrange
        body = once if self.steps_are_rows else self.team.arrange_repeated
        return (
            once(self.setup),
            once(self.row.before),
            body(self.row.loop.body),
            once(self.row.after),
        )

    @cached_property
    def _layout(self) -> tuple[dict[Buffer, Place], dict[Buffer, int], int]:
        single, reads = defined_once(self.block), Counter(program.reads(self.block))
        values = {
            assign.target
            for step in phases.flatten(sum(self.parts, ()))
            if isinstance(step, Phase)
            for inside in [Counter(program.reads(step.assigns))]
            for assign in step.assigns
            if assign.target in single and inside[assign.target] == reads[assign.target]
        }
        places: dict[Buffer, Place] = {}
        offsets: dict[Buffer, int] = {}
        used = 0
        for assign in self.tiles:
            offsets[assign.target] = used
            used += self.team.threads * self.pitch(assign) * int(assign.target.dtype.itemsize)
        local = (buffer for buffer in program.buffers(self.block) if buffer.kind == "local")
        for buffer in sorted(local, key=lambda buffer: typical(buffer.nbytes)):
            if buffer in values:
                places[buffer] = "value"
            elif self.team.scope == "thread" or buffer in self.team.private:
                places[buffer] = "registers"
            elif isinstance(size := buffer.nbytes, int) and used + size <= self.shared_limit:
                places[buffer], offsets[buffer] = "shared", used
                used += -(-size // 16) * 16
            else:
                places[buffer] = "scratch"
        return places, offsets, used

    @property
    def places(self) -> dict[Buffer, Place]:
        return self._layout[0]

    @property
    def offsets(self) -> dict[Buffer, int]:
        """In shared memory. A tile goes by the target of its assignment."""
        return self._layout[1]

    @property
    def shared_bytes(self) -> int:
        return self._layout[2]

    @property
    def scratch_bytes(self) -> Int:
        """Of global memory, for one team. Each buffer starts on a sector."""
        spilt = (buffer for buffer, place in self.places.items() if place == "scratch")
        return sum(sym.ceildiv(room(buffer), 32) * 32 for buffer in spilt)

    def row_count(self, values: Values) -> int:
        """Where steps are rows, those of one step."""
        count = sym.product(program.extents(self.rows))
        return value(count, {**values, "first": 0, "last": 1})

    @staticmethod
    def pitch(tile: Assign) -> int:
        return staging.odd_pitch(TILE, int(tile.target.dtype.itemsize))

    def __str__(self) -> str:
        return "\n".join(self._describe())

    def _describe(self) -> Iterator[str]:
        rows = " x ".join(str(axis.extent) for axis in self.rows)
        owner = f"a {self.team.scope} for each of {rows} rows" if rows else f"one {self.team.scope}"
        yield f"{owner}; blocks of {self.team.threads} threads"
        for place in ("registers", "shared", "scratch"):
            if there := [str(buffer) for buffer in self.places if self.places[buffer] == place]:
                yield f"{place}: {', '.join(there)}"
        yield from (f"{self.depth} steps ahead: {assign}" for assign in self.streams)
        yield from (f"in tiles of {TILE} steps: {assign}" for assign in self.tiles)
        step = list(phases.flatten(self.parts[2]))
        together = sum(isinstance(found, Phase) and found.together for found in step)
        yield (
            f"in a step: {step.count(Barrier.BLOCK)} block barriers, "
            f"{step.count(Barrier.GRID)} grid barriers, {together} reductions by the whole team"
        )


def stateless(row: Program) -> bool:
    return not row.states and not row.after and row.loop.go == TRUE


def _runs_along_time(load: Expr, step: sym.Symbol) -> bool:
    """Whether consecutive steps touch neighbouring elements."""
    assert load.buffer is not None
    at = [i for i, size in zip(load.args, load.buffer.shape, strict=True) if size != 1]
    return bool(at) and step in at[-1].symbols


def _with_steps(row: Program, rows: Axes) -> Axes:
    """With no state, each step is a row. Rows go in the order in which the output lies."""
    if not stateless(row):
        return rows
    step = Axis.named("step", LAST - FIRST)
    outputs = (a.target[a.at] for a in program.assignments(row.block) if a.target.kind == "output")
    inner = any(_runs_along_time(place, row.loop.counter.symbol) for place in outputs)
    return (*rows, step) if inner else (step, *rows)


def _scalars(block: Block) -> set[Buffer]:
    """Single values, which every thread of a team works out for itself."""
    assigns = [assign for assign in program.assignments(block) if assign.target.kind == "local"]
    shared = {assign.target for assign in assigns if assign.axes or assign.target.shape}
    return {assign.target for assign in assigns} - shared


def _unrolled_work(block: Block) -> Int:
    return sum(assign.work for assign in program.assignments(block) if assign.work != 1)


def for_thread(rows: Axes, row: Program) -> Schedule | None:
    """Each thread keeps a row in registers, if that is small and of fixed size."""
    work, state = _unrolled_work(row.block), sum(buffer.size for buffer in row.states)
    sizes = [assign.work for assign in program.assignments(row.block)]
    sizes += (buffer.size for buffer in program.writes(row.block) if buffer.kind == "local")
    limits = [(work, THREAD_STEP), (state, THREAD_STATE), *((n, THREAD_STATEMENT) for n in sizes)]
    if not all(isinstance(amount, int) and amount <= limit for amount, limit in limits):
        return None
    streams: tuple[Assign, ...] = ()
    row, tiles = (row, ()) if stateless(row) else _tiles(rows, row)
    depth = 1
    if not tiles and not stateless(row):
        row, streams, values = _streams(row, 1, THREAD_STATEMENT)
        most = THREAD_STEP // (typical(work) + _length(row.loop.body))
        depth = max(min(16, 32 // values, most), 1)
    team = ThreadGroup("thread", _THREAD_BLOCK, _scalars(row.block))
    return Schedule(team, _with_steps(row, rows), row, (), streams, depth, tiles)


def _tiles(rows: Axes, row: Program) -> tuple[Program, tuple[Assign, ...]]:
    """The loads and stores in which neighbouring threads would be a whole sequence apart."""
    tiles: list[Assign] = []

    def admit(assign: Assign, access: Expr) -> bool:
        by_row = any(axis.symbol in access.symbols for axis in rows)
        fits = sum(tile.target.dtype.itemsize for tile in (*tiles, assign)) <= _TILED_BYTES
        if assign.axes or not (
            by_row and fits and _runs_along_time(access, row.loop.counter.symbol)
        ):
            return False
        tiles.append(assign)
        return True

    for assign in row.loop.body:
        if (
            isinstance(assign, Assign)
            and assign.target.kind == "output"
            and assign.predicate == TRUE
        ):
            admit(assign, assign.target[assign.at])
    return staging.streams(row, admit)[0], tuple(tiles)


def _length(block: Block) -> int:
    return 1 + sum(assign.value.operations + 1 for assign in program.assignments(block))


def _streams(row: Program, threads: int, most: int) -> tuple[Program, tuple[Assign, ...], int]:
    """Streams up to `most` registers for each thread and step. Also says how many they take."""
    taken = 0

    def admit(assign: Assign, _: Expr) -> bool:
        nonlocal taken
        each = sym.ceildiv(assign.work, threads)
        if not isinstance(each, int) or taken + each > most or (threads > 1 and each > MOST_PASSES):
            return False
        taken += each
        return True

    return *staging.streams(row, admit), max(taken, 1)


def for_block(rows: Axes, row: Program, shared_bytes: int) -> Schedule:
    """Each block keeps a row in shared memory, with the weights if they fit."""
    wanted = 1
    for assign in program.assignments(row.loop.body):
        count = sym.product(program.extents(assign.axes))
        spread = sym.maximum(count, sym.minimum(assign.work // 32, _GRID_BLOCK))
        wanted = max(wanted, spread if isinstance(spread, int) else _GRID_BLOCK)
    threads = min(-(-wanted // 32) * 32, _WIDEST_BLOCK)
    streams: tuple[Assign, ...] = ()
    depth = 1
    if not stateless(row):
        row, streams, values = _streams(row, threads, 16)
        depth = min(4, 16 // values, max(256 // _length(row.loop.body), 1))
    limit = shared_bytes - _RESERVED_SHARED
    sizes = (buffer.nbytes for buffer in program.buffers(row.block) if buffer.kind == "local")
    row = staging.weights_on_chip(row, limit - sum(n + 16 for n in sizes if isinstance(n, int)))
    row, private = staging.weights_in_registers(row, threads)
    team = ThreadGroup("block", threads, private | _scalars(row.block))
    varying = {axis.symbol for axis in rows}
    single = defined_once(row.block) - set(row.states) | private
    setup, before = independent(row.before, single, program.writes(row.loop.body), varying)
    row, rows = replace(row, before=before), _with_steps(row, rows)
    return Schedule(team, rows, row, setup, streams, depth, shared_limit=limit)


def for_grid(whole: Program) -> Schedule:
    """All threads work on everything, in global scratch. This is right for any program."""
    spaces = [(a.axes or a.reduce_axes, a.work) for a in program.assignments(whole.loop.body)]
    leading = Counter(
        axes[0].extent for axes, _ in spaces if axes and typical(axes[0].extent) >= 64
    )
    band = None
    for extent, _ in leading.most_common(1):
        # Rows that only meet in a reduction each stay with one block, if none is much work.
        works = (work // extent for axes, work in spaces if axes and axes[0].extent == extent)
        band = extent if all(sym.le(work, _BAND_WORK) for work in works) else None
    return Schedule(ThreadGroup("grid", _GRID_BLOCK, _scalars(whole.block), band), (), whole)
