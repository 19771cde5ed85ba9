"""What planning gives: steps, which hold no address and are cached, and plans, which do."""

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
        """The `cupy.RawKernel` of `source`. Of all that a plan offers, only this needs CuPy."""
        return interop.raw_kernel(self.source, self.options, self.entry)

    def __call__(self) -> None:
        """Queue it on CuPy's current stream."""
        self.kernel(self.grid, self.block, self.args, shared_mem=self.shared_bytes)


class Step(NamedTuple):
    """A launch, less its addresses. Every kernel takes its inputs, the output and a geometry."""

    variant: Variant
    grid: tuple[int]
    block: tuple[int]
    geometry: np.void
    why: str
    shared_bytes: int = 0
    table: int = 1  # the addresses that the kernel has room for
    first: int = 0  # the inputs that it takes
    inputs: int = 1
    offset: int = 0  # where it starts in the output

    def args(self, srcs: Pointers, dst: int) -> tuple[np.generic, ...]:
        if self.table == 1:
            return np.uint64(srcs[self.first]), np.uint64(dst + self.offset), self.geometry
        inputs = srcs[self.first : self.first + self.inputs].tobytes().ljust(8 * self.table, b"\0")
        return np.void(inputs), np.uint64(dst + self.offset), self.geometry


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches that do one call. Printing it says which kernel runs, and why."""

    task: str
    launches: tuple[Launch, ...]

    def _lines(self) -> Iterator[tuple[str, str, str, str]]:
        for (entry, why), group in groupby(self.launches, lambda one: (one.entry, one.why)):
            first, *others = group
            blocks = sum(launch.grid[0] for launch in (first, *others))
            size = f"{blocks:,} x {first.block[0]} threads"
            if others:
                size += f" in {len(others) + 1:,} launches"
            yield entry, " ".join(option.removeprefix("-D") for option in first.options), size, why

    def __repr__(self) -> str:
        lines = ["  {} ({}), {}: {}".format(*line) for line in self._lines()]
        return "\n".join([self.task, *(lines or ["  nothing to move"])])

    def _repr_html_(self) -> str:
        head = "<tr><th>kernel</th><th>constants</th><th>size</th><th>why</th></tr>"
        cells = ("".join(f"<td>{escape(text)}</td>" for text in line) for line in self._lines())
        body = "".join(f"<tr>{row}</tr>" for row in cells)
        return f"<table><caption>{escape(self.task)}</caption>{head}{body}</table>"


def bind(task: str, steps: Sequence[Step], srcs: Pointers, dst: int) -> Plan:
    launches = (
        Launch(*s.variant, s.grid, s.block, s.shared_bytes, s.args(srcs, dst), s.why) for s in steps
    )
    return Plan(task, tuple(launches))
