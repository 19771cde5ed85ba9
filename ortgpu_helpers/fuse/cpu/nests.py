"""Groups statements into loop nests, and chooses the axis along which the vectors of each run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import DataType

from ... import symbolic as sym
from ..analysis import dependence
from ..analysis.dependence import Access
from ..cpu_cost import read_cycles
from ..ir import program
from ..ir.expr import BOOL, TRUE, Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axis, Block, If, Loop, stride
from ..ir.shapes import Values, value
from . import products
from .config import TileConfig
from .packing import Packer
from .products import MatmulCall
from .stages import ControlFlow, LoopNest, Stage, flat_statements, leaves
from .vectors import cost_of, lane_test

_LOOK_BACK = 6  # nests that a statement may pass, to join an earlier one
_NEST, _ACROSS = 6, 12  # half cycles, to enter a loop and to fold a vector's lanes


def _widest(x: Expr, along: sym.Symbol) -> int:
    """The bytes of the largest lanes that evaluating it needs."""
    if along not in x.symbols:
        return 4
    if lane_test(x, along) or (
        x.op == "cast" and x.args[0].symbolic is not None and x.dtype == DataType.INT32
    ):
        return 4
    own = 4 if x.dtype == BOOL else max(int(x.dtype.itemsize), 4)
    return own if x.buffer is not None else max([own, *(_widest(arg, along) for arg in x.args)])


def transposed_axes(assign: Assign) -> tuple[Axis, Axis] | None:
    """For a copy that transposes: the axes along which it reads, and writes, side by side."""
    source, place = assign.value, assign.target[assign.at]
    if source.buffer is None or assign.reduce_op or assign.predicate != TRUE:
        return None
    strides = {axis: [stride(x, axis.symbol) for x in (source, place)] for axis in assign.axes}
    read, written = ([axis for axis, both in strides.items() if both[k] == 1] for k in (0, 1))
    if not read or not written or read[0] == written[0]:
        return None
    pair = read[0], written[0]
    fits = all(None not in strides[axis] and not sym.le(axis.extent, 3) for axis in pair)
    return pair if fits else None


class NestBuilder:
    def __init__(
        self, vector_bytes: int, config: TileConfig, values: Values, packer: Packer
    ) -> None:
        """`values` are those of a usual run."""
        self._bytes, self._values, self._packer = vector_bytes, values, packer
        self._config, self._copies = config, 0

    def build(self, block: Block) -> list[Stage]:
        stages: list[Stage] = []
        for statement in block:
            if isinstance(statement, If):
                parts = statement.then, statement.otherwise
                stages.append(ControlFlow(statement, tuple(map(self.build, parts))))
            elif isinstance(statement, Loop):
                stages.append(ControlFlow(statement, (self.build(statement.body),)))
            elif product := self.as_product(statement):
                for copy in product.copies:
                    self._place(copy, stages)
                stages.append(self._packer.pack(product))
            else:
                self._place(statement, stages)
        return stages

    def as_product(self, assign: Assign) -> MatmulCall | None:
        self._copies += 1
        found = products.match(
            assign, self._bytes, self._config, f"factor{self._copies}", self._values
        )
        if found is None:
            return None
        likely = replace(found, kernel="packed") if self._packer.may_pack(found) else found
        cycles = likely.cycles(self._bytes, self._values)
        cycles += sum(self._vectorised([copy]).cycles for copy in found.copies)
        plain = self._vectorised([assign]).cycles
        return found if value(cycles, self._values) < value(plain, self._values) else None

    def _place(self, assign: Assign, stages: list[Stage]) -> None:
        alone = self._vectorised([assign])
        for at in range(len(stages) - 1, max(len(stages) - _LOOK_BACK, 0) - 1, -1):
            earlier = stages[at]
            if isinstance(earlier, ControlFlow):
                break
            conflicts = dependence.conflicts(
                program.assignments(flat_statements([earlier])), assign
            )
            if isinstance(earlier, LoopNest) and _can_join(earlier, assign, conflicts):
                joined = self._vectorised([*earlier.assigns, assign])
                apart = value(earlier.cycles + alone.cycles, self._values)
                if value(joined.cycles, self._values) <= apart:
                    stages[at] = joined
                    return
            if conflicts:
                break
        stages.append(alone)

    def _vectorised(self, assigns: list[Assign]) -> LoopNest:
        first = assigns[0]
        if len(assigns) == 1 and transposed_axes(first):
            return LoopNest(
                assigns, cycles=first.work * (2 + int(first.value.dtype.itemsize)) // 8 + 10
            )
        choices: list[Axis | None] = [None]
        if first.target.kind != "fault":
            choices += first.axes[::-1]
            if len(first.reduce_axes) == 1 or first.reduce_op not in ARG_OPS:
                choices += first.reduce_axes[::-1]
        nests = [self._nest(assigns, axis) for axis in choices]
        return min(nests, key=lambda nest: value(nest.cycles, self._values))

    def _nest(self, assigns: list[Assign], along: Axis | None) -> LoopNest:
        first, lanes = assigns[0], 1
        symbol = along.symbol if along else None
        count = sym.product(axis.extent for axis in first.axes if axis != along)
        terms = sym.product(axis.extent for axis in first.reduce_axes if axis != along)
        if along:
            stored = max(4, *(int(a.value.dtype.itemsize) for a in assigns))
            used = (x for a in assigns for x in (a.value, a.predicate))
            lanes = self._bytes // max(stored, *(_widest(x, along.symbol) for x in used))
            while lanes > 4 and sym.le(along.extent, lanes // 2):
                lanes //= 2
        each = cost_of([x for a in assigns for x in (a.value, a.predicate)], symbol, lanes)
        stores = [a.target[a.at] for a in assigns]
        if along in first.reduce_axes:
            assert along is not None
            terms *= sym.ceildiv(along.extent, lanes)
            last = _ACROSS * len(assigns) + 8 * lanes * (first.reduce_op in ARG_OPS)
        else:
            count *= sym.ceildiv(along.extent, lanes) if along else 1
            plain = not symbol or all(stride(x, symbol) == 1 for x in stores)
            last = len(assigns) * (
                2 if plain and all(a.predicate == TRUE for a in assigns) else 4 * lanes
            )
        if first.reduce_op:  # Each term waits for the one before.
            each = max(each + 2 * len(assigns), 6)
        # Unlike a tiled product, it does not overlap the wait for its factors with its work.
        waits = sum(read_cycles(a, self._values) for a in assigns if a.is_product)
        cycles = (count * (terms * each + last + 2) + _NEST) // 2 + waits
        return LoopNest(assigns, along, lanes, cycles)


def _can_join(nest: LoopNest, assign: Assign, conflicts: list[tuple[Access, Access]]) -> bool:
    first = nest.assigns[0]
    if (first.axes, first.reduce_axes) != (assign.axes, assign.reduce_axes):
        return False
    if assign.reduce_op:
        return not conflicts
    if "fault" in (first.target.kind, assign.target.kind):
        return False
    own = set(program.indices(assign.axes))
    return all(
        x.at == y.at and own <= set(x.at) and all(i.symbolic is not None for i in x.at)
        for x, y in conflicts
    )


def mark_register_buffers(stages: Sequence[Stage], single: set[Buffer]) -> None:
    """Fills in each nest's `in_registers`. `single` has the buffers that one assignment fills."""
    reads = Counter(program.reads(flat_statements(stages)))
    for nest in leaves(stages):
        if isinstance(nest, LoopNest) and not nest.assigns[0].reduce_op:
            inside = Counter(program.reads(nest.assigns))
            indices = (
                i for a in nest.assigns for access in dependence.accesses(a) for i in access.at
            )
            placing = {buffer for i in indices for buffer, _ in i.loads()}
            targets = ({a.target for a in nest.assigns} & single) - placing
            nest.in_registers = {target for target in targets if inside[target] == reads[target]}
