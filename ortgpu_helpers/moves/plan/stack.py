"""Plans a stack: equal, contiguous inputs, laid end to end."""

from functools import lru_cache
from math import gcd

from . import pieces, rows
from .axes import MoveAxis
from .launch import Step
from .tuning import DEFAULT, Tuning

_SHORT_BYTES = 512  # Most lanes of a warp would have no part in a piece this short.


@lru_cache(maxsize=1024)
def steps(inputs: int, nbytes: int, alignment: int, tuning: Tuning = DEFAULT) -> list[Step]:
    """`alignment` is the least among the inputs and the output."""
    if not nbytes:
        return []
    width = gcd(16, alignment, nbytes)
    axes = [MoveAxis(nbytes // width, width, width)]
    if pieces.suits(axes, width, tuning) or (width == 2 and nbytes >= _SHORT_BYTES):
        why = "long inputs, a warp to a chunk, each input at its own alignment"
        return pieces.uniform(axes, width, why, tuning, inputs, nbytes)
    why = f"small inputs, gathered {width} bytes at a time"
    return rows.plan(axes, width, why, tuning, inputs, nbytes)
