"""The `OrtEpFactory` of one target.

ONNX Runtime (ORT) keeps a factory for as long as the library is registered. It asks the factory
which device it serves, for a provider for each session, and for what sessions share: an allocator,
a data transfer and the custom ops.
"""

import ctypes
from collections.abc import Callable, Sequence

from ..fuse.context import stored
from ..version import __version__
from . import contexts, state
from .capi import api, native
from .capi.native import Returns, Struct, slot
from .copies import Transfer
from .provider import Provider
from .standalone.allocator import PlaceholderAllocator, SharedAllocator
from .standalone.streams import Stream, Streams
from .state import State, Target

_CPU, _GPU = 0, 1  # in both OrtHardwareDeviceType and OrtMemoryInfoDeviceType
_UNUSED_VENDOR_ID = 0x0E3B  # No real device has it.
_NOT_APPLICABLE, _OPTIMAL, _UNSUPPORTED = 0, 1, 3  # OrtCompiledModelCompatibility
_VENDOR = "ortgpu_helpers"


def _gpu_memory_info(name: str, vendor_id: int, index: int) -> int:
    """Return a new OrtMemoryInfo for the ordinary memory of a GPU."""
    memory_type = alignment = allocator_type = 0  # ORT's defaults
    return api.get(
        "CreateMemoryInfo_V2",
        *(name.encode(), _GPU, vendor_id, index),
        *(memory_type, alignment, allocator_type),
    )


def _memory_infos(target: Target) -> tuple[int, int]:
    """Return the OrtMemoryInfos of our kernels' memory, and of the allocator that we offer.

    They are never released, as ORT may hold them after the factory has gone.
    """
    gpu = target.gpu
    if gpu is None:
        return api.get("AllocatorGetInfo", api.get("GetAllocatorWithDefaultOptions")), 0
    name = "Cuda" if gpu.is_cuda else "OrtGpuEmulator"
    device_memory = _gpu_memory_info(name, gpu.vendor_id, gpu.index)
    if target.mode != "guest":
        return device_memory, device_memory
    # The first provider that offers an allocator for a device allocates for all. That must be the
    # CUDA provider, so ours is for a device that does not exist.
    return device_memory, _gpu_memory_info("OrtGpuGuest", _UNUSED_VENDOR_ID, gpu.index)


class Factory(Struct):
    """Shows one device to ORT, and makes the providers that run on it."""

    layout = "OrtEpFactory"

    def __init__(
        self, name: str, target: Target, domains: Callable[[], Sequence[int]], *, listed: bool
    ) -> None:
        """`domains` returns the OrtCustomOpDomains of the built-in ops.

        A factory that is not `listed` shows no device, because another of its name already does.
        """
        gpu, is_standalone = target.gpu, target.mode == "standalone"
        super().__init__(
            GetName=name,
            GetVendor=_VENDOR,
            GetVendorId=gpu.vendor_id if gpu else 0,
            GetVersion=__version__,
            IsStreamAware=is_standalone,
        )
        self.name = name
        self.target = target
        self.listed = listed
        self._domains = domains
        self._streams = Streams(gpu) if gpu and is_standalone else None
        self._device_memory, self._allocator_memory = _memory_infos(target)

    @slot("GetSupportedDevices")
    def get_devices(
        self, _hardware: int, _hardware_count: int, out: int, capacity: int, out_count: int
    ) -> None:
        """Give ORT our one OrtEpDevice. We describe its hardware, which ORT may not have found."""
        api.put(out_count, 0)
        if not self.listed or not capacity:
            return
        gpu = self.target.gpu
        identity = (_GPU, gpu.vendor_id, gpu.index) if gpu else (_CPU, 0, 0)
        hardware = api.get("CreateHardwareDevice", *identity, _VENDOR.encode(), None)
        device = api.get("CreateEpDevice", self.address, hardware, None, None)
        if gpu:
            api.call("EpDevice_AddAllocatorInfo", device, self._device_memory)
        api.put(out, device)
        api.put(out_count, 1)

    @slot("CreateEp")
    def create_provider(
        self, _devices: int, _metadata: int, _count: int, options: int, _logger: int, out: int
    ) -> None:
        """Make a session's provider. A session that is not one of ours gets a default `State`."""
        session_state = state.pending.get() or State()
        entries = api.get("GetSessionOptionsConfigEntries", options)
        session_state.config = api.read_pairs(entries)
        api.value("ReleaseKeyValuePairs", entries)
        provider = Provider(
            self.target, session_state, self._streams, self._allocator_memory, self._device_memory
        )
        api.put(out, provider.address)

    @slot("ReleaseEp", Returns.PLAIN)
    def release_provider(self, provider: int) -> None:
        native.find(provider).release()

    @slot("ValidateCompiledModelCompatibilityInfo")
    def validate(self, _devices: int, _count: int, info: int, out: int) -> None:
        """Tell ORT whether this release can load a compiled model with that metadata."""
        version = contexts.format_version(api.text_at(info))
        if version is None:
            verdict = _NOT_APPLICABLE
        elif version <= stored.VERSION:
            verdict = _OPTIMAL
        else:
            verdict = _UNSUPPORTED
        ctypes.c_int.from_address(out).value = verdict

    @slot("CreateAllocator")
    def create_shared_allocator(self, _info: int, _options: int, out: int) -> None:
        """Make the allocator for memory that belongs to no session, such as a user's OrtValue."""
        if self._streams:
            api.put(out, SharedAllocator(self._streams, self._device_memory).address)
        else:
            api.put(out, PlaceholderAllocator(self._allocator_memory).address)

    @slot("ReleaseAllocator", Returns.PLAIN)
    def release_allocator(self, allocator: int) -> None:
        """Release a shared allocator, or one that a provider has made."""
        native.find(allocator).release()

    @slot("CreateDataTransfer")
    def create_transfer(self, out: int) -> None:
        """Make the object that copies to and from the GPU, if no CUDA provider does that."""
        streams = self._streams
        api.put(out, Transfer(streams.gpu, streams.link).address if streams else 0)

    @slot("CreateSyncStreamForDevice")
    def create_stream(self, _device: int, _options: int, out: int) -> None:
        """Make a stream that belongs to no session, in standalone mode."""
        streams = self._streams
        api.put(out, Stream(streams.gpu, streams.link, None).address if streams else 0)

    @slot("GetNumCustomOpDomains")
    def count_domains(self, out: int) -> None:
        api.put(out, len(self._domains()))

    @slot("GetCustomOpDomains")
    def get_domains(self, out: int, capacity: int) -> None:
        for index, domain in enumerate(self._domains()[:capacity]):
            api.put(out, domain, index)
