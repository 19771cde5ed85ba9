"""Plans kernels/columns.cu."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from math import gcd

import numpy as np

from . import variants
from .axes import c_array, ceil_div, divisor, whole_warps
from .launch import Step
from .pieces import Piece
from .tuning import Tuning, by_width


def plan(
    pieces: Sequence[Piece], table: int, height: int, out_pitch: int, alignment: int, tuning: Tuning
) -> Step:
    width = gcd(16, alignment, out_pitch, *(value for piece in pieces for value in piece))
    starts = list(accumulate((piece.nbytes // width for piece in pieces), initial=0))
    total, threads = starts[-1], tuning.columns_threads
    # A pass has rows enough for the mean input to fill a sector, and as many columns as then fit.
    sector_rows = min(16, 1 << (ceil_div(32 * len(pieces), total * width) - 1).bit_length())
    windows = ceil_div(total, threads // sector_rows)
    window = total
    if windows > 1:  # of even size, in whole sectors
        sector = min(32 // width, threads // sector_rows)
        window = sector * ceil_div(total, windows * sector)
    pass_rows = threads // window
    if pass_rows >= 4 * (32 // width):
        pass_rows -= pass_rows % (32 // width)
    geometry = (
        b"".join(map(divisor, (ceil_div(total, window), pass_rows, window)))
        + struct.pack("=I2q", len(pieces), height, out_pitch)
        + c_array("q", [piece.pitch for piece in pieces], table)
        + c_array("I", starts, table + 2)
    )
    bands = ceil_div(height, pass_rows * tuning.columns_passes[by_width(width)])
    grid, block = ceil_div(total, window) * bands, whole_warps(pass_rows * window)
    why = f"thin pieces, joined in shared memory {pass_rows} x {window} items at a time"
    return Step(variants.columns(width, table, tuning), (grid,), (block,), np.void(geometry), why)
