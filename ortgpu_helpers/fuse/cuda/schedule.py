"""What every schedule is given, and how its code becomes a kernel."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...device.base import Limits
from .. import cxx, kernel
from ..backend import Candidate
from ..cxx import TYPES
from ..cxx.prelude import prelude
from ..ir import program
from ..ir.expr import TRUE, Buffer
from ..ir.program import NotFusable, Program
from ..ir.shapes import Values
from ..kernel import ENTRY, KernelSource, Parameter, Role
from . import cost
from .code import Code, preamble
from .geometry import GeometryFormula, TableGeometry, first_step

# A multiply and an add of different nodes must round as they do in ORT.
OPTIONS = ("--fmad=false", "--ftz=false")
MOST_PARAMETERS = 4000  # within 32,764 bytes
_MAX_INLINE = 400  # statements
_PLATFORM = """\
#define FUNCTION __device__ __forceinline__
#define SHARED_FUNCTION __device__ __noinline__"""


@dataclass(frozen=True)
class ScheduleInput:
    original: Program
    """As it was lowered, with the node's inputs and outputs."""
    program: Program
    """What is to be scheduled. It can resume."""
    card: Limits
    """For source and for estimates."""
    multiprocessors: int
    """For launches. An emulator has fewer than the card that it stands for."""
    parallel_scan: bool = True
    prefix: str = ""
    """For the names of scratch, where kernels must not share it."""

    _derived: dict[object, Program] = field(default_factory=dict, init=False)

    def derived(self, change: Callable[[Program], Program]) -> Program:
        """For passes that several schedules start with."""
        if change not in self._derived:
            self._derived[change] = change(self.program)
        return self._derived[change]

    def require_short(self) -> None:
        if self.program.loop.growing:
            raise NotFusable("its state grows")
        if sum(1 for _ in program.walk(self.program.block)) > _MAX_INLINE:
            raise NotFusable(f"it has over {_MAX_INLINE} statements, too many for one function")


def headers(block: program.Block, tensor_cores: bool = False) -> list[str]:
    names = ("group.cuh", "tensor.cuh")[: 1 + tensor_cores]
    return [*prelude(block, _PLATFORM), *(cxx.header(name, str(__package__)) for name in names)]


def mean_step(loop_program: Program, values: Values, seconds: Callable[[Values], float]) -> float:
    """Where sizes grow, the first step may be unlike the rest, as it takes a whole prompt."""
    usual = seconds(values)
    if not loop_program.loop.growing:
        return usual
    return usual + (seconds(first_step(loop_program.loop.growing, values)) - usual) / max(
        values["last"], 1
    )


class Schedule(Candidate):
    """One kernel. The constructor raises `NotFusable` if the schedule does not apply."""

    geometry: GeometryFormula
    threads: int
    shared_bytes = 0
    min_resident = 1
    """On a multiprocessor. The assembler must leave room for so many blocks, and for no more."""
    penalty = 1.0
    """On its estimate. Each schedule is a kernel to compile, so later ones must win clearly."""

    def __init__(self, schedule_input: ScheduleInput) -> None:
        self.schedule_input, self.card = schedule_input, schedule_input.card

    @abstractmethod
    def cycles(self, values: Values) -> float:
        """Of a step, if memory were no limit."""

    @abstractmethod
    def write(self) -> tuple[Code, list[Parameter]]:
        """The kernel's body, and the parameters that are the schedule's own."""

    @abstractmethod
    def describe(self) -> Iterator[str]: ...

    def functions(self) -> list[str]:
        return []

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether the kernel needs `tensor.cuh`."""
        return False

    def __str__(self) -> str:
        return "\n".join(self.describe())

    def seconds(self, values: Values) -> float:
        self.geometry.check(values)
        loop_program, card = self.schedule_input.program, self.card

        def one(at: Values) -> float:
            return max(
                self.cycles(at) / card.hertz,
                cost.memory_seconds(self.schedule_input.original, card, at),
            )

        return self.penalty * mean_step(loop_program, values, one)

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        original, loop_program = self.schedule_input.original, self.schedule_input.program
        used, (code, own) = program.buffers(loop_program.block), self.write()
        parameters = kernel.number_parameters(original, loop_program.block)
        if code.is_fuelled or code.faults or loop_program.loop.go != TRUE:
            own.append(Parameter("status", Role.STATUS))
        parameters += [*dict.fromkeys(own), *kernel.buffer_parameters(original, used)]
        direct, listed = parameters[:MOST_PARAMETERS], parameters[MOST_PARAMETERS:]
        table = Parameter(f"{self.schedule_input.prefix}listed", Role.WORK, 8 * len(listed))
        direct += [table] * bool(listed)
        functions = self.functions()
        bounds = f"{self.threads}, {self.min_resident}"
        lines = [
            *headers(loop_program.block, self.uses_tensor_cores),
            *functions,
            *(_table(buffer) for buffer in used if buffer.kind == "table"),
            *(
                f"#define {p.name} (({_c_type(p)})((const u64*){table.name})[{k}])"
                for k, p in enumerate(listed)
            ),
            f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}(',
            ",\n".join(f"    {_c_type(p, '__restrict__')} {p.name}" for p in direct) + ") {",
            *(
                line if line[0] == "#" else f"  {line}"
                for line in preamble(self.threads) + code.lines
            ),
            "}\n",
        ]
        size = self.threads, self.shared_bytes
        main = KernelSource("\n".join(lines), OPTIONS, (*direct,), self.scope, self.geometry, *size)
        starts = range(0, len(listed), MOST_PARAMETERS)
        return [*(self._lister(table, listed, start) for start in starts), main]

    def _lister(self, table: Parameter, listed: list[Parameter], start: int) -> KernelSource:
        """A kernel that puts parameters in a table, as one launch cannot take them all."""
        some = listed[start : start + MOST_PARAMETERS]
        names = "".join(f", Word a{k}" for k in range(len(some)))
        stores = "".join(f"  to[{start + k}] = a{k};\n" for k in range(len(some)))
        text = "using Word = unsigned long long;\n"
        text += f'extern "C" __global__ void {ENTRY}(Word* to{names}) {{\n{stores}}}\n'
        return KernelSource(text, OPTIONS, (table, *some), self.scope, TableGeometry(self.geometry))


def _table(buffer: Buffer) -> str:
    """Return the definition of a table in device memory, and of a pointer of its type to it."""
    name = buffer.name
    bits = cxx.table(buffer, "static __device__ const __align__(16)", f"{name}_bits")
    return f"{bits}\n#define {name} ((const {TYPES[buffer.dtype]}*){name}_bits)"


def _c_type(parameter: Parameter, alone: str = "") -> str:
    """`alone` marks a pointer through which nothing is read that the kernel also writes."""
    if buffer := parameter.buffer:
        pointer = f"{'const ' * (buffer.kind == 'input')}{TYPES[buffer.dtype]}*"
        return pointer if buffer.kind == "local" else f"{pointer} {alone}".rstrip()
    kinds = {Role.NUMBER: "const i64", Role.SEED: "const i64", Role.STATUS: "Status*"}
    return kinds.get(parameter.role, "char*")
