"""The device interface of `base`, on a real GPU.

This is the only file that imports CuPy. It only translates calls and errors, and decides nothing.
"""

import ctypes
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from math import prod
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import cupy
import numpy as np
from cuda.pathfinder import (
    DynamicLibNotFoundError,
    find_nvidia_header_directory,
    load_nvidia_dynamic_lib,
)
from cupy.cuda import driver, nvtx, runtime
from cupy.cuda.compiler import CompileException
from cupy_backends.cuda.libs import nvrtc

from . import counters, native
from .base import Argument, Array, Compile, DeviceError, Event, Gpu, Kernel, Limits, Memory
from .driver import current, library, primary_context, probe

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Cuda | _CudaKernel")

_OUT_OF_MEMORY = 2  # in both the runtime's and the driver's codes
# These device attributes are in kHz. CUDA 13 took them out of the device's properties.
_CLOCK, _MEMORY_CLOCK = 13, 36
_TRANSFERS_PER_CYCLE = 2  # A GPU's memory moves data on both edges of its clock.
_NVIDIA_PCI_ID = 0x10DE

_log = logging.getLogger("ortgpu_helpers")


def nvrtc_version() -> tuple[int, int]:
    major, minor = nvrtc.getVersion()
    return major, minor


def nvrtc_architectures() -> list[int]:
    return list(nvrtc.getSupportedArchs())


def run_nvrtc(source: str, flags: list[str], *, ptx: bool) -> bytes:
    """Compile CUDA source to PTX or a cubin. Raises `DeviceError` with the compiler's log."""
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, flags)
        # CuPy takes the last byte of both for a terminator, but a cubin's is part of the file.
        return bytes(nvrtc.getPTX(program) if ptx else nvrtc.getCUBIN(program) + b"\0")
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def header_folder() -> str | None:
    """Return where CuPy finds the CUDA runtime's headers, or None if it does not."""
    folder: str | None = find_nvidia_header_directory("cudart")
    return folder


class _BorrowedStream:
    """The handle of a stream that someone else owns, in both of the forms that CuPy takes."""

    __slots__ = ("ptr",)

    def __init__(self, handle: int) -> None:
        self.ptr = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def _on_device(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Run with our GPU current, leave the thread's own choice alone, and translate errors."""

    @wraps(method)
    def call(self: S, /, *args: P.args, **keywords: P.kwargs) -> R:
        try:
            if runtime.getDevice() == self.index:
                return method(self, *args, **keywords)
            with current(self.index):
                return method(self, *args, **keywords)
        except (runtime.CUDARuntimeError, driver.CUDADriverError, CompileException) as error:
            kind = MemoryError if getattr(error, "status", 0) == _OUT_OF_MEMORY else DeviceError
            raise kind(f"cuda:{self.index}: {error}") from error

    return call


@cache
def raw_kernel(source: str, options: tuple[str, ...], entry: str) -> Any:
    """Return a RawKernel. Making it needs no GPU, as CuPy compiles it at its first use on each."""
    return cupy.RawKernel(source, entry, (*options, "--std=c++17"))


class _Prebuilt(cupy.RawKernel):  # type: ignore[misc]
    """A RawKernel whose machine code is given: stored, or compiled with subnormals kept.

    `RawModule(path=)` would do the same, but needs a file that lasts, and drops the source.
    """

    def __init__(self, source: str, options: tuple[str, ...], entry: str, binary: bytes) -> None:
        super().__init__(source, entry, options)
        module = cupy.cuda.Module()
        module.load(binary)
        self._function = module.get_function(entry)

    @property
    def kernel(self) -> Any:
        return self._function


class _CompileCounter:
    """A log stream that counts compiles. CuPy writes to it only if its cache lacks the kernel."""

    def __init__(self, entry: str) -> None:
        self._entry = entry

    def write(self, _text: str) -> None:
        counters.add("compiles")
        _log.info("Compiled the CUDA kernel %s with CuPy", self._entry)


class _CudaKernel:
    """A loaded RawKernel, which may use all the shared memory that a block can have."""

    def __init__(self, gpu: "Cuda", raw: Any) -> None:
        self.index, self.raw, self._function = gpu.index, raw, raw.kernel
        self.handle, self._multiprocessors = int(self._function.ptr), gpu.limits.multiprocessors
        raw.max_dynamic_shared_size_bytes = gpu.limits.shared_bytes - raw.shared_size_bytes

    @_on_device
    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int,
        stream: int,
        cooperative: bool,
    ) -> None:
        self._function(grid, block, args, shared_bytes, _BorrowedStream(stream), cooperative)

    @_on_device
    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        runtime.memGetInfo()  # Gives a new thread the context that the driver call needs.
        per_multiprocessor = driver.occupancyMaxActiveBlocksPerMultiprocessor(
            self._function.ptr, threads, shared_bytes
        )
        return int(per_multiprocessor) * self._multiprocessors


def _compile_for(
    compile: Callable[[str, Sequence[str], str], bytes],
    arch: str,
    source: str,
    options: Sequence[str],
    entry: str,
) -> bytes:
    return compile(source, options, arch)


class Cuda(Gpu):
    """One NVIDIA GPU. `compile(source, options, arch)` gives the machine code of fused loops."""

    is_cuda = True
    vendor_id = _NVIDIA_PCI_ID

    def __init__(self, index: int, compile: Callable[[str, Sequence[str], str], bytes]) -> None:
        super().__init__()
        self.name, self.index, self._compile = f"cuda:{index}", index, compile
        try:
            card = runtime.getDeviceProperties(index)
            hertz = 1e3 * runtime.deviceGetAttribute(_CLOCK, index)
            memory_hertz = 1e3 * runtime.deviceGetAttribute(_MEMORY_CLOCK, index)
        except runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"CuPy cannot use {self.name} ({error}). Run: ortgpu-helpers doctor"
            ) from error
        arch = f"sm_{card['major']}{card['minor']}"
        self.description = f"{card['name'].decode()}, {arch}"
        self.limits = Limits(
            arch,
            card["multiProcessorCount"],
            card["sharedMemPerBlockOptin"],
            hertz=hertz,
            bandwidth=_TRANSFERS_PER_CYCLE * memory_hertz * card["memoryBusWidth"] / 8,
            cache_bytes=card["l2CacheSize"],
        )

    @property
    def hardware(self) -> str:
        return f"{super().hardware}; {self.limits}; CUDA {probe().cuda_version}"

    def compiler(self) -> Compile:
        return partial(_compile_for, self._compile, self.limits.arch)

    @_on_device
    def allocate(self, nbytes: int, stream: int) -> Memory:
        with self._wrap(stream):
            buffer: Memory = cupy.cuda.alloc(nbytes)
        return buffer

    @_on_device
    def shared_word(self) -> Array:
        """Return a word of pinned host memory, which has the same address on the GPU."""
        word = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
        word[0] = 0
        return word

    @_on_device
    def release_pooled(self, stream: int) -> None:
        if stream:  # The default stream's share of the pool is the user's.
            cupy.get_default_memory_pool().free_all_blocks(_BorrowedStream(stream))

    @_on_device
    def malloc(self, nbytes: int) -> int:
        return int(runtime.malloc(nbytes))

    @_on_device
    def free(self, address: int) -> None:
        runtime.free(address)

    @_on_device
    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, stream)

    @_on_device
    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        if nbytes:
            runtime.memsetAsync(to, byte, nbytes, stream)

    @_on_device
    def create_stream(self) -> int:
        return int(runtime.streamCreateWithFlags(runtime.streamNonBlocking))

    @_on_device
    def destroy_stream(self, stream: int) -> None:
        runtime.streamDestroy(stream)

    @_on_device
    def record(self, stream: int) -> Event:
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, stream)
        recorded: Event = event
        return recorded

    @_on_device
    def wait(self, stream: int, event: Any) -> None:
        runtime.streamWaitEvent(stream, event.ptr, 0)

    @_on_device
    def view(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object) -> Any:
        nbytes = prod(shape) * dtype.itemsize
        if not nbytes:
            return cupy.ndarray(tuple(shape), dtype)
        memory = cupy.cuda.UnownedMemory(address, nbytes, owner, self.index)
        return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, 0))

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        with current(self.index), self._wrap(stream):
            yield

    @contextmanager
    def trace(self, name: str) -> Iterator[None]:
        nvtx.RangePush(name)
        try:
            yield
        finally:
            nvtx.RangePop()

    @_on_device
    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], stream: int) -> Any:
        """Return a CuPy array from CuPy's pool, which files it under `stream`."""
        if stream == self.current_stream():
            return cupy.ndarray(shape, dtype)
        with self._wrap(stream):
            return cupy.ndarray(shape, dtype)

    def current_stream(self) -> int:
        """Return the handle of this thread's current CuPy stream on this GPU."""
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def index_of(self, address: int) -> int:
        """Return the GPU that holds an address, or the current one for an empty array's null."""
        if not address:
            return int(runtime.getDevice())
        attributes = runtime.pointerGetAttributes(address)
        if not attributes.devicePointer:
            raise ValueError(f"address {address:#x} is not in GPU memory")
        return int(attributes.device)

    def _wrap(self, stream: int) -> Any:
        return cupy.cuda.Stream.from_external(_BorrowedStream(stream))

    def _driver(self) -> dict[str, int]:
        functions = native.addresses(
            library(),
            launch="cuLaunchKernel",
            launch_cooperative="cuLaunchCooperativeKernel",
            copy="cuMemcpyAsync",
            wait="cuStreamSynchronize",
            explain="cuGetErrorString",
            push="cuCtxPushCurrent_v2",
            pop="cuCtxPopCurrent_v2",
        )
        with suppress(DynamicLibNotFoundError):  # CuPy has its own runtime, and needs no other.
            cudart = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)
            functions |= native.addresses(
                cudart, allocate="cudaMalloc", clear_error="cudaGetLastError"
            )
        return {**functions, "context": primary_context(self.index), "zeros": self._zeros()}

    @_on_device
    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        runtime.memGetInfo()  # Gives a new thread the context that loading needs.
        # CuPy's compiler flushes subnormals, whatever the options say.
        if binary is None and "--ftz=false" not in options:
            raw = raw_kernel(source, options, entry)
            try:
                raw.compile(_CompileCounter(entry))
                return _CudaKernel(self, raw)
            except OSError as error:  # Our own way to compile needs no disk.
                warnings.warn(
                    f"CuPy cannot write its files ({error.strerror}). "
                    "Set CUPY_CACHE_DIR and TMPDIR to writable folders.",
                    stacklevel=1,
                )
        binary = binary or self._compile(source, options, self.limits.arch)
        return _CudaKernel(self, _Prebuilt(source, options, entry, binary))

    @_on_device
    def _synchronize(self, stream: int | None) -> None:
        if stream is None:
            runtime.deviceSynchronize()
        else:
            runtime.streamSynchronize(stream)

    def raw_kernel(self, source: str, options: tuple[str, ...], entry: str) -> Any:
        """Return the RawKernel that `load` launches."""
        return cast(_CudaKernel, self.load(source, options, entry)).raw
