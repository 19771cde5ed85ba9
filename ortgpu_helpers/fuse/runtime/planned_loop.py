"""The plans of one fused node, and the end of any run that the shim cannot finish by itself.

For each set of input shapes the shim gets one of three answers: a launch plan; a refusal, which may
hold only for a while; or the order to hand each such run over to Python. A subclass decides which.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from ctypes import addressof, c_size_t, c_uint64
from dataclasses import dataclass, field, replace

from ...device import native
from ...device.base import Device
from ...device.plans import PlanCache
from ..ir.program import NotFusable
from ..ir.shapes import Shapes, Values
from .driver import drive
from .executor import Executor
from .job import Job, Pace
from .loaded import LoadedCandidate
from .plan import Area, LaunchPlan, hand_over_words, refusal_words

Key = tuple[int, ...]
"""The shapes of a run's inputs as the shim sends them: each one's rank, and then its sizes."""


def key_of(shapes: Shapes) -> Key:
    """Return the key under which the plan for these input shapes is kept."""
    return tuple(word for shape in shapes for word in (len(shape), *shape))


def shapes_in(key: Key) -> Shapes:
    """Return the input shapes that a key stands for."""
    shapes, start = [], 0
    while start < len(key):
        end = start + 1 + key[start]
        shapes.append(key[start + 1 : end])
        start = end
    return shapes


@dataclass(frozen=True)
class Answer:
    """What Python remembers of an answer that it gave the shim, and what the report says of it."""

    key: Key
    job: Job | None = None
    first_plan: LaunchPlan | None = None
    refusal: str | None = None
    """Why these shapes are not fused. With no job and no refusal, their runs are handed over."""
    pending: bool = False
    """Whether the choice for these shapes is still to be made."""
    times: Mapping[str, float] = field(default_factory=dict)
    """The seconds that each way of running them was measured to take."""

    @property
    def scope(self) -> str | None:
        return self.job.loaded.executable.scope if self.job else None


class PlannedLoop(ABC):
    """One stored loop on one device. `seed` is that of the first run's random draws."""

    def __init__(self, device: Device, seed: int = 0) -> None:
        self.device = device
        self.plans = PlanCache[Answer]()
        self._next_seed = c_uint64(seed)
        self._unplanned_run: Answer | None = None
        self._packing_lock = threading.Lock()

    @abstractmethod
    def plan(self, key: Key, should_stop: Callable[[], bool]) -> None:
        """Give the shim an answer for these shapes.

        If that means waiting, `InterruptedError` is raised once `should_stop` says so.
        """

    @property
    def latest(self) -> Answer | None:
        """What became of the last run, or None before the first."""
        return self.plans.latest or self._unplanned_run

    @property
    def refused_at_once(self) -> bool:
        """Whether the last run's shapes were enough to refuse it."""
        latest = self.plans.latest
        return latest is not None and latest.refusal is not None

    def hold_plan(self, run: Executor, key: Key, should_stop: Callable[[], bool]) -> None:
        """Give a run that has not begun the present answer for its shapes."""
        words, entry = (c_size_t * len(key))(*key), 0
        while not entry:  # Another thread's plans may push this one out before it is held.
            self.plan(key, should_stop)
            entry = native.function("hold_entry", 3)(self.plans.address, words, len(key))
        if run.entry:
            run.end()
        run.entry = entry

    def take_over(self, run: Executor, should_stop: Callable[[], bool]) -> None:
        """Finish a run that the shim could not, or say what is wrong with it.

        `NotFusable` is raised before any output is allocated, and `InterruptedError` once
        `should_stop` says so.
        """
        answer = self.plans.note(run.entry)
        job = answer.job
        if job is None or answer.first_plan is None:
            raise NotFusable(answer.refusal)
        if not run.spans:
            run.begin()
            self._pack_weights(job, run)
        try:
            has_better_plan = drive(job, answer.first_plan, run, should_stop)
            if has_better_plan:
                self._publish(replace(answer, first_plan=job.first_plan))
        except NotFusable as refusal:
            if self._refuses_shapes_of(answer):
                self._refuse(answer.key, str(refusal))
            self._note_unplanned_run(Answer(answer.key, refusal=str(refusal)))
            raise

    def _refuses_shapes_of(self, unfit: Answer) -> bool:
        """Return whether to refuse the shapes of a run that its steps have shown to be unfit."""
        assert unfit.job is not None
        outline = unfit.job.loaded.executable.outline
        return outline.fit_ignores_data and not outline.stops

    def _note_unplanned_run(self, answer: Answer) -> None:
        """Have `latest` describe a run that did not go as its plan said."""
        self._unplanned_run = answer
        self.plans.forget_latest()

    def _offer(
        self,
        key: Key,
        loaded: LoadedCandidate,
        sizes: Values,
        pace: Pace,
        times: Mapping[str, float] | None = None,
    ) -> None:
        """Have the shim run these shapes on a candidate. Raises `NotFusable` if it cannot."""
        job = Job(loaded, sizes, pace, self._next_seed)
        self._publish(Answer(key, job, job.first_plan, times=times or {}))

    def _publish(self, answer: Answer) -> None:
        assert answer.first_plan is not None
        try:
            self.plans.add(answer.key, answer.first_plan.words(), answer)
        except OverflowError:
            raise NotFusable("its sizes do not fit in 64 bits") from None

    def _refuse(self, key: Key, reason: str, times: Mapping[str, float] | None = None) -> None:
        """Have these shapes take the plain loop."""
        self.plans.add(key, refusal_words(), Answer(key, refusal=reason, times=times or {}))

    def _postpone(self, key: Key, reason: str, seconds: float) -> None:
        """Have these shapes take the plain loop for so long. The shim then asks again."""
        expires = time.monotonic_ns() + int(seconds * 1e9)
        self.plans.add(key, refusal_words(expires), Answer(key, refusal=reason, pending=True))

    def _hand_over(self, key: Key) -> None:
        """Have the shim hand each run of these shapes over before it does anything."""
        self.plans.add(key, hand_over_words(), Answer(key, pending=True))

    def _pack_weights(self, job: Job, run: Executor) -> None:
        """In a candidate's first run, copy the constant inputs into the layout that it reads."""
        loaded = job.loaded
        with self._packing_lock:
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
