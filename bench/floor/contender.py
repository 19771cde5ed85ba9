"""Opens a session, ours or stock ORT's, and measures it in a new process.

The new process runs this module, so it imports nothing but NumPy until a task asks for more.
"""

import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

CACHE_VARIABLES = "ORTGPU_HELPERS_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
_RUNS_BEFORE_MEMORY = 3  # ORT's arena grows in the second run, when it has a memory pattern.


@dataclass(frozen=True)
class Contender:
    """A way to run a model. Each method after `in_new_process` is a task for it."""

    model: Path
    provider: str
    threads: int
    device: str | None = None
    """Ours runs there. With None it is stock ORT."""

    def open(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        providers = [
            (self.provider, {"use_tf32": "0"} if self.provider == "CUDAExecutionProvider" else {})
        ]
        if self.device is None:
            return onnxruntime.InferenceSession(self.model, options, providers)
        import ortgpu_helpers as oh

        return oh.InferenceSession(self.model, options, providers, device=self.device)

    def open_settled(self, feeds: dict[str, Any]) -> Any:
        """Return a session that has made its choice for inputs of these shapes."""
        session = self.open()
        if self.device:
            session.warm_up(feeds)
        return session

    def describe(self, session: Any) -> dict[str, Any]:
        """Return the paths that our session's loops take, and how often it has compiled."""
        if self.device is None:
            return {}
        report = session.report()
        paths = dict.fromkeys(node.path for node in report.nodes)
        return {"path": ", ".join(paths) or "no loop", "compiles": report.counts["compiles"]}

    def in_new_process(self, cache: Path, task: str, *arguments: Any) -> dict[str, Any]:
        """Return what the method named `task` returns in a new process with this kernel cache."""
        with tempfile.TemporaryDirectory() as folder:
            message = Path(folder, "message")
            message.write_bytes(pickle.dumps((vars(self), task, arguments)))
            subprocess.run(
                [sys.executable, "-m", __name__, message],
                cwd=Path(__file__).parents[2],
                env=os.environ | dict.fromkeys(CACHE_VARIABLES, str(cache)),
                check=True,
            )
            result: dict[str, Any] = pickle.loads(message.read_bytes())
        return result

    def serve(self, requests: Sequence[dict[str, Any]], pause: float) -> dict[str, Any]:
        """Time the opening and each request, and wait `pause` seconds after each request."""
        import_module("onnxruntime")
        if self.device:
            import_module("ortgpu_helpers")  # What it imports later is on the clock.
        start = time.perf_counter()
        session = self.open()
        opening = time.perf_counter() - start
        outputs, seconds = [], []
        for feeds in requests:
            start = time.perf_counter()
            outputs.append(session.run(None, feeds))
            seconds.append(time.perf_counter() - start)
            time.sleep(pause)
        return {"opening": opening, "seconds": seconds, "outputs": outputs} | self.describe(session)

    def settle(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """Settle and run a session. Return the resident memory, and the modules that it took."""
        session = self.open_settled(feeds)
        for _ in range(_RUNS_BEFORE_MEMORY):
            session.run(None, feeds)
        gc.collect()
        resident, modules = _resident_bytes(), list(sys.modules)
        outputs = session.run(None, feeds)
        return {"bytes": resident, "modules": modules, "outputs": outputs} | self.describe(session)

    def import_only(self, modules: Sequence[str]) -> dict[str, Any]:
        """Return the resident memory that these modules add to ONNX Runtime's."""
        import_module("onnxruntime")
        before = _resident_bytes()
        for name in modules:
            with suppress(ImportError):  # Extensions register modules that cannot be imported.
                import_module(name)
        gc.collect()
        return {"bytes": _resident_bytes() - before}


def _resident_bytes() -> int:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])


def _answer(message: Path) -> None:
    """Do the task in the file, and replace it with the result."""
    fields, task, arguments = pickle.loads(message.read_bytes())
    message.write_bytes(pickle.dumps(getattr(Contender(**fields), task)(*arguments)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
