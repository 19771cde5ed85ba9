"""A span of steps as plain data: the memory that it needs, and launches that name places in it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ...device.base import Kernel


class Area(IntEnum):
    """Memory of a run. Its table of addresses has these, then the inputs, then the outputs."""

    NONE = 0  # at address 0, so that a number is a place too
    WORK = 1  # lasts for one span
    HELD = 2  # lasts for the run: outputs that ORT cannot yet be asked for
    PIECE = 3  # this span's part of the outputs whose shapes depend on where the loop stops
    SAVED = 4  # the state for the next span
    RESUMED = 5  # the last span's SAVED
    PACKED = 6  # lasts as long as the node
    SEED = 7  # no memory: 56 random bits, new in each run


SCRATCH = (Area.WORK, Area.HELD, Area.PIECE, Area.SAVED)


class Place(NamedTuple):
    base: int  # in the table of addresses
    offset: int = 0


class PlannedLaunch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    arguments: tuple[Place, ...]


class PlannedOutput(NamedTuple):
    shape: tuple[int, ...]
    growth: tuple[int, ...]
    """After n steps, from 1 on, the shape is `shape + n * growth`."""
    itemsize: int
    source: Place | None
    """From where it is copied at the end. With none, the launches write it in place."""


@dataclass(frozen=True)
class LaunchPlan:
    first: int
    last: int
    complete: bool
    """The trip count ends at `last`."""
    scratch: dict[Area, int]
    """The bytes of each area that is not empty."""
    alignment: int
    """An input or output that has less goes through a copy."""
    input_bytes: tuple[int, ...]
    outputs: tuple[PlannedOutput, ...]
    launches: tuple[PlannedLaunch, ...]
    status: Place | None
    """A `kernel.STATUS`, to be zeroed before the launches."""
    reports: bool
    """The host must read the status."""
    stops: bool
    """The loop may end before `last`, as the status then says."""
