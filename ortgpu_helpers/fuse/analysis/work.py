"""Counts how much a block of statements does, as formulas in the program's sizes.

The back ends turn these counts into times. The runtime uses them to decide how long a launch is.

An inner loop is *metered* if it may run so long that the host must get a chance to stop it. Each
iteration of such a loop spends one unit of *fuel*, and the kernel looks for a request to stop
whenever its fuel runs out.
"""

from collections.abc import Iterator

from ... import symbolic as sym
from ...symbolic import Int
from ..ir.program import ENDLESS, Assign, Block, If, Loop, Statement, walk
from ..ir.shapes import INNER

_FEW_TRIPS = 16  # iterations. So short a loop adds no more to a step than some further nodes would.
_SOME_TRIPS = 256  # iterations. With a light body, so many take milliseconds in all.
_LIGHT_BODY = 1 << 16  # operations in one iteration


def is_metered(loop: Loop) -> bool:
    """Return whether an inner loop may run so long that the host must get a chance to stop it."""
    if any(isinstance(inner, Loop) for inner in walk(loop.body)):
        return True
    trips = loop.counter.extent
    if sym.le(trips, _FEW_TRIPS):
        return False
    return not (sym.le(trips, _SOME_TRIPS) and sym.le(operations(loop.body), _LIGHT_BODY))


def has_metered_loop(block: Block) -> bool:
    """Return whether any loop in the block, at any depth, is metered."""
    return any(isinstance(inner, Loop) and is_metered(inner) for inner in walk(block))


def trip_count(loop: Loop) -> Int:
    """Return the most iterations of an inner loop, or `INNER` if the input sizes do not tell."""
    trips = loop.counter.extent
    follows_from_sizes = trips != ENDLESS and all(s.below is None for s in sym.symbols(trips))
    return trips if follows_from_sizes else INNER


def execution_counts(block: Block, times: Int = 1) -> Iterator[tuple[Statement, Int]]:
    """Yield every statement, and how often it runs when the block runs so many `times`.

    Both branches of an If count as taken.
    """
    for statement in block:
        yield statement, times
        if isinstance(statement, If):
            yield from execution_counts(statement.then + statement.otherwise, times)
        elif isinstance(statement, Loop):
            yield from execution_counts(statement.body, times * trip_count(statement))


def operations(block: Block) -> Int:
    """Return the scalar operations in one run of the block. A copied element counts as one."""
    return sum(
        times * statement.work * max(statement.value.operations, 1)
        for statement, times in execution_counts(block)
        if isinstance(statement, Assign)
    )


def multiply_adds(block: Block) -> Int:
    """Return the multiply-adds of the matrix products in one run of the block."""
    return sum(
        times * statement.work
        for statement, times in execution_counts(block)
        if isinstance(statement, Assign) and statement.is_product
    )


def fuel_needed(block: Block) -> Int:
    """Return the iterations of the metered loops in one run of the block."""
    return sum(
        times * trip_count(statement)
        for statement, times in execution_counts(block)
        if isinstance(statement, Loop) and is_metered(statement)
    )
