"""Checks that a program is well formed. A failure is a bug of ours, never the model's fault."""

from collections.abc import Set

from ... import symbolic as sym
from . import program
from .expr import BOOL, HALVES, INT64, Buffer, Expr
from .program import Assign, Block, If, Program, Statement
from .shapes import SEED

_TESTS = ("lt", "le", "eq", "isnan", "isinf")
_CHOICES = ("where", "guard")


class MalformedProgramError(AssertionError):
    pass


def verify(whole: Program) -> Program:
    """Types agree, indices fit their buffers, symbols are bound, and locals are written first."""
    sizes = {s for buffer in whole.inputs for size in buffer.shape for s in sym.symbols(size)}
    _block(
        whole.block, {*sizes, *(g.symbol for g in whole.loop.growing), *sym.symbols(SEED)}, set()
    )
    return whole


def _block(block: Block, bound: Set[sym.Symbol], written: set[Buffer]) -> None:
    for statement in block:
        inner = set(bound)
        if isinstance(statement, Assign):
            inner.update(axis.symbol for axis in statement.axes + statement.reduce_axes)
        if problem := _problem(statement, inner, written):
            raise MalformedProgramError(f"{problem}, in: {next(program.lines((statement,)))}")
        if isinstance(statement, Assign):
            written.add(statement.target)
        elif isinstance(statement, If):
            _block(statement.then + statement.otherwise, bound, written)
        else:
            _block(statement.body, {*bound, statement.counter.symbol}, written)


def _problem(statement: Statement, bound: Set[sym.Symbol], written: Set[Buffer]) -> str:
    expressions = list(statement.expressions)
    if isinstance(statement, Assign):
        target, reduced = statement.target, {axis.symbol for axis in statement.reduce_axes}
        expressions.append(place := target[statement.at])
        if target.kind in ("input", "table"):
            return f"{target.name} is read-only"
        if statement.value.dtype != statement.stored_from:
            return f"{target.name} is given a {statement.value.dtype}"
        if statement.reduce_op and reduced & (place.symbols | statement.predicate.symbols):
            return "where the result goes depends on a reduced axis"
    if expressions[-1 - isinstance(statement, Assign)].dtype != BOOL:
        return "its condition is not a truth value"
    for buffer, _ in program.loads(statement):
        empty = buffer.size == 0
        if buffer.kind in ("output", "fault") or (
            buffer.kind == "local" and buffer not in written and not empty
        ):
            return f"{buffer.name} is read, but holds nothing"
    for x in expressions:
        if problem := _mismatch(x):
            return problem
        if free := x.symbols - bound:
            return f"{', '.join(sorted(map(str, free)))} is not bound"
    return ""


def _mismatch(x: Expr) -> str:
    kinds = [arg.dtype for arg in x.args]
    if x.buffer is not None:
        fits = kinds == [INT64] * len(x.buffer.shape) and x.dtype == x.buffer.dtype
    elif x.op in _CHOICES:
        fits = kinds == [BOOL, x.dtype, x.dtype]
    else:
        alike = len({*kinds}) == 1 and kinds[0] not in HALVES
        fits = (
            not kinds
            or x.op in ("cast", "order")
            or (alike and x.dtype == (BOOL if x.op in _TESTS else kinds[0]))
        )
    return next(filter(None, map(_mismatch, x.args)), "") if fits else f"{x} is ill-typed"
