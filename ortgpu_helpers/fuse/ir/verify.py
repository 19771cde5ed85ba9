"""Checks that a program is well formed. A failure is a bug of ours, never the model's fault.

A program is checked once, when it is lowered. With `ORTGPU_HELPERS_VERIFY=1`, as in the tests and
the fuzzer, it is checked again after each pass of each back end. The rules are:

- Types agree, and no buffer is read before something has written it.
- A symbol that carries a bound, which is any axis or counter, appears only where it takes its
  values. That holds for index spaces and layouts as for expressions. Outside that place the symbol
  has no value, and whatever was proved from its bound is false.
- A load or a store that could stray stands under a guard that tests it. This rule is slow to
  prove, so it is checked only with that variable set.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Set
from typing import ParamSpec, TypeVar

from ... import symbolic as sym
from . import program
from .expr import BOOL, FALSE, HALVES, INT64, PREDICATE_OPS, Buffer, Expr, Index, flatten
from .program import Assign, Axes, Block, If, Program, Statement, all_axes
from .shapes import varies

_CHOICES = ("where", "guard")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class MalformedProgramError(AssertionError):
    """A program breaks one of the rules of the intermediate form."""


def after_every_pass() -> bool:
    """Return whether to check each pass's result, which about doubles the time to compile."""
    return os.environ.get("ORTGPU_HELPERS_VERIFY") == "1"


def checked(transform: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Mark a pass, so that the program or programs that it returns can be verified."""

    @functools.wraps(transform)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        result = transform(*args, **kwargs)
        if after_every_pass():
            try:
                for item in result if isinstance(result, tuple) else (result,):
                    if isinstance(item, Program):
                        verify(item)
            except MalformedProgramError as error:
                raise MalformedProgramError(f"after {transform.__name__}: {error}") from None
        return result

    return run


def verify(loop_program: Program) -> Program:
    """Return the program, or raise `MalformedProgramError` for the first rule that it breaks."""
    for row in loop_program.rows:
        if not sym.symbols(row.extent).isdisjoint(loop_program.loop.varying):
            raise MalformedProgramError(f"the number of rows, {row.extent}, follows the step")
    growing = {size.symbol for size in loop_program.loop.growing}
    _verify_block(loop_program.block, {*growing, *(row.symbol for row in loop_program.rows)}, set())
    _verify_lifetimes(loop_program, growing)
    return loop_program


def verify_fragment(block: Block, in_scope: Iterable[sym.Symbol]) -> None:
    """Check statements that a back end has cut out of a program, and that read its buffers."""
    if after_every_pass():
        _verify_block(block, set(in_scope), set(program.reads(block)))


def _verify_lifetimes(loop_program: Program, growing: Set[sym.Symbol]) -> None:
    """Check that no buffer whose shape has a growing size is also used outside the loop."""
    outside = set(program.buffers(loop_program.before + loop_program.after))
    for buffer in program.buffers(loop_program.loop.body):
        changes = any(sym.symbols(size) & growing for size in buffer.shape)
        if changes and buffer in outside:
            raise MalformedProgramError(f"{buffer.name} changes its layout, but outlives a step")


def _verify_block(block: Block, in_scope: Set[sym.Symbol], written: set[Buffer]) -> None:
    """Check each statement in order, and add the buffers that it writes to `written`."""
    never_runs = any(s.below is not None and sym.le(s.below, 0) for s in in_scope)
    checks_accesses = after_every_pass() and not never_runs
    for statement in block:
        problem = (
            _type_problem(statement)
            or _scope_problem(statement, in_scope)
            or _unwritten_read(statement, written)
            or (next(_stray_accesses(statement), "") if checks_accesses else "")
        )
        if problem:
            raise MalformedProgramError(f"{problem}, in: {next(program.lines((statement,)))}")
        if isinstance(statement, Assign):
            written.add(statement.target)
        elif isinstance(statement, If):
            _verify_block(statement.then + statement.otherwise, in_scope, written)
        else:
            _verify_block(statement.body, {*in_scope, statement.counter.symbol}, written)


def _type_problem(statement: Statement) -> str:
    """Return what is wrong with the statement's types or its target, or "" if nothing is."""
    expressions = list(statement.expressions)
    if expressions[-1].dtype != BOOL:
        return "its condition is not a truth value"
    if isinstance(statement, Assign):
        target = statement.target
        place = target[statement.at]
        expressions.append(place)
        reduced = {axis.symbol for axis in statement.reduce_axes}
        if target.kind in ("input", "table"):
            return f"{target.name} is read-only"
        if statement.value.dtype != statement.stored_from:
            return f"{target.name} is given a {statement.value.dtype}"
        if statement.reduce_op and reduced & (place.symbols | statement.predicate.symbols):
            return "where the result goes depends on a reduced axis"
    nodes = (node for x in expressions for node in x.nodes())
    return next((f"{node} is ill-typed" for node in nodes if not _is_well_typed(node)), "")


def _is_well_typed(x: Expr) -> bool:
    """Return whether one node's type agrees with those of its arguments."""
    types = [arg.dtype for arg in x.args]
    if x.buffer is not None:
        return types == [INT64] * len(x.buffer.shape) and x.dtype == x.buffer.dtype
    if x.op in _CHOICES:
        return types == [BOOL, x.dtype, x.dtype]
    if not types or x.op in ("cast", "order", "rounded"):
        return True
    alike = len(set(types)) == 1 and types[0] not in HALVES
    return alike and x.dtype == (BOOL if x.op in PREDICATE_OPS else types[0])


def _scope_problem(statement: Statement, in_scope: Set[sym.Symbol]) -> str:
    """Return which symbol the statement uses outside its scope, or "" if it uses none so.

    A statement's own axes are in scope in its expressions, but not in any extent or shape.
    """
    sizes = [size for buffer, _ in program.loads(statement) for size in buffer.shape]
    used = {symbol for x in statement.expressions for symbol in x.symbols}
    if isinstance(statement, Assign):
        sizes += statement.target.shape
    elif not isinstance(statement, If):
        sizes.append(statement.counter.extent)
    for axis in all_axes(statement):
        bound = axis.symbol.below
        if bound is not None and not sym.le(axis.extent, bound):
            return f"{axis.symbol} is taken to be below {bound}, but runs to {axis.extent}"
        sizes.append(axis.extent)
        used.discard(axis.symbol)
    used.update(*map(sym.symbols, sizes))
    free = sorted(symbol.name for symbol in used - in_scope if symbol.below is not None)
    return f"{', '.join(free)} is not bound" if free else ""


def _unwritten_read(statement: Statement, written: Set[Buffer]) -> str:
    """Return which buffer the statement reads although it has no contents, or "" if none."""
    for buffer, _ in program.loads(statement):
        unwritten = buffer.kind == "local" and buffer not in written and buffer.size != 0
        if unwritten or buffer.kind in ("output", "fault"):
            return f"{buffer.name} is read, but holds nothing"
    return ""


def _stray_accesses(statement: Statement) -> Iterator[str]:
    """Yield a message for each load or store of the statement that can leave its buffer."""
    axes = all_axes(statement)

    def visit(x: Expr, guards: tuple[Expr, ...]) -> Iterator[str]:
        if x.buffer is not None and _may_stray(x.buffer, x.args, guards, axes):
            yield f"{x} can be out of range, and no guard tests it"
        for position, arg in enumerate(x.args):
            if arg.args:
                is_guarded = x.op == "guard" and position > 0
                yield from visit(arg, (*guards, x.args[0]) if is_guarded else guards)

    if isinstance(statement, Assign):
        if statement.predicate != FALSE:
            yield from visit(statement.target[statement.at], (statement.predicate,))
        expressions: tuple[Expr, ...] = (statement.value, statement.predicate)
    else:
        expressions = statement.expressions
    for x in expressions:
        yield from visit(x, ())


def _may_stray(buffer: Buffer, at: Index, guards: tuple[Expr, ...], axes: Axes) -> bool:
    """Return whether an access is shown to be unsafe. One that is merely hard to prove passes.

    An index from the data is unsafe unless a guard reads that data too. An unguarded formula is
    unsafe if it is out of range when all axes have their first values, or all their last.
    """
    guards = tuple(guard for guard in guards if guard.number is None)
    offset = flatten(at, buffer.shape)
    if offset.symbolic is None:
        tested = {read for guard in guards for read, _ in guard.loads()}
        return not tested.issuperset(_unbounded_sources(offset))
    if guards:
        return False
    corners = (
        sym.substitute(offset.symbolic, {axis.symbol: end * (axis.extent - 1) for axis in axes})
        for end in (0, 1)
    )
    # Before the loop, a growing size has its first value, which its symbol does not know.
    is_unsure = any(sym.le(axis.extent, 0) or varies(axis.extent) for axis in axes)
    return not is_unsure and any(
        sym.lt(corner, 0) or sym.le(buffer.size, corner) for corner in corners
    )


def _unbounded_sources(i: Expr) -> Iterator[Buffer]:
    """Yield the buffers of the model's data from which an index gets a value of any size."""
    if i.buffer is not None:
        if not i.buffer.holds_positions:
            yield i.buffer
    elif i.op not in ("min", "max", "mod", "rem") and i.dtype != BOOL:
        for arg in i.args:
            yield from _unbounded_sources(arg)
