"""Takes the edges of a box, and gives ways to divide its loads, or its stores, among threads.

An *edge* is one axis of the box, with its extent. The *width* is the bytes of one item.

The loads are one *side* of a box, and the stores are the other. A side has two kinds of axis:

- A *digit* is an axis that is spread over threads. It is one digit of a thread's number.
- A *slot axis* is one that each thread loops over. A *slot* is one access of that loop.

For example, a side of 32 x 64 floats, with at most 8 slots, might be:

    digits      64 columns x 4 rows            256 threads
    slot axes   8 steps, spaced 4 rows apart   8 slots

Items of 1 or 2 bytes can be *packed*: a thread moves an aligned 4-byte word of them. The items at
the ends of a run that fill no such word are *loose*, and separate warps move those singly. On a
side that is not packed, each item counts as a run of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from ..hardware import WORD_BYTES, ceil_div, round_up_to_warps, word_bytes

MAX_THREADS, MAX_SLOTS = 512, 64  # These match box.cu.

# A run's threads are rounded up to half-warps, so that fewer warps straddle two runs. That is done
# only if there are at least this many busy threads for each idle one that it adds.
_HALF_WARP = 16
_MIN_BUSY_PER_IDLE = 14


class Edge(NamedTuple):
    """One axis of a box: its index in the move, the box's extent, and its stride on one side."""

    axis: int
    extent: int
    stride: int


class SlotAxis(NamedTuple):
    """An axis along which each thread takes `steps` positions that lie `spacing` items apart."""

    axis: int
    steps: int
    spacing: int


@dataclass(frozen=True)
class Side:
    """One way to divide a side among threads. Both lists have their fastest axis first."""

    digits: list[Edge]
    slot_axes: list[SlotAxis]
    packed_rank: int
    """The number of leading digits that form a run of packed items, or 0 if none are packed."""
    words: int
    """The words in each run. An item of 4 bytes or more counts as one word."""
    loose_items: int
    """The items of each run that move singly."""
    remainder: int
    """If not 0, only this many values of the last digit take the last slot axis's last step."""

    @cached_property
    def runs(self) -> int:
        """The number of runs that the threads move in one slot."""
        return prod(digit.extent for digit in self.digits[self.packed_rank :])

    @cached_property
    def slot_count(self) -> int:
        return prod(slot_axis.steps for slot_axis in self.slot_axes)

    @property
    def word_threads(self) -> int:
        """The threads for each run's words, of which the last few may idle."""
        idle = -self.words % _HALF_WARP
        return self.words + idle if _MIN_BUSY_PER_IDLE * idle <= self.words else self.words

    @cached_property
    def first_loose_thread(self) -> int:
        """The first thread that moves loose items. The warps before it move words."""
        return round_up_to_warps(self.runs * self.word_threads)

    @cached_property
    def threads(self) -> int:
        return self.first_loose_thread + round_up_to_warps(self.runs * self.loose_items)


def in_memory_order(edges: Sequence[Edge]) -> list[Edge]:
    """Return the edges of more than one item by increasing stride, with any broadcasts last."""
    long_edges = (edge for edge in edges if edge.extent > 1)
    return sorted(long_edges, key=lambda edge: (edge.stride == 0, abs(edge.stride)))


def leading_run(edges: Sequence[Edge], width: int) -> tuple[int, int]:
    """Return how many leading edges form a run, and its bytes. Only the first may go backwards."""
    run_bytes = width
    for count, edge in enumerate(edges):
        if abs(edge.stride) != run_bytes or (count and edge.stride < 0):
            return count, run_bytes
        run_bytes *= edge.extent
    return len(edges), run_bytes


def splits(edges: Sequence[Edge], width: int, alignment: int, max_slots: int) -> Iterator[Side]:
    """Yield the divisions of a side that are worth comparing.

    `edges` is in memory order, and `alignment` holds for the first byte of every box.
    """
    contiguous_rank = 0
    if edges and edges[0].stride > 0:
        contiguous_rank, _ = leading_run(edges, width)
    for cut in range(len(edges)):
        if prod(edge.extent for edge in edges[:cut]) * width > MAX_THREADS * word_bytes(width):
            break
        packed_ranks = {0}
        if width < WORD_BYTES:  # A packed run may stop before the cut edge, or reach into it.
            packed_ranks |= {min(cut, contiguous_rank), min(cut + 1, contiguous_rank)}
        for packed_rank in sorted(packed_ranks):
            side = _split(edges, cut, packed_rank, width, alignment, max_slots)
            if side and side.threads <= MAX_THREADS:
                yield side


def _split(
    edges: Sequence[Edge], cut: int, packed_rank: int, width: int, alignment: int, max_slots: int
) -> Side | None:
    """Return one division of a side, or None if it is not possible.

    The edges before `cut` become digits, and those after it become slot axes. The edge at `cut`
    is divided into one of each, with as many slots as `max_slots` allows.
    """
    digits = list(edges[:cut])
    slot_axes = []

    def min_spacing(edge: Edge) -> int:
        """Return the spacing that keeps a thread's slots whole words apart, as packing needs."""
        return WORD_BYTES // gcd(WORD_BYTES, edge.stride) if packed_rank else 1

    # Where slots are spaced apart, another digit covers the positions between them.
    for edge in edges[cut + 1 :]:
        spacing = edge.extent if edge.extent % min_spacing(edge) else min_spacing(edge)
        if spacing > 1:
            digits.append(edge._replace(extent=spacing))
        if spacing < edge.extent:
            slot_axes.append(SlotAxis(edge.axis, edge.extent // spacing, spacing))
    max_steps = max_slots // prod(slot_axis.steps for slot_axis in slot_axes)
    if not max_steps:
        return None

    # The cut edge's spacing is a power of two. Then the padded offset of a position in shared
    # memory is the sum of the thread's padded offset and the slot's.
    cut_edge = edges[cut]
    spacing = 1 << (ceil_div(cut_edge.extent, max_steps) - 1).bit_length()
    spacing = min(max(spacing, min_spacing(cut_edge)), cut_edge.extent)
    remainder = cut_edge.extent % spacing
    cut_edge_is_packed = packed_rank > cut
    if cut_edge_is_packed and (remainder or spacing == 1):
        return None
    if spacing > 1:
        digits.insert(cut if cut_edge_is_packed else len(digits), cut_edge._replace(extent=spacing))
    slot_axes.append(SlotAxis(cut_edge.axis, ceil_div(cut_edge.extent, spacing), spacing))

    if packed_rank:
        words, loose_items = _packed_run(digits, packed_rank, width, alignment)
        if words <= 0:
            return None
    elif width < WORD_BYTES:
        words, loose_items = 0, 1
    else:
        words, loose_items = 1, 0
    return Side(digits, slot_axes, packed_rank, words, loose_items, remainder)


def _packed_run(
    digits: Sequence[Edge], packed_rank: int, width: int, alignment: int
) -> tuple[int, int]:
    """Return how many aligned words every run is sure to hold, and how many items that leaves."""
    per_word = WORD_BYTES // width
    items = prod(digit.extent for digit in digits[:packed_rank])
    outer_strides = (digit.stride for digit in digits[packed_rank:])
    if gcd(alignment, items * width, *outer_strides) % WORD_BYTES == 0:
        words = items // per_word
    else:  # All but one of a word's items may come before the first aligned word.
        words = (items - (per_word - 1)) // per_word
    return words, items - words * per_word
