"""Plans the launches of a loaded candidate for one set of input shapes.

A `Job` takes the sizes of a run, and gives the `LaunchPlan` for any span of its steps. It keeps
the first span's plan, which is all that a short run needs, and improves it from the runs it sees.

A *span* is the steps of one launch. `plan.py` defines a plan's flags and the *areas* of a run's
memory, and `launch.py` the limits. A run is *unfit* if one of its steps shows that the program does
not hold for it, as when a slice is cut short. It is then done again step by step.
"""

from collections.abc import Sequence
from ctypes import addressof, c_uint64
from dataclasses import replace
from operator import sub
from typing import NamedTuple

import numpy as np

from ...magnitude import MAX_STEPS
from .. import launch
from ..backend import Candidate, Lowered
from ..ir.program import STEP, NotFusable
from ..ir.shapes import FUEL, INNER, STOP, Values, evaluate_on_arrays, value
from ..kernel import STATUS, Parameter, Role
from .loaded import LoadedCandidate, LoadedKernel, LoadedOutput
from .plan import Area, AreaLayout, LaunchPlan, Place, PlannedLaunch, PlannedOutput

_UNREACHABLE_BYTES = 1 << 40
"""No machine has a terabyte for scan outputs, so a trip count that implies more is only a limit."""
_FEARED_INNER = 1024
"""The iterations that an inner loop of unknown length is taken to make. Erring high is safe."""
_MAX_WORK_ROOMS = 16
"""A span's own scratch may be this many times `launch.ROOM`, beyond twice that of one step."""
_SPECULATIVE_ROOMS, _SPECULATIVE_STEPS = 2, 4
"""Steps that may never be taken get twice `launch.ROOM`, and four times the memory of one step."""


class Pace(NamedTuple):
    """The limits that should keep a launch short."""

    span: int
    """The most steps that it takes."""
    fuel: int
    """The most iterations that its inner loops make before the host has a say."""
    stop_word: int = 0
    """The address of the word through which the host stops a watched launch, or else 0."""


def estimated_pace(
    loaded: LoadedCandidate, candidate: Candidate, lowered: Lowered, sizes: Values
) -> Pace:
    """Return the pace at which, by the candidate's estimate, a launch lasts `launch.SECONDS`."""
    values = {**lowered.for_estimates(sizes), str(INNER): _FEARED_INNER}
    return _pace(loaded, values, candidate.seconds(values))


def measured_pace(loaded: LoadedCandidate, sizes: Values, seconds_per_operation: float) -> Pace:
    """Return the pace at which a launch of a known speed lasts `launch.SECONDS`.

    Raises `NotFusable` if the kernels do not take these sizes.
    """
    steps = loaded.lowered.likely_steps(sizes)
    values = {**loaded.lowered.for_span(sizes, 0, steps, steps // 2), str(INNER): _FEARED_INNER}
    for kernel in loaded.executable.kernels:
        kernel.geometry.check(values)
    operations = max(value(loaded.executable.outline.operations, values), 1)
    return _pace(loaded, values, operations * seconds_per_operation)


def _pace(loaded: LoadedCandidate, values: Values, step_seconds: float) -> Pace:
    program, emulated = loaded.lowered.program, loaded.device.is_emulated
    steps = launch.SECONDS / max(step_seconds, 1e-12)
    steps_differ = program.loop.growing or program.conditions
    is_foreseeable = not (loaded.stops or emulated or steps_differ)
    max_span = launch.max_span() if is_foreseeable else launch.SPAN
    if emulated:
        fuel = launch.FUEL
    else:
        fuel_needed = value(loaded.executable.outline.fuel_needed, values)
        fuel = min(int(steps * fuel_needed), launch.max_fuel())
    return Pace(span=max(min(int(steps), max_span), 1), fuel=max(fuel, 1))


class Job:
    """All that follows for a run from its input shapes."""

    def __init__(
        self, loaded: LoadedCandidate, sizes: Values, pace: Pace, next_seed: c_uint64
    ) -> None:
        self.loaded, self.sizes = loaded, sizes
        self._program = loaded.lowered.program
        self.trip_count = value(self._program.loop.counter.extent, sizes)
        self._input_bytes = loaded.input_bytes(sizes)
        self._next_seed = next_seed
        self._steps_seen = 0

        step_bytes = {number: value(nbytes, sizes) for number, nbytes in loaded.step_bytes.items()}
        endless = self.trip_count * sum(step_bytes.values()) > _UNREACHABLE_BYTES
        self.step_bytes = step_bytes if loaded.stops or endless else {}
        """The bytes that a step adds to each scan output of unknown length, by its number.

        Each span writes a piece of such an output, and the pieces are joined at the end.
        """
        self.pace = pace
        """The pace of a run's first launch."""
        self.first_plan = self.plan(0, pace, launch.ROOM)

    def learn_short_run(self, steps: int, fuel: int) -> None:
        """Let the next run be one plain launch, as a run that needed more was short after all."""
        self._steps_seen = steps
        self.pace = Pace(span=max(self.pace.span, min(2 * steps, launch.max_span())), fuel=fuel)
        self.first_plan = self.plan(0, self.pace, launch.ROOM)

    def learn_long_inner_loops(self) -> None:
        """Have the next run watched from its start, so that it wastes no launch."""
        self.first_plan = replace(self.first_plan, watched=True)

    def plan(self, first: int, pace: Pace, piece_bytes: int) -> LaunchPlan:
        """Plan the steps from `first` on: `pace.span` of them, or fewer if memory asks for that.

        `piece_bytes` bounds what the span adds to the scan outputs of unknown length.
        """
        if first >= MAX_STEPS:
            raise ValueError(f"a fused loop takes at most {MAX_STEPS:,} steps")
        steps_in_piece = max(piece_bytes // max(sum(self.step_bytes.values()), 1), 1)
        last = min(first + pace.span, first + steps_in_piece, self.trip_count, MAX_STEPS)
        last = self._end_of_valid_steps(first, last)
        plan = self._plan(first, last, pace)
        if last > first + 1 and sum(plan.scratch.values()) > launch.ROOM:
            one_step = self._plan(first, first + 1, pace)
            while plan.last > first + 1 and self._takes_too_much(plan, one_step):
                plan = self._plan(first, (first + plan.last + 1) // 2, pace)
        return plan

    def packing_plan(self) -> LaunchPlan:
        """Plan the launches that fill the PACKED area. The host waits for them."""
        values = self._values(0, 0, self.pace)
        return replace(
            self.first_plan,
            complete=False,
            scratch={Area.HELD: self.first_plan.scratch.get(Area.HELD, 0)},
            status=None,
            launches=self._launches(self.loaded.packers, values, AreaLayout(), ()),
        )

    def output_shapes(self, steps: int) -> list[tuple[int, ...]]:
        """Return the shape of each output after so many steps."""
        return [self._output_shape(number, steps) for number in range(len(self._program.outputs))]

    def _takes_too_much(self, plan: LaunchPlan, one_step: LaunchPlan) -> bool:
        """Return whether a plan's memory is out of proportion to that of its first step alone."""
        work_bytes = plan.scratch.get(Area.WORK, 0)
        if work_bytes > _MAX_WORK_ROOMS * launch.ROOM + 2 * one_step.scratch.get(Area.WORK, 0):
            return True
        # A loop that can stop may never take these steps, so its memory follows those it has taken.
        if not self.loaded.stops or plan.last <= 2 * max(plan.first, self._steps_seen):
            return False
        allowed = _SPECULATIVE_ROOMS * launch.ROOM
        allowed += _SPECULATIVE_STEPS * sum(one_step.scratch.values())
        return sum(plan.scratch.values()) > allowed

    def _end_of_valid_steps(self, first: int, last: int) -> int:
        """Shorten a span so that it ends before any step whose sizes the program does not take.

        The loop may stop before that step. If it is the span's first, the run is refused.
        """
        if not self._program.conditions:
            return last
        last = min(last, first + launch.SPAN)
        steps = np.arange(first, last)
        values = {**self.sizes, STEP: steps}
        for size in self._program.loop.growing:
            values[size.symbol.name] = evaluate_on_arrays(size.current, values)
        for condition in self._program.conditions:
            sizes = evaluate_on_arrays(condition.size, values)
            broken = steps[(sizes < condition.low) | (sizes > condition.high)]
            if broken.size and broken[0] == first:
                raise NotFusable(f"in step {first:,}, {condition.otherwise}")
            if broken.size:
                last = min(last, int(broken[0]))
        return last

    def _values(self, first: int, last: int, pace: Pace) -> Values:
        """Return the value of every symbol that a launch's parameters can hold."""
        return {
            **self.loaded.lowered.for_span(self.sizes, first, last, step=last),
            "keep": int(last < self.trip_count),
            str(FUEL): pace.fuel,
            str(STOP): pace.stop_word,
        }

    def _plan(self, first: int, last: int, pace: Pace) -> LaunchPlan:
        loaded, layout = self.loaded, AreaLayout()
        values = self._values(first, last, pace)
        outputs = [
            self._output(number, output, values, layout)
            for number, output in enumerate(loaded.outputs)
        ]
        launches = self._launches(loaded.kernels, values, layout, outputs)
        status = None
        if loaded.has_status:
            status = layout.place(Area.WORK, Role.STATUS, STATUS.itemsize)
        return LaunchPlan(
            first=first,
            last=last,
            complete=last == self.trip_count,
            reports=loaded.reports,
            stops=loaded.stops,
            foresees=loaded.foresees,
            watched=bool(pace.stop_word),
            next_seed=addressof(self._next_seed) if loaded.draws_numbers else 0,
            alignment=loaded.executable.alignment,
            packed=addressof(loaded.packed_address) if loaded.packers else 0,
            scratch=layout.sizes,
            status=status,
            input_bytes=self._input_bytes,
            outputs=outputs,
            launches=launches,
        )

    def _output_shape(self, number: int, steps: int) -> tuple[int, ...]:
        output, values = self.loaded.outputs[number], self.sizes
        if output.grows:
            values = self.loaded.lowered.for_span(self.sizes, 0, 0, steps)
        shape = output.shape(values)
        return (steps, *shape[1:]) if number in self.step_bytes else shape

    def _output(
        self, number: int, output: LoadedOutput, values: Values, layout: AreaLayout
    ) -> PlannedOutput:
        """Decide where a span writes an output, and how its shape follows the steps taken."""
        if self.loaded.stops and (output.grows or number in self.step_bytes):
            after_none, after_one, after_two = (self._output_shape(number, n) for n in range(3))
            growth = tuple(map(sub, after_two, after_one))
            shape = tuple(map(sub, after_one, growth))
        else:
            shape = after_none = self._output_shape(number, self.trip_count)
            growth = (0,) * len(shape)

        if output.passed_input:
            source = output.passed_input
        elif number in self.step_bytes:
            nbytes = self.step_bytes[number] * (values["last"] - values["first"])
            source = layout.place(Area.PIECE, number, nbytes)
        elif output.grows:
            source = layout.place(Area.PIECE, number, value(output.capacity, values))
        elif self.loaded.may_be_unfit:  # ORT's own kernels might then give another shape.
            source = layout.place(Area.HELD, number, value(output.capacity, values))
        else:
            source = output.place
        in_place = source is output.place
        return PlannedOutput(source, in_place, output.itemsize, shape, growth, after_none)

    def _launches(
        self,
        kernels: Sequence[LoadedKernel],
        values: Values,
        layout: AreaLayout,
        outputs: Sequence[PlannedOutput],
    ) -> list[PlannedLaunch]:
        """Give each kernel its grid and its arguments. One with an empty grid is left out."""
        launches = []
        for kernel in kernels:
            source = kernel.source
            geometry = source.geometry(values, kernel.resident_blocks)
            amounts = kernel.amounts({**values, **geometry.values})
            arguments = kernel.argument_template.copy()
            arguments[1::2] = amounts  # Each argument is a base and then an offset.
            for position, parameter in kernel.unplaced:
                place = self._place(parameter, amounts[position], values, layout, outputs)
                arguments[2 * position : 2 * position + 2] = place
            if geometry.blocks:
                launches.append(
                    PlannedLaunch(
                        kernel=kernel.handle,
                        blocks=geometry.blocks,
                        threads=source.threads,
                        shared_bytes=source.shared_bytes,
                        cooperative=geometry.cooperative,
                        arguments=arguments,
                    )
                )
        return launches

    def _place(
        self,
        parameter: Parameter,
        nbytes: int,
        values: Values,
        layout: AreaLayout,
        outputs: Sequence[PlannedOutput],
    ) -> Place:
        """Return the place of a pointer parameter, which is null if this span does not use it."""
        number = parameter.number
        match parameter.role:
            case Role.OUTPUT:
                # A kernel indexes a scan output by the step, but a piece starts at step `first`.
                base, offset = outputs[number].source
                return Place(base, offset - values["first"] * self.step_bytes.get(number, 0))
            case Role.RESUME if values["first"]:
                return self._state_place(Area.RESUMED, layout, values["first"], number)
            case Role.SAVE if values["keep"]:
                return self._state_place(Area.SAVED, layout, values["last"], number)
            case Role.WORK:
                return layout.place(Area.WORK, parameter.name, nbytes)
            case Role.PACKED:
                return self.loaded.packed_areas.place(Area.PACKED, parameter.name, nbytes)
            case Role.STATUS:
                return layout.place(Area.WORK, Role.STATUS, STATUS.itemsize)
        return Place(Area.NONE)

    def _state_place(self, area: Area, layout: AreaLayout, step: int, number: int) -> Place:
        """Return the place of a state between two spans, which meet at `step`.

        All states are laid out together, so that one span's SAVED matches the next one's RESUMED.
        """
        if area not in layout.sizes:
            values = self.loaded.lowered.for_span(self.sizes, step, step, step)
            for state_number, state in enumerate(self._program.states):
                layout.place(area, state_number, value(state.nbytes, values))
        return layout.place(area, number, 0)
