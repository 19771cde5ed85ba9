"""The kernels that a loop's runs are expected to use, and their launches, found with no device."""

from collections.abc import Iterator, Set
from contextlib import suppress
from ctypes import c_uint64
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from .. import symbolic as sym
from ..device.base import Limits
from . import loop
from .backend import Backend, Candidate, Lowered, choose
from .cuda.cards import resident_blocks
from .ir.program import NotFusable
from .ir.shapes import Values
from .kernel import KernelSource
from .runtime.job import Job, first_pace
from .runtime.loaded import LoadedCandidate

_MOST_VARIED = 4  # sizes


def _samples(lowered: Lowered) -> Iterator[Values]:
    """Runs in which all sizes are alike, and then ones in which one size is unlike the rest."""
    yield from (alike := lowered.samples())
    lengths = {symbol.name for symbol in sym.symbols(lowered.program.loop.counter.extent)}
    for name in [name for name in lowered.signature.symbols if name not in lengths][:_MOST_VARIED]:
        yield {**alike[-1], name: 1 << 20}
        for sizes in alike:
            yield from ({**alike[-1], name: sizes[name]}, {**sizes, name: 1})


def candidates(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[Candidate]:
    """For the declared shapes, the one for large batches first.

    There are none if a rank is undeclared, or if only a run can tell whether the loop fits.
    """
    lowered = loop.parse(data).declared
    if not isinstance(lowered, Lowered):
        return []
    found = []
    for sizes in {tuple(sizes.values()): sizes for sizes in _samples(lowered)}.values():
        with suppress(NotFusable):
            found.append(choose(backend, lowered, sizes, constants, force=True))
    return list(dict.fromkeys(found))


def kernels(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[KernelSource]:
    """Each candidate's last kernel, which runs the steps, comes before its others."""
    every = (k for found in candidates(data, backend, constants) for k in reversed(found.kernels))
    return list({kernel.text: kernel for kernel in every}.values())


class LaunchShape(NamedTuple):
    scope: str
    blocks: int
    threads: int


def launches(
    backend: Backend, limits: Limits, lowered: Lowered, chosen: Candidate, sizes: Values
) -> list[LaunchShape]:
    """Those of a run's first span, on a GPU. Its driver may find room for fewer blocks at once."""

    def load(text: str, *_: object) -> SimpleNamespace:
        number = [kernel.text for kernel in chosen.kernels].index(text)
        return SimpleNamespace(handle=number, resident_blocks=partial(resident_blocks, limits))

    absent: Any = SimpleNamespace(load=load, is_emulated=False)
    loaded = LoadedCandidate(absent, lowered, chosen, chosen.kernels, backend.alignment)
    planned = Job(loaded, sizes, first_pace(loaded, sizes), c_uint64()).first_plan.launches
    return [LaunchShape(chosen.kernels[x.kernel].scope, x.blocks, x.threads) for x in planned]
