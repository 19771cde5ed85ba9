"""One contender in a new process, which imports only what that contender needs."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@dataclass(frozen=True)
class Contender:
    model: Path
    feeds: dict[str, Any]
    provider: str
    threads: int
    rounds: int
    """Of runs after the first, to time a token."""
    device: str | None = None
    """Ours runs there. With None it is stock ORT."""

    def measure(self) -> tuple[list[Any], dict[str, Any]]:
        """The first run's outputs, and the figures. Kernels are cached beside the model."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(self._measure).result()

    def _measure(self) -> tuple[list[Any], dict[str, Any]]:
        for name in "ORTGPU_HELPERS_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH":
            os.environ[name] = str(self.model.with_name(name))
        import onnxruntime

        kind = onnxruntime.InferenceSession
        if self.device:
            import ortgpu_helpers as oh

            kind = partial(oh.InferenceSession, device=self.device, loops="fused")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        providers = [(self.provider, {"use_tf32": "0"} if self.provider == CUDA else {})]
        session, opening = _timed(kind, self.model, options, providers, enable_fallback=False)
        figures: dict[str, Any] = {"open_seconds": opening, "open_peak_bytes": _peak()}
        results, figures["first_seconds"] = _timed(session.run, None, self.feeds)
        if self.rounds:
            both = self.feeds | {"steps": np.array(1)}, self.feeds
            samples = [[_timed(session.run, None, x)[1] for x in both] for _ in range(self.rounds)]
            one, whole = map(min, zip(*samples, strict=True))
            figures |= {"samples": samples, "prompt_seconds": one}
            if whole > one:  # Noise can hide tiny steps.
                figures["token_seconds"] = (whole - one) / (int(self.feeds["steps"]) - 1)
        if self.device:
            report = session.report()
            figures |= {"path": report.nodes[0].path, "compiles": report.counts["compiles"]}
        return results, figures | {"peak_bytes": _peak()}


def _timed(call: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*args, **keywords), time.perf_counter() - start


def _peak() -> int:
    """Of resident memory. `getrusage` would count the parent's too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
