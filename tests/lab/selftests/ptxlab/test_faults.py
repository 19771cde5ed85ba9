"""Seeded bugs, each caught, and their correct twins, each let through."""

from contextlib import nullcontext

import numpy as np
import ptxlab as px
import pytest
from ptxlab import Memory, Module, compile, launch

from tests.lab.selftests.ptxlab.support import build, noise, run

SYNC, WARP = "__syncthreads();", "__syncwarp();"
COPY = """asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::
    "r"((unsigned)__cvta_generic_to_shared((void*)(s + t))), "l"(a + i) : "memory");"""
WAIT = 'asm volatile("cp.async.wait_all;" ::: "memory");'
GROUP = 'asm volatile("cp.async.commit_group; cp.async.wait_group {};" ::: "memory");'.format
CASES = [
    ("s[t] = t; a[i] = s[63 - t];", px.SharedRace),
    (f"s[t] = t; {SYNC} a[i] = s[63 - t];", None),
    (f"s[t] = t; {SYNC} a[i] = s[63 - t]; s[t] = 0;", px.SharedRace),
    (f"s[t] = t; {SYNC} a[i] = s[63 - t]; {SYNC} s[t] = 0;", None),
    (f"s[t] = t; {SYNC} a[i] = s[0]; if (t == 63) s[0] = 0;", px.SharedRace),
    (f"s[t] = t; {SYNC} a[i] = s[t & 32]; if (t % 32 == 31) s[t & 32] = 0;", px.SharedRace),
    (f"s[t] = t; {SYNC} a[i] = s[t & 32]; {WARP} if (t % 32 == 31) s[t & 32] = s[t & 32];", None),
    (f"s[t] = t; {SYNC} a[i] = s[0]; {WARP} if (t == 63) s[0] = 0;", px.SharedRace),
    ("s[t / 2] = t;", px.SharedRace),
    ("s[t % 32] = t;", px.SharedRace),
    ("((volatile char*)s)[t] = t;", None),
    ("((volatile char*)s)[t] = t; a[i] = s[t / 4];", px.SharedRace),
    ("s[t] = t; a[i] = s[t ^ 1];", px.SharedRace),
    (f"s[t] = t; {WARP} a[i] = s[t ^ 1];", None),
    (f"s[t] = t; {WARP} a[i] = s[t ^ 32];", px.SharedRace),
    ("s[t] = t; __syncwarp(0xFFFFu << (t & 16)); a[i] = s[t ^ 15];", None),
    ("s[t] = t; __syncwarp(0xFFFFu << (t & 16)); a[i] = s[t ^ 16];", px.SharedRace),
    ("s[t] = t; a[i] = s[__shfl_xor_sync(~0u, t, 1)];", px.SharedRace),
    (f"s[t] = 0; {SYNC} atomicAdd((int*)s, 1); {SYNC} a[i] = s[0];", None),
    (f"s[t] = 0; {SYNC} atomicAdd((int*)s, 1); a[i] = s[0];", px.SharedRace),
    (f"if (i != 100) s[t] = t; {SYNC} a[i] = s[63 - t];", px.UninitialisedRead),
    (f"{COPY} {SYNC} a[i] = s[63 - t];", px.UninitialisedRead),
    (f"{COPY} {WAIT} a[i] = s[63 - t];", px.SharedRace),
    (f"{COPY} {WAIT} {SYNC} if (s[t ^ 63] != (i ^ 63)) __trap();", None),
    (f"{COPY} {GROUP(1)} a[i] = s[t];", px.UninitialisedRead),
    (f"{COPY} {GROUP(1)} {GROUP(1)} a[i] = s[t];", None),
    ("s[t + 1] = t;", px.OutOfBounds),
    ("s[t - 1] = t;", px.OutOfBounds),
    ("extern __shared__ int d[]; d[t] = t;", px.OutOfBounds),
    ("int m[4] = {}; m[a[i] % 5] = 1; a[i] = m[t & 3];", px.OutOfBounds),
    ("if (i < 127) a[i + 1] = 0;", None),
    ("if (i <= 127) a[i + 1] = 0;", px.OutOfBounds),
    ("a[i] = a[i - 1];", px.OutOfBounds),
    ("a[i] = *(int*)(size_t)(4 * a[i]);", px.OutOfBounds),
    ("if (i < 9) ((uint4*)(a + 2))[i] = make_uint4(t, t, t, t);", px.Misaligned),
    (f"if (t < 48) {SYNC} a[i] = 0;", px.BarrierDivergence),
    (f"for (int j = 0; j < a[i] / 32; j++) {SYNC}", px.BarrierDivergence),
    (f"if (blockIdx.x) {SYNC} a[i] = 0;", None),
    (f"if (t < 16) a[i] = __shfl_xor_sync(~0u, t, 1); {SYNC}", px.BarrierDivergence),
    ("a[i] = __shfl_xor_sync(0xFFFF, t, 1);", px.BarrierDivergence),
    ("if (t >= 40) return; a[i] = __shfl_xor_sync(~0u, t, 1);", px.BarrierDivergence),
    ("if (t >= 40) return; a[i] = __shfl_xor_sync(t < 32 ? ~0u : 0xFF, t, 1);", None),
    ("if (t < 16) a[i] = __ballot_sync(~0u, t & 1);", px.BarrierDivergence),
    (f"if (t < 16) {{ a[i] = 0; {WARP} a[i ^ 1] += 1; }}", px.BarrierDivergence),
    ("a[i] = __shfl_xor_sync(t & 16 ? 0xFFFF0000 : ~0u, t, 1);", px.BarrierDivergence),
    ("while (((volatile int*)a)[i] != 1) {}", px.Runaway),
    ("assert(i != 5);", px.Trap),
    ('asm volatile("pmevent 1;");', px.Unsupported),
    ('asm volatile("add.sat.s32 %0, %0, 1;" : "+r"(a[i]));', px.Unsupported),
    ('printf("%d", i);', px.Unsupported),
    ("a[i] = clock();", px.Unsupported),
]


@pytest.mark.parametrize(("body", "fault"), CASES)
def test_seeded(body, fault):
    module = build("int* a", "__shared__ volatile int s[64];" + body)
    arguments = (module, 2, 64, np.arange(128, dtype="i4"))
    if fault is None:
        run(*arguments)
    else:
        with pytest.raises(fault):
            run(*arguments, max_steps=2000)


def test_a_fault_names_the_line_and_the_thread():
    ptx = compile('extern "C" __global__ void k(int* a) { a[blockIdx.y * 8 + threadIdx.y] = 1; }')
    with pytest.raises(px.OutOfBounds, match="offset 84 from the int32 array") as caught:
        run(Module(ptx), (1, 3), (1, 8), np.zeros(21, "i4"))
    assert (caught.value.block, caught.value.thread) == ((0, 2, 0), (0, 5, 0))
    assert "st.global" in ptx.splitlines()[caught.value.line - 1]


@pytest.mark.parametrize("kind", ["int", "size_t"])
def test_sampling_finds_32_bit_overflow(kind):
    module = build("char* a", f"a[({kind})(blockIdx.x * blockDim.x + t)] = 1;")
    memory = Memory()
    a = memory.zeros(2**31 + 256, "u1")  # untouched pages cost nothing
    arguments = (module, "k", len(a) // 256, 256, [a.ctypes.data], 0, memory, 4)
    if kind == "int":
        with pytest.raises(px.OutOfBounds):
            launch(*arguments)
    else:
        assert launch(*arguments).store.bytes == len(a) and a[-1] == 1


def test_mappings_are_exact_to_the_byte():
    module = build("int* a, int* b, int n", "b[t * n] = a[t * n];")
    base, memory = np.arange(64, dtype="i4"), Memory()
    odd, even = memory.map(base[::-2]) - 62 * 4, memory.map(base[::2], writable=True)
    launch(module, "k", 1, 32, (odd, even, np.int32(2)), memory=memory)
    assert base.tolist() == [n | 1 for n in range(64)]
    with pytest.raises(px.ReadOnlyWrite):
        launch(module, "k", 1, 32, (even, odd, np.int32(2)), memory=memory)
    memory.mapped.pop(0)
    with pytest.raises(px.OutOfBounds, match="between"):
        launch(module, "k", 1, 2, (even, even, np.int32(1)), memory=memory)
    with pytest.raises(px.ReadOnlyWrite):
        run(module, 1, 1, base, noise(1, "i4"), np.int32(1))


def test_unwritten_shared_memory_can_be_allowed():
    module = build(
        "int* a", "__shared__ int s[4]; if (t) s[t] = t; __syncthreads(); a[t] = s[3 - t];"
    )
    run(module, 1, 4, a := np.zeros(4, "i4"), allow_uninitialised=True)
    assert a.tolist() == [3, 2, 1, -1]


def test_early_return_before_a_barrier_can_be_allowed():
    module = build("int* a", "if (t > 40) return; a[t] = __syncthreads_count(t & 1);")
    run(module, 1, 64, a := np.zeros(64, "i4"), allow_exited=True)
    assert a.tolist() == [20] * 41 + [0] * 23


@pytest.mark.parametrize(
    "change",
    [
        {"block": 1025},
        {"block": (32, 33)},
        {"block": (1, 1, 65)},
        {"grid": (1, 65536)},
        {"grid": (1, 1, 65536)},
        {"grid": 0},
        {"shared_bytes": 48 * 1024 + 1},
        {"shared_bytes": 228 * 1024, "max_dynamic_shared": 228 * 1024},
        {"args": []},
        {"args": [1]},
        {"entry": "other"},
    ],
)
def test_launch_limits(change):
    good = {"entry": "k", "grid": 1, "block": 1024, "args": [np.int32(1)]}
    launch(build("int n", ""), **good, shared_bytes=227 * 1024, max_dynamic_shared=227 * 1024)
    with pytest.raises(px.LaunchError):
        launch(build("int n", ""), **good | change)


def test_limits_that_the_kernel_declares():
    ptx = compile(
        'struct T { char x[8]; }; extern "C" __global__ __launch_bounds__(64) void k(T) {}'
    )
    with pytest.raises(px.LaunchError, match="launch_bounds"):
        launch(Module(ptx), "k", 1, 65, [np.void(8)])
    with pytest.raises(px.LaunchError, match="parameters"):
        launch(Module(ptx.replace("[8]", "[32765]")), "k", 1, 64, [np.void(32765)])


@pytest.mark.parametrize(("field", "sound"), [("z", True), ("w", False)])
def test_only_the_items_of_a_vector_that_are_used_must_have_been_written(field, sound):
    load = """uint4 v; asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "r"((unsigned)__cvta_generic_to_shared(s)) : "memory");"""
    body = f"__shared__ __align__(16) int s[4]; if (t < 3) s[t] = t; {SYNC} {load}"
    module, a = build("int* a", f"{body} a[t] = v.x + v.{field};"), np.zeros(4, "i4")
    with nullcontext() if sound else pytest.raises(px.UninitialisedRead):
        run(module, 1, 4, a)
        assert a.tolist() == [2] * 4
