"""`demo`: a Loop and a Scan through our helper slots, and on a GPU fused as well."""

from argparse import Namespace

from .. import device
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


def main(args: Namespace) -> int:
    on_gpu = isinstance(device.get(args.device), device.Gpu)
    ways = [args.loops] if args.loops else ["helpers", "fused"] if on_gpu else ["helpers"]
    results, parts = [], []
    for loops in ways:
        for sample in samples.loop(), samples.scan():
            problem, report = try_sample(sample, args.device, loops)
            results.append(
                {"model": sample.title, "loops": loops, "problem": problem, "report": report}
            )
            verdict = f"WRONG: {problem}" if problem else "The result matches NumPy."
            parts.append(f"== {sample.title} (loops={loops!r})\n{report}\n\n{verdict}\n")
    passed = not any(result["problem"] for result in results)
    if not on_gpu:
        parts.append("No GPU kernel ran. To run the CUDA sources here, add --device emulator.")
    show(args, {"passed": passed, "runs": results}, "\n".join(parts).rstrip())
    return int(not passed)
