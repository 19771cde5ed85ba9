"""The native kernels against NumPy, between guards, on every instruction set of this machine."""

import ctypes
import mmap
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import host
from ortgpu_helpers.moves import dispatch
from tests.kernels import support
from tests.support import assert_same, moving_scan, repeat_loop

CPU, NEVER = devices.get("cpu"), 1 << 60
on_every_instruction_set = pytest.mark.parametrize("isa", host.instruction_sets())
# These settings make small arrays take the paths of large ones: tiles, streaming and threads.
scales = st.fixed_dictionaries(
    {
        "tile_bytes": st.sampled_from([256, 1024, 8192]),
        "stream_bytes": st.sampled_from([0, NEVER]),
        "thread_bytes": st.sampled_from([NEVER, 1]),
    }
)
itemsizes = st.sampled_from([1, 2, 4, 8, 3, 16, 6, 12, 32, 64]) | st.integers(1, 140)
misalignments = st.tuples(support.offsets, support.offsets)


@on_every_instruction_set
@settings(max_examples=300)
@given(data=st.data(), itemsize=itemsizes, misalign=misalignments, scale=scales)
def test_transpose(isa, data, itemsize, misalign, scale):
    shape = data.draw(support.shapes(60_000 // itemsize))
    axes = data.draw(st.permutations(range(len(shape))))
    steps = data.draw(support.strided(len(shape)))
    with host.forcing(isa, **scale):
        support.check_transpose(CPU, shape, axes, itemsize, steps, misalign)


@on_every_instruction_set
@settings(max_examples=200)
@given(data=st.data(), itemsize=itemsizes, misalign=misalignments, scale=scales)
def test_concatenate(isa, data, itemsize, misalign, scale):
    shape = data.draw(support.shapes(20_000 // itemsize, 3))
    axis = data.draw(st.integers(0, len(shape) - 1))
    layout = st.tuples(st.just(1) | st.integers(0, shape[axis]), support.strided(len(shape)))
    runs = data.draw(st.lists(st.tuples(layout, st.integers(1, 5)), min_size=1, max_size=3))
    layouts = [layout for layout, count in runs for _ in range(count)]
    shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for length, _ in layouts]
    with host.forcing(isa, **scale):
        support.check_concatenate(CPU, shapes, axis, itemsize, [s for _, s in layouts], misalign)


@on_every_instruction_set
@settings(max_examples=100)
@given(
    nbytes=st.integers(0, 300) | st.integers(0, 9000),
    starts=st.lists(st.integers(0, 99), max_size=40),
    dst_offset=support.offsets,
    scale=scales,
)
def test_stack(isa, nbytes, starts, dst_offset, scale):
    with host.forcing(isa, **scale):
        support.check_stack(CPU, nbytes, starts, dst_offset)


@pytest.fixture(scope="module")
def fenced_bytes():
    """Random bytes between two pages that cannot be read."""
    page, size = mmap.PAGESIZE, 1 << 18
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    memory[:] = np.random.default_rng(0).integers(0, 256, memory.size)
    for fence in (memory[:page], memory[-page:]):
        address = ctypes.c_void_p(fence.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[page:-page]


@on_every_instruction_set
@pytest.mark.parametrize("stream_bytes", [0, NEVER])
@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 6, 8, 12])
def test_every_short_side_reads_only_its_source(isa, stream_bytes, itemsize, fenced_bytes):
    """Each short length has a separate kernel, or lies just past the range of those kernels."""
    with host.forcing(isa, tile_bytes=1024, stream_bytes=stream_bytes):
        for short in [*range(2, 19), 31, 33]:
            for shape, axes in [
                ((short, 75), (1, 0)),
                ((75, short), (1, 0)),
                ((9, 23, short), (2, 1, 0)),
                ((short, 41, 5), (2, 1, 0)),
            ]:
                for start in (0, fenced_bytes.size - itemsize * prod(shape)):
                    x = np.ndarray(shape, f"V{itemsize}", fenced_bytes, start)
                    assert oh.transpose(x, axes).tobytes() == x.transpose(axes).tobytes()
                    assert oh.stack(x, -1).tobytes() == np.moveaxis(x, 0, -1).tobytes()


@on_every_instruction_set
def test_rows_are_not_read_on_into_a_long_gap(isa):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 80 * page), np.uint8).reshape(40, 2, page)
    memory[:] = np.random.default_rng(0).integers(0, 256, memory.shape)
    for fence in memory[:, 1]:
        address = ctypes.c_void_p(fence.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    x = memory[:, 0, -5:]
    with host.forcing(isa, stream_bytes=0):
        assert_same(oh.transpose(x), x.T)


def random_array(shape, dtype="u1"):
    nbytes = prod(shape) * np.dtype(dtype).itemsize
    words = np.random.default_rng(0).bit_generator.random_raw(nbytes // 8 + 1)
    return np.ndarray(shape, dtype, words)


@on_every_instruction_set
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2101, 4099), (1, 0), "u1"),
        ((37, 11, 96, 61), (2, 0, 3, 1), "u4"),
        ((1500, 1111), (1, 0), "V3"),
        ((3, 700_001), (1, 0), "u2"),
        ((33, 5, 60_001), (1, 0, 2), "u1"),
    ],
)
def test_transpose_of_real_size(isa, shape, axes, dtype):
    x = random_array(shape, dtype)
    out = np.ones_like(x.transpose(axes), order="C")
    with host.forcing(isa):
        assert oh.transpose(x, axes, out=out).tobytes() == x.transpose(axes).tobytes()


@on_every_instruction_set
@pytest.mark.parametrize("threads", [NEVER, 1 << 21])
def test_concatenate_of_real_size(isa, threads):
    x = random_array((9_600_000,))
    flat, thin = [x[5:77], x, x[:100_001]], [x.reshape(-1, 6)[:, :4], x.reshape(-1, 6)[:, 3:]]
    for arrays, axis in ((flat, 0), (thin, 1)):
        want = np.concatenate(arrays, axis)
        with host.forcing(isa, thread_bytes=threads):
            assert_same(oh.concatenate(arrays, axis, out=np.ones_like(want)), want)


def test_rows_that_lie_gigabytes_apart():
    memory = mmap.mmap(-1, 9 << 30, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    x = np.frombuffer(memory, np.uint8).reshape(144, -1)[::-1, :1001]
    x[...] = random_array(x.shape)
    for stream_bytes in (0, NEVER):
        with host.forcing(host.instruction_set(), stream_bytes=stream_bytes):
            assert_same(oh.transpose(x), x.T)


def threads_started(call):
    """Return how many threads the native kernels start during `call`."""
    counter = ctypes.c_size_t.in_dll(host.library(), "ortgpu_threads_started")
    before = counter.value
    call()
    return counter.value - before


def test_threads_stay_within_the_affinity():
    x, cores = random_array((2048, 2048)), os.sched_getaffinity(0)
    assert threads_started(lambda: oh.transpose(x[:100])) == 0
    assert threads_started(lambda: oh.transpose(x)) == min(len(cores), 2) - 1
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert threads_started(lambda: oh.transpose(x)) == 0
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_the_slots_keep_to_a_session_s_threads_and_out_of_python(limit, monkeypatch):
    monkeypatch.delattr(dispatch, "transpose")
    monkeypatch.delattr(dispatch, "stack")
    options = ort.SessionOptions()
    options.intra_op_num_threads = limit
    keywords = {"device": "cpu", "loops": "helpers", "optimize": False}
    scan = oh.InferenceSession(moving_scan("uint8", 3, 2, 0), options, **keywords)
    loop = oh.InferenceSession(repeat_loop("uint8"), options, **keywords)
    x = random_array((512, 1024, 9))

    def run():
        assert_same(scan.run(None, {"x": x})[0], np.moveaxis(x, 2, 0))
        assert_same(loop.run(None, {"n": np.array(512), "x": x[0]})[1], np.stack([x[0]] * 512))

    # Each of the two moves is large enough for two threads, of which the caller is one.
    threads = min(len(os.sched_getaffinity(0)), limit or 2, 2)
    assert threads_started(run) == 2 * (threads - 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_calls_and_a_fork_among_them():
    x = random_array((2048, 2050))
    want = x.T.copy()

    def is_right(_=None):
        return np.array_equal(oh.transpose(x), want)

    assert is_right()
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(is_right, range(12))
        child = os.fork()
        if not child:
            signal.alarm(60)
            os._exit(0 if is_right() else 1)
        assert all(results) and os.waitpid(child, 0)[1] == 0


def test_a_long_move_lets_other_threads_run():
    x, out = random_array((1000, 1000)), np.empty((1000, 1000), "u1")
    go, ran = threading.Event(), []
    oh.transpose(x, out=out)
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Python then never takes the GIL away by itself.
    try:
        other.start()
        go.set()
        assert any(oh.transpose(x, out=out) is out and ran for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_no_reference_is_kept_or_lost():
    x, out, axes = np.ones((2, 3), ">i4"), np.empty((3, 2), ">i4"), [1, 0]
    arrays, srcs = [x, x], [x.ctypes.data]

    def calls():
        assert sys.getrefcount(oh.transpose(x, axes)) == sys.getrefcount(np.empty(1))
        oh.transpose(x, axes, out=out)
        oh.concatenate(arrays)
        oh.raw.stack(srcs, out.ctypes.data, x.nbytes, device="cpu")
        with pytest.raises(ValueError, match="out has shape"):
            oh.stack(arrays, out=out)
        return [sys.getrefcount(thing) for thing in (x, x.dtype, out, axes, arrays, srcs, *srcs)]

    assert calls() == calls() == calls()
