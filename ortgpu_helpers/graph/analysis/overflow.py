"""Whether an integer keeps its value in a tensor of some type."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int

WHOLE_FLOATS = {ir.DataType.FLOAT: 2**24, ir.DataType.DOUBLE: 2**53}

# Bounds alone would have `batch * length` overflow int64. So in int64 a size or a counter is taken
# to be below 2^39, its square below 2^62, and a product to grow 2^7 times with each other size.
_USUAL = 2**39
_OTHER_SIZE = 32  # bits less than `_USUAL`
_SAME_SIZE = 16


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
    if dtype == ir.DataType.INT64 and _magnitude(x) <= hi:
        return True
    counts = any(each.below is not None for each in sym.symbols(x))
    return counts and sym.le(lo, x) and sym.le(x, hi)


def wrapped(x: int, dtype: ir.DataType) -> int:
    """What an integer type makes of a number."""
    lo, hi = value_range(dtype)
    return (x - lo) % (hi - lo + 1) + lo


def from_sizes(x: Int | sym.Atom) -> bool:
    """Whether no integer from the data has a part in `x`."""
    found = () if isinstance(x, int) else x.symbols
    return all(each.lo >= 0 and each.hi <= sym.MAX_SIZE for each in found)


def _magnitude(x: Int) -> int:
    """How far from zero `x` can be, where sizes and counters are as usual."""
    if isinstance(x, int):
        return abs(x)
    total = 0
    for atoms, scale in x.terms:
        factors = [_atom_magnitude(atom) for atom in atoms]
        open_ = [k for k, a in enumerate(atoms) if a.bounds[1] > _USUAL and from_sizes(a)]
        found = [each for k in open_ for each in atoms[k].symbols]
        if len(found) == len({*found}):
            for k in open_[1:]:
                factors[k] = max(factors[k] >> _OTHER_SIZE, 1)
        else:
            factors[open_[1]] = max(factors[open_[1]] >> _SAME_SIZE, 1)
        total += abs(scale) * math.prod(factors)
    return total


def _atom_magnitude(atom: sym.Atom) -> int:
    bound = max(map(abs, atom.bounds))
    if isinstance(atom, sym.Symbol):
        return min(bound, _USUAL) if from_sizes(atom) else bound
    a, b = _magnitude(atom.a), _magnitude(atom.b)
    if atom.op == "min" and min(sym.bounds(atom.a)[0], sym.bounds(atom.b)[0]) >= 0:
        return min(a, b)
    return min(bound, {"floordiv": a, "mod": b}.get(atom.op, max(a, b)))
