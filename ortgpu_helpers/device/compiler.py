"""The machine's C++ compiler, which builds the CPU's fused loops and the emulator's kernels."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .base import DeviceError
from .cache import cached

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-exceptions", "-fno-strict-aliasing"]
HOW_TO_GET = "Install g++ or clang (apt install g++, or conda install gxx), or set CXX"


def command() -> str:
    return os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")


def absence() -> str:
    """Why nothing can be built, or nothing."""
    return (
        "" if shutil.which(command()) else f"there is no C++ compiler {command()!r}. {HOW_TO_GET}"
    )


def library(source: str, flags: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Built once, through the disk cache, and loaded."""
    compiler = command()
    with tempfile.TemporaryDirectory(prefix="ortgpu-") as folder:
        path = Path(folder, "kernel.so")

        def build() -> bytes:
            if missing := absence():
                raise DeviceError(missing)
            words = [compiler, "-x", "c++", "-", "-o", str(path), *_COMMON, *flags]
            done = subprocess.run(words, input=source, capture_output=True, encoding="utf-8")
            if done.returncode:
                raise DeviceError(f"{compiler!r} could not compile a kernel:\n{done.stderr[:4000]}")
            return path.read_bytes()

        key = compiler, platform.machine(), platform.libc_ver(), source, _COMMON, flags
        path.write_bytes(cached(key, build))
        try:
            return ctypes.CDLL(str(path), mode)
        except OSError as error:
            raise DeviceError(f"a kernel cannot be loaded ({error}). Set TMPDIR") from None
