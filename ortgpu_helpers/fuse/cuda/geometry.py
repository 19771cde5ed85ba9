"""Turns a run's sizes into the number of blocks that a kernel is launched with.

Each schedule gives its kernel one of these formulas as `KernelSource.geometry`. A formula holds
only numbers and symbolic sizes. So a `KernelSource` is cheap to pickle, and another process can
plan launches from it without the schedule or the program.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ...symbolic import Int
from .. import launch
from ..ir.program import STEP, Growing, NotFusable
from ..ir.shapes import Values, value
from ..kernel import Geometry
from .sizes import WARP, ceil_div

SCAN_THREADS = 512
"""The threads of a scan that keep one multiprocessor busy."""

# Many short waves of blocks leave fewer multiprocessors idle at the end than a few long ones.
_MIN_WAVES = 16  # waves, before a thread takes a further row
_MAX_ROWS_PER_THREAD = 64  # enough to repay the loads that a thread makes only once
_SCRATCH_FACTOR = 16  # times `launch.ROOM`: the bytes of scratch that all blocks may have together
_MAX_SINGLE_BLOCK_WORK = 8  # times `launch.BLOCK_WORK`: less would not repay a grid's barriers

# A scan's lengths follow `launch.BLOCK_WORK`, so that tests shrink them with it.
_CHUNK_DIVISOR = 128  # A chunk has at least 64 steps, which repay combining it with the others.
_RUN_DIVISOR = 8  # A run has at least 1,024 steps, which repay three grid barriers.


@dataclass(frozen=True)
class SizeCheck:
    """A kernel takes a run only if `low <= size <= high`."""

    size: Int
    refusal: str
    low: int = 0
    high: int | None = None

    def require(self, values: Values) -> None:
        """Raise `NotFusable` if a run's sizes fail the check."""
        size = value(self.size, values)
        if size < self.low or (self.high is not None and size > self.high):
            raise NotFusable(self.refusal)


@dataclass(frozen=True, kw_only=True)
class GeometryFormula(ABC):
    """Gives the geometry of one kernel's launch, for any sizes that pass its `checks`."""

    checks: tuple[SizeCheck, ...] = ()

    def check(self, values: Values) -> None:
        """Raise `NotFusable` if the kernel does not take a run of these sizes."""
        for check in self.checks:
            check.require(values)

    @abstractmethod
    def __call__(self, values: Values, resident: int) -> Geometry:
        """Return the geometry for a span, on a device that holds `resident` blocks at once."""


@dataclass(frozen=True)
class ThreadGeometry(GeometryFormula):
    """Gives each of `rows` rows to `lanes` threads. With very many rows, those take several."""

    rows: Int
    lanes: int
    threads: int

    def __call__(self, values: Values, resident: int) -> Geometry:
        total_lanes = value(self.rows, values) * self.lanes
        rows_per_thread = total_lanes // (self.threads * _MIN_WAVES * resident) + 1
        lanes_per_block = self.threads * min(rows_per_thread, _MAX_ROWS_PER_THREAD)
        return Geometry(ceil_div(total_lanes, lanes_per_block), False, {"each": lanes_per_block})


@dataclass(frozen=True)
class BlockGeometry(GeometryFormula):
    """Gives each of `rows` rows a block, as far as the device and the limit on scratch allow."""

    rows: Int
    scratch_bytes: Int
    """The global memory that each block needs."""
    multiprocessors: int

    def __call__(self, values: Values, resident: int) -> Geometry:
        affordable = _SCRATCH_FACTOR * launch.ROOM // (value(self.scratch_bytes, values) + 1)
        blocks = min(value(self.rows, values), resident, max(affordable, self.multiprocessors))
        return Geometry(blocks, False, {"blocks": blocks})


@dataclass(frozen=True)
class ScanGeometry(GeometryFormula):
    """Cuts a span into as many chunks of steps as fill the device. A short span is one chunk."""

    rows: Int
    lanes: int
    threads: int
    multiprocessors: int

    def threads_per_chunk(self, values: Values) -> int:
        """Return the threads of one chunk: whole warps, if lanes shuffle."""
        rows = value(self.rows, values)
        return rows if self.lanes == 1 else ceil_div(rows * self.lanes, WARP) * WARP

    def __call__(self, values: Values, resident: int) -> Geometry:
        threads_per_chunk, steps = self.threads_per_chunk(values), values["last"] - values["first"]
        capacity = min(resident * self.threads, self.multiprocessors * SCAN_THREADS)
        min_chunk_steps = max(launch.BLOCK_WORK // _CHUNK_DIVISOR, 1)
        chunks = min(capacity // max(threads_per_chunk, 1), steps // min_chunk_steps)
        if chunks < 2 or steps < launch.BLOCK_WORK // _RUN_DIVISOR:
            chunks = 1
        chunk_steps = max(ceil_div(steps, chunks), 1)
        chunks = max(ceil_div(steps, chunk_steps), 1)  # Rounding up may have left some empty.
        sizes = {"chunks": chunks, "span": chunk_steps, "across": threads_per_chunk}
        return Geometry(ceil_div(chunks * threads_per_chunk, self.threads), chunks > 1, sizes)


@dataclass(frozen=True)
class GridGeometry(GeometryFormula):
    """Gives a grid as many blocks as the work of a step repays."""

    work: tuple[tuple[int, Int], ...]
    """For each routine, how many stages of a step call it, and the operations of one call."""
    tasks: tuple[tuple[int, Int], ...]
    """For each stage, the block that takes its first task, and the number of its tasks."""
    growing: tuple[Growing, ...]
    min_blocks: int
    """The blocks that it takes to keep every slice of the weights on chip."""
    max_blocks: int
    has_barriers: bool

    def useful_blocks(self, values: Values) -> int:
        """Return the number of blocks, if the device holds them all.

        The wider of a usual step and the first step decides. Inner loops make a step longer but no
        wider, so they do not count.
        """
        work, tasks = 0, 1
        for step_values in values, first_step(self.growing, values):
            sizes = defaultdict(int, step_values)  # The counters of inner loops are 0.
            work = max(work, sum(calls * value(amount, sizes) for calls, amount in self.work))
            tasks = max([tasks, *(start + value(count, sizes) for start, count in self.tasks)])
        repaid = work // launch.BLOCK_WORK
        if repaid <= _MAX_SINGLE_BLOCK_WORK:
            repaid = 0
        return min(max(repaid, self.min_blocks), tasks, self.max_blocks)

    def __call__(self, values: Values, resident: int) -> Geometry:
        blocks = min(self.useful_blocks(values), resident)
        return Geometry(blocks, blocks > 1 and self.has_barriers, {"blocks": blocks})


@dataclass(frozen=True)
class TableGeometry(GeometryFormula):
    """Gives one block to the kernel that puts some of the `main` kernel's parameters in a table."""

    main: GeometryFormula

    def __call__(self, values: Values, resident: int) -> Geometry:
        return Geometry(1, False, self.main(values, resident).values)


def first_step(growing: Iterable[Growing], values: Values) -> Values:
    """Return `values` as they are in the first step of the span."""
    first = values["first"]
    sizes = {size.symbol.name: value(size.at(first), values) for size in growing}
    return {**values, **sizes, STEP: first}
