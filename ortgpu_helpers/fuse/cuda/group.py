"""Plans the code of one thread or one block: its phases, its barriers, and where buffers live.

Assignments over the same index space form a phase, in which each thread takes the same elements of
them all. For a block,

    for j < 64: a[j] = add over k < 64: h[k] * w[k, j]
    for j < 64: b[j] = tanh(a[j])
    for j < 64: h[j] = b[j] * 2

becomes

    Reduction: a        # `a` and `h` live in shared memory.
    barrier
    Elementwise: b, h   # `b` is never stored.

The package's docstring defines phases, tiles, passes and packs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace

from ... import symbolic as sym
from ...device.base import Limits
from ...symbolic import Int
from ..analysis.dependence import defined_once, fault_accesses, local_accesses
from ..cxx import TYPES, integer
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Block
from ..ir.shapes import capacity_bytes, typical, upper_bound
from . import barriers
from .accumulator import Accumulator
from .actions import Action, Actions, Barrier, ThreadAccess, to_actions
from .code import Code
from .cost import COST_PARAMS
from .elementwise import Elementwise, is_cooperative, is_serial, shared_axes
from .phase import Hoister, PhaseContext
from .reduction import Reduction
from .sizes import SECTOR_BYTES, VECTOR_BYTES

BLOCK_BARRIER = Barrier("__syncthreads()", lambda _: COST_PARAMS.block_barrier)
RESERVED_BYTES = 1024  # of shared memory, for the static variables of `group.cuh`
_MAX_MERGE_BYTES = 128  # of shared memory for each thread, to merge a tile of 32 float32 totals
_LOAD_REGISTERS = 64  # of a thread, by default: a quarter of the 255 that it can have


def _aligned(nbytes: Int, unit: int) -> Int:
    return sym.ceildiv(nbytes, unit) * unit


class ThreadGroup:
    """The threads that run some statements together, and the memory of their local buffers.

    A lone thread has all its buffers in registers. A block has single values in registers, the
    smallest arrays in shared memory, and the others in scratch.

    Arranging statements can do away with buffers, and can take shared memory. So the sizes and the
    declarations are final only once all statements are arranged.
    """

    def __init__(
        self,
        card: Limits,
        threads: int,
        block: Block,
        shared_limit: int = 0,
        external: Set[Buffer] = frozenset(),
        variables: Set[Buffer] = frozenset(),
        load_registers: int = _LOAD_REGISTERS,
    ) -> None:
        """Take charge of the local buffers of `block`, within `shared_limit` bytes.

        The caller declares the `external` buffers. They are pointers, except for the `variables`.
        """
        self.threads, self._shared_limit = threads, shared_limit
        local = [b for b in program.buffers(block) if b.kind == "local" and b not in external]
        shared_out = {assign.target for assign in program.assignments(block) if assign.axes}
        self._in_registers = [b for b in local if threads == 1 or not (b.shape or b in shared_out)]
        registers = {*self._in_registers, *variables}
        self._in_memory = dict.fromkeys(buffer for buffer in local if buffer not in registers)
        self._read_counts = Counter(program.reads(block))
        self._defined_once = defined_once(block) - external
        fit_shared = {buffer for buffer in self._in_memory if sym.le(buffer.nbytes, shared_limit)}
        self.context = PhaseContext(card, threads, registers, fit_shared, None, load_registers)
        self._merge_bytes = 0
        self.has_cooperative_reduction = False
        self.uses_tensor_cores = False

    def arrange(
        self, block: Block, hoister: Hoister | None = None, repeated: bool = False
    ) -> Actions:
        """Return the phases and barriers for some statements, which may be `repeated` in a loop."""

        def phases(assigns: list[Assign], counters: Axes) -> Iterator[Action]:
            context = replace(self.context, hoister=hoister, counters=counters)
            for members in self._group_into_phases(assigns):
                yield self._phase(context, members)

        actions = to_actions(block, phases, self._is_private)
        if repeated:
            return barriers.with_loop_barriers(actions, BLOCK_BARRIER)
        return barriers.with_barriers(actions, BLOCK_BARRIER)

    def _is_private(self, buffer: Buffer) -> bool:
        """Return whether no value passes between threads through a buffer."""
        return self.threads == 1 or buffer.kind != "local" or buffer in self.context.registers

    def _needs_reduction_phase(self, assign: Assign) -> bool:
        return self.threads > 1 and bool(assign.axes) and not is_serial(assign)

    def _thread_accesses(self, assign: Assign) -> list[ThreadAccess]:
        """Return the assignment's local accesses, each with the threads that make it."""
        axes = shared_axes(assign, self.threads)
        tile_index = None if self._needs_reduction_phase(assign) else program.indices(axes)
        accesses = []
        for buffer, at, writes in local_accesses(assign):
            stays_in_thread = at == tile_index and (axes or buffer in self.context.registers)
            space = program.extents(axes) if stays_in_thread else None
            accesses.append(ThreadAccess(buffer, writes, space))
        return accesses

    def _group_into_phases(self, assigns: list[Assign]) -> list[list[Assign]]:
        """Return the assignments of each phase, in an order that needs few barriers.

        An assignment's *level* is the number of barriers that must come before it. Each goes to the
        lowest level that it can, and there joins the others that have its index space.
        """
        phases = defaultdict[tuple[int, Hashable], list[Assign]](list)
        access_levels = defaultdict[Buffer, dict[ThreadAccess, int]](dict)
        for assign in assigns:
            if self._needs_reduction_phase(assign):
                space, phase_key = None, Accumulator.key(assign)
            else:
                space = phase_key = program.extents(shared_axes(assign, self.threads))
            accesses = self._thread_accesses(assign)
            accesses += (ThreadAccess(x.buffer, x.writes, space) for x in fault_accesses(assign))

            level = 0
            for later in accesses:
                for earlier, earlier_level in access_levels[later.buffer].items():
                    if barriers.needs_barrier(earlier, later):
                        level = max(level, earlier_level + 1)
                    elif earlier.writes or later.writes:
                        level = max(level, earlier_level)
            phases[level, phase_key].append(assign)
            for access in accesses:
                levels = access_levels[access.buffer]
                levels[access] = max(levels.get(access, 0), level)
        return [phases[key] for key in sorted(phases, key=lambda key: key[0])]

    def _phase(self, context: PhaseContext, assigns: Sequence[Assign]) -> Action:
        """Return the phase for some assignments, and note the memory that it takes or frees."""
        phase: Action
        if self._needs_reduction_phase(assigns[0]):
            phase = reduction = Reduction(context, assigns)
            self._merge_bytes = max(self._merge_bytes, reduction.merge_bytes)
            self.uses_tensor_cores |= reduction.uses_tensor_cores
        else:
            transient = self._transient_buffers(assigns)
            phase = Elementwise(context, assigns, transient)
            self.has_cooperative_reduction |= any(is_cooperative(a, self.threads) for a in assigns)
            for buffer in transient:
                del self._in_memory[buffer]
        accesses = dict.fromkeys(x for assign in assigns for x in self._thread_accesses(assign))
        phase.accesses = [access for access in accesses if not self._is_private(access.buffer)]
        return phase

    def _transient_buffers(self, assigns: Sequence[Assign]) -> set[Buffer]:
        """Return the arrays that these assignments define, and that no other statement reads."""
        read_counts = Counter(program.reads(assigns))
        return {
            target
            for target in (assign.target for assign in assigns if assign.axes)
            if target in self._in_memory and target in self._defined_once
            if read_counts[target] == self._read_counts[target]
        }

    def _shared_layout(self) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each buffer in shared memory, and the bytes that all take.

        The memory in which reductions merge comes first, and then the buffers from the smallest on.
        """
        offsets, end = {}, self._merge_bytes
        for buffer in sorted(self._in_memory, key=lambda buffer: typical(buffer.nbytes)):
            nbytes = _aligned(buffer.nbytes, VECTOR_BYTES)
            if isinstance(nbytes, int) and end + nbytes <= self._shared_limit:
                offsets[buffer] = end
                end += nbytes
        return offsets, end

    @property
    def shared_bytes(self) -> int:
        return self._shared_layout()[1]

    @property
    def max_shared_bytes(self) -> int:
        """A bound on `shared_bytes` that can be had before the statements are arranged."""
        return self.shared_bytes + self.threads * _MAX_MERGE_BYTES

    @property
    def in_scratch(self) -> list[Buffer]:
        """The buffers that do not fit in shared memory."""
        offsets, _ = self._shared_layout()
        return [buffer for buffer in self._in_memory if buffer not in offsets]

    @property
    def scratch_bytes(self) -> Int:
        """The global memory of those buffers. Each starts on a sector, as in C++'s `take`."""
        return sum(_aligned(capacity_bytes(buffer), SECTOR_BYTES) for buffer in self.in_scratch)

    def declare(self, code: Code) -> None:
        """Declare the buffers. The C++ must have `shared` and, if any are in scratch, `room`."""
        code.registers = self.context.registers
        if self.threads > 1:
            code.line("int turn = 0;")  # which of its two sets of slots `across_block` used last
        if self.in_scratch:
            code.line("char* scratch = room;")
        for buffer, offset in self._shared_layout()[0].items():
            c_type = TYPES[buffer.dtype]
            code.line(f"{c_type}* const {buffer.name} = ({c_type}*)(shared + {offset});")
        for buffer in self.in_scratch:
            c_type, size = TYPES[buffer.dtype], integer(sym.product(map(upper_bound, buffer.shape)))
            code.line(f"{c_type}* const {buffer.name} = take<{c_type}>(scratch, {size});")
        for buffer in self._in_registers:
            length = f"[{max(typical(buffer.size), 1)}]" if buffer.shape else ""
            code.line(f"{TYPES[buffer.dtype]} {buffer.name}{length} = {{}};")

    def describe(self) -> Iterator[str]:
        """Yield a line for each kind of memory, which lists the arrays in it."""
        memories = {
            "registers": self._in_registers,
            "shared": self._shared_layout()[0],
            "scratch": self.in_scratch,
        }
        for memory, buffers in memories.items():
            if arrays := [str(buffer) for buffer in buffers if buffer.shape]:
                yield f"{memory}: {', '.join(arrays)}"
