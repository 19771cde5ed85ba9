"""The host's own memory and processor. It has no streams: all work is done when a call returns."""

import ctypes

import numpy as np

from .base import Device, DeviceError, Kernel, Memory

_ALIGNMENT = 256


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        self._room = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.ptr = -(-self._room.ctypes.data // _ALIGNMENT) * _ALIGNMENT


class Cpu(Device):
    name = "cpu"
    description = "NumPy and plain copies"

    def allocate(self, nbytes: int, stream: int) -> Memory:
        return _HostMemory(nbytes)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        ctypes.memset(to, byte, nbytes)

    def synchronize(self, stream: int | None) -> None:
        """There is nothing to wait for, and so nothing to count."""

    _synchronize = synchronize

    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        raise DeviceError("the cpu device runs no kernels")
