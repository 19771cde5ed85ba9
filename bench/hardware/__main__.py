"""A first run on a GPU, the most valuable things first.

Its first 8 minutes give a verdict on every schedule and copy family, the cost model's constants and
the headline times. The next 8 are compute-sanitizer's. The other tests and benchmarks follow.

It goes on past a failure and saves as it goes. Run it again to resume. It needs no network, and no
install beyond the dependencies, pytest, pytest-xdist and hypothesis.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from ortgpu_helpers import device, plugin
from ortgpu_helpers.device import host
from ortgpu_helpers.ort import loader

from .. import common
from .parts import ROOT, selected, stages
from .runner import Record


def main(argv: list[str] | None = None) -> int:
    """Run the parts that are left or named, and return 1 if any part has not passed."""
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        "python -m bench.hardware",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", help="run the parts with these words in their names, even if done")
    add("--minutes", type=float, default=math.inf, help="stop by then")
    add("--quick", action="store_true", help="tiny sizes, to see that it works")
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
    if args.quick:
        about["card"] = f"{card}, with --quick"
    try:
        record = Record(
            folder, about | common.environment(), stages(folder, guest=guest, quick=args.quick)
        )
    except (ValueError, OSError) as error:
        parser.error(str(error))
    for word in args.words:
        if not selected(record.parts, [word]):
            parser.error(
                f"{word!r} names no part. They are: {' '.join(p.name for p in record.parts)}"
            )
    chosen = selected(record.parts, args.words) if args.words else record.left
    record.run(chosen, 60 * args.minutes - (time.monotonic() - began))
    print(f"\n{len(record.done)} parts have run. Not passed: {', '.join(record.failed) or 'none'}")
    if record.left:
        print(f"{len(record.left)} are left: run the same command again.")
    print(f"The report is {args.output / 'report.md'}")
    return int(bool(record.failed))


if __name__ == "__main__":
    sys.exit(main())
