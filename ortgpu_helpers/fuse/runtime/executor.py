"""Carries out launch plans: it takes their memory, turns places into addresses, and launches."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...device.base import Device, Memory
from ..kernel import STATUS
from .plan import SCRATCH, Area, LaunchPlan, Place, PlannedLaunch

_random = random.SystemRandom()


class DeviceArray(NamedTuple):
    """A contiguous array in device memory."""

    address: int
    shape: tuple[int, ...]


class Host(Protocol):
    """What a run needs of whoever asked for it."""

    @property
    def stream(self) -> int: ...

    def output(self, number: int, shape: tuple[int, ...]) -> int:
        """Allocate an output, and give its address."""

    def scratch(self, nbytes: int) -> Memory:
        """For work on `stream`."""

    def should_stop(self) -> bool: ...


class Executor:
    """One run. Outputs are written in place, unless ORT cannot yet be asked for them."""

    def __init__(
        self, device: Device, plan: LaunchPlan, inputs: Sequence[int], packed: int, host: Host
    ) -> None:
        self._device, self._host, self._stream = device, host, host.stream
        self.areas: dict[int, Memory] = {}
        self._addresses = [0] * len(Area) + [*inputs] + [0] * len(plan.outputs)
        self._addresses[Area.PACKED], self._addresses[Area.SEED] = packed, _random.getrandbits(56)
        self._destinations: dict[int, int] = {}
        self._first_output = len(Area) + len(inputs)
        for base, nbytes in enumerate(plan.input_bytes, len(Area)):
            given = self._addresses[base]
            if given % plan.alignment and nbytes:  # as the steps of a Scan round this node can be
                device.copy(self._take(base, nbytes), given, nbytes, self._stream)
        for k, output in enumerate(plan.outputs):
            if output.source is None:
                given = self._destinations[k] = host.output(k, output.shape)
                self._addresses[self._first_output + k] = given
                if given % plan.alignment:
                    self._take(self._first_output + k, math.prod(output.shape) * output.itemsize)

    def _take(self, base: int, nbytes: int) -> int:
        self.areas.pop(base, None)
        if nbytes:
            self.areas[base] = self._host.scratch(nbytes)
        self._addresses[base] = self.areas[base].ptr if nbytes else 0
        return self._addresses[base]

    def address(self, place: Place) -> int:
        return (self._addresses[place.base] + place.offset) % 2**64

    def launch(self, launches: Iterable[PlannedLaunch]) -> None:
        for kernel, blocks, threads, shared_bytes, cooperative, places in launches:
            arguments = [np.uint64(self.address(place)) for place in places]
            size = (blocks,), (threads,)
            self._device.launch(kernel, *size, arguments, shared_bytes, self._stream, cooperative)

    def span(self, plan: LaunchPlan) -> np.void:
        """Its status. The host waits only if it must read that, or if more spans may follow."""
        device, stream, status = self._device, self._stream, np.zeros(1, STATUS)
        for area in SCRATCH:
            if area is not Area.HELD or area not in self.areas:
                self._take(area, plan.scratch.get(area, 0))
        if plan.status:
            device.fill(self.address(plan.status), 0, STATUS.itemsize, stream)
        self.launch(plan.launches)
        if plan.status and plan.reports:
            device.download(status, self.address(plan.status), stream)
        elif not plan.complete:
            device.synchronize(stream)
        report: np.void = status[0]
        return report

    def resume(self) -> None:
        """Let the next span start from the state that the last one saved."""
        if Area.SAVED in self.areas:
            self.areas[Area.RESUMED] = self.areas.pop(Area.SAVED)
        self._addresses[Area.RESUMED] = self._addresses[Area.SAVED]

    def deliver(
        self,
        plan: LaunchPlan,
        shape_of: Callable[[int], tuple[int, ...]],
        earlier: dict[int, list[tuple[int, int]]],
    ) -> None:
        """`earlier` has, for some outputs, the address and size of each earlier span's piece."""
        for k, output in enumerate(plan.outputs):
            shape, source = shape_of(k), output.source or Place(self._first_output + k)
            to = self._host.output(k, shape) if output.source else self._destinations[k]
            left = math.prod(shape) * output.itemsize
            for address, nbytes in [*earlier.get(k, ()), (self.address(source), left)]:
                if (nbytes := min(nbytes, left)) and address != to:
                    self._device.copy(to, address, nbytes, self._stream)
                to, left = to + nbytes, left - nbytes
