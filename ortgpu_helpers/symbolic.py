"""Integer expressions in sizes and loop counters.

An `Int` is a plain `int` or a `Polynomial`, whose variables are atoms, each a `Symbol` or
a `Call`. The form is canonical, so `==` and `hash` see through `(n - 1) + 1`, and a constant is
always a plain `int`. `+ - * // %` have Python's meaning. `==` compares forms: `False` means "not
known to be equal". Ask `le` and `lt` for an order; they answer `True` only with a proof.

Truth values are 0 and 1: see `less`, `equal` and `select`.

To generate code, walk `expr.terms`, a tuple of `(atoms, coefficient)` to be multiplied and summed.

Equal forms are one object, so comparing and hashing cost nothing and recent results are remembered.
Terms are ordered by their text, which is the same in every process.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, ParamSpec, Self, TypeAlias, TypeVar, cast

MAX_SIZE = 2**56
"""No axis is longer, and no loop runs for more iterations."""

_PROOF_DEPTH = 5
_POINTS = range(3)  # Each atom has a value at these, so that most false claims need no search.
# Past either of these, arithmetic raises `OverflowError`, and a proof is given up.
_MOST_TERMS = 1024
_LONGEST_CALL = 100_000  # characters

Op: TypeAlias = Literal["floordiv", "mod", "min", "max", "broadcast"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _remembered(function: Callable[_P, _T]) -> Callable[_P, _T]:
    return cast(Callable[_P, _T], functools.lru_cache(4096, typed=True)(function))


_forms: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_making = threading.Lock()


class _Form:
    """An immutable object, of which there is one for each tuple of parts."""

    _parts: tuple[Hashable, ...]
    text: str
    bounds: tuple[int, int]
    symbols: frozenset[Symbol]

    @classmethod
    def _of(cls, *parts: Hashable) -> Self:
        found: Self | None = _forms.get(parts)
        if found is None:
            made = object.__new__(cls)
            made._parts = parts
            made._fill(*parts)
            with _making:
                found = _forms.setdefault(parts, made)
        return cast(Self, found)

    def _fill(self, *parts: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[type, tuple[Hashable, ...]]:
        return type(self), self._parts

    def __repr__(self) -> str:
        return self.text


class Symbol(_Form):
    """An unknown in `[lo, hi]`, told apart by name. `below` is a further, exclusive, bound."""

    name: str
    lo: int
    hi: int
    below: Int | None
    samples: tuple[int | None, ...]

    def __new__(cls, name: str, lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None) -> Self:
        return cls._of(name, lo, hi, below)

    def _fill(self, *parts: Any) -> None:
        self.name, self.lo, self.hi, self.below = parts
        self.text, self.bounds, self.symbols = self.name, (self.lo, self.hi), frozenset([self])
        usual = 100 + zlib.crc32(self.name.encode()) % 900
        self.samples = tuple(
            map(self._sample, (1, usual, 1100 - usual if self.lo >= 0 else -2), _POINTS)
        )

    def _sample(self, wanted: int, point: int) -> int | None:
        end = self.hi + 1 if self.below is None else _sample(self.below, point)
        return (
            None if end is None or end <= self.lo else min(max(wanted, self.lo), end - 1, self.hi)
        )


class Call(_Form):
    """`op(a, b)`. Division rounds down. `broadcast` is `b if a == 1 else a`."""

    op: Op
    a: Int
    b: Int
    samples: tuple[int | None, ...]

    def __new__(cls, op: Op, a: Int, b: Int) -> Self:
        return cls._of(op, a, b)

    def _fill(self, *parts: Any) -> None:
        self.op, self.a, self.b = parts
        self.text = f"{self.op}({self.a}, {self.b})"
        if len(self.text) > _LONGEST_CALL:
            raise OverflowError("an expression in sizes is too long")
        self.bounds = _call_bounds(self.op, bounds(self.a), bounds(self.b))
        self.symbols = symbols(self.a) | symbols(self.b)
        pairs = ((_sample(self.a, point), _sample(self.b, point)) for point in _POINTS)
        self.samples = tuple(
            None
            if a is None or b is None or (b == 0 and self.op in ("floordiv", "mod"))
            else _ON_NUMBERS[self.op](a, b)
            for a, b in pairs
        )


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]

_text = operator.attrgetter("text")


class Polynomial(_Form):
    """A polynomial that is not constant. Build one with `symbol` and arithmetic."""

    terms: Terms

    def __new__(cls, terms: Terms) -> Self:
        return cls._of(terms)

    def _fill(self, *parts: Any) -> None:
        (self.terms,) = parts
        self.bounds = _sum_bounds(self.terms)

    @functools.cached_property
    def text(self) -> str:  # type: ignore[override]
        parts = []
        for atoms, scale in self.terms:
            number = [str(abs(scale))] if abs(scale) != 1 or not atoms else []
            parts.append(("- " if scale < 0 else "+ ") + "*".join([*number, *map(_text, atoms)]))
        return " ".join(parts).removeprefix("+ ")

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:  # type: ignore[override]
        return _NO_SYMBOLS.union(*(atom.symbols for atoms, _ in self.terms for atom in atoms))

    def __add__(self, other: Int) -> Int:
        return _add(self, other, 1) if other else self

    __radd__ = __add__

    def __neg__(self) -> Int:
        return _multiply(self, -1)

    def __sub__(self, other: Int) -> Int:
        return _add(self, other, -1) if other else self

    def __rsub__(self, other: Int) -> Int:
        return _add(other, self, -1)

    def __mul__(self, other: Int) -> Int:
        return self if other == 1 else _multiply(self, other)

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
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


def symbol(name: str, lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None) -> Polynomial:
    """The unknown called `name`; by default a size. A counter has `below=trip_count`."""
    return of(Symbol(name, lo, hi, below))


def fresh(
    prefix: str = "u", lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None
) -> Polynomial:
    """An unknown that equals no other."""
    return symbol(f"{prefix}#{next(_serial)}", lo, hi, below)


@_remembered
def of(atom: Atom) -> Polynomial:
    """The expression that is just this atom."""
    return Polynomial((((atom,), 1),))


def as_atom(x: Int) -> Atom | None:
    """The inverse of `of`; `None` for anything but a lone atom."""
    if isinstance(x, Polynomial) and len(x.terms) == 1:
        ((atoms, scale),) = x.terms
        return atoms[0] if scale == 1 and len(atoms) == 1 else None
    return None


def is_product(x: Int) -> bool:
    """Whether this is a number times some symbols."""
    terms = _terms(x)
    return len(terms) < 2 and all(isinstance(a, Symbol) for atoms, _ in terms for a in atoms)


def _terms(x: Int) -> Terms:
    return x.terms if isinstance(x, Polynomial) else (((), int(x)),)


def _order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [*map(_text, term[0])]


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Int:
    total: dict[Monomial, int] = {}
    for atoms, scale in terms:
        total[atoms] = total.get(atoms, 0) + scale
    constant = total.pop((), 0)
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_order)
    if not kept:
        return constant
    return Polynomial((*kept, ((), constant)) if constant else tuple(kept))


@_remembered
def _add(a: Int, b: Int, sign: int) -> Int:
    return _sum([*_terms(a), *[(atoms, sign * scale) for atoms, scale in _terms(b)]])


@_remembered
def _multiply(a: Polynomial, b: Int) -> Int:
    if not isinstance(b, Polynomial):
        return Polynomial(tuple((atoms, scale * int(b)) for atoms, scale in a.terms)) if b else 0
    if len(a.terms) * len(b.terms) > _MOST_TERMS:
        raise OverflowError("an expression in sizes is too long")
    return _sum((tuple(sorted(p + q, key=_text)), c * d) for p, c in a.terms for q, d in b.terms)


def product(factors: Iterable[Int]) -> Int:
    """The product; 1 for no factors."""
    result: Int = 1
    for factor in factors:
        result = result * factor
    return result


def symbols(x: Int) -> frozenset[Symbol]:
    """Every symbol in `x`, at any depth."""
    return x.symbols if isinstance(x, Polynomial) else _NO_SYMBOLS


def bounds(x: Int) -> tuple[int, int]:
    """An interval, ends included, that holds every value of `x`."""
    return x.bounds if isinstance(x, Polynomial) else (x, x)


def _sum_bounds(terms: Terms) -> tuple[int, int]:
    lo = hi = 0
    for atoms, scale in terms:
        least = most = scale
        for atom in atoms:
            a, b = atom.bounds
            corners = least * a, least * b, most * a, most * b
            least, most = min(corners), max(corners)
        lo, hi = lo + least, hi + most
    return lo, hi


def _call_bounds(op: Op, first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    (a_lo, a_hi), (b_lo, b_hi) = first, second
    if op == "min":
        return min(a_lo, b_lo), min(a_hi, b_hi)
    if op == "max":
        return max(a_lo, b_lo), max(a_hi, b_hi)
    if op == "broadcast":
        return min(a_lo, b_lo), max(a_hi, b_hi)
    if op == "mod":
        return min(b_lo + 1, 0), max(b_hi - 1, 0)
    if b_lo >= 0:  # A divisor of zero has no result to bound.
        corners = [a // max(b, 1) for a in (a_lo, a_hi) for b in (b_lo, b_hi)]
        return min(corners), max(corners)
    largest = max(abs(a_lo), abs(a_hi))
    return -largest, largest


def le(a: Int, b: Int) -> bool:
    """Whether `a <= b` is proved."""
    return a is b or _nonnegative(b - a, _PROOF_DEPTH)


def lt(a: Int, b: Int) -> bool:
    """Whether `a < b` is proved."""
    return _nonnegative(b - a - 1, _PROOF_DEPTH)


def _sample(x: Int, point: int) -> int | None:
    """The value at one of `_POINTS`, if `x` has one there."""
    total = 0
    for atoms, scale in _terms(x):
        for atom in atoms:
            if (value := atom.samples[point]) is None:
                return None
            scale *= value
        total += scale
    return total


def _nonnegative(x: Int, depth: int) -> bool:
    lo, hi = bounds(x)
    try:
        return lo >= 0 or (hi >= 0 and depth > 0 and _by_cases(x, depth))
    except OverflowError:
        return False


@_remembered
def _by_cases(x: Int, depth: int) -> bool:
    """Where interval arithmetic fails, put a bound of one atom in its place and try again."""
    if any((_sample(x, point) or 0) < 0 for point in _POINTS):
        return False
    atoms = dict.fromkeys(atom for monomial, _ in _terms(x) for atom in monomial)
    for atom in sorted(atoms, key=lambda atom: isinstance(atom, Symbol)):
        parts = None if isinstance(atom, Symbol) and atom.below is None else _split(x, atom)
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


@_remembered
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


@_remembered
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


@_remembered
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


@_remembered
def minimum(a: Int, b: Int) -> Int:
    """The smaller of the two."""
    return a if le(a, b) else b if le(b, a) else of(Call("min", *sorted((a, b), key=str)))


@_remembered
def maximum(a: Int, b: Int) -> Int:
    """The larger of the two."""
    return b if le(a, b) else a if le(b, a) else of(Call("max", *sorted((a, b), key=str)))


def broadcast(a: Int, b: Int) -> Int:
    """The size that two sizes broadcast to, given that they do."""
    return a if a == b or b == 1 else _broadcast(a, b)


@_remembered
def _broadcast(a: Int, b: Int) -> Int:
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


@_remembered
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


_ON_NUMBERS: Mapping[Op, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def substitute(x: Int, values: Mapping[Symbol, Int]) -> Int:
    """`x` with some symbols replaced, simplified afresh."""
    changes = frozenset((found, values[found]) for found in symbols(x) if found in values)
    return _substitute(x, changes) if changes else x


@_remembered
def _substitute(x: Int, changes: frozenset[tuple[Symbol, Int]]) -> Int:
    values = dict(changes)

    def replace(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return values[atom] if atom in values else of(atom)
        return CALLS[atom.op](substitute(atom.a, values), substitute(atom.b, values))

    return _sum(
        (monomial, scale * factor)
        for atoms, scale in _terms(x)
        for monomial, factor in _terms(product(map(replace, atoms)))
    )


def evaluate(x: Int, values: Mapping[str, int]) -> int:
    """The value of `x`, given each symbol's by name. Raises `KeyError` if one is missing."""
    if not isinstance(x, Polynomial):
        return x
    total = 0
    for atoms, scale in x.terms:
        for atom in atoms:
            if isinstance(atom, Symbol):
                scale *= values[atom.name]
            else:
                scale *= _ON_NUMBERS[atom.op](evaluate(atom.a, values), evaluate(atom.b, values))
        total += scale
    return int(total)
