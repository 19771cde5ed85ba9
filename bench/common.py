"""What every benchmark records about its run, and how it saves results."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

_PACKAGES = ("ortgpu", "numpy", "cupy", "onnx", "torch", "jax", "triton", "nvidia-cuda-nvrtc")


def environment() -> dict[str, Any]:
    """The date, the commit, the host, and the versions that bear on speed."""
    found = {package.name: package.version for package in distributions()}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _output("git", "describe", "--always", "--dirty", "--abbrev=12"),
        "host": f"{_processor()}, {platform.system()}",
        "python": platform.python_version(),
        "packages": {name: found[name] for name in sorted(found) if name.startswith(_PACKAGES)},
    }


def driver_version() -> str:
    return _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def save_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that an interrupted run leaves a whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def save_json(path: Path, value: Any) -> None:
    save_text(path, json.dumps(value, indent=1) + "\n")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text(encoding="utf-8").splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _output(*command: str) -> str:
    """The first line that a command prints."""
    try:
        text = subprocess.check_output(
            command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return text.partition("\n")[0].strip()
