"""Large bodies and large weights: the work is linear in the one, and free of the other."""

import cProfile
import pstats

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgpu_helpers.fuse import loop
from ortgpu_helpers.fuse.context.wrap import wrap
from ortgpu_helpers.fuse.lower import call
from ortgpu_helpers.graph import io
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

LAYER = """s{k} = Shape <end=2> (x{k})  d{k} = Concat <axis=0> (s{k}, width)
    h{k} = MatMul(x{k}, w{k})  q{k} = Reshape(h{k}, d{k})  n{k} = Concat <axis=1> (c{k}, q{k})
    t{k} = Transpose <perm=[0, 2, 1]> (n{k})  a{k} = MatMul(q{k}, t{k})  p{k} = Softmax(a{k})
    o{k} = MatMul(p{k}, n{k})  x{after} = Add(x{k}, o{k})"""


def deep(count, width=6):
    """A decoder of ten nodes a layer, each with its own weights and cache."""

    def each(text):
        return "".join(text.format(k=k, after=k + 1) for k in range(count))

    kind = f"float[?, ?, {width}]"
    text = f"""g (int64 n, float[B, P, {width}] x, float[B, 0, {width}] empty) => ({kind} y) {{
      y {each(", last{k}")} = Loop(n, "", x {each(", empty")})
        <body=b (int64 t, bool go, {kind} x0 {each(f", {kind} c{{k}}")})
          => (bool go, {kind} next {each(f", {kind} n{{k}}")}) {{
        {each(LAYER + " ")}  next = Slice(x{count}, minus, far, one) }}> }}"""
    weights = {f"w{k}": normal(width, width, seed=k, scale=0.1) for k in range(count)}
    return parse(text, width=[width], minus=[-1], far=[2**62], one=[1], **weights)


def calls_to_fuse(count):
    model, profile = io.load(deep(count)), cProfile.Profile()
    (verdict,) = profile.runcall(wrap, model, True)
    assert verdict.fused
    return pstats.Stats(profile).total_calls


def test_the_work_is_linear_in_the_layers():
    calls_to_fuse(1)
    few, some, many = map(calls_to_fuse, (4, 8, 32))
    assert (many - some) / 24 < 1.05 * (some - few) / 4


def test_the_passes_that_guess_how_caches_grow_look_at_one_layer(monkeypatch):
    lowered, lower = [], call._lower
    monkeypatch.setattr(call, "_lower", lambda *args: lowered.append(args[1]) or lower(*args))
    loop.parse.cache_clear()
    wrapped(model := deep(20))
    assert sum(node.op_type == "Softmax" for node in lowered) < 20 + 6
    assert sum(node.op_type == "Shape" for node in lowered) < 20
    given = 3, normal(2, 4, 6), np.zeros((2, 0, 6), "f4")
    assert_same(Fused(model)(*given), stock(model, *given))


@pytest.mark.parametrize("home", ["outside", "initializer of the body", "Constant in the body"])
def test_weights_are_neither_read_nor_copied(home):
    text = """g (float[T, 100000] x) => (float[T, 100000] y) { y = Scan(x) <num_scan_inputs=1,
      body=b (float[100000] v) => (float[100000] u) { u = MatMul(v, w) }> }"""
    model = io.load(parse(text, w=np.float32(0)))
    huge = ir.LazyTensor(pytest.fail, ir.DataType.FLOAT, ir.Shape([100_000] * 2), name="w")
    weight, body = model.graph.initializers["w"], model.graph[0].attributes["body"].value
    weight.const_value, weight.shape = huge, huge.shape
    if home != "outside":
        del model.graph.initializers["w"]
    if home == "initializer of the body":
        body.register_initializer(weight)
    elif home == "Constant in the body":
        body.insert_before(body[0], constant := ir.node("Constant", [], {"value": huge}))
        weight.replace_all_uses_with(constant.outputs[0])
    _, (verdict,), (stored,) = wrapped(model)
    assert verdict.fused and len(stored) < 1000
    assert not onnx.load_from_string(stored).graph.initializer
    held = [value.const_value for value in model.graph.initializers.values()]
    held += (node.attributes["value"].value for node in model.graph if node.op_type == "Constant")
    assert held == [huge]
