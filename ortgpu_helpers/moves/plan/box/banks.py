"""Takes a box, and gives its layout in shared memory.

The box lies there in the source's order. The stores then read it with large strides, which tend to
hit the same few banks, so the layout is padded. For a box of 32 x 32 floats:

    before   row i starts at 128 * i           a column lies in 1 bank
    after    row i starts at 128 * i + 4 * i   a column lies in 32 banks

These terms are used here. `sides` says more of those from *side* on.

- A *box* is the part of the array that one block carries, and an *edge* is one of its axes.
- A *position* is an index along each axis of the move, counted from the box's corner.
- The *width* is the bytes of one item. A *word* is 4 bytes, or one item if that is wider.
- A *request* is one access of a warp to shared memory. It conflicts in n *ways* if its busiest bank
  must serve n different words, and then takes n times as long.
- A *side* is the box's loads from the source, or its stores to the output.
- A *digit* is an axis that a side spreads over its threads. A *slot* is one of the accesses that
  each thread makes in turn.
- Items of 1 or 2 bytes may be *packed*, which is to move a word of them at once. The first
  `packed_rank` digits then form a contiguous run; a `packed_rank` of 0 means no packing.
  `loose_items` counts the items of each run that fill no aligned word, and so move singly.
"""

from dataclasses import dataclass

import numpy as np

from .. import conflicts
from ..conflicts import Ints
from ..hardware import SHARED_LINE_BYTES, WARP_THREADS, WORD_BYTES, items_per_word, word_bytes
from .shapes import Box
from .sides import Edge, Side

_MAX_SHARED_BYTES = 48 << 10  # A block gets this much on any GPU without asking for more.
_SAMPLED_WARPS = 4  # Conflicts repeat from warp to warp, so a few warps stand for all.
_GOOD_ENOUGH_WAYS = 1.1  # At this mean number of ways, the stores have little left to gain.
_SHIFT_LIMIT = 8  # Padding comes at least every 2 ** 7 indices. This bounds the search.
_FEW_PAD_WORDS = 2  # The most padding that is tried with an unpromising shift.


@dataclass(frozen=True)
class BankLayout:
    """One or more layouts of a box, which are kept together so that NumPy can compare them.

    `strides`, `shifts` and `pads` have the shape [layout, axis]. Index i along an axis adds
    `i * stride + (i >> shift) * pad` bytes to an offset.
    """

    strides: Ints
    shifts: Ints
    pads: Ints
    nbytes: Ints
    """The shared memory that each layout needs."""

    def offsets(self, positions: Ints) -> Ints:
        """Return the byte offsets [layout, ...] of the positions [..., axis]."""
        offsets = np.zeros((len(self.strides), *positions.shape[:-1]), np.int64)
        per_layout = (-1,) + (1,) * (positions.ndim - 1)  # This shape broadcasts over positions.
        used_axes = np.flatnonzero(positions.reshape(-1, positions.shape[-1]).any(axis=0))
        for axis in used_axes:
            index = positions[..., axis]
            stride = self.strides[:, axis].reshape(per_layout)
            shift = self.shifts[:, axis].reshape(per_layout)
            pad = self.pads[:, axis].reshape(per_layout)
            offsets += index * stride
            offsets += (index >> shift) * pad
        return offsets


def arrange(box: Box, width: int) -> BankLayout:
    """Return a single layout with few bank conflicts.

    The search is greedy. It pads one axis at a time, and keeps the padding for which a few sampled
    warps meet the fewest conflicts.
    """
    rank, word = len(box.extents), word_bytes(width)
    loads = _sample_requests(box.loads, rank, width, accesses_per_word=1)
    stores = _sample_requests(box.stores, rank, width, accesses_per_word=items_per_word(width))
    # Padding an axis can only help the stores if the lanes of a request differ along it.
    varies_in_a_store = (stores != stores[:, :1]).any(axis=(0, 1))
    shifts, pads = np.zeros((2, 1, rank), np.int64)
    for edge in box.edges[1:]:
        paddings = _paddings(box, edge, width) if varies_in_a_store[edge.axis] else []
        if not paddings:
            continue
        # Layout 0 is the best so far. Each of the others adds one padding of this axis to it.
        shifts = np.repeat(shifts, len(paddings) + 1, axis=0)
        pads = np.repeat(pads, len(paddings) + 1, axis=0)
        shifts[1:, edge.axis], pads[1:, edge.axis] = np.transpose(paddings)
        layouts = _layouts(box, width, shifts, pads)

        load_ways = conflicts.mean_ways(layouts.offsets(loads), word)
        store_ways = conflicts.mean_ways(layouts.offsets(stores), word)
        # The cost is in ways of one store request. A load counts for less, as there may be several
        # store requests to each load request. Memory is a tie-breaker: doubling it costs one way.
        load_cost = load_ways * len(loads) / len(stores)
        memory_cost = layouts.nbytes / layouts.nbytes[0]
        cost = load_cost + store_ways + memory_cost
        cost[1:][layouts.nbytes[1:] > _MAX_SHARED_BYTES] = np.inf
        best = int(cost.argmin())
        shifts, pads = shifts[best : best + 1], pads[best : best + 1]
        if store_ways[best] <= _GOOD_ENOUGH_WAYS:
            break
    return _layouts(box, width, shifts, pads)


def _paddings(box: Box, edge: Edge, width: int) -> list[tuple[int, int]]:
    """Return the pairs of shift and pad to try for one axis."""
    word, loads = word_bytes(width), box.loads
    min_shift = 0
    if any(digit.axis == edge.axis for digit in loads.digits[: loads.packed_rank]):
        # The axis lies within a packed run, so a pad must not fall inside a word of that run.
        if loads.loose_items or (edge.extent * edge.stride) % WORD_BYTES != 0:
            return []
        while (edge.stride << min_shift) % WORD_BYTES:
            min_shift += 1

    # Padding after every index, or after every word's worth of them, is the most promising.
    promising_shifts = 0, items_per_word(width).bit_length() - 1
    paddings = []
    for shift in range(min_shift, min(_SHIFT_LIMIT, (edge.extent - 1).bit_length())):
        max_pad = SHARED_LINE_BYTES - word if shift in promising_shifts else _FEW_PAD_WORDS * word
        paddings += [(shift, pad) for pad in range(word, max_pad + 1, word)]
    return paddings


def _layouts(box: Box, width: int, shifts: Ints, pads: Ints) -> BankLayout:
    """Return the layouts that have these shifts and pads, by working out their strides."""
    strides = np.zeros_like(pads)
    nbytes = np.full(len(pads), width)
    for axis, extent, src_stride in box.edges:
        if box.loads.packed_rank:  # A word that is aligned in the source must be aligned here too.
            nbytes = nbytes + (src_stride - nbytes) % WORD_BYTES
        strides[:, axis] = nbytes
        nbytes = nbytes * extent + (extent >> shifts[:, axis]) * pads[:, axis]
    # The kernel shifts the whole box by up to a word, to match the source's alignment.
    return BankLayout(strides, shifts, pads, nbytes + WORD_BYTES)


def _sample_requests(side: Side, rank: int, width: int, accesses_per_word: int) -> Ints:
    """Return the positions [request, lane, axis] that a few warps touch in their first slot.

    A load puts a whole word into shared memory at once. A store gathers its word item by item, so
    it makes `accesses_per_word` requests.
    """
    per_word = items_per_word(width) if side.packed_rank else 1
    threads_per_run = side.word_threads or 1
    threads = side.runs * threads_per_run
    last_warp = max(threads // WARP_THREADS - 1, 0)
    warps = np.unique(np.linspace(0, last_warp, _SAMPLED_WARPS, dtype=np.int64))
    thread = (WARP_THREADS * warps[:, None] + np.arange(WARP_THREADS)).clip(max=threads - 1)
    run, word = np.divmod(thread, threads_per_run)

    # Find the number of each thread's first item, among all items of the slot.
    item = run * (side.words * per_word + side.loose_items)
    if side.packed_rank and side.loose_items:  # A run's words start at its first aligned address.
        strides = np.zeros(rank, np.int64)
        for digit in side.digits:
            strides[digit.axis] = digit.stride
        run_address = _positions(side, rank, item) @ strides
        bytes_before_first_word = (-run_address) % WORD_BYTES
        item += bytes_before_first_word // width
    item += word.clip(max=max(side.words - 1, 0)) * per_word

    requests = [item + i for i in range(min(accesses_per_word, per_word))]
    return _positions(side, rank, np.concatenate(requests))


def _positions(side: Side, rank: int, items: Ints) -> Ints:
    """Return the positions [..., axis] of items, which are numbered by the side's digits."""
    positions = np.zeros((*items.shape, rank), np.int64)
    for digit in side.digits:
        items, positions[..., digit.axis] = np.divmod(items, digit.extent)
    return positions
