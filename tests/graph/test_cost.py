"""The work of making a session, counted; and what keeps ORT's own run fast."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from bench.rewrites.graphs import GRAPHS
from ortgpu_helpers.graph import io, ops
from ortgpu_helpers.graph.repair import repair
from ortgpu_helpers.graph.rewrite import rewrite
from tests.graph.support import assert_same, data, optimized, parse


def calls(proto):
    """How many of Python's functions the rewrites and repairs call, for each node."""
    model, total = io.load(proto), 0

    def count_call(*_):
        nonlocal total
        total += 1

    nodes, tracer = len(ops.nodes(model.graph)), sys.gettrace()
    sys.settrace(count_call)
    try:
        rewrite(model)
        repair(model)
    finally:
        sys.settrace(tracer)
    return total / nodes


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_work_on_a_node_does_not_grow_with_the_model(kind):
    small, large = (calls(GRAPHS[kind](nodes)) for nodes in (96, 240))
    assert large < 1.6 * small < 30_000


def distances(proto, tmp_path):
    """Once ORT has optimised it: how many graphs lie between each MatMul and its constant."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
    ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def walk(graph, scopes):
        scopes = [{weight.name for weight in graph.initializer}, *scopes]
        for node in graph.node:
            if node.op_type in ("MatMul", "Gemm"):
                yield next((k for k, names in enumerate(scopes) if node.input[1] in names), 99)
            for attribute in node.attribute:
                if attribute.g.name != ops.EMPTY:
                    yield from walk(attribute.g, scopes)

    return list(walk(onnx.load(tmp_path / "o.onnx").graph, []))


@pytest.mark.parametrize("weight", ["u = Identity(w)", "u = Transpose(w)"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("batch", ["B", "?"])
def test_weights_stay_where_ort_packs_them(weight, count, batch, tmp_path):
    scan = """h{1} = Scan(h{0}, x) <num_scan_inputs = 1, scan_input_axes = [1],
        body = b (float[?,32] h, float[?,32] v) => (float[?,32] next) {{
        {2} m = MatMul(h, u) a = Add(m, v) next = Sign(a) }}>"""
    scans = " ".join(scan.format(k, k + 1, weight) for k in range(count))
    proto = parse(
        f"g (float[{batch},32] h0, float[{batch},T,32] x) => (float[?,32] h{count}) {{ {scans} }}"
    )
    w = data(32, 32)
    proto.graph.initializer.append(numpy_helper.from_array(w, "w"))
    model, _ = optimized(proto)
    assert model.SerializeToString().count(w.tobytes()) == 1
    graphs_away = distances(model, tmp_path)
    assert len(graphs_away) == count and max(graphs_away) <= 1
    h, x = data(2, 32), data(2, 3, 32)
    got = ort.InferenceSession(model.SerializeToString()).run(None, {"h0": h, "x": x})
    for t in [*range(3)] * count:
        h = np.sign(h @ (w.T if "Transpose" in weight else w) + x[:, t])
    assert_same(got, [h])
