"""Two small models, with inputs and NumPy's answers, for `demo` and `doctor`."""

from typing import Any, NamedTuple

import numpy as np
import onnx.parser

_HEAD = '<ir_version: 8, opset_import: ["": 17]>'


class Sample(NamedTuple):
    """A model, its inputs, and the outputs that NumPy gives for them."""

    title: str
    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: list[Any]


def _parse(text: str, name: str) -> onnx.ModelProto:
    """Parse a graph of one node, and give that node a name for the report."""
    model = onnx.parser.parse_model(_HEAD + text)
    model.graph.node[0].name = name
    return model


def loop(steps: int = 12) -> Sample:
    """Return a Loop that keeps each step, which takes ConcatOutput."""
    text = """
    g (int64 steps, float[B, 32] start) => (float[B, 32] last, float[T, B, 32] path) {
      last, path = Loop(steps, "", start) <body = step (int64 i, bool go, float[B, 32] x)
          => (bool on, float[B, 32] next, float[B, 32] kept) {
        on = Identity(go)
        pull = Cos(x)
        next = Sub(pull, x)
        kept = Identity(next)
      }>
    }"""
    start = np.random.default_rng(0).uniform(0.4, 0.5, (16, 32)).astype(np.float32)
    path = [start]
    for _ in range(steps):
        path.append(np.cos(path[-1]) - path[-1])
    feeds = {"steps": np.array(steps, np.int64), "start": start}
    title = f"Loop: {steps:,} steps of x <- cos(x) - x, each step kept"
    return Sample(title, _parse(text, "iterate"), feeds, [path[-1], np.stack(path[1:])])


def scan() -> Sample:
    """Return a Scan along an inner axis, which takes a Transpose in and another out."""
    text = """
    g (float[B, 32] start, float[B, T, 32] xs) => (float[B, 32] last, float[B, T, 32] sums) {
      last, sums = Scan(start, xs) <num_scan_inputs = 1, scan_input_axes = [1],
          scan_output_axes = [1], body = step (float[B, 32] sum, float[B, 32] x)
          => (float[B, 32] next, float[B, 32] kept) {
        next = Add(sum, x)
        kept = Identity(next)
      }>
    }"""
    xs = np.random.default_rng(1).standard_normal((16, 50, 32), np.float32)
    feeds, sums = {"start": np.zeros((16, 32), np.float32), "xs": xs}, xs.cumsum(1)
    title = "Scan: a running sum along axis 1 of [16, 50, 32]"
    return Sample(title, _parse(text, "running_sum"), feeds, [sums[:, -1], sums])
