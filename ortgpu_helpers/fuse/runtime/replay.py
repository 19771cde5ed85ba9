"""Runs a fused loop on raw addresses, with no ONNX Runtime (ORT) session round it.

It takes the place of the shim's node, and goes through the same executor as a session's run. So a
candidate can be checked or timed by itself.
"""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, addressof, c_int64, c_size_t
from typing import Any, NamedTuple

from ...device import counters, native
from ...device.base import Device, Memory
from .executor import Executor, GiveBack
from .plan import FIRST_INPUT
from .planned_loop import PlannedLoop, key_of

AllocateOutput = Callable[[int, tuple[int, ...]], int]
"""Takes an output's number and its shape, and returns the address to which it is written."""

_Output = CFUNCTYPE(c_size_t, c_size_t, c_size_t, POINTER(c_int64), c_size_t, POINTER(c_size_t))
_Take = CFUNCTYPE(c_size_t, c_size_t, c_size_t, POINTER(c_size_t))
_MAX_TOUCHED_BYTES = 32 << 20  # A short run writes only the start of a larger block.
_CALLBACK_FAILED = ctypes.create_string_buffer(b"a callback failed")


class Input(NamedTuple):
    """A contiguous tensor in the device's memory."""

    address: int
    shape: tuple[int, ...]


class Replayed(NamedTuple):
    """How a run went."""

    steps: int
    seconds: float
    """Its time, up to the end of the device's work, without planning or allocating."""


class MemoryPool:
    """Scratch that lasts from one run to the next, as that of ORT's arena does."""

    def __init__(self, device: Device, stream: int, is_for_timing: bool = True) -> None:
        self._device, self._stream, self._is_for_timing = device, stream, is_for_timing
        self._spare: dict[int, list[Memory]] = defaultdict(list)
        self.in_use: dict[int, tuple[Memory, int]] = {}

    def new_block(self, nbytes: int) -> Memory:
        """Allocate memory and touch it, so that no run is timed on its first page faults."""
        memory = self._device.allocate(nbytes, self._stream)
        if self._is_for_timing:
            self._device.fill(memory.ptr, 0xFF, min(nbytes, _MAX_TOUCHED_BYTES), self._stream)
        return memory

    def take(self, nbytes: int) -> int:
        spare = self._spare[nbytes]
        memory = spare.pop() if spare else self.new_block(nbytes)
        self.in_use[memory.ptr] = memory, nbytes
        return memory.ptr

    def give(self, address: int) -> None:
        memory, nbytes = self.in_use.pop(address)
        self._spare[nbytes].append(memory)


class _Allocator:
    """The three functions through which the executor gets its memory, which ORT usually gives."""

    def __init__(self, pool: MemoryPool, allocate_output: AllocateOutput) -> None:
        self._pool, self._allocate_output = pool, allocate_output
        self.errors: list[BaseException] = []
        self.seconds = 0.0

    def output(self, _run: int, number: int, sizes: Any, rank: int, address: Any) -> int:
        return self._answer(address, lambda: self._allocate_output(number, tuple(sizes[:rank])))

    def take(self, _run: int, nbytes: int, address: Any) -> int:
        return self._answer(address, lambda: self._pool.take(nbytes))

    def give(self, _run: int, address: int) -> None:
        self._pool.give(address)

    def _answer(self, address: Any, allocate: Callable[[], int]) -> int:
        """Store an allocation's address. No exception can pass through C, so one is kept."""
        began = time.perf_counter()
        try:
            address[0] = allocate()
        except BaseException as error:
            self.errors.append(error)
            return addressof(_CALLBACK_FAILED)
        finally:
            self.seconds += time.perf_counter() - began
        return 0


def replay(
    loop: PlannedLoop,
    stream: int,
    inputs: Sequence[Input],
    output_count: int,
    allocate_output: AllocateOutput,
    should_stop: Callable[[], bool] = lambda: False,
    pool: MemoryPool | None = None,
) -> Replayed:
    """Run a loop on a stream. It raises `NotFusable` for shapes that are refused.

    With a `pool`, the run is for timing, and this also waits for the device.
    """
    is_timed, pool = pool is not None, pool or MemoryPool(loop.device, stream, is_for_timing=False)
    allocator = _Allocator(pool, allocate_output)
    output, take = _Output(allocator.output), _Take(allocator.take)
    counts = counters.NativeCounts()
    link = native.link(loop.device.table, counts)
    Table = c_size_t * (FIRST_INPUT + len(inputs) + output_count)
    addresses = Table()
    for number, (address, _) in enumerate(inputs):
        addresses[FIRST_INPUT + number] = address
    run = Executor(
        link=addressof(link),
        stream=stream,
        inputs=len(inputs),
        outputs=output_count,
        addresses=addresses,
        scratch=Table(),
        targets=(c_size_t * output_count)(),
        output=ctypes.cast(output, ctypes.c_void_p).value,
        take=ctypes.cast(take, ctypes.c_void_p).value,
        give=GiveBack(allocator.give),
    )

    loop.hold_plan(run, key_of([shape for _, shape in inputs]), should_stop)
    job = loop.plans.note(run.entry).job
    began = time.perf_counter()
    try:
        if not run.replay():
            loop.take_over(run, should_stop)
        if is_timed:
            loop.device.synchronize(stream)
        seconds = time.perf_counter() - began - allocator.seconds
    finally:
        run.end()
        callers_counts = counters.current.get()
        if callers_counts is not None:
            callers_counts.update(counts.plus(callers_counts))
        if allocator.errors:
            raise allocator.errors[0]
    assert job is not None and not pool.in_use, "the executor kept some scratch"
    return Replayed(run.status.steps if job.loaded.stops else job.trip_count, seconds)
