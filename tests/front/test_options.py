"""Whatever a caller tells ORT about the model holds for our session too."""

import os
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.io import handover
from ortgpu_helpers.ort import loader
from tests.front.cells import EYE, FEEDS, cell, check_cell, no_loop, options, paths, saved
from tests.support import assert_same, model

OTHER = -EYE[::-1].copy()
GIVEN = ort.OrtValue.ortvalue_from_numpy(OTHER)


@pytest.fixture(params=["cpu helpers", "cpu fused", "emulator helpers", "emulator fused"])
def way(request):
    return dict(zip(("device", "loops"), request.param.split(), strict=True))


@pytest.fixture
def spilling(monkeypatch):
    """Every model reaches ORT through a file."""
    monkeypatch.setattr(handover, "_MAX_IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("where", ["main", "body", "constant"])
def test_add_initializer(way, where):
    (settings := options()).add_initializer("w", GIVEN)
    check_cell(ort.InferenceSession(cell(where=where).SerializeToString(), settings), OTHER)
    session = check_cell(oh.InferenceSession(cell(where=where), settings, **way), OTHER)
    check_cell(pickle.loads(pickle.dumps(session)), OTHER)


def test_add_initializer_for_a_number_that_the_rewrites_would_use():
    made = model("""g (float x) => (float[?] y) <int64 n = {2}> {
      y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float q) {
        d = Identity(c)  t = Cast <to = 1> (n)  q = Mul(x, t) }> }""")
    three = ort.OrtValue.ortvalue_from_numpy(np.array(3))
    (settings := options()).add_initializer("n", three)
    session = oh.InferenceSession(made, settings, device="cpu")
    assert session.run(None, {"x": np.array(5, "f4")})[0].tolist() == [15, 15, 15]


@pytest.mark.parametrize("by", ["name", "file"])
def test_external_weights_handed_over_in_memory(way, by, tmp_path, spilling):
    path, settings, data = saved(cell(), tmp_path), options(), OTHER.tobytes()
    made = onnx.load(path, load_external_data=False)
    made.graph.node.append(onnx.helper.make_node("Neg", ["embedded"], ["spare"]))
    made.graph.initializer.append(onnx.numpy_helper.from_array(EYE, "embedded"))
    made.graph.output.append(onnx.helper.make_tensor_value_info("spare", 1, None))
    path.write_bytes(made.SerializeToString())
    if by == "name":
        settings.add_external_initializers(["w"], [GIVEN])
    else:
        settings.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    check_cell(oh.InferenceSession(path, settings, **way), OTHER)
    settings.add_session_config_entry(io.FOLDER_ENTRY, str(tmp_path))
    check_cell(oh.InferenceSession(path.read_bytes(), settings, **way), OTHER)
    (tmp_path / "w.bin").unlink()
    session = check_cell(oh.InferenceSession(path.read_bytes(), settings, **way), OTHER)
    assert not session.get_overridable_initializers() and len(session.get_inputs()) == 2
    with pytest.raises(TypeError, match="hold external initializers"):
        pickle.dumps(session)


def test_a_fed_initializer_reaches_all_of_its_readers(way):
    made = cell()
    made.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, EYE.shape))
    made.graph.initializer.append(onnx.numpy_helper.from_array(FEEDS["h"], "h"))
    for name in "wh":
        made.graph.node.append(onnx.helper.make_node("Neg", [name], [f"minus_{name}"]))
        made.graph.output.append(onnx.helper.make_tensor_value_info(f"minus_{name}", 1, None))
    for source in made, oh.prepare(made):
        session = check_cell(check_cell(oh.InferenceSession(source, **way)), OTHER, w=OTHER)
        y, minus = session.run(["y", "minus_h"], {**FEEDS, "h": 0 * FEEDS["h"]})
        assert_same(y, FEEDS["x"].sum(0))
        assert not minus.any()


def test_a_fed_initializer_reaches_a_loop_though_a_repair_reads_its_shape(way):
    made = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17]>
        g (int64 n, float[N] h) => (float[?, ?] all) <float[2] h = {0, 0}> {
          last, all = Loop(n, "", h) <body = b (int64 t, bool go, float[?] v)
              => (bool on, float[?] w, float[?] k) {
            on = Identity(go)  w = Neg(v)  k = Identity(v) }> }"""
    )
    h = np.array([1, 2], "f4")
    (found,) = oh.InferenceSession(made, **way).run(None, {"n": np.array(2), "h": h})
    assert_same(found, np.stack([h, -h]))


@pytest.mark.parametrize("optimize", [False, True])
def test_a_fed_initializer_reaches_all_readers_inside_one_subgraph(way, optimize):
    made = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17]>
        g (bool c, int64 n, float[2] h) => (float[2] y) <float[2] h = {0, 0}> {
          y = If(c) <else_branch = e () => (float[2] z) { z = Neg(h) },
            then_branch = p () => (float[2] sum) {
              last = Loop(n, "", h) <body = b (int64 t, bool go, float[2] v)
                => (bool on, float[2] w) { on = Identity(go)  w = Add(v, v) }>
              sum = Add(last, h) }> }"""
    )
    feeds = {"c": np.array(True), "n": np.array(2), "h": np.array([1, 2], "f4")}
    (found,) = oh.InferenceSession(made, optimize=optimize, **way).run(None, feeds)
    assert_same(found, 5 * feeds["h"])


def test_a_fed_initializer_reaches_one_loop_as_its_count_and_as_its_state(way):
    made = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17]>
        g (int64 n) => (int64 y) <int64 n = {1}> {
          y = Loop(n, "", n) <body = b (int64 t, bool go, int64 v) => (bool on, int64 w) {
            on = Identity(go)  w = Add(v, v) }> }"""
    )
    assert oh.InferenceSession(made, **way).run(None, {"n": np.array(3)}) == [24]


def test_sizes_by_name_and_by_denotation(way):
    made, settings = cell(), options()
    made.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_TIME"
    settings.add_free_dimension_override_by_name("B", 2)
    for _ in range(2):
        stock = ort.InferenceSession(made.SerializeToString(), settings)
        ours = check_cell(oh.InferenceSession(made, settings, **way))
        for session in ours, pickle.loads(pickle.dumps(ours)):
            for side in "get_inputs", "get_outputs":
                shapes = ([meta.shape for meta in getattr(s, side)()] for s in (session, stock))
                assert next(shapes) == next(shapes)
        settings.add_free_dimension_override_by_denotation("data_time", 3)
    assert "empty-scan" not in {repair.rule for repair in ours.report().repairs}  # None can be 0.


@pytest.mark.parametrize("form", ["path", "bytes"])
def test_the_folder_of_the_weights(tmp_path, form, capfd):
    path, other = saved(cell(), tmp_path / "a"), saved(cell(OTHER), tmp_path / "b")
    source, settings = path if form == "path" else path.read_bytes(), options()
    settings.add_session_config_entry(io.FOLDER_ENTRY, os.path.relpath(other.parent))
    got = oh.InferenceSession(source, settings, device="cpu").run(None, FEEDS)
    assert_same(got[1], ort.InferenceSession(source, settings).run(None, FEEDS)[1])
    assert form == "path" or not capfd.readouterr().err


@pytest.mark.parametrize("settings", [None, options(intra_op_num_threads=2)])
def test_a_session_s_options_serve_another_model(tmp_path, settings):
    first = oh.InferenceSession(saved(cell(), tmp_path / "a"), settings, device="cpu")
    again = first.get_session_options()
    assert again.intra_op_num_threads == (2 if settings else 0)
    check_cell(oh.InferenceSession(saved(cell(OTHER), tmp_path / "b"), again, device="cpu"), OTHER)
    with pytest.raises(RuntimeError):
        again.get_session_config_entry(io.FOLDER_ENTRY)


@pytest.mark.parametrize("external", [False, True])
def test_the_optimised_model_is_saved_for_any_runtime(way, tmp_path, external, spilling):
    path, out = saved(cell(OTHER), tmp_path, external), tmp_path / "out.onnx"
    settings = options(optimized_model_filepath=str(out), log_severity_level=3)
    session = check_cell(oh.InferenceSession(path, settings, **way), OTHER)
    assert paths(session) == [way["loops"]]
    assert session.get_session_options().optimized_model_filepath == str(out)
    check_cell(ort.InferenceSession(out, providers=["CPUExecutionProvider"]), OTHER)


@pytest.mark.parametrize("by", ["suffix", "bytes", "entry"])
def test_ort_s_own_format(tmp_path, by):
    for made in no_loop(), cell():
        settings = options(optimized_model_filepath=str(tmp_path / "m.ort"), log_severity_level=3)
        oh.InferenceSession(made, settings, device="cpu")
        path = (tmp_path / "m.ort").rename(tmp_path / ("m.bin" if by == "entry" else "m.ort"))
        source = path.read_bytes() if by == "bytes" else path
        settings = options({"session.load_model_format": "ORT"} if by == "entry" else {})
        if made == no_loop():
            session = pickle.loads(
                pickle.dumps(oh.InferenceSession(source, settings, device="cpu"))
            )
            assert_same(session.run(None, {"h": FEEDS["h"]})[0], FEEDS["h"])
    with pytest.warns(oh.FallbackWarning, match="ORT's own format"):
        assert paths(check_cell(oh.InferenceSession(source, settings, device="cpu"))) == ["helpers"]
    with pytest.raises(ValueError, match="ORT's own format"):
        oh.InferenceSession(source, settings, device="emulator", loops="fused")


@pytest.mark.parametrize("made", [cell(), no_loop()], ids=["loop", "none"])
def test_options_that_would_overwrite_the_model_are_refused(tmp_path, made):
    path = saved(onnx.ModelProto.FromString(made.SerializeToString()), tmp_path)
    before, out = {file: file.read_bytes() for file in tmp_path.iterdir()}, str(tmp_path / "out")
    optimized = {"session.optimized_model_external_initializers_file_name": "w.bin"}
    context = {"ep.context_enable": 1, "ep.context_model_external_initializers_file_name": "w.bin"}
    for settings in (
        options(optimized_model_filepath=str(path)),
        options(optimized, optimized_model_filepath=out),
        options(context),
    ):
        with pytest.raises(ValueError, match="it is the input"):
            oh.InferenceSession(path, settings, device="cpu")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_context_model_is_saved_beside_the_source(tmp_path, monkeypatch, spilling):
    monkeypatch.setattr("ortgpu_helpers.fuse.aot.architectures", lambda _: [])
    path = saved(cell(OTHER), tmp_path, external=False)
    oh.InferenceSession(path, options({"ep.context_enable": 1}), device="emulator")
    session = oh.InferenceSession(tmp_path / "m_ctx.onnx", device="emulator")
    assert paths(check_cell(session, OTHER)) == ["fused"]


def test_no_node_on_the_cpu():
    settings = options({"session.disable_cpu_ep_fallback": 1}, log_severity_level=4)
    check_cell(oh.InferenceSession(cell(), settings, device="emulator"))
    for keywords in {"loops": "helpers"}, {"providers": ["CPUExecutionProvider"]}:
        with pytest.raises(Exception, match="CPU EP"):
            oh.InferenceSession(cell(), settings, device="emulator", **keywords)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", ["devices", "policy"])
def test_providers_in_the_options(how, tmp_path):
    settings = options()
    if how == "policy":
        settings.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    else:
        settings.add_provider_for_devices(ort.get_ep_devices()[:1], {})
    session = check_cell(oh.InferenceSession(saved(cell(), tmp_path), settings, device="emulator"))
    assert paths(session) == paths(pickle.loads(pickle.dumps(session))) == ["fused"]


def test_options_from_the_model(monkeypatch, tmp_path, spilling):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    made = cell()
    made.metadata_props.add(
        key="ort_config", value='{"session_options":{"intra_op_num_threads":3}}'
    )
    session = check_cell(oh.InferenceSession(made, device="cpu"))
    assert session.get_session_options().intra_op_num_threads == 3
    with pytest.warns(oh.FallbackWarning, match="read_config_from_model"):
        check_cell(oh.InferenceSession(saved(made, tmp_path), device="cpu"))


def test_asking_the_options_leaves_no_files(tmp_path):
    plan = tmp_path / "streams.json"
    settings = options(
        {"session.node_partition_config_file": plan},
        enable_profiling=True,
        profile_file_prefix=str(tmp_path / "profile"),
    )
    session = check_cell(oh.InferenceSession(cell(), settings, device="cpu"))
    assert set(map(str, tmp_path.glob("profile*"))) == {session.end_profiling()}
    assert "ortgpu ?" not in plan.read_text()


def test_a_cancelled_load_is_ort_s_error():
    (settings := options(log_severity_level=4)).set_load_cancellation_flag(True)
    with pytest.raises(loader.runtime().capi.onnxruntime_pybind11_state.ModelLoadCanceled):
        oh.InferenceSession(cell(), settings, device="cpu")


def test_a_session_keeps_its_model_whatever_becomes_of_the_source(tmp_path, spilling):
    path = saved(made := cell(), tmp_path, external=False)
    of_proto, of_path = (oh.InferenceSession(x, device="cpu") for x in (made, path))
    made.CopyFrom(cell(OTHER))
    onnx.save(made, path)
    of_proto.set_providers(["CPUExecutionProvider"])
    for session in of_proto, pickle.loads(pickle.dumps(of_proto)), of_path:
        check_cell(session)


def test_weights_with_a_second_hard_link(tmp_path, way):
    path = saved(cell(OTHER), tmp_path)
    os.link(tmp_path / "w.bin", tmp_path / "again.bin")
    check_cell(oh.InferenceSession(path, **way), OTHER)
