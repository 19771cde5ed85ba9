"""Each block keeps a row in shared memory, and the weights there and in registers if they fit."""

from dataclasses import replace

from .... import symbolic as sym
from ...analysis.dependence import defined_once, split_invariant
from ...cxx import integer, strip_parens
from ...ir import program
from ...ir.program import Axes, NotFusable, Program
from ...ir.shapes import Values, typical, value
from ...kernel import Parameter, Role
from ...passes import rows
from ...passes.simplify import inline_slices
from ...passes.tiling import group_rows
from .. import barriers, cards, cost
from ..code import Code, ceil_power_of_two, static_bound
from ..geometry import BlockGeometry, SizeCheck
from ..group import BLOCK_BARRIER, RESERVED_BYTES, ThreadGroup
from ..reduction import ROWS, suits_tensor_cores
from ..rows import MANY_STEPS, RowSchedule
from ..schedule import ScheduleInput
from ..steps import is_stateless, new_code

_WIDEST = 256
_KEPT_REGISTERS = 144
_BLOCKS = sym.symbol("blocks")


class BlockSchedule(RowSchedule):
    scope = "block"

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        schedule_input.require_short()
        self.take_rows(*self.split())
        row, body = self.row, program.assignments(self.row.loop.body)
        if not (self.rows or self.steps_are_rows or all(static_bound(a.work) for a in body)):
            raise NotFusable("it has no rows, and is of no fixed size")
        self._on_tensor_cores = any(suits_tensor_cores(a, self.card.arch) for a in body)
        sizes = (sym.maximum(sym.product(program.extents(a.axes)), a.work // 32) for a in body)
        wanted = max((static_bound(size) or _WIDEST for size in sizes), default=1)
        self.threads = min(max(ceil_power_of_two(wanted), 32), _WIDEST)
        limit = self.card.shared_bytes - RESERVED_BYTES
        self.group = ThreadGroup(self.card, self.threads, row.block, limit * 3 // 4, budget=48)
        single, varying = defined_once(row.block) - set(row.states), self.row_symbols
        setup, before = split_invariant(row.before, single, program.writes(row.loop.body), varying)
        self._setup, self.row = self.group.arrange(setup), replace(row, before=before)
        free = max(limit - self.group.max_shared_bytes, 1)
        self.hoister = self.make_hoister(self.threads, _KEPT_REGISTERS, free, 16)
        self.arrange(typical(sum(a.work for a in body)) // self.threads + 64, 8)
        self.shared_bytes = self.group.shared_bytes + self.hoister.used_bytes
        self._registers = _KEPT_REGISTERS - self.hoister.registers + 64
        self.geometry = BlockGeometry(
            self.unit_count,
            self.group.scratch_bytes,
            schedule_input.multiprocessors,
            checks=self.size_checks(),
        )

    def split(self) -> tuple[Axes, Program]:
        return rows.split(inline_slices(self.schedule_input.program), leading_only=True)

    @property
    def holds_weights(self) -> bool:
        return not self.hoister.overflows

    def cycles(self, values: Values) -> float:
        steps = MANY_STEPS if self.steps_are_rows else 1
        at_once = cards.resident_blocks(self.card, self.threads, self.shared_bytes, self._registers)
        tasks, task_cost = value(self.row_count, values) * steps, self.step_cost(values)
        return cost.cycles(task_cost, self.threads, tasks, at_once, self.card) / steps

    def size_checks(self) -> tuple[SizeCheck, ...]:
        checks = super().size_checks()
        if self._on_tensor_cores and self.rows:
            refusal = f"tensor cores take its products {ROWS} rows at a time"
            checks += (SizeCheck(self.rows[-1].extent, refusal, high=ROWS - 1),)
        return checks

    def write(self) -> tuple[Code, list[Parameter]]:
        code, own, wait = new_code(self.row, "block_must_stop(stop)"), [], (BLOCK_BARRIER,)
        if (nbytes := self.group.scratch_bytes) != 0:
            own = [
                Parameter("pitch", Role.NUMBER, nbytes),
                Parameter("rooms", Role.WORK, nbytes * _BLOCKS),
            ]
            code.line("char* const room = rooms + blockIdx.x * pitch;")
        self.group.declare(code)
        self.hoister.declare(code, f"shared + {self.group.shared_bytes}")
        self.keep(code, by_row=False)
        barriers.emit(code, self._setup + wait * bool(self._setup))
        count = strip_parens(integer(sym.product(program.extents(self.units))))
        with code.braces(f"for (i64 row = blockIdx.x; row < {count}; row += gridDim.x)"):
            code.unravel(self.units, "row")
            self.name_rows(code)
            self.write_row(code, wait, "thread == 0", "row == 0")
        return code, own

    def name_rows(self, code: Code) -> None:
        """Declares what else a row's code needs."""


class EightRowSchedule(BlockSchedule):
    """A block takes 8 rows at once, so that products of 16-bit floats can use tensor cores."""

    def split(self) -> tuple[Axes, Program]:
        axes, row = super().split()
        body = program.assignments(row.loop.body)
        if (
            not axes
            or is_stateless(row)
            or not any(suits_tensor_cores(a, self.card.arch) for a in body)
        ):
            raise NotFusable("it has no product for tensor cores")
        self._all, self._some = axes[-1].extent, sym.symbol("last_row", 0, ROWS - 1)
        groups, widener = group_rows(row, axes[-1], ROWS, self._some + 1)
        return (*axes[:-1], groups), widener.widen_program(row)

    @property
    def row_symbols(self) -> set[sym.Symbol]:
        return super().row_symbols | self._some.symbols

    def size_checks(self) -> tuple[SizeCheck, ...]:
        return (SizeCheck(self._all, f"it has fewer than {ROWS} rows", low=ROWS),)

    def step_cost(self, values: Values) -> cost.Cost:
        return super().step_cost({**values, "last_row": ROWS - 1})

    def name_rows(self, code: Code) -> None:
        rows = sym.minimum(self._all - ROWS * self.rows[-1].value, ROWS)
        code.define("last_row", f"u32({integer(rows - 1)}) % {ROWS}")

    @property
    def owner(self) -> str:
        return f"a block, {ROWS} at a time,"
