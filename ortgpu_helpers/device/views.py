"""Takes a raw address in host memory, and gives a NumPy array over it."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np


class _Window:
    """Shows an address to NumPy, and holds its owner."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def host_view(address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: object) -> Any:
    """Return a contiguous array at an address, which keeps `owner` alive."""
    nbytes = prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    return np.asarray(_Window(address, nbytes, owner)).view(dtype).reshape(shape)


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides in bytes of a C-contiguous array."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))
