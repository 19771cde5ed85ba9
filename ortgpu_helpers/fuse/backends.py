"""Gives the back end that writes kernels for a device."""

import os
from collections.abc import Mapping

from ..device import Device, Gpu, compiler
from .backend import Backend
from .cpu import processor
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend

PARALLEL_SCAN = "ortgpu_helpers.parallel_scan"
"""A session's config entry. With "0", a GPU takes the steps of a recurrence in their order."""


def backend_for(
    device: Device,
    threads: int = 0,
    config: Mapping[str, str] = {},
    *,
    standalone: bool = False,
    measures: bool = False,
) -> Backend | str:
    """Return a device's back end, or the reason why it has none, such as a missing compiler.

    With 0 `threads`, the CPU takes as many as the process may use. `config` has the session's
    config entries. In `standalone` mode, a loop that a GPU does not fuse runs on the CPU.
    `measures` says that the session will time the candidates against ORT.
    """
    if isinstance(device, Gpu):
        scan = config.get(PARALLEL_SCAN, "1")
        if scan not in ("0", "1"):
            raise ValueError(f"the config entry {PARALLEL_SCAN!r} must be '0' or '1', not {scan!r}")
        on_cpu = standalone and device.is_cuda
        return CudaBackend(device.limits, parallel_scan=scan == "1", cpu_alternative=on_cpu)
    absence = compiler.absence()
    if absence:
        return absence
    return CpuBackend(
        processor.best(), threads or len(os.sched_getaffinity(0)), is_hopeful=measures
    )
