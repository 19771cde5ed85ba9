"""The limits of one launch. They are read at each use, so that tests can shrink them."""

SECONDS = 0.25
"""By its estimate, a run's first launch lasts this long, so that a stop takes under 0.5 s.

Later launches go by the clock.
"""
SPAN = 1 << 14
"""The most steps of a first launch whose time is hard to foresee.

That is so if the loop may stop early, if its steps differ in size, or on the emulator.
"""
FUEL = 1 << 14
"""The most inner iterations of an emulated launch that nobody watches, as it has no estimate."""
ROOM = 1 << 24
"""The bytes first set aside for outputs of unknown length: ample for most runs, yet cheap.

A span's other scratch may be 16 times this before the span is shortened.
"""
BLOCK_WORK = 1 << 13
"""The operations of one step for which a grid gets one more block, and so repays its barriers.

A step of up to 8 times as many operations stays in a single block.
"""


def max_span() -> int:
    """Return the most steps of any first launch, in case its estimate is far too low.

    The fastest loops take 2^28 steps in `SECONDS`. That is `SPAN` squared, and shrinks with it.
    """
    return SPAN**2


def max_fuel() -> int:
    """Return the same limit for the iterations of inner loops."""
    return FUEL**2
