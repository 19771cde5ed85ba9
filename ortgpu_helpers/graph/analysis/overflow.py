"""Decides whether an integer expression keeps its value when a tensor of some type stores it."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int

MAX_EXACT_INTEGER = {ir.DataType.FLOAT: 2**24, ir.DataType.DOUBLE: 2**53}
"""Each of these float types holds every integer up to this magnitude exactly."""


@functools.cache
def value_range(dtype: ir.DataType) -> tuple[int, int]:
    """Return the inclusive range in which a type holds every integer exactly."""
    if dtype in MAX_EXACT_INTEGER:
        return -MAX_EXACT_INTEGER[dtype], MAX_EXACT_INTEGER[dtype]
    if dtype == ir.DataType.BOOL:
        return 0, 1
    return int(dtype.min), int(dtype.max)


def fits(x: Int, dtype: ir.DataType) -> bool:
    """Return whether `x` is proved to lie within the type's `value_range`."""
    type_lo, type_hi = value_range(dtype)
    lo, hi = sym.bounds(x)
    if type_lo <= lo and hi <= type_hi:
        return True
    if dtype == ir.DataType.INT64 and fits_int64(x):
        return True
    # A proof is costly, so it is tried only where a counter's bound can tell more than intervals.
    has_counter = any(symbol.below is not None for symbol in sym.symbols(x))
    return has_counter and sym.le(type_lo, x) and sym.le(x, type_hi)


def wrapped(x: int, dtype: ir.DataType) -> int:
    """Return a number as an integer type stores it, wrapped round in two's complement."""
    lo, hi = value_range(dtype)
    return (x - lo) % (hi - lo + 1) + lo
