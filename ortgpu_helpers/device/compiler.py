"""The machine's C++ compiler, which builds the CPU's fused loops and the emulator's kernels."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from . import counters
from .base import DeviceError
from .cache import cached

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-exceptions", "-fno-strict-aliasing"]
LIBRARIES = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # not C++'s own, which takes long to link
HOW_TO_GET = "Install g++ or clang (apt install g++, or conda install gxx), or set CXX"


def command() -> str:
    return os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")


def absence() -> str:
    """Why nothing can be built, or nothing."""
    return _problem(command(), os.environ.get("PATH"))


@cache
def _problem(compiler: str, _path: str | None) -> str:
    """The cache knows a compiler that has worked, so only the first process starts it to ask."""
    if not shutil.which(compiler):
        return f"there is no C++ compiler {compiler!r}. {HOW_TO_GET}"
    try:
        with counters.counting():
            _built(compiler, "template <int N> int f() { if constexpr (N) return 1; }", LIBRARIES)
    except DeviceError:
        return f"the C++ compiler {compiler!r} cannot build a library. {HOW_TO_GET}"
    return ""


def _built(compiler: str, source: str, flags: Sequence[str]) -> bytes:
    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="ortgpu-") as folder:
            path = Path(folder, "kernel.so")
            words = [compiler, "-x", "c++", "-", "-o", str(path), *_COMMON, *flags]
            try:
                subprocess.run(
                    words, input=source, capture_output=True, encoding="utf-8", check=True
                )
                return path.read_bytes()
            except subprocess.CalledProcessError as error:
                raise DeviceError(
                    f"{compiler!r} could not compile a kernel:\n{error.stderr[:4000]}"
                ) from None
            except OSError as error:
                raise DeviceError(
                    f"{compiler!r} does not run ({error.strerror}). {HOW_TO_GET}"
                ) from None

    return cached(
        (compiler, platform.machine(), platform.libc_ver(), source, _COMMON, flags), build
    )


def library(source: str, flags: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Built once, through the disk cache, and loaded."""
    with tempfile.TemporaryDirectory(prefix="ortgpu-") as folder:
        (path := Path(folder, "kernel.so")).write_bytes(_built(command(), source, flags))
        try:
            return ctypes.CDLL(str(path), mode)
        except OSError as error:
            raise DeviceError(f"a kernel cannot be loaded ({error}). Set TMPDIR") from None
