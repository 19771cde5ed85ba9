"""Takes a case, and gives the time that its GPU call spends on the host. It needs no GPU."""

import time
import timeit
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ortgpu_helpers.device.base import Kernel
from ortgpu_helpers.device.emulator import Emulator
from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.moves.plan.tuning import DEFAULT

from .cases import UNUSED_DST, UNUSED_POOL, Case

_PLANNING_ROUNDS, _CALL_ROUNDS = 3, 9  # The fastest round counts.
_INPUTS_PER_ROUND = 200  # Calls with few inputs are repeated, to be long enough to time.


class _IdleKernel:
    """A kernel that is never launched."""

    handle = 0

    def launch(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing. A real kernel would call CuPy here."""

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return 0


@cache
class _IdleGpu(Emulator):
    """A GPU that compiles and launches nothing."""

    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        return _IdleKernel()


def measure(case: Case) -> dict[str, Any]:
    """Return the case's kernel, and its shortest times for a new plan and for a repeated call."""
    planning = []
    for _ in range(_PLANNING_ROUNDS):
        tuning = replace(DEFAULT)  # A new Tuning object misses the plan cache.
        start = time.perf_counter()
        steps, _ = case.steps(UNUSED_POOL, UNUSED_DST, tuning)
        planning.append(time.perf_counter() - start)
    arguments, strides = case.arguments(UNUSED_POOL, UNUSED_DST)
    call = partial(getattr(dispatch, case.op), _IdleGpu(), *arguments, *strides.values(), 0)
    call()
    number = max(1, _INPUTS_PER_ROUND // len(case.inputs))
    return {
        "kernel": steps[0].family,
        "launches": len(steps),
        "plan_us": 1e6 * min(planning),
        "call_us": 1e6 * min(timeit.repeat(call, number=number, repeat=_CALL_ROUNDS)) / number,
    }
