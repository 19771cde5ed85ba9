"""A fused node that goes by estimates alone, and has each run wait for its kernel.

It serves `loops="fused"` and sessions that measure nothing; `tuning/` serves the others. Planning
has two halves. Choosing lowers the loop and compares estimates. Building compiles the chosen
candidate, which can take seconds, and holds no lock that other shapes need meanwhile.
"""

import logging
import threading
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from ...device import children
from ...device.base import Device, DeviceError
from ...device.plans import MAX_PLANS
from .. import loop
from ..backend import Backend, Candidate, Lowered, Slower, choose
from ..ir.program import NotFusable
from ..ir.shapes import Values
from ..outline import Executable
from .job import Pace, estimated_pace
from .loaded import LoadedCandidate
from .planned_loop import Answer, Key, PlannedLoop, shapes_in

_log = logging.getLogger("ortgpu_helpers")

_MAX_ATTEMPTS = 3
"""How often a candidate is compiled before its failure is taken to be no accident."""
_RETRY_SECONDS = 1.0
"""How long the shapes of a failed build take the plain loop before it is tried again."""


@dataclass
class _Build:
    """The compilation of one candidate, which happens once however many threads ask for it."""

    candidate: Candidate
    alignment: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: LoadedCandidate | None = None
    failures: list[str] = field(default_factory=list)


@dataclass
class _Choice:
    """The candidate for all the sizes that round to the same, and the pace of its first launch."""

    build: _Build
    pace: Pace | None = None


class FusedLoop(PlannedLoop):
    """Plans the runs of one stored loop by the back end's estimates.

    `backend` is the device's back end, or else the reason why it has none. `constants` numbers the
    inputs that are the same in every run.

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
        super().__init__(device, seed)
        self._stored = loop.parse(data)
        self._backend = backend
        self._force = force
        self._constants = frozenset(constants)
        self._has_alternative = has_alternative
        self._builds: dict[Candidate, _Build] = {}
        self._choices: dict[object, _Choice | str] = {}
        self._lock = threading.Lock()
        if isinstance(backend, str):
            self._note_unplanned_run(Answer((), refusal=backend))

    def plan(self, key: Key, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Give the shim a plan for these shapes, or a refusal. This waits for the compiler."""
        answer = self.plans.note_for(key)
        if answer is not None and not answer.pending:
            return
        try:
            if isinstance(self._backend, str):
                raise NotFusable(self._backend)
            with self._lock:
                lowered, sizes = self._stored.for_shapes(shapes_in(key))
                choice = self._cached_choice(self._backend, lowered, sizes)
            build = choice.build
            with children.stoppable(should_stop):
                loaded = self._load(build, lowered)
            if loaded is None and len(build.failures) < _MAX_ATTEMPTS:
                self._postpone(key, build.failures[-1], _RETRY_SECONDS)
                return
            if loaded is None:
                raise NotFusable(build.failures[-1])
            if choice.pace is None:
                with self._lock:
                    choice.pace = estimated_pace(loaded, build.candidate, lowered, sizes)
            self._offer(key, loaded, sizes, choice.pace)
        except NotFusable as refusal:
            self._refuse(key, str(refusal))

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
                choice = self._choices[refusal_key] = str(refusal)
            else:
                _log.info("A loop takes the schedule %r at the sizes %s", candidate.name, sizes)
                build = self._builds.setdefault(candidate, _Build(candidate, backend.alignment))
                choice = self._choices[choice_key] = _Choice(build)
        if isinstance(choice, str):
            raise NotFusable(choice)
        return choice

    def _best_candidate(self, backend: Backend, lowered: Lowered, sizes: Values) -> Candidate:
        try:
            return choose(backend, lowered, sizes, self._constants, force=self._force)
        except Slower:
            if self._has_alternative():
                raise
            return choose(backend, lowered, sizes, self._constants, force=True)

    def _load(self, build: _Build, lowered: Lowered) -> LoadedCandidate | None:
        """Return a candidate on the device, or None after adding to its failures."""
        while not build.lock.acquire(timeout=children.POLL_SECONDS):
            children.raise_if_stopped()
        try:
            if build.loaded is None and len(build.failures) < _MAX_ATTEMPTS:
                with self._lock:  # Writing source shares the back end's caches with choosing.
                    executable = Executable.of(build.candidate, lowered, build.alignment)
                build.loaded = LoadedCandidate(self.device, executable)
        except DeviceError as error:
            build.failures.append(str(error))
        finally:
            build.lock.release()
        return build.loaded
