"""Gives a second buffer to each state whose elements mix, so that a step need not wait to write it.

    loop t:
      for i: a[i] = state[i - 1] + state[i + 1]
      for i: state[i] = a[i]

No thread may overwrite `state` until all have read it. After the pass, none has to wait:

    loop t:
      for i: a[i] = state[i - 1] + state[i + 1]
      for i: state_next[i] = a[i]

The back end must swap the two buffers after every step.
"""

from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.expr import TRUE, ZERO, Buffer, Expr
from ..ir.program import Assign, Loop, Program
from ..ir.verify import checked


@checked
def double_buffer(loop_program: Program) -> tuple[Program, dict[Buffer, Buffer]]:
    """Return the changed program, and the second buffer of each state that got one."""
    loop = loop_program.loop
    body = list(loop.body)
    last_use = {buffer: k for k, outer in enumerate(body) for buffer in program.buffers((outer,))}
    mixed = _mixed_states(loop_program)
    second_buffers = {}
    for initial in loop_program.before:
        if not isinstance(initial, Assign) or initial.target not in mixed:
            continue
        state = initial.target
        update = body[last_use[state]]
        if isinstance(update, Assign) and update.target is state and _covers(update, initial, loop):
            second_buffers[state] = replace(state, name=f"{state.name}_next")
            body[last_use[state]] = replace(update, target=second_buffers[state])
    return replace(loop_program, loop=replace(loop, body=tuple(body))), second_buffers


def _mixed_states(loop_program: Program) -> set[Buffer]:
    """Return the states, other than scalars, that a statement reads away from its own index."""
    mixed: set[Buffer] = set()
    for assign in program.assignments(loop_program.loop.body):
        own_index = program.indices(assign.axes)
        mixed.update(buffer for buffer, at in program.loads(assign) if at != own_index)
    return {state for state in loop_program.states if state in mixed and state.shape}


def _covers(update: Assign, initial: Assign, loop: Loop) -> bool:
    """Return whether a step's `update` of a state writes all that the next step may read.

    The index space of `initial`, which fills the state before the loop, is the state's size.
    """
    extents: dict[Expr, Int] = {ZERO: 1, **{axis.index: axis.extent for axis in update.axes}}
    if update.predicate != TRUE or not all(i in extents for i in update.at):
        return False
    if len(update.axes) != sum(i != ZERO for i in update.at) or len(initial.axes) != len(update.at):
        return False

    def in_step(size: Int, t: Int) -> Int:
        sizes = {growing.symbol: growing.at(t) for growing in loop.growing}
        return sym.substitute(size, {loop.counter.symbol: t, **sizes})

    # A growing size has one formula for step 0, and another for every later step.
    return all(
        in_step(extents[i], t) == in_step(axis.extent, t + 1)
        for i, axis in zip(update.at, initial.axes, strict=True)
        for t in (0, sym.symbol("later", lo=1))
    )
