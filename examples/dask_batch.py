"""Spreads a batch job over Dask workers, one device each. Each kernel is compiled only once.

It needs: pip install "dask[distributed]"
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import ortgpu_helpers as oh

# The largest fall from an earlier peak, in each series of prices.
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
drawdown (float[T, B] prices) => (float[B] worst) <int64 zero = {0}> {
  first = Gather(prices, zero)  none = Sub(first, first)
  highest, worst = Scan(first, none, prices) <num_scan_inputs = 1,
      body = step (float[B] peak, float[B] most, float[B] price) => (float[B] top, float[B] more) {
    top = Max(peak, price)  fall = Sub(top, price)  more = Max(most, fall)
  }>
}"""


class Sessions(WorkerPlugin):
    """Opens the model once on each worker, on that worker's device."""

    def __init__(self, model: bytes, devices: list[str], caches: Path | None) -> None:
        self.model, self.devices, self.caches = model, devices, caches

    def setup(self, worker: Any) -> None:
        if self.caches:
            os.environ["ORTGPU_HELPERS_CACHE"] = str(self.caches / str(worker.name))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, len(os.sched_getaffinity(0)) // len(self.devices))
        worker.session = oh.InferenceSession(self.model, options, device=self.devices[worker.name])


def prices(seed: int) -> Any:
    """Stands in for reading one part of a data set."""
    return np.random.default_rng(seed).standard_normal((1000, 256), np.float32).cumsum(0)


def warm_up(dask_worker: Any) -> None:
    dask_worker.session.warm_up({"prices": prices(0)})


def work(seed: int) -> Any:
    return get_worker().session.run(None, {"prices": prices(seed)})[0]


def read_cache() -> dict[str, bytes]:
    return {x.name: x.read_bytes() for x in Path(os.environ["ORTGPU_HELPERS_CACHE"]).iterdir()}


def write_cache(entries: dict[str, bytes]) -> None:
    (folder := Path(os.environ["ORTGPU_HELPERS_CACHE"])).mkdir(parents=True, exist_ok=True)
    for name, content in entries.items():
        (folder / name).write_bytes(content)


def run(devices: list[str], parts: int, caches: Path | None) -> tuple[Any, list[Any]]:
    """The results and each worker's report. Under `caches`, each has a kernel cache of its own."""
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    with (
        LocalCluster(n_workers=len(devices), threads_per_worker=1, dashboard_address=None) as local,
        Client(local) as client,
    ):
        client.register_plugin(Sessions(model, devices, caches))
        if caches:  # As on several machines. One worker runs first, and the others get its files.
            client.submit(lambda: warm_up(get_worker()), workers=[0]).result()
            client.run(write_cache, client.submit(read_cache, workers=[0]).result())
        client.run(warm_up)
        results = client.gather(client.map(work, range(parts)))
        reports = client.run(lambda dask_worker: dask_worker.session.report())
    return np.concatenate(results), list(reports.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu", "cpu"], help="such as cuda:0 cuda:1")
    parser.add_argument("--separate-caches", action="store_true", help="share no folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        worst, reports = run(args.devices, 32, Path(folder) if args.separate_caches else None)
    print(f"{len(worst)} series, with a mean drawdown of {worst.mean():.3f}")
    for report in reports:
        launches, compiles = report.counts["launches"], report.counts["compiles"]
        print(f"{report.device}: {report.nodes[0].path}, {launches=}, {compiles=}")


if __name__ == "__main__":
    main()
