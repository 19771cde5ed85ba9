"""Takes CUDA source, and gives it as a loaded library that the emulator's scheduler can run."""

import ctypes
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from .. import compiler

_KERNEL_FLAGS = [
    *("-O1", "-fvisibility=hidden", "-ffp-contract=off", "-fwrapv"),
    # The scheduler answers the alignment check, so the sanitizer's library is left out.
    *("-fsanitize=alignment", *compiler.LIBRARIES),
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
    """Return one of this folder's sources, with abi.h pasted in, as it is built from a pipe."""
    text = files(__package__).joinpath(name).read_text(encoding="utf-8")
    if '#include "abi.h"' in text:
        return text.replace('#include "abi.h"', _text("abi.h"))
    return text


@cache
def scheduler() -> ctypes.CDLL:
    """Return the library of the scheduler and the device. Kernels link to its symbols."""
    source = _text("scheduler.cpp") + _text("device.cpp")
    return compiler.library(source, ["-O2", "-pthread"], ctypes.RTLD_GLOBAL)


def kernel(source: str, options: Sequence[str], entry: str) -> bytes:
    """Build one kernel's library. Of NVRTC's options, only the definitions apply."""
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emu_state.dynamic_shared", source)
    source = _GRID_CONSTANT.sub(r"const \1& \2", source)
    program = f'{_text("prelude.h")}\n#line 1 "kernel.cu"\n{source}\nEMU_ENTRY({entry})\n'
    defines = [option for option in options if option.startswith("-D")]
    return compiler.binary(program, [*defines, *_KERNEL_FLAGS])
