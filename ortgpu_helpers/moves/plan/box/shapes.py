"""Chooses a box: tries a few dozen shapes, and keeps the one that a simple model finds cheapest."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ..axes import MoveAxis, ceil_div
from ..tuning import Tuning, by_width
from .sides import MOST_SLOTS, Edge, Side, in_memory_order, run_of, splits

Extents = tuple[int, ...]
_Way = tuple[float, int, Side]  # the instructions of all slots, and of a warp's setup

_MOST_BYTES = 36 * 1024
_ENOUGH_BLOCKS = 264  # two for each multiprocessor of an H100
_FEW_AXES = 6
_SOURCE_RUNS = (128, 256, 512, 1024)

# The model counts in bytes of memory traffic. These are estimates, not measurements.
_INSTRUCTION = 3  # one instruction of one warp
_RUN = 40  # starting a new run in DRAM


class Box(NamedTuple):
    cost: float
    extents: Extents
    edges: list[Edge]  # in the source's order
    loads: Side
    stores: Side
    run_bytes: tuple[int, int]


def choose(
    axes: Sequence[MoveAxis], width: int, alignments: tuple[int, int], tuning: Tuning
) -> Box:
    total = width * prod(axis.extent for axis in axes)
    budget = min(tuning.box_bytes[by_width(width)], max(8192, total // _ENOUGH_BLOCKS))
    # Many axes make a thread's setup long, so it then takes as many slots as it can.
    slots = MOST_SLOTS if len(axes) > _FEW_AXES else tuning.box_slots[by_width(width)]
    slots = min(slots, budget // (64 * max(width, 4)))  # two warps
    tried: set[Extents] = set()
    boxes: list[Box] = []
    # Half the budget is always tried. Any less only if threads and slots could hold no box yet.
    while not boxes or budget * 4 > tuning.box_bytes[by_width(width)]:
        for extents in sorted(set(_candidates(axes, width, budget)) - tried):
            tried.add(extents)
            if box := _weigh(axes, extents, width, alignments, slots):
                boxes.append(box)
        budget //= 2
    return min(boxes, key=lambda box: box.cost)


def grid(axes: Sequence[MoveAxis], extents: Extents) -> Iterator[tuple[MoveAxis, MoveAxis]]:
    """Each axis that has several boxes: the step between them, and how far the last steps back."""
    for axis, extent in zip(axes, extents, strict=True):
        if (count := ceil_div(axis.extent, extent)) > 1:
            back = count * extent - axis.extent
            yield (
                MoveAxis(count, extent * axis.src, extent * axis.dst),
                MoveAxis(back, back * axis.src, back * axis.dst),
            )


def _candidates(axes: Sequence[MoveAxis], width: int, budget: int) -> Iterator[Extents]:
    """Grow along the source to a run of some length, then along the output to the budget."""
    by_source = in_memory_order([Edge(i, a.extent, a.src) for i, a in enumerate(axes)])
    by_output = in_memory_order([Edge(i, a.extent, a.dst) for i, a in enumerate(axes)])
    for run in _SOURCE_RUNS:
        for start in _grown((1,) * len(axes), by_source, min(run, budget) // width):
            yield from _grown(start, by_output, budget // width)


def _grown(start: Extents, edges: Sequence[Edge], items: int) -> Iterator[Extents]:
    extents = list(start)
    for axis, whole, stride in edges:
        wanted = max(items // (prod(extents) // extents[axis]), extents[axis])
        if wanted >= whole:
            extents[axis] = whole
            continue
        power, even = 1 << wanted.bit_length() - 1, ceil_div(whole, ceil_div(whole, wanted))
        units = 1, 4, 32 // gcd(32, stride), max(1, power // 8)
        sizes = {power, *(unit * ceil_div(even, unit) for unit in units), whole}
        for size in sizes:
            if size <= min(whole, 1.5 * wanted):
                yield (*extents[:axis], size, *extents[axis + 1 :])
        return
    yield tuple(extents)


def _weigh(
    axes: Sequence[MoveAxis], extents: Extents, width: int, alignments: tuple[int, int], slots: int
) -> Box | None:
    size = width * prod(extents)
    if size > _MOST_BYTES:
        return None
    steps = [axis for pair in grid(axes, extents) for axis in pair]
    traffic, found = 0.0, []
    for side in (1, 2):  # the fields of an Axis that hold the source's stride and the output's
        edges = in_memory_order([Edge(i, extents[i], a[side]) for i, a in enumerate(axes)])
        alignment = gcd(alignments[side - 1], *(step[side] for step in steps))
        gathered = max(1, 4 // width) if side == 2 else 0
        ways = [
            (_moving(way, width, gathered), 25 + len(way.digits) * (14 + 5 * gathered), way)
            for way in splits(edges, width, alignment, slots)
        ]
        if not ways:
            return None
        count, run = run_of(edges, width)
        sector = gcd(32, alignment, run, *(edge.stride for edge in edges[count:]))
        # A short run, or a part of a sector, costs more to write than to read.
        traffic += size + size / run * (_RUN + 32 - sector) * (1 + side) / 2
        found.append((edges, ways, run))
    (edges, ins, read), (_, outs, written) = found

    def instructions(pair: tuple[_Way, _Way]) -> float:
        """Every warp of the block finds its box, and its place on both sides."""
        (load, load_setup, loads), (store, store_setup, stores) = pair
        warps = max(loads.threads, stores.threads) // 32
        return load + store + warps * (10 * len(steps) + load_setup + store_setup)

    best = min(product(ins, outs), key=instructions)
    boxes = prod(ceil_div(a.extent, e) for a, e in zip(axes, extents, strict=True))
    cost = boxes * (traffic + _INSTRUCTION * instructions(best))
    return Box(cost, extents, edges, best[0][2], best[1][2], (read, written))


def _moving(side: Side, width: int, gathered: int) -> float:
    """The instructions of a side's slots, and a charge for the runs that requests break into."""
    word_warps, warps = side.first_loose // 32, side.threads // 32
    each = word_warps * (5 + 2.5 * gathered) + (warps - word_warps) * 8
    run = run_of(side.digits[: side.inner or None], width)[1]
    runs = prod(digit.extent for digit in side.digits) * width / run
    return side.slot_count * (each + runs * (4 if run >= 32 else 8))
