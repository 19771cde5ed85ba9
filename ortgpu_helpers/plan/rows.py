"""Plans kernels/rows.cu."""

import struct
from collections.abc import Sequence
from math import prod

import numpy as np

from . import variants
from .axes import INDEX_LIMIT, Axis, ceil_div, divisor, filled
from .launch import Step
from .tuning import Tuning, by_width

_RANK = 16


def fits(axes: Sequence[Axis], inputs: int = 1) -> bool:
    units = prod(axis.extent for axis in axes) * min(inputs, variants.ROWS_TABLES[-1])
    return len(axes) <= _RANK and units < INDEX_LIMIT


def plan(
    axes: Sequence[Axis], width: int, why: str, tuning: Tuning, inputs: int = 1, input_step: int = 0
) -> list[Step]:
    """The same move for each of `inputs`, whose results lie `input_step` bytes apart."""
    records = (divisor(a.extent) + struct.pack("=4x2q", a.src, a.dst) for a in axes)
    walk = filled(records, 32 * _RANK)
    each, threads = prod(axis.extent for axis in axes), tuning.rows_threads
    per_block = threads * tuning.rows_unroll[by_width(width)]
    steps = []
    for first, count, table in variants.batches(inputs, variants.ROWS_TABLES):
        geometry = np.void(struct.pack("2Iq", each * count, len(axes), input_step) + walk)
        variant, grid = variants.rows(width, table, tuning), (ceil_div(each * count, per_block),)
        steps.append(
            Step(
                variant, grid, (threads,), geometry, why, 0, table, first, count, first * input_step
            )
        )
    return steps
