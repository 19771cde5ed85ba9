"""Plans by key, which the shim looks up and replays with no help from Python."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from ctypes import c_size_t
from functools import partial
from typing import Generic, TypeVar

from . import signals
from .native import allocated, function

T = TypeVar("T")

MOST = 1024
"""The plans of one node. A new one then pushes out one that has long been out of use."""


class PlanCache(Generic[T]):
    """Each plan has a note, which lasts for as long as a run may still be using the plan."""

    def __init__(self) -> None:
        self.address = allocated(function("new_cache", 0)())
        self._frees = signals.finalizer(partial(function("free_cache", 1), self.address))
        self._latest = c_size_t.from_address(self.address)
        self._entries: OrderedDict[tuple[int, ...], int] = OrderedDict()
        self._notes: dict[int, T] = {}
        self._lock = threading.Lock()

    def add(self, key: tuple[int, ...], plan: Sequence[int], note: T) -> None:
        """It replaces any plan with that key."""
        words, entries = array("q", [*key, *plan]), self._entries
        with self._lock:
            crowded = key in entries or len(entries) >= MOST
            spared = 0
            while key not in entries and len(entries) >= MOST:
                oldest, entry = next(iter(entries.items()))
                if function("evict_entry", 3)(self.address, entry, spared < MOST):
                    del entries[oldest]
                else:
                    entries.move_to_end(oldest)
                    spared += 1
            start, count = words.buffer_info()
            entry = allocated(function("add_entry", 4)(self.address, start, len(key), count))
            entries[key], self._notes[entry] = entry, note
            while crowded and (freed := function("free_an_entry", 1)(self.address)):
                del self._notes[freed]

    def __contains__(self, key: tuple[int, ...]) -> bool:
        return key in self._entries

    def note(self, entry: int) -> T:
        with self._lock:
            return self._notes[entry]

    @property
    def latest(self) -> T | None:
        """The note of the plan that was looked up last."""
        with self._lock:
            return self._notes.get(self._latest.value)

    def forget_latest(self) -> None:
        self._latest.value = 0
