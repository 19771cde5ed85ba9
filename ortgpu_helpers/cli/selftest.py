"""`doctor`'s self-test: each kernel family, the two slots and a fused loop, against NumPy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..device import Gpu
from ..moves import dispatch
from . import samples
from .demo import try_sample

Extents = tuple[int, ...]


def _compare(
    gpu: Gpu,
    shapes: Sequence[Extents],
    dtype: str,
    move: Callable[[list[int], int, int], None],
    reference: Callable[[list[Any]], Any],
) -> str:
    """Run `move(sources, target, itemsize)` on random arrays. Return what is wrong, or ""."""
    random = np.random.default_rng(0)
    arrays = [random.integers(1, 255, shape).astype(dtype) for shape in shapes]
    buffers = [gpu.allocate(array.nbytes, 0) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        gpu.upload(buffer.ptr, array, 0)
    wanted = reference(arrays)
    out, got = gpu.allocate(wanted.nbytes, 0), np.empty(wanted.shape, dtype)
    gpu.fill(out.ptr, 0, wanted.nbytes, 0)
    move([buffer.ptr for buffer in buffers], out.ptr, wanted.itemsize)
    gpu.download(got, out.ptr, 0)
    wrong = np.count_nonzero(got != wanted)
    return f"{wrong:,} of {got.size:,} items are wrong" if wrong else ""


def _transpose(gpu: Gpu, shape: Extents, axes: Extents, dtype: str) -> str:
    def move(sources: list[int], to: int, size: int) -> None:
        dispatch.transpose(gpu, sources[0], to, shape, axes, size, None, 0)

    return _compare(gpu, [shape], dtype, move, lambda arrays: arrays[0].transpose(axes))


def _concatenate(gpu: Gpu, shapes: Sequence[Extents], axis: int, dtype: str) -> str:
    def move(sources: list[int], to: int, size: int) -> None:
        dispatch.concatenate(gpu, sources, to, shapes, axis, size, None, 0)

    return _compare(gpu, shapes, dtype, move, lambda arrays: np.concatenate(arrays, axis))


def _stack(gpu: Gpu, count: int, length: int, dtype: str) -> str:
    def move(sources: list[int], to: int, size: int) -> None:
        dispatch.stack(gpu, sources, to, length * size, 0)

    return _compare(gpu, [(length,)] * count, dtype, move, np.stack)


def tests(gpu: Gpu) -> dict[str, Callable[[], str]]:
    """Return the tests by title. Each returns what is wrong, or "". Shapes pick the kernel."""
    return {
        "rows": partial(_transpose, gpu, (9, 20, 256), (1, 0, 2), "f4"),
        "tiles": partial(_transpose, gpu, (256, 384), (1, 0), "f4"),
        "packed bytes": partial(_transpose, gpu, (256, 512), (1, 0), "u1"),
        "odd pitches": partial(_transpose, gpu, (259, 301), (1, 0), "u2"),
        "skinny axes": partial(_transpose, gpu, (20000, 3), (1, 0), "f4"),
        "tiny axes": partial(_transpose, gpu, (3,) * 9, tuple(range(8, -1, -1)), "f8"),
        "stack": partial(_stack, gpu, 300, 64, "f4"),
        "odd stack": partial(_stack, gpu, 5, 20001, "u1"),
        "ragged": partial(_concatenate, gpu, [(3, 9000), (3, 1001), (3, 4000)], 1, "f4"),
        "thin columns": partial(_concatenate, gpu, [(5000, 4), (5000, 1), (5000, 1)], 1, "f4"),
        "ConcatOutput": lambda: try_sample(samples.loop(), gpu.name, "helpers")[0],
        "Transpose": lambda: try_sample(samples.scan(), gpu.name, "helpers")[0],
        "fused loop": lambda: try_sample(samples.scan(), gpu.name, "fused")[0],
    }
