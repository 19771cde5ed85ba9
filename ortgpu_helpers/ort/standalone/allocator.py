"""Standalone mode's allocators. A session's own works in native/standalone/allocator.c."""

from ctypes import byref
from typing import ClassVar

from ...device import Gpu
from ...device.native import DeviceLink, allocated, function
from ..capi import native
from ..capi.native import Struct, hook, slot
from .streams import Streams


class Allocator(Struct):
    layout = "OrtAllocator"
    in_shim: ClassVar = {"Alloc": "allocate", "AllocOnStream": "allocate_on_stream", "Free": "free"}

    def __init__(self, gpu: Gpu, way: DeviceLink, info: int) -> None:
        super().__init__(Info=info)
        self._gpu = gpu
        self.set_own(way, self.grow, self.shrink, allocated(function("new_pool", 0)()))

    @hook(native.MEMORY)
    def grow(self, nbytes: int) -> int:
        function("trim", 1)(self.address)
        return self._gpu.malloc(nbytes)

    @hook(native.PLAIN)
    def shrink(self, address: int) -> None:
        self._gpu.free(address)

    def release(self) -> None:
        function("free_pool", 1)(self.address)
        super().release()


class Shared(Struct):
    """The allocator that ORT shares among sessions and users, whose streams we cannot see.

    It keeps no pool: the driver's free waits for whatever still uses the memory.
    """

    layout = "OrtAllocator"

    def __init__(self, streams: Streams, info: int) -> None:
        super().__init__(Info=info)
        self._streams = streams

    @slot("Alloc", native.MEMORY)
    def allocate(self, nbytes: int) -> int:
        return self._streams.gpu.malloc(max(nbytes, 1))

    @slot("Free", native.PLAIN)
    def free(self, address: int) -> None:
        if address:
            function("outwait", 1)(byref(self._streams.link))
            self._streams.gpu.free(address)


class Decoy(Struct):
    """What a guest offers: ORT insists on an allocator, but this one's device is nobody's."""

    layout = "OrtAllocator"

    def __init__(self, info: int) -> None:
        super().__init__(Info=info, Alloc=0, Free=0)
