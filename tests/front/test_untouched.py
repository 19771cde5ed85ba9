"""Models that go to ORT as they are, errors on loading, and what loading costs."""

import pickle
import tempfile
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import pipeline
from ortgpu_helpers.device import cache
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.io import loading, protos, saving
from tests.front.cells import FEEDS, cell, check_cell, no_loop, options, paths, saved
from tests.support import assert_same, model


def fail(*_, **__):
    raise IndexError("injected")


def spoil(graph_model):
    graph_model.graph[0].op_type = "Injected"
    return []


@pytest.mark.parametrize(
    ("owner", "name", "stand_in"),
    [
        (loading, "normalize", fail),
        (pipeline, "rewrite", fail),
        (pipeline, "wrap", fail),
        (pipeline, "repair", fail),
        (pipeline, "repair", spoil),
        (saving, "_serialize", fail),
    ],
)
def test_whatever_goes_wrong_ort_gets_the_model(monkeypatch, tmp_path, owner, name, stand_in):
    monkeypatch.setattr(owner, name, stand_in)
    path = saved(cell(), tmp_path)
    with pytest.warns(oh.FallbackWarning, match="(?i)injected") as caught:
        session = check_cell(oh.InferenceSession(path, device="emulator"))
    report = session.report()
    assert caught[0].filename == __file__ and report.providers == ["CPUExecutionProvider"]
    assert "njected" in report.untouched and report.untouched in str(report)
    assert [(node.name, node.path) for node in report.nodes] == [("y", "declined")]
    with pytest.raises(ValueError, match=r"loops='fused'.*njected"):
        oh.InferenceSession(path, device="emulator", loops="fused")


def test_a_model_past_a_limit():
    text = "r0 = Neg(x)"
    for k in range(protos.MAX_NESTING + 1):
        text = f"""r{k + 1} = If(c) <then_branch = t () => (float r{k}) {{ {text} }},
            else_branch = e () => (float e{k}) {{ e{k} = Identity(x) }}>"""
    loop = """y = Loop(n, c, x) <body = b (int64 i, bool go, float v) => (bool on, float w) {
        on = Identity(go)  w = Neg(v) }>"""
    ends = f"float y, float r{k + 1}"
    made = model(f"g (bool c, float x) => ({ends}) <int64 n = {{3}}> {{ {loop} {text} }}")
    if ort.__version__ < "1.30":
        pytest.skip("this ORT takes time exponential in the depth")
    with pytest.warns(oh.FallbackWarning, match=f"limit is {protos.MAX_NESTING}"):
        session = oh.InferenceSession(made, device="cpu")
    assert session.run(None, {"c": np.array(True), "x": np.array(2, "f4")}) == [-2, -2]


def test_the_warning_fails_our_own_tests(monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", fail)
    with pytest.raises(oh.FallbackWarning):
        oh.InferenceSession(cell(), device="cpu")


def test_custom_ops_serve_an_untouched_model(monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", fail)
    made = cell()
    made.graph.node.append(onnx.helper.make_node("Transpose", ["h"], ["t"], domain="ortgpu"))
    made.graph.output.append(onnx.helper.make_tensor_value_info("t", 1, None))
    made.opset_import.add(domain="ortgpu", version=1)
    with pytest.warns(oh.FallbackWarning):
        session = check_cell(oh.InferenceSession(made, device="cpu"))
    assert_same(session.run(["t"], FEEDS)[0], FEEDS["h"].T.copy())


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_model_with_no_loop_is_not_even_parsed(monkeypatch, tmp_path, device):
    made = no_loop()
    made.graph.node[0].name = made.doc_string = "Loop Scan"
    monkeypatch.setattr(io.Source, "proto", property(fail))
    monkeypatch.setattr(ir.serde, "deserialize_model", fail)
    for source in made.SerializeToString(), saved(made, tmp_path):
        session = oh.InferenceSession(source, options(), device=device, loops="fused")
        assert_same(session.run(None, {"h": FEEDS["h"]})[0], FEEDS["h"])
        report = session.report()
        assert (report.device, report.nodes, report.untouched) == (device, [], "")
        assert report.providers == ["CPUExecutionProvider"]


def test_text_that_is_not_utf_8():
    made = cell()
    made.doc_string = made.graph.node[0].name = "caf_"
    body = made.graph.node[0].attribute[1].g
    body.node[0].output[0] = body.node[1].input[0] = "caf_"
    data = made.SerializeToString().replace(b"caf_", b"caf\xe9")
    session = check_cell(oh.InferenceSession(data, options(), device="emulator"))
    assert [(node.name, node.path) for node in session.report().nodes] == [(r"caf\xe9", "fused")]


def damage(kind, made, folder):
    path = saved(made, folder)
    if kind == "undefined":
        made.graph.node[0].input[0] = "nowhere"
    data = made.SerializeToString()
    path.write_bytes({"cut": data[:-9], "empty": b"", "text": b"not a model"}.get(kind, data))
    if kind in ("m.onnx", "w.bin"):
        (folder / kind).unlink()
    return path


@pytest.mark.parametrize("make", [cell, no_loop])
@pytest.mark.parametrize("kind", ["cut", "empty", "text", "undefined", "m.onnx", "w.bin"])
def test_an_error_has_ort_s_type_and_ours(tmp_path, make, kind):
    path, quiet = damage(kind, make(), tmp_path), options(log_severity_level=4)
    with pytest.raises(Exception) as stock:
        ort.InferenceSession(path, quiet, enable_fallback=False)
    with pytest.raises(stock.type) as ours:
        oh.InferenceSession(path, quiet, device="cpu")
    kinds = [stock.type, FileNotFoundError if kind == "m.onnx" else io.ModelError]
    for error in ours.value, pickle.loads(pickle.dumps(ours.value)):
        assert all(
            isinstance(error, x) for x in kinds[: 2 - ((make, kind) == (no_loop, "undefined"))]
        )
        assert str(error) == str(ours.value)


@pytest.mark.parametrize("last", ["Neg", "local.F0"])
def test_functions_that_would_hang_or_crash_ort_never_reach_it(last):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    callees = enumerate([*(f"local.F{k}" for k in range(1, 40)), last])
    functions = (f"{header} F{k} (x) => (y) {{ t = {f}(x) y = {f}(t) }}" for k, f in callees)
    made = model("g (float x) => (float y) { y = local.F0(x) }" + " ".join(functions), local=1)
    with pytest.raises(ValueError, match=r"limit is|call themselves"):
        oh.InferenceSession(made, device="cpu")


def table(where, raw):
    """A Scan over 8 MiB of weights."""
    made = model("""g (float[4] h, int64[T] x) => (float[4] y) {
      y = Scan(h, x) <num_scan_inputs = 1, body = b (float[4] s, int64 i) => (float[4] next) {
        row = Gather(w, i)  next = Add(s, row) }> }""")
    weight = np.arange(2**21, dtype="f4").reshape(-1, 4)
    tensor = onnx.helper.make_tensor("w", 1, weight.shape, weight, raw=raw)
    body = made.graph.node[0].attribute[1].g
    if where == "constant":
        body.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        (made.graph if where == "main" else body).initializer.append(tensor)
    return made.SerializeToString()


def check_table(session):
    got = session.run(None, {"h": np.zeros(4, "f4"), "x": np.array([0, -1])})[0]
    assert got.tolist() == [2**21 - 4 + 2 * k for k in range(4)]


@pytest.mark.parametrize(
    ("where", "raw"), [("main", True), ("main", False), ("body", True), ("constant", True)]
)
def test_embedded_weights_never_pass_through_python_s_memory(tmp_path, monkeypatch, where, raw):
    (path := tmp_path / "m.onnx").write_bytes(data := table(where, raw))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for source in path, data:
        tracemalloc.start()
        session = oh.InferenceSession(source, device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < len(data) / 4 and list(tmp_path.iterdir()) == [path]
        check_table(session)


def test_with_no_temporary_folder_weights_are_handed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="TMPDIR"):
        session = oh.InferenceSession(table("main", True), device="cpu")
    check_table(session)
    assert paths(session) != ["declined"]


def test_with_no_home_folder_kernels_are_only_not_cached(monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(cache, "folder", homeless)
    with pytest.warns(UserWarning, match="ORTGPU_HELPERS_CACHE"):
        assert cache.cached("key", lambda: b"built") == b"built"
