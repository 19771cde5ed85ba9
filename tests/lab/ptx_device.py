"""A GPU whose kernels are real PTX, run by ptxlab, with a card's 132 multiprocessors.

It faults on a stray or misaligned access, on a race in shared memory, and on a read of unwritten
shared memory. It also notes how much of each allocation was loaded, and how widely.
"""

import ctypes
import re
import traceback
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import ptxlab
from ptxlab import memory

from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.device.base import Gpu
from ortgpu_helpers.fuse.cuda.cards import limits_of


class Lab(Gpu):
    name = description = "ptxlab"
    is_emulated = True

    def __init__(self, multiprocessors=132):
        super().__init__()
        self.limits = replace(limits_of("sm_90"), multiprocessors=multiprocessors)
        self.memory, self.launches = ptxlab.Memory(), []
        self._loaded, self._zero = [], ctypes.create_string_buffer(256)

    def _driver(self):
        """What the shim calls."""

        def launch(handle, blocks, _y, _z, threads, _v, _w, shared_bytes, _stream, pointers):
            count, run = self._loaded[handle]
            args = [np.uint64(pointers[k][0]) for k in range(count)]
            run((blocks, 1, 1), (threads, 1, 1), args, shared_bytes)

        def checked(function, *types):
            def call(*args):
                try:
                    function(*args)
                except Exception:
                    traceback.print_exc()
                    return 1
                return 0

            return CFUNCTYPE(c_int, *types)(call)

        launcher = checked(launch, c_size_t, *[c_uint] * 7, c_size_t, POINTER(POINTER(c_size_t)))
        self._calls = {
            "launch": launcher,
            "launch_cooperative": launcher,
            "copy": checked(self.copy, *[c_size_t] * 4),
            "explain": checked(lambda: None),
        }
        found = {name: ctypes.cast(x, ctypes.c_void_p).value for name, x in self._calls.items()}
        return {**found, "zeros": ctypes.addressof(self._zero)}

    def allocate(self, nbytes, stream):
        array = self.memory.copy(np.full(nbytes, 0xFF, np.uint8), writable=True)
        return SimpleNamespace(ptr=array.ctypes.data)

    def shared_word(self):
        return self.memory.copy(np.zeros(1, np.int32), writable=True)

    def copy(self, to, source, nbytes, stream):
        ctypes.memmove(to, source, nbytes)

    def fill(self, to, byte, nbytes, stream):
        ctypes.memset(to, byte, nbytes)

    def create_stream(self):
        self.memory = ptxlab.Memory()
        return 0

    def destroy_stream(self, stream):
        pass

    def _synchronize(self, stream):
        pass

    def _load(self, source, options, entry, binary):
        text = nvrtc.compile(source, options, "compute_90").decode().rstrip("\0")
        module = ptxlab.Module(text)

        def launch(grid, block, args, shared_bytes):
            starts = np.sort([array.ctypes.data for array, _ in self.memory.mapped])
            sizes = {array.ctypes.data: array.nbytes for array, _ in self.memory.mapped}
            loaded, check = Counter(), memory.GlobalSpace.check

            def noting(space, address, size, lanes, writes):
                if not writes:
                    start = starts[np.searchsorted(starts, address[0], "right") - 1]
                    loaded[sizes[start], size] += size * len(address)
                check(space, address, size, lanes, writes)

            memory.GlobalSpace.check = noting
            try:
                report = ptxlab.launch(
                    *(module, entry, grid, block, args, shared_bytes, self.memory),
                    max_dynamic_shared=shared_bytes,
                    max_steps=10**7,
                    cooperative=True,
                )
            finally:
                memory.GlobalSpace.check = check
            self.launches.append(SimpleNamespace(report=report, blocks=grid[0], loaded=loaded))

        self._loaded.append((len(re.findall(rf"\.param .* {entry}_param_", text)), launch))
        return SimpleNamespace(
            handle=len(self._loaded) - 1, resident_blocks=lambda *_: 2 * self.limits.multiprocessors
        )


Lab.__abstractmethods__ = frozenset()
