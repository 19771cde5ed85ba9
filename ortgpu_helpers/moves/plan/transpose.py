"""Picks the kernel family for a move from one strided source."""

from collections.abc import Iterable
from functools import lru_cache
from math import gcd, prod

from ...device.views import contiguous_strides
from . import box, pieces, rows, stack, tile
from .axes import MoveAxis, kept_run, simplify
from .checks import Transposition
from .launch import Step
from .tuning import DEFAULT, Tuning

_CACHED_BYTES = 1 << 20  # So little stays in L2, where whole sectors are all that matters.


@lru_cache(maxsize=1024)
def steps(
    job: Transposition, src_alignment: int, dst_alignment: int, tuning: Tuning = DEFAULT
) -> list[Step]:
    if not job.nbytes:
        return []
    shape = [job.shape[axis] for axis in job.axes]
    src = [job.strides[axis] for axis in job.axes]
    axes = map(MoveAxis, shape, src, contiguous_strides(shape, job.itemsize))
    return move(axes, job.itemsize, (src_alignment, dst_alignment), tuning)


def move(
    given: Iterable[MoveAxis], itemsize: int, alignments: tuple[int, int], tuning: Tuning
) -> list[Step]:
    alignment = gcd(*alignments)
    axes, width = simplify(given, itemsize, alignment)
    nbytes = width * prod(axis.extent for axis in axes)
    run = kept_run(axes, width)
    if run == nbytes:
        copy = stack.steps(1, nbytes, alignment, tuning)
        return [step._replace(why="no axis moves, so this is a plain copy") for step in copy]
    if pieces.suits(axes, width, tuning):
        why = f"the inner axis stays, in runs of {run:,} bytes, a warp to a chunk"
        return pieces.uniform(axes, width, why, tuning)
    long = tuning.long_run_bytes if nbytes > _CACHED_BYTES else 32
    if width == 16 and run >= long and rows.fits(axes):
        return rows.plan(axes, width, f"the inner axis stays, in runs of {run:,} bytes", tuning)
    if step := tile.plan(axes, width, alignment, tuning):
        return [step]
    if nbytes <= tuning.small_bytes and rows.fits(axes):
        return rows.plan(axes, width, f"only {nbytes:,} bytes move", tuning)
    if run:
        why = f"the inner axis stays, in short or misaligned runs of {run:,} bytes"
    else:
        why = "the inner axis moves, and rows are short, strided or misaligned"
    return [box.plan(axes, width, alignments, why, tuning)]
