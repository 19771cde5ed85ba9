"""Counts device work for whoever asked for it, such as the session whose callback is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Counts = dict[str, int]
current: ContextVar[Counts | None] = ContextVar("counts", default=None)


def new() -> Counts:
    return dict.fromkeys(("concat_output", "transpose", "launches", "syncs", "compiles"), 0)


def add(name: str) -> None:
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
