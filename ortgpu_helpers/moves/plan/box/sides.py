"""How one side of a box, its loads or its stores, is split between threads and slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from ..axes import ceil_div, whole_warps

MOST_THREADS, MOST_SLOTS = 512, 64


class Edge(NamedTuple):
    """One axis of the box, as a side sees it."""

    axis: int
    extent: int
    stride: int


class Slots(NamedTuple):
    """An axis that a thread steps along."""

    axis: int
    number: int
    step: int


@dataclass(frozen=True)
class Side:
    digits: list[Edge]  # the threads' part of the box, fastest first
    slots: list[Slots]  # fastest first
    inner: int  # this many digits form a run of packed items
    words: int  # threads of a run that move a word
    loose: int  # and a single item
    last_slot: int  # values of the last digit that reach the last step of the last slot axis

    @cached_property
    def runs(self) -> int:
        return prod(digit.extent for digit in self.digits[self.inner :])

    @cached_property
    def slot_count(self) -> int:
        return prod(slots.number for slots in self.slots)

    @property
    def word_threads(self) -> int:
        """For each run. A few more than words, if that keeps warps from straddling runs."""
        spare = -self.words % 16
        return self.words + (spare if 14 * spare <= self.words else 0)

    @cached_property
    def first_loose(self) -> int:
        return whole_warps(self.runs * self.word_threads)

    @cached_property
    def threads(self) -> int:
        return self.first_loose + whole_warps(self.runs * self.loose)


def in_memory_order(edges: Sequence[Edge]) -> list[Edge]:
    """Without the axes of one item. A broadcast axis comes last."""
    return sorted((e for e in edges if e.extent > 1), key=lambda e: (not e.stride, abs(e.stride)))


def run_of(edges: Sequence[Edge], width: int) -> tuple[int, int]:
    """How many of the first edges are contiguous, and their bytes."""
    for count, edge in enumerate(edges):
        if abs(edge.stride) != width or (count and edge.stride < 0):
            return count, width
        width *= edge.extent
    return len(edges), width


def splits(edges: Sequence[Edge], width: int, alignment: int, most_slots: int) -> Iterator[Side]:
    """The ways worth trying. `alignment` is that of every box's first byte."""
    contiguous = run_of(edges, width)[0] if edges and edges[0].stride > 0 else 0
    for cut in range(len(edges)):
        if prod(edge.extent for edge in edges[:cut]) * width > MOST_THREADS * max(width, 4):
            break
        runs = {min(cut, contiguous), min(cut + 1, contiguous)} if width < 4 else set()
        for inner in sorted({0} | runs):
            side = _split(edges, cut, inner, width, alignment, most_slots)
            if side and side.threads <= MOST_THREADS:
                yield side


def _split(
    edges: Sequence[Edge], cut: int, inner: int, width: int, alignment: int, most_slots: int
) -> Side | None:
    """Threads take the edges before `cut`, slots those after it, and they share that one."""
    digits, slots = list(edges[:cut]), []

    def least_step(edge: Edge) -> int:  # Slots of packed items must be whole words apart.
        return 4 // gcd(4, edge.stride) if inner else 1

    for edge in edges[cut + 1 :]:
        step = edge.extent if edge.extent % least_step(edge) else least_step(edge)
        if step > 1:
            digits.append(edge._replace(extent=step))
        if step < edge.extent:
            slots.append(Slots(edge.axis, edge.extent // step, step))
    room = most_slots // prod(s.number for s in slots)
    if not room:
        return None

    # A power of two, so that the padding of shared memory adds up over threads and slots.
    shared = edges[cut]
    step = max(least_step(shared), 1 << (ceil_div(shared.extent, room) - 1).bit_length())
    step = min(step, shared.extent)
    if inner > cut and (shared.extent % step or step == 1):
        return None
    if step > 1:
        digits.insert(cut if inner > cut else len(digits), shared._replace(extent=step))
    slots.append(Slots(shared.axis, ceil_div(shared.extent, step), step))
    last_slot = shared.extent % step

    if not inner:
        return Side(digits, slots, 0, int(width >= 4), int(width < 4), last_slot)
    pack, items = 4 // width, prod(digit.extent for digit in digits[:inner])
    aligned = gcd(alignment, items * width, *(digit.stride for digit in digits[inner:])) % 4 == 0
    words = items // pack if aligned else (items - pack + 1) // pack
    return Side(digits, slots, inner, words, items - words * pack, last_slot) if words > 0 else None
