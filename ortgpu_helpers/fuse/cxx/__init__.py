"""Takes the IR's expressions and size formulas, and gives them as C++ text for any back end.

    max(mul(x[i], 2.0), 0.0)    becomes    most((x[i] * 2.0f), 0.0f)

The back end says how to write each load. Functions such as `most` and `quotient` are defined in
`scalar.cuh`, and give the IR's results where C++'s own operators differ or are undefined.

Only numbers and names that the compiler made ever reach the text. No text of the user's does.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.resources import files

import numpy as np
from onnx_ir import DataType

from ... import symbolic as sym
from ...symbolic import Int
from ..ir.expr import BOOL, DOUBLE, FLOAT, HALVES, INT64, Buffer, Expr, Number

TYPES = {
    BOOL: "bool",
    FLOAT: "float",
    DOUBLE: "double",
    DataType.FLOAT16: "f16",
    DataType.BFLOAT16: "bf16",
    **{DataType[f"INT{bits}"]: f"i{bits}" for bits in (8, 16, 32, 64)},
    **{DataType[f"UINT{bits}"]: f"u{bits}" for bits in (8, 16, 32, 64)},
}

# How to write each operation, by the type of its arguments. `{type}` is the name of that type.
_COMMON = {
    "lt": "({} < {})",
    "le": "({} <= {})",
    "eq": "({} == {})",
    "min": "least({}, {})",
    "max": "most({}, {})",
}
_ON_FLOATS = {
    **_COMMON,
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    "neg": "(-({}))",
    "rounded": "{}",
    "abs": "fabs({})",
    "rem": "fmod({}, {})",
    "mod": "floor_modulo({}, {})",
    "pow": "pow({}, {})",
}
_ON_INTEGERS = {
    **_COMMON,
    "add": "add({}, {})",
    "sub": "sub({}, {})",
    "mul": "mul({}, {})",
    "abs": "magnitude({})",
    "div": "quotient({}, {})",
    "rem": "rest({}, {})",
    "mod": "modulo({}, {})",
    "ipow": "power({}, {})",
    "shl": "shift_left({}, {})",
    "shr": "shift_right({}, {})",
    "and": "{type}({} & {})",
    "or": "{type}({} | {})",
    "xor": "{type}({} ^ {})",
    "not": "{type}(~{})",
}
_ON_TRUTHS = {
    **_COMMON,
    **dict.fromkeys(("and", "mul"), "({} && {})"),
    **dict.fromkeys(("or", "add"), "({} || {})"),
    "xor": "({} != {})",
    "not": "!{}",
}


@cache
def header(name: str, package: str = __name__) -> str:
    """Return the text of a header that ships in one of our packages."""
    return files(package).joinpath(name).read_text(encoding="utf-8")


def operation(op: str, dtype: DataType, *args: str) -> str:
    """Return `op` on arguments of type `dtype`. An unlisted one calls the function of its name."""
    if dtype == BOOL:
        templates = _ON_TRUTHS
    elif dtype.is_integer():
        templates = _ON_INTEGERS
    else:
        templates = _ON_FLOATS
    return templates.get(op, f"{op}({{}})").format(*args, type=TYPES[dtype])


def literal(number: Number, dtype: DataType) -> str:
    """Return a constant of exactly this type and value."""
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype in HALVES:
        return f"{TYPES[dtype]}({literal(number, FLOAT)})"
    if dtype == INT64:
        number = (int(number) + 2**63) % 2**64 - 2**63
        # C++ has no literal for the lowest int64, as it negates a literal only after reading it.
        return f"{number}LL" if number > -(2**63) else f"({number + 1}LL - 1)"
    if dtype.is_integer():
        suffix = "ULL" if number >= 2**63 else ""
        return f"{TYPES[dtype]}({number}{suffix})"
    if not math.isfinite(number):
        sign = "-" if number < 0 else ""
        name = "not_a_number" if math.isnan(number) else "infinite"
        return f"{TYPES[dtype]}({sign}{name}())"
    digits = str(np.array(number, dtype.numpy())[()])
    return f"{digits}f" if dtype == FLOAT else digits


def table(buffer: Buffer, qualifiers: str, name: str) -> str:
    """Return the definition of an array called `name` that holds a table's numbers.

    The array has their bits, as no constant expression gives a NaN or a 16-bit float.
    """
    nbytes = int(buffer.dtype.itemsize)
    words = np.array(buffer.table, buffer.dtype.numpy()).view(f"u{nbytes}")
    listed = ", ".join(f"{word:#x}" for word in words)
    return f"{qualifiers} u{8 * nbytes} {name}[] = {{{listed}}};"


def integer(x: Int) -> str:
    """Return a size formula, in parentheses unless it is one atom. Each symbol is an `i64`."""
    if isinstance(x, int):
        return str(x) if abs(x) < 2**31 else literal(x, INT64)
    text = ""
    for atoms, coefficient in x.terms:
        factors = [_atom(atom) for atom in atoms]
        if abs(coefficient) != 1 or not atoms:
            factors.insert(0, integer(abs(coefficient)))
        if text:
            text += " - " if coefficient < 0 else " + "
        elif coefficient < 0:
            text = "-"
        text += " * ".join(factors)
    return text if sym.as_atom(x) is not None else f"({text})"


def _as_i64(x: Int) -> str:
    """Return a size formula whose C++ type is `i64` even if it is a small constant."""
    return literal(x, INT64) if isinstance(x, int) else integer(x)


def _atom(atom: sym.Atom) -> str:
    """Return one symbol or call of a size formula."""
    if isinstance(atom, sym.Symbol):
        return atom.name
    a, b = _as_i64(atom.a), _as_i64(atom.b)
    if atom.op in ("floordiv", "mod") and sym.le(0, atom.a) and sym.le(1, atom.b):
        # Unsigned division needs no correction for the signs, and so is cheaper.
        return f"i64(u64({a}) {'%' if atom.op == 'mod' else '/'} {integer(atom.b)})"
    if atom.op == "broadcast":
        return f"({a} == 1 ? {b} : {a})"
    name = {"floordiv": "floor_quotient", "mod": "modulo", "min": "least", "max": "most"}[atom.op]
    return f"{name}({strip_parens(a)}, {strip_parens(b)})"


def expression(x: Expr, load: Callable[[Expr], str]) -> str:
    """Return an expression as C++. `load` writes each load, as only the back end knows layouts."""
    if x.buffer is not None:
        return load(x)
    if x.symbolic is not None:
        return _as_i64(x.symbolic)
    if x.number is not None:
        return literal(x.number, x.dtype)
    args = [expression(arg, load) for arg in x.args]
    if x.op in ("where", "guard"):
        return "({} ? {} : {})".format(*args)
    if x.op == "cast":
        return _cast(strip_parens(args[0]), x.args[0].dtype, x.dtype)
    return operation(x.op, x.args[0].dtype, *args)


def _cast(text: str, source: DataType, target: DataType) -> str:
    """Return a conversion between two types, by way of a third where C++ needs that."""
    if target in HALVES and not source.is_floating_point():
        text = f"double({text})"  # An integer would fit two constructors equally well.
    elif source.is_floating_point() and target.is_integer() and target.bitwidth < 32:
        text = f"i32({text})"  # So a value that is out of range wraps round on every device.
    return f"{TYPES[target]}({text})"


def strip_parens(text: str) -> str:
    """Return the text without its outer parentheses, if one pair encloses all of it."""
    depth = 0
    for position, character in enumerate(text):
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text
