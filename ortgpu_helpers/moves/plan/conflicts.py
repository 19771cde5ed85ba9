"""Takes the shared-memory offsets that warps access, and gives how badly their banks conflict.

The `box` and `columns` planners use this to compare paddings.
"""

import numpy as np
from numpy.typing import NDArray

from .hardware import SHARED_LINE_BYTES

Ints = NDArray[np.int64]


def mean_ways(offsets: Ints, word_bytes: int) -> NDArray[np.float64]:
    """Return, for each layout, the mean number of ways in which its requests conflict.

    `offsets` is in bytes, and has the shape [layout, ..., lane]. A request conflicts in n ways if
    its busiest bank must serve n different words, so a result of 1 means that nothing conflicts.
    """
    banks = SHARED_LINE_BYTES // word_bytes  # This is also the number of lanes in one request.
    words = np.sort((offsets // word_bytes).reshape(-1, banks))  # [request, lane]
    is_first_use = np.diff(words, prepend=-1) != 0  # Lanes that want the same word share an access.
    # Give each request its own range of bins, so that one `bincount` serves them all.
    bins = words % banks + banks * np.arange(len(words))[:, None]
    words_per_bank = np.bincount(bins[is_first_use], minlength=words.size).reshape(-1, banks)
    ways = words_per_bank.max(axis=1)
    return np.asarray(ways.reshape(len(offsets), -1).mean(axis=1))
