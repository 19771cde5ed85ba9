"""Steps in types other than float32, and quantised layers as ORT's quantiser writes them."""

import numpy as np
from onnx import TensorProto

from ..cases import COARSE_ERROR
from ..graph import MICROSOFT, Graph, written

# Weights have 7 bits, since ORT's sums of 8-bit products saturate on AVX2.
_WEIGHT_LIMIT = 64


def byte_stencil(g: Graph, side: int) -> list[str]:
    """Each pixel becomes the largest of itself and its four neighbours, less one."""

    def step(_: str, image: str) -> list[str]:
        padded = g("Pad", image, [1, 1, 1, 1])
        corners = (0, 1), (2, 1), (1, 0), (1, 2)
        neighbours = (g("Slice", padded, [y, x], [y + side, x + side]) for y, x in corners)
        return [g("Sub", g("Max", image, *neighbours), g.typed(1, "u1"))]

    return g.for_loop(step, g.count("T"), [g.uniform(side, side, high=256, dtype="u1")])


def byte_queue(g: Graph, frames: int, width: int) -> list[str]:
    """Keeps the latest frames of a video, so it only copies."""

    def step(queue: str, frame: str) -> list[str]:
        return [g("Concat", g("Slice", queue, [1], [frames], [0]), frame, axis=0)]

    video = g.uniform("T", 1, width, high=256, dtype="u1")
    return g.scan(step, [g.filled(frames, width, dtype="u1")], [video])


def masks(g: Graph) -> list[str]:
    def step(parity: str, seen: str, mask: str) -> list[str]:
        return [g("Xor", parity, mask), g("Or", seen, g("And", parity, mask))]

    events = g.feed(["T", "N"], "?", lambda random, shape: random.random(shape) < 0.1)
    return g.scan(step, [g.filled("N", dtype="?"), g.filled("N", dtype="?")], [events])


def hashing(g: Graph) -> list[str]:
    """A polynomial hash in 64-bit integers."""

    def step(digest: str, token: str) -> list[str]:
        return [g("Mod", g("Add", g("Mul", digest, 31), token), 1_000_003)]

    return g.scan(step, [g.filled("B", dtype="i8")], [g.uniform("T", "B", high=256, dtype="i8")])


def recurrence(g: Graph, width: int, dtype: str) -> list[str]:
    """A simple recurrent layer in another floating-point type."""
    weights = g.typed(np.random.default_rng(0).normal(0, 0.5 * width**-0.5, (width, width)), dtype)

    def step(h: str, x: str) -> list[str]:
        return [g("Tanh", g("Add", g("MatMul", h, weights), x))]

    return g.scan(
        step, [g.filled("B", width, dtype=dtype)], [g.normal("T", "B", width, dtype=dtype)]
    )


def float16_recurrence(g: Graph, width: int) -> list[str]:
    g.error = COARSE_ERROR
    return recurrence(g, width, "f2")


def float64_recurrence(g: Graph, width: int) -> list[str]:
    return recurrence(g, width, "f8")


def int8_product(g: Graph, width: int) -> list[str]:
    g.error = COARSE_ERROR
    weights = g.integers(width, width, low=-_WEIGHT_LIMIT, high=_WEIGHT_LIMIT, dtype="i1")

    def step(h: str, x: str) -> list[str]:
        rounded, scale, zero = g.several(3, "DynamicQuantizeLinear", h)
        sums = g("MatMulInteger", rounded, weights, zero, g.typed(0, "i1"))
        scale = g("Mul", scale, width**-0.5 / _WEIGHT_LIMIT)
        return [g("Tanh", g("Add", g("Mul", g("Cast", sums, to=TensorProto.FLOAT), scale), x))]

    return g.scan(step, [g.normal("B", width)], [g.normal("T", "B", width)])


def int8_lstm(g: Graph, width: int) -> list[str]:
    g.error = COARSE_ERROR
    weights = [
        g.integers(1, width, 4 * width, low=-_WEIGHT_LIMIT, high=_WEIGHT_LIMIT, dtype="i1")
        for _ in range(2)
    ]
    scale, zero = g.constant([width**-0.5 / _WEIGHT_LIMIT]), g.typed([0], "i1")

    def step(h: str, c: str, x: str) -> list[str]:
        inputs = x, *weights, "", "", h, c, "", scale, zero, scale, zero
        return g.several(3, "DynamicQuantizeLSTM", *inputs, hidden_size=width, domain=MICROSOFT)[1:]

    states = [g.filled(1, "B", width), g.filled(1, "B", width)]
    return g.scan(step, states, [g.normal("T", 1, "B", width)])


LOOPS = [
    written("stencil on 512 x 512 bytes", byte_stencil, 512, T=30),
    written("queue of 16 frames of bytes", byte_queue, 16, 84 * 84, T=200),
    written("100,000 boolean masks", masks, N=100_000, T=50),
    written("int64 hashes, batch 4096", hashing, B=4096, T=200),
    written("float16 recurrence 512, batch 8", float16_recurrence, 512, B=8, T=100),
    written("float64 recurrence 256, batch 32", float64_recurrence, 256, B=32, T=100),
    written("int8 product 256, batch 64", int8_product, 256, B=64, T=100),
    written("int8 LSTM 320, 300 steps", int8_lstm, 320, B=1, T=300),
    written("int8 LSTM 512, batch 16", int8_lstm, 512, B=16, T=40).also("memory"),
]
