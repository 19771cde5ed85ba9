"""Ranks that only a declaration tells, and the shapes of empty results."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from tests.graph.support import (
    CONSTANTS,
    agree,
    assert_same,
    body_ops,
    data,
    made,
    optimized,
    parse,
    run,
    session,
)

SQUEEZE_IF = """size = Shape<end = 1>(v) single = Equal(size, a1)
    q = If(single) <then_branch = t () => (float[] a) { a = Squeeze(v, a0) },
                    else_branch = e () => (float[] z) { z = Identity(v) }>"""


@pytest.mark.parametrize(
    ("states", "body"),
    [
        ("float[2,3] s", "s2 = Identity(s) out = Add(s, v)"),
        ("float[] s", "s2 = Neg(s) k = Cast<to = 1>(s) out = Add(k, v)"),
        ("float[] s", "s2 = Neg(s) k = Identity(s) out = Add(k, v)"),
        ("float[] s", "s2 = Neg(s) k = Slice(s, a0, end) out = Add(k, v)"),
    ],
)
def test_a_rank_that_only_a_declaration_tells_is_kept(states, body):
    declared = "<float[2,3] k, float[2,3] s2>" if "k =" in body else ""
    proto = parse(f"""g (float[6] flat, int64[K] size, float[T,3] x) => (float[?,?,?] y)
        {CONSTANTS} {{ s0 = Reshape(flat, size)
        s9, y = Scan(s0, x) <num_scan_inputs = 1, body = b ({states}, float[3] v)
            => (float[2,3] s2, float[] out) {declared} {{ {body} }}> }}""")
    agree(proto, {"flat": data(6), "size": [2, 3], "x": data(4, 3)})


def test_a_scans_state_has_a_rank_even_after_an_if_that_squeezes():
    proto = parse(f"""g (float[T,B,3] x, float[3] s0) => (float[3] y, float[?,3] z) {CONSTANTS} {{
        y, z = Scan(s0, x) <num_scan_inputs = 1, body = b (float[3] s, float[B,3] v)
            => (float[3] s2, float[] out) <float[3] q> {{
            {SQUEEZE_IF} s2 = Add(s, q) out = Neg(q) }}> }}""")
    agree(proto, {"x": data(4, 1, 3), "s0": data(3)})


def stacking(kind, step, declared="float[?,?,?]"):
    if kind == "Loop":
        node = f"""size = Shape(x) n = Gather(size, o) y = Loop(n, "") <body = b (int64 i, bool c)
            => (bool c, {declared} out) {{ v = Gather(x, i) {step} }}>"""
    else:
        node = f"""y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [-1],
            body = b (float[?,2,?] v) => ({declared} out) {{ {step} }}>"""
    return parse(
        f"g (float[T,B,2,W] x, float[W,5] w) => (float[?,?,?,?] y) {CONSTANTS} {{ {node} }}", 20, 9
    )


STEPS = [
    "u = Constant<value_floats = [1.0, 1.0, 1.5]>() r = Resize(v, , u) out = Neg(r)",
    "k = Constant<value = float[2,1,2] {1, 2, 3, 4}>() out = ConvTranspose<strides = [2]>(v, k)",
    "k = Shape<end = 1>(w) to = Concat<axis = 0>(back, k, a1) out = Reshape(v, to)",
    """words = Cast<to = 8>(v) k = Constant<value = string {"0"}>() r = StringConcat(words, k)
        out = Cast<to = 1>(r)""",
    "out = MaxPool<kernel_shape = [2], strides = [2]>(v)",
    "out = com.microsoft.FusedMatMul<alpha = 0.5>(v, w)",
    "r = com.microsoft.TransposeMatMul(v, w) s = Shape(r) e = Expand(r, s) out = Tanh(e)",
    """q, s, z = DynamicQuantizeLinear(v) p, t, u = DynamicQuantizeLinear(w)
        m = MatMulInteger(q, p, z, u) out = Cast<to = 1>(m)""",
    "r = com.microsoft.UnfoldTensor<size = 2, dim = 2>(v) out = ReduceMax<keepdims = 0>(r, back)",
]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_no_steps_give_the_shape_that_one_step_does(kind, step):
    proto = stacking(kind, step.replace(", ,", ', "",'))
    stock, ours = session(proto), session(optimized(proto)[0])
    for batch, width in (3, 4), (1, 6):
        x, w = data(2, batch, 2, width), data(width, 5)
        (want,) = stock.run(None, {"x": x, "w": w})
        assert_same(ours.run(None, {"x": x, "w": w}), [want])
        none = want[:0] if kind == "Loop" else want[..., :0]
        assert_same(ours.run(None, {"x": x[:0], "w": w}), [none])
    assert ours.run(None, {"x": data(0, 0, 2, 0), "w": data(3, 5)})[0].size == 0


def test_a_dry_run_is_not_made_where_the_data_choose_an_index():
    step = """u = ArgMax<axis = 2>(v) k = Gather(w, u) r = NonZero(k) f = Cast<to = 1>(r)
        out = Unsqueeze(f, a0)"""
    model, _ = optimized(stacking("Loop", step))
    assert run(model, x=data(0, 3, 2, 4), w=data(0, 5))[0].shape == (0, 1, 4, 0)


def test_a_declared_size_stands_for_one_that_is_not_proved():
    proto = parse(f"""g (float[L] x, int64 n) => (float[?,?] y) {CONSTANTS} {{
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[2] out) {{
            from = Add(i, a0) to = Add(i, a2) out = Slice(x, from, to) }}> }}""")
    agree(proto, {"x": data(1), "n": 0}, {"x": data(5), "n": 3})
    assert run(optimized(proto)[0], x=data(1), n=1)[0].shape == (1, 1)


def test_states_that_are_broadcast_give_the_first_pieces_shape():
    proto = parse("""g (float[A,3] a, float[B,3] b, int64 n) => (float[?,?,3] y) {
        p, y = Loop(n, "", a) <body = g (int64 i, bool c, float[?,3] s)
            => (bool c, float[?,3] s2, float[?,3] s2) { s2 = Add(s, b) }> }""")
    assert run(optimized(proto)[0], a=data(1, 3), b=data(4, 3), n=0)[0].shape == (0, 4, 3)


@pytest.mark.parametrize("loops", ["helpers", "auto"])
def test_outputs_have_the_sizes_that_ort_would_infer(loops):
    proto = parse("""g (float[T,2,W] x) => (float[T,B,?] y, z) {
        y, z = Scan(x) <num_scan_inputs = 1, body = b (float[2,W] v) => (float[] p, float[] q)
            { p = Neg(v) q = Abs(v) }> }""")
    shapes = [
        out.shape for out in oh.InferenceSession(proto, device="cpu", loops=loops).get_outputs()
    ]
    assert shapes == [out.shape for out in session(proto).get_outputs()] == [["T", 2, "W"]] * 2


@pytest.mark.parametrize(
    "step",
    [
        "out = Sub(f, p) p1 = Add(out, v) v1 = Neg(out)",
        "p1 = Add(p, f) v1 = Neg(v) out = com.microsoft.TransposeMatMul(f, w)",
        """p1 = Add(p, f) v1 = Neg(v) out = If(flag) <
            then_branch = t () => (float[?,3] a) { a = Neg(p) },
            else_branch = e () => (float[?,3] z) { z = Neg(f) }>""",
    ],
)
def test_a_scans_axes_reach_the_transpose_slot(step):
    proto = parse(f"""g (float[A,3] p0, float[B,3] v0, float[C,T,3] x, float[3,3] w, bool flag)
        => (float[?,?,3] y, float[?,3] v9) {{
        p9, v9, y = Scan(p0, v0, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_output_axes = [1], body = b (float[?,3] p, float[?,3] v, float[?,3] f)
            => (float[?,3] p1, float[?,3] v1, float[?,3] out) {{ {step} }}> }}""")

    def feeds(batch):
        states = {"p0": data(batch, 3), "v0": data(batch, 3, seed=1), "x": data(batch, 5, 3)}
        return {**states, "w": data(3, 3), "flag": np.array(True)}

    ours = oh.InferenceSession(proto, device="cpu", loops="helpers")
    assert_same(ours.run(None, feeds(4)), session(proto).run(None, feeds(4)))
    assert ours.report().counts["transpose"] == 2
    assert_same(session(optimized(proto)[0]).run(None, feeds(0)), [data(0, 5, 3), data(0, 3)])


def test_pieces_that_the_data_may_leave_empty():
    proto = parse("""g (int64[2,T,3] x) => (int64[?,?,?] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b (int64[2,3] v) => (int64[2,?] out) { out = NonZero(v) }> }""")
    model, _ = optimized(proto)
    for fill, count in (0, 0), (1, 6):
        assert run(model, x=np.full((2, 4, 3), fill))[0].shape == (2, 4, count)


def test_scans_nest_as_deep_as_the_limit():
    node = "o14 = Add(s14, v14)"
    for k in range(14, 0, -1):
        node = f"""o{k - 1} = Scan(s{k - 1}, x) <num_scan_inputs = 1, scan_input_axes = [1],
            body = b (float[] s{k}, float[] v{k}) => (float[] o{k}) {{ {node} }}>"""
    proto = parse(f"g (float[4] s0, float[B,T] x) => (float[4] o0) {{ {node} }}")
    ours = oh.InferenceSession(proto, device="cpu", loops="helpers")
    assert_same(ours.run(None, {"s0": data(4), "x": data(4, 1)}), [2 * data(4)])


@pytest.mark.parametrize(
    ("attribute", "word"),
    [
        ("scan_input_directions = [2]", "direction"),
        ("scan_output_directions = [-1]", "direction"),
        ("scan_input_axes = [3]", "ax"),
        ("scan_output_axes = [-4]", "ax"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_a_scans_invalid_attribute_is_named(attribute, word, where):
    proto = parse(f"""g (float[T,B,2] x) => (float[?,?,?] y) {{ y = Scan(x) <num_scan_inputs = 1,
        {attribute}, body = b (float[?,2] v) => (float[?,2] out) {{ out = Neg(v) }}> }}""")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    with pytest.raises(Exception, match=word):
        oh.InferenceSession(proto, options, device=where).run(None, {"x": data(3, 2, 2)})


@pytest.mark.parametrize(
    "step",
    [
        "q = Squeeze(v) h2 = Add(h, q)",
        f"{SQUEEZE_IF} h2 = Add(h, q)",
        "q = com.microsoft.QuickGelu(v) h2 = Add(h, q)",
        "u = com.microsoft.ExpandDims(v, zero) q = Squeeze(u, a0) h2 = Add(h, q)",
    ],
)
@pytest.mark.parametrize("axis", [1, -1])
def test_a_stacked_list_needs_no_known_rank(step, axis):
    proto = parse(f"""g (float[B,T,3] x, float[B,3] h0, int64 n) => (float[?,?,?] y) {CONSTANTS} {{
        s0 = SequenceConstruct(h0) zero = Constant<value = int32 {{0}}>()
        h9, s9 = Loop(n, "", h0, s0) <body = b (int64 i, bool c, float[] h, seq(float[]) s)
            => (bool c, float[] h2, seq(float[]) s2) {{
            v = Gather<axis = 1>(x, i) {step} s2 = SequenceInsert(s, h2) }}>
        y = ConcatFromSequence<axis = {axis}, new_axis = 1>(s9) }}""")
    cases = [{"x": data(b, 4, 3), "h0": data(b, 3), "n": n} for b in (1, 2) for n in (0, 4)]
    agree(proto, *cases)
    assert "SequenceInsert" not in body_ops(optimized(proto)[0])


def test_a_sequence_map_is_rewritten_as_a_loop():
    proto = parse("""g (float[N,3] x, float[3] w) => (float[?,3] y, float[3,?] z) {
        rows = SplitToSequence<keepdims = 0>(x)
        a, b = SequenceMap(rows, w, rows) <body = f (float[3] p, float[3] q, float[3] r)
            => (float[3] s, float[3] r) { t = Mul(p, q) s = Add(t, r) }>
        c = SequenceMap(b) <body = h (float[3] u) => (float[3] v) { v = Neg(u) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(a)
        z = ConcatFromSequence<axis = 1, new_axis = 1>(c) }""")
    model, records = optimized(proto, strict=True)
    assert {"sequence-map", "list", "unbind"} <= made(records)
    assert not {"SequenceInsert", "SequenceAt"} & body_ops(model)
    x, w = data(5, 3), data(3, seed=1)
    assert_same(run(model, x=x, w=w), [x * w + x, -x.T])


@pytest.mark.parametrize("opset", [19, 21])
def test_eight_bit_floats_are_measured_in_any_opset(opset):
    text = """g (float[T,W] x, int64 n) => (float[?,?] y, float[?,?] z) {
        s = Cast<to = 17>(x)
        t = Scan(s) <num_scan_inputs = 1, scan_input_axes = [1],
            body = b (float8e4m3fn[?] p) => (float8e4m3fn[?] q) { q = Identity(p) }>
        u = Loop(n, "") <body = g (int64 i, bool c) => (bool c, float8e4m3fn[?] v) {
            r = Gather(x, i) v = Cast<to = 17>(r) }>
        y = Cast<to = 1>(t) z = Cast<to = 1>(u) }"""
    ours = session(optimized(parse(text, opset, 10))[0])
    for x in data(2, 3), data(0, 3):
        assert_same(ours.run(None, {"x": x, "n": np.array(len(x))}), [x.T, x])
