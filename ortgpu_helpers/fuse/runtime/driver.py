"""Takes a run through its spans: it explains faults, adds fuel, and keeps each launch short."""

import time
from collections import defaultdict
from collections.abc import Callable

from .. import launch
from ..ir.shapes import value
from .executor import Executor
from .job import Job
from .plan import LaunchPlan

_GROWTH = 4
_BRIEF, _LONG = 0.05, 0.5  # seconds; launches after the first are kept between these


def drive(job: Job, plan: LaunchPlan, run: Executor, should_stop: Callable[[], bool]) -> bool:
    """`plan` is the first, which the shim may have launched. True if the job has a new first."""
    first, fuel, room, launched = plan, plan.fuel, launch.ROOM, bool(run.spans)
    pieces: dict[int, list[int]] = defaultdict(list)
    held, started = [], time.perf_counter() - run.nanoseconds / 1e9
    try:
        while True:
            if not launched:
                if should_stop():
                    raise InterruptedError(f"the loop was stopped after {plan.first:,} steps")
                run.span(plan)
            status, launched = run.status, False
            took, span = run.nanoseconds / 1e9, plan.last - plan.first
            if status.fault:
                fault = job.loaded.faults[status.fault - 1]
                limit = value(fault.limit, job.sizes)
                raise fault.error(fault.message.format(value=status.value, limit=limit))
            if took > _LONG:
                span = -(-span // _GROWTH)
            if status.starved:  # The launch changed nothing that it reads, so it can run again.
                fuel *= 2
                plan = job.plan(plan.first, span, fuel, room)
                continue
            if plan.complete or (plan.stops and not status.go):
                break
            for k, nbytes in job.step_bytes.items():
                pieces[k] += run.address(plan.outputs[k].source), nbytes * (plan.last - plan.first)
            held.append(run.resume())
            room = max(room, (_GROWTH - 1) * plan.last * sum(job.step_bytes.values()))
            plan = job.plan(plan.last, span * (_GROWTH if took < _BRIEF else 1), fuel, room)
        steps = status.steps if plan.stops else plan.last
        run.deliver(plan, job.shapes(steps), pieces)
    finally:
        for piece in held:
            run.release(piece)
    if learns := plan is not first and time.perf_counter() - started < launch.SECONDS:
        job.learn(steps, fuel)
    return learns
