"""Buffers, and the scalar expressions that give one element of a tensor from its index.

A *buffer* is a named array. An *expression* is a tree of operations on constants, on loads from
buffers, and on integer formulas in sizes and counters (see `symbolic`). Python's operators build
the tree, and fold what they can:

    x = Buffer("x", "input", FLOAT, (n,))
    i = index(symbol("i", below=n))
    guard(i + 1 < index(n), x[(i + 1,)]) * 2

That prints as `mul(guard(lt(i + 1, n), x[i + 1], 0.0), 2.0)`.

Every expression is free of side effects, and has a value for all inputs. A load that could *stray*,
which is to fall outside its buffer, stands under a `guard`. So a pass may move any expression, or
evaluate it early, as long as it keeps the guards above each load.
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
"""The element types that a fused loop can have. `HALVES` are the 16-bit floats among them."""

MAX_INLINED_WEIGHT = 80
"""The largest `Expr.weight` that is inlined into its reader. A heavier value goes into a buffer.

Without a limit, a chain of operators that each use their input twice would double the tree at
every link.
"""

PREDICATE_OPS = ("lt", "le", "eq", "isnan", "isinf")
"""The operations that give a truth value, whatever the type of their arguments."""

_FREE_OPS = ("const", "index", "load", "cast", "rounded")  # These do not count as arithmetic.
_CHARACTERS_PER_NODE = 32  # So much of a formula's text weighs as much as one node of the tree.

Number: TypeAlias = int | float


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major array, which prints as `v2: f32[n0, 8]`. Buffers are told apart by identity.

    Its `kind` says who fills it and who may read it:

    - An `input` comes from the caller, and is only read.
    - An `output` goes to the caller, and is only written.
    - A `local` is a temporary or a state. A back end decides where it lives.
    - A `table` holds the constants in the field of that name, and is only read.
    - A `fault` is a scalar. Writing it reports an error to the host (see `program.Fault`).
    - A `packed` buffer is filled once from constant inputs, and is then only read.
    """

    name: str
    kind: Literal["input", "output", "local", "table", "fault", "packed"]
    dtype: DataType
    shape: Shape
    table: tuple[Number, ...] = ()
    state: int | None = None
    """The number of the state that this input or output carries between launches, if any."""
    holds_positions: bool = False
    """Whether it holds indices that the compiler's own code computed, and that need no check."""
    staging: Literal["input", "output"] | None = None
    """If this local holds part of an input or an output in another layout, the kind of that."""

    @property
    def size(self) -> Int:
        return sym.product(self.shape)

    @property
    def nbytes(self) -> Int:
        return self.size * int(self.dtype.itemsize)

    def __getitem__(self, index: Iterable[Expr]) -> Expr:
        """Return the load of one element. `index` has an int64 expression for each dimension."""
        return Expr("load", self.dtype, tuple(index), buffer=self)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype.short_name()}{list(self.shape)}"


class Expr:
    """An immutable tree of scalar operations. Two trees of the same structure are equal.

    Build one with this module's functions and with Python's operators, which fold constants. `==`
    compares trees, so use `equals` for a comparison inside one. `op` names the operation:

    - `const` is the constant `number`.
    - `index` is the int64 formula `symbolic`. An int64 constant is an `index` that has a `number`
      too. A formula always fits an int64. Arithmetic that might not is left as `add`, `sub` or
      `mul`, which wrap round, so no proof about a formula is ever applied to a wrapped value.
    - `load` is the element of `buffer` at the index `args`.
    - `where` and `guard` both choose between two values, but only `where` may evaluate both.
    - `cast` converts to `dtype`. float16 and bfloat16 are only loaded, chosen and cast, and
      arithmetic on them is done in float32.
    - `rounded` is its argument, a float16 that must not be kept at a higher precision.
    - `order` turns a float into an integer of the same width that sorts alike, with NaN last.
    - Any other, such as `add`, `lt` or `exp`, is a function of arguments that have one type.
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
        """A measure of its length when written out, which is roughly the number of its nodes."""
        self.operations: int = 0 if op in _FREE_OPS else 1
        """The number of arithmetic operations in the tree."""
        self.symbols: frozenset[sym.Symbol] = sym.symbols(symbolic or 0)
        """The symbols in all the formulas of the tree."""
        if self.symbols:
            self.weight += len(str(symbolic)) // _CHARACTERS_PER_NODE
        for arg in args:
            self.weight += arg.weight
            self.operations += arg.operations
            self.symbols |= arg.symbols

    def __reduce__(self) -> tuple[type[Expr], tuple[object, ...]]:
        """Pickle only the constructor's arguments, as the cached hash differs between processes."""
        return Expr, (self.op, self.dtype, self.args, self.number, self.symbolic, self.buffer)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self._key == other._key
        )

    def nodes(self) -> Iterator[Expr]:
        """Yield every node of the tree, each before its arguments, from left to right."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.args)

    def loads(self) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
        """Yield the buffer and the index of each load in the tree."""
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
        """Divide. An integer quotient rounds towards zero, and is 0 for a divisor of 0."""
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", const(other, self.dtype), self)

    def __mod__(self, other: Operand) -> Expr:
        """Return the remainder, which has the sign of the dividend, as in C."""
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
        """Return the expression that tests whether the two values are equal."""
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
    """Return a formula as an int64 expression. The caller must know that it fits an int64."""
    return Expr("index", INT64, number=value if isinstance(value, int) else None, symbolic=value)


def const(value: Number, dtype: DataType) -> Expr:
    """Return a constant, rounded or wrapped as `dtype` would hold it."""
    if dtype == INT64:
        return index((int(value) + 2**63) % 2**64 - 2**63)
    with np.errstate(over="ignore"):
        return Expr("const", dtype, number=np.array(value).astype(dtype.numpy()).item())


TRUE, FALSE, ZERO = const(True, BOOL), const(False, BOOL), index(0)


def _like(x: Operand, other: Expr) -> Expr:
    """Return `x` as an expression. A Python number gets the type of `other`."""
    return x if isinstance(x, Expr) else const(x, other.dtype)


def cast(x: Expr, dtype: DataType) -> Expr:
    """Return `x` converted to `dtype`. A 16-bit float is converted by way of float32."""
    if x.dtype == dtype:
        return x
    # What an out-of-range float becomes as an integer is the device's affair, so it is not folded.
    if x.number is not None and not (x.dtype.is_floating_point() and dtype.is_integer()):
        return const(x.number, dtype)
    if x.dtype in HALVES and dtype != FLOAT:
        x = cast(x, FLOAT)
    return Expr("cast", dtype, (x,))


def widen(x: Expr) -> Expr:
    """Return `x` in a type that has arithmetic, which is float32 for a 16-bit float."""
    return cast(x, FLOAT) if x.dtype in HALVES else x


def where(condition: Expr, a: Operand, b: Expr, op: str = "where") -> Expr:
    """Return `a` where the condition holds, and `b` elsewhere. `op` is "where" or "guard"."""
    a = _like(a, b)
    if condition.number is not None or a == b:
        return a if condition.number else b
    return Expr(op, b.dtype, (condition, a, b))


def guard(condition: Expr, a: Expr, b: Expr | None = None) -> Expr:
    """Return a choice that evaluates `a` only where the condition holds. `b` defaults to zero."""
    return where(condition, a, const(0, a.dtype) if b is None else b, "guard")


def every(conditions: Iterable[Expr]) -> Expr:
    """Return the conjunction of the conditions, which is `TRUE` if there are none."""
    return reduce(operator.and_, conditions, TRUE)


def clamp(x: Expr, lo: Operand, hi: Operand) -> Expr:
    """Return `min(max(x, lo), hi)`."""
    return apply("min", apply("max", x, lo), hi)


def apply(op: str, first: Expr, *others: Operand) -> Expr:
    """Return `op` applied to values of one type, or a simpler expression that is equal to that."""
    args = (first, *(_like(other, first) for other in others))
    if op == "order":
        return Expr(op, INT64 if first.dtype == DOUBLE else DataType.INT32, args)
    folded = _fold(op, args)
    if folded is not None:
        return folded
    return Expr(op, BOOL if op in PREDICATE_OPS else first.dtype, args)


_NEUTRAL_RIGHT_OPERANDS = (("add", 0), ("mul", 1), ("div", 1))


def _fold(op: str, args: Sequence[Expr]) -> Expr | None:
    """Return a simpler form of an operation, or None. Arithmetic on floats is never folded."""
    first, last = args[0], args[-1]
    if first.dtype == BOOL:
        return _fold_logic(op, args)
    if len(args) == 2 and first.symbolic is not None and last.symbolic is not None:
        return _fold_indices(op, first.symbolic, last.symbolic)
    if op == "add" and _is_narrowed_index(first) and last.number is not None:
        # `i32(t) + 1` becomes `i32(t + 1)`. Both wrap round to the same value.
        return cast(first.args[0] + int(last.number), first.dtype)
    if first.dtype == INT64 and (op, last.number) in _NEUTRAL_RIGHT_OPERANDS:
        return first
    return None


def _is_narrowed_index(x: Expr) -> bool:
    """Return whether `x` casts a formula to another integer type."""
    return x.op == "cast" and x.dtype.is_integer() and x.args[0].symbolic is not None


def _fold_logic(op: str, args: Sequence[Expr]) -> Expr | None:
    """Fold `not`, `and` or `or` if an argument is constant. Return None otherwise."""
    if op == "not" and args[0].number is not None:
        return const(not args[0].number, BOOL)
    if op in ("and", "or"):
        neutral = op == "and"
        for constant, other in (args, args[::-1]):
            if constant.number is not None:
                return other if constant.number == neutral else constant
    return None


_ON_INDICES: dict[str, Callable[[Int, Int], Int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": sym.minimum,
    "max": sym.maximum,
}


def _fold_indices(op: str, a: Int, b: Int) -> Expr | None:
    """Return an operation on two formulas as one formula or truth value, or None if unproved."""
    if op in ("lt", "le", "eq"):
        return _fold_comparison(op, a, b)
    if op in _ON_INDICES:
        result = _ON_INDICES[op](a, b)
    elif op in ("div", "rem") and sym.le(0, a) and sym.le(0, b) and b != 0:
        # A formula's division rounds down, which is towards zero only for operands like these.
        result = a // b if op == "div" else a % b
    else:
        return None
    if isinstance(result, int):
        return const(result, INT64)
    return index(result) if fits_int64(result) else None


def _fold_comparison(op: str, a: Int, b: Int) -> Expr | None:
    """Return `TRUE` or `FALSE` if the comparison of two formulas can be proved, or else None."""
    if op == "eq":
        if a == b:
            return TRUE
        return FALSE if sym.lt(a, b) or sym.lt(b, a) else None
    limit = b + 1 if op == "le" else b
    if sym.lt(a, limit):
        return TRUE
    return FALSE if sym.le(limit, a) else None


def rebuild(x: Expr, args: Sequence[Expr]) -> Expr:
    """Return the operation of `x` on other arguments, folded again."""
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
    """Return the tree with `change` applied to every node, from the leaves up."""
    return change(rebuild(x, [transform(arg, change) for arg in x.args]))


def substitute(x: Expr, values: Mapping[sym.Symbol, Int]) -> Expr:
    """Return the tree with these symbols replaced in all its formulas, and folded again."""
    if x.symbols.isdisjoint(values):
        return x
    if x.symbolic is not None:
        return index(sym.substitute(x.symbolic, values))
    return rebuild(x, [substitute(arg, values) for arg in x.args])


def flatten(at: Sequence[Expr], shape: Sequence[Int]) -> Expr:
    """Return the row-major offset of an index. That of `[i, j]` in `[n, 8]` is `8*i + j`."""
    offset = ZERO
    for i, size in zip(at, shape, strict=True):
        if offset.symbolic is not None:
            # An offset inside a tensor fits an int64, however many sizes it is a product of.
            start = offset.symbolic * size
            if i.symbolic is not None:
                offset = index(start + i.symbolic)
            else:
                offset = i if start == 0 else index(start) + i
        else:
            offset = offset * index(size) + i
    return offset if offset.symbolic is None else index(_cancel_divmod(offset.symbolic))


@lru_cache(maxsize=1 << 12)
def _cancel_divmod(offset: Int) -> Int:
    """Return the offset with `d * (x // d) + x % d` replaced by `x`.

    A Reshape splits an offset into a quotient and a remainder, and `flatten` joins the two again.
    Each `x % d` is tried as `x - d * (x // d)`, which is kept if it makes the formula shorter.
    """
    terms = offset.terms if isinstance(offset, sym.Polynomial) else ()
    for atom in (atom for atoms, _ in terms for atom in atoms):
        if isinstance(atom, sym.Call) and atom.op == "mod":
            slope: Int = 0
            for atoms, coefficient in terms:
                if atoms.count(atom) == 1:
                    slope += coefficient * sym.product(sym.of(a) for a in atoms if a is not atom)
            expanded = atom.a - atom.b * (atom.a // atom.b)
            rewritten = offset + slope * (expanded - sym.of(atom))
            if len(str(rewritten)) < len(str(offset)):
                return _cancel_divmod(rewritten)
    return offset


def unflatten(offset: Expr, shape: Sequence[Int]) -> Index:
    """Return the index of a row-major offset, which must be in range. This undoes `flatten`."""
    at = []
    for dim, size in enumerate(shape):
        quotient = offset / index(sym.product(shape[dim + 1 :]))
        at.append(quotient if dim == 0 else quotient % index(size))
    return tuple(at)


def identity(reduce_op: str, dtype: DataType) -> Expr:
    """Return the value from which a reduction starts, and which it gives for no elements."""
    if reduce_op in ("add", "mul"):
        return const(1 if reduce_op == "mul" else 0, dtype)
    is_minimum = reduce_op in ("min", "argmin")
    if dtype.is_floating_point():
        return const(math.inf if is_minimum else -math.inf, dtype)
    if dtype == BOOL:
        return const(is_minimum, dtype)
    return const(int(dtype.max if is_minimum else dtype.min), dtype)
