"""The GPU memory that a session beside the CUDA provider sets aside for small scratch."""

import ctypes

from ..device import Gpu


class Slab(ctypes.Structure):
    """The `struct Slab` of native/run/scratch.h. The shim allocates its memory on first use."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("address", "stream", "in_use"))


class Slabs(ctypes.Array[Slab]):
    _type_, _length_ = Slab, 8

    def free(self, gpu: Gpu) -> None:
        """No run may be under way. The driver waits for kernels that are still queued."""
        for slab in self:
            if slab.address:
                gpu.free(slab.address)
