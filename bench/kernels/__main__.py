"""Check and time transpose, concatenate and stack, beside a plain copy and other libraries.

With no GPU, the `cpu` device is timed, on the cores that the process may use (`taskset -c 1` makes
that one), and so is the host's share of a GPU call. Examples of a case of your own:

  --case '{"op": "transpose", "dtype": "float16", "shape": [64, 197, 768], "perm": [0, 2, 1]}'
  --case '{"op": "stack", "count": 5000, "shape": [8, 256]}'
  --case '{"op": "concatenate", "shapes": [[4096, 3], [4096, 125]], "axis": 1}'
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from ortgpu_helpers import device
from ortgpu_helpers.device.host import forcing, instruction_set, instruction_sets

from .. import common
from . import cases as suites
from . import cpu, host, report
from .cases import Case

console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "python -m bench.kernels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = made.add_argument
    add("words", nargs="*", help="only cases whose name holds one of these")
    add("--quick", action="store_true", help="three cases a group, and no torch.compile")
    add("--tiny", action="store_true", help="test the benchmark itself; its times mean nothing")
    add("--case", action="append", metavar="JSON", help="a case of your own; may be repeated")
    add("--sweep", action="store_true", help="then time other values for the planner's table")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="compare two saved runs")
    add("--output", type=Path, default=Path("bench-kernels.json"), help="the plot goes beside it")
    add("--device", default="auto", help="cuda or cuda:N to insist on a GPU, cpu to use none")
    add("--rounds", type=int, default=20, help="timings of each contender (default: 20)")
    add(
        "--compile-seconds", type=float, default=240, help="for torch.compile in all (default: 240)"
    )
    add("--instruction-set", help="on the CPU: avx2 or portable (default: the best)")
    add("--most-gib", type=float, default=1, help="on the CPU, skip larger cases (default: 1)")
    return made


def chosen(options: argparse.Namespace) -> list[Case]:
    if options.case:
        own = enumerate(options.case, 1)
        cases = [Case(**{"name": f"own-{i}", **json.loads(text)}) for i, text in own]
    else:
        cases = suites.load(suites.TINY if options.tiny else suites.SUITE)
    cases = [c for c in cases if any(word in c.name for word in options.words or [""])]
    cases = suites.quick(cases) if options.quick else cases
    if not cases:
        raise ValueError(f"no case matches {options.words}")
    return cases


def describe(case: Case) -> dict[str, Any]:
    kept = [axis for axis in case.axes if case.shape[axis] > 1]
    return {
        **host.measure(case),
        "name": case.name,
        "group": case.group,
        "op": case.op,
        "bytes": case.nbytes,
        "inputs": len(case.inputs),
        "moves_inner_axis": case.op == "transpose" and bool(kept) and kept[-1] != max(kept),
    }


def print_skips(run: dict[str, Any]) -> None:
    for peer, why in run["absent"].items():
        console.print(f"{peer} was skipped: {why}")
    skips = Counter(pair for case in run["cases"] for pair in case.get("skipped", {}).items())
    for (peer, why), count in skips.items():
        console.print(f"{peer} was skipped in {count} of the cases: {why}")


def on_cpu(cases: list[Case], run: dict[str, Any], options: Any) -> None:
    card = f"{run['host']}, {instruction_set()}, {cpu.cores()} core(s)"
    run |= {"card": card, "absent": cpu.absent()}
    pairs = list(zip(cases, run["cases"], strict=True))
    # With no thread of its own, the bar takes no time from a contender.
    for case, record in track(pairs, "Timing", console=console, auto_refresh=False):
        if max(case.nbytes, case.pool[1]) > options.most_gib * 2**30:
            record["error"] = "over --most-gib"
            continue
        try:
            rounds = 1 if options.tiny else options.rounds
            record |= cpu.measure(cpu.HostWorkload(case), rounds, run["absent"])
        except MemoryError:
            record["error"] = "out of memory"
        common.save_json(options.output, run)
    common.save_json(options.output, run)
    console.print(*report.cpu_tables(run))
    print_skips(run)


def on_gpu(gpu: device.Gpu, cases: list[Case], run: dict[str, Any], options: Any) -> None:
    import cupy

    from . import contenders, sweep
    from .timing import Referee
    from .workload import Card, Workload

    rounds = 1 if options.tiny else options.rounds
    referee = Referee(Card(gpu, flush=not options.tiny), rounds, graphs=not options.tiny)
    if options.quick:
        referee.absent["torch.compile"] = "--quick"
    if absence := contenders.torch_absence():
        referee.absent |= dict.fromkeys(("PyTorch", "torch.compile"), absence)
    run |= {"card": gpu.description, "driver": common.driver_version(), "absent": referee.absent}

    for case, record in track(
        list(zip(cases, run["cases"], strict=True)), "Timing", console=console
    ):
        referee.compile_seconds += options.compile_seconds / len(cases)  # spread over all groups
        try:
            record |= referee.measure(Workload(referee.card, case))
        except MemoryError:
            record["error"] = "out of memory"
        cupy.get_default_memory_pool().free_all_blocks()
        if not console.is_terminal:  # A log has no progress bar.
            console.print(f"{case.name}: {record.get('error', 'timed')}")
        common.save_json(options.output, run)
    console.print(*report.gpu_tables(run["cases"]))
    print_skips(run)

    if options.sweep:
        run["sweep"] = []
        for kernel, members in track(sweep.kernels(cases).items(), "Sweeping", console=console):
            run["sweep"] += sweep.sweep(referee, *kernel, members)
            common.save_json(options.output, run)
        console.print(report.sweep_table(run["sweep"]))


def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        if options.compare:
            runs = (json.loads(path.read_text(encoding="utf-8")) for path in options.compare)
            console.print(report.comparison(*runs))
            return 0
        gpu, why = device.choose(options.device)
        if gpu.name == "emulator" or options.rounds < 1:
            raise ValueError("timing needs a real device and at least one round")
        if options.sweep and not isinstance(gpu, device.Gpu):
            raise ValueError(f"--sweep needs a GPU ({why})")
        in_use = options.instruction_set or instruction_set()
        if in_use not in instruction_sets():
            raise ValueError(f"this processor runs {instruction_sets()}, not {in_use!r}")
        cases = chosen(options)
        records = [describe(case) for case in track(cases, "Planning", console=console)]
        run = {**common.environment(), "card": "no GPU", "tiny": options.tiny, "cases": records}
        common.save_json(options.output, run)
    except KeyError as error:
        parser().error(f"that is not a run of this benchmark: it has no {error}")
    except (ValueError, TypeError, OSError, device.DeviceError) as error:
        parser().error(str(error))

    if isinstance(gpu, device.Gpu):
        import cupy

        with cupy.cuda.Device(gpu.index), cupy.cuda.Stream(non_blocking=True):
            on_gpu(gpu, cases, run, options)
    else:
        console.print(report.host_table(records))
        console.print(f"No GPU is in use ({why}), so the cpu device is timed.")
        with forcing(in_use):
            on_cpu(cases, run, options)
    console.print(f"Saved {options.output}")
    try:
        report.plot(run, picture := options.output.with_suffix(".png"))
        console.print(f"Saved {picture}")
    except ImportError:
        console.print("No plot was drawn. Run: pip install matplotlib")
    return int(any(record.get("error") == "wrong result" for record in records))


if __name__ == "__main__":
    sys.exit(main())
