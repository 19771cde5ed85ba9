"""Shares a row's statements among the threads of its team, and finds where they must wait.

Assignments over the same index space form a phase, in which each thread takes the same elements of
all. A barrier stands wherever a value passes between threads, and before it is overwritten.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.expr import Buffer, Index
from ..ir.program import Assign, Axes, Block, If, Loop, Statement
from ..ir.shapes import varies

Scope: TypeAlias = Literal["thread", "block", "grid"]

_SHORT_REDUCTION = 16  # Each thread does a shorter one to a single value by itself.


class Barrier(IntEnum):
    NONE = 0
    BLOCK = 1
    GRID = 2


@dataclass(eq=False)
class Phase:
    axes: Axes
    """What is shared among the threads."""
    lanes: int = 1
    """How many threads work on each element of the first assignment. One of them does the rest."""
    together: bool = False
    """The whole team reduces along `axes` to one value, which every thread gets."""
    assigns: list[Assign] = field(default_factory=list)


@dataclass(frozen=True)
class Branch:
    statement: If
    then: Steps
    otherwise: Steps


@dataclass(frozen=True)
class Repeat:
    statement: Loop
    body: Steps


Step: TypeAlias = Phase | Barrier | Branch | Repeat
Steps: TypeAlias = tuple[Step, ...]


class _Access(NamedTuple):
    buffer: Buffer
    writes: bool
    owner: object
    """Accesses with the same owner, other than `None`, touch each element from the same thread."""
    banded: bool
    """Each element is touched by the block that owns its place on the first axis."""
    passed: Barrier = Barrier.NONE


@dataclass(frozen=True)
class ThreadGroup:
    """The threads that run one row."""

    scope: Scope
    threads: int
    """In a block."""
    private: Set[Buffer] = frozenset()
    """Buffers of which each thread has its own copy."""
    band: Int | None = None
    """In a grid, a leading axis of this size is cut into one run for each block."""

    def banded(self, axes: Axes) -> bool:
        return (
            bool(axes)
            and axes[0].extent == self.band
            and not any(map(varies, program.extents(axes)))
        )

    def arrange(self, block: Block) -> Steps:
        steps = self._group(block)
        return steps if self.scope == "thread" else self._fence(steps, frozenset())[0]

    def arrange_repeated(self, block: Block) -> Steps:
        """The same, for code that follows itself."""
        steps = self._group(block)
        return steps if self.scope == "thread" else self._fence_loop(steps, frozenset())[0]

    def _phase(self, assign: Assign) -> Phase:
        length = sym.product(program.extents(assign.reduce_axes))
        if self.scope == "thread" or not assign.reduce_op or sym.le(length, _SHORT_REDUCTION):
            return Phase(assign.axes)
        if not assign.axes:
            return Phase(assign.reduce_axes, together=True)
        read = list(assign.value.loads())
        if any(buffer in self.private and buffer.shape for buffer, _ in read):
            return Phase(assign.axes)
        longest = sym.bounds(length)[1]
        count = sym.bounds(sym.product(program.extents(assign.axes)))[1]
        if any(self._runs_along(assign, buffer, at) for buffer, at in read):
            lanes = max(longest // 16, 8)
        elif count <= self.threads:
            lanes = self.threads // count if isinstance(length, int) else 32
        else:  # With four lanes to an element, a warp still reads whole sectors.
            lanes = 4 if self.scope == "grid" and longest > 128 else 1
        return Phase(assign.axes, 1 << min(lanes, longest // 4, 32).bit_length() - 1)

    def _runs_along(self, assign: Assign, buffer: Buffer, at: Index) -> bool:
        """Whether global memory runs along the reduction, so that lanes should too."""
        if len(at) < 2 or not (buffer.kind == "input" or self.scope == "grid"):
            return False
        inner, outer = assign.reduce_axes[-1].symbol, assign.axes[-1].symbol
        apart = outer not in at[-1].symbols and any(outer in i.symbols for i in at)
        return apart and inner in at[-1].symbols

    def _accesses(self, phase: Phase, statement: Statement) -> Iterator[_Access]:
        spread = phase.lanes > 1 and isinstance(statement, Assign) and statement.reduce_op

        def access(buffer: Buffer, at: Index, writes: bool) -> _Access:
            own = at == program.indices(phase.axes) and (writes or not spread)
            if not phase.axes and buffer not in self.private:
                own = False
            if any(map(varies, program.extents(phase.axes))):  # The next step shares it out anew.
                own = False
            owner = (program.extents(phase.axes), phase.lanes) if own else None
            banded = self.banded(phase.axes) and at[:1] == program.indices(phase.axes[:1])
            return _Access(buffer, writes, owner, banded)

        for buffer, at in program.loads(statement):
            if buffer.kind == "local":
                yield access(buffer, at, False)
        if isinstance(statement, Assign) and statement.target.kind == "local":
            yield access(statement.target, statement.at, True)

    def _needed(self, earlier: _Access, later: _Access) -> Barrier | None:
        """What must stand between two accesses; `None` if their order does not matter."""
        if earlier.buffer is not later.buffer or not (earlier.writes or later.writes):
            return None
        if earlier.owner is not None and earlier.owner == later.owner:
            return Barrier.NONE
        across = self.scope == "grid" and not (earlier.banded and later.banded)
        return Barrier.GRID if across else Barrier.BLOCK

    def _group(self, block: Block) -> Steps:
        steps: list[Step] = []
        recent: dict[Phase, set[_Access]] = {}
        for statement in block:
            if not isinstance(statement, Assign):
                recent.clear()
                if isinstance(statement, If):
                    steps.append(
                        Branch(statement, *map(self._group, (statement.then, statement.otherwise)))
                    )
                else:
                    steps.append(Repeat(statement, self._group(statement.body)))
                continue
            phase = self._home(statement, recent)
            if not phase.assigns:
                steps.append(phase)
            phase.assigns.append(statement)
            recent.setdefault(phase, set()).update(self._accesses(phase, statement))
        return tuple(steps)

    def _home(self, assign: Assign, recent: dict[Phase, set[_Access]]) -> Phase:
        """The earliest phase that an assignment can join, or a new one."""
        home = new = self._phase(assign)
        alone = set(self._accesses(new, assign))
        for phase, touched in reversed(recent.items()):
            alike = not (phase.together or new.together or new.lanes > 1)
            alike &= program.extents(phase.axes) == program.extents(new.axes)
            own = set(self._accesses(phase, assign)) if alike and phase.lanes > 1 else alone
            needs = {self._needed(a, b) for a in touched for b in own} - {None}
            follows = phase.lanes == 1 or (needs and not assign.reduce_op)
            if alike and follows and needs <= {Barrier.NONE}:
                home = phase
            # Faults keep their order, so that the first is the cause and not an effect.
            if needs or (assign.target.kind == "fault" and _checks(phase)):
                break
        return home

    def _fence(self, steps: Steps, pending: frozenset[_Access]) -> tuple[Steps, frozenset[_Access]]:
        """Adds barriers, given the accesses that other threads may still be making."""
        result: list[Step] = []
        for step in steps:
            assert not isinstance(step, Barrier)
            if isinstance(step, Phase):
                every = (a for assign in step.assigns for a in self._accesses(step, assign))
            else:
                every = (a for a in self._accesses(Phase(()), step.statement))
            own = frozenset(a for a in every if a.buffer not in self.private)
            needs = ((self._needed(a, b) or Barrier.NONE, a.passed) for a in pending for b in own)
            if barrier := max((need for need, passed in needs if need > passed), default=None):
                result.append(barrier)
                last = barrier == Barrier.GRID or self.scope == "block"
                pending = frozenset(a._replace(passed=barrier) for a in pending if not last)
            pending |= own
            if isinstance(step, Branch):
                then, a = self._fence(step.then, pending)
                otherwise, b = self._fence(step.otherwise, pending)
                step, pending = replace(step, then=then, otherwise=otherwise), a | b
            elif isinstance(step, Repeat):
                body, pending = self._fence_loop(step.body, pending)
                step = replace(step, body=body)
            elif step.together:  # It ends in a barrier of its own.
                pending = frozenset()
            result.append(step)
        return tuple(result), pending

    def _fence_loop(
        self, body: Steps, entry: frozenset[_Access]
    ) -> tuple[Steps, frozenset[_Access]]:
        while True:
            steps, left = self._fence(body, entry)
            if left <= entry:
                return steps, entry
            entry |= left


def _checks(phase: Phase) -> bool:
    return any(assign.target.kind == "fault" for assign in phase.assigns)


def flatten(steps: Steps) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from flatten(step.then + step.otherwise)
        elif isinstance(step, Repeat):
            yield from flatten(step.body)
