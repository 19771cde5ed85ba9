"""A strict stand-in for a GPU: the real `.cu` sources, built by the host's C++ compiler."""

import ctypes
import itertools
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from ..base import Argument, DeviceError, Event, Gpu, Kernel, Limits, Memory
from ..views import host_view
from . import build, streams
from .memory import EmulatedMemory

_GRID_LIMIT, _BLOCK_LIMIT = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_PARAMETER_BYTES = 32764
_STATIC_SHARED_BYTES = 48 * 1024 + 16  # The module's anchor lies in the same block.


class _EmulatedKernel:
    def __init__(self, gpu: "Emulator", library: ctypes.CDLL, entry: str) -> None:
        self._gpu, self._library, self._entry = gpu, library, entry
        library.emu_sizes.restype = ctypes.POINTER(ctypes.c_size_t)
        self._sizes = list(itertools.takewhile(bool, library.emu_sizes()))
        with streams.lock:
            self._static = build.scheduler().emu_static_shared(library.emu_anchor)
        if self._static > _STATIC_SHARED_BYTES:
            raise DeviceError(f"{entry}: {self._static:,} bytes of static shared memory")
        if sum(self._sizes) > _PARAMETER_BYTES:
            raise DeviceError(f"{entry}: {sum(self._sizes):,} bytes of parameters")

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        limits = self._gpu.limits
        two_fit = 2 * (self._static + shared_bytes) <= limits.shared_bytes
        return limits.multiprocessors * (2 if two_fit and threads <= 512 else 1)

    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int,
        stream: int,
        cooperative: bool,
    ) -> None:
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        sizes = zip(grid + block, _GRID_LIMIT + _BLOCK_LIMIT, strict=True)
        if not all(1 <= size <= limit for size, limit in sizes) or prod(block) > 1024:
            raise DeviceError(f"{self._entry}: grid {grid} or block {block} is out of range")
        if self._static // 16 * 16 + shared_bytes > self._gpu.limits.shared_bytes:
            raise DeviceError(f"{self._entry}: {shared_bytes:,} bytes of shared memory is too much")
        if cooperative and prod(grid) > self.resident_blocks(prod(block), shared_bytes):
            raise DeviceError(f"{self._entry}: cooperative grid {grid} cannot be resident at once")
        copies = [ctypes.create_string_buffer(arg.tobytes(), arg.nbytes + 16) for arg in args]
        if (given := [arg.nbytes for arg in args]) != self._sizes:
            raise DeviceError(f"{self._entry} takes arguments of {self._sizes} bytes, not {given}")
        numbers = (ctypes.c_uint * 7)(*grid, *block, shared_bytes)

        def run() -> None:
            pointers = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
            entry, anchor = self._library.emu_entry, self._library.emu_anchor
            with self._gpu.memory.exposed():
                fault = build.scheduler().emu_launch(entry, anchor, pointers, numbers, cooperative)
            if fault:
                raise DeviceError(f"{self._entry}: {fault.decode()}")

        self._gpu.stream(stream).submit(run)


class _Buffer:
    def __init__(self, ptr: int) -> None:
        self.ptr = ptr


class Emulator(Gpu):
    name = "emulator"
    is_emulated = True
    index = 0
    vendor_id = 0x0E3A  # Not NVIDIA's, so that it can live beside a real GPU.
    description = "the CUDA sources on the host's C++ compiler"
    limits = Limits("emulator", multiprocessors=4, shared_bytes=227 * 1024)

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise DeviceError("the emulator needs Linux. Use device='cpu'.")
        super().__init__()
        self.memory = EmulatedMemory()
        self._streams = {0: streams.Queue(deferred=False)}
        self._handles = itertools.count(0x1000, 0x10)

    def stream(self, handle: int) -> streams.Queue:
        try:
            return self._streams[handle]
        except KeyError:
            raise DeviceError(f"emulator: {handle:#x} is not one of its streams") from None

    def allocate(self, nbytes: int, stream: int) -> Memory:
        queue = self.stream(stream)
        buffer = _Buffer(address := self.malloc(nbytes))
        weakref.finalize(buffer, queue.after, lambda: self.free(address)).atexit = False
        return buffer

    def malloc(self, nbytes: int) -> int:
        with streams.lock:
            return self.memory.allocate(nbytes)

    def free(self, address: int) -> None:
        with streams.lock:
            self.memory.free(address)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        queue, memory = self.stream(stream), self.memory
        if not nbytes:
            return
        origin: Any = memory.writable(source)
        if not memory.holds(source) and stream:
            origin = bytes((ctypes.c_char * nbytes).from_address(source))
        queue.submit(lambda: ctypes.memmove(memory.writable(to), origin, nbytes))
        if not memory.holds(to):
            queue.synchronize(queue.queued)

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        self.stream(stream).submit(lambda: ctypes.memset(self.memory.writable(to), byte, nbytes))

    def create_stream(self) -> int:
        handle = next(self._handles)
        self._streams[handle] = streams.Queue(deferred=True)
        return handle

    def destroy_stream(self, stream: int) -> None:
        queue = self._streams.pop(stream)
        queue.advance(queue.queued)

    def record(self, stream: int) -> Event:
        queue = self.stream(stream)
        return streams.QueuePosition(queue, queue.queued)

    def wait(self, stream: int, event: Any) -> None:
        self.stream(stream).submit(lambda: event.stream.advance(event.position))

    def view(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object) -> Any:
        return host_view(self.memory.writable(address), shape, dtype, owner)

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        # NumPy works at once, so what is queued before it has to be done first.
        self._synchronize(stream)
        yield

    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        return _EmulatedKernel(self, build.kernel(source, options, entry), entry)

    def _synchronize(self, stream: int | None) -> None:
        for queue in list(self._streams.values()) if stream is None else [self.stream(stream)]:
            queue.synchronize(queue.queued)
