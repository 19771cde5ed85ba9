"""The limits of one launch. They are read at each use, so that tests can shrink them."""

SECONDS = 0.25
"""By its estimate, a run's first launch lasts this long, so that a stop takes under 0.5 s.

Later launches go by the clock.
"""
SPAN = 1 << 14
"""The most steps of a first launch whose time is hard to foresee.

That is so if the loop may stop early, if its steps differ in size, or on the emulator. Any other
first launch takes up to the square of this.
"""
FUEL = 1 << 14
"""The most inner iterations of an emulated launch that nobody watches, as it has no estimate.

On a real device the estimate decides, up to the square of this.
"""
ROOM = 1 << 24
"""The bytes first set aside for outputs of unknown length: ample for most runs, yet cheap.

A span's other scratch may be 16 times this before the span is shortened.
"""
BLOCK_WORK = 1 << 13
"""The operations of one step for which a grid gets one more block, and so repays its barriers.

A step of up to 8 times as many operations stays in a single block.
"""
