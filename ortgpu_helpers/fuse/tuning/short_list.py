"""Lowers a loop for some shapes, and compiles the candidates that the estimates favour."""

from dataclasses import dataclass

from ...device.base import Compile, source_key
from .. import loop
from ..backend import Backend, offers
from ..ir.program import NotFusable
from ..ir.shapes import Shapes
from ..kernel import ENTRY
from ..outline import Executable
from .verdicts import Built, ShortList

_MAX_CANDIDATES = 3
_MAX_ESTIMATE_RATIO = 3.0
"""The estimates are taken to be right within this factor, so what they put further back is left."""


@dataclass(frozen=True)
class Order:
    """What is to be built. It can be pickled."""

    data: bytes
    """The stored loop."""
    shapes: Shapes
    constants: frozenset[int]
    backend: Backend
    compile: Compile


def build_short_list(order: Order, max_candidates: int = _MAX_CANDIDATES) -> ShortList:
    """Compile the candidates that could be the fastest. Raises `DeviceError` if one fails."""
    try:
        lowered, sizes = loop.parse(order.data).for_shapes(order.shapes)
    except (NotFusable, ValueError, IndexError) as refusal:  # ORT explains shapes that are invalid.
        return ShortList(None, refusal=str(refusal))
    backend, signature = order.backend, lowered.signature
    ranked = offers(backend, lowered, sizes, order.constants)
    best = ranked[0]
    if best.candidate is None:
        reasons = dict.fromkeys(offer.refusal for offer in ranked)
        return ShortList(signature, refusal="; ".join(reasons))
    plain_seconds, why_slower = backend.step_by_step(lowered, lowered.for_estimates(sizes))
    max_seconds = _MAX_ESTIMATE_RATIO * min(best.seconds, plain_seconds)
    if best.seconds > max_seconds:
        return ShortList(signature, refusal=why_slower)

    candidates: dict[tuple[str, ...], Built] = {}
    for offer in ranked[:max_candidates]:
        if offer.candidate is None or offer.seconds > max_seconds:
            break
        executable = Executable.of(offer.candidate, lowered, backend.alignment)
        binaries = {
            source_key(kernel.text, kernel.options): order.compile(
                kernel.text, kernel.options, ENTRY
            )
            for kernel in executable.kernels
        }
        speed = offer.seconds / executable.outline.step_operations(sizes)
        # Two schedules can come to the same code.
        candidates.setdefault(tuple(binaries), Built(executable, binaries, speed))
    return ShortList(signature, tuple(candidates.values()))
