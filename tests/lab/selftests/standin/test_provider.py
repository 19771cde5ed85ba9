"""onnxruntime-gpu's own CUDA provider on the stand-ins, alone and with CuPy."""

from types import SimpleNamespace

import cupy as cp
import numpy as np
import onnx.parser
import onnxruntime as ort
import standin

from tests.lab.selftests.standin.test_cupy import scale

LOOP = """<ir_version: 10, opset_import: ["": 17]>
g (int64 n, float[2] x) => (float[2] y, float[?, 2] all) {
  y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[2] v)
    => (bool on, float[2] w, float[2] s) { on = Identity(go)  w = %s(v)  s = Identity(v) }> }"""
FEEDS = {"n": np.array(5), "x": np.array([1, 2], np.float32)}


def loop(op: str) -> ort.InferenceSession:
    model = onnx.parser.parse_model(LOOP % op).SerializeToString()
    session = ort.InferenceSession(model, providers=["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


def test_a_loop_that_only_moves_data_is_right() -> None:
    session, before = loop("Identity"), standin.counters()
    y, stacked = session.run(None, FEEDS)
    spent = standin.counters() - before
    assert (y.tolist(), stacked.tolist()) == ([1, 2], [[1, 2]] * 5)
    assert spent.d2d >= 5 and spent.h2d >= 1 and spent.d2h >= 2 and spent.syncs >= 5
    assert (spent.launches, spent.errors) == (0, 0)


def test_precompiled_kernels_are_counted_and_skipped() -> None:
    session, before = loop("Neg"), standin.counters()
    session.run(None, FEEDS)
    spent = standin.counters() - before
    assert (spent.launches, spent.skipped, spent.errors) == (5, 5, 0)


def test_cupy_works_on_the_providers_stream_and_arena() -> None:
    session, others = loop("Identity"), standin.streams()
    binding = session.io_binding()
    for name, value in FEEDS.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("all", "cuda")
    session.run_with_iobinding(binding)
    (handle,) = (s for s in standin.streams() - others if standin.counters(s).d2d)
    stacked = binding.get_outputs()[0]
    assert standin.is_device_pointer(stacked.data_ptr())
    with cp.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))):
        scale(stacked.data_ptr(), stacked.data_ptr(), 10)
    assert standin.launches[-1].stream == handle
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[3, 6]] * 5


def test_an_unimplemented_function_is_named(capfd) -> None:
    assert standin.library("libcudart.so.13").cudaGraphLaunch(None, None) == 801
    assert "cudaGraphLaunch: not implemented" in capfd.readouterr().err
