"""Plans a concatenate. The output is a matrix of bytes, and each input fills some columns."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from . import rows, stack, transpose, variants
from .axes import Axis, ceil_div, contiguous_strides, divisor, filled, simplify, whole_warps
from .checks import Concatenation, Source
from .launch import Step
from .tuning import DEFAULT, Tuning, by_width

_THIN_FILL = 0.4  # pieces are thin if they use less than this share of their chunks
_THIN_ROWS = 16  # and there are this many rows
_OWN_LAUNCH_BYTES = 1 << 19  # a strided input of this size is worth a tuned launch of its own


class _Piece(NamedTuple):
    """One input's part of every output row."""

    nbytes: int
    pitch: int


@lru_cache(maxsize=256)
def steps(
    job: Concatenation, src_alignment: int, dst_alignment: int, tuning: Tuning = DEFAULT
) -> list[Step]:
    """Steps count only the inputs that are not empty, as `job.sources` does."""
    if not job.nbytes:
        return []
    out = contiguous_strides(job.shape, job.itemsize)
    height = prod(job.shape[: job.axis])
    pieces = {source: _as_piece(source, job) for source in set(job.sources)}
    found: list[Step] = []
    first = offset = 0
    # Inputs that are matrices share launches. Others share them with neighbours of their layout.
    for strided, group in groupby(job.sources, lambda source: None if pieces[source] else source):
        sources = list(group)
        alignments = src_alignment, gcd(dst_alignment, offset)
        if strided:
            axes = list(map(Axis, strided.shape, strided.strides, out))
            step = strided.shape[job.axis] * out[job.axis]
            part = _strided(axes, job.itemsize, len(sources), step, alignments, tuning)
        else:
            matrices = [piece for source in sources if (piece := pieces[source])]
            part = _matrices(matrices, height, job.nbytes // height, gcd(*alignments), tuning)
        found += _moved(part, first, offset)
        first += len(sources)
        offset += out[job.axis] * sum(source.shape[job.axis] for source in sources)
    return found


def _moved(part: Sequence[Step], first: int, offset: int) -> list[Step]:
    return [step._replace(first=step.first + first, offset=step.offset + offset) for step in part]


def _as_piece(source: Source, job: Concatenation) -> _Piece | None:
    """Nothing, unless the input's rows are contiguous and evenly spaced."""
    dense = contiguous_strides(source.shape, job.itemsize)
    nbytes = source.shape[job.axis] * dense[job.axis]
    axes = [Axis(*axis) for axis in zip(source.shape, source.strides, dense, strict=True)]
    if any(axis.extent > 1 and axis.src != axis.dst for axis in axes[job.axis :]):
        return None
    outer = [axis for axis in axes[: job.axis] if axis.extent > 1]
    pitch = outer[-1].src if outer else 0
    return _Piece(nbytes, pitch) if all(a.src == a.dst // nbytes * pitch for a in outer) else None


def _strided(
    axes: list[Axis],
    itemsize: int,
    inputs: int,
    step: int,
    alignments: tuple[int, int],
    tuning: Tuning,
) -> list[Step]:
    """Inputs of one layout, whose places in the output are `step` bytes apart."""
    alignments = alignments[0], gcd(alignments[1], step)
    simple, width = simplify(axes, itemsize, gcd(*alignments))
    small = itemsize * prod(axis.extent for axis in axes) < _OWN_LAUNCH_BYTES
    if inputs > 1 and small and rows.fits(simple, inputs):
        why = f"small strided inputs of one layout, gathered {width} bytes at a time"
        return rows.plan(simple, width, why, tuning, inputs, step)
    each = transpose.move(axes, itemsize, alignments, tuning)
    return [moved for i in range(inputs) for moved in _moved(each, i, i * step)]


def _matrices(
    pieces: list[_Piece], height: int, out_pitch: int, alignment: int, tuning: Tuning
) -> list[Step]:
    if height == 1 and len(set(pieces)) == 1:
        return stack.steps(len(pieces), pieces[0].nbytes, alignment, tuning)
    found, offset = [], 0
    for first, count, table in variants.batches(len(pieces), variants.RAGGED_TABLES):
        batch = pieces[first : first + count]
        nbytes = sum(piece.nbytes for piece in batch)
        room = 512 * tuning.pieces_unroll * sum(stack.chunks(p.nbytes, tuning) for p in batch)
        if height >= _THIN_ROWS and nbytes < _THIN_FILL * room:
            step = _columns(batch, table, height, out_pitch, gcd(alignment, offset), tuning)
        else:
            step = _pieces(batch, table, height, out_pitch, tuning)
        found.append(step._replace(table=table, first=first, count=count, offset=offset))
        offset += nbytes
    return found


def _array(code: str, values: Sequence[int], length: int) -> bytes:
    return filled([struct.pack(f"{len(values)}{code}", *values)], length * struct.calcsize(code))


def _pieces(pieces: list[_Piece], table: int, height: int, out_pitch: int, tuning: Tuning) -> Step:
    *firsts, row_chunks = accumulate((stack.chunks(p.nbytes, tuning) for p in pieces), initial=0)
    geometry = (
        divisor(row_chunks)
        + struct.pack("=2I4xq", row_chunks * height, len(pieces), out_pitch)
        + _array("q", list(accumulate((p.nbytes for p in pieces), initial=0)), table + 1)
        + _array("q", [piece.pitch for piece in pieces], table)
        + _array("I", firsts, table)
    )
    threads = tuning.pieces_threads
    grid = ceil_div(row_chunks * height, threads // 32)
    why = "ragged pieces, a warp to a chunk, each piece at its own alignment"
    variant = variants.pieces(table, tuning, ragged=True)
    return Step(variant, (grid,), (threads,), np.void(geometry), why)


def _columns(
    pieces: list[_Piece], table: int, height: int, out_pitch: int, alignment: int, tuning: Tuning
) -> Step:
    width = gcd(16, alignment, out_pitch, *(value for piece in pieces for value in piece))
    starts = list(accumulate((piece.nbytes // width for piece in pieces), initial=0))
    total, threads = starts[-1], tuning.columns_threads
    # A pass has rows enough for the mean input to fill a sector, and as many columns as then fit.
    sector_rows = min(16, 1 << (ceil_div(32 * len(pieces), total * width) - 1).bit_length())
    windows = ceil_div(total, threads // sector_rows)
    window = total if windows == 1 else threads // sector_rows
    pass_rows = threads // window
    if pass_rows >= 32 // width:
        pass_rows -= pass_rows % (32 // width)
    geometry = (
        b"".join(map(divisor, (windows, pass_rows, window)))
        + struct.pack("=I2q", len(pieces), height, out_pitch)
        + _array("q", [piece.pitch for piece in pieces], table)
        + _array("I", starts, table + 2)
    )
    grid = windows * ceil_div(height, pass_rows * tuning.columns_passes[by_width(width)])
    why = f"thin pieces, joined in shared memory {pass_rows} x {window} items at a time"
    block = whole_warps(pass_rows * window)
    return Step(variants.columns(width, table, tuning), (grid,), (block,), np.void(geometry), why)
