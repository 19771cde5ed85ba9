"""`bench`: takes a model and inputs, and prints its time beside stock ONNX Runtime's (ORT's)."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any

import numpy as np

from .. import device
from ..ort import loader
from ..session.ml_dtypes_feeds import tensor_dtype
from ..tables import table
from . import FATAL_ONLY, files
from .compare import NO_TF32, difference
from .output import busy, describe, show
from .run import open_session, stock_provider

_DEFAULT_SIZE = 64  # For an open axis or a count. It is enough steps to time, and still quick.
_MAX_SECONDS = 30  # After this long, timing stops early,
_MIN_ROUNDS = 3  # but not before there are enough rounds for a median.
_FLOAT_RANGE = 0.1, 0.9  # Logarithms, roots and divisions are all defined there.


def made_up_inputs(session: Any, settings: Sequence[str], hollow: bool = False) -> dict[str, Any]:
    """Return feeds for a session, with the sizes that `--dim` gave in `settings`.

    With `hollow`, floats take no memory. That is for when only shapes and integers matter.
    """
    metas = session.get_inputs()
    sizes = _parse_sizes(metas, settings)
    random, feeds = np.random.default_rng(0), {}
    for meta in metas:
        dtype = tensor_dtype(meta.type)
        if dtype is None or dtype.hasobject:
            raise ValueError(f"input {meta.name!r} is a {meta.type}: give it with --inputs")
        shape = [n if isinstance(n, int) else sizes.get(n, _DEFAULT_SIZE) for n in meta.shape]
        if "float" in dtype.name and hollow:
            feeds[meta.name] = np.broadcast_to(np.array(0.5, dtype), shape)
        elif "float" in dtype.name:
            feeds[meta.name] = np.asarray(random.uniform(*_FLOAT_RANGE, shape)).astype(dtype)
        else:  # A lone integer is likely a count, and many are likely indices.
            default = _DEFAULT_SIZE if np.prod(shape) == 1 else 0
            feeds[meta.name] = np.full(shape, sizes.get(meta.name, default)).astype(dtype)
    return feeds


def _parse_sizes(metas: Sequence[Any], settings: Sequence[str]) -> dict[str, int]:
    """Parse each `NAME=N`, whose name must be that of an axis or of an integer input."""
    names = {size for meta in metas for size in meta.shape if isinstance(size, str)}
    names |= {meta.name for meta in metas if "int" in meta.type}
    sizes = {}
    for setting in settings:
        name, _, number = setting.rpartition("=")
        if name not in names or not number.isdecimal():
            raise ValueError(f"--dim {setting!r} is not NAME=N, with NAME in {sorted(names)}")
        sizes[name] = int(number)
    return sizes


def _open_stock(model: str, providers: list[Any]) -> Any:
    loader.runtime().set_default_logger_severity(FATAL_ONLY)
    return loader.runtime().InferenceSession(model, providers=providers, enable_fallback=False)


def _try_stock(model: str, providers: list[Any], feeds: dict[str, Any]) -> Any:
    """Return stock ORT's outputs, or its error as text, since that type cannot be pickled."""
    try:
        return _open_stock(model, providers).run(None, feeds)
    except Exception as error:
        return describe(error)


def _stock_outputs(model: str, providers: list[Any], feeds: dict[str, Any]) -> Any:
    """Return stock ORT's outputs from a process of its own, as it crashes on some valid loops."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        try:
            outputs = pool.submit(_try_stock, model, providers, feeds).result()
        except BrokenProcessPool:
            outputs = "it crashed"
    if isinstance(outputs, str):
        raise RuntimeError(f"we run this model, but stock ONNX Runtime does not: {outputs}")
    return outputs


def _time(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Return the milliseconds of each call. They take turns, so that drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.monotonic() + _MAX_SECONDS
    for done in range(rounds):
        if done >= _MIN_ROUNDS and time.monotonic() > deadline:
            break
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def main(args: Namespace) -> int:
    ours = open_session(args, args.model, exact=True)
    inputs, data_set = args.inputs, args.model.parent / "test_data_set_0"
    if not inputs and not args.dim and data_set.is_dir():
        inputs = [str(data_set)]
    feeds = files.read_inputs(ours, inputs) if inputs else made_up_inputs(ours, args.dim)
    with busy("Checking the results"):
        ours.warm_up(feeds)
        got, report = ours.run(None, feeds), ours.report()
        is_guest = report.mode == "guest"
        provider, usual_options = stock_provider(report)
        exact_options = usual_options | NO_TF32 if is_guest else usual_options
        wanted = _stock_outputs(str(args.model), [(provider, exact_options)], feeds)
        if is_guest:  # Both are timed as a user would open them, which is with TF32.
            del ours
            ours = open_session(args, args.model)
            ours.warm_up(feeds)
            ours.run(None, feeds)
            report = ours.report()
        stock = _open_stock(str(args.model), [(provider, usual_options)])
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
    speedup, origin = medians["stock"] / medians["ours"], ", ".join(inputs) or "made up"
    shapes = {name: list(np.shape(x)) for name, x in feeds.items() if isinstance(x, np.ndarray)}
    lines = [
        f"{report}\n\nInputs ({origin}): {shapes}\n",
        table(("session", "runs on", "median ms", "least", "most"), rows),
        f"\nStock takes {speedup:.2f}x our time, over {len(times['ours'])} runs from host to host.",
    ]
    if device.get(report.device).is_emulated:
        lines.append("The emulator's times say nothing of a GPU's.")
    lines.append(f"The outputs DIFFER: {problem}" if problem else "The outputs agree.")
    data = {"agree": not problem, "difference": problem, "speedup": speedup, "median_ms": medians}
    show(args, {**data, "times_ms": times, "inputs": shapes, "report": report}, "\n".join(lines))
    return 1 if problem else 0
