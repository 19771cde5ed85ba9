"""Each thread keeps a small row of fixed size in registers, and never waits for another."""

from collections.abc import Iterator, Set
from copy import copy
from dataclasses import replace

from .... import symbolic as sym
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
from ..steps import StepLoop, new_code
from ..time_tiles import TimeTiles

# What one thread may take on, unrolled: the work of a statement, of a step, and values of state.
STATEMENT, _STEP, STATE = 64, 1024, 48


def unrolled_work(row: Program) -> int:
    """Raises `NotFusable` if a thread cannot hold the row."""
    assigns = program.assignments(row.block)
    work = sum(assign.work for assign in assigns if assign.work != 1)
    sizes = [assign.work for assign in assigns]
    sizes += (buffer.size for buffer in program.writes(row.block) if buffer.kind == "local")
    limits = [(work, _STEP), (sum(x.size for x in row.states), STATE)]
    limits += ((size, STATEMENT) for size in sizes)
    if not all(isinstance(amount, int) and amount <= limit for amount, limit in limits):
        raise NotFusable("a row is too large for a thread, or of no fixed size")
    return typical(work)


class ThreadSchedule(RowSchedule):
    scope, threads, lanes = "thread", 64, 1
    partial: Set[Buffer] = frozenset()

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        schedule_input.require_short()
        self.take_rows(*self.split())
        self.tiles = TimeTiles(self.rows, self.row, self.threads, wanted=self.takes_tiles)
        self._work, self.shared_bytes = unrolled_work(self.row), self.tiles.shared_bytes
        self._plan(self.tiles.row)
        self.geometry = ThreadGeometry(
            self.unit_count, self.lanes, self.threads, checks=self.size_checks()
        )

    def _plan(self, row: Program) -> None:
        self.row, self.group = row, ThreadGroup(self.card, 1, row.block, given=self.tiles.buffers)
        self.group.context = replace(self.group.context, lanes=self.lanes, partial=self.partial)
        self.hoister = self.make_hoister(1, STATEMENT, 0, 0 if self.tiles.moves else STATEMENT)
        self.arrange(self._work, 32)

    def running(self, row: Program) -> "ThreadSchedule":
        """The same threads, with other code for a row."""
        other = copy(self)
        other._plan(row)
        return other

    def split(self) -> tuple[Axes, Program]:
        return rows.split(self.schedule_input.program, leading_only=False)

    @property
    def takes_tiles(self) -> bool:
        return self.lanes == 1 and not self.steps_are_rows

    def cycles(self, values: Values) -> float:
        steps = MANY_STEPS if self.steps_are_rows else 1
        return self.cycles_of(value(self.row_count, values) * self.lanes * steps, values) / steps

    def cycles_of(self, threads: int, values: Values) -> float:
        """For so many threads to take a step."""
        task_cost = self.step_cost(values)
        at_once = cards.resident_blocks(self.card, self.threads, self.shared_bytes, 128)
        task_cost = replace(task_cost, waits=task_cost.waits / self.depth, nbytes=0)
        return cost.cycles(task_cost, self.threads, -(-threads // self.threads), at_once, self.card)

    def write(self) -> tuple[Code, list[Parameter]]:
        together = 32 if self.tiles.moves else self.lanes
        code, lanes = new_code(self.row, f"lanes_must_stop<{together}>(stop)"), self.lanes
        self.declare(code)
        code.define("rows", sym.product(program.extents(self.units)))
        code.define("end", f"least(rows * {integer(lanes)}, each * (blockIdx.x + 1LL))")
        whole_warps = lanes > 1 or self.tiles.moves
        own = "thread / 32 * 32" if whole_warps else "thread"
        with code.braces(
            f"for (i64 lead = each * blockIdx.x + {own}; lead < end; lead += {self.threads})"
        ):
            # Spare lanes repeat the last row.
            code.define(
                "row", f"least((lead + thread % 32) / {lanes}, rows - 1)" if whole_warps else "lead"
            )
            code.unravel(self.units, "row")
            self.write_row(code, (), "row == 0")
        return code, numbers(["each"])

    def declare(self, code: Code) -> None:
        self.group.declare(code)
        self.tiles.declare(code)
        code.define("lane", f"thread % {self.lanes}")
        self.hoister.declare(code, "")
        self.keep(code, by_row=False)

    def write_steps(self, steps: StepLoop) -> None:
        return self.tiles.run(steps) if self.tiles.moves else super().write_steps(steps)

    def describe(self) -> Iterator[str]:
        yield from super().describe()
        yield from (f"in tiles of 32 steps: {far}" for far, _ in self.tiles.moves)
