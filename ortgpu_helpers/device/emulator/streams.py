"""Emulated streams. Work waits until something needs it, so a missing wait always shows."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..base import DeviceError

# One launch runs at a time. The collector may re-enter while this is held.
lock = threading.RLock()


class Queue:
    def __init__(self, *, deferred: bool) -> None:
        self._deferred = deferred
        self._queue: deque[Callable[[], object]] = deque()
        self._fault: DeviceError | None = None
        self._running = False
        self.queued = self.finished = 0

    def submit(self, work: Callable[[], object]) -> None:
        with lock:
            self._queue.append(work)
            self.queued += 1
            if not self._deferred:
                self.synchronize(self.queued)

    def after(self, work: Callable[[], object]) -> None:
        """Do `work` behind what is queued, or now if nothing is."""
        with lock:
            if self.finished < self.queued:
                self.submit(work)
            else:
                work()

    def advance(self, position: int) -> None:
        """Do the work before `position`. As on a GPU, a fault surfaces at the next wait."""
        with lock:
            if self._running:  # The collector came in the middle of this stream's work.
                return
            self._running = True
            try:
                while self._queue and (self.finished < position or not self._deferred):
                    try:
                        self._queue.popleft()()
                    except DeviceError as fault:
                        self._fault = self._fault or fault
                    finally:
                        self.finished += 1
            finally:
                self._running = False

    def synchronize(self, position: int) -> None:
        with lock:
            self.advance(position)
            fault, self._fault = self._fault, None
        if fault:
            raise fault


@dataclass(frozen=True)
class QueuePosition:
    stream: Queue
    position: int

    @property
    def done(self) -> bool:
        return self.stream.finished >= self.position

    def synchronize(self) -> None:
        self.stream.synchronize(self.position)
