"""Lets a loop run in several launches, each over a span of its steps."""

from dataclasses import replace

from ..ir import expr
from ..ir.expr import Buffer
from ..ir.program import STEPS_TAKEN, Assign, Program, extents
from ..ir.shapes import FIRST, KEEP, LAST
from ..ir.verify import checked


@checked
def resumable(loop_program: Program) -> Program:
    """Each state starts from `resume<k>` unless the launch is the first, and ends in `save<k>`."""
    fresh, keep = expr.index(FIRST).equals(0), expr.index(KEEP) > 0
    if (
        loop_program.loop.growing
    ):  # A loop that stopped early may have larger states than at `last`.
        keep &= expr.index(STEPS_TAKEN).equals(expr.index(LAST))
    before, after = list(loop_program.before), list(loop_program.after)
    for k, assign in enumerate(before):
        if not isinstance(assign, Assign):
            continue
        state = assign.target
        if state in loop_program.states:
            number, shape = loop_program.states.index(state), extents(assign.axes)
            old = Buffer(f"resume{number}", "input", state.dtype, shape, state=number)
            new = Buffer(f"save{number}", "output", state.dtype, shape, state=number)
            before[k] = replace(assign, value=expr.guard(fresh, assign.value, old[assign.at]))
            after.append(replace(assign, target=new, value=state[assign.at], predicate=keep))
        elif state is loop_program.loop.go.buffer:
            before[k] = replace(assign, value=assign.value | ~fresh)
    return replace(loop_program, before=tuple(before), after=tuple(after))
