"""What the schedules share in which independent rows each run all their steps."""

from collections.abc import Iterator

from ... import symbolic as sym
from ..ir import program
from ..ir.expr import TRUE, Expr
from ..ir.program import Axes, Axis, Block, Loop, Program
from ..ir.shapes import FIRST, LAST, Values
from ..ir.verify import verify_fragment
from . import barriers
from .barriers import Barrier
from .code import Code
from .cost import Cost
from .geometry import SizeCheck
from .group import ThreadGroup
from .hoisting import LoadHoister
from .schedule import Schedule
from .steps import StepLoop, is_stateless

MANY_STEPS = 1024
"""Estimates take a run to be this long, so that no length calls for another kernel."""
_LONGEST_CODE = 1024  # operations, of the unrolled steps
_STEP = Axis.named("step", LAST - FIRST)


def runs_along_time(load: Expr, row: Program) -> bool:
    """Whether consecutive steps touch neighbouring elements."""
    assert load.buffer is not None
    at = [i for i, size in zip(load.args, load.buffer.shape, strict=True) if size != 1]
    return bool(at) and row.loop.counter.symbol in at[-1].symbols


def length_of(block: Block) -> int:
    """Of its text, in operations."""
    return 1 + sum(assign.value.operations + 1 for assign in program.assignments(block))


class RowSchedule(Schedule):
    """`row` is the program of one row. With no state, each step is a row too."""

    group: ThreadGroup
    hoister: LoadHoister
    depth: int
    """How many steps ahead the inputs are loaded."""
    unrolled: bool

    def take_rows(self, rows: Axes, row: Program) -> None:
        self.rows, self.row, self.steps_are_rows = rows, row, is_stateless(row)
        self.units = rows
        if self.steps_are_rows:  # They go in the order in which the output lies.
            stores = (a.target[a.at] for a in program.assignments(row.block))
            inner = any(runs_along_time(x, row) for x in stores if x.buffer in row.outputs)
            self.units = (*rows, _STEP) if inner else (_STEP, *rows)

    @property
    def row_symbols(self) -> set[sym.Symbol]:
        return {axis.symbol for axis in self.rows}

    @property
    def uses_tensor_cores(self) -> bool:
        return self.group.uses_tensor_cores

    def make_hoister(
        self, threads: int, registers: int, shared_bytes: int, ahead: int
    ) -> LoadHoister:
        loop = self.row.loop
        varying = {x.counter.symbol for x in program.walk((loop,)) if isinstance(x, Loop)}
        if self.steps_are_rows:
            varying, ahead = varying | self.row_symbols, 0
        return LoadHoister(
            threads, set(), varying, registers, shared_bytes, loop.counter.symbol, ahead
        )

    def arrange(self, length: int, registers: int) -> None:
        """`length` is that of a step's code, and loads ahead may take so many `registers`."""
        row, group = self.row, self.group
        # Each schedule of rows has made its last change to the program by now.
        lane = Axis.named("lane", group.context.lanes)
        verify_fragment(row.block, (axis.symbol for axis in (*self.rows, lane)))
        self.before, self.after = group.arrange(row.before), group.arrange(row.after)
        self.body = group.arrange(row.loop.body, self.hoister, not self.steps_are_rows)
        copies = _LONGEST_CODE // (length + length_of(row.loop.body))
        self.depth = max(min(16, registers // max(self.hoister.step_registers, 1), copies // 2), 1)
        self.unrolled = copies >= 2

    def step_cost(self, values: Values) -> Cost:
        values = {**values, **{axis.symbol.name: 0 for axis in self.units}}
        return barriers.total_cost(self.before * self.steps_are_rows + self.body, values)

    def size_checks(self) -> tuple[SizeCheck, ...]:
        if not self._has_common_results():
            return ()
        refusal = "it has no row to work out what all rows have in common"
        return (SizeCheck(self.row_count, refusal, low=1),)

    def _has_common_results(self) -> bool:
        """Whether a run without rows has anything to tell."""
        assigns, loop = program.assignments(self.row.block), self.row.loop
        told = (a.target[a.at] for a in assigns if a.target.kind != "local")
        return loop.go != TRUE or any(not x.symbols >= {a.symbol for a in self.rows} for x in told)

    @property
    def row_count(self) -> sym.Int:
        return sym.product(program.extents(self.rows))

    @property
    def unit_count(self) -> sym.Int:
        return sym.product(program.extents(self.units))

    def keep(self, code: Code, by_row: bool) -> None:
        """Loads the weights that differ from row to row, or else those that do not."""
        rows, every = self.row_symbols, self.hoister.kept.values()
        self.hoister.keep(code, [x for x in every if rows.isdisjoint(x.symbols) != by_row])

    def write_row(self, code: Code, wait: barriers.Actions, *leader: str) -> None:
        """`wait` parts the code before, inside and after the loop."""
        first = "first + step" if self.steps_are_rows else "first"
        steps = StepLoop(code, self.row.loop, self.body, first)
        steps.begin()
        barriers.emit(code, self.before + wait * bool(self.before))
        self.keep(code, by_row=True)
        if self.steps_are_rows:
            steps.step()
        else:
            self.write_steps(steps)
        steps.end(*leader)
        barriers.emit(code, wait + self.after + wait * bool(self.after))

    def write_steps(self, steps: StepLoop) -> None:
        steps.run_ahead(self.hoister, self.depth, self.unrolled)

    def describe(self) -> Iterator[str]:
        rows = " x ".join(str(axis.extent) for axis in self.units)
        owner = f"{self.owner} for each of {rows} rows" if rows else self.owner
        yield f"{owner}; blocks of {self.threads} threads"
        yield from self.group.describe()
        yield from self.hoister.describe(self.depth)
        count = sum(isinstance(found, Barrier) for found in barriers.flatten(self.body))
        yield f"in a step: {count} block barriers"

    @property
    def owner(self) -> str:
        return f"a {self.scope}"
