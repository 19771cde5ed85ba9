"""Each rewrite against NumPy, with the cases in which it must hold back."""

import numpy as np
import pytest

import ortgpu_helpers as oh
from tests.graph.support import (
    CONSTANTS,
    assert_same,
    body_ops,
    data,
    made,
    optimized,
    parse,
    refusals,
    run,
)


def summing(
    kind, first, add, finish, *, trips="length", opset=18, read="", outputs="float[?,?,?] y"
):
    """A running sum over axis 1 of `x`, read as TorchScript does. `add` stores `h2` in `s`."""
    read = read or "all = Slice(x, a0, end, a0) row = Gather<axis = 1>(all, i)"
    return parse(
        f"""g (float[B,T,3] x, int64 n) => ({outputs}) {CONSTANTS} {{
            shape = Shape(x) length = Gather(shape, one)
            total = ReduceSum<keepdims = 0>(x, a1) h0 = Sub(total, total) {first}
            h9, s9 = Loop({trips}, "", h0, s0) <body = b (int64 i, bool c, float[?,?] h, {kind} s)
                => (bool c2, float[?,?] h2, {kind} s2) {{
                c2 = Identity(c) {read} h2 = Add(h, row) {add} }}>
            {finish} }}""",
        opset,
    )


def listing(finish="y = ConcatFromSequence<axis = 1, new_axis = 1>(s9)", first="", **keywords):
    add = keywords.pop("add", "s2 = SequenceInsert(s, h2)")
    return summing("seq(float[])", f"s0 = SequenceEmpty() {first}", add, finish, **keywords)


def filling(index="t = Identity(i)", **keywords):
    add = f"""{index} old = Gather<axis = 1>(s, t) size = Shape(old) new = Expand(h2, size)
        now = Shape(s) batch = Gather(now, o) rows = Range(o, batch, one)
            column = Unsqueeze(rows, a1)
        both = Add(column, t) lead = Shape(both) times = Expand(t, lead)
        left = Unsqueeze(column, back) right = Unsqueeze(times, back)
            at = Concat<axis = -1>(left, right)
        rest = Slice(now, a2, end) to = Concat<axis = 0>(lead, rest) piece = Reshape(new, to)
        s2 = ScatterND(s, at, piece)"""
    return summing("float[?,?,?]", "s0 = Neg(x)", add, "y = Identity(s9)", **keywords)


def growing(**keywords):
    add = "piece = Unsqueeze(h2, a1) s2 = Concat<axis = 1>(s, piece)"
    return summing("float[?,?,?]", "s0 = Slice(x, a0, a0, a1)", add, "y = Identity(s9)", **keywords)


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("shape", [(2, 5, 3), (1, 1, 3), (2, 0, 3), (0, 4, 3)])
@pytest.mark.parametrize(
    ("build", "rule"), [(listing, "list"), (filling, "scatter"), (growing, "concat")]
)
def test_collected_results_become_a_scan_output(build, rule, shape, opset):
    model, records = optimized(build(opset=opset), strict=True)
    assert {rule, "whole-slice"} <= made(records)
    assert body_ops(model) <= {"Add", "Constant", "Gather", "Identity", "Unsqueeze"}
    assert_same(run(model, x=data(*shape), n=0), [data(*shape).cumsum(1)])


@pytest.mark.parametrize("build", [listing, filling, growing])
@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_they_reach_concat_output(build, where):
    x = data(2, 5, 3)
    for optimize, calls in ((True, 1), (False, 0)):
        session = oh.InferenceSession(build(), device=where, loops="helpers", optimize=optimize)
        assert_same(session.run(None, {"x": x, "n": np.array(0)}), [x.cumsum(1)])
        assert session.report().counts["concat_output"] == calls


def test_a_buffer_filled_backwards_or_in_part_keeps_its_other_elements():
    model, records = optimized(filling("t = Sub(last, i)", trips="n"))
    x = data(2, 5, 3)
    for n in range(6):
        want = -x
        want[:, 5 - n :] = x.cumsum(1)[:, :n][:, ::-1]
        assert_same(run(model, x=x, n=n), [want])
    assert "scatter" in made(records)


def test_an_index_out_of_range_still_raises():
    model, records = optimized(filling("t = Add(i, n)"))
    assert "scatter" in made(records)
    with pytest.raises(Exception, match="out of data bounds"):
        run(model, x=data(2, 5, 3), n=1)


def test_a_list_that_is_an_output_stays_and_says_why():
    model, records = optimized(listing("y = Identity(s9)", outputs="seq(float[]) y"))
    assert "the list itself is an output" in refusals(records)
    assert_same(run(model, x=data(2, 4, 3), n=0)[0], data(2, 4, 3).cumsum(1).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("split", "read"),
    [
        ("<axis = 1, keepdims = 0>(x)", "row = SequenceAt(parts, i)"),
        ("<axis = -2, keepdims = 0>(x, one)", "row = SequenceAt(parts, i)"),
        ("<axis = 1>(x, one)", "part = SequenceAt(parts, i) row = Squeeze(part, a1)"),
    ],
)
def test_unbind_becomes_indexing(split, read):
    first = f"parts = SplitToSequence{split} count = SequenceLength(parts) more = Add(count, n)"
    proto = listing(first=first, read=read, trips="more")
    repaired, _ = optimized(proto, speed=False, strict=True)
    assert_same(run(repaired, x=data(2, 4, 3), n=0), [data(2, 4, 3).cumsum(1)])
    model, records = optimized(proto, strict=True)
    assert "unbind" in made(records)
    assert not [node for node in model.graph.node if "Sequence" in node.op_type]
    assert_same(run(model, x=data(2, 4, 3), n=0), [data(2, 4, 3).cumsum(1)])
    with pytest.raises(Exception, match="out of data bounds"):
        run(model, x=data(2, 4, 3), n=1)


@pytest.mark.parametrize(
    ("arguments", "taken"),
    [
        ("a1, end, a1", np.s_[:, 1:]),
        ("a0, back, a1", np.s_[:, :-1]),
        ("a0, end, a1, a2", np.s_[:, ::2]),
        ("back, start, a1, back", np.s_[:, ::-1]),
    ],
)
def test_a_slice_that_drops_or_reorders_is_kept(arguments, taken):
    read = f"some = Slice(x, {arguments}) row = Gather<axis = 1>(some, i)"
    model, records = optimized(listing(read=read, trips="n"))
    assert "whole-slice" not in made(records)
    assert_same(run(model, x=data(2, 5, 3), n=3), [data(2, 5, 3)[taken][:, :3].cumsum(1)])


def repeated(work, trips="n"):
    return parse(f"""g (float[N] x, float[M] w, int64 n, int64 k) => (float[?] y)
        <int64 three = {{3}}> {{
        y = Loop({trips}, "", x) <body = b (int64 i, bool c, float[?] h)
            => (bool c2, float[?] h2) {{
            c2 = Identity(c) {work} h2 = Add(h, t) }}> }}""")


def test_invariant_work_moves_out():
    model, _ = optimized(repeated("a = Abs(x) t = Mul(a, x)"))
    x = data(4)
    assert not body_ops(model) & {"Abs", "Mul"}
    assert_same(run(model, x=x, w=x, n=2, k=0), [x + 2 * abs(x) * x])


@pytest.mark.parametrize(
    "work",
    ["t = Gather(w, k)", "t = Mul(x, w)", "q = Div(n, n) t = Cast<to = 1>(q)", "t = MatMul(x, w)"],
)
def test_work_that_could_fail_moves_only_if_the_loop_is_sure_to_run(work):
    model, records = optimized(repeated(work))
    assert "could fail" in refusals(records)
    assert_same(run(model, x=data(4), w=data(3), n=0, k=7), [data(4)])
    assert body_ops(optimized(repeated(work, "three"))[0]) <= {"Add", "Constant", "Identity"}


def test_random_numbers_are_drawn_in_each_iteration():
    assert "RandomUniformLike" in body_ops(
        optimized(repeated("t = RandomUniformLike(x)", "three"))[0]
    )


@pytest.mark.parametrize("opset", [9, 10, 11, 18])
def test_dead_and_invariant_state_go_in_any_opset(opset):
    unsqueeze = "Unsqueeze<axes = [0]>(row)" if opset < 13 else "Unsqueeze(row, axes)"
    model, records = optimized(
        parse(
            f"""g (float[T,2] x, int64 n) => (float[?,2] y) <int64[1] axes = {{0}}> {{
            dead, same, y = Loop(n, "", x, x, x) <body = b (int64 i, bool c, float[?,2] d,
                float[?,2] w, float[?,2] s)
                    => (bool c2, float[?,2] d2, float[?,2] w2, float[?,2] s2) {{
                c2 = Identity(c) d2 = Tanh(d) w2 = Identity(w)
                    row = Gather(w, i) piece = {unsqueeze}
                s2 = Concat<axis = 0>(s, piece) }}> }}""",
            opset,
        )
    )
    assert {"dead-state", "invariant-state", "concat"} <= made(records)
    assert not body_ops(model) & {"Tanh", "Concat"}
    for n in (0, 2):
        assert_same(run(model, x=data(3, 2), n=n), [np.concatenate([data(3, 2), data(3, 2)[:n]])])


def scanning(before, after, flip=""):
    flip_in, flip_out = (
        f"Slice({v}, back, start, a0, back)" if flip else f"Identity({v})" for v in "tu"
    )
    return parse(f"""g (float[A,B,C] x) => (float[?,?,?] y) {CONSTANTS} {{
        t = Transpose<perm = {before}>(x) f = {flip_in} size = Shape<start = 1>(t)
            h0 = ConstantOfShape(size)
        h9, u = Scan(h0, f) <num_scan_inputs = 1, body = b (float[?,?] h, float[?,?] row)
            => (float[?,?] h2, float[?,?] out) {{ h2 = Add(h, row) out = Identity(h2) }}>
        r = {flip_out} y = Transpose<perm = {after}>(r) }}""")


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        ([1, 0, 2], [1, 0, 2], 0),
        ([2, 0, 1], [1, 2, 0], 0),
        ([2, 1, 0], [1, 2, 0], 1),
        ([1, 0, 2], [0, 2, 1], 1),
    ],
)
def test_transposes_beside_a_scan_fold_into_its_axes(before, after, left, flip):
    proto = scanning(before, after, flip)
    model, records = optimized(proto)
    assert [node.op_type for node in model.graph.node].count("Transpose") == left
    assert bool(left) == ("reorders the other axes" in refusals(records))
    step = -1 if flip else 1
    for shape in ((2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)):
        want = data(*shape).transpose(before)[::step].cumsum(0)[::step].transpose(after)
        assert_same(run(model, x=data(*shape)), [want])
    session = oh.InferenceSession(proto, device="cpu", loops="helpers")
    session.run(None, {"x": data(2, 3, 4)})
    assert session.report().counts["transpose"] == 2 - left


def test_rewrites_hold_in_an_if_in_a_loop_whose_state_is_the_stacked_list():
    model, records = optimized(
        parse(f"""g (float[B,T] x, int64 n) => (float[?,?] y) {CONSTANTS} {{
        y = Loop(n, "", x) <body = layer (int64 l, bool c, float[?,?] v)
            => (bool c2, float[?,?] v2) {{
            c2 = Identity(c) later = Greater(l, o)
            v2 = If(later) <else_branch = e () => (float[?,?] z) {{ z = Neg(v) }},
            then_branch = t () => (float[?,?] r) {{
                size = Shape(v) length = Gather(size, one) s0 = SequenceEmpty()
                s9 = Loop(length, "", s0) <body = b (int64 i, bool d, seq(float[]) s)
                    => (bool d2, seq(float[]) s2) {{
                    d2 = Identity(d) row = Gather<axis = 1>(v, i) twice = Add(row, row)
                    s2 = SequenceInsert(s, twice, o) }}>
                r = ConcatFromSequence<axis = 1, new_axis = 1>(s9) }}> }}> }}""")
    )
    assert "list" in made(records)
    assert "SequenceInsert" not in body_ops(model)
    assert_same(run(model, x=data(2, 5), n=4), [-8 * data(2, 5)[:, ::-1]])


def test_rewriting_twice_finds_nothing_more():
    for build in (listing, filling, growing):
        once, _ = optimized(build())
        twice, records = optimized(once)
        assert not made(records) & {"list", "scatter", "concat", "hoist"}
        assert_same(run(twice, x=data(2, 0, 3), n=0), [data(2, 0, 3)])


def test_many_loops_in_a_row_are_all_rewritten():
    layer = """size{k} = Shape(x{k}) n{k} = Gather(size{k}, one) e{k} = SequenceEmpty()
        s{k} = Loop(n{k}, "", e{k}) <body = b (int64 i, bool c, seq(float[]) s)
            => (bool c, seq(float[]) s2) {{
            row = Gather<axis = 1>(x{k}, i) y = Neg(row) s2 = SequenceInsert(s, y) }}>
        x{next} = ConcatFromSequence<axis = 1, new_axis = 1>(s{k})"""
    layers = " ".join(layer.format(k=k, next=k + 1) for k in range(21))
    model, _ = optimized(parse(f"g (float[B,T] x0) => (float[?,?] x21) {CONSTANTS} {{ {layers} }}"))
    assert "SequenceInsert" not in body_ops(model)
    assert_same(run(model, x0=data(2, 3)), [-data(2, 3)])
