"""The `OrtAllocator`s that we give to ONNX Runtime (ORT)."""

from ctypes import byref
from typing import ClassVar

from ...device import Gpu
from ...device.native import DeviceLink, allocated, function
from ..capi import fields
from ..capi.native import Returns, Struct, hook, slot
from .streams import Streams


class Allocator(Struct):
    """A session's pool of GPU memory, which native/standalone/allocator.c manages."""

    layout = "OrtAllocator"
    shim_slots: ClassVar = {
        "Alloc": "allocate",
        "AllocOnStream": "allocate_on_stream",
        "Free": "free",
    }

    def __init__(self, gpu: Gpu, link: DeviceLink, memory_info: int) -> None:
        super().__init__(Info=memory_info)
        self._gpu = gpu
        self.set_fields(
            fields.Allocator,
            link=link,
            retry_allocation=self.retry_allocation,
            free_block=self.free_block,
            pool=allocated(function("new_pool", 0)()),
        )

    @hook(Returns.MEMORY)
    def retry_allocation(self, nbytes: int) -> int:
        """Give the pool's free blocks back to the device, and then ask it again for a new one."""
        function("trim", 1)(self.address)
        return self._gpu.malloc(nbytes)

    @hook(Returns.PLAIN)
    def free_block(self, address: int) -> None:
        self._gpu.free(address)

    def release(self) -> None:
        function("free_pool", 1)(self.address)
        super().release()


class SharedAllocator(Struct):
    """The allocator that ORT shares among sessions and users, whose streams we cannot see.

    It keeps no pool, because only the driver's own free waits for all that may use the memory.
    """

    layout = "OrtAllocator"

    def __init__(self, streams: Streams, memory_info: int) -> None:
        super().__init__(Info=memory_info)
        self._streams = streams

    @slot("Alloc", Returns.MEMORY)
    def allocate(self, nbytes: int) -> int:
        return self._streams.gpu.malloc(max(nbytes, 1))  # A null address would mean failure.

    @slot("Free", Returns.PLAIN)
    def free(self, address: int) -> None:
        if address:
            function("wait_before_free", 1)(byref(self._streams.link))
            self._streams.gpu.free(address)


class PlaceholderAllocator(Struct):
    """An allocator that is never used, for a device that does not exist.

    ORT insists that a GPU provider offer one, but a guest works in the CUDA provider's memory.
    """

    layout = "OrtAllocator"

    def __init__(self, memory_info: int) -> None:
        super().__init__(Info=memory_info, Alloc=0, Free=0)
