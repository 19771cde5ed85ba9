"""Builds the scheduler and each kernel with the host's C++ compiler, and loads them."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from ..base import DeviceError
from ..cache import cached

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-exceptions"]
_KERNEL = [
    *("-O1", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off", "-fwrapv"),
    # The scheduler answers the alignment check, so the sanitizer's library is left out.
    *("-fsanitize=alignment", "-nodefaultlibs", "-lm", "-lc", "-lgcc"),
]
# The two declarations that no macro can translate.
_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__align__\(\w+\)\s*)?__shared__\s+(?:__align__\(\w+\)\s*)?([\w\s:<>]+?)\s(\w+)\[\]"
)
_GRID_CONSTANT = re.compile(
    r"(?:const\s+__grid_constant__|__grid_constant__\s+const)\s+([\w:]+(?:<[^()]*?>)?)\s+(\w+)"
)


@cache
def _text(name: str) -> str:
    text = files(__package__).joinpath(name).read_text(encoding="utf-8")
    if '#include "abi.h"' in text:
        return text.replace('#include "abi.h"', _text("abi.h"))
    return text


def _library(source: str, flags: Sequence[str], mode: int) -> ctypes.CDLL:
    compiler = os.environ.get("CXX", "c++")
    with tempfile.TemporaryDirectory(prefix="ortgpu-emulator-") as folder:
        path = Path(folder, "kernel.so")

        def build() -> bytes:
            command = [compiler, "-x", "c++", "-", "-o", str(path), *_COMMON, *flags]
            try:
                done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
            except OSError as error:
                raise DeviceError(
                    f"the emulator needs a C++ compiler, but {compiler!r} does not run "
                    f"({error.strerror}). Install g++, or set CXX."
                ) from error
            if done.returncode:
                raise DeviceError(f"the emulator could not compile a kernel:\n{done.stderr[:4000]}")
            return path.read_bytes()

        key = compiler, platform.machine(), platform.libc_ver(), source, _COMMON, flags
        path.write_bytes(cached(key, build))
        return ctypes.CDLL(str(path), mode)


@cache
def scheduler() -> ctypes.CDLL:
    library = _library(_text("scheduler.cpp"), ["-O2"], ctypes.RTLD_GLOBAL)
    library.emu_launch.restype = ctypes.c_char_p
    return library


def kernel(source: str, options: Sequence[str], entry: str) -> ctypes.CDLL:
    scheduler()
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emu_state.dynamic_shared", source)
    source = _GRID_CONSTANT.sub(r"const \1& \2", source)
    whole = f'{_text("prelude.h")}\n#line 1 "kernel.cu"\n{source}\nEMU_ENTRY({entry})\n'
    defines = [option for option in options if option.startswith("-D")]
    return _library(whole, [*defines, *_KERNEL], ctypes.RTLD_LOCAL)
