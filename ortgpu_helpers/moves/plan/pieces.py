"""Plans kernels/pieces.cu."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from . import variants
from .axes import WALK_RANK, MoveAxis, c_array, ceil_div, divisor, kept_run, walk
from .launch import Step
from .tuning import Tuning

# The share of their chunks that pieces must fill. The other families are at their best with
# 16-byte items, and at their worst with single bytes.
LEAST_FILL = 0.4
_LEAST_FILL_AT = {1: 0.25, 16: 0.85}


class Matrix(NamedTuple):
    """One input's part of every output row."""

    nbytes: int
    pitch: int


def fill(sizes: Sequence[int], tuning: Tuning) -> float:
    return sum(sizes) / (512 * tuning.pieces_unroll * sum(_chunks(n, tuning) for n in sizes))


def suits(axes: Sequence[MoveAxis], width: int, tuning: Tuning) -> bool:
    least = _LEAST_FILL_AT.get(width, LEAST_FILL)
    return len(axes) <= WALK_RANK and fill([kept_run(axes, width)], tuning) >= least


def uniform(
    axes: Sequence[MoveAxis], width: int, why: str, tuning: Tuning, inputs: int = 1, step: int = 0
) -> list[Step]:
    """The same move for each of `inputs`, whose results lie `step` bytes apart."""
    run, outer = kept_run(axes, width), axes[1:]
    piece_chunks = _chunks(run, tuning)
    found = []
    for first, count, table in variants.batches(inputs, variants.UNIFORM_TABLES):
        chunks = count * piece_chunks * prod(axis.extent for axis in outer)
        head = divisor(piece_chunks) + struct.pack("=I2qI12x", chunks, run, step, len(outer))
        variant = variants.pieces(table, tuning, ragged=False)
        launch = _step(variant, chunks, head + walk(outer), why, tuning)
        found.append(launch._replace(table=table, first=first, inputs=count, offset=first * step))
    return found


def side_by_side(
    pieces: Sequence[Matrix], table: int, height: int, out_pitch: int, tuning: Tuning
) -> Step:
    """Each input has a piece in every row of the output."""
    chunks = [_chunks(piece.nbytes, tuning) for piece in pieces]
    return _ragged(pieces, chunks, bytes(12), table, height, out_pitch, tuning)


def one_below_another(
    matrices: Sequence[Matrix], table: int, row_bytes: int, tuning: Tuning
) -> Step:
    """Each input has some whole rows of the output. Here `nbytes` counts all its rows."""
    each = _chunks(row_bytes, tuning)
    chunks = [matrix.nbytes // row_bytes * each for matrix in matrices]
    return _ragged(matrices, chunks, divisor(each), table, 1, row_bytes, tuning)


def _ragged(
    pieces: Sequence[Matrix],
    chunks: Sequence[int],
    piece_chunks: bytes,
    table: int,
    height: int,
    out_pitch: int,
    tuning: Tuning,
) -> Step:
    *firsts, row_chunks = accumulate(chunks, initial=0)
    geometry = (
        divisor(row_chunks)
        + struct.pack("=2I12sq", row_chunks * height, len(pieces), piece_chunks, out_pitch)
        + c_array("q", list(accumulate((p.nbytes for p in pieces), initial=0)), table + 1)
        + c_array("q", [piece.pitch for piece in pieces], table)
        + c_array("I", firsts, table)
    )
    why = "ragged pieces, a warp to a chunk, each piece at its own alignment"
    variant = variants.pieces(table, tuning, ragged=True)
    return _step(variant, row_chunks * height, geometry, why, tuning)


def _chunks(nbytes: int, tuning: Tuning) -> int:
    return max(1, ceil_div(nbytes // 16, 32 * tuning.pieces_unroll))


def _step(
    variant: variants.Variant, chunks: int, geometry: bytes, why: str, tuning: Tuning
) -> Step:
    threads = tuning.pieces_threads
    return Step(variant, (ceil_div(chunks, threads // 32),), (threads,), np.void(geometry), why)
