"""Defines what every schedule is given and must provide, and builds its kernel from that."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...device.base import Limits
from .. import kernel
from ..backend import Candidate
from ..ir import program
from ..ir.expr import TRUE
from ..ir.program import NotFusable, Program
from ..ir.shapes import Values
from ..kernel import KernelSource, Parameter, Role
from . import cost, source
from .code import Code
from .geometry import GeometryFormula, TableGeometry, first_step

MAX_PARAMETERS = 4000  # of one launch. At 8 bytes each, they fit CUDA's limit of 32,764 bytes.
_MAX_INLINE = 400  # statements in one function. More would take too long to compile.

STATUS_PARAMETER = Parameter("status", Role.STATUS)


@dataclass(frozen=True)
class ScheduleInput:
    """A program, and the device to schedule it for."""

    original: Program
    """The program as it was lowered, which has the node's inputs and outputs."""
    program: Program
    """The program to schedule. It can resume where an earlier launch ended."""
    card: Limits
    """The card for which source is written and estimates are made."""
    multiprocessors: int
    """The number that launches are sized for. An emulator has fewer than its `card`."""
    parallel_scan: bool = True
    prefix: str = ""
    """It goes before the names of scratch buffers, which kernels would otherwise share."""

    _derived: dict[object, Program] = field(default_factory=dict, init=False)

    def derived(self, transform: Callable[[Program], Program]) -> Program:
        """Return `transform(self.program)`, which is computed once for all schedules."""
        if transform not in self._derived:
            self._derived[transform] = transform(self.program)
        return self._derived[transform]

    def require_single_function(self) -> None:
        """Raise `NotFusable` unless the program suits a kernel that is one plain function."""
        if self.program.loop.growing:
            raise NotFusable("its state grows")
        if sum(1 for _ in program.walk(self.program.block)) > _MAX_INLINE:
            raise NotFusable(f"it has over {_MAX_INLINE} statements, too many for one function")


def mean_step_seconds(
    loop_program: Program, values: Values, seconds: Callable[[Values], float]
) -> float:
    """Return the mean time of a step, given a function that prices any one step.

    Where sizes grow, the first step is priced by itself, as it may take a whole prompt.
    """
    usual, growing = seconds(values), loop_program.loop.growing
    if not growing:
        return usual
    return usual + (seconds(first_step(growing, values)) - usual) / max(values["last"], 1)


class Schedule(Candidate):
    """A candidate with one main kernel. Its constructor raises `NotFusable` if it cannot apply."""

    geometry: GeometryFormula
    """It gives the blocks of a launch, and has the checks that a run's sizes must pass."""
    threads: int
    shared_bytes = 0
    min_resident = 1
    """The assembler must leave registers for this many blocks on a multiprocessor."""
    penalty = 1.0
    """A factor on the estimate. Each schedule is a kernel to compile, so some must win clearly."""

    def __init__(self, schedule_input: ScheduleInput) -> None:
        self.schedule_input, self.card = schedule_input, schedule_input.card

    @abstractmethod
    def cycles(self, values: Values) -> float:
        """Return the cycles that a step would take if memory bandwidth were no limit."""

    @abstractmethod
    def write(self) -> tuple[Code, list[Parameter]]:
        """Return the kernel's body, and the parameters that only this schedule has."""

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """Yield the lines that `explain --stages` prints."""

    def functions(self) -> list[str]:
        """Return the lines that stand between the headers and the kernel's function."""
        return []

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether the kernel needs `tensor.cuh`."""
        return False

    def __str__(self) -> str:
        return "\n".join(self.describe())

    def seconds(self, values: Values) -> float:
        self.geometry.check(values)
        mean = mean_step_seconds(self.schedule_input.program, values, self._step_seconds)
        return self.penalty * mean

    def _step_seconds(self, values: Values) -> float:
        compute = self.cycles(values) / self.card.hertz
        return max(compute, cost.memory_seconds(self.schedule_input.original, self.card, values))

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        block = self.schedule_input.program.block
        code, extra_parameters = self.write()
        parameters = self._all_parameters(code, extra_parameters)
        direct, overflow = parameters[:MAX_PARAMETERS], parameters[MAX_PARAMETERS:]
        table_name = f"{self.schedule_input.prefix}listed"
        table = Parameter(table_name, Role.WORK, source.PARAMETER_BYTES * len(overflow))
        if overflow:
            direct.append(table)
        lines = [
            *source.headers(block, self.uses_tensor_cores),
            *self.functions(),
            *source.constant_tables(block),
            *source.parameter_macros(table, overflow),
            *source.entry_function(code, direct, self.threads, self.min_resident),
        ]
        main = KernelSource(
            text="\n".join(lines),
            options=source.OPTIONS,
            parameters=tuple(direct),
            scope=self.scope,
            geometry=self.geometry,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
        )
        return [*self._table_fillers(table, overflow), main]

    def _all_parameters(self, code: Code, extra: list[Parameter]) -> list[Parameter]:
        """Return the host's numbers, then the schedule's `extra` parameters, then the buffers."""
        original, loop_program = self.schedule_input.original, self.schedule_input.program
        if code.is_fuelled or code.faults or loop_program.loop.go != TRUE:
            extra = [*extra, STATUS_PARAMETER]
        return [
            *kernel.number_parameters(original, loop_program.block),
            *dict.fromkeys(extra),
            *kernel.buffer_parameters(original, program.buffers(loop_program.block)),
        ]

    def _table_fillers(self, table: Parameter, overflow: list[Parameter]) -> Iterator[KernelSource]:
        """Yield the kernels that put in a table those parameters that one launch cannot take."""
        for start in range(0, len(overflow), MAX_PARAMETERS):
            batch = overflow[start : start + MAX_PARAMETERS]
            text, geometry = source.table_filler(start, len(batch)), TableGeometry(self.geometry)
            yield KernelSource(text, source.OPTIONS, (table, *batch), self.scope, geometry)
