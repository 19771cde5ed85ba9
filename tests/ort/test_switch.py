"""Shapes that are not fused go through our slots, in the same session."""

import re
from ctypes import CFUNCTYPE, c_int, c_size_t

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import DeviceError
from ortgpu_helpers.fuse import backend, runtime, survey
from ortgpu_helpers.fuse.context import switch
from ortgpu_helpers.ort.capi import native
from tests.fuse.support import assert_same, normal, parse, stock
from tests.ort.support import warm
from tests.support import check_running_sum, moving_scan, repeat_loop, running_sum, whole_numbers


@pytest.fixture
def refusing(monkeypatch):
    """Any size of 7 is refused, and so are the widest samples."""

    def choose(judge, lowered, sizes, *args, **keywords):
        if {7, 1 << 14} & set(sizes.values()) and not keywords.get("force"):
            raise backend.Slower("it is too wide")
        return backend.choose(judge, lowered, sizes, *args, **keywords)

    for module in runtime.fused_loop, switch:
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
        report = session.report()
        spent.append({**report.counts, "compiles": 0})
        if report.mode == "standalone":  # A plain loop's values come and go by way of the GPU.
            del spent[-1]["syncs"]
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


def test_a_switch_reads_the_shapes_of_several_weights(refusing):
    text = """g (float[T, B, 3] x) => (float[T, B, 2] y) {
      y = Scan(x) <num_scan_inputs = 1, body = b (float[B, 3] v) => (float[B, 2] w) {
        p = MatMul(v, W)  w = MatMul(p, U) }> }"""
    first, second = normal(3, 500), normal(500, 2)
    session = oh.InferenceSession(parse(text, W=first, U=second), device="cpu", optimize=False)
    (branch,) = session._opened.state.branches.values()
    assert sorted(x for x in branch.sources if isinstance(x, tuple)) == [(3, 500), (500, 2)]
    for batch, path in (7, "helpers"), (2, "fused"):
        x = normal(4, batch, 3)
        assert_same(warm(session, x=x), [x @ first @ second], atol=1e-3)
        assert last_path(session) == path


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


def crossings(session, feeds, monkeypatch):
    """The bytes that a warm run copies to the GPU and from it, and its results."""
    import cupy

    table, moved = devices.get("cuda").table, {"to": 0, "from": 0}
    copy = CFUNCTYPE(c_int, *[c_size_t] * 4)(table.copy)

    def count(to, source, nbytes, stream):
        sides = [cupy.cuda.runtime.pointerGetAttributes(x).type == 2 for x in (to, source)]
        if sides[0] != sides[1]:
            moved["to" if sides[0] else "from"] += nbytes
        return copy(to, source, nbytes, stream)

    session.run(None, feeds)
    with monkeypatch.context() as patch:
        patch.setattr(table, "copy", native.c_function(count, 4))
        return moved, session.run(None, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    "nodes",
    [
        "all = {scan} (h, x)",
        "x1 = Neg(x)  all = {scan} (h, x1)",
        "some = {scan} (h, x)  all = Add(some, x)",
        "some = {scan} (h, x)  all = {scan} (h, some)",
    ],
    ids=["alone", "after a CPU node", "beside a CPU node", "twice"],
)
def test_a_switch_adds_no_crossing_of_the_bus(refusing, monkeypatch, nodes, on_gpu):
    import cupy

    scan = """Scan <num_scan_inputs = 1, body = b (float[B] s, float[B] v)
        => (float[B] next, float[B] kept) { next = Add(s, v)  kept = Abs(next) }>"""
    nodes = re.sub(r"(\w+) = {scan}", r"\1_end, \1 = {scan}", nodes).format(scan=scan)
    made = parse(f"g (float[B] h, float[T, B] x) => (float[T, B] all) {{ {nodes} }}")
    inputs = {"h": whole_numbers(40), "x": whole_numbers((5, 40))}
    feeds, moved = {k: cupy.asarray(x) if on_gpu else x for k, x in inputs.items()}, {}
    for loops in "auto", "fused":
        session = oh.InferenceSession(
            made, providers=["CPUExecutionProvider"], device="cuda", loops=loops, optimize=False
        )
        assert bool(session._opened.state.branches) == (loops == "auto")
        moved[loops], (result,) = crossings(session, feeds, monkeypatch)
        assert_same([cupy.asnumpy(result)], stock(made, *inputs.values()))
        assert {node.path for node in session.report().nodes} == {"fused"}
    assert moved["auto"] == moved["fused"]
    assert (on_gpu and "Neg" not in nodes and "Add(some" not in nodes) != any(
        moved["auto"].values()
    )


QUANTISED = """g (int64 n, float[B, 64] x) => (float[B, 64] y) {{
  y = Loop(n, "", x) <body = b (int64 i, bool go, float[B, 64] s) => (bool on, float[B, 64] next) {{
    on = Identity(go)  w = DequantizeLinear <axis = 1> (q, scale, zero)  p = {}(s, w)
    next = Tanh(p) }}> }}"""


@pytest.mark.parametrize(
    ("product", "in_body"), [("MatMul", True), ("MatMul", False), ("Gemm", True)]
)
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_quantised_weights_are_in_the_graph_where_ort_looks(device, refusing, product, in_body):
    q, scale = (normal(64, 64) * 20).astype("i1"), np.full(64, 0.005, "f4")
    made = parse(QUANTISED.format(product), q=q, scale=scale, zero=np.ones(64, "i1"))
    if in_body:
        made.graph.node[0].attribute[0].g.initializer.extend(made.graph.initializer)
        del made.graph.initializer[:]
    session = oh.InferenceSession(made, device=device)
    unfused = oh.InferenceSession(oh.prepare(made), device=device, loops="helpers")
    for runner, batch, path in (
        (session, 2, "fused"),
        (session, 7, "helpers"),
        (unfused, 2, "helpers"),
    ):
        x, weights = normal(batch, 64), (q - 1) * scale
        results = runner.run(None, {"n": np.array(2), "x": x})
        # ORT's own kernel for this rounds the other operand to 8 bits.
        assert_same(results, [np.tanh(np.tanh(x @ weights) @ weights)], atol=0.05)
        assert last_path(runner) == path


def lacking_a_kernel(node):
    """A model whose first loop ORT cannot run. It can run the second."""
    scan = """Scan <num_scan_inputs = 1, body = b ({0}[B, 1, 2] v) => ({0}[B, 1, 2] w) {{ {1} }}>"""
    text = f"""g (float[T, B, 1, 2] x) => (float[T, B, 1, 2] y, float[T, B, 1, 2] z) {{
      y = {scan.format("float", node)} (x)  z = {scan.format("float", "w = Neg(v)")} (x) }}"""
    made = parse(text, W=np.eye(2, dtype="f4")[None], U=np.zeros((1, 2, 2), "f4"))
    with pytest.raises(Exception, match=r"layout|implementation"):
        stock(made, normal(1, 1, 1, 2))
    return made


@pytest.mark.parametrize("refused_when", ["opening", "running", "wrapping"])
@pytest.mark.parametrize(
    "node",
    [
        "all, w = RNN <hidden_size = 2, layout = 1> (v, W, U)",
        "a = Cast <to = 16> (v)  c = Tanh(a)  w = Cast <to = 1> (c)",
    ],
    ids=["batch first", "bfloat16"],
)
def test_a_loop_that_ort_cannot_run_is_fused_at_any_size(refusing, monkeypatch, node, refused_when):
    def always_slower(*_, **__):
        raise backend.Slower("it is always too wide")

    if refused_when == "running":
        monkeypatch.setattr(switch, "_may_refuse", lambda *_: False)
    elif refused_when == "wrapping":
        monkeypatch.setattr(survey, "require_fit", always_slower)
    session, x = oh.InferenceSession(lacking_a_kernel(node), device="cpu"), normal(3, 7, 1, 2)
    assert_same(session.run(None, {"x": x}), [np.tanh(x), -x], atol=0.01)
    other = "declined" if refused_when == "running" else "helpers"
    assert {n.name: n.path for n in session.report().nodes} == {"y": "fused", "z": other}
