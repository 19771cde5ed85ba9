"""Attention in a decoder's step: ONNX's operators, and what exporters write in their place."""

import numpy as np
import onnx
import pytest

from ortgpu_helpers.fuse.context import stored
from ortgpu_helpers.fuse.ir import program
from ortgpu_helpers.fuse.lower import blockers
from ortgpu_helpers.graph import io
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped
from tests.fuse.test_growth import steps_of

needs_linear_attention = pytest.mark.skipif(
    not onnx.defs.has("LinearAttention"), reason="this onnx has no LinearAttention"
)

# Six heads of queries share two of keys. The first step takes the whole prompt.
DECODER = """g (int64 n, float[B, 6, P, 4] prompt, float[B, 2, S, 4] empty)
    => (float[B, 6, ?, 4] last, float[B, 2, ?, 4] keys) {{
  last, keys, values = Loop(n, "", prompt, empty, empty) <body = b (int64 t, bool go,
      float[B, 6, ?, 4] q, float[B, 2, ?, 4] ks, float[B, 2, ?, 4] vs)
      => (bool go, float[B, 6, ?, 4] next, float[B, 2, ?, 4] ks2, float[B, 2, ?, 4] vs2) {{
    k, v, rest = Split <axis=1, num_outputs=3> (q)  {}
    tail = Slice(y, minus, far, two)  next = Sin(tail) }}> }}"""
STEPS = {
    "past and present": 'y, ks2, vs2 = Attention <is_causal=1> (q, k, v, "", ks, vs)',
    "rotary": """seen = Shape <start=2, end=3> (ks)  new = Shape <start=2, end=3> (k)
        end = Add(seen, new)  row = Slice(positions, seen, end)  rows = Shape <end=1> (k)
        size = Concat <axis=0> (rows, new)  at = Expand(row, size)
        turned = RotaryEmbedding(k, cosines, sines, at)
        y, ks2, vs2 = Attention <softcap=2.0> (q, turned, v, "", ks, vs)""",
    "repeated and scaled": """ks2 = Concat <axis=2> (ks, k)  vs2 = Concat <axis=2> (vs, v)
        k5 = Unsqueeze(ks2, two)  v5 = Unsqueeze(vs2, two)  rows = Shape <end=1> (k)
        tall = Expand(k5, thrice)  wide = Expand(v5, thrice)  size = Concat <axis=0> (rows, heads)
        kr = Reshape(tall, size)  vr = Reshape(wide, size)  kt = Transpose <perm=[0, 1, 3, 2]> (kr)
        scaled = Mul(kt, half)  s = MatMul(q, scaled)  p = Softmax(s)  y = MatMul(p, vr)""",
    "a slot at a time": """row = Unsqueeze(t, zero)  rows = Shape <end=1> (k)
        at = Expand(row, rows)
        ks2 = TensorScatter(ks, k, at)  vs2 = TensorScatter(vs, v, at)  full = Add(at, one)
        y = Attention(q, ks2, vs2, "", "", "", full)""",
}


def decoder(name):
    """Return the decoder that has one of `STEPS`. A cache of slots takes one token at a time."""
    numbers = {"minus": [-1], "far": [2**62], "two": [2], "zero": [0], "one": [1]}
    numbers |= {"thrice": [3, 1, 1], "heads": [6, -1, 4], "positions": np.arange(20)}
    tables = {"cosines": normal(20, 2), "sines": normal(20, 2, seed=1), "half": np.float32(0.5)}
    text = DECODER.format(STEPS[name])
    if "Scatter" in text:
        text = text.replace("P,", "1,")
    return parse(text, 24, **numbers, **tables)


def inputs(name, steps=5):
    length, slots = (1, 7) if "Scatter" in STEPS[name] else (3, 0)
    return steps, normal(2, 6, length, 4), np.zeros((2, 2, slots, 4), "f4")


@pytest.mark.parametrize("name", STEPS)
def test_a_step_neither_copies_nor_repeats_its_caches(name):
    model = decoder(name)
    assert_same(Fused(model)(*inputs(name)), stock(model, *inputs(name)))
    steps = steps_of(model)
    caches = {a.target for a in steps if "state" in a.target.name and 2 in a.target.shape}
    assert len(caches) == 2
    for assign in steps:
        assert assign.is_product or caches.isdisjoint(program.reads([assign]))
        assert assign.target not in caches or assign.at != program.indices(assign.axes)


@pytest.mark.parametrize("name", ["rotary", "a slot at a time"])
def test_a_decoder_on_each_back_end(engine, name):
    model = decoder(name)
    assert_same(Fused(model, engine)(*inputs(name)), stock(model, *inputs(name)))


def test_the_stored_loop_keeps_its_operators_for_ort():
    loaded, _, (loop,) = wrapped(decoder("past and present"))
    (n, prompt, empty), inner = inputs("past and present"), onnx.load_from_string(loop)
    expected = stock(decoder("past and present"), n, prompt, empty)
    assert_same(stock(inner, np.empty((n, 0, 0), "u1"), prompt, empty), expected)
    assert any(map(stored.is_ours, loaded.graph))


def test_a_full_cache_is_an_error():
    name = "a slot at a time"
    with pytest.raises(IndexError, match="TensorScatter 'ks2': an update at index 7 does not fit"):
        Fused(decoder(name))(*inputs(name, 8))


LINEAR = """LinearAttention <q_num_heads=2, kv_num_heads=1, update_rule="linear", scale=1.0>"""


@needs_linear_attention
def test_an_operator_that_is_a_loop_fuses(engine):
    text = f"""g (float[B, T, 8] q, float[B, T, 4] k, float[B, T, 4] v)
        => (float[B, T, 8] y, float[B, 1, 4, 4] state) {{ y, state = {LINEAR} (q, k, v) }}"""
    model, q, k, v = parse(text, 27), normal(2, 5, 8), normal(2, 5, 4), normal(2, 5, 4, seed=1)
    assert [(v.name, v.op_type, v.fused) for v in wrapped(model)[1]] == [
        ("y", "LinearAttention", True)
    ]
    heads = [np.tril(part @ k.mT) @ v for part in np.split(q, 2, 2)]
    assert_same(Fused(model, engine)(q, k, v), [np.concatenate(heads, 2), (k.mT @ v)[:, None]])


@needs_linear_attention
def test_that_operator_is_left_whole_if_its_loop_does_not_fuse(monkeypatch):
    monkeypatch.setattr(blockers, "MAX_NODES", 3)
    text = f"""g (float[B, T, 8] q, float[B, T, 4] k, float[B, T, 4] v)
        => (float[B, T, 8] y, float[B, 1, 4, 4] state) {{ y, state = {LINEAR} (q, k, v) }}"""
    loaded, (verdict,), _ = wrapped(parse(text, 27))
    assert not verdict.fused and "more than 3 nodes" in verdict.reason
    assert io.to_proto(loaded) == io.to_proto(io.load(parse(text, 27)))


@needs_linear_attention
def test_that_operator_takes_a_whole_prompt_and_then_single_steps(engine):
    text = f"""g (int64 n, float[B, P, 8] prompt, float[B, 1, 4, 4] zeros)
        => (float[B, 1, 4, 4] end) {{
      last, end = Loop(n, "", prompt, zeros) <body=b (int64 t, bool go, float[B, ?, 8] q,
          float[B, 1, 4, 4] s) => (bool go, float[B, ?, 8] next, float[B, 1, 4, 4] s2) {{
        k, v = Split <axis=2, num_outputs=2> (q)  y, s2 = {LINEAR} (q, k, v, s)
        tail = Slice(y, minus, far, one)  next = Sin(tail) }}> }}"""
    model = parse(text, 27, minus=[-1], far=[2**62], one=[1])
    q, state = normal(2, 4, 8, scale=0.5), np.zeros((2, 1, 4, 4), "f4")
    given = 3, q, state
    for _ in range(3):  # Most releases of ORT lack opset 27.
        k, v = np.split(q, 2, 2)
        state = state + (k.mT @ v)[:, None]
        q = np.sin(q[:, -1].reshape(2, 2, 4) @ state[:, 0]).reshape(2, 1, 8)
    assert_same(Fused(model, engine)(*given), [state])
