"""The back end for each device."""

import os

from ..device import Device, Gpu, compiler
from .backend import Backend
from .cpu import processor
from .cpu.backend import CpuBackend
from .cuda.variants import CudaBackend


def backend_for(device: Device, threads: int = 0) -> Backend | str:
    """Or why it has none. With 0 `threads`, as many as the process may use."""
    if isinstance(device, Gpu):
        return CudaBackend(device.limits)
    return compiler.absence() or CpuBackend(
        processor.best(), threads or len(os.sched_getaffinity(0))
    )
