"""A warm run stays in the shim, whose plans Python makes once for each shape."""

import os
import signal
import threading

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.device import plans
from ortgpu_helpers.fuse import launch, runtime
from ortgpu_helpers.fuse.ir.formulas import compiled
from ortgpu_helpers.ort.capi import runs
from tests.fuse.support import parse
from tests.fuse.test_control import COUNT_UP, PICK
from tests.ort.support import callbacks, warm
from tests.support import (
    assert_same,
    check_running_sum,
    model,
    moving_scan,
    repeat_loop,
    running_sum,
    whole_numbers,
)

X = whole_numbers((2, 3))


def test_a_fused_run_enters_python_once_for_each_shape(any_place):
    session = oh.InferenceSession(running_sum(), **any_place)
    check_running_sum(session, length=9)
    planned = [callbacks(check_running_sum, session, 3, n)[1] for n in (5, 6, 5, 9, 6)]
    assert planned == [["plan"], ["plan"], [], [], []]


@pytest.mark.parametrize("stop", [0, 1, 40])
def test_a_loop_that_stops_early_is_warm_too(any_place, stop):
    session = oh.InferenceSession(parse(COUNT_UP, one=1), loops="fused", **any_place)
    last, steps = warm(session, most=2**62, start=stop > 0, stop=stop, x=[0, 1])
    assert_same(last, np.array([0, 1]) + stop * (stop + 1) // 2)
    assert_same(steps, np.arange(stop, dtype=np.uint8))


def test_only_a_fault_brings_python_to_a_loop_that_may_have_one(any_place):
    session = oh.InferenceSession(parse(PICK), loops="fused", **any_place)
    x = whole_numbers((3, 2))
    assert_same(warm(session, x=x, picks=[2, 0])[0], x[[2, 0]])
    with pytest.raises(Exception, match="Scan 'y': Gather 'row': index 3 is out of range"):
        session.run(None, {"x": x, "picks": np.array([3, 0])})


GROWING = """g (int64 most, int64 stop, float[N] x) => (float[?] y) {
  start = Constant <value = bool {1}> ()
  y = Loop(most, start, x) <body = b (int64 t, bool go, float[?] v) => (bool on, float[?] w) {
    on = Less(t, stop)  w = Concat <axis = 0> (x, v) }> }"""


@pytest.mark.parametrize(("most", "stop", "steps"), [(0, 5, 0), (3, 5, 3), (9, 0, 1), (9, 4, 5)])
def test_a_state_that_grows_is_warm_too(most, stop, steps):
    session = oh.InferenceSession(model(GROWING), device="cpu", loops="fused", optimize=False)
    assert_same(warm(session, most=most, stop=stop, x=X[0])[0], np.tile(X[0], steps + 1))


def test_a_run_that_was_short_after_all_is_one_span_from_then_on(monkeypatch):
    monkeypatch.setattr(launch, "SPAN", 4)
    monkeypatch.setattr(launch, "SECONDS", 1000)
    session = oh.InferenceSession(parse(COUNT_UP, one=1), device="cpu")
    assert len(warm(session, most=2**62, start=True, stop=11, x=[0])[1]) == 11
    assert session.report().counts["launches"] == 2 + 1


def test_a_new_number_of_iterations_needs_no_plan(any_place):
    session = oh.InferenceSession(repeat_loop(), loops="helpers", optimize=False, **any_place)
    session.run(None, {"n": np.array(1), "x": X})
    for n in 2, 32, 33, 441:
        (_, stacked), seen = callbacks(session.run, None, {"n": np.array(n), "x": X})
        assert_same(stacked, np.tile(X, (n, 1, 1)))
        assert not seen
    warm(session, n=441, x=X)
    warm(session, n=3, x=X[:0])


@pytest.fixture(scope="module")
def stacker():
    text = """g (int64 n, uint8[N, W] x) => (uint8[?, W] all) {
      all = Loop(n, "") <body = b (int64 i, bool go) => (bool on, uint8[W] row) {
        on = Identity(go)  row = Gather(x, i) }> }"""
    return oh.InferenceSession(model(text), device="emulator", loops="helpers", optimize=False)


@settings(max_examples=15)
@given(n=st.sampled_from([1, 2, 31, 32, 33, 70]), width=st.sampled_from([8, 24, 1000, 5000]))
def test_a_stack_s_plan_holds_for_any_count(stacker, n, width):
    x = whole_numbers((n, width), dtype="u1")
    assert_same(stacker.run(None, {"n": np.array(n), "x": x})[0], x)


def test_both_transposes_are_warm(any_place):
    session = oh.InferenceSession(moving_scan(to=2), loops="helpers", optimize=False, **any_place)
    x = whole_numbers((2, 3, 4))
    assert_same(warm(session, x=x)[0], np.moveaxis(x, 1, 2))
    assert session.report().counts["transpose"] == 4


def test_the_cache_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    made, real = [], runtime.FusedLoop.plan
    monkeypatch.setattr(runtime.FusedLoop, "plan", lambda s, *k: made.append(s) or real(s, *k))
    session = oh.InferenceSession(running_sum(), device="cpu")
    for length in range(2, 30):
        check_running_sum(session, length=1)
        check_running_sum(session, length=length)
    assert 29 <= len(made) <= 30  # Once, each plan may have been used since the last eviction.
    assert len(made[0].plans._notes) <= 4 + 1


def test_each_of_400_lengths_gets_its_own_plan():
    """That is more plans than the cache has buckets, so some must share one."""
    session = oh.InferenceSession(running_sum(), device="cpu", loops="fused")
    for length in range(1, 401):
        check_running_sum(session, batch=1, length=length)


def test_a_key_too_long_for_the_stack_keeps_all_its_shapes():
    """12 inputs of rank 24 make a key of 300 words."""
    ones, names = ", ".join(["1"] * 22), [f"x{k}" for k in range(12)]
    inputs = ", ".join(f"float[T, {ones}, N] {name}" for name in names)
    steps = ", ".join(f"float[{ones}, N] {name}_t" for name in names)
    text = f"""g ({inputs}) => (float[T, {ones}, N] y) {{
      y = Scan({", ".join(names)}) <num_scan_inputs = 12, body = b ({steps})
          => (float[{ones}, N] total) {{ total = Sum({"_t, ".join(names)}_t) }}> }}"""
    session = oh.InferenceSession(model(text), device="cpu", loops="fused", optimize=False)
    for length in 2, 3:
        x = whole_numbers((12, length, *[1] * 22, 5))
        assert_same(warm(session, **dict(zip(names, x, strict=True)))[0], x.sum(0))


def test_a_run_that_was_given_up_stops_at_the_next_fused_node():
    @oh.custom_op("test", "GiveUp", inputs=["float32"], outputs=["float32"])
    def give_up(x):
        if doomed:
            runs.current.get().abandon()
        return x

    made = running_sum()
    made.graph.node.insert(0, model("g () => () { h1 = test.GiveUp(h) }").graph.node[0])
    made.graph.node[1].input[0] = "h1"
    made.graph.value_info.add().CopyFrom(made.graph.input[0])
    made.graph.value_info[-1].name = "h1"
    made.opset_import.add(domain="test", version=1)
    session, doomed = oh.InferenceSession(made, device="cpu", custom_ops=[give_up]), False
    feeds = {"h": np.zeros((3, 4), "f4"), "x": whole_numbers((3, 5, 4))}
    session.run(None, feeds)
    doomed = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, feeds, ort.RunOptions())  # Others may share these, so they stay unset.
    doomed = False
    warm(oh.InferenceSession(running_sum(), device="cpu"), **feeds)


def test_ctrl_c_reaches_its_handler_from_a_fused_node_in_an_endless_plain_loop():
    text = """g (int64 n, float[2, 3] x) => (float[2, 3] y) {
      y = Loop(n, "", x) <body = b (int64 i, bool go, float[2, 3] v) => (bool go, float[2, 3] w) {
        w = Scan(v) <num_scan_inputs = 1,
          body = c (float[3] p) => (float[3] q) { q = Neg(p) }> }> }"""
    session = oh.InferenceSession(model(text, 10), device="cpu")  # The Loop needs 11 to fuse.
    assert_same(warm(session, n=3, x=X)[0], -X)
    assert [node.path for node in session.report().nodes] == ["fused", "helpers"]

    def handler(*_):
        raise EOFError

    before = signal.signal(signal.SIGINT, handler)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        options = ort.RunOptions()  # One press does not set the flag of these.
        (limit := threading.Timer(20, setattr, (options, "terminate", True))).start()
        with pytest.raises(EOFError):
            session.run(None, {"n": np.array(2**60), "x": X}, options)
        assert not options.terminate
    finally:
        limit.cancel()
        signal.signal(signal.SIGINT, before)


def test_missing_inputs_are_named_as_by_ort():
    with pytest.raises(ValueError, match=r"Required inputs \(\['h'\]\) are missing"):
        oh.InferenceSession(running_sum(), device="cpu").run(None, {"x": X})


_SIZES = st.recursive(
    st.one_of(st.integers(-9, 9), st.sampled_from(["a", "b", "'] #"]).map(sym.symbol)),
    lambda inner: st.builds(
        lambda call, a, b: call(a, b),
        st.sampled_from(
            [
                *(sym.minimum, sym.maximum, sym.broadcast),
                *(lambda a, b: a - b, lambda a, b: a * b),
                *(lambda a, b: a // (b * b + 1), lambda a, b: a % (b * b + 1)),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)


@given(st.lists(_SIZES, max_size=3), st.lists(st.integers(0, 99), min_size=3, max_size=3))
def test_compiled_formulas_give_what_evaluation_does(formulas, numbers):
    values = dict(zip(["a", "b", "'] #"], numbers, strict=True))
    assert compiled(formulas)(values) == tuple(sym.evaluate(x, values) for x in formulas)
