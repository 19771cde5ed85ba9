"""Takes a run through as many launches as it needs, each short enough for a stop to get through.

The shim finishes a warm run that needs one launch. Any other run comes here: one that has more
steps than its first span, whose inner loops spent their fuel, or whose kernel reported a fault.
"""

import time
from collections import defaultdict
from collections.abc import Callable

from .. import launch
from ..ir.shapes import value
from .executor import Executor
from .job import Job
from .plan import LaunchPlan
from .watch import Watch

_GROWTH = 4  # A span, a piece or the fuel changes by this factor, so that a few launches settle it.
_BRIEF_SECONDS = 0.05  # After a shorter launch the span grows, which keeps it under the next limit.
_LONG_SECONDS = 0.25  # After a longer launch the span shrinks, so that a stop takes under 0.5 s.
_CHECKS_PER_FUEL = 16  # A watched kernel reads its stop word this much sooner than it would starve.


def drive(job: Job, plan: LaunchPlan, run: Executor, should_stop: Callable[[], bool]) -> bool:
    """Finish a run from its first `plan`, which the shim may have launched already.

    Return whether the job has learnt a better first plan for later runs.
    """
    started = time.perf_counter() - run.nanoseconds / 1e9
    driver = _Driver(job, run, should_stop)
    try:
        last_plan = driver.launch_all(plan)
        steps = run.status.steps if last_plan.stops else last_plan.last
        run.deliver(last_plan, job.output_shapes(steps), driver.pieces)
    finally:
        driver.release_pieces()
    if last_plan is plan:
        return False
    if time.perf_counter() - started < launch.SECONDS:
        fuel = job.pace.fuel * _GROWTH if driver.has_starved else job.pace.fuel
        job.learn_short_run(steps, min(fuel, launch.max_fuel()))
        return True
    if driver.has_starved:
        job.learn_long_inner_loops()
    return driver.has_starved


class _Driver:
    """The state of one run between its launches."""

    def __init__(self, job: Job, run: Executor, should_stop: Callable[[], bool]) -> None:
        self._job, self._run, self._should_stop = job, run, should_stop
        self._pace = job.pace
        self._piece_bytes = launch.ROOM
        self._watch: Watch | None = None
        self._piece_areas: list[int] = []
        self.pieces: dict[int, list[int]] = defaultdict(list)
        """For each gathered output, the address and the size of each earlier span's part."""
        self.has_starved = False

    def launch_all(self, plan: LaunchPlan) -> LaunchPlan:
        """Launch one span after another until the loop ends, and return the last one's plan."""
        if plan.watched:
            plan = self._start_watching(plan)
        if not self._run.spans:
            self._launch(plan)
        while True:
            self._raise_any_fault()
            status = self._run.status
            if status.starved:
                # The launch changed nothing that it reads, so its steps can be taken again.
                self.has_starved = True
                plan = self._start_watching(plan)
            elif plan.complete or (plan.stops and not status.go):
                return plan
            else:
                self._keep_pieces(plan)
                plan = self._next_span(plan)
            self._launch(plan)

    def release_pieces(self) -> None:
        """Give back the memory of the earlier spans' outputs."""
        for area in self._piece_areas:
            self._run.release(area)

    def _launch(self, plan: LaunchPlan) -> None:
        stopped = InterruptedError(f"the loop was stopped after {plan.first:,} steps")
        if self._should_stop():
            raise stopped
        if self._watch is None:
            self._run.span(plan)
            return
        self._watch.launch(self._run, plan, self._should_stop)
        if self._run.status.starved:
            raise stopped

    def _raise_any_fault(self) -> None:
        status = self._run.status
        if status.fault:
            fault = self._job.loaded.faults[status.fault - 1]
            limit = value(fault.limit, self._job.sizes)
            raise fault.error(fault.message.format(value=status.value, limit=limit))

    def _start_watching(self, plan: LaunchPlan) -> LaunchPlan:
        """Plan the same steps again, for a launch that only a stop can cut short."""
        self._watch = Watch(self._job.loaded.device)
        self._pace = self._pace._replace(
            span=max(plan.last - plan.first, 1),
            fuel=max(self._pace.fuel // _CHECKS_PER_FUEL, 1),
            stop_word=self._watch.stop_word,
        )
        return self._job.plan(plan.first, self._pace, self._piece_bytes)

    def _keep_pieces(self, plan: LaunchPlan) -> None:
        """Set aside what a finished span wrote of the gathered outputs, and keep its state."""
        steps = plan.last - plan.first
        for number, step_bytes in self._job.step_bytes.items():
            address = self._run.address(plan.outputs[number].source)
            self.pieces[number] += address, step_bytes * steps
        self._piece_areas.append(self._run.resume())

    def _next_span(self, plan: LaunchPlan) -> LaunchPlan:
        """Plan the steps after a finished span, going by how long that took."""
        span, seconds = plan.last - plan.first, self._run.nanoseconds / 1e9
        if seconds > _LONG_SECONDS:
            span = -(-span // _GROWTH)
        elif seconds < _BRIEF_SECONDS:
            span *= _GROWTH
        self._pace = self._pace._replace(span=span)
        gathered_bytes = plan.last * sum(self._job.step_bytes.values())
        self._piece_bytes = max(self._piece_bytes, (_GROWTH - 1) * gathered_bytes)
        return self._job.plan(plan.last, self._pace, self._piece_bytes)
