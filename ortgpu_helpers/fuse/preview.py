"""Predicts which kernels a stored loop's runs will use, and how they are launched, with no device.

Compiling ahead of time uses the kernels, and `explain` prints the launches.
"""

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
from .outline import Executable
from .runtime.job import Job, estimated_pace
from .runtime.loaded import LoadedCandidate

_MAX_VARIED_SIZES = 4  # Each adds about 20 samples, and every sample estimates all candidates.
_HUGE_SIZE = 1 << 20  # Elements. An axis this long fills any GPU by itself.


def _sample_sizes(lowered: Lowered) -> Iterator[Values]:
    """Yield the sizes of runs in which all are alike, and then of runs in which one stands out."""
    uniform = lowered.samples()
    yield from uniform
    smallest = uniform[-1]
    step_counts = {symbol.name for symbol in sym.symbols(lowered.program.loop.counter.extent)}
    widths = [name for name in lowered.signature.symbols if name not in step_counts]
    for name in widths[:_MAX_VARIED_SIZES]:
        yield {**smallest, name: _HUGE_SIZE}
        for sizes in uniform:
            yield {**smallest, name: sizes[name]}
            yield {**sizes, name: 1}


def candidates(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[Candidate]:
    """Return each candidate that wins for some sizes of the declared shapes.

    The one for large batches comes first. There are none if a rank is undeclared, or if only a run
    can tell whether the loop fuses. `constants` has the positions of the inputs that are weights.
    """
    lowered = loop.parse(data).declared
    if not isinstance(lowered, Lowered):
        return []
    distinct_samples = {tuple(sizes.values()): sizes for sizes in _sample_sizes(lowered)}
    winners = []
    for sizes in distinct_samples.values():
        with suppress(NotFusable):
            winners.append(choose(backend, lowered, sizes, constants, force=True))
    return list(dict.fromkeys(winners))


def kernels(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[KernelSource]:
    """Return the distinct kernels of all `candidates`.

    A candidate's last kernel, which runs the steps, is listed before its others.
    """
    by_text = {
        kernel.text: kernel
        for candidate in candidates(data, backend, constants)
        for kernel in reversed(candidate.kernels)
    }
    return list(by_text.values())


class LaunchShape(NamedTuple):
    scope: str
    blocks: int
    threads: int


def launches(
    backend: Backend, limits: Limits, lowered: Lowered, chosen: Candidate, sizes: Values
) -> list[LaunchShape]:
    """Return the launches that a run starts with, on a GPU that has these limits.

    The number of blocks that fit the GPU at once is estimated. A real driver may allow fewer.
    """

    def load(text: str, *_: object) -> SimpleNamespace:
        """Compile nothing, and give the kernel's position in the candidate as its handle."""
        position = [kernel.text for kernel in chosen.kernels].index(text)
        return SimpleNamespace(handle=position, resident_blocks=partial(resident_blocks, limits))

    stand_in_device: Any = SimpleNamespace(load=load, is_emulated=False)
    loaded = LoadedCandidate(stand_in_device, Executable.of(chosen, lowered, backend.alignment))
    plan = Job(loaded, sizes, estimated_pace(loaded, chosen, lowered, sizes), c_uint64()).first_plan
    return [
        LaunchShape(chosen.kernels[launch.kernel].scope, launch.blocks, launch.threads)
        for launch in plan.launches
    ]
