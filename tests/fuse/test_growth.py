"""States that change their shapes, and buffers that are written in place."""

import numpy as np
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.ir import program
from ortgpu_helpers.fuse.loop import StoredLoop
from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

# The first step takes the whole prompt. Each later one attends to all that came before.
DECODER = """g (int64 n, int64[B, P] prompt, float[B, 0, 4] empty)
    => (float[B, ?, 4] all, int64[T, B] tokens) {{
  last, all, tokens = Loop(n, "", prompt, empty) <body = b (int64 t, bool go, int64[B, ?] ids,
      float[B, ?, 4] cache) => (bool on, int64[B, ?] next, float[B, ?, 4] kept, int64[B] token) {{
    past = Shape <start=1, end=2> (cache)  new = Shape <start=1, end=2> (ids)  end = Add(past, new)
    where = Slice(positions, past, end)  words = Gather(table, ids)  x = Add(words, where)
    grown = Concat <axis=1> (cache, x)  keys = Transpose <perm=[0, 2, 1]> (grown)
    scores = MatMul(x, keys)  shares = Softmax(scores)  mixed = MatMul(shares, grown)
    final = Gather <axis=1> (mixed, minus)  logits = MatMul(final, head)
    token = ArgMax <axis=1, keepdims=0> (logits)  next = Unsqueeze(token, one)
    kept = {kept}  on = Less(t, stop) }}> }}"""
REORDERED = "Gather(grown, order)"


def decoder(kept="Identity(grown)", stop=99):
    weights = {"positions": normal(12, 4), "table": normal(9, 4), "head": normal(4, 9)}
    numbers = {"minus": -1, "one": [1], "stop": stop, "order": [1, 1, 0]}
    return parse(DECODER.format(kept=kept), **weights, **numbers)


def prompt(steps, length):
    return steps, np.arange(3 * length).reshape(3, length) % 9, np.zeros((3, 0, 4), "f4")


def program_of(model):
    return StoredLoop(wrapped(model)[2][0]).declared.program


def steps_of(model):
    return program.assignments(program_of(model).loop.body)


@pytest.mark.parametrize(("kept", "stop"), [("Identity(grown)", 99), (REORDERED, 4)])
def test_a_cache_grows_from_a_prompt_of_any_length(engine, kept, stop, monkeypatch):
    model = decoder(kept, stop)
    for span in 2, launch.SPAN:
        monkeypatch.setattr(launch, "SPAN", span)
        fused = Fused(model, engine)
        for steps, length in (7, 5), (3, 1), (1, 2):
            assert_same(fused(*prompt(steps, length)), stock(model, *prompt(steps, length)))


def test_no_steps_leave_the_state_as_it_came(engine):
    assert [x.shape for x in Fused(decoder(), engine)(*prompt(0, 5))] == [(3, 0, 4), (0, 3)]


def test_a_cache_is_appended_to_and_never_copied():
    model = decoder()
    caches = [state.name for state in program_of(model).states if len(state.shape) == 3]
    (append,) = [assign for assign in steps_of(model) if assign.target.name in caches]
    assert append.at != program.indices(append.axes)


def test_a_step_that_outgrows_a_table_is_left_to_ort(device):
    session = oh.InferenceSession(decoder(), device=device)
    names = [value.name for value in session.get_inputs()]
    too_long = dict(zip(names, map(np.asarray, prompt(30, 5)), strict=True))
    if session.report().mode == "guest":  # The CUDA provider's Gather gives zeros, and no error.
        session.run(None, too_long)
        assert session.report().nodes[0].path != "fused"
    else:
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, too_long)
    assert (
        len(session.run(None, dict(zip(names, map(np.asarray, prompt(8, 5)), strict=True)))[1]) == 8
    )


PREFIX = """g (int64 n, float[N] x, float[M] w) => (float[T] y) {
  y = Loop(n, "") <body = b (int64 t, bool go) => (bool go, float dot) {
    count = Add(t, one)  a = Slice(x, zero, count)  c = Slice(w, zero, count)
    dot = MatMul(a, c) }> }"""


def test_a_prefix_may_grow_with_the_step_while_its_sizes_agree(engine):
    fused, x, w = Fused(parse(PREFIX, zero=[0], one=[1]), engine), normal(6), normal(9)
    assert_same(fused(6, x, w), [np.cumsum(x * w[:6])])
    if engine:
        with pytest.raises(NotFusable, match="in step 6, the inner sizes of its matrices differ"):
            fused(8, x, w)


TABLE = """g (int64 n, float[N, N] start) => (float[N, N] end, float[T] sums) {{
  end, sums = Loop(n, "", start) <body = b (int64 i, bool go, float[N, N] a)
      => (bool go, float[N, N] d, float total) {{
    d = Loop(n, "", a) <body = c (int64 j, bool on, float[N, N] p) => (bool on, float[N, N] q) {{
      row = Unsqueeze(i, zero)  column = Unsqueeze(j, zero)  both = Concat <axis=0> (row, column)
      mirror = Concat <axis=0> (column, row)  old = GatherND(p, mirror)  new = Add(old, old)
      q = ScatterND(p, both, new) }}>
    line = Gather({read}, i)  total = ReduceSum <keepdims=0> (line) }}> }}"""


@pytest.mark.parametrize(("read", "copies"), [("d", 0), ("a", 2)])
def test_a_table_is_copied_only_while_its_old_value_is_needed(engine, read, copies):
    model, start = parse(TABLE.format(read=read), zero=[0]), normal(5, 5)
    assert_same(Fused(model, engine)(5, start), stock(model, 5, start))
    assert sum(len(assign.axes) == 2 for assign in steps_of(model)) == copies


def test_a_large_producer_is_computed_in_the_step(engine):
    text = """g (float[T, D] dt, float[D, 3] a, float[D, 3] h0) => (float[D, 3] hT) {
      wide = Unsqueeze(dt, two)  rate = Mul(wide, a)  decay = Exp(rate)
      hT = Scan(h0, decay) <num_scan_inputs=1,
        body=b (float[D, 3] h, float[D, 3] d) => (float[D, 3] next) { next = Mul(h, d) }> }"""
    model, inputs = parse(text, two=[2]), (normal(6, 5) / 9, normal(5, 3), normal(5, 3, seed=1))
    assert [node.op_type for node in wrapped(model)[0].graph] == ["Unsqueeze", "EPContext"]
    assert len(program_of(model).before) == 1
    assert_same(Fused(model, engine)(*inputs), stock(model, *inputs))


def growing(nodes, counts=False, **weights):
    """A Loop whose state `x` becomes `y`. If it `counts`, another goes from `i` to `j`."""
    count, start, i, j = ("count,", ", nought", ", int64 i", ", int64 j") if counts else [""] * 4
    text = f"""g (int64 n, float[N] x0) => (float[?] last, float[T] sums) {{
      last, {count} sums = Loop(n, "", x0 {start}) <body=b (int64 t, bool go, float[?] x {i})
          => (bool go, float[?] y {j}, float sum) {{ {nodes} }}> }}"""
    return parse(text, nought=0, zero=[0], one=[1], minus=[-1], far=[2**62], **weights)


WINDOW = """sum = ReduceSum <keepdims=0> (x)  piece = Unsqueeze(sum, zero)  new = Cos(piece)
    all = Concat <axis=0> (x, new)  y = Slice(all, width, far)"""


def test_a_window_grows_until_it_is_full(engine, monkeypatch):
    monkeypatch.setattr(launch, "SPAN", 3)
    fused = Fused(model := growing(WINDOW, width=[-5]), engine)
    for steps, length in (9, 2), (2, 1), (4, 5), (1, 4):
        assert_same(fused(steps, normal(length)), stock(model, steps, normal(length)))


def test_a_state_that_starts_longer_than_its_window_is_left_to_ort():
    """The first step reads all 8 elements, and only then keeps 5."""
    model, x = growing(WINDOW, width=[-5]), normal(8)
    session = oh.InferenceSession(model, device="cpu")
    assert_same(session.run(None, {"n": np.array(3), "x0": x}), stock(model, 3, x))
    with pytest.raises(NotFusable, match="a state starts longer than the window that it keeps"):
        Fused(model)(3, x)


def test_a_state_may_count_what_has_been_seen(engine):
    nodes = """size = Size(x)  j = Add(i, size)  c = Unsqueeze(j, zero)  all = Slice(w, zero, c)
        places = Range(i, j, unit)  new = Gather(w, places)  z = Mul(x, new)
        y = Slice(z, minus, far)  sum = ReduceSum <keepdims=0> (all)"""
    model = growing(nodes, counts=True, w=normal(40), unit=1)
    assert_same(Fused(model, engine)(6, normal(4)), stock(model, 6, normal(4)))


def test_a_range_may_start_anywhere_if_its_length_is_known():
    nodes = """top = ArgMax <keepdims=0> (x)  j = Add(i, top)  size = Size(x)  end = Add(j, size)
        places = Range(j, end, unit)  y = Gather(w, places)  sum = ReduceSum <keepdims=0> (y)"""
    model = growing(nodes, counts=True, w=normal(40), unit=1)
    assert_same(Fused(model)(6, normal(4)), stock(model, 6, normal(4)))


def test_an_index_past_a_growing_axis_is_named(engine):
    nodes = "y = Concat <axis=0> (x, ones)  twice = Add(t, t)  sum = Gather(y, twice)"
    with pytest.raises(IndexError, match="index 6 is out of range for an axis of changing size"):
        Fused(growing(nodes, ones=np.ones(1, "f4")), engine)(5, normal(2))


def test_only_one_of_two_extensions_is_made_in_place(engine):
    nodes = """other = Concat <axis=0> (x, three)  rival = Concat <axis=0> (x, first)
        half = Concat <axis=0> (x, second)  y = Concat <axis=0> (half, first)
        both = Concat <axis=0> (other, rival, half)  sum = ReduceSum <keepdims=0> (both)"""
    model = growing(nodes, three=normal(3), first=normal(1), second=normal(1, seed=1))
    assert_same(Fused(model, engine)(4, normal(2)), stock(model, 4, normal(2)))


def test_the_shapes_after_the_first_step_are_proved_too():
    """Here `x` keeps its length only if the prompt is no shorter, which holds in no later step."""
    text = """g (int64 n, float[N] x0, float[P] prompt, float[M] w) => (float[?] last) {
      last, rest = Loop(n, "", x0, prompt) <body=b (int64 t, bool go, float[?] x, float[?] ids)
          => (bool go, float[?] y, float[?] next) {
        size = Shape(x)  new = Shape(ids)  spare = Sub(new, one)  end = Add(size, spare)
        y = Slice(w, zero, end)  next = Slice(ids, minus, far) }> }"""
    model = parse(text, zero=[0], one=[1], minus=[-1], far=[2**62])
    for sizes in (5, 3, 5), (2, 3, 9), (2, 1, 9):
        given = 3, *map(normal, sizes)
        assert_same(Fused(model)(*given), stock(model, *given))


def test_a_state_that_shrinks_evenly_is_refused():
    """Its formula, 6 - t, fits every step that was tried, but is negative from step 7 on."""
    text = """g (int64 n, float[6] x0) => (float[?] last) {
      last = Loop(n, "", x0) <body=b (int64 t, bool go, float[?] x) => (bool go, float[?] y) {
        y = Slice(x, one, far) }> }"""
    (verdict,) = wrapped(parse(text, one=[1], far=[2**62]))[1]
    assert not verdict.fused and "a state shrinks in each step" in verdict.reason


def prompted(nodes):
    """A Loop whose state `x` becomes `y`, beside `ids`: a prompt at first, and then its last."""
    text = f"""g (int64 n, float[N] x0, float[P] prompt) => (float[?] last, float[T, ?] pieces) {{
      last, rest, pieces = Loop(n, "", x0, prompt) <body=b (int64 t, bool go, float[?] x,
          float[?] ids) => (bool go, float[?] y, float[?] next, float[?] piece) {{
        next = Slice(ids, minus, far)  {nodes} }}> }}"""
    return parse(text, minus=[-1], far=[2**62])


def test_a_prompt_is_not_appended_to_a_state_that_will_not_grow_as_much():
    model = prompted("""both = Concat <axis=0> (x, ids)  piece = ReduceSum(both)
        y = Concat <axis=0> (x, next)""")
    for steps, length in (2, 7), (3, 1):
        inputs = steps, normal(2), normal(length)
        assert_same(Fused(model)(*inputs), stock(model, *inputs))


def test_a_scan_output_may_not_be_longer_in_the_first_step():
    model = prompted("y = Neg(x)  piece = Neg(ids)")
    assert_same(Fused(model)(3, normal(2), normal(1)), stock(model, 3, normal(2), normal(1)))
    with pytest.raises(NotFusable, match="the scan output 'piece' changes its shape"):
        Fused(model)(3, normal(2), normal(4))


def test_a_state_of_one_element_broadcasts_in_the_first_step():
    model = growing("y = Add(x, w)  sum = ReduceSum <keepdims=0> (y)", w=normal(5))
    assert_same(Fused(model)(3, normal(1)), stock(model, 3, normal(1)))


@pytest.mark.parametrize("update", ["Sub(i, three)", "Sub(three, i)", "Add(three, i)"])
def test_an_integer_state_has_a_closed_form_only_if_it_gains_a_stride(update):
    model = growing(f"j = {update}  y = Neg(x)  sum = Cast <to=1> (i)", counts=True, three=3)
    assert_same(Fused(model)(5, normal(2)), stock(model, 5, normal(2)))
