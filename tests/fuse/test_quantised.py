"""Quantised graphs, and the operators that ORT's optimiser saves, against ORT's own kernels."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic

from ortgpu_helpers.fuse.ir import program
from ortgpu_helpers.fuse.lower.operators import OPERATORS
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped
from tests.fuse.test_growth import steps_of

K, N = 32, 6


def layer(nodes, before="", piece=f"B, {K}", opset=21, **weights):
    """A Scan that makes `y` of each `v`."""
    rank = piece.count(",") + 1
    text = f"""g (float[T, {piece}] x) => (float[{",".join("?" * (rank + 1))}] all) {{ {before}
      all = Scan(x) <num_scan_inputs=1,
          body=b (float[{piece}] v) => (float[{",".join("?" * rank)}] y) {{ {nodes} }}> }}"""
    used = {name: x for name, x in weights.items() if name in re.findall(r"\w+", text)}
    model = parse(text.replace("ms.", "com.microsoft."), opset, **used)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def levels(*shape, dtype="i1", seed=0):
    """Of seven bits, as ORT's kernels for AVX2 saturate on eight."""
    low = -64 if dtype == "i1" else 0
    return np.random.default_rng(seed).integers(low, low + 128, shape).astype(dtype)


def scales(*shape):
    return np.abs(normal(*shape, seed=3, scale=0.02)) + np.float32(0.005)


def plainly(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": inputs[0]})


def weight_factors(model):
    """Each statement that reads the matrix of bytes, and how its product reads that."""
    for assign in steps_of(model):
        if any(b.kind == "input" and b.nbytes == K * N == b.size for b, _ in program.loads(assign)):
            assert assign.is_product
            yield [x.op for x in assign.value.args[1].nodes() if x.op != "index"]


PRODUCTS = {
    "dequantised outside": ("wf = DequantizeLinear(w, s, z)", "y = MatMul(v, wf)"),
    "transposed": (
        "a = DequantizeLinear <axis=0> (turned, s, z)  wf = Transpose(a)",
        "y = Gemm(v, wf, bias)",
    ),
    "dynamic": (
        "",
        """q, step, mid = DynamicQuantizeLinear(v)  sums = MatMulInteger(q, w, mid, z)
        real = Cast <to=1> (sums)  both = Mul(step, s)  y = Mul(real, both)""",
    ),
    "both sides": (
        "",
        """q = QuantizeLinear(v, step, mid)  a = DequantizeLinear(q, step, mid)
        wf = DequantizeLinear(w, s, z)  y = MatMul(a, wf)""",
    ),
    "DynamicQuantizeMatMul": ("", "y = ms.DynamicQuantizeMatMul(v, w, s, z, bias)"),
    "MatMulIntegerToFloat": (
        "",
        """q = QuantizeLinear(v, step, mid)
        y = ms.MatMulIntegerToFloat(q, w, step, s, mid, z, bias)""",
    ),
    "QGemm": (
        "",
        """q = QuantizeLinear(v, step, mid)
        y = ms.QGemm <transB=1, alpha=0.5> (q, step, mid, turned, s, z, counts)""",
    ),
}


def product(name, each, dtype):
    before, nodes = PRODUCTS[name]
    w, count = levels(K, N, dtype=dtype), (N,) * each
    weights = {"w": w, "turned": w.T, "s": scales(*count), "z": levels(*count, dtype=dtype, seed=1)}
    if "DynamicQuantizeLinear" not in nodes:
        weights |= {"step": np.float32(0.03), "mid": np.uint8(120)}
    return layer(nodes, before, bias=normal(N), counts=np.arange(N, dtype="i4") * 99, **weights)


@pytest.mark.parametrize(("each", "dtype"), [(0, "u1"), (1, "i1")])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_reads_its_weights_once_as_they_are_stored(name, each, dtype):
    model, x = product(name, each, dtype), normal(3, 2, K)
    x[0] = 0
    assert_same(Fused(model)(x), plainly(model, x), atol=1e-4)
    (factor,) = weight_factors(model)
    assert factor[:4] == ["mul", "sub", "cast", "load"] or factor == ["cast", "load"]
    assert [node.op_type for node in wrapped(model)[0].graph] == ["EPContext"]


@pytest.mark.parametrize("name", ["dynamic", "both sides"])
def test_a_quantised_product_on_each_back_end(engine, name):
    model, x = product(name, 1, "i1"), normal(3, 2, K)
    assert_same(Fused(model, engine)(x), plainly(model, x), atol=1e-4)


def test_weights_in_blocks_are_not_expanded():
    nodes = "wf = DequantizeLinear <axis=0, block_size=10> (w, s, z)  y = MatMul(v, wf)"
    model = layer(nodes, w=levels(K, N), s=scales(4, N), z=levels(4, N, seed=1))
    assert_same(Fused(model)(x := normal(3, 2, K)), plainly(model, x), atol=1e-4)
    assert len([*weight_factors(model)]) == 1


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "u1"), (4, "f4"), (8, "u1")])
def test_packed_weights(bits, zeros):
    depth, rng = 40, np.random.default_rng(0)
    weights = {"w": rng.integers(0, 256, (N, 3, 2 * bits), "u1"), "s": scales(N, 3), "b": normal(N)}
    count = -(-3 * bits // 8) if zeros == "u1" else 3
    weights["z"] = rng.integers(0, 256 if zeros == "u1" else 16, (N, count)).astype(zeros)
    node = f"""y = ms.MatMulNBits <K={depth}, N={N}, bits={bits}, block_size=16>
        (v, w, s, {"z" if zeros else '""'}, "", b)"""
    model, x = layer(node, piece=f"B, {depth}", **weights), normal(2, 3, depth)
    assert_same(Fused(model)(x), plainly(model, x), atol=1e-4)


@pytest.mark.parametrize(
    "node",
    [
        "ms.QLinearAdd(q, a, mid, row, b, mid, c, mid)",
        "ms.QLinearMul(q, a, mid, row, b, mid, c, mid)",
        "ms.QLinearSigmoid(q, a, mid, c, mid)",
        "ms.QLinearLeakyRelu <alpha=0.3> (q, a, mid, c, mid)",
        "ms.QLinearSoftmax <axis=-1, opset=13> (q, a, mid, fine, none)",
        "ms.QLinearConcat <axis=1> (c, mid, q, a, mid, q, b, mid)",
        "ms.QLinearWhere(mask, q, a, mid, row, b, mid, c, mid)",
        "QLinearMatMul(q, a, mid, w, b, mid, wide, mid)",
    ],
)
def test_an_operator_on_levels_is_within_one_of_ort_s(node):
    nodes = f"q = ms.QuantizeLinear(v, a, mid)  r = {node}  y = ms.DequantizeLinear(r, one, none)"
    numbers = {"a": 0.03, "b": 0.02, "c": 0.05, "one": 1, "fine": 1 / 256, "wide": 0.3}
    weights = {name: np.float32(x) for name, x in numbers.items()} | {"mask": normal(K) > 0}
    weights |= {"row": levels(K, dtype="u1"), "w": levels(K, N, dtype="u1")}
    model, x = layer(nodes, mid=np.uint8(100), none=np.uint8(0), **weights), normal(3, 2, K)
    (got,), (wanted,) = Fused(model)(x), plainly(model, x)
    assert got.std() > 3 and abs(got - wanted).max() <= 1 and (got == wanted).mean() > 0.6


@pytest.mark.parametrize(
    "nodes",
    [
        'y = ms.FusedGemm <transB=1, beta=2.0, activation="Tanh"> (v, square, g)',
        'y = ms.FusedGemm <activation="LeakyRelu", activation_alpha=0.3> (v, square, g)',
        "a = ms.Gelu(v)  c = ms.BiasGelu(a, g)  y = ms.QuickGelu <alpha=1.0> (c)",
        "a = ms.FastGelu(v, g)  c = ms.FastGelu(a)  y = ms.QuickGelu(c)",
        "y = ms.SkipLayerNormalization(v, v, g, h, g)",
        """a, "", "", c = ms.SkipSimplifiedLayerNormalization <epsilon=0.1> (v, v, g, h)
        y = Sub(a, c)""",
        "a = SimplifiedLayerNormalization(v, g)  y = LayerNormalization(a, g, h)",
    ],
)
def test_an_operator_that_ort_s_optimiser_writes(nodes):
    weights = {"g": normal(K), "h": normal(K, seed=1), "square": normal(K, K, scale=0.2)}
    model, x = layer(nodes, opset=14, **weights), normal(2, 3, K)
    assert_same(Fused(model)(x), plainly(model, x))
    (loop,) = wrapped(model)[2]
    inner = onnx.load_from_string(loop)
    arguments = [
        x if len(v.type.tensor_type.shape.dim) == 3 else weights["square"]
        for v in inner.graph.input
    ]
    assert_same(stock(inner, *arguments), plainly(model, x))


@settings(max_examples=16)
@given(st.tuples(*[st.integers(0, 1)] * 4))
def test_a_product_that_transposes(flags):
    named = ", ".join(map("trans{}={}".format, ["A", "B", "BatchA", "BatchB"], flags))
    nodes = f"y = ms.FusedMatMul <alpha=0.5, {named}> (v, w)"
    model, x = layer(nodes, piece="3, 3, 3, 3", w=normal(3, 3, 3, 3)), normal(2, 3, 3, 3, 3)
    assert_same(Fused(model)(x), plainly(model, x))


def test_a_convolution_with_a_sum_and_an_activation():
    node = """y = ms.FusedConv <pads=[1, 1], activation="Clip", activation_params=[-1.0, 2.0]>
        (v, w, b, v)"""
    model, x = layer(node, piece="B, 4, 7", w=normal(4, 4, 3), b=normal(4)), normal(2, 3, 4, 7)
    assert_same(Fused(model)(x), plainly(model, x))


def test_a_model_that_ort_has_optimised_and_saved_fuses(tmp_path):
    nodes = """a = Gemm(v, square, g)  c = Relu(a)  d = Sigmoid(c)  e = Mul(c, d)
        turned = Transpose(e)  f = MatMul(turned, e)  half = Div(f, two)  y = MatMul(v, half)"""
    model = layer(nodes, square=normal(K, K, scale=0.2), g=normal(K), two=np.float32(2))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    saved, x = onnx.load(tmp_path / "saved.onnx"), normal(2, 3, K)
    (body,) = (a.g for a in saved.graph.node[-1].attribute if a.name == "body")
    assert {f"{node.domain}.{node.op_type}" for node in body.node} & OPERATORS.keys()
    assert_same(Fused(saved)(x), plainly(model, x), atol=1e-4)


@pytest.mark.parametrize("each", [False, True])
def test_a_cell_that_ort_has_quantised(tmp_path, each):
    nodes = 'whole, y = LSTM <hidden_size=8, direction="bidirectional"> (v, w, r, bias)'
    weights = {"w": normal(2, 32, 5), "r": normal(2, 32, 8, scale=0.3), "bias": normal(2, 64)}
    options = {"per_channel": each, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
    model = layer(nodes, piece="3, 1, 5", **weights)
    model.graph.node[0].attribute[1].g.initializer.extend(model.graph.initializer)
    model.graph.ClearField("initializer")
    quantize_dynamic(model, tmp_path / "q.onnx", **options)
    model, x = onnx.load(tmp_path / "q.onnx"), normal(2, 3, 1, 5)
    assert b"DynamicQuantizeLSTM" in wrapped(model)[2][0]
    assert_same(Fused(model)(x), plainly(model, x), atol=1e-4)
