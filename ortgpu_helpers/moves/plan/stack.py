"""Plans a stack: equal, contiguous inputs, laid end to end."""

from functools import lru_cache
from math import gcd

from . import pieces, rows, variants
from .axes import MoveAxis
from .launch import Step
from .tuning import DEFAULT, Tuning, by_width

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


def for_any_count(nbytes: int, alignment: int) -> tuple[list[Step], tuple[int, int, int]]:
    """A step for each size of table, and how the number of inputs enters any of them.

    That is: where the geometry counts the units of work, an input's units, and a block's.
    """
    (step,) = steps(2, nbytes, alignment)
    family, (threads,) = step.variant.entry.partition("_")[0], step.block
    tables: tuple[int, ...]
    if family == "rows":
        unroll = DEFAULT.rows_unroll[by_width(gcd(16, alignment, nbytes))]
        tables, at, per_block = variants.ROWS_TABLES[1:], 0, threads * unroll
    else:
        tables, at, per_block = variants.UNIFORM_TABLES, 12, threads // 32
    each = int.from_bytes(step.geometry.tobytes()[at : at + 4], "little") // 2
    named = ((n, step.variant._replace(entry=f"{family}_{n}")) for n in tables)
    return [step._replace(table=n, variant=variant) for n, variant in named], (at, each, per_block)
