"""The base of the schedules in which each row runs all its steps without waiting for another.

    <load the weights that all rows share>
    for each row of this thread, these lanes or this block:
      <the code before the loop>
      <load the weights of this row>
      for each step: <the loop's body>
      <the code after the loop>

A loop with no state needs no order among its steps. Each step of each row is then a *unit* of work
by itself. In any other loop a unit is a row.
"""

from collections.abc import Iterator

from ... import symbolic as sym
from ..ir import program
from ..ir.expr import TRUE, Expr
from ..ir.program import Axes, Axis, Block, Loop, Program
from ..ir.shapes import FIRST, LAST, Values
from ..ir.verify import verify_fragment
from .actions import Actions, Barrier, emit_all, flatten, total_cost
from .code import Code
from .cost import Cost
from .geometry import SizeCheck
from .group import ThreadGroup
from .hoisting import LoadHoister, fill_kept
from .schedule import Schedule
from .sizes import volume
from .steps import StepLoop, is_stateless

MANY_STEPS = 1024
"""Estimates take a run to be this long, so that no length calls for another kernel."""
_MAX_UNROLLED_CODE = 1024  # operations, so that the unrolled steps fit the instruction cache
_MAX_DEPTH = 16  # steps that loads are made ahead, which hides memory behind the shortest of steps
_STEP = Axis.named("step", LAST - FIRST)


def runs_along_time(access: Expr, row: Program) -> bool:
    """Return whether the step picks an access's innermost dimension of more than one element."""
    assert access.buffer is not None
    at = [index for index, size in zip(access.args, access.buffer.shape, strict=True) if size != 1]
    return bool(at) and row.loop.counter.symbol in at[-1].symbols


def _text_length(block: Block) -> int:
    """Return the length of some statements as they are written, in operations."""
    return 1 + sum(assign.value.operations + 1 for assign in program.assignments(block))


class RowSchedule(Schedule):
    """A subclass calls `take_rows`, sets `group` and `hoister`, and then calls `arrange`."""

    rows: Axes
    """The axes whose values pick a row."""
    row: Program
    """The program of one row."""
    steps_are_units: bool
    units: Axes
    """The axes whose values pick a unit of work."""
    group: ThreadGroup
    hoister: LoadHoister
    depth: int
    """How many steps ahead the inputs are loaded."""
    unrolled: bool
    """Whether a step is short enough for several to be unrolled."""

    def take_rows(self, rows: Axes, row: Program) -> None:
        self.rows, self.row, self.steps_are_units = rows, row, is_stateless(row)
        self.units = rows
        if self.steps_are_units:  # They go in the order in which the output lies in memory.
            stores = (assign.target[assign.at] for assign in program.assignments(row.block))
            time_is_inner = any(runs_along_time(x, row) for x in stores if x.buffer in row.outputs)
            self.units = (*rows, _STEP) if time_is_inner else (_STEP, *rows)

    @property
    def row_count(self) -> sym.Int:
        return volume(self.rows)

    @property
    def unit_count(self) -> sym.Int:
        return volume(self.units)

    @property
    def row_symbols(self) -> set[sym.Symbol]:
        """The symbols that differ from row to row."""
        return {axis.symbol for axis in self.rows}

    @property
    def uses_tensor_cores(self) -> bool:
        return self.group.uses_tensor_cores

    def make_hoister(
        self, threads: int, kept_registers: int, shared_limit: int, ahead_limit: int
    ) -> LoadHoister:
        """Return a hoister for the row's loop, with these budgets."""
        loop = self.row.loop
        varying = {x.counter.symbol for x in program.walk((loop,)) if isinstance(x, Loop)}
        if self.steps_are_units:  # A unit is one step, so nothing is gained within it.
            varying |= self.row_symbols
            ahead_limit = 0
        return LoadHoister(
            threads, set(), varying, kept_registers, shared_limit, loop.counter.symbol, ahead_limit
        )

    def arrange(self, step_work: int, queue_registers: int) -> None:
        """Plan the row's actions, and how far ahead it loads.

        `step_work` is the number of elements that a thread computes in a step. One queue of loads
        ahead may fill `queue_registers`.
        """
        row, group = self.row, self.group
        # Each schedule of rows has made its last change to the program by now.
        lane = Axis.named("lane", group.context.lanes)
        verify_fragment(row.block, (axis.symbol for axis in (*self.rows, lane)))
        self.before, self.after = group.arrange(row.before), group.arrange(row.after)
        self.body = group.arrange(row.loop.body, self.hoister, repeated=not self.steps_are_units)

        # The unrolled loop has a copy of the step for each entry of both queues.
        depth_by_code = _MAX_UNROLLED_CODE // (step_work + _text_length(row.loop.body)) // 2
        depth_by_registers = queue_registers // max(self.hoister.ahead_registers, 1)
        self.depth = max(min(_MAX_DEPTH, depth_by_registers, depth_by_code), 1)
        self.unrolled = depth_by_code >= 1

    def step_cost(self, values: Values) -> Cost:
        """Return what one step of one row asks of each of its threads."""
        first_unit = {**values, **{axis.symbol.name: 0 for axis in self.units}}
        actions = self.before + self.body if self.steps_are_units else self.body
        return total_cost(actions, first_unit)

    def size_checks(self) -> tuple[SizeCheck, ...]:
        """Return the checks that a run's sizes must pass."""
        if not self._has_common_results():
            return ()
        refusal = "it has no row to work out what all rows have in common"
        return (SizeCheck(self.row_count, refusal, low=1),)

    def _has_common_results(self) -> bool:
        """Return whether the loop has results that exist even if it has no rows."""
        if self.row.loop.go != TRUE:
            return True
        row_symbols = {axis.symbol for axis in self.rows}
        return any(
            not row_symbols <= assign.target[assign.at].symbols
            for assign in program.assignments(self.row.block)
            if assign.target.kind != "local"
        )

    def load_common_weights(self, code: Code) -> None:
        """Bring those weights on chip that are the same for all rows."""
        symbols, loads = self.row_symbols, self.hoister.kept.values()
        fill_kept(code, (load for load in loads if symbols.isdisjoint(load.symbols)))

    def load_row_weights(self, code: Code) -> None:
        """Bring those weights on chip that differ from row to row."""
        symbols, loads = self.row_symbols, self.hoister.kept.values()
        fill_kept(code, (load for load in loads if not symbols.isdisjoint(load.symbols)))

    def write_unit(self, code: Code, barrier: Actions, *is_reporter: str) -> None:
        """Write the code of one unit of work.

        `barrier` separates the code before, inside and after the loop, and is empty if the threads
        share no memory. The tests in `is_reporter` pick who tells the host where the loop stopped.
        """
        first = "first + step" if self.steps_are_units else "first"
        steps = StepLoop(code, self.row.loop, self.body, first)
        steps.begin()
        if self.before:
            emit_all(code, self.before + barrier)
        self.load_row_weights(code)
        if self.steps_are_units:
            steps.step()
        else:
            self.write_steps(steps)
        steps.end(*is_reporter)
        emit_all(code, barrier)
        if self.after:
            emit_all(code, self.after + barrier)

    def write_steps(self, steps: StepLoop) -> None:
        """Write the loop over a row's steps."""
        if self.hoister.ahead:
            steps.run_ahead(self.hoister.ahead.values(), self.depth, self.unrolled)
        else:
            steps.run()

    def describe(self) -> Iterator[str]:
        rows = " x ".join(str(axis.extent) for axis in self.units)
        owner = f"{self.owner} for each of {rows} rows" if rows else self.owner
        yield f"{owner}; blocks of {self.threads} threads"
        yield from self.group.describe()
        yield from self.hoister.describe(self.depth)
        barriers = [action for action in flatten(self.body) if isinstance(action, Barrier)]
        yield f"in a step: {len(barriers)} block barriers"

    @property
    def owner(self) -> str:
        """Who runs a row, in words."""
        return f"a {self.scope}"
