"""A generated kernel, as the runtime sees it: its text, its typed parameters and its launch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from .. import symbolic as sym
from ..symbolic import Int
from .ir import program
from .ir.expr import Buffer
from .ir.program import Assign, Block, Loop, Program
from .ir.shapes import FIRST, FUEL, KEEP, LAST, SEED, STOP, Values, room

ENTRY = "fused_loop"

STATUS = np.dtype(
    [(name, "i8") for name in ("steps", "go", "starved", "value")]
    + [(name, "u8") for name in ("fault", "arrivals")]
)
"""What a launch tells the host. It starts as zeros. `arrivals` is for a grid's barrier."""


class Role(Enum):
    INPUT = auto()  # of the node, by number
    OUTPUT = auto()
    RESUME = auto()  # a state, by number, as the last launch left it
    SAVE = auto()
    WORK = auto()  # memory for one span, which kernels share by name
    PACKED = auto()  # memory that a `once` kernel fills from constant inputs
    STATUS = auto()
    NUMBER = auto()
    SEED = auto()  # a number that is new in each run


class Parameter(NamedTuple):
    """Eight bytes: an address, or else an integer."""

    name: str
    role: Role
    amount: Int = 0
    """A number's value; else the bytes at the address."""
    number: int = 0
    buffer: Buffer | None = None


class Geometry(NamedTuple):
    blocks: int
    cooperative: bool = False
    values: Values = MappingProxyType({})
    """Further symbols, which the amounts of this kernel's parameters may use."""


@dataclass(frozen=True, eq=False)
class KernelSource:
    text: str = field(repr=False)
    options: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    scope: str
    geometry: Callable[[Values, int], Geometry]
    """Given a span's values, and how many of its blocks the device can hold at once."""
    threads: int = 1
    shared_bytes: int = 0
    once: bool = False
    """It runs before the first run alone."""


def buffer_parameters(whole: Program, used: Iterable[Buffer]) -> list[Parameter]:
    """A parameter for each input and output among these. `whole` has the node's own."""
    own: Mapping[Buffer, tuple[Role, int]] = {
        **{buffer: (Role.OUTPUT, k) for k, buffer in enumerate(whole.outputs)},
        **{buffer: (Role.INPUT, k) for k, buffer in enumerate(whole.inputs)},
    }
    found = []
    for buffer in used:
        if buffer.kind == "packed":
            found.append(Parameter(buffer.name, Role.PACKED, room(buffer), 0, buffer))
        elif buffer.kind in ("input", "output"):
            role, number = own.get(buffer, (Role.WORK, 0))
            if buffer.state is not None:
                role, number = Role.RESUME if buffer.kind == "input" else Role.SAVE, buffer.state
            found.append(Parameter(buffer.name, role, room(buffer), number, buffer))
    return sorted(found, key=lambda p: (p.role.value, p.number, p.name))


def free_symbols(block: Block) -> list[str]:
    """The sizes that code for these statements needs, beside its own counters and axes."""
    own: set[sym.Symbol] = set()
    for statement in program.walk(block):
        if isinstance(statement, Assign):
            own.update(axis.symbol for axis in statement.axes + statement.reduce_axes)
        elif isinstance(statement, Loop):
            own.add(statement.counter.symbol)
    used = program.symbols(block) - own
    return sorted({symbol.name for symbol in used}, key=lambda name: (len(name), name))


def number_parameters(whole: Program, block: Block) -> list[Parameter]:
    """The input sizes, the span, and whatever else of the host's numbers the block needs."""
    sizes = {s.name for x in whole.inputs for size in x.shape for s in sym.symbols(size)}
    names = [*sorted(sizes), *(str(size.room) for size in whole.loop.growing)]
    found = numbers([*names, *map(str, (FIRST, LAST, KEEP, FUEL, STOP))])
    return found + [Parameter(str(SEED), Role.SEED)] * (str(SEED) in free_symbols(block))


def numbers(names: Iterable[str]) -> list[Parameter]:
    return [Parameter(name, Role.NUMBER, sym.symbol(name)) for name in names]
