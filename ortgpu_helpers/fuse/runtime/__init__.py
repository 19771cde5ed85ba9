"""Runs a stored loop: finds the kernels for the input shapes, and launches them."""

import threading
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import lru_cache

from ...device.base import Device
from .. import loop
from ..backend import Backend, Candidate, choose
from ..ir.program import NotFusable
from ..ir.shapes import Shapes
from .driver import drive
from .executor import DeviceArray, Executor, Host
from .job import Job, Loaded
from .plan import Area

__all__ = ["DeviceArray", "FusedLoop", "Host", "NotFusable"]


class FusedLoop:
    """One fused node. With `force`, it runs even where going step by step should be faster.

    `constants` numbers the inputs that are the same in every run.
    """

    def __init__(
        self,
        data: bytes,
        device: Device,
        backend: Backend,
        force: bool = False,
        constants: Set[int] = frozenset(),
    ) -> None:
        self.scope: str | None = None
        self._stored, self._device, self._backend = loop.parse(data), device, backend
        self._force, self._constants = force, constants
        self._loaded: dict[Candidate, Loaded] = {}
        self._lock = threading.Lock()
        self._job = lru_cache(256)(self._prepare)

    def run(self, inputs: Sequence[DeviceArray], host: Host) -> None:
        """Queues the loop on the host's stream, and waits only if it must learn how that went.

        `NotFusable` is raised before any output is allocated, and `InterruptedError` once the host
        says to stop.
        """
        job = self._job(tuple(tuple(tensor.shape) for tensor in inputs))
        if isinstance(job, NotFusable):
            raise type(job)(*job.args)
        loaded, addresses = job.loaded, [tensor.address for tensor in inputs]
        self.scope = loaded.candidate.scope
        if loaded.packed is None:
            self._pack(job, addresses, host)
        executor = Executor(self._device, job.first_plan, addresses, loaded.packed_address, host)
        drive(job, executor, host.should_stop)

    def _prepare(self, shapes: Shapes) -> Job | NotFusable:
        with self._lock:
            try:
                lowered, sizes = self._stored.for_shapes(shapes)
                chosen = choose(self._backend, lowered, sizes, self._constants, force=self._force)
                if chosen not in self._loaded:
                    self._loaded[chosen] = Loaded(self._device, self._backend, lowered, chosen)
                return Job(self._loaded[chosen], sizes)
            except NotFusable as reason:
                return type(reason)(*reason.args)

    def _pack(self, job: Job, inputs: Sequence[int], host: Host) -> None:
        with self._lock:
            loaded, launches = job.loaded, job.packing()
            if loaded.packed is not None or not launches:
                loaded.packed = loaded.packed or ()
                return
            memory = self._device.allocate(loaded.packed_areas.sizes[Area.PACKED], 0)
            plan = replace(job.first_plan, outputs=())
            Executor(self._device, plan, inputs, memory.ptr, host).launch(launches)
            self._device.synchronize(host.stream)
            loaded.packed_address, loaded.packed = memory.ptr, memory
