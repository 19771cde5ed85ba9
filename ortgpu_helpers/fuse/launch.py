"""One run of a fused loop: its memory, and launches over bounded ranges of steps."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..device.base import Buffer as Memory
from ..device.base import Gpu
from ..graph import sym
from . import program
from .cost import operations
from .expr import TRUE
from .program import Program, Unfit
from .render import ENTRY, OPTIONS, Source
from .sizes import Values, value
from .variants import SPAN, Variant

FUEL = 1 << 14
"""How many inner iterations a step may take before the host is asked, at first."""
ROOM = 1 << 28
"""The bytes first set aside for scan outputs of unknown length."""
BLOCK_WORK = 1 << 13
"""A grid has a block for this many operations a step, and is one block up to 8 times as many."""

_GROWTH = 4
_BRIEF, _LONG = 0.05, 0.5  # seconds; launches after the first are kept between these
_UNREACHABLE_BYTES = 1 << 40
_STATUS = np.dtype(
    [(name, "i8") for name in ("steps", "go", "starved", "value", "fault", "arrivals")]
)


class Tensor(NamedTuple):
    """A contiguous array in device memory."""

    address: int
    shape: tuple[int, ...]


class _Launcher:
    """A loaded kernel, with what follows from the sizes."""

    def __init__(self, gpu: Gpu, source: Source, values: Values) -> None:
        self._gpu, self._source, self._plan = gpu, source, source.schedule
        plan, team = self._plan, self._plan.team
        self._kernel = gpu.load(source.text, OPTIONS, ENTRY)
        self.blocks = self._kernel.resident_blocks(team.threads, plan.shared_bytes)
        one_step = {**values, "first": 0, "last": 1}
        self._rows = value(sym.product(program.extents(plan.rows)), one_step)
        if team.scope == "grid":
            wanted = value(operations(plan.row.loop.body), values) // BLOCK_WORK
            most = min(
                self.blocks, 2 * gpu.limits.multiprocessors, value(team.band or wanted, values)
            )
            self.blocks = max(min(wanted, most), 1) if wanted > 8 else 1
        elif team.scope == "thread":
            self.blocks *= 16  # Many short waves leave fewer multiprocessors idle at the end.
        elif not plan.steps_are_rows:
            self.blocks = min(self.blocks, self._rows)
        self.scratch = {
            buffer.name: value(buffer.nbytes, values)
            * (self.blocks if team.scope == "block" else 1)
            for buffer, place in plan.places.items()
            if place == "scratch"
        }

    def __call__(self, arguments: Mapping[str, int], stream: int) -> None:
        plan, source, blocks = self._plan, self._source, self.blocks
        if plan.team.scope != "grid":
            rows = self._rows * (
                arguments["last"] - arguments["first"] if plan.steps_are_rows else 1
            )
            blocks = min(
                blocks, -(-rows // (plan.team.threads if plan.team.scope == "thread" else 1))
            )
        if blocks:
            args = [np.uint64(arguments[name]) for name in source.pointers + source.integers]
            cooperative = plan.team.scope == "grid" and blocks > 1
            block = (plan.team.threads,)
            self._gpu.launch(
                self._kernel, (blocks,), block, args, plan.shared_bytes, stream, cooperative
            )


class Job:
    """All about a run that follows from the input shapes."""

    def __init__(self, gpu: Gpu, whole: Program, variant: Variant, values: Values) -> None:
        self.gpu, self.program, self.values = gpu, whole, values
        self.scope = variant.main.schedule.team.scope
        self.launchers = [_Launcher(gpu, source, values) for source in reversed(variant.sources)]
        self.count = value(whole.loop.counter.extent, values)
        self.shapes = [tuple(value(size, values) for size in x.shape) for x in whole.outputs]
        self.input_bytes = [value(buffer.nbytes, values) for buffer in whole.inputs]
        self.state_bytes = [value(buffer.nbytes, values) for buffer in whole.states]
        self.step_bytes = {
            x.name: value(sym.product(x.shape[1:]), values) * int(x.dtype.itemsize)
            for x in whole.stacked
        }
        longest = {**values, "first": 0, "last": min(self.count, SPAN)}
        self.passed = {buffer.name: value(buffer.nbytes, longest) for buffer in variant.passed}
        self.faults = list(variant.main.schedule.row.faults.values())
        self.stops = whole.loop.go != TRUE
        self.metered = "fuel" in variant.main.integers
        self.reports = bool(self.stops or self.metered or self.faults)
        self.has_status = "status" in variant.main.pointers
        endless = self.count * sum(self.step_bytes.values()) > _UNREACHABLE_BYTES
        self.grows = self.stops or endless
        self.may_be_unfit = any(fault.error is Unfit for fault in self.faults)


class Run:
    """Outputs are written in place, unless ORT cannot yet be asked for them."""

    def __init__(
        self,
        job: Job,
        inputs: Sequence[Tensor],
        output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self._job, self._gpu, self._stream = job, job.gpu, stream
        self._output, self._should_stop = output, should_stop
        self._arguments = {**job.values, "fuel": FUEL}
        self._held: dict[str, Memory] = {}
        self._destinations: dict[int, int] = {}
        self._capacity = 0
        for buffer, tensor, nbytes in zip(job.program.inputs, inputs, job.input_bytes, strict=True):
            self._arguments[buffer.name] = tensor.address
            if tensor.address % 16 and nbytes:  # as the steps of a Scan round this node can be
                self._gpu.copy(self._allocate(buffer.name, nbytes), tensor.address, nbytes, stream)

    def _allocate(self, name: str, nbytes: int) -> int:
        if nbytes:
            self._held[name] = self._gpu.allocate(nbytes, self._stream)
        self._arguments[name] = self._held[name].ptr if nbytes else 0
        return self._arguments[name]

    def finish(self) -> None:
        job = self._job
        self._place_outputs()
        for name, nbytes in job.passed.items():
            self._allocate(name, nbytes)
        if job.has_status:
            self._allocate("status", _STATUS.itemsize + 16 * job.launchers[-1].blocks)
        steps = self._iterate()
        for k, (buffer, shape) in enumerate(zip(job.program.outputs, job.shapes, strict=True)):
            if buffer.name in job.step_bytes:
                shape = (steps, *shape[1:])
            to = self._destinations[k] if k in self._destinations else self._output(k, shape)
            nbytes = math.prod(shape) * int(buffer.dtype.itemsize)
            if nbytes and to != self._arguments[buffer.name]:
                self._gpu.copy(to, self._arguments[buffer.name], nbytes, self._stream)

    def _place_outputs(self) -> None:
        job = self._job
        for k, (buffer, shape) in enumerate(zip(job.program.outputs, job.shapes, strict=True)):
            if buffer.kind == "input" or (job.grows and buffer.name in job.step_bytes):
                continue
            if not job.may_be_unfit:
                self._arguments[buffer.name] = self._destinations[k] = self._output(k, shape)
            if job.may_be_unfit or self._destinations[k] % 16:
                self._allocate(buffer.name, math.prod(shape) * int(buffer.dtype.itemsize))

    def _make_room(self, done: int, wanted: int) -> int:
        """Grows the scan outputs if they are full. Returns the step at which they next will be."""
        sizes = self._job.step_bytes
        if not self._job.grows or not sizes:
            return wanted
        if done == self._capacity:
            fit = min(max(ROOM // max(sum(sizes.values()), 1), 1), SPAN)
            self._capacity = min(max(fit, done * _GROWTH), self._job.count)
            for name, nbytes in sizes.items():
                old = self._held.get(name)
                new = self._allocate(name, nbytes * self._capacity)
                if old is not None:
                    self._gpu.copy(new, old.ptr, nbytes * done, self._stream)
        return min(wanted, self._capacity)

    def _iterate(self) -> int:
        """Returns how many steps ran."""
        job, arguments = self._job, self._arguments
        first, span = 0, SPAN
        while True:
            if self._should_stop():
                raise InterruptedError(f"the loop was stopped after {first:,} steps")
            last = self._make_room(first, min(first + span, job.count))
            more = last < job.count
            arguments.update(first=first, last=last, keep=more)
            for k, nbytes in enumerate(job.state_bytes):
                arguments.setdefault(f"resume{k}", 0)
                self._allocate(f"save{k}", nbytes * more)
            began = time.perf_counter()
            status = self._launch(wait=more)
            if status["starved"]:  # The launch changed nothing that it reads, so it can run again.
                arguments["fuel"] *= 2
                continue
            if job.stops and not status["go"]:
                return int(status["steps"])
            if not more:
                return last
            for k in range(len(job.state_bytes)):
                arguments[f"resume{k}"] = arguments[f"save{k}"]
                if f"save{k}" in self._held:
                    self._held[f"resume{k}"] = self._held.pop(f"save{k}")
            took = time.perf_counter() - began
            if took > _LONG:
                span = -((first - last) // _GROWTH)
            elif took < _BRIEF:
                span = min(max(span, (last - first) * _GROWTH), SPAN if job.passed else job.count)
            first = last

    def _launch(self, wait: bool) -> np.void:
        job, gpu, stream = self._job, self._gpu, self._stream
        status = np.zeros(1, _STATUS)
        if job.has_status:
            gpu.fill(self._arguments["status"], 0, _STATUS.itemsize, stream)
        for launcher in job.launchers:
            for name, nbytes in launcher.scratch.items():
                self._allocate(name, nbytes)
            launcher(self._arguments, stream)
        if job.reports:
            gpu.download(status, self._arguments["status"], stream)
        elif wait:
            gpu.synchronize(stream)
        report: np.void = status[0]
        if report["fault"]:
            fault = job.faults[int(report["fault"]) - 1]
            limit = value(fault.limit, job.values)
            raise fault.error(fault.message.format(value=int(report["value"]), limit=limit))
        return report
