"""Every kernel that a plan can name. Shapes are run-time parameters, so the set is finite."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from .tuning import DEFAULT, WIDTHS, Tuning, by_width

# The sizes of pointer table that each source has an entry for. 440 stay within 4 KiB of parameters.
ROWS_TABLES = (1, 32, 440, 4000)
UNIFORM_TABLES = (32, 440, 4000)
RAGGED_TABLES = (32, 1160)


class Variant(NamedTuple):
    source: str
    options: tuple[str, ...]
    entry: str


def batches(inputs: int, tables: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """Each launch's first input, its number of inputs, and the smallest table that holds them."""
    for first in range(0, inputs, tables[-1]):
        count = min(inputs - first, tables[-1])
        yield first, count, next(table for table in tables if table >= count)


@cache
def _source(family: str) -> str:
    folder = files("ortgpu_helpers.kernels")
    text, common = (folder.joinpath(n).read_text("utf-8") for n in (f"{family}.cu", "common.cuh"))
    return sys.intern(text.replace('#include "common.cuh"', common))


@cache
def _variant(family: str, table: int, **constants: int) -> Variant:
    options = tuple(f"-D{name}={value}" for name, value in constants.items())
    return Variant(_source(family), options, f"{family}_{table}")


def rows(width: int, table: int, tuning: Tuning) -> Variant:
    unroll = tuning.rows_unroll[by_width(width)]
    return _variant("rows", table, WIDTH=width, THREADS=tuning.rows_threads, UNROLL=unroll)


def tile(width: int, tuning: Tuning) -> Variant:
    x, y = tuning.tile_shape[by_width(width)]
    return _variant("tile", 1, WIDTH=width, TILE_X=x, TILE_Y=y)


def box(width: int) -> Variant:
    return _variant("box", 1, WIDTH=width)


def pieces(table: int, tuning: Tuning, *, ragged: bool) -> Variant:
    threads, unroll = tuning.pieces_threads, tuning.pieces_unroll
    return _variant("pieces", table, RAGGED=int(ragged), THREADS=threads, UNROLL=unroll)


def columns(width: int, table: int, tuning: Tuning) -> Variant:
    passes = tuning.columns_passes[by_width(width)]
    return _variant("columns", table, WIDTH=width, THREADS=tuning.columns_threads, PASSES=passes)


def for_stack() -> list[Variant]:
    """All that a stack can launch, whatever its count, size and alignment."""
    small = [rows(width, table, DEFAULT) for width in WIDTHS for table in ROWS_TABLES]
    return small + [pieces(table, DEFAULT, ragged=False) for table in UNIFORM_TABLES]


def for_scan_transpose(itemsize: int) -> list[Variant]:
    """All that an aligned, contiguous [A, B, C] -> [B, A, C] can launch, whatever its sizes."""
    found = [pieces(UNIFORM_TABLES[0], DEFAULT, ragged=False)]
    for width in WIDTHS[by_width(min(itemsize & -itemsize, 16)) :]:
        found += [rows(width, 1, DEFAULT), tile(width, DEFAULT), box(width)]
    return found


def all_kernels() -> list[Variant]:
    found = for_stack() + for_scan_transpose(1)
    for table in RAGGED_TABLES:
        found += [pieces(table, DEFAULT, ragged=True)]
        found += [columns(width, table, DEFAULT) for width in WIDTHS]
    return list(dict.fromkeys(found))
