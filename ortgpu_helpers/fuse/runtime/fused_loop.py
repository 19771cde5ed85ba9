"""One fused node of a session, which gives the shim a plan or a refusal for each set of shapes.

Planning has two halves. `choose` lowers the loop and compares estimates. `build` compiles the
chosen candidate, which can take seconds, and holds no lock that other shapes need meanwhile.
Between the two, `defer` can have runs take the plain loop until the kernel is ready.
"""

import logging
import threading
from collections.abc import Callable, Set
from ctypes import addressof, c_size_t, c_uint64
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...device.base import Device, DeviceError
from ...device.plans import MAX_PLANS, PlanCache
from .. import loop
from ..backend import Backend, Candidate, Lowered, Slower, choose
from ..ir.program import NotFusable
from ..ir.shapes import Shapes, Values
from .driver import drive
from .executor import Executor
from .job import Job, Pace, first_pace
from .loaded import LoadedCandidate
from .plan import REFUSED, Area, LaunchPlan

_log = logging.getLogger("ortgpu_helpers")

Key = tuple[int, ...]
"""The shapes of a run's inputs as the shim sends them: each one's rank, and then its sizes."""


def key_of(shapes: Shapes) -> Key:
    """Return the key under which the plan for these input shapes is kept."""
    return tuple(word for shape in shapes for word in (len(shape), *shape))


def _shapes_in(key: Key) -> Shapes:
    shapes, start = [], 0
    while start < len(key):
        end = start + 1 + key[start]
        shapes.append(key[start + 1 : end])
        start = end
    return shapes


def _without_traceback(refusal: NotFusable) -> NotFusable:
    """Copy a refusal. One that is kept and raised again would otherwise hold every run's frames."""
    return type(refusal)(*refusal.args)


@dataclass
class _Build:
    """The compilation of one candidate, which happens once however many threads ask for it."""

    candidate: Candidate
    alignment: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: LoadedCandidate | NotFusable | None = None


@dataclass
class _Choice:
    """The candidate for all the sizes that round to the same, and the pace of its first launch."""

    build: _Build
    pace: Pace | None = None


class PendingPlan(NamedTuple):
    """Shapes for which a candidate has been chosen, but which have no plan yet."""

    key: Key
    lowered: Lowered
    sizes: Values
    choice: _Choice


class _Planned(NamedTuple):
    """What Python needs to know of a plan that it gave the shim."""

    key: Key
    job: Job
    first_plan: LaunchPlan


class FusedLoop:
    """Plans the runs of one stored loop, and finishes those that the shim hands over.

    `backend` is the device's back end, or else the reason why it has none. `constants` numbers the
    inputs that are the same in every run. `seed` is that of the first run's random draws.

    The loop is refused where going step by step should be faster, unless `force` is set or
    `has_alternative` says that there is no such way.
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
        self.plans = PlanCache[_Planned | NotFusable]()
        self.device = device
        self._stored = loop.parse(data)
        self._backend = backend
        self._force = force
        self._constants = frozenset(constants)
        self._has_alternative = has_alternative
        self._next_seed = c_uint64(seed)
        self._builds: dict[Candidate, _Build] = {}
        self._choices: dict[object, _Choice | NotFusable] = {}
        self._refusal_without_plan = backend if isinstance(backend, str) else None
        self._lock = threading.Lock()

    @property
    def scope(self) -> str | None:
        """The scope of the last run's schedule, or None if that run was not fused."""
        latest = self.plans.latest
        return latest.job.loaded.candidate.scope if isinstance(latest, _Planned) else None

    @property
    def refusal(self) -> str | None:
        """The reason why the last run was not fused, or None if it was."""
        latest = self.plans.latest
        if latest is None:
            return self._refusal_without_plan
        return None if isinstance(latest, _Planned) else str(latest)

    @property
    def refused_at_once(self) -> bool:
        """Whether the last run's shapes were enough to refuse it."""
        return isinstance(self.plans.latest, NotFusable)

    def plan(self, key: Key) -> None:
        """Give the shim a plan for these shapes, or a refusal. This waits for the compiler."""
        pending = self.choose(key)
        if pending is not None:
            self.build(pending)

    def choose(self, key: Key) -> PendingPlan | None:
        """Choose a candidate for these shapes, without compiling it.

        Return None if the shim has its answer already, or if the shapes are refused.
        """
        with self._lock:
            if key in self.plans:
                return None
            try:
                if isinstance(self._backend, str):
                    raise NotFusable(self._backend)
                lowered, sizes = self._stored.for_shapes(_shapes_in(key))
                choice = self._cached_choice(self._backend, lowered, sizes)
            except NotFusable as refusal:
                self._refuse(key, refusal)
                return None
            return PendingPlan(key, lowered, sizes, choice)

    def defer(self, pending: PendingPlan) -> None:
        """Refuse a pending plan's shapes until `build` has finished it."""
        with self._lock:
            if pending.key not in self.plans:
                self._refuse(pending.key, NotFusable("its kernel is not compiled yet"))

    def build(self, pending: PendingPlan) -> None:
        """Compile a pending plan's candidate if that is new, and give the shim the plan."""
        key, lowered, sizes, choice = pending
        loaded = self._load(choice.build, lowered)
        with self._lock:
            try:
                if isinstance(loaded, NotFusable):
                    raise _without_traceback(loaded)
                if choice.pace is None:
                    choice.pace = first_pace(loaded, sizes)
                self._offer(key, Job(loaded, sizes, choice.pace, self._next_seed))
            except NotFusable as refusal:
                self._refuse(key, refusal)

    def take_over(self, run: Executor, should_stop: Callable[[], bool]) -> None:
        """Finish a run that the shim could not, or say what is wrong with it.

        `NotFusable` is raised before any output is allocated, and `InterruptedError` once
        `should_stop` says so.
        """
        planned = self.plans.note(run.entry)
        if isinstance(planned, NotFusable):
            raise _without_traceback(planned)
        key, job, first_plan = planned
        if not run.spans:
            run.begin()
            self._pack_weights(job, run)
        try:
            has_better_plan = drive(job, first_plan, run, should_stop)
            if has_better_plan:
                with self._lock:
                    self._offer(key, job)
        except NotFusable as refusal:
            if job.loaded.fit_follows_from_shapes:
                with self._lock:
                    self._refuse(key, refusal)
            self._refusal_without_plan = str(refusal)
            self.plans.forget_latest()
            raise

    def _cached_choice(self, backend: Backend, lowered: Lowered, sizes: Values) -> _Choice:
        """Return the choice for sizes like these, or raise their refusal."""
        # A refusal quotes the run's figures, so unlike a choice it serves only the same widths.
        choice_key = (lowered, "chosen", *lowered.rounded(sizes).values())
        refusal_key = (lowered, "refused", *lowered.rounded(sizes, widths=False).values())
        choice = self._choices.get(choice_key, self._choices.get(refusal_key))
        if choice is None:
            if len(self._choices) >= MAX_PLANS:
                self._choices.clear()
            try:
                candidate = self._best_candidate(backend, lowered, sizes)
            except NotFusable as refusal:
                _log.info("A loop is not fused at the sizes %s: %s", dict(sizes), refusal)
                choice = self._choices[refusal_key] = _without_traceback(refusal)
            else:
                _log.info("A loop takes the schedule %r at the sizes %s", candidate.name, sizes)
                build = self._builds.setdefault(candidate, _Build(candidate, backend.alignment))
                choice = self._choices[choice_key] = _Choice(build)
        if isinstance(choice, NotFusable):
            raise _without_traceback(choice)
        return choice

    def _best_candidate(self, backend: Backend, lowered: Lowered, sizes: Values) -> Candidate:
        try:
            return choose(backend, lowered, sizes, self._constants, force=self._force)
        except Slower:
            if self._has_alternative():
                raise
            return choose(backend, lowered, sizes, self._constants, force=True)

    def _load(self, build: _Build, lowered: Lowered) -> LoadedCandidate | NotFusable:
        """Return a candidate on the device, or the reason why its kernels cannot be loaded."""
        with build.lock:
            if build.result is None:
                try:
                    with self._lock:  # Writing source shares the back end's caches with `choose`.
                        sources = tuple(build.candidate.kernels)
                    build.result = LoadedCandidate(
                        self.device, lowered, build.candidate, sources, build.alignment
                    )
                except DeviceError as error:
                    build.result = NotFusable(str(error))
                except NotFusable as refusal:
                    build.result = _without_traceback(refusal)
            return build.result

    def _offer(self, key: Key, job: Job) -> None:
        try:
            self.plans.add(key, job.first_plan.words(), _Planned(key, job, job.first_plan))
        except OverflowError:
            raise NotFusable("its sizes do not fit in 64 bits") from None

    def _refuse(self, key: Key, refusal: NotFusable) -> None:
        self.plans.add(key, REFUSED, _without_traceback(refusal))

    def _pack_weights(self, job: Job, run: Executor) -> None:
        """In a candidate's first run, copy the constant inputs into the layout that it reads."""
        loaded = job.loaded
        with self._lock:
            if not loaded.packers or loaded.packed_address:
                return
            plan = job.packing_plan()
            memory = self.device.allocate(loaded.packed_areas.sizes.get(Area.PACKED, 1), 0)
            # Other runs take the published address to mean that the area is full, so it comes last.
            unpublished = c_size_t(memory.ptr)
            run.span(replace(plan, packed=addressof(unpublished)))
            run.spans = run.nanoseconds = 0
            loaded.packed_memory = memory
            loaded.packed_address.value = memory.ptr
