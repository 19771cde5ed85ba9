"""Reads the cases of the benchmark from JSON, and gives their layouts, arguments and plans.

The `hptt` group of cases.json is the 57-case suite of HPTT (Paul Springer, Tong Su and Paolo
Bientinesi; github.com/springer13/hptt), converted from column-major to C order.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortgpu_helpers.device.views import contiguous_strides
from ortgpu_helpers.moves.plan import checks, concatenate, stack, transpose
from ortgpu_helpers.moves.plan.launch import Pointers, Step
from ortgpu_helpers.moves.plan.tuning import DEFAULT, WIDTHS, Tuning

SUITE = Path(__file__).with_name("cases.json")
TINY = Path(__file__).with_name("tiny.json")
Shape = tuple[int, ...]
_OPAQUE_TYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


HUGE_BYTES = 1 << 30  # --quick and --sweep leave out cases of this size, which take too long.
UNUSED_POOL, UNUSED_DST = 1 << 44, 1 << 45  # Addresses for planning, which touches no memory.
# An output has guard bytes on either side. They, and the output, are filled with the poison byte
# before a check, so that a stray write or a missing one shows.
GUARD_BYTES, POISON = 256, 0xCD
_BLOCK_BYTES = 256  # Inputs are aligned as CUDA's allocator would align them.


class PoolLayout(NamedTuple):
    """The offset of each input in the one buffer that holds them all, and that buffer's size."""

    starts: NDArray[np.uint64]
    nbytes: int


@dataclass(frozen=True)
class Case:
    """One call to time. Its fields are the keys of an entry of cases.json, or of --case."""

    name: str
    op: str
    dtype: str = "float32"
    group: str = "own"
    shape: Sequence[int] = ()
    """The shape of a transpose's input, or of each input of a stack."""
    perm: Sequence[int] | None = None
    count: int = 1
    """The number of inputs of a stack."""
    shapes: Sequence[Sequence[int]] = ()
    """A concatenate has `counts[i]` inputs of `shapes[i]`, and that whole list `repeat` times."""
    counts: Sequence[int] = ()
    repeat: int = 1
    axis: int = 0
    offset_bytes: int = 0
    """Each input starts this far past a 256-byte boundary."""
    pad_last: int = 0
    """Each row of an input is followed by this many unused items."""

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
        """The type that contenders move in place of `dtype`, so that random bits survive intact."""
        return np.dtype(_OPAQUE_TYPES[self.itemsize])

    @cached_property
    def inputs(self) -> list[Shape]:
        """The shape of each input."""
        if self.op != "concatenate":
            return [tuple(self.shape)] * self.count
        pairs = zip(self.shapes, self.counts or [1] * len(self.shapes), strict=True)
        return [tuple(shape) for shape, count in pairs for _ in range(count)] * self.repeat

    @cached_property
    def strides(self) -> list[Shape]:
        """The strides of each input, in bytes."""
        padded = {s: (*s[:-1], s[-1] + self.pad_last) for s in set(self.inputs)}
        by_shape = {s: contiguous_strides(padded[s], self.itemsize) for s in padded}
        return [by_shape[shape] for shape in self.inputs]

    @cached_property
    def nbytes(self) -> int:
        return self.itemsize * sum(map(prod, self.inputs))

    @property
    def axes(self) -> Shape:
        """A transpose's permutation, with no negative entry. By default it reverses the axes."""
        rank = len(self.shape)
        return tuple(a % rank for a in self.perm) if self.perm else tuple(range(rank))[::-1]

    @property
    def moves_inner_axis(self) -> bool:
        """Whether this is a transpose that changes the innermost axis of more than one item."""
        if self.op != "transpose":
            return False
        long_axes = [axis for axis in self.axes if self.shape[axis] > 1]
        return bool(long_axes) and long_axes[-1] != max(long_axes)

    @property
    def output_shape(self) -> Shape:
        if self.op == "transpose":
            return tuple(self.shape[axis] for axis in self.axes)
        if self.op == "stack":
            return (self.count, *self.shape)
        shape = list(self.inputs[0])
        shape[self.axis] = sum(input_shape[self.axis] for input_shape in self.inputs)
        return tuple(shape)

    @cached_property
    def pool(self) -> PoolLayout:
        """Where the inputs lie in their pool. They are shuffled, with gaps between them."""
        pairs = zip(self.inputs, self.strides, strict=True)
        sizes = np.array([shape[0] * strides[0] for shape, strides in pairs])
        order = np.random.default_rng(0).permutation(len(sizes))
        blocks = (sizes[order] + self.offset_bytes + _BLOCK_BYTES - 1) // _BLOCK_BYTES
        # Each input gets whole blocks, and one more block as a gap.
        slots = (blocks + 1) * _BLOCK_BYTES
        starts = np.empty(len(sizes), np.uint64)
        starts[order] = np.cumsum(slots) - slots + self.offset_bytes
        return PoolLayout(starts, int(slots.sum()))

    def arguments(self, pool: int, dst: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments and keywords for the function of `raw` that `op` names."""
        srcs = self.pool.starts + np.uint64(pool)
        if self.op == "stack":
            return (srcs, dst, self.nbytes // self.count), {}
        if self.op == "transpose":
            perm = self.perm and tuple(self.perm)
            call = int(srcs[0]), dst, self.inputs[0], perm, self.itemsize
            return call, {"src_strides": self.strides[0]}
        return (srcs, dst, self.inputs, self.axis, self.itemsize), {"src_strides": self.strides}

    def steps(
        self, pool: int = UNUSED_POOL, dst: int = UNUSED_DST, tuning: Tuning = DEFAULT
    ) -> tuple[list[Step], Pointers]:
        """Return the GPU steps under a tuning, and the addresses of the sources."""
        arguments, strides = self.arguments(pool, dst)
        call = (*arguments, *strides.values())
        if self.op == "stack":
            srcs, _, nbytes, min_alignment = checks.stack(*call)
            return stack.steps(self.count, nbytes, min_alignment, tuning), srcs
        dst_alignment = checks.alignment(dst)
        if self.op == "transpose":
            transposition, srcs, _ = checks.transpose(*call)
            src_alignment = checks.alignment(int(srcs[0]))
            return transpose.steps(transposition, src_alignment, dst_alignment, tuning), srcs
        concatenation, srcs, _, src_alignment = checks.concatenate(*call)
        return concatenate.steps(concatenation, src_alignment, dst_alignment, tuning), srcs


def load(path: Path) -> list[Case]:
    return [Case(**fields) for fields in json.loads(path.read_text(encoding="utf-8"))]


def quick(cases: Iterable[Case]) -> list[Case]:
    """Return the first, middle and last case of each group, among those that are not huge."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        if case.nbytes < HUGE_BYTES:
            groups.setdefault(case.group, []).append(case)
    selected = []
    for members in groups.values():
        selected += [members[i] for i in sorted({0, len(members) // 2, len(members) - 1})]
    return selected
