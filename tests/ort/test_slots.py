"""Real ORT sessions whose ConcatOutput and Transpose are ours."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from tests.support import (
    assert_same,
    check_running_sum,
    model,
    moving_scan,
    repeat_loop,
    running_sum,
    whole_numbers,
)

TYPES = {
    "bool": np.bool_,
    "uint8": np.uint8,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float": np.float32,
    "int64": np.int64,
}


def helpers(made, **keywords):
    return oh.InferenceSession(made, loops="helpers", optimize=False, **keywords)


def paths(session):
    return {node.name: node.path for node in session.report().nodes}


@pytest.mark.parametrize("kind", TYPES)
def test_a_loop_stacks_every_type(any_place, kind):
    session, x = helpers(repeat_loop(kind, opset=21), **any_place), whole_numbers((3, 5))
    x = (x % 2 if kind == "bool" else x).astype(TYPES[kind])
    last, stacked = session.run(None, {"n": np.array(4), "x": x})
    assert_same(stacked, np.stack([x] * 4))
    assert_same(last, x)
    assert paths(session) == {"last": "helpers"}
    assert session.report().counts["concat_output"] == 1


@pytest.mark.parametrize("opset", [7, 11, 13, 16, 19, 21, 23])
def test_every_loop_opset(place, opset):
    session, x = helpers(repeat_loop(op="Neg", opset=opset), **place), whole_numbers((2, 3))
    assert_same(session.run(["all"], {"n": np.array(3), "x": x})[0], np.stack([x, -x, x]))
    assert session.report().counts["concat_output"] == 1


@pytest.mark.parametrize("opset", [9, 11, 16, 19, 21, 23])
def test_every_scan_opset(any_place, opset):
    session, x = helpers(moving_scan(to=2, opset=opset), **any_place), whole_numbers((2, 3, 4))
    assert_same(session.run(None, {"x": x})[0], np.moveaxis(x, 1, 2))
    assert session.report().counts["transpose"] == 2


@settings(max_examples=12)
@given(shape=st.lists(st.integers(1, 5), min_size=2, max_size=5), data=st.data())
def test_a_scan_moves_any_axis_anywhere(any_place, shape, data):
    source, to = (data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2))
    kind = data.draw(st.sampled_from(["uint8", "float", "int64"]))
    x = whole_numbers(shape, dtype=TYPES[kind])
    session = helpers(moving_scan(kind, len(shape), source, to), **any_place)
    assert_same(session.run(None, {"x": x})[0], np.moveaxis(x, source, to))


def test_empty_pieces_and_no_iterations(any_place):
    session = helpers(repeat_loop(), **any_place)
    assert session.run(None, {"n": np.array(3), "x": np.ones((0, 5), "f4")})[1].shape == (3, 0, 5)
    assert len(session.run(None, {"n": np.array(0), "x": np.ones((2, 5), "f4")})[1]) == 0


def test_many_iterations_take_few_launches():
    session, x = helpers(repeat_loop(op="Neg"), device="emulator"), whole_numbers((1, 2))
    stacked = session.run(None, {"n": np.array(4100), "x": x})[1]
    assert_same(stacked, np.stack([x, -x] * 2050))
    assert session.report().counts["launches"] == 2


def test_nested_bodies(place):
    session = helpers(
        model("""g (int64 n, float[2, 3] x) => (float[N, 2, 3] outer) {
          outer = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[2, 3] inner) {
            on = Identity(go)
            k = Cast <to = 1> (i)
            inner = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                body = c (float[2] v) => (float[2] w) { w = Add(v, k) }> }> }"""),
        **place,
    )
    x = whole_numbers((2, 3))
    assert_same(session.run(None, {"n": np.array(3), "x": x})[0], np.stack([x, x + 1, x + 2]))
    assert paths(session) == {"inner": "helpers", "outer": "helpers"}
    counts = session.report().counts
    assert (counts["concat_output"], counts["transpose"]) == (1, 6)


def test_pieces_of_one_size_but_another_shape_are_refused(place):
    session = helpers(
        model("""g (int64 n, float[2, 3] x) => (float[?, ?] last, float[N, ?, ?] all) {
          last, all = Loop(n, "", x) <body = b (int64 i, bool go, float[?, ?] v)
              => (bool on, float[?, ?] w, float[?, ?] kept) {
            on = Identity(go)  w = Transpose(v)  kept = Identity(v) }> }"""),
        **place,
    )
    x = whole_numbers((2, 3))
    with pytest.raises(Exception, match=r"Loop 'last'.*\(2, 3\).*iteration 1.*\(3, 2\)"):
        session.run(None, {"n": np.array(2), "x": x})
    assert_same(session.run(None, {"n": np.array(1), "x": x})[1], x[None])


def test_strings_are_declined_and_still_run(any_place):
    session, x = helpers(repeat_loop("string"), **any_place), np.array([["é", ""]], object)
    assert session.run(None, {"n": np.array(2), "x": x})[1].tolist() == [[["é", ""]]] * 2
    (node,) = session.report().nodes
    assert node.path == "declined" and "'x' is a string tensor" in node.reason


def test_strings_that_are_only_a_scan_output_still_run(any_place):
    made = model("""g (int64 n) => (string[N] y) {
      y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, string word) {
        on = Identity(go)  word = Cast <to = 8> (i) }> }""")
    assert helpers(made, **any_place).run(None, {"n": np.array(3)})[0].tolist() == ["0", "1", "2"]


def test_sequences_are_declined_and_still_run(place):
    session = helpers(
        model("""g (int64 n, float[2] x) => (int64 length) {
          empty = SequenceEmpty()
          full = Loop(n, "", empty) <body = b (int64 i, bool go, seq(float[2]) s)
              => (bool on, seq(float[2]) t) { on = Identity(go)  t = SequenceInsert(s, x) }>
          length = SequenceLength(full) }"""),
        **place,
    )
    assert session.run(None, {"n": np.array(3), "x": np.ones(2, "f4")})[0] == 3
    assert "is a sequence" in session.report().nodes[0].reason


def test_sub_byte_types_are_declined_and_still_run(place):
    made = model(
        """g (int64 n, float[4] x) => (float[4] y) {
          one = Constant <value = float {1}> ()
          packed = QuantizeLinear <output_dtype = 22> (x, one)
          y = Loop(n, "", x) <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
            on = Identity(go)  plain = DequantizeLinear(packed, one)  w = Add(v, plain) }> }""",
        21,
    )
    session, x = helpers(made, **place), np.array([1, 2, 3, -4], "f4")
    assert_same(session.run(None, {"n": np.array(2), "x": x})[0], 3 * x)
    assert "int4" in session.report().nodes[0].reason


def test_scan_8_is_declined_and_still_runs(place):
    made = model(
        """g (float[1, 3, 2] x) => (float[1, 3, 2] y) {
          y = Scan("", x) <num_scan_inputs = 1,
              body = b (float[2] v) => (float[2] w) { w = Neg(v) }> }""",
        8,
    )
    session, x = oh.InferenceSession(made, **place), whole_numbers((1, 3, 2))
    assert_same(session.run(None, {"x": x})[0], -x)
    assert "opset 8" in session.report().nodes[0].reason


def test_the_plugin_alone_fills_the_slots(monkeypatch):
    emulator, loaded = devices.get("emulator"), []
    real = emulator.load
    monkeypatch.setattr(emulator, "load", lambda *args: loaded.append(args[2]) or real(*args))
    name = oh.register("emulator")
    assert oh.register("emulator") == name
    session = ort.InferenceSession(running_sum().SerializeToString(), providers=[name])
    check_running_sum(session)
    assert session.get_providers()[0] == oh.get_ep_name()
    assert loaded == ["rows_1"] * 2


@pytest.fixture(scope="module")
def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    def has_loop(graph):
        return any(
            node.op_type in ("Loop", "Scan") or any(has_loop(a.g) for a in node.attribute)
            for node in graph.node
        )

    with np.errstate(all="ignore"):
        return [case for case in collect_testcases(None) if has_loop(case.model.graph)]


def passes(session, case):
    from ortgpu_helpers.cli.compare import difference

    def plain(value):
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, np.generic) else value

    inputs, outputs = case.data_sets[0]
    feeds = {m.name: plain(x) for m, x in zip(session.get_inputs(), inputs, strict=True)}
    names = [meta.name for meta in session.get_outputs()]
    return not difference(names, session.run(None, feeds), list(map(plain, outputs)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_onnx_own_cases_pass_wherever_stock_passes_them(onnx_cases, device):
    tried = []
    for case in onnx_cases:
        try:
            stock = ort.InferenceSession(
                case.model.SerializeToString(), providers=["CPUExecutionProvider"]
            )
            if not passes(stock, case):
                continue
        except Exception:
            continue
        tried.append(case.name)
        assert passes(helpers(case.model, device=device), case), case.name
    assert {"test_loop11", "test_scan9_sum", "test_loop13_seq"} <= set(tried)
