"""Where a grid keeps what passes between the stages of a step."""

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import replace

from ..ir.expr import Buffer
from ..ir.shapes import room
from .barriers import Actions, flatten
from .routine import StageCall


def housed(
    body: Actions, outside: Actions, lasting: Set[Buffer]
) -> tuple[dict[Buffer, Buffer], dict[Buffer, Buffer]]:
    """For some temporaries, an earlier one whose memory they take over, as layers can.

    And for those that a step's last level reads and its first writes, a second buffer to take turns
    with, which spares a barrier.
    """
    spans: dict[Buffer, list[int]] = {}
    level, previous, inner = 0, None, list(outside)
    for action in body:
        if isinstance(action, StageCall):
            level += action.stage.level != previous
            previous = action.stage.level
            for access in action.accesses:
                spans.setdefault(access.buffer, [level, level])[1] = level
        else:
            level, previous = level + 1, None
            inner.append(action)
    others = {*lasting, *(a.buffer for action in flatten((*inner,)) for a in action.accesses)}
    homes, twins = {}, {}
    free = defaultdict[Hashable, list[tuple[int, Buffer]]](list)
    for buffer, (first, last) in spans.items():
        if buffer not in others and first == 1 < last == level:
            twins[buffer] = replace(buffer, name=f"{buffer.name}_next")
        elif buffer not in others and first > 1 and last < level:
            rooms = free[buffer.dtype, room(buffer)]
            k = next((k for k, (until, _) in enumerate(rooms) if until < first), None)
            homes[buffer] = buffer if k is None else rooms.pop(k)[1]
            rooms.append((last, homes[buffer]))
    return homes, twins
