"""Lays a box out in shared memory: in the source's order, padded against bank conflicts."""

from dataclasses import dataclass

import numpy as np

from .. import conflicts
from ..conflicts import Ints
from .shapes import Box
from .sides import Side

_MOST_BYTES = 48 * 1024
_SAMPLED_WARPS = 4
_GOOD_ENOUGH = 1.1  # mean ways


@dataclass(frozen=True)
class BankLayout:
    """One or more layouts, by [layout, axis]. Step i is at i * stride + (i >> shift) * pad."""

    strides: Ints
    shifts: Ints
    pads: Ints
    size: Ints

    def place(self, steps: Ints) -> Ints:
        """The offsets of positions [..., axis], for each of the layouts [layout, axis]."""
        total = np.zeros((len(self.strides), *steps.shape[:-1]), np.int64)
        each = (slice(None), *[None] * (steps.ndim - 1))
        for axis in np.flatnonzero(steps.reshape(-1, steps.shape[-1]).any(axis=0)):
            i = steps[..., axis]
            total += i * self.strides[:, axis][each]
            total += (i >> self.shifts[:, axis][each]) * self.pads[:, axis][each]
        return total


def arrange(box: Box, width: int) -> BankLayout:
    """Pad one axis at a time, each time as a count of a few warps' conflicts advises."""
    rank, word = len(box.extents), max(width, 4)
    loads = _requests(box.loads, rank, width, 1)
    stores = _requests(box.stores, rank, width, word // width)
    moving = (stores != stores[:, :1]).any(axis=(0, 1))
    shifts, pads = np.zeros((2, 1, rank), np.int64)
    for axis, extent, stride in box.edges[1:]:
        choices = _choices(box, axis, extent, stride, width) if moving[axis] else []
        if not choices:
            continue
        shifts, pads = (np.repeat(a, len(choices) + 1, axis=0) for a in (shifts, pads))
        shifts[1:, axis], pads[1:, axis] = np.transpose(choices)
        layouts = _layouts(box, width, shifts, pads)
        ways = [conflicts.ways(layouts.place(requests), word) for requests in (loads, stores)]
        growth = layouts.size / layouts.size[0]
        cost = ways[0] * len(loads) / len(stores) + ways[1] + growth
        cost[1:][layouts.size[1:] > _MOST_BYTES] = np.inf
        best = int(cost.argmin())
        shifts, pads = shifts[best : best + 1], pads[best : best + 1]
        if ways[1][best] <= _GOOD_ENOUGH:
            break
    return _layouts(box, width, shifts, pads)


def _choices(box: Box, axis: int, extent: int, stride: int, width: int) -> list[tuple[int, int]]:
    """Pairs of shift and pad for one axis. A pad never splits a word that is loaded whole."""
    word, loads = max(width, 4), box.loads
    packed = (word // width).bit_length() - 1
    shifts = range(min(8, (extent - 1).bit_length()))
    if any(digit.axis == axis for digit in loads.digits[: loads.inner]):
        if loads.loose or extent * stride % 4:
            return []
        shifts = range(next(s for s in range(3) if (stride << s) % 4 == 0), shifts.stop)
    return [
        (shift, pad)
        for shift in shifts
        for pad in range(word, 128 if shift in (0, packed) else 3 * word, word)
    ]


def _layouts(box: Box, width: int, shifts: Ints, pads: Ints) -> BankLayout:
    strides, size = np.zeros_like(pads), np.full(len(pads), width)
    for axis, extent, stride in box.edges:
        if box.loads.inner:  # Words that are aligned in the source are aligned here too.
            size = size + (stride - size) % 4
        strides[:, axis] = size
        size = size * extent + (extent >> shifts[:, axis]) * pads[:, axis]
    return BankLayout(strides, shifts, pads, size + 4)


def _requests(side: Side, rank: int, width: int, items: int) -> Ints:
    """The positions [request, lane, axis] that a few warps touch in their first slot."""
    pack = 4 // width if side.inner else 1
    per_run = side.word_threads or 1
    threads = side.runs * per_run
    warps = np.unique(np.linspace(0, max(threads // 32 - 1, 0), _SAMPLED_WARPS, dtype=np.int64))
    run, word = np.divmod((32 * warps[:, None] + np.arange(32)).clip(max=threads - 1), per_run)
    first = run * (side.words * pack + side.loose)
    if side.inner and side.loose:  # A run's words start where its address is aligned.
        strides = np.zeros(rank, np.int64)
        for digit in side.digits:
            strides[digit.axis] = digit.stride
        first += -(_positions(side, rank, first) @ strides) % 4 // width
    first += word.clip(max=max(side.words - 1, 0)) * pack
    return _positions(side, rank, np.concatenate([first + i for i in range(min(items, pack))]))


def _positions(side: Side, rank: int, numbers: Ints) -> Ints:
    steps = np.zeros((*numbers.shape, rank), np.int64)
    for digit in side.digits:
        numbers, steps[..., digit.axis] = np.divmod(numbers, digit.extent)
    return steps
