"""The kernels that a loop's runs are expected to use, found with no device."""

from collections.abc import Set

from . import loop
from .backend import Backend, Candidate, Lowered, choose
from .ir.program import NotFusable
from .kernel import KernelSource


def candidates(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[Candidate]:
    """For the declared shapes, the one for large batches first.

    There are none if a rank is undeclared, or if only a run can tell whether the loop fits.
    """
    lowered = loop.parse(data).declared
    if not isinstance(lowered, Lowered):
        return []
    found = []
    for sizes in lowered.samples():
        try:
            found.append(choose(backend, lowered, sizes, constants, force=True))
        except NotFusable:
            continue
    return list(dict.fromkeys(found))


def kernels(data: bytes, backend: Backend, constants: Set[int] = frozenset()) -> list[KernelSource]:
    """Each candidate's last kernel, which runs the steps, comes before its others."""
    every = (k for found in candidates(data, backend, constants) for k in reversed(found.kernels))
    return list({kernel.text: kernel for kernel in every}.values())
