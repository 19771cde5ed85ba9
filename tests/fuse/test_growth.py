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


def steps_of(model):
    return program.assignments(StoredLoop(wrapped(model)[2][0]).declared.program.loop.body)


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
    (append,) = [
        a for a in steps_of(decoder()) if len(a.target.shape) == 3 and "state" in a.target.name
    ]
    assert append.at != program.indices(append.axes)


def test_a_step_that_outgrows_a_table_is_left_to_ort(device):
    session = oh.InferenceSession(decoder(), device=device)
    names = [value.name for value in session.get_inputs()]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, dict(zip(names, map(np.asarray, prompt(30, 5)), strict=True)))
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
    assert len(StoredLoop(wrapped(model)[2][0]).declared.program.before) == 1
    assert_same(Fused(model, engine)(*inputs), stock(model, *inputs))
