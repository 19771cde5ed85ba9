"""A fused node's scratch: how much is held, who may have it next, and what a lack of it does."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import driver
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.ort.capi import api, native
from tests.support import assert_same, model, succeeds, whole_numbers

MIB = 1 << 20
# The elements of its state change places, so it needs two buffers for them.
REVERSING = """g (int64 n, float[N] x) => (float[N] y) <int64[1] back = {-1},
    int64[1] start = {-9999999999}, int64[1] axis = {0}> {
  y = Loop(n, "", x) <body = b (int64 i, bool go, float[N] v) => (bool go, float[N] w) {
    w = Slice(v, back, start, axis, back) }> }"""


def guest(limit=None):
    options = {"arena_extend_strategy": "kSameAsRequested"}
    options |= {"gpu_mem_limit": str(limit)} if limit else {}
    providers = [("CUDAExecutionProvider", options)]
    return oh.InferenceSession(model(REVERSING), providers=providers, loops="fused")


def reverse(session, nbytes, steps=3):
    x = whole_numbers(nbytes // 4)
    assert_same(session.run(None, {"n": np.array(steps), "x": x})[0], x[:: (-1) ** steps])


def replace_in_shim(name, replacement, count):
    """Makes the shim call `replacement(real, *arguments)` for a function of ORT. Gives the undo."""
    real = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * (1 + count))(api.address_of(name))
    spy = native.c_function(lambda *args: replacement(real, *args), count)
    setattr(native.shim_api(), name, spy)
    return lambda: setattr(native.shim_api(), name, api.address_of(name))


@pytest.mark.guest
def test_a_later_launch_reuses_the_scratch_of_an_earlier_one(monkeypatch):
    """The input, the output, two buffers and a saved state take 10 MiB."""
    monkeypatch.setattr(launch, "SPAN", 1)
    reverse(session := guest(limit=11 * MIB), 2 * MIB, steps=2)
    assert session.report().counts["launches"] == 2


@pytest.mark.guest
def test_memory_that_another_thread_takes_at_any_moment_cannot_end_the_process():
    done = succeeds("""
        from tests.ort.test_scratch import MIB, api, guest, replace_in_shim, reverse

        def free_and_lose(free, allocator, address):
            status = free(allocator, address)
            api.get("AllocatorAlloc", allocator, 4 * MIB)
            return status

        session = guest(limit=10 * MIB)
        replace_in_shim("AllocatorFree", free_and_lose, 2)
        for _ in range(2):
            try:
                reverse(session, 2 * MIB, steps=1)
            except Exception as error:
                print(error)
    """)
    assert done.stdout.count("there is no memory for") == 1


@pytest.mark.guest
@pytest.mark.parametrize(("nbytes", "order"), [(4096, []), (2 * MIB, ["wait", "free"])])
def test_the_arena_gets_no_scratch_back_while_a_kernel_may_use_it(monkeypatch, nbytes, order):
    """It would offer that to other streams at once. Small scratch is kept, and needs no wait."""
    session, table, calls = guest(), devices.get("cuda").table, []
    wait = driver.library().cuStreamSynchronize
    spy = native.c_function(lambda stream: calls.append("wait") or wait(ctypes.c_void_p(stream)), 1)
    monkeypatch.setattr(table, "wait", spy)
    undo = replace_in_shim(
        "AllocatorFree", lambda free, *args: calls.append("free") or free(*args), 2
    )
    try:
        reverse(session, nbytes, steps=1)
    finally:
        undo()
    assert calls == order


@pytest.mark.guest
def test_small_scratch_is_kept_for_a_few_streams_and_goes_with_the_session(monkeypatch):
    session, gpu, freed = guest(), devices.get("cuda"), []
    for _ in range(2):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(reverse, [session] * 12, [1024] * 12))
    monkeypatch.setattr(gpu, "free", lambda address, free=gpu.free: freed.append(free(address)))
    del session
    assert 1 <= len(freed) <= 8


@pytest.mark.guest
def test_an_idle_slab_is_not_lent_to_another_stream(monkeypatch):
    """Its last run's kernels may still be queued. A run inside a run gets another stream."""
    feeds, streams, slabs = {"n": np.array(3), "x": whole_numbers(64)}, [], []

    @oh.custom_op("test", "RunAgain", inputs=["float32"], outputs=["float32"])
    def run_again(x, context):
        streams.append(context.stream)
        if len(streams) % 2:
            session.run(None, feeds)
        return x

    text = REVERSING.replace("y = Loop", "z = Loop").removesuffix("}") + "y = test.RunAgain(z) }"
    proto = model(text, test=1)
    proto.graph.value_info.add(name="z", type=proto.graph.output[0].type)
    session = oh.InferenceSession(proto, device="cuda", loops="fused", custom_ops=[run_again])
    table = devices.get("cuda").table
    allocate = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(table.allocate)
    spy = native.c_function(lambda out, nbytes: slabs.append(nbytes) or allocate(out, nbytes), 2)
    monkeypatch.setattr(table, "allocate", spy)
    for _ in range(2):
        assert_same(session.run(None, feeds)[0], feeds["x"][::-1])
    assert len(set(streams)) == 2 and slabs == [MIB, MIB]


@pytest.mark.gpu
def test_an_allocation_that_succeeds_at_the_second_try_leaves_no_error_behind(monkeypatch):
    """PyTorch reads the last error of CUDA's runtime after each of its launches."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    runtime, refusals = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path), []

    def ask_for_too_much(address, _nbytes):
        refusals.append(runtime.cudaMalloc(ctypes.c_void_p(address), ctypes.c_size_t(1 << 50)))
        return refusals[-1]

    session = oh.InferenceSession(
        model(REVERSING), None, ["CPUExecutionProvider"], device="cuda", loops="fused"
    )
    monkeypatch.setattr(
        devices.get("cuda").table, "allocate", native.c_function(ask_for_too_much, 2)
    )
    reverse(session, 4096)
    assert refusals and all(refusals) and runtime.cudaGetLastError() == 0
