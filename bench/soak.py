"""Many runs and many sessions must leave memory flat: python -m bench.soak [--device DEVICE]

Eight threads make the runs, on one session, and every result is checked. It fails if host or device
memory grows between the first tenth of the work and its end.
"""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from rich.progress import track

import ortgpu_helpers as oh
from ortgpu_helpers import device
from ortgpu_helpers.cli import samples
from ortgpu_helpers.device import Gpu
from ortgpu_helpers.device.emulator import Emulator
from ortgpu_helpers.ort.capi import native

_SLACK_MIB = 16
_SAMPLE = samples.scan()


def _memory(where: device.Device) -> tuple[float, float, int]:
    """MiB on the host and on the device, and the structs that ORT holds."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    used = where.memory.used if isinstance(where, Emulator) else 0
    if isinstance(where, Gpu) and where.is_cuda:
        import cupy

        free, total = cupy.cuda.Device(where.index).mem_info
        used = total - free
    return host / 2**20, used / 2**20, native.live_count()


def _run(session: Any, turn: int) -> None:
    batch, length = 1 + turn % 7, 1 + turn % 5
    xs = _SAMPLE.feeds["xs"][:batch, :length]
    sums = session.run(None, {"start": _SAMPLE.feeds["start"][:batch], "xs": xs})[1]
    np.testing.assert_allclose(sums, xs.cumsum(1), atol=1e-5)


def _flat(title: str, work: Callable[[int], None], count: int, where: device.Device) -> bool:
    readings = []
    with ThreadPoolExecutor(8) as pool:
        for tenth in track(range(10), title, transient=True):
            list(pool.map(work, range(tenth * count // 10, (tenth + 1) * count // 10)))
            readings.append(_memory(where))
    host, gpu, structs = np.subtract(readings[-1], readings[0])
    flat = bool(max(host, gpu) < _SLACK_MIB and structs <= 8)
    verdict = "flat" if flat else "GROWS"
    print(
        f"{verdict}: {title}: host {host:+.1f} MiB, device {gpu:+.1f} MiB, structs {structs:+.0f}"
    )
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the GPU, else the emulator")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--sessions", type=int, default=500)
    args = parser.parse_args()
    where = device.get(args.device or "auto")
    if not args.device and not isinstance(where, device.Gpu):
        where = device.get("emulator")
    results = []
    for loops in "auto", "helpers":
        make = partial(oh.InferenceSession, _SAMPLE.model, device=where.name, loops=loops)

        def once(turn: int, make: Callable[[], Any] = make) -> None:
            _run(make(), turn)

        on = f"on {where.name}, loops={loops!r}"
        results.append(_flat(f"{args.runs:,} runs {on}", partial(_run, make()), args.runs, where))
        results.append(_flat(f"{args.sessions:,} sessions {on}", once, args.sessions, where))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
