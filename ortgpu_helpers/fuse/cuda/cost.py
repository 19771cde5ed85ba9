"""A rough model of a GPU, for choices that no analysis can settle. It is reasoned, not measured."""

from ...device.base import Limits
from ..backend import Lowered
from ..ir.program import Loop
from ..ir.shapes import Values, value
from ..passes import work
from .schedule import Schedule

_NODE, _ITERATION = 5e-6, 15e-6  # seconds for ORT to launch a node, and to end an iteration
_BARRIER = {"thread": 0, "block": 60, "grid": 3000}  # cycles
_TURN = 600  # cycles for one scattered update
_LANES = 16  # operations a cycle that a multiprocessor gets through in generated code


def seconds(schedule: Schedule, limits: Limits, values: Values) -> float:
    body, scope = schedule.row.loop.body, schedule.team.scope
    each, rows = value(work.operations(body), values), schedule.row_count(values)
    units = limits.multiprocessors
    cycles: float = each * max(rows, 1) / (units * _LANES)
    if scope == "thread":
        return max(cycles / 8, 0 if schedule.steps_are_rows else each / 64) / limits.hertz
    if schedule.steps_are_rows:
        return cycles / 2 / limits.hertz + 1e-12
    if scope == "block":
        cycles = max(cycles, each / _LANES)
    else:
        cycles *= 2
    for found, times in work.repeats(body):
        if isinstance(found, Loop) and found.scatters:
            cycles += _TURN * value(times * work.trips(found), values)
    return (cycles + 2 * _BARRIER[scope]) / limits.hertz


def step_by_step(lowered: Lowered, limits: Limits, values: Values) -> tuple[float, str]:
    body = lowered.program.loop.body
    products, others = (
        value(count(body), values) for count in (work.multiply_adds, work.operations)
    )
    rate = 40 * limits.multiprocessors * limits.hertz
    why = (
        f"its matrix products are large ({products:,} multiply-adds a step), "
        "so they should be faster step by step on cuBLAS"
        if products > others / 4
        else "it scatters, or reduces to a few values, along an axis so long "
        "that ORT's kernels should be faster step by step"
    )
    launches = _ITERATION + lowered.nodes * _NODE
    return launches + products / rate + 12 * (others - products) / limits.bandwidth, why
