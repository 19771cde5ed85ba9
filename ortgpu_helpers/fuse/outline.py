"""Sums up a lowered loop for planning its runs, without the statements that do the work.

An `Outline` takes far less space than a program, so it can be kept on disk and loaded in a moment.
With a candidate's kernels it makes an `Executable`, which is all that the runtime needs.
"""

from dataclasses import dataclass, replace

from ..symbolic import Int
from .analysis import work
from .backend import Candidate, Lowered
from .ir.expr import TRUE
from .ir.program import Assign, Block, If, NotFusable, Program, loads
from .ir.shapes import Values, value
from .kernel import KernelSource


@dataclass(frozen=True, eq=False)
class Outline:
    """The buffers and sizes of a lowered loop, and a few facts about its statements."""

    lowered: Lowered
    """Its program has no statements."""
    operations: Int
    """The arithmetic of one step."""
    elementwise_operations: Int
    """The same without its matrix products."""
    fuel_needed: Int
    """The iterations that long inner loops make in one step."""
    fit_ignores_data: bool
    """Whether no tensor's value has a say in any check that can make a run unfit."""

    @staticmethod
    def of(lowered: Lowered) -> "Outline":
        program = lowered.program
        return Outline(
            lowered=replace(lowered, program=program.map(lambda _block: ())),
            operations=work.operations(program.loop.body),
            elementwise_operations=work.operations(
                tuple(x for x in program.loop.body if not (isinstance(x, Assign) and x.is_product))
            ),
            fuel_needed=work.fuel_needed(program.loop.body),
            fit_ignores_data=_fit_ignores_data(program),
        )

    @property
    def stops(self) -> bool:
        """Whether the loop may end before its trip count."""
        return self.lowered.program.loop.go != TRUE

    @property
    def may_be_unfit(self) -> bool:
        """Whether some step of a run may show that the program does not hold for that run.

        A slice that the program takes to have a fixed length may run off the end of its tensor,
        say. Such a run is "unfit", and goes step by step.
        """
        program = self.lowered.program
        if program.conditions:
            return True
        return any(fault.error is NotFusable for fault in program.faults.values())

    def trip_count(self, sizes: Values) -> int:
        return value(self.lowered.program.loop.counter.extent, sizes)

    def in_a_step(self, amount: Int, sizes: Values) -> int:
        """Return a formula's value in the middle of a run, or 1 if that is more."""
        steps = self.lowered.likely_steps(sizes)
        return max(value(amount, self.lowered.for_span(sizes, 0, steps, steps // 2)), 1)

    def step_operations(self, sizes: Values) -> int:
        return self.in_a_step(self.operations, sizes)


@dataclass(frozen=True, eq=False)
class Executable:
    """One candidate's kernels, with all that is needed to plan their launches."""

    name: str
    scope: str
    kernels: tuple[KernelSource, ...]
    alignment: int
    """The alignment, in bytes, that the kernels need of each input and output."""
    outline: Outline

    @staticmethod
    def of(candidate: Candidate, lowered: Lowered, alignment: int) -> "Executable":
        """Write a candidate's source, and drop what only the compiler needs."""
        kernels = tuple(candidate.kernels)
        return Executable(candidate.name, candidate.scope, kernels, alignment, Outline.of(lowered))


def _fit_ignores_data(program: Program) -> bool:
    def ignores_data(block: Block, under_data: bool) -> bool:
        for statement in block:
            reads_data = under_data or any(loads(statement))
            if isinstance(statement, Assign):
                fault = program.faults.get(statement.target)
                if reads_data and fault and fault.error is NotFusable:
                    return False
            elif isinstance(statement, If):
                if not ignores_data(statement.then + statement.otherwise, reads_data):
                    return False
            elif not ignores_data(statement.body, reads_data):
                return False
        return True

    return ignores_data(program.block, under_data=False)
