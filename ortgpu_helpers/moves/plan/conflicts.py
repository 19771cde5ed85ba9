"""Counts the bank conflicts of shared memory, so that a planner can pad against them."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def ways(offsets: Ints, word: int) -> NDArray[np.float64]:
    """For offsets [layout, ..., lane], the mean of the most words that share a bank."""
    banks = 128 // word  # and the lanes that are served together
    words = np.sort((offsets // word).reshape(-1, banks))
    distinct = np.diff(words, prepend=-1) != 0
    slots = words % banks + banks * np.arange(len(words))[:, None]
    worst = np.bincount(slots[distinct], minlength=words.size).reshape(-1, banks).max(axis=1)
    return np.asarray(worst.reshape(len(offsets), -1).mean(axis=1))
