"""Values and sizes at the edges, where a plausible shortcut gives another answer than ONNX's."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.fuse import preview
from ortgpu_helpers.fuse.cuda.variants import CudaBackend
from ortgpu_helpers.fuse.ir import expr, program
from ortgpu_helpers.fuse.ir.verify import MalformedProgramError, verify
from ortgpu_helpers.fuse.loop import StoredLoop
from tests.fuse.support import LARGE, Fused, assert_same, normal, parse, stock, wrapped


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
