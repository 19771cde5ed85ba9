"""Loops that take few steps, so that the cost of entering and preparing them shows."""

from onnx import TensorProto

from ..graph import Graph, written
from .networks import lstm, lstm_cell


def running_sum(g: Graph, width: int) -> list[str]:
    def step(total: str, x: str) -> list[str]:
        total = g("Add", total, x)
        return [total, total]

    return g.scan(step, [g.filled(width)], [g.normal("T", width)], [TensorProto.FLOAT])


def uncounted_lstm(g: Graph, width: int) -> list[str]:
    """A Loop with a condition and no trip count, as tf2onnx can write it."""
    sequence = g.normal("T", "B", width)
    length = g.size(sequence, 0)

    def step(_number: str, _going: str, at: str, h: str, c: str) -> list[str]:
        states = lstm_cell(g, g("Gather", sequence, at), h, c, width)
        at = g("Add", at, 1)
        return [g("Less", at, length), at, *states]

    return g.while_loop(step, "", [g.constant(0), g.filled("B", width), g.filled("B", width)])


def early_exit(g: Graph, width: int, frames: int) -> list[str]:
    """It could read a long sequence, but its condition stops it after `T` steps."""
    sequence, stop = g.normal(frames, 1, width), g.count("T")

    def step(number: str, _going: str, h: str, c: str) -> list[str]:
        h, c = lstm_cell(g, g("Gather", sequence, number), h, c, width)
        return [g("Less", g("Add", number, 1), stop), h, c, h]

    states = [g.filled(1, width), g.filled(1, width)]
    return g.while_loop(step, g.size(sequence, 0), states, [TensorProto.FLOAT])


def converged(g: Graph) -> list[str]:
    """Newton's method for square roots, from a start so good that one step ends it."""
    squares = g.uniform("N", low=1, high=1.0001)

    def step(_number: str, _going: str, root: str) -> list[str]:
        better = g("Mul", g("Add", root, g("Div", squares, root)), 0.5)
        change = g("ReduceMax", g("Abs", g("Sub", better, root)), keepdims=0)
        return [g("Greater", change, 1e-3), better]

    return g.while_loop(step, g.constant(100), [g.filled("N", value=1)])


LOOPS = [
    written("one tiny step", running_sum, 4, T=1).also("warm"),
    written("ten tiny steps", running_sum, 4, T=10),
    written("one step of a million sums", running_sum, 1_000_000, T=1),
    written("one step of LSTM 512", lstm, 512, B=1, T=1),
    written("while LSTM 400, one step", uncounted_lstm, 400, B=1, T=1),
    written("while LSTM 400, ten steps", uncounted_lstm, 400, B=1, T=10),
    written("exit after one step of 2,000", early_exit, 256, 2000, T=1),
    written("exit after ten steps of 2,000", early_exit, 256, 2000, T=10),
    written("Newton's method, converged at once", converged, N=10_000),
]
