"""Lets a loop run in several launches, each over a span of its steps.

    for i: state0[i] = in0[i]
    loop t: ...

After the pass, a launch that is not the first takes up each state where the previous one left it:

    for i: state0[i] = guard(first == 0, in0[i], resume0[i])
    loop t: ...
    for i: if keep > 0: save0[i] = state0[i]

The runtime passes one launch's `save0` to the next as `resume0`. The back end makes `t` run from
`first` up to `last`.
"""

from dataclasses import replace

from ..ir import expr
from ..ir.expr import Buffer
from ..ir.program import STEPS_TAKEN, Assign, Program, extents
from ..ir.shapes import FIRST, KEEP, LAST
from ..ir.verify import checked


@checked
def resumable(loop_program: Program) -> Program:
    """Return the program with an input that resumes each state, and an output that saves it."""
    is_first_launch = expr.index(FIRST).equals(0)
    must_save = expr.index(KEEP) > 0
    if loop_program.loop.growing:
        # A loop that stopped early may have larger states than it would have at `last`.
        must_save &= expr.index(STEPS_TAKEN).equals(expr.index(LAST))
    before, after = list(loop_program.before), list(loop_program.after)
    for position, assign in enumerate(before):
        if not isinstance(assign, Assign):
            continue
        target = assign.target
        if target in loop_program.states:
            number, shape = loop_program.states.index(target), extents(assign.axes)
            resume = Buffer(f"resume{number}", "input", target.dtype, shape, state=number)
            save = Buffer(f"save{number}", "output", target.dtype, shape, state=number)
            initial = expr.guard(is_first_launch, assign.value, resume[assign.at])
            before[position] = replace(assign, value=initial)
            after.append(replace(assign, target=save, value=target[assign.at], predicate=must_save))
        elif target is loop_program.loop.go.buffer:
            # There is a later launch only if the condition still held, so it needs no saving.
            before[position] = replace(assign, value=assign.value | ~is_first_launch)
    return replace(loop_program, before=tuple(before), after=tuple(after))
