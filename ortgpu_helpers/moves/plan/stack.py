"""Takes the count, size and alignment of a stack's inputs, and gives its steps.

A stack lays equal, contiguous inputs end to end. Long inputs go to `pieces`, and short to `rows`.

The package's docstring defines widths, runs and steps.
"""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from . import pieces, rows, variants
from .axes import MoveAxis
from .hardware import VECTOR_BYTES
from .launch import Step
from .tuning import DEFAULT, Tuning

# `rows` is slow at a width of 2, so `pieces` takes over once each lane of a warp has a vector.
_MIN_NARROW_PIECE_BYTES = 512


class Scaling(NamedTuple):
    """Says how to adapt a stack's step to any number of inputs.

    A unit is an item for `rows`, and a chunk for `pieces`. Only the geometry's count of units and
    the number of blocks depend on the number of inputs.
    """

    units_offset: int
    """Where the geometry holds its 32-bit count of units, in bytes."""
    units_per_input: int
    units_per_block: int


@lru_cache(maxsize=1024)
def steps(inputs: int, nbytes: int, alignment: int, tuning: Tuning = DEFAULT) -> list[Step]:
    """Return the steps of a stack. `alignment` is the smallest among the inputs and the output."""
    if not nbytes:
        return []
    width = gcd(VECTOR_BYTES, alignment, nbytes)
    axes = [MoveAxis(nbytes // width, width, width)]
    if pieces.suits(axes, width, tuning) or (width == 2 and nbytes >= _MIN_NARROW_PIECE_BYTES):
        why = "long inputs, a warp to a chunk, each input at its own alignment"
        return pieces.uniform(axes, width, why, tuning, inputs, nbytes)
    why = f"small inputs, gathered {width} bytes at a time"
    return rows.plan(axes, width, why, tuning, inputs, nbytes)


def for_any_count(nbytes: int, alignment: int) -> tuple[list[Step], Scaling]:
    """Return one step for each table size, smallest first, and how to scale any of those steps."""
    (step,) = steps(2, nbytes, alignment)  # Every count above 1 gets the same family.
    if step.family == "rows":
        kernels = {n: variants.rows(step.width, n, DEFAULT) for n in rows.MULTI_INPUT_TABLES}
        scaling = Scaling(
            units_offset=rows.UNITS_OFFSET,
            units_per_input=nbytes // step.width,
            units_per_block=rows.units_per_block(step.width, DEFAULT),
        )
    else:
        kernels = {n: variants.pieces(n, DEFAULT, ragged=False) for n in variants.UNIFORM_TABLES}
        scaling = Scaling(
            units_offset=pieces.UNIFORM_CHUNKS_OFFSET,
            units_per_input=pieces.chunk_count(nbytes, DEFAULT),
            units_per_block=pieces.chunks_per_block(DEFAULT),
        )
    alternatives = [step._replace(table=n, variant=variant) for n, variant in kernels.items()]
    return alternatives, scaling
