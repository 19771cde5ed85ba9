"""Emulated device memory, which the host cannot touch.

One file is mapped twice. Callers get addresses in a view with no access rights, so a stray host
read faults. Copies go through a writable alias. Kernels follow pointers that they find in tables,
so the view itself opens while one runs.
"""

import ctypes
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ..base import DeviceError

SPAN = 1 << 38
CAPACITY = 16 << 30
POISON = 0xA5
_POISONED_BYTES = 1 << 20  # Larger blocks give their pages back instead.
_OPEN = mmap.PROT_READ | mmap.PROT_WRITE


class EmulatedMemory:
    """Not thread-safe: the emulator's lock guards it."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        file = libc.memfd_create(b"ortgpu-emulator", 0)  # Conda's Python has no `os.memfd_create`.
        os.ftruncate(file, SPAN)
        self._maps = mmap.mmap(file, SPAN), mmap.mmap(file, SPAN)
        os.close(file)
        # These exports keep the mappings for as long as the process lives.
        self._exports = [ctypes.c_char.from_buffer(mapping) for mapping in self._maps]
        for export in self._exports:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(export))
        self._view, self._alias = map(ctypes.addressof, self._exports)
        self._protect = libc.mprotect
        self._protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        self._protect(self._view, SPAN, 0)
        self._top = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}
        self.used = 0

    def holds(self, address: int) -> bool:
        return 0 <= address - self._view < SPAN

    def writable(self, address: int) -> int:
        return address - self._view + self._alias if self.holds(address) else address

    def allocate(self, nbytes: int) -> int:
        room = _room(nbytes)
        if self.used + nbytes > CAPACITY or (not self._free[room] and self._top + room > SPAN):
            raise MemoryError(f"emulator: out of memory, allocating {nbytes:,} bytes")
        if self._free[room]:
            address = self._free[room].pop()
        else:
            address, self._top = self._view + self._top, self._top + room
        self._sizes[address] = nbytes
        self.used += nbytes
        ctypes.memset(self.writable(address), POISON, min(room, _POISONED_BYTES))
        return address

    def free(self, address: int) -> None:
        if address not in self._sizes:
            raise DeviceError(f"emulator: {address:#x} is not a live allocation")
        nbytes = self._sizes.pop(address)
        self.used -= nbytes
        room = _room(nbytes)
        if room > _POISONED_BYTES:
            self._maps[1].madvise(mmap.MADV_REMOVE, address - self._view, room)
        else:
            ctypes.memset(self.writable(address), POISON, room)
        self._free[room].append(address)

    @contextmanager
    def exposed(self) -> Iterator[None]:
        self._protect(self._view, SPAN, _OPEN)
        try:
            yield
        finally:
            self._protect(self._view, SPAN, 0)


def _room(nbytes: int) -> int:
    return max(mmap.PAGESIZE, 1 << nbytes.bit_length())
