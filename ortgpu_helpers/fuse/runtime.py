"""Runs a stored loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..device.base import Gpu, Limits


class Unfit(Exception):
    """The loop cannot be fused, or would be slower so."""


class Tensor(NamedTuple):
    """A contiguous array in device memory."""

    address: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Preview:
    """A kernel that runs are expected to use."""

    source: str
    options: tuple[str, ...]
    entry: str
    scope: str
    lowered: str
    schedule: str


def preview(loop: bytes, limits: Limits) -> list[Preview]:
    """The kernels for the declared shapes, the one for large batches first."""
    return []


class FusedLoop:
    """One fused node."""

    def __init__(self, loop: bytes, gpu: Gpu, force: bool = False) -> None:
        self.scope: str | None = None

    def run(
        self,
        inputs: Sequence[Tensor],
        output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        should_stop: Callable[[], bool],
    ) -> None:
        raise Unfit("no operator is fused yet")
