"""How much a block of statements does, as formulas that each back end puts prices on."""

from collections.abc import Iterator

from ... import symbolic as sym
from ...symbolic import Int
from ..ir.program import ENDLESS, Assign, Block, If, Loop, Statement, walk
from ..ir.shapes import INNER

_FEW_TRIPS = 16  # iterations. So short a loop adds no more to a step than some further nodes would.
_SOME_TRIPS, _LIGHT = 256, 1 << 16  # iterations, and operations in each: milliseconds in all


def metered(loop: Loop) -> bool:
    """Whether an inner loop may run so long that the host must get a chance to stop it."""
    if any(isinstance(inner, Loop) for inner in walk(loop.body)):
        return True
    if sym.le(loop.counter.extent, _FEW_TRIPS):
        return False
    return not (sym.le(loop.counter.extent, _SOME_TRIPS) and sym.le(operations(loop.body), _LIGHT))


def trips(loop: Loop) -> Int:
    """At most how often an inner loop goes round, or `INNER` if the sizes do not tell."""
    times = loop.counter.extent
    sized = times != ENDLESS and all(s.below is None for s in sym.symbols(times))
    return times if sized else INNER


def repeats(block: Block, times: Int = 1) -> Iterator[tuple[Statement, Int]]:
    """Every statement, and how often one pass through the block reaches it."""
    for statement in block:
        yield statement, times
        if isinstance(statement, If):
            yield from repeats(statement.then + statement.otherwise, times)
        elif isinstance(statement, Loop):
            yield from repeats(statement.body, times * trips(statement))


def operations(block: Block) -> Int:
    return sum(
        times * found.work * max(found.value.operations, 1)
        for found, times in repeats(block)
        if isinstance(found, Assign)
    )


def multiply_adds(block: Block) -> Int:
    """Those of the matrix products."""
    return sum(
        times * found.work
        for found, times in repeats(block)
        if isinstance(found, Assign) and found.is_product
    )


def fuel_needed(block: Block) -> Int:
    """The iterations of the metered loops."""
    return sum(
        times * trips(found)
        for found, times in repeats(block)
        if isinstance(found, Loop) and metered(found)
    )
