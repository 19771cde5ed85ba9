"""Integer expressions in sizes and loop counters.

An `Int` is a plain `int` or a `Polynomial`, whose variables are atoms, each a `Symbol` or
a `Call`. The form is canonical, so `==` and `hash` see through `(n - 1) + 1`, and a constant is
always a plain `int`. `+ - * // %` have Python's meaning. `==` compares forms: `False` means "not
known to be equal". Ask `le` and `lt` for an order; they answer `True` only with a proof.

Truth values are 0 and 1: see `less`, `equal` and `select`.

To generate code, walk `expr.terms`, a tuple of `(atoms, coefficient)` to be multiplied and summed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

MAX_SIZE = 2**56
"""No axis is longer, and no loop runs for more iterations."""

_PROOF_DEPTH = 5

Op: TypeAlias = Literal["floordiv", "mod", "min", "max", "broadcast"]


@dataclass(frozen=True)
class Symbol:
    """An unknown in `[lo, hi]`, told apart by name. `below` is a further, exclusive, bound."""

    name: str
    lo: int = 0
    hi: int = MAX_SIZE
    below: Int | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """`op(a, b)`. Division rounds down. `broadcast` is `b if a == 1 else a`."""

    op: Op
    a: Int
    b: Int

    def __str__(self) -> str:
        return f"{self.op}({self.a}, {self.b})"


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


class Polynomial:
    """A polynomial that is not constant. Build one with `symbol` and arithmetic."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Polynomial)
            and self._hash == other._hash
            and self.terms == other.terms
        )

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        parts = []
        for atoms, scale in self.terms:
            number = [str(abs(scale))] if abs(scale) != 1 or not atoms else []
            parts.append(("- " if scale < 0 else "+ ") + "*".join([*number, *map(str, atoms)]))
        return " ".join(parts).removeprefix("+ ")

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        lo = hi = 0
        for atoms, scale in self.terms:
            span = (scale, scale)
            for atom in atoms:
                corners = [x * y for x in span for y in _atom_bounds(atom)]
                span = (min(corners), max(corners))
            lo, hi = lo + span[0], hi + span[1]
        return lo, hi

    @functools.cached_property
    def _symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for atoms, _ in self.terms:
            for atom in atoms:
                found |= {atom} if isinstance(atom, Symbol) else symbols(atom.a) | symbols(atom.b)
        return frozenset(found)

    def __add__(self, other: Int) -> Int:
        return _sum([*self.terms, *_terms(other)])

    __radd__ = __add__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __mul__(self, other: Int) -> Int:
        return _sum(
            (tuple(sorted(p + q, key=str)), c * d) for p, c in self.terms for q, d in _terms(other)
        )

    __rmul__ = __mul__

    def __floordiv__(self, other: Int) -> Int:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return floordiv(other, self)

    def __mod__(self, other: Int) -> Int:
        return mod(self, other)

    def __rmod__(self, other: Int) -> Int:
        return mod(other, self)


Int: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Int, ...]

_serial = itertools.count()


def symbol(name: str, lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None) -> Polynomial:
    """The unknown called `name`; by default a size. A counter has `below=trip_count`."""
    return of(Symbol(name, lo, hi, below))


def fresh(
    prefix: str = "u", lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None
) -> Polynomial:
    """An unknown that equals no other."""
    return symbol(f"{prefix}#{next(_serial)}", lo, hi, below)


def of(atom: Atom) -> Polynomial:
    """The expression that is just this atom."""
    return Polynomial((((atom,), 1),))


def as_atom(x: Int) -> Atom | None:
    """The inverse of `of`; `None` for anything but a lone atom."""
    match _terms(x):
        case (((atom,), 1),):
            return atom
    return None


def _terms(x: Int) -> tuple[tuple[Monomial, int], ...]:
    return x.terms if isinstance(x, Polynomial) else (((), int(x)),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Int:
    total: dict[Monomial, int] = {}
    for atoms, scale in terms:
        total[atoms] = total.get(atoms, 0) + scale
    kept = [term for term in total.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return total.get((), 0)
    return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), [*map(str, term[0])]))))


def product(factors: Iterable[Int]) -> Int:
    """The product; 1 for no factors."""
    result: Int = 1
    for factor in factors:
        result = result * factor
    return result


def symbols(x: Int) -> frozenset[Symbol]:
    """Every symbol in `x`, at any depth."""
    return x._symbols if isinstance(x, Polynomial) else frozenset()


def bounds(x: Int) -> tuple[int, int]:
    """An interval, ends included, that holds every value of `x`."""
    return x._bounds if isinstance(x, Polynomial) else (x, x)


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.lo, atom.hi
    (a_lo, a_hi), (b_lo, b_hi) = bounds(atom.a), bounds(atom.b)
    if atom.op == "min":
        return min(a_lo, b_lo), min(a_hi, b_hi)
    if atom.op == "max":
        return max(a_lo, b_lo), max(a_hi, b_hi)
    if atom.op == "broadcast":
        return min(a_lo, b_lo), max(a_hi, b_hi)
    if atom.op == "mod":
        return min(b_lo + 1, 0), max(b_hi - 1, 0)
    if b_lo >= 0:  # A divisor of zero has no result to bound.
        corners = [a // max(b, 1) for a in (a_lo, a_hi) for b in (b_lo, b_hi)]
        return min(corners), max(corners)
    largest = max(abs(a_lo), abs(a_hi))
    return -largest, largest


def le(a: Int, b: Int) -> bool:
    """Whether `a <= b` is proved."""
    return _nonnegative(b - a, _PROOF_DEPTH)


def lt(a: Int, b: Int) -> bool:
    """Whether `a < b` is proved."""
    return le(a + 1, b)


def _nonnegative(x: Int, depth: int) -> bool:
    """Interval arithmetic; failing that, put a bound of one atom in its place and try again."""
    lo, hi = bounds(x)
    if lo >= 0 or hi < 0 or depth == 0:
        return lo >= 0
    atoms = dict.fromkeys(atom for monomial, _ in _terms(x) for atom in monomial)
    for atom in sorted(atoms, key=lambda atom: isinstance(atom, Symbol)):
        parts = _split(x, atom)
        if parts is None:
            continue
        slope, rest = parts
        rising, falling = bounds(slope)[0] >= 0, bounds(slope)[1] <= 0
        combine: Callable[[Iterable[bool]], bool] = any
        if isinstance(atom, Symbol):
            if not falling or atom.below is None:
                continue
            cases = [atom.below - 1]
        elif atom.op in ("min", "max", "broadcast"):
            cases = [atom.a, atom.b]
            if not {"min": falling, "max": rising}.get(atom.op):
                combine = all
        elif atom.op == "mod" and falling and bounds(atom.b)[0] >= 0:
            cases = [atom.b - 1]
        elif atom.op == "floordiv" and isinstance(atom.b, int) and atom.b > 0 and rising != falling:
            scaled = slope * (atom.a - (atom.b - 1 if rising else 0)) + rest * atom.b
            return _nonnegative(scaled + atom.b - 1, depth - 1)
        else:
            continue
        return combine(_nonnegative(slope * case + rest, depth - 1) for case in cases)
    return False


def _split(x: Int, atom: Atom) -> tuple[Int, Int] | None:
    if any(atoms.count(atom) > 1 for atoms, _ in _terms(x)):
        return None
    slope = _sum((tuple(a for a in p if a != atom), c) for p, c in _terms(x) if atom in p)
    return slope, _sum(term for term in _terms(x) if atom not in term[0])


def linear(x: Int, variable: Symbol) -> tuple[Int, Int] | None:
    """`(slope, rest)`, both free of `variable`, such that `x == slope * variable + rest`."""
    parts = _split(x, variable)
    return None if parts is None or any(variable in symbols(part) for part in parts) else parts


def _divide(a: Int, b: Int) -> tuple[Int, Int]:
    """`(q, r)` such that `a == q * b + r`, with what `b` plainly divides moved into `q`."""
    if a == b:
        return 1, 0
    if len(_terms(b)) > 1:
        return 0, a
    ((divisors, scale),) = _terms(b)
    whole = []
    for atoms, coefficient in _terms(a):
        divides = all(atoms.count(atom) >= divisors.count(atom) for atom in divisors)
        if divides and (coefficient % scale == 0 or not atoms):
            left = list(atoms)
            for atom in divisors:
                left.remove(atom)
            whole.append((tuple(left), coefficient // scale))
    quotient = _sum(whole)
    return quotient, a - quotient * b


def floordiv(a: Int, b: Int) -> Int:
    """`a // b`. Raises `ZeroDivisionError` for a constant zero."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = _divide(a, b)
    if rest == 0 or (le(0, rest) and lt(rest, b)):
        return quotient
    common = math.gcd(*(scale for _, scale in (*_terms(rest), *_terms(b))))
    rest, b = _divide(rest, common)[0], _divide(b, common)[0]
    return quotient + of(Call("floordiv", rest, b))


def mod(a: Int, b: Int) -> Int:
    """`a % b`, with the sign of `b`."""
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if le(0, a) and lt(a, b):
        return a
    rest = _divide(a, b)[1]
    return rest if rest == 0 or (le(0, rest) and lt(rest, b)) else of(Call("mod", rest, b))


def ceildiv(a: Int, b: Int) -> Int:
    """`a / b` rounded up, for a positive `b`."""
    return floordiv(a + b - 1, b)


def minimum(a: Int, b: Int) -> Int:
    """The smaller of the two."""
    return a if le(a, b) else b if le(b, a) else of(Call("min", *sorted((a, b), key=str)))


def maximum(a: Int, b: Int) -> Int:
    """The larger of the two."""
    return b if le(a, b) else a if le(b, a) else of(Call("max", *sorted((a, b), key=str)))


def broadcast(a: Int, b: Int) -> Int:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    sizes = sorted(
        {*broadcast_parts(a), *broadcast_parts(b)} - {1},
        key=lambda size: (isinstance(size, Polynomial), len(str(size)), str(size)),
    )
    for size in sizes:
        if size == 0 or bounds(size)[0] > 1:
            return size
    return functools.reduce(lambda x, y: of(Call("broadcast", x, y)), sizes)


def broadcast_parts(x: Int) -> list[Int]:
    """The sizes that `x` is the broadcast of."""
    atom = as_atom(x)
    if isinstance(atom, Call) and atom.op == "broadcast":
        return [*broadcast_parts(atom.a), *broadcast_parts(atom.b)]
    return [x]


def less(a: Int, b: Int) -> Int:
    """1 where `a < b`, else 0."""
    return 1 if lt(a, b) else minimum(maximum(b - a, 0), 1)


def equal(a: Int, b: Int) -> Int:
    """1 where `a == b`, else 0."""
    return 1 - less(a, b) - less(b, a)


def select(condition: Int, a: Int, b: Int) -> Int:
    """`a` where `condition` is 1, and `b` where it is 0."""
    return b + condition * (a - b)


CALLS: Mapping[Op, Callable[[Int, Int], Int]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(x: Int, values: Mapping[Symbol, Int]) -> Int:
    """`x` with some symbols replaced, simplified afresh."""
    if not any(found in values for found in symbols(x)):
        return x

    def replace(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return values.get(atom, of(atom))
        return CALLS[atom.op](substitute(atom.a, values), substitute(atom.b, values))

    return sum(scale * product(map(replace, atoms)) for atoms, scale in _terms(x))


def evaluate(x: Int, values: Mapping[str, int]) -> int:
    """The value of `x`, given each symbol's by name. Raises `KeyError` if one is missing."""
    result = substitute(x, {found: values[found.name] for found in symbols(x)})
    assert isinstance(result, int)
    return result
