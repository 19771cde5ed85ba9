"""Groups the axes of statements and the dimensions of local buffers into classes.

An axis and a dimension are in one class when the axis, unchanged, indexes the whole dimension:

    for i < 4, j < 8: a[i, j] = x[i, j]
    for p < 4: b[p] = add over k < 8: a[p, k]

Here `i`, `p`, and the first dimensions of `a` and `b` form one class. `j`, `k` and the second
dimension of `a` form another. A pass that tiles, splits or removes one member of a class must do
the same to all of them.
"""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from ..ir import program
from ..ir.expr import Buffer, Expr
from ..ir.program import Axis, Block, Statement, all_axes
from .dependence import local_accesses

AxisClass: TypeAlias = Hashable
"""A token for one class. It is only compared and hashed."""


class RemappedIndex(NamedTuple):
    """An index into a dimension that is not simply an axis of the same length, such as `i + 1`."""

    statement: Statement
    buffer: Buffer
    dim: int
    position: Expr


class AxisClasses:
    """The classes of one block. Statements are told apart by identity, as two may be equal."""

    def __init__(self, block: Block) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self.remapped: list[RemappedIndex] = []
        """The indices that join no class. Values may move along the dimensions that they index."""
        for statement in program.walk(block):
            axes = {(axis.index, axis.extent): axis for axis in all_axes(statement)}
            for buffer, at, _ in local_accesses(statement):
                for dim, (position, size) in enumerate(zip(at, buffer.shape, strict=True)):
                    if axis := axes.get((position, size)):
                        self.merge(self.of_dim(buffer, dim), self.of_axis(statement, axis))
                    else:
                        self.remapped.append(RemappedIndex(statement, buffer, dim, position))

    def of_axis(self, statement: Statement, axis: Axis) -> AxisClass:
        return self._root((id(statement), axis))

    def of_dim(self, buffer: Buffer, dim: int) -> AxisClass:
        return self._root((buffer, dim))

    def remapped_classes(self) -> set[AxisClass]:
        """Return the classes in which some dimension has a remapped index."""
        return {self.of_dim(index.buffer, index.dim) for index in self.remapped}

    def merge(self, absorbed: AxisClass, into: AxisClass) -> None:
        """Make two classes one. The token `into` stays valid."""
        self._parent[self._root(absorbed)] = self._root(into)

    def _root(self, member: Hashable) -> AxisClass:
        """Find the member's class in the union-find forest, and shorten the path on the way."""
        while (parent := self._parent.setdefault(member, member)) != member:
            self._parent[member] = self._parent[parent]
            member = parent
        return member
