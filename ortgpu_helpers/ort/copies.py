"""Copies between host and device: ORT's data transfer, and the two copy nodes."""

from ..device import Gpu, counters, driver
from .capi import api, native, values
from .capi.native import Struct, slot
from .standalone.streams import Stream, Streams

_CPU, _GPU = 0, 1  # OrtMemoryInfoDeviceType


def _copy(streams: Streams, source: values.OrtTensor, to: values.OrtTensor, handle: int) -> None:
    """On a stream of ours it is only queued."""
    if source.nbytes != to.nbytes or source.type == values.STRING_TYPE:
        raise ValueError(f"{source} cannot be copied to {to} on {streams.gpu.name}")
    if not source.nbytes:
        return
    if not handle:
        for stream in streams.suspects():
            stream.drain()
    with streams.working(handle):
        streams.gpu.copy(to.address, source.address, source.nbytes, handle)
    if handle not in streams.by_handle:
        streams.gpu.synchronize(handle)


class Transfer(Struct):
    layout = "OrtDataTransferImpl"

    def __init__(self, streams: Streams) -> None:
        super().__init__()
        self._streams = streams

    def _kind(self, place: int) -> int | None:
        """Host memory, our GPU's, or neither."""
        kind, gpu = api.int32("MemoryDevice_GetDeviceType", place), self._streams.gpu
        if kind == _CPU:
            return kind
        ids = (api.int32(f"MemoryDevice_Get{name}Id", place) for name in ("Vendor", "Device"))
        return kind if (kind, *ids) == (_GPU, gpu.vendor_id, gpu.index) else None

    @slot("CanCopy", native.PLAIN)
    def can_copy(self, source: int, to: int) -> bool:
        return {self._kind(source), self._kind(to)} in ({_GPU}, {_CPU, _GPU})

    @slot("CopyTensors")
    def copy_tensors(self, sources: int, targets: int, outers: int, count: int) -> None:
        to_host: list[Stream] = []
        for index in range(count):
            source, to = api.word_at(sources, index), api.word_at(targets, index)
            outer = api.word_at(outers, index) if outers else 0
            stream = self._streams.inside(outer)
            place = api.value("Value_GetMemoryDevice", to)
            if stream and api.int32("MemoryDevice_GetDeviceType", place) == _CPU:
                to_host.append(stream)
            counters.current.set(stream.counts if stream else None)
            handle = api.value("SyncStream_GetHandle", outer) if outer else 0
            _copy(self._streams, values.tensor(source), values.tensor(to), handle)
        for stream in to_host:
            stream.drain()

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()


class _CopyNode(Struct):
    layout = "OrtKernelImpl"

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()


class StandaloneCopy(_CopyNode):
    def __init__(self, streams: Streams, counts: counters.Counts, *, to_host: bool) -> None:
        super().__init__()
        self._streams, self.counts, self._to_host = streams, counts, to_host

    @slot("Compute")
    def compute(self, context: int) -> None:
        source = values.input_of(context, 0)
        if source and (to := values.output_of(context, 0, source.shape)):
            handle = values.stream_of(context)
            _copy(self._streams, source, to, handle)
            if self._to_host and source.nbytes and handle in self._streams.by_handle:
                self._streams.by_handle[handle].drain()


class GuestCopy(_CopyNode):
    """It runs in the shim: a body with nodes on the CPU copies on every iteration."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        names = "cuMemcpyAsync", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"
        functions = (native.symbol(name, driver.library()) for name in names)
        self.set_tail(*functions, driver.primary_context(gpu.index))
        self.fill("Compute", native.symbol("ortgpu_copy_node"))
