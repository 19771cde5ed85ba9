"""The block schedules: a block keeps a row's state in shared memory, and its weights on chip.

For a recurrent cell, a block runs

    <load w into registers, and the rest of it into shared memory>
    for each row of this block:
      for each step t:
        for j: a[j] = add over k: h[k] * w[k, j]     # The threads share j and k.
        __syncthreads()
        for j: h[j] = tanh(a[j] + x[t, row, j])      # x[t, row] was loaded some steps ago.
        __syncthreads()

Weights that do not fit are read from global memory in each step.
"""

from dataclasses import replace

from .... import symbolic as sym
from ...analysis.dependence import defined_once, split_invariant
from ...cxx import integer, strip_parens
from ...ir import program
from ...ir.program import Assign, Axes, NotFusable, Program
from ...ir.shapes import Values, typical, value
from ...kernel import Parameter, Role
from ...passes import rows
from ...passes.simplify import inline_slices
from ...passes.tiling import group_rows
from .. import cards, cost
from ..actions import Actions, emit_all
from ..code import Code
from ..geometry import BlockGeometry, SizeCheck
from ..group import BLOCK_BARRIER, RESERVED_BYTES, ThreadGroup
from ..rows import MANY_STEPS, RowSchedule
from ..schedule import ScheduleInput
from ..sizes import WARP, ceil_power_of_two, static_bound, volume
from ..steps import is_stateless, new_code
from ..tensor_cores import ROWS, suits_tensor_cores

_MAX_THREADS = 256  # the most at which each thread can have all 255 registers
_TERMS_PER_THREAD = 32  # of a reduction, for which a block gets one more thread
_BUFFER_SHARE = 3 / 4  # of shared memory, so that some is always left for weights

# This is how a thread's registers are spent.
_KEPT_REGISTERS = 144  # for weights
_LOAD_REGISTERS = 48  # for the loads that a phase has in flight
_AHEAD_REGISTERS = 16  # for the inputs of one step, if they are to be loaded ahead at all
_QUEUE_REGISTERS = 8  # for a queue of inputs that is more than one step deep
_OTHER_REGISTERS = 64  # for all but weights, to estimate how many blocks a card holds

_STEP_OVERHEAD = 64  # operations, that a step's code has for its barriers and indices
_BLOCKS = sym.symbol("blocks")


def _block_size(body: list[Assign]) -> int:
    """Return the number of threads that the widest statement of a step can keep busy."""
    widths = (sym.maximum(volume(x.axes), x.work // _TERMS_PER_THREAD) for x in body)
    widest = max((static_bound(width) or _MAX_THREADS for width in widths), default=1)
    return min(max(ceil_power_of_two(widest), WARP), _MAX_THREADS)


class BlockSchedule(RowSchedule):
    """Gives each row to one block."""

    scope = "block"

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        schedule_input.require_single_function()
        self.take_rows(*self.split())
        body = program.assignments(self.row.loop.body)
        if not (self.rows or self.steps_are_units or all(static_bound(x.work) for x in body)):
            raise NotFusable("it has no rows, and is of no fixed size")
        self._suits_tensor_cores = any(suits_tensor_cores(x, self.card.arch) for x in body)
        self.threads = _block_size(body)

        shared_limit = self.card.shared_bytes - RESERVED_BYTES
        self.group = ThreadGroup(
            self.card,
            self.threads,
            self.row.block,
            int(shared_limit * _BUFFER_SHARE),
            load_registers=_LOAD_REGISTERS,
        )
        self._setup = self._split_off_setup()
        weight_limit = max(shared_limit - self.group.max_shared_bytes, 1)
        self.hoister = self.make_hoister(
            self.threads, _KEPT_REGISTERS, weight_limit, _AHEAD_REGISTERS
        )
        step_work = typical(sum(assign.work for assign in body)) // self.threads
        self.arrange(step_work + _STEP_OVERHEAD, _QUEUE_REGISTERS)

        self.shared_bytes = self.group.shared_bytes + self.hoister.shared_bytes
        self._registers = _KEPT_REGISTERS - self.hoister.free_registers + _OTHER_REGISTERS
        self.geometry = BlockGeometry(
            self.unit_count,
            self.group.scratch_bytes,
            schedule_input.multiprocessors,
            checks=self.size_checks(),
        )

    def split(self) -> tuple[Axes, Program]:
        """Return the axes that pick a row, and the program that a block runs for it."""
        return rows.split(inline_slices(self.schedule_input.program), leading_only=True)

    def _split_off_setup(self) -> Actions:
        """Take what is the same for all rows out of the code before the loop, and plan it."""
        row = self.row
        movable = defined_once(row.block) - set(row.states)
        changing = program.writes(row.loop.body)
        setup, before = split_invariant(row.before, movable, changing, self.row_symbols)
        self.row = replace(row, before=before)
        return self.group.arrange(setup)

    @property
    def holds_weights(self) -> bool:
        """Whether all weights stay on chip."""
        return not self.hoister.overflows

    def cycles(self, values: Values) -> float:
        steps = MANY_STEPS if self.steps_are_units else 1
        resident = cards.resident_blocks(
            self.card, self.threads, self.shared_bytes, self._registers
        )
        tasks = value(self.row_count, values) * steps
        return cost.cycles(self.step_cost(values), self.threads, tasks, resident, self.card) / steps

    def size_checks(self) -> tuple[SizeCheck, ...]:
        return super().size_checks() + self.tensor_core_checks()

    def tensor_core_checks(self) -> tuple[SizeCheck, ...]:
        """Return the checks that choose between this schedule and `EightRowSchedule`."""
        if not (self._suits_tensor_cores and self.rows):
            return ()
        refusal = f"tensor cores take its products {ROWS} rows at a time"
        return (SizeCheck(self.rows[-1].extent, refusal, high=ROWS - 1),)

    def write(self) -> tuple[Code, list[Parameter]]:
        code, parameters = new_code(self.row, "block_must_stop(stop)"), []
        scratch_bytes = self.group.scratch_bytes
        if scratch_bytes != 0:
            parameters.append(Parameter("pitch", Role.NUMBER, scratch_bytes))
            parameters.append(Parameter("rooms", Role.WORK, scratch_bytes * _BLOCKS))
            code.line("char* const room = rooms + blockIdx.x * pitch;")
        self.group.declare(code)
        self.hoister.declare(code, f"shared + {self.group.shared_bytes}")
        self.load_common_weights(code)
        if self._setup:
            emit_all(code, (*self._setup, BLOCK_BARRIER))
        count = strip_parens(integer(self.unit_count))
        with code.braces(f"for (i64 row = blockIdx.x; row < {count}; row += gridDim.x)"):
            self.define_row(code)
            self.write_unit(code, (BLOCK_BARRIER,), "thread == 0", "row == 0")
        return code, parameters

    def define_row(self, code: Code) -> None:
        """Declare the symbols that differ from row to row."""
        code.unravel(self.units, "row")


class EightRowSchedule(BlockSchedule):
    """Gives a block 8 rows at once, so that products of 16-bit floats can use tensor cores.

    The last group may have fewer. `last_row` is the place of a group's last row within the group.
    """

    _LAST_ROW = sym.symbol("last_row", 0, ROWS - 1)

    def split(self) -> tuple[Axes, Program]:
        axes, row = super().split()
        body = program.assignments(row.loop.body)
        if (
            not axes
            or is_stateless(row)
            or not any(suits_tensor_cores(assign, self.card.arch) for assign in body)
        ):
            raise NotFusable("it has no product for tensor cores")
        self._grouped_extent = axes[-1].extent
        groups, widener = group_rows(row, axes[-1], size=ROWS, count=self._LAST_ROW + 1)
        return (*axes[:-1], groups), widener.widen_program(row)

    @property
    def row_symbols(self) -> set[sym.Symbol]:
        return super().row_symbols | self._LAST_ROW.symbols

    def tensor_core_checks(self) -> tuple[SizeCheck, ...]:
        return (SizeCheck(self._grouped_extent, f"it has fewer than {ROWS} rows", low=ROWS),)

    def step_cost(self, values: Values) -> cost.Cost:
        return super().step_cost({**values, str(self._LAST_ROW): ROWS - 1})

    def define_row(self, code: Code) -> None:
        super().define_row(code)
        count = sym.minimum(self._grouped_extent - ROWS * self.rows[-1].value, ROWS)
        # The remainder changes nothing, but tells the compiler the bound.
        code.define(self._LAST_ROW, f"u32({integer(count - 1)}) % {ROWS}")

    @property
    def owner(self) -> str:
        return f"a block, {ROWS} at a time,"
