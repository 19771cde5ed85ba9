"""What generated code needs to know of the processor."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Processor:
    name: str
    vector_bytes: int
    flags: tuple[str, ...] = ()
    """For the compiler. They are part of each kernel's key in the cache."""


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")


@cache
def available() -> list[Processor]:
    """What this machine can run, best first. The last is plain SSE2 or NEON."""
    features = set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())
    return [
        Processor(name, size, tuple(f"-m{feature}" for feature in needed))
        for name, size, needed in [
            ("AVX-512", 64, _AVX512),
            ("AVX2", 32, _AVX2),
            ("128-bit", 16, ()),
        ]
        if features.issuperset(needed)
    ]


def best() -> Processor:
    """`ORTGPU_HELPERS_VECTOR_BITS` caps the width, to compare with a smaller processor."""
    most = int(os.environ.get("ORTGPU_HELPERS_VECTOR_BITS", 512))
    return next((found for found in available() if 8 * found.vector_bytes <= most), available()[-1])
