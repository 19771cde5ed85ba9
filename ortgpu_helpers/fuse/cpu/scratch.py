"""Gives each local buffer of a schedule its place in a thread's scratch memory.

Scratch is a row of *slots*, each of which the generated code reaches through a pointer. Buffers
that live only within a step share a slot where their live ranges do not overlap:

    a = exp(x);  b = softmax(a);  c = b @ w        a and c get slot 0, and b gets slot 1
"""

from collections.abc import Mapping, Sequence

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis.liveness import copy_source, live_ranges, reuse_buffers
from ..ir import program
from ..ir.expr import Buffer, Expr
from ..ir.shapes import upper_bound
from .stages import LoopNest, Stage, flat_statements, leaves

SLOT_ALIGNMENT = 64
"""Each slot starts on a cache line of so many bytes, so that threads share none."""


class ScratchLayout:
    """The slots of one thread's scratch."""

    def __init__(
        self, step: Sequence[Stage], outside: Sequence[Stage], go: Expr, limits: Mapping[Int, Int]
    ) -> None:
        """Lay out the buffers of the stages of a `step`, and of the stages `outside` it.

        `go` is the loop's condition. `limits` has the largest value of each symbol that counts the
        rows of a tile or the steps of a block.
        """
        self._step = step
        self._limits = {symbol: limits[count] for count in limits for symbol in sym.symbols(count)}
        self._live_ranges = live_ranges(
            (position, buffer)
            for position, stage in enumerate(step)
            for buffer in program.buffers(flat_statements([stage]))
        )
        self._outlives_step = dict.fromkeys(program.buffers(flat_statements(outside)))
        self._outlives_step |= {buffer: None for buffer, _ in go.loads()}

        self.slot_of: dict[Buffer, int] = {}
        self.slot_bytes: list[Int] = []
        nests = (leaf for leaf in leaves([*step, *outside]) if isinstance(leaf, LoopNest))
        in_registers = {buffer for nest in nests for buffer in nest.in_registers}
        used = {**self._outlives_step, **self._live_ranges}
        self._assign_slots([b for b in used if b.kind == "local" and b not in in_registers])

    def _assign_slots(self, buffers: list[Buffer]) -> None:
        temporaries = {
            buffer: self._live_ranges[buffer]
            for buffer in buffers
            if buffer.shape and buffer not in self._outlives_step
        }
        owners = reuse_buffers(temporaries, self._max_bytes)
        for buffer in buffers:
            owner = owners.get(buffer, buffer)
            if owner is buffer:
                self.slot_of[buffer] = len(self.slot_bytes)
                self.slot_bytes.append(self._max_bytes(buffer))
            else:
                self.slot_of[buffer] = self.slot_of[owner]

    def _max_bytes(self, buffer: Buffer) -> Int:
        """Return the most bytes that a buffer needs in any tile and step."""
        sizes = (upper_bound(sym.substitute(size, self._limits)) for size in buffer.shape)
        return sym.product(sizes) * int(buffer.dtype.itemsize)

    def total_bytes(self) -> Int:
        """Return the bytes of all slots, with their padding."""
        return sum(sym.ceildiv(n, SLOT_ALIGNMENT) * SLOT_ALIGNMENT for n in self.slot_bytes)

    def swappable_copy(self, stage: Stage) -> tuple[Buffer, Buffer] | None:
        """Return the target and source of a copy that can swap two slots' pointers, or else None.

        That is so if the stage only copies a whole buffer, which nothing uses afterwards.
        """
        if not isinstance(stage, LoopNest) or len(stage.assigns) > 1 or not stage.axes:
            return None
        (assign,) = stage.assigns
        source = copy_source(assign)
        if source is None or source in self._outlives_step:
            return None
        if self._step[self._live_ranges[source].last] is not stage:
            return None
        return assign.target, source
