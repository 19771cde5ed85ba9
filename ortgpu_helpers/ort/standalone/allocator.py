"""Standalone mode's stream-ordered allocator.

ORT frees a block as soon as the last kernel that uses it is queued. The block is then stamped with
each stream that may still be working on it, and is handed out again only where every stamp is
known to come first.
"""

import threading
from collections import defaultdict
from typing import NamedTuple

from ...device import counters
from ..capi import native
from ..capi.native import Struct, slot
from .streams import Stamp, Stream, Streams

_MOST_WAITING = 16  # With this many free blocks of a size still in use, wait instead of growing.


class _Free(NamedTuple):
    address: int
    stamps: list[Stamp]


def _size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that nearby shapes share blocks."""
    step = max(256, 1 << nbytes.bit_length() >> 4)
    return max(step, -(-nbytes // step) * step)


class Allocator(Struct):
    layout = "OrtAllocator"

    def __init__(self, streams: Streams, info: int, counts: counters.Counts | None) -> None:
        super().__init__(Info=info)
        self._streams, self._gpu, self.counts = streams, streams.gpu, counts
        self._lock = threading.RLock()  # The collector may free a block in the middle of a call.
        self._sizes: dict[int, int] = {}  # of every block held, free or not
        self._free: defaultdict[int, list[_Free]] = defaultdict(list)
        self._held = self._used = self._peak = 0

    @slot("Alloc", native.MEMORY)
    def allocate(self, nbytes: int) -> int:
        return self._take(nbytes, None)

    @slot("AllocOnStream", native.MEMORY)
    def allocate_on_stream(self, nbytes: int, outer: int) -> int:
        return self._take(nbytes, self._streams.inside(outer))

    @slot("Free", native.PLAIN)
    def free(self, address: int) -> None:
        if address:
            block = _Free(address, self._streams.stamps())
            with self._lock:
                self._used -= self._sizes[address]
                self._free[self._sizes[address]].append(block)

    def release(self) -> None:
        super().release()
        self._trim()

    def _take(self, nbytes: int, stream: Stream | None) -> int:
        size = _size_class(nbytes)
        address = self._reuse(size, stream) or self._grow(size)
        with self._lock:
            self._used += size
            self._peak = max(self._peak, self._used)
        return address

    def _reuse(self, size: int, stream: Stream | None) -> int:
        with self._lock:
            blocks = self._free[size]
            for index in reversed(range(len(blocks))):
                if all(stamp.precedes(stream) for stamp in blocks[index].stamps):
                    return blocks.pop(index).address
            if len(blocks) < _MOST_WAITING:
                return 0
            oldest = blocks.pop(0)
        _outwait(oldest)
        return oldest.address

    def _grow(self, size: int) -> int:
        # Shapes that keep changing leave blocks that nothing asks for again.
        if self._held - self._used > 4 * max(self._peak, 64 << 20):
            self._trim()
        try:
            address = self._gpu.malloc(size)
        except MemoryError:
            self._trim()
            address = self._gpu.malloc(size)
        with self._lock:
            self._sizes[address] = size
            self._held += size
        return address

    def _trim(self) -> None:
        """Give every free block back to the device."""
        with self._lock:
            free, self._free = self._free, defaultdict(list)
        for block in (block for blocks in free.values() for block in blocks):
            _outwait(block)
            with self._lock:
                self._held -= self._sizes.pop(block.address)
            self._gpu.free(block.address)


def _outwait(block: _Free) -> None:
    for stamp in block.stamps:
        if not stamp.over:
            stamp.stream.flush()


class Shared(Struct):
    """The allocator that ORT shares among sessions and users, whose streams we cannot see.

    It keeps no pool: the driver's free waits for whatever still uses the memory.
    """

    layout = "OrtAllocator"

    def __init__(self, streams: Streams, info: int) -> None:
        super().__init__(Info=info)
        self._streams = streams

    @slot("Alloc", native.MEMORY)
    def allocate(self, nbytes: int) -> int:
        return self._streams.gpu.malloc(max(nbytes, 1))

    @slot("Free", native.PLAIN)
    def free(self, address: int) -> None:
        if address:
            _outwait(_Free(address, self._streams.stamps()))
            self._streams.gpu.free(address)


class Decoy(Struct):
    """What a guest offers: ORT insists on an allocator, but this one's device is nobody's."""

    layout = "OrtAllocator"

    def __init__(self, info: int) -> None:
        super().__init__(Info=info, Alloc=0, Free=0)
