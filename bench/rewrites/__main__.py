"""Time models on the `cpu` device beside stock ONNX Runtime, at several lengths."""

import argparse
import math
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import ortgpu_helpers as oh
from bench import common
from bench.rewrites.cases import Case, Feeds, built_in, from_folder
from bench.rewrites.graphs import GRAPHS
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.repair import repair
from ortgpu_helpers.graph.rewrite import rewrite

Session: TypeAlias = onnxruntime.InferenceSession


@dataclass(frozen=True)
class Timing:
    steps: int | None  # None: the model's own sample
    stock_s: float
    ours_s: float


@dataclass(frozen=True)
class Result:
    model: str
    optimize_s: float
    timings: list[Timing]

    @property
    def curve(self) -> list[tuple[int, float, float]]:
        """Steps, then microseconds a step for stock ORT and for us."""
        return [
            (t.steps, 1e6 * t.stock_s / t.steps, 1e6 * t.ours_s / t.steps)
            for t in self.timings
            if t.steps
        ]


def race(sessions: list[Session], inputs: list[Feeds], seconds: float) -> list[list[float]]:
    """The median CPU time of each session on each input, once their outputs are seen to agree.

    Whichever pair has had the least time runs next, so all of them meet the same noise.
    """
    spent = np.zeros((len(inputs), len(sessions)))
    times: list[list[list[float]]] = [[[] for _ in sessions] for _ in inputs]

    def run(k: int, j: int) -> Any:
        start = time.process_time()
        outputs = sessions[j].run(None, inputs[k])
        taken = time.process_time() - start
        times[k][j].append(taken)
        spent[k, j] += taken
        return outputs

    for k in range(len(inputs)):
        for want, got in zip(run(k, 0), run(k, 1), strict=True):
            tolerance = 1e-2 if want.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, want, rtol=10 * tolerance, atol=tolerance, strict=True)
    while spent.min() < seconds:
        run(*divmod(int(spent.argmin()), len(sessions)))
    return [[statistics.median_low(each) for each in row] for row in times]


def measure(case: Case, lengths: list[int], batch: int | None, seconds: float) -> Result:
    start = time.process_time()
    oh.optimize(case.model)
    optimize_s = time.process_time() - start
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [
        onnxruntime.InferenceSession(case.model, options, ["CPUExecutionProvider"]),
        oh.InferenceSession(case.model, options, device="cpu", loops="helpers"),
    ]
    inputs: dict[int | None, Feeds] = {None: case.samples[0]}
    inputs.update({n: feeds for n in lengths if (feeds := case.resized(n, batch))})
    times = race(sessions, list(inputs.values()), seconds)
    timings = [Timing(n, *pair) for n, pair in zip(inputs, times, strict=True)]
    return Result(case.name, optimize_s, timings)


def row(result: Result) -> str:
    sample, cells = result.timings[0], [""] * 4
    if curve := result.curve:
        cells = [
            " / ".join(f"{stock:.1f}" for _, stock, _ in curve),
            " / ".join(f"{ours:.1f}" for _, _, ours in curve),
            f"{curve[-1][2] / curve[0][2]:.2f}",
            " / ".join(f"{stock / ours:.2f}" for _, stock, ours in curve),
        ]
    own = f"{sample.stock_s / sample.ours_s:.2f} ({1e6 * sample.ours_s:.0f} us)"
    return f"| {' | '.join([result.model, *cells, own, f'{result.optimize_s:.2f}'])} |"


def time_rewriting(sizes: list[int]) -> dict[str, list[float]]:
    """Seconds of CPU for the rewrites and repairs of each large graph, at each size."""
    print(f"\nSeconds to rewrite and repair {' / '.join(map(str, sizes))} nodes:\n")
    found: dict[str, list[float]] = {}
    for name, make in GRAPHS.items():
        for model in (io.load(make(nodes)) for nodes in sizes):
            start = time.process_time()
            rewrite(model)
            repair(model)
            found.setdefault(name, []).append(time.process_time() - start)
        print(f"{name}: {' / '.join(f'{taken:.2f}' for taken in found[name])}", flush=True)
    return found


def plot(results: list[Result], path: Path) -> None:
    shown = [result for result in results if result.curve]
    columns = min(len(shown), 4)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(2.6 * columns, 0.6 + 1.9 * rows), layout="constrained")
    first = None
    for k, result in enumerate(shown):
        axes = figure.add_subplot(rows, columns, k + 1, sharey=first)
        first = first or axes
        steps, stock, ours = zip(*result.curve, strict=True)
        axes.loglog(steps, stock, "s--", color="#777777", label="stock ORT")
        axes.loglog(steps, ours, "o-", color="#1f6fd0", label="rewritten, on cpu")
        axes.set_xticks(steps, [str(n) for n in steps])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.set_title(result.model, fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("steps")
    figure.supylabel("microseconds per step")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rewrites", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="models in ONNX's test layout")
    parser.add_argument(
        "--quick", action="store_true", help="short lengths: only shows that it runs"
    )
    parser.add_argument("--batch", type=int, help="the size of the other dynamic axes")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-rewrites.json"),
        help="the JSON file; the plot goes beside it",
    )
    arguments = parser.parse_args()
    cases = list(from_folder(arguments.folder) if arguments.folder else built_in())
    if not cases:
        parser.error(f"{arguments.folder} holds no model.onnx with a test_data_set_* beside it")
    if not arguments.seconds > 0 or (arguments.batch is not None and arguments.batch < 1):
        parser.error("--seconds and --batch must be positive")
    lengths, seconds = (
        ([32, 128], 0.02) if arguments.quick else ([256, 1024, 4096], arguments.seconds)
    )
    sizes = [100] if arguments.quick else [3000, 20000]
    print(f"At {' / '.join(map(str, lengths))} steps, on one thread:\n")
    print("| Model | Stock, us a step | Ours | Growth | Speedup | On its sample | Rewriting, s |")
    print("|---" * 7 + "|")
    results = []
    for case in cases:
        results.append(measure(case, lengths, arguments.batch, seconds))
        print(row(results[-1]), flush=True)
    report = {
        "environment": common.environment(),
        "batch": arguments.batch,
        "results": [*map(asdict, results)],
        "rewriting_s": {} if arguments.folder else time_rewriting(sizes),
    }
    common.save_json(arguments.output, report)
    if any(result.curve for result in results):
        plot(results, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
