"""`bench`: a model's time beside stock ONNX Runtime's, for the same inputs."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any

import numpy as np

from ..ort import loader
from ..plugin import CUDA_PROVIDER
from ..tables import table
from . import files
from .compare import NO_TF32, difference
from .output import busy, describe, show
from .run import open_session

_DEFAULT_SIZE = 64
_MOST_SECONDS = 30


def made_up_inputs(session: Any, settings: Sequence[str], hollow: bool = False) -> dict[str, Any]:
    """`hollow` ones take no memory, for when only their shapes and integers matter."""
    metas = session.get_inputs()
    known = {size for meta in metas for size in meta.shape if isinstance(size, str)}
    known |= {meta.name for meta in metas if "int" in meta.type}
    sizes = {}
    for setting in settings:
        name, _, number = setting.rpartition("=")
        if name not in known or not number.isdecimal():
            raise ValueError(f"--dim {setting!r} is not NAME=N, with NAME in {sorted(known)}")
        sizes[name] = int(number)
    random, feeds = np.random.default_rng(0), {}
    for meta in metas:
        dtype = files.dtype_of(meta)
        if dtype is None or dtype.hasobject:
            raise ValueError(f"input {meta.name!r} is a {meta.type}: give it with --inputs")
        shape = [n if isinstance(n, int) else sizes.get(n, _DEFAULT_SIZE) for n in meta.shape]
        if "float" in dtype.name and hollow:
            feeds[meta.name] = np.broadcast_to(np.array(0.5, dtype), shape)
        elif "float" in dtype.name:
            feeds[meta.name] = np.asarray(random.uniform(0.1, 0.9, shape)).astype(dtype)
        else:  # A lone integer is likely a count, and many are likely indices.
            lone = _DEFAULT_SIZE if np.prod(shape) == 1 else 0
            feeds[meta.name] = np.full(shape, sizes.get(meta.name, lone)).astype(dtype)
    return feeds


def _open_stock(model: str, providers: list[Any]) -> Any:
    loader.runtime().set_default_logger_severity(4)
    return loader.runtime().InferenceSession(model, providers=providers, enable_fallback=False)


def _try_stock(model: str, providers: list[Any], feeds: dict[str, Any]) -> Any:
    try:
        return _open_stock(model, providers).run(None, feeds)
    except Exception as error:
        return describe(error)


def _stock_outputs(model: str, providers: list[Any], feeds: dict[str, Any]) -> Any:
    """In a process of its own, as stock ORT crashes on some valid loops."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        try:
            outputs = pool.submit(_try_stock, model, providers, feeds).result()
        except BrokenProcessPool:
            outputs = "it crashed"
    if isinstance(outputs, str):
        raise RuntimeError(f"we run this model, but stock ONNX Runtime does not: {outputs}")
    return outputs


def _time(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.monotonic() + _MOST_SECONDS
    for done in range(rounds):
        if done >= 3 and time.monotonic() > deadline:
            break
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def main(args: Namespace) -> int:
    ours = open_session(args, args.model, exact=True)
    beside = args.model.parent / "test_data_set_0"
    given = args.inputs or ([str(beside)] if beside.is_dir() and not args.dim else [])
    feeds = files.read_inputs(ours, given) if given else made_up_inputs(ours, args.dim)
    with busy("Checking the results"):
        got, report = ours.run(None, feeds), ours.report()
        guest = report.mode == "guest"
        provider = CUDA_PROVIDER if guest else "CPUExecutionProvider"
        usual = {"device_id": report.device[5:]} if guest else {}
        exact = usual | NO_TF32 if guest else usual
        wanted = _stock_outputs(str(args.model), [(provider, exact)], feeds)
        if guest:  # Both are timed as a user would open them.
            del ours
            (ours := open_session(args, args.model)).run(None, feeds)
            report = ours.report()
        stock = _open_stock(str(args.model), [(provider, usual)])
        stock.run(None, feeds)
    names = [meta.name for meta in ours.get_outputs()]
    problem = difference(names, got, wanted, args.rtol, args.atol)
    with busy("Timing"):
        both = {"ours": lambda: ours.run(None, feeds), "stock": lambda: stock.run(None, feeds)}
        times = _time(both, args.runs)
    medians = {name: statistics.median(spent) for name, spent in times.items()}
    places = {"ours": f"{report.device}, {report.mode} mode", "stock": provider}
    rows = [
        (name, places[name], *(f"{t:.3f}" for t in (medians[name], min(spent), max(spent))))
        for name, spent in times.items()
    ]
    speedup, origin = medians["stock"] / medians["ours"], ", ".join(given) or "made up"
    shapes = {name: list(np.shape(x)) for name, x in feeds.items() if isinstance(x, np.ndarray)}
    lines = [
        f"{report}\n\nInputs ({origin}): {shapes}\n",
        table(("session", "runs on", "median ms", "least", "most"), rows),
        f"\nStock takes {speedup:.2f}x our time, over {len(times['ours'])} runs from host to host.",
        *["The emulator's times say nothing of a GPU's."] * (report.device == "emulator"),
        f"The outputs DIFFER: {problem}" if problem else "The outputs agree.",
    ]
    data = {"agree": not problem, "difference": problem, "speedup": speedup, "median_ms": medians}
    show(args, {**data, "times_ms": times, "inputs": shapes, "report": report}, "\n".join(lines))
    return int(bool(problem))
