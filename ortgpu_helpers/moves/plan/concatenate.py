"""Plans a concatenate. The output is a matrix of bytes, and each input fills some columns."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from math import gcd, prod

from ...device.views import contiguous_strides
from . import columns, pieces, rows, stack, transpose, variants
from .axes import INDEX_LIMIT, MoveAxis, simplify
from .checks import Concatenation, Layout
from .launch import Step
from .pieces import Matrix
from .tuning import DEFAULT, Tuning

_TALL = 16  # rows that repay a thread's search for its column; the thinnest pieces need fewer
_OWN_LAUNCH_BYTES = 1 << 19  # A strided input of this size is worth a tuned launch of its own.
_OWN_LAUNCH_ROWS = 4096  # So is one with this many short rows.


@lru_cache(maxsize=256)
def steps(
    job: Concatenation, src_alignment: int, dst_alignment: int, tuning: Tuning = DEFAULT
) -> list[Step]:
    """Steps count only the inputs that are not empty, as `job.sources` does."""
    if not job.nbytes:
        return []
    out = contiguous_strides(job.shape, job.itemsize)
    height = prod(job.shape[: job.axis])
    flat = {source: _as_piece(source, job.itemsize, job.axis) for source in set(job.sources)}
    pitched = height == 1 and len(flat) > 1 and None in flat.values()
    if pitched and (sliced := _slices(job, tuning)):
        return sliced
    found: list[Step] = []
    first = offset = 0
    # Inputs that are matrices share launches. Others share them with neighbours of their layout.
    for strided, group in groupby(job.sources, lambda source: None if flat[source] else source):
        sources = list(group)
        alignments = src_alignment, gcd(dst_alignment, offset)
        if strided:
            axes = list(map(MoveAxis, strided.shape, strided.strides, out))
            step = strided.shape[job.axis] * out[job.axis]
            part = _strided(axes, job.itemsize, len(sources), step, alignments, tuning)
        else:
            matrices = [piece for source in sources if (piece := flat[source])]
            part = _matrices(matrices, height, job.nbytes // height, gcd(*alignments), tuning)
        found += _moved(part, first, offset)
        first += len(sources)
        offset += out[job.axis] * sum(source.shape[job.axis] for source in sources)
    return found


def _moved(part: Sequence[Step], first: int, offset: int) -> list[Step]:
    return [step._replace(first=step.first + first, offset=step.offset + offset) for step in part]


def _as_piece(source: Layout, itemsize: int, split: int) -> Matrix | None:
    """Nothing, unless the axes from `split` on make contiguous rows that are evenly spaced."""
    nbytes = itemsize * prod(source.shape[split:])
    axes = list(map(MoveAxis, *source, contiguous_strides(source.shape, itemsize)))
    if any(axis.extent > 1 and axis.src != axis.dst for axis in axes[split:]):
        return None
    outer = [axis for axis in axes[:split] if axis.extent > 1]
    pitch = outer[-1].src if outer else 0
    return Matrix(nbytes, pitch) if all(a.src == a.dst // nbytes * pitch for a in outer) else None


def _slices(job: Concatenation, tuning: Tuning) -> list[Step]:
    """For pitched inputs of several layouts, joined on their first axis. Otherwise nothing."""
    layouts, inputs = set(job.sources), len(job.sources)
    for split in range(job.axis + 1, len(job.shape) + 1):
        found = {
            source: row for source in layouts if (row := _as_piece(source, job.itemsize, split))
        }
        if len(found) == len(layouts):
            break
    else:
        return []
    row_bytes = job.itemsize * prod(job.shape[split:])
    short = pieces.fill([row_bytes], tuning) < pieces.LEAST_FILL
    if short and job.nbytes // row_bytes >= min(_OWN_LAUNCH_ROWS * inputs, INDEX_LIMIT):
        return []
    matrices = [Matrix(job.itemsize * prod(s.shape), found[s].pitch) for s in job.sources]
    return _batched(
        matrices, lambda batch, table, _: pieces.one_below_another(batch, table, row_bytes, tuning)
    )


def _strided(
    axes: list[MoveAxis],
    itemsize: int,
    inputs: int,
    step: int,
    alignments: tuple[int, int],
    tuning: Tuning,
) -> list[Step]:
    """Inputs of one layout, whose places in the output are `step` bytes apart."""
    alignments = alignments[0], gcd(alignments[1], step)
    simple, width = simplify(axes, itemsize, gcd(*alignments))
    if pieces.suits(simple, width, tuning):
        why = "strided inputs of one layout, in long runs, a warp to a chunk"
        return pieces.uniform(simple, width, why, tuning, inputs, step)
    small = itemsize * prod(axis.extent for axis in axes) < _OWN_LAUNCH_BYTES
    if inputs > 1 and small and rows.fits(simple, inputs):
        why = f"small strided inputs of one layout, gathered {width} bytes at a time"
        return rows.plan(simple, width, why, tuning, inputs, step)
    each = transpose.move(axes, itemsize, alignments, tuning)
    return [moved for i in range(inputs) for moved in _moved(each, i, i * step)]


def _matrices(
    given: list[Matrix], height: int, out_pitch: int, alignment: int, tuning: Tuning
) -> list[Step]:
    if height == 1 and len(set(given)) == 1:
        return stack.steps(len(given), given[0].nbytes, alignment, tuning)

    def plan(batch: list[Matrix], table: int, offset: int) -> Step:
        sizes = [piece.nbytes for piece in batch]
        tall = height >= min(_TALL, sum(sizes) / (32 * len(batch)))
        if tall and pieces.fill(sizes, tuning) < pieces.LEAST_FILL:
            return columns.plan(batch, table, height, out_pitch, gcd(alignment, offset), tuning)
        return pieces.side_by_side(batch, table, height, out_pitch, tuning)

    return _batched(given, plan)


def _batched(given: list[Matrix], plan: Callable[[list[Matrix], int, int], Step]) -> list[Step]:
    """A step for each table of inputs. `plan` gets them, the table's size and their offset."""
    found, offset = [], 0
    for first, count, table in variants.batches(len(given), variants.RAGGED_TABLES):
        batch = given[first : first + count]
        step = plan(batch, table, offset)
        found.append(step._replace(table=table, first=first, inputs=count, offset=offset))
        offset += sum(piece.nbytes for piece in batch)
    return found
