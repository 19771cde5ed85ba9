"""Takes a simplified move, and gives the box to move it with.

It tries a few dozen shapes, and keeps the cheapest by a simple model of memory traffic and
instructions.

The package's docstring defines a box, and `sides` defines its edges, sides, digits and slots. The
*width* is the bytes of one item.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ..axes import MoveAxis, item_count
from ..hardware import SECTOR_BYTES, WARP_THREADS, WORD_BYTES, ceil_div, items_per_word, word_bytes
from ..tuning import Tuning, width_index
from .sides import MAX_SLOTS, Edge, Side, in_memory_order, leading_run, splits

Extents = tuple[int, ...]

# The limits of the search.
_MAX_BOX_BYTES = 36 << 10  # This leaves space for padding within the 48 KiB of shared memory.
_ENOUGH_BLOCKS = 264  # Two for each multiprocessor of an H100. Boxes shrink to make this many.
_MIN_BUDGET_BYTES = 8 << 10  # They shrink no further than this, as their runs would be too short.
_MIN_THREADS = 2 * WARP_THREADS  # Slots are limited so that a box has work for this many threads.
_MANY_AXES = 7  # With this many, a thread's setup is long, so it takes as many slots as it can.
_SOURCE_RUN_BYTES = (128, 256, 512, 1024)  # The runs to try, from one cache line up.
_MAX_OVERSHOOT = 1.5  # An extent may exceed the wanted one by this factor, to divide its axis well.

# The cost model. Its unit is a byte of memory traffic. All values are estimates, not measurements.
_INSTRUCTION_COST = 3  # One instruction of one warp.
_NEW_RUN_COST = 40  # Starting a new run in DRAM.
_WRITE_PENALTY = 1.5  # A short run, or a part of a sector, costs more to write than to read.

# The instructions of one warp, for the cost model. To gather an item is to read it from shared
# memory into the word that a thread stores.
_SETUP = 25  # To find its place on one side, apart from the digits.
_SETUP_PER_DIGIT, _SETUP_PER_DIGIT_AND_GATHER = 14, 5
_SETUP_PER_GRID_AXIS = 20  # To find its box.
_WORD_SLOT, _WORD_SLOT_PER_GATHER = 5, 2.5
_LOOSE_SLOT = 8
_PER_RUN, _PER_RUN_UNDER_A_SECTOR = 4, 8  # A request is served once for each run that it touches.


class Box(NamedTuple):
    """A shape of box, with the best division of each side and the cost of the whole move."""

    cost: float
    extents: Extents
    edges: list[Edge]
    """The axes of more than one item, in the source's order and with its strides."""
    loads: Side
    stores: Side
    read_run_bytes: int
    write_run_bytes: int


class GridAxis(NamedTuple):
    """An axis along which there are several boxes."""

    step: MoveAxis
    """The number of boxes, and the bytes from one to the next."""
    overlap: MoveAxis
    """The items, and the bytes, by which the last box moves back to end at the array's edge."""


class _PricedSplit(NamedTuple):
    """A division of one side, with its instructions for all slots and for each warp's setup."""

    side: Side
    slot_instructions: float
    setup_instructions: int


class _PricedSide(NamedTuple):
    """One side of a box, with its memory traffic in bytes and its possible divisions."""

    edges: list[Edge]
    run_bytes: int
    traffic: float
    splits: list[_PricedSplit]


def choose(
    axes: Sequence[MoveAxis], width: int, alignments: tuple[int, int], tuning: Tuning
) -> Box:
    """Return the cheapest box that the search finds."""
    full_budget = tuning.box_bytes[width_index(width)]
    total_bytes = width * item_count(axes)
    budget = min(full_budget, max(_MIN_BUDGET_BYTES, total_bytes // _ENOUGH_BLOCKS))
    max_slots = MAX_SLOTS if len(axes) >= _MANY_AXES else tuning.box_slots[width_index(width)]
    max_slots = min(max_slots, budget // (_MIN_THREADS * word_bytes(width)))

    tried: set[Extents] = set()
    boxes: list[Box] = []
    # Halve the budget while it is over a quarter of the full one, or while no shape has fitted.
    while not boxes or budget * 4 > full_budget:
        for extents in sorted(set(_candidates(axes, width, budget)) - tried):
            tried.add(extents)
            if box := _price_box(axes, extents, width, alignments, max_slots):
                boxes.append(box)
        budget //= 2
    return min(boxes, key=lambda box: box.cost)


def grid(axes: Sequence[MoveAxis], extents: Extents) -> Iterator[GridAxis]:
    """Yield each axis along which boxes of these extents repeat."""
    for axis, extent in zip(axes, extents, strict=True):
        count = ceil_div(axis.extent, extent)
        if count > 1:
            overlap = count * extent - axis.extent
            yield GridAxis(
                step=MoveAxis(count, extent * axis.src, extent * axis.dst),
                overlap=MoveAxis(overlap, overlap * axis.src, overlap * axis.dst),
            )


def _candidates(axes: Sequence[MoveAxis], width: int, budget: int) -> Iterator[Extents]:
    """Yield boxes that grow along the source to some run, and then along the output to `budget`."""
    by_source = in_memory_order([Edge(i, axis.extent, axis.src) for i, axis in enumerate(axes)])
    by_output = in_memory_order([Edge(i, axis.extent, axis.dst) for i, axis in enumerate(axes)])
    one_item = (1,) * len(axes)
    for run_bytes in _SOURCE_RUN_BYTES:
        for source_run in _grow(one_item, by_source, min(run_bytes, budget) // width):
            yield from _grow(source_run, by_output, budget // width)


def _grow(start: Extents, edges: Sequence[Edge], items: int) -> Iterator[Extents]:
    """Yield boxes of about `items` items that grow from `start` along `edges`, in their order.

    Axes are taken whole while they fit. The first that does not fit is cut in several ways.
    """
    extents = list(start)
    for edge in edges:
        other_items = prod(extents) // extents[edge.axis]
        wanted = max(items // other_items, extents[edge.axis])
        if wanted < edge.extent:
            for extent in _extents_near(wanted, edge):
                yield (*extents[: edge.axis], extent, *extents[edge.axis + 1 :])
            return
        extents[edge.axis] = edge.extent
    yield tuple(extents)


def _extents_near(wanted: int, edge: Edge) -> list[int]:
    """Return the extents that are worth trying for a box that wants a part of this edge."""
    power_of_two = 1 << (wanted.bit_length() - 1)
    equal_part = ceil_div(edge.extent, ceil_div(edge.extent, wanted))
    # Try the equal part as it is, and rounded up to whole words, to whole sectors, and to an eighth
    # of the power of two, which divides well between threads and slots.
    units = 1, WORD_BYTES, SECTOR_BYTES // gcd(SECTOR_BYTES, edge.stride), max(1, power_of_two // 8)
    extents = {power_of_two, edge.extent, *(unit * ceil_div(equal_part, unit) for unit in units)}
    return [extent for extent in extents if extent <= min(edge.extent, _MAX_OVERSHOOT * wanted)]


def _price_box(
    axes: Sequence[MoveAxis],
    extents: Extents,
    width: int,
    alignments: tuple[int, int],
    max_slots: int,
) -> Box | None:
    """Return the box with these extents, or None if it does not fit a block."""
    if width * prod(extents) > _MAX_BOX_BYTES:
        return None
    grid_axes = list(grid(axes, extents))
    # These are the alignments that hold for every box, wherever it lies.
    shifts = [shift for axis in grid_axes for shift in (axis.step, axis.overlap)]
    src_alignment = gcd(alignments[0], *(shift.src for shift in shifts))
    dst_alignment = gcd(alignments[1], *(shift.dst for shift in shifts))

    src_edges = [Edge(i, extents[i], axis.src) for i, axis in enumerate(axes)]
    reads = _price_side(src_edges, width, src_alignment, max_slots, writes=False)
    if reads is None:
        return None
    dst_edges = [Edge(i, extents[i], axis.dst) for i, axis in enumerate(axes)]
    writes = _price_side(dst_edges, width, dst_alignment, max_slots, writes=True)
    if writes is None:
        return None

    def instructions(pair: tuple[_PricedSplit, _PricedSplit]) -> float:
        """Return a block's instructions. Every warp finds its box, and its place on both sides."""
        loads, stores = pair
        warps = max(loads.side.threads, stores.side.threads) // WARP_THREADS
        setup = _SETUP_PER_GRID_AXIS * len(grid_axes)
        setup += loads.setup_instructions + stores.setup_instructions
        return loads.slot_instructions + stores.slot_instructions + warps * setup

    loads, stores = min(product(reads.splits, writes.splits), key=instructions)
    block_cost = reads.traffic + writes.traffic + _INSTRUCTION_COST * instructions((loads, stores))
    return Box(
        cost=prod(axis.step.extent for axis in grid_axes) * block_cost,
        extents=extents,
        edges=reads.edges,
        loads=loads.side,
        stores=stores.side,
        read_run_bytes=reads.run_bytes,
        write_run_bytes=writes.run_bytes,
    )


def _price_side(
    edges: list[Edge], width: int, alignment: int, max_slots: int, *, writes: bool
) -> _PricedSide | None:
    """Return the costs of one side of a box, or None if no division of it fits a block."""
    edges = in_memory_order(edges)
    gathers = items_per_word(width) if writes else 0
    priced_splits = [
        _price_split(side, width, gathers) for side in splits(edges, width, alignment, max_slots)
    ]
    if not priced_splits:
        return None
    box_bytes = width * prod(edge.extent for edge in edges)
    run_rank, run_bytes = leading_run(edges, width)
    # The less that runs are aligned, the more of the sectors at their ends is wasted.
    outer_strides = (edge.stride for edge in edges[run_rank:])
    wasted_bytes = SECTOR_BYTES - gcd(SECTOR_BYTES, alignment, run_bytes, *outer_strides)
    overhead = box_bytes / run_bytes * (_NEW_RUN_COST + wasted_bytes)
    if writes:
        overhead *= _WRITE_PENALTY
    return _PricedSide(edges, run_bytes, box_bytes + overhead, priced_splits)


def _price_split(side: Side, width: int, gathers: int) -> _PricedSplit:
    """Count the instructions of a division in which a thread gathers `gathers` items per word."""
    word_warps = side.first_loose_thread // WARP_THREADS
    loose_warps = side.threads // WARP_THREADS - word_warps
    per_slot = word_warps * (_WORD_SLOT + _WORD_SLOT_PER_GATHER * gathers)
    per_slot += loose_warps * _LOOSE_SLOT

    run_digits = side.digits[: side.packed_rank] if side.packed_rank else side.digits
    _, run_bytes = leading_run(run_digits, width)
    runs = prod(digit.extent for digit in side.digits) * width / run_bytes
    per_slot += runs * (_PER_RUN if run_bytes >= SECTOR_BYTES else _PER_RUN_UNDER_A_SECTOR)

    per_digit = _SETUP_PER_DIGIT + _SETUP_PER_DIGIT_AND_GATHER * gathers
    return _PricedSplit(side, side.slot_count * per_slot, _SETUP + len(side.digits) * per_digit)
