"""Expressions as C++. Only numbers and names of our own making ever reach the text."""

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

_COMMON = {
    "lt": "({} < {})",
    "le": "({} <= {})",
    "eq": "({} == {})",
    "min": "least({}, {})",
    "max": "most({}, {})",
}
_ON_FLOATS = {
    **_COMMON,
    **{
        op: f"({{}} {sign} {{}})"
        for op, sign in zip(("add", "sub", "mul", "div"), "+-*/", strict=True)
    },
    "neg": "(-({}))",
    "rounded": "{}",
    "abs": "fabs({})",
    "rem": "fmod({}, {})",
    "mod": "floor_modulo({}, {})",
    "pow": "pow({}, {})",
}
_ON_INTEGERS = {
    **_COMMON,
    **{op: f"{op}({{}}, {{}})" for op in ("add", "sub", "mul")},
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
    return files(package).joinpath(name).read_text(encoding="utf-8")


def operation(op: str, dtype: DataType, *args: str) -> str:
    """`op` on arguments of type `dtype`. One that is not listed is a function of that name."""
    table = _ON_TRUTHS if dtype == BOOL else _ON_INTEGERS if dtype.is_integer() else _ON_FLOATS
    return table.get(op, f"{op}({{}})").format(*args, type=TYPES[dtype])


def literal(number: Number, dtype: DataType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype in HALVES:
        return f"{TYPES[dtype]}({literal(number, FLOAT)})"
    if dtype.is_integer():
        if dtype != INT64:
            return f"{TYPES[dtype]}({number}{'ULL' * (number >= 2**63)})"
        number = (int(number) + 2**63) % 2**64 - 2**63
        return f"{number}LL" if number > -(2**63) else f"({number + 1}LL - 1)"
    if not math.isfinite(number):
        name = "not_a_number" if math.isnan(number) else "infinite"
        return f"{TYPES[dtype]}({'-' * (number < 0)}{name}())"
    return str(np.array(number, dtype.numpy())[()]) + "f" * (dtype == FLOAT)


def table(buffer: Buffer, qualifiers: str, name: str) -> str:
    """Return the definition of an array called `name` that holds a table's numbers.

    The array has their bits, as no constant expression gives a NaN or a 16-bit float.
    """
    nbytes = int(buffer.dtype.itemsize)
    words = np.array(buffer.table, buffer.dtype.numpy()).view(f"u{nbytes}")
    listed = ", ".join(f"{word:#x}" for word in words)
    return f"{qualifiers} u{8 * nbytes} {name}[] = {{{listed}}};"


def integer(x: Int) -> str:
    """A size or an index. Every symbol in it is an `i64`."""
    if isinstance(x, int):
        return str(x) if abs(x) < 2**31 else literal(x, INT64)
    text = ""
    for atoms, scale in x.terms:
        number = [integer(abs(scale))] if abs(scale) != 1 or not atoms else []
        text += (" - " if scale < 0 else " + ") + " * ".join([*number, *map(_atom, atoms)])
    text = text[3:] if text[1] == "+" else f"-{text[3:]}"
    return text if sym.as_atom(x) is not None else f"({text})"


def _wide(x: Int) -> str:
    return literal(x, INT64) if isinstance(x, int) else integer(x)


def _atom(atom: sym.Atom) -> str:
    if isinstance(atom, sym.Symbol):
        return atom.name
    a, b = _wide(atom.a), _wide(atom.b)
    if atom.op in ("floordiv", "mod") and sym.le(0, atom.a) and sym.le(1, atom.b):
        return f"i64(u64({a}) {'%' if atom.op == 'mod' else '/'} {integer(atom.b)})"
    if atom.op == "broadcast":
        return f"({a} == 1 ? {b} : {a})"
    name = {"floordiv": "floor_quotient", "mod": "modulo", "min": "least", "max": "most"}[atom.op]
    return f"{name}({strip_parens(a)}, {strip_parens(b)})"


def expression(x: Expr, load: Callable[[Expr], str]) -> str:
    if x.buffer is not None:
        return load(x)
    if x.symbolic is not None:
        return _wide(x.symbolic)
    if x.number is not None:
        return literal(x.number, x.dtype)
    args = [expression(arg, load) for arg in x.args]
    if x.op in ("where", "guard"):
        return "({} ? {} : {})".format(*args)
    if x.op != "cast":
        return operation(x.op, x.args[0].dtype, *args)
    text, source = strip_parens(args[0]), x.args[0].dtype
    if x.dtype in HALVES and not source.is_floating_point():
        text = f"double({text})"
    elif source.is_floating_point() and x.dtype.is_integer() and x.dtype.bitwidth < 32:
        text = f"i32({text})"
    return f"{TYPES[x.dtype]}({text})"


def strip_parens(text: str) -> str:
    """Without the brackets, if one pair encloses it all."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < at == len(text) - 1 else text
    return text
