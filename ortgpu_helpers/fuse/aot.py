"""Machine code made ahead of time: for which GPUs, and which of it a GPU can run."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from .. import device
from ..device import nvrtc
from ..device.base import Gpu, source_key
from . import preview
from .context.stored import Binaries, Context
from .cuda.cards import limits_of as limits_of
from .cuda.variants import CudaBackend

# A cubin also runs on later GPUs of its major version, so these cover Turing to Blackwell.
COMMON_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")

_Text = tuple[str, tuple[str, ...]]  # a source with its options


def architectures(asked: Sequence[str] | str | None) -> list[str]:
    """Those asked for, checked; else that of the GPU present; else the common set."""
    if asked is None:
        known = nvrtc.architectures()
        here = device.get("auto")
        if isinstance(here, Gpu) and here.limits.arch in known:
            return [here.limits.arch]
        return [arch for arch in COMMON_ARCHITECTURES if arch in known]
    names = list(dict.fromkeys([asked] if isinstance(asked, str) else asked))
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"sm_[0-9]{2,3}", name):
            raise ValueError(f"an architecture is written like 'sm_90', not {name!r}")
        if name not in nvrtc.architectures():
            known_text = ", ".join(nvrtc.architectures())
            raise ValueError(f"the installed NVRTC cannot compile for {name}, only {known_text}")
    return names


def build(sources: Iterable[_Text], arch: str) -> dict[str, bytes]:
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL.
        codes = pool.map(lambda source: nvrtc.compile(source[0], source[1], arch), distinct)
        return {source_key(*source): code for source, code in zip(distinct, codes, strict=True)}


def with_binaries(context: Context, archs: Sequence[str]) -> Context:
    """The same loop, with the code of every kernel that its runs are expected to use."""

    def sources(arch: str) -> list[_Text]:
        return [
            (k.text, k.options) for k in preview.kernels(context.loop, CudaBackend(limits_of(arch)))
        ]

    return replace(context, binaries={arch: build(sources(arch), arch) for arch in archs})


def matching(binaries: Binaries, arch: str) -> dict[str, bytes]:
    """The code that runs on `arch`: of its major version and no later, the nearest first."""
    found: dict[str, bytes] = {}
    if arch.startswith("sm_"):
        major, minor = divmod(int(arch[3:]), 10)
        for older in range(minor + 1):
            found.update(binaries.get(f"sm_{major}{older}", {}))
    return found
