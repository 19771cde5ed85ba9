"""Takes a move that is made of long runs, and gives steps of kernels/pieces.cu.

A *piece* is a run that is contiguous in both the source and the output. The kernel cuts each piece
into *chunks* of a fixed size, and gives each chunk to one warp. It accepts any alignment. In a
*uniform* launch all pieces have the same size, and in a *ragged* one each input has its own size.

The package's docstring defines widths, runs and steps.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from . import packing, variants
from .axes import MoveAxis, item_count, kept_run_bytes
from .hardware import VECTOR_BYTES, WARP_THREADS, ceil_div
from .launch import Step
from .tuning import Tuning

# The fraction of their chunks that pieces must fill, or else too many lanes idle and another family
# is better. The others are at their worst with single bytes, and at their best with a width of 16.
MIN_FILL = 0.4
_MIN_FILL_BY_WIDTH = {1: 0.25, 16: 0.85}

UNIFORM_CHUNKS_OFFSET = packing.DIVISOR_BYTES  # Where a uniform geometry holds its chunk count.


class Matrix(NamedTuple):
    """An input of a concatenate that has contiguous rows of `nbytes`, which lie `pitch` apart."""

    nbytes: int
    pitch: int


def chunk_count(nbytes: int, tuning: Tuning) -> int:
    """Return the chunks in a piece. The first also takes the bytes that fill no whole vector."""
    return max(1, ceil_div(nbytes // VECTOR_BYTES, WARP_THREADS * tuning.pieces_unroll))


def chunks_per_block(tuning: Tuning) -> int:
    return tuning.pieces_threads // WARP_THREADS


def fill(sizes: Sequence[int], tuning: Tuning) -> float:
    """Return the fraction of their chunks that pieces of these sizes fill."""
    chunk_bytes = WARP_THREADS * VECTOR_BYTES * tuning.pieces_unroll
    return sum(sizes) / (chunk_bytes * sum(chunk_count(nbytes, tuning) for nbytes in sizes))


def suits(axes: Sequence[MoveAxis], width: int, tuning: Tuning) -> bool:
    """Return whether a simplified move keeps runs that are long enough for this family."""
    if len(axes) > packing.MAX_WALK_RANK:
        return False
    return fill([kept_run_bytes(axes, width)], tuning) >= _MIN_FILL_BY_WIDTH.get(width, MIN_FILL)


def uniform(
    axes: Sequence[MoveAxis],
    width: int,
    why: str,
    tuning: Tuning,
    inputs: int = 1,
    dst_step: int = 0,
) -> list[Step]:
    """Return steps that do the same move for each input, to places `dst_step` bytes apart."""
    piece_bytes, outer_axes = kept_run_bytes(axes, width), axes[1:]
    piece_chunks = chunk_count(piece_bytes, tuning)
    steps = []
    for first, count, table in variants.batches(inputs, variants.UNIFORM_TABLES):
        chunks = count * piece_chunks * item_count(outer_axes)
        geometry = (  # The uniform `Pieces` in pieces.cu
            packing.divisor(piece_chunks)
            + struct.pack("=I2qI12x", chunks, piece_bytes, dst_step, len(outer_axes))
            + packing.axis_array(outer_axes)
        )
        step = _step(variants.pieces(table, tuning, ragged=False), chunks, geometry, why, tuning)
        steps.append(
            step._replace(table=table, first_input=first, inputs=count, dst_offset=first * dst_step)
        )
    return steps


def side_by_side(
    matrices: Sequence[Matrix], table: int, height: int, out_pitch: int, tuning: Tuning
) -> Step:
    """Return a ragged step in which each input has a piece in each of the output's rows."""
    chunks = [chunk_count(matrix.nbytes, tuning) for matrix in matrices]
    no_divisor = bytes(packing.DIVISOR_BYTES)
    return _ragged(matrices, chunks, no_divisor, table, height, out_pitch, tuning)


def one_below_another(
    matrices: Sequence[Matrix], table: int, row_bytes: int, tuning: Tuning
) -> Step:
    """Return a ragged step in which each input supplies some whole rows of the output.

    Here the `nbytes` of a matrix is the total of all its rows, which have `row_bytes` each.
    """
    piece_chunks = chunk_count(row_bytes, tuning)
    chunks = [matrix.nbytes // row_bytes * piece_chunks for matrix in matrices]
    return _ragged(matrices, chunks, packing.divisor(piece_chunks), table, 1, row_bytes, tuning)


def _ragged(
    matrices: Sequence[Matrix],
    chunks: Sequence[int],
    piece_divisor: bytes,
    table: int,
    height: int,
    out_pitch: int,
    tuning: Tuning,
) -> Step:
    """Return a ragged step in which input i has `chunks[i]` chunks in each of `height` rows."""
    *first_chunks, row_chunks = accumulate(chunks, initial=0)
    dst_offsets = list(accumulate((matrix.nbytes for matrix in matrices), initial=0))
    total_chunks = row_chunks * height
    geometry = (  # The ragged `Pieces` in pieces.cu
        packing.divisor(row_chunks)
        + struct.pack("=2I12sq", total_chunks, len(matrices), piece_divisor, out_pitch)
        + packing.number_array("q", dst_offsets, table + 1)
        + packing.number_array("q", [matrix.pitch for matrix in matrices], table)
        + packing.number_array("I", first_chunks, table)
    )
    why = "ragged pieces, a warp to a chunk, each piece at its own alignment"
    return _step(variants.pieces(table, tuning, ragged=True), total_chunks, geometry, why, tuning)


def _step(
    variant: variants.Variant, chunks: int, geometry: bytes, why: str, tuning: Tuning
) -> Step:
    return Step(
        family="pieces",
        width=0,
        variant=variant,
        grid=(ceil_div(chunks, chunks_per_block(tuning)),),
        block=(tuning.pieces_threads,),
        geometry=np.void(geometry),
        why=why,
    )
