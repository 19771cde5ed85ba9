"""Integer expressions in tensor sizes and loop counters, and proofs of their order.

    n = symbol("n")
    i = symbol("i", below=n)
    (4 * n + 3) // 4 == n       # True: arithmetic simplifies as it goes
    minimum(i + 1, n)           # i + 1
    le(1, n)                    # False: n may be 0, so there is no proof

An `Int` is a plain `int` or a `Polynomial`. A polynomial's variables are called atoms. An atom is
either a `Symbol`, which is an unknown with a range, or a `Call` such as `min(a, b)`. To generate
code, walk `Polynomial.terms`, which holds pairs of `(atoms, coefficient)` to multiply and sum.

The operators `+ - * // %` have Python's meaning. Expressions are kept in a canonical form, so
`(n - 1) + 1 == n`, and a constant is always a plain `int`. Because `==` compares forms, `False`
means only "not proved equal". Likewise `le` and `lt` return `True` only when they have a proof.

A truth value that depends on unknowns is an expression that is 0 or 1. See `less`, `equal` and
`select`.

Expressions are interned: equal ones are the same object. That makes comparing and hashing cheap, so
recent results can be cached. Terms are ordered by their text, which is the same in every process.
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
"""No axis has more elements than this, and no loop runs for more iterations."""

# Nested case splits in one proof. Each can double the work.
_MAX_PROOF_DEPTH = 5

# Every atom is evaluated at three sample points when it is created. Most false claims fail at one
# of them, which saves a search for a proof.
_SAMPLE_POINTS = range(3)

# These bound the time and memory that one expression takes. Past either, arithmetic raises
# `OverflowError`, and a proof is given up.
_MAX_TERMS = 1024  # terms in a product, before like terms are merged
_MAX_CALL_TEXT = 100_000  # characters

_CACHE_ENTRIES = 4096  # results per cached function, which bounds what the caches keep alive

Op: TypeAlias = Literal["floordiv", "mod", "min", "max", "broadcast"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _cached(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Cache a function's recent results, and keep its signature for the type checker."""
    return cast(Callable[_P, _T], functools.lru_cache(_CACHE_ENTRIES, typed=True)(function))


_instances: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_instances_lock = threading.Lock()


class _Interned:
    """An immutable object that has one instance for each tuple of constructor arguments."""

    _arguments: tuple[Hashable, ...]
    text: str
    bounds: tuple[int, int]
    symbols: frozenset[Symbol]

    @classmethod
    def _intern(cls, *arguments: Hashable) -> Self:
        """Return the instance for these arguments, and create it if there is none."""
        instance: Self | None = _instances.get(arguments)
        if instance is None:
            candidate = object.__new__(cls)
            candidate._arguments = arguments
            candidate._initialize(*arguments)
            with _instances_lock:  # Another thread may have created an equal one meanwhile.
                instance = _instances.setdefault(arguments, candidate)
        return cast(Self, instance)

    def _initialize(self, *arguments: Any) -> None:
        """Set the fields. Unlike `__init__`, this runs only for a new instance."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[type, tuple[Hashable, ...]]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return self.text


class Symbol(_Interned):
    """A named unknown in `[lo, hi]`. If `below` is given, the unknown is also less than that."""

    name: str
    lo: int
    hi: int
    below: Int | None
    samples: tuple[int | None, ...]

    def __new__(cls, name: str, lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None) -> Self:
        return cls._intern(name, lo, hi, below)

    def _initialize(self, *arguments: Any) -> None:
        self.name, self.lo, self.hi, self.below = arguments
        self.text = self.name
        self.bounds = self.lo, self.hi
        self.symbols = frozenset([self])
        # All symbols are 1 at the first point. At the second, each has a value from 100 to 999 that
        # its name decides. The third mirrors the second, so that two symbols are seen in both
        # orders, or is negative if the symbol can be.
        scattered = 100 + zlib.crc32(self.name.encode()) % 900
        mirrored = 1100 - scattered if self.lo >= 0 else -2
        self.samples = tuple(map(self._clamp_sample, (1, scattered, mirrored), _SAMPLE_POINTS))

    def _clamp_sample(self, preferred: int, point: int) -> int | None:
        """Return the allowed value nearest to `preferred`, or None if `point` allows no value."""
        end = self.hi + 1 if self.below is None else _sample(self.below, point)
        if end is None or end <= self.lo:
            return None
        return min(max(preferred, self.lo), end - 1, self.hi)


class Call(_Interned):
    """The atom `op(a, b)`. Division rounds down, and `broadcast` means `b if a == 1 else a`."""

    op: Op
    a: Int
    b: Int
    samples: tuple[int | None, ...]

    def __new__(cls, op: Op, a: Int, b: Int) -> Self:
        return cls._intern(op, a, b)

    def _initialize(self, *arguments: Any) -> None:
        self.op, self.a, self.b = arguments
        self.text = f"{self.op}({self.a}, {self.b})"
        if len(self.text) > _MAX_CALL_TEXT:
            raise OverflowError("an expression in sizes is too long")
        self.bounds = _call_bounds(self.op, bounds(self.a), bounds(self.b))
        self.symbols = symbols(self.a) | symbols(self.b)
        self.samples = tuple(map(self._value_at, _SAMPLE_POINTS))

    def _value_at(self, point: int) -> int | None:
        """Return the value at a sample point, or None if it is undefined there."""
        a, b = _sample(self.a, point), _sample(self.b, point)
        if a is None or b is None or (b == 0 and self.op in ("floordiv", "mod")):
            return None
        return _NUMERIC_OPS[self.op](a, b)


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]
Terms: TypeAlias = tuple[Term, ...]

_text = operator.attrgetter("text")


class Polynomial(_Interned):
    """A polynomial that is not constant. Build one with `symbol` and arithmetic."""

    terms: Terms

    def __new__(cls, terms: Terms) -> Self:
        return cls._intern(terms)

    def _initialize(self, *arguments: Any) -> None:
        (self.terms,) = arguments
        self.bounds = _sum_bounds(self.terms)

    @functools.cached_property
    def text(self) -> str:  # type: ignore[override]
        signed_terms = []
        for atoms, coefficient in self.terms:
            factors = [atom.text for atom in atoms]
            if abs(coefficient) != 1 or not atoms:
                factors.insert(0, str(abs(coefficient)))
            sign = "- " if coefficient < 0 else "+ "
            signed_terms.append(sign + "*".join(factors))
        return " ".join(signed_terms).removeprefix("+ ")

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


# Creating and inspecting expressions


def symbol(name: str, lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None) -> Polynomial:
    """Return the unknown called `name`. The defaults suit a size; a counter adds `below=trips`."""
    return of(Symbol(name, lo, hi, below))


def fresh(
    prefix: str = "u", lo: int = 0, hi: int = MAX_SIZE, below: Int | None = None
) -> Polynomial:
    """Return a new unknown, distinct from every other."""
    return symbol(f"{prefix}#{next(_serial)}", lo, hi, below)


@_cached
def of(atom: Atom) -> Polynomial:
    """Return the expression that consists of this atom alone."""
    return Polynomial((((atom,), 1),))


def as_atom(x: Int) -> Atom | None:
    """Return the atom that `x` consists of, or None if `x` is anything but a lone atom."""
    if isinstance(x, Polynomial) and len(x.terms) == 1:
        ((atoms, coefficient),) = x.terms
        return atoms[0] if coefficient == 1 and len(atoms) == 1 else None
    return None


def is_product(x: Int) -> bool:
    """Return whether `x` is a number times zero or more symbols."""
    terms = _terms(x)
    return len(terms) < 2 and all(isinstance(a, Symbol) for atoms, _ in terms for a in atoms)


def symbols(x: Int) -> frozenset[Symbol]:
    """Return every symbol in `x`, including those inside calls."""
    return x.symbols if isinstance(x, Polynomial) else _NO_SYMBOLS


def _terms(x: Int) -> Terms:
    return x.terms if isinstance(x, Polynomial) else (((), int(x)),)


# Sums and products


def _term_order(term: Term) -> tuple[int, list[str]]:
    """Return the sort key of a term: the highest degree comes first, and text breaks ties."""
    atoms, _ = term
    return -len(atoms), [*map(_text, atoms)]


def _sum(terms: Iterable[Term]) -> Int:
    """Return the sum in canonical form: like terms merged, zeros dropped, the constant last."""
    coefficients: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        coefficients[atoms] = coefficients.get(atoms, 0) + coefficient
    constant = coefficients.pop((), 0)
    nonzero = [term for term in coefficients.items() if term[1]]
    if not nonzero:
        return constant
    if len(nonzero) > 1:
        nonzero.sort(key=_term_order)
    if constant:
        nonzero.append(((), constant))
    return Polynomial(tuple(nonzero))


@_cached
def _add(a: Int, b: Int, sign: int) -> Int:
    """Return `a + sign * b`."""
    signed = [(atoms, sign * coefficient) for atoms, coefficient in _terms(b)]
    return _sum([*_terms(a), *signed])


@_cached
def _multiply(a: Polynomial, b: Int) -> Int:
    """Return `a * b`, multiplied out."""
    if not isinstance(b, Polynomial):
        if b == 0:
            return 0
        return Polynomial(tuple((atoms, coefficient * int(b)) for atoms, coefficient in a.terms))
    if len(a.terms) * len(b.terms) > _MAX_TERMS:
        raise OverflowError("an expression in sizes is too long")
    return _sum(
        (tuple(sorted(a_atoms + b_atoms, key=_text)), a_coefficient * b_coefficient)
        for a_atoms, a_coefficient in a.terms
        for b_atoms, b_coefficient in b.terms
    )


def product(factors: Iterable[Int]) -> Int:
    """Return the product of the factors, which is 1 if there are none."""
    result: Int = 1
    for factor in factors:
        result = result * factor
    return result


@_cached
def _split(x: Int, atom: Atom) -> tuple[Int, Int] | None:
    """Return `(slope, rest)` with `x == slope * atom + rest`, or None if `x` has a higher power.

    Both parts may still contain the atom inside a call.
    """
    terms = _terms(x)
    if any(atoms.count(atom) > 1 for atoms, _ in terms):
        return None
    slope = _sum(
        (tuple(other for other in atoms if other != atom), coefficient)
        for atoms, coefficient in terms
        if atom in atoms
    )
    rest = _sum((atoms, coefficient) for atoms, coefficient in terms if atom not in atoms)
    return slope, rest


def linear(x: Int, variable: Symbol) -> tuple[Int, Int] | None:
    """Return `(slope, rest)` with `x == slope * variable + rest`, or None if `x` is not linear."""
    parts = _split(x, variable)
    if parts is None or any(variable in symbols(part) for part in parts):
        return None
    return parts


# Bounds and proofs


def bounds(x: Int) -> tuple[int, int]:
    """Return an interval, with both ends included, that contains every value of `x`."""
    return x.bounds if isinstance(x, Polynomial) else (x, x)


def _sum_bounds(terms: Terms) -> tuple[int, int]:
    """Return the bounds of a sum of terms, by interval arithmetic."""
    lo = hi = 0
    for atoms, coefficient in terms:
        term_lo = term_hi = coefficient
        for atom in atoms:
            atom_lo, atom_hi = atom.bounds
            corners = term_lo * atom_lo, term_lo * atom_hi, term_hi * atom_lo, term_hi * atom_hi
            term_lo, term_hi = min(corners), max(corners)
        lo += term_lo
        hi += term_hi
    return lo, hi


def _call_bounds(op: Op, a_bounds: tuple[int, int], b_bounds: tuple[int, int]) -> tuple[int, int]:
    """Return the bounds of `op(a, b)`, given those of its operands."""
    a_lo, a_hi = a_bounds
    b_lo, b_hi = b_bounds
    if op == "min":
        return min(a_lo, b_lo), min(a_hi, b_hi)
    if op == "max":
        return max(a_lo, b_lo), max(a_hi, b_hi)
    if op == "broadcast":
        return min(a_lo, b_lo), max(a_hi, b_hi)
    if op == "mod":
        return min(b_lo + 1, 0), max(b_hi - 1, 0)
    if b_lo >= 0:  # Division by zero has no result, so the smallest divisor that counts is 1.
        corners = [a // max(b, 1) for a in (a_lo, a_hi) for b in (b_lo, b_hi)]
        return min(corners), max(corners)
    largest = max(abs(a_lo), abs(a_hi))
    return -largest, largest


def le(a: Int, b: Int) -> bool:
    """Return whether `a <= b` is proved."""
    return a is b or _prove_nonnegative(b - a, _MAX_PROOF_DEPTH)


def lt(a: Int, b: Int) -> bool:
    """Return whether `a < b` is proved."""
    return _prove_nonnegative(b - a - 1, _MAX_PROOF_DEPTH)


def _sample(x: Int, point: int) -> int | None:
    """Return the value of `x` at a sample point, or None if it is undefined there."""
    total = 0
    for atoms, term_value in _terms(x):
        for atom in atoms:
            atom_value = atom.samples[point]
            if atom_value is None:
                return None
            term_value *= atom_value
        total += term_value
    return total


def _prove_nonnegative(x: Int, depth: int) -> bool:
    """Try to prove `x >= 0` from its bounds, and then by up to `depth` nested case splits."""
    lo, hi = bounds(x)
    if lo >= 0:
        return True
    if hi < 0 or depth <= 0:
        return False
    try:
        return _prove_by_cases(x, depth)
    except OverflowError:
        return False


@_cached
def _prove_by_cases(x: Int, depth: int) -> bool:
    """Try to prove `x >= 0` by eliminating one atom. Calls are tried before symbols.

    For example, intervals cannot show `n - 1 - i >= 0` for a counter `i` that is below `n`. But the
    expression falls as `i` rises, so it is enough to check it at `i = n - 1`, where it is 0.
    """
    if any((_sample(x, point) or 0) < 0 for point in _SAMPLE_POINTS):
        return False
    atoms = dict.fromkeys(atom for monomial, _ in _terms(x) for atom in monomial)
    for atom in sorted(atoms, key=lambda atom: isinstance(atom, Symbol)):
        if isinstance(atom, Symbol) and atom.below is None:
            continue  # Interval arithmetic has used all that is known about this one.
        parts = _split(x, atom)
        if parts is None:
            continue
        proved = _prove_without(atom, *parts, depth - 1)
        if proved is not None:
            return proved
    return False


def _prove_without(atom: Atom, slope: Int, rest: Int, depth: int) -> bool | None:
    """Try to prove `slope * atom + rest >= 0` by putting bounds of the atom in its place.

    Return None if the atom has no bound that would help.
    """
    slope_lo, slope_hi = bounds(slope)
    rising, falling = slope_lo >= 0, slope_hi <= 0

    def holds_at(value: Int) -> bool:
        return _prove_nonnegative(slope * value + rest, depth)

    if isinstance(atom, Symbol):
        return holds_at(atom.below - 1) if falling and atom.below is not None else None
    if (atom.op == "min" and falling) or (atom.op == "max" and rising):
        return holds_at(atom.a) or holds_at(atom.b)  # Either operand gives a lower bound.
    if atom.op in ("min", "max", "broadcast"):
        return holds_at(atom.a) and holds_at(atom.b)  # The atom equals one of its operands.
    if atom.op == "mod" and falling and bounds(atom.b)[0] >= 0:
        return holds_at(atom.b - 1)
    if atom.op == "floordiv" and isinstance(atom.b, int) and atom.b > 0 and rising != falling:
        # Multiply through by b, and use that b * (a // b) lies in [a - (b - 1), a]. A multiple of b
        # that is at least -(b - 1) is not negative.
        worst_multiple = atom.a - (atom.b - 1) if rising else atom.a
        scaled = slope * worst_multiple + rest * atom.b
        return _prove_nonnegative(scaled + atom.b - 1, depth)
    return None


# Division, extrema and truth values


def _divide(a: Int, b: Int) -> tuple[Int, Int]:
    """Return `(q, r)` with `a == q * b + r`, where `q` takes the terms of `a` that `b` divides."""
    if a == b:
        return 1, 0
    if len(_terms(b)) > 1:
        return 0, a
    ((divisor_atoms, divisor_coefficient),) = _terms(b)
    quotient_terms = []
    for atoms, coefficient in _terms(a):
        has_atoms = all(atoms.count(atom) >= divisor_atoms.count(atom) for atom in divisor_atoms)
        # The constant term may leave a remainder. Any other must divide exactly.
        if has_atoms and (coefficient % divisor_coefficient == 0 or not atoms):
            remaining = list(atoms)
            for atom in divisor_atoms:
                remaining.remove(atom)
            quotient_terms.append((tuple(remaining), coefficient // divisor_coefficient))
    quotient = _sum(quotient_terms)
    return quotient, a - quotient * b


@_cached
def floordiv(a: Int, b: Int) -> Int:
    """Return `a // b`. Raise `ZeroDivisionError` if `b` is the constant 0."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = _divide(a, b)
    if rest == 0 or (le(0, rest) and lt(rest, b)):
        return quotient
    common = math.gcd(*(coefficient for _, coefficient in (*_terms(rest), *_terms(b))))
    numerator, _ = _divide(rest, common)
    denominator, _ = _divide(b, common)
    return quotient + of(Call("floordiv", numerator, denominator))


@_cached
def mod(a: Int, b: Int) -> Int:
    """Return `a % b`, which has the sign of `b`."""
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if le(0, a) and lt(a, b):
        return a
    _, rest = _divide(a, b)
    if rest == 0 or (le(0, rest) and lt(rest, b)):
        return rest
    return of(Call("mod", rest, b))


def ceildiv(a: Int, b: Int) -> Int:
    """Return `a / b` rounded up. The divisor must be positive."""
    return floordiv(a + b - 1, b)


@_cached
def minimum(a: Int, b: Int) -> Int:
    """Return the smaller operand, or a call to `min` if their order cannot be proved."""
    if le(a, b):
        return a
    if le(b, a):
        return b
    return of(Call("min", *sorted((a, b), key=str)))


@_cached
def maximum(a: Int, b: Int) -> Int:
    """Return the larger operand, or a call to `max` if their order cannot be proved."""
    if le(a, b):
        return b
    if le(b, a):
        return a
    return of(Call("max", *sorted((a, b), key=str)))


def broadcast(a: Int, b: Int) -> Int:
    """Return the size that two sizes broadcast to, assuming that they are compatible."""
    return a if a == b or b == 1 else _broadcast(a, b)


@_cached
def _broadcast(a: Int, b: Int) -> Int:
    """Return the simplest operand that cannot be 1, or else a canonical chain of calls."""
    sizes = sorted(
        {*broadcast_parts(a), *broadcast_parts(b)} - {1},
        key=lambda size: (isinstance(size, Polynomial), len(str(size)), str(size)),
    )
    for size in sizes:
        if size == 0 or bounds(size)[0] > 1:
            return size
    return functools.reduce(lambda x, y: of(Call("broadcast", x, y)), sizes)


def broadcast_parts(x: Int) -> list[Int]:
    """Return the sizes that were broadcast together to give `x`, which may be just `[x]`."""
    atom = as_atom(x)
    if isinstance(atom, Call) and atom.op == "broadcast":
        return [*broadcast_parts(atom.a), *broadcast_parts(atom.b)]
    return [x]


@_cached
def less(a: Int, b: Int) -> Int:
    """Return an expression that is 1 where `a < b`, and 0 elsewhere."""
    return 1 if lt(a, b) else minimum(maximum(b - a, 0), 1)


def equal(a: Int, b: Int) -> Int:
    """Return an expression that is 1 where `a` equals `b`, and 0 elsewhere."""
    return 1 - less(a, b) - less(b, a)


def select(condition: Int, a: Int, b: Int) -> Int:
    """Return an expression that is `a` where `condition` is 1, and `b` where it is 0."""
    return b + condition * (a - b)


# Substitution and evaluation

_SYMBOLIC_OPS: Mapping[Op, Callable[[Int, Int], Int]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}

_NUMERIC_OPS: Mapping[Op, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def substitute(x: Int, values: Mapping[Symbol, Int]) -> Int:
    """Return `x` with the given symbols replaced, and simplified again."""
    changes = frozenset((old, values[old]) for old in symbols(x) if old in values)
    return _substitute(x, changes) if changes else x


@_cached
def _substitute(x: Int, changes: frozenset[tuple[Symbol, Int]]) -> Int:
    """Do the work of `substitute`, from arguments that the cache can hash."""
    values = dict(changes)

    def replace(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return values[atom] if atom in values else of(atom)
        return _SYMBOLIC_OPS[atom.op](substitute(atom.a, values), substitute(atom.b, values))

    return _sum(
        (monomial, coefficient * factor)
        for atoms, coefficient in _terms(x)
        for monomial, factor in _terms(product(map(replace, atoms)))
    )


def evaluate(x: Int, values: Mapping[str, int]) -> int:
    """Return the value of `x`, given each symbol's by name. Raise `KeyError` if one is missing."""
    if not isinstance(x, Polynomial):
        return x
    total = 0
    for atoms, term_value in x.terms:
        for atom in atoms:
            if isinstance(atom, Symbol):
                term_value *= values[atom.name]
            else:
                a, b = evaluate(atom.a, values), evaluate(atom.b, values)
                term_value *= _NUMERIC_OPS[atom.op](a, b)
        total += term_value
    return int(total)
