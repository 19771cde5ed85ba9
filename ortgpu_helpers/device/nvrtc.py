"""Takes CUDA source and gives machine code, through the disk cache and with no need for a GPU.

It serves compiled models and fused loops. CuPy's own way to compile cannot, as it forces
`-ftz=true`, which flushes subnormal numbers to zero.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from . import driver, system
from .base import DeviceError
from .cache import cached

_CUPY_CACHE_VARIABLE = "CUPY_CACHE_DIR"


@cache
def version() -> tuple[int, int]:
    """Return NVRTC's version, or raise a `DeviceError` with the command that installs it."""
    try:
        with _existing_cupy_cache():
            from . import cuda
    except ImportError as error:
        raise _not_installed(f"CuPy cannot be imported ({error})") from error
    try:
        return cuda.nvrtc_version()
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise _not_installed(f"CuPy cannot load NVRTC ({cause})") from error


class NotInstalledError(DeviceError):
    """CuPy or NVRTC is missing. `problem` says so without the advice that the message adds."""

    problem = ""


def _not_installed(problem: str) -> NotInstalledError:
    error = NotInstalledError(f"{problem}. Run: pip install 'cupy-{driver.probe().extra}x[ctk]'")
    error.problem = problem
    return error


@contextmanager
def _existing_cupy_cache() -> Iterator[None]:
    """Let CuPy be imported on a read-only disk, where it would fail to create its cache's folder.

    It is then pointed at a folder that exists. Its compiles fail there, and ours take their place.
    """
    configured = os.environ.get(_CUPY_CACHE_VARIABLE)
    try:
        if "cupy" not in sys.modules and find_spec("cupy"):
            folder = Path(configured or "~/.cupy/kernel_cache").expanduser()
            folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # The latter is for a user with no home folder.
        os.environ[_CUPY_CACHE_VARIABLE] = str(system.UNWRITABLE_FOLDER)
    try:
        yield
    finally:
        if configured is None:
            os.environ.pop(_CUPY_CACHE_VARIABLE, None)
        else:
            os.environ[_CUPY_CACHE_VARIABLE] = configured


def available() -> bool:
    """Return whether CuPy and NVRTC load."""
    try:
        return bool(version())
    except DeviceError:
        return False


def architectures() -> list[str]:
    """Return what this NVRTC compiles for, such as "sm_75", oldest first."""
    version()
    from . import cuda

    return [f"sm_{number}" for number in sorted(cuda.nvrtc_architectures())]


def compile(source: str, options: Sequence[str], arch: str) -> bytes:
    """Return a cubin for "sm_90", or PTX for "compute_90" and wherever CuPy is told to use PTX."""
    if os.environ.get("CUPY_COMPILE_WITH_PTX") == "1":
        arch = arch.replace("sm_", "compute_")
    flags = [*options, f"-arch={arch}"]
    if not any("-std=" in option for option in options):
        flags.append("--std=c++17")
    key = version(), source, flags
    from . import cuda

    build = partial(cuda.run_nvrtc, source, flags, ptx=arch.startswith("compute_"))
    return cached(key, build, f"{len(source):,} characters of CUDA for {arch}")


def compile_for(source: str, options: Sequence[str], arch: str) -> bytes:
    """Return code that a GPU can load. One newer than NVRTC gets PTX, which its driver finishes."""
    supported = architectures()
    if arch in supported:
        return compile(source, options, arch)
    older = [name for name in supported if _capability(name) < _capability(arch)]
    if not older:
        raise DeviceError(f"this GPU is {arch}, but the installed NVRTC starts at {supported[0]}")
    return compile(source, options, f"compute_{_capability(older[-1])}")


def _capability(arch: str) -> int:
    """Return the compute capability in NVIDIA's name of an architecture: 90 for "sm_90"."""
    return int(arch.removeprefix("sm_"))
