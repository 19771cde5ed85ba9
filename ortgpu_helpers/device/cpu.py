"""The device interface of `base`, on the host's own memory and processor.

It has no streams: all work is done when a call returns.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import compiler, host, native
from .base import ZEROS_BYTES, Argument, Compile, Device, Kernel, Memory

_ALIGNMENT = 256  # Bytes, as `Device.allocate` promises.
_ZEROS = ctypes.create_string_buffer(ZEROS_BYTES)


class _HostMemory:
    """An aligned part of a slightly larger NumPy array."""

    def __init__(self, nbytes: int) -> None:
        self._buffer = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = self._buffer.ctypes.data
        self.ptr = start + -start % _ALIGNMENT


class _HostKernel:
    """A compiled function that is called as a GPU's kernel is, with pointers to its arguments.

    What stands for its stream is the address of the shim's `struct Host`.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self.handle = ctypes.cast(function, ctypes.c_void_p).value or 0
        function.restype, function.argtypes = None, [ctypes.c_void_p] * 2

    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: Sequence[Argument],
        shared_bytes: int,
        stream: int,
        cooperative: bool,
    ) -> None:
        words = np.array(args, np.uint64)
        pointers = words.ctypes.data + words.itemsize * np.arange(len(words))
        self._function(pointers.ctypes.data, stream)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return 1


def _compile(source: str, options: Sequence[str], entry: str) -> bytes:
    return compiler.binary(source, [*options, *compiler.LIBRARIES])


class Cpu(Device):
    """The host, whose kernels are C++ that the machine's compiler builds."""

    name = "cpu"

    def __init__(self) -> None:
        super().__init__()
        self.description = f"native code, with {host.instruction_set()} moves"

    def compiler(self) -> Compile:
        return _compile

    def allocate(self, nbytes: int, stream: int) -> Memory:
        return _HostMemory(nbytes)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        ctypes.memset(to, byte, nbytes)

    def synchronize(self, stream: int | None) -> None:
        """There is nothing to wait for, and so nothing to count."""

    _synchronize = synchronize

    def _driver(self) -> dict[str, int]:
        launch, copy = "ortgpu_host_launch", "ortgpu_host_copy"
        functions = native.addresses(
            host.library(), launch=launch, launch_cooperative=launch, copy=copy
        )
        return {**functions, "zeros": ctypes.addressof(_ZEROS)}

    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        return _HostKernel(compiler.load(binary or _compile(source, options, entry))[entry])
