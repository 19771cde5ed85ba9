"""Arrays that lie between unmapped pages, so that a stray access on the CPU ends the process."""

import ctypes
import mmap

import numpy as np

_MARGIN = 256 * mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def between_unmapped_pages(array, at_end=True):
    """A copy that touches the unmapped pages after it, or else those before it."""
    array = np.asarray(array)
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _MARGIN), np.uint8)
    for margin in 0, _MARGIN + size:
        assert _mprotect(memory.ctypes.data + margin, _MARGIN, 0) == 0
    start = _MARGIN + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
