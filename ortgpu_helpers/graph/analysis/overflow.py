"""Whether an integer keeps its value in a tensor of some type."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int

WHOLE_FLOATS = {ir.DataType.FLOAT: 2**24, ir.DataType.DOUBLE: 2**53}


@functools.cache
def value_range(dtype: ir.DataType) -> tuple[int, int]:
    """The run of integers that a type holds exactly."""
    if dtype in WHOLE_FLOATS:
        return -WHOLE_FLOATS[dtype], WHOLE_FLOATS[dtype]
    return (0, 1) if dtype == ir.DataType.BOOL else (int(dtype.min), int(dtype.max))


def fits(x: Int, dtype: ir.DataType) -> bool:
    """Whether `x` is within the type's `value_range`."""
    (lo, hi), (least, most) = value_range(dtype), sym.bounds(x)
    if lo <= least and most <= hi:
        return True
    if dtype == ir.DataType.INT64 and fits_int64(x):
        return True
    counts = any(each.below is not None for each in sym.symbols(x))
    return counts and sym.le(lo, x) and sym.le(x, hi)


def wrapped(x: int, dtype: ir.DataType) -> int:
    """What an integer type makes of a number."""
    lo, hi = value_range(dtype)
    return (x - lo) % (hi - lo + 1) + lo
