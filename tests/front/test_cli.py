"""The command, as a user types it."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers import plugin
from ortgpu_helpers.cli import doctor, main, selftest
from ortgpu_helpers.device import driver
from ortgpu_helpers.moves.plan import variants
from tests.front.cells import cell, saved
from tests.support import assert_same, check_running_sum, model, running_sum, whole_numbers

H, X = np.zeros((3, 4), "f4"), whole_numbers((3, 5, 4))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a folder that holds `m.onnx` and its inputs in every form."""
    monkeypatch.chdir(tmp_path)
    onnx.save(running_sum(), "m.onnx")
    np.savez("in.npz", x=X, h=H)
    np.save("first.npy", H)
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    (data := tmp_path / "case/test_data_set_0").mkdir(parents=True)
    onnx.save(running_sum(), "case/model.onnx")
    arrays = {"input_0": H, "input_1": X, "output_0": X.sum(1), "output_1": X.cumsum(1)}
    for name, array in arrays.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{name}.pb")

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    yield run
    ort.set_default_logger_severity(2)


def test_help_and_version_as_a_module():
    def output(flag):
        return subprocess.check_output([sys.executable, "-m", "ortgpu_helpers", flag], text=True)

    assert output("--version") == f"ortgpu-helpers {oh.__version__}\n"
    assert {"demo", "run", "check", "explain", "compile", "doctor"} <= set(output("--help").split())


@pytest.mark.parametrize(
    "where", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.hardware)]
)
def test_demo_goes_through_both_slots(command, where):
    runs = (shown := command(f"demo --json --device {where}"))["runs"]
    counts = [run["report"]["counts"] for run in runs]
    assert (counts[0]["concat_output"], counts[1]["transpose"]) == (1, 2)
    assert [run["report"]["nodes"][0]["path"] for run in runs] == 2 * ["helpers"] + 2 * ["fused"]
    assert (shown["best_ms"] is None) == (where == "emulator")


def test_with_no_compiler_demo_and_doctor_say_how_to_get_one(command, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    assert "No loop was fused" in (shown := command("demo --device cpu")) and "g++" in shown
    assert "apt install g++" in command("doctor --device cpu")


@pytest.mark.parametrize(
    "inputs",
    [
        "in.npz",
        "x.npy first.npy",
        "x=x.npy --inputs h=first.npy",
        "case/test_data_set_0",
        "case/test_data_set_0/input_0.pb case/test_data_set_0/input_1.pb",
    ],
)
def test_run_takes_every_form_of_input(command, inputs):
    assert "Device: cpu" in command(f"run m.onnx --device cpu --output out.npz --inputs {inputs}")
    assert_same(np.load("out.npz")["sums"], X.cumsum(1))


def test_run_saves_awkward_names_and_strings(command):
    made = model("""g (string[2] s) => (string[2] file, string[2] "/a/b") {
      file = Identity(s)  "/a/b" = Identity(s) }""")
    onnx.save(made, "m.onnx")
    np.save("s.npy", np.array(["é", ""]))
    command("run m.onnx --device cpu --inputs s.npy -o out.npz")
    saved = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert saved == {"file": ["é", ""], "/a/b": ["é", ""]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"h": H, "y": X}, "gives input 'y'"),
        ({"h": H}, r"\['x'\] are missing"),
        ({"h": H, "x": X.astype("f8")}, "'x' is float64"),
        ({"h": H, "x": X[..., :3]}, r"'x' is float32 \[3, 5, 3\]"),
    ],
)
def test_a_wrong_input_says_what_the_model_wants(command, tmp_path, arrays, message):
    np.savez("bad.npz", **arrays)
    said = command("run m.onnx --device cpu --inputs bad.npz --output out.npz", 1)
    assert re.search(message + r".*wants 'h': float32 \['B', 4\]; 'x'", said)
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "'.*absent.onnx': No such file"),
        ("run in.npz", "is not an ONNX model"),
        ("run m.onnx --inputs m.onnx", "not an .npy or .npz"),
        ("run m.onnx --inputs in.npz -o nowhere/out.npz", "folder does not exist"),
        ("run m.onnx --device tpu", "'tpu'"),
        ("check nowhere", "not a folder"),
        ("optimize m.onnx -o case", "not a file"),
        ("compile m.onnx -o out.onnx --arch 90", "like 'sm_90'"),
        ("bench m.onnx --dim Q=3", r"NAME in \['B', 'T'\]"),
    ],
)
def test_a_mistake_is_one_line(command, line, message):
    assert re.fullmatch(f"ortgpu-helpers: error: .*{message}.*\n", command(line, 1))


@pytest.mark.parametrize(
    "line",
    [
        *(f"run m.onnx --inputs in.npz -o {x}" for x in ("m.onnx", "w.bin", "in.npz", "hard")),
        "run m.onnx --inputs h=first.npy x.npy -o case/../first.npy",
        "run m.onnx --inputs case/test_data_set_0 -o case/test_data_set_0/input_1.pb",
        "run m.onnx --inputs case/test_data_set_0 -o case/test_data_set_0/output_0.pb",
        *(f"{c} m.onnx -o {x}" for c in ("optimize", "compile") for x in ("soft", "hard", "w.bin")),
        "optimize soft -o m.onnx",
        "compile m.onnx -o out.onnx --external-initializers w.bin",
        "compile m.onnx -o out.onnx --external-initializers m.onnx",
        *(f"{c} side.onnx -o SIDE" for c in ("run", "optimize", "compile")),
    ],
)
def test_an_output_that_is_an_input_is_refused(command, tmp_path, line):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    if "SIDE" in line:
        oh.compile_model("m.onnx", "side.onnx", arch=[], embed=False)
        line = line.replace("SIDE", next(tmp_path.glob("*.ortgpu")).name)
    saved(cell(), tmp_path)
    os.link("m.onnx", "hard")
    (tmp_path / "soft").symlink_to("m.onnx")
    before = contents()
    assert "it is the input" in command(line, 1) and contents() == before


def test_check_feeds_tensors_by_their_own_names(command, tmp_path):
    made, data = running_sum(), tmp_path / "case/test_data_set_0"
    made.graph.initializer.append(onnx.numpy_helper.from_array(H + 1, "h"))
    onnx.save(made, "case/model.onnx")
    for k, (name, array) in enumerate([("x", X), ("h", H)]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), data / f"input_{k}.pb")
    assert "1 passed" in command("check case --device emulator")


@pytest.mark.guest
@pytest.mark.parametrize(("line", "tf32"), [("check case", "0"), ("bench m.onnx --runs 1", "01")])
def test_results_are_checked_without_tf32_and_timed_with_it(command, monkeypatch, line, tf32):
    def run(session, *args):
        seen.append(session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"])
        return real(session, *args)

    def stock_outputs(_, providers, feeds):
        assert providers[0][1]["use_tf32"] == "0"
        return [feeds["h"] + feeds["x"].sum(1), feeds["h"][:, None] + feeds["x"].cumsum(1)]

    seen, real = [], oh.InferenceSession.run
    monkeypatch.setattr(oh.InferenceSession, "run", run)
    monkeypatch.setattr("ortgpu_helpers.cli.bench._stock_outputs", stock_outputs)
    monkeypatch.setattr("ortgpu_helpers.cli.bench._open_stock", lambda *_: Mock())
    command(line + " --inputs in.npz" * line.startswith("bench"))
    assert "".join(dict.fromkeys(seen)) == tf32 and seen[-1] == tf32[-1]


def test_check_passes_fails_and_expects_refusals(command, tmp_path):
    assert "1 passed, 0 failed" in command("check . --device emulator")
    data = tmp_path / "case/test_data_set_0"
    onnx.save_tensor(onnx.numpy_helper.from_array(X.cumsum(1) * 1.01), data / "output_1.pb")
    assert "'sums' differs in 60 of 60" in command("check case --device cpu", 1)
    assert command("check case --device cpu --rtol 0.02 --json")["passed"] == 1
    (data / "refuse.txt").write_text("two batch sizes")
    assert "should have been refused" in command("check case --device cpu", 1)
    onnx.save_tensor(onnx.numpy_helper.from_array(H[:2]), data / "input_0.pb")
    assert "refused, as expected" in command("check case --device cpu")


def test_explain_says_what_a_gpu_would_do(command):
    said = command("explain m.onnx --device cpu --source --stages")
    assert "fused, thread scope" in said and "__global__" not in said and "last: schedule" in said
    said = command("explain m.onnx --device cpu --source --stages --arch sm_75")
    assert "__global__" in said and "loop t <" in said and "no product is free of the state" in said
    for given, blocks in ("--inputs in.npz", 1), ("--dim B=64000 --dim T=3", 4000):
        found = command(f"explain m.onnx --device cpu --json {given}")
        assert found["on_gpu"] == {"last": "fused, thread scope"}
        wanted = {"scope": "thread", "grid": [blocks, 1, 1], "block": [64, 1, 1]}
        assert found["launches"] == {"last": [wanted]}
    assert (
        command("explain m.onnx --device emulator --json")["report"]["nodes"][0]["path"] == "fused"
    )


def test_optimize_saves_plain_onnx(command):
    assert command("optimize m.onnx -o out.onnx --json")["output"] == "out.onnx"
    check_running_sum(ort.InferenceSession("out.onnx", providers=["CPUExecutionProvider"]))


@pytest.mark.nvrtc
def test_compile(command):
    assert (
        command("compile m.onnx -o out.onnx --arch sm_80,sm_90 --no-embed --json")["fused"]["last"]
        >= 2
    )
    check_running_sum(oh.InferenceSession("out.onnx", device="emulator"))


def test_bench_checks_and_times_both(command):
    result = command("bench m.onnx --device cpu --runs 2 --dim T=7 --json")
    assert result["agree"] and result["inputs"]["x"] == [64, 7, 4]
    assert [len(times) for times in result["times_ms"].values()] == [2, 2]


def test_the_self_test_covers_every_kernel_family(command, monkeypatch):
    emulator, entries = devices.get("emulator"), set()
    real = emulator.load
    monkeypatch.setattr(emulator, "load", lambda *args: entries.add(args[0]) or real(*args))
    findings = command("doctor --device emulator --json")["findings"]
    assert sum(f["topic"].startswith("test:") for f in findings) == len(selftest.tests(emulator))
    assert {kernel.source for kernel in variants.all_kernels()} <= entries
    monkeypatch.setattr(emulator, "launch", lambda *args, **keywords: None)
    assert "items are wrong" in command("doctor --device emulator", 1)


@pytest.mark.gpu
def test_the_kernels_pass_their_self_test_on_a_gpu():
    tests = selftest.tests(devices.get("cuda"))
    del tests["ConcatOutput"], tests["Transpose"]  # The demo's test has these.
    assert {title: test() for title, test in tests.items()} == dict.fromkeys(tests, "")


@pytest.mark.parametrize(
    ("packages", "cuda", "message"),
    [
        (
            {"onnxruntime": "1.30", "onnxruntime-gpu": "1.30"},
            13000,
            "uninstall -y onnxruntime onnxruntime-gpu",
        ),
        ({"cupy-cuda13x": "14.2"}, 12040, "uninstall -y cupy-cuda13x && pip install 'cupy-cuda12x"),
        ({"cupy-cuda12x": "14.2", "cupy-cuda13x": "14.2"}, 13000, "overwrite each other"),
        ({"cupy-cuda13x": "13.6"}, 13000, "install -U 'cupy-cuda13x"),
        ({}, 13000, "pip install 'cupy-cuda13x[ctk]"),
        ({"cupy-cuda12x": "14.2"}, 12000, "driver 530 or later"),
    ],
)
def test_doctor_mends_broken_set_ups(command, monkeypatch, packages, cuda, message):
    def version(name):
        if name not in packages:
            raise metadata.PackageNotFoundError(name)
        return packages[name]

    monkeypatch.setattr(doctor.metadata, "version", version)
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(1, cuda))
    monkeypatch.setattr(doctor.nvrtc, "available", lambda: False)
    assert message in command("doctor", 1)


@pytest.mark.parametrize(("cuda", "capped"), [(12040, True), (13000, False)])
@pytest.mark.parametrize("installed", ["plain", "gpu"])
def test_doctor_advises_an_ort_that_the_driver_can_run(monkeypatch, installed, cuda, capped):
    providers = {"plain": [], "gpu": [plugin.CUDA_PROVIDER]}[installed]
    monkeypatch.setattr(driver, "probe", lambda: driver.Driver(1, cuda))
    monkeypatch.setattr(doctor.nvrtc, "available", lambda: True)
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(plugin, "cuda_provider_starts", lambda _: False)
    *_, finding = doctor._ort()
    assert "onnxruntime-gpu" in finding.fix and ("<1.27" in finding.fix) == capped


@pytest.mark.nvrtc
def test_doctor_spots_missing_headers_and_an_old_ort(command, monkeypatch):
    from ortgpu_helpers.device import cuda
    from ortgpu_helpers.ort import loader

    monkeypatch.setattr(cuda, "header_folder", lambda: None)
    monkeypatch.setattr(ort, "__version__", "1.24.4")
    monkeypatch.setattr(loader, "runtime", loader.runtime.__wrapped__)
    fixes = {f["topic"]: f["fix"] for f in command("doctor --json", 1)["findings"]}
    assert "[ctk]" in fixes["CUDA headers"] and ">=1.25.1" in fixes["ONNX Runtime"]
