"""What is proved of a counter, a size or a guard must not be used where it no longer holds."""

from dataclasses import replace

import numpy as np
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.fuse.ir import expr, program
from ortgpu_helpers.fuse.ir.expr import FLOAT, INT64, TRUE, Buffer
from ortgpu_helpers.fuse.ir.program import Assign, Axis, Loop, Program
from ortgpu_helpers.fuse.ir.shapes import evaluate_on_arrays
from ortgpu_helpers.fuse.ir.verify import MalformedProgramError, checked, verify
from tests.fuse.support import Fused, assert_same, normal, on_every_candidate, parse, stock

DEVICES = pytest.mark.parametrize("name", ["cpu", "emulator"])


def counted(inputs, result, nodes, opset=21, **weights):
    """A Loop of `n` steps that stacks each step's `w`. `upto` is the counter plus 1, as a list."""
    return parse(
        f"""g (int64 n, {inputs}) => ({result} y) {{
          y = Loop(n, "") <body=b (int64 t, bool go) => (bool go, {result.split("[")[0]}[] w) {{
            upto = Add(t, one)  {nodes} }}> }}""",
        opset,
        zero=[0],
        one=[1],
        **weights,
    )


def agrees_on_every_candidate(name, model, *inputs):
    expected = stock(model, *inputs)
    results = dict(on_every_candidate(model, devices.get(name), *inputs))
    assert results
    for candidate, got in results.items():
        assert_same(got, expected, [candidate] * len(got), atol=1e-4)


PREFIXES = {
    "product": "p = Slice(x, zero, upto, zero)  q = MatMul(p, m)  w = ReduceMax(q, zero)",
    "mean of rows": "p = Slice(x, zero, upto, one)  w = ReduceMean(p, one)",
    "lookup": "p = Slice(ids, zero, upto)  q = Gather(m, p)  w = Gather(q, back)",
}


@DEVICES
@pytest.mark.parametrize("kind", PREFIXES)
def test_a_slice_may_end_at_the_counter(name, kind):
    weights = {"m": normal(32, 32, scale=0.2), "back": [-1]}
    model = counted("float[B, 32] x, int64[T] ids", "float[?, ?, ?]", PREFIXES[kind], **weights)
    agrees_on_every_candidate(name, model, 6, normal(24, 32), np.arange(6) * 5)


@pytest.mark.parametrize("trips", [1, 2, 3])
def test_a_prompt_s_shape_ends_after_the_first_step(engine, trips):
    model = parse(
        """g (float[P, 4] x) => (float[Q, 4] y) {
          y = Loop(n, "", x) <body=b (int64 t, bool go, float[?, 4] s) => (bool go, float[?, 4] r) {
            total = ReduceSum(s, zero)  r = Add(total, rows) }> }""",
        n=trips,
        zero=[0],
        rows=normal(3, 4),
    )
    fused = Fused(model, engine)
    for length in 1, 7:
        assert_same(fused(normal(length, 4)), stock(model, normal(length, 4)))


@pytest.mark.parametrize(("kind", "factor"), [(6, 1_103_515_245), (7, 6_364_136_223_846_793_005)])
@pytest.mark.parametrize("last", ["Mod(h, k)", "Div(h, k)", "Max(h, k)"])
def test_arithmetic_on_a_long_range_wraps(engine, kind, factor, last):
    dtype = {6: np.int32, 7: np.int64}[kind]
    nodes = f"""size = Size(x)  end = Add(t, size)  r = Range(t, end, unit)
      c = Cast <to={kind}> (r)  a = Mul(c, factor)  b = Add(a, k)  h = Mul(b, factor)  w = {last}"""
    weights = {"unit": 1, "factor": dtype(factor), "k": dtype(1009)}
    model = counted("float[N] x", f"{dtype.__name__}[?, ?]", nodes, **weights)
    assert_same(Fused(model, engine)(3, normal(70)), stock(model, 3, normal(70)))


def test_arithmetic_wraps_when_a_pass_finds_its_formula(engine):
    nodes = """start = Mod(t, size)  end = Add(start, size)  r = Range(start, end, unit)
      p = Pad <mode="edge"> (r, pads)
      a = Mul(p, small)  h = Mul(a, large)  w = Div(h, small)"""
    weights = {"size": 32, "unit": 1, "pads": [1, 1], "small": 2**31 + 11, "large": 3**39}
    model = counted("float[N] x", "int64[?, ?]", nodes, **weights)
    assert_same(Fused(model, engine)(3, normal(1)), stock(model, 3, normal(1)))


def test_a_product_of_ranges_wraps_too(engine):
    nodes = """r = Range(nought, size, unit)  a = Mul(r, factor)
      p = Einsum <equation="i,i->i"> (a, a)  w = Max(p, t)"""
    weights = {"nought": 0, "size": 70, "unit": 1, "factor": 10**9}
    a = np.arange(70) * 10**9
    got = Fused(counted("float[N] x", "int64[?, ?]", nodes, **weights), engine)(2, normal(1))
    assert_same(got, [np.maximum(a * a, np.arange(2)[:, None])])


def test_no_formula_stands_for_the_square_of_a_long_loop_s_counter():
    counter = Axis.named("t", program.ENDLESS).index
    assert (counter * 1000).symbolic is not None
    assert (counter * counter).symbolic is None


def test_a_lane_past_the_end_divides_by_nothing(engine):
    nodes = "size = Size(x)  r = Range(nought, size, unit)  left = Sub(size, r)  w = Div(t, left)"
    model = counted("float[N] x", "int64[?, ?]", nodes, nought=0, unit=1)
    assert_same(Fused(model, engine)(40, normal(37)), stock(model, 40, normal(37)))


@DEVICES
def test_two_indices_from_the_data_prove_no_alignment(name):
    model = parse(
        """g (float[3, 3, 5] x, int64[T, 2] picks, float[64] start) => (float[64] y) {
          y = Scan(start, picks) <num_scan_inputs=1, body=b (float[64] s, int64[2] pick)
              => (float[64] next) {
            row = GatherND(x, pick)  part = Slice(row, zero, four)  p = MatMul(part, m)
            next = Add(s, p) }> }""",
        zero=[0],
        four=[4],
        m=normal(4, 64),
    )
    agrees_on_every_candidate(name, model, normal(3, 3, 5), [[0, 1], [1, 0], [2, 1]], normal(64))


@pytest.mark.parametrize(
    "rest",
    ["q = Tanh(p)  w = ReduceSum(q, zero)", "row = Gather(p, t)  w = MatMul(left, row)"],
    ids=["sum", "product"],
)
def test_no_index_is_read_for_a_padded_row(engine, rest):
    nodes = f"e = Gather(table, ids)  p = Pad(e, pads)  {rest}"
    weights = {
        "pads": [700, 0, 0, 700, 0, 0 if "MatMul" in rest else 1],
        "table": normal(5, 24, 32),
        "left": normal(1, 8, 24),
    }
    model = counted("int64[N] ids", "float[?, ?, ?, ?]", nodes, **weights)
    fused = Fused(model, engine)
    for _ in range(2):  # The input lies against unmapped pages at each end in turn.
        assert_same(fused(2, [4, 0, 2]), stock(model, 2, [4, 0, 2]), atol=1e-4)


@DEVICES
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("result", ["Neg(part)", "ReduceSum(part, axis)"])
def test_an_axis_of_at_most_one_may_be_empty(name, axis, result):
    nodes = f"v = Gather(x, t)  part = Slice(v, zero, one, axis)  w = {result}"
    model = counted("float[T, A, B, C] x", "float[T, ?, ?, ?]", nodes, axis=[axis])
    for length in 0, 2:
        shape = [3, 5, 5, 4]
        shape[1 + axis] = length
        agrees_on_every_candidate(name, model, np.array(3), normal(*shape))


def test_a_trip_count_of_the_largest_int32_is_no_other():
    model = parse("""g (int64 n, int64 x) => (int64 y) {
      y = Loop(n, "", x) <body=b (int64 t, bool go, int64 s) => (bool on, int64 r) {
        r = Add(s, t)  on = Identity(go) }> }""")
    prepared = oh.prepare(model)
    (fused,) = (node for node in prepared.graph.node if node.op_type == "EPContext")
    carrier = next(name for name in fused.input if name != "x")
    prepared.graph.node.remove(fused)
    prepared.graph.ClearField("output")
    prepared.graph.output.add(name=carrier)
    for count in 1, 2**31 - 2, 2**31 - 1, 2**31:
        assert stock(prepared, count, 0)[0].shape == (count, 0, 0)


N = sym.symbol("n0")
STEP = Axis.named("t", N)
X, IDS = Buffer("in0", "input", FLOAT, (N,)), Buffer("in1", "input", INT64, (N,))
OUT = Buffer("out0", "output", FLOAT, (N,))
EACH, PREFIX = Axis.named("i0", N), Axis.named("i0", STEP.value + 1)
HELD = Buffer("v0", "local", FLOAT, (STEP.value + 1,))


def storing(axis, value, target=OUT):
    return Assign((axis,), target, (axis.index,), value)


def around(before=(), body=(), after=(), rows=()):
    loop = Loop(STEP, expr.index(N), TRUE, body)
    return Program((X, IDS), (OUT,), (), (), {}, before, loop, after, rows=rows)


PREFIX_COPY, FROM_DATA = storing(PREFIX, X[PREFIX.index,]), IDS[EACH.index,]
BROKEN = {
    "an extent before the loop": (around(before=(PREFIX_COPY,)), "t is not bound"),
    "a layout before the loop": (
        around(before=(Assign((), HELD, (expr.ZERO,), expr.const(0, FLOAT)),)),
        "t is not bound",
    ),
    "the counter after the loop": (
        around(after=(storing(EACH, X[STEP.index,]),)),
        "t is not bound",
    ),
    "rows": (around(rows=(Axis.named("r0", STEP.value + 1),)), "follows the step"),
    "a longer axis": (
        around(body=(replace(PREFIX_COPY, axes=(replace(PREFIX, extent=N),)),)),
        "is taken to be below",
    ),
    "a pad": (around(body=(storing(EACH, X[EACH.index - 2,]),)), "no guard"),
    "a lookup": (around(body=(storing(EACH, X[FROM_DATA,]),)), "no guard"),
    "a lookup under a choice": (
        around(body=(storing(EACH, expr.where(FROM_DATA.equals(0), 0, X[FROM_DATA,])),)),
        "no guard",
    ),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_the_verifier_refuses(kind):
    broken, problem = BROKEN[kind]
    with pytest.raises(MalformedProgramError, match=problem):
        verify(broken)


def test_the_verifier_accepts_the_same_in_their_places():
    shifted = expr.guard(EACH.index >= 2, X[EACH.index - 2,])
    looked_up = expr.guard((FROM_DATA >= 0) & (expr.index(N) > FROM_DATA), X[FROM_DATA,])
    never = Assign((), OUT, (expr.index(-1),), expr.const(0, FLOAT), expr.FALSE)
    right = around(body=(PREFIX_COPY, storing(EACH, shifted), storing(EACH, looked_up), never))
    assert verify(right) is right


def test_each_pass_is_verified_in_the_tests():
    @checked
    def hoist_everything(subject):
        return replace(subject, before=subject.loop.body)

    with pytest.raises(MalformedProgramError, match="after hoist_everything: t is not bound"):
        hoist_everything(around(body=(PREFIX_COPY,)))


def test_a_condition_past_int64_is_worked_out_exactly():
    step = sym.symbol("t")
    steps = np.arange(3)
    exact = [(6364136223846793005**2 * t) // 7 for t in range(3)]
    assert evaluate_on_arrays(6364136223846793005**2 * step // 7, {"t": steps}).tolist() == exact
    assert evaluate_on_arrays(2**62 * step, {"t": steps}).tolist() == [0, 2**62, 2**63]


def test_a_branch_that_no_step_can_take_does_not_keep_ort_from_opening_the_model():
    nodes = """none = Sub(t, t)  from = Mul(none, one)  to = Add(from, one)
      first = Greater(t, none)
      w = If(first) <then_branch=p () => (float[3] a) { a = Identity(row) },
        else_branch=q () => (float[3] c) {
          part = Slice(x, from, to, zero)  c = Squeeze(part, zero) }>"""
    model = counted("float[0, 3] x, float[3] row", "float[T, 3]", nodes)
    inputs = {"n": np.array(0), "x": normal(0, 3), "row": normal(3)}
    session = oh.InferenceSession(model, device="cpu", optimize=False)
    assert session.run(None, inputs)[0].size == 0 and not session.report().untouched
