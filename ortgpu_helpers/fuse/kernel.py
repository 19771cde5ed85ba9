"""The description of a generated kernel, which a back end gives to the runtime.

A `KernelSource` has the kernel's text, its parameters and the shape of its launch. Each parameter
has a `Role`, from which the runtime knows what to pass, so the runtime never reads the text. The
functions here list the parameters that a program needs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from .. import symbolic as sym
from ..symbolic import Int
from .ir import program
from .ir.expr import Buffer
from .ir.program import Assign, Block, Loop, Program
from .ir.shapes import FIRST, FUEL, KEEP, LAST, SEED, STOP, Values, capacity_bytes

ENTRY = "fused_loop"
"""The name of the entry function in every generated source."""

STATUS = np.dtype(
    [(name, "i8") for name in ("steps", "go", "starved", "value")]
    + [(name, "u8") for name in ("fault", "arrivals")]
)
"""The struct in which a launch reports to the host. It starts as zeros.

- `steps` and `go` are the counter and the condition at the end of a loop that may stop early.
- `starved` is 1 if the launch ended because it was stopped, or had spent its fuel.
- `fault` is the number of the fault that was reported, from 1, and `value` goes into its message.
- `arrivals` is the counter of the barrier between a grid's blocks. The host does not read it.
"""


class Role(Enum):
    """What the runtime passes for a parameter. Buffers are passed in the order of their roles."""

    INPUT = auto()  # the address of the node's input `number`
    OUTPUT = auto()  # the address of the node's output `number`
    RESUME = auto()  # the address at which the previous launch left the state `number`
    SAVE = auto()  # the address at which to leave the state `number` for the next launch
    WORK = auto()  # scratch memory for one span, which that span's kernels share by name
    PACKED = auto()  # memory that a `once` kernel fills from constant inputs
    STATUS = auto()  # the address of the `STATUS` struct
    NUMBER = auto()  # the value of the formula `amount`
    SEED = auto()  # a number that is new in each run


class Parameter(NamedTuple):
    """One argument of a kernel. Each takes eight bytes, and is an address or an integer."""

    name: str
    role: Role
    amount: Int = 0
    """The value of a number, or the size in bytes of the memory at an address."""
    number: int = 0
    """Which input, output or state this is, for the roles that have several."""
    buffer: Buffer | None = None


class Geometry(NamedTuple):
    """The grid of one launch. In a `cooperative` one, all the blocks must be resident at once."""

    blocks: int
    cooperative: bool = False
    values: Values = MappingProxyType({})
    """The values of further symbols, which the amounts of this kernel's parameters may use."""


class GeometryRule(Protocol):
    """Gives a kernel's grid for any sizes. It is plain data, so that it can be pickled."""

    def check(self, values: Values) -> None:
        """Raise `NotFusable` if the kernel does not take a run of these sizes."""

    def __call__(self, values: Values, resident: int) -> Geometry:
        """Return the grid for a span, on a device that holds `resident` blocks at once."""


@dataclass(frozen=True, eq=False)
class KernelSource:
    """A kernel's source, with all that is needed to compile it and to launch it."""

    text: str = field(repr=False)
    options: tuple[str, ...]
    """The compiler's flags."""
    parameters: tuple[Parameter, ...]
    scope: str
    """The unit that runs one row, such as "thread" or "block", as reports name it."""
    geometry: GeometryRule
    threads: int = 1
    """The number of threads in each block."""
    shared_bytes: int = 0
    once: bool = False
    """Whether this kernel packs constant inputs, and so is launched only before the first run."""


def buffer_parameters(loop_program: Program, used: Iterable[Buffer]) -> list[Parameter]:
    """Return a parameter for each input, output and packed buffer among those `used`.

    An input or output that neither belongs to the node nor carries a state is scratch memory,
    through which one kernel of a span passes values to another.
    """
    node_roles: Mapping[Buffer, tuple[Role, int]] = {
        **{buffer: (Role.OUTPUT, k) for k, buffer in enumerate(loop_program.outputs)},
        **{buffer: (Role.INPUT, k) for k, buffer in enumerate(loop_program.inputs)},
    }
    parameters = []
    for buffer in used:
        if buffer.kind == "packed":
            role, number = Role.PACKED, 0
        elif buffer.kind not in ("input", "output"):
            continue
        elif buffer.state is not None:
            role = Role.RESUME if buffer.kind == "input" else Role.SAVE
            number = buffer.state
        else:
            role, number = node_roles.get(buffer, (Role.WORK, 0))
        parameters.append(Parameter(buffer.name, role, capacity_bytes(buffer), number, buffer))
    return sorted(parameters, key=lambda p: (p.role.value, p.number, p.name))


def free_symbols(block: Block) -> list[str]:
    """Return the names of the symbols that a block uses, other than its own counters and axes."""
    bound: set[sym.Symbol] = set()
    for statement in program.walk(block):
        if isinstance(statement, Assign):
            bound.update(axis.symbol for axis in program.all_axes(statement))
        elif isinstance(statement, Loop):
            bound.add(statement.counter.symbol)
    free = program.symbols(block) - bound
    return sorted({symbol.name for symbol in free}, key=lambda name: (len(name), name))


def number_parameters(loop_program: Program, block: Block) -> list[Parameter]:
    """Return the integer parameters of a kernel that runs `block`, which is part of the program.

    They are the sizes of the inputs, the capacity of each growing size, the numbers that control a
    launch, and the seed if the block draws random numbers.
    """
    input_sizes = [size for buffer in loop_program.inputs for size in buffer.shape]
    names = sorted({symbol.name for size in input_sizes for symbol in sym.symbols(size)})
    names += (str(size.capacity) for size in loop_program.loop.growing)
    names += map(str, (FIRST, LAST, KEEP, FUEL, STOP))
    parameters = numbers(names)
    if str(SEED) in free_symbols(block):
        parameters.append(Parameter(str(SEED), Role.SEED))
    return parameters


def numbers(names: Iterable[str]) -> list[Parameter]:
    """Return a parameter for each name, which takes the value of the symbol of that name."""
    return [Parameter(name, Role.NUMBER, sym.symbol(name)) for name in names]
