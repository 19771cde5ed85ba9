"""What a run costs on the host, beside stock ORT: python -m bench.provider [--device cuda] ...

The bodies are so small that overhead is all. Stock ORT runs the same model in the same rounds, on
its CPU provider for `cpu` and its CUDA provider for `cuda`. A time is the least of its rounds, but
the mean with a busy thread. `--no-launches` is for mock CUDA libraries: our kernels are then not
launched, so the figures are host times that leave the driver out, and no result is checked.
"""

import argparse
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx.parser
import onnxruntime

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import compiler, native
from ortgpu_helpers.tables import table

from .common import environment, save_json

Feeds = dict[str, Any]

_LOOP = """g (int64 n, float[4] x) => (float[4] y{outputs}) {{
  y{names} = Loop(n, "", x) <body = b (int64 i, bool go, float[4] v)
    => (bool on, float[4] w{pieces}) {{ on = Identity(go)  w = Neg(v)  {nodes} }}> }}"""
_SCAN = """last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
    scan_output_axes = [1], body = b (float[8, 4] s, float[8, 4] v)
    => (float[8, 4] t, float[8, 4] kept) { t = Add(s, v)  kept = Abs(t) }>"""
_ALONE = f"""g (float[8, 4] h, float[8, T, 4] x) => (float[8, 4] last, float[8, T, 4] all) {{
  {_SCAN} }}"""
# In opset 10, a Loop whose trip count is a value is not fused.
_INSIDE = f"""g (int64 n, float[8, 4] h0, float[8, 4, 4] x0) => (float[8, 4] y, float[8, 4, 4] z) {{
  y, z = Loop(n, "", h0, x0) <body = c (int64 i, bool go, float[8, 4] h, float[8, 4, 4] x)
    => (bool go, float[8, 4] last, float[8, 4, 4] all) {{ {_SCAN} }}> }}"""
_OUTER = 100


@dataclass(frozen=True)
class Case:
    title: str
    model: bytes
    feeds: Feeds
    units: int = 1  # by which its time is divided
    busy: bool = False


def _model(text: str, opset: int = 17) -> bytes:
    head = f'<ir_version: 8, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(head + text).SerializeToString()


def _loop(outputs: int) -> bytes:
    ops = dict(enumerate(("Abs", "Relu", "Floor")[:outputs]))
    return _model(
        _LOOP.format(
            outputs="".join(f", float[N, 4] all{k}" for k in ops),
            names="".join(f", all{k}" for k in ops),
            pieces="".join(f", float[4] kept{k}" for k in ops),
            nodes=" ".join(f"kept{k} = {op}(v)" for k, op in ops.items()),
        )
    )


def _loop_feeds(steps: int) -> Feeds:
    return {"n": np.array(steps), "x": np.array([1, -2, 3, -4], np.float32)}


def _scan_feeds(steps: int) -> Feeds:
    return {"h": np.zeros((8, 4), "f4"), "x": np.ones((8, steps, 4), "f4")}


def cases(steps: int) -> Iterator[Case]:
    yield Case("Loop of 1 iteration, a run", _loop(1), _loop_feeds(1))
    yield Case("Loop of 4 iterations, a run", _loop(1), _loop_feeds(4))
    yield Case("The same, with 3 scan outputs", _loop(3), _loop_feeds(4))
    yield Case(
        "With 1 scan output, beside a busy Python thread", _loop(1), _loop_feeds(4), busy=True
    )
    feeds = {"n": np.array(_OUTER), "h0": np.zeros((8, 4), "f4"), "x0": np.zeros((8, 4, 4), "f4")}
    title = "4-step Scan on axis 1 in an unfused Loop, an iteration"
    yield Case(title, _model(_INSIDE, 10), feeds, _OUTER)
    yield Case(f"Loop of {steps:,} iterations, each", _loop(1), _loop_feeds(steps), steps)
    yield Case(
        f"Scan of {steps:,} steps on axis 1, each", _model(_ALONE), _scan_feeds(steps), steps
    )


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@contextmanager
def _busy_thread() -> Iterator[None]:
    going = [True]

    def spin() -> None:
        while going:
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        going.clear()
        thread.join()


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def against_stock(case: Case, device: str, seconds: float, check: bool) -> dict[str, Any]:
    """Microseconds, for stock ORT and for each value of `loops`."""
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    sessions = {"stock": onnxruntime.InferenceSession(case.model, _options(), [provider])}
    for loops in "helpers", "auto":
        sessions[loops] = oh.InferenceSession(case.model, _options(), device=device, loops=loops)
        sessions[loops].warm_up(case.feeds)
    runs = {name: partial(session.run, None, case.feeds) for name, session in sessions.items()}
    wanted, *others = (run() for run in runs.values())
    for found in others if check else ():
        np.testing.assert_equal(found, wanted)
    times: dict[str, list[float]] = {name: [] for name in runs}
    with _busy_thread() if case.busy else nullcontext():
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for name, run in runs.items():
                times[name] += (_seconds(run) for _ in range(5))
    pick = statistics.mean if case.busy else min
    paths = "+".join(node.path for node in sessions["auto"].report().nodes)
    return {name: pick(found) / case.units * 1e6 for name, found in times.items()} | {"path": paths}


def planning(device: str, loops: str, lengths: range) -> float:
    """The median microseconds by which the first run of a new length exceeds its second."""
    session = oh.InferenceSession(_model(_ALONE), _options(), device=device, loops=loops)
    for steps in lengths[0], lengths[-1]:
        session.warm_up(_scan_feeds(steps))
    runs = (partial(session.run, None, _scan_feeds(steps)) for steps in lengths)
    return statistics.median(_seconds(run) - _seconds(run) for run in runs) * 1e6


def _skip_launches(device: str) -> None:
    library = compiler.library('extern "C" int idle() { return 0; }', compiler.LIBRARIES)
    found = devices.get(device).table
    found.launch = found.launch_cooperative = native.addresses(library, idle="idle")["idle"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-launches", action="store_true", help="leave our kernels out")
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it works")
    parser.add_argument("--json", type=Path, help="also save the figures here")
    args = parser.parse_args()
    steps, seconds, lengths = (64, 0.1, 20) if args.quick else (256, 3.0, 300)
    if args.no_launches:
        os.environ["ORTGPU_HELPERS_MEASURE"] = "0"  # No trial could pass without launches.
        _skip_launches(args.device)
    kind = "host us, driver left out" if args.no_launches else "us"
    found = {
        case.title: against_stock(case, args.device, seconds, not args.no_launches)
        for case in cases(steps)
    }
    rows = [
        (
            title,
            f"{row['stock']:.2f}",
            *(f"{row[k]:.2f} ({row[k] / row['stock']:.2f}x)" for k in ("helpers", "auto")),
            row["path"],
        )
        for title, row in found.items()
    ]
    print(table((f"{args.device}: {kind}", "stock", "helpers", "auto", "auto's path"), rows))
    new = {k: planning(args.device, k, range(3, 3 + lengths)) for k in ("helpers", "auto")}
    print("\nA new length of the Scan adds", ", ".join(f"{t:.0f} us ({k})" for k, t in new.items()))
    if args.json:
        figures = {"device": args.device, "unit": kind, "cases": found, "new_length_us": new}
        save_json(args.json, {**environment(), **figures})


if __name__ == "__main__":
    main()
