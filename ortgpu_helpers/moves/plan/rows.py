"""Plans kernels/rows.cu."""

import struct
from collections.abc import Sequence
from math import prod

import numpy as np

from . import variants
from .axes import INDEX_LIMIT, WALK_RANK, MoveAxis, ceil_div, walk
from .launch import Step
from .tuning import Tuning, by_width


def fits(axes: Sequence[MoveAxis], inputs: int = 1) -> bool:
    units = prod(axis.extent for axis in axes) * min(inputs, variants.ROWS_TABLES[-1])
    return len(axes) <= WALK_RANK and units < INDEX_LIMIT


def plan(
    axes: Sequence[MoveAxis], width: int, why: str, tuning: Tuning, inputs: int = 1, step: int = 0
) -> list[Step]:
    """The same move for each of `inputs`, whose results lie `step` bytes apart."""
    each, threads = prod(axis.extent for axis in axes), tuning.rows_threads
    per_block = threads * tuning.rows_unroll[by_width(width)]
    tables: tuple[int, ...] = variants.ROWS_TABLES[1:]
    if inputs == 1 and axes[-1].extent * axes[-1].dst == each * width:
        tables, step, axes = variants.ROWS_TABLES[:1], axes[-1].src, axes[:-1] or axes
    steps = []
    for first, count, table in variants.batches(inputs, tables):
        geometry = np.void(struct.pack("2Iq", each * count, len(axes), step) + walk(axes))
        variant, grid = variants.rows(width, table, tuning), (ceil_div(each * count, per_block),)
        steps.append(
            Step(variant, grid, (threads,), geometry, why, 0, table, first, count, first * step)
        )
    return steps
