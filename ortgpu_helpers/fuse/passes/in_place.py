"""A buffer that is written at an index is first copied, as ONNX's values never change.

Where the original is not needed afterwards, the two become one buffer, and the copy goes.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr, Index
from ..ir.program import Assign, Block, If, Loop, Program, Statement
from ..ir.verify import checked


def _fills(assign: Assign) -> bool:
    whole = program.extents(assign.axes) == assign.target.shape
    return whole and assign.at == program.indices(assign.axes) and assign.predicate == TRUE


def copied(assign: Assign) -> Buffer | None:
    """The local buffer of which it makes a plain copy."""
    source = assign.value.buffer
    if source is None or source.kind != "local" or assign.target.kind != "local":
        return None
    plain = _fills(assign) and not assign.reduce_op and assign.value.args == assign.at
    return source if plain and source.shape == assign.target.shape else None


def _in_step(assign: Assign, buffer: Buffer, at: Index) -> bool:
    """Whether each element is read only to make the one in the same place."""
    alike = at == assign.at and buffer.shape == assign.target.shape
    return alike and _fills(assign) and not assign.reduce_op


class _Liveness:
    """Two buffers clash if one is written while the other holds something else that is needed."""

    def __init__(self, watched: Iterable[Buffer]) -> None:
        self._watched = set(watched)
        self.clashes: dict[Buffer, set[Buffer]] = defaultdict(set)

    def _reads(self, statement: Statement) -> set[Buffer]:
        return self._watched.intersection(buffer for buffer, _ in program.loads(statement))

    def before(self, block: Block, live: set[Buffer]) -> set[Buffer]:
        """What is needed before a block, given what is needed after it."""
        for statement in reversed(block):
            read = self._reads(statement)
            if isinstance(statement, If):
                live = self.before(statement.then, live) | self.before(statement.otherwise, live)
            elif isinstance(statement, Loop):
                live = live | read
                while not (again := self.before(statement.body, live)) <= live:
                    live |= again
            elif (target := statement.target) in self._watched:
                moved = {
                    b
                    for b, at in program.loads(statement)
                    if b in read and not _in_step(statement, b, at)
                }
                self.clashes[target] |= (live | moved) - {copied(statement)}
                live = live - {target} if _fills(statement) else live | {target}
            live = live | read if read else live
        return live


@checked
def in_place(whole: Program, *, every_copy: bool = False) -> Program:
    """Only buffers of the loop's steps, and its states, are merged.

    With `every_copy`, also those that are written whole, such as a state and its next value.
    """
    body = whole.loop.body
    assigns = program.assignments(body)
    own = set(program.writes(body)) - set(program.writes(whole.before)) | set(whole.states)
    own -= set(program.reads(whole.after)) - set(whole.states)
    copies = [
        (a.target, source) for a in assigns if (source := copied(a)) and {a.target, source} <= own
    ]
    indexed = {assign.target for assign in assigns if every_copy or not _fills(assign)}
    if not any(indexed.intersection(pair) for pair in copies):
        return whole
    liveness = _Liveness(buffer for pair in copies for buffer in pair)
    liveness.before((whole.loop,), set(whole.states))
    groups = {buffer: {buffer} for pair in copies for buffer in pair}
    for _ in range(2):  # A copy may join only once its neighbour has.
        for to, source in [*copies, *reversed(copies)]:
            a, b = groups[to], groups[source]
            clash = any(liveness.clashes[x] & y for xs, y in ((a, b), (b, a)) for x in xs)
            both = a | b
            if a is not b and not clash and both & indexed and len(both & {*whole.states}) < 2:
                groups.update(dict.fromkeys(both, both))
    merged = {
        buffer: min(group, key=lambda b: (b not in whole.states, len(b.name), b.name))
        for buffer, group in groups.items()
    }
    return replace(whole, loop=replace(whole.loop, body=_renamed(body, merged)))


def _renamed(block: Block, merged: dict[Buffer, Buffer]) -> Block:
    def load(x: Expr) -> Expr:
        return merged[x.buffer][x.args] if x.buffer in merged else x

    found: list[Statement] = []
    for old in block:
        new = program.map_expressions(old, lambda x: expr.transform(x, load))
        if isinstance(new, Assign):
            new = replace(new, target=merged.get(new.target, new.target))
            if copied(new) is new.target:
                continue
        found.append(program.with_blocks(new, lambda inner: _renamed(inner, merged)))
    return tuple(found)
