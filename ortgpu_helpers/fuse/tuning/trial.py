"""Times a short list of kernels against the plain loop, and checks the winner's results.

A trial takes place inside one run, on that run's real inputs, so it has the session's threads and
stream. It only reads those inputs, and writes to memory of its own.

A long run is not repeated whole. The trial takes 1, 3, 12, 48, ... steps, until the plain loop
needs a few milliseconds. Each contender is timed at the last two of those lengths, and the line
through the two gives its time for the real one.
"""

import math
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...device.base import Device, DeviceError, Memory
from ..ir.program import NotFusable
from ..ir.shapes import Values
from ..runtime.job import measured_pace
from ..runtime.loaded import LoadedCandidate
from ..runtime.planned_loop import Key, PlannedLoop, shapes_in
from ..runtime.replay import AllocateOutput, Input, MemoryPool, replay
from . import agreement
from .agreement import Outputs
from .sizes import shortened
from .verdicts import PLAIN, Built, Verdict

BUDGET_SECONDS = 0.1
"""A trial starts no further round after this long, plus half of the run's own time step by step."""
_LONG_ENOUGH_SECONDS = 0.003  # A run of this length is timed well, whatever its fixed cost.
_MAX_REPEATED_SECONDS = 0.04  # A first sample meets cold caches, so a short one is taken again.
_MAX_WHOLE_SECONDS = 0.012  # A run that is shorter than this is timed whole, which is more exact.
_WARMING_SECONDS, _MAX_SAMPLES_IN_A_ROW = 0.008, 16  # After either, times have stopped falling.
_MAX_ROUNDS = 7  # The least of so many samples is steady on a quiet machine.
_CHECKED_STEPS = 3  # The first step is often special, and the third shows how a state grows.
_GROWTH = 4
_MAX_LIMIT = 1 << 16  # steps. No loop on ORT takes so many in a few milliseconds.
_USUAL_STEPS = 256  # of a loop that did not stop within the trial, and may stop at any time
_HOPELESS_AT_FIRST, _HOPELESS = 5.0, 1.5  # times the best, after the first round and later ones
_MIN_GAIN_OVER_PLAIN = 1.05  # A near tie goes to the plain loop, whose results are ORT's own.
_MIN_GAIN_OVER_FAVOURITE = 1.1  # A smaller gain over the estimates' choice may be noise.
_CLEAR_RATIO = 2.0  # Once the time without a core is taken off, other load does less than this.
_MIN_CPU_SHARE = 0.8  # of a sample's time. With less, other load kept its thread waiting.
_MIN_JUDGED_SECONDS = 2e-4  # A shorter sample shows nothing on the thread's clock.
_MAX_COMPARED_BYTES = 1 << 22  # of each output, so that comparing takes milliseconds


def clock(name: str, steps: int, seconds: float) -> float:
    """Return the time to count for a contender's sample of so many steps. Tests script this."""
    return seconds


PlainLoop = Callable[[Sequence[Input], AllocateOutput, int], float]
"""Runs the stored loop on ORT's own kernels and on a stream, and returns the seconds it took."""


class Traits(NamedTuple):
    """What a loop's operators say of how closely two implementations can agree."""

    draws_numbers: bool
    rounds_coarsely: bool


class Inconclusive(Exception):
    """The plain loop fails on these inputs, so they can decide nothing."""


class Result(NamedTuple):
    """What a trial found."""

    verdict: Verdict
    loaded: LoadedCandidate | None
    """The winner, on the device."""
    was_disturbed: bool
    is_clear: bool
    """Whether the gap between the kernels and the plain loop is wider than any disturbance."""
    wrong_kernels: dict[str, str]
    """How each kernel that was dropped differs from the plain loop."""
    outputs: Sequence[Input] | None
    """The run's own outputs, if the winner has taken all its steps. They last as the trial does."""


class _OneCandidate(PlannedLoop):
    """Runs every shape on one candidate."""

    def __init__(self, device: Device, built: Built) -> None:
        super().__init__(device)
        device.preload(built.binaries)
        self.built, self.loaded = built, LoadedCandidate(device, built.executable)

    def plan(self, key: Key, should_stop: Callable[[], bool]) -> None:
        if self.plans.note_for(key) is None:
            sizes = self.loaded.lowered.signature.match(shapes_in(key))
            assert sizes is not None
            pace = measured_pace(self.loaded, sizes, self.built.seconds_per_operation)
            self._offer(key, self.loaded, sizes, pace)


@dataclass(eq=False)
class _Length:
    """A run of the loop, shortened or whole."""

    inputs: Sequence[Input]
    sizes: Values
    steps: int
    """Its trip count."""


@dataclass(eq=False)
class _Contender:
    name: str
    kernel: _OneCandidate | None
    """None stands for the plain loop."""
    best: dict[_Length, float] = field(default_factory=dict)
    undisturbed: set[_Length] = field(default_factory=set)
    """The lengths at which it has a sample that no other load disturbed."""
    outputs: list[Input] = field(default_factory=list)
    """Those of its last run."""
    last_length: _Length | None = None
    memory: dict[int, tuple[Memory, int]] = field(default_factory=dict)
    """A block for each output, and its size. Reusing it keeps page faults out of the samples."""


class Trial:
    """One trial. `constants` numbers the inputs that are weights."""

    def __init__(
        self,
        device: Device,
        candidates: Sequence[Built],
        plain: PlainLoop,
        inputs: Sequence[Input],
        constants: Set[int],
        traits: Traits,
        stream: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self._device, self._candidates, self._plain_loop = device, candidates, plain
        self._constants, self._traits = constants, traits
        self._stream, self._should_stop = stream, should_stop
        self._outline = candidates[0].executable.outline
        self._whole = self._length_of(inputs)
        self._plain = _Contender(PLAIN, None)
        self._kernels: list[_Contender] = []  # They own the outputs that a result points to.
        self._scratch = MemoryPool(device, stream)
        self._stopped_early = False
        self._refusals: list[str] = []

    def decide(self) -> Result:
        """Hold the trial. Raises `Inconclusive`, or `InterruptedError` if it is asked to stop."""
        started = time.perf_counter()
        lengths = self._find_lengths()
        timed = lengths[-2:] if lengths[-1] is not self._whole else lengths[-1:]
        kernels = self._kernels = self._load_kernels()
        self._time_all(kernels, timed, started)
        times = {x.name: self._predict(x, timed) for x in (self._plain, *kernels) if x.best}

        checked = next((x for x in lengths if x.steps >= _CHECKED_STEPS), lengths[-1])
        winner, wrong_kernels = self._plain, {}
        for kernel in _in_order_of_merit(kernels, times):
            difference = self._check(kernel, checked)
            if not difference:
                winner = kernel
                break
            wrong_kernels[kernel.name] = difference
            self._refusals.insert(0, f"its kernel differs from the plain loop: {difference}")

        contenders = (self._plain, *kernels)
        was_disturbed = any(x.best.keys() & {*timed} - x.undisturbed for x in contenders)
        fastest_kernel = min((t for name, t in times.items() if name != PLAIN), default=math.inf)
        is_clear = abs(math.log(fastest_kernel / times[PLAIN])) > math.log(_CLEAR_RATIO)
        outputs = winner.outputs if winner.last_length is self._whole else None
        loaded = winner.kernel.loaded if winner.kernel else None
        verdict = self._verdict(winner, times, timed[-1])
        return Result(verdict, loaded, was_disturbed, is_clear, wrong_kernels, outputs)

    def _verdict(self, winner: _Contender, times: dict[str, float], length: _Length) -> Verdict:
        signature = self._outline.lowered.signature
        if winner.kernel is None:
            reason = next(iter(self._refusals), "ORT's own kernels were measured to be faster")
            return Verdict(signature, None, reason, times)
        built = winner.kernel.built
        if not self._stopped_early:
            operations = max(length.steps, 1) * self._outline.step_operations(length.sizes)
            built = replace(built, seconds_per_operation=winner.best[length] / operations)
        return Verdict(signature, built, times=times)

    def _length_of(self, inputs: Sequence[Input]) -> _Length:
        sizes = self._outline.lowered.signature.match([x.shape for x in inputs])
        assert sizes is not None
        return _Length(inputs, sizes, self._outline.trip_count(sizes))

    def _find_lengths(self) -> list[_Length]:
        """Run the plain loop for more and more steps, and return the lengths that it took."""
        whole, lengths = self._whole, list[_Length]()
        shapes = [x.shape for x in whole.inputs]
        limit = 1
        while limit < _MAX_LIMIT:
            short = shortened(self._outline, shapes, whole.sizes, limit)
            limit = _CHECKED_STEPS if limit == 1 else limit * _GROWTH
            if short == shapes:
                break
            if short is None:
                continue
            pairs = zip(whole.inputs, short, strict=True)
            length = self._length_of([Input(x.address, shape) for x, shape in pairs])
            try:
                seconds = self._sample(self._plain, length)
                if _LONG_ENOUGH_SECONDS <= seconds < _MAX_REPEATED_SECONDS:
                    seconds = self._sample(self._plain, length)  # ORT's first run is slow.
            except Inconclusive:  # An index may lie past the end of a shortened tensor.
                continue
            lengths.append(length)
            if len(lengths) > 1 and seconds >= _LONG_ENOUGH_SECONDS:
                if seconds * whole.steps / length.steps > _MAX_WHOLE_SECONDS:
                    return lengths
                break
        if (
            len(lengths) > 1
            and lengths[-1].steps * _GROWTH >= _MAX_LIMIT
            and not self._outline.stops
        ):
            return lengths
        self._sample(self._plain, whole)
        return [*lengths, whole]

    def _load_kernels(self) -> list[_Contender]:
        kernels = []
        for built in self._candidates:
            try:
                kernels.append(
                    _Contender(built.executable.name, _OneCandidate(self._device, built))
                )
            except DeviceError as error:
                self._refusals.append(str(error))
        return kernels

    def _time_all(self, kernels: list[_Contender], timed: list[_Length], started: float) -> None:
        """Sample each contender in turn, for as many rounds as the budget and the gaps call for."""
        racing = [self._plain, *kernels]
        for round_number in range(_MAX_ROUNDS):
            for contender in list(racing):
                # Finding the lengths was the plain loop's first round, which will do if it is slow.
                is_slow = self._plain.best[timed[-1]] > _WARMING_SECONDS
                if contender is self._plain and is_slow and round_number == 0:
                    continue
                if not self._race(contender, timed):
                    racing.remove(contender)
            times = {contender: self._predict(contender, timed) for contender in racing}
            ratio = _HOPELESS if round_number else _HOPELESS_AT_FIRST
            racing = [x for x in racing if times[x] <= ratio * min(times.values())]
            budget = BUDGET_SECONDS + self._predict(self._plain, timed) / 2
            is_over_budget = time.perf_counter() - started > budget
            if is_over_budget or (len(racing) == 1 and round_number):
                return

    def _race(self, contender: _Contender, timed: list[_Length]) -> bool:
        """Sample each length, and return whether the contender is still in the race."""
        try:
            for length in timed:
                plain_seconds = self._plain.best[length]
                seconds = self._sample_until_warm(contender, length)
                if seconds > _HOPELESS_AT_FIRST * max(plain_seconds, _LONG_ENOUGH_SECONDS):
                    return False
        except _Overtaken:
            return False
        except (NotFusable, ValueError, IndexError, MemoryError, DeviceError) as refusal:
            self._refusals.append(str(refusal))
            contender.best.clear()
            return False
        return True

    def _sample_until_warm(self, contender: _Contender, length: _Length) -> float:
        """Take samples in a row, as the first few find another contender's data in the caches."""
        warm_at = time.perf_counter() + _WARMING_SECONDS
        seconds = self._sample(contender, length)
        if seconds < _MAX_REPEATED_SECONDS:
            for _ in range(_MAX_SAMPLES_IN_A_ROW - 1):
                seconds = self._sample(contender, length)
                if time.perf_counter() > warm_at:
                    break
        return seconds

    def _predict(self, contender: _Contender, timed: list[_Length]) -> float:
        """Return the seconds that a contender should need for the whole run."""
        sampled = [length for length in timed if length in contender.best]
        last, steps = sampled[-1], self._whole.steps
        if len(sampled) < len(timed):  # It was dropped early, so it keeps its ratio to the plain.
            ratio = contender.best[last] / self._plain.best[last]
            return ratio * self._predict(self._plain, timed)
        if len(timed) == 1 or self._stopped_early:
            return contender.best[last]
        if self._outline.stops:
            steps = max(min(steps, _USUAL_STEPS), last.steps)
        first = timed[0]
        slope = (contender.best[last] - contender.best[first]) / max(last.steps - first.steps, 1)
        # Noise can make the line flat, but no step is free.
        slope = max(slope, contender.best[last] / last.steps / 100)
        return contender.best[last] + slope * (steps - last.steps)

    def _sample(self, contender: _Contender, length: _Length) -> float:
        """Time one run, and return the contender's best time at this length."""
        began, began_on_cpu = time.perf_counter(), time.thread_time()
        seconds = self._run(contender, length)
        elapsed, on_cpu = time.perf_counter() - began, time.thread_time() - began_on_cpu
        # A thread that waits for a GPU may sleep, so there its clock shows nothing.
        is_judged = elapsed > _MIN_JUDGED_SECONDS and not self._device.is_cuda
        is_disturbed = is_judged and on_cpu < _MIN_CPU_SHARE * elapsed
        if is_disturbed:  # Take off the time for which the thread had no core.
            seconds = max(seconds - (elapsed - on_cpu), seconds * on_cpu / elapsed / 2)
        seconds = clock(contender.name, length.steps, seconds)
        if seconds < contender.best.get(length, math.inf):
            contender.best[length] = max(seconds, 1e-9)
        if not is_disturbed:
            contender.undisturbed.add(length)
        return contender.best[length]

    def _run(self, contender: _Contender, length: _Length) -> float:
        """Run a contender into its own memory, and return the seconds that it took."""
        if self._should_stop():
            raise InterruptedError("a trial was stopped")
        buffers = self._outline.lowered.program.outputs
        outputs: dict[int, Input] = {}

        def allocate(number: int, shape: tuple[int, ...]) -> int:
            nbytes = max(math.prod(shape) * int(buffers[number].dtype.itemsize), 1)
            if number not in contender.memory or contender.memory[number][1] < nbytes:
                contender.memory[number] = self._scratch.new_block(nbytes), nbytes
            outputs[number] = Input(contender.memory[number][0].ptr, shape)
            return outputs[number].address

        contender.last_length = None
        if contender.kernel is None:
            seconds = self._run_plain(length, allocate)
        else:
            seconds = self._run_kernel(contender, length, allocate)
        contender.outputs = [outputs[number] for number in range(len(buffers))]
        contender.last_length = length
        return seconds

    def _run_plain(self, length: _Length, allocate: AllocateOutput) -> float:
        try:
            return self._plain_loop(length.inputs, allocate, self._stream)
        except Exception as error:  # ORT's errors have no common class of their own.
            if self._should_stop():
                raise InterruptedError("a trial was stopped") from None
            raise Inconclusive(str(error)) from None

    def _run_kernel(
        self, contender: _Contender, length: _Length, allocate: AllocateOutput
    ) -> float:
        """Run a kernel, but give up between two launches once it is far behind the plain loop."""
        assert contender.kernel is not None
        began = time.perf_counter()
        allowed = _HOPELESS * self._plain.best.get(length, math.inf) + BUDGET_SECONDS
        if self._device.is_emulated:
            allowed = math.inf

        def should_stop() -> bool:
            return self._should_stop() or time.perf_counter() - began > allowed

        count = len(self._outline.lowered.program.outputs)
        try:
            run = replay(
                contender.kernel,
                self._stream,
                length.inputs,
                count,
                allocate,
                should_stop,
                self._scratch,
            )
        except InterruptedError:
            if self._should_stop():
                raise
            contender.best.setdefault(length, time.perf_counter() - began)
            raise _Overtaken from None
        if run.steps < length.steps:
            self._stopped_early = True
        return run.seconds

    def _check(self, kernel: _Contender, length: _Length) -> str:
        """Return how a kernel's results differ from the plain loop's, or "" if they agree."""
        if self._traits.draws_numbers:
            return ""

        def results(of_length: _Length) -> tuple[Outputs, Outputs]:
            for contender in self._plain, kernel:
                if contender.last_length is not of_length:
                    self._run(contender, of_length)
            return self._download(self._plain), self._download(kernel)

        def nudged_results(seed: int) -> tuple[Outputs, Outputs]:
            inputs, _memory = self._nudged(length.inputs, seed)
            return results(_Length(inputs, length.sizes, length.steps))

        try:
            return agreement.disagreement(
                *results(length), nudged_results, rounds_coarsely=self._traits.rounds_coarsely
            )
        except (_Overtaken, NotFusable, ValueError, IndexError) as error:
            raise Inconclusive(str(error)) from None

    def _download(self, contender: _Contender) -> Outputs:
        """Return a contender's last outputs, or of a large one only the start, as a flat array."""
        arrays = []
        buffers = self._outline.lowered.program.outputs
        for buffer, (address, shape) in zip(buffers, contender.outputs, strict=True):
            dtype = buffer.dtype.numpy()
            max_size = _MAX_COMPARED_BYTES // dtype.itemsize
            array = np.empty(shape if math.prod(shape) <= max_size else max_size, dtype)
            self._device.download(array, address, self._stream)
            arrays.append(array)
        return arrays

    def _nudged(self, inputs: Sequence[Input], seed: int) -> tuple[list[Input], list[Memory]]:
        """Return inputs in which the caller's floats are nudged copies, and the copies' memory."""
        result, memory = list(inputs), []
        for number, buffer in enumerate(self._outline.lowered.program.inputs):
            address, shape = inputs[number]
            dtype = buffer.dtype.numpy()
            if number in self._constants or not agreement.is_float(dtype) or 0 in shape:
                continue
            array = np.empty(shape, dtype)
            self._device.download(array, address, self._stream)
            array = agreement.nudged(array, seed)
            memory.append(self._device.allocate(array.nbytes, self._stream))
            self._device.copy(memory[-1].ptr, array.ctypes.data, array.nbytes, self._stream)
            result[number] = Input(memory[-1].ptr, shape)
        return result, memory


class _Overtaken(Exception):
    """A kernel was stopped, as it had taken much longer than the plain loop."""


def _in_order_of_merit(kernels: list[_Contender], times: dict[str, float]) -> list[_Contender]:
    """Return the kernels that beat the plain loop, with the one to prefer first."""

    def merit(kernel: _Contender) -> float:
        advantage = _MIN_GAIN_OVER_FAVOURITE if kernel is kernels[0] else 1
        return times[kernel.name] / advantage

    max_seconds = times[PLAIN] / _MIN_GAIN_OVER_PLAIN
    return sorted((x for x in kernels if times.get(x.name, math.inf) <= max_seconds), key=merit)
