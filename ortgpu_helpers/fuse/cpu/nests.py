"""Groups a block's statements into stages, and chooses the axis along which each one's vectors run.

A matrix product becomes a call of a micro-kernel, if that should be faster. Other assignments
with the same axes join one loop nest, if their dependences allow it and it is no slower:

    for i < n: a[i] = exp(x[i])
    for i < n: b[i] = a[i] + 1

becomes

    for i < n, 16 at a time:
        a = exp(x[i])           # It stays in a register, if nothing else reads `a`.
        b[i] = a + 1
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

from onnx_ir import DataType

from ... import symbolic as sym
from ..analysis import dependence
from ..analysis.dependence import Access
from ..ir import program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axis, Block, If, Loop, stride
from ..ir.shapes import Values, value
from . import cost, products
from .config import TileConfig
from .packing import Packer
from .products import MatmulCall
from .stages import ControlFlow, LoopNest, Stage, flat_statements, leaves
from .vectors import lane_test

_MAX_LOOK_BACK = 6  # stages that a statement tries to join. It keeps scheduling linear in time.
_MIN_LANE_BYTES = 4  # vector.h widens narrower types to this.
_MIN_LANES = 4  # A vector is not narrowed further to fit a short axis, as floats fill 128 bits.
_MAX_UNTRANSPOSED_EXTENT = 3  # A shorter side does not fill one 4 x 4 block of `v::turn`.


class NestBuilder:
    """Turns blocks of statements into stages, at the prices of a run with the `tuning_sizes`."""

    def __init__(
        self, vector_bytes: int, config: TileConfig, tuning_sizes: Values, packer: Packer
    ) -> None:
        self._vector_bytes = vector_bytes
        self._config = config
        self._tuning_sizes = tuning_sizes
        self._packer = packer
        self._matches = 0  # It numbers the buffers into which products copy their operands.

    def build(self, block: Block) -> list[Stage]:
        """Return stages that do what the block does."""
        stages: list[Stage] = []
        for statement in block:
            if isinstance(statement, If):
                branches = self.build(statement.then), self.build(statement.otherwise)
                stages.append(ControlFlow(statement, branches))
            elif isinstance(statement, Loop):
                stages.append(ControlFlow(statement, (self.build(statement.body),)))
            elif call := self.as_product(statement):
                for copy in call.copies:
                    self._place(copy, stages)
                stages.append(self._packer.pack(call))
            else:
                self._place(statement, stages)
        return stages

    def as_product(self, assign: Assign) -> MatmulCall | None:
        """Return the assignment as a micro-kernel's call, or None if a loop nest is better."""
        self._matches += 1
        name, sizes = f"factor{self._matches}", self._tuning_sizes
        call = products.match(assign, self._vector_bytes, self._config, name, sizes)
        if call is None:
            return None
        priced = replace(call, kernel="packed") if self._packer.may_pack(call) else call
        call_cycles = priced.cycles(self._vector_bytes, sizes)
        call_cycles += sum(self._fastest_nest([copy]).cycles for copy in call.copies)
        nest_cycles = self._fastest_nest([assign]).cycles
        return call if value(call_cycles, sizes) < value(nest_cycles, sizes) else None

    def _place(self, assign: Assign, stages: list[Stage]) -> None:
        """Add an assignment to one of the last nests in `stages`, or else append a nest for it."""
        alone = self._fastest_nest([assign])
        for position in reversed(range(len(stages))[-_MAX_LOOK_BACK:]):
            earlier = stages[position]
            if isinstance(earlier, ControlFlow):
                break
            earlier_assigns = program.assignments(flat_statements([earlier]))
            conflicts = dependence.conflicts(earlier_assigns, assign)
            if isinstance(earlier, LoopNest) and _can_join(earlier, assign, conflicts):
                joined = self._fastest_nest([*earlier.assigns, assign])
                apart = value(earlier.cycles + alone.cycles, self._tuning_sizes)
                if value(joined.cycles, self._tuning_sizes) <= apart:
                    stages[position] = joined
                    return
            if conflicts:  # The assignment must not move ahead of this stage.
                break
        stages.append(alone)

    def _fastest_nest(self, assigns: list[Assign]) -> LoopNest:
        """Return a nest of these assignments, with the vector axis that should be fastest."""
        first = assigns[0]
        if len(assigns) == 1 and transposed_axes(first):
            return LoopNest(assigns, cycles=cost.transpose_cycles(first))
        choices: list[Axis | None] = [None]
        if first.target.kind != "fault":
            choices += reversed(first.axes)
            if len(first.reduce_axes) == 1 or first.reduce_op not in ARG_OPS:
                choices += reversed(first.reduce_axes)
        nests = [self._nest(assigns, axis) for axis in choices]
        return min(nests, key=lambda nest: value(nest.cycles, self._tuning_sizes))

    def _nest(self, assigns: list[Assign], vector_axis: Axis | None) -> LoopNest:
        lanes = self._lanes(assigns, vector_axis) if vector_axis else 1
        cycles = cost.nest_cycles(assigns, vector_axis, lanes, self._tuning_sizes)
        return LoopNest(assigns, vector_axis, lanes, cycles)

    def _lanes(self, assigns: list[Assign], axis: Axis) -> int:
        """Return the lanes that a register has for the widest type, or fewer for a short axis."""
        stored = (int(assign.value.dtype.itemsize) for assign in assigns)
        computed = (_lane_bytes(x, axis.symbol) for a in assigns for x in (a.value, a.predicate))
        lanes = self._vector_bytes // max(*stored, *computed)
        while lanes > _MIN_LANES and sym.le(axis.extent, lanes // 2):
            lanes //= 2
        return lanes


def _lane_bytes(x: Expr, along: sym.Symbol) -> int:
    """Return the bytes of the widest lanes that are needed to evaluate `x` along a symbol."""
    is_int32_index = x.op == "cast" and x.args[0].symbolic is not None and x.dtype == DataType.INT32
    if along not in x.symbols or is_int32_index or lane_test(x, along):
        return _MIN_LANE_BYTES  # None of these needs a vector of its operands.
    result_bytes = max(int(x.dtype.itemsize), _MIN_LANE_BYTES)
    if x.buffer is not None:
        return result_bytes
    return max([result_bytes, *(_lane_bytes(arg, along) for arg in x.args)])


def transposed_axes(assign: Assign) -> tuple[Axis, Axis] | None:
    """Return the axes along which a transposing copy reads, and writes, adjacent elements.

    Return None if the assignment is no such copy, or is too narrow to be done in square blocks.
    """
    load, store = assign.value, assign.target[assign.at]
    if load.buffer is None or assign.reduce_op or assign.predicate != TRUE:
        return None
    load_strides = {axis: stride(load, axis.symbol) for axis in assign.axes}
    store_strides = {axis: stride(store, axis.symbol) for axis in assign.axes}
    read_axis = next((axis for axis in assign.axes if load_strides[axis] == 1), None)
    write_axis = next((axis for axis in assign.axes if store_strides[axis] == 1), None)
    if read_axis is None or write_axis is None or read_axis == write_axis:
        return None
    if store_strides[read_axis] is None or load_strides[write_axis] is None:
        return None
    if any(sym.le(axis.extent, _MAX_UNTRANSPOSED_EXTENT) for axis in (read_axis, write_axis)):
        return None
    return read_axis, write_axis


def _can_join(nest: LoopNest, assign: Assign, conflicts: list[tuple[Access, Access]]) -> bool:
    """Return whether an assignment may run in a nest's loops, given their conflicting accesses."""
    first = nest.assigns[0]
    if (first.axes, first.reduce_axes) != (assign.axes, assign.reduce_axes):
        return False
    if assign.reduce_op:  # A reduction's result is not there until its loops have ended.
        return not conflicts
    if "fault" in (first.target.kind, assign.target.kind):
        return False
    # Both accesses must be to one element, which no other iteration touches.
    loop_indices = set(program.indices(assign.axes))
    return all(
        a.at == b.at and loop_indices <= set(a.at) and all(i.symbolic is not None for i in a.at)
        for a, b in conflicts
    )


def mark_register_buffers(stages: Sequence[Stage], candidates: Set[Buffer]) -> None:
    """Set each nest's `in_registers`. The `candidates` are buffers that one assignment fills."""
    all_reads = Counter(program.reads(flat_statements(stages)))
    for nest in leaves(stages):
        if not isinstance(nest, LoopNest) or nest.assigns[0].reduce_op:
            continue
        reads_inside = Counter(program.reads(nest.assigns))
        # Addresses are computed a lane at a time, from memory.
        indices = (i for a in nest.assigns for access in dependence.accesses(a) for i in access.at)
        used_in_addresses = {buffer for index in indices for buffer, _ in index.loads()}
        targets = {a.target for a in nest.assigns if a.target in candidates} - used_in_addresses
        nest.in_registers = {b for b in targets if reads_inside[b] == all_reads[b]}
