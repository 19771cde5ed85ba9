"""The limits of one launch. They are read at each use, so that tests can shrink them."""

SPAN = 1 << 14
"""How many steps the first launch takes on."""
FUEL = 1 << 14
"""How many inner iterations a step may take before the host is asked, at first."""
ROOM = 1 << 28
"""The bytes first set aside for scan outputs of unknown length, and for all blocks' scratch."""
BLOCK_WORK = 1 << 13
"""A grid has a block for this many operations a step, and is one block up to 8 times as many."""
