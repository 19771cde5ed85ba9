"""Control flow, and where threads must wait for each other. This serves blocks and grids alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, TypeAlias

from ... import symbolic as sym
from ...symbolic import Shape
from ..analysis.work import trip_count
from ..cxx import strip_parens
from ..cxx.steps import inner_loop_head
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Block, If, Loop
from ..ir.shapes import Values, value, varies
from .code import Code
from .cost import Cost

_SHORT_LOOP = 8


class ThreadAccess(NamedTuple):
    buffer: Buffer
    writes: bool
    owner: Shape | None = None
    """Accesses with the same owner touch each element from the same thread."""


class Action(ABC):
    """Something that all the threads of a group do."""

    accesses: Sequence[ThreadAccess] = ()
    """Those that other threads could notice."""
    waits = False
    """It ends in a barrier of its own."""

    @abstractmethod
    def emit(self, code: Code) -> None: ...

    @abstractmethod
    def cost(self, values: Values) -> Cost: ...


Actions: TypeAlias = tuple[Action, ...]


def emit(code: Code, actions: Actions) -> None:
    for action in actions:
        action.emit(code)


def total_cost(actions: Actions, values: Values) -> Cost:
    return sum((action.cost(values) for action in actions), Cost())


@dataclass(frozen=True)
class Barrier(Action):
    call: str
    cycles: Callable[[Values], float]

    def emit(self, code: Code) -> None:
        code.line(f"{self.call};")

    def cost(self, values: Values) -> Cost:
        return Cost(waits=self.cycles(values))


@dataclass(frozen=True)
class IfAction(Action):
    statement: If
    then: Actions
    otherwise: Actions
    accesses: Sequence[ThreadAccess]

    def emit(self, code: Code) -> None:
        with code.braces(f"if ({strip_parens(code.text(self.statement.condition))})"):
            emit(code, self.then)
        with code.braces("else"):
            emit(code, self.otherwise)

    def cost(self, values: Values) -> Cost:
        return total_cost(self.then + self.otherwise, values)


@dataclass(frozen=True)
class LoopAction(Action):
    statement: Loop
    body: Actions
    accesses: Sequence[ThreadAccess]

    def emit(self, code: Code) -> None:
        head = inner_loop_head(self.statement, code.text, code.must_stop)
        with code.braces(head, unroll=0 if is_short(self.statement) else 1):
            emit(code, self.body)

    def cost(self, values: Values) -> Cost:
        times = value(trip_count(self.statement), values)
        return (
            total_cost(self.body, {**values, self.statement.counter.symbol.name: times // 2})
            * times
        )


def is_short(loop: Loop) -> bool:
    """Whether it is unrolled."""
    innermost = not any(isinstance(found, Loop) for found in program.walk(loop.body))
    return innermost and loop.count.number is not None and sym.le(loop.counter.extent, _SHORT_LOOP)


def to_actions(
    block: Block,
    straight: Callable[[list[Assign], Axes], Iterable[Action]],
    private: Callable[[Buffer], bool],
    counters: Axes = (),
) -> Actions:
    """Gives `straight` each run of assignments, with the counters of the short loops round it."""
    found: list[Action] = []
    for _, run in groupby(block, lambda statement: isinstance(statement, Assign)):
        statements = tuple(run)
        if isinstance(statements[0], Assign):
            found += straight(program.assignments(statements), counters)
        for old in statements:
            if isinstance(old, Assign):
                break
            read = [ThreadAccess(b, False) for b, _ in program.loads(old) if not private(b)]
            if isinstance(old, If):
                arms = (
                    to_actions(x, straight, private, counters) for x in (old.then, old.otherwise)
                )
                found.append(IfAction(old, next(arms), next(arms), read))
            else:
                inner = (*counters, old.counter) if is_short(old) else counters
                found.append(LoopAction(old, to_actions(old.body, straight, private, inner), read))
    return tuple(found)


def flatten(actions: Actions) -> Iterator[Action]:
    for action in actions:
        yield action
        if isinstance(action, IfAction):
            yield from flatten(action.then + action.otherwise)
        elif isinstance(action, LoopAction):
            yield from flatten(action.body)


def needs_barrier(earlier: ThreadAccess, later: ThreadAccess) -> bool:
    """For two accesses to one buffer: whether a barrier must stand between them."""
    shared = earlier.owner is None or earlier.owner != later.owner
    return shared and (earlier.writes or later.writes)


_Pending: TypeAlias = dict[Buffer, frozenset[ThreadAccess]]
"""The accesses that other threads may still be making."""


def with_barriers(actions: Actions, barrier: Barrier) -> Actions:
    return _fence(actions, barrier, {})[0]


def with_loop_barriers(
    body: Actions, barrier: Barrier, swaps: Mapping[Buffer, Buffer] = {}
) -> Actions:
    """For code that follows itself. In between, each buffer in `swaps` becomes the other."""
    return _fence_loop(body, barrier, {}, (), swaps)[0]


def _joined(pending: _Pending, accesses: Iterable[ThreadAccess]) -> _Pending:
    for access in accesses:
        pending[access.buffer] = pending.get(access.buffer, frozenset()) | {access}
    return pending


def _must_wait(pending: _Pending, accesses: Iterable[ThreadAccess]) -> bool:
    return any(needs_barrier(a, b) for b in accesses for a in pending.get(b.buffer, ()))


def _fence(actions: Actions, barrier: Barrier, entry: _Pending) -> tuple[Actions, _Pending]:
    result, pending = list[Action](), dict(entry)
    for action in actions:
        if _must_wait(pending, action.accesses):
            result.append(barrier)
            pending = {}
        _joined(pending, action.accesses)
        if isinstance(action, IfAction):
            then, a = _fence(action.then, barrier, pending)
            otherwise, b = _fence(action.otherwise, barrier, pending)
            action = replace(action, then=then, otherwise=otherwise)
            pending = _joined(a, (access for each in b.values() for access in each))
        elif isinstance(action, LoopAction):
            body, pending = _fence_loop(action.body, barrier, pending, action.accesses, {})
            action = replace(action, body=body)
        elif action.waits:
            pending = {}
        result.append(action)
    return tuple(result), pending


def _fence_loop(
    body: Actions,
    barrier: Barrier,
    entry: _Pending,
    test: Sequence[ThreadAccess],
    swaps: Mapping[Buffer, Buffer],
) -> tuple[Actions, _Pending]:
    while True:
        actions, left = _fence(body, barrier, entry)
        if _must_wait(left, test):
            actions, left = (*actions, barrier), {}
        # Where the sizes change, the next turn shares the elements out anew.
        again = (
            ThreadAccess(swaps.get(b, b), writes, None if any(map(varies, owner or ())) else owner)
            for each in left.values()
            for b, writes, owner in each
        )
        if (more := _joined(dict(entry), again)) == entry:
            return actions, entry
        entry = more
