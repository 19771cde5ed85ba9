"""The limits of one launch. They are read at each use, so that tests can shrink them."""

SECONDS = 0.25
"""The first launch takes as many steps as should need this long. Later ones go by the clock."""
SPAN = 1 << 14
"""The most steps of a first launch that may stop early, or is emulated. Else it is this squared."""
FUEL = 1 << 14
"""The most inner iterations of an emulated launch that nobody watches. Else it is this squared."""
ROOM = 1 << 24
"""The bytes first set aside for outputs of unknown length. Other scratch may be 16 times that."""
BLOCK_WORK = 1 << 13
"""A grid has a block for this many operations a step, and is one block up to 8 times as many."""
