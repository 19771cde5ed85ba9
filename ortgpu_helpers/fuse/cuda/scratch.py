"""Decides which of a grid's temporaries share memory, and which get a second buffer.

The temporaries pass values between the stages of a step. Their live ranges are measured in levels,
since a grid barrier stands between one level of stages and the next.

    level 1: a = f(state)
    level 2: b = g(a)
    level 3: c = h(b)
    level 4: d = g(c)        # `b` is dead after level 3, so `d` can use its memory.
    level 5: e = h(d)
    level 6: state = e + a   # The next step writes `a` meanwhile, so `a` gets a second buffer.

`stages` defines stages and their levels.
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from ..analysis.liveness import live_ranges, reuse_buffers
from ..ir.expr import Buffer
from ..ir.shapes import capacity_bytes
from .actions import Actions, flatten
from .stage_call import StageCall


class ScratchPlan(NamedTuple):
    """Where the temporaries of a step live."""

    owners: dict[Buffer, Buffer]
    """For each temporary that has no memory of its own, the one whose memory it uses."""
    double_buffers: dict[Buffer, Buffer]
    """A second buffer for each temporary that a step's first level and last level both touch.

    The two swap after every step, which saves the barrier between the steps.
    """


def plan_scratch(body: Actions, outside: Actions, lasting: Set[Buffer]) -> ScratchPlan:
    """Plan the temporaries of the step `body`.

    A buffer keeps its own memory if it is `lasting`, or is touched `outside` the step or inside a
    branch or an inner loop.
    """
    uses: list[tuple[int, Buffer]] = []
    unplanned = list(outside)
    level, previous_stage_level = 0, None
    for action in body:
        if isinstance(action, StageCall):
            if action.stage.level != previous_stage_level:
                level += 1
            previous_stage_level = action.stage.level
            uses += ((level, access.buffer) for access in action.accesses)
        else:
            level += 1
            previous_stage_level = None
            unplanned.append(action)
    pinned = {
        *lasting,
        *(x.buffer for action in flatten(tuple(unplanned)) for x in action.accesses),
    }

    # No barrier need stand between a step's last level and the next step's first, so a buffer that
    # either of them touches cannot share its memory.
    interior, double_buffers = {}, {}
    for buffer, live in live_ranges(uses).items():
        if buffer in pinned:
            continue
        if live.first == 1 and live.last == level and level > 1:
            double_buffers[buffer] = replace(buffer, name=f"{buffer.name}_next")
        elif live.first > 1 and live.last < level:
            interior[buffer] = live
    owners = reuse_buffers(
        interior, lambda buffer: (buffer.dtype, capacity_bytes(buffer)), rotate=True
    )
    return ScratchPlan(owners, double_buffers)
