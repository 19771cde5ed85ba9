"""A fused node that measures before it chooses, and whose runs do not wait for the compiler.

Each size class goes through three stages:

1. A worker builds a short list of kernels. Meanwhile runs take the plain loop, unless one is so
   long that waiting for a kernel should pay.
2. The next run holds a trial, and then goes on by the way that won.
3. The verdict is stored. From then on the shim runs these shapes by itself, in any process.
"""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from math import prod

from ... import FallbackWarning
from ...device import children, counters
from ...device.base import Device, DeviceError
from .. import cpu_cost, survey
from ..backend import Backend
from ..ir.program import NotFusable
from ..ir.shapes import Shapes
from ..outline import Outline
from ..runtime.executor import Executor
from ..runtime.job import measured_pace
from ..runtime.loaded import LoadedCandidate
from ..runtime.planned_loop import Answer, Key, PlannedLoop, shapes_in
from ..runtime.replay import AllocateOutput, Input
from .builds import Build
from .short_list import Order
from .sizes import SizeClass, size_class
from .trial import Inconclusive, PlainLoop, Result, Traits, Trial
from .verdicts import Built, ShortList, Verdict, VerdictStore

_log = logging.getLogger("ortgpu_helpers")

RECHECK_SECONDS = 0.02
"""How long pending shapes take the plain loop, with no Python, before the shim asks again."""
_BUILD_SECONDS, _BUILD_SECONDS_PER_NODE = 2.0, 0.005
"""What a build is taken to cost: about twice what it needs on an idle core."""
_SECONDS_PER_OPERATION = 1e-10
"""ORT does no arithmetic much faster than this on one core."""
_MAX_TRIALS = 3
"""After so many trials that were disturbed or inconclusive, the last stands for this session."""
_RETRIAL_SECONDS = 1.0
"""The pause before a trial is repeated, in which other load may pass."""
_FORGOTTEN_SECONDS = 5.0
"""A size class that no run has had for so long is no reason to keep the plain loop's session."""
_MAX_UNFIT_RUNS = 2
"""Shapes whose runs have so often proved unfit are refused, as each such run is done twice."""
_MAX_COUNTED_SHAPES = 1024  # of unfit runs; this only bounds the memory


@dataclass
class _Pending:
    """A size class on its way to a verdict."""

    build: Build
    trials: int = 0
    next_trial: float = 0.0
    last_seen: float = 0.0


@dataclass
class _SizeClassState:
    verdicts: list[Verdict]
    pending: _Pending | None = None
    loaded: dict[Verdict, LoadedCandidate] = field(default_factory=dict)


class TunedLoop(PlannedLoop):
    """Plans the runs of one stored loop by measurement.

    `constants` numbers the inputs that are the same in every run, and `name` is for messages.
    """

    def __init__(
        self,
        name: str,
        data: bytes,
        device: Device,
        backend: Backend,
        constants: Set[int],
        store: VerdictStore,
        traits: Traits,
        seed: int = 0,
    ) -> None:
        super().__init__(device, seed)
        self._name, self._data, self._backend = name, data, backend
        self._constants, self._store, self._traits = frozenset(constants), store, traits
        declared = survey.declared(data, remember=True)
        self._declared = declared if isinstance(declared, Outline) else None
        self._classes: dict[SizeClass, _SizeClassState] = {}
        self._loaded: dict[tuple[str, ...], LoadedCandidate] = {}
        self._unfit_runs: dict[Key, int] = {}
        self._lock = threading.RLock()
        self._trial_lock = threading.Lock()
        self.unsettled_runs = 0
        """It rises whenever a run is seen to have shapes for which there is no verdict yet."""
        self._note_unplanned_run(Answer((), pending=True))

    @property
    def is_pending(self) -> bool:
        """Whether a size class that runs keep coming for has no verdict yet."""
        with self._lock:
            pending = (state.pending for state in self._classes.values() if state.pending)
            return any(time.monotonic() < x.last_seen + _FORGOTTEN_SECONDS for x in pending)

    @property
    def has_plain_verdict(self) -> bool:
        """Whether the plain loop has won a size class that this session has met."""
        with self._lock:
            verdicts = (x for state in self._classes.values() for x in state.verdicts)
            return any(verdict.winner is None for verdict in verdicts)

    def poll_builds(self) -> bool:
        """Return whether a worker is at work for this loop. It starts none."""
        with self._lock:
            return any(x.pending.build.is_under_way() for x in self._classes.values() if x.pending)

    def plan(self, key: Key, should_stop: Callable[[], bool]) -> None:
        """Give the shim the best answer that is ready for these shapes."""
        answer = self.plans.note_for(key)
        if answer is not None and not answer.pending:
            return
        shapes = shapes_in(key)
        if self._apply_verdict(key, shapes):
            return
        self.unsettled_runs += 1
        patience = self._patience(shapes)
        if patience:
            self._wait_for_kernel(shapes, patience, should_stop)
        if not self._advance(key, shapes):
            self._postpone(key, "its kernel is being built", RECHECK_SECONDS)

    def is_handed_over(self, run: Executor) -> bool:
        """Return whether a run has come to Python for `hold_trial`."""
        answer = self.plans.note(run.entry)
        return answer.job is None and answer.refusal is None

    def put_off_trial(self, run: Executor) -> None:
        """Leave a run to the plain loop, by raising `NotFusable`, unless it is a long one.

        Opening the plain loop and holding a trial each take a moment. This gives them to two runs.
        """
        key = self.plans.note(run.entry).key
        if not self._patience(shapes_in(key)):
            self.unsettled_runs += 1
            self._leave_to_plain_loop(key, "its kernel has not been tried yet")

    def hold_trial(
        self,
        run: Executor,
        inputs: Sequence[Input],
        allocate_output: AllocateOutput,
        plain: PlainLoop,
        should_stop: Callable[[], bool],
    ) -> None:
        """Hold the trial that a run's size class is waiting for, and then finish the run.

        As in `take_over`, `NotFusable` means that the caller must run the plain loop.
        """
        key = self.plans.note(run.entry).key
        shapes = shapes_in(key)
        self.unsettled_runs += 1
        if not self._trial_lock.acquire(blocking=False):
            self._leave_to_plain_loop(key, "another run is holding a trial")
        try:
            short_list = self._short_list_for(shapes)
            if short_list is not None:
                trial = Trial(
                    self.device,
                    short_list.candidates,
                    plain,
                    inputs,
                    self._constants,
                    self._traits,
                    run.stream,
                    should_stop,
                )
                result = self._conclude(trial, shapes, short_list)
                if result is not None and result.outputs is not None:
                    self._deliver(result.outputs, short_list, allocate_output, run.stream)
                    self._note_trial_run(key)
                    return
        finally:
            self._trial_lock.release()
        self.hold_plan(run, key, should_stop)
        answer = self.plans.note(run.entry)
        if answer.job is None:
            reason = answer.refusal or "its trial is to be repeated"
            self._note_unplanned_run(Answer(key, None, None, reason, answer.pending, answer.times))
            raise NotFusable(reason)
        if not run.replay():
            self.take_over(run, should_stop)

    def _leave_to_plain_loop(self, key: Key, reason: str) -> None:
        self._note_unplanned_run(Answer(key, refusal=reason, pending=True))
        raise NotFusable(reason)

    def _state_of(self, shapes: Shapes) -> _SizeClassState:
        of_class = size_class(shapes)
        if of_class not in self._classes:
            self._classes[of_class] = _SizeClassState(self._store.read(of_class))
        return self._classes[of_class]

    def _apply_verdict(self, key: Key, shapes: Shapes) -> bool:
        """Answer by the verdict for these shapes, and return whether there is one."""
        with self._lock:
            state = self._state_of(shapes)
            verdict = next((x for x in state.verdicts if x.applies_to(shapes)), None)
            if verdict is None:
                return False
            try:
                if verdict.winner is None:
                    raise NotFusable(verdict.refusal)
                if verdict not in state.loaded:
                    state.loaded[verdict] = self._load(verdict.winner)
                loaded = state.loaded[verdict]
                sizes = loaded.lowered.signature.match(shapes)
                assert sizes is not None
                pace = measured_pace(loaded, sizes, verdict.winner.seconds_per_operation)
                self._offer(key, loaded, sizes, pace, verdict.times)
            except (NotFusable, DeviceError) as refusal:
                self._refuse(key, str(refusal), verdict.times)
            return True

    def _load(self, built: Built, loaded: LoadedCandidate | None = None) -> LoadedCandidate:
        """Return a winner on the device. Classes with the same one share its packed weights."""
        signature = built.executable.outline.lowered.signature
        identity = (*built.binaries, repr(signature), repr(built.executable.kernels[-1].geometry))
        if identity not in self._loaded:
            if loaded is None:
                self.device.preload(built.binaries)
                loaded = LoadedCandidate(self.device, built.executable)
            self._loaded[identity] = loaded
        return self._loaded[identity]

    def _patience(self, shapes: Shapes) -> float:
        """Return how long a run may wait for its kernel, which is 0 unless that should pay.

        It is the time that ORT would spend on starting nodes and on elementwise work, most of
        which a kernel saves. Products do not count, as ORT's are about as fast as ours.
        """
        outline = self._declared
        sizes = outline.lowered.signature.match(shapes) if outline else None
        if outline is None or sizes is None or outline.stops:
            return 0
        nodes = outline.lowered.nodes
        try:
            arithmetic = outline.in_a_step(outline.elementwise_operations, sizes)
            step = cpu_cost.overhead_seconds(nodes) + arithmetic * _SECONDS_PER_OPERATION
            seconds = outline.trip_count(sizes) * step
        except NotFusable:
            return 0
        return seconds if seconds > _BUILD_SECONDS + nodes * _BUILD_SECONDS_PER_NODE else 0

    def _wait_for_kernel(
        self, shapes: Shapes, patience: float, should_stop: Callable[[], bool]
    ) -> None:
        deadline = time.monotonic() + patience
        try:
            with children.stoppable(lambda: should_stop() or time.monotonic() > deadline):
                self._pending_for(shapes).build.finish_now()
        except InterruptedError:
            if should_stop():
                raise

    def _pending_for(self, shapes: Shapes) -> _Pending:
        with self._lock:
            state = self._state_of(shapes)
            if state.pending is None:
                compile = self.device.compiler()
                order = Order(self._data, shapes, self._constants, self._backend, compile)
                state.pending = _Pending(Build(order))
            state.pending.last_seen = time.monotonic()
            return state.pending

    def _advance(self, key: Key, shapes: Shapes) -> bool:
        """Move these shapes' build on. Once it has a result, answer the shim and return True."""
        with self._lock:
            if self._apply_verdict(key, shapes):
                return True
            pending = self._pending_for(shapes)
            short_list = pending.build.poll()
            if short_list is None:
                return False
            verdict = Verdict(short_list.signature, None, short_list.refusal)
            if not short_list.candidates:
                # Without a signature, nothing says that other shapes would not lower.
                lasts = not pending.build.has_failed and short_list.signature is not None
                self._settle(shapes, verdict, lasts)
                return self._apply_verdict(key, shapes)
            if not verdict.applies_to(shapes):  # They lower to another program.
                self._state_of(shapes).pending = None
                return False
            if time.monotonic() < pending.next_trial:
                self._postpone(key, "its trial is to be repeated", RECHECK_SECONDS)
            else:
                self._hand_over(key)
            return True

    def _short_list_for(self, shapes: Shapes) -> ShortList | None:
        """Return the short list whose trial is due for these shapes, if there is one."""
        with self._lock:
            pending = self._state_of(shapes).pending
            if pending is None or time.monotonic() < pending.next_trial:
                return None
            short_list = pending.build.short_list
            if short_list is None or short_list.signature is None:
                return None
            return short_list if short_list.signature.match(shapes) is not None else None

    def _conclude(self, trial: Trial, shapes: Shapes, short_list: ShortList) -> Result | None:
        """Hold a trial, and settle its size class unless it is worth repeating."""
        try:
            with counters.counting():  # The report counts only the caller's own work.
                result: Result | None = trial.decide()
        except (Inconclusive, MemoryError) as error:
            result, cause = None, str(error)
        with self._lock:
            pending = self._state_of(shapes).pending
            if pending is None:
                return result
            pending.trials += 1
            pending.next_trial = time.monotonic() + _RETRIAL_SECONDS
            is_last = pending.trials >= _MAX_TRIALS
            if result is None:
                if is_last:
                    reason = f"no trial could check its kernel: {cause}"
                    self._settle(shapes, Verdict(short_list.signature, None, reason), lasts=False)
            elif is_last or result.wrong_kernels or result.is_clear or not result.was_disturbed:
                if result.verdict.winner is not None:
                    self._load(result.verdict.winner, result.loaded)
                lasts = not result.was_disturbed and not result.wrong_kernels
                self._settle(shapes, result.verdict, lasts)
            elif result.verdict.winner is not None:
                return None  # Until it is settled, results stay those of the plain loop.
        for name, difference in (result.wrong_kernels if result else {}).items():
            warnings.warn(
                f"{self._name}: the kernel {name!r} is not used, as its first steps differ from "
                f"ONNX Runtime's: {difference}. Please report this, with the model, the input "
                f"shapes {shapes} and the output of `ortgpu-helpers doctor`.",
                FallbackWarning,
                stacklevel=1,
            )
        return result

    def _settle(self, shapes: Shapes, verdict: Verdict, lasts: bool) -> None:
        """Adopt a verdict for this session and, if it `lasts`, for later processes too."""
        way = verdict.winner.executable.name if verdict.winner else verdict.refusal
        _log.info("%s is settled for %s: %s; %s", self._name, shapes, way, dict(verdict.times))
        state = self._state_of(shapes)
        state.verdicts.append(verdict)
        state.pending = None
        if lasts:
            self._store.add(size_class(shapes), verdict)

    def _deliver(
        self,
        outputs: Sequence[Input],
        short_list: ShortList,
        allocate_output: AllocateOutput,
        stream: int,
    ) -> None:
        """Copy the outputs of a trial that took the whole run to where the caller wants them."""
        buffers = short_list.candidates[0].executable.outline.lowered.program.outputs
        for number, (buffer, (address, shape)) in enumerate(zip(buffers, outputs, strict=True)):
            target = allocate_output(number, shape)
            if target:
                self.device.copy(target, address, prod(shape) * int(buffer.dtype.itemsize), stream)
        self.device.synchronize(stream)  # The trial's memory is about to go.

    def _note_trial_run(self, key: Key) -> None:
        """Have the report describe a run whose outputs were a trial's."""
        is_settled = self._apply_verdict(key, shapes_in(key))
        answer = self.plans.note_for(key)
        if is_settled and answer is not None:
            self._note_unplanned_run(answer)
        else:
            reason = "its trial is to be repeated"
            self._postpone(key, reason, RECHECK_SECONDS)
            self._note_unplanned_run(Answer(key, refusal=reason, pending=True))

    def _refuses_shapes_of(self, unfit: Answer) -> bool:
        if len(self._unfit_runs) >= _MAX_COUNTED_SHAPES:
            self._unfit_runs.clear()
        count = self._unfit_runs[unfit.key] = self._unfit_runs.get(unfit.key, 0) + 1
        self.unsettled_runs += 1
        return count >= _MAX_UNFIT_RUNS or super()._refuses_shapes_of(unfit)
