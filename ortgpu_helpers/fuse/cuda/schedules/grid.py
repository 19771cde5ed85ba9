"""The grid schedules: all blocks work on each step together, stage by stage. Any program fits.

For a decoder that picks its next token, every block runs

    for each step t:
      stage0(...);  grid_barrier();     // its slice of the recurrent cell
      stage1(...);  grid_barrier();     // its slice of the logits, and the largest of those
      stage2(...);                      // the largest of all slices, which is the token

Values pass between stages through scratch. If all weights fit in the shared memory of all blocks
together, each block keeps its slice there. Otherwise they are read from where they lie.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from .... import symbolic as sym
from ...analysis.dependence import Invariance, defined_once
from ...analysis.work import has_metered_loop
from ...cxx import TYPES
from ...ir import program
from ...ir.expr import Buffer
from ...ir.program import Assign, Axes, Program
from ...ir.shapes import Values, capacity_bytes
from ...kernel import Parameter, Role
from ...passes.double_buffer import double_buffer
from .. import barriers, preparation
from ..actions import Action, Actions, Barrier, emit_all, flatten, to_actions, total_cost
from ..cards import architecture
from ..code import Code
from ..cost import COST_PARAMS
from ..division import Divider
from ..geometry import GridGeometry
from ..group import RESERVED_BYTES
from ..routine import THREADS, Routine, StageOptions
from ..schedule import STATUS_PARAMETER, Schedule, ScheduleInput
from ..scratch import plan_scratch
from ..sizes import ceil_div, ceil_power_of_two
from ..stage_call import StageCall, stage_signature
from ..stages import StagePlanner
from ..steps import StepLoop, new_code

_SLICE_BYTES = 64 << 10
"""The weights that one block aims to keep. More blocks with less would only wait for each other."""
_TASK_BYTES = 64 << 10
"""The shared memory for a task's private buffers."""
_SHARED_DIVISOR = 3
"""On a card with little shared memory, each of the two above is cut to a third of it."""
_LOAD_REGISTERS = 96  # for loads in flight, shared among the blocks of one multiprocessor
_MAX_INLINED = 16  # stages. With more, separate functions compile much faster.
_BLOCKS = sym.symbol("blocks")


class GridSchedule(Schedule):
    """Runs the stages of a program in a cooperative launch, with grid barriers between them."""

    scope = "grid"
    threads = THREADS
    penalty = 1.15
    wide = False

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        loop_program = schedule_input.derived(preparation.with_plain_indices)
        self._barrier = Barrier("grid_barrier(status)", self._barrier_cycles)
        self._shared_limit = limit = self.card.shared_bytes - RESERVED_BYTES
        weight_bytes = preparation.weight_bytes(loop_program)
        # With no weights to keep, a second block on each multiprocessor helps to hide latency.
        self.min_resident = 1 if weight_bytes else 2

        max_slices = architecture(self.card.arch).slices
        slice_bytes = min(_SLICE_BYTES, limit // _SHARED_DIVISOR)
        slices = min(ceil_power_of_two(ceil_div(weight_bytes, slice_bytes)), max_slices)
        weights_may_fit = 0 < weight_bytes <= slices * limit
        if weights_may_fit:
            self._plan(loop_program, slices, keeps_weights=True)
        if not weights_may_fit or self.shared_bytes > limit:
            aligned = preparation.with_aligned_weights(loop_program)
            self._plan(aligned, max_slices, keeps_weights=False)
        self.geometry = self._geometry_on(schedule_input.multiprocessors)
        self._card_geometry = self._geometry_on(self.card.multiprocessors)

    def _plan(self, loop_program: Program, slices: int, keeps_weights: bool) -> None:
        """Plan the stages, their routines, their memory and the barriers between them."""
        self._program, state_swaps = double_buffer(loop_program)
        self._uniform = preparation.uniform_buffers(self._program)
        before, body, after = self._plan_stages(slices, state_swaps)
        self._calls = _stage_calls(before + body + after)
        self._hot_calls = _stage_calls(body or before)
        """The calls that take the time: those of the loop, or those before it if it is empty."""
        self._make_routines(keeps_weights)
        self._place_hot_calls()
        self._plan_scratch(body, before + after, state_swaps)
        self._before = barriers.with_barriers(before, self._barrier)
        self._body = barriers.with_loop_barriers(body, self._barrier, self._swaps)
        self._after = barriers.with_barriers(after, self._barrier)
        self._has_barriers = bool(body + after) or self._barrier in flatten(self._before)

    def _plan_stages(self, slices: int, state_swaps: dict[Buffer, Buffer]) -> list[Actions]:
        """Return the actions before, inside and after the loop, as yet with no barriers."""
        loop_program, uniform = self._program, self._uniform
        divider = Divider(loop_program, self.wide, slices)
        written_once = defined_once(loop_program.block)
        # The next step reads the second buffer of each state.
        all_reads = Counter([*program.reads(loop_program.block), *state_swaps.values()])

        def stage_calls(assigns: list[Assign], _: Axes) -> Iterator[Action]:
            planner = StagePlanner(divider, written_once, uniform)
            for assign in assigns:
                planner.place(assign)
            reads = Counter(program.reads(assigns))
            live_out = {x for x in program.writes(assigns) if all_reads[x] > reads[x]}
            return (StageCall(stage, uniform) for stage in planner.stages(live_out))

        def is_private(buffer: Buffer) -> bool:
            return buffer.kind != "local" or buffer in uniform

        parts = loop_program.before, loop_program.loop.body, loop_program.after
        return [to_actions(part, stage_calls, is_private) for part in parts]

    def _stage_options(self) -> tuple[StageOptions, StageOptions]:
        """Return the options for a stage that does not keep its weights, and for one that does."""
        loop_program, invariance = self._program, Invariance(self._program)
        streaming = StageOptions(
            card=self.card,
            uniform=self._uniform,
            shared_limit=min(self._shared_limit // _SHARED_DIVISOR, _TASK_BYTES),
            load_registers=_LOAD_REGISTERS // self.min_resident,
            is_fuelled=has_metered_loop(loop_program.loop.body),
            counters=invariance.counters,
        )
        invariant = set[Buffer]()
        if loop_program.loop.body:
            invariant = set(program.writes(loop_program.before)) - invariance.changing
        keeping = replace(
            streaming, keeps_weights=True, invariant=invariant, varying=invariance.varying
        )
        return streaming, keeping

    def _make_routines(self, keeps_weights: bool) -> None:
        """Give each call its routine and its arguments. Only hot calls ever keep their weights."""
        streaming, keeping = self._stage_options()
        options = dict.fromkeys(self._calls, streaming)
        if keeps_weights:
            options |= dict.fromkeys(self._hot_calls, keeping)
        alike = defaultdict[Hashable, list[StageCall]](list)
        for call in self._calls:
            signature, call.arguments = stage_signature(call.stage, options[call])
            alike[signature, options[call].keeps_weights].append(call)

        self._routines: list[Routine] = []
        for k, calls in enumerate(alike.values()):
            arguments = [call.arguments for call in calls]
            routine = Routine(f"stage{k}", calls[0].stage, arguments, options[calls[0]])
            self._routines.append(routine)
            for call in calls:
                call.routine = routine
        self._groups = [variant.group for routine in self._routines for variant in routine.variants]

    def _place_hot_calls(self) -> None:
        """Give each hot call its first block, and the place of its weights in shared memory.

        The tasks of all stages share the start of that memory, and the weights come after it.
        """
        self.shared_bytes = max((group.shared_bytes for group in self._groups), default=0)
        next_block = defaultdict[int, int](int)  # by level
        for call in self._hot_calls:
            call.weights_offset = self.shared_bytes
            self.shared_bytes += call.routine.hoister.shared_bytes
            call.first_block = next_block[call.stage.level]
            if call.stage.is_product:
                next_block[call.stage.level] += call.routine.slices

    def _plan_scratch(
        self, body: Actions, outside: Actions, state_swaps: dict[Buffer, Buffer]
    ) -> None:
        """Decide which buffers share memory, and which change places after each step."""
        lasting = {*self._program.states, *state_swaps.values()}
        self._owners, double_buffers = plan_scratch(body, outside, lasting)
        self._swaps = state_swaps | double_buffers
        self._swaps |= {second: first for first, second in self._swaps.items()}
        for call in self._calls:  # Barriers must guard memory, under whatever name it is used.
            call.accesses = [
                access._replace(buffer=self._owners.get(access.buffer, access.buffer))
                for access in call.accesses
            ]

    def _geometry_on(self, multiprocessors: int) -> GridGeometry:
        call_counts = Counter(call.routine for call in self._hot_calls)
        tasks = ((call.first_block, call.routine.tasks) for call in self._hot_calls)
        return GridGeometry(
            work=tuple((count, routine.work) for routine, count in call_counts.items()),
            tasks=tuple(dict.fromkeys(tasks)),
            growing=self._program.loop.growing,
            min_blocks=max((x.slices for x in call_counts if x.hoister.kept), default=1),
            max_blocks=self.min_resident * multiprocessors,
            has_barriers=self._has_barriers,
        )

    def _barrier_cycles(self, values: Values) -> float:
        if values["blocks"] == 1:
            return COST_PARAMS.block_barrier
        return COST_PARAMS.grid_barrier * self.card.hertz

    def _cycles(self, actions: Actions, values: Values) -> float:
        blocks = self._card_geometry.useful_blocks(values)
        return total_cost(actions, {**values, "blocks": blocks}).waits

    def cycles(self, values: Values) -> float:
        return self._cycles(self._body, values)

    def cycles_before(self, values: Values) -> float:
        """Return the cycles of the code before the loop."""
        return self._cycles(self._before, values)

    @property
    def uses_tensor_cores(self) -> bool:
        return any(group.uses_tensor_cores for group in self._groups)

    def functions(self) -> list[str]:
        may_inline = len(self._calls) <= _MAX_INLINED
        return [line for routine in self._routines for line in routine.definition(may_inline)]

    def write(self) -> tuple[Code, list[Parameter]]:
        code = new_code(self._program, "grid_must_stop(stop, status)")
        parameters = [STATUS_PARAMETER] if self._has_barriers else []
        parameters += self._declare_task_scratch(code)
        self._declare_variables(code)
        parameters += self._name_buffers(code)

        barrier = (self._barrier,) if self._has_barriers else ()
        steps = StepLoop(code, self._program.loop, self._body)
        steps.begin()
        if self._before:
            emit_all(code, self._before + barrier)
        if self._body:
            steps.run()
        else:
            code.line(f"while ({steps.running()}) ++t;")
        steps.end("blockIdx.x == 0", "thread == 0")
        if self._after:
            emit_all(code, barrier + self._after)
        return code, parameters

    def _declare_task_scratch(self, code: Code) -> list[Parameter]:
        """Give each block scratch for the private buffers that overflow its shared memory."""
        # These are formulas, so the sum of the distinct ones stands in for their maximum.
        pitch = sum(dict.fromkeys(group.scratch_bytes for group in self._groups))
        if pitch == 0:
            return []
        name = f"{self.schedule_input.prefix}rooms"
        code.line(f"char* const room = {name} + blockIdx.x * pitch;")
        return [Parameter("pitch", Role.NUMBER, pitch), Parameter(name, Role.WORK, pitch * _BLOCKS)]

    def _declare_variables(self, code: Code) -> None:
        """Declare the uniform buffers, and which slice each stage has on chip: at first, none."""
        code.registers = self._uniform
        for buffer in sorted(self._uniform, key=lambda buffer: buffer.name):
            code.line(f"{TYPES[buffer.dtype]} {buffer.name} = {{}};")
        for call in self._hot_calls:
            if call.routine.hoister.kept:
                code.line(f"int {call.slice_variable} = -1;")

    def _name_buffers(self, code: Code) -> list[Parameter]:
        """Tell `code` where each buffer between the stages lies, and return their parameters."""
        actions = flatten(self._before + self._body + self._after)
        touched = (access.buffer for action in actions for access in action.accesses)
        names = {b: self.schedule_input.prefix + b.name for b in (*touched, *self._swaps)}
        aliases = dict(names)
        for buffer, owner in self._owners.items():
            aliases[buffer] = names[owner]
        for buffer, other in self._swaps.items():
            aliases[buffer] = f"((t - first) & 1 ? {names[other]} : {names[buffer]})"
        code.aliases = aliases
        return [
            Parameter(name, Role.WORK, capacity_bytes(b), buffer=b) for b, name in names.items()
        ]

    def describe(self) -> Iterator[str]:
        yield f"one grid; blocks of {self.threads} threads"
        for routine in dict.fromkeys(call.routine for call in self._hot_calls):
            yield from routine.describe()
        order, barrier_count = [], 0
        for action in flatten(self._body or self._before):
            if isinstance(action, StageCall):
                order.append(action.routine.name)
            elif isinstance(action, Barrier):
                order.append("|")
                barrier_count += 1
        yield f"in a step: {barrier_count} grid barriers: {' '.join(order)}"


class WideGridSchedule(GridSchedule):
    """A grid that is planned as if every unknown size were huge.

    For `x[B, N]`, the plain grid guesses that N is short, and sums each row within one task. This
    one shares each row among many long tasks, at the price of a barrier.
    """

    penalty = 1.4
    wide = True


def _stage_calls(actions: Actions) -> list[StageCall]:
    return [action for action in flatten(actions) if isinstance(action, StageCall)]
