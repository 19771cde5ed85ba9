"""The back end for each device."""

from ..device import Device, Gpu
from .backend import Backend
from .cuda.variants import CudaBackend


def backend_for(device: Device) -> Backend | None:
    return CudaBackend(device.limits) if isinstance(device, Gpu) else None
