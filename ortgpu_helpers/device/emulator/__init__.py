"""The device interface of `base` on a strict stand-in for a GPU.

It runs the real `.cu` sources, built by the host's C++ compiler. This file only forwards calls:
device.cpp has the memory and the streams, and scheduler.cpp runs a launch's threads.
"""

import ctypes
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t
from typing import Any, NamedTuple

import numpy as np

from .. import compiler, native, signals
from ..base import Argument, Compile, DeviceError, Event, Gpu, Kernel, Limits, Memory
from ..views import host_view
from . import build

_PARAMETER_BYTES = 32764  # CUDA's limit for one kernel's arguments
# CUDA's limit is 48 KiB. The variable by which we find a kernel's shared memory lies in it too.
_STATIC_SHARED_BYTES = 48 * 1024 + 16
_SPAN, _NO_MEMORY = 1 << 38, 2  # as in device.cpp


def _call(name: str, *args: Any) -> None:
    """Call `emu_NAME` in device.cpp, and raise if it fails."""
    library = build.scheduler()
    words = (c_size_t(arg) if hasattr(arg, "__index__") else arg for arg in args)
    if failure := getattr(library, f"emu_{name}")(*words):
        text = c_char_p()
        library.emu_explain(failure, byref(text))
        kind = MemoryError if failure == _NO_MEMORY else DeviceError
        raise kind(f"emulator: {(text.value or b'').decode()}")


def _get(name: str, *args: Any) -> int:
    """Call a function whose last parameter receives its result, and return that."""
    result = c_size_t()
    _call(name, *args, byref(result))
    return result.value


class _EmulatedKernel(ctypes.Structure):
    """The `Kernel` of device.cpp."""

    _fields_ = (
        ("name", c_char_p),
        *((name, c_size_t) for name in ("entry", "anchor")),
        ("sizes", ctypes.POINTER(c_size_t)),
        *((name, c_size_t) for name in ("static_bytes", "shared_limit", "multiprocessors")),
    )

    def __init__(self, gpu: Gpu, library: ctypes.CDLL, name: str) -> None:
        library.emu_sizes.restype = ctypes.POINTER(c_size_t)
        super().__init__(
            name.encode(),
            **native.addresses(library, entry="emu_entry", anchor="emu_anchor"),
            sizes=library.emu_sizes(),
        )
        self.handle, self._name, self._gpu = ctypes.addressof(self), name, gpu
        self._take_limits()
        self._sizes = list(itertools.takewhile(bool, self.sizes))
        _call("measure", self.handle)
        if self.static_bytes > _STATIC_SHARED_BYTES:
            raise DeviceError(f"{name}: {self.static_bytes:,} bytes of static shared memory")
        if sum(self._sizes) > _PARAMETER_BYTES:
            raise DeviceError(f"{name}: {sum(self._sizes):,} bytes of parameters")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Plans and streams point to it.

    def _take_limits(self) -> None:
        """Copy the device's limits into the struct. Tests may have changed them since loading."""
        limits = self._gpu.limits
        self.shared_limit, self.multiprocessors = limits.shared_bytes, limits.multiprocessors

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        self._take_limits()
        return _get("resident_blocks", self.handle, threads, shared_bytes)

    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int,
        stream: int,
        cooperative: bool,
    ) -> None:
        given = [arg.nbytes for arg in args]
        if given != self._sizes:
            raise DeviceError(f"{self._name} takes arguments of {self._sizes} bytes, not {given}")
        grid_xyz, block_xyz = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        # A size past 32 bits must be refused as too large, and not wrap round.
        sizes = (min(n, 2**32 - 1) for n in (*grid_xyz, *block_xyz, shared_bytes))
        pointers = (c_char_p * len(args))(*(arg.tobytes() for arg in args))
        kind = "cooperative" if cooperative else "plain"
        _call(f"launch_{kind}", self.handle, *sizes, stream, pointers)


class _StreamPosition(NamedTuple):
    """An event: the number of pieces of work that a stream had been given."""

    stream: int
    position: int

    @property
    def done(self) -> bool:
        return bool(_get("reached", *self))

    def synchronize(self) -> None:
        _call("wait_for_event", *self)


class EmulatedMemory:
    """The device's address space. The host faults on it, but may use a second, open mapping."""

    def __init__(self) -> None:
        view, alias = c_size_t(), c_size_t()
        _call("open", byref(view), byref(alias))
        self._view, self._alias = view.value, alias.value

    @property
    def used(self) -> int:
        return _get("used")

    def holds(self, address: int) -> bool:
        return 0 <= address - self._view < _SPAN

    def writable(self, address: int) -> int:
        """Return the address at which the host may touch the same byte."""
        return address - self._view + self._alias if self.holds(address) else address


class _Allocation:
    """Memory that is freed, behind its stream's work, when this object is dropped."""

    def __init__(self, ptr: int, stream: int) -> None:
        self.ptr = ptr
        self._frees = signals.finalizer(lambda: _call("free_after", ptr, stream))


class Emulator(Gpu):
    """A small GPU, so that a test's grid soon needs every multiprocessor."""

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

    def compiler(self) -> Compile:
        return build.kernel

    def allocate(self, nbytes: int, stream: int) -> Memory:
        self.record(stream)  # This raises if there is no such stream.
        return _Allocation(self.malloc(nbytes), stream)

    def malloc(self, nbytes: int) -> int:
        address = c_size_t()
        _call("malloc", byref(address), min(nbytes, 2**63))
        return address.value

    def free(self, address: int) -> None:
        _call("free", address)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        _call("copy", to, source, nbytes, stream)

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        _call("fill", to, byte, nbytes, stream)

    def create_stream(self) -> int:
        return _get("create_stream")

    def destroy_stream(self, stream: int) -> None:
        _call("destroy_stream", stream)

    def record(self, stream: int) -> Event:
        return _StreamPosition(stream, _get("record", stream))

    def wait(self, stream: int, event: Any) -> None:
        _call("follow", stream, *event)

    def view(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object) -> Any:
        return host_view(self.memory.writable(address), shape, dtype, owner)

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        # NumPy works at once, so what is queued before it has to be done first.
        self._synchronize(stream)
        yield

    def _driver(self) -> dict[str, int]:
        return {"zeros": self._zeros()} | native.addresses(
            build.scheduler(),
            launch="emu_launch_plain",
            launch_cooperative="emu_launch_cooperative",
            copy="emu_copy",
            wait="emu_wait",
            allocate="emu_malloc",
            explain="emu_explain",
        )

    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        library = compiler.load(binary or build.kernel(source, options, entry))
        return _EmulatedKernel(self, library, entry)

    def _synchronize(self, stream: int | None) -> None:
        if stream is None:
            _call("wait_for_all")
        else:
            _call("wait", stream)
