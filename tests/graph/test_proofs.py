"""Valid models on which a rule would go wrong if it assumed the usual."""

import random

import numpy as np
import onnx
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.analysis import Analysis
from tests.graph.support import (
    CONSTANTS,
    END,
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
    session,
)

WRITE = "at = Unsqueeze(i, a01) row = Unsqueeze(v, a0) s2 = ScatterND({}, at, row)"
IDLE = either("p", "flag", "Identity(s)", "Identity(s)")


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (f"{IDLE} old = Gather(p, i) v = Neg(old) {WRITE.format('p')}", "scatter"),
        (f"{IDLE} j = Sub(i, one) u = Gather(p, j) v = Neg(u) {WRITE.format('p')}", "scatter"),
        (f"{IDLE} u = Gather(p, back) v = Add(u, u) s2 = Concat<axis = 0>(p, v)", "concat"),
    ],
)
def test_a_read_through_an_if_that_passes_the_buffer_on(body, rule):
    case = {"y0": data(4, 2), "n": 3, "flag": True}
    assert rule in made(agree(carrying(body, ", bool flag"), case))


def test_a_list_read_through_an_if_that_passes_it_on():
    idle = either("p", "flag", "Identity(s)", "Identity(s)", "seq(float[2])")
    proto = parse(f"""g (float[2] x, int64 n, bool flag) => (float[?] y) {CONSTANTS} {{
        s0 = SequenceConstruct(x)
        s9 = Loop(n, "", s0) <body = b (int64 i, bool c, seq(float[2]) s)
            => (bool c, seq(float[2]) s2) {{
            {idle} u = SequenceAt(p, last) v = Add(u, u) s2 = SequenceInsert(p, v) }}>
        y = ConcatFromSequence<axis = 0>(s9) }}""")
    assert "list" in made(agree(proto, {"x": data(2), "n": 3, "flag": False}))


@pytest.mark.parametrize("seen", ["t", "u"])
def test_a_read_of_the_buffer_while_it_is_transposed(seen):
    proto = parse(f"""g (float[3,3] y0, int64 n) => (float[3,3] y, float[?,3] z) {CONSTANTS} {{
        y, z = Loop(n, "", y0) <body = b (int64 i, bool c, float[3,3] s)
            => (bool c, float[3,3] s2, float[3] r) {{
            t = Transpose<perm = [1, 0]>(s) at = Unsqueeze(i, a01) row = Gather(y0, a0)
            u = ScatterND(t, at, row) r = Gather<axis = 1>({seen}, i)
            s2 = Transpose<perm = [1, 0]>(u) }}> }}""")
    agree(proto, {"y0": data(3, 3), "n": 3})


def test_branches_that_write_a_row_in_two_shapes():
    then = "v = Gather(y0, last) at = Unsqueeze(i, a0); ScatterND(s, at, v)"
    otherwise = "w = Gather(y0, a0) u = Neg(w) to = Unsqueeze(i, a01); ScatterND(s, to, u)"
    proto = carrying(f"early = Less(i, two) {either('s2', 'early', then, otherwise)}")
    assert "scatter" in made(agree(proto, {"y0": data(5, 3), "n": 4}, {"y0": data(5, 3), "n": 0}))
    feeds = {"y0": data(5, 3), "n": np.array(4)}  # Our helper compares shapes, and ORT only bytes.
    ours = oh.InferenceSession(proto, device="cpu", loops="helpers")
    assert_same(ours.run(None, feeds), run(proto, **feeds))


def test_a_write_to_part_of_a_row():
    proto = carrying(
        """k = Cast<to = 1>(i) u = Add(x, k) row = Concat<axis = 1>(u, u) size = Shape(row)
        at = Expand(i, size) s2 = ScatterElements(s, at, row)""",
        ", float[1,?] x",
    )
    cases = [{"y0": data(4, 6), "n": n, "x": data(1, w)} for n in (0, 3) for w in (0, 1, 3)]
    assert "scatter" in made(agree(proto, *cases, {"y0": data(4, 6), "n": 0, "x": data(1, 4)}))
    with pytest.raises(Exception, match="Reshape"):
        run(optimized(proto)[0], y0=data(4, 6), n=4, x=data(1, 4))


@pytest.mark.parametrize(("columns", "apart"), [((0, 1), True), ((-2, -1), True), ((-1, 1), False)])
def test_two_writes_are_apart_only_if_their_indices_have_one_sign(columns, apart):
    proto = carrying(
        f"""c1 = Constant<value_ints = [{columns[0]}]>()
        c2 = Constant<value_ints = [{columns[1]}]>()
        top = Constant<value_ints = [3]>() t = Unsqueeze(i, a0) r = Sub(top, t)
        first = Concat<axis = 0>(t, c1) second = Concat<axis = 0>(r, c2)
        u = Cast<to = 1>(i) v = Neg(u) s1 = ScatterND(s, first, u) s2 = ScatterND(s1, second, v)""",
        kind="float[4,2]",
    )
    assert ("scatter" in made(agree(proto, {"y0": data(4, 2), "n": 4}))) == apart


@pytest.mark.parametrize("back", ["one", "two"])
def test_an_index_into_a_growing_tensor_that_starts_below_zero(back):
    proto = carrying(f"""size = Shape(s) length = Gather(size, a0) j = Sub(length, {back})
        u = Gather(s, j) v = Add(u, u) s2 = Concat<axis = 0>(s, v)""")
    assert "concat" in made(agree(proto, *({"y0": data(k, 2), "n": 4} for k in (1, 2, 3))))


@pytest.mark.parametrize("limit", ["o", "last"])
def test_a_look_back_that_an_if_keeps_in_range(limit):
    look = either(
        "v", "inside", "j = Add(t, one) u = Gather(s, j); Add(u, e)", "Neg(e)", "float[2]"
    )
    proto = parse(f"""g (float[T,2] y0, float[T,2] x) => (float[?,2] y) {CONSTANTS} {{
        size = Shape(y0) length = Gather(size, o) top = Sub(length, one) edge = Sub(top, {limit})
        t9, y = Scan(top, y0, x) <num_scan_inputs = 1, body = b (int64 t, float[?,2] s, float[2] e)
            => (int64 t2, float[?,2] s2) {{
            inside = Less(t, edge) {look} t2 = Sub(t, one)
            {WRITE.format("s").replace("(i,", "(t,")} }}> }}""")
    case = {"y0": data(4, 2), "x": data(4, 2, seed=1)}
    if limit == "o":
        assert "scatter" in made(agree(proto, case))
    else:
        with pytest.raises(Exception, match="out of data bounds"):
            run(optimized(proto)[0], **case)


@pytest.mark.parametrize("maker", ["SplitToSequence<keepdims = 0>(x)", "SequenceConstruct(x, x)"])
def test_rows_of_strings_stay_whole(maker):
    proto = parse(f"""g (string[2,3] x, int64 n) => (string[?] y) {CONSTANTS} {{ rows = {maker}
        none = Constant<value = string[1] {{"-"}}>()
        y = Loop(n, "", none) <body = b (int64 i, bool c, string[?] s) => (bool c, string[?] s2) {{
            row = SequenceAt(rows, i) s2 = Reshape(row, back) }}> }}""")
    agree(proto, {"x": np.array([[*"abc"], [*"def"]], object), "n": 2})


@pytest.mark.parametrize("name", ["BFLOAT16", "BOOL", "FLOAT16", "INT8", "UINT16", "UINT64"])
@pytest.mark.parametrize("add", ["Concat<axis = 0>(s, v)", "ScatterND(s, at, v)"])
def test_pieces_of_any_type_are_collected_until_a_break(name, add):
    to, kind = getattr(onnx.TensorProto, name), f"{name.lower()}[?,2]"
    proto = parse(f"""g (float[T,2] x, int64 n) => (float[?,2] y) {CONSTANTS} {{
        wide = Abs(x) s0 = Cast<to = {to}>(wide)
        s9 = Loop("", "", s0) <body = b (int64 i, bool c, {kind} s) => (bool go, {kind} s2) {{
            go = Less(i, n) at = Unsqueeze(i, a01) j = Sub(back, i) v = Gather(s0, j)
            {either("s2", "go", add, "Identity(s)", kind)} }}>
        y = Cast<to = 1>(s9) }}""")
    assert made(agree(proto, *({"x": data(4, 2), "n": n} for n in (0, 3)))) & {"concat", "scatter"}


@pytest.mark.parametrize(
    "work",
    [
        "big = Range(o, k, one)",
        "size = Unsqueeze(k, a0) big = ConstantOfShape(size)",
        "size = Constant<value_ints = [1048576, 1048576]>() big = Expand(k, size)",
        "column = Unsqueeze(x, a1) big = Mul(column, x)",
        "size = Shape(x) to = Concat<axis = 0>(a1, size) big = Reshape(x, to)",
    ],
)
def test_work_that_could_exhaust_memory_or_fail_when_empty_stays_in_its_branch(work):
    then = f"{work} u = Cast<to = 1>(big) v = ReduceSum<keepdims = 0>(u); Add(s, v)"
    body = either("s2", "flag", then, "Neg(s)")
    proto = carrying(body, ", bool flag, int64 k, float[?] x")
    fixed = {"y0": data(1, 1), "n": 3, "flag": False, "k": 2**62}
    assert "could fail" in refusals(agree(proto, *({**fixed, "x": data(w)} for w in (0, 2**19))))


def test_an_expand_to_a_size_that_folds_to_zero():
    body = """none = Slice(s, a0, a0) size = Shape(none) u = Expand(s, size)
        sum = ReduceSum(u, a0) s2 = Add(s, sum)"""
    case = {"y0": data(1, 2), "n": 3}
    assert "empty-expand" in made(agree(carrying(body, kind="float[1,2]"), case))


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool", "LpPool", "Conv"])
def test_windows_are_counted_as_the_kernel_counts_them(name):
    rng, proved = random.Random(0), 0
    for _ in range(14):
        kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 4), rng.randint(1, 2)
        padding = rng.choice(
            [f"pads = [{rng.randrange(kernel)}, {rng.randrange(kernel)}]"] * 4
            + [f'auto_pad = "{mode}"' for mode in ("VALID", "SAME_UPPER")]
        )
        rest, weight = ("", ", w") if name == "Conv" else (f", ceil_mode = {rng.randrange(2)}", "")
        for length in range(1, 9):
            proto = parse(
                f"""g (float[1,1,{length}] x, float[1,1,{kernel}] w) => (y) {{ y = {name}
                <kernel_shape = [{kernel}], strides = [{stride}], dilations = [{dilation}],
                 {padding} {rest}>(x {weight}) }}""",
                19,
            )
            model = io.load(proto)
            size = Analysis.of(model)[model.graph.outputs[0]].shape[2]
            try:
                (want,) = run(proto, x=data(1, 1, length), w=data(1, 1, kernel))
            except Exception:
                continue
            assert size == want.shape[2] or not isinstance(size, int), proto.graph.node
            proved += isinstance(size, int)
    assert proved > 50


def test_a_pool_in_ceil_mode_is_measured_right():
    body = """p = MaxPool<kernel_shape = [3], strides = [3], pads = [2, 2], ceil_mode = 1>(s)
        size = Size(p) k = Cast<to = 1>(size) s2 = Add(s, k)"""
    agree(carrying(body, kind="float[1,1,4]"), {"y0": data(1, 1, 4), "n": 2})


@pytest.mark.parametrize("kind", ["int64", "int32"])
def test_integers_are_followed_only_where_they_do_not_wrap(kind):
    rng, info, followed = random.Random(1), np.iinfo(kind), 0
    numbers = [1, 2, 3, 7, 1000, 2**15 + 1, 16000057, 2**31 - 1, info.max]
    for _ in range(60):
        names, lines = ["a", "b", "t", "t"], []
        for k in range(8):
            op = rng.choice("Add Sub Mul Mul Mul Div Mod Min Max".split())
            other = f"k{k}" if op in ("Div", "Mod") else rng.choice([*names[-3:], f"k{k}"])
            lines += [
                f"k{k} = Constant<value = {kind} {{{rng.choice(numbers)}}}>()",
                f"v{k} = {op}({rng.choice(names[-4:])}, {other})",
            ]
            names.append(f"v{k}")
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        proto = parse(f"""g ({kind} a, {kind} b, float[T,0] x) => ({", ".join(names[4:])})
            {CONSTANTS} {{ s = Shape(x) n = Gather(s, o) t = Cast<to = {to}>(n)
            {" ".join(lines)} }}""")
        model, stock = io.load(proto), session(proto, optimise=False)
        analysis = Analysis.of(model)
        a, b, x = (analysis[value] for value in model.graph.inputs)
        for given in (5, -3, 9), (info.max, info.min, 2**22 + 5), (info.min, info.max, 2**30 + 1):
            point = dict(zip(map(str, (a.scalar, b.scalar, x.shape[0])), given, strict=True))
            for symbol, (exact, dtype) in analysis.residues.items():
                if all(each.name in point for each in sym.symbols(exact)):
                    low = np.uint64(sym.evaluate(exact, point) % 2**64)
                    point[symbol.name] = int(low.astype(dtype.numpy()))
            feeds = {"a": np.array(given[0], kind), "b": np.array(given[1], kind)}
            wanted = stock.run(None, {**feeds, "x": np.zeros((given[2], 0), "f")})
            for value, want in zip(model.graph.outputs, wanted, strict=True):
                claim = analysis[value].scalar
                if all(each.name in point for each in sym.symbols(claim)):
                    assert sym.evaluate(claim, point) == want, (lines, value.name, given)
                    followed += 1
    assert followed > 1000


def test_a_test_for_overflow_is_not_folded():
    body = "more = Add(k, one) fits = Less(k, more) u = Cast<to = 1>(fits) s2 = Add(s, u)"
    proto = carrying(body, ", int64 k")
    agree(proto, *({"y0": data(1, 1), "n": 2, "k": k} for k in (5, END)))


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_a_counter_from_the_data_counts_the_trips_unless_it_can_wrap(kind):
    def counting(test):
        return parse(f"""g ({kind} a, {kind} b) => ({kind}[?] y, int64 count) <{kind} one = {{1}},
            int64 most = {{9}}> {{ go = {test}(a, b)
            k9, y = Loop(most, go, a) <body = g (int64 i, bool c, {kind} k)
                => (bool more, {kind} k2, {kind} k) {{ k2 = Add(k, one) more = {test}(k2, b) }}>
            count = Loop(most, "", most) <body = h (int64 j, bool d, int64 m) => (bool d, int64 m2)
                {{ m2 = Size(y) }}> }}""")

    top = np.iinfo(kind).max
    ends = [{"a": np.array(a, kind), "b": np.array(b, kind)} for a, b in ((2, 5), (top - 2, top))]
    for test, known in ("Less", True), ("LessOrEqual", False):
        agree(counting(test), *ends)
        model = io.load(counting(test))
        analysis = Analysis.of(model)
        trips, given = analysis[model.graph.outputs[0]].shape[0], model.graph.inputs
        assert (sym.symbols(trips) == {sym.as_atom(analysis[x].scalar) for x in given}) == known


def test_a_ring_buffer_with_a_counter_that_wraps():
    proto = parse(f"""g (float[256] y0, int64 n) => (float[256] y) {CONSTANTS} {{
        y = Loop(n, "", y0) <body = b (int64 i, bool c, float[256] s) => (bool c, float[256] s2) {{
            small = Cast<to = 2>(i) t = Cast<to = 7>(small) at = Unsqueeze(t, a0)
            v = Cast<to = 1>(i) s2 = ScatterND(s, at, v) }}> }}""")
    model, _ = optimized(proto)
    assert "ScatterND" in body_ops(model)
    want = np.arange(256, dtype="f") + 256 * (np.arange(256) < 44).astype("f")
    assert_same(run(model, y0=data(256), n=300), [want])
