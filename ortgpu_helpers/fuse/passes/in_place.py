"""Updates a buffer in place, where lowering has updated a copy of it.

ONNX's values never change, so a node that writes at an index first copies its whole input:

    loop t:
      for i, j: a[i, j] = state[i, j]
      for j: a[t, j] = x[t, j]
      for i, j: state[i, j] = a[i, j]

Where the old contents are not needed afterwards, the two buffers become one, and the copies go:

    loop t:
      for j: state[t, j] = x[t, j]
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from ..analysis.liveness import Interference, copy_source, fills_target
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Block, Program, Statement
from ..ir.verify import checked

_ROUNDS = 2  # over all copies, as one may be worth merging only after its neighbour has been merged


class _Copy(NamedTuple):
    """The two buffers of an assignment that copies all of one into the other."""

    target: Buffer
    source: Buffer


@checked
def in_place(loop_program: Program, *, every_copy: bool = False) -> Program:
    """Return the program with the two sides of a copy merged, wherever that is safe and useful.

    It is useful if one side is written at an index. With `every_copy`, buffers that are only ever
    written whole are merged too, such as a state and its next value.
    """
    loop = loop_program.loop
    assigns = program.assignments(loop.body)
    mergeable = _mergeable(loop_program)
    copies = []
    for assign in assigns:
        source = copy_source(assign)
        if source is not None and {assign.target, source} <= mergeable:
            copies.append(_Copy(assign.target, source))
    worthwhile = {assign.target for assign in assigns if every_copy or not fills_target(assign)}
    if not any(worthwhile.intersection(copy) for copy in copies):
        return loop_program
    survivors = _merge(loop_program, copies, worthwhile)
    return replace(loop_program, loop=replace(loop, body=_renamed(loop.body, survivors)))


def _mergeable(loop_program: Program) -> set[Buffer]:
    """Return the states, and the buffers that are neither set before the loop nor read after it."""
    outside = {*program.writes(loop_program.before), *program.reads(loop_program.after)}
    temporaries = set(program.writes(loop_program.loop.body)) - outside
    return temporaries | set(loop_program.states)


def _merge(
    loop_program: Program, copies: list[_Copy], worthwhile: Set[Buffer]
) -> dict[Buffer, Buffer]:
    """Group the buffers that can be one, and map each to the member of its group that survives.

    A group has at least one `worthwhile` buffer, and at most one state.
    """
    states = set(loop_program.states)
    groups = {buffer: {buffer} for copy in copies for buffer in copy}
    interference = Interference((loop_program.loop,), groups, live_out=set(states))
    for _ in range(_ROUNDS):
        for target, source in [*copies, *reversed(copies)]:
            first, second = groups[target], groups[source]
            if first is second or interference.between(first, second):
                continue
            union = first | second
            if union & worthwhile and len(union & states) <= 1:
                groups.update(dict.fromkeys(union, union))

    def preference(buffer: Buffer) -> tuple[bool, int, str]:
        """Sort a state first, as it must survive. Names only make the choice repeatable."""
        return buffer not in states, len(buffer.name), buffer.name

    return {buffer: min(group, key=preference) for buffer, group in groups.items()}


def _renamed(block: Block, survivors: dict[Buffer, Buffer]) -> Block:
    """Return the block with each buffer replaced by its survivor, and no copy onto itself."""

    def load(x: Expr) -> Expr:
        return survivors[x.buffer][x.args] if x.buffer in survivors else x

    result: list[Statement] = []
    for old in block:
        new = program.map_expressions(old, lambda x: expr.transform(x, load))
        if isinstance(new, Assign):
            new = replace(new, target=survivors.get(new.target, new.target))
            if copy_source(new) is new.target:
                continue
        result.append(program.with_blocks(new, lambda inner: _renamed(inner, survivors)))
    return tuple(result)
