"""Builds the scheduler and each kernel with the host's C++ compiler, and loads them."""

import ctypes
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from .. import compiler

_KERNEL = [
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
    text = files(__package__).joinpath(name).read_text(encoding="utf-8")
    if '#include "abi.h"' in text:
        return text.replace('#include "abi.h"', _text("abi.h"))
    return text


@cache
def scheduler() -> ctypes.CDLL:
    """With the device round it."""
    source = _text("scheduler.cpp") + _text("device.cpp")
    return compiler.library(source, ["-O2", "-pthread"], ctypes.RTLD_GLOBAL)


def kernel(source: str, options: Sequence[str], entry: str) -> ctypes.CDLL:
    scheduler()
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emu_state.dynamic_shared", source)
    source = _GRID_CONSTANT.sub(r"const \1& \2", source)
    whole = f'{_text("prelude.h")}\n#line 1 "kernel.cu"\n{source}\nEMU_ENTRY({entry})\n'
    defines = [option for option in options if option.startswith("-D")]
    return compiler.library(whole, [*defines, *_KERNEL], ctypes.RTLD_LOCAL)
