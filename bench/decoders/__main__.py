"""Checks each fused decoder's tokens against ORT's CPU provider, then times it beside stock ORT."""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import common
from ortgpu_helpers import device
from ortgpu_helpers.fuse.cuda.cards import with_typical_figures
from ortgpu_helpers.ort import loader
from ortgpu_helpers.tables import table

from . import models
from .contender import CPU, CUDA, Contender

_COLUMNS = {  # each figure's heading, and its unit
    "open_seconds": ("open, s", 1),
    "first_seconds": ("first run, s", 1),
    "prompt_seconds": ("first token, ms", 1e-3),
    "token_seconds": ("later token, ms", 1e-3),
    "open_peak_bytes": ("peak once open, GB", 1e9),
    "peak_bytes": ("peak, GB", 1e9),
    "weight_rate": ("weights, GB/s", 1e9),
    "bandwidth_share": ("of bandwidth, %", 0.01),
}


def contenders(stock: Contender, on: str) -> dict[str, Contender]:
    """The first gives the right results. Ours leaves a warm cache to the one after it."""
    if on == "emulator":
        return {"ORT CPU": stock, "fused": replace(stock, device=on)}
    found = {"ORT CPU": stock}
    if on == "cuda" and CUDA in loader.runtime().get_available_providers():
        found["ORT CUDA"] = stock = replace(stock, provider=CUDA)
    ours = replace(stock, device=on)
    return found | {"fused, cold cache": replace(ours, rounds=0), "fused, warm cache": ours}


def measure(case: models.Case, on: str, batch: int, threads: int, rounds: int) -> dict[str, Any]:
    found, expected, chosen = {}, None, device.get(on)
    with tempfile.TemporaryDirectory() as folder:
        step_bytes = models.save(case, path := Path(folder, "model.onnx"))
        stock = Contender(path, case.feeds(batch), CPU, threads, rounds * (on != "emulator"))
        for name, contender in contenders(stock, on).items():
            (tokens, scores), figures = contender.measure()
            expected = expected or (tokens, scores)
            right = np.array_equal(tokens, expected[0]) and np.allclose(scores, expected[1], 1e-3)
            if on == "emulator" or not right:
                figures = {key: figures[key] for key in ("path", "compiles") if key in figures}
            if "token_seconds" in figures:
                figures["weight_rate"] = step_bytes / figures["token_seconds"]
                if isinstance(chosen, device.Gpu) and contender is not stock:
                    figures["bandwidth_share"] = (
                        figures["weight_rate"] / with_typical_figures(chosen.limits).bandwidth
                    )
            found[name] = {"right": right, "tokens": tokens.tolist(), **figures}
    return {"name": case.name, "step_bytes": step_bytes, "contenders": found}


def summary(records: list[dict[str, Any]]) -> str:
    found = [(r["name"], *pair) for r in records for pair in r["contenders"].items()]
    shown = {key: x for key, x in _COLUMNS.items() if any(key in row[2] for row in found)}
    rows = [
        [case, name, figures["right"], figures.get("path", ""), figures.get("compiles", "")]
        + [
            f"{figures[key] / unit:.2f}" if key in figures else ""
            for key, (_, unit) in shown.items()
        ]
        for case, name, figures in found
    ]
    headings = (heading for heading, _ in shown.values())
    return table(["decoder", "contender", "right", "path", "compiles", *headings], rows)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.decoders", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the decoders with one in their name")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "emulator"), default="auto")
    parser.add_argument("--threads", type=_positive, default=1, help="of the CPU, for each")
    parser.add_argument("--batch", type=_positive, default=1)
    parser.add_argument("--json", type=Path, help="also save every sample here")
    args = parser.parse_args(argv)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    chosen = device.get(args.device)
    on = chosen.name.partition(":")[0]
    known = models.cases(small=args.quick or on == "emulator")
    if unknown := [word for word in args.words if not any(word in c.name for c in known)]:
        parser.error(f"{unknown[0]!r} is in none of {', '.join(c.name for c in known)}")
    about = common.environment() | {"device": chosen.description}
    about |= {"threads": args.threads, "batch": args.batch}
    if on == "emulator":
        print("Small sizes run on the emulator, and nothing is timed.")
    else:
        print(f"{about['host']}; {about['device']}; {args.threads} thread(s); batch {args.batch}")
    if on == "cuda" and CUDA not in loader.runtime().get_available_providers():
        print("ORT CUDA is left out, as onnxruntime-gpu is not installed.")
    records = []
    for case in known:
        if any(word in case.name for word in args.words or [""]):
            records.append(measure(case, on, args.batch, args.threads, 2 if args.quick else 5))
            if args.json:
                common.save_json(args.json, about | {"cases": records})
    print(summary(records))
    return int(not all(x["right"] for r in records for x in r["contenders"].values()))


if __name__ == "__main__":
    sys.exit(main())
