"""Has worker processes build short lists, one at a time, and collects what they deliver.

There is no thread and no queue. Whoever waits for a build calls `poll` now and then, which starts
it if no other is under way. So only shapes that keep coming are ever built.
"""

import logging
import os
import pickle
import sys
import threading
import time
import warnings
from contextvars import ContextVar
from dataclasses import dataclass

from ...device import children, counters, system
from ...device.base import DeviceError
from .short_list import Order, build_short_list
from .verdicts import ShortList

_log = logging.getLogger("ortgpu_helpers")

MAX_SECONDS = 600.0
"""A build's time limit. A large transformer needs under a minute, or more on a busy machine."""
_MAX_ATTEMPTS = 3
"""How often a build is tried before its failure is taken to be no accident."""
_WORKER = f"{__package__}.worker"

is_awaited = ContextVar("is_awaited", default=False)
"""It is set while the caller waits for builds. They then start at once, at the usual priority."""


@dataclass(frozen=True)
class Delivery:
    """What a worker answers."""

    outcome: ShortList | str
    """The short list, or the compiler's error."""
    compiles: int = 0
    warnings: tuple[str, ...] = ()


def is_possible() -> bool:
    """Return whether there is a Python to start, which a frozen program lacks."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


class Build:
    """One order, from its first attempt to its result."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._worker: children.Child | None = None
        self._deadline = 0.0
        self._has_low_priority = False
        self._failures: list[str] = []
        self._delivery: Delivery | None = None
        self._hurry = threading.Lock()
        self.short_list: ShortList | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the short list only says that no attempt succeeded."""
        return len(self._failures) >= _MAX_ATTEMPTS

    def poll(self) -> ShortList | None:
        """Move the build on without waiting, and return its result once there is one."""
        with _workshop.lock:
            _workshop.collect()
            if self._delivery is not None:
                self._accept(self._delivery)
            if is_awaited.get() and self._worker is not None and self._has_low_priority:
                self._end_worker()  # A process cannot get its priority back.
            is_due = self.short_list is None and self._worker is None and not self._hurry.locked()
            if is_due and (is_awaited.get() or not _workshop.under_way):
                self._start()
        return self.short_list

    def is_under_way(self) -> bool:
        """Return whether a worker is at work on it."""
        with _workshop.lock:
            _workshop.collect()
            return self._worker is not None

    def finish_now(self) -> None:
        """Build the estimates' favourite on this thread, for a run that has chosen to wait for it.

        A worker would first have to import the compiler, and cannot get its priority back. This
        raises `InterruptedError` as `children.pause` does, and the build can then go on as before.
        """
        while not self._hurry.acquire(timeout=children.POLL_SECONDS):
            children.raise_if_stopped()
        try:
            if self.poll() is not None:
                return
            with _workshop.lock:
                self._end_worker()
            try:
                self._accept(Delivery(build_short_list(self._order, max_candidates=1)))
            except DeviceError as error:
                self._accept(Delivery(str(error)))
        finally:
            self._hurry.release()

    def _end_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
            _workshop.under_way.remove(self)

    def _start(self) -> None:
        _log.debug("Starting a worker to build a loop for the shapes %s", self._order.shapes)
        self._has_low_priority = not is_awaited.get()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(folder or os.curdir) for folder in sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core.
        }
        try:
            self._worker = children.Child(
                [sys.executable, "-P", "-m", _WORKER],
                pickle.dumps(self._order),
                environment,
                low_priority=self._has_low_priority,
            )
        except OSError as error:
            self._accept(Delivery(f"no process could be started to build it ({error})"))
            return
        self._deadline = time.monotonic() + MAX_SECONDS
        _workshop.under_way.append(self)

    def _try_to_collect(self) -> bool:
        """Take the worker's delivery and return True, if it has ended or is overdue."""
        worker = self._worker
        assert worker is not None
        if worker.has_ended():
            try:
                self._delivery = pickle.loads(worker.output())
            except (pickle.UnpicklingError, EOFError):
                last_words = worker.errors().strip().splitlines() or ["it was killed"]
                self._delivery = Delivery(f"the process that builds it failed: {last_words[-1]}")
        elif time.monotonic() > self._deadline:
            self._delivery = Delivery(f"building it took over {MAX_SECONDS:g} s")
        else:
            return False
        worker.close()
        self._worker = None
        return True

    def _accept(self, delivery: Delivery) -> None:
        """Count a delivery for the session that ordered it, whichever session collected it."""
        self._delivery = None
        for _ in range(delivery.compiles):
            counters.add("compiles")
        if isinstance(delivery.outcome, ShortList):
            self.short_list = delivery.outcome
        else:
            _log.info("A build failed: %s", delivery.outcome)
            self._failures.append(delivery.outcome)
            if self.has_failed:
                self.short_list = ShortList(None, refusal=delivery.outcome)
        for message in delivery.warnings:
            warnings.warn(message, stacklevel=1)


class _Workshop:
    """The builds of this process that have a worker."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.under_way: list[Build] = []
        system.after_fork(self._forget_workers)

    def collect(self) -> None:
        self.under_way = [build for build in self.under_way if not build._try_to_collect()]

    def _forget_workers(self) -> None:
        """They are the parent's, so a forked child starts its own."""
        for build in self.under_way:
            build._worker = None
        self.lock, self.under_way = threading.Lock(), []


_workshop = _Workshop()
