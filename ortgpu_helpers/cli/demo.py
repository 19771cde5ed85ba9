"""`demo`: a Loop and a Scan through our helper slots, then fused, and what fusing gains."""

import timeit
from argparse import Namespace
from functools import partial

from .. import device, plugin
from ..fuse.backends import backend_for
from ..ort import loader
from ..session import InferenceSession
from ..session.report import Report
from . import samples
from .compare import difference
from .output import busy, show


def try_sample(sample: samples.Sample, where: str, loops: str) -> tuple[str, Report]:
    """What is wrong with the result, if anything, and the session's report."""
    with busy(sample.title):
        session = InferenceSession(sample.model, device=where, loops=loops)
        got = session.run(None, sample.feeds)
    names = [meta.name for meta in session.get_outputs()]
    return difference(names, got, sample.expected), session.report()


def _gain(where: str) -> tuple[dict[str, float], str]:
    sample = samples.loop(steps=2000)
    ours = InferenceSession(sample.model, device=where, loops="fused")
    report = ours.report()
    provider = plugin.CUDA_PROVIDER if report.mode == "guest" else "CPUExecutionProvider"
    usual = {"device_id": report.device[5:]} if report.mode == "guest" else {}
    stock = loader.runtime().InferenceSession(
        sample.model.SerializeToString(), providers=[(provider, usual)]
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
    here = device.get(args.device)
    lack = backend if isinstance(backend := backend_for(here), str) else ""
    ways = [args.loops] if args.loops else ["helpers"] if lack else ["helpers", "fused"]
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
    if lack:
        parts.append(f"No loop was fused: {lack}.")
    elif passed and "fused" in ways and not here.is_emulated:
        gain, text = _gain(args.device)
        parts.append(text)
    if not isinstance(here, device.Gpu):
        parts.append("No GPU kernel ran. To run the CUDA sources here, add --device emulator.")
    show(args, {"passed": passed, "runs": results, "best_ms": gain}, "\n".join(parts).rstrip())
    return int(not passed)
