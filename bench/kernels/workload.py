"""A case's data on the GPU, and the check that every contender passes before it is timed."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from ortgpu_helpers import device
from ortgpu_helpers.moves.plan.axes import ceil_div

from .cases import Case

_SOURCE = Path(__file__).with_name("support.cu").read_text(encoding="utf-8")
_GUARD, _POISON = 256, 0xCD


class Card:
    """The GPU. Everything runs on the stream that is current when this is made."""

    def __init__(self, gpu: device.Gpu, *, flush: bool) -> None:
        self.gpu = gpu
        self.stream = cupy.cuda.get_current_stream()
        cache = cupy.cuda.runtime.getDeviceProperties(gpu.index)["l2CacheSize"]
        self._scratch = cupy.zeros(4 * cache if flush else 4096, np.uint8)
        self._flag = cupy.zeros(1, np.int32)

    def launch(self, entry: str, blocks: int, *args: Any) -> None:
        """One of support.cu's kernels. A Python integer stands for eight bytes."""
        values = tuple(np.uint64(arg) if isinstance(arg, int) else arg for arg in args)
        kernel = self.gpu.load(_SOURCE, (), entry)
        self.gpu.launch(kernel, (blocks,), (256,), values, 0, self.stream.ptr)

    def blocks(self, count: int) -> int:
        return min(ceil_div(count, 256), 8 * self.gpu.limits.multiprocessors)

    def flush(self) -> None:
        """Push everything out of the L2 cache. Meanwhile the host gets ahead of the GPU."""
        half = self._scratch.size // 32 * 16
        self._compare(self._scratch[:half], self._scratch[half : 2 * half])

    def same(self, a: Any, b: Any) -> bool:
        self._flag.fill(0)
        self._compare(a, b)
        return not self._flag.get()[0]

    def _compare(self, a: Any, b: Any) -> None:
        count = a.nbytes // 16
        self.launch(
            "compare", self.blocks(count), a.data.ptr, b.data.ptr, count, self._flag.data.ptr
        )


class Workload:
    def __init__(self, card: Card, case: Case) -> None:
        self.card, self.case, self.dtype = card, case, case.opaque_type
        self.pool = cupy.empty(case.pool[1], np.uint8)
        words = self.pool.size // 8
        card.launch("randomize", card.blocks(words), self.pool.data.ptr, words)
        self._guarded, self.out = self._output()
        self._right, reference = self._output()
        self.with_cupy(reference)

    @cached_property
    def inputs(self) -> list[Any]:
        layouts = zip(self.case.pool[0].tolist(), self.case.inputs, self.case.strides, strict=True)
        return [
            cupy.ndarray(shape, self.dtype, self.pool.data + start, strides)
            for start, shape, strides in layouts
        ]

    def with_cupy(self, out: Any) -> None:
        if self.case.op == "transpose":
            cupy.copyto(out, self.inputs[0].transpose(self.case.axes))
        elif self.case.op == "stack":  # `cupy.stack` does the same, after a Python loop.
            cupy.concatenate(self.inputs, 0, out=out.reshape(-1, *self.case.shape[1:]))
        else:
            cupy.concatenate(self.inputs, self.case.axis, out=out)

    def is_right(self, run: Callable[[], Any]) -> bool:
        """Bit for bit what CuPy gives, with the guards intact. `run` may return a new array."""
        self._poison(self._guarded)
        if (result := run()) is not None:
            result = cupy.asarray(result)
            if not result.flags.c_contiguous or result.shape != self.out.shape:
                return False
            cupy.copyto(self.out, result)
        return self.card.same(self._guarded, self._right)

    def _output(self) -> tuple[Any, Any]:
        guarded = cupy.empty(ceil_div(self.case.nbytes, 16) * 16 + 2 * _GUARD, np.uint8)
        self._poison(guarded)
        return guarded, cupy.ndarray(self.case.output_shape, self.dtype, guarded.data + _GUARD)

    def _poison(self, array: Any) -> None:
        self.card.gpu.fill(array.data.ptr, _POISON, array.nbytes, self.card.stream.ptr)
