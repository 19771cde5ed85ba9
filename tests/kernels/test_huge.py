"""Tests offsets and counts past 2^32, at little cost.

Arrays lie in sparse memory. Where a launch has millions of blocks, only the last few run.
"""

import mmap
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortgpu_helpers import device as devices
from ortgpu_helpers import raw
from ortgpu_helpers.moves.plan.packing import INDEX_LIMIT, divisor
from ortgpu_helpers.moves.plan.variants import box

LAST_BLOCKS = 3
MAP_NORESERVE = 0x4000


def sparse(nbytes):
    """Return an array of zeros whose pages take memory only once they are written."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def randomize(view):
    view[...] = np.random.default_rng(0).integers(1, 256, view.shape)


def run_last_blocks(plan, family):
    """Run only the last blocks of a plan, by adding an offset to the kernel's block number."""
    gpu, (launch,) = devices.get("emulator"), plan.launches
    assert launch.entry.startswith(family)
    skip = f"#define blockIdx (uint3{{blockIdx.x + {launch.grid[0] - LAST_BLOCKS}u}})\n"
    kernel = gpu.load(skip + launch.source, launch.options, launch.entry)
    gpu.launch(kernel, (LAST_BLOCKS,), launch.block, launch.args, launch.shared_bytes)


@pytest.mark.parametrize(
    ("shape", "axes", "corner", "family"),
    [
        ((65536, 66560), (1, 0), (128, 128), "tile"),
        ((65537, 66561), (1, 0), (64, 64), "box"),
        (((1 << 32) + 5, 3), (1, 0), (1000, 3), "box"),
        ((4099, 2053, 1024), (1, 0, 2), (4, 1, 1024), "rows"),
        ((2053, 1031, 4097), (1, 0, 2), (2, 1, 4097), "pieces"),
    ],
)
def test_the_far_corner_of_a_transpose(shape, axes, corner, family):
    source = sparse(prod(shape)).reshape(shape)
    out = sparse(prod(shape)).reshape([shape[axis] for axis in axes])
    index = [slice(-extent, None) for extent in corner]
    randomize(source[tuple(index)])
    run_last_blocks(raw.plan_transpose(source.ctypes.data, out.ctypes.data, shape, axes, 1), family)
    assert (out[tuple(index[axis] for axis in axes)] == source[tuple(index)].transpose(axes)).all()


@pytest.mark.parametrize(
    ("rows", "lengths", "family"),
    [(1, (5, (1 << 32) + 77, 9), "pieces"), ((1 << 32) + 3, (2, 1), "columns")],
)
def test_the_far_end_of_a_concatenate(rows, lengths, family):
    inputs = [sparse(rows * length).reshape(rows, length) for length in lengths]
    out = sparse(rows * sum(lengths)).reshape(rows, -1)
    ends = [array[-100:, -4000:] for array in inputs]
    for end in ends:
        randomize(end)
    srcs, shapes = [array.ctypes.data for array in inputs], [array.shape for array in inputs]
    run_last_blocks(raw.plan_concatenate(srcs, out.ctypes.data, shapes, 1, 1), family)
    # A piece's last few bytes are its first block's work, and that has not run.
    got, want = out[-100:, -3000:], np.hstack(ends)[:, -3000:]
    assert ((got == want) | (got == 0)).all()
    assert np.count_nonzero(got) > got.size - 32


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 40), (1, 0)), ((128, 128), (1, 0)), ((401, 399), (1, 0)), ((3, 3001), (0, 1))],
)
def test_rows_that_lie_gigabytes_apart(shape, axes, sign):
    pitch = (9 << 30) // shape[0] // 16 * 16
    source = sparse(pitch * shape[0]).reshape(-1, pitch)[::sign, : shape[1]]
    randomize(source)
    out = np.zeros(prod(shape) + 16, np.uint8)
    out = out[-out.ctypes.data % 16 :][: prod(shape)]
    where = {"src_strides": source.strides, "device": "emulator"}
    raw.transpose(source.ctypes.data, out.ctypes.data, shape, axes, 1, **where)
    assert out.tobytes() == source.transpose(axes).tobytes()


DIVIDE = """
extern "C" __global__ void divide(const Divisor by, u32* numbers) {
  u32 n = numbers[threadIdx.x];
  numbers[blockDim.x + threadIdx.x] = by.split(n);
  numbers[threadIdx.x] = n;
}
"""
near_powers = st.builds(lambda p, d: 2**p + d, st.integers(1, 30), st.integers(-1, 1))


@given(st.lists(near_powers | st.integers(1, INDEX_LIMIT - 1), min_size=10, max_size=10))
def test_division_is_exact_to_the_ends_of_its_range(values):
    gpu, top = devices.get("emulator"), INDEX_LIMIT - 1
    kernel = gpu.load(box(4).source + DIVIDE, box(4).options, "divide")
    for value in (1, top, *values):
        last = top // value * value
        numbers = [0, 1, value - 1, value, last - 1, last, top - 1, top]
        both = np.array([numbers, numbers], np.uint32)
        gpu.launch(kernel, (1,), (8,), (np.void(divisor(value)), np.uint64(both.ctypes.data)))
        assert list(zip(*both.tolist(), strict=True)) == [divmod(n, value) for n in numbers]
