"""A span of steps as plain data: the memory that it needs, and launches that name places in it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..kernel import STATUS


class Area(IntEnum):
    """Memory of a run. Its table of addresses has these, then the inputs, then the outputs."""

    NONE = 0  # at address 0, so that a number is a place too
    WORK = 1  # lasts for one span
    HELD = 2  # lasts for the run: outputs that ORT cannot yet be asked for
    PIECE = 3  # this span's part of the outputs whose shapes depend on where the loop stops
    SAVED = 4  # the state for the next span
    RESUMED = 5  # the last span's SAVED
    PACKED = 6  # lasts as long as the node
    SEED = 7  # no memory: 56 bits that are new in each run


_ALIGNMENT = 256
INPUTS = len(Area)
"""The first one's base."""
SCRATCH = (Area.WORK, Area.HELD, Area.PIECE, Area.SAVED)
REFUSED = (True,)
"""The words of a plan for shapes that are not fused."""


class Place(NamedTuple):
    base: int  # in the table of addresses
    offset: int = 0


class Areas:
    """Gives each name a place of its own."""

    def __init__(self) -> None:
        self.sizes: dict[Area, int] = {}
        self._places: dict[tuple[Area, object], Place] = {}

    def place(self, area: Area, name: object, nbytes: int) -> Place:
        if (area, name) not in self._places:
            self._places[area, name] = Place(area, at := self.sizes.get(area, 0))
            if nbytes:
                self.sizes[area] = at + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._places[area, name]


class PlannedLaunch(NamedTuple):
    kernel: int  # its handle
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    arguments: list[int]
    """The base and the offset of each one's place."""


class PlannedOutput(NamedTuple):
    source: Place
    """Where the launches write it."""
    in_place: bool
    """ORT is asked for it before they do. Otherwise it is copied at the end."""
    itemsize: int
    shape: tuple[int, ...]
    growth: tuple[int, ...]
    """After n steps, from 1 on, the shape is `shape + n * growth`."""
    at_first: tuple[int, ...]
    """The shape after no step."""


@dataclass(slots=True)
class LaunchPlan:
    first: int
    last: int
    complete: bool
    """The trip count ends at `last`."""
    reports: bool
    """The host must read the status."""
    stops: bool
    """The loop may end before `last`, as the status then says."""
    foresees: bool
    """The outputs' formulas hold, wherever it ends."""
    watched: bool
    """Its kernels look at a stop word when their fuel is spent, and go on if that is not set."""
    next_seed: int
    """The address of the word that has the next run's seed, or 0 if the loop draws no numbers."""
    alignment: int
    """An input or output that has less goes through a copy."""
    packed: int
    """The address of a word that has PACKED's address, once that is filled. 0 if it has none."""
    scratch: dict[Area, int]
    """The bytes of each area that is not empty."""
    status: Place | None
    """A `kernel.STATUS`, to be zeroed before the launches."""
    input_bytes: tuple[int, ...]
    outputs: list[PlannedOutput]
    launches: list[PlannedLaunch]

    def words(self) -> list[int]:
        """As the `struct Plan` of native/run/run.h."""
        outputs: list[int] = []
        for source, in_place, itemsize, shape, growth, at_first in self.outputs:
            outputs += *source, in_place, itemsize, len(shape), *shape, *growth, *at_first
        launches: list[int] = []
        for *size, arguments in self.launches:
            launches += *size, len(arguments) // 2, *arguments
        return [
            *(
                False,
                self.watched,
                self.last,
                self.complete,
                self.reports,
                self.stops,
                self.foresees,
            ),
            *(self.alignment, self.next_seed, self.packed),
            *[self.scratch.get(area, 0) for area in SCRATCH],
            *((*self.status, STATUS.itemsize) if self.status else (0, 0, 0)),
            *(len(outputs), len(launches), *self.input_bytes, *outputs, *launches),
        ]
