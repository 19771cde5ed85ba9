"""The benchmark finds the axis that a loop runs along."""

import onnx

from bench.rewrites.cases import from_folder
from tests.graph.support import data, parse


def test_a_folders_model_is_resized_along_its_time_axes(tmp_path):
    proto = parse("""g (float[B,T] x, float[U,B] v) => (float[?,?] y) <int64 one = {1}> {
        size = Shape(x) n = Gather(size, one)
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[?] q) {
            j = Add(i, one) q = Gather(v, j) }> }""")
    onnx.save(proto, tmp_path / "model.onnx")
    for k, (batch, length) in enumerate([(2, 5), (3, 9)]):
        (folder := tmp_path / f"test_data_set_{k}").mkdir()
        for j, x in enumerate([data(batch, length), data(length + 1, batch)]):
            onnx.save_tensor(onnx.numpy_helper.from_array(x), folder / f"input_{j}.pb")
    (case,) = from_folder(tmp_path)
    assert [x.shape for x in case.resized(100).values()] == [(2, 100), (101, 2)]
    assert [x.shape for x in case.resized(100, 7).values()] == [(7, 100), (101, 7)]
