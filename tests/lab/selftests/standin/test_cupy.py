"""Real CuPy on the stand-ins, with its kernels executed by ptxlab."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import numpy as np
import pytest
import standin
from cupy.cuda import driver, runtime

SCALE = """struct Job { const float* in; int n; float by; };
extern "C" __global__ void scale(Job job, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < job.n) out[i] = job.in[i] * job.by;
}"""
JOB = np.dtype([("in", "u8"), ("n", "i4"), ("by", "f4")])


def scale(source: int, target: int, n: int, cooperative: bool = False, **options) -> None:
    kernel = cp.RawKernel(SCALE, "scale", enable_cooperative_groups=cooperative)
    job = np.array((source, n, 3), JOB)[()]
    kernel((-(-n // 64),), (64,), (job, np.uint64(target)), **options)


def test_cupys_own_kernels_match_numpy() -> None:
    host = np.arange(2 * 3 * 5, dtype=np.float16).reshape(2, 3, 5)
    a = cp.asarray(host)
    assert np.array_equal(cp.ascontiguousarray(a.transpose()).get(), host.transpose())
    for count in (2, 20):  # Many inputs go through a table of pointers in device memory.
        assert np.array_equal(cp.concatenate([a] * count, 1).get(), np.hstack([host] * count))


@pytest.mark.parametrize("cooperative", [False, True])
def test_a_raw_kernel_runs_on_the_given_stream_and_is_counted(cooperative: bool) -> None:
    host, stream = np.arange(256, dtype=np.float32), cp.cuda.Stream(non_blocking=True)
    a, out = cp.asarray(host), cp.empty(256, np.float32)
    scale(a.data.ptr, out.data.ptr, 256, cooperative, stream=stream)
    cp.cuda.Stream.null.wait_event(event := stream.record())
    assert event.done and np.array_equal(out.get(), host * 3)
    launch = standin.launches[-1]
    assert (launch.entry, launch.grid, launch.stream) == ("scale", (4, 1, 1), stream.ptr)
    assert (launch.report.store.bytes, launch.report.store.efficiency) == (1024, 1)
    assert standin.counters(stream.ptr) == standin.Counters(launches=1)


def test_kernels_run_on_other_threads() -> None:
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: int(cp.arange(n).sum()), range(100, 116))
    assert list(sums) == [n * (n - 1) // 2 for n in range(100, 116)]


def test_the_pool_reuses_blocks_and_can_run_out() -> None:
    pool, before = cp.cuda.MemoryPool(), standin.counters()
    assert len({pool.malloc(5000).ptr for _ in range(3)}) == 1
    pool.free_all_blocks()
    assert standin.counters() - before == standin.Counters(mallocs=1, frees=1)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        pool.malloc(9 << 30)


def test_bad_addresses_and_handles_are_refused() -> None:
    block, host = runtime.malloc(256), np.zeros(257, np.uint8)
    with pytest.raises(driver.CUDADriverError, match="OutOfBounds"):
        scale(block, block, 65)
    with pytest.raises(driver.CUDADriverError, match="OutOfBounds"):
        scale(host.ctypes.data, block, 1)
    with pytest.raises(runtime.CUDARuntimeError, match=r"257 bytes at .* are outside"):
        runtime.memcpy(block, host.ctypes.data, 257, runtime.memcpyHostToDevice)
    with pytest.raises(runtime.CUDARuntimeError, match="the pointers are host to device"):
        runtime.memcpy(block, host.ctypes.data, 256, runtime.memcpyDeviceToDevice)
    runtime.streamDestroy(stream := runtime.streamCreate())
    with pytest.raises(runtime.CUDARuntimeError, match="not a live stream"):
        runtime.memsetAsync(block, 0, 256, stream)
    runtime.free(block)
    with pytest.raises(runtime.CUDARuntimeError, match="outside every allocation"):
        runtime.memset(block, 0, 1)


def test_what_cannot_run_says_so() -> None:
    with pytest.raises(driver.CUDADriverError, match="only PTX"):
        cp.cuda.Module().load(b"\x7fELF\x02\x01\x01\0")
    with pytest.raises(NotImplementedError, match="mallocManaged"):
        cp.cuda.malloc_managed(8)


@pytest.mark.parametrize(
    ("then", "status"), [("a.get()", 0), ("ctypes.string_at(a.data.ptr, 1)", -signal.SIGSEGV)]
)
def test_the_host_cannot_read_device_memory(then: str, status: int) -> None:
    script = f"import ctypes, cupy; a = cupy.arange(4); s = cupy.cuda.Stream(); {then}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "")
