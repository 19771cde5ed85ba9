"""A state whose elements mix gets a second buffer, so that a step need not wait to overwrite it."""

from collections import defaultdict
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.expr import TRUE, ZERO, Buffer
from ..ir.program import Assign, Loop, Program
from ..ir.verify import checked


def _covers(last: Assign, first: Assign, loop: Loop) -> bool:
    """Whether a step's `last` write to a state gives all that the next step may read."""
    extents: dict[object, Int] = {ZERO: 1, **{axis.index: axis.extent for axis in last.axes}}
    if last.predicate != TRUE or not all(i in extents for i in last.at):
        return False
    if len(last.axes) != sum(i != ZERO for i in last.at) or len(first.axes) != len(last.at):
        return False

    def at(size: Int, t: Int) -> Int:
        growing = {g.symbol: g.at(t) for g in loop.growing}
        return sym.substitute(size, {loop.counter.symbol: t, **growing})

    return all(
        at(extents[i], t) == at(axis.extent, t + 1)
        for i, axis in zip(last.at, first.axes, strict=True)
        for t in (0, sym.symbol("later", lo=1))
    )


@checked
def alternating(whole: Program) -> tuple[Program, dict[Buffer, Buffer]]:
    """Gives each such state's other buffer. The two must change places after every step."""
    body, latest, mixed = list(whole.loop.body), defaultdict[Buffer, int](int), set[Buffer]()
    for k, outer in enumerate(body):
        latest.update(dict.fromkeys(program.buffers((outer,)), k))
        for assign in program.assignments((outer,)):
            own = program.indices(assign.axes)
            mixed.update(buffer for buffer, at in program.loads(assign) if at != own)
    mixed &= set(whole.states)
    others = {}
    for first in whole.before:
        if isinstance(first, Assign) and (state := first.target) in mixed and state.shape:
            last = body[latest[state]]
            if (
                isinstance(last, Assign)
                and last.target is state
                and _covers(last, first, whole.loop)
            ):
                others[state] = replace(state, name=f"{state.name}_next")
                body[latest[state]] = replace(last, target=others[state])
    return replace(whole, loop=replace(whole.loop, body=tuple(body))), others
