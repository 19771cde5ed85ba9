"""The threads that run one task: their phases, their barriers, and where each buffer lives.

Assignments over the same index space form a phase, in which each thread takes the same elements of
all. A barrier stands wherever a value passes between threads, and before it is overwritten.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from ... import symbolic as sym
from ...device.base import Limits
from ...symbolic import Int
from ..analysis.dependence import defined_once, fault_accesses, local_accesses
from ..cxx import TYPES, integer
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Block
from ..ir.shapes import room, typical, upper
from . import barriers
from .barriers import Action, Actions, Barrier, ThreadAccess
from .code import Code
from .cost import PRICES
from .elementwise import Elementwise, is_short, space_of
from .phase import Accumulator, Hoister, PhaseContext
from .reduction import Reduction

BLOCK_BARRIER = Barrier("__syncthreads()", lambda _: PRICES.block_barrier)
RESERVED_BYTES = 1024  # of shared memory, for `across_block`
_SLOT_BYTES = 128  # of a thread: a tile of 32 totals


def _aligned(nbytes: Int, unit: int) -> Int:
    return sym.ceildiv(nbytes, unit) * unit


class ThreadGroup:
    """It owns the local buffers of `block`, but for those that are `given`.

    With one thread, all are in registers. Else those that fit `shared_limit` are in shared memory.
    """

    def __init__(
        self,
        card: Limits,
        threads: int,
        block: Block,
        shared_limit: int = 0,
        given: Set[Buffer] = frozenset(),
        variables: Set[Buffer] = frozenset(),
        budget: int = 64,
    ) -> None:
        """Of the given buffers, the `variables` are not pointers."""
        self.threads, self._shared_limit = threads, shared_limit
        local = [b for b in program.buffers(block) if b.kind == "local" and b not in given]
        wide = {assign.target for assign in program.assignments(block) if assign.axes}
        self._own = [b for b in local if threads == 1 or not (b.shape or b in wide)]
        registers = {*self._own, *variables}
        self._reads, self._single = Counter(program.reads(block)), defined_once(block) - given
        self._memory = {b: None for b in local if b not in registers}
        near = {b for b in self._memory if sym.le(b.nbytes, shared_limit)}
        self.context = PhaseContext(card, threads, registers, near, None, budget)
        self._slot_bytes, self.reduces_together = 0, False
        self.uses_tensor_cores = False

    def arrange(
        self, block: Block, hoister: Hoister | None = None, repeated: bool = False
    ) -> Actions:
        def straight(assigns: list[Assign], counters: Axes) -> Iterator[Action]:
            context = replace(self.context, hoister=hoister, counters=counters)
            return (self._phase(context, members) for members in self._grouped(assigns))

        actions = barriers.to_actions(block, straight, self._is_private)
        return (barriers.with_loop_barriers if repeated else barriers.with_barriers)(
            actions, BLOCK_BARRIER
        )

    def _is_private(self, buffer: Buffer) -> bool:
        return self.threads == 1 or buffer.kind != "local" or buffer in self.context.registers

    def _is_reduction(self, assign: Assign) -> bool:
        return self.threads > 1 and bool(assign.axes) and not is_short(assign)

    def _thread_accesses(self, assign: Assign) -> list[ThreadAccess]:
        """Return the assignment's local accesses, each with the threads that make it."""
        space, found = space_of(assign, self.threads), []
        own = None if self._is_reduction(assign) else program.indices(space)
        for buffer, at, writes in local_accesses(assign):
            alone = at == own and (space or buffer in self.context.registers)
            found.append(ThreadAccess(buffer, writes, program.extents(space) if alone else None))
        return found

    def _grouped(self, assigns: list[Assign]) -> list[list[Assign]]:
        """Each goes as early as it can, and there joins others that share its space."""
        phases: dict[tuple[int, object], list[Assign]] = defaultdict(list)
        touched: dict[Buffer, dict[ThreadAccess, int]] = defaultdict(dict)
        for assign in assigns:
            space = program.extents(space_of(assign, self.threads))
            key = Accumulator.key(assign) if self._is_reduction(assign) else space
            own = self._thread_accesses(assign)
            owner = None if self._is_reduction(assign) else space
            own += (ThreadAccess(x.buffer, x.writes, owner) for x in fault_accesses(assign))
            level = max(
                (
                    at + barriers.needs_barrier(earlier, later)
                    for later in own
                    for earlier, at in touched[later.buffer].items()
                    if earlier.writes or later.writes
                ),
                default=0,
            )
            phases[level, key].append(assign)
            for access in own:
                touched[access.buffer][access] = max(touched[access.buffer].get(access, 0), level)
        return [phases[key] for key in sorted(phases, key=lambda key: key[0])]

    def _phase(self, context: PhaseContext, assigns: Sequence[Assign]) -> Action:
        if self._is_reduction(assigns[0]):
            action: Action = (reduction := Reduction(context, assigns))
            self._slot_bytes = max(self._slot_bytes, reduction.slot_bytes)
            self.uses_tensor_cores |= reduction.uses_tensor_cores
        else:
            inside = Counter(program.reads(assigns))
            passing = {
                a.target
                for a in assigns
                if a.axes and a.target in self._memory and a.target in self._single
                if inside[a.target] == self._reads[a.target]
            }
            action = Elementwise(context, assigns, passing)
            self.reduces_together |= any(space_of(a, self.threads) != a.axes for a in assigns)
            for buffer in passing:
                del self._memory[buffer]
        every = (access for assign in assigns for access in self._thread_accesses(assign))
        action.accesses = [a for a in dict.fromkeys(every) if not self._is_private(a.buffer)]
        return action

    @property
    def max_shared_bytes(self) -> int:
        """Of shared memory, before anything is arranged."""
        return self.shared_bytes + self.threads * _SLOT_BYTES

    def _offsets(self) -> tuple[dict[Buffer, int], int]:
        offsets, used = {}, self._slot_bytes
        for buffer in sorted(self._memory, key=lambda buffer: typical(buffer.nbytes)):
            size = _aligned(buffer.nbytes, 16)
            if isinstance(size, int) and used + size <= self._shared_limit:
                offsets[buffer], used = used, used + size
        return offsets, used

    @property
    def shared_bytes(self) -> int:
        """This and all below hold once every block is arranged."""
        return self._offsets()[1]

    @property
    def in_scratch(self) -> list[Buffer]:
        offsets = self._offsets()[0]
        return [buffer for buffer in self._memory if buffer not in offsets]

    @property
    def scratch_bytes(self) -> Int:
        """Of global memory. Each buffer starts on a sector."""
        return sum(_aligned(room(buffer), 32) for buffer in self.in_scratch)

    def declare(self, code: Code) -> None:
        """It needs `shared`, and `room` for its scratch."""
        code.registers = self.context.registers
        if self.threads > 1:
            code.line("int turn = 0;")
        if self.in_scratch:
            code.line("char* scratch = room;")
        for buffer, offset in self._offsets()[0].items():
            kind = TYPES[buffer.dtype]
            code.line(f"{kind}* const {buffer.name} = ({kind}*)(shared + {offset});")
        for buffer in self.in_scratch:
            kind, size = TYPES[buffer.dtype], integer(sym.product(map(upper, buffer.shape)))
            code.line(f"{kind}* const {buffer.name} = take<{kind}>(scratch, {size});")
        for buffer in self._own:
            size = f"[{max(typical(buffer.size), 1)}]" * bool(buffer.shape)
            code.line(f"{TYPES[buffer.dtype]} {buffer.name}{size} = {{}};")

    def describe(self) -> Iterator[str]:
        places = {"registers": self._own, "shared": self._offsets()[0], "scratch": self.in_scratch}
        for place, buffers in places.items():
            if there := [str(buffer) for buffer in buffers if buffer.shape]:
                yield f"{place}: {', '.join(there)}"
