"""Standalone mode's streams and notifications, and what is known of the work on them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...device import Gpu, counters
from ...device.base import Event
from ..capi import api, native, runs
from ..capi.native import Struct, slot


class Stream(Struct):
    """All of its work is queued by our callbacks, each of which takes a ticket when it is done."""

    layout = "OrtSyncStreamImpl"

    def __init__(self, streams: "Streams", counts: counters.Counts | None) -> None:
        self.gpu, self._streams, self.counts = streams.gpu, streams, counts
        self.handle = self.gpu.create_stream()
        super().__init__(GetHandle=self.handle)
        self.outer = 0  # ORT's OrtSyncStream around this one, once seen
        self.run: runs.OrtCall | None = None  # whose work is unfinished; None if not known
        self._tickets = itertools.count(1)
        self.queued = self.finished = 0
        self._error: Exception | None = None
        streams.by_handle[self.handle] = self

    @property
    def busy(self) -> bool:
        return self.finished < self.queued

    def take_ticket(self) -> None:
        run = runs.current.get()
        self.run = run if not self.busy or self.run is run else None
        self.queued = next(self._tickets)

    def drain(self) -> None:
        ticket = self.queued
        if self.finished < ticket:
            try:
                self.gpu.synchronize(self.handle)
            finally:  # After a fault, too, nothing is left to run.
                self.finished = max(self.finished, ticket)

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """ORT only logs what some slots return, so their errors wait for the end of the run."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    @slot("CreateNotification")
    def create_notification(self, out: int) -> None:
        api.put(out, _Notification(self).address)

    @slot("Flush")
    def flush(self) -> None:
        with self.keeping_errors():
            self.drain()

    @slot("OnSessionRunEnd")
    def on_run_end(self) -> None:
        self.flush()
        error, self._error = self._error, None
        if error:
            raise error

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        self.flush()
        self.outer = 0
        del self._streams.by_handle[self.handle]
        super().release()
        self.gpu.destroy_stream(self.handle)


class _Notification(Struct):
    layout = "OrtSyncNotificationImpl"

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream, self.counts = stream, stream.counts
        self._event: Event | None = None

    @slot("Activate")
    def activate(self) -> None:
        with self._stream.keeping_errors():
            self._event = self._stream.gpu.record(self._stream.handle)

    @slot("WaitOnDevice")
    def wait_on_device(self, consumer: int) -> None:
        with self._stream.keeping_errors():
            if self._event is None:  # Recording failed, but the consumer must still come after.
                self._stream.drain()
            else:
                self._stream.gpu.wait(api.value("SyncStream_GetHandle", consumer), self._event)

    @slot("WaitOnHost")
    def wait_on_host(self) -> None:
        with self._stream.keeping_errors():
            if self._event is None:
                self._stream.drain()
            elif not self._event.done:
                counters.add("syncs")
                self._event.synchronize()

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()


class Stamp(NamedTuple):
    """Where a stream stood when a block was freed."""

    stream: Stream
    ticket: int
    sync_id: int | None

    @property
    def over(self) -> bool:
        return self.stream.finished >= self.ticket

    def precedes(self, consumer: Stream | None) -> bool:
        """Whether all that `consumer` does from now on comes after this point."""
        if self.over or self.stream is consumer:
            return True
        if consumer is None or self.sync_id is None or not self.stream.outer:
            return False
        # The id rises at each Activate, so a larger one is a notification made after the free.
        waited = api.value("GetSyncIdForLastWaitOnSyncStream", self.stream.outer, consumer.outer)
        return waited > self.sync_id


class Streams:
    """All of a provider's streams on one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.by_handle: dict[int, Stream] = {}

    def inside(self, outer: int) -> Stream | None:
        """Ours within an `OrtSyncStream`. `SyncStream_GetImpl` would cast another's blindly."""
        stream = self.by_handle.get(api.value("SyncStream_GetHandle", outer)) if outer else None
        if stream:
            stream.outer = outer
        return stream

    @contextmanager
    def working(self, handle: int) -> Iterator[None]:
        """Wraps whatever queues work on a stream."""
        try:
            yield
        finally:
            if stream := self.by_handle.get(handle):
                stream.take_ticket()

    def suspects(self) -> list[Stream]:
        """The streams that may have unfinished work on the current run's memory."""
        run = runs.current.get()
        busy = [stream for stream in list(self.by_handle.values()) if stream.busy]
        return [stream for stream in busy if run is None or stream.run in (run, None)]

    def stamps(self) -> list[Stamp]:
        return [
            Stamp(s, s.queued, api.value("SyncStream_GetSyncId", s.outer) if s.outer else None)
            for s in self.suspects()
        ]
