"""All about a run that follows from its input shapes: the plan for any span of its steps."""

from collections.abc import Sequence
from ctypes import addressof, c_size_t
from dataclasses import replace

import numpy as np

from ... import symbolic as sym
from ...device.base import Device
from .. import launch
from ..backend import Backend, Candidate, Lowered
from ..ir import program
from ..ir.expr import TRUE, Buffer
from ..ir.program import Assign, Block, If, NotFusable, Program
from ..ir.shapes import FUEL, INNER, STEP, Values, over, room, value, varies
from ..kernel import ENTRY, STATUS, KernelSource, Parameter, Role
from ..passes import work
from .plan import Area, LaunchPlan, Place, PlannedLaunch, PlannedOutput

_ALIGNMENT = 256
_UNREACHABLE_BYTES = 1 << 40
_FEARED_INNER = 1024  # iterations of an inner loop of unknown length, for the first span's size


class Areas:
    """Gives each name a place of its own."""

    def __init__(self) -> None:
        self.sizes: dict[Area, int] = {}
        self._places: dict[tuple[Area, object], Place] = {}

    def place(self, area: Area, name: object, nbytes: int) -> Place:
        if (area, name) not in self._places:
            self._places[area, name] = Place(area, at := self.sizes.get(area, 0))
            if nbytes:
                self.sizes[area] = at + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._places[area, name]


class Loaded:
    """A candidate's kernels on a device, which serve every shape that chooses it."""

    def __init__(
        self, device: Device, backend: Backend, lowered: Lowered, chosen: Candidate
    ) -> None:
        self.device, self.lowered, self.candidate = device, lowered, chosen
        self.alignment, whole = backend.alignment, lowered.program
        self.kernels = {k: device.load(k.text, k.options, ENTRY) for k in chosen.kernels}
        self.resident = {
            source: kernel.resident_blocks(source.threads, source.shared_bytes)
            for source, kernel in self.kernels.items()
        }
        self.faults = list(whole.faults.values())
        self.stops = whole.loop.go != TRUE
        self.fuel_needed = work.fuel_needed(whole.loop.body)
        self.reports = bool(self.stops or self.fuel_needed != 0 or self.faults)
        self.may_be_unfit = bool(whole.conditions) or any(
            f.error is NotFusable for f in self.faults
        )
        self.fit_follows_from_shapes = not self.stops and _fit_ignores_data(whole)
        self.foresees = not self.stops or all(_is_linear(n) for x in whole.outputs for n in x.shape)
        roles = {p.role for source in self.kernels if not source.once for p in source.parameters}
        self.watched, self.seeded = Role.STATUS in roles, Role.SEED in roles
        self.packs = any(source.once for source in self.kernels)
        self.packed_areas = Areas()
        self.packed: object = None
        """What holds the PACKED area, once the `once` kernels have filled it."""
        self.packed_address = c_size_t()


def _is_linear(size: sym.Int) -> bool:
    """In the number of steps, as each growing size is."""
    for atoms, _ in () if isinstance(size, int) else size.terms:
        moving = [atom for atom in atoms if varies(sym.of(atom))]
        if len(moving) > 1 or not all(isinstance(atom, sym.Symbol) for atom in moving):
            return False
    return True


def _fit_ignores_data(whole: Program) -> bool:
    """Whether no value has a say in a fault that makes the loop unfit."""

    def ignores(block: Block, always: bool) -> bool:
        for found in block:
            sure = always and not any(program.loads(found))
            if isinstance(found, Assign):
                fault = whole.faults.get(found.target)
                if fault and fault.error is NotFusable and not sure:
                    return False
            elif not ignores(
                found.then + found.otherwise if isinstance(found, If) else found.body, sure
            ):
                return False
        return True

    return ignores(whole.block, True)


class Job:
    def __init__(self, loaded: Loaded, sizes: Values) -> None:
        self.loaded, self.sizes, self._program = loaded, sizes, loaded.lowered.program
        whole = self._program
        self.count = value(whole.loop.counter.extent, sizes)
        self._input_bytes = [value(buffer.nbytes, sizes) for buffer in whole.inputs]
        step_bytes = {
            k: value(sym.product(x.shape[1:]), sizes) * int(x.dtype.itemsize)
            for k, x in enumerate(whole.outputs)
            if x in whole.stacked
        }
        endless = self.count * sum(step_bytes.values()) > _UNREACHABLE_BYTES
        self.step_bytes = step_bytes if loaded.stops or endless else {}
        """Of each scan output that is gathered in pieces, by its number."""
        self.fuel, self.span = self._first_span()
        self.first_plan = self.plan(0, self.span, self.fuel, launch.ROOM)

    def _first_span(self) -> tuple[int, int]:
        """The fuel and the steps that should keep a launch short."""
        loaded, emulated = self.loaded, self.loaded.device.is_emulated
        values = {**loaded.lowered.for_estimates(self.sizes), str(INNER): _FEARED_INNER}
        steps = launch.SECONDS / max(loaded.candidate.seconds(values), 1e-12)
        uneven = self._program.loop.growing or self._program.conditions
        most = launch.SPAN if loaded.stops or emulated or uneven else launch.SPAN**2
        needed = 0 if emulated or steps < 1 else value(loaded.fuel_needed, values)
        return max(launch.FUEL, min(needed, launch.FUEL**2)), max(min(int(steps), most), 1)

    def learn(self, steps: int, fuel: int) -> None:
        """A run that needed several launches was short after all, so the next may be just one."""
        self.span, self.fuel = max(self.span, min(2 * steps, launch.SPAN**2)), fuel
        self.first_plan = self.plan(0, self.span, fuel, launch.ROOM)

    def plan(self, first: int, span: int, fuel: int, piece_bytes: int) -> LaunchPlan:
        """For up to `span` steps: fewer, if their scratch would be large and fewer need less."""
        span = min(span, max(piece_bytes // max(sum(self.step_bytes.values()), 1), 1))
        plan = self._plan(first, self._fitting(first, min(first + span, self.count)), fuel)
        if (needed := plan.scratch.get(Area.WORK, 0)) > 16 * launch.ROOM:
            most = 16 * launch.ROOM + 2 * self._plan(first, first + 1, fuel).scratch[Area.WORK]
            while needed > most:
                plan = self._plan(first, (first + plan.last + 1) // 2, fuel)
                needed = plan.scratch[Area.WORK]
        return plan

    def _fitting(self, first: int, last: int) -> int:
        """Where a span must end, if the sizes of a later step would break a condition."""
        whole = self._program
        if not whole.conditions:
            return last
        last = min(last, first + launch.SPAN)
        steps = np.arange(first, last)
        values = {**self.sizes, STEP: steps}
        values |= {
            g.symbol.name: over(g.at(whole.loop.counter.value), values) for g in whole.loop.growing
        }
        for condition in whole.conditions:
            found = over(condition.size, values)
            if (broken := steps[(found < condition.low) | (found > condition.high)]).size:
                if broken[0] == first:
                    raise NotFusable(f"in step {first:,}, {condition.otherwise}")
                last = min(last, int(broken[0]))
        return last

    def _values(self, first: int, last: int, fuel: int) -> Values:
        span = self.loaded.lowered.for_span(self.sizes, first, last, last)
        return {**span, "keep": int(last < self.count), str(FUEL): fuel}

    def _plan(self, first: int, last: int, fuel: int) -> LaunchPlan:
        loaded, areas, values = self.loaded, Areas(), self._values(first, last, fuel)
        outputs = [self._output(k, x, values, areas) for k, x in enumerate(self._program.outputs)]
        sources = [source for source in loaded.kernels if not source.once]
        launches = self._launches(sources, values, areas, outputs)
        status = areas.place(Area.WORK, Role.STATUS, STATUS.itemsize) if loaded.watched else None
        return LaunchPlan(
            first=first,
            last=last,
            fuel=fuel,
            complete=last == self.count,
            reports=loaded.reports,
            stops=loaded.stops,
            foresees=loaded.foresees,
            seeded=loaded.seeded,
            alignment=loaded.alignment,
            packed=addressof(loaded.packed_address) if loaded.packs else 0,
            scratch=areas.sizes,
            status=status,
            input_bytes=self._input_bytes,
            outputs=outputs,
            launches=launches,
        )

    def packing(self) -> LaunchPlan:
        """It fills the PACKED area, and the host waits for that."""
        sources = [source for source in self.loaded.kernels if source.once]
        launches = self._launches(sources, self._values(0, 0, 0), Areas(), ())
        held = {Area.HELD: self.first_plan.scratch.get(Area.HELD, 0)}
        return replace(
            self.first_plan, complete=False, scratch=held, status=None, launches=launches
        )

    def shapes(self, steps: int) -> list[tuple[int, ...]]:
        """Of the outputs, after so many steps."""
        return [self._shape(k, steps) for k in range(len(self._program.outputs))]

    def _shape(self, k: int, steps: int) -> tuple[int, ...]:
        values = self.loaded.lowered.for_span(self.sizes, 0, 0, steps)
        shape = tuple(value(size, values) for size in self._program.outputs[k].shape)
        return (steps, *shape[1:]) if k in self.step_bytes else shape

    def _output(self, k: int, buffer: Buffer, values: Values, areas: Areas) -> PlannedOutput:
        grows, source = any(map(varies, buffer.shape)), None
        if (grows or k in self.step_bytes) and self.loaded.stops:
            at_first, one, two = (self._shape(k, steps) for steps in range(3))
            growth = tuple(b - a for a, b in zip(one, two, strict=True))
            shape = tuple(a - b for a, b in zip(one, growth, strict=True))
        else:
            shape = at_first = self._shape(k, self.count)
            growth = (0,) * len(shape)
        if buffer.kind == "input":
            source = Place(len(Area) + self._program.inputs.index(buffer))
        elif k in self.step_bytes:
            nbytes = self.step_bytes[k] * (values["last"] - values["first"])
            source = areas.place(Area.PIECE, k, nbytes)
        elif grows:
            source = areas.place(Area.PIECE, k, value(room(buffer), values))
        elif self.loaded.may_be_unfit:  # ORT's own kernels might then give another shape.
            source = areas.place(Area.HELD, k, value(buffer.nbytes, values))
        own, itemsize = Place(len(Area) + len(self._input_bytes) + k), int(buffer.dtype.itemsize)
        return PlannedOutput(source or own, not source, itemsize, shape, growth, at_first)

    def _launches(
        self,
        sources: Sequence[KernelSource],
        values: Values,
        areas: Areas,
        outputs: Sequence[PlannedOutput],
    ) -> list[PlannedLaunch]:
        found = []
        for source in sources:
            blocks, cooperative, more = source.geometry(values, self.loaded.resident[source])
            own = {**values, **more}
            arguments = [n for p in source.parameters for n in self._place(p, own, areas, outputs)]
            if blocks:
                size = blocks, source.threads, source.shared_bytes, cooperative
                found.append(PlannedLaunch(self.loaded.kernels[source].handle, *size, arguments))
        return found

    def _place(
        self, parameter: Parameter, values: Values, areas: Areas, outputs: Sequence[PlannedOutput]
    ) -> Place:
        name, role, amount, k, _ = parameter
        match role:
            case Role.NUMBER:
                return Place(Area.NONE, value(amount, values))
            case Role.SEED:
                return Place(Area.SEED)
            case Role.INPUT:
                return Place(len(Area) + k)
            case Role.OUTPUT:
                base, offset = outputs[k].source
                return Place(base, offset - values["first"] * self.step_bytes.get(k, 0))
            case Role.RESUME if values["first"]:
                return self._state(Area.RESUMED, areas, values["first"], k)
            case Role.SAVE if values["keep"]:
                return self._state(Area.SAVED, areas, values["last"], k)
            case Role.WORK:
                return areas.place(Area.WORK, name, value(amount, values))
            case Role.PACKED:
                return self.loaded.packed_areas.place(Area.PACKED, name, value(amount, values))
            case Role.STATUS:
                return areas.place(Area.WORK, role, STATUS.itemsize)
        return Place(Area.NONE)

    def _state(self, area: Area, areas: Areas, step: int, k: int) -> Place:
        """A state between two spans, with no room to spare. Both areas are laid out alike."""
        if area not in areas.sizes:
            values = self.loaded.lowered.for_span(self.sizes, step, step, step)
            for number, state in enumerate(self._program.states):
                areas.place(area, number, value(state.nbytes, values))
        return areas.place(area, k, 0)
