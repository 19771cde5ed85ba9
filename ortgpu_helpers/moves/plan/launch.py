"""The results of planning.

The planners give `Step`s, which hold no address and so can be cached. `bind` takes steps and the
addresses of one call, and gives the `Plan` of `Launch`es that users see.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...device import interop
from .variants import Variant

Pointers: TypeAlias = "array[int] | NDArray[np.uint64]"

_ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Launch:
    """One kernel launch, with its arguments as `cupy.RawKernel` takes them."""

    source: str = field(repr=False)
    options: tuple[str, ...]
    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    args: tuple[np.generic, ...] = field(repr=False)
    why: str

    @property
    def kernel(self) -> Any:
        """The `cupy.RawKernel` of `source`. No other part of a plan needs CuPy."""
        return interop.raw_kernel(self.source, self.options, self.entry)

    def __call__(self) -> None:
        """Queue the launch on CuPy's current stream."""
        self.kernel(self.grid, self.block, self.args, shared_mem=self.shared_bytes)


class Step(NamedTuple):
    """A launch without its addresses.

    Every kernel takes a table of input addresses, the output's address and a geometry.
    """

    family: str
    width: int
    """The width that the kernel is compiled for, or 0 for `pieces`, which serves any."""
    variant: Variant
    grid: tuple[int]
    block: tuple[int]
    geometry: np.void
    why: str
    """The reason for this kernel, as a printed plan shows it."""
    shared_bytes: int = 0
    table: int = 1
    """The number of addresses that the kernel's table holds."""
    first_input: int = 0
    inputs: int = 1
    """The step takes this many of the call's inputs, from `first_input` on."""
    dst_offset: int = 0
    """Where the step starts in the output, in bytes."""

    def args(self, srcs: Pointers, dst: int) -> tuple[np.generic, ...]:
        """Return the kernel's arguments, given the addresses of the whole call."""
        output = np.uint64(dst + self.dst_offset)
        if self.table == 1:
            return np.uint64(srcs[self.first_input]), output, self.geometry
        addresses = srcs[self.first_input : self.first_input + self.inputs].tobytes()
        return np.void(addresses.ljust(_ADDRESS_BYTES * self.table, b"\0")), output, self.geometry


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches that do one call. Printing it says which kernel runs, and why."""

    task: str
    launches: tuple[Launch, ...]

    def _summary(self) -> Iterator[tuple[str, str, str, str]]:
        """Yield the kernel, constants, size and reason of each run of similar launches."""
        by_kernel = groupby(self.launches, lambda launch: (launch.entry, launch.why))
        for (entry, why), group in by_kernel:
            launches = list(group)
            constants = " ".join(option.removeprefix("-D") for option in launches[0].options)
            blocks = sum(launch.grid[0] for launch in launches)
            size = f"{blocks:,} x {launches[0].block[0]} threads"
            if len(launches) > 1:
                size += f" in {len(launches):,} launches"
            yield entry, constants, size, why

    def __repr__(self) -> str:
        lines = [
            f"  {entry} ({constants}), {size}: {why}"
            for entry, constants, size, why in self._summary()
        ]
        return "\n".join([self.task, *(lines or ["  nothing to move"])])

    def _repr_html_(self) -> str:
        rows = "<tr><th>kernel</th><th>constants</th><th>size</th><th>why</th></tr>"
        for line in self._summary():
            cells = "".join(f"<td>{escape(text)}</td>" for text in line)
            rows += f"<tr>{cells}</tr>"
        return f"<table><caption>{escape(self.task)}</caption>{rows}</table>"


def bind(task: str, steps: Sequence[Step], srcs: Pointers, dst: int) -> Plan:
    """Return the plan that runs `steps` on these addresses. `task` becomes its heading."""
    launches = (
        Launch(
            source=step.variant.source,
            options=step.variant.options,
            entry=step.variant.entry,
            grid=step.grid,
            block=step.block,
            shared_bytes=step.shared_bytes,
            args=step.args(srcs, dst),
            why=step.why,
        )
        for step in steps
    )
    return Plan(task, tuple(launches))
