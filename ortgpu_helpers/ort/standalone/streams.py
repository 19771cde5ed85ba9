"""Standalone mode's streams. The shim keeps track of their work, and does the waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool
from functools import cache
from typing import ClassVar

from ...device import Gpu, counters
from ...device.native import DeviceLink, allocated, function, link
from ..capi import native
from ..capi.native import Struct, hook, slot


class Streams:
    """All of our streams on one GPU. Like the factory, they last for good."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.address = gpu, allocated(function("new_streams", 0)())
        self.link = link(gpu.table, None, self.address)  # for work that is no session's

    @contextmanager
    def working(self, handle: int) -> Iterator[None]:
        """Wraps whatever queues work on a stream from Python."""
        try:
            yield
        finally:
            function("queued", 2)(self.address, handle)


class _Notification(Struct):
    layout = "OrtSyncNotificationImpl"
    in_shim: ClassVar = {
        "Activate": "activate",
        "WaitOnDevice": "wait_on_device",
        "WaitOnHost": "wait_on_host",
        "Release": "release_notification",
    }


_notification = cache(_Notification)  # The shim makes copies of it.


class Stream(Struct):
    layout = "OrtSyncStreamImpl"
    in_shim: ClassVar = {
        "CreateNotification": "create_notification",
        "Flush": "flush",
        "OnSessionRunEnd": "end_of_run",
    }

    def __init__(self, gpu: Gpu, way: DeviceLink, counts: counters.Counts | None) -> None:
        self._gpu, self.counts, self._handle = gpu, counts, gpu.create_stream()
        super().__init__(GetHandle=self._handle)
        self.set_own(self._handle, way, _notification().address, self.follow)
        allocated(function("add_stream", 1, c_bool)(self.address))

    @hook()
    def follow(self, consumer: int) -> None:
        self._gpu.wait(consumer, self._gpu.record(self._handle))

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        function("remove_stream", 1)(self.address)
        super().release()
        self._gpu.destroy_stream(self._handle)
