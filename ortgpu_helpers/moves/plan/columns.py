"""Plans kernels/columns.cu."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from math import gcd

import numpy as np

from . import conflicts, variants
from .axes import c_array, ceil_div, divisor, whole_warps
from .launch import Step
from .pieces import Matrix
from .tuning import Tuning, by_width


def plan(
    pieces: Sequence[Matrix],
    table: int,
    height: int,
    out_pitch: int,
    alignment: int,
    tuning: Tuning,
) -> Step:
    width = gcd(16, alignment, out_pitch, *(value for piece in pieces for value in piece))
    starts = list(accumulate((piece.nbytes // width for piece in pieces), initial=0))
    total, threads = starts[-1], tuning.columns_threads
    # A pass has rows enough for the mean input to fill a sector, and as many columns as then fit.
    wanted = min(16, height, ceil_div(32 * len(pieces), total * width))
    sector_rows = 1 << (wanted - 1).bit_length()
    windows = ceil_div(total, threads // sector_rows)
    window = total
    if windows > 1:  # of even size, in whole sectors
        sector = min(32 // width, threads // sector_rows)
        window = sector * ceil_div(total, windows * sector)
    pass_rows = min(height, threads // window)
    if 32 // width <= pass_rows < height:  # so that each pass starts on a sector
        pass_rows -= pass_rows % (32 // width)
    geometry = (
        b"".join(map(divisor, (ceil_div(total, window), pass_rows, window)))
        + struct.pack(
            "=2I4x2q", len(pieces), _spare(starts, window, pass_rows, width), height, out_pitch
        )
        + c_array("q", [piece.pitch for piece in pieces], table)
        + c_array("I", starts, table + 2)
    )
    bands = ceil_div(height, pass_rows * tuning.columns_passes[by_width(width)])
    grid, block = ceil_div(total, window) * bands, whole_warps(pass_rows * window)
    why = f"thin pieces, joined in shared memory {pass_rows} x {window} items at a time"
    return Step(variants.columns(width, table, tuning), (grid,), (block,), np.void(geometry), why)


def _spare(starts: Sequence[int], window: int, pass_rows: int, width: int) -> int:
    """The padding with which the first window's loads meet the fewest bank conflicts."""
    grid = np.arange(pass_rows * window).reshape(pass_rows, window)
    order = np.concatenate(
        [part.ravel() for part in np.hsplit(grid, [s for s in starts if s < window])]
    )
    lanes = np.pad(order, (0, -order.size % 32), "edge")
    word = max(width, 4)
    spares = np.arange(5) * (word // width)
    places = lanes + lanes // (128 // width) * spares[:, None]
    return int(spares[conflicts.ways(places * width, word).argmin()])
