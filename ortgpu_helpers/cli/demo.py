"""`demo`: runs a Loop and a Scan step by step and then fused, and prints what fusing gains."""

import timeit
from argparse import Namespace
from functools import partial

from .. import device
from ..fuse.backends import backend_for
from ..ort import loader
from ..session import InferenceSession
from ..session.report import Report
from . import samples
from .compare import difference
from .output import busy, show
from .run import run_settled, stock_provider

_TIMED_STEPS = 2000  # They make a run's fixed cost small beside the loop's.


def try_sample(sample: samples.Sample, where: str, loops: str) -> tuple[str, Report]:
    """Run a sample. Return what is wrong with the result, or "", and the session's report."""
    with busy(sample.title):
        session = InferenceSession(sample.model, device=where, loops=loops)
        got = run_settled(session, sample.feeds)
    names = [meta.name for meta in session.get_outputs()]
    return difference(names, got, sample.expected), session.report()


def _gain(where: str) -> tuple[dict[str, float], str]:
    """Time a fused loop and stock ONNX Runtime. Return the milliseconds, and the text to show."""
    sample = samples.loop(steps=_TIMED_STEPS)
    ours = InferenceSession(sample.model, device=where, loops="fused")
    report = ours.report()
    provider, provider_options = stock_provider(report)
    stock = loader.runtime().InferenceSession(
        sample.model.SerializeToString(), providers=[(provider, provider_options)]
    )
    with busy("Timing"):
        ms = {
            name: 1e3 * min(timeit.repeat(partial(session.run, None, sample.feeds), number=1))
            for name, session in {"ours": ours, "stock": stock}.items()
        }
    return ms, (
        f"== {sample.title}, timed from host to host (the best of 5 runs)\n"
        f"Stock ONNX Runtime's {provider}: {ms['stock']:.2f} ms\n"
        f"Fused, on {report.device}: {ms['ours']:.2f} ms, "
        f"{ms['stock'] / ms['ours']:.1f} times as fast\n"
    )


def main(args: Namespace) -> int:
    chosen = device.get(args.device)
    backend = backend_for(chosen)
    why_unfused = backend if isinstance(backend, str) else ""
    default_ways = ["helpers"] if why_unfused else ["helpers", "fused"]
    ways = [args.loops] if args.loops else default_ways
    results, parts, gain = [], [], None
    for loops in ways:
        for sample in samples.loop(), samples.scan():
            problem, report = try_sample(sample, args.device, loops)
            results.append(
                {"model": sample.title, "loops": loops, "problem": problem, "report": report}
            )
            verdict = f"WRONG: {problem}" if problem else "The result matches NumPy."
            parts.append(f"== {sample.title} (loops={loops!r})\n{report}\n\n{verdict}\n")
    passed = not any(result["problem"] for result in results)
    if why_unfused:
        parts.append(f"No loop was fused: {why_unfused}.")
    elif passed and "fused" in ways and not chosen.is_emulated:
        gain, text = _gain(args.device)
        parts.append(text)
    if not isinstance(chosen, device.Gpu):
        parts.append("No GPU kernel ran. To run the CUDA sources here, add --device emulator.")
    show(args, {"passed": passed, "runs": results, "best_ms": gain}, "\n".join(parts).rstrip())
    return 0 if passed else 1
