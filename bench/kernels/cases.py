"""What is timed.

The `hptt` group of cases.json is the 57-case suite of HPTT (Paul Springer, Tong Su and Paolo
Bientinesi; github.com/springer13/hptt), turned from column-major to C order.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortgpu_helpers.device.views import contiguous_strides
from ortgpu_helpers.moves.plan import checks, concatenate, stack, transpose
from ortgpu_helpers.moves.plan.launch import Pointers, Step
from ortgpu_helpers.moves.plan.tuning import DEFAULT, WIDTHS, Tuning

SUITE = Path(__file__).with_name("cases.json")
TINY = Path(__file__).with_name("tiny.json")
Shape = tuple[int, ...]
_TYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    dtype: str = "float32"
    group: str = "own"
    shape: Sequence[int] = ()  # of a transpose's input, or of each input of a stack
    perm: Sequence[int] | None = None
    count: int = 1
    shapes: Sequence[
        Sequence[int]
    ] = ()  # of a concatenate, each `counts` times, all `repeat` times
    counts: Sequence[int] = ()
    repeat: int = 1
    axis: int = 0
    offset_bytes: int = 0  # of each input, past a 256-byte boundary
    pad_last: int = 0  # items left out at the end of each input's rows

    def __post_init__(self) -> None:
        if self.op not in ("transpose", "concatenate", "stack"):
            raise ValueError(f"op must be transpose, concatenate or stack, not {self.op!r}")
        if self.itemsize not in WIDTHS or self.offset_bytes % self.itemsize:
            raise ValueError(f"{self.dtype} at offset {self.offset_bytes} cannot be timed")
        if not all(self.inputs) or self.nbytes <= 0 or (self.op == "stack" and self.pad_last):
            raise ValueError(f"{self.name} needs a shape with items in it, contiguous for a stack")

    @cached_property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def opaque_type(self) -> np.dtype[Any]:
        """Every contender moves this in place of `dtype`, so that random bits are never NaNs."""
        return np.dtype(_TYPES[self.itemsize])

    @cached_property
    def inputs(self) -> list[Shape]:
        if self.op != "concatenate":
            return [tuple(self.shape)] * self.count
        pairs = zip(self.shapes, self.counts or [1] * len(self.shapes), strict=True)
        return [tuple(shape) for shape, count in pairs for _ in range(count)] * self.repeat

    @cached_property
    def strides(self) -> list[Shape]:
        padded = {s: (*s[:-1], s[-1] + self.pad_last) for s in set(self.inputs)}
        known = {s: contiguous_strides(whole, self.itemsize) for s, whole in padded.items()}
        return [known[shape] for shape in self.inputs]

    @cached_property
    def nbytes(self) -> int:
        return self.itemsize * sum(map(prod, self.inputs))

    @property
    def axes(self) -> Shape:
        rank = len(self.shape)
        return tuple(a % rank for a in self.perm) if self.perm else tuple(range(rank))[::-1]

    @property
    def output_shape(self) -> Shape:
        if self.op == "transpose":
            return tuple(self.shape[axis] for axis in self.axes)
        if self.op == "stack":
            return (self.count, *self.shape)
        shape = list(self.inputs[0])
        shape[self.axis] = sum(one[self.axis] for one in self.inputs)
        return tuple(shape)

    @cached_property
    def pool(self) -> tuple[NDArray[np.uint64], int]:
        """Where the inputs start, shuffled and apart in one pool, and the pool's size."""
        pairs = zip(self.inputs, self.strides, strict=True)
        sizes = np.array([shape[0] * strides[0] for shape, strides in pairs])
        order = np.random.default_rng(0).permutation(len(sizes))
        slots = (sizes[order] + self.offset_bytes + 511) // 256 * 256
        starts = np.empty(len(sizes), np.uint64)
        starts[order] = np.cumsum(slots) - slots + self.offset_bytes
        return starts, int(slots.sum())

    def arguments(self, pool: int, dst: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For the function of `raw` that `op` names."""
        srcs = self.pool[0] + np.uint64(pool)
        if self.op == "stack":
            return (srcs, dst, self.nbytes // self.count), {}
        if self.op == "transpose":
            perm = self.perm and tuple(self.perm)
            call = int(srcs[0]), dst, self.inputs[0], perm, self.itemsize
            return call, {"src_strides": self.strides[0]}
        return (srcs, dst, self.inputs, self.axis, self.itemsize), {"src_strides": self.strides}

    def steps(
        self, pool: int = 1 << 44, dst: int = 1 << 45, tuning: Tuning = DEFAULT
    ) -> tuple[list[Step], Pointers]:
        """The plan under some tuning. The default addresses are for planning alone."""
        arguments, strides = self.arguments(pool, dst)
        call = (*arguments, *strides.values())
        planner: Callable[[Tuning], list[Step]]
        if self.op == "stack":
            srcs, _, nbytes, least = checks.stack(*call)
            planner = partial(stack.steps, self.count, nbytes, least)
        elif self.op == "transpose":
            moved, srcs, _ = checks.transpose(*call)
            least = checks.alignment(int(srcs[0]))
            planner = partial(transpose.steps, moved, least, checks.alignment(dst))
        else:
            joined, srcs, _, least = checks.concatenate(*call)
            planner = partial(concatenate.steps, joined, least, checks.alignment(dst))
        return planner(tuning), srcs


def load(path: Path) -> list[Case]:
    return [Case(**fields) for fields in json.loads(path.read_text(encoding="utf-8"))]


def quick(cases: Iterable[Case]) -> list[Case]:
    """The first, middle and last case of each group, short of a gigabyte."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        if case.nbytes < 1 << 30:
            groups.setdefault(case.group, []).append(case)
    return [g[i] for g in groups.values() for i in sorted({0, len(g) // 2, len(g) - 1})]
