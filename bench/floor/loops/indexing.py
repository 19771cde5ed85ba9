"""Steps that gather, scatter, sort, accumulate or move their data, and compute little."""

from onnx import TensorProto

from ..graph import Graph, written


def embedding_bags(g: Graph, rows: int, width: int) -> list[str]:
    table = g.weight(rows, width, scale=1)

    def step(total: str, ids: str) -> list[str]:
        return [g("Add", total, g("ReduceSum", g("Gather", table, ids), [0]))]

    return g.scan(step, [g.filled(1, width)], [g.uniform("T", "N", high=rows, dtype="i8")])


def resampling(g: Graph, particles: int, width: int) -> list[str]:
    """Copies whole rows, as a particle filter or a beam search does."""

    def step(rows: str, parents: str) -> list[str]:
        return [g("Gather", rows, parents)]

    parents = g.uniform("T", particles, high=particles, dtype="i8")
    return g.scan(step, [g.normal(particles, width)], [parents])


def element_gather(g: Graph, width: int) -> list[str]:
    order = g.uniform("B", width, high=width, dtype="i8")

    def step(_: str, x: str) -> list[str]:
        return [g("Mul", g("Add", x, g("GatherElements", x, order, axis=1)), 0.5)]

    return g.for_loop(step, g.count("T"), [g.normal("B", width)])


def histogram(g: Graph, bins: int) -> list[str]:
    def step(counts: str, places: str, weights: str) -> list[str]:
        return [g("ScatterElements", counts, places, weights, reduction="add")]

    samples = [g.uniform("T", "N", high=bins, dtype="i8"), g.uniform("T", "N")]
    return g.scan(step, [g.filled(bins)], samples)


def top_k(g: Graph, count: int, width: int) -> list[str]:
    def step(total: str, scores: str) -> list[str]:
        best, places = g.several(2, "TopK", scores, [count])
        return [g("Add", total, best), places]

    return g.scan(step, [g.filled("B", count)], [g.normal("T", "B", width)], [TensorProto.INT64])


def cumulative_sum(g: Graph, side: int, axis: int) -> list[str]:
    def step(_: str, x: str) -> list[str]:
        return [g("Add", x, g("Mul", g("CumSum", x, axis), 0.1 / side))]

    return g.for_loop(step, g.count("T"), [g.normal(side, side)])


def transposing(g: Graph, side: int) -> list[str]:
    def step(_: str, x: str) -> list[str]:
        return [g("Add", g("Mul", x, 0.9), g("Mul", g("Transpose", x), 0.1))]

    return g.for_loop(step, g.count("T"), [g.normal(side, side)])


def max_pooling(g: Graph, channels: int, side: int) -> list[str]:
    def step(_: str, x: str) -> list[str]:
        return [g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)]

    return g.for_loop(step, g.count("T"), [g.normal(1, channels, side, side)])


def overhanging_window(g: Graph, window: int, width: int) -> list[str]:
    """The last windows run off the end, so a step's shapes depend on its number."""
    frames, hop = g.normal("T", width), window // 4
    count = g("Div", g("Add", g.size(frames, 0), hop - 1), hop)

    def step(number: str, h: str) -> list[str]:
        start = g("Unsqueeze", g("Mul", number, hop), [0])
        piece = g("Slice", frames, start, g("Add", start, window), [0])
        features = g("Tanh", g.linear(g("Add", piece, h), width, width))
        return [g("ReduceMean", features, [0])]

    return g.for_loop(step, count, [g.filled(1, width)])


def selection(g: Graph) -> list[str]:
    """Sums the positive values, whose number depends on the data."""

    def step(total: str, x: str) -> list[str]:
        places = g("Squeeze", g("NonZero", g("Greater", x, 0.0)), [0])
        return [g("Add", total, g("ReduceSum", g("Gather", x, places)))]

    return g.scan(step, [g.filled(1)], [g.normal("T", "N")])


LOOPS = [
    written("embedding bags of 512 x 128", embedding_bags, 50_000, 128, N=512, T=100).also(
        "memory"
    ),
    written("gather of 1024 rows of 256", resampling, 1024, 256, T=50),
    written("gather of 64 x 4096 elements", element_gather, 4096, B=64, T=20),
    written("scatter into 1,000 bins", histogram, 1000, N=20_000, T=50),
    written("top 50 of 50,000", top_k, 50, 50_000, B=1, T=50),
    written("top 4 of 256 x 64", top_k, 4, 64, B=256, T=50),
    written("sort of 8 x 2048", top_k, 2048, 2048, B=8, T=10),
    written("CumSum down 512 x 512", cumulative_sum, 512, 0, T=20),
    written("CumSum along 512 x 512", cumulative_sum, 512, 1, T=20),
    written("transpose 1024 x 1024", transposing, 1024, T=10),
    written("max pooling 32 x 64 x 64", max_pooling, 32, 64, T=20),
    written("window that runs off the end", overhanging_window, 16, 256, T=1001).also("warm"),
    written("selection by NonZero", selection, N=1000, T=500),
]
