"""Each identity of docs/identities.md, against float64 or exact integers, where it could fail."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from tests.fuse.support import Fused, assert_same, normal, parse, stock

TYPES = {"f2": "float16", "f4": "float", "f8": "double", "i4": "int32", "i8": "int64"}
TYPES |= {"u4": "uint32", "u8": "uint64"}


def stepwise(nodes, x, opset=21, result=None, **weights):
    """A Scan that makes `w` of each `v` along the first axis."""
    kind, sizes = TYPES[x.dtype.str[1:]], ", ".join(map(str, x.shape[1:]))
    text = f"""g ({kind}[T, {sizes}] x) => ({result or kind}[] y) {{
      y = Scan(x) <num_scan_inputs=1, body=b ({kind}[{sizes}] v) => ({result or kind}[] w) {{
        {nodes} }}> }}"""
    return parse(text, opset, **weights)


def run(engine, nodes, x, opset=21, **weights):
    return Fused(stepwise(nodes, x, opset, **weights), engine)(x)[0]


def assert_near(got, exact, tolerance=1e-5):
    """Within a share of the largest value."""
    np.testing.assert_allclose(got, exact, rtol=0, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize("layout", ["MatMul(v, m)", "Gemm <transB=1> (v, m)"])
@pytest.mark.parametrize(("dtype", "middle"), [("u1", 250), ("u2", 65_000)])
def test_a_zero_point_is_taken_off_before_the_product(engine, layout, dtype, middle):
    rng, by_row = np.random.default_rng(0), "Gemm" in layout
    levels = rng.integers(middle - 2, middle + 3, (37, 70)).astype(dtype)
    zero = rng.integers(middle - 1, middle + 1, 70).astype(dtype)
    scale, x = rng.uniform(1, 2, 70).astype("f4"), normal(2, 3, 37)
    levels[5], x[..., 5] = zero, 1e6  # A large input meets a weight of 0.
    nodes = f"m = DequantizeLinear <axis={int(not by_row)}> (levels, scale, zero)  w = {layout}"
    got = run(engine, nodes, x, levels=levels.T if by_row else levels, scale=scale, zero=zero)
    assert_near(got, x @ ((levels.astype(float) - zero) * scale))


def test_an_integer_zero_point_is_exact_after_the_product(engine):
    levels, x = np.full((600, 5), 255, "u1"), np.full((1, 2, 600), 255, "f4")
    nodes = """q = Cast <to=2> (v)  p = MatMulInteger(q, levels, nought, zero)
      w = Cast <to=1> (p)"""
    got = run(engine, nodes, x, levels=levels, nought=np.uint8(0), zero=np.uint8(254))
    assert (got == 600 * 255).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_operands_are_scaled_before_the_product(engine, size):
    x = normal(2, 2, 20, 20, scale=size)
    nodes = "a = Mul(v, factor)  b = Transpose <perm=[0, 2, 1]> (a)  w = MatMul(a, b)"
    scaled = x.astype(float) / size
    assert_near(run(engine, nodes, x, factor=np.float32(1 / size)), scaled @ scaled.mT)


@pytest.mark.parametrize(("size", "factor"), [(6e4, 2**-14), (2**-20, 2**15)])
def test_a_float16_scale_may_follow_the_product(engine, size, factor):
    x = (np.sign(normal(1, 2, 20, 20)) * size).astype("f2")
    nodes = "a = Mul(v, factor)  b = Transpose <perm=[0, 2, 1]> (a)  w = MatMul(a, b)"
    scaled = x.astype(float) * factor
    assert_near(run(engine, nodes, x, factor=np.float16(factor)), scaled @ scaled.mT, 2e-3)


def test_a_product_of_joined_parts_is_the_sum_of_theirs(engine):
    x, m = normal(2, 3, 20, scale=1e30) + 1e31, normal(40, 9, scale=1e-30)
    got = run(engine, "a = Neg(v)  b = Concat <axis=1> (v, a)  w = MatMul(b, m)", x, m=m)
    assert_near(got, np.concatenate([x, -x], 2).astype(float) @ m)


def test_attention_stays_within_the_range_of_its_values(engine):
    x = np.full((1, 1, 1, 9, 4), 3e38, "f4")
    got = run(engine, "w = Attention(flat, flat, v)", x, 23, flat=np.zeros((1, 1, 9, 4), "f4"))
    assert_near(got, x.astype(float))


NORMALISATIONS = {
    "MeanVarianceNormalization <axes=[1, 2]> (v)": (1, 2),
    "GroupNormalization <num_groups=1, epsilon=0.0> (v, ones, zeros)": (1, 2),
    "InstanceNormalization <epsilon=0.0> (v, ones, zeros)": (2,),
    "LayerNormalization <axis=1, epsilon=0.0> (v, one)": (1, 2),
}


@pytest.mark.parametrize("node", NORMALISATIONS)
def test_a_variance_does_not_cancel(engine, node):
    weights = {"ones": np.ones(2, "f4"), "zeros": np.zeros(2, "f4"), "one": np.ones(1, "f4")}
    x = normal(3, 1, 2, 20_000) * np.float32([20, 1e-12, 1e12]).reshape(3, 1, 1, 1)
    x[0] += 101_325
    wide, axes = x.astype(float), tuple(axis + 1 for axis in NORMALISATIONS[node])
    exact = (wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True)
    assert_near(run(engine, f"w = {node}", x, **weights), exact, 2e-4)


def exact_mean(row):
    total = sum(map(int, row))
    return abs(total) // len(row) * (1 if total > 0 else -1)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u4", "u8"])
def test_integers_near_their_limit_reduce_exactly(engine, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(limits.min, limits.max, (12, 7), dtype, endpoint=True)
    x[0], x[1], x[2], x[3, 1:] = limits.max, limits.min, x[2] % 3, x[3, 0] - x[3, 0]
    assert run(engine, "w = ReduceMean(v)", x).ravel().tolist() == [*map(exact_mean, x)]
    x[1:] //= 4
    norms = [min(math.hypot(*map(int, row)), limits.max) for row in x]
    np.testing.assert_allclose(run(engine, "w = ReduceL2(v)", x).ravel(), norms, 1e-14, 1)


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9), min_size=5, max_size=5))
@settings(max_examples=30)
def test_the_mean_of_any_int64_values(row):
    assert run(None, "w = ReduceMean(v)", np.array([row])).item() == exact_mean(row)


def test_a_sum_of_integers_is_exact_whenever_it_fits(engine):
    x = np.array([[2**63 - 1] * 20 + [5] + [1 - 2**63] * 20])
    assert run(engine, "w = ReduceSum(v)", x).item() == 5


@pytest.mark.parametrize("length", [6, 300])
def test_floats_are_multiplied_in_their_order(engine, length):
    x = np.full((1, 2, length), 1e20, "f4")
    x[0, 0, 0], x[0, 1, 1::2] = 0, 1e-20
    exact = np.cumprod(x.astype(float), -1)
    np.testing.assert_allclose(run(engine, "w = CumProd(v, axis)", x, 26, axis=1), exact, 1e-4)
    np.testing.assert_allclose(run(engine, "w = ReduceProd(v, a)", x, a=[1]), exact[..., -1:], 1e-4)


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


SHIFTED = {
    "Softmax(v)": softmax,
    "LogSoftmax(v)": lambda x: x - np.logaddexp.reduce(x, -1, keepdims=True),
    "ReduceLogSumExp(v)": lambda x: np.logaddexp.reduce(x, -1, keepdims=True),
    "Softplus(v)": lambda x: np.logaddexp(x, 0),
    "Elu(v)": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "Pow(v, three)": lambda x: x**3,
    "CumSum(v, axis)": lambda x: x.cumsum(-1),
    "ReduceMean(v)": lambda x: x.mean(-1, keepdims=True),
}


@pytest.mark.parametrize("node", SHIFTED)
def test_a_rearranged_function_holds_at_any_offset_and_scale(engine, node):
    x = normal(4, 300) * np.float32([[1], [1], [1e-12], [1e3]]) + np.float32(
        [[1e5], [-50], [0], [0]]
    )
    got = run(engine, f"w = {node}", x, three=np.float32(3), axis=0)
    for row, exact in zip(got, SHIFTED[node](x.astype(float)), strict=True):
        assert_near(row, exact)


def test_a_counter_in_closed_form_wraps_as_its_sums_do(engine):
    model = parse("""g (int64 n, int32 start, int32 step) => (int32[T] y) {
      last, y = Loop(n, "", start) <body=b (int64 t, bool go, int32 s)
          => (bool go, int32 next, int32 half) { next = Add(s, step)  half = Div(s, two) }> }""",
        two=np.int32(2))  # fmt: skip
    inputs = 9, np.int32(2**31 - 5), np.int32(2**30 + 1)
    assert_same(Fused(model, engine)(*inputs), stock(model, *inputs))


def test_a_scan_along_time_holds_at_any_offset_and_scale():
    model = parse("""g (float[B] s, float[T, B] x) => (float[T, B] y) {
      last, y = Scan(s, x) <num_scan_inputs=1, body=b (float[B] h, float[B] v)
          => (float[B] next, float[B] kept) {
        gap = Sub(v, h)  move = Mul(gap, rate)  next = Add(h, move)  kept = Identity(next) }> }""",
        rate=np.float32(0.125))  # fmt: skip
    x = normal(3000, 3) * np.float32([1, 1e-30, 1e37]) + np.float32([1e5, 0, 0])
    exact = [x[0].astype(float)]
    for row in x:
        exact.append(exact[-1] + (row - exact[-1]) / 8)
    (got,) = Fused(model, devices.get("emulator"), "scan")(x[0], x)
    for column, wanted in zip(got.T, np.array(exact[1:]).T, strict=True):
        assert_near(column, wanted)


HALVES = {
    "root of a square": "p = Mul(v, v)  w = Sqrt(p)",
    "stored": "p = Mul(v, v)  m = ReduceMean(p)  r = Sqrt(m)  w = Div(p, r)",
    "product": "c = Unsqueeze(v, one)  p = MatMul(v, c)  r = Sqrt(p)  w = Div(v, r)",
    "joined": "p = Mul(v, v)  j = Concat <axis=0> (p, v)  w = Sqrt(j)",
    "there and back": "a = Cast <to=1> (v)  b = Mul(a, third)  c = Cast <to=10> (b)"
    "  d = Cast <to=1> (c)  e = Sub(b, d)  w = Cast <to=10> (e)",
}


@pytest.mark.parametrize("kind", HALVES)
def test_float16_on_the_cpu_has_the_range_that_it_has_on_stock(kind):
    x = np.linspace(290, 400, 60).astype("f2").reshape(3, 20)
    model = stepwise(HALVES[kind], x, one=[1], third=np.float32(1 / 3))
    (expected,) = stock(model, x)
    assert np.isfinite(expected).all() and expected.any()
    assert_same(Fused(model, devices.get("cpu"))(x), [expected])


def test_a_float16_state_is_still_rounded_in_each_step(engine):
    model = parse("""g (float16[N] s, float16[T, N] x) => (float16[N] y) {
      y = Scan(s, x) <num_scan_inputs=1, body=b (float16[N] h, float16[N] v)
          => (float16[N] next) { next = Add(h, v) }> }""")
    inputs = np.full(20, 2048, "f2"), np.ones((100, 20), "f2")
    assert_same(Fused(model, engine)(*inputs), [inputs[0]])


@pytest.mark.parametrize("loops", ["fused", "helpers"])
def test_bernoulli_gives_one_with_its_probability(loops):
    x = np.tile(np.float32([0, 0.1, 1]), (4000, 1))
    session = oh.InferenceSession(stepwise("w = Bernoulli(v)", x), device="cpu", loops=loops)
    np.testing.assert_allclose(session.run(None, {"x": x})[0].mean(0), x[0], atol=0.03)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("double", "f8")])
def test_bernoulli_is_repaired_outside_loops_too(kind, dtype):
    model = parse(f"g ({kind}[N] p) => (bool[N] y) {{ y = Bernoulli <dtype=9, seed=1.0> (p) }}")
    onnx.checker.check_model(repaired := oh.optimize(model), full_check=True)
    assert stock(repaired, np.array([0, 1, 1], dtype))[0].tolist() == [False, True, True]


@pytest.mark.parametrize("order", ["by_column, single", "single, by_column"])
def test_ort_s_integer_product_takes_its_scales_in_either_order(engine, order):
    x, scales = np.arange(16, dtype="f4").reshape(1, 4, 4), np.float32([1, 2, 3, 4])
    nodes = f"q = Cast <to=2> (v)  w = com.microsoft.MatMulIntegerToFloat(q, m, {order})"
    model = stepwise(nodes, x, m=np.eye(4, dtype="u1"), by_column=scales, single=np.float32(2))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert_same(Fused(model, engine)(x), [x * scales * 2])
