"""Values and sizes at the edges, where a plausible shortcut gives another answer than ONNX's."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgpu_helpers import device as devices
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.fuse import preview
from ortgpu_helpers.fuse.analysis import work
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.fuse.ir import expr, program, shapes
from ortgpu_helpers.fuse.ir.verify import MalformedProgramError, verify
from ortgpu_helpers.fuse.loop import StoredLoop
from tests.fuse.support import (
    LARGE,
    Fused,
    assert_same,
    normal,
    on_every_candidate,
    parse,
    stock,
    wrapped,
)


def each_row(nodes, kind="float", out="float[?]", **weights):
    """A Scan that makes `w` of each row `v`."""
    text = f"""g ({kind}[T, N] x) => ({out.replace("[", "[T, ")} y) {{
      y = Scan(x) <num_scan_inputs=1, body=b ({kind}[N] v) => ({out} w) {{ {nodes} }}> }}"""
    return parse(text, **weights)


def top_k(k, largest, kind="float"):
    return each_row(f"best, w = TopK <largest={largest}> (v, k)", kind, "int64[?]", k=[k])


def sorted_places(x, k, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is the largest.
    return np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]


@given(st.integers(1, 3000), st.integers(1, 60), st.integers(0, 1), st.sampled_from([3, 1000]))
def test_top_k_is_a_stable_sort(length, k, largest, values):
    x = np.random.default_rng(length).integers(-values, values, (2, length)).astype("f4")
    x[0, ::7], x[0, ::11], x[0, ::13], k = np.nan, np.inf, -0.0, min(k, length)
    assert_same(Fused(top_k(k, largest))(x), [sorted_places(x, k, largest)])


@pytest.mark.parametrize(("kind", "largest"), [("float", 0), ("int64", 1)])
def test_top_k_of_a_long_axis(engine, kind, largest):
    x = np.random.default_rng(0).integers(-200, 200, (2, 1500))
    x = (
        np.where(x == 7, np.nan, x).astype("f4")
        if kind == "float"
        else np.where(x < 199, -(2**63), x)
    )
    assert_same(Fused(top_k(9, largest, kind), engine)(x), [sorted_places(x, 9, largest)])


@pytest.mark.parametrize(("length", "k"), [(2049, 2049), (4100, 700)])
def test_top_k_of_many_is_sorted_by_a_network(engine, length, k):
    x = np.random.default_rng(0).integers(-300, 300, (1, length)).astype("f4")
    x[0, ::97] = np.nan
    fused = Fused(top_k(k, 1), engine)
    assert_same(fused(x), [sorted_places(x, k, 1)])
    body = StoredLoop(fused.stored[0]).for_shapes([(1, 50_000)])[0].program.loop.body
    assert shapes.typical(work.operations(body), 50_000) < 50_000**2 / 10


def running(exclusive, reverse, length="N"):
    node = f"w = CumSum <exclusive={exclusive}, reverse={reverse}> (v, axis)"
    text = f"""g (int64[T, {length}, 2] x) => (int64[T, {length}, 2] y) {{
      y = Scan(x) <num_scan_inputs=1, body=b (int64[?, 2] v) => (int64[?, 2] w) {{ {node} }}> }}"""
    return parse(text, axis=0)


@given(st.integers(0, 20_000), st.integers(0, 1), st.integers(0, 1), st.booleans())
@settings(max_examples=15)
def test_a_running_sum_of_any_length(length, exclusive, reverse, declared):
    x = np.random.default_rng(length).integers(-99, 99, (1, length, 2))
    model = running(exclusive, reverse, length if declared else "N")
    way = slice(None, None, 1 - 2 * reverse)
    assert_same(Fused(model)(x), [x[:, way].cumsum(1)[:, way] - x * exclusive])


def test_a_long_running_sum_takes_linear_work(engine):
    x = np.random.default_rng(0).integers(-99, 99, (1, 1100, 2))
    fused = Fused(running(0, 0), engine)
    assert_same(fused(x), [x.cumsum(1)])
    body = StoredLoop(fused.stored[0]).for_shapes([x.shape])[0].program.loop.body
    assert shapes.typical(work.operations(body), 10**6) < 500 * 10**6


def test_a_formula_that_comes_to_1_broadcasts(engine):
    nodes = "tail = Slice(v, start, end)  w = Add(v, tail)"
    fused = Fused(each_row(nodes, start=[3], end=[2**62]), engine)
    assert_same(fused(x := normal(2, 4)), [x + x[:, 3:]])


def test_the_mean_of_nothing_is_ort_s():
    model, x = each_row("w = ReduceMean(v)"), np.zeros((2, 0), "f4")
    assert_same(Fused(model)(x), [np.zeros((2, 1), "f4")])


def test_a_large_unsigned_constant_wraps_when_cast():
    nodes = "a = Cast <to=7> (big)  low = Less(a, nought)  minus = Neg(v)  w = Where(low, minus, v)"
    model, x = each_row(nodes, big=np.uint64(2**63 + 5), nought=0), normal(2, 3)
    assert_same(Fused(model)(x), [-x])


def test_the_tail_of_a_row_of_any_width(engine):
    model, x = each_row("w = Slice(v, start, end)", start=[-2], end=[2**62]), normal(3, 5)
    assert_same(Fused(model, engine)(x), [x[:, -2:]])


def test_a_branch_may_give_a_size_that_is_1_only_in_this_run(engine):
    nodes = """sum = ReduceSum <keepdims=0> (v)  up = Greater(sum, nought)
      w = If(up) <then_branch=p () => (float[?] a) { a = Slice(v, start, end) },
                  else_branch=q () => (float[?] c) { c = ReduceMean(v) }>"""
    model, x = each_row(nodes, start=[-1], end=[2**62], nought=np.float32(0)), normal(9, 3)
    assert_same(Fused(model, engine)(x), stock(model, x))


def test_arithmetic_on_the_counter_wraps_round(engine):
    text = """g (int64 n) => (int64[T] y) { y = Loop(n, "") <body=b (int64 t, bool go)
      => (bool go, int64 r) { h = Mul(t, big)  s = Mul(h, h)  c = Mul(s, h)  r = Mod(c, m) }> }"""
    h = np.arange(12) * 1_000_003
    assert_same(Fused(parse(text, big=1_000_003, m=1000), engine)(12), [h * h * h % 1000])


@pytest.mark.parametrize(
    ("kind", "limit", "step"), [("f8", 0.9, 0.3), ("f4", 0.3, 0.1), ("f8", 0.3, 0.1)]
)
def test_a_range_of_floats_is_as_long_as_ort_s(kind, limit, step):
    numbers = {name: np.array(x, kind) for name, x in {"a": 0, "b": limit, "c": step}.items()}
    model = each_row("r = Range(a, b, c)  w = Cast <to=1> (r)", **numbers)
    assert_same(Fused(model)(normal(2, 1)), stock(model, normal(2, 1)))


def test_a_scatter_that_adds_truths_is_an_or(engine):
    nodes = 'w = ScatterElements <reduction="add"> (v, places, updates)'
    model = each_row(nodes, "bool", "bool[?]", places=[0, 0, 1], updates=[True, True, False])
    x = np.array([[False, True, False], [True, False, True]])
    assert_same(Fused(model, engine)(x), [x | [True, False, False]])


def test_an_integer_to_a_float_power_loses_nothing(engine):
    powers = np.float32([1, 2, 5, 0.5, 1.5, 0, -1])
    x = np.repeat([[1], [3], [9], [49], [100]], len(powers), 1)
    model = each_row("w = Pow(v, powers)", "int64", "int64[?]", powers=powers)
    assert_same(Fused(model, engine)(x), [(x ** powers.astype(float)).astype(int)])


@pytest.mark.nvrtc
def test_the_assembler_may_not_fuse_the_roundings_of_two_nodes():
    model = each_row("a = Mul(v, v)  b = Add(v, v)  w = Sub(a, b)")
    for kernel in preview.kernels(wrapped(model)[2][0], CudaBackend(LARGE)):
        ptx = nvrtc.compile(kernel.text, kernel.options, "compute_90").decode()
        # Only a product that names its rounding is safe from contraction.
        assert "mul.rn.f32" in ptx and "mul.f32" not in ptx and "fma.rn.f32" not in ptx


def test_the_verifier_names_what_is_wrong():
    whole = StoredLoop(wrapped(each_row("w = Neg(v)"))[2][0]).declared.program
    (good,) = whole.loop.body
    unwritten = expr.Buffer("ghost", "local", expr.FLOAT, ())
    for change, problem in [
        ({"value": expr.ZERO}, "is given a INT64"),
        ({"at": good.at[1:]}, "ill-typed"),
        ({"axes": ()}, "i0 is not bound"),
        ({"value": unwritten[()]}, "holds nothing"),
        ({"target": whole.inputs[0]}, "read-only"),
    ]:
        with pytest.raises(MalformedProgramError, match=problem):
            verify(
                whole.map(
                    lambda block, change=change: program.map_assignments(
                        block, lambda a: replace(a, **change)
                    )
                )
            )


def test_an_inner_loop_may_stack_more_in_each_step(engine):
    text = """g (int64 n) => (int64[T] sums) { sums = Loop(n, "") <body=b (int64 t, bool go)
      => (bool go, int64 sum) {
        all = Loop(t, "") <body=c (int64 k, bool on) => (bool on, int64 p) { p = Mul(k, t) }>
        sum = ReduceSum <keepdims=0> (all) }> }"""
    t = np.arange(6)
    assert_same(Fused(parse(text), engine)(6), [t * t * (t - 1) // 2])


@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_log_softmax_beside_an_infinity_is_ort_s(kind):
    model, x = (
        each_row("w = LogSoftmax(v)", kind, f"{kind}[?]"),
        np.array([[np.inf, 1, 2]], kind[0]),
    )
    assert_same(Fused(model)(x), stock(model, x))


@pytest.mark.parametrize(("rows", "declared"), [(5, 5), (5, "N"), (8, "N")])
def test_a_scatter_into_the_first_rows_leaves_the_others(engine, rows, declared):
    model = parse(f"""g (float[T, 8, 3] x, int64[{declared}, 1] at, float[{declared}, 1] new)
      => (float[T, 8, 3] y) {{ y = Scan(x) <num_scan_inputs=1, body=b (float[8, 3] v)
        => (float[8, 3] w) {{ w = ScatterElements <axis=1> (v, at, new) }}> }}""")
    inputs = normal(2, 8, 3), np.arange(rows)[:, None] % 3, normal(rows, 1)
    assert_same(Fused(model, engine)(*inputs), stock(model, *inputs))


@pytest.mark.parametrize("largest", [0, 1])
def test_a_short_row_of_doubles_is_ranked_in_vectors(largest):
    text = f"""g (double[T, 7] x) => (int64[T, 7] y) {{
      y = Scan(x) <num_scan_inputs=1, body=b (double[7] v) => (int64[7] w) {{
        best, w = TopK <largest={largest}> (v, k) }}> }}"""
    x = normal(3, 7, dtype="f8")
    for _, got in on_every_candidate(parse(text, k=[7]), devices.get("cpu"), x):
        assert_same(got, [np.argsort(-x if largest else x)])
