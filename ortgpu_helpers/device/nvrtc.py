"""CUDA source to machine code, with no need for a GPU.

It serves compiled models, and fused loops: CuPy's own compile path forces `-ftz=true`, which loses
subnormals.
"""

import os
from collections.abc import Sequence
from functools import cache

from . import driver
from .base import DeviceError
from .cache import cached


@cache
def version() -> tuple[int, int]:
    """NVRTC's version, or an error with the command that installs it."""
    mend = f"pip install 'cupy-{driver.probe().extra}x[ctk]'"
    try:
        from . import cuda
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported ({error}). Run: {mend}") from error
    try:
        return cuda.nvrtc_version()
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise DeviceError(f"CuPy cannot load NVRTC ({cause}). Run: {mend}") from error


def available() -> bool:
    try:
        return bool(version())
    except DeviceError:
        return False


def architectures() -> list[str]:
    """What this NVRTC compiles for, oldest first."""
    version()
    from . import cuda

    return [f"sm_{number}" for number in sorted(cuda.nvrtc_architectures())]


def compile(source: str, options: Sequence[str], arch: str) -> bytes:
    """A cubin for "sm_90", or PTX for "compute_90" and wherever CuPy is told to use PTX."""
    if os.environ.get("CUPY_COMPILE_WITH_PTX") == "1":
        arch = arch.replace("sm_", "compute_")
    flags = [*options, f"-arch={arch}"]
    if not any("-std=" in option for option in options):
        flags.append("--std=c++17")
    key = version(), source, flags
    from . import cuda

    return cached(key, lambda: cuda.run_nvrtc(source, flags, ptx=arch.startswith("compute_")))


def compile_for(source: str, options: Sequence[str], arch: str) -> bytes:
    """Code that a GPU can load. One newer than NVRTC gets PTX, which its driver finishes."""
    known = architectures()
    if arch in known:
        return compile(source, options, arch)
    older = [name for name in known if int(name[3:]) < int(arch[3:])]
    if not older:
        raise DeviceError(f"this GPU is {arch}, but the installed NVRTC starts at {known[0]}")
    return compile(source, options, older[-1].replace("sm_", "compute_"))
