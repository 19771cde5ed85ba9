"""Plans a stack: equal, contiguous inputs, laid end to end."""

import struct
from functools import lru_cache
from math import gcd

import numpy as np

from . import rows, variants
from .axes import Axis, ceil_div, divisor
from .launch import Step
from .tuning import DEFAULT, Tuning


def chunks(nbytes: int, tuning: Tuning) -> int:
    """The warps that kernels/pieces.cu needs for one piece."""
    return max(1, ceil_div(nbytes // 16, 32 * tuning.pieces_unroll))


@lru_cache(maxsize=1024)
def steps(inputs: int, nbytes: int, alignment: int, tuning: Tuning = DEFAULT) -> list[Step]:
    """`alignment` is the least among the inputs and the output."""
    if not nbytes:
        return []
    width = gcd(16, alignment, nbytes)
    # A warp for each chunk leaves lanes idle unless an input fills its chunks.
    if nbytes < (16 if width == 16 else 1) * tuning.long_run_bytes:
        why = f"small inputs, gathered {width} bytes at a time"
        return rows.plan([Axis(nbytes // width, width, width)], width, why, tuning, inputs, nbytes)
    each, threads = chunks(nbytes, tuning), tuning.pieces_threads
    why = "long inputs, a warp to a chunk, each input at its own alignment"
    found = []
    for first, count, table in variants.batches(inputs, variants.STACK_TABLES):
        geometry = np.void(divisor(each) + struct.pack("=Iq", each * count, nbytes))
        variant, grid = (
            variants.pieces(table, tuning, ragged=False),
            ceil_div(each * count, threads // 32),
        )
        found.append(
            Step(
                variant, (grid,), (threads,), geometry, why, 0, table, first, count, first * nbytes
            )
        )
    return found
