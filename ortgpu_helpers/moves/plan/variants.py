"""Names every kernel that a plan can launch.

Each function takes a width, a table size or both, and gives the source text, compiler options and
entry of a kernel. Shapes are run-time parameters, so the set of kernels is finite. A compiled model
relies on that, and stores the kernels that the last three functions list.

The package's docstring defines widths, runs and steps.
"""

import sys
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from math import gcd
from typing import NamedTuple

from .hardware import VECTOR_BYTES
from .tuning import DEFAULT, WIDTHS, Tuning, width_index

# The table sizes, in addresses, for which each family has an entry. A launch copies its whole
# table, so a small call gets a small one. With 440 addresses the parameters stay within 4 KiB, and
# with the largest tables they stay within CUDA's limit of 32,764 bytes.
ROWS_TABLES = (1, 32, 440, 4000)
UNIFORM_TABLES = (32, 440, 4000)  # For `pieces` of one size.
RAGGED_TABLES = (32, 1160)  # For `pieces` of many sizes, and `columns`. Each input adds geometry.


class Variant(NamedTuple):
    """One kernel, as the arguments of a device's `load`."""

    source: str
    options: tuple[str, ...]
    entry: str


def batches(inputs: int, tables: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """Divide inputs among launches, and yield each one's first input, input count and table size.

    For example, 4,010 inputs and `UNIFORM_TABLES` give (0, 4000, 4000) and (4000, 10, 32).
    """
    for first in range(0, inputs, tables[-1]):
        count = min(inputs - first, tables[-1])
        yield first, count, next(table for table in tables if table >= count)


@cache
def _source(family: str) -> str:
    """Return a family's source text, with common.cuh in place of the line that includes it."""
    folder = files("ortgpu_helpers.kernels")
    text = folder.joinpath(f"{family}.cu").read_text("utf-8")
    common = folder.joinpath("common.cuh").read_text("utf-8")
    return sys.intern(text.replace('#include "common.cuh"', common))


@cache
def _variant(family: str, table: int, **constants: int) -> Variant:
    options = tuple(f"-D{name}={value}" for name, value in constants.items())
    return Variant(_source(family), options, f"{family}_{table}")


def rows(width: int, table: int, tuning: Tuning) -> Variant:
    unroll = tuning.rows_unroll[width_index(width)]
    return _variant("rows", table, WIDTH=width, THREADS=tuning.rows_threads, UNROLL=unroll)


def tile(width: int, tuning: Tuning) -> Variant:
    x, y = tuning.tile_shape[width_index(width)]
    return _variant("tile", 1, WIDTH=width, TILE_X=x, TILE_Y=y)


def box(width: int) -> Variant:
    return _variant("box", 1, WIDTH=width)


def pieces(table: int, tuning: Tuning, *, ragged: bool) -> Variant:
    threads, unroll = tuning.pieces_threads, tuning.pieces_unroll
    return _variant("pieces", table, RAGGED=int(ragged), THREADS=threads, UNROLL=unroll)


def columns(width: int, table: int, tuning: Tuning) -> Variant:
    passes = tuning.columns_passes[width_index(width)]
    return _variant("columns", table, WIDTH=width, THREADS=tuning.columns_threads, PASSES=passes)


def for_stack() -> list[Variant]:
    """Return every kernel that a stack can launch, whatever its count, size and alignment."""
    kernels = [rows(width, table, DEFAULT) for width in WIDTHS for table in ROWS_TABLES]
    return kernels + [pieces(table, DEFAULT, ragged=False) for table in UNIFORM_TABLES]


def for_scan_transpose(itemsize: int) -> list[Variant]:
    """Return every kernel that an aligned, contiguous [A, B, C] -> [B, A, C] can launch."""
    kernels = [pieces(UNIFORM_TABLES[0], DEFAULT, ragged=False)]
    min_width = gcd(itemsize, VECTOR_BYTES)
    for width in WIDTHS[width_index(min_width) :]:
        kernels += [rows(width, 1, DEFAULT), tile(width, DEFAULT), box(width)]
    return kernels


def all_kernels() -> list[Variant]:
    """Return every kernel that any move can launch, each once."""
    kernels = for_stack() + for_scan_transpose(1)
    for table in RAGGED_TABLES:
        kernels.append(pieces(table, DEFAULT, ragged=True))
        kernels += [columns(width, table, DEFAULT) for width in WIDTHS]
    return list(dict.fromkeys(kernels))
