"""Valid models on which ORT's kernels crash or give wrong values, and others that are just odd."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import ortgpu_helpers as oh
from tests.graph.support import END, assert_same, data, made, optimized, parse, session


@pytest.fixture(params=["stock", "cpu", "emulator"])
def runner(request):
    """Opens a model: repaired alone, or as `optimize` saves it for stock ORT."""

    def open_model(proto):
        if request.param == "stock":
            opened = session(optimized(proto)[0])
        else:
            opened = oh.InferenceSession(
                proto, device=request.param, loops="helpers", optimize=False
            )
        return lambda **feeds: opened.run(None, {k: np.asarray(v) for k, v in feeds.items()})

    return open_model


def scan(inputs, outputs, body, given, axes, **keywords):
    names = ", ".join(declared.split()[-1] for declared in outputs.split(", "))
    return parse(
        f"g ({inputs}) => ({outputs}) {{ {names} = Scan({given}) <{axes}, body = b {body}> }}",
        **keywords,
    )


@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 0), (0, 1), (-1, -2)])
def test_scan_over_any_empty_axis(runner, first, second):
    run = runner(
        scan(
            "float[?,?] s, float[?,?,?] x",
            "float[?,?] f, float[?,?,?] y",
            """(float[?,?] h, float[?,?] p) => (float[?,?] h2, float[?,?] q) { h2 = Add(h, p)
                q = Neg(h2) }""",
            "s, x",
            f"num_scan_inputs = 1, scan_input_axes = [{first}], scan_output_axes = [{second}]",
        )
    )
    for shape in itertools.product((0, 3), (0, 2), (0, 4)):
        s, x = data(*shape[1:]), data(*shape, seed=1)
        want = [s + x.sum(0), np.moveaxis(-(s + x.cumsum(0)), 0, second)]
        assert_same(run(s=s, x=np.moveaxis(x, 0, first).copy()), want)


def test_steps_still_run_when_only_some_tensors_are_empty(runner):
    run = runner(
        scan(
            "float s, float[?,?,?] x",
            "float f, float[?,?] y",
            """(float h, float[?,?] p) => (float h2, float[?] q)
                <float k = {2}, int64[1] last = {1}> {
                h2 = Mul(h, k) r = ReduceSum<keepdims = 0>(p, last) q = Add(r, h) }""",
            "s, x",
            "num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1]",
        )
    )
    for shape in itertools.product((0, 2), (0, 3), (0, 4)):
        x, powers = data(*shape), 2 ** np.arange(shape[1] + 1, dtype=np.float32)
        assert_same(run(s=np.float32(1), x=x), [powers[-1], x.sum(2) + powers[:-1]])


def test_nested_scans_take_empty_tensors(runner):
    run = runner(
        scan(
            "float s, float[?,?,?,?] x",
            "float f, float[?,?,?,?] y",
            """(float h, float[?,?,?] p) => (float h2, float[?,?,?] q) {
                h2, q = Scan(h, p) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_output_axes = [1],
                body = c (float a, float[?,?] r) => (float a2, float[?,?] w) <float k = {1}> {
                    a2 = Add(a, k) w = Neg(r) }> }""",
            "s, x",
            "num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1]",
        )
    )
    for shape in itertools.product((0, 2), repeat=4):
        want = [np.float32(shape[1] * shape[2]), -data(*shape)]
        assert_same(run(s=np.float32(0), x=data(*shape)), want)


def test_sizes_of_one_name_need_no_second_scan():
    proto = scan(
        "float[B,2] s, float[B,T,2] x",
        "float[B,2] f, float[B,T,2] y",
        """(float[?,2] h, float[?,2] p) => (float[?,2] h2, float[?,2] q) { h2 = Tanh(h)
            q = Add(h, p) }""",
        "s, x",
        "num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1]",
    )
    assert len(oh.InferenceSession(proto, device="cpu").report().nodes) == 1
    stock = session(optimized(proto)[0])
    assert_same(stock.run(None, {"s": data(0, 2), "x": data(0, 3, 2)}), [data(0, 2), data(0, 3, 2)])
    with pytest.raises(Exception, match="sizes of one name must be equal"):
        stock.run(None, {"s": data(1, 2), "x": data(0, 3, 2)})


@pytest.mark.parametrize("width", [4, 600])
def test_a_spare_scan_shares_large_weights(width):
    proto = scan(
        "float[?,?] s, float[?,?,?] x",
        "float[?,?] f",
        "(float[?,?] h, float[?,?] p) => (float[?,?] h2) { h2 = MatMul(h, w) }",
        "s, x",
        "num_scan_inputs = 1, scan_input_axes = [1]",
    )
    w, s = data(width, width), data(2, width)
    proto.graph.initializer.append(numpy_helper.from_array(w, "w"))
    result, _ = optimized(proto)
    assert result.SerializeToString().count(w.tobytes()) == 1
    for x in (data(0, 1, 3), data(2, 1, 3)):
        assert_same(session(result).run(None, {"s": s, "x": x}), [s @ w])


def test_opset_8_scan_over_nothing(runner):
    run = runner(
        scan(
            "float[?,2] s, float[?,?,2] x",
            "float[?,2] f, float[?,?,2] y",
            """(float[2] h, float[2] p) => (float[2] h2, float[2] q) { h2 = Add(h, p)
                q = Identity(h2) }""",
            '"", s, x',
            "num_scan_inputs = 1",
            opset=8,
        )
    )
    for batch, length in itertools.product((0, 2), (0, 3)):
        s, x = data(batch, 2), data(batch, length, 2)
        assert_same(run(s=s, x=x), [s + x.sum(1), s[:, None] + x.cumsum(1)])


@pytest.mark.parametrize("lengths", [(4, 5), (0, 5), (4, 0)])
def test_scan_inputs_of_unequal_lengths_are_refused(runner, lengths):
    run = runner(
        scan(
            "float[2,?] a, float[?,2] b",
            "float[?,2] y",
            "(float[2] p, float[2] r) => (float[2] q) { q = Add(p, r) }",
            "a, b",
            "num_scan_inputs = 2, scan_input_axes = [1, 0]",
        )
    )
    with pytest.raises(Exception, match="inconsistent sequence lengths"):
        run(a=data(2, lengths[0]), b=data(lengths[1], 2))


def test_scan_outputs_that_are_inputs_repeats_or_outer_values(runner):
    run = runner(
        scan(
            "float[2] s, float[?,2] x",
            "float[2] f, float[?,2] a, float[?,2] b, float[?,2] c, float[?,2] d",
            """(float[2] h, float[2] p)
                => (float[2] n, float[2] n, float[2] h, float[2] p, float[2] s) {
                n = Add(h, p) }""",
            "s, x",
            "num_scan_inputs = 1",
        )
    )
    s, x = data(2), data(3, 2, seed=1)
    sums = s + x.cumsum(0)
    assert_same(run(s=s, x=x), [sums[-1], sums, sums - x, x, np.tile(s, (3, 1))])


def test_the_iteration_number_as_output_and_as_state(runner):
    run = runner(
        parse("""g (int64 n) => (int64 f, int64[?] y, int64[?] z) {
            f, y, z = Loop(n, "", n) <body = b (int64 i, bool c, int64 s)
                => (bool c, int64 i, int64 i, int64 s) { }> }""")
    )
    assert_same(run(n=4), [np.array(3), np.arange(4), np.array([4, 0, 1, 2])])


@pytest.mark.parametrize("outputs", ['"", "", y', 'f, "", y', "f, z, y"])
def test_unnamed_outputs(runner, outputs):
    body = "=> (float[2] h2, float[2] a, float[2] b) { h2 = Add(h, h) a = Abs(h) b = Neg(h2) }"
    looped = body.replace("(float[2] h2", "(bool c, float[2] h2")
    for node in (
        f'Loop(n, "", s) <body = g (int64 i, bool c, float[2] h) {looped}>',
        f"Scan(s, x) <num_scan_inputs = 1, body = g (float[2] h, float p) {body}>",
    ):
        run = runner(
            parse(f"m (int64 n, float[2] s, float[?] x) => (float[?,2] y) {{ {outputs} = {node} }}")
        )
        assert_same(run(n=2, s=data(2), x=data(2)), [np.stack([-2 * data(2), -4 * data(2)])])


def test_no_iterations_give_the_shape_of_a_piece(runner):
    run = runner(
        parse("""g (int64 n, bool go, float[?,?] s) => (float[?,?] f, float[?,?,?] y) {
            f, y = Loop(n, go, s) <body = b (int64 i, bool c, float[?,?] h)
                => (bool c, float[?,?] h2, float[?,?] q) { h2 = Neg(h) q = Transpose(h) }> }""")
    )
    for n, go in ((0, True), (3, False), (-3, True)):
        assert_same(run(n=n, go=go, s=data(2, 3)), [data(2, 3), data(0, 3, 2)])
    assert_same(run(n=1, go=True, s=data(2, 3)), [-data(2, 3), data(2, 3).T[None]])


def test_stale_declared_shapes_are_not_believed(runner):
    proto = parse("""g (float[?] x) => (int64 count) <float[1] s = {0}, float[1] f, float o = {0}> {
        n = Size(x)
        f = Loop(n, "", s) <body = b (int64 i, bool c, float[1] h) => (bool c, float[1] h2) {
            v = Gather(x, i) keep = Greater(v, o)
            h2 = If(keep) <then_branch = t () => (float[2] a) { w = Add(s, v)
                a = Concat<axis = 0>(h, w) },
                           else_branch = e () => (float[1] z) { z = Identity(h) }> }>
        count = Size(f) }""")
    assert "stale-shape" in made(optimized(proto, speed=False)[1])
    assert_same(runner(proto)(x=np.float32([1, -1, 2, 3])), [np.array(4)])


def test_a_state_whose_rank_changes(runner):
    run = runner(
        parse("""g (int64 n, float[3] x) => (int64[?] y) <float s = {0}> {
            f = Loop(n, "", s) <body = b (int64 i, bool c, float h) => (bool c, float h2) {
                h2 = Add(h, x) }>
            y = Shape(f) }""")
    )
    assert [run(n=n, x=data(3))[0].tolist() for n in (0, 2)] == [[], [3]]


def test_swapped_states_a_break_with_no_condition_input_and_rank_1_counters(runner):
    run = runner(
        parse(f"""g (int64[1] a, int64[1] b) => (int64[1] f, int64[1] s, int64[?,1] y)
            <int64[1] most = {{{END}}}, int64[1] two = {{2}}> {{
            f, s, y = Loop(most, "", a, b) <body = g (int64[1] i, bool[1] c, int64[1] p, int64[1] q)
                => (bool[1] go, int64[1] q, int64[1] r, int64[1] p) {{ r = Add(p, q)
                    go = Less(i, two) }}> }}""")
    )
    a, b = 2**55 + 1, 3
    want = [np.array([a + 2 * b]), np.array([2 * a + 3 * b]), np.array([[a], [b], [a + b]])]
    assert_same(run(a=[a], b=[b]), want)


def test_strings_ragged_lists_and_a_state_that_ends_the_loop_by_its_size(runner):
    run = runner(
        parse("""g (string[?] x, float[1] s) => (string[?] y, float[?] z) <int64 most = {8}> {
            e = SequenceEmpty()
            f, l, y = Loop("", "", s, e) <body = b (int64 i, bool c, float[?] h, seq(float[]) k)
                => (bool go, float[?] h2, seq(float[]) k2, string w) {
                h2 = Concat<axis = 0>(h, h) n = Size(h2) go = Less(n, most)
                k2 = SequenceInsert(k, h) w = Gather(x, i) }>
            z = ConcatFromSequence<axis = 0>(l) }""")
    )
    words = np.array(["", "größe", "x" * 100, "unread"], object)
    assert_same(run(x=words, s=np.float32([1])), [words[:3], np.ones(7, np.float32)])


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_scan_outputs_of_strings(runner, opset):
    text = """g (int64 n, string[?,?] x) => (string[?,?] y, int64[?] z, string[?,?] w) {
        y, z, w = Loop(n, "") <body = b (int64 i, bool c)
            => (bool c, string[?] q, int64 i, string[?] q) {
                columns = Constant<value = int64[2] {0, 1}>()
                row = Constant<value = int64 {2}>()
                flat = Constant<value = int64[1] {-1}>()
                all = Reshape(x, flat) start = Mul(i, row) at = Add(start, columns)
                q = Gather(all, at) }> }"""  # ORT's Gather copies one string of each row.
    run, words = runner(parse(text, opset)), np.array([["", "größe"], ["x" * 100, "a"]], object)
    for n in range(3):
        assert_same(run(n=n, x=words), [words[:n], np.arange(n), words[:n]])


def test_a_ragged_scan_output_is_refused(runner):
    run = runner(
        parse("""g (int64 n, float[4] x) => (float[?,?] y) <int64[1] o = {0}, int64[1] one = {1}> {
            y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[?] q) {
                end = Add(i, one) q = Slice(x, o, end) }> }""")
    )
    with pytest.raises(Exception, match=r"Inconsistent shape|differs between iterations"):
        run(n=3, x=data(4))


@pytest.mark.parametrize("loops", ["helpers", "fused"])
def test_a_fed_default_reaches_the_loop_and_its_other_readers(loops):
    proto = parse("""g (int64 n, float[2] w, float[2] v) => (float[2] y, float[2] z)
        <float[2] w = {1, 1}, float[2] v = {2, 2}> {
        z = Mul(w, v) y = Loop(n, "", v) <body = b (int64 i, bool c, float[2] h)
            => (bool c, float[2] h2) { h2 = Add(h, w) }> }""")
    ours = oh.InferenceSession(proto, device="emulator", loops=loops)
    w, v = np.float32([3, 4]), np.float32([5, 6])
    assert_same(ours.run(None, {"n": np.array(2), "w": w, "v": v}), [v + 2 * w, w * v])
    assert_same(ours.run(None, {"n": np.array(2)}), [np.float32([4, 4]), np.float32([2, 2])])
