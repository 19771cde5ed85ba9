"""The warp schedule: from 2 to 32 lanes of a warp share a row, each with a part of its long axis.

With 4 lanes,

    for n < 16: h[n] = a[t, n] * h[n] + b[t, n]
    y[t] = add over n < 16: h[n] * c[t, n]

becomes, for each lane,

    for p < 4: h[p] = a[t, 4 * lane + p] * h[p] + b[t, 4 * lane + p]     # h is in registers.
    sum = across_lanes(add over p < 4: h[p] * c[t, 4 * lane + p])        # by shuffles
    if lane == 0: y[t] = sum

So values may cross that axis only in a reduction. The rest is the thread schedule's code.
`analysis.axis_classes` defines the classes and the remapped indices by which that is checked.
"""

from collections.abc import Set
from dataclasses import replace

from ...analysis.axis_classes import AxisClass, AxisClasses
from ...ir import program
from ...ir.expr import Buffer
from ...ir.program import ARG_OPS, Assign, Axes, Axis, NotFusable, Program, all_axes
from ...ir.shapes import typical
from ...passes.tiling import NarrowBuffer, Narrower, Tile, group_rows, narrow_buffer
from ..sizes import WARP, floor_power_of_two
from .thread import MAX_STATE, MAX_STATEMENT, ThreadSchedule

_MIN_LENGTH = 16  # elements. One thread does better with a shorter axis, as it needs no shuffles.
_MAX_SHORT_LENGTH = 32  # elements
# The elements of a lane: one vector of float32, or two where that saves a round of many shuffles.
_SHORT_PART, _LONG_PART = 4, 8
_MAX_GROUPED_ROWS = 4  # of the same lanes. More would leave too few warps to fill a card.


def _axes_of_length(assign: Assign, length: int) -> Axes:
    return tuple(axis for axis in all_axes(assign) if axis.extent == length)


def _lane_classes(row: Program, classes: AxisClasses, length: int) -> set[AxisClass]:
    """Return the classes of the axes of this length. Raise `NotFusable` if they cannot be cut."""
    remapped, lane_classes = classes.remapped_classes(), set[AxisClass]()
    for assign in program.assignments(row.block):
        axes = _axes_of_length(assign, length)
        axis_classes = {classes.of_axis(assign, axis) for axis in axes}
        finds_place = assign.reduce_op in ARG_OPS and axes == assign.reduce_axes
        if len(axes) > 1 or finds_place or not axis_classes.isdisjoint(remapped):
            raise NotFusable("the elements along a row's longest axis mix, other than in a sum")
        lane_classes |= axis_classes
    return lane_classes


def _lane_buffers(
    row: Program, classes: AxisClasses, lane_classes: Set[AxisClass], tile: Tile
) -> dict[Buffer, NarrowBuffer]:
    """Return a lane's part of each buffer that has a dimension in one of these classes."""
    narrowed = {}
    for buffer in program.buffers(row.block):
        all_dims = range(len(buffer.shape))
        if dims := tuple(dim for dim in all_dims if classes.of_dim(buffer, dim) in lane_classes):
            narrowed[buffer] = narrow_buffer(buffer, (dims,), [tile])
    return narrowed


class WarpSchedule(ThreadSchedule):
    """Shares each row's longest axis among some lanes of a warp."""

    scope = "warp"

    def split(self) -> tuple[Axes, Program]:
        rows, row = super().split()
        body = program.assignments(row.loop.body)
        extents = [axis.extent for assign in body for axis in all_axes(assign)]
        length = max(extents, key=typical, default=0)
        if not isinstance(length, int) or length < _MIN_LENGTH or length % 2:
            raise NotFusable(f"a row has no axis of a fixed, even length from {_MIN_LENGTH} on")
        is_short = length <= _MAX_SHORT_LENGTH
        wanted_lanes = floor_power_of_two(length // (_SHORT_PART if is_short else _LONG_PART))
        dividing_power_of_two = length & -length
        self.lanes = min(wanted_lanes, dividing_power_of_two, WARP)
        row = self._narrow_to_lane(row, length)
        return (rows, row) if is_short else self._group_rows(rows, row)

    def _narrow_to_lane(self, row: Program, length: int) -> Program:
        """Return the program of one lane, and note the reductions that span the lanes."""
        part, lane = length // self.lanes, Axis.named("lane", self.lanes)
        tile = Tile(part * lane.value, Axis.named("p", part), part)
        classes = AxisClasses(row.block)
        private = _lane_buffers(row, classes, _lane_classes(row, classes, length), tile)
        narrower, lane_reductions = Narrower([tile], private), set[Buffer]()

        def narrow(assign: Assign) -> Assign:
            axes = _axes_of_length(assign, length)
            narrowed = narrower.assignment(assign, (axes,))
            if not axes:
                if assign.target.kind == "output":  # All lanes have the value, and one stores it.
                    return replace(narrowed, predicate=narrowed.predicate & lane.index.equals(0))
            elif axes[0] in assign.reduce_axes:
                lane_reductions.add(narrowed.target)
            elif assign.target.kind == "local" and assign.target not in private:
                raise NotFusable("it scatters along a row's longest axis")
            return narrowed

        states = tuple(private[state].buffer if state in private else state for state in row.states)
        row = row.map(lambda block: program.map_assignments(block, narrow))
        self.lane_reductions = lane_reductions
        return replace(row, states=states)

    def _group_rows(self, rows: Axes, row: Program) -> tuple[Axes, Program]:
        """Give the same lanes a few neighbouring rows if they fit, as those share their loads."""
        state_size = sum(typical(state.size) for state in row.states)
        statement_size = max(typical(assign.work) for assign in program.assignments(row.block))
        fitting = min(MAX_STATE // max(state_size, 1), MAX_STATEMENT // statement_size)
        count = floor_power_of_two(min(fitting, _MAX_GROUPED_ROWS))
        if not rows or not row.states or count == 1 or rows[-1].extent % count != 0:
            return rows, row
        # The rows divide evenly, so every group is full.
        groups, widener = group_rows(row, rows[-1], size=count, count=count)
        self.lane_reductions = {widener.buffers.get(x, x) for x in self.lane_reductions}
        return (*rows[:-1], groups), widener.widen_program(row)

    def functions(self) -> list[str]:
        """Return the line that tells `across_lanes` in group.cuh that no row branches, if so.

        A shuffle takes a mask of the lanes that reach it. With no branch or inner loop that is all
        32, a constant. Otherwise each lane must compute the mask of its own row.
        """
        statements = self.row.before + self.row.loop.body + self.row.after
        if all(isinstance(statement, Assign) for statement in statements):
            return [f"template <> constexpr bool ROWS_KEEP_IN_STEP<{self.lanes}> = true;"]
        return []

    @property
    def owner(self) -> str:
        return f"{self.lanes} lanes"
