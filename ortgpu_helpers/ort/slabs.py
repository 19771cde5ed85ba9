"""The GPU memory that a session beside the CUDA provider keeps for small scratch.

A slab is a block that only one stream uses, so that runs on that stream can reuse it without a
wait. native/run/scratch.c allocates and lends slabs. Python owns their table, and frees them.
"""

import ctypes

from ..device import Gpu


class Slab(ctypes.Structure):
    """The `struct Slab` of native/run/scratch.h. Its address is 0 until it is first used."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("address", "stream", "in_use"))


class Slabs(ctypes.Array[Slab]):
    """The slabs of one session."""

    _type_ = Slab
    _length_ = 8  # the shim's SLABS

    def free(self, gpu: Gpu) -> None:
        """Free them all. No run may be under way, but the driver waits for queued kernels."""
        for slab in self:
            if slab.address:
                gpu.free(slab.address)
