"""Takes thin matrices that are joined side by side, and gives a step of kernels/columns.cu.

The output is a matrix of items. A block takes a *window* of its columns, and goes down that window
in *passes* of a few rows, with one thread for each item of a pass. The rows that one block covers
are a *band*.

The package's docstring defines widths, runs and steps.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from math import gcd

import numpy as np

from . import conflicts, packing, variants
from .hardware import (
    SECTOR_BYTES,
    SHARED_LINE_BYTES,
    VECTOR_BYTES,
    WARP_THREADS,
    ceil_div,
    items_per_word,
    round_up_to_warps,
    word_bytes,
)
from .launch import Step
from .pieces import Matrix
from .tuning import Tuning, width_index

_MAX_RESERVED_ROWS = 16  # Rows of a pass. More would leave the window too few of a block's threads.
_MAX_PAD_WORDS = 4  # After each line of shared memory. The kernel has space for no more.


def plan(
    matrices: Sequence[Matrix],
    table: int,
    height: int,
    out_pitch: int,
    alignment: int,
    tuning: Tuning,
) -> Step:
    """Return the step that joins matrices of `height` rows into rows that lie `out_pitch` apart."""
    sizes = [size for matrix in matrices for size in (matrix.nbytes, matrix.pitch)]
    width = gcd(VECTOR_BYTES, alignment, out_pitch, *sizes)
    # Each input's first column in the output, and then the total number of columns.
    starts = list(accumulate((matrix.nbytes // width for matrix in matrices), initial=0))
    pass_rows, window = _pass_shape(len(matrices), starts[-1], height, width, tuning)
    windows = ceil_div(starts[-1], window)
    bands = ceil_div(height, pass_rows * tuning.columns_passes[width_index(width)])
    padding = _best_padding(starts, window, pass_rows, width)
    geometry = (  # `Columns` in columns.cu
        packing.divisor(windows)
        + packing.divisor(pass_rows)
        + packing.divisor(window)
        + struct.pack("=2I4x2q", len(matrices), padding, height, out_pitch)
        + packing.number_array("q", [matrix.pitch for matrix in matrices], table)
        + packing.number_array("I", starts, table + 2)  # The last entry pads the struct.
    )
    return Step(
        family="columns",
        width=width,
        variant=variants.columns(width, table, tuning),
        grid=(windows * bands,),
        block=(round_up_to_warps(pass_rows * window),),
        geometry=np.void(geometry),
        why=f"thin pieces, joined in shared memory {pass_rows} x {window} items at a time",
    )


def _pass_shape(
    inputs: int, columns: int, height: int, width: int, tuning: Tuning
) -> tuple[int, int]:
    """Return the rows and the columns of one pass over an output of `height` x `columns` items."""
    threads, sector_items = tuning.columns_threads, SECTOR_BYTES // width
    # Reserve enough rows for an input of the mean size to fill a sector, as a power of two.
    wanted_rows = min(_MAX_RESERVED_ROWS, height, ceil_div(SECTOR_BYTES * inputs, columns * width))
    reserved_rows = 1 << (wanted_rows - 1).bit_length()
    max_window = threads // reserved_rows
    windows = ceil_div(columns, max_window)
    window = columns
    if windows > 1:  # Make the windows nearly equal, and of whole sectors.
        unit = min(sector_items, max_window)
        window = unit * ceil_div(columns, windows * unit)
    pass_rows = min(height, threads // window)
    if sector_items <= pass_rows < height:  # Make each pass start on a sector.
        pass_rows -= pass_rows % sector_items
    return pass_rows, window


def _best_padding(starts: Sequence[int], window: int, pass_rows: int, width: int) -> int:
    """Return how many items to skip after each line of shared memory.

    The result gives the fewest bank conflicts while the first window is loaded.
    """
    # Shared memory holds a pass row by row, but threads load it input by input.
    positions = np.arange(pass_rows * window).reshape(pass_rows, window)
    by_input = np.hsplit(positions, [start for start in starts if start < window])
    by_thread = np.concatenate([part.ravel() for part in by_input])
    by_thread = np.pad(by_thread, (0, -by_thread.size % WARP_THREADS), "edge")

    paddings = np.arange(_MAX_PAD_WORDS + 1) * items_per_word(width)
    lines = by_thread // (SHARED_LINE_BYTES // width)
    padded = by_thread + lines * paddings[:, None]  # [padding, thread]
    return int(paddings[conflicts.mean_ways(padded * width, word_bytes(width)).argmin()])
