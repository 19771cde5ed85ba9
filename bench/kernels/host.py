"""What a call costs the host before CUDA is reached. It needs no GPU."""

import time
import timeit
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ortgpu_helpers.device.base import Kernel
from ortgpu_helpers.device.emulator import Emulator
from ortgpu_helpers.moves import dispatch
from ortgpu_helpers.moves.plan.tuning import DEFAULT

from .cases import Case

_POOL, _OUT = 1 << 44, 1 << 45  # never touched


class _IdleKernel:
    handle = 0

    def launch(self, *arguments: Any, **keywords: Any) -> None:
        """Where CuPy would be called."""

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return 0


@cache
class _IdleGpu(Emulator):
    def _load(
        self, source: str, options: tuple[str, ...], entry: str, binary: bytes | None
    ) -> Kernel:
        return _IdleKernel()


def measure(case: Case) -> dict[str, Any]:
    """The least microseconds for a new plan, and for a repeated call that launches nothing."""
    planning = []
    for _ in range(3):
        tuning, start = replace(DEFAULT), time.perf_counter()  # A new table misses the cache.
        steps, _ = case.steps(_POOL, _OUT, tuning)
        planning.append(time.perf_counter() - start)
    arguments, strides = case.arguments(_POOL, _OUT)
    call = partial(getattr(dispatch, case.op), _IdleGpu(), *arguments, *strides.values(), 0)
    call()
    number = max(1, 200 // len(case.inputs))
    return {
        "kernel": steps[0].variant.entry.partition("_")[0],
        "launches": len(steps),
        "plan_us": 1e6 * min(planning),
        "call_us": 1e6 * min(timeit.repeat(call, number=number, repeat=9)) / number,
    }
