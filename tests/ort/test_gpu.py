"""What only a GPU has: guest mode, and arrays that stay on the device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import driver
from ortgpu_helpers.fuse import runtime
from ortgpu_helpers.fuse.context import switch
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
    stream, used, table = cupy.cuda.Stream(non_blocking=True), [], devices.get("cuda").table
    real = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 11)(table.launch)
    spy = native.c_function(lambda *args: used.append(args[8]) or real(*args), 11)
    monkeypatch.setattr(table, "launch", spy)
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


SEQUENCE_COPY = """g (float[4] z, int64 i) => (float[?] y) {
  pieces = SplitToSequence(z)  y = SequenceAt(pieces, i) }"""


@pytest.mark.guest
def test_a_sequence_copy_puts_the_cuda_provider_first():
    made = model(SEQUENCE_COPY)
    made.graph.MergeFrom(running_sum().graph)
    session = oh.InferenceSession(made)
    feeds = {"z": np.arange(4, dtype="f4"), "i": np.array(2)}
    feeds |= {"h": np.zeros((3, 4), "f4"), "x": whole_numbers((3, 5, 4))}
    assert session.run(["y"], feeds)[0].tolist() == [2]
    assert session.get_providers()[:2] == ["CUDAExecutionProvider", oh.get_ep_name()]


@pytest.mark.guest
def test_with_nothing_to_claim_the_cuda_provider_makes_the_copies(cupy):
    session = oh.InferenceSession(model(SEQUENCE_COPY))
    report, feeds = (
        session.report(),
        {"z": cupy.asarray(np.arange(4, dtype="f4")), "i": np.array(2)},
    )
    assert (report.mode, report.providers) == ("guest", ["CUDAExecutionProvider", *CPU_ONLY])
    assert session.run(None, feeds)[0].get().tolist() == [2]
    declined = model("""g (int64 n, seq(float[2]) s) => (seq(float[2]) t) {
      t = Loop(n, "", s) <body = b (int64 i, bool go, seq(float[2]) a)
          => (bool on, seq(float[2]) b) {
        on = Identity(go)  b = SequenceErase(a) }> }""")
    report = oh.InferenceSession(declined).report()
    assert report.providers[0] == "CUDAExecutionProvider" and report.nodes[0].path == "declined"


def test_gpu_arrays_for_a_model_with_no_loop(cupy):
    made, x = model("g (float[3] x) => (float[3] y) { y = Neg(x) }"), whole_numbers(3)
    session = oh.InferenceSession(made, providers=CPU_ONLY, device="cuda")
    assert_same(session.run(None, {"x": cupy.asarray(x)})[0].get(), -x)


@pytest.mark.guest
@pytest.mark.filterwarnings("error")
def test_a_cuda_provider_in_the_options_keeps_its_own(cupy):
    options, stream = ort.SessionOptions(), cupy.cuda.Stream()
    given = {"use_tf32": "0", "user_compute_stream": str(stream.ptr)}
    options.add_provider("CUDAExecutionProvider", given)
    session = oh.InferenceSession(running_sum(), options)
    check_running_sum(session)
    assert given.items() <= session.get_provider_options()["CUDAExecutionProvider"].items()


@pytest.mark.guest
def test_a_guest_needs_no_cpu_provider():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    check_running_sum(oh.InferenceSession(running_sum(), options))


@pytest.mark.guest
def test_the_cuda_provider_leaves_no_gpu_current(monkeypatch):
    def context():
        driver.library().cuCtxGetCurrent(ctypes.byref(found := ctypes.c_void_p()))
        return found.value

    def work():
        before = context()
        session = oh.InferenceSession(model("g (float[2] x) => (float[2] y) { y = Identity(x) }"))
        made = context()
        session.run(None, {"x": np.ones(2, "f4")})
        return before, made, context()

    two = replace(driver.probe(), count=2)
    monkeypatch.setattr(driver, "probe", lambda: two)
    oh.InferenceSession(running_sum())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (None, None, None)


@pytest.mark.parametrize("form", ["object", "handle", "current"])
def test_dropping_outputs_waits_for_the_run_s_stream(cupy, providers, monkeypatch, form):
    session = oh.InferenceSession(running_sum(), providers=providers, device="cuda")
    gpu, stream, waits = devices.get("cuda"), cupy.cuda.Stream(non_blocking=True), []
    with stream:
        feeds = {"h": np.zeros((3, 4), "f4"), "x": cupy.asarray(whole_numbers((3, 5, 4)))}
        given = {"object": stream, "handle": stream.ptr, "current": None}[form]
        outputs = session.run(None, feeds, stream=given)
    monkeypatch.setattr(gpu, "_synchronize", waits.append)
    del outputs
    assert (stream.ptr if form == "object" else None) in waits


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
    def refuse(*_, **__):
        raise runtime.NotFusable("it was refused")

    monkeypatch.setattr(switch, "_may_refuse", lambda *_: False)
    session, x = oh.InferenceSession(repeat_loop(), device="cuda"), whole_numbers((2, 3))
    monkeypatch.setattr(runtime.fused_loop, "choose", refuse)
    for count in 3, 0:
        last, kept = session.run(None, {"n": np.array(count), "x": x})
        assert_same(last, x)
        assert_same(kept, np.tile(x, (count, 1, 1)))
    (node,) = session.report().nodes
    assert node.reason == "runs step by step on CUDAExecutionProvider: it was refused"
