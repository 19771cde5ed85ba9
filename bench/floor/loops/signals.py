"""Filters, solvers and dynamic programs: mostly many small steps, where fusing gains most."""

import numpy as np
from onnx import TensorProto

from bench.fused import exports, models

from ..graph import Graph, borrowed, written

_FLOAT = [TensorProto.FLOAT]


def biquads(g: Graph, sections: int, channels: int) -> list[str]:
    """A cascade of low-pass sections in transposed direct form II."""

    def step(*values: str) -> list[str]:
        *delays, x = values
        states = []
        for first, second in zip(delays[::2], delays[1::2], strict=True):
            y = g("Add", g("Mul", x, 0.2), first)
            states.append(g("Add", g("Sub", g("Mul", x, 0.4), g("Mul", y, -0.4)), second))
            states.append(g("Sub", g("Mul", x, 0.2), g("Mul", y, 0.2)))
            x = y
        return [*states, x]

    delays = [g.filled(channels) for _ in range(2 * sections)]
    return g.scan(step, delays, [g.normal("T", channels)], _FLOAT)


def garch(g: Graph) -> list[str]:
    def step(variance: str, change: str) -> list[str]:
        shock = g("Mul", g("Mul", change, change), 0.1)
        variance = g("Add", g("Add", shock, 0.05), g("Mul", variance, 0.85))
        return [variance, g("Sqrt", variance)]

    return g.scan(step, [g.filled(value=1)], [g.normal("T")], _FLOAT)


def kalman(g: Graph, width: int) -> list[str]:
    """A Kalman filter with one measurement a step."""
    motion = 0.9 * np.eye(width) + 0.05 * np.eye(width, k=1)
    sensor, noise = g.weight(width, 1, scale=1), g.constant(0.1 * np.eye(width))

    def step(mean: str, covariance: str, measured: str) -> list[str]:
        mean = g("MatMul", g.constant(motion), mean)
        moved = g("MatMul", g("MatMul", g.constant(motion), covariance), g.constant(motion.T))
        covariance = g("Add", moved, noise)
        cross = g("MatMul", covariance, sensor)
        gain = g("Div", cross, g("Add", g("Gemm", sensor, cross, transA=1), 1.0))
        surprise = g("Sub", measured, g("Gemm", sensor, mean, transA=1))
        mean = g("Add", mean, g("Mul", gain, surprise))
        return [mean, g("Sub", covariance, g("Gemm", gain, cross, transB=1)), mean]

    return g.scan(step, [g.filled(width, 1), noise], [g.normal("T")], _FLOAT)


def ctc(g: Graph, labels: int) -> list[str]:
    """The forward pass of connectionist temporal classification, in logarithms."""

    def step(alpha: str, emitted: str) -> list[str]:
        padded = g("Pad", alpha, [0, 2, 0, 0], -1e4)
        paths = [alpha, g("Slice", padded, [1], [-1], [1]), g("Slice", padded, [0], [-2], [1])]
        top = g("Max", *paths)
        total = g("Sum", *(g("Exp", g("Sub", path, top)) for path in paths))
        return [g("Add", g("Add", top, g("Log", total)), emitted)]

    return g.scan(step, [g.normal("B", labels)], [g.uniform("T", "B", labels, low=-3, high=0)])


def sinkhorn(g: Graph) -> list[str]:
    """Scales a matrix's rows and columns in turn."""

    def step(_: str, plan: str) -> list[str]:
        plan = g("Div", plan, g("ReduceSum", plan, [1]))
        return [g("Div", plan, g("ReduceSum", plan, [0]))]

    return g.for_loop(step, g.constant(20), [g.uniform("N", "M", low=0.1)])


def power_iteration(g: Graph) -> list[str]:
    """Its matrix is an input, so nobody can pack it beforehand."""
    matrix = g.uniform("N", "N")

    def step(_: str, vector: str) -> list[str]:
        image = g("MatMul", matrix, vector)
        return [g("Div", image, g("ReduceL2", image))]

    return g.for_loop(step, g.count("T"), [g.uniform("N", 1, low=0.1)])


def k_means(g: Graph, clusters: int, width: int) -> list[str]:
    """Soft assignments keep the result from depending on ties."""
    points = g.normal("N", width)

    def step(_: str, centres: str) -> list[str]:
        lengths = g("ReduceSumSquare", centres, [1], keepdims=0)
        shares = g("Softmax", g("Gemm", points, centres, lengths, transB=1, beta=-0.5))
        masses = g("Transpose", g("ReduceSum", shares, [0]))
        return [g("Div", g("Gemm", shares, points, transA=1), g("Add", masses, 1e-3))]

    return g.for_loop(step, g.count("T"), [g.normal(clusters, width)])


LOOPS = [
    written("biquad, 15,000 samples", biquads, 1, 1, T=15_000).also("warm", "memory"),
    written("4 biquads, stereo", biquads, 4, 2, T=5000),
    written("GARCH, 15,000 days", garch, T=15_000),
    written("Kalman filter 6", kalman, 6, T=5000),
    written("CTC 4 x 1000 x 201", ctc, 201, B=4, T=1000).also("cold"),
    written("Sinkhorn 300 x 300", sinkhorn, N=300, M=300).also("cold"),
    written("power iteration 1024", power_iteration, N=1024, T=50),
    written("soft k-means 10,000 x 32", k_means, 16, 32, N=10_000, T=10),
    borrowed("exported advantages, 16 rows", exports.advantages, 16, 1000),
    borrowed("exported Viterbi 32, batch 4", exports.viterbi, 4, 1000, 32),
    borrowed("moving average 16,384 x 200", models.moving_average, 16_384, 200, 1).also("memory"),
    borrowed("pendulum 4096", models.pendulum, 4096, 1000),
    borrowed("fixed point 65,536", models.fixed_point, 65_536),
]
