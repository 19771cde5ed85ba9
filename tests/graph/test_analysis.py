"""What the evaluator claims, against what ORT computes."""

import itertools

import numpy as np
import pytest

from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.analysis import Analysis
from tests.graph.support import END, data, parse, session

CONSTANTS = f"""<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}},
    int64[1] back = {{-1}}, int64[1] three = {{-3}}, int64[1] end = {{{END}}}, int64 o = {{0}},
    int64 i = {{1}}, int64 d = {{-2}}, int64[6] pads = {{0, 1, 2, 3, -1, 0}}>"""


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, one, back, two)",
        "y = Slice(x, three, end, two, two)",
        "y = Slice(x, back, three, zero, back)",
        "s = Shape<end = 1>(x) y = Slice(x, s, end, two)",
        "y = Reshape(x, back)",
        "s = Concat<axis = 0>(zero, back, two) y = Reshape(x, s)",
        "s = Shape<start = 2>(x) t = Concat<axis = 0>(s, back) y = Reshape(x, t)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)",
        'y = Einsum<equation = "...ab,...ac">(x, x)',
        "y = Pad(x, pads)",
        "s = Shape(x) y = Tile(x, s)",
        "y = Flatten<axis = -1>(x)",
        "a, y = Split<axis = 1, num_outputs = 2>(x)",
        "t = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, t)",
        "t = Unsqueeze(x, back) y = ReduceSum<keepdims = 0>(t, one)",
        "s = SplitToSequence<axis = 2>(x) y = ConcatFromSequence<axis = 0>(s)",
        "s = Shape(x) t = Mul(s, d) y = Div(t, three)",
        "s = Shape(x) t = Sub(two, s) y = Div(t, two)",
        "s = Shape(x) t = Sub(two, s) y = Mod<fmod = 1>(t, two)",
        "s = Shape(x) t = Less(s, two) y = Where(t, back, s)",
        "s = Shape(x) t = Gather(s, d) y = Range(t, d, d)",
        "s = Shape(x) y = ReduceProd(s)",
        "s = Size(x) y = Range(i, s, i)",
    ],
)
def test_shapes_and_values_are_those_of_a_run(nodes):
    proto = parse(f"g (float[B, 4, T] x) => (y) {CONSTANTS} {{ {nodes} }}")
    model, stock = io.load(proto), session(proto, optimise=False)
    analysis = Analysis.of(model)
    fact, (batch, _, length) = (
        analysis[model.graph.outputs[0]],
        analysis[model.graph.inputs[0]].shape,
    )
    for sizes in itertools.product((1, 2, 5), (1, 3, 6)):
        point = dict(zip((str(batch), str(length)), sizes, strict=True))
        (want,) = stock.run(None, {"x": data(sizes[0], 4, sizes[1])})
        assert tuple(sym.evaluate(size, point) for size in fact.shape) == want.shape
        if want.dtype == np.int64:
            got = [sym.evaluate(fact.at(index), point) for index in np.ndindex(want.shape)]
            assert got == want.ravel().tolist()


def test_a_size_that_may_not_survive_a_cast_is_not_followed():
    model = io.load(
        parse("g (float[N] x) => (y) { s = Shape(x) t = Cast<to = 2>(s) y = Cast<to = 7>(t) }")
    )
    analysis = Analysis.of(model)
    assert analysis[model.graph.outputs[0]].values != analysis[model.graph.inputs[0]].shape


def test_counters_invariants_growth_and_the_trip_count_of_a_while_loop():
    model = io.load(
        parse(f"""g (float[N] x) => (k, same, grown) {CONSTANTS} {{
            n = Size(x) go = Less(o, n)
            k, same, grown = Loop("", go, o, x, x) <body = b (int64 j, bool c, a, s, r)
                => (c2, a2, s2, r2) {{
                t = Add(a, i) a2 = Add(t, i) s2 = Identity(s) r2 = Concat<axis = 0>(r, s)
                next = Add(j, i) c2 = Less(next, n) }}> }}""")
    )
    analysis = Analysis.of(model)
    (n,), (loop,) = analysis[model.graph.inputs[0]].shape, analysis.loops.values()
    assert (loop.trips, loop.steps) == (n, (2, 0, None))
    k, same, grown = (analysis[value] for value in model.graph.outputs)
    assert (k.scalar, same.shape, grown.shape) == (2 * n, (n,), (n + n * n,))
