"""What only a GPU has: guest mode, and arrays that stay on the device."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.device import driver
from ortgpu_helpers.fuse import runtime
from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.ort.capi import native
from tests.support import (
    assert_same,
    check_running_sum,
    model,
    moving_scan,
    python,
    repeat_loop,
    running_sum,
    whole_numbers,
)

pytestmark = pytest.mark.gpu
CPU_ONLY = ["CPUExecutionProvider"]


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture(
    params=[CPU_ONLY, pytest.param(None, marks=pytest.mark.guest)], ids=["standalone", "guest"]
)
def providers(request):
    return request.param


@pytest.mark.guest
def test_a_guest_keeps_the_cuda_provider_s_options_and_stream(cupy, monkeypatch):
    stream, used, real = cupy.cuda.Stream(non_blocking=True), [], dispatch.stack
    monkeypatch.setattr(dispatch, "stack", lambda *args: used.append(args[-1]) or real(*args))
    providers = [("CUDAExecutionProvider", {"user_compute_stream": str(stream.ptr)})]
    session = oh.InferenceSession(
        repeat_loop(), providers=providers, loops="helpers", optimize=False
    )
    x = whole_numbers((2, 3))
    assert_same(session.run(None, {"n": np.array(3), "x": x})[1], np.stack([x] * 3))
    assert used == [stream.ptr] and session.report().mode == "guest"
    assert session.get_providers() == [oh.get_ep_name(), "CUDAExecutionProvider", *CPU_ONLY]


@pytest.mark.guest
def test_a_guest_runs_no_python_per_iteration(monkeypatch):
    # Hardmax has no CUDA kernel, so every iteration copies both ways.
    session = oh.InferenceSession(repeat_loop(op="Hardmax"), loops="helpers", optimize=False)
    x, entered = whole_numbers((2, 3)), []

    class Spy(dict):
        def __getitem__(self, address):
            entered.append(address)
            return super().__getitem__(address)

    monkeypatch.setattr(native, "_live", Spy(native._live))
    stacked = session.run(None, {"n": np.array(50), "x": x})[1]
    assert_same(stacked[-1], (x == x.max(1, keepdims=True)).astype("f4"))
    assert len(entered) == 1


@pytest.mark.guest
def test_a_sequence_copy_puts_the_cuda_provider_first():
    made = model("""g (float[4] x, int64 i) => (float[?] y) {
      pieces = SplitToSequence(x)
      y = SequenceAt(pieces, i) }""")
    session = oh.InferenceSession(made)
    assert session.run(None, {"x": np.arange(4, dtype="f4"), "i": np.array(2)})[0].tolist() == [2]
    assert session.get_providers()[0] == "CUDAExecutionProvider"


@pytest.mark.guest
def test_the_plugin_without_the_cuda_provider_is_an_error_and_no_crash():
    done = python("""
        import onnxruntime
        data = support.running_sum().SerializeToString()
        session = onnxruntime.InferenceSession(data, None, [oh.register()], enable_fallback=False)
        support.check_running_sum(session)
    """)
    assert done.returncode == 1 and "Failed to find allocator" in done.stderr


def test_an_unfused_body_does_not_cross_the_bus_by_default():
    made = model("""g (int64 n, float[2, 2] x) => (float[N] all) {
      all = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float d) {
        on = Identity(go)  k = Cast <to = 1> (i)  m = Mul(x, k)  d = Det(m) }> }""")
    session = oh.InferenceSession(made, providers=CPU_ONLY, device="cuda")
    got = session.run(None, {"n": np.array(3), "x": np.eye(2, dtype="f4")})[0]
    assert got.tolist() == [0, 1, 4] and "cross the bus" in session.report().nodes[0].reason


def test_a_fused_loop_is_right(providers):
    session = oh.InferenceSession(running_sum(), providers=providers, device="cuda")
    check_running_sum(session)
    assert session.report().nodes[0].path == "fused"


class Foreign:
    """Another library's array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign])
def test_gpu_arrays_go_in_and_come_out(cupy, providers, wrap):
    session = oh.InferenceSession(running_sum(), providers=providers, device="cuda")
    x = whole_numbers((3, 4, 5))
    with cupy.cuda.Stream(non_blocking=True):
        feeds = {"h": np.zeros((3, 4), "f4"), "x": wrap(cupy.asarray(x).transpose(0, 2, 1))}
        (sums,) = session.run(["sums"], feeds)
        del session
        assert isinstance(sums, cupy.ndarray)
        assert_same(sums.get(), x.transpose(0, 2, 1).cumsum(1))


def test_io_binding_with_raw_pointers(cupy, providers):
    session = oh.InferenceSession(
        moving_scan(), providers=providers, device="cuda", loops="helpers"
    )
    stream, x = cupy.cuda.Stream(non_blocking=True), whole_numbers((2, 3, 4))
    with stream:
        source, out = cupy.asarray(x), cupy.empty((3, 2, 4), "f4")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, source.data.ptr)
    binding.bind_output("y", "cuda", 0, np.float32, out.shape, out.data.ptr)
    session.run_with_iobinding(binding, stream=stream)
    assert_same(out.get(), x.transpose(1, 0, 2))


def test_gpu_arrays_need_a_gpu_session(cupy):
    session = oh.InferenceSession(moving_scan(), device="cpu")
    with pytest.raises(ValueError, match="'x' is on cuda:0, but the session is on cpu"):
        session.run(None, {"x": cupy.empty((1, 1, 1), "f4")})


def test_the_last_gpu_by_its_number(cupy, providers):
    name = f"cuda:{driver.probe().count - 1}"
    session = oh.InferenceSession(running_sum(), providers=providers, device=name)
    check_running_sum(session)
    assert session.report().device == name and cupy.cuda.runtime.getDevice() == 0


@pytest.mark.guest
def test_two_device_ids_must_agree():
    with pytest.raises(ValueError, match="'cuda:0', but the CUDA provider's is 1"):
        providers = [("CUDAExecutionProvider", {"device_id": 1})]
        oh.InferenceSession(running_sum(), providers=providers, device="cuda:0")


@pytest.mark.guest
def test_shared_allocators_give_gpu_memory():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    check_running_sum(oh.InferenceSession(running_sum(), options))
    x = whole_numbers(3)
    assert_same(ort.OrtValue.ortvalue_from_numpy(x, "cuda").numpy(), x)


@pytest.mark.guest
def test_a_guest_runs_an_unfit_loop_on_the_cuda_provider(monkeypatch):
    def refuse(*_):
        raise runtime.NotFusable("it was refused")

    session, x = oh.InferenceSession(repeat_loop(), device="cuda"), whole_numbers((2, 3))
    monkeypatch.setattr(runtime.FusedLoop, "run", refuse)
    for count in 3, 0:
        last, kept = session.run(None, {"n": np.array(count), "x": x})
        assert_same(last, x)
        assert_same(kept, np.tile(x, (count, 1, 1)))
    (node,) = session.report().nodes
    assert node.reason == "runs step by step on CUDAExecutionProvider: it was refused"
