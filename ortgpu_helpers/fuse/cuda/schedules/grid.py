"""All blocks work on everything, stage by stage, in global scratch. Any program fits."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from .... import symbolic as sym
from ...analysis.dependence import Invariance, defined_once
from ...analysis.work import has_metered_loop
from ...cxx import TYPES
from ...ir import program
from ...ir.program import Assign, Axes, Program
from ...ir.shapes import Values, room
from ...kernel import Parameter, Role
from ...passes.double_buffer import double_buffer
from .. import barriers, preparation
from ..barriers import Action, Actions, Barrier
from ..cards import architecture
from ..code import Code, ceil_power_of_two
from ..cost import PRICES
from ..division import Divider
from ..geometry import GridGeometry
from ..group import RESERVED_BYTES
from ..routine import THREADS, Routine, StageCall, StageOptions, stage_signature
from ..schedule import Schedule, ScheduleInput
from ..scratch import plan_scratch
from ..stages import StagePlanner
from ..steps import StepLoop, new_code

_SLICE_BYTES = 64 << 10
"""Of weights that stay with one block. More blocks with less would only wait for each other."""
_MAX_INLINED = 16  # stages
_BLOCKS = sym.symbol("blocks")


class GridSchedule(Schedule):
    scope, threads, penalty, wide = "grid", THREADS, 1.15, False

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        loop_program = schedule_input.derived(preparation.with_plain_indices)
        most, nbytes = architecture(self.card.arch).slices, preparation.weight_bytes(loop_program)
        self._limit = limit = self.card.shared_bytes - RESERVED_BYTES
        self._barrier = Barrier("grid_barrier(status)", self._barrier_cycles)
        self.min_resident = 1 if nbytes else 2
        slices = min(ceil_power_of_two(-(-nbytes // min(_SLICE_BYTES, limit // 3))), most)
        if keeps_weights := 0 < nbytes <= slices * limit:
            self._plan(loop_program, slices, keeps_weights)
        if not keeps_weights or self.shared_bytes > limit:
            self._plan(preparation.with_aligned_weights(loop_program), most, keeps_weights=False)
        self.geometry = self._geometry_on(schedule_input.multiprocessors)
        self._card_geometry = self._geometry_on(self.card.multiprocessors)

    def _plan(self, loop_program: Program, slices: int, keeps_weights: bool) -> None:
        loop_program, swaps = double_buffer(loop_program)
        self._program = loop_program
        self._uniform = uniform = preparation.uniform_buffers(loop_program)
        divider, single = Divider(loop_program, self.wide, slices), defined_once(loop_program.block)
        reads = Counter([*program.reads(loop_program.block), *swaps.values()])

        def straight(assigns: list[Assign], _: Axes) -> Iterator[Action]:
            planner, inside = (
                StagePlanner(divider, single, uniform),
                Counter(program.reads(assigns)),
            )
            for assign in assigns:
                planner.place(assign)
            wanted = {a.target for a in assigns if reads[a.target] > inside[a.target]}
            return (StageCall(stage, uniform) for stage in planner.stages(wanted))

        before, body, after = (
            barriers.to_actions(part, straight, lambda b: b.kind != "local" or b in uniform)
            for part in (loop_program.before, loop_program.loop.body, loop_program.after)
        )
        self._calls, self._hot = _calls(before + body + after), _calls(body or before)
        self._make_routines(keeps_weights)
        self._owners, double_buffers = plan_scratch(
            body, before + after, {*loop_program.states, *swaps.values()}
        )
        self._swaps = swaps | double_buffers
        self._swaps |= {b: a for a, b in self._swaps.items()}
        for call in self._calls:
            owners = (self._owners.get(access.buffer, access.buffer) for access in call.accesses)
            call.accesses = [
                x._replace(buffer=b) for x, b in zip(call.accesses, owners, strict=True)
            ]
        self._before = barriers.with_barriers(before, self._barrier)
        self._body = barriers.with_loop_barriers(body, self._barrier, self._swaps)
        self._after = barriers.with_barriers(after, self._barrier)
        self._waits = bool(body + after) or self._barrier in barriers.flatten(self._before)

    def _make_routines(self, keeps_weights: bool) -> None:
        """Only stages of the loop keep their weights."""
        loop_program, invariance = self._program, Invariance(self._program)
        invariant = {*program.writes(loop_program.before)} - invariance.changing
        limit, budget = min(self._limit // 3, 64 << 10), 96 // self.min_resident
        once = StageOptions(
            self.card,
            self._uniform,
            limit,
            budget,
            has_metered_loop(loop_program.loop.body),
            invariance.counters,
        )
        again = replace(once, keeps_weights=True, varying=invariance.varying)
        again = replace(again, invariant=invariant if loop_program.loop.body else set())
        keeping = set(self._hot * keeps_weights)
        alike = defaultdict[Hashable, list[StageCall]](list)
        for call in self._calls:
            key, call.slots = stage_signature(call.stage, again if call in keeping else once)
            alike[key, call in keeping].append(call)
        self._routines: list[Routine] = []
        for k, calls in enumerate(alike.values()):
            options, uses = again if calls[0] in keeping else once, [call.slots for call in calls]
            self._routines.append(Routine(f"stage{k}", calls[0].stage, uses, options))
            for call in calls:
                call.routine = self._routines[-1]
        self._groups = [variant.group for routine in self._routines for variant in routine.variants]
        self.shared_bytes = max((group.shared_bytes for group in self._groups), default=0)
        taken = defaultdict[int, int](int)
        for call in self._hot:
            call.offset, call.start = self.shared_bytes, taken[call.stage.level]
            self.shared_bytes += call.routine.hoister.used_bytes
            taken[call.stage.level] += call.routine.slices * call.stage.product

    def _barrier_cycles(self, values: Values) -> float:
        alone = values["blocks"] == 1
        return PRICES.block_barrier if alone else PRICES.grid_barrier * self.card.hertz

    def _geometry_on(self, multiprocessors: int) -> GridGeometry:
        calls = Counter(call.routine for call in self._hot)
        return GridGeometry(
            work=tuple((count, routine.work) for routine, count in calls.items()),
            tasks=tuple(dict.fromkeys((call.start, call.routine.tasks) for call in self._hot)),
            growing=self._program.loop.growing,
            min_blocks=max((x.slices for x in calls if x.hoister.kept), default=1),
            max_blocks=self.min_resident * multiprocessors,
            has_barriers=self._waits,
        )

    def _cycles(self, actions: Actions, values: Values) -> float:
        blocks = self._card_geometry.useful_blocks(values)
        return barriers.total_cost(actions, {**values, "blocks": blocks}).waits

    def cycles(self, values: Values) -> float:
        return self._cycles(self._body, values)

    def cycles_before(self, values: Values) -> float:
        return self._cycles(self._before, values)

    @property
    def uses_tensor_cores(self) -> bool:
        return any(group.uses_tensor_cores for group in self._groups)

    def functions(self) -> list[str]:
        few = len(self._calls) <= _MAX_INLINED
        return [line for routine in self._routines for line in routine.text(few)]

    def write(self) -> tuple[Code, list[Parameter]]:
        code = new_code(self._program, "grid_must_stop(stop, status)")
        own = [Parameter("status", Role.STATUS)] * self._waits + self._declare(code)
        steps, wait = StepLoop(code, self._program.loop, self._body), (self._barrier,) * self._waits
        steps.begin()
        barriers.emit(code, self._before + wait * bool(self._before))
        if self._body:
            steps.run()
        else:
            code.line(f"while ({steps.running()}) ++t;")
        steps.end("blockIdx.x == 0", "thread == 0")
        barriers.emit(code, wait * bool(self._after) + self._after)
        return code, own

    def _declare(self, code: Code) -> list[Parameter]:
        own, prefix = [], self.schedule_input.prefix
        if (pitch := sum(dict.fromkeys(group.scratch_bytes for group in self._groups))) != 0:
            own.append(Parameter("pitch", Role.NUMBER, pitch))
            own.append(Parameter(f"{prefix}rooms", Role.WORK, pitch * _BLOCKS))
            code.line(f"char* const room = {prefix}rooms + blockIdx.x * pitch;")
        for buffer in sorted(self._uniform, key=lambda buffer: buffer.name):
            code.line(f"{TYPES[buffer.dtype]} {buffer.name} = {{}};")
        for call in self._hot:
            if call.routine.hoister.kept:
                code.line(f"int held{call.offset} = -1;")
        every = barriers.flatten(self._before + self._body + self._after)
        touched = (access.buffer for action in every for access in action.accesses)
        names = {buffer: prefix + buffer.name for buffer in (*touched, *self._swaps)}
        turns = {a: f"((t - first) & 1 ? {names[b]} : {names[a]})" for a, b in self._swaps.items()}
        code.aliases = (
            names | {buffer: names[owner] for buffer, owner in self._owners.items()} | turns
        )
        code.registers = self._uniform
        return own + [Parameter(name, Role.WORK, room(b), buffer=b) for b, name in names.items()]

    def describe(self) -> Iterator[str]:
        yield f"one grid; blocks of {self.threads} threads"
        for routine in dict.fromkeys(call.routine for call in self._hot):
            yield from routine.describe()
        every = barriers.flatten(self._body or self._before)
        shown = (action for action in every if isinstance(action, StageCall | Barrier))
        order = [action.routine.name if isinstance(action, StageCall) else "|" for action in shown]
        yield f"in a step: {order.count('|')} grid barriers: {' '.join(order)}"


class WideGridSchedule(GridSchedule):
    """For large sizes: no row is taken to fit one block, and tasks are long."""

    penalty, wide = 1.4, True


def _calls(actions: Actions) -> list[StageCall]:
    return [action for action in barriers.flatten(actions) if isinstance(action, StageCall)]
