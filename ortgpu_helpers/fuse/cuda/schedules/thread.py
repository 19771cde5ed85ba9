"""The thread schedule: each thread keeps a small row in registers, and never waits for another.

For a moving average of many rows, a thread runs

    s = start[row]
    for each step t:
      s = 0.9 * s + 0.1 * x[t, row]     # x[t, row] was loaded some steps ago.
      y[t, row] = s

All statements of a row are unrolled, so a row must be small and of a fixed size. The warp schedule
is built on this one, and gives a row several lanes.
"""

from collections.abc import Iterator, Set
from copy import copy
from dataclasses import replace

from ...cxx import integer
from ...ir import program
from ...ir.expr import Buffer
from ...ir.program import Axes, NotFusable, Program
from ...ir.shapes import Values, typical, value
from ...kernel import Parameter, numbers
from ...passes import rows
from .. import cards, cost
from ..code import Code
from ..geometry import ThreadGeometry
from ..group import ThreadGroup
from ..rows import MANY_STEPS, RowSchedule
from ..schedule import ScheduleInput
from ..sizes import WARP, ceil_div
from ..steps import StepLoop, new_code
from ..time_tiles import TimeTiles

# These limits keep a thread within its 255 registers, and its unrolled code short.
MAX_STATE = 48  # values
MAX_STATEMENT = 64  # elements of one statement, or of one local buffer
_MAX_ROW_WORK = 1024  # elements of all statements
_KEPT_REGISTERS = 64  # for weights
_AHEAD_REGISTERS = 64  # for the inputs of one step, if they are to be loaded ahead at all
_QUEUE_REGISTERS = 32  # for a queue of inputs that is more than one step deep

_ESTIMATED_REGISTERS = 128  # of a thread, to estimate how many blocks a card holds


def _unrolled_work(row: Program) -> int:
    """Return the elements that a row's code unrolls. Raise `NotFusable` if they are too many."""
    statement_sizes = [assign.work for assign in program.assignments(row.block)]
    buffer_sizes = [buffer.size for buffer in program.writes(row.block) if buffer.kind == "local"]
    work = sum(size for size in statement_sizes if size != 1)
    limits = [(work, _MAX_ROW_WORK), (sum(state.size for state in row.states), MAX_STATE)]
    limits += ((size, MAX_STATEMENT) for size in statement_sizes + buffer_sizes)
    if not all(isinstance(amount, int) and amount <= limit for amount, limit in limits):
        raise NotFusable("a row is too large for a thread, or of no fixed size")
    return typical(work)


class ThreadSchedule(RowSchedule):
    """Gives each row to one thread or, in a subclass, to several `lanes`."""

    scope = "thread"
    threads = 64  # Small blocks spread a few rows over many multiprocessors.
    lanes = 1
    lane_reductions: Set[Buffer] = frozenset()
    """The targets of the reductions of which each lane has only a part."""

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        schedule_input.require_single_function()
        self.take_rows(*self.split())
        self.tiles = TimeTiles(self.rows, self.row, self.threads, wanted=self.takes_tiles)
        self.shared_bytes = self.tiles.shared_bytes
        self._work = _unrolled_work(self.row)
        self._plan(self.tiles.row)
        self.geometry = ThreadGeometry(
            self.unit_count, self.lanes, self.threads, checks=self.size_checks()
        )

    def _plan(self, row: Program) -> None:
        self.row = row
        self.group = ThreadGroup(self.card, 1, row.block, external=self.tiles.buffers)
        self.group.context = replace(
            self.group.context, lanes=self.lanes, lane_reductions=self.lane_reductions
        )
        ahead_limit = 0 if self.tiles.moves else _AHEAD_REGISTERS
        self.hoister = self.make_hoister(1, _KEPT_REGISTERS, 0, ahead_limit)
        self.arrange(self._work, _QUEUE_REGISTERS)

    def with_row(self, row: Program) -> "ThreadSchedule":
        """Return a schedule in which the same threads run other code for each row."""
        other = copy(self)
        other._plan(row)
        return other

    def split(self) -> tuple[Axes, Program]:
        """Return the axes that pick a row, and the program that one thread runs for it."""
        return rows.split(self.schedule_input.program, leading_only=False)

    @property
    def takes_tiles(self) -> bool:
        """Whether inputs and outputs may go through `TimeTiles`."""
        return self.lanes == 1 and not self.steps_are_units

    def cycles(self, values: Values) -> float:
        steps = MANY_STEPS if self.steps_are_units else 1
        return self.cycles_of(value(self.row_count, values) * self.lanes * steps, values) / steps

    def cycles_of(self, threads: int, values: Values) -> float:
        """Return the cycles in which so many threads take one step each."""
        step_cost = self.step_cost(values)
        # The waits of unrolled steps overlap, and `Schedule.seconds` prices the bytes.
        step_cost = replace(step_cost, waits=step_cost.waits / self.depth, nbytes=0)
        resident = cards.resident_blocks(
            self.card, self.threads, self.shared_bytes, _ESTIMATED_REGISTERS
        )
        blocks = ceil_div(threads, self.threads)
        return cost.cycles(step_cost, self.threads, blocks, resident, self.card)

    def write(self) -> tuple[Code, list[Parameter]]:
        lanes = self.lanes
        cooperating_lanes = WARP if self.tiles.moves else lanes
        code = new_code(self.row, f"lanes_must_stop<{cooperating_lanes}>(stop)")
        self.declare(code)
        # The lanes of all rows are numbered together. A block has `each` of them, up to `end`.
        code.define("rows", self.unit_count)
        code.define("end", f"least(rows * {integer(lanes)}, each * (blockIdx.x + 1LL))")
        if cooperating_lanes > 1:  # Whole warps run, in which spare lanes repeat the last row.
            start, row = "thread / 32 * 32", f"least((lead + thread % 32) / {lanes}, rows - 1)"
        else:
            start, row = "thread", "lead"
        head = f"for (i64 lead = each * blockIdx.x + {start}; lead < end; lead += {self.threads})"
        with code.braces(head):
            code.define("row", row)
            code.unravel(self.units, "row")
            self.write_unit(code, (), "row == 0")
        return code, numbers(["each"])

    def declare(self, code: Code) -> None:
        """Write what a thread needs before its first row."""
        self.group.declare(code)
        self.tiles.declare(code)
        code.define("lane", f"thread % {self.lanes}")
        self.hoister.declare(code, "")
        self.load_common_weights(code)

    def write_steps(self, steps: StepLoop) -> None:
        if self.tiles.moves:
            self.tiles.run(steps)
        else:
            super().write_steps(steps)

    def describe(self) -> Iterator[str]:
        yield from super().describe()
        for move in self.tiles.moves:
            yield f"in tiles of 32 steps: {move.access}"
