"""From a cold start to the first result, compiled against not: python -m bench.startup [DIR...]

Each DIR is in ONNX's test layout; by default the demo's two models are used. Every start is a new
process with empty kernel caches. With no GPU nothing can run stored code, so the clock stops when
the session is made and its sm_90 machine code is in hand.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["ORTGPU_HELPERS_MEASURE"] = "0"  # The first result is to come from the kernel.

_ARCH = "sm_90"


def _child(model: str, inputs: str, where: str) -> None:
    """Prints the seconds spent on imports and the device, and then on the model."""
    start = time.perf_counter()
    import onnxruntime

    from ortgpu_helpers import device, pipeline
    from ortgpu_helpers.cli import files
    from ortgpu_helpers.device import base, nvrtc
    from ortgpu_helpers.fuse import aot, preview
    from ortgpu_helpers.fuse.context import stored
    from ortgpu_helpers.fuse.cuda.backend import CudaBackend
    from ortgpu_helpers.session import InferenceSession

    onnxruntime.set_default_logger_severity(3)
    nvrtc.version()
    gpu = device.get(where)
    assert isinstance(gpu, device.Gpu)
    gpu.synchronize(0)
    ready = time.perf_counter()
    session = InferenceSession(model, device=where)
    if where != "emulator":
        session.run(None, files.read_inputs(session, [inputs]))
        print(json.dumps([ready - start, time.perf_counter() - ready]))
        return
    made = time.perf_counter()
    staged = pipeline.for_provider(model)  # The session did this too, so it is not timed again.
    resumed = time.perf_counter()
    for node in filter(stored.is_ours, staged.model.graph.all_nodes()):
        context = stored.read_node(node, None)
        for kernel in preview.kernels(context.loop, CudaBackend(aot.limits_of(_ARCH)))[:1]:
            have = aot.matching(context.binaries, _ARCH)
            if base.source_key(kernel.text, kernel.options) not in have:
                nvrtc.compile(kernel.text, kernel.options, _ARCH)
    print(json.dumps([ready - start, made - ready + time.perf_counter() - resumed]))


def _cold_start(model: Path, inputs: Path, where: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        names = "ORTGPU_HELPERS_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
        command = [sys.executable, "-m", __spec__.name, "--child", str(model), str(inputs), where]
        output = subprocess.check_output(command, env=os.environ | dict.fromkeys(names, cache))
    seconds: list[float] = json.loads(output)
    return seconds


def _own_cases(scratch: Path) -> dict[str, tuple[Path, Path]]:
    import numpy as np

    from ortgpu_helpers.cli import samples

    cases = {}
    for name, sample in ("loop", samples.loop()), ("scan", samples.scan()):
        cases[name] = model, inputs = scratch / f"{name}.onnx", scratch / f"{name}.npz"
        model.write_bytes(sample.model.SerializeToString())
        np.savez(inputs, **sample.feeds)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", metavar="DIR")
    parser.add_argument("--rounds", type=int, default=3, help="the best of so many starts")
    parser.add_argument("--json", type=Path, help="also save the figures here")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return _child(*args.child)
    from ortgpu_helpers import compile_model, device
    from ortgpu_helpers.tables import table

    from .common import environment, save_json

    on_gpu = isinstance(device.get("auto"), device.Gpu)
    where = "cuda" if on_gpu else "emulator"
    goal = "the first result" if on_gpu else f"{_ARCH} code in hand, as there is no GPU"
    print(f"Timing to {goal}.")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        given = {f.name: (f / "model.onnx", f / "test_data_set_0") for f in args.folders}
        for name, (model, inputs) in (given or _own_cases(Path(scratch))).items():
            compiled = Path(scratch, "compiled.onnx")
            compile_model(model, compiled, arch=None if on_gpu else _ARCH)
            (before, plain), (_, ahead) = (
                map(
                    min,
                    zip(*(_cold_start(m, inputs, where) for _ in range(args.rounds)), strict=True),
                )
                for m in (model, compiled)
            )
            ratios = plain / ahead, (before + plain) / (before + ahead)
            results[name] = (before, plain, ahead, *ratios)
            print(f"  {name}: {plain:.3f} s, compiled {ahead:.3f} s", file=sys.stderr)
    header = "model", "imports s", "plain s", "compiled s", "ratio", "ratio with imports"
    print(table(header, [(name, *(f"{x:.3f}" for x in row)) for name, row in results.items()]))
    if args.json:
        figures = {name: dict(zip(header[1:], row, strict=True)) for name, row in results.items()}
        save_json(args.json, {**environment(), "on_gpu": on_gpu, "models": figures})
    return None


if __name__ == "__main__":
    main()
