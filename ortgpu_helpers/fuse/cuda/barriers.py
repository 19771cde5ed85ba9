"""Puts barriers between actions wherever threads must wait for each other.

A barrier is needed where a value passes between threads, and before it is overwritten:

    for i: a[i] = x[i] * 2               for i: a[i] = x[i] * 2
    for i: b[i] = a[i] + 1      becomes  for i: b[i] = a[i] + 1    # Each thread reads its own a[i].
    for i: c[i] = b[n - 1 - i]           barrier
                                         for i: c[i] = b[n - 1 - i]

The same analysis serves the threads of a block and the blocks of a grid.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

from ..ir.expr import Buffer
from ..ir.shapes import varies
from .actions import Action, Actions, Barrier, IfAction, LoopAction, ThreadAccess

_Pending: TypeAlias = dict[Buffer, frozenset[ThreadAccess]]
"""The accesses since the last barrier, which other threads may still be making."""


def needs_barrier(earlier: ThreadAccess, later: ThreadAccess) -> bool:
    """Return whether a barrier must stand between two accesses to the same buffer."""
    crosses_threads = earlier.space is None or earlier.space != later.space
    return crosses_threads and (earlier.writes or later.writes)


def with_barriers(actions: Actions, barrier: Barrier) -> Actions:
    """Return the actions with the barriers that they need if they run once."""
    return _insert(actions, barrier, {})[0]


def with_loop_barriers(
    body: Actions, barrier: Barrier, swaps: Mapping[Buffer, Buffer] = {}
) -> Actions:
    """Return the actions with the barriers that they need if they run again and again.

    After each iteration, every key of `swaps` takes the place of its value.
    """
    return _insert_in_loop(body, barrier, {}, (), swaps)[0]


def _record(pending: _Pending, accesses: Iterable[ThreadAccess]) -> None:
    for access in accesses:
        pending[access.buffer] = pending.get(access.buffer, frozenset()) | {access}


def _must_wait(pending: _Pending, accesses: Iterable[ThreadAccess]) -> bool:
    return any(
        needs_barrier(earlier, later)
        for later in accesses
        for earlier in pending.get(later.buffer, ())
    )


def _insert(actions: Actions, barrier: Barrier, at_entry: _Pending) -> tuple[Actions, _Pending]:
    """Return the actions with their barriers, and the accesses that are pending after them."""
    result: list[Action] = []
    pending = dict(at_entry)
    for action in actions:
        if _must_wait(pending, action.accesses):
            result.append(barrier)
            pending = {}
        _record(pending, action.accesses)
        if isinstance(action, IfAction):
            then, after_then = _insert(action.then, barrier, pending)
            otherwise, pending = _insert(action.otherwise, barrier, pending)
            _record(pending, chain.from_iterable(after_then.values()))
            action = replace(action, then=then, otherwise=otherwise)
        elif isinstance(action, LoopAction):
            body, pending = _insert_in_loop(action.body, barrier, pending, action.accesses, {})
            action = replace(action, body=body)
        elif action.ends_in_barrier:
            pending = {}
        result.append(action)
    return tuple(result), pending


def _insert_in_loop(
    body: Actions,
    barrier: Barrier,
    at_entry: _Pending,
    condition_reads: Sequence[ThreadAccess],
    swaps: Mapping[Buffer, Buffer],
) -> tuple[Actions, _Pending]:
    """Do what `_insert` does, for the body of a loop.

    What one iteration leaves pending is pending at the start of the next, so this iterates to a
    fixed point.
    """
    while True:
        actions, at_exit = _insert(body, barrier, at_entry)
        if _must_wait(at_exit, condition_reads):
            actions, at_exit = (*actions, barrier), {}
        at_next_entry = dict(at_entry)
        carried = chain.from_iterable(at_exit.values())
        _record(at_next_entry, (_in_next_iteration(access, swaps) for access in carried))
        if at_next_entry == at_entry:
            return actions, at_entry
        at_entry = at_next_entry


def _in_next_iteration(access: ThreadAccess, swaps: Mapping[Buffer, Buffer]) -> ThreadAccess:
    """Return a pending access as the next iteration sees it."""
    buffer, writes, space = access
    if space and any(map(varies, space)):  # The elements are then shared out anew.
        space = None
    return ThreadAccess(swaps.get(buffer, buffer), writes, space)
