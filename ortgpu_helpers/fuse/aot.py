"""Compiles kernels ahead of time, for compiled models to store. This needs NVRTC, but no GPU.

`architectures` settles which GPUs to compile for. `with_binaries` takes a stored loop, and gives it
back with machine code for those GPUs. When the model is loaded, `matching` picks the code that the
GPU at hand can run.
"""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from .. import device
from ..device import nvrtc
from ..device.base import Gpu, source_key
from . import preview
from .context.stored import Binaries, Context
from .cuda.backend import CudaBackend
from .cuda.cards import limits_of as limits_of

# A cubin also runs on later GPUs of its major version, so these cover Turing to Blackwell.
COMMON_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")

_ARCHITECTURE = re.compile(r"sm_(?P<major>[0-9]{1,2})(?P<minor>[0-9])")

_Source = tuple[str, tuple[str, ...]]
"""A kernel's text, and the options to compile it with."""


def architectures(asked: Sequence[str] | str | None) -> list[str]:
    """Return the architectures to compile for. Raise `ValueError` if one in `asked` is invalid.

    By default that is the architecture of this machine's GPU or, without one, the common set.
    """
    if asked is None:
        supported = nvrtc.architectures()
        local = device.get("auto")
        if isinstance(local, Gpu) and local.limits.arch in supported:
            return [local.limits.arch]
        return [arch for arch in COMMON_ARCHITECTURES if arch in supported]
    names = list(dict.fromkeys([asked] if isinstance(asked, str) else asked))
    for name in names:
        if not isinstance(name, str) or not _ARCHITECTURE.fullmatch(name):
            raise ValueError(f"an architecture is written like 'sm_90', not {name!r}")
        if name not in nvrtc.architectures():
            listed = ", ".join(nvrtc.architectures())
            raise ValueError(f"the installed NVRTC cannot compile for {name}, only {listed}")
    return names


def build(sources: Iterable[_Source], arch: str) -> dict[str, bytes]:
    """Compile each distinct source for `arch`, and return the machine code by `source_key`."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL.
        codes = pool.map(lambda source: nvrtc.compile(source[0], source[1], arch), distinct)
        return {source_key(*source): code for source, code in zip(distinct, codes, strict=True)}


def with_binaries(context: Context, archs: Sequence[str]) -> Context:
    """Return the same loop, with the code of every kernel that its runs are expected to use."""
    binaries = {}
    for arch in archs:
        kernels = preview.kernels(context.loop, CudaBackend(limits_of(arch)))
        binaries[arch] = build([(kernel.text, kernel.options) for kernel in kernels], arch)
    return replace(context, binaries=binaries)


def matching(binaries: Binaries, arch: str) -> dict[str, bytes]:
    """Return the stored code that runs on `arch`, by `source_key`.

    A GPU runs code of its own major version and of no later minor one. The latest of those wins.
    """
    version = _ARCHITECTURE.fullmatch(arch)
    if version is None:
        return {}
    usable: dict[str, bytes] = {}
    for minor in range(int(version["minor"]) + 1):
        usable.update(binaries.get(f"sm_{version['major']}{minor}", {}))
    return usable
