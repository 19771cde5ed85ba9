"""The `OrtEpFactory` of one target: the device that it shows to ORT, and its providers."""

import ctypes
import re
from collections.abc import Callable, Sequence

from ..fuse.context import stored
from ..version import __version__
from . import state
from .capi import api, native
from .capi.native import Struct, slot
from .copies import Transfer
from .provider import Provider
from .standalone.allocator import Decoy, Shared
from .standalone.streams import Stream, Streams
from .state import State, Target

_CPU, _GPU = 0, 1  # both OrtHardwareDeviceType and OrtMemoryInfoDeviceType
_NOBODY = 0x0E3B  # a vendor id that no device has
_NOT_APPLICABLE, _OPTIMAL, _UNSUPPORTED = 0, 1, 3  # OrtCompiledModelCompatibility
_VENDOR = "ortgpu_helpers"


def _memory_info(name: str, vendor: int, index: int) -> int:
    return api.get("CreateMemoryInfo_V2", name.encode(), _GPU, vendor, index, 0, 0, 0)


class Factory(Struct):
    layout = "OrtEpFactory"

    def __init__(
        self, name: str, target: Target, domains: Callable[[], Sequence[int]], *, listed: bool
    ) -> None:
        """One that is not `listed` shows no device, as another of its name already does."""
        gpu = target.gpu
        super().__init__(
            GetName=name,
            GetVendor=_VENDOR,
            GetVendorId=gpu.vendor_id if gpu else 0,
            GetVersion=__version__,
            IsStreamAware=target.mode == "standalone",
        )
        self.name, self.target, self.listed, self._domains = name, target, listed, domains
        self._standalone = Streams(gpu) if gpu and target.mode == "standalone" else None
        # Like the hardware device, these stay: ORT may hold them after the factory has gone.
        self._session_memory = 0
        self._memory = api.get("AllocatorGetInfo", api.get("GetAllocatorWithDefaultOptions"))
        if gpu:
            label = "Cuda" if gpu.is_cuda else "OrtGpuEmulator"
            self._memory = self._session_memory = _memory_info(label, gpu.vendor_id, gpu.index)
            if target.mode == "guest":  # The first provider to name a device allocates on it.
                self._session_memory = _memory_info("OrtGpuGuest", _NOBODY, gpu.index)

    @slot("GetSupportedDevices")
    def get_devices(self, _found: int, _count: int, out: int, room: int, made: int) -> None:
        api.put(made, 0)
        if not self.listed or not room:
            return
        gpu, vendor = self.target.gpu, _VENDOR.encode()
        ids = (_GPU, gpu.vendor_id, gpu.index) if gpu else (_CPU, 0, 0)
        hardware = api.get("CreateHardwareDevice", *ids, vendor, None)
        device = api.get("CreateEpDevice", self.address, hardware, None, None)
        if gpu:
            api.call("EpDevice_AddAllocatorInfo", device, self._memory)
        api.put(out, device)
        api.put(made, 1)

    @slot("CreateEp")
    def create_provider(
        self, _devices: int, _metadata: int, _count: int, options: int, _logger: int, out: int
    ) -> None:
        session = state.pending.get() or State()
        entries = api.get("GetSessionOptionsConfigEntries", options)
        session.config = api.read_pairs(entries)
        api.value("ReleaseKeyValuePairs", entries)
        api.put(
            out,
            Provider(
                self.target, session, self._standalone, self._session_memory, self._memory
            ).address,
        )

    @slot("ReleaseEp", native.PLAIN)
    def release_provider(self, provider: int) -> None:
        native.find(provider).release()

    @slot("ValidateCompiledModelCompatibilityInfo")
    def validate(self, _devices: int, _count: int, info: int, out: int) -> None:
        found = re.match(r"ortgpu_helpers;format=([0-9]{1,9})", api.text_at(info))
        verdict = _NOT_APPLICABLE
        if found:
            verdict = _OPTIMAL if int(found[1]) <= stored.VERSION else _UNSUPPORTED
        ctypes.c_int.from_address(out).value = verdict

    @slot("CreateAllocator")
    def create_shared_allocator(self, _info: int, _options: int, out: int) -> None:
        made = Shared(self._standalone, self._memory) if self._standalone else None
        api.put(out, (made or Decoy(self._session_memory)).address)

    @slot("ReleaseAllocator", native.PLAIN)
    def release_allocator(self, allocator: int) -> None:
        native.find(allocator).release()

    @slot("CreateDataTransfer")
    def create_transfer(self, out: int) -> None:
        api.put(out, Transfer(own.gpu, own.link).address if (own := self._standalone) else 0)

    @slot("CreateSyncStreamForDevice")
    def create_stream(self, _place: int, _options: int, out: int) -> None:
        api.put(out, Stream(own.gpu, own.link, None).address if (own := self._standalone) else 0)

    @slot("GetNumCustomOpDomains")
    def count_domains(self, out: int) -> None:
        api.put(out, len(self._domains()))

    @slot("GetCustomOpDomains")
    def get_domains(self, out: int, room: int) -> None:
        for index, domain in enumerate(self._domains()[:room]):
            api.put(out, domain, index)
