"""Finds the vector instructions of this machine, and the compiler flags that turn them on."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_WIDTH_VARIABLE = "ORTGPU_HELPERS_VECTOR_BITS"

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
# Each has a name, the bytes of a vector, and the features that /proc/cpuinfo must list.
_INSTRUCTION_SETS = (("AVX-512", 64, _AVX512), ("AVX2", 32, _AVX2), ("128-bit", 16, ()))


@dataclass(frozen=True)
class Processor:
    """An instruction set for which code can be generated."""

    name: str
    vector_bytes: int
    flags: tuple[str, ...] = ()
    """The compiler's flags for it. They are part of each kernel's key in the cache."""


@cache
def available() -> list[Processor]:
    """Return what this machine can run, the widest first. The last is plain SSE2 or NEON."""
    features = set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())
    return [
        Processor(name, vector_bytes, tuple(f"-m{feature}" for feature in needed))
        for name, vector_bytes, needed in _INSTRUCTION_SETS
        if features.issuperset(needed)
    ]


def best() -> Processor:
    """Return the widest instruction set, within `ORTGPU_HELPERS_VECTOR_BITS` if that is set."""
    cap = os.environ.get(_WIDTH_VARIABLE)
    if not cap:
        return available()[0]
    if not cap.strip().isdecimal():
        raise ValueError(f"{_WIDTH_VARIABLE} must be a number of bits, such as 256, not {cap!r}")
    allowed = (x for x in available() if 8 * x.vector_bytes <= int(cap))
    return next(allowed, available()[-1])
