"""`InferenceSession` as a drop-in, and the plugin's own functions."""

import pickle
import sys
import warnings
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers import plugin
from ortgpu_helpers.device import driver, nvrtc
from tests.support import (
    assert_same,
    check_running_sum,
    model,
    python,
    repeat_loop,
    running_sum,
    succeeds,
    whole_numbers,
)


@pytest.mark.parametrize("form", ["path", "text", "bytes", "proto"])
def test_every_form_of_model(tmp_path, form):
    made, path = running_sum(), tmp_path / "modèle 1.onnx"
    path.write_bytes(data := made.SerializeToString())
    source = {"path": path, "text": str(path), "bytes": data, "proto": made}[form]
    with warnings.catch_warnings(action="error"):
        session = oh.InferenceSession(source, device="emulator")
    check_running_sum(session)
    assert isinstance(session, ort.InferenceSession) and made.SerializeToString() == data
    assert [(meta.name, meta.shape) for meta in session.get_inputs()][1] == ("x", ["B", "T", 4])


def test_the_caller_s_options_are_used_and_left_alone(tmp_path):
    made = model("""g (float[T, 300] x) => (float[T, 300] y) {
      y = Scan(x) <num_scan_inputs = 1,
          body = b (float[300] v) => (float[300] u) { u = Add(v, w) }> }""")
    weights, x = whole_numbers(300), whole_numbers((2, 300), 1)
    made.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("T", 2)
    for device in "cpu", "emulator":
        session = oh.InferenceSession(tmp_path / "m.onnx", options, device=device)
        assert session.get_inputs()[0].shape == [2, 300]
        assert_same(session.run(None, {"x": x})[0], x + weights)
    assert not options.has_providers()
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.model_external_initializers_file_folder_path")


def test_set_providers_keeps_ours_in_front():
    session = oh.InferenceSession(running_sum(), device="emulator", loops="helpers")
    session.set_providers(session.get_providers())
    check_running_sum(session)
    assert session.get_providers() == [oh.get_ep_name(), "CPUExecutionProvider"]
    assert session.report().counts["transpose"] == 2


def test_a_pickle_keeps_the_recipe():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = oh.InferenceSession(running_sum(), options, device="emulator", loops="helpers")
    copy = pickle.loads(pickle.dumps(session))
    check_running_sum(copy)
    kept = copy.get_session_options()
    assert kept.intra_op_num_threads == 3
    assert kept.get_session_config_entry("session.disable_prepacking") == "1"
    assert copy.report().nodes == session.report().nodes


def test_the_report_says_what_ran_and_shows_names_as_text():
    made = running_sum()
    made.graph.node[0].name = "<b>[red]\x1b[2J"
    session = oh.InferenceSession(made, device="emulator")
    before = session.report()
    check_running_sum(session)
    report = session.report()
    assert (report.nodes[0].path, report.nodes[0].scope) == ("fused", "thread")
    assert (before.counts["launches"], report.counts["launches"]) == (0, 1)
    assert "emulator, in standalone mode" in str(report) and r"<b>[red]\x1b[2J" in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


def test_fused_or_an_error():
    with pytest.raises(ValueError, match=r"'last'.*(?i:string)"):
        oh.InferenceSession(repeat_loop("string"), device="cpu", loops="fused", optimize=False)
    with pytest.raises(ValueError, match="'fast'"):
        oh.InferenceSession(running_sum(), loops="fast")


def test_a_prepared_model_runs_on_every_path(place):
    prepared = oh.prepare(running_sum())
    assert "EPContext" in [node.op_type for node in prepared.graph.node]
    for loops in "auto", "helpers":
        session = oh.InferenceSession(prepared, loops=loops, **place)
        check_running_sum(session)
        path = "fused" if loops == "auto" else "helpers"
        assert [node.path for node in session.report().nodes] == [path]
    check_running_sum(ort.InferenceSession(oh.optimize(prepared).SerializeToString()))
    check_running_sum(
        ort.InferenceSession(prepared.SerializeToString(), providers=[oh.register("cpu")])
    )


def test_a_loop_found_unfit_in_the_run_is_still_right(place, monkeypatch):
    from ortgpu_helpers.fuse import runtime

    def refuse(*_, **__):
        raise runtime.NotFusable("too odd")

    monkeypatch.setattr(runtime.fused_loop, "choose", refuse)
    session = oh.InferenceSession(running_sum(), **place)
    check_running_sum(session)
    check_running_sum(session, length=0)
    if place["device"] != "cpu":
        (node,) = session.report().nodes
        assert node.path == "declined" and "too odd" in node.reason
        with pytest.raises(Exception, match="cannot be fused: too odd"):
            check_running_sum(oh.InferenceSession(running_sum(), loops="fused", **place))


def test_a_missing_or_damaged_model(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        oh.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="cut short"):
        oh.InferenceSession(running_sum().SerializeToString()[:-9])


def test_a_device_by_name_never_falls_back_and_auto_says_why(monkeypatch):
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(absence="no driver here"))
    with pytest.raises(RuntimeError, match="'cuda:0' is not available: no driver here"):
        oh.InferenceSession(running_sum(), device="cuda")
    assert "no driver here" in str(oh.InferenceSession(running_sum()).report())


def test_a_gpu_without_cupy_warns_with_the_command(monkeypatch):
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(1, 12040))
    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)
    monkeypatch.setitem(sys.modules, "ortgpu_helpers.device.cuda", None)
    monkeypatch.delattr(devices, "cuda", raising=False)
    with pytest.warns(UserWarning, match=r"pip install 'cupy-cuda12x\[ctk\]'"):
        assert oh.InferenceSession(running_sum()).report().device == "cpu"


def test_importing_loads_nothing_heavy_and_arrays_need_no_ort():
    done = python("""
        assert not {"cupy", "onnxruntime", "onnx_ir"} & set(sys.modules)
        sys.modules["onnxruntime"] = sys.modules["cupy"] = None
        assert oh.transpose(np.eye(2, 3)).shape == (3, 2)
        assert oh.optimize(support.running_sum()).graph.node
        print("fine")
        oh.InferenceSession
    """)
    assert done.stdout == "fine\n" and "Run: pip install onnxruntime" in done.stderr


def test_too_old_an_ort_is_named():
    done = python("import onnxruntime; onnxruntime.__version__ = '1.24.4'; oh.register()")
    assert "1.24.4 is too old: 1.25.1 or later" in done.stderr


def test_the_library_registers_like_any_plugin():
    succeeds("""
        import onnxruntime as ort
        ort.register_execution_provider_library("mine", oh.get_library_path())
        assert oh.register() == oh.get_ep_name() == oh.get_ep_names()[0]
        oh.register("emulator")
        (found,) = [device for device in ort.get_ep_devices() if device.ep_name == oh.get_ep_name()]
        options = ort.SessionOptions()
        options.add_provider_for_devices([found], {})
        if "CUDAExecutionProvider" in ort.get_available_providers():
            options.add_provider("CUDAExecutionProvider", {})
        session = ort.InferenceSession(support.running_sum().SerializeToString(), options)
        assert session.get_providers()[0] == oh.get_ep_name()
        support.check_running_sum(session)
        del session, options, found
        ort.unregister_execution_provider_library("mine")
        data = support.running_sum().SerializeToString()
        providers = [oh.register()]
        support.check_running_sum(oh.InferenceSession(data, providers=providers))
    """)


def test_the_library_refuses_to_load_unarmed():
    from ortgpu_helpers.ort.capi import native

    code = "import onnxruntime; onnxruntime.register_execution_provider_library('x', sys.argv[1])"
    assert "get_library_path()" in python(code, native.library_path()).stderr


def test_every_public_name_loads():
    assert all(getattr(oh, name) for name in oh.__all__) and np.isin(oh.__all__, dir(oh)).all()


@pytest.mark.parametrize(("failures", "preloads"), [(0, 0), (1, 1), (2, 1)])
def test_pip_s_cuda_libraries_are_loaded_only_if_needed(failures, preloads, monkeypatch):
    answers = [["CPUExecutionProvider"]] * failures + [["CUDAExecutionProvider"]]
    runtime = Mock(**{"InferenceSession.return_value.get_providers.side_effect": answers})
    runtime.get_available_providers.return_value = ["CUDAExecutionProvider"]
    monkeypatch.setattr(plugin.loader, "runtime", lambda: runtime)
    assert plugin.cuda_provider_starts.__wrapped__(0) == (failures < 2)
    assert runtime.preload_dlls.call_count == preloads


def test_a_session_does_not_import_sympy_but_onnx_ir_still_can():
    succeeds(
        """
        import ortgpu_helpers as oh
        open_session = oh.InferenceSession
        from ortgpu_helpers.cli import samples
        open_session(samples.loop().model, device="cpu").run(None, samples.loop().feeds)
        assert "sympy" not in sys.modules
        import onnx_ir
        assert (onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 5}) == 6
        import sympy
        assert sympy.Max(1, 2) == 2
        """
    )
