"""Compiled models: every option of the compile API, the stored format, and damaged files."""

import shutil
import struct
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.device.base import source_key
from ortgpu_helpers.fuse import aot
from ortgpu_helpers.fuse.context import stored
from tests.support import (
    assert_same,
    check_running_sum,
    model,
    moving_scan,
    running_sum,
    succeeds,
    whole_numbers,
)

DATA = Path(__file__).parent.parent / "data"
WEIGHTS = whole_numbers((4, 100))
HAS_BINARY_INFORMATION = hasattr(ort.ModelCompiler, "set_ep_context_binary_information")


def compiled(made, output=None, **keywords):
    """With no machine code, which needs no NVRTC."""
    return oh.compile_model(made, output, **{"arch": [], **keywords})


def fused(source, *args, **keywords):
    session = oh.InferenceSession(source, *args, device="emulator", **keywords)
    assert {node.path for node in session.report().nodes} == {"fused"}
    return session


def contexts(graph):
    for node in graph.node:
        if node.op_type == "EPContext":
            yield next(a for a in node.attribute if a.name == "ep_cache_context")
        for attribute in node.attribute:
            yield from contexts(attribute.g)


def with_weights():
    made = running_sum()
    made.graph.node.append(onnx.helper.make_node("MatMul", ["last", "w"], ["mixed"]))
    made.graph.output.append(onnx.helper.make_tensor_value_info("mixed", 1, ["B", 100]))
    made.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return made


def check_weights(session):
    x = whole_numbers((2, 3, 4))
    assert_same(session.run(None, {"h": np.zeros((2, 4), "f4"), "x": x})[2], x.sum(1) @ WEIGHTS)


def in_a_branch():
    return model("""g (float[B, 4] h, float[B, T, 4] x, bool go) => (float[B, 4] y) {
      y = If(go) <else_branch = e () => (float[B, 4] same) { same = Identity(h) },
          then_branch = t () => (float[B, 4] last) {
        last = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
            body = b (float[B, 4] s, float[B, 4] v) => (float[B, 4] next) {
              next = Add(s, v) }> }> }""")


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.mark.parametrize("source", ["path", "bytes"])
@pytest.mark.parametrize("target", ["path", "buffer", "callback"])
def test_every_input_and_output(tmp_path, source, target):
    (path := tmp_path / "in.onnx").write_bytes(data := running_sum().SerializeToString())
    pieces, out = [], tmp_path / "out.onnx"
    output = {"path": out, "buffer": None, "callback": pieces.append}[target]
    returned = compiled(path if source == "path" else data, output)
    session = fused(out if target == "path" else returned or b"".join(pieces))
    for batch, length in (3, 5), (70, 2), (1, 0):
        check_running_sum(session, batch, length)
    assert not session.report().rewrites


@pytest.mark.parametrize("folder", [None, "kernels"])
def test_side_files_move_with_the_model(tmp_path, folder):
    (home := tmp_path / "home").mkdir()
    directory = folder and home / folder
    compiled(
        running_sum(), home / "m.onnx", embed=False, context_directory=directory, context_name="ctx"
    )
    (side,) = home.rglob("*.ortgpu")
    assert side.name.startswith("ctx_") and side.parent == (directory or home)
    moved = home.rename(tmp_path / "élsewhere")
    check_running_sum(fused(moved / "m.onnx"))
    check_running_sum(oh.InferenceSession(moved / "m.onnx", device="cpu"))
    check_running_sum(ort.InferenceSession(moved / "m.onnx", providers=[oh.register("emulator")]))


def test_side_files_of_a_model_in_memory(tmp_path):
    keywords = {"embed": False, "context_directory": tmp_path, "context_name": "ctx"}
    if not HAS_BINARY_INFORMATION:
        with pytest.raises(RuntimeError, match=r"from 1\.32"):
            compiled(running_sum(), **keywords)
        return
    data, options = compiled(running_sum(), **keywords), ort.SessionOptions()
    with pytest.raises(ValueError, match=r"ep\.context_file_path"):
        fused(data)
    options.add_session_config_entry("ep.context_file_path", str(tmp_path / "ctx.onnx"))
    check_running_sum(fused(data, options))


@pytest.mark.parametrize(("threshold", "written"), [(1024, {"w.bin"}), (4096, set())])
def test_external_initializers_and_their_threshold(tmp_path, threshold, written):
    keywords = {"external_initializers": "w.bin", "external_initializers_threshold": threshold}
    compiled(with_weights(), tmp_path / "m.onnx", **keywords)
    sizes = {path.name for path in tmp_path.iterdir() if path.stat().st_size}
    assert sizes == {"m.onnx"} | written
    check_weights(fused(tmp_path / "m.onnx"))


def test_external_initializers_never_land_beside_the_source(tmp_path):
    (out := tmp_path / "out").mkdir()
    onnx.save(with_weights(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    before = (tmp_path / "w.bin").stat().st_mtime_ns
    data = compiled(tmp_path / "m.onnx", external_initializers="w.bin", context_directory=out)
    assert (tmp_path / "w.bin").stat().st_mtime_ns == before and files(out) == {"w.bin"}
    (out / "m.onnx").write_bytes(data)
    check_weights(fused(out / "m.onnx"))


def test_the_initializer_location_callback(tmp_path):
    def place(name, value, before):
        (tmp_path / "mine.bin").write_bytes(value.numpy().tobytes())
        return ort.OrtExternalInitializerInfo("mine.bin", 0, value.tensor_size_in_bytes())

    compiled(with_weights(), tmp_path / "m.onnx", initializer_location=place)
    assert WEIGHTS.tobytes() not in (tmp_path / "m.onnx").read_bytes()
    check_weights(fused(tmp_path / "m.onnx"))


def test_both_flags(tmp_path):
    plain, out = model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "m.onnx"
    with pytest.raises(ValueError, match="no nodes were compiled"):
        compiled(plain, out, error_if_no_nodes_compiled=True)
    assert not files(tmp_path)
    for made in running_sum(), in_a_branch():
        out.unlink(missing_ok=True)
        compiled(made, out, error_if_no_nodes_compiled=True, error_if_output_exists=True)
    with pytest.raises(FileExistsError, match=r"m\.onnx"):
        compiled(plain, out, error_if_output_exists=True)
    assert list(contexts(onnx.load(out).graph))


def test_the_optimisation_level():
    made = model("""g (float[2] x) => (float[2] y) {
      one = Constant <value = float {1}> ()  two = Add(one, one)  y = Mul(x, two) }""")
    basic = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for level, nodes in (None, ["Add", "Mul"]), (basic, ["Mul"]):
        saved = onnx.load_from_string(compiled(made, graph_optimization_level=level))
        assert [node.op_type for node in saved.graph.node] == nodes


def test_a_failure_leaves_what_was_there(tmp_path):
    compiled(with_weights(), tmp_path / "m.onnx", embed=False, external_initializers="w.bin")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def refuse(*args):
        raise OSError("disk full")

    with pytest.raises(Exception, match="disk full"):
        compiled(with_weights(), tmp_path / "m.onnx", embed=False, initializer_location=refuse)
    with pytest.raises(ValueError, match="outside the model's folder"):
        compiled(with_weights(), tmp_path / "m.onnx", external_initializers="../w.bin")
    with pytest.raises(ValueError, match="'hopper'"):
        compiled(with_weights(), tmp_path / "m.onnx", arch=["hopper"])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def newer(data):
    return data[:8] + struct.pack("<I", stored.VERSION + 1) + data[12:]


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated or altered"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:90] + bytes([data[90] ^ 1]) + data[91:], "checksum"),
        (lambda data: data[:12] + b"\1" + data[13:], "index"),
        (lambda data: b"PK" + data, "damaged"),
        (newer, f"format version {stored.VERSION + 1}.*Upgrade"),
    ],
)
def test_a_damaged_context_is_named(device, damage, message):
    made = onnx.load_from_string(compiled(running_sum()))
    (context,) = contexts(made.graph)
    context.s = damage(context.s)
    with pytest.raises(ValueError, match=f"EPContext 'last'.*{message}"):
        oh.InferenceSession(made, device=device)


def test_a_node_that_no_longer_matches_its_context_is_refused():
    made = onnx.load_from_string(compiled(running_sum()))
    for value in made.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    with pytest.raises(ValueError, match="do not match its context"):
        fused(made)


def test_a_side_file_must_be_there_and_inside_the_folder(tmp_path):
    (home := tmp_path / "home").mkdir()
    compiled(running_sum(), path := home / "m.onnx", embed=False)
    (side,) = home.glob("*.ortgpu")
    outside, made = Path(shutil.move(side, tmp_path)), onnx.load(path)
    with pytest.raises(ValueError, match=f"{side.name}' is missing"):
        fused(path)
    side.write_bytes(stored.encode(stored.Context(b"another")))
    with pytest.raises(ValueError, match="holds another context"):
        fused(path)
    (home / "link").symlink_to(outside)
    for name in f"../{side.name}", str(outside), "link":
        next(contexts(made.graph)).s = name.encode()
        onnx.save(made, path)
        with pytest.raises(ValueError, match="leaves the model's folder"):
            fused(path)


@pytest.mark.parametrize("name", ["embedded.onnx", "beside.onnx"])
def test_format_version_1_still_opens(device, name):
    """These files were written by release 0.1.0. They are never made again."""
    session = oh.InferenceSession(DATA / "format-1" / name, device=device)
    check_running_sum(session)
    assert session.report().nodes[0].path == "fused"


def test_the_nearest_machine_code_of_a_gpu_s_generation_is_chosen():
    binaries = {arch: {"k": arch.encode()} for arch in ("sm_80", "sm_86", "sm_90", "sm_100")}
    chosen = [aot.matching(binaries, f"sm_{n}").get("k") for n in (75, 80, 89, 103, 120)]
    assert chosen == [None, b"sm_80", b"sm_86", b"sm_100", None]


@pytest.fixture
def kernels_used(monkeypatch):
    emulator, used = devices.get("emulator"), set()
    real = emulator.load
    monkeypatch.setattr(emulator, "load", lambda *args: used.add(args[:2]) or real(*args))
    return used


@pytest.mark.nvrtc
@pytest.mark.parametrize("embed", [True, False])
def test_a_nested_loop_s_stored_code_equals_a_fresh_compile(
    tmp_path, monkeypatch, kernels_used, embed
):
    oh.compile_model(in_a_branch(), tmp_path / "m.onnx", arch=["sm_80", "sm_90"], embed=embed)
    session = fused(tmp_path / "m.onnx")
    for batch in 1, 3, 5000:
        x = whole_numbers((batch, 2, 4))
        feeds = {"h": np.zeros((batch, 4), "f4"), "x": x, "go": np.array(True)}
        assert_same(session.run(None, feeds)[0], x.sum(1))
    (content,) = contexts(onnx.load(tmp_path / "m.onnx").graph)
    binaries = stored.read("", content.s, tmp_path, embedded=embed).binaries
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path / "empty"))
    assert kernels_used and set(binaries) == {"sm_80", "sm_90"}
    for kernel in kernels_used:
        assert binaries["sm_90"][source_key(*kernel)] == nvrtc.compile(*kernel, "sm_90")
    assert not any(b"__global__" in path.read_bytes() for path in tmp_path.glob("m*"))


@pytest.mark.nvrtc
def test_an_unfused_loop_stays_and_brings_the_helper_kernels(kernels_used):
    data = oh.compile_model(moving_scan(), arch="sm_90", loops="helpers")
    session, x = oh.InferenceSession(data, device="emulator"), whole_numbers((9, 70, 3))
    assert_same(session.run(None, {"x": x})[0], x.transpose(1, 0, 2))
    assert session.report().nodes[0].path == "helpers"
    from ortgpu_helpers.graph import io

    binaries = stored.read_kernels(io.load(data), None)["sm_90"]
    assert kernels_used and {source_key(*kernel) for kernel in kernels_used} <= set(binaries)


@pytest.mark.nvrtc
@pytest.mark.parametrize("way", ["embedded", "beside", "buffer"])
def test_a_plain_model_compiler_works_on_a_prepared_model(tmp_path, monkeypatch, way):
    monkeypatch.setattr(aot, "COMMON_ARCHITECTURES", ("sm_90",))
    name, options, path = oh.register("cpu"), ort.SessionOptions(), tmp_path / "m.onnx"
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == name], {})
    prepared = oh.prepare(running_sum()).SerializeToString()
    flags = ort.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED
    compiler = ort.ModelCompiler(options, prepared, way == "embedded", flags=flags)
    if way != "buffer":
        compiler.compile_to_file(str(path))
    else:
        if HAS_BINARY_INFORMATION:
            compiler.set_ep_context_binary_information(f"{tmp_path}/", "m.onnx")
        path.write_bytes(compiler.compile_to_bytes())
    beside = way == "beside" or (way == "buffer" and HAS_BINARY_INFORMATION)
    assert len(list(tmp_path.glob("m_*.ortgpu"))) == beside
    (content,) = contexts(onnx.load(path).graph)
    assert any(stored.read("", content.s, tmp_path, embedded=not beside).binaries.values())
    check_running_sum(fused(path))


@pytest.mark.gpu
@pytest.mark.parametrize("loops", ["auto", "helpers"])
def test_on_a_matching_gpu_nothing_is_compiled(tmp_path, loops):
    made = running_sum() if loops == "auto" else moving_scan()
    onnx.save(made, tmp_path / "plain.onnx")
    oh.compile_model(made, tmp_path / "compiled.onnx", loops=loops)
    code = """
        from ortgpu_helpers.device import cuda
        calls, real = [], cuda.run_nvrtc
        cuda.run_nvrtc = lambda *args, **keywords: calls.append(1) or real(*args, **keywords)
        session = oh.InferenceSession(sys.argv[1], device="cuda", loops=sys.argv[2])
        x = support.whole_numbers((3, 5, 4))
        if sys.argv[2] == "auto":
            support.check_running_sum(session)
        else:
            support.assert_same(session.run(None, {"x": x})[0], x.transpose(1, 0, 2))
        print(len(calls), session.report().counts["compiles"])
    """
    # CuPy itself compiles the helpers' kernels.
    for name, compiles in ("compiled", "0 0"), ("plain", "1 1" if loops == "auto" else "0 1"):
        caches = dict.fromkeys(["ORTGPU_HELPERS_CACHE", "CUPY_CACHE_DIR"], str(tmp_path / name))
        done = succeeds(code, tmp_path / f"{name}.onnx", loops, **caches)
        assert done.stdout.strip() == compiles


def test_the_ir_version_is_kept_so_that_an_older_ort_can_load_it(tmp_path):
    pieces = []
    compiled(running_sum(), pieces.append)
    compiled(running_sum(), tmp_path / "m.onnx")
    for data in compiled(running_sum()), b"".join(pieces), (tmp_path / "m.onnx").read_bytes():
        assert onnx.load_from_string(data).ir_version == running_sum().ir_version


@pytest.mark.parametrize("level", [None, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC])
@pytest.mark.parametrize("target", ["path", "buffer"])
def test_constants_that_only_a_subgraph_reads_are_kept(tmp_path, level, target):
    made = running_sum()
    extra = model("""g (bool go, float[2] k) => (float[2] z) <float[2] w = {1, 2}> {
      twice = Add(w, w)
      z = If(go) <then_branch = t () => (float[2] a) { a = Mul(k, twice) },
                  else_branch = e () => (float[2] b) { b = Mul(k, w) }> }""")
    made.graph.MergeFrom(extra.graph)
    path = tmp_path / "m.onnx" if target == "path" else None
    session = fused(compiled(made, path, graph_optimization_level=level) or path)
    assert [meta.name for meta in session.get_outputs()] == ["last", "sums", "z"]
    feeds = {"h": np.zeros((3, 4), "f4"), "x": whole_numbers((3, 5, 4)), "go": np.array(True)}
    assert session.run(["z"], feeds | {"k": np.float32([1, 2])})[0].tolist() == [2, 8]


def test_the_weights_of_a_model_in_memory_are_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(with_weights(), "m.onnx", save_as_external_data=True, location="w.bin")
    data = Path("m.onnx").read_bytes()
    with pytest.raises(ValueError, match=r"it is the input .*w\.bin"):
        compiled(data, external_initializers="w.bin", context_directory=tmp_path)
