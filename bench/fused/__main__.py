"""Checks each fused loop against ORT's CPU provider, then times it beside its peers."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bench import common
from ortgpu_helpers import device
from ortgpu_helpers.tables import table

from . import contenders, cpu
from .large import cases
from .models import Case

TARGETS = {"ORT CUDA": 20.0, "PyTorch": 20.0, "graph replay": 3.0, "cuDNN": 1.0, "copy": 0.7}
"""Their time over ours, as a geometric mean."""

_PATIENCE = 2.0  # seconds; a contender that has used them has no more turns after its third
_SLOW = 10.0  # seconds; if checking a peer takes so long, that one run is its time


def _agree(found: list[Any], expected: list[Any]) -> bool:
    return all(
        a.shape == b.shape
        and np.allclose(a, b, near := 1e-2 if a.dtype == np.float16 else 1e-3, near)
        for a, b in zip(found, expected, strict=True)
    )


def _time(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds from the call to the finished result. The contenders take turns."""
    taken: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        for name, run in runs.items():
            if turn < 3 or sum(taken[name]) < _PATIENCE:
                start = time.perf_counter()
                run()
                taken[name].append(time.perf_counter() - start)
    return taken


def measure(case: Case, on: str, rounds: int) -> dict[str, Any]:
    reference = contenders.stock(case, contenders.CPU)
    expected = reference.results()
    start = time.perf_counter()
    session = contenders.open_ours(case, on, "fused", exact=True)
    fused = contenders.ours(session, case)
    found = fused.results()
    record: dict[str, Any] = {"name": case.name, "first_seconds": time.perf_counter() - start}
    before = session.report().counts
    fused.run()
    report = session.report()
    record |= {key: report.counts[key] - before[key] for key in ("launches", "syncs")}
    record |= {"scope": report.nodes[0].scope, "right": _agree(found, expected)}
    record |= {"seconds": {}, "absent": {}}
    if on == "emulator" or not record["right"]:
        return record
    fused = contenders.ours(contenders.open_ours(case, on, "fused", exact=False), case)
    fused.run()
    # A peer may hang, or end the process.
    alone = statistics.median(_time({"fused": fused.run}, rounds)["fused"])
    print(f"{case.name}: right, in {1e3 * alone:.3f} ms before any peer has run", flush=True)
    runs, once, entered = {"fused": fused.run, "ORT CPU": reference.run}, {}, []
    for name, enter in contenders.PEERS.items():
        try:
            seconds = _check_peer(enter(case, True), expected)
            print(f"  {name} is right", flush=True)
            if seconds > _SLOW:
                once[name] = [seconds]
                continue
            entered.append(peer := enter(case, False))
            peer.run()
            runs[name] = peer.run
        except contenders.Absent as why:
            record["absent"][name] = str(why)
        except Exception as error:
            record["absent"][name] = f"it failed with {type(error).__name__}: {error}"
    if case.streams:
        runs["copy"] = contenders.copy(sum(x.nbytes for x in (*case.feeds.values(), *expected)))
    return record | {"seconds": _time(runs, rounds) | once}


def _check_peer(peer: contenders.Contender, expected: list[Any]) -> float:
    """The seconds of its first run."""
    start = time.perf_counter()
    outputs = peer.run()
    seconds = time.perf_counter() - start
    if not _agree(peer.to_host(outputs), expected):
        raise contenders.Absent("its result is wrong")
    return seconds


def summary(records: list[dict[str, Any]]) -> str:
    peers = list(dict.fromkeys(name for r in records for name in r["seconds"] if name != "fused"))
    ratios: dict[str, list[float]] = {name: [] for name in peers}
    rows = []
    for record in records:
        row = [record[key] for key in ("name", "scope", "right", "launches", "syncs")]
        row.append(f"{record['first_seconds']:.2f}")
        medians = {name: statistics.median(times) for name, times in record["seconds"].items()}
        row += [f"{1e3 * medians['fused']:.3f}"] if medians else []
        for name in peers:
            ratios[name] += [medians[name] / medians["fused"]] if name in medians else []
            row.append(f"{ratios[name][-1]:.2f}x" if name in medians else "")
        rows.append(row)
    header = ["loop", "scope", "right", "launches", "waits", "to first result, s"]
    lines = [table([*header, *["fused, ms"] * bool(peers), *peers], rows), ""]
    for name, found in ratios.items():
        mean, target = statistics.geometric_mean(found), TARGETS.get(name)
        verdict = (
            "" if target is None else f"; target {target}x {'met' if mean >= target else 'MISSED'}"
        )
        lines.append(
            f"{name} takes {mean:.2f}x our time (geometric mean; least {min(found):.2f}x){verdict}"
        )
    absent = dict.fromkeys(pair for record in records for pair in record["absent"].items())
    return "\n".join([*lines, *(f"{name} was left out where {why}" for name, why in absent)])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fused", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu", "emulator"), default="auto")
    parser.add_argument(
        "--threads", type=int, default=1, help="on the CPU: compare so many with one"
    )
    parser.add_argument(
        "--json", type=Path, help="save the times here; on the CPU, a plot beside it"
    )
    parser.add_argument("--number", type=int, nargs="+", help="only these cases, counted from 0")
    args = parser.parse_args(argv)
    chosen = device.get(args.device)
    on = "cuda" if chosen.name.startswith("cuda") else chosen.name
    every = (cpu.cases if on == "cpu" else cases)(small=args.quick or on == "emulator")
    if not all(0 <= number < len(every) for number in args.number or ()):
        parser.error(f"there are {len(every)} cases")
    builders = [every[number] for number in args.number or range(len(every))]
    if on == "cpu":
        return cpu.main(builders, args.threads, args.json, quick=args.quick)
    if on == "emulator":
        print("No GPU is used, so nothing is timed but the start. Small sizes run on the emulator.")
    else:
        print(f"{chosen.description}, driver {common.driver_version()}")
    records = []
    for build in builders:
        records.append(measure(build(), on, 2 if args.quick else 20))
        if args.json:
            about = common.environment() | {"device": device.get(on).description}
            common.save_json(args.json, about | {"cases": records})
    print(summary(records))
    return int(not all(record["right"] for record in records))


if __name__ == "__main__":
    sys.exit(main())
