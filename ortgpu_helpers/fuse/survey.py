"""Answers the two questions that opening a session asks about a stored loop.

Does it lower at its declared shapes? And does the back end take it at some size? Both need the loop
lowered, which takes seconds for a transformer. With `remember`, the answers are kept on disk.
"""

from collections.abc import Set
from contextlib import suppress
from typing import NamedTuple

from . import loop, records
from .backend import Backend, Lowered, Slower, require_fit
from .ir.program import NotFusable
from .lower.blockers import Undecided
from .outline import Outline


class Misfit(NamedTuple):
    """A back end's refusal of a loop at every size that was sampled."""

    reason: str
    is_only_slower: bool
    """Whether it could fuse the loop, but expects ORT's own kernels to be faster."""


def declared(data: bytes, *, remember: bool) -> Outline | str | None:
    """Return a loop's outline at its declared shapes, or the reason why it does not lower.

    Return None if only a run's actual shapes can tell.
    """

    def lower() -> Outline | str | None:
        lowered = loop.parse(data).declared
        if lowered is None or isinstance(lowered, Undecided):
            return None
        return str(lowered) if isinstance(lowered, NotFusable) else Outline.of(lowered)

    return records.remembered(("declared", records.name_of(data)), lower) if remember else lower()


def misfit(
    data: bytes, backend: Backend, constants: Set[int], *, force: bool, remember: bool
) -> Misfit | None:
    """For a loop that has an outline, return why the back end takes it at no size, or None."""

    def judge() -> Misfit | None:
        lowered = loop.parse(data).declared
        assert isinstance(lowered, Lowered)
        *larger, smallest = lowered.samples()
        try:
            require_fit(backend, lowered, smallest, constants, force=force)
        except NotFusable as refusal:
            for sizes in larger:
                with suppress(NotFusable):
                    require_fit(backend, lowered, sizes, constants, force=force)
                    return None
            return Misfit(str(refusal), isinstance(refusal, Slower))
        return None

    key = "misfit", records.name_of(data), backend.identity, sorted(constants), force
    return records.remembered(key, judge) if remember else judge()
