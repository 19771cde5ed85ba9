"""Writes an expression as C++ on the vectors of `vector.h`.

A vector holds the expression's values for consecutive values of one symbol. Along `i`,

    exp(x[i]) * y[j]

becomes

    (v::exp(v::load<vec<float, 16>>(&p0[i], n - i)) * v::splat<vec<float, 16>>(p1[j]))

The last vector of an axis may have lanes past the end, and a guard may turn lanes off. Neither
kind of lane touches memory. An operation that has no vector form is done a lane at a time.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnx_ir import DataType

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int
from .. import cxx
from ..cxx import TYPES, integer, strip_parens
from ..ir.expr import BOOL, DOUBLE, FLOAT, HALVES, INT64, TRUE, Buffer, Expr
from ..ir.program import stride

_MATH_FUNCTIONS = "abs order sqrt exp expm1 sigmoid tanh log log1p erf sin cos".split()  # in math.h
_COMPARISONS = {
    "lt": "({} < {})",
    "le": "({} <= {})",
    "eq": "({} == {})",
    "min": "v::least({}, {})",
    "max": "v::most({}, {})",
}
_ARITHMETIC = {"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "neg": "(-{})"}
_ON_FLOATS = {
    **_COMPARISONS,
    **_ARITHMETIC,
    "div": "({} / {})",
    "rounded": "{}",
    **{name: f"v::{name}({{}})" for name in _MATH_FUNCTIONS},
}
_ON_INTEGERS = {
    **_COMPARISONS,
    **_ARITHMETIC,
    "and": "({} & {})",
    "or": "({} | {})",
    "xor": "({} ^ {})",
    "not": "(~{})",
}
_ON_BOOLS = {
    **dict.fromkeys(("and", "mul", "min"), "v::both({}, {})"),
    **dict.fromkeys(("or", "add", "max"), "v::either({}, {})"),
    "xor": "v::differ({}, {})",
    "eq": "(~v::differ({}, {}))",
    "not": "(~{})",
}

_MAX_SLOPE = 1 << 20  # `v::below` multiplies it by a lane's number, and must stay under 2^30.


def vector_template(op: str, dtype: DataType) -> str | None:
    """Return the format of an operation on vectors of a type, or None if it has no vector form."""
    if dtype.is_floating_point():
        return _ON_FLOATS.get(op)
    if dtype == BOOL:
        return _ON_BOOLS.get(op)
    if dtype.bitwidth < 32:  # Its lanes are wider than it is, so arithmetic would not wrap round.
        return _COMPARISONS.get(op)
    return _ON_INTEGERS.get(op)


def is_constant_shift(x: Expr) -> bool:
    """Return whether `x` shifts by a constant for which C++'s operator gives the right result."""
    if x.op not in ("shl", "shr") or x.dtype.bitwidth < 32:
        return False
    bits = x.args[1].number
    return bits is not None and 0 <= bits < x.dtype.bitwidth


class LaneTest(NamedTuple):
    """A condition that holds in lane `l` if `l * slope < limit`."""

    slope: int
    limit: Int


def lane_test(x: Expr, along: sym.Symbol) -> LaneTest | None:
    """Return a comparison of indices as a test of a lane's number, or None if `x` is not one.

    For example, `2 * i < n` along `i` is `l * 2 < n - 2 * i`. That needs no vector of int64.
    """
    if x.op not in ("lt", "le"):
        return None
    a, b = (arg.symbolic for arg in x.args)
    if a is None or b is None:
        return None
    line = sym.linear(a - b, along)
    if line is None:
        return None
    slope = line[0]
    limit = b - a + 1 if x.op == "le" else b - a
    if isinstance(slope, int) and abs(slope) < _MAX_SLOPE and fits_int64(limit):
        return LaneTest(slope, limit)
    return None


def _to_lane(scalar: str, dtype: DataType) -> str:
    """Return C++ that converts a scalar to the form that it has in a lane."""
    if dtype == BOOL:
        return f"-i32({scalar})"
    return f"float({scalar})" if dtype in HALVES else scalar


class VectorWriter:
    """Writes expressions and stores for so many `lanes` of consecutive values of a symbol.

    Where a method takes a `mask`, that is the C++ for the lanes that may touch memory.
    """

    def __init__(
        self,
        along: sym.Symbol,
        lanes: int,
        remaining: str | None,
        scalar_load: Callable[[Expr], str],
        registers: Mapping[Buffer, str],
    ) -> None:
        """`remaining` is C++ for the elements left on the axis, or None if all vectors are full.

        `registers` names the variables of the buffers that are not in memory.
        """
        self.lanes = lanes
        self.remaining = remaining
        self._along = along
        self._scalar_load = scalar_load
        self._registers = registers

    def vector_type(self, dtype: DataType) -> str:
        """Return the C++ type of a vector of `dtype`. Narrow types have lanes of 32 bits."""
        if dtype.bitwidth < 32:
            dtype = FLOAT if dtype in HALVES else DataType.INT32
        return f"vec<{TYPES[dtype]}, {self.lanes}>"

    @property
    def tail_mask(self) -> str | None:
        """The mask of the lanes before the axis's end, or None if all vectors are full."""
        return f"v::below<{self.lanes}>({self.remaining})" if self.remaining else None

    def splat(self, x: Expr) -> str:
        """Return a vector that has the scalar `x` in every lane."""
        lane = strip_parens(_to_lane(self._scalar(x), x.dtype))
        return f"v::splat<{self.vector_type(x.dtype)}>({lane})"

    def vector(self, x: Expr, mask: str | None = None) -> str:
        """Return the vector of `x`."""
        if x.buffer is not None and x.buffer in self._registers:
            return self._registers[x.buffer]
        if self._along not in x.symbols:
            if mask and any(x.loads()):
                return self._if_any_lane(mask, self.splat(x), x.dtype)
            return self.splat(x)
        if x.buffer is not None:
            return self._load(x, mask)
        if x.symbolic is not None:
            return self._index(x.symbolic, INT64, mask)
        if test := lane_test(x, self._along):
            return f"v::below<{self.lanes}>({strip_parens(integer(test.limit))}, {test.slope})"
        if x.op in ("where", "guard"):
            return self._select(x, mask)
        if x.op == "cast":
            return self._cast(x, mask)
        args = [self.vector(arg, mask) for arg in x.args]
        if is_constant_shift(x):
            return f"({args[0]} {'<<' if x.op == 'shl' else '>>'} {x.args[1].number})"
        return self.operation(x.op, x.args[0].dtype, x.dtype, *args)

    def operation(self, op: str, operand_type: DataType, result_type: DataType, *args: str) -> str:
        """Return an operation on the vectors `args`."""
        if template := vector_template(op, operand_type):
            return template.format(*args)
        return self._map_lanes(
            lambda *names: cxx.operation(op, operand_type, *names), operand_type, result_type, *args
        )

    def store(self, place: Expr, vector: str, predicate: Expr) -> str:
        """Return a statement that stores a vector, in the lanes where the `predicate` holds."""
        target = self._scalar_load(place)
        if stride(place, self._along) == 1 and self._along not in predicate.symbols:
            count = f", {self.remaining}" if self.remaining else ""
            store = f"v::store(&{target}, {vector}{count});"
            if predicate == TRUE:
                return store
            return f"if ({strip_parens(self._scalar(predicate))}) {store}"
        put = self._lane_lambda(f"if (wanted[l]) {target} = {TYPES[place.dtype]}(made[l]);")
        end = f"least<i64>({self.remaining}, {self.lanes})" if self.remaining else self.lanes
        return (
            f"{{ const auto made = {vector}; const auto wanted = {self.vector(predicate)}; "
            f"const auto put = {put}; for (int l = 0; l < {end}; ++l) put(l); }}"
        )

    def _scalar(self, x: Expr) -> str:
        return cxx.expression(x, self._scalar_load)

    def _if_any_lane(self, mask: str, vector: str, dtype: DataType) -> str:
        """Return C++ that evaluates `vector` only if some lane is on, and otherwise gives zeros."""
        return f"(v::any({mask}) ? {vector} : {self.vector_type(dtype)}{{}})"

    def _lane_lambda(self, body: str) -> str:
        """Return a function of a lane's number, inside which the symbol has that lane's value."""
        head = f"[&, base = {self._along}](int l) LAMBDA"
        return f"{head} {{ const i64 {self._along} = base + l; {body} }}"

    def _map_lanes(
        self, scalar: Callable[..., str], operand_type: DataType, result_type: DataType, *args: str
    ) -> str:
        """Return C++ that applies an operation to each lane. `scalar` writes it, given names."""
        names = [f"x{k}" for k in range(len(args))]
        formal_type = TYPES[FLOAT if operand_type in HALVES else operand_type]
        formals = ", ".join(f"{formal_type} {name}" for name in names)
        function = f"[]({formals}) LAMBDA {{ return {_to_lane(scalar(*names), result_type)}; }}"
        return f"v::each<{self.vector_type(result_type)}>({function}, {', '.join(args)})"

    def _gather(self, scalar: str, dtype: DataType, mask: str | None) -> str:
        """Return C++ that evaluates scalar code only in the lanes that exist and are on."""
        lane = self._lane_lambda(f"return {_to_lane(scalar, dtype)};")
        if mask:
            return f"v::gather_where<{self.vector_type(dtype)}>({mask}, {lane})"
        return f"v::gather<{self.vector_type(dtype)}>({self.remaining or self.lanes}, {lane})"

    def _index(self, index: Int, dtype: DataType, mask: str | None) -> str:
        """Return the vector of a formula in sizes and counters."""
        line = sym.linear(index, self._along)
        if line is None:  # A divisor that is proved positive may be 0 in a lane past the end.
            return self._gather(integer(index), dtype, mask)
        slope = f"{TYPES[dtype]}({integer(line[0])})"
        first_lane = f"{TYPES[dtype]}({integer(index)})"
        return f"(v::iota<{self.vector_type(dtype)}>() * {slope} + {first_lane})"

    def _load(self, x: Expr, mask: str | None) -> str:
        """Return a vector load. Every address of one is written here, under the lanes' mask."""
        element, vector_type = self._scalar_load(x), self.vector_type(x.dtype)
        if stride(x, self._along) != 1:
            return self._gather(element, x.dtype, mask)
        if not mask:
            count = f", {self.remaining}" if self.remaining else ""
            return f"v::load<{vector_type}>(&{element}{count})"
        load = f"v::load_where<{vector_type}>(&{element}, {mask})"
        if any(index.symbolic is None for index in x.args):
            # The address reads an index from memory, which the same guard protects.
            return self._if_any_lane(mask, load, x.dtype)
        return load

    def _select(self, x: Expr, mask: str | None) -> str:
        """Return a `where` or a `guard`. Each side of a guard loads only in its own lanes."""
        condition, if_true, if_false = x.args

        def side(y: Expr, side_mask: str | None) -> str:
            text = self.vector(y, side_mask)
            if x.dtype == BOOL:  # Comparisons give lanes of 32 or of 64 bits.
                return f"v::convert<{self.vector_type(BOOL)}>({text})"
            return text

        is_uniform = self._along not in condition.symbols
        if is_uniform and not (mask and any(condition.loads())):
            return f"({self._scalar(condition)} ? {side(if_true, mask)} : {side(if_false, mask)})"
        test = self.vector(condition, mask)
        if x.op == "where":
            return f"v::choose({test}, {side(if_true, mask)}, {side(if_false, mask)})"

        name = f"m{x.weight}"  # A guard is heavier than any inside it, so no name hides another.
        true_mask, false_mask = name, f"~{name}"
        if enclosing := mask or self.tail_mask:
            true_mask = f"v::both({true_mask}, {enclosing})"
            false_mask = f"v::both({false_mask}, {enclosing})"
        choice = f"v::choose({name}, {side(if_true, true_mask)}, {side(if_false, false_mask)})"
        return f"[&](auto {name}) LAMBDA {{ return {choice}; }}({test})"

    def _cast(self, x: Expr, mask: str | None) -> str:
        (source,) = x.args
        old, new = source.dtype, x.dtype
        if source.symbolic is not None and new == DataType.INT32:
            return self._index(source.symbolic, new, mask)
        text = self.vector(source, mask)
        if new == BOOL:
            return f"({text} != 0)"
        if old == BOOL:
            text = f"(-{text})"  # True is -1 in a lane.
        elif new in HALVES and old != FLOAT:  # Going through float32 would round twice.
            return self._map_lanes(lambda name: f"{TYPES[new]}(double({name}))", old, new, text)
        elif old in (FLOAT, DOUBLE) and new in (DataType.UINT32, DataType.UINT64):
            # A value that is out of range must convert as it does in scalar code.
            return self._map_lanes(lambda name: f"{TYPES[new]}({name})", old, new, text)
        text = f"v::convert<{self.vector_type(new)}>({text})"
        return f"v::rounded<{TYPES[new]}>({text})" if new.bitwidth < 32 else text
