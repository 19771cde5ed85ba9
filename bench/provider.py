"""What the provider costs on the host: python -m bench.provider [--quick] [--json FILE]

Two figures, both of host time, so both are real with no GPU:
- a session on `cpu` against stock ORT, per iteration, on bodies so small that overhead is all;
- the time inside `ConcatOutput`, per iteration, as ORT calls it in a session.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx.parser
import onnxruntime

import ortgpu_helpers as oh
from ortgpu_helpers import device
from ortgpu_helpers.ort import helpers, registry
from ortgpu_helpers.ort.capi import native
from ortgpu_helpers.tables import table

from .common import environment, save_json

_HEAD = '<ir_version: 8, opset_import: ["": 17]>'
_LOOP = """g (int64 n, float[4] x) => (float[4] y, float[N, 4] all) {
  y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[4] v)
    => (bool on, float[4] w, float[4] kept) { on = Identity(go)  w = Neg(v)  kept = Abs(v) }> }"""
_SCAN = """g (float[8, 4] h, float[8, T, 4] x) => (float[8, 4] y, float[8, T, 4] all) {
  y, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
    body = b (float[8, 4] s, float[8, 4] v) => (float[8, 4] t, float[8, 4] kept) {
      t = Add(s, v)  kept = Abs(t) }> }"""


def _model(text: str) -> bytes:
    return onnx.parser.parse_model(_HEAD + text).SerializeToString()


def _loop_feeds(steps: int) -> dict[str, Any]:
    return {"n": np.array(steps), "x": np.array([1, -2, 3, -4], np.float32)}


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def against_stock(text: str, feeds: dict[str, Any], steps: int, rounds: int) -> dict[str, float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = oh.InferenceSession(_model(text), options, device="cpu", optimize=False)
    stock = onnxruntime.InferenceSession(_model(text), options, ["CPUExecutionProvider"])
    np.testing.assert_equal(ours.run(None, feeds), stock.run(None, feeds))
    pairs = [
        (_seconds(lambda: ours.run(None, feeds)), _seconds(lambda: stock.run(None, feeds)))
        for _ in range(rounds)
    ]
    mine, theirs = np.min(pairs, axis=0) / steps * 1e6
    return {"ours_us": mine, "stock_us": theirs, "ratio": mine / theirs}


def concat_output(where: str, steps: int, rounds: int) -> float:
    """Microseconds an iteration. The emulator's streams defer, so its kernels are not included."""
    spent: list[float] = []
    signature = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 6)

    def timed_helper(*args: Any) -> helpers.LoopHelper:
        def timed(*call: int) -> int:
            start = time.perf_counter()
            status: int = slot(*call)
            spent.append(time.perf_counter() - start)
            return status

        helper = helpers.LoopHelper(*args)
        slot = signature(helper.fill("ConcatOutput", native.c_function(timed, 6)))
        return helper

    with mock.patch.object(registry, "LoopHelper", timed_helper):
        session = oh.InferenceSession(_model(_LOOP), device=where, loops="helpers", optimize=False)
    for _ in range(rounds):
        stacked = session.run(None, _loop_feeds(steps))[1]
        np.testing.assert_equal(stacked, np.tile(np.arange(1, 5, dtype="f4"), (steps, 1)))
    return min(spent) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it works")
    parser.add_argument("--json", type=Path, help="also save the figures here")
    args = parser.parse_args()
    steps, many, rounds = (256, 1000, 2) if args.quick else (4096, 100_000, 60)
    scan_feeds = {"h": np.zeros((8, 4), "f4"), "x": np.ones((8, steps, 4), "f4")}
    sessions = {
        "Loop": against_stock(_LOOP, _loop_feeds(steps), steps, rounds),
        "Scan": against_stock(_SCAN, scan_feeds, steps, rounds),
    }
    rows = [(name, *(f"{x:.2f}" for x in row.values())) for name, row in sessions.items()]
    print(table((f"{steps:,} steps on cpu", "ours, us/step", "stock, us/step", "ratio"), rows))
    places = dict.fromkeys(["cpu", "emulator", device.get("auto").name])
    slots = {where: concat_output(where, many, min(rounds, 3)) for where in places}
    header = f"ConcatOutput, {many:,} iterations", "host us/iteration"
    print(f"\n{table(header, [(where, f'{us:.3f}') for where, us in slots.items()])}")
    if args.json:
        save_json(args.json, {**environment(), "host_mode": sessions, "concat_output_us": slots})


if __name__ == "__main__":
    main()
