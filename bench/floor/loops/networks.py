"""Steps of neural networks, whose time goes to products that ORT has tuned kernels for."""

import numpy as np
from onnx import TensorProto

from bench.fused import exports, models

from ..graph import Graph, borrowed, written

_FLOAT = [TensorProto.FLOAT]
_MAX_TOKENS_PER_FRAME = 3  # A transducer then moves on, even without a blank.


def lstm_cell(g: Graph, x: str, h: str, c: str, width: int) -> list[str]:
    """Return the next hidden state and cell state."""
    gates = g("Add", g.linear(x, width, 4 * width, bias=True), g.linear(h, width, 4 * width))
    enter, forget, update, leave = g.several(4, "Split", gates, axis=1, num_outputs=4)
    kept = g("Mul", g("Sigmoid", forget), c)
    c = g("Add", kept, g("Mul", g("Sigmoid", enter), g("Tanh", update)))
    return [g("Mul", g("Sigmoid", leave), g("Tanh", c)), c]


def lstm(g: Graph, width: int) -> list[str]:
    def step(h: str, c: str, x: str) -> list[str]:
        h, c = lstm_cell(g, x, h, c, width)
        return [h, c, h]

    states = [g.filled("B", width), g.filled("B", width)]
    return g.scan(step, states, [g.normal("T", "B", width)], _FLOAT)


def attention(g: Graph, heads: int, width: int) -> list[str]:
    """Self-attention among all positions, in every step."""

    def step(_: str, x: str) -> list[str]:
        q, k, v = (g.linear(x, width, width) for _ in range(3))
        scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 2, 1])), width**-0.5)
        return [g("Add", x, g("MatMul", g("Softmax", scores), v))]

    return g.for_loop(step, g.count("T"), [g.normal(heads, "N", width)])


def memory_attention(g: Graph, width: int) -> list[str]:
    """One query a step attends to an encoder's output."""
    memory = g.normal("N", width)

    def step(h: str, x: str) -> list[str]:
        weights = g("Softmax", g("Gemm", h, memory, transB=1, alpha=width**-0.5))
        h = g("Tanh", g("Add", x, g.linear(g("MatMul", weights, memory), width, width)))
        return [h, h]

    return g.scan(step, [g.normal(1, width)], [g.normal("T", 1, width)], _FLOAT)


def streaming_convolution(g: Graph, channels: int, chunk: int) -> list[str]:
    """A causal convolution over chunks, whose state is the last frames."""
    kernel = g.weight(channels, channels, 3, scale=(3 * channels) ** -0.5)

    def step(context: str, x: str) -> list[str]:
        frames = g("Concat", context, x, axis=2)
        return [g("Slice", frames, [chunk], [chunk + 2], [2]), g("Relu", g("Conv", frames, kernel))]

    return g.scan(step, [g.filled(1, channels, 2)], [g.normal("T", 1, channels, chunk)], _FLOAT)


def image_convolution(g: Graph, channels: int, groups: int, side: int) -> list[str]:
    """A recurrent 3 x 3 convolution over the frames of a video."""
    depth = channels // groups
    kernel = g.weight(channels, depth, 3, 3, scale=0.5 * (9 * depth) ** -0.5)

    def step(h: str, x: str) -> list[str]:
        return [g("Tanh", g("Add", x, g("Conv", h, kernel, pads=[1] * 4, group=groups)))]

    frame = 1, channels, side, side
    return g.scan(step, [g.filled(*frame)], [g.normal("T", *frame)])


def two_layers(g: Graph, width: int, inner: int) -> list[str]:
    """Euler steps of a neural differential equation."""

    def step(_: str, x: str) -> list[str]:
        hidden = g("Relu", g.linear(x, width, inner, bias=True))
        return [g("Add", x, g("Mul", g.linear(hidden, inner, width), 0.02))]

    return g.for_loop(step, g.count("T"), [g.normal("B", width)])


def wide_softmax(g: Graph, width: int) -> list[str]:
    """Averages the distributions over a large vocabulary."""

    def step(total: str, logits: str) -> list[str]:
        return [g("Add", total, g("Softmax", logits))]

    return g.scan(step, [g.filled("B", width)], [g.normal("T", "B", width)])


def transducer(g: Graph, width: int, vocabulary: int) -> list[str]:
    """A batched greedy search. Token 0 is the blank, which moves a row to its next frame."""
    encoded = g.normal("B", "T", width)
    frames = g.size(encoded, 1)
    last_frame = g("Sub", frames, 1)
    embeddings = g.weight(vocabulary, width, scale=1)
    favour_blank = g.constant(2.6 * np.eye(1, vocabulary))  # Most steps then give the blank.

    def step(_number: str, _going: str, at: str, emitted: str, h: str, c: str) -> list[str]:
        frame = g("GatherND", encoded, g("Min", at, last_frame), batch_dims=1)
        joint = g("Tanh", g("Add", frame, g.linear(h, width, width)))
        token = g("ArgMax", g("Add", g.linear(joint, width, vocabulary), favour_blank), axis=1)
        blank = g("Equal", token, 0)
        new_h, new_c = lstm_cell(g, g("Gather", embeddings, g("Squeeze", token, [1])), h, c, width)
        emitted = g("Add", emitted, 1)
        advance = g("Or", blank, g("GreaterOrEqual", emitted, _MAX_TOKENS_PER_FRAME))
        at = g("Add", at, g("Cast", advance, to=TensorProto.INT64))
        going = g("Less", g("ReduceMin", at, keepdims=0), frames)
        h, c = g("Where", blank, h, new_h), g("Where", blank, c, new_c)
        return [going, at, g("Where", advance, 0, emitted), h, c, token]

    counters = [g.filled("B", 1, dtype="i8") for _ in range(2)]
    states = [*counters, g.filled("B", width), g.filled("B", width)]
    return g.while_loop(step, "", states, [TensorProto.INT64])


LOOPS = [
    written("LSTM 320, 300 steps", lstm, 320, B=1, T=300).also("warm", "memory"),
    written("LSTM 128, batch 32", lstm, 128, B=32, T=200).also("cold"),
    written("LSTM 1024, batch 4", lstm, 1024, B=4, T=20).also("memory"),
    borrowed("GRU 384", models.gru, 1, 300, 384),
    borrowed("exported LSTM 64", exports.lstm, 1, 1000, 64).also("warm"),
    borrowed("exported Mamba 256", exports.mamba, 1, 500, 256),
    written("attention 4 x 512 x 64", attention, 4, 64, N=512, T=6),
    written("attention to 1,500 frames", memory_attention, 256, N=1500, T=100).also("cold"),
    written("streaming convolution 256", streaming_convolution, 256, 16, T=100),
    written("convolution 32 x 56 x 56", image_convolution, 32, 1, 56, T=16),
    written("depthwise convolution 64 x 56 x 56", image_convolution, 64, 64, 56, T=16),
    written("square products 512, batch 256", two_layers, 512, 512, B=256, T=8),
    written("thin products 2048 x 4, batch 64", two_layers, 2048, 4, B=64, T=50),
    written("tall products 3 x 16, batch 20,000", two_layers, 3, 16, B=20_000, T=20),
    written("softmax of 8 x 50,000", wide_softmax, 50_000, B=8, T=16),
    written("transducer search 320, batch 8", transducer, 320, 1024, B=8, T=60).also(
        "cold", "warm"
    ),
]
