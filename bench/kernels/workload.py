"""Puts a case's data on a GPU, and checks each contender's result before it is timed."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from ortgpu_helpers import device
from ortgpu_helpers.moves.plan.hardware import VECTOR_BYTES, ceil_div

from .cases import GUARD_BYTES, POISON, Case

_SOURCE = Path(__file__).with_name("support.cu").read_text(encoding="utf-8")
BLOCK_THREADS = 256  # For every kernel of support.cu.
_BLOCKS_PER_MULTIPROCESSOR = 8  # That many blocks fill one.


class Card:
    """A GPU with the kernels of support.cu. It uses the stream that is current at its creation."""

    def __init__(self, gpu: device.Gpu, *, flush: bool) -> None:
        self.gpu = gpu
        self.stream = cupy.cuda.get_current_stream()
        cache_bytes = cupy.cuda.runtime.getDeviceProperties(gpu.index)["l2CacheSize"]
        self._scratch = cupy.zeros(4 * cache_bytes if flush else 4096, np.uint8)
        self._differs = cupy.zeros(1, np.int32)

    def launch(self, entry: str, blocks: int, *args: Any) -> None:
        """Launch a kernel of support.cu. A Python integer is passed as 64 bits."""
        values = tuple(np.uint64(arg) if isinstance(arg, int) else arg for arg in args)
        kernel = self.gpu.load(_SOURCE, (), entry)
        self.gpu.launch(kernel, (blocks,), (BLOCK_THREADS,), values, 0, self.stream.ptr)

    def blocks(self, count: int) -> int:
        """Return the blocks for a kernel that loops over `count` elements."""
        full_gpu = _BLOCKS_PER_MULTIPROCESSOR * self.gpu.limits.multiprocessors
        return min(ceil_div(count, BLOCK_THREADS), full_gpu)

    def flush(self) -> None:
        """Evict everything from the L2 cache. This also lets the host get ahead of the GPU."""
        half = self._scratch.size // (2 * VECTOR_BYTES) * VECTOR_BYTES
        self._compare(self._scratch[:half], self._scratch[half : 2 * half])

    def are_equal(self, a: Any, b: Any) -> bool:
        self._differs.fill(0)
        self._compare(a, b)
        return not self._differs.get()[0]

    def _compare(self, a: Any, b: Any) -> None:
        """Queue a kernel that reads both arrays, and sets `_differs` if they differ."""
        count = a.nbytes // VECTOR_BYTES
        self.launch(
            "compare", self.blocks(count), a.data.ptr, b.data.ptr, count, self._differs.data.ptr
        )


class Workload:
    """A case's random inputs on the GPU, its output, and the result that CuPy gives."""

    def __init__(self, card: Card, case: Case) -> None:
        self.card, self.case, self.dtype = card, case, case.opaque_type
        self.pool = cupy.empty(case.pool.nbytes, np.uint8)
        words = self.pool.size // 8
        card.launch("randomize", card.blocks(words), self.pool.data.ptr, words)
        self._guarded, self.out = self._new_output()
        self._expected, reference = self._new_output()
        self.with_cupy(reference)

    @cached_property
    def inputs(self) -> list[Any]:
        layouts = zip(
            self.case.pool.starts.tolist(), self.case.inputs, self.case.strides, strict=True
        )
        return [
            cupy.ndarray(shape, self.dtype, self.pool.data + start, strides)
            for start, shape, strides in layouts
        ]

    def with_cupy(self, out: Any) -> None:
        """Do the move with CuPy, into `out`."""
        if self.case.op == "transpose":
            cupy.copyto(out, self.inputs[0].transpose(self.case.axes))
        elif self.case.op == "stack":  # `cupy.stack` does the same, after a Python loop.
            cupy.concatenate(self.inputs, 0, out=out.reshape(-1, *self.case.shape[1:]))
        else:
            cupy.concatenate(self.inputs, self.case.axis, out=out)

    def is_right(self, run: Callable[[], Any]) -> bool:
        """Return whether `run` gives CuPy's result bit for bit, and leaves the guards intact."""
        self._poison(self._guarded)
        result = run()
        if result is not None:
            result = cupy.asarray(result)
            if not result.flags.c_contiguous or result.shape != self.out.shape:
                return False
            cupy.copyto(self.out, result)
        return self.card.are_equal(self._guarded, self._expected)

    def _new_output(self) -> tuple[Any, Any]:
        """Return a poisoned buffer, and an output array that lies between its guards."""
        nbytes = ceil_div(self.case.nbytes, VECTOR_BYTES) * VECTOR_BYTES
        guarded = cupy.empty(nbytes + 2 * GUARD_BYTES, np.uint8)
        self._poison(guarded)
        return guarded, cupy.ndarray(self.case.output_shape, self.dtype, guarded.data + GUARD_BYTES)

    def _poison(self, array: Any) -> None:
        self.card.gpu.fill(array.data.ptr, POISON, array.nbytes, self.card.stream.ptr)
