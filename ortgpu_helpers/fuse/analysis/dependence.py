"""Tells what each statement reads and writes, and so which statements may be reordered or moved."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from ... import symbolic as sym
from ..ir import program
from ..ir.expr import BOOL, TRUE, Buffer, Expr, Index
from ..ir.program import Assign, Block, Loop, Program, Statement
from ..ir.shapes import follows_step

FAULT_ORDER = Buffer("faults", "local", BOOL, ())
"""An imaginary buffer that every report of a fault writes.

This keeps those reports in their order, so that the first one is the cause and not an effect.
"""


class Access(NamedTuple):
    """A load from `buffer[at]`, or a store to it."""

    buffer: Buffer
    at: Index
    writes: bool


def accesses(statement: Statement) -> Iterator[Access]:
    """Yield each distinct load of the statement itself, and then its store."""
    for buffer, at in dict.fromkeys(program.loads(statement)):
        yield Access(buffer, at, False)
    if isinstance(statement, Assign):
        yield Access(statement.target, statement.at, True)


def local_accesses(statement: Statement) -> Iterator[Access]:
    """Yield the accesses to local buffers, through which alone values pass between statements."""
    return (access for access in accesses(statement) if access.buffer.kind == "local")


def fault_accesses(assign: Assign) -> Iterator[Access]:
    """Yield a store to `FAULT_ORDER` if the statement reports a fault."""
    if assign.target.kind == "fault":
        yield Access(FAULT_ORDER, (), True)


def conflicts(earlier: Iterable[Assign], later: Assign) -> list[tuple[Access, Access]]:
    """Return each pair of accesses that must keep its order, the earlier access first."""
    before = [x for assign in earlier for x in (*accesses(assign), *fault_accesses(assign))]
    return [
        (first, second)
        for second in (*accesses(later), *fault_accesses(later))
        for first in before
        if first.buffer is second.buffer and (first.writes or second.writes)
    ]


def defined_once(block: Block) -> set[Buffer]:
    """Return the local buffers that exactly one assignment writes, in all their elements."""
    count = Counter(program.writes(block))
    return {
        assign.target
        for assign in program.assignments(block)
        if assign.target.kind == "local" and count[assign.target] == 1
        if assign.at == program.indices(assign.axes) and assign.predicate == TRUE
    }


def split_invariant(
    block: Block, movable: Set[Buffer], changing: Iterable[Buffer], varying: Set[sym.Symbol]
) -> tuple[Block, Block]:
    """Return the assignments that could run before the block, and then the other statements.

    Such an assignment writes a `movable` buffer, and uses no `varying` symbol. It reads no
    `changing` buffer, and none that one of the other statements writes.
    """
    unavailable = {*changing, *program.writes(block)}
    invariant: list[Statement] = []
    rest: list[Statement] = []
    for statement in block:
        if (
            isinstance(statement, Assign)
            and statement.target in movable
            and unavailable.isdisjoint(program.reads([statement]))
            and varying.isdisjoint(program.symbols([statement]))
        ):
            unavailable.remove(statement.target)
            invariant.append(statement)
        else:
            rest.append(statement)
    return tuple(invariant), tuple(rest)


def batchable(loop: Loop, movable: Set[Buffer], changing: Iterable[Buffer]) -> Block:
    """Return the statements of a step that can be done for many steps at once, before them.

    They read no state and no `changing` buffer, write `movable` ones, and have the same shape in
    every step. Their values may use the counter.
    """
    fixed_shape = {a.target for a in program.assignments(loop.body) if not follows_step(a)}
    growing = {size.symbol for size in loop.growing}
    return split_invariant(loop.body, movable & fixed_shape, changing, growing)[0]


class Invariance:
    """Tells which expressions have the same value in every step of a program's loop."""

    def __init__(self, loop_program: Program) -> None:
        self.changing = {*program.writes(loop_program.loop.body), *loop_program.states}
        """The buffers whose contents may differ from step to step."""
        self.varying = _counters((loop_program.loop,))
        """The counters and growing sizes of the loop, and of the loops inside it."""
        self.counters = _counters(loop_program.block)
        """The same, with those of any loops before and after it."""

    def is_invariant(self, x: Expr) -> bool:
        read = (buffer for buffer, _ in x.loads())
        return self.varying.isdisjoint(x.symbols) and self.changing.isdisjoint(read)


def _counters(block: Block) -> set[sym.Symbol]:
    loops = (statement for statement in program.walk(block) if isinstance(statement, Loop))
    return {symbol for loop in loops for symbol in loop.varying}
