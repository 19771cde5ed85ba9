"""Counts device work for whoever asked for it, such as the session whose callback is running."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Counts = dict[str, int]
current: ContextVar[Counts | None] = ContextVar("counts", default=None)
_NATIVE = "concat_output", "transpose", "launches", "syncs"  # as in run.h


class NativeCounts(ctypes.Structure):
    """The counts of what the C shim does without Python."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in _NATIVE)

    def plus(self, counts: Counts) -> Counts:
        """Return these counts added to those that Python made."""
        return {name: count + getattr(self, name, 0) for name, count in counts.items()}


def new() -> Counts:
    """Return every count at zero."""
    return dict.fromkeys((*_NATIVE, "compiles"), 0)


def add(name: str) -> None:
    """Count one event, if anyone is counting in this context."""
    counts = current.get()
    if counts is not None:
        counts[name] += 1


@contextmanager
def counting(counts: Counts | None = None) -> Iterator[Counts]:
    """Count what this thread does inside the block."""
    counts = new() if counts is None else counts
    token = current.set(counts)
    try:
        yield counts
    finally:
        current.reset(token)
