"""Takes a run through its spans: it explains faults, adds fuel, and keeps each launch short."""

import time
from collections import defaultdict
from collections.abc import Callable

from .. import launch
from ..ir.shapes import value
from .executor import Executor
from .job import Job
from .plan import Area

_GROWTH = 4
_BRIEF, _LONG = 0.05, 0.5  # seconds; launches after the first are kept between these


def drive(job: Job, executor: Executor, should_stop: Callable[[], bool]) -> None:
    plan, fuel, room = job.first_plan, job.fuel, launch.ROOM
    pieces: dict[int, list[tuple[int, int]]] = defaultdict(list)
    held, started = [], time.perf_counter()
    while True:
        if should_stop():
            raise InterruptedError(f"the loop was stopped after {plan.first:,} steps")
        began = time.perf_counter()
        status = executor.span(plan)
        took, span = time.perf_counter() - began, plan.last - plan.first
        if status["fault"]:
            fault = job.loaded.faults[int(status["fault"]) - 1]
            limit = value(fault.limit, job.sizes)
            raise fault.error(fault.message.format(value=int(status["value"]), limit=limit))
        if took > _LONG:
            span = -(-span // _GROWTH)
        if status["starved"]:  # The launch changed nothing that it reads, so it can run again.
            fuel *= 2
            plan = job.plan(plan.first, span, fuel, room)
            continue
        if plan.complete or (plan.stops and not status["go"]):
            break
        for k, nbytes in job.step_bytes.items():
            if source := plan.outputs[k].source:
                pieces[k].append((executor.address(source), nbytes * (plan.last - plan.first)))
        held.append(executor.areas.get(Area.PIECE))
        executor.resume()
        room = max(room, (_GROWTH - 1) * plan.last * sum(job.step_bytes.values()))
        plan = job.plan(plan.last, span * (_GROWTH if took < _BRIEF else 1), fuel, room)
    steps = int(status["steps"]) if plan.stops else plan.last
    executor.deliver(plan, lambda k: job.shape(k, steps), pieces)
    if plan is not job.first_plan and time.perf_counter() - started < launch.SECONDS:
        job.learn(steps, fuel)
