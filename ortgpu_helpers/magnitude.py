"""Decides whether a formula in sizes and counters always fits in an int64.

A formula has the exact value of its arithmetic, but a model's int64 wraps round. The two agree only
while the value fits, so a formula may stand for a tensor's element only where `fits_int64` holds.

Intervals alone would make `batch * length` overflow, since each size may be up to 2^56. But sizes
belong to tensors that exist in memory, and counters to work that is really done. So the estimate
here rests on three limits that no run reaches:

- one size or counter is below `MAX_STEPS`;
- the square of a size is below 2^62, which a loop's counter does not promise;
- each further size in a product multiplies it by at most 2^7.
"""

import math

from . import symbolic as sym
from .symbolic import Int

MAX_STEPS = 2**39
"""The most steps that a fused loop takes. The fastest loops need minutes for so many."""

_INT64_MAX = 2**63 - 1
_OTHER_SIZE_SHIFT = 32  # bits. From `MAX_STEPS`, this leaves 2^7 for each further factor.
_SAME_SIZE_SHIFT = 16  # bits. This leaves 2^62 for a square.


def fits_int64(x: Int) -> bool:
    """Return whether every value that `x` can take in a run fits in an int64."""
    low, high = sym.bounds(x)
    if low >= -_INT64_MAX - 1 and high <= _INT64_MAX:
        return True
    return _magnitude(x) <= _INT64_MAX


def from_sizes(x: Int | sym.Atom) -> bool:
    """Return whether `x` is made of sizes and counters alone, with no integer from the data."""
    symbols = () if isinstance(x, int) else x.symbols
    return all(symbol.lo >= 0 and symbol.hi <= sym.MAX_SIZE for symbol in symbols)


def _magnitude(x: Int) -> int:
    """Return how far from zero `x` can be, under the limits above."""
    if isinstance(x, int):
        return abs(x)
    return sum(abs(coefficient) * _product_magnitude(atoms) for atoms, coefficient in x.terms)


def _product_magnitude(atoms: sym.Monomial) -> int:
    """Return the magnitude of a product, in which only the first unbounded size counts in full."""
    factors = [_atom_magnitude(atom) for atom in atoms]
    unbounded = [
        k for k, atom in enumerate(atoms) if atom.bounds[1] > MAX_STEPS and from_sizes(atom)
    ]
    symbols = [symbol for k in unbounded for symbol in atoms[k].symbols]
    all_distinct = len(symbols) == len(set(symbols))
    has_counter = any(symbol.below is not None for symbol in symbols)
    if all_distinct:
        for k in unbounded[1:]:
            factors[k] = max(factors[k] >> _OTHER_SIZE_SHIFT, 1)
    elif not has_counter:
        second = unbounded[1]
        factors[second] = max(factors[second] >> _SAME_SIZE_SHIFT, 1)
    return math.prod(factors)


def _atom_magnitude(atom: sym.Atom) -> int:
    """Return how far from zero one symbol or call can be."""
    bound = max(map(abs, atom.bounds))
    if isinstance(atom, sym.Symbol):
        return min(bound, MAX_STEPS) if from_sizes(atom) else bound
    a, b = _magnitude(atom.a), _magnitude(atom.b)
    if atom.op == "min" and sym.bounds(atom.a)[0] >= 0 and sym.bounds(atom.b)[0] >= 0:
        return min(a, b)
    if atom.op == "floordiv":
        return min(bound, a)
    if atom.op == "mod":
        return min(bound, b)
    return min(bound, max(a, b))
