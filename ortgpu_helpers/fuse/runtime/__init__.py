"""Runs a stored loop: it plans for each new set of input shapes, and the shim replays that."""

import threading
from collections.abc import Callable, Set
from ctypes import addressof, c_size_t, c_uint64
from dataclasses import replace
from typing import NamedTuple

from ...device.base import Device, DeviceError
from ...device.plans import MOST, PlanCache
from .. import loop
from ..backend import Backend, Candidate, Lowered, Slower, choose
from ..ir.program import NotFusable
from ..ir.shapes import Shapes, Values
from .driver import drive
from .executor import Executor
from .job import Job, Pace, first_pace
from .loaded import Loaded
from .plan import REFUSED, Area, LaunchPlan

__all__ = ["Executor", "FusedLoop", "NotFusable"]

Key = tuple[int, ...]  # each input's rank, and then its sizes


class Planned(NamedTuple):
    key: Key
    job: Job
    first: LaunchPlan


def shapes_in(key: Key) -> Shapes:
    shapes, at = [], 0
    while at < len(key):
        shapes.append(key[at + 1 : (at := at + 1 + key[at])])
    return shapes


class FusedLoop:
    """One fused node. With `force`, it runs even where going step by step should be faster.

    `constants` numbers the inputs that are the same in every run. A reason stands for `backend`
    where there is none. Unless it `has_alternative`, it runs as with `force`. `seed` is that of the
    first run's random draws.
    """

    def __init__(
        self,
        data: bytes,
        device: Device,
        backend: Backend | str,
        force: bool = False,
        constants: Set[int] = frozenset(),
        *,
        has_alternative: Callable[[], bool] = lambda: True,
        seed: int = 0,
    ) -> None:
        self._has_alternative = has_alternative
        self._next_seed = c_uint64(seed)
        self.plans = PlanCache[Planned | NotFusable]()
        self._stored, self._device, self._backend = loop.parse(data), device, backend
        self._force, self._constants = force, frozenset(constants)
        self._loaded: dict[Candidate, Loaded | str] = {}
        self._verdicts: dict[object, tuple[Loaded, Pace] | NotFusable] = {}
        self._refusal = backend if isinstance(backend, str) else None
        self._lock = threading.Lock()

    @property
    def scope(self) -> str | None:
        """That of the last run, if it was fused."""
        latest = self.plans.latest
        return latest.job.loaded.candidate.scope if isinstance(latest, Planned) else None

    @property
    def refusal(self) -> str | None:
        """Why the last run was not fused."""
        latest = self.plans.latest
        if latest is None:
            return self._refusal
        return None if isinstance(latest, Planned) else str(latest)

    @property
    def refused_at_once(self) -> bool:
        """Whether the last run's shapes were enough to refuse it."""
        return isinstance(self.plans.latest, NotFusable)

    def plan(self, key: Key) -> None:
        """Give the shim a plan for these shapes, or a refusal."""
        with self._lock:
            try:
                if key not in self.plans:
                    self._offer(key, self._job(shapes_in(key)))
            except NotFusable as reason:
                self._refuse(key, reason)

    def _job(self, shapes: Shapes) -> Job:
        if isinstance(self._backend, str):
            raise NotFusable(self._backend)
        lowered, sizes = self._stored.for_shapes(shapes)
        # A refusal quotes figures, so it serves only the same widths.
        fit, unfit = (
            (lowered, x, *lowered.rounded(sizes, widths=x).values()) for x in (True, False)
        )
        if (verdict := self._verdicts.get(fit, self._verdicts.get(unfit))) is None:
            if len(self._verdicts) >= MOST:
                self._verdicts.clear()
            verdict = self._judge(self._backend, lowered, sizes)
            self._verdicts[unfit if isinstance(verdict, NotFusable) else fit] = verdict
        if isinstance(verdict, NotFusable):
            raise type(verdict)(*verdict.args)
        return Job(verdict[0], sizes, verdict[1], self._next_seed)

    def _choose(self, backend: Backend, lowered: Lowered, sizes: Values) -> Candidate:
        try:
            return choose(backend, lowered, sizes, self._constants, force=self._force)
        except Slower:
            if self._has_alternative():
                raise
            return choose(backend, lowered, sizes, self._constants, force=True)

    def _judge(
        self, backend: Backend, lowered: Lowered, sizes: Values
    ) -> tuple[Loaded, Pace] | NotFusable:
        try:
            chosen = self._choose(backend, lowered, sizes)
            if chosen not in self._loaded:
                try:
                    self._loaded[chosen] = Loaded(self._device, backend, lowered, chosen)
                except DeviceError as error:
                    self._loaded[chosen] = str(error)
            if isinstance(loaded := self._loaded[chosen], str):
                raise NotFusable(loaded)
            return loaded, first_pace(loaded, sizes)
        except NotFusable as reason:
            return type(reason)(*reason.args)

    def _offer(self, key: Key, job: Job) -> None:
        try:
            self.plans.add(key, job.first_plan.words(), Planned(key, job, job.first_plan))
        except OverflowError:
            raise NotFusable("its sizes do not fit in 64 bits") from None

    def _refuse(self, key: Key, reason: NotFusable) -> None:
        self.plans.add(key, REFUSED, type(reason)(*reason.args))

    def take_over(self, run: Executor, should_stop: Callable[[], bool]) -> None:
        """Finish a run that the shim could not, or say what is wrong with it.

        `NotFusable` is raised before any output is allocated, and `InterruptedError` once
        `should_stop` says so.
        """
        planned = self.plans.note(run.entry)
        if isinstance(planned, NotFusable):
            raise type(planned)(*planned.args)
        key, job, first = planned
        if not run.spans:
            run.begin()
            self._pack(job, run)
        try:
            if drive(job, first, run, should_stop):
                with self._lock:
                    self._offer(key, job)
        except NotFusable as reason:
            if job.loaded.fit_follows_from_shapes:
                with self._lock:
                    self._refuse(key, reason)
            self._refusal = str(reason)
            self.plans.forget_latest()
            raise

    def _pack(self, job: Job, run: Executor) -> None:
        loaded = job.loaded
        with self._lock:
            if loaded.packers and not loaded.packed_address:
                plan = job.packing()
                memory = self._device.allocate(loaded.packed_areas.sizes.get(Area.PACKED, 1), 0)
                address = c_size_t(memory.ptr)
                run.span(replace(plan, packed=addressof(address)))
                run.spans = run.nanoseconds = 0
                loaded.packed, loaded.packed_address.value = memory, memory.ptr
