"""Takes a transpose, or any other move from one strided source, and gives its steps.

`move` holds the rules that pick the kernel family. It first merges neighbouring elements into the
widest *items* that stay aligned. The *width* is the bytes of one such item, from 1 to 16. The
package's docstring defines families, runs and steps.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import gcd

from ...device.views import contiguous_strides
from . import box, pieces, rows, stack, tile
from .axes import MoveAxis, item_count, kept_run_bytes, simplify
from .checks import Transposition
from .hardware import SECTOR_BYTES, VECTOR_BYTES
from .launch import Step
from .tuning import DEFAULT, Tuning

# A move of up to this size stays in the L2 cache, where runs of one sector are long enough.
_MAX_CACHED_BYTES = 1 << 20


@lru_cache(maxsize=1024)
def steps(
    job: Transposition, src_alignment: int, dst_alignment: int, tuning: Tuning = DEFAULT
) -> list[Step]:
    """Return the steps of a transpose: one, or none if the array is empty."""
    if not job.nbytes:
        return []
    shape = [job.shape[axis] for axis in job.axes]
    src_strides = [job.strides[axis] for axis in job.axes]
    axes = map(MoveAxis, shape, src_strides, contiguous_strides(shape, job.itemsize))
    return move(axes, job.itemsize, (src_alignment, dst_alignment), tuning)


def move(
    axes: Iterable[MoveAxis], itemsize: int, alignments: tuple[int, int], tuning: Tuning
) -> list[Step]:
    """Return the steps of the first family that suits a move. `box` takes what is left.

    `alignments` holds the alignment of the source, and then that of the output.
    """
    alignment = gcd(*alignments)
    axes, width = simplify(axes, itemsize, alignment)
    nbytes = width * item_count(axes)
    run_bytes = kept_run_bytes(axes, width)

    if run_bytes == nbytes:
        copy = stack.steps(1, nbytes, alignment, tuning)
        return [step._replace(why="no axis moves, so this is a plain copy") for step in copy]

    if pieces.suits(axes, width, tuning):
        why = f"the inner axis stays, in runs of {run_bytes:,} bytes, a warp to a chunk"
        return pieces.uniform(axes, width, why, tuning)

    min_run_bytes = tuning.long_run_bytes if nbytes > _MAX_CACHED_BYTES else SECTOR_BYTES
    if width == VECTOR_BYTES and run_bytes >= min_run_bytes and rows.fits(axes):
        why = f"the inner axis stays, in runs of {run_bytes:,} bytes"
        return rows.plan(axes, width, why, tuning)

    if step := tile.plan(axes, width, alignment, tuning):
        return [step]

    if nbytes <= tuning.small_bytes and rows.fits(axes):
        return rows.plan(axes, width, f"only {nbytes:,} bytes move", tuning)

    if run_bytes:
        why = f"the inner axis stays, in short or misaligned runs of {run_bytes:,} bytes"
    else:
        why = "the inner axis moves, and rows are short, strided or misaligned"
    return [box.plan(axes, width, alignments, why, tuning)]
