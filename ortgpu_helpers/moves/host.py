"""The three moves on host memory, by NumPy and plain copies. The arguments are already checked."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..device.base import Array
from .plan.checks import Concatenation, Transposition
from .plan.launch import Pointers

_GATHERED_BYTES = 16384  # inputs below this size are copied by one call, not one call each
_GATHER_FROM = 16  # inputs
_SCRATCH_BYTES = 1 << 18


def transpose(job: Transposition, src: int, dst: int) -> None:
    if job.nbytes:
        moved = _view(src, job.shape, job.strides, job.itemsize).transpose(job.axes)
        _view(dst, moved.shape, None, job.itemsize)[...] = moved


def concatenate(job: Concatenation, srcs: Pointers, dst: int) -> None:
    if job.nbytes:
        inputs = zip(srcs.tolist(), job.sources, strict=True)
        views = [_view(src, *source, job.itemsize) for src, source in inputs]
        np.concatenate(views, job.axis, out=_view(dst, job.shape, None, job.itemsize))


def stack(srcs: Pointers, dst: int, nbytes: int) -> None:
    if not nbytes:
        return
    if nbytes >= _GATHERED_BYTES or len(srcs) < _GATHER_FROM:
        for i, src in enumerate(srcs.tolist()):
            ctypes.memmove(dst + i * nbytes, src, nbytes)
        return
    # Item i of this view starts i bytes above the lowest input. Only the inputs are ever read.
    addresses = np.frombuffer(srcs, np.int64)
    lowest = int(addresses.min())
    memory = _view(lowest, (int(addresses.max()) - lowest + 1,), (1,), nbytes)
    out, batch = _view(dst, (len(srcs),), None, nbytes), _SCRATCH_BYTES // nbytes
    for first in range(0, len(srcs), batch):
        out[first : first + batch] = memory[addresses[first : first + batch] - lowest]


def _view(address: int, shape: Sequence[int], strides: Any, itemsize: int) -> Array:
    """Opaque items. NumPy copies integers faster, where one has the size."""
    kind = "u" if itemsize in (1, 2, 4, 8) else "V"
    interface = {"data": (address, False), "shape": shape, "strides": strides, "version": 3}
    owner = SimpleNamespace(__array_interface__=interface | {"typestr": f"={kind}{itemsize}"})
    return np.asarray(owner)
