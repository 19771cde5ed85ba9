"""Runs a move on a device, between guard bytes, and compares every byte with NumPy's.

`misalign` gives the bytes by which the sources, and the output, lie past a 32-byte boundary.
`steps` makes a source strided: see `strided_view`.
"""

from dataclasses import replace
from math import prod

import numpy as np
from hypothesis import strategies as st

from ortgpu_helpers import raw
from ortgpu_helpers.device import Gpu, counters
from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.moves.plan import checks, concatenate, transpose
from ortgpu_helpers.moves.plan.tuning import DEFAULT

GUARD, POISON = 64, 0xCD
# This tuning sends small arrays to the kernels that large ones get.
AS_IF_LARGE = replace(DEFAULT, small_bytes=0)

itemsizes = st.sampled_from([1, 2, 4, 8, 16]) | st.integers(1, 16)
offsets = st.just(0) | st.sampled_from([16, 8, 4, 2]) | st.integers(0, 31)
extents = st.sampled_from([1, 2, 3, 4, 8, 16, 32, 64]) | st.integers(1, 70) | st.integers(1, 1100)


@st.composite
def shapes(draw, items, max_rank=6):
    """Draw a shape with at most this many items."""
    shape = []
    for _ in range(draw(st.integers(1, max_rank))):
        shape.append(min(draw(extents), max(1, items // prod(shape))))
    return tuple(draw(st.permutations(shape)))


def strided(rank):
    """Return a strategy for the `steps` of `strided_view`."""
    step = st.just(1) | st.sampled_from([1, -1, 2, -3, 0, "pad"])
    return st.none() | st.lists(step, min_size=rank, max_size=rank)


class Pool:
    """Random bytes that hold the inputs and the output, on the host and on a device."""

    def __init__(self, device, nbytes):
        self.device, self.used = device, 0
        unaligned = np.empty(nbytes + 2048, np.uint8)
        self.host = unaligned[-unaligned.ctypes.data % 256 :][: nbytes + 1792]
        self.host[:] = np.frombuffer(np.random.default_rng(0).bytes(self.host.size), np.uint8)
        self.base = self.host.ctypes.data
        if isinstance(device, Gpu):
            self.buffer = device.allocate(self.host.size, 0)
            self.base = self.buffer.ptr

    def take(self, shape, itemsize, offset=0):
        """Return the next free part of the pool as an array, with a guard before it."""
        start = (self.used + GUARD + 31) // 32 * 32 + offset
        self.used = start + prod(shape) * itemsize
        return np.ndarray(shape, f"V{itemsize}", self.host, start)

    def address(self, view):
        """Return the device's address of a view of the host's copy."""
        return self.base + view.ctypes.data - self.host.ctypes.data

    def check(self, want, offset, run):
        """Assert that `run(dst)` writes `want` and no other byte, and return its result."""
        out = self.take((want.nbytes,), 1, offset).view(np.uint8)
        out[:] = POISON
        start = self.used - want.nbytes
        expected = self.host.copy()
        expected[start : self.used] = np.frombuffer(want.tobytes(), np.uint8)
        on_gpu = isinstance(self.device, Gpu)
        if on_gpu:
            self.device.upload(self.base, self.host, 0)
        result = run(self.base + start)
        if on_gpu:
            self.device.download(self.host, self.base, 0)
        wrong = np.flatnonzero(self.host != expected) - start
        assert not wrong.size, f"{wrong.size} wrong bytes of {want.nbytes}, first at {wrong[:5]}"
        return result


def pool_bytes(shapes, itemsize, steps):
    """Return the size of a pool that holds these strided inputs and the output."""
    items = sum(map(prod, shapes)) + sum(map(prod, map(storage_shape, shapes, steps)))
    return items * itemsize + (GUARD + 64) * len(shapes)


def storage_shape(shape, steps):
    """Return the shape of the contiguous array that `strided_view` slices."""
    pairs = zip(shape, steps or [1] * len(shape), strict=True)
    return [n + 1 if step in (0, "pad") else n * abs(step) for n, step in pairs]


def strided_view(pool, shape, itemsize, steps, offset):
    """Return a view with a step along each axis: 0 broadcasts, and "pad" leaves one item out."""
    storage = pool.take(storage_shape(shape, steps), itemsize, offset)
    if not steps:
        return storage
    special = {"pad": slice(-1), 0: slice(1)}
    index = [special.get(step, slice(None, None, step)) for step in steps]
    return np.broadcast_to(storage[tuple(index)], shape)


def check_transpose(device, shape, axes, itemsize, steps=None, misalign=(0, 0), tuning=AS_IF_LARGE):
    """Check a transpose. On a GPU, return the kernel families that ran."""
    src_offset, dst_offset = misalign
    pool = Pool(device, pool_bytes([shape], itemsize, [steps]))
    view = strided_view(pool, shape, itemsize, steps, src_offset)

    def run(dst):
        call = pool.address(view), dst, shape, axes, itemsize, view.strides
        if not isinstance(device, Gpu):
            return dispatch.transpose(device, *call, 0)
        job, srcs, _ = checks.transpose(*call)
        plan = transpose.steps(job, checks.alignment(srcs[0]), checks.alignment(dst), tuning)
        dispatch.launch(device, plan, srcs, dst, 0)
        return families(plan)

    return pool.check(view.transpose(axes), dst_offset, run)


def check_concatenate(device, shapes, axis, itemsize, steps=None, misalign=(0, 0)):
    """Check a concatenate. On a GPU, return the kernel families that ran."""
    steps = steps or [None] * len(shapes)
    src_offset, dst_offset = misalign
    pool = Pool(device, pool_bytes(shapes, itemsize, steps))
    views = [
        strided_view(pool, s, itemsize, step, src_offset)
        for s, step in zip(shapes, steps, strict=True)
    ]

    def run(dst):
        srcs, strides = [pool.address(v) for v in views], [v.strides for v in views]
        if not isinstance(device, Gpu):
            return dispatch.concatenate(device, srcs, dst, shapes, axis, itemsize, strides, 0)
        job, srcs, _, src_alignment = checks.concatenate(srcs, dst, shapes, axis, itemsize, strides)
        plan = concatenate.steps(job, src_alignment, checks.alignment(dst), AS_IF_LARGE)
        dispatch.launch(device, plan, srcs, dst, 0)
        return families(plan)

    return pool.check(np.concatenate(views, axis), dst_offset, run)


def check_stack(device, nbytes, starts, dst_offset=0):
    """Check a stack, and return its number of launches. Equal `starts` share one buffer."""
    pool = Pool(device, (len(set(starts)) + len(starts)) * nbytes + 128 * len(set(starts)))
    buffers = {start: pool.take((nbytes,), 1, start % 32) for start in sorted(set(starts))}
    srcs = np.array([pool.address(buffers[start]) for start in starts], np.uint64)
    want = np.frombuffer(b"".join(buffers[start].tobytes() for start in starts), np.uint8)
    with counters.counting() as counts:
        pool.check(want, dst_offset, lambda dst: raw.stack(srcs, dst, nbytes, device=device.name))
    return counts["launches"]


def families(steps):
    return {step.family for step in steps}
