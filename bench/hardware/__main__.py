"""On a GPU: doctor, the tests, both benchmarks, compute-sanitizer and the cost model's constants.

It goes on past a failure and saves as it goes. Run it again to resume. It needs no network, and no
install beyond the dependencies, pytest and hypothesis.
"""

import argparse
import math
import os
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from ortgpu_helpers import device, plugin
from ortgpu_helpers.device import host
from ortgpu_helpers.ort import loader

from .. import common
from .parts import ROOT, parts
from .runner import Record


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run the parts whose names hold one of these, even if done")
    add("--minutes", type=float, default=math.inf, help="stop by then; no part takes over 8")
    add("--output", type=Path, default=Path("bench-hardware"), help="the folder for the report")
    args = parser.parse_args(argv)
    folder = args.output.resolve()
    try:
        card = device.get("cuda").description
    except device.DeviceError as error:
        print(f"There is no GPU to test, so nothing was run: {error}", file=sys.stderr)
        return 1
    try:
        host.library_path()
    except ImportError:
        subprocess.run([ROOT / "tools" / "build-in-place"], check=True)
    os.environ.setdefault("ORTGPU_HELPERS_CACHE", str(folder / "cache"))
    guest = plugin.CUDA_PROVIDER in loader.runtime().get_available_providers()
    about = {"card": card, "driver": common.driver_version(), "CUDA provider": guest}
    try:
        record = Record(folder, about | common.environment(), [*parts(folder, guest=guest)])
    except (ValueError, OSError) as error:
        parser.error(str(error))
    named = [part for part in record.parts if any(word in part.name for word in args.words)]
    if args.words and not named:
        parser.error(f"no part matches. They are: {' '.join(p.name for p in record.parts)}")
    record.run(named or record.left, 60 * args.minutes)
    print(f"\n{len(record.done)} parts have run. Not passed: {', '.join(record.failed) or 'none'}")
    if record.left:
        print(f"{len(record.left)} are left: run the same command again.")
    print(f"The report is {args.output / 'report.md'}")
    return int(bool(record.failed))


if __name__ == "__main__":
    sys.exit(main())
