"""What stands before every kernel, whatever the back end."""

from collections.abc import Iterable

from ..ir import program
from ..ir.expr import HALVES, Expr
from ..ir.program import Block
from ..kernel import STATUS
from . import header

_INTEGERS = """\
using i8 = signed char; using i16 = short; using i32 = int; using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned;
using u64 = unsigned long long;"""


def _has_halves(expressions: Iterable[Expr]) -> bool:
    return any(x.dtype in HALVES or _has_halves(x.args) for x in expressions)


def prelude(block: Block, platform: str) -> list[str]:
    """`platform` defines FUNCTION, and whatever of CUDA's built-ins the compiler lacks."""
    fields = " ".join(f"{STATUS[name].kind}64 {name};" for name in STATUS.names or ())
    halves = any(_has_halves(statement.expressions) for statement in program.walk(block))
    return [
        _INTEGERS,
        f"struct Status {{ {fields} }};",
        platform,
        header("scalar.cuh"),
        *[header("half.cuh")] * halves,
    ]
