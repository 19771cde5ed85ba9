"""Describes a span of steps as plain data, and turns that into the words that the shim replays.

A plan says how much scratch the span needs, which kernels to launch, and where the outputs end up.
It holds no address of a run's memory, so it serves every run of the same shapes. Each pointer is a
`Place` instead: an entry in the run's table of addresses, and an offset from that.
"""

import ctypes
from array import array
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..kernel import STATUS


class Area(IntEnum):
    """A block of a run's memory. The table of addresses has these, the inputs, and the outputs."""

    NONE = 0  # It is at address 0, so that a plain number is a place too.
    WORK = 1  # It lasts for one span.
    HELD = 2  # It lasts for the run, and has the outputs that ORT cannot be asked for yet.
    PIECE = 3  # It has this span's part of the outputs whose shapes depend on where the loop stops.
    SAVED = 4  # It has the state for the next span.
    RESUMED = 5  # It is the last span's SAVED.
    PACKED = 6  # It lasts as long as the node, and has weights in the kernels' own layout.
    SEED = 7  # It is no memory. Its "address" is 56 bits that are new in each run.


FIRST_INPUT = len(Area)
"""The position of the first input in the table of addresses."""
SCRATCH = (Area.WORK, Area.HELD, Area.PIECE, Area.SAVED)
"""The areas that the shim allocates for a span."""

_ALIGNMENT = 256  # bytes. CUDA's own allocations have this, and it suits any vector load.


class Place(NamedTuple):
    """An address, as a position in the run's table of addresses and an offset in bytes."""

    base: int
    offset: int = 0


class AreaLayout:
    """Lays named buffers out in the areas, one after another."""

    def __init__(self) -> None:
        self.sizes: dict[Area, int] = {}
        """The bytes of each area that is not empty."""
        self._places: dict[tuple[Area, object], Place] = {}

    def place(self, area: Area, name: object, nbytes: int) -> Place:
        """Return a buffer's place. The first call for its name sets `nbytes` aside for it."""
        if (area, name) not in self._places:
            offset = self.sizes.get(area, 0)
            self._places[area, name] = Place(area, offset)
            if nbytes:
                self.sizes[area] = offset + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._places[area, name]


def _word_fields(names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, ctypes.c_size_t) for name in names.split())


class PlanHeader(ctypes.Structure):
    """The fixed part of `struct Plan` in native/run/run.h."""

    _fields_ = (
        *_word_fields("refused expires watched last complete reports stops foresees alignment"),
        *_word_fields("next_seed packed"),
        ("scratch", ctypes.c_size_t * len(SCRATCH)),
        ("status", ctypes.c_size_t * len(Place._fields)),
        *_word_fields("status_bytes output_words launch_words"),
    )


class OutputHeader(ctypes.Structure):
    """The fixed part of the shim's `struct Output`. Three shapes follow it."""

    _fields_ = (
        ("source", ctypes.c_size_t * len(Place._fields)),
        *_word_fields("in_place itemsize rank"),
    )


class CallHeader(ctypes.Structure):
    """The fixed part of the shim's `struct Call`. The arguments' places follow it."""

    _fields_ = _word_fields("kernel blocks threads shared_bytes cooperative count")


def _as_words(struct: type[ctypes.Structure], **fields: int | tuple[int, ...]) -> list[int]:
    """Put named fields in a struct's order. ctypes itself would cut a number that is too large."""
    words: list[int] = []
    for name, *_ in struct._fields_:
        field = fields[name]
        if isinstance(field, tuple):
            words += field
        else:
            words.append(field)
    return words


def refusal_words(expires: int = 0) -> list[int]:
    """Return the plan for shapes that are not fused.

    If `expires` is given, the shim asks again once the monotonic clock has so many nanoseconds.
    """
    return array("Q", bytes(PlanHeader(refused=True, expires=expires))).tolist()


def hand_over_words() -> list[int]:
    """Return a plan with nothing in it, for which the shim hands every run over to Python."""
    return array("Q", bytes(PlanHeader(watched=True))).tolist()


class PlannedLaunch(NamedTuple):
    """One launch of a kernel."""

    kernel: int
    """The device's handle for the kernel."""
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    arguments: list[int]
    """The base and the offset of each argument's place."""

    def words(self) -> list[int]:
        """Return it as the shim's `struct Call`."""
        header = _as_words(
            CallHeader,
            kernel=self.kernel,
            blocks=self.blocks,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            cooperative=self.cooperative,
            count=len(self.arguments) // 2,
        )
        return header + self.arguments


class PlannedOutput(NamedTuple):
    """Where an output is written, and what shape it has after any number of steps."""

    source: Place
    """The place to which the launches write it."""
    in_place: bool
    """Whether that is ORT's own tensor. Otherwise it is copied there at the end."""
    itemsize: int
    shape: tuple[int, ...]
    growth: tuple[int, ...]
    """After n steps, from 1 on, the shape is `shape + n * growth`."""
    shape_after_no_step: tuple[int, ...]

    def words(self) -> list[int]:
        """Return it as the shim's `struct Output`."""
        header = _as_words(
            OutputHeader,
            source=self.source,
            in_place=self.in_place,
            itemsize=self.itemsize,
            rank=len(self.shape),
        )
        return [*header, *self.shape, *self.growth, *self.shape_after_no_step]


@dataclass(slots=True)
class LaunchPlan:
    """The launches that take the steps from `first` up to, and without, `last`."""

    first: int
    last: int
    complete: bool
    """Whether the trip count ends at `last`."""
    reports: bool
    """Whether the host must read the status."""
    stops: bool
    """Whether the loop may end before `last`. The status then says where."""
    foresees: bool
    """Whether the outputs' shapes follow their `growth`, wherever the loop ends."""
    watched: bool
    """Whether its kernels go on past their fuel for as long as a stop word is not set."""
    next_seed: int
    """The address of the word that has the next run's seed, or 0 if the loop draws no numbers."""
    alignment: int
    """An input or output whose address is not a multiple of this goes through a copy."""
    packed: int
    """The address of the word that has the PACKED area's address, or 0 if it needs no such area."""
    scratch: dict[Area, int]
    """The bytes of each area that is not empty."""
    status: Place | None
    """The place of a `kernel.STATUS`, which the shim zeroes before the launches."""
    input_bytes: tuple[int, ...]
    outputs: list[PlannedOutput]
    launches: list[PlannedLaunch]

    def words(self) -> list[int]:
        """Return it as the shim's `struct Plan`."""
        outputs = [word for output in self.outputs for word in output.words()]
        launches = [word for launch in self.launches for word in launch.words()]
        header = _as_words(
            PlanHeader,
            refused=False,
            expires=0,
            watched=self.watched,
            last=self.last,
            complete=self.complete,
            reports=self.reports,
            stops=self.stops,
            foresees=self.foresees,
            alignment=self.alignment,
            next_seed=self.next_seed,
            packed=self.packed,
            scratch=tuple(self.scratch.get(area, 0) for area in SCRATCH),
            status=self.status or Place(Area.NONE),
            status_bytes=STATUS.itemsize if self.status else 0,
            output_words=len(outputs),
            launch_words=len(launches),
        )
        return [*header, *self.input_bytes, *outputs, *launches]
