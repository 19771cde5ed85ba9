"""Turns statements into *actions*, which are the things that all threads of a group do together.

An action can write its code, price itself, and say what it touches. Branches and inner loops become
actions here. The caller turns each run of assignments into actions: a block makes phases of them,
and a grid makes calls of stages.

    a = ...; b = ...                 <the caller's actions for a and b>
    if c: d = ...           becomes  IfAction(<its actions for d>)
    loop j < n: e = ...              LoopAction(<its actions for e>)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias

from ... import symbolic as sym
from ...symbolic import Shape
from ..analysis.work import trip_count
from ..cxx.steps import inner_loop_head
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Block, If, Loop
from ..ir.shapes import Values, value
from .code import DO_NOT_UNROLL, UNROLL_FULLY, Code
from .cost import Cost

_MAX_UNROLLED = 8  # iterations of an inner loop. Unrolling more would bloat the code.


class ThreadAccess(NamedTuple):
    """A read or a write of a buffer by the threads of a group."""

    buffer: Buffer
    writes: bool
    space: Shape | None = None
    """The index space, if each thread touches only the elements that it has of that space.

    So two accesses with the same space touch any one element from the same thread.
    """


class Action(ABC):
    """Something that all the threads of a group do."""

    accesses: Sequence[ThreadAccess] = ()
    """The accesses that other threads could notice."""
    ends_in_barrier = False

    @abstractmethod
    def emit(self, code: Code) -> None:
        """Write the action's code."""

    @abstractmethod
    def cost(self, values: Values) -> Cost:
        """Return what the action asks of each thread."""


Actions: TypeAlias = tuple[Action, ...]


@dataclass(frozen=True)
class Barrier(Action):
    """All threads wait for each other. `call` is C++, and `cycles` prices it."""

    call: str
    cycles: Callable[[Values], float]

    def emit(self, code: Code) -> None:
        code.line(f"{self.call};")

    def cost(self, values: Values) -> Cost:
        return Cost(waits=self.cycles(values))


@dataclass(frozen=True)
class IfAction(Action):
    """A branch that all threads take alike. Its `accesses` are those of its condition."""

    statement: If
    then: Actions
    otherwise: Actions
    accesses: Sequence[ThreadAccess]

    def emit(self, code: Code) -> None:
        with code.braces(f"if ({code.bare_text(self.statement.condition)})"):
            emit_all(code, self.then)
        with code.braces("else"):
            emit_all(code, self.otherwise)

    def cost(self, values: Values) -> Cost:
        return total_cost(self.then + self.otherwise, values)


@dataclass(frozen=True)
class LoopAction(Action):
    """An inner loop. Its `accesses` are those of its count and its condition."""

    statement: Loop
    body: Actions
    accesses: Sequence[ThreadAccess]

    def emit(self, code: Code) -> None:
        head = inner_loop_head(self.statement, code.text, code.must_stop)
        with code.braces(head, UNROLL_FULLY if _is_unrolled(self.statement) else DO_NOT_UNROLL):
            emit_all(code, self.body)

    def cost(self, values: Values) -> Cost:
        trips = value(trip_count(self.statement), values)
        middle_iteration = {**values, self.statement.counter.symbol.name: trips // 2}
        return total_cost(self.body, middle_iteration) * trips


def _is_unrolled(loop: Loop) -> bool:
    """Return whether a loop has a small, constant count and holds no other loop."""
    is_innermost = not any(isinstance(statement, Loop) for statement in program.walk(loop.body))
    has_constant_count = loop.count.number is not None
    return is_innermost and has_constant_count and sym.le(loop.counter.extent, _MAX_UNROLLED)


def to_actions(
    block: Block,
    convert_run: Callable[[list[Assign], Axes], Iterable[Action]],
    is_private: Callable[[Buffer], bool],
    counters: Axes = (),
) -> Actions:
    """Return the actions for some statements, as yet with no barriers.

    `convert_run` gets each run of assignments, and the counters of the unrolled loops round it.
    `is_private` tells the buffers through which no value passes between threads.
    """

    def control_action(statement: If | Loop) -> Action:
        loaded = (buffer for buffer, _ in program.loads(statement))
        reads = [ThreadAccess(buffer, False) for buffer in loaded if not is_private(buffer)]
        if isinstance(statement, If):
            then = to_actions(statement.then, convert_run, is_private, counters)
            otherwise = to_actions(statement.otherwise, convert_run, is_private, counters)
            return IfAction(statement, then, otherwise, reads)
        inner_counters = (*counters, statement.counter) if _is_unrolled(statement) else counters
        body = to_actions(statement.body, convert_run, is_private, inner_counters)
        return LoopAction(statement, body, reads)

    actions: list[Action] = []
    for are_assignments, run in groupby(block, lambda statement: isinstance(statement, Assign)):
        if are_assignments:
            actions += convert_run(program.assignments(run), counters)
        else:
            actions += (control_action(x) for x in run if isinstance(x, If | Loop))
    return tuple(actions)


def emit_all(code: Code, actions: Actions) -> None:
    for action in actions:
        action.emit(code)


def total_cost(actions: Actions, values: Values) -> Cost:
    return sum((action.cost(values) for action in actions), Cost())


def flatten(actions: Actions) -> Iterator[Action]:
    """Yield every action, at any depth."""
    for action in actions:
        yield action
        if isinstance(action, IfAction):
            yield from flatten(action.then + action.otherwise)
        elif isinstance(action, LoopAction):
            yield from flatten(action.body)
