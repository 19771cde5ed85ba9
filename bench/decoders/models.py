"""Three decoders with random weights, each one Loop whose caches grow."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from .builder import Builder

_POSITIONS = 1024
_DISTANCES = 32  # that T5's bias tells apart, to either side


@dataclass(frozen=True)
class Case:
    name: str
    family: Literal["gpt2", "llama", "t5"]
    layers: int
    heads: int
    cached_heads: int
    inner: int
    vocabulary: int
    head: int = 64
    beams: int = 1
    prompt: int = 16
    steps: int = 64

    @property
    def width(self) -> int:
        return self.heads * self.head

    def feeds(self, batch: int) -> dict[str, Any]:
        """No token is the end token, so each step asks whether to stop, and none does."""
        prompt = np.random.default_rng(1).integers(self.vocabulary, size=(batch, self.prompt))
        return {"prompt": prompt, "end": np.array(-1), "steps": np.array(self.steps)}


def cases(small: bool) -> list[Case]:
    real = [
        Case("distilgpt2", "gpt2", 6, 12, 12, 3072, 50257),
        Case("smollm2-135m", "llama", 30, 9, 3, 1536, 49152),
        Case("t5-small", "t5", 6, 8, 8, 2048, 32128, beams=4),
    ]
    tiny = (replace(c, layers=1, inner=48, vocabulary=61, head=4, prompt=3, steps=6) for c in real)
    return list(tiny) if small else real


class _Transformer:
    """Hidden values are [rows, positions, width], and heads are [rows, heads, positions, head]."""

    def __init__(self, case: Case) -> None:
        self.case, self.g = case, Builder()
        # Small, or the tied output layer would only ever repeat the last token.
        self.table = self.g.weight(case.vocabulary, case.width, scale=case.width**-0.5)

    def norm(self, x: str) -> str:
        g, width = self.g, self.case.width
        gain = g.weight(width, scale=0.1, mean=1)
        if self.case.family == "gpt2":
            return g("LayerNormalization", x, gain, g.weight(width, scale=0.02))
        square = g("ReduceMean", g("Pow", x, 2.0), [-1])
        return g("Mul", g("Div", x, g("Sqrt", g("Add", square, 1e-6))), gain)

    def linear(self, x: str, rows: int, columns: int) -> str:
        return self.g.linear(x, rows, columns, bias=self.case.family == "gpt2")

    def heads(self, x: str, count: int) -> str:
        g, c = self.g, self.case
        y = g("Reshape", self.linear(x, c.width, count * c.head), [0, 0, count, c.head])
        return g("Transpose", y, perm=[0, 2, 1, 3])

    def rotated(self, x: str, cos: str, sin: str) -> str:
        g = self.g
        low, high = g.several(2, "Split", x, axis=3, num_outputs=2)
        return g("Add", g("Mul", x, cos), g("Mul", g("Concat", g("Neg", high), low, axis=3), sin))

    def attend(self, q: str, k: str, v: str, bias: str | None) -> str:
        g, c = self.g, self.case
        if (group := c.heads // c.cached_heads) > 1:
            wide = (g("Expand", g("Unsqueeze", x, [2]), [1, 1, group, 1, 1]) for x in (k, v))
            k, v = (g("Reshape", x, [0, c.heads, -1, c.head]) for x in wide)
        scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), c.head**-0.5)
        mixed = g("MatMul", g("Softmax", g("Add", scores, bias) if bias else scores), v)
        joined = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, c.width])
        return self.linear(joined, c.width, c.width)

    def feed_forward(self, x: str) -> str:
        g, c = self.g, self.case
        y = self.linear(x, c.width, c.inner)
        if c.family == "gpt2":
            y = g("Gelu", y, approximate="tanh")
        elif c.family == "llama":
            y = g("Mul", g("Mul", y, g("Sigmoid", y)), self.linear(x, c.width, c.inner))
        else:
            y = g("Relu", y)
        return self.linear(y, c.inner, c.width)

    def stack(self, ids: str, past: list[str], cross: list[str]) -> tuple[str, list[str]]:
        """The last hidden values and the longer caches. With no `past` it is an encoder."""
        g, c = self.g, self.case
        seen = g.size(past[0], 2) if past else 0
        total = g("Add", seen, g.size(ids, 1))
        at = g("Range", seen, total, 1)
        ahead = g("Sub", g("Range", 0, total, 1), g("Unsqueeze", at, [1]))
        x, caches = g("Gather", self.table, ids), list[str]()
        if c.family == "t5":  # Its decoder takes one token a step, so it needs no mask.
            near = g("Clip", ahead, -_DISTANCES, _DISTANCES)
            bias = g("Gather", g.weight(c.heads, 2 * _DISTANCES + 1, scale=1), near, axis=1)
        else:
            bias = g("Where", g("Greater", ahead, 0), -1e9, 0.0)
        if c.family == "gpt2":
            x = g("Add", x, g("Gather", g.weight(_POSITIONS, c.width, scale=0.1), at))
        if c.family == "llama":
            rates = g.constant(np.tile(1e5 ** (-np.arange(0, c.head, 2) / c.head), 2))
            angles = g("Mul", g("Unsqueeze", g("Cast", at, to=TensorProto.FLOAT), [1]), rates)
            turn = g("Cos", angles), g("Sin", angles)
        for layer in range(c.layers):
            y, pair = self.norm(x), slice(2 * layer, 2 * layer + 2)
            q, k, v = (self.heads(y, n) for n in (c.heads, c.cached_heads, c.cached_heads))
            if c.family == "llama":
                q, k = self.rotated(q, *turn), self.rotated(k, *turn)
            if past:
                k, v = (g("Concat", *p, axis=2) for p in zip(past[pair], (k, v), strict=True))
                caches += k, v
            x = g("Add", x, self.attend(q, k, v, bias))
            if cross:
                k, v = cross[pair]
                x = g("Add", x, self.attend(self.heads(self.norm(x), c.heads), k, v, None))
            x = g("Add", x, self.feed_forward(self.norm(x)))
        return self.norm(x), caches

    def start(self) -> tuple[list[str], list[str]]:
        """The first states, and the keys and values of an encoder's output."""
        g, c = self.g, self.case
        batch, ids, cross = g.size("prompt", 0), "prompt", []
        rows, scores = g("Mul", batch, c.beams), g.zeros(batch, [c.beams], "f4")
        if c.family == "t5":
            owners = g("Div", g("Range", 0, rows, 1), c.beams)
            memory = g("Gather", self.stack("prompt", [], [])[0], owners)
            ids = g.zeros(rows, [1], "i8")
            cross = [self.heads(memory, c.heads) for _ in range(2 * c.layers)]
            scores = g("Add", scores, g.constant([0.0] + [-1e9] * (c.beams - 1)))
        caches = (g.zeros(rows, [c.cached_heads, 0, c.head], "f4") for _ in range(2 * c.layers))
        return [g.zeros(rows, [0], "i8"), scores, ids, *caches], cross

    def step(self, states: list[str], cross: list[str]) -> list[str]:
        """Whether to go on, and the next states."""
        g, c = self.g, self.case
        tokens, scores, ids, *past = states
        hidden, past = self.stack(ids, past, cross)
        logits = g("Gemm", g("Gather", hidden, -1, axis=1), self.table, transB=1)
        g.product_bytes += g.constants[self.table].nbytes
        if c.beams == 1:
            ids, scores = g("ArgMax", logits, axis=1), g("Add", scores, g("ReduceMax", logits, [1]))
        else:
            totals = g("Add", g("LogSoftmax", logits), g("Reshape", scores, [-1, 1]))
            totals = g("Reshape", totals, [-1, c.beams * c.vocabulary])
            scores, picks = g.several(2, "TopK", totals, [c.beams])
            firsts = g("Unsqueeze", g("Mul", g("Range", 0, g.size(picks, 0), 1), c.beams), [1])
            rows = g("Reshape", g("Add", g("Div", picks, c.vocabulary), firsts), [-1])
            ids = g("Reshape", g("Mod", picks, c.vocabulary), [-1, 1])
            tokens, *past = (g("Gather", x, rows) for x in (tokens, *past))
        going = g("Cast", g("Not", g("Equal", ids, "end")), to=TensorProto.INT64)
        go = g("Greater", g("ReduceSum", going, keepdims=0), 0)
        return [go, g("Concat", tokens, ids, axis=1), scores, ids, *past]


def save(case: Case, path: Path) -> int:
    """Writes a model that gives tokens and scores. Returns the weights' bytes that a step reads."""
    net, info = _Transformer(case), helper.make_tensor_value_info
    g, whole, real = net.g, TensorProto.INT64, TensorProto.FLOAT
    first, cross = net.start()
    before = g.take_nodes()
    kinds = [(whole, 2), (real, 2), (whole, 2), *[(real, 4)] * (2 * case.layers)]

    def typed(names: list[str]) -> list[onnx.ValueInfoProto]:
        return [info(x, kind, [None] * rank) for x, (kind, rank) in zip(names, kinds, strict=False)]

    states = [f"state_{k}" for k in range(len(first))]
    go, *after = net.step(states, cross)
    step_bytes = g.product_bytes
    inputs = [info("i", whole, []), info("going", TensorProto.BOOL, []), *typed(states)]
    outputs = [info(go, TensorProto.BOOL, []), *typed(after)]
    body = helper.make_graph(g.take_nodes(), "step", inputs, outputs)
    last = g.several(len(first), "Loop", "steps", g.constant(True), *first, body=body)
    inputs = [info("prompt", whole, ["B", "T"]), info("end", whole, []), info("steps", whole, [])]
    graph = helper.make_graph(before + g.nodes, case.name, inputs, typed(last[:2]))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in g.constants.items()
    )
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return step_bytes
