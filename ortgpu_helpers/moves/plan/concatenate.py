"""Takes a concatenate, and gives its steps.

The output is seen as a matrix of bytes: the axes before the joined one number its rows, and each
input fills some of its columns. An input is itself a `Matrix` if its part of each row is contiguous
and those parts are evenly spaced. Consecutive matrices share launches, whatever their sizes. Any
other input is *strided*, and shares a launch only with neighbours that have exactly its layout.

The package's docstring defines widths, runs and steps.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from math import gcd, prod

from ...device.views import contiguous_strides
from . import columns, pieces, rows, stack, transpose, variants
from .axes import MoveAxis, item_count, simplify
from .checks import Concatenation, Layout
from .hardware import SECTOR_BYTES
from .launch import Step
from .packing import INDEX_LIMIT
from .pieces import Matrix
from .tuning import DEFAULT, Tuning

# The rows that repay a `columns` thread's search for its input. Pieces of fewer sectors than this
# waste so much of a `pieces` warp that one row for each of their sectors is enough.
_MIN_COLUMNS_ROWS = 16
# A strided input with this many bytes, or this many short rows, repays a launch of its own.
_SEPARATE_LAUNCH_BYTES = 512 << 10
_SEPARATE_LAUNCH_ROWS = 4096


@lru_cache(maxsize=256)
def steps(
    job: Concatenation, src_alignment: int, dst_alignment: int, tuning: Tuning = DEFAULT
) -> list[Step]:
    """Return the steps of a concatenate. Like `job.sources`, they count only nonempty inputs."""
    if not job.nbytes:
        return []
    dst_strides = contiguous_strides(job.shape, job.itemsize)
    height = prod(job.shape[: job.axis])
    matrix_of = {source: _as_matrix(source, job.itemsize, job.axis) for source in set(job.sources)}
    if height == 1 and len(matrix_of) > 1 and None in matrix_of.values():
        shared_steps = _plan_one_below_another(job, tuning)
        if shared_steps:
            return shared_steps

    def strided_layout(source: Layout) -> Layout | None:
        """Return None for any matrix, so that `groupby` puts consecutive matrices together."""
        return None if matrix_of[source] else source

    all_steps: list[Step] = []
    first_input = dst_offset = 0
    for layout, group in groupby(job.sources, strided_layout):
        sources = list(group)
        alignments = src_alignment, gcd(dst_alignment, dst_offset)
        if layout:
            axes = list(map(MoveAxis, layout.shape, layout.strides, dst_strides))
            dst_step = layout.shape[job.axis] * dst_strides[job.axis]
            part = _plan_strided(axes, job.itemsize, len(sources), dst_step, alignments, tuning)
        else:
            matrices = [matrix for source in sources if (matrix := matrix_of[source])]
            part = _plan_matrices(matrices, height, job.nbytes // height, gcd(*alignments), tuning)
        all_steps += _shifted(part, first_input, dst_offset)
        first_input += len(sources)
        dst_offset += dst_strides[job.axis] * sum(source.shape[job.axis] for source in sources)
    return all_steps


def _shifted(part: Sequence[Step], inputs: int, nbytes: int) -> list[Step]:
    """Return the steps, moved on by `inputs` inputs and by `nbytes` bytes of the output."""
    return [
        step._replace(first_input=step.first_input + inputs, dst_offset=step.dst_offset + nbytes)
        for step in part
    ]


def _as_matrix(source: Layout, itemsize: int, split: int) -> Matrix | None:
    """Return the input as a matrix in which the axes from `split` on make a row.

    Return None if those rows are not contiguous, or not evenly spaced.
    """
    row_bytes = itemsize * prod(source.shape[split:])
    dense_strides = contiguous_strides(source.shape, itemsize)
    axes = list(map(MoveAxis, source.shape, source.strides, dense_strides))
    if any(axis.extent > 1 and axis.src != axis.dst for axis in axes[split:]):
        return None
    outer = [axis for axis in axes[:split] if axis.extent > 1]
    pitch = outer[-1].src if outer else 0
    # A step along an outer axis passes `axis.dst // row_bytes` rows.
    if any(axis.src != axis.dst // row_bytes * pitch for axis in outer):
        return None
    return Matrix(row_bytes, pitch)


def _plan_one_below_another(job: Concatenation, tuning: Tuning) -> list[Step]:
    """Return steps that let strided inputs of several layouts share launches, or an empty list.

    The output must have a height of 1. An example is `a[::2]` and `b[:, :500]`, joined on axis 0.
    Neither is one contiguous row, but each is a matrix if the split comes at a later axis.
    """
    layouts = set(job.sources)
    for split in range(job.axis + 1, len(job.shape) + 1):
        matrix_of = {source: _as_matrix(source, job.itemsize, split) for source in layouts}
        pitches = {source: matrix.pitch for source, matrix in matrix_of.items() if matrix}
        if len(pitches) == len(layouts):
            break
    else:
        return []

    row_bytes = job.itemsize * prod(job.shape[split:])
    rows_are_short = pieces.fill([row_bytes], tuning) < pieces.MIN_FILL
    max_short_rows = min(_SEPARATE_LAUNCH_ROWS * len(job.sources), INDEX_LIMIT)
    if rows_are_short and job.nbytes // row_bytes >= max_short_rows:
        return []

    def plan_batch(batch: list[Matrix], table: int, dst_offset: int) -> Step:
        return pieces.one_below_another(batch, table, row_bytes, tuning)

    matrices = [
        Matrix(job.itemsize * prod(source.shape), pitches[source]) for source in job.sources
    ]
    return _in_batches(matrices, plan_batch)


def _plan_strided(
    axes: list[MoveAxis],
    itemsize: int,
    inputs: int,
    dst_step: int,
    alignments: tuple[int, int],
    tuning: Tuning,
) -> list[Step]:
    """Return steps for inputs of one layout, whose places in the output are `dst_step` apart."""
    src_alignment, dst_alignment = alignments
    alignments = src_alignment, gcd(dst_alignment, dst_step)
    simplified, width = simplify(axes, itemsize, gcd(*alignments))
    if pieces.suits(simplified, width, tuning):
        why = "strided inputs of one layout, in long runs, a warp to a chunk"
        return pieces.uniform(simplified, width, why, tuning, inputs, dst_step)
    is_small = itemsize * item_count(axes) < _SEPARATE_LAUNCH_BYTES
    if inputs > 1 and is_small and rows.fits(simplified, inputs):
        why = f"small strided inputs of one layout, gathered {width} bytes at a time"
        return rows.plan(simplified, width, why, tuning, inputs, dst_step)
    one_input = transpose.move(axes, itemsize, alignments, tuning)
    return [step for i in range(inputs) for step in _shifted(one_input, i, i * dst_step)]


def _plan_matrices(
    matrices: list[Matrix], height: int, out_pitch: int, alignment: int, tuning: Tuning
) -> list[Step]:
    """Return steps that lay matrices side by side: `columns` for thin ones, or else `pieces`."""
    if height == 1 and len(set(matrices)) == 1:
        return stack.steps(len(matrices), matrices[0].nbytes, alignment, tuning)

    def plan_batch(batch: list[Matrix], table: int, dst_offset: int) -> Step:
        sizes = [matrix.nbytes for matrix in batch]
        mean_sectors = sum(sizes) / (SECTOR_BYTES * len(batch))
        is_tall = height >= min(_MIN_COLUMNS_ROWS, mean_sectors)
        if is_tall and pieces.fill(sizes, tuning) < pieces.MIN_FILL:
            return columns.plan(batch, table, height, out_pitch, gcd(alignment, dst_offset), tuning)
        return pieces.side_by_side(batch, table, height, out_pitch, tuning)

    return _in_batches(matrices, plan_batch)


def _in_batches(
    matrices: list[Matrix], plan_batch: Callable[[list[Matrix], int, int], Step]
) -> list[Step]:
    """Cut the inputs into batches that each fit a table, and return one step for each batch.

    `plan_batch` gets a batch, the size of its table, and its offset in the output.
    """
    batch_steps = []
    dst_offset = 0
    for first, count, table in variants.batches(len(matrices), variants.RAGGED_TABLES):
        batch = matrices[first : first + count]
        step = plan_batch(batch, table, dst_offset)
        batch_steps.append(
            step._replace(table=table, first_input=first, inputs=count, dst_offset=dst_offset)
        )
        dst_offset += sum(matrix.nbytes for matrix in batch)
    return batch_steps
