"""Runs a fused loop on raw addresses, with no ONNX Runtime (ORT) session round it.

It takes the place of the shim's node, and goes through the same executor as a session's run. So a
candidate can be checked or timed by itself.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, addressof, c_int64, c_size_t
from typing import Any, NamedTuple

from ...device import counters, native
from ...device.base import Device, Memory
from .executor import Executor, GiveBack
from .fused_loop import FusedLoop, key_of
from .plan import FIRST_INPUT

AllocateOutput = Callable[[int, tuple[int, ...]], int]
"""Takes an output's number and its shape, and returns the address to which it is written."""

_Output = CFUNCTYPE(c_size_t, c_size_t, c_size_t, POINTER(c_int64), c_size_t, POINTER(c_size_t))
_Take = CFUNCTYPE(c_size_t, c_size_t, c_size_t, POINTER(c_size_t))
_CALLBACK_FAILED = ctypes.create_string_buffer(b"a callback failed")


class Input(NamedTuple):
    """A contiguous tensor in the device's memory."""

    address: int
    shape: tuple[int, ...]


class _Allocator:
    """The three functions through which the executor gets its memory, which ORT usually gives."""

    def __init__(self, device: Device, stream: int, allocate_output: AllocateOutput) -> None:
        self._device, self._stream, self._allocate_output = device, stream, allocate_output
        self.scratch: dict[int, Memory] = {}
        self.errors: list[BaseException] = []

    def output(self, _run: int, number: int, sizes: Any, rank: int, address: Any) -> int:
        return self._answer(address, lambda: self._allocate_output(number, tuple(sizes[:rank])))

    def take(self, _run: int, nbytes: int, address: Any) -> int:
        def allocate() -> int:
            memory = self._device.allocate(nbytes, self._stream)
            self.scratch[memory.ptr] = memory
            return memory.ptr

        return self._answer(address, allocate)

    def give(self, _run: int, address: int) -> None:
        del self.scratch[address]

    def _answer(self, address: Any, allocate: Callable[[], int]) -> int:
        """Store an allocation's address. No exception can pass through C, so one is kept."""
        try:
            address[0] = allocate()
        except BaseException as error:
            self.errors.append(error)
            return addressof(_CALLBACK_FAILED)
        return 0


def replay(
    loop: FusedLoop,
    stream: int,
    inputs: Sequence[Input],
    output_count: int,
    allocate_output: AllocateOutput,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Queue one run of a loop on a stream. It raises `NotFusable` for shapes that are refused."""
    allocator = _Allocator(loop.device, stream, allocate_output)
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

    key = key_of([shape for _, shape in inputs])
    key_words = (c_size_t * len(key))(*key)
    while not run.entry:  # Another thread's plans may push this one out before it is held.
        loop.plan(key)
        run.entry = native.function("hold_entry", 3)(loop.plans.address, key_words, len(key))
    try:
        if not run.replay():
            loop.take_over(run, should_stop)
    finally:
        run.end()
        callers_counts = counters.current.get()
        if callers_counts is not None:
            callers_counts.update(counts.plus(callers_counts))
        if allocator.errors:
            raise allocator.errors[0]
    assert not allocator.scratch, "the executor kept some scratch"
