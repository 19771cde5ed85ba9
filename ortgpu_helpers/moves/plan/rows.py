"""Takes a simplified move, and gives steps of kernels/rows.cu.

That kernel walks the output one item at a time, and computes each item's source from its index. It
calls the items units. It can do any move, but it is fast only if the inner axis stays in place.

The package's docstring defines widths, runs and steps.
"""

import struct
from collections.abc import Sequence

import numpy as np

from . import packing, variants
from .axes import MoveAxis, item_count
from .hardware import ceil_div
from .launch import Step
from .tuning import Tuning, width_index

UNITS_OFFSET = 0  # Where the geometry holds its number of units, in bytes.

# The entry with a table of one address needs a contiguous output. The other entries do not.
_SINGLE_INPUT_TABLES, MULTI_INPUT_TABLES = variants.ROWS_TABLES[:1], variants.ROWS_TABLES[1:]


def fits(axes: Sequence[MoveAxis], inputs: int = 1) -> bool:
    """Return whether the move is within the kernel's limits on axes, and on units in a launch."""
    units = item_count(axes) * min(inputs, variants.ROWS_TABLES[-1])
    return len(axes) <= packing.MAX_WALK_RANK and units < packing.INDEX_LIMIT


def units_per_block(width: int, tuning: Tuning) -> int:
    return tuning.rows_threads * tuning.rows_unroll[width_index(width)]


def plan(
    axes: Sequence[MoveAxis],
    width: int,
    why: str,
    tuning: Tuning,
    inputs: int = 1,
    dst_step: int = 0,
) -> list[Step]:
    """Return steps that do the same move for each input, to places `dst_step` bytes apart."""
    units_per_input = item_count(axes)
    output_is_contiguous = axes[-1].extent * axes[-1].dst == units_per_input * width
    if inputs == 1 and output_is_contiguous:
        # The outermost digit of a unit's number has no input to pick, so it serves the last axis.
        tables: tuple[int, ...] = _SINGLE_INPUT_TABLES
        outer_stride = axes[-1].src
        inner_axes = axes[:-1] or axes  # The kernel needs at least one.
    else:
        tables, outer_stride, inner_axes = MULTI_INPUT_TABLES, dst_step, axes

    steps = []
    for first, count, table in variants.batches(inputs, tables):
        units = units_per_input * count
        geometry = struct.pack("2Iq", units, len(inner_axes), outer_stride)  # `Walk` in rows.cu
        geometry += packing.axis_array(inner_axes)
        step = Step(
            family="rows",
            width=width,
            variant=variants.rows(width, table, tuning),
            grid=(ceil_div(units, units_per_block(width, tuning)),),
            block=(tuning.rows_threads,),
            geometry=np.void(geometry),
            why=why,
            table=table,
            first_input=first,
            inputs=count,
            dst_offset=first * dst_step,
        )
        steps.append(step)
    return steps
