"""The seam means the same on the emulator and on a GPU, and the emulator is strict."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ortgpu_helpers import device as devices
from ortgpu_helpers.device import DeviceError, cache, counters

SOURCE = r"""
struct Table { int values[1000]; };
extern "C" __global__ void reverse(int* data, const __grid_constant__ Table table) {
  __shared__ int parked[64];
  extern __shared__ __align__(16) int sums[];
  int i = threadIdx.x, at = blockIdx.x * 64 + i, sum = data[at];
  parked[i] = sum;
  for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
  if (i % 32 == 0) sums[i / 32] = sum;
  __syncthreads();
  data[at] = parked[63 - i] + sums[0] + sums[1] + table.values[at];
}
extern "C" __global__ void no_barrier(int* data) {
  __shared__ int parked[64];
  parked[threadIdx.x] = data[threadIdx.x];
  data[threadIdx.x] = parked[63 - threadIdx.x];
}
extern "C" __global__ void wide(const char* from, uint4* to) { *to = *(const uint4*)from; }
extern "C" __global__ void diverge() {
  if (threadIdx.x) __syncthreads();
  else __syncthreads();
}
extern "C" __global__ void overrun() {
  extern __shared__ int slots[];
  slots[threadIdx.x] = 0;
}
extern "C" __global__ void meet(unsigned* arrived, int* out) {
  __shared__ int own;
  if (threadIdx.x == 0) {
    own = blockIdx.x;
    atomicAdd(arrived, 1);
    while (*(volatile unsigned*)arrived < gridDim.x) __nanosleep(20);
  }
  __syncthreads();
  out[blockIdx.x] = own;
}
"""


def address(array):
    return np.uint64(array.ctypes.data)


@pytest.fixture
def emulator():
    return devices.get("emulator")


def launch(emulator, entry, blocks, threads, *args, **keywords):
    emulator.launch(emulator.load(SOURCE, (), entry), (blocks,), (threads,), args, **keywords)


def test_barriers_shuffles_and_parameters(gpu):
    data, table = np.arange(192, dtype="i4"), np.arange(1000, dtype="i4") * 7
    stream, got = gpu.create_stream(), np.empty_like(data)
    buffer = gpu.allocate(data.nbytes, stream)
    gpu.upload(buffer.ptr, data, stream)
    args = np.uint64(buffer.ptr), np.void(table.tobytes())
    with counters.counting() as counts:
        launch(gpu, "reverse", 3, 64, *args, shared_bytes=8, stream=stream)
        gpu.download(got, buffer.ptr, stream)
    gpu.destroy_stream(stream)
    rows = data.reshape(3, 64)
    assert got.tolist() == ((rows[:, ::-1] + rows.sum(1)[:, None]).ravel() + table[:192]).tolist()
    assert (counts["launches"], counts["syncs"]) == (1, 1)


def test_an_event_orders_two_streams(gpu):
    first, second, got = gpu.create_stream(), gpu.create_stream(), np.empty(8, "u1")
    buffer = gpu.allocate(8, first)
    gpu.fill(buffer.ptr, 7, 8, first)
    gpu.wait(second, event := gpu.record(first))
    gpu.download(got, buffer.ptr, second)
    assert got.tolist() == [7] * 8 and event.done


def test_a_missing_wait_shows(emulator):
    first, second, got = emulator.create_stream(), emulator.create_stream(), np.empty(8, "u1")
    buffer = emulator.allocate(8, first)
    emulator.fill(buffer.ptr, 7, 8, first)
    emulator.download(got, buffer.ptr, second)
    assert 7 not in got and not emulator.record(first).done


def test_a_missing_barrier_shows(emulator):
    data = np.arange(64, dtype="i4")
    launch(emulator, "no_barrier", 1, 64, address(data))
    assert data.tolist() != list(range(63, -1, -1))


def test_cooperative_blocks_meet_and_keep_their_shared_memory(emulator):
    arrived, out = np.zeros(1, "u4"), np.full(4, -1, "i4")
    launch(emulator, "meet", 4, 32, address(arrived), address(out), cooperative=True)
    assert out.tolist() == [0, 1, 2, 3]
    arrived[0] = 0
    with pytest.raises(DeviceError, match="cooperative"):
        launch(emulator, "meet", 4, 32, address(arrived), address(out))


def test_faults_are_named(emulator):
    buffer = emulator.allocate(64, 0)
    with pytest.raises(DeviceError, match="misaligned"):
        launch(emulator, "wide", 1, 1, np.uint64(buffer.ptr + 4), np.uint64(buffer.ptr + 32))
    with pytest.raises(DeviceError, match="different __syncthreads"):
        launch(emulator, "diverge", 1, 2)
    with pytest.raises(DeviceError, match="past the end"):
        launch(emulator, "overrun", 1, 9, shared_bytes=32)
    with pytest.raises(DeviceError, match="out of range"):
        launch(emulator, "diverge", 1, 1025)
    with pytest.raises(DeviceError, match=r"\[8\] bytes, not \[4\]"):
        launch(emulator, "no_barrier", 1, 1, np.int32(0))


DIVIDED = r"""
int total(unsigned mask, int x, emu::Caller = __builtin_LINE()) {
  return x + __shfl_xor_sync(mask, x, 1);
}
extern "C" __global__ void divided(int way, unsigned mask, int* out) {
  const int t = threadIdx.x;
  const unsigned named = t < 16 || mask == ~0u ? mask : ~mask;
  if (t < 16) {
    if (way == 0) out[t] = __ballot_sync(named, 1);
    if (way == 1) __syncwarp(named);
    if (way >= 2) out[t] = total(named, t);
  } else if (way == 3) {
    out[t] = total(named, t);
  } else if (way == 4) {
    out[t] = __shfl_up_sync(named, t, 1, 16);
  }
  if (way == 5) __syncthreads();
}
"""


@pytest.mark.parametrize(
    ("way", "why"),
    [
        *((way, "names lanes 0x....0000, which have exited") for way in range(3)),
        *((way, "which are at another one") for way in (3, 4)),
        (5, "names lanes that wait elsewhere"),
    ],
)
def test_a_warp_instruction_may_name_only_the_lanes_that_reach_it(emulator, way, why):
    kernel, out = emulator.load(DIVIDED, (), "divided"), np.zeros(32, "i4")

    def run(mask):
        emulator.launch(kernel, (1,), (32,), [np.int32(way), np.uint32(mask), address(out)])

    run(0xFFFF)
    assert out[3] == {0: 0xFFFF, 1: 0}.get(way, 2 + 3)
    with pytest.raises(DeviceError, match=why):
        run(0xFFFFFFFF)


def test_the_host_cannot_read_device_memory():
    code = (
        "import ctypes; from ortgpu_helpers import device\n"
        "ctypes.string_at(device.get('emulator').malloc(8), 8)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -11


def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path))
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"third") == b"third"


def test_device_names_and_streams_are_checked():
    with pytest.raises(ValueError, match="'gpu'"):
        devices.get("gpu")
    with pytest.raises(DeviceError, match="cuda:99"):
        devices.get("cuda:99")
    assert devices.stream_handle(SimpleNamespace(__cuda_stream__=lambda: (0, 48))) == 48
    assert devices.stream_handle(np.uint64(5)) == 5
    with pytest.raises(TypeError, match="not str"):
        devices.stream_handle("default")
    with pytest.raises(ValueError, match="-1"):
        devices.stream_handle(-1)
