"""Axes and buffer dimensions that index each other unchanged, those of reductions included."""

from collections.abc import Hashable, Iterator

from ..ir import program
from ..ir.expr import Buffer, Expr, Index
from ..ir.program import Assign, Axes, Block, Statement


def own_axes(statement: Statement) -> Axes:
    return statement.axes + statement.reduce_axes if isinstance(statement, Assign) else ()


def accesses(statement: Statement) -> Iterator[tuple[Buffer, Index, bool]]:
    """To local buffers: the loads, and then the store, which is marked."""
    yield from (
        (b, at, False) for b, at in dict.fromkeys(program.loads(statement)) if b.kind == "local"
    )
    if isinstance(statement, Assign) and statement.target.kind == "local":
        yield statement.target, statement.at, True


class Families:
    """A member is a statement's `id` with one of its axes, or a buffer with a dimension."""

    def __init__(self, block: Block) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self.crooked: list[tuple[Statement, Buffer, int, Expr]] = []
        """Each index into a dimension that is not just an axis as long."""
        for statement in program.walk(block):
            own = {(axis.index, axis.extent): axis for axis in own_axes(statement)}
            for buffer, at, _ in accesses(statement):
                for dim, pair in enumerate(zip(at, buffer.shape, strict=True)):
                    if pair in own:
                        self._parent[self.of(buffer, dim)] = self.of(id(statement), own[pair])
                    else:
                        self.crooked.append((statement, buffer, dim, pair[0]))

    def of(self, *member: Hashable) -> Hashable:
        found: Hashable = member
        while (parent := self._parent.setdefault(found, found)) != found:
            self._parent[found] = self._parent[parent]
            found = parent
        return found
