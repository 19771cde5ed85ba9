"""All about a run that follows from its input shapes: the plan for any span of its steps."""

from collections.abc import Sequence
from ctypes import addressof, c_uint64
from dataclasses import replace
from operator import sub
from typing import NamedTuple

import numpy as np

from ...magnitude import MAX_STEPS
from .. import launch
from ..ir.program import STEP, NotFusable
from ..ir.shapes import FUEL, INNER, STOP, Values, over, value
from ..kernel import STATUS, Parameter, Role
from .loaded import Loaded, LoadedKernel, LoadedOutput
from .plan import Area, Areas, LaunchPlan, Place, PlannedLaunch, PlannedOutput

_UNREACHABLE_BYTES = 1 << 40
_FEARED_INNER = 1024  # iterations of an inner loop of unknown length, for the first span's size
_NOWHERE = Place(Area.NONE)


class Pace(NamedTuple):
    """What should keep a launch short."""

    span: int
    """The most steps that it takes."""
    fuel: int
    """The most iterations that its inner loops make before the host has a say."""
    stop_word: int = 0
    """The address of the word through which the host stops a watched launch, or else 0."""


def first_pace(loaded: Loaded, sizes: Values) -> Pace:
    """Return the pace at which, by the estimate, a launch lasts `launch.SECONDS`."""
    emulated, loop_program = loaded.device.is_emulated, loaded.lowered.program
    values = {**loaded.lowered.for_estimates(sizes), str(INNER): _FEARED_INNER}
    steps = launch.SECONDS / max(loaded.candidate.seconds(values), 1e-12)
    uneven = loop_program.loop.growing or loop_program.conditions
    max_span = launch.SPAN if loaded.stops or emulated or uneven else launch.SPAN**2
    if emulated:
        fuel = launch.FUEL
    else:
        fuel = min(int(steps * value(loaded.fuel_needed, values)), launch.FUEL**2)
    return Pace(max(min(int(steps), max_span), 1), max(fuel, 1))


class Job:
    def __init__(self, loaded: Loaded, sizes: Values, pace: Pace, next_seed: c_uint64) -> None:
        self.loaded, self.sizes, self._program = loaded, sizes, loaded.lowered.program
        self.count = value(self._program.loop.counter.extent, sizes)
        self._input_bytes = loaded.input_bytes(sizes)
        self._next_seed = next_seed
        step_bytes = {k: value(nbytes, sizes) for k, nbytes in loaded.step_bytes.items()}
        endless = self.count * sum(step_bytes.values()) > _UNREACHABLE_BYTES
        self.step_bytes = step_bytes if loaded.stops or endless else {}
        """Of each scan output that is gathered in pieces, by its number."""
        self.pace = pace
        """That of a run's first launch."""
        self._steps_seen = 0
        self.first_plan = self.plan(0, pace, launch.ROOM)

    def learn_short_run(self, steps: int, fuel: int) -> None:
        """A run that needed Python was short after all, so let the next be one plain launch."""
        self._steps_seen = steps
        self.pace = Pace(max(self.pace.span, min(2 * steps, launch.SPAN**2)), fuel)
        self.first_plan = self.plan(0, self.pace, launch.ROOM)

    def learn_long_inner_loops(self) -> None:
        """Have the next run watched from its start, so that it wastes no launch."""
        self.first_plan = replace(self.first_plan, watched=True)

    def plan(self, first: int, pace: Pace, piece_bytes: int) -> LaunchPlan:
        """Plan the steps from `first` on: `pace.span` of them, or fewer if memory asks for that."""
        if first >= MAX_STEPS:
            raise ValueError(f"a fused loop takes at most {MAX_STEPS:,} steps")
        span = min(pace.span, max(piece_bytes // max(sum(self.step_bytes.values()), 1), 1))
        last = self._fitting(first, min(first + span, self.count, MAX_STEPS))
        plan = self._plan(first, last, pace)
        if last > first + 1 and sum(plan.scratch.values()) > launch.ROOM:
            one_step = self._plan(first, first + 1, pace)
            while plan.last > first + 1 and self._takes_too_much(plan, one_step):
                plan = self._plan(first, (first + plan.last + 1) // 2, pace)
        return plan

    def _takes_too_much(self, plan: LaunchPlan, one_step: LaunchPlan) -> bool:
        """Whether a plan's memory is out of proportion to that of its first step alone."""
        work, needed = (p.scratch.get(Area.WORK, 0) for p in (plan, one_step))
        if work > 16 * launch.ROOM + 2 * needed:
            return True
        # A loop that can stop may never take these steps, so its memory follows those it has taken.
        if not self.loaded.stops or plan.last <= 2 * max(plan.first, self._steps_seen):
            return False
        total, needed = (sum(p.scratch.values()) for p in (plan, one_step))
        return total > 2 * launch.ROOM + 4 * needed

    def _fitting(self, first: int, last: int) -> int:
        """Where a span must end, if the sizes of a later step would break a condition."""
        whole = self._program
        if not whole.conditions:
            return last
        last = min(last, first + launch.SPAN)
        steps = np.arange(first, last)
        values = {**self.sizes, STEP: steps}
        values |= {size.symbol.name: over(size.current, values) for size in whole.loop.growing}
        for condition in whole.conditions:
            found = over(condition.size, values)
            if (broken := steps[(found < condition.low) | (found > condition.high)]).size:
                if broken[0] == first:
                    raise NotFusable(f"in step {first:,}, {condition.otherwise}")
                last = min(last, int(broken[0]))
        return last

    def _values(self, first: int, last: int, pace: Pace) -> Values:
        span = self.loaded.lowered.for_span(self.sizes, first, last, last)
        keep = int(last < self.count)
        return {**span, "keep": keep, str(FUEL): pace.fuel, str(STOP): pace.stop_word}

    def _plan(self, first: int, last: int, pace: Pace) -> LaunchPlan:
        loaded, areas, values = self.loaded, Areas(), self._values(first, last, pace)
        outputs = [self._output(k, x, values, areas) for k, x in enumerate(loaded.outputs)]
        launches = self._launches(loaded.kernels, values, areas, outputs)
        status = None
        if loaded.has_status:
            status = areas.place(Area.WORK, Role.STATUS, STATUS.itemsize)
        return LaunchPlan(
            first=first,
            last=last,
            complete=last == self.count,
            reports=loaded.reports,
            stops=loaded.stops,
            foresees=loaded.foresees,
            watched=bool(pace.stop_word),
            next_seed=addressof(self._next_seed) if loaded.seeded else 0,
            alignment=loaded.alignment,
            packed=addressof(loaded.packed_address) if loaded.packers else 0,
            scratch=areas.sizes,
            status=status,
            input_bytes=self._input_bytes,
            outputs=outputs,
            launches=launches,
        )

    def packing(self) -> LaunchPlan:
        """It fills the PACKED area, and the host waits for that."""
        launches = self._launches(self.loaded.packers, self._values(0, 0, self.pace), Areas(), ())
        held = {Area.HELD: self.first_plan.scratch.get(Area.HELD, 0)}
        return replace(
            self.first_plan, complete=False, scratch=held, status=None, launches=launches
        )

    def shapes(self, steps: int) -> list[tuple[int, ...]]:
        """Of the outputs, after so many steps."""
        return [self._shape(k, steps) for k in range(len(self._program.outputs))]

    def _shape(self, k: int, steps: int) -> tuple[int, ...]:
        output, sizes = self.loaded.outputs[k], self.sizes
        shape = output.shape(
            self.loaded.lowered.for_span(sizes, 0, 0, steps) if output.grows else sizes
        )
        return (steps, *shape[1:]) if k in self.step_bytes else shape

    def _output(self, k: int, output: LoadedOutput, values: Values, areas: Areas) -> PlannedOutput:
        if (output.grows or k in self.step_bytes) and self.loaded.stops:
            at_first, one, two = self._shape(k, 0), self._shape(k, 1), self._shape(k, 2)
            growth = tuple(map(sub, two, one))
            shape = tuple(map(sub, one, growth))
        else:
            shape = at_first = self._shape(k, self.count)
            growth = (0,) * len(shape)
        if output.input:
            source = output.input
        elif k in self.step_bytes:
            nbytes = self.step_bytes[k] * (values["last"] - values["first"])
            source = areas.place(Area.PIECE, k, nbytes)
        elif output.grows:
            source = areas.place(Area.PIECE, k, value(output.room, values))
        elif self.loaded.may_be_unfit:  # ORT's own kernels might then give another shape.
            source = areas.place(Area.HELD, k, value(output.room, values))
        else:
            source = output.place
        in_place = source is output.place
        return PlannedOutput(source, in_place, output.itemsize, shape, growth, at_first)

    def _launches(
        self,
        kernels: Sequence[LoadedKernel],
        values: Values,
        areas: Areas,
        outputs: Sequence[PlannedOutput],
    ) -> list[PlannedLaunch]:
        found = []
        for kernel in kernels:
            source, arguments = kernel.source, kernel.arguments.copy()
            blocks, cooperative, more = source.geometry(values, kernel.resident)
            arguments[1::2] = amounts = kernel.amounts({**values, **more})
            for k, parameter in kernel.unplaced:
                place = self._place(parameter, amounts[k], values, areas, outputs)
                arguments[2 * k : 2 * k + 2] = place
            if blocks:
                size = blocks, source.threads, source.shared_bytes, cooperative
                found.append(PlannedLaunch(kernel.handle, *size, arguments))
        return found

    def _place(
        self,
        parameter: Parameter,
        nbytes: int,
        values: Values,
        areas: Areas,
        outputs: Sequence[PlannedOutput],
    ) -> Place:
        name, role, _, k, _ = parameter
        match role:
            case Role.OUTPUT:
                base, offset = outputs[k].source
                return Place(base, offset - values["first"] * self.step_bytes.get(k, 0))
            case Role.RESUME if values["first"]:
                return self._state(Area.RESUMED, areas, values["first"], k)
            case Role.SAVE if values["keep"]:
                return self._state(Area.SAVED, areas, values["last"], k)
            case Role.WORK:
                return areas.place(Area.WORK, name, nbytes)
            case Role.PACKED:
                return self.loaded.packed_areas.place(Area.PACKED, name, nbytes)
            case Role.STATUS:
                return areas.place(Area.WORK, role, STATUS.itemsize)
        return _NOWHERE

    def _state(self, area: Area, areas: Areas, step: int, k: int) -> Place:
        """A state between two spans, with no room to spare. Both areas are laid out alike."""
        if area not in areas.sizes:
            values = self.loaded.lowered.for_span(self.sizes, step, step, step)
            for number, state in enumerate(self._program.states):
                areas.place(area, number, value(state.nbytes, values))
        return areas.place(area, k, 0)
