"""Measures the constants of the GPU's cost model, and prints them beside those that it assumes.

Each constant is the time of one small action, such as a barrier. It is found by timing n and 2n
repeats, so that the cost of the launch cancels out. `prices.cu` has the kernels.

The constants are the fields of `CostParams` in fuse/cuda/cost.py. In standalone mode a fused loop
competes with ORT's CPU provider, so the time of a node there, from fuse/cpu_cost.py, is shown too.
"""

import argparse
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from ortgpu_helpers import device
from ortgpu_helpers.fuse import cpu_cost
from ortgpu_helpers.fuse.cuda import cost, source
from ortgpu_helpers.fuse.cuda.cards import architecture, with_typical_figures
from ortgpu_helpers.tables import table

from ..fused import contenders
from ..fused.models import Case

Measurements = Iterator[tuple[str, float]]
"""The name of each constant, and its value in the cost model's unit."""

_STATUS_BYTES = 256  # enough for the `Status` that a grid barrier counts in
_EXTRA_NODES = 20  # A body with this many more nodes than another shows the cost of one.
_CPU_NODE = "cpu_cost.NODE_SECONDS"


def _seconds_per_repeat(prepare: Callable[[int], Callable[[], object]], count: int) -> float:
    """Return the seconds that one more repeat adds. `prepare(n)` returns a run of n repeats."""
    short, long = (min(timeit.repeat(prepare(n), number=1, repeat=4)) for n in (count, 2 * count))
    return max(long - short, 1e-12) / count  # Noise must not make it zero, as callers divide by it.


def of_kernels(gpu: device.Gpu, quick: bool) -> Measurements:
    """Measure the constants that price a fused kernel."""
    card = with_typical_figures(gpu.limits)
    words = 1 << (12 if quick else 18)  # 1 MiB fits the L2 cache, but not the L1.
    text = "\n".join([*source.headers(()), Path(__file__).with_suffix(".cu").read_text()])
    memory = gpu.allocate(4 * words + _STATUS_BYTES, 0)
    gpu.fill(memory.ptr, 0, 4 * words + _STATUS_BYTES, 0)

    def cycles(entry: str, blocks: int, threads: int, count: int) -> float:
        """Return the cycles of one repeat inside a kernel."""
        kernel = gpu.load(text, source.OPTIONS, entry)

        def run(n: int) -> None:
            arguments = [*map(np.uint64, (n, memory.ptr, words, memory.ptr + 4 * words))]
            gpu.launch(kernel, (blocks, 1, 1), (threads, 1, 1), arguments, cooperative=blocks > 1)
            gpu.synchronize(0)

        return card.hertz * _seconds_per_repeat(lambda n: partial(run, n), 1 if quick else count)

    yield "grid_barrier", cycles("grid_barriers", card.multiprocessors, 256, 10_000) / card.hertz
    yield "block_barrier", cycles("block_barriers", 1, 256, 1_000_000)
    yield "round_trip", cycles("round_trips", 1, 1, 100_000)
    counted = 2 + cost.SLOW_OPS["tanh"]  # the instructions that the model counts for one repeat
    yield "lone_issue", cycles("instructions", 1, 32, 200_000) / counted
    warps = 1024 / architecture(card.arch).lanes
    yield "issue", cycles("instructions", 1, 1024, 50_000) / counted / warps
    yield "block_bytes", 4 * words / cycles("reads", 1, 1024, 1000)


def _step(provider: str, nodes: int, width: int, count: int) -> float:
    """Return the seconds of an iteration on stock ORT, of products if `width` is over 1."""
    op = "MatMul(v{}, W)" if width > 1 else "Sin(v{})"
    body = " ".join(f"v{k + 1} = {op.format(k)}" for k in range(nodes))
    kind, eye = f"float[{width}, {width}]", np.eye(width, dtype=np.float32)

    def prepare(steps: int) -> Callable[[], object]:
        text = f"""g ({kind} x) => ({kind} y) {{
          y = Loop(n, "", x) <body = b (int64 t, bool go, {kind} v0)
              => (bool on, {kind} v{nodes}) {{ on = Identity(go) {body} }}> }}"""
        weights = {"n": np.array(steps), **({"W": eye} if width > 1 else {})}
        return contenders.stock(Case("", text, weights, {"x": eye}, tuple), provider).run

    return _seconds_per_repeat(prepare, count)


def of_providers(gpu: device.Gpu, quick: bool) -> Measurements:
    """Measure the constants that price a loop on ORT's own kernels."""
    count, width = (2, 8) if quick else (200, 1024)
    one, many = (_step(contenders.CPU, nodes, 1, count) for nodes in (1, 1 + _EXTRA_NODES))
    yield _CPU_NODE, (many - one) / _EXTRA_NODES
    with suppress(contenders.Absent):
        one, many = (_step(contenders.CUDA, nodes, 1, count) for nodes in (1, 1 + _EXTRA_NODES))
        node = (many - one) / _EXTRA_NODES
        yield "node", node
        yield "iteration", one - node
        card = with_typical_figures(gpu.limits)
        rated = architecture(card.arch).tensor_lanes * card.multiprocessors * card.hertz
        yield "library_share", 8 * width**3 / _step(contenders.CUDA, 8, width, count) / rated


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware.prices", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only to see that it works")
    quick = parser.parse_args(argv).quick
    gpu = device.get("cuda")
    assert isinstance(gpu, device.Gpu)
    measured = {}
    for name, value in chain(of_kernels(gpu, quick), of_providers(gpu, quick)):
        measured[name] = f"{value:.3g}"
        print(f"{name}: {value:.3g}", flush=True)  # A later failure or time limit must not lose it.
    assumed = {**asdict(cost.COST_PARAMS), _CPU_NODE: cpu_cost.NODE_SECONDS}
    assert measured.keys() <= assumed.keys(), "a constant that was measured has left the model"
    rows = [
        (name, f"{value:.3g}", measured.get(name, "needs onnxruntime-gpu"))
        for name, value in assumed.items()
    ]
    print(
        f"{gpu.description}. With --quick, the figures mean nothing." if quick else gpu.description
    )
    print(table(("constant", "assumed", "measured"), rows))


if __name__ == "__main__":
    main()
