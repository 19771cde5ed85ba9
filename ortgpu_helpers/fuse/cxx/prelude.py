"""Gives the types and helper functions with which every back end begins a kernel's source."""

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
    """Return whether any node of these expressions is a 16-bit float."""
    return any(x.dtype in HALVES or _has_halves(x.args) for x in expressions)


def prelude(block: Block, platform: str) -> list[str]:
    """Return the pieces of text that must precede the code of a block.

    `platform` is the back end's own piece. It defines the macro `FUNCTION`, which precedes each
    helper, and those of CUDA's built-in functions that its compiler lacks.
    """
    fields = " ".join(f"{STATUS[name].kind}64 {name};" for name in STATUS.names or ())
    pieces = [_INTEGERS, f"struct Status {{ {fields} }};", platform, header("scalar.cuh")]
    if any(_has_halves(statement.expressions) for statement in program.walk(block)):
        pieces.append(header("half.cuh"))
    return pieces
