"""What PyTorch, TensorFlow and Paddle write for assignments and appends, and input products."""

import numpy as np
import pytest
from onnx import numpy_helper

import ortgpu_helpers as oh
from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.graph import io, ops
from ortgpu_helpers.graph.analysis import Analysis
from ortgpu_helpers.graph.rewrite import blocks, hoist_input_products, input_products
from tests.graph.support import (
    CONSTANTS,
    agree,
    assert_same,
    body_ops,
    carrying,
    data,
    either,
    made,
    optimized,
    parse,
    refusals,
    run,
)


def places(name, mask):
    return f"{name}_t = NonZero({mask}) {name} = Transpose<perm = [1, 0]>({name}_t)"


def assigning(mask, value="picked = GatherND(b, at)", spread="Identity(m)", kind="float"):
    """`s[m] = b[m]` as PyTorch exports it."""
    return carrying(
        f"""b = Gather(x, i) {mask} {places("at", "m")} {value} size = Shape(s) wide = {spread}
        full = Expand(wide, size) {places("to", "full")} flat = Reshape(picked, back)
        count = Shape<end = 1>(to) some = Slice(flat, a0, count) s2 = ScatterND(s, to, some)""",
        f", {kind}[T,?,3] x",
        f"{kind}[?,3]",
    )


ROWS = "p = ReduceSum<keepdims = 0>(b, a1) q = ReduceSum<keepdims = 0>(s, a1) m = Less(p, q)"


@pytest.mark.parametrize(
    "proto",
    [
        assigning("m = Less(b, s)"),
        assigning(ROWS, spread="Unsqueeze(m, a1)"),
        assigning(
            "m = Less(b, s)",
            "u = GatherND(b, at) v = GatherND(s, at) k = Cast<to = 1>(i) w = Mul(v, k)"
            " picked = Add(u, w)",
        ),
    ],
)
def test_a_masked_assignment_is_a_where(proto):
    cases = [{"y0": data(b, 3), "n": 4, "x": data(4, b, 3, seed=1)} for b in (0, 1, 5)]
    assert "masked-assignment" in made(agree(proto, *cases))
    assert not {"NonZero", "ScatterND"} & body_ops(optimized(proto)[0])


def test_a_masked_assignment_of_truth_values_or_to_fewer_rows():
    x = data(4, 5, 3, seed=1)
    truths = {"y0": data(5, 3) > 0, "n": 4, "x": x > 0}
    assert "masked-assignment" in made(agree(assigning("m = Xor(b, s)", kind="bool"), truths))
    x[:, 1:] = 9
    agree(assigning("m = Less(b, s)"), {"y0": data(1, 3), "n": 4, "x": x})


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("float", f"other = Not(m) {places('not', 'other')} picked = GatherND(b, not)"),
        ("float", "u = GatherND(b, at) picked = CumSum(u, o)"),
        ("int64", "u = GatherND(b, at) picked = Div(two, u)"),
    ],
)
def test_an_assignment_of_anything_else_stays(kind, value):
    assert "masked-assignment" not in made(
        optimized(assigning("m = Less(b, s)", value, kind=kind))[1]
    )


PADDLE = """room = Constant<value_int = 4>() next = Add(i, one) stop = Min(next, room)
    from = Unsqueeze(i, a0) to = Unsqueeze(stop, a0) part = Slice(s, from, to, a1)
    size = Shape(part) row = Gather(x, i) {} wide = Unsqueeze(v, a1) new = Expand(wide, size)
    steps = Range(i, stop, one) axes = Constant<value_ints = [1, -1, 1]>()
    column = Reshape(steps, axes) batch = Gather(size, a0)
    times = Concat<axis = 0>(batch, a1, a2) at = Tile(column, times)
    s2 = ScatterElements<axis = 1>(s, at, new)"""


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        ("v = Neg(row)", "scatter"),
        ("all = ReduceSum<keepdims = 0>(s, a1) v = Add(row, all)", "clipped-write"),
    ],
)
def test_a_write_that_paddle_clips_at_the_end(step, rule):
    proto = carrying(PADDLE.format(step), ", float[T,3,2] x", "float[3,4,2]")
    cases = [{"y0": data(3, 4, 2), "n": n, "x": data(6, 3, 2, seed=1)} for n in (0, 2, 4, 6)]
    assert rule in made(agree(proto, *cases))
    model = io.load(optimized(proto)[0])
    analysis = Analysis.of(model)
    (node,) = analysis.loops
    sizes = [size for value in ops.values(ops.body(node)) for size in analysis[value].shape]
    assert not any(map(sym.symbols, sizes))


def counted(step, first, stride):
    """TensorFlow's int32 counter `k`, and its way to write `tensor[index]`."""

    def at(name, tensor, index):
        return f"""{name}_a = Unsqueeze({index}, a0)
            {name}_r = Slice({tensor}, {name}_a, far, z, far) {name} = Squeeze({name}_r, a0)"""

    return parse(f"""g (float[T,2] x, float[U,2] y0, int32 k0, int64 n) => (float[?,2] y)
        {CONSTANTS} {{ far = Constant<value = int32[1] {{1000000000}}>() z = Cast<to = 6>(a0)
        by = Constant<value = int32 {{{stride}}}>() first = {first}
        k9, y = Loop(n, "", first, y0) <body = b (int64 i, bool c, int32 k, float[?,2] s)
            => (bool c, int32 k2, float[?,2] s2) {{
            k2 = Add(k, by) before = Sub(k, by) {at("row", "x", "k")}
            {step.replace("LAST", at("old", "s", "before"))} }}> }}""")


SCATTER = """wide = Cast<to = 7>(k) at = Unsqueeze(wide, a01) new = Unsqueeze(v, a0)
    s2 = ScatterND(s, at, new)"""
GROW = "new = Unsqueeze(v, a0) s2 = Concat<axis = 0>(s, new)"


@pytest.mark.parametrize(
    ("step", "first", "stride", "k0", "rule"),
    [
        (f"v = Neg(row) {SCATTER}", "Identity(k0)", 1, -2, "scatter"),
        (f"v = Neg(row) {SCATTER}", "Cast<to = 6>(o)", 2, 0, "scatter"),
        (f"LAST v = Add(old, row) {SCATTER}", "Cast<to = 6>(one)", 1, 0, "scatter"),
        (f"LAST v = Add(old, row) {SCATTER}", "Identity(k0)", -1, 3, "scatter"),
        (f"LAST v = Add(old, row) {GROW}", "Cast<to = 6>(one)", 1, 0, None),
        (f"v = Neg(row) {GROW}", "Identity(k0)", 1, -9, "concat"),
    ],
)
def test_a_loop_with_an_int32_counter(step, first, stride, k0, rule):
    given = {"x": data(6, 2), "y0": data(6, 2, seed=1), "k0": np.int32(k0)}
    rules = made(agree(counted(step, first, stride), *({**given, "n": n} for n in (0, 3))))
    assert "index-slice" in rules and rules & {"scatter", "concat"} == {rule} - {None}


@pytest.mark.parametrize("length", [1, 3])
def test_a_tensor_that_starts_as_a_slice_is_read_by_the_counter(length):
    proto = parse(f"""g (float[T,2] x, int64 n) => (float[?,2] y) {CONSTANTS} {{
        y0 = Slice(x, a0, a2) y = Loop(n, "", y0) <body = b (int64 i, bool c, float[?,2] s)
            => (bool c, float[?,2] s2) {{ old = Gather(s, i) v = Add(old, old) {GROW} }}> }}""")
    assert "concat" in made(agree(proto, {"x": data(length, 2), "n": 5}))


def appending(kind, add, read="", after=""):
    """Each step has a row `v`, and whether it is `wanted`. A second output is stacked as well."""
    listed = kind.startswith("seq")
    return parse(f"""g (float[T,W] x, float limit, bool go) => (float[?,?] y, float[?] z)
        {CONSTANTS} {{
        size = Shape(x) n = Gather(size, o) top = Gather(x, a0) nought = Sub(limit, limit)
        s0 = {"SequenceConstruct(top)" if listed else "Identity(top)"}
        s9, z = Loop(n, go, s0) <body = b (int64 i, bool c, {kind} s)
            => (bool on, {kind} s2, float sum) {{
            j = Add(i, a0) row = Gather(x, j) {read or "v = Neg(row)"}
            sum = ReduceSum<keepdims = 0>(v) wanted = Greater(sum, nought)
            t = Cast<to = 1>(i) on = Less(t, limit) {add} }}>
        {after or ("y = ConcatFromSequence<axis = 0>(s9)" if listed else "y = Identity(s9)")} }}""")


LIST, TENSOR = "seq(float[])", "float[?,?]"
SOME = "k = Mod(j, a2) twice = Concat<axis = 0>(v, v) some = Slice(twice, k, a2, a0)"
INNER = """k = Mod(i, two) s2 = Loop(k, "", s) <body = e (int64 m, bool d, seq(float[]) r)
    => (bool d, seq(float[]) r2) {
    u = SequenceAt(r, last) w = Sub(v, u) r2 = SequenceInsert(r, w) }>"""
MAYBE = either("s2", "wanted", "SequenceInsert(s, v)", "Identity(s)", LIST)


@pytest.mark.parametrize(
    "proto",
    [
        appending(LIST, MAYBE),
        appending(LIST, MAYBE, "m = SequenceLength(s) f = Cast<to = 1>(m) v = Mul(row, f)"),
        appending(
            LIST, MAYBE, after="l = SequenceInsert(s9, top) y = ConcatFromSequence<axis = -1>(l)"
        ),
        appending(LIST, f"{SOME} s2 = SequenceInsert(s, some)"),
        appending(LIST, INNER),
        appending(TENSOR, f"{SOME} s2 = Concat<axis = 0>(s, some)"),
        appending(
            TENSOR,
            either("s2", "wanted", "Concat<axis = 0>(s, v)", "Identity(s)"),
            "far = Sub(back, a2) tail = Slice(s, far, end, a0) "
            "u = ReduceMin(tail, a0) v = Sub(row, u)",
        ),
    ],
)
def test_conditional_and_ragged_appends_run_in_blocks(proto):
    block = blocks.BLOCK
    runs = [
        (1, 9, True),
        (5, 9, False),
        (2 * block, 999, True),
        (99, block - 1, True),
        (99, 70, True),
    ]
    cases = [{"x": data(n, 3), "limit": np.float32(limit), "go": go} for n, limit, go in runs]
    assert "blocks" in made(agree(proto, *cases))
    assert "blocks" not in made(optimized(optimized(proto)[0])[1])


def test_a_tensor_that_the_body_reads_whole_is_not_split():
    read = "u = ReduceMin(s, a0) v = Sub(row, u)"
    proto = appending(TENSOR, f"{SOME} s2 = Concat<axis = 0>(s, some)", read)
    assert not made(optimized(proto)[1]) & {"blocks", "concat"}


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_small_pieces_that_some_steps_skip_are_a_scan_output(where):
    add = either("s2", "wanted", "SequenceInsert(s, i)", "Identity(s)", "seq(int64)")
    proto = parse(f"""g (bool[T] x) => (int64[?] y) {{ n = Size(x) s0 = SequenceEmpty<dtype = 7>()
        s9 = Loop(n, "", s0) <body = b (int64 i, bool c, seq(int64) s) => (bool c, seq(int64) s2) {{
            wanted = Gather(x, i) {add} }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(s9) }}""")
    ours, x = oh.InferenceSession(proto, device=where, loops="helpers"), data(50) > 0
    assert_same(ours.run(None, {"x": x}), [np.flatnonzero(x)])
    assert ours.report().counts["concat_output"] == 2


def recurrent(product, take="v = Gather<axis = 1>(x, i)", batch=2, on="c"):
    body = f"{product} h2 = Sign(z) out = Neg(h2)"
    node = f"""Loop(n, "", h0) <body = b (int64 i, bool c, float[?,4] h)
        => (bool on, float[?,4] h2, float[?,4] out) {{ on = Identity({on}) {take} {body} }}>"""
    if not take:
        node = f"""Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], body = b (float[?,4] h, float[?,3] v)
            => (float[?,4] h2, float[?,4] out) {{ {body} }}>"""
    proto = parse(f"""g (float[{batch},T,3] x, float[{batch},4] h0, int64 n, bool more)
        => (float[?,?,4] y) {CONSTANTS} {{ h9, y = {node} }}""")
    shapes = {"w": (3, 4), "wt": (4, 3), "both": (7, 4), "three": (4, 11), "bias": (4,)}
    for name, shape in shapes.items():
        proto.graph.initializer.append(numpy_helper.from_array(data(*shape, seed=2), name))
    return proto


PLAIN = "p = MatMul(v, w) z = Add(p, h)"


@pytest.mark.parametrize(
    "proto",
    [
        recurrent(PLAIN),
        recurrent(PLAIN, take=""),
        recurrent(PLAIN, "j = Add(i, a1) r = Gather<axis = -2>(x, j) v = Squeeze(r, a1)"),
        recurrent(PLAIN, "top = Sub(n, one) j = Sub(top, i) v = Gather<axis = 1>(x, j)"),
        recurrent("p = Gemm<transB = 1, alpha = 2.0, beta = 3.0>(v, wt, bias) z = Add(p, h)"),
        recurrent("z = Gemm(v, w, h)"),
        recurrent("j = Concat<axis = -1>(v, h) z = MatMul(j, both)", take=""),
        recurrent(
            "j = Concat<axis = 1>(h, v, h) z = Gemm<transB = 1, alpha = 2.0>(j, three, bias)"
        ),
    ],
)
def test_input_products_are_done_before_the_loop(proto, monkeypatch):
    monkeypatch.setattr(input_products, "_MIN_WEIGHT_ELEMENTS", 12)
    given = {"h0": data(2, 4), "more": True}
    cases = [{**given, "x": data(2, 5, 3, seed=1), "n": n} for n in (1, 4)]
    assert "input-product" in made(agree(proto, *cases))
    model = io.load(optimized(proto)[0])
    analysis = Analysis.of(model)
    (node,) = analysis.loops
    products = [x for x in ops.body(node) if x.op_type in ("Gemm", "MatMul")]
    assert all(analysis[x.inputs[0]].shape[-1] in (4, 8) for x in products)
    assert_same(run(io.to_proto(model), **given, x=data(2, 0, 3), n=0), [data(0, 2, 4)])


def test_input_products_stay_where_they_would_not_pay(monkeypatch):
    assert not hoist_input_products(io.load(recurrent(PLAIN)))
    monkeypatch.setattr(input_products, "_MIN_WEIGHT_ELEMENTS", 12)
    assert made(hoist_input_products(io.load(recurrent(PLAIN)))) == {"input-product"}
    assert not hoist_input_products(io.load(recurrent(PLAIN, batch=64)))
    assert not hoist_input_products(io.load(recurrent(PLAIN, on="more")))
    assert "batch size" in refusals(hoist_input_products(io.load(recurrent(PLAIN, batch="B"))))


@pytest.mark.parametrize(
    ("depth", "width", "squeeze"), [(16, 1, "Squeeze(r)"), (1, 16, "Squeeze(r, back)")]
)
def test_an_input_product_keeps_its_last_axis_through_a_squeeze(depth, width, squeeze, monkeypatch):
    monkeypatch.setattr(input_products, "_MIN_WEIGHT_ELEMENTS", 12)
    proto = parse(f"""g (float[T,{depth}] x, float[{depth},{width}] w, int64 n) => (float[?,?] y)
        {CONSTANTS} {{ y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[?] p) {{
            j = Add(i, a0) r = Gather(x, j) v = {squeeze} p = MatMul(v, w) }}> }}""")
    agree(proto, {"x": data(5, depth), "w": data(depth, width, seed=1), "n": 5})


def test_a_slice_that_gives_a_squeeze_its_axes_is_no_index():
    body = """table = Constant<value_ints = [0, -1, 1]>() axes = Slice(table, a0, a2)
        ends = Constant<value_ints = [0, -1]>()
        wide = Unsqueeze(s, ends) v = Squeeze(wide, axes) s2 = Add(v, s)"""
    assert "index-slice" not in made(agree(carrying(body), {"y0": data(2, 3), "n": 2}))


def test_a_branch_may_slice_from_a_counter_that_has_wrapped():
    read = "start32 = Unsqueeze(k, a0) r = Slice(x, start32, stop, axis); Squeeze(r, a0)"
    proto = parse(f"""g (float[T,2] x, float[2] y0, int64 n) => (float[?,2] y) {CONSTANTS} {{
        k0 = Constant<value = int32 {{{2**31 - 2}}}>() by = Cast<to = 6>(one) zero = Cast<to = 6>(o)
        stop = Cast<to = 6>(a1) axis = Cast<to = 6>(a0)
        k9, y = Loop(n, "", k0) <body = b (int64 i, bool c, int32 k)
            => (bool c, int32 k2, float[2] v) {{ k2 = Add(k, by) wrapped = Less(k, zero)
            {either("v", "wrapped", read, "Identity(y0)", "float[2]")} }}> }}""")
    assert "index-slice" in made(agree(proto, {"x": data(3, 2), "y0": data(2, seed=1), "n": 4}))


@pytest.mark.parametrize("last", ["Identity(s9)", "SequenceInsert(s9, x)"])
def test_a_join_in_a_branch_does_not_prove_that_pieces_have_one_shape(last):
    join = f"l = {last} j = ConcatFromSequence<axis = 0, new_axis = 1>(l); Reshape(j, back)"
    proto = parse(f"""g (float[T] x, int64 n, bool join) => (float[?] y) {CONSTANTS} {{
        s0 = SequenceEmpty()
        s9 = Loop(n, "", s0) <body = b (int64 i, bool c, {LIST} s) => (bool c, {LIST} s2) {{
            stop = Add(i, a1) v = Slice(x, a0, stop) s2 = SequenceInsert(s, v) }}>
        {either("y", "join", join, "Neg(x)", "float[?]")} }}""")
    agree(proto, {"x": data(3), "n": 3, "join": False}, {"x": data(1), "n": 3, "join": True})
