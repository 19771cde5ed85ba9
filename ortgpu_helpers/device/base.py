"""The interface that every device offers: memory, copies, streams, events and kernels.

Everything above it is the same code for `cuda` and `emulator`. Addresses and streams are plain
integers, and stream 0 is the default stream. Only `download` and the `synchronize` calls wait.
"""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from . import counters, system
from .native import DriverTable

Array = NDArray[Any]
Argument = np.generic  # A NumPy scalar or a `numpy.void` struct. Pointers are `numpy.uint64`.

ZEROS_BYTES = 256
"""The size of the block of zeros in a `DriverTable`, from which the shim clears small areas."""

Compile = Callable[[str, Sequence[str], str], bytes]
"""Takes a kernel's source, its options and its entry's name, and gives its machine code."""


class DeviceError(RuntimeError):
    """A device is missing, or refused a call. Running out of memory is a `MemoryError`."""


@dataclass(frozen=True)
class Limits:
    """The properties of a GPU that a schedule and its cost depend on. The defaults are an H100's.

    `hertz`, `bandwidth` and `cache_bytes` are 0 if the driver does not know them.
    """

    arch: str
    multiprocessors: int
    shared_bytes: int  # for one block, with the opt-in above 48 KiB
    hertz: float = 1.98e9
    bandwidth: float = 3.35e12  # bytes a second, of its memory
    cache_bytes: int = 50 << 20  # of L2


class Memory(Protocol):
    """Device memory that is released when dropped, after the work queued on its stream."""

    @property
    def ptr(self) -> int: ...


class Event(Protocol):
    """A point in a stream."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Kernel(Protocol):
    """One loaded entry point."""

    handle: int  # what the device's `table` launches

    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int,
        stream: int,
        cooperative: bool,
    ) -> None: ...

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """Return the largest grid that a cooperative launch may have."""


def source_key(source: str, options: Sequence[str]) -> str:
    """Return the hash under which a source's machine code is stored, for any architecture."""
    return hashlib.sha256("\0".join([source, *options]).encode()).hexdigest()


class Device(ABC):
    """Memory, and kernels that are compiled from source. Every method works from any thread."""

    name: str  # "cuda:0", "emulator" or "cpu"
    description: str
    is_cuda = False  # Its memory is a real GPU's, across a bus.
    is_emulated = False  # No estimate of time holds for it.

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, tuple[str, ...], str], Kernel] = {}
        self._binaries: dict[str, bytes] = {}

    @cached_property
    def table(self) -> DriverTable:
        """The functions through which the C shim launches, copies and waits without Python."""
        return DriverTable(self.name.encode(), **self._driver())

    def trace(self, name: str) -> AbstractContextManager[object]:
        """Name the work inside the block for a profiler, where the device has one."""
        return nullcontext()

    @property
    def hardware(self) -> str:
        """Names the hardware and its driver, for the keys of what is measured on it."""
        return f"{self.description}; {system.processor_name()}"

    @abstractmethod
    def compiler(self) -> Compile:
        """Return a function that gives the code which `preload` takes.

        It can be pickled, and works in a process that has not opened the device.
        """

    def shared_word(self) -> Array:
        """Return one int32 of zero, which the host may write while a running kernel reads it."""
        return np.zeros(1, np.int32)

    def load(self, source: str, options: tuple[str, ...], entry: str) -> Kernel:
        """Return the kernel `entry`, which is `extern "C"`. It is compiled unless it is cached."""
        kernel = self._kernels.get((source, options, entry))
        if kernel is None:
            key = source_key(source, options)
            binary = self._binaries.get(key)
            try:
                kernel = self._load(source, options, entry, binary)
            except DeviceError as error:
                if binary is None:
                    raise
                # Code from a newer NVRTC can be too new for the driver, whatever its architecture.
                self._binaries.pop(key, None)
                warnings.warn(f"Stored code is compiled again, as {error}", stacklevel=2)
                kernel = self._load(source, options, entry, None)
            self._kernels[source, options, entry] = kernel
        return kernel

    def preload(self, binaries: Mapping[str, bytes]) -> None:
        """Offer machine code for this architecture, by `source_key`, in place of compiling."""
        self._binaries.update(binaries)

    def launch(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int = 0,
        stream: int = 0,
        cooperative: bool = False,
    ) -> None:
        """Queue a kernel. The arguments are copied, so the caller may reuse them at once."""
        counters.add("launches")
        kernel.launch(grid, block, args, shared_bytes, stream, cooperative)

    def synchronize(self, stream: int | None) -> None:
        """Wait for a stream, or with None for all of them."""
        counters.add("syncs")
        self._synchronize(stream)

    def download(self, to: Array, source: int, stream: int) -> None:
        """Fill a contiguous host array, and wait for it."""
        self.copy(to.ctypes.data, source, to.nbytes, stream)
        self.synchronize(stream)

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> Memory:
        """Return pooled memory for work on `stream`, aligned to 256 bytes and not zeroed."""

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy. Either side may be pageable host memory, which is done with on return."""

    @abstractmethod
    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        """Queue the setting of `nbytes` bytes to one value."""

    @abstractmethod
    def _driver(self) -> dict[str, int]:
        """Return the addresses in `table`, by the names of its fields."""

    @abstractmethod
    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        """Load a kernel from `binary` if that is given, and otherwise from its source."""

    @abstractmethod
    def _synchronize(self, stream: int | None) -> None: ...


class Gpu(Device):
    """A GPU, real or emulated."""

    index: int
    vendor_id: int
    limits: Limits

    def upload(self, to: int, source: Array, stream: int) -> None:
        """Copy from a host array, which the caller may reuse at once."""
        source = np.ascontiguousarray(source)
        self.copy(to, source.ctypes.data, source.nbytes, stream)

    def _zeros(self) -> int:
        """Allocate the block of zeros for `table`, and return its address. It is never freed."""
        address = self.malloc(ZEROS_BYTES)
        self.fill(address, 0, ZEROS_BYTES, 0)
        self._synchronize(0)
        return address

    def release_pooled(self, stream: int) -> None:
        """Give back what `allocate` keeps for a stream that is going away."""

    @abstractmethod
    def malloc(self, nbytes: int) -> int:
        """Return memory with no pool and no stream, for an allocator to manage."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Release what `malloc` gave. All work on it must be over."""

    @abstractmethod
    def create_stream(self) -> int:
        """Return a new stream, which is not ordered with stream 0."""

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def record(self, stream: int) -> Event:
        """Return an event that is done once the work queued so far is."""

    @abstractmethod
    def wait(self, stream: int, event: Event) -> None:
        """Make later work on `stream` follow `event`."""

    @abstractmethod
    def view(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object) -> Any:
        """Return a CuPy array (NumPy on the emulator) over memory that `owner` keeps alive."""

    @abstractmethod
    def using(self, stream: int) -> AbstractContextManager[object]:
        """Return a context in which operations on views are ordered with `stream`."""
