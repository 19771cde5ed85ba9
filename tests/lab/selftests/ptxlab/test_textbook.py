"""Kernels whose results numpy knows and whose counts the textbooks know."""

import numpy as np
import pytest
from ptxlab import Memory, Module, compile, launch, resources

from tests.lab.selftests.ptxlab.support import build, noise, run

TRANSPOSES = r"""
#define SETUP int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y
#define ROWS _Pragma("unroll") for (int j = 0; j < 32; j += 8)
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int h, int w)
KERNEL(copy) { SETUP; ROWS if (x < w && y + j < h) out[(y + j) * w + x] = in[(y + j) * w + x]; }
KERNEL(naive) { SETUP; ROWS if (x < w && y + j < h) out[x * h + y + j] = in[(y + j) * w + x]; }
template <int PAD> __device__ void tiled(const float* in, float* out, int h, int w) {
  __shared__ float tile[32][32 + PAD];
  SETUP;
  ROWS if (x < w && y + j < h) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * w + x];
  __syncthreads();
  x = blockIdx.y * 32 + threadIdx.x, y = blockIdx.x * 32 + threadIdx.y;
  ROWS if (x < h && y + j < w) out[(y + j) * h + x] = tile[threadIdx.x][threadIdx.y + j];
}
KERNEL(unpadded) { tiled<0>(in, out, h, w); }
KERNEL(padded) { tiled<1>(in, out, h, w); }
"""


def transpose(entry, h, w, **options):
    memory = Memory()
    a = memory.copy(noise((h, w), np.uint32))
    b = memory.zeros((h, w) if entry == "copy" else (w, h), np.uint32)
    args = (a.ctypes.data, b.ctypes.data, np.int32(h), np.int32(w))
    grid = (-(-w // 32), -(-h // 32))
    report = launch(
        Module(compile(TRANSPOSES)), entry, grid, (32, 8), args, memory=memory, **options
    )
    if not options:
        np.testing.assert_array_equal(b, a if entry == "copy" else a.T)
    return report


@pytest.mark.parametrize("entry", ["copy", "naive", "unpadded", "padded"])
@pytest.mark.parametrize("shape", [(1, 1), (33, 95), (300, 257)])
def test_ragged_shapes(entry, shape):
    transpose(entry, *shape)


@pytest.mark.parametrize(
    ("entry", "efficiency", "ways"),
    [("copy", 1, 0), ("naive", 0.125, 0), ("unpadded", 1, 32), ("padded", 1, 1)],
)
def test_transpose_counts(entry, efficiency, ways):
    report = transpose(entry, 128, 256)
    assert report.load.bytes == report.store.bytes == 128 * 256 * 4
    assert report.load.requests == 128 * 256 / 32
    assert (report.load.efficiency, report.store.efficiency) == (1, efficiency)
    assert report.load.block_efficiency == report.store.block_efficiency == 1
    assert report.store.bytes_per_line == (4 if entry == "naive" else 128)
    assert (report.shared_load.max_ways, report.shared_load.ways) == (ways, ways or 1)
    assert report.shared_store.ways == report.active_fraction == 1
    assert report.int_divisions == report.local_bytes == report.constant_replays == 0


def test_sampling_scales_to_the_full_counts():
    full, sampled = (
        transpose("unpadded", 256, 512),
        transpose("unpadded", 256, 512, sample_blocks=8),
    )
    assert (sampled.blocks, sampled.blocks_run) == (128, 8)
    sampled.blocks_run = 128
    assert sampled == full


def test_resources():
    found = resources(compile(TRANSPOSES))
    assert (found["padded"].shared_bytes, found["copy"].shared_bytes) == (32 * 33 * 4, 0)
    assert 0 < found["padded"].registers <= 32 and found["padded"].spill_store_bytes == 0


@pytest.mark.parametrize(
    ("index", "per_request", "per_block"),
    [("t", 1, 1), ("t + 1", 0.8, 32 / 33), ("2 * t", 0.5, 0.5), ("0", 0.125, 0.125)],
)
def test_sector_efficiency(index, per_request, per_block):
    module = build("int* a, int* b", f"b[t] = a[{index}];")
    load = run(module, 3, 256, noise(512, "i4"), np.zeros(256, "i4")).load
    assert (load.efficiency, load.block_efficiency) == (per_request, per_block)


@pytest.mark.parametrize(
    ("kind", "index", "wavefronts", "ways"),
    [
        ("char", "t", 1, 1),
        ("char", "t * 8", 2, 2),
        ("int", "7", 1, 1),
        ("int", "t * 2", 2, 2),
        ("int", "t * 3", 1, 1),
        ("int", "t % 2 * 32", 2, 2),
        ("int2", "t", 2, 1),
        ("int2", "t / 2", 1, 1),
        ("int2", "t * 2", 4, 2),
        ("int2", "t * 16", 32, 16),
        ("int4", "t", 4, 1),
        ("int4", "7", 2, 1),
        ("int4", "t * 8", 32, 8),
        ("int4", "t * 9", 4, 1),
    ],
)
def test_bank_conflicts(kind, index, wavefronts, ways):
    body = f"""__shared__ {kind} s[512];
        for (int j = t; j < 512; j += 32) s[j] = a[j];
        __syncthreads();
        a[t] = s[{index}];"""
    report = run(build(f"{kind}* a", body), 1, 32, np.zeros(2048, "i4"))
    assert (report.shared_load.wavefronts, report.shared_load.ways) == (wavefronts, ways)


@pytest.mark.parametrize(("row", "replays"), [("i / 32", 0), ("i % 2040", 31)])
def test_gather_through_the_largest_pointer_table(row, replays):
    prelude = "struct Table { const uint4* row[4094]; };"
    body = f"out[i] = table.row[4093 - {row}][t % 32];"
    module = build("const __grid_constant__ Table table, uint4* out, int unused", body, prelude)
    memory, order = Memory(), np.random.default_rng(0).integers(50, size=4094)
    rows = [memory.copy(noise((32, 4), "u4", seed)) for seed in range(50)]
    table = np.zeros((), [("row", "u8", 4094)])
    table["row"] = [rows[j].ctypes.data for j in order]
    out, i = np.zeros((4096, 4), "u4"), np.arange(4096)
    report = run(module, 16, 256, table[()], out, np.int32(0), memory=memory)
    picked = order[4093 - (i % 2040 if replays else i // 32)]
    np.testing.assert_array_equal(out, np.stack(rows)[picked, i % 32])
    assert report.load.bytes_per_access == report.store.bytes_per_access == 16
    assert (report.constant_replays, report.local_bytes) == (128 * replays, 0)


def test_a_private_copy_of_a_table_shows_as_local_traffic():
    module = build("T v, int* a", "v.x[a[t]] = 5; a[t] = v.x[t];", "struct T { int x[32]; };")
    a = np.zeros(32, "i4")
    report = run(module, 1, 32, np.void(np.arange(32, dtype="i4").tobytes()), a)
    assert a.tolist() == [5, *range(1, 32)] and report.local_bytes >= 32 * 128


def test_byte_transpose_with_permutes():
    body = """int x = i % (w / 4), y = i / (w / 4); unsigned r[4];
        for (int j = 0; j < 4; j++) r[j] = in[(4 * y + j) * (w / 4) + x];
        unsigned a = __byte_perm(r[0], r[1], 0x5140), b = __byte_perm(r[2], r[3], 0x5140);
        unsigned c = __byte_perm(r[0], r[1], 0x7362), d = __byte_perm(r[2], r[3], 0x7362);
        r[0] = __byte_perm(a, b, 0x5410), r[1] = __byte_perm(a, b, 0x7632);
        r[2] = __byte_perm(c, d, 0x5410), r[3] = __byte_perm(c, d, 0x7632);
        for (int j = 0; j < 4; j++) out[(4 * x + j) * (h / 4) + y] = r[j];"""
    module = build("const unsigned* in, unsigned* out, int h, int w", body)
    a, b = noise((48, 128), "u1"), np.zeros((128, 48), "u1")
    report = run(module, 4, 96, a, b, np.int32(48), np.int32(128))
    np.testing.assert_array_equal(b, a.T)
    assert report.opcodes["prmt.b32"] == 8 * 12
    assert (report.int_divisions, report.bytes_in_flight) == (12, 16)


def test_recurrent_loop_with_a_block_reduction():
    body = """__shared__ float h[96], part[3];
        h[t] = 0;
        __syncthreads();
        for (int s = 0; s < steps; s++) {
          float v = x[(blockIdx.x * steps + s) * 96 + t];
          for (int j = 0; j < 96; j++) v += w[j * 96 + t] * h[j];
          float e = expf(v = tanhf(v));
          for (int d = 16; d; d /= 2) e += __shfl_down_sync(~0u, e, d);
          if (t % 32 == 0) part[t / 32] = e;
          __syncthreads();
          h[t] = v - logf((part[0] + part[1] + part[2]) / 96);
          __syncthreads();
        }
        out[i] = h[t];"""
    module = build("const float* x, const float* w, float* out, int steps", body)
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 10, 96)).astype("f4"), rng.normal(0, 0.1, (96, 96)).astype("f4")
    out, h = np.zeros((2, 96), "f4"), np.zeros((2, 96))
    run(module, 2, 96, x, w, out, np.int32(10))
    for step in range(10):
        h = np.tanh(x[:, step] + h @ w)
        h -= np.log(np.exp(h).mean(axis=1, keepdims=True))
    np.testing.assert_allclose(out, h, atol=1e-5)


def test_warps_reconverge_after_branches_and_loops():
    body = """unsigned n = a[i], steps = 0;
        while (n != 1) { steps++; if (n & 1) { n = 3 * n + 1; continue; } n /= 2; }
        if (__builtin_expect(t % 5 == 0, 0)) steps += a[0] / a[1];
        b[i] = steps;"""
    a, b = np.arange(1, 129, dtype="u4"), np.zeros(128, "u4")
    report = run(build("unsigned* a, unsigned* b", body), 2, 64, a, b)
    assert b[[0, 5, 26, 96]].tolist() == [0, 8, 111, 118]
    assert report.store.requests == 4 and report.active_fraction < 0.6


def test_generic_pointers_calls_and_module_variables():
    prelude = """__constant__ int c[2] = {10, -20}; __device__ int calls;
        __device__ __noinline__ int at(const int* p, int j) { return j < 0 ? 0 : p[j]; }"""
    body = """extern __shared__ int s[]; int mine[2] = {t, -t};
        s[t] = 2 * t; atomicAdd(&calls, 1); __syncthreads();
        const int* p = t % 4 == 0 ? a : t % 4 == 1 ? s : t % 4 == 2 ? mine : c;
        b[t] = at(p, 1) + at(p, -t - 1) + 1000 * calls;"""
    module, b = build("int* a, int* b", body, prelude), np.zeros(8, "i4")
    for calls in (8000, 16000):
        run(module, 1, 8, np.int32([3, 4]), b, shared_bytes=32)
        assert (b - calls).tolist() == [4, 2, -2, -20, 4, 2, -6, -20]
