"""The streams that we give to ONNX Runtime (ORT) in standalone mode.

Python creates and destroys each GPU stream. native/standalone/streams.c records the work that is
queued on them, and does the waiting.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool
from functools import cache
from typing import ClassVar

from ...device import Gpu, counters, native
from ...device.native import DeviceLink, allocated, function
from ..capi import fields
from ..capi.native import Returns, Struct, hook, slot


class Streams:
    """The shim's record of all our streams on one GPU. Like the factory, it is never freed."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.address = allocated(function("new_streams", 0)())
        self.link = native.link(gpu.table, None, self.address)  # for work that is no session's

    @contextmanager
    def queueing(self, handle: int) -> Iterator[None]:
        """Wrap Python code that queues work on a stream, so that the shim learns of that work."""
        try:
            yield
        finally:
            function("note_queued", 2)(self.address, handle)


class _Notification(Struct):
    """What ORT activates on one stream, so that the host or another stream can wait for it."""

    layout = "OrtSyncNotificationImpl"
    shim_slots: ClassVar = {
        "Activate": "activate",
        "WaitOnDevice": "wait_on_device",
        "WaitOnHost": "wait_on_host",
        "Release": "release_notification",
    }


@cache
def _notification_template() -> _Notification:
    """Return the one notification that Python makes. The shim copies its slots into all others."""
    return _Notification()


class Stream(Struct):
    """A new GPU stream, on which ORT orders the kernels of a run."""

    layout = "OrtSyncStreamImpl"
    shim_slots: ClassVar = {
        "CreateNotification": "create_notification",
        "Flush": "flush",
        "OnSessionRunEnd": "end_of_run",
    }

    def __init__(self, gpu: Gpu, link: DeviceLink, counts: counters.Counts | None) -> None:
        self._gpu = gpu
        self._handle = gpu.create_stream()
        self.counts = counts
        super().__init__(GetHandle=self._handle)
        self.set_fields(
            fields.Stream,
            handle=self._handle,
            link=link,
            notification_template=_notification_template().address,
            make_wait=self.make_wait,
        )
        allocated(function("add_stream", 1, c_bool)(self.address))

    @hook()
    def make_wait(self, consumer: int) -> None:
        """Make the stream with that handle wait for all the work that is queued on this one."""
        self._gpu.wait(consumer, self._gpu.record(self._handle))

    @slot("Release", Returns.PLAIN)
    def release(self) -> None:
        function("remove_stream", 1)(self.address)
        super().release()
        self._gpu.destroy_stream(self._handle)
