"""A cache of launch plans, which Python fills and the C shim reads with no help from Python.

A key and a plan are both lists of 64-bit words. The shim's copy of the two is an "entry", known by
its address. Beside each entry Python keeps a "note": whatever the plan points to, and whatever is
needed to finish a run that the shim hands back.
"""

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

MAX_PLANS = 1024
"""The most plans that one node keeps. It bounds memory where every run has new shapes."""


class PlanCache(Generic[T]):
    """The plans of one node. A note lasts for as long as a run may still be using its plan."""

    def __init__(self) -> None:
        self.address = allocated(function("new_cache", 0)())
        self._frees = signals.finalizer(partial(function("free_cache", 1), self.address))
        self._latest = c_size_t.from_address(self.address)
        self._entries: OrderedDict[tuple[int, ...], int] = OrderedDict()
        self._notes: dict[int, T] = {}
        self._lock = threading.Lock()

    def add(self, key: tuple[int, ...], plan: Sequence[int], note: T) -> None:
        """Store a plan, in place of any with that key."""
        words = array("q", [*key, *plan])
        with self._lock:
            removes_an_entry = key in self._entries or len(self._entries) >= MAX_PLANS
            if key not in self._entries:
                self._evict_if_full()
            start, count = words.buffer_info()
            entry = allocated(function("add_entry", 4)(self.address, start, len(key), count))
            self._entries[key] = entry
            self._notes[entry] = note
            if removes_an_entry:
                # The shim frees a removed entry only once no run holds it.
                while freed := function("free_an_entry", 1)(self.address):
                    del self._notes[freed]

    def _evict_if_full(self) -> None:
        """Remove the oldest entry, but give a second chance to each that was looked up lately."""
        spared = 0
        while len(self._entries) >= MAX_PLANS:
            key, entry = next(iter(self._entries.items()))
            may_spare = spared < MAX_PLANS  # Runs on other threads could keep all entries in use.
            if function("evict_entry", 3)(self.address, entry, may_spare):
                del self._entries[key]
            else:
                self._entries.move_to_end(key)
                spared += 1

    def note_for(self, key: tuple[int, ...]) -> T | None:
        """Return the note of the present plan with this key, or None if there is none."""
        with self._lock:
            return self._notes.get(self._entries.get(key, 0))

    def note(self, entry: int) -> T:
        """Return the note of the entry at this address."""
        with self._lock:
            return self._notes[entry]

    @property
    def latest(self) -> T | None:
        """The note of the plan that was looked up last."""
        with self._lock:
            return self._notes.get(self._latest.value)

    def forget_latest(self) -> None:
        """Make `latest` None until the next look-up."""
        self._latest.value = 0
