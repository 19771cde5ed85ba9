"""The few kernels of one program, each with its estimate."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...device.base import Limits
from ..backend import Backend, Candidate, Lowered
from ..ir import expr, program
from ..ir.expr import Buffer
from ..ir.program import ARG_OPS, Assign, Block, Program, Statement
from ..ir.shapes import Values, varies
from ..kernel import KernelSource
from ..passes import rows
from ..passes.resumable import resumable
from ..passes.work import operations
from . import cost, schedule, staging
from .render import render
from .schedule import Schedule


def _in_two_passes(block: Block) -> Block:
    """The place of an extreme is the least of the places that hold it."""
    found: list[Statement] = []
    for old in block:
        a = program.with_blocks(old, _in_two_passes)
        if isinstance(a, Assign) and a.reduce_op in ARG_OPS:
            best = Buffer(f"{a.target.name}_best", "local", a.value.dtype, a.target.shape)
            found.append(replace(a, target=best, reduce_op=ARG_OPS[a.reduce_op]))
            hit, (axis,) = a.value.equals(best[a.at]) | ~a.value.equals(a.value), a.reduce_axes
            place = expr.where(hit, axis.index, expr.index(axis.extent))
            a = replace(a, value=place, reduce_op="min")
        found.append(a)
    return tuple(found)


class _Launches(Candidate):
    def __init__(self, name: str, whole: Program, limits: Limits, *schedules: Schedule) -> None:
        self.name, self.scope = name, schedules[-1].team.scope
        self._whole, self._limits, self._schedules = whole, limits, schedules

    def seconds(self, values: Values) -> float:
        return sum(cost.seconds(each, self._limits, values) for each in self._schedules)

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return [render(self._whole, each, self._limits.multiprocessors) for each in self._schedules]

    def __str__(self) -> str:
        return "\nand then: ".join(map(str, self._schedules))


class CudaBackend(Backend):
    alignment = 16

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._found = WeakKeyDictionary[Lowered, dict[str, Candidate | str]]()

    def candidates(
        self, lowered: Lowered, values: Values, constants: Set[int]
    ) -> dict[str, Candidate | str]:
        if lowered not in self._found:
            self._found[lowered] = {
                name: found
                if isinstance(found, str)
                else _Launches(name, lowered.program, self.limits, *found)
                for name, found in self._schedules(
                    resumable(lowered.program.map(_in_two_passes))
                ).items()
            }
        return self._found[lowered]

    def _schedules(self, whole: Program) -> dict[str, list[Schedule] | str]:
        thread, room = (
            schedule.for_thread(*rows.split(whole, leading_only=False)),
            self.limits.shared_bytes,
        )
        axes, row = rows.split(whole, leading_only=True)
        parts = None if schedule.stateless(row) else staging.early_products(row, axes)
        if (
            any(map(varies, (n for b in program.buffers(whole.block) for n in b.shape)))
            or whole.loop.growing
        ):
            return {"grid": [schedule.for_grid(whole)]}
        sized = axes or schedule.stateless(row) or isinstance(operations(row.loop.body), int)
        if not sized:
            return {
                "thread": [thread] if thread else "it has no rows",
                "grid": [schedule.for_grid(whole)],
            }
        return {
            "thread": [thread]
            if thread
            else "a row is too large for a thread, or of no fixed size",
            "products first": [schedule.for_block(axes, part, room) for part in parts[:2]]
            if parts
            else "no product is free of the state",
            "block": [schedule.for_block(axes, row, room)],
            "grid": [schedule.for_grid(whole)],
        }

    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        return cost.step_by_step(lowered, self.limits, values)
