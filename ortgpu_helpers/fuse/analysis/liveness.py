"""Tells when the contents of each buffer are needed, and so which buffers can share memory.

`live_ranges` and `reuse_buffers` serve a back end that has put a step's statements in their final
order. `Interference` is exact through branches and loops, and serves `passes.in_place`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from ..ir import program
from ..ir.expr import TRUE, Buffer, Index
from ..ir.program import Assign, Block, If, Loop, Statement


class LiveRange(NamedTuple):
    """The first and the last position in a step at which a buffer is touched."""

    first: int
    last: int


def live_ranges(uses: Iterable[tuple[int, Buffer]]) -> dict[Buffer, LiveRange]:
    """Return each buffer's range, in order of first use. The positions of `uses` never fall."""
    ranges: dict[Buffer, LiveRange] = {}
    for position, buffer in uses:
        first = ranges[buffer].first if buffer in ranges else position
        ranges[buffer] = LiveRange(first, position)
    return ranges


def reuse_buffers(
    ranges: Mapping[Buffer, LiveRange], kind: Callable[[Buffer], Hashable], *, rotate: bool = False
) -> dict[Buffer, Buffer]:
    """Map each buffer to the one whose memory it uses, which is itself or an earlier one.

    Two buffers share memory only if their `kind` is equal and their ranges are disjoint. A buffer
    takes the free memory that was set aside first or, with `rotate`, that was taken longest ago.
    """
    owners: dict[Buffer, Buffer] = {}
    busy_until = defaultdict[Hashable, dict[Buffer, int]](dict)
    for buffer, (first, last) in ranges.items():
        pool = busy_until[kind(buffer)]
        owner = next((other for other, end in pool.items() if end < first), buffer)
        if rotate:
            pool.pop(owner, None)
        pool[owner] = last
        owners[buffer] = owner
    return owners


def fills_target(assign: Assign) -> bool:
    """Return whether the assignment writes every element of its target, each at its own index."""
    return (
        program.extents(assign.axes) == assign.target.shape
        and assign.at == program.indices(assign.axes)
        and assign.predicate == TRUE
    )


def copy_source(assign: Assign) -> Buffer | None:
    """Return the local buffer that the assignment copies unchanged into another, or None."""
    source = assign.value.buffer
    if source is None or source.kind != "local" or assign.target.kind != "local":
        return None
    is_copy = fills_target(assign) and not assign.reduce_op and assign.value.args == assign.at
    return source if is_copy and source.shape == assign.target.shape else None


def _reads_in_place(assign: Assign, buffer: Buffer, at: Index) -> bool:
    """Return whether each element of `buffer` is read only for the result at the same index."""
    same_place = at == assign.at and buffer.shape == assign.target.shape
    return same_place and fills_target(assign) and not assign.reduce_op


class Interference:
    """Tells which of the `watched` buffers cannot be merged, given those needed after the block.

    Two buffers interfere if one is written while the other holds a different value that is
    still needed.
    """

    def __init__(self, block: Block, watched: Iterable[Buffer], live_out: set[Buffer]) -> None:
        self._watched = set(watched)
        self._live_at_writes: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._live_before(block, live_out)

    def between(self, some: set[Buffer], others: set[Buffer]) -> bool:
        """Return whether any buffer of one set interferes with any of the other."""
        return any(self._live_at_writes[buffer] & others for buffer in some) or any(
            self._live_at_writes[buffer] & some for buffer in others
        )

    def _reads(self, statement: Statement) -> set[Buffer]:
        return self._watched.intersection(buffer for buffer, _ in program.loads(statement))

    def _live_before(self, block: Block, live: set[Buffer]) -> set[Buffer]:
        """Return the buffers that are needed before a block, given those needed after it."""
        for statement in reversed(block):
            read = self._reads(statement)
            if isinstance(statement, If):
                live_in_then = self._live_before(statement.then, live)
                live = live_in_then | self._live_before(statement.otherwise, live)
            elif isinstance(statement, Loop):
                live = live | read
                while not (at_start := self._live_before(statement.body, live)) <= live:
                    live |= at_start
            elif (target := statement.target) in self._watched:
                read_elsewhere = {
                    buffer
                    for buffer, at in program.loads(statement)
                    if buffer in read and not _reads_in_place(statement, buffer, at)
                }
                self._live_at_writes[target] |= (live | read_elsewhere) - {copy_source(statement)}
                live = live - {target} if fills_target(statement) else live | {target}
            if read:
                live = live | read
        return live
