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
    result = argparse.ArgumentParser(
        "python -m bench.kernels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = result.add_argument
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
    return result


def select_cases(options: argparse.Namespace) -> list[Case]:
    """Return the cases that the command line asks for."""
    if options.case:
        numbered = enumerate(options.case, 1)
        cases = [Case(**{"name": f"own-{i}", **json.loads(text)}) for i, text in numbered]
    else:
        cases = suites.load(suites.TINY if options.tiny else suites.SUITE)
    if options.words:
        cases = [case for case in cases if any(word in case.name for word in options.words)]
    if options.quick:
        cases = suites.quick(cases)
    if not cases:
        raise ValueError(f"no case matches {options.words}")
    return cases


def new_record(case: Case) -> dict[str, Any]:
    """Return the part of a case's record that needs no device: sizes, kernel and host times."""
    return {
        **host.measure(case),
        "name": case.name,
        "group": case.group,
        "op": case.op,
        "bytes": case.nbytes,
        "inputs": len(case.inputs),
        "moves_inner_axis": case.moves_inner_axis,
    }


def print_skips(run: dict[str, Any]) -> None:
    """Say which peers were left out, and why."""
    for peer, why in run["absent"].items():
        console.print(f"{peer} was skipped: {why}")
    skips = Counter(pair for case in run["cases"] for pair in case.get("skipped", {}).items())
    for (peer, why), count in skips.items():
        console.print(f"{peer} was skipped in {count} of the cases: {why}")


def time_on_cpu(cases: list[Case], run: dict[str, Any], options: Any) -> None:
    """Time the cases on the CPU, save `run` after each, and print the tables."""
    card = f"{run['host']}, {instruction_set()}, {cpu.cores()} core(s)"
    run |= {"card": card, "absent": cpu.absent_peers()}
    pairs = list(zip(cases, run["cases"], strict=True))
    # Without auto_refresh the bar starts no thread, so it takes no time from a contender.
    for case, record in track(pairs, "Timing", console=console, auto_refresh=False):
        if max(case.nbytes, case.pool.nbytes) > options.most_gib * 2**30:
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


def time_on_gpu(gpu: device.Gpu, cases: list[Case], run: dict[str, Any], options: Any) -> None:
    """Time the cases on a GPU, save `run` after each, print the tables, and sweep if asked."""
    import cupy

    from . import contenders, sweep
    from .timing import GpuTimer
    from .workload import Card, Workload

    rounds = 1 if options.tiny else options.rounds
    timer = GpuTimer(Card(gpu, flush=not options.tiny), rounds, use_graphs=not options.tiny)
    if options.quick:
        timer.absent["torch.compile"] = "--quick"
    if reason := contenders.why_torch_is_absent():
        timer.absent |= dict.fromkeys(("PyTorch", "torch.compile"), reason)
    run |= {"card": gpu.description, "driver": common.driver_version(), "absent": timer.absent}

    for case, record in track(
        list(zip(cases, run["cases"], strict=True)), "Timing", console=console
    ):
        # Each case adds an equal part of the budget, so that the last groups get some too.
        timer.compile_seconds += options.compile_seconds / len(cases)
        try:
            record |= timer.measure(Workload(timer.card, case))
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
        for kernel, members in track(
            sweep.cases_by_kernel(cases).items(), "Sweeping", console=console
        ):
            run["sweep"] += sweep.sweep(timer, *kernel, members)
            common.save_json(options.output, run)
        console.print(report.sweep_table(run["sweep"]))


def main(arguments: list[str] | None = None) -> int:
    """Run the benchmark. The exit status is 1 if any result of ours was wrong."""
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
        isa = options.instruction_set or instruction_set()
        if isa not in instruction_sets():
            raise ValueError(f"this processor runs {instruction_sets()}, not {isa!r}")
        cases = select_cases(options)
        records = [new_record(case) for case in track(cases, "Planning", console=console)]
        run = {**common.environment(), "card": "no GPU", "tiny": options.tiny, "cases": records}
        common.save_json(options.output, run)
    except KeyError as error:
        parser().error(f"that is not a run of this benchmark: it has no {error}")
    except (ValueError, TypeError, OSError, device.DeviceError) as error:
        parser().error(str(error))

    if isinstance(gpu, device.Gpu):
        import cupy

        with cupy.cuda.Device(gpu.index), cupy.cuda.Stream(non_blocking=True):
            time_on_gpu(gpu, cases, run, options)
    else:
        console.print(report.host_table(records))
        console.print(f"No GPU is in use ({why}), so the cpu device is timed.")
        with forcing(isa):
            time_on_cpu(cases, run, options)
    console.print(f"Saved {options.output}")
    try:
        picture = options.output.with_suffix(".png")
        report.plot(run, picture)
        console.print(f"Saved {picture}")
    except ImportError:
        console.print("No plot was drawn. Run: pip install matplotlib")
    return 1 if any(record.get("error") == "wrong result" for record in records) else 0


if __name__ == "__main__":
    sys.exit(main())
