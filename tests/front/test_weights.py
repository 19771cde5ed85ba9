"""Where weights go: not into a file that could outlive us, nor where stock ORT cannot read."""

import signal
import tempfile
import time

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import cli
from ortgpu_helpers.graph import io
from tests.front.cells import EYE, cell, check_cell, options, paths, saved
from tests.front.test_untouched import check_table, table
from tests.support import model, python


def linked(path):
    """The model as a Hugging Face cache has it: each file is a link into a store."""
    (store := path.parent.with_name("blobs")).mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(store / str(number)))
    return path


def as_constant(made):
    tensor = made.graph.initializer.pop()
    made.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    return made


@pytest.mark.parametrize("make", [cell, lambda: as_constant(cell())])
def test_stock_ort_reads_an_optimized_model_through_links(tmp_path, make):
    (path := tmp_path / "snapshot" / "m.onnx").parent.mkdir()
    onnx.save(oh.optimize(make()), path, save_as_external_data=True, convert_attribute=True)
    check_cell(ort.InferenceSession(linked(path)))
    assert paths(check_cell(oh.InferenceSession(path, device="cpu", loops="fused"))) == ["fused"]


@pytest.mark.parametrize("dtype", ["i1", ml_dtypes.int4])
def test_stock_ort_reads_optimized_quantised_weights_through_links(tmp_path, dtype):
    made = model(
        """g (float[B, 64] h, float[T, B, 64] x) => (float[B, 64] y) {
          y = Scan(h, x) <num_scan_inputs = 1,
              body = b (float[B, 64] s, float[B, 64] v) => (float[B, 64] next) {
            w = DequantizeLinear<axis = 0, block_size = 32>(q, scales)
            m = MatMul(s, w)  next = Add(m, v) }> }""",
        21,
    )
    for name, array in ("q", np.eye(64).astype(dtype)), ("scales", np.ones((2, 64), "f4")):
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    (path := tmp_path / "snapshot" / "m.onnx").parent.mkdir()
    onnx.save(oh.optimize(made), path, save_as_external_data=True, convert_attribute=True)
    feeds = {"h": np.ones((1, 64), "f4"), "x": np.ones((2, 1, 64), "f4")}
    np.testing.assert_allclose(ort.InferenceSession(linked(path)).run(None, feeds)[0], 3, 1e-2)


@pytest.mark.parametrize("where", ["main", "body", "constant"])
def test_stock_ort_reads_what_the_command_saves_through_links(tmp_path, where):
    made = cell(where=where)
    made.graph.initializer.append(onnx.numpy_helper.from_array(EYE, "other"))
    made.graph.output.append(onnx.helper.make_tensor_value_info("other", 1, None))
    (path := tmp_path / "snapshot" / "m.onnx").parent.mkdir()
    assert cli.main(["optimize", str(saved(made, tmp_path / "source")), "-o", str(path)]) == 0
    check_cell(ort.InferenceSession(linked(path)))


def test_ort_still_finds_a_weight_near_enough_to_pack(tmp_path):
    settings = options(optimized_model_filepath=str(tmp_path / "folded.onnx"))
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(oh.optimize(cell()).SerializeToString(), settings)
    folded = io.load(tmp_path / "folded.onnx").graph
    (product,) = (node for node in folded.all_nodes() if node.op_type in ("MatMul", "Gemm"))
    scan = next(node for node in folded.all_nodes() if product.graph in bodies_of(node))
    assert product.inputs[1].is_initializer()
    assert product.inputs[1].graph in (product.graph, scan.graph)
    assert all(value.const_value.size < EYE.size for value in folded.initializers.values())


def bodies_of(node):
    return [attribute.value for attribute in node.attributes.values() if attribute.name == "body"]


@pytest.mark.parametrize("external", [False, True])
def test_no_file_with_a_name_holds_weights_while_a_session_opens(tmp_path, monkeypatch, external):
    made = onnx.ModelProto.FromString(table("main", True))
    if external:  # A second weight, which stays in its own file.
        tensor = made.graph.initializer.add(name="e", data_type=1, dims=[576], data_location=1)
        tensor.external_data.add(key="location", value="e.bin")
        made.graph.output.append(onnx.helper.make_tensor_value_info("e", 1, None))
        EYE.tofile(tmp_path / "e.bin")
    (path := tmp_path / "m.onnx").write_bytes(made.SerializeToString())
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    seen, make = [], ort.InferenceSession.__init__

    def watched(*args, **keywords):
        seen.append(list(temporary.rglob("*")))
        make(*args, **keywords)

    monkeypatch.setattr(ort.InferenceSession, "__init__", watched)
    check_table(oh.InferenceSession(path, device="cpu", loops="helpers"))
    assert seen == [[]]


@pytest.mark.parametrize("output", [None, "compiled.onnx"])
def test_a_model_with_large_embedded_weights_compiles(tmp_path, output):
    compiled = oh.compile_model(table("main", True), output and tmp_path / output, arch=[])
    check_table(oh.InferenceSession(compiled or tmp_path / output, device="cpu"))


def test_compiling_to_bytes_needs_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    compiled = oh.compile_model(cell(), arch=[])
    check_cell(oh.InferenceSession(compiled, device="cpu", loops="helpers"))


def test_a_process_that_is_killed_while_it_saves_leaves_nothing(tmp_path):
    source, target = saved(cell(), tmp_path / "source"), tmp_path / "target"
    target.mkdir()
    code = """
        import os, pathlib, signal
        from ortgpu_helpers.graph import io
        pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        io.save(io.load(sys.argv[1]), sys.argv[2])
    """
    assert python(code, source, target / "m.onnx").returncode == -signal.SIGKILL
    deadline = time.monotonic() + 10
    while any(target.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert list(target.iterdir()) == []
