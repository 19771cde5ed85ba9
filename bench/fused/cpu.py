"""Fused loops on the CPU, beside JAX, stock ORT, our helper path and ORT's LSTM and GRU nodes."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import ortgpu_helpers as oh
from bench import common
from ortgpu_helpers.fuse.cpu import processor
from ortgpu_helpers.tables import table

from . import exports, models
from .models import Case

Run = Callable[[], Any]
_PATIENCE = 1.5  # seconds; a contender that has used them has no more turns after its second
_ROUNDS = 30


def cases(small: bool) -> list[Callable[[], Case]]:
    def sized(build: Callable[..., Case], rows: int, *widths: int) -> Callable[[], Case]:
        if small:
            return partial(build, min(rows, 3), 12, *(min(n, 16) for n in widths))
        return partial(build, rows, 1000, *widths)

    return [
        sized(exports.lstm, 1, 64),
        sized(exports.lstm, 16, 256),
        sized(exports.advantages, 16),
        sized(exports.mamba, 1, 256),
        sized(exports.viterbi, 4, 32),
        sized(models.lstm, 32, 64),
        sized(models.lstm, 128, 128),
        sized(models.gru, 64, 128),
        sized(models.mamba, 8, 1536),
        sized(models.moving_average, 131072, 0),
        sized(models.moving_average, 131072, 1),
        sized(models.pendulum, 65536),
        partial(models.fixed_point, 96 if small else 65536),
    ]


def _session(kind: Any, model: onnx.ModelProto, threads: int, **keywords: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return kind(model.SerializeToString(), options, ["CPUExecutionProvider"], **keywords)


def _built_in(case: Case) -> Run | None:
    """The same cell as one of ORT's own nodes, which take time first and other orders of gates."""
    kind, weights = case.model.graph.name.upper(), case.weights
    if kind not in ("LSTM", "GRU"):
        return None
    order = [0, 3, 1, 2] if kind == "LSTM" else [1, 0, 2]

    def arranged(name: str) -> Any:
        gates = np.split(weights[name].T if kind == "GRU" else weights[name], len(order))
        return np.concatenate([gates[k] for k in order])[None]

    bias = np.concatenate([arranged("bias"), 0 * arranged("bias")], 1)
    states = [name for name in case.feeds if name != "x"]
    text = f"""cell (float[T, B, K] x, {", ".join(f"float[1, B, H] {s}" for s in states)})
        => (float[1, B, H] hT, float[T, 1, B, H] y) {{
      y, hT = {kind} <hidden_size={case.feeds["h0"].shape[1]}
          {", linear_before_reset=1" * (kind == "GRU")}>
        (x, W, U, bias, "", {", ".join(states)}) }}"""
    given = {"W": arranged("W"), "U": arranged("U"), "bias": bias}
    x = case.feeds["x"].swapaxes(0, 1).copy() if kind == "LSTM" else case.feeds["x"]
    session = _session(
        onnxruntime.InferenceSession, replace(case, text=text, weights=given).model, 1
    )
    feeds = {"x": x, **{name: case.feeds[name][None] for name in states}}
    return lambda: [session.run(None, feeds)[0][0]]


def _contenders(case: Case, threads: int) -> Iterator[tuple[str, Run]]:
    def ours(count: int, loops: str) -> Run:
        session = _session(oh.InferenceSession, case.model, count, device="cpu", loops=loops)
        session.warm_up(case.feeds)
        return partial(session.run, None, case.feeds)

    yield "fused", ours(1, "auto")
    if threads > 1:
        yield f"on {threads} threads", ours(threads, "auto")
        return
    yield "helpers", ours(1, "helpers")
    yield (
        "stock ORT",
        partial(_session(onnxruntime.InferenceSession, case.model, 1).run, None, case.feeds),
    )
    if node := _built_in(case):
        yield "ORT's node", node
    if find_spec("jax"):
        from .in_jax import jitted

        yield "JAX", jitted(case.model.graph.name, case.feeds, case.weights)


def measure(case: Case, threads: int, rounds: int) -> dict[str, Any]:
    """The least seconds of each contender whose results agree with ours."""
    runs, best, wrong = dict(_contenders(case, threads)), dict[str, float](), []
    expected = runs["fused"]()
    for name, run in list(runs.items()):
        # Sums in another order flip a few near ties of an argmax.
        close = (np.isclose(a, b, 2e-3, 2e-3).mean() for a, b in zip(run(), expected, strict=False))
        if min(close) < 0.9999:
            wrong.append(name)
            del runs[name]
    spent = dict.fromkeys(runs, 0.0)
    for turn in range(rounds):
        for name, run in runs.items():
            if turn < 2 or spent[name] < _PATIENCE:
                for _ in range(
                    1 if best.get(name, 1) > 0.01 else 3
                ):  # The first finds cold caches.
                    start = time.perf_counter()
                    run()
                    spent[name] += (took := time.perf_counter() - start)
                    best[name] = min(best.get(name, took), took)
    return {"name": case.name, "seconds": best, "disagree": wrong}


def summary(records: Sequence[dict[str, Any]]) -> str:
    peers = [*dict.fromkeys(name for r in records for name in r["seconds"] if name != "fused")]
    ratios = [{k: s / r["seconds"]["fused"] for k, s in r["seconds"].items()} for r in records]
    rows = [
        [
            r["name"],
            f"{1e3 * r['seconds']['fused']:.3f}",
            *(f"{x[p]:.2f}" if p in x else "" for p in peers),
        ]
        for r, x in zip(records, ratios, strict=True)
    ]
    for title, fold in ("geometric mean", statistics.geometric_mean), ("least", min):
        rows.append([title, "", *(f"{fold([x[p] for x in ratios if p in x]):.2f}" for p in peers)])
    lines = ["Each peer's time over ours.", table(["loop", "fused, ms", *peers], rows)]
    lines += (f"{name} DISAGREES on {r['name']}" for r in records for name in r["disagree"])
    return "\n".join(lines)


def plot(records: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.4 + 0.3 * len(records)), dpi=110, layout="constrained")
    axes, names = figure.subplots(), [record["name"] for record in records]
    for peer, marker in ("stock ORT", "o"), ("JAX", "s"), ("ORT's node", "^"):
        times = [(k, r["seconds"]) for k, r in enumerate(records) if peer in r["seconds"]]
        axes.scatter(
            [s[peer] / s["fused"] for _, s in times],
            [k for k, _ in times],
            marker=marker,
            label=peer,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="its time over ours (right of the line, ours is faster)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(title, fontsize=10)
    figure.savefig(path)


def main(
    builders: Sequence[Callable[[], Case]], threads: int, output: Path | None, *, quick: bool
) -> int:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])  # JAX counts its cores.
    about = common.environment() | {"vectors": processor.best().name, "threads": threads}
    print(title := f"On the CPU: {about['host']}, {about['vectors']}, {threads} thread(s)")
    if not find_spec("jax"):
        print("JAX is left out. Run: pip install jax")
    records = [measure(build(), threads, 1 if quick else _ROUNDS) for build in builders]
    print(summary(records))
    if output:
        common.save_json(output, about | {"cases": records})
        plot(records, title, output.with_suffix(".png"))
    return int(any(record["disagree"] for record in records))
