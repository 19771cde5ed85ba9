"""A buffer that is written at an index is first copied, as ONNX's values never change.

Where the original is not needed afterwards, the two become one buffer, and the copy goes.
"""

from dataclasses import replace

from ..analysis.liveness import Interference, copy_source, fills_target
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Block, Program, Statement
from ..ir.verify import checked


@checked
def in_place(loop_program: Program, *, every_copy: bool = False) -> Program:
    """Only buffers of the loop's steps, and its states, are merged.

    With `every_copy`, also those that are written whole, such as a state and its next value.
    """
    body = loop_program.loop.body
    assigns = program.assignments(body)
    own = set(program.writes(body)) - set(program.writes(loop_program.before)) | set(
        loop_program.states
    )
    own -= set(program.reads(loop_program.after)) - set(loop_program.states)
    copies = [
        (a.target, source)
        for a in assigns
        if (source := copy_source(a)) and {a.target, source} <= own
    ]
    indexed = {assign.target for assign in assigns if every_copy or not fills_target(assign)}
    if not any(indexed.intersection(pair) for pair in copies):
        return loop_program
    watched = (buffer for pair in copies for buffer in pair)
    interference = Interference((loop_program.loop,), watched, live_out=set(loop_program.states))
    groups = {buffer: {buffer} for pair in copies for buffer in pair}
    for _ in range(2):  # A copy may join only once its neighbour has.
        for to, source in [*copies, *reversed(copies)]:
            a, b = groups[to], groups[source]
            clash = interference.between(a, b)
            both = a | b
            if (
                a is not b
                and not clash
                and both & indexed
                and len(both & {*loop_program.states}) < 2
            ):
                groups.update(dict.fromkeys(both, both))
    merged = {
        buffer: min(group, key=lambda b: (b not in loop_program.states, len(b.name), b.name))
        for buffer, group in groups.items()
    }
    return replace(loop_program, loop=replace(loop_program.loop, body=_renamed(body, merged)))


def _renamed(block: Block, merged: dict[Buffer, Buffer]) -> Block:
    def load(x: Expr) -> Expr:
        return merged[x.buffer][x.args] if x.buffer in merged else x

    found: list[Statement] = []
    for old in block:
        new = program.map_expressions(old, lambda x: expr.transform(x, load))
        if isinstance(new, Assign):
            new = replace(new, target=merged.get(new.target, new.target))
            if copy_source(new) is new.target:
                continue
        found.append(program.with_blocks(new, lambda inner: _renamed(inner, merged)))
    return tuple(found)
