"""NumPy arrays over raw host addresses."""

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
    nbytes = prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    return np.asarray(_Window(address, nbytes, owner)).view(dtype).reshape(shape)
