"""One run of a fused loop: its memory, and launches over bounded ranges of steps."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ... import symbolic as sym
from ...device.base import Gpu
from ...device.base import Memory as Memory
from .. import launch
from ..cuda.cost import operations
from ..cuda.render import ENTRY, OPTIONS, Source
from ..cuda.variants import Variant
from ..ir.expr import TRUE
from ..ir.program import NotFusable, Program
from ..lower.sizes import Values, value

_GROWTH = 4
_MOST_ROWS = 64  # of one thread
_BRIEF, _LONG = 0.05, 0.5  # seconds; launches after the first are kept between these
_UNREACHABLE_BYTES = 1 << 40
_STATUS = np.dtype(
    [(name, "i8") for name in ("steps", "go", "starved", "value", "fault", "arrivals")]
)


class DeviceArray(NamedTuple):
    """A contiguous array in device memory."""

    address: int
    shape: tuple[int, ...]


class _Launcher:
    """A loaded kernel, with what follows from the sizes."""

    def __init__(self, gpu: Gpu, source: Source, values: Values) -> None:
        self._gpu, self._source = gpu, source
        plan, team, units = source.schedule, source.schedule.team, gpu.limits.multiprocessors
        self._kernel = gpu.load(source.text, OPTIONS, ENTRY)
        self._rows, self._scratch = plan.row_count(values), value(plan.scratch_bytes, values)
        self.most_blocks = self._kernel.resident_blocks(team.threads, plan.shared_bytes)
        if team.scope == "thread":
            self.most_blocks *= 16  # Many short waves leave fewer multiprocessors idle at the end.
        elif team.scope == "block":
            self.most_blocks = min(self.most_blocks, max(launch.ROOM // (self._scratch + 1), units))
        else:
            wanted = value(operations(plan.row.loop.body), values) // launch.BLOCK_WORK
            most = min(self.most_blocks, 2 * units, wanted, value(team.band or wanted, values))
            self.most_blocks = max(most, 1) if wanted > 8 else 1

    def __call__(self, given: Mapping[str, int], stream: int) -> None:
        source, plan, team = self._source, self._source.schedule, self._source.schedule.team
        rows = self._rows * (given["last"] - given["first"] if plan.steps_are_rows else 1)
        passes = min(rows // (team.threads * self.most_blocks) + 1, _MOST_ROWS)
        each = team.threads * passes  # the consecutive rows of a block, where a thread has one
        blocks = {
            "thread": -(-rows // each),
            "block": min(rows, self.most_blocks),
            "grid": self.most_blocks,
        }[team.scope]
        if not blocks:
            return
        nbytes = self._scratch * (blocks if team.scope == "block" else 1)
        scratch = self._gpu.allocate(nbytes, stream) if nbytes else None
        given = {**given, "scratch": scratch.ptr if scratch else 0, "pitch": self._scratch}
        given["each"] = each
        args = [np.uint64(given[name]) for name in source.parameters]
        cooperative = team.scope == "grid" and blocks > 1
        self._gpu.launch(
            self._kernel, (blocks,), (team.threads,), args, plan.shared_bytes, stream, cooperative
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
        longest = {**values, "first": 0, "last": min(self.count, launch.SPAN)}
        self.passed = {buffer.name: value(buffer.nbytes, longest) for buffer in variant.passed}
        self.faults = list(variant.main.schedule.row.faults.values())
        self.stops = whole.loop.go != TRUE
        self.metered = "fuel" in variant.main.parameters
        self.reports = bool(self.stops or self.metered or self.faults)
        self.has_status = "status" in variant.main.parameters
        endless = self.count * sum(self.step_bytes.values()) > _UNREACHABLE_BYTES
        self.grows = self.stops or endless
        self.may_be_unfit = any(fault.error is NotFusable for fault in self.faults)


class Executor:
    """Outputs are written in place, unless ORT cannot yet be asked for them."""

    def __init__(
        self,
        job: Job,
        inputs: Sequence[DeviceArray],
        output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self._job, self._gpu, self._stream = job, job.gpu, stream
        self._output, self._should_stop = output, should_stop
        self._arguments = {**job.values, "fuel": launch.FUEL}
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
            self._allocate("status", _STATUS.itemsize + 16 * job.launchers[-1].most_blocks)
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
            fit = min(max(launch.ROOM // max(sum(sizes.values()), 1), 1), launch.SPAN)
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
        first, span = 0, launch.SPAN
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
                span = min(
                    max(span, (last - first) * _GROWTH), launch.SPAN if job.passed else job.count
                )
            first = last

    def _launch(self, wait: bool) -> np.void:
        job, gpu, stream = self._job, self._gpu, self._stream
        status = np.zeros(1, _STATUS)
        if job.has_status:
            gpu.fill(self._arguments["status"], 0, _STATUS.itemsize, stream)
        for launcher in job.launchers:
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
