"""Expressions as C++ on the vectors of `vector.h`, and what they cost."""

from collections.abc import Callable, Iterable, Mapping

from onnx_ir import DataType

from ... import symbolic as sym
from ...magnitude import fits_int64
from ...symbolic import Int
from .. import cxx
from ..cxx import TYPES, integer, strip_parens
from ..ir.expr import BOOL, DOUBLE, FLOAT, HALVES, INT64, Buffer, Expr
from ..ir.program import stride

# Half cycles, for the functions that have a vector form.
_FUNCTIONS = {
    **dict.fromkeys(("abs", "order"), 2),
    "sqrt": 30,
    "exp": 18,
    "expm1": 40,
    "sigmoid": 40,
    "tanh": 45,
    "log": 50,
    "log1p": 80,
    "erf": 50,
    "sin": 35,
    "cos": 35,
}
_ANY_TYPE = {"lt": "({} < {})", "le": "({} <= {})", "eq": "({} == {})"}
_ANY_TYPE |= {"min": "v::least({}, {})", "max": "v::most({}, {})"}
_ARITHMETIC = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "neg": "(-{})",
    **_ANY_TYPE,
}
_ON_FLOATS = {
    **_ARITHMETIC,
    "div": "({} / {})",
    "rounded": "{}",
    **{name: f"v::{name}({{}})" for name in _FUNCTIONS},
}
_ON_INTEGERS = {**_ARITHMETIC, "and": "({} & {})", "or": "({} | {})", "xor": "({} ^ {})"}
_ON_INTEGERS |= {"not": "(~{})"}
_ON_TRUTHS = {
    **dict.fromkeys(("and", "mul", "min"), "v::both({}, {})"),
    **dict.fromkeys(("or", "add", "max"), "v::either({}, {})"),
    "xor": "v::differ({}, {})",
    "eq": "(~v::differ({}, {}))",
    "not": "(~{})",
}
_LIBRARY = frozenset("pow ipow rem mod tan asin acos atan sinh cosh asinh acosh atanh".split())
_LANE_BY_LANE, _CALL = 6, 60  # half cycles a lane: for an instruction, and for the C library


def _template(op: str, dtype: DataType) -> str | None:
    if dtype.is_floating_point():
        return _ON_FLOATS.get(op)
    return (
        _ON_TRUTHS if dtype == BOOL else _ON_INTEGERS if dtype.bitwidth >= 32 else _ANY_TYPE
    ).get(op)


def _is_plain_shift(x: Expr) -> bool:
    by = x.args[1].number if x.op in ("shl", "shr") else None
    return by is not None and x.dtype.bitwidth >= 32 and 0 <= by < x.dtype.bitwidth


def lane_test(x: Expr, along: sym.Symbol) -> tuple[int, Int] | None:
    """For a comparison of indices: `slope` and `limit`, where it holds if `l * slope < limit`."""
    a, b = (*(arg.symbolic for arg in x.args), None, None)[:2]
    if x.op not in ("lt", "le") or a is None or b is None:
        return None
    slope, limit = (sym.linear(a - b, along) or (None,))[0], b - a + (x.op == "le")
    if isinstance(slope, int) and abs(slope) < 1 << 20 and fits_int64(limit):
        return slope, limit
    return None


def cost_of(expressions: Iterable[Expr], along: sym.Symbol | None, lanes: int) -> int:
    """Half cycles for one vector of each, or for one element where there is no `along`."""
    seen, total, waiting = set[Expr](), 0, list(expressions)
    while waiting:
        if (x := waiting.pop()) in seen or not (x.args or x.symbols):
            continue
        seen.add(x)
        usual = _FUNCTIONS.get(x.op, 20 if x.op == "div" else 1)
        known = x.op in ("load", "index", "cast", "where", "guard") or _template(
            x.op, x.args[0].dtype
        )
        slow = 0 if known or _is_plain_shift(x) else _CALL if x.op in _LIBRARY else _LANE_BY_LANE
        if along is None or along not in x.symbols:
            total += (max(usual * 2 // 3, 1) if slow < _CALL else slow) if along is None else 1
            waiting += x.args if along is None and x.op != "load" else ()
        elif x.op == "load":
            total += {1: 1, None: 4 * lanes}.get(stride(x, along), 3 * lanes)  # type: ignore[arg-type]
        else:
            total += slow * lanes or usual + 6 * (x.op == "guard" and along in x.args[0].symbols)
            waiting += () if lane_test(x, along) else x.args
    return total


class VectorWriter:
    """Writes expressions for `count` values of a symbol, of which the first `left` exist."""

    def __init__(
        self,
        along: sym.Symbol,
        count: int,
        left: str | None,
        load: Callable[[Expr], str],
        values: Mapping[Buffer, str],
    ) -> None:
        """`load` writes a scalar load. `values` names the buffers that are vectors in variables."""
        self.along, self.count, self.left, self._load, self._values = (
            along,
            count,
            left,
            load,
            values,
        )

    def kind(self, dtype: DataType) -> str:
        lane = FLOAT if dtype in HALVES else dtype if dtype.bitwidth >= 32 else DataType.INT32
        return f"vec<{TYPES[lane]}, {self.count}>"

    def scalar(self, x: Expr) -> str:
        return cxx.expression(x, self._load)

    def for_lane(self, body: str) -> str:
        """A function of a lane's number, inside which the symbol has that lane's value."""
        head = f"[&, base = {self.along}](int l) LAMBDA"
        return f"{head} {{ const i64 {self.along} = base + l; {body} }}"

    def _as_lane(self, text: str, dtype: DataType) -> str:
        return f"-i32({text})" if dtype == BOOL else f"float({text})" if dtype in HALVES else text

    def splat(self, x: Expr) -> str:
        lane = strip_parens(self._as_lane(self.scalar(x), x.dtype))
        return f"v::splat<{self.kind(x.dtype)}>({lane})"

    def vector(self, x: Expr, mask: str | None = None) -> str:
        """With a `mask`, only its lanes may touch memory."""
        if x.buffer in self._values:
            return self._values[x.buffer]  # type: ignore[index]
        if self.along not in x.symbols:
            if mask and any(x.loads()):
                return f"(v::any({mask}) ? {self.splat(x)} : {self.kind(x.dtype)}{{}})"
            return self.splat(x)
        if x.buffer is not None:
            return self._loaded(x, mask)
        if x.symbolic is not None:
            return self._counted(x.symbolic, INT64, mask)
        if test := lane_test(x, self.along):
            return f"v::below<{self.count}>({strip_parens(integer(test[1]))}, {test[0]})"
        if x.op in ("where", "guard"):
            return self._chosen(x, mask)
        if x.op == "cast":
            return self._cast(x, mask)
        args = [self.vector(arg, mask) for arg in x.args]
        if _is_plain_shift(x):
            return f"({args[0]} {'<<' if x.op == 'shl' else '>>'} {x.args[1].number})"
        return self.operation(x.op, x.args[0].dtype, x.dtype, *args)

    def operation(self, op: str, given: DataType, result: DataType, *args: str) -> str:
        if template := _template(op, given):
            return template.format(*args)
        return self._each(lambda *names: cxx.operation(op, given, *names), given, result, *args)

    def _each(
        self, scalar: Callable[..., str], given: DataType, result: DataType, *args: str
    ) -> str:
        names = [f"x{k}" for k in range(len(args))]
        formals = ", ".join(
            f"{TYPES[FLOAT if given in HALVES else given]} {name}" for name in names
        )
        function = f"[]({formals}) LAMBDA {{ return {self._as_lane(scalar(*names), result)}; }}"
        return f"v::each<{self.kind(result)}>({function}, {', '.join(args)})"

    def _lane_by_lane(self, text: str, dtype: DataType, mask: str | None) -> str:
        """Evaluate scalar code in each lane that exists and is on, and in no other."""
        lane, kind = self.for_lane(f"return {self._as_lane(text, dtype)};"), self.kind(dtype)
        if mask:
            return f"v::gather_where<{kind}>({mask}, {lane})"
        return f"v::gather<{kind}>({self.left or self.count}, {lane})"

    def _counted(self, index: Int, dtype: DataType, mask: str | None) -> str:
        kind, line = self.kind(dtype), sym.linear(index, self.along)
        if line is None:  # A divisor that is proved positive may be 0 in a lane past the end.
            return self._lane_by_lane(integer(index), dtype, mask)
        slope, first = (f"{TYPES[dtype]}({integer(x)})" for x in (line[0], index))
        return f"(v::iota<{kind}>() * {slope} + {first})"

    def _loaded(self, x: Expr, mask: str | None) -> str:
        """Write a vector load. Every address of one is written here, under the lanes' mask."""
        if stride(x, self.along) != 1:
            return self._lane_by_lane(self._load(x), x.dtype, mask)
        kind, address = self.kind(x.dtype), f"&{self._load(x)}"
        if not mask:
            return f"v::load<{kind}>({', '.join(filter(None, [address, self.left]))})"
        load = f"v::load_where<{kind}>({address}, {mask})"
        if any(i.symbolic is None for i in x.args):
            # The address reads an index from memory, which the same guard protects.
            return f"(v::any({mask}) ? {load} : {kind}{{}})"
        return load

    def _chosen(self, x: Expr, mask: str | None) -> str:
        condition, a, b = x.args

        def side(y: Expr, within: str | None) -> str:
            text = self.vector(y, within)  # Truths come in lanes of either width.
            return f"v::convert<{self.kind(BOOL)}>({text})" if x.dtype == BOOL else text

        if self.along not in condition.symbols and not (mask and any(condition.loads())):
            return f"({self.scalar(condition)} ? {side(a, mask)} : {side(b, mask)})"
        test = self.vector(condition, mask)
        if x.op == "where":
            return f"v::choose({test}, {side(a, mask)}, {side(b, mask)})"
        outer = mask or (self.left and f"v::below<{self.count}>({self.left})")
        name = f"m{x.weight}"
        sides = (
            side(y, f"v::both({m}, {outer})" if outer else m)
            for y, m in ((a, name), (b, f"~{name}"))
        )
        return (
            f"[&](auto {name}) LAMBDA {{ return v::choose({name}, {', '.join(sides)}); }}({test})"
        )

    def _cast(self, x: Expr, mask: str | None) -> str:
        (source,), to = x.args, x.dtype
        if source.symbolic is not None and to == DataType.INT32:
            return self._counted(source.symbolic, to, mask)
        text, given = self.vector(source, mask), source.dtype
        if to == BOOL:
            return f"({text} != 0)"
        if given == BOOL:
            text = f"(-{text})"
        elif to in HALVES and given != FLOAT:  # It must round only once.
            return self._each(lambda name: f"{TYPES[to]}(double({name}))", given, to, text)
        elif given in (FLOAT, DOUBLE) and to in (DataType.UINT32, DataType.UINT64):
            return self._each(lambda name: f"{TYPES[to]}({name})", given, to, text)
        text = f"v::convert<{self.kind(to)}>({text})"
        return f"v::rounded<{TYPES[to]}>({text})" if to.bitwidth < 32 else text

    def store(self, place: Expr, vector: str, predicate: Expr) -> str:
        """A statement."""
        if stride(place, self.along) == 1 and self.along not in predicate.symbols:
            arguments = ", ".join(filter(None, [f"&{self._load(place)}", vector, self.left]))
            test = f"if ({strip_parens(self.scalar(predicate))}) " * (
                predicate.number is None or not predicate.number
            )
            return f"{test}v::store({arguments});"
        put = self.for_lane(f"if (wanted[l]) {self._load(place)} = {TYPES[place.dtype]}(made[l]);")
        most = f"least<i64>({self.left}, {self.count})" if self.left else self.count
        return (
            f"{{ const auto made = {vector}; const auto wanted = {self.vector(predicate)}; "
            f"const auto put = {put}; for (int l = 0; l < {most}; ++l) put(l); }}"
        )
