"""Which loops are wrapped, why others are not, and what a fused node stores."""

import re
from itertools import pairwise

import numpy as np
import onnx
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device
from ortgpu_helpers.fuse import preview
from ortgpu_helpers.fuse.backends import backend_for
from ortgpu_helpers.fuse.context import stored
from ortgpu_helpers.fuse.lower import blockers
from ortgpu_helpers.fuse.lower.operators import OPERATORS, elementwise
from ortgpu_helpers.fuse.runtime import FusedLoop, NotFusable
from ortgpu_helpers.fuse.runtime.replay import replay
from ortgpu_helpers.graph import io
from tests.fuse import models
from tests.fuse.support import Fused, assert_same, launch, normal, parse, stock, wrapped
from tests.support import ROOT

STEP = """g (int64 n, {kind}[B, {width}] x) => ({kind}[?, ?] y) {{
  y = Loop(n, "", x) <body=b (int64 t, bool go, {kind}[?, ?] v) => (bool go, {kind}[?, ?] w) {{
    {body} }}> }}"""


def step(body, kind="float", width=4, opset=21, **weights):
    return parse(STEP.format(body=body, kind=kind, width=width), opset, **weights)


def chain(op, length):
    names = ["v", *(f"v{k}" for k in range(length - 1)), "w"]
    return "\n".join(f"{new} = {op.format(old)}" for old, new in pairwise(names))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (step("w = Det(v)"), "Det 'w' is not among the operators that fuse"),
        (step("w = Identity(v)", "string"), "tensors of type STRING are not fused"),
        (
            step("w = Concat <axis=1> (v, v)"),
            "the state 'v' changes its shape from [B, 8] to [B, 16], and not by the same amount",
        ),
        (
            step(
                "e = Cast <to=7> (v)  f = ReduceMax(e)  g = Squeeze(f, k)  w = Slice(v, k, g)",
                k=[0],
            ),
            "depends on the data: pad",
        ),
        (
            step('s = Constant <value=string[1] {"2"}> ()  k = Cast <to=1> (s)  w = Mul(v, k)'),
            "tensors of type STRING are not fused",
        ),
        (step("w = Add(v, t)"), "Add 'w': input 1 cannot be of type INT64"),
        (step("w = Transpose <perm=[0, 0]> (v)"), "Transpose 'w'"),
        (step("w = Neg(v)", opset=8), "its opset is 8"),
    ],
)
def test_a_loop_that_does_not_fit_is_left_as_it_was(model, reason):
    loaded, (verdict,), loops = wrapped(model, force=False)
    assert not verdict.fused and reason in verdict.reason and not loops
    assert io.to_proto(loaded) == io.to_proto(io.load(model))


def test_large_products_are_refused_at_run_time_unless_forced():
    model = step("w = MatMul(v, W)", width=256, W=np.zeros((256, 256), "f4"))
    _, (verdict,), (loop,) = wrapped(model, force=False)
    assert verdict.fused
    inputs = [(0, (3, 0, 0)), (0, (10**5, 256)), (0, (256, 256))]
    with pytest.raises(NotFusable, match="6,553,600,000 multiply-adds a step"):
        fused = FusedLoop(loop, gpu := device.get("emulator"), backend_for(gpu))
        replay(fused, 0, inputs, 1, None)
    assert wrapped(step("w = MatMul(v, W)", width=2048, W=np.zeros((2048, 2048), "f4")))[1][0].fused


def test_a_long_scatter_with_a_reduction_is_left_to_atomics():
    places = np.zeros((5000, 1), np.int64)
    body = 'w = ScatterND <reduction="add"> (v, places, ones)'
    model = step(body, places=places, ones=np.ones((5000, 4), "f4"))
    assert "it scatters" in wrapped(model, force=False)[1][0].reason


@pytest.mark.parametrize("op", ["Transpose({})", "Max({0}, {0})", "Pad({}, k)"])
def test_long_chains_stay_small(op):
    model = step(chain(op, 300), k=[0, 1, 0, -1] if op.startswith("Pad") else [0])
    assert_same(Fused(model)(2, normal(3, 4)), stock(model, 2, normal(3, 4)))


def test_loops_fuse_inside_branches_and_inside_loops_that_do_not():
    text = """g (int64 n, bool which, float[B, 4] x) => (float[B, 4] y) {
      y = Loop(n, "", x) <body=b (int64 t, bool go, float[B, 4] v) => (bool go, float[B, 4] w) {
        lengths = Constant <value=int64[3] {4, 2, 3}> ()
        peak = ReverseSequence <batch_axis=0, time_axis=1> (v, lengths)
        w = If(which) <else_branch=e () => (float[B, 4] same) { same = Identity(peak) },
          then_branch=a () => (float[B, 4] inner) {
            inner = Loop(t, "", peak) <body=c (int64 k, bool on, float[B, 4] p)
              => (bool on, float[B, 4] q) {
                big = Constant <value=float[40] {NUMBERS}> ()
                bit = Gather(big, k)  q = Sub(bit, p) }> }> }> }"""
    model = parse(text.replace("NUMBERS", ",".join(map(str, range(40)))))
    session = oh.InferenceSession(model, device="emulator")
    feeds = {"n": np.array(4), "which": np.array(True), "x": normal(3, 4)}
    assert_same(session.run(None, feeds), stock(model, *feeds.values()))
    assert {node.name: node.path for node in session.report().nodes} == {
        "y": "helpers",
        "inner": "fused",
    }


def test_nested_loops_are_reported_with_the_outer_one():
    _, verdicts, loops = wrapped(models.kalman()[0])
    assert [(v.name, v.op_type, v.fused, v.reason) for v in verdicts] == [
        ("xT", "Scan", True, ""),
        ("x2", "Loop", True, "inside the fused node 'xT'"),
    ]
    assert len(loops) == 1


def test_the_stored_model_stands_alone_and_needs_no_value_on_the_host():
    text = """g (int64 n, float[B, 6] x, float[B, T] other) => (float[B, 6] y) {
      rows = Shape <end=1> (other)  shape = Concat <axis=0> (rows, parts)
      y = Loop(n, "", x) <body=b (int64 t, bool go, float[B, 6] v) => (bool go, float[B, 6] w) {
        cube = Reshape(v, shape)  turned = Transpose <perm=[0, 2, 1]> (cube)
        flat = Flatten(turned)  w = MatMul(flat, W) }> }"""
    weights = normal(6, 6)
    model, x = parse(text, parts=[2, 3], W=weights), normal(5, 6)
    loaded, _, (loop,) = wrapped(model)
    inner = onnx.load_from_string(loop)
    onnx.checker.check_model(inner, full_check=True)
    (node,) = filter(stored.is_ours, loaded.graph)
    assert len({*node.inputs}) == len(inner.graph.input) == 4
    arguments = np.empty((3, 0, 0), np.uint8), x, np.empty((0, 5, 9), np.uint8), weights
    expected = stock(model, 3, x, normal(5, 9))
    assert_same(stock(inner, *arguments), expected)
    assert_same(Fused(model, device.get("emulator"))(3, x, normal(5, 9)), expected)


def test_a_loop_with_no_condition_input_absorbs_the_transpose_of_each_scan_output():
    text = """g (int64 n, float[3] x) => (float[3, ?] y, float[3, ?] z) {
      p, q = Loop(n) <body=b (int64 t, bool go) => (bool go, float[3] u, float[3] v) {
        k = Cast <to=1> (t)  u = Add(x, k)  v = Mul(x, k) }>
      y = Transpose(p)  z = Transpose(q) }"""
    model, x, k = parse(text), normal(3), np.arange(4, dtype="f4")
    assert "Transpose" not in {node.op_type for node in wrapped(model)[0].graph}
    assert_same(Fused(model)(4, x), [np.add.outer(x, k), np.outer(x, k)])


def test_declared_shapes_are_only_a_guess():
    text = """g (int64 n, float[B, 4] x) => (float[?, ?] y) <float[2, 7] z> {
      z = com.microsoft.QuickGelu(x)
      y = Loop(n, "", z) <body=b (int64 t, bool go, float[9, 9] v) => (bool go, float[9, 9] w) {
        w = Softmax(v) }> }"""
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    (loop,) = wrapped(model)[2]
    x, gpu = normal(3, 4), device.get("emulator")
    results = launch(
        FusedLoop(loop, gpu, backend_for(gpu)), gpu, ["f4"], [np.empty((1, 0, 0), np.uint8), x]
    )
    assert_same(results, [np.exp(x) / np.exp(x).sum(1, keepdims=True)])
    assert_same(stock(onnx.load_from_string(loop), np.empty((1, 0, 0), np.uint8), x), results)


def test_no_text_from_the_model_reaches_the_source():
    model, hostile = models.decoder()[0], '"*/ #error {0} XYZZY'
    loaded = io.load(model)
    for k, node in enumerate(loaded.graph.all_nodes()):
        node.name = node.doc_string = f"{hostile}{k}"
        for j, value in enumerate(node.outputs):
            value.name = f"{hostile}{k}.{j}"
    for value in loaded.graph.inputs:
        value.shape = type(value.shape)([hostile if str(n) == "B" else n for n in value.shape])
    backend = backend_for(device.get("emulator"))
    sources = [
        [k.text for k in preview.kernels(wrapped(m)[2][0], backend)] for m in (loaded, model)
    ]
    assert sources[0] == sources[1] != []


@pytest.mark.parametrize("data", [b"\xff\xff", b"", models.lstm()[0].graph.SerializeToString()])
def test_a_damaged_stored_loop_is_refused(data):
    with pytest.raises(ValueError, match="the stored"):
        FusedLoop(data, device.get("emulator"), None)


def test_every_blocker_is_listed_once_with_what_to_do():
    nodes = """a = LRN <size=1> (v)  b = LRN <size=1> (a)  c = Det(v)
        d = Transpose <perm=[0, 0]> (v)
        e = Add(b, t)  f = RandomNormalLike <seed=1.0> (v)  w = Concat <axis=1> (b, f)"""
    (verdict,) = wrapped(step(nodes))[1]
    lines = verdict.reason.split("; ")
    assert [line.split("'")[1] for line in lines] == [*"acdefv"]
    assert "(and 1 more like it): move it out of the loop" in lines[0]
    assert lines[2].endswith("ONNX does not allow that") and "remove the seed" in lines[4]


def test_problems_with_inputs_are_listed_beside_those_of_the_body():
    text = """g (int64 n, float[?, 4] x, string[2] words, seq(float) list) => (float[?, 4] y) {
      y, last = Loop(n, "", x, words) <body=b (int64 t, bool go, float[?, 4] v, string[2] s)
          => (bool go, float[?, 4] w, string[2] same) {
        same = Identity(s)  count = SequenceLength(list)  w = MatMul(v, W) }> }"""
    (verdict,) = wrapped(parse(text, W=normal(5, 9)))[1]
    for words in "STRING are not fused, such as 'words'", "'list' is a sequence", "MatMul 'w'":
        assert words in verdict.reason


def test_a_size_with_no_name_is_called_after_its_tensor():
    model = step("w = Concat <axis=1> (v, v)", width="?")
    assert "from [B, 2*x.shape[1]] to [B, 4*x.shape[1]]" in wrapped(model)[1][0].reason


def test_a_loop_inside_an_operator_that_ort_expands_is_left():
    text = """g (seq(float) all) => (seq(float) sums) {
      sums = SequenceMap(all) <body=m (float[T] x) => (float[T] y) {
        y = Scan(x) <num_scan_inputs=1, body=b (float v) => (float w) { w = Neg(v) }> }> }"""
    (verdict,) = wrapped(parse(text))[1]
    assert verdict.reason.startswith("it is inside SequenceMap 'sums'")


def test_a_body_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(blockers, "MAX_NODES", 10)
    assert "more than 10 nodes" in wrapped(step(chain("Neg({})", 11)))[1][0].reason


def test_a_loop_that_is_meant_for_a_batch_of_one_fuses():
    nodes = """rows = Shape <end=1> (v)  single = Equal(rows, one)
        row = If(single) <then_branch=p () => (a) { a = Squeeze(v, zero) },
                          else_branch=q () => (c) { c = Identity(v) }>
        less = Neg(row)  w = Unsqueeze(less, zero)"""
    model, x = step(nodes, one=[1], zero=[0]), normal(1, 4)
    assert_same(Fused(model)(3, x), [-x])


def test_a_wrong_guess_about_a_free_size_leaves_the_verdict_to_the_run():
    nodes = """a = Add(v, three)  c = Add(v, five)  d = ReduceMax(a)  e = ReduceMin(c)
        f = Sub(d, e)  w = Mul(v, f)"""
    model, x = step(nodes, width="?", three=normal(3), five=normal(5)), normal(2, 1)
    assert_same(Fused(model)(2, x), stock(model, 2, x))


def test_the_manual_names_every_operator_that_is_not_one_of_a_family():
    words = {*re.findall(r"\w+", (ROOT / "docs/operators.md").read_text("utf-8"))}
    names = {name.rpartition(".")[2] for name in OPERATORS.keys() - elementwise.OPERATORS.keys()}
    assert {name for name in names - words if not re.search("^Reduce|^Random.*Like", name)} == set()
