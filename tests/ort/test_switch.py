"""Shapes that are not fused go through our slots, in the same session."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import DeviceError
from ortgpu_helpers.fuse import backend, runtime
from ortgpu_helpers.fuse.context import switch
from tests.fuse.support import assert_same, normal, parse, stock
from tests.ort.support import warm
from tests.support import check_running_sum, moving_scan, repeat_loop, running_sum, whole_numbers


@pytest.fixture
def refusing(monkeypatch):
    """Any size of 7 is refused, and so are the widest samples."""

    def choose(judge, lowered, sizes, *args, **keywords):
        if {7, 1 << 14} & set(sizes.values()):
            raise backend.Slower("it is too wide")
        return backend.choose(judge, lowered, sizes, *args, **keywords)

    for module in runtime, switch:
        monkeypatch.setattr(module, "choose", choose)


def last_path(session):
    (node,) = session.report().nodes
    return node.path


@pytest.mark.parametrize("prepared", [False, True])
def test_one_session_takes_both_paths_with_no_python(any_place, refusing, prepared):
    made = oh.prepare(repeat_loop()) if prepared else repeat_loop()
    session = oh.InferenceSession(made, optimize=False, **any_place)
    on_a_bus = "providers" in any_place
    for batch in 2, 7, 3, 7:
        x = whole_numbers((batch, 3))
        assert_same(warm(session, n=3, x=x), [x, np.stack([x] * 3)])
        (node,) = session.report().nodes
        if batch == 7:
            assert (node.path, node.scope) == ("declined" if on_a_bus else "helpers", None)
            assert "not fused for these shapes: it is too wide" in node.reason
        else:
            assert node.path == "fused" and node.scope
    assert session.report().counts["concat_output"] == (0 if on_a_bus else 4)
    assert session.run(None, {"n": np.array(0), "x": x})[1].shape == (0, 7, 3)


def test_a_refused_run_does_the_device_work_of_helpers(any_place, refusing):
    x, spent = whole_numbers((7, 3, 4)), []
    for loops in "auto", "helpers":
        session = oh.InferenceSession(moving_scan(to=2), loops=loops, optimize=False, **any_place)
        assert_same(warm(session, x=x), [np.moveaxis(x, 1, 2)])
        spent.append({**session.report().counts, "compiles": 0})
    assert spent[0] == spent[1] or ("providers" in any_place and not any(spent[0].values()))


@pytest.mark.parametrize("opset", [9, 21])
def test_a_refused_scan_is_repaired_too(place, refusing, opset):
    session = oh.InferenceSession(moving_scan(to=2, opset=opset), optimize=False, **place)
    assert session.run(None, {"x": np.ones((7, 0, 4), "f4")})[0].shape == (7, 4, 0)
    assert "these shapes" in session.report().nodes[0].reason


CELL = """g (float[B, 256] h, float[B, T, 256] x) => (float[B, 256] y, float[B, T, 256] all) {
  y, all = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
    body=b (float[B, 256] s, float[B, 256] v) => (float[B, 256] w, float[B, 256] k) {
      p = MatMul(s, W)  q = Add(p, v)  w = Tanh(q)  k = Identity(w) }> }"""


def test_the_cost_model_itself_leaves_a_large_batch_to_the_slots():
    made = parse(CELL, W=normal(256, 256, scale=0.05))
    session, feeds = (
        oh.InferenceSession(made, device="emulator"),
        {"h": normal(8192, 256), "x": normal(8192, 2, 256)},
    )
    assert_same(session.run(None, feeds), stock(made, *feeds.values()))
    assert last_path(session) == "helpers" and session.report().counts["transpose"] == 2


def test_nested_loops_keep_their_names(refusing):
    text = """g (int64 n, float[B, T] x) => (float[N, B, T] outer) {
      outer = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[B, T] inner) {
        on = Identity(go)
        inner = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = c (float[B] v) => (float[B] w) { w = Neg(v) }> }> }"""
    session = oh.InferenceSession(parse(text), device="cpu", optimize=False)
    for batch, path in (7, "helpers"), (2, "fused"):
        x = whole_numbers((batch, 3))
        assert_same(warm(session, n=2, x=x), [np.stack([-x, -x])])
        found = [(node.name, node.path) for node in session.report().nodes]
        assert found == [("outer", path), ("inner", path)]


WINDOWS = """g (int64[T, 1] starts, float[N] x) => (float[T] y) {
  y = Scan(starts) <num_scan_inputs=1, body=b (int64[1] start) => (float out) {
    end = Add(start, width)  part = Slice(x, start, end)
    out = ReduceSum <keepdims=0> (part) }> }"""


def test_values_that_do_not_fit_say_nothing_of_the_next_run():
    session, x = oh.InferenceSession(parse(WINDOWS, width=[3]), device="cpu"), whole_numbers(6)
    for start, path in (1, "fused"), (4, "declined"), (2, "fused"):
        found = session.run(None, {"starts": np.array([[start]]), "x": x})
        assert_same(found, [x[None, start : start + 3].sum(1)])
        assert last_path(session) == path


def test_a_kernel_that_does_not_compile_costs_only_speed(monkeypatch):
    def fail(*_):
        raise DeviceError("the compiler broke")

    monkeypatch.setattr(devices.get("cpu"), "load", fail)
    check_running_sum(session := oh.InferenceSession(running_sum(), device="cpu"))
    assert "the compiler broke" in session.report().nodes[0].reason
    with pytest.raises(Exception, match="cannot be fused: the compiler broke"):
        check_running_sum(oh.InferenceSession(running_sum(), device="cpu", loops="fused"))


@pytest.mark.guest
def test_the_second_session_has_the_caller_s_options_and_is_waited_for(refusing, monkeypatch):
    import cupy

    made, real, waits = [], ort.InferenceSession, []
    monkeypatch.setattr(switch, "_may_refuse", lambda *_: False)
    monkeypatch.setattr(ort.IOBinding, "synchronize_outputs", lambda binding: waits.append(1))
    stream, options = cupy.cuda.Stream(non_blocking=True), ort.RunOptions()
    given = {"use_tf32": "0", "gpu_mem_limit": str(1 << 28), "user_compute_stream": str(stream.ptr)}
    session = oh.InferenceSession(repeat_loop(), providers=[("CUDAExecutionProvider", given)])
    monkeypatch.setattr(
        ort, "InferenceSession", lambda *a, **k: made.append(real(*a, **k)) or made[0]
    )
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    x = whole_numbers((7, 3))
    found = session.run(None, {"n": np.array(3), "x": x}, options)
    stream.synchronize()
    assert_same(found, [x, np.stack([x] * 3)])
    assert given.items() <= made[0].get_provider_options()["CUDAExecutionProvider"].items()
    assert waits and last_path(session) == "declined"


def test_opening_both_forms_logs_nothing(place, refusing, capfd):
    oh.InferenceSession(
        parse(CELL.replace("Tanh(q)", "Mul(q, half)"), W=normal(256, 256), half=np.float32(0.5)),
        **place,
    )
    assert capfd.readouterr().err == ""


def test_a_refused_scan_keeps_a_rank_that_only_its_declaration_gives(place, refusing):
    model = parse("""g (float[T, B, 3] x, int64[2, K] at) => (float[T, ?, ?] y) {
      y = Scan(x) <num_scan_inputs=1, body=b (float[B, 3] v) => (float[?, ?] w) {
        w = GatherND(v, at) }> }""")
    session, at = oh.InferenceSession(model, **place), np.array([[1], [0]])
    for batch in 7, 2:
        x = whole_numbers((4, batch, 3))
        assert_same(session.run(None, {"x": x, "at": at}), [x[:, [1, 0]]])
