"""Measures our sessions beside stock ORT's, and exits with 1 if one misses a target.

Parts: settled (speed after `warm_up`), cold (stalls with an empty cache), warm (a new process's
start with a warm cache) and memory. Caches are temporary, so the user's own is never read.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import onnxruntime

from bench import common
from bench.decoders.contender import CPU, CUDA

from .cases import Loop
from .contender import CACHE_VARIABLES, Contender
from .loops import LOOPS
from .parts import PARTS, Figures, Match, WrongResult

_QUICK_LOOPS = 2  # for each part, unless words pick the loops


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.floor", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="a part, or text that picks each loop whose name holds it (default: everything)",
    )
    parser.add_argument("--threads", type=int, default=1, help="for both contenders (default: 1)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="also save the figures here")
    parser.add_argument("--list", action="store_true", help="name the loops, and measure nothing")
    parser.add_argument(
        "--quick", action="store_true", help="a few loops at tiny sizes, to show that it works"
    )
    return parser


def _is_named(loop: Loop, word: str) -> bool:
    return word.lower() in loop.name.lower()


def _select(words: Sequence[str], quick: bool) -> dict[str, list[Loop]]:
    """Return the loops of each part that is to run.

    If the words name both parts and loops, those parts measure all of those loops. Otherwise a
    loop is measured only by its usual parts.
    """
    parts = [part for part in PARTS if part in words]
    names = [word for word in words if word not in PARTS]
    loops = [x for x in LOOPS if not names or any(_is_named(x, word) for word in names)]
    if parts and names:
        return dict.fromkeys(parts, loops)
    limit = _QUICK_LOOPS if quick and not names else None
    selected = {part: [x for x in loops if part in x.parts][:limit] for part in parts or PARTS}
    return {part: chosen for part, chosen in selected.items() if chosen}


@contextmanager
def _bytecode_cache(provider: str, device: str) -> Iterator[None]:
    """Give new processes compiled modules, as pip does, even where Python writes no bytecode.

    Without them, compiling Python source takes most of a first session's time.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        with mock.patch.dict(os.environ, settings):
            case, path = LOOPS[0].build(True), Path(folder, "model.onnx")
            onnx.save(case.model, path)
            ours = Contender(path, provider, 1, device)
            ours.in_new_process(Path(folder, "cache"), "settle", case.feeds())
            yield


def _measure(part: str, loop: Loop, provider: str, args: argparse.Namespace) -> Figures:
    """Return a loop's figures. If it fails or gives a wrong result, they hold only a "fault"."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        case, path, cache = (
            loop.build(args.quick),
            Path(folder, "model.onnx"),
            Path(folder, "cache"),
        )
        onnx.save(case.model, path)
        stock = Contender(path, provider, args.threads)
        match = Match(case, stock, replace(stock, device=args.device), cache, args.quick)
        try:
            with mock.patch.dict(os.environ, dict.fromkeys(CACHE_VARIABLES, str(cache))):
                return PARTS[part].measure(match)
        except WrongResult:
            return {"met": False, "fault": "WRONG RESULT"}
        except Exception:  # The other loops are still worth measuring.
            traceback.print_exc()
            return {"met": False, "fault": "FAILED"}


def _print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _run_part(
    part: str, loops: Sequence[Loop], provider: str, args: argparse.Namespace
) -> dict[str, Figures]:
    """Print a part's table, a row as each loop ends, and return each loop's figures."""
    columns, results = PARTS[part].columns, {}
    print(f"\n## {part}\n\n{PARTS[part].target}\n")
    _print_row(["loop", *(column.heading for column in columns), "target"])
    _print_row(["---", *("---" if column.unit is None else "--:" for column in columns), "---"])
    for loop in loops:
        results[loop.name] = figures = _measure(part, loop, provider, args)
        verdict = figures.get("fault", "met" if figures["met"] else "MISSED")
        _print_row([loop.name, *(column.cell(figures) for column in columns), verdict])
    print(f"\n{sum(x['met'] for x in results.values())} of {len(loops)} meet the target.")
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    for word in args.words:
        if word not in PARTS and not any(_is_named(loop, word) for loop in LOOPS):
            parser.error(f"{word!r} is neither a part nor in a loop's name; see --list")
    selected = _select(args.words, args.quick)
    if args.list:
        for part, loops in selected.items():
            print("\n".join(f"{part}: {loop.name}" for loop in loops))
        return 0
    on_gpu = args.device == "cuda" and CUDA in onnxruntime.get_available_providers()
    provider = CUDA if on_gpu else CPU
    about = common.environment() | {
        "device": args.device,
        "provider": provider,
        "threads": args.threads,
        "quick": args.quick,
    }
    print(f"Our {args.device} device beside ORT's {provider}, on {args.threads} thread(s).")
    print(f"Host: {about['host']}.")
    if args.quick:
        print("The sizes are tiny, so the figures mean nothing.")
    results = {}
    starts_processes = selected.keys() != {"settled"}
    with _bytecode_cache(provider, args.device) if starts_processes else nullcontext():
        for part, loops in selected.items():
            results[part] = _run_part(part, loops, provider, args)
            if args.json:
                common.save_json(args.json, about | {"parts": results})
    every = [figures for loops in results.values() for figures in loops.values()]
    if any("fault" in figures for figures in every):
        return 1
    return 0 if args.quick or all(figures["met"] for figures in every) else 1


if __name__ == "__main__":
    sys.exit(main())
