"""Runs each kernel family once at each width, on the emulator and on a GPU."""

import numpy as np
import pytest

from ortgpu_helpers import device as devices
from ortgpu_helpers import raw
from tests.kernels import support

widths = pytest.mark.parametrize("width", [1, 2, 4, 8, 16])


@widths
def test_rows(gpu, width):
    tuning = support.DEFAULT
    assert support.check_transpose(gpu, (5, 7, 3), (1, 0, 2), width, tuning=tuning) == {"rows"}


@widths
def test_tile(gpu, width):
    shape = {1: (240, 112), 2: (120, 232), 4: (60, 116)}.get(width, (60, 60))
    assert support.check_transpose(gpu, shape, (1, 0), width) == {"tile"}


@pytest.mark.parametrize(("pitch", "family"), [(258, "box"), (260, "tile")])
def test_tiles_need_rows_that_start_at_multiples_of_16_bytes(gpu, pitch, family):
    data, got = np.arange(256 * pitch, dtype=np.int32), np.empty((256, 256), np.int32)
    src, dst = gpu.allocate(data.nbytes, 0), gpu.allocate(got.nbytes, 0)
    call, strides = (src.ptr, dst.ptr, (256, 256), (1, 0), 4), (4 * pitch, 4)
    assert raw.plan_transpose(*call, src_strides=strides).launches[0].entry.startswith(family)
    gpu.upload(src.ptr, data, 0)
    raw.transpose(*call, src_strides=strides, device=gpu.name)
    gpu.download(got, dst.ptr, 0)
    assert (got == data.reshape(256, pitch)[:, :256].T).all()


@widths
def test_box(gpu, width):
    shape = (2, 67, 131) if width < 4 else (3, 17, 37)
    assert support.check_transpose(gpu, shape, (0, 2, 1), width, misalign=(width, 0)) == {"box"}


@widths
def test_columns(gpu, width):
    shapes = [(2100 // width, length) for length in (7, 0, 1, 3)]
    assert support.check_concatenate(gpu, shapes, 1, width) == {"columns"}


def test_pieces(gpu):
    assert support.check_transpose(gpu, (2, 3, 1001), (1, 0, 2), 1) == {"pieces"}
    assert support.check_concatenate(gpu, [(2, 2500), (2, 3), (2, 700)], 1, 1) == {"pieces"}


@pytest.mark.parametrize(("count", "nbytes"), [(3, 12), (33, 8), (441, 8), (16, 600), (33, 513)])
def test_stack_with_each_table(gpu, count, nbytes):
    assert support.check_stack(gpu, nbytes, [i % 17 for i in range(count)]) == 1


def test_calls_run_on_the_stream_given(gpu):
    data, got = np.arange(24, dtype=np.int32), np.zeros((3, 24), np.int32)
    stream = gpu.create_stream()
    src, dst = gpu.allocate(96, 0), gpu.allocate(3 * 96, 0)
    where = {"stream": stream, "device": gpu.name}
    gpu.upload(src.ptr, data, stream)
    raw.transpose(src.ptr, dst.ptr, (4, 6), None, 4, **where)
    raw.concatenate([src.ptr, src.ptr + 48], dst.ptr + 96, [(4, 3)] * 2, 1, 4, **where)
    raw.stack([src.ptr + 48, src.ptr], dst.ptr + 192, 48, **where)
    gpu.download(got, dst.ptr, stream)
    gpu.destroy_stream(stream)
    want = data.reshape(4, 6).T, np.hstack(data.reshape(2, 4, 3)), np.roll(data, 12)
    assert got.tolist() == [array.ravel().tolist() for array in want]


@pytest.mark.hardware
def test_a_graph_keeps_its_own_tables():
    import cupy

    data = cupy.zeros((5000, 8), np.int32)
    stacked, transposed, joined = (cupy.empty(40_000, np.int32) for _ in range(3))
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def calls():
        srcs = data.data.ptr + 32 * np.arange(5000, dtype=np.uint64)[::-1]
        raw.stack(srcs, stacked.data.ptr, 32, stream=stream)
        raw.transpose(data.data.ptr, transposed.data.ptr, (5000, 8), (1, 0), 4, stream=stream)
        raw.concatenate(srcs, joined.data.ptr, [(2, 4)] * 5000, 1, 4, stream=stream)
        srcs[:] = 0

    calls()  # Compiles and loads.
    stream.begin_capture()
    calls()
    graph = stream.end_capture()
    host = np.arange(40_000, dtype=np.int32).reshape(5000, 8)
    data.set(host, stream)
    graph.launch(stream)
    stream.synchronize()
    assert (stacked.get() == host[::-1].ravel()).all()
    assert (transposed.get() == host.T.ravel()).all()
    assert (joined.get() == np.hstack(host[::-1].reshape(5000, 2, 4)).ravel()).all()


@pytest.mark.hardware
@pytest.mark.parametrize("shape", [(4096, 4096), (4099, 4097), (1 << 22, 3)])
@pytest.mark.parametrize("width", [1, 2, 4])
def test_enough_blocks_to_race(shape, width):
    support.check_transpose(devices.get("cuda"), shape, (1, 0), width)
