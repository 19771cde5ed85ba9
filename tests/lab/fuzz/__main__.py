"""Compares random loops with stock ORT, whose optimisations are off.

    python -m tests.lab.fuzz --seed 0 --count 200 --device cpu --unmapped
    python -m tests.lab.fuzz --seed 0 --count 50 --device emulator --stress

Model k is made from seed + k alone, and runs three data sets of different sizes on one session. A
set that stock refuses is skipped. A wrong value counts only if a second oracle agrees with stock.
A crash, a hang, an error, a kernel that does not compile and a FallbackWarning always count. Each
case is saved under --out in ONNX's test layout, and the exit status is then 1.

Most models mix their batch's rows, and so fuse in the grid scope. --shapes rows keeps the rows
apart and --shapes fixed makes every size but the length constant, which reach other schedules.
"""

import argparse
import collections
import json
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", ORTGPU_HELPERS_VERIFY="1", ORTGPU_HELPERS_MEASURE="0")

import onnx
import onnxruntime as ort
from onnx import numpy_helper

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.fuse import backend, launch, records
from ortgpu_helpers.fuse.tuning import builds, trial, tuned_loop
from ortgpu_helpers.fuse.tuning.short_list import build_short_list
from ortgpu_helpers.fuse.tuning.verdicts import PLAIN
from tests.unmapped import between_unmapped_pages

from .generate import generate
from .oracle import evaluate, same


def settings(plain):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if plain:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def save(folder, model, runs):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for k, (feeds, wanted) in enumerate(runs):
        (data := folder / f"test_data_set_{k}").mkdir(exist_ok=True)
        for j, (name, x) in enumerate(feeds.items()):
            (data / f"input_{j}.pb").write_bytes(
                numpy_helper.from_array(x, name).SerializeToString()
            )
        for j, (info, x) in enumerate(zip(model.graph.output, wanted, strict=False)):
            (data / f"output_{j}.pb").write_bytes(
                numpy_helper.from_array(x, info.name).SerializeToString()
            )


def stock_runs(model, sets):
    runs = []
    session = ort.InferenceSession(
        model.SerializeToString(), settings(True), providers=["CPUExecutionProvider"]
    )
    for feeds in sets:
        try:
            runs.append((feeds, session.run(None, feeds)))
        except Exception:
            continue
    return runs


class WrongValue(Exception):
    """An output differs from stock's."""


def is_ort_s_own(model, feeds, name, got, report):
    """Whether nodes were left to ORT, whose optimisations give this wrong value on stock too.

    They move a scale behind a product, for one, where it can overflow.
    """
    hoists = any(rewrite.rule == "hoist" for rewrite in report.rewrites)
    if not hoists and all(node.path == "fused" for node in report.nodes):
        return False
    optimised = ort.InferenceSession(
        model.SerializeToString(), settings(False), providers=["CPUExecutionProvider"]
    )
    return same(got, optimised.run([name], feeds)[0])


def product_fault(model, runs, options, result):
    """The first data set that goes wrong, and the error that says how."""
    k = 0
    try:
        session = oh.InferenceSession(model, settings(False), device=options.device)
        for k, (feeds, wanted) in enumerate(runs):
            if options.unmapped:
                feeds = {name: between_unmapped_pages(x, at_end=k % 2) for name, x in feeds.items()}
            if options.measure:
                session.warm_up(feeds)
            outputs = session.run(None, feeds)
            if failed_builds:
                raise failed_builds.pop()
            report = session.report()
            for info, got, want in zip(model.graph.output, outputs, wanted, strict=True):
                if not same(got, want) and not is_ort_s_own(model, feeds, info.name, got, report):
                    raise WrongValue(f"{info.name}, from {info.doc_string or 'the loop'}")
            scopes = (node.scope for node in report.nodes if node.path == "fused" and node.scope)
            result["rules"] = sorted({rewrite.rule for rewrite in report.rewrites})
            result["scopes"] = sorted({*result.get("scopes", ()), *scopes})
    except Exception as error:
        return k, error
    return None


def is_confirmed(model, feeds, wanted):
    try:
        second = evaluate(model.graph, feeds, model.opset_import[0].version, {})
    except Exception:
        return False
    return all(same(a, b, False) for a, b in zip(second, wanted, strict=True))


def model_of(seed, options):
    return generate(seed, options.shapes, promotes_halves=options.device == "cpu")


def try_one(seed, options, tell):
    tell(seed=seed, phase="stock")
    try:
        model, sets, family = model_of(seed, options)
        runs = stock_runs(model, sets)
    except Exception as error:
        return {"verdict": "invalid", "why": f"{type(error).__name__}: {error}"[:300]}
    if not runs:
        return {"verdict": "invalid", "why": "stock refuses every data set"}
    tell(seed=seed, phase="product")
    random.seed(seed)
    failed_builds.clear()
    result = {"verdict": "agrees", "family": family}
    if (fault := product_fault(model, runs, options, result)) is None:
        return result
    k, error = fault
    confirmed = not isinstance(error, WrongValue) or is_confirmed(model, *runs[k])
    verdict = "mismatch" if confirmed else "unconfirmed"
    save(Path(options.out) / f"{verdict}_{options.device}_{seed}", model, runs)
    text = " ".join(str(error).split())[-300:]
    return {**result, "verdict": verdict, "why": f"set {k}: {type(error).__name__}: {text}"}


failed_builds = []


def watch_builds(device):
    """A session hides a failed build behind the plain loop, so note each on its way."""
    load = device.load

    def noting(*args):
        try:
            return load(*args)
        except Exception as error:
            failed_builds.append(error)
            raise

    device.load = noting


def stress():
    """Make small loops resume and use several blocks, and take any schedule that applies."""
    launch.SPAN, launch.FUEL, launch.BLOCK_WORK, launch.ROOM = 2, 2, 32, 64
    offers = backend.offers

    def shuffled(*args):
        made = (
            o._replace(seconds=random.random() * 1e-9) if o.candidate else o for o in offers(*args)
        )
        return sorted(made, key=lambda offer: offer.seconds)

    backend.offers = shuffled


def measure():
    """Check each kernel against the plain loop before its first use, to look for false alarms."""
    os.environ["ORTGPU_HELPERS_MEASURE"] = "1"
    records.write = lambda key, value: None
    trial.clock = lambda name, steps, seconds: steps * (1e-3 if name == PLAIN else 1e-6)
    trial._MIN_CPU_SHARE = tuned_loop._RETRIAL_SECONDS = 0
    builds.Build._start = lambda build: build._accept(
        builds.Delivery(build_short_list(build._order, max_candidates=1))
    )


def work(seeds, options, pipe):
    def tell(**line):
        print(json.dumps(line), file=pipe, flush=True)

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", oh.FallbackWarning)
    ort.set_default_logger_severity(4)
    watch_builds(devices.get(options.device))
    if options.stress:
        stress()
    if options.measure:
        measure()
    for seed in seeds:
        if time.time() > options.deadline:
            break
        signal.alarm(options.hang)
        tell(seed=seed, phase="done", **try_one(seed, options, tell))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--device", default="cpu", choices=["cpu", "emulator", "cuda"])
    parser.add_argument("--out", default="fuzz-cases")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="start no model after this long"
    )
    parser.add_argument("--hang", type=int, default=90, help="seconds for one model")
    parser.add_argument("--shapes", default="any", choices=["any", "rows", "fixed"])
    parser.add_argument("--stress", action="store_true", help=stress.__doc__)
    parser.add_argument("--measure", action="store_true", help=measure.__doc__)
    parser.add_argument("--unmapped", action="store_true", help="put inputs between unmapped pages")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    options.deadline = time.time() + options.seconds
    tally, seed, end = collections.Counter(), options.seed, options.seed + options.count
    while (
        seed < end and time.time() < options.deadline
    ):  # A worker that dies is followed by another.
        sys.stdout.flush()
        read, write = os.pipe()
        if not (worker := os.fork()):
            work(range(seed, end), options, os.fdopen(write, "w"))
            os._exit(0)
        os.close(write)
        lines = []
        for text in os.fdopen(read):
            lines.append(json.loads(text))
            count(lines[-1], tally, options)
        status = os.waitpid(worker, 0)[1]
        if not lines:
            break
        last = lines[-1]
        if last["phase"] != "done":
            verdict = "invalid" if last["phase"] == "stock" else "mismatch"
            count(
                {
                    **last,
                    "phase": "done",
                    "verdict": verdict,
                    "why": f"{last['phase']} died or hung, status {status}",
                },
                tally,
                options,
            )
            if verdict == "mismatch":
                model, sets, _ = model_of(last["seed"], options)
                save(
                    Path(options.out) / f"mismatch_{options.device}_{last['seed']}",
                    model,
                    [(feeds, []) for feeds in sets],
                )
        seed = last["seed"] + 1
    ran = tally["agrees"] + tally["mismatch"] + tally["unconfirmed"]
    print(f"seeds {options.seed} to {seed - 1} on {options.device}: {ran} ran")
    print(dict(sorted(tally.items())))
    return int(tally["mismatch"] > 0)


def count(line, tally, options):
    if line["phase"] == "done":
        tally[line["verdict"]] += 1
        if line.get("scopes"):
            tally["fused"] += 1
        tally.update(
            [f"scope {scope}" for scope in line.get("scopes", ())]
            + [f"rule {rule}" for rule in line.get("rules", ())]
        )
        if line["verdict"] in ("mismatch", "unconfirmed") or (options.verbose and "why" in line):
            print(line["seed"], line["verdict"], line.get("family", ""), line["why"], flush=True)


if __name__ == "__main__":
    sys.exit(main())
