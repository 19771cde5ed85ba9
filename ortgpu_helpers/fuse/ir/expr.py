"""Scalar expressions: what one element of a tensor is, given its index.

Every expression is pure and total. A load that could stray stands under a `guard`, so a later stage
may move any expression, or evaluate it early, as long as it keeps the guards above it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Literal, TypeAlias

import numpy as np
from onnx_ir import DataType

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int, Shape

BOOL, INT64, FLOAT, DOUBLE = DataType.BOOL, DataType.INT64, DataType.FLOAT, DataType.DOUBLE
FLOAT16 = DataType.FLOAT16
HALVES = (FLOAT16, DataType.BFLOAT16)

DTYPES = frozenset(
    [BOOL, FLOAT, DOUBLE, *HALVES]
    + [DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)]
)
"""The element types that fuse."""

LONGEST_EXPRESSION = 80
"""A heavier one is stored, so that no chain of operators makes a tree that grows out of hand."""

Number: TypeAlias = int | float


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major array. Inputs and tables are only read; outputs and faults are only written.

    A packed one is filled once from constant inputs, and is then only read.
    """

    name: str
    kind: Literal["input", "output", "local", "table", "fault", "packed"]
    dtype: DataType
    shape: Shape
    table: tuple[Number, ...] = ()
    state: int | None = None
    """For an input or output that takes a state from one launch to the next: which state."""
    holds_positions: bool = False
    """It holds indices that we worked out ourselves, which are in range without a check."""
    staging: Literal["input", "output"] | None = None
    """For a local copy of part of an input or an output, in another layout: which of the two."""

    @property
    def size(self) -> Int:
        return sym.product(self.shape)

    @property
    def nbytes(self) -> Int:
        return self.size * int(self.dtype.itemsize)

    def __getitem__(self, index: Iterable[Expr]) -> Expr:
        return Expr("load", self.dtype, tuple(index), buffer=self)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype.short_name()}{list(self.shape)}"


class Expr:
    """A tree. Its leaves are `const`, and `index`: an int64 known in terms of sizes and counters.

    An `index` always fits an int64. Arithmetic that might not is left as `add`, `sub` or `mul`,
    which wrap round, so no proof about a formula is ever applied to a wrapped value.

    `where` and `guard` both choose between two values, but only `where` may evaluate both.
    float16 and bfloat16 are only loaded, chosen and cast; arithmetic on them is float32's.
    `rounded` is its argument, a float16 that must not be kept at a higher precision.
    `order` gives a float as an integer of its width that sorts alike, with NaN last.
    """

    __slots__ = (
        "_hash", "_key", "_loads", "args", "buffer", "dtype", "number", "op", "operations",
        "symbolic", "symbols", "weight",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        dtype: DataType,
        args: tuple[Expr, ...] = (),
        number: Number | None = None,
        symbolic: Int | None = None,
        buffer: Buffer | None = None,
    ) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.number, self.symbolic, self.buffer = number, symbolic, buffer
        # The text of a number tells 0.0 from -0.0, and lets NaN equal itself.
        self._key = op, dtype, symbolic, buffer, args, repr(number) if op == "const" else None
        self._hash = hash(self._key)
        self._loads: list[tuple[Buffer, Index]] | None = None
        self.weight: int = 1
        """Roughly how long it is, written out."""
        self.operations: int = op not in ("const", "index", "load", "cast", "rounded")
        self.symbols: frozenset[sym.Symbol] = sym.symbols(symbolic or 0)
        if self.symbols:
            self.weight += len(str(symbolic)) // 32
        for arg in args:
            self.weight += arg.weight
            self.operations += arg.operations
            self.symbols |= arg.symbols

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self._key == other._key
        )

    def nodes(self) -> Iterator[Expr]:
        """Itself, and then all below it."""
        waiting = [self]
        while waiting:
            yield (x := waiting.pop())
            waiting += reversed(x.args)

    def loads(self) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
        """Each buffer that is read, with the index."""
        if self._loads is None:
            self._loads = [(x.buffer, x.args) for x in self.nodes() if x.buffer is not None]
        return iter(self._loads)

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", const(other, self.dtype), self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        """Integers round towards zero, and give 0 for a divisor of 0."""
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", const(other, self.dtype), self)

    def __mod__(self, other: Operand) -> Expr:
        """With the sign of the dividend."""
        return apply("rem", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _like(other, self) < self

    def __ge__(self, other: Operand) -> Expr:
        return _like(other, self) <= self

    def __and__(self, other: Expr) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def equals(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def __repr__(self) -> str:
        if not self.args and self.buffer is None:
            return str(self.number if self.symbolic is None else self.symbolic)
        args = ", ".join(map(repr, self.args))
        if self.buffer is not None:
            return f"{self.buffer.name}[{args}]" if args else self.buffer.name
        return f"{self.dtype.short_name() if self.op == 'cast' else self.op}({args})"


Operand: TypeAlias = Expr | Number
Index: TypeAlias = tuple[Expr, ...]


@lru_cache(maxsize=1 << 14)
def index(value: Int) -> Expr:
    return Expr("index", INT64, number=value if isinstance(value, int) else None, symbolic=value)


def const(value: Number, dtype: DataType) -> Expr:
    """`value`, rounded as `dtype` holds it."""
    if dtype == INT64:
        return index((int(value) + 2**63) % 2**64 - 2**63)
    with np.errstate(over="ignore"):
        return Expr("const", dtype, number=np.array(value).astype(dtype.numpy()).item())


TRUE, FALSE, ZERO = const(True, BOOL), const(False, BOOL), index(0)


def _like(x: Operand, other: Expr) -> Expr:
    return x if isinstance(x, Expr) else const(x, other.dtype)


def cast(x: Expr, dtype: DataType) -> Expr:
    if x.dtype == dtype:
        return x
    if x.number is not None and not (x.dtype.is_floating_point() and dtype.is_integer()):
        return const(x.number, dtype)
    if x.dtype in HALVES and dtype != FLOAT:
        x = cast(x, FLOAT)
    return Expr("cast", dtype, (x,))


def widen(x: Expr) -> Expr:
    """`x` in a type that has arithmetic."""
    return cast(x, FLOAT) if x.dtype in HALVES else x


def where(condition: Expr, a: Operand, b: Expr, op: str = "where") -> Expr:
    a = _like(a, b)
    if condition.number is not None or a == b:
        return a if condition.number else b
    return Expr(op, b.dtype, (condition, a, b))


def guard(condition: Expr, a: Expr, b: Expr | None = None) -> Expr:
    """`a`, which may be evaluated only if `condition` holds; else `b`, or zero."""
    return where(condition, a, const(0, a.dtype) if b is None else b, "guard")


def every(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def clamp(x: Expr, lo: Operand, hi: Operand) -> Expr:
    return apply("min", apply("max", x, lo), hi)


def apply(op: str, first: Expr, *others: Operand) -> Expr:
    """An operation on values of one type, folded where the result is plain."""
    args = (first, *(_like(other, first) for other in others))
    dtype = BOOL if op in ("lt", "le", "eq", "isnan", "isinf") else first.dtype
    folded = None
    if op == "order":
        dtype = INT64 if first.dtype == DOUBLE else DataType.INT32
    elif first.dtype == BOOL:
        folded = _fold_logic(op, args)
    elif len(args) == 2 and args[1].symbolic is not None and first.symbolic is not None:
        folded = _fold_indices(op, first.symbolic, args[1].symbolic)
    elif op == "add" and first.op == "cast" and _counts(first) and args[1].number is not None:
        folded = cast(first.args[0] + int(args[1].number), dtype)
    elif first.dtype == INT64 and (op, args[-1].number) in (("add", 0), ("mul", 1), ("div", 1)):
        folded = first
    return Expr(op, dtype, args) if folded is None else folded


def _counts(narrowed: Expr) -> bool:
    """Whether a cast makes a narrow integer of an index, so that sums wrap round alike in both."""
    return narrowed.dtype.is_integer() and narrowed.args[0].symbolic is not None


def _fold_logic(op: str, args: Sequence[Expr]) -> Expr | None:
    if op == "not" and args[0].number is not None:
        return const(not args[0].number, BOOL)
    if op in ("and", "or"):
        for known, other in (args, args[::-1]):
            if known.number is not None:
                return other if known.number == (op == "and") else known
    return None


_ON_INDICES: dict[str, Callable[[Int, Int], Int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": sym.minimum,
    "max": sym.maximum,
}


def _fold_indices(op: str, a: Int, b: Int) -> Expr | None:
    if op in ("lt", "le"):
        b += op == "le"
        return TRUE if sym.lt(a, b) else FALSE if sym.le(b, a) else None
    if op == "eq":
        return TRUE if a == b else FALSE if sym.lt(a, b) or sym.lt(b, a) else None
    if op in _ON_INDICES:
        result = _ON_INDICES[op](a, b)
    elif op in ("div", "rem") and sym.le(0, a) and sym.le(0, b) and b != 0:
        result = a // b if op == "div" else a % b
    else:
        return None
    if isinstance(result, int):
        return const(result, INT64)
    return index(result) if fits_int64(result) else None


def rebuild(x: Expr, args: Sequence[Expr]) -> Expr:
    """`x` with other arguments."""
    if all(new is old for new, old in zip(args, x.args, strict=True)):
        return x
    if x.buffer is not None:
        return x.buffer[args]
    if x.op == "cast":
        return cast(args[0], x.dtype)
    if x.op in ("where", "guard"):
        return where(args[0], args[1], args[2], x.op)
    return apply(x.op, *args)


def transform(x: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Applies `change` to every node, leaves first."""
    return change(rebuild(x, [transform(arg, change) for arg in x.args]))


def substitute(x: Expr, values: Mapping[sym.Symbol, Int]) -> Expr:
    if x.symbols.isdisjoint(values):
        return x
    if x.symbolic is not None:
        return index(sym.substitute(x.symbolic, values))
    return rebuild(x, [substitute(arg, values) for arg in x.args])


def flatten(at: Sequence[Expr], shape: Sequence[Int]) -> Expr:
    """The row-major position of an index."""
    offset = ZERO
    for i, size in zip(at, shape, strict=True):
        if offset.symbolic is not None:
            # A position inside a tensor fits an int64, however many sizes it is a product of.
            start = offset.symbolic * size
            if i.symbolic is not None:
                offset = index(start + i.symbolic)
            else:
                offset = i if start == 0 else index(start) + i
        else:
            offset = offset * index(size) + i
    return offset if offset.symbolic is None else index(_rejoined(offset.symbolic))


@lru_cache(maxsize=1 << 12)
def _rejoined(offset: Int) -> Int:
    """`d * (x // d) + x % d` is `x`. A layout joins what a Reshape took apart."""
    terms = offset.terms if isinstance(offset, sym.Polynomial) else ()
    for atom in (atom for atoms, _ in terms for atom in atoms):
        if isinstance(atom, sym.Call) and atom.op == "mod":
            slope: Int = 0
            for atoms, scale in terms:
                if atoms.count(atom) == 1:
                    slope += scale * sym.product(sym.of(a) for a in atoms if a is not atom)
            joined = offset + slope * (atom.a - atom.b * (atom.a // atom.b) - sym.of(atom))
            if len(str(joined)) < len(str(offset)):
                return _rejoined(joined)
    return offset


def unflatten(offset: Expr, shape: Sequence[Int]) -> Index:
    """The index of a row-major position, which must be in range."""
    at = [offset / index(sym.product(shape[k + 1 :])) for k in range(len(shape))]
    return (*at[:1], *(i % index(size) for i, size in zip(at[1:], shape[1:], strict=True)))


def identity(fold: str, dtype: DataType) -> Expr:
    """What a reduction of nothing gives."""
    is_minimum = fold in ("min", "argmin")
    if fold in ("add", "mul"):
        return const(fold == "mul", dtype)
    if dtype.is_floating_point():
        return const(math.inf if is_minimum else -math.inf, dtype)
    if dtype == BOOL:
        return const(is_minimum, dtype)
    return const(int(dtype.max if is_minimum else dtype.min), dtype)
