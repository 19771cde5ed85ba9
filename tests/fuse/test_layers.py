"""Recurrent cells, stencils and TopK inside a body, against ORT's own kernels."""

import numpy as np
import pytest

from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

HIDDEN, WIDTH = 5, 3


def scanned(piece, nodes, results, **weights):
    """A Scan whose body reads `v`, and stacks `results`: each a name, a type and a rank."""
    outer = ", ".join(f"{kind}[{','.join('?' * (n + 1))}] all_{name}" for name, kind, n in results)
    inner = ", ".join(f"{kind}[{','.join('?' * n)}] {name}" for name, kind, n in results)
    text = f"""g (float[T, {piece}] x) => ({outer}) {{
      {", ".join(f"all_{name}" for name, _, _ in results)} = Scan(x) <num_scan_inputs = 1,
          body = b (float[{piece}] v) => ({inner}) {{ {nodes} }}> }}"""
    return parse(text, **weights)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "extra"),
    [
        ("RNN", 1, ""),
        ("RNN", 1, ', activations = ["Relu", "Relu"]'),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1, clip = 0.5"),
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip = 0.5"),
    ],
)
def test_a_recurrent_layer(gpu, op, gates, extra, direction):
    ways, rows = 2 if direction == "bidirectional" else 1, gates * HIDDEN
    shapes = {"W": (rows, WIDTH), "R": (rows, HIDDEN), "bias": (2 * rows,), "h": (2, HIDDEN)}
    results = [("y", "float", 4), ("last", "float", 3)]
    if op == "LSTM":
        shapes |= {"c": (2, HIDDEN), "P": (3 * HIDDEN,)}
        results.append(("cell", "float", 3))
    weights = {name: normal(ways, *shape, seed=ord(name[0])) for name, shape in shapes.items()}
    extra = extra if ways == 2 else extra.replace('"Relu", ', "")
    node = f"""{", ".join(name for name, _, _ in results)} = {op}
        <hidden_size = {HIDDEN}, direction = "{direction}"{extra}>
        (v, W, R, bias, "", {", ".join([*shapes][3:])})"""
    model, x = scanned(f"3, 2, {WIDTH}", node, results, **weights), normal(2, 3, 2, WIDTH)
    assert_same(Fused(model, gpu)(x), stock(model, x))


@pytest.mark.parametrize(
    "attributes",
    [
        "group = 2",
        "group = 2, pads = [2, 0, 1, 3], strides = [2, 1], dilations = [1, 2]",
        'group = 2, auto_pad = "SAME_LOWER", strides = [3, 2]',
        'group = 2, auto_pad = "SAME_UPPER"',
    ],
)
def test_a_convolution_at_any_size(gpu, attributes):
    weights = {"w": normal(6, 2, 2, 3), "bias": normal(6)}
    node = f"y = Conv <{attributes}> (v, w, bias)"
    model = scanned("B, 4, H, W", node, [("y", "float", 4)], **weights)
    fused = Fused(model, gpu)
    for x in normal(2, 3, 4, 7, 9), normal(1, 1, 4, 2, 6):
        assert_same(fused(x), stock(model, x))


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_position(gpu, largest):
    node = f"y, at = TopK <largest = {largest}> (v, k)"
    model = scanned("B, N", node, [("y", "float", 2), ("at", "int64", 2)], k=[3])
    x = np.round(normal(2, 4, 40))
    x[0, 0], x[0, 1] = -np.inf, np.inf
    assert_same(Fused(model, gpu)(x), stock(model, x))


def test_layers_too_large_to_gain_say_so():
    wide = scanned("B, 32, N", "y = Conv(v, w)", [("y", "float", 3)], w=normal(4, 32, 3))
    node = f"y = RNN <hidden_size = {HIDDEN}> (v, w, r)"
    weights = {"w": normal(1, HIDDEN, WIDTH), "r": normal(1, HIDDEN, HIDDEN)}
    long = scanned(f"S, B, {WIDTH}", node, [("y", "float", 4)], **weights)
    for model, words in (wide, "more than 64 terms"), (long, "its own sequence"):
        (verdict,) = wrapped(model)[1]
        assert not verdict.fused and words in verdict.reason
