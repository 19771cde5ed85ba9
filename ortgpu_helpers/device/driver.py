"""Asks NVIDIA's driver which GPUs there are, and sets a thread's context. It needs no CuPy."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Driver:
    """What the driver reports."""

    count: int = 0  # of GPUs
    cuda_version: int = 0  # 13000 for CUDA 13.0
    absence: str = ""  # why there is no GPU to use

    @property
    def extra(self) -> str:
        """Our extra that brings the CuPy for this driver."""
        return "cuda12" if 0 < self.cuda_version < 13000 else "cuda13"


@cache
def library() -> ctypes.CDLL:
    """Return the driver's library, without starting it. Raises `OSError` if there is none."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def probe() -> Driver:
    """Start the driver, and return what it reports. A child forked after this can use no GPU."""
    try:
        cuda = library()
    except OSError:
        return Driver(absence="no NVIDIA driver is installed")
    count, version, text = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        cuda.cuGetErrorName(status, ctypes.byref(text))
        cause = text.value.decode() if text.value else status
        return Driver(0, version.value, f"the NVIDIA driver finds no GPU ({cause})")
    return Driver(count.value, version.value)


@cache
def primary_context(index: int) -> int:
    """Return the context that CUDA's runtime, and so CuPy and ORT, use on a GPU."""
    cuda, device, context = library(), ctypes.c_int(), ctypes.c_void_p()
    status = cuda.cuDeviceGet(ctypes.byref(device), index)
    status = status or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if status or not context.value:
        raise RuntimeError(f"cuda:{index} has no context (CUDA driver error {status})")
    return context.value


@contextmanager
def keeping_current() -> Iterator[None]:
    """Give this thread its context back, or none if it had none, whatever the block chooses.

    Going back by `cudaSetDevice` would create a context on GPU 0 for a thread that never used it.
    """
    before = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(before))
    try:
        yield
    finally:
        library().cuCtxSetCurrent(before)


@contextmanager
def current(index: int) -> Iterator[None]:
    """Work on one GPU inside the block. CUDA's runtime follows the driver's context."""
    with keeping_current():
        library().cuCtxSetCurrent(ctypes.c_void_p(primary_context(index)))
        yield
