"""From 2 to 32 lanes of a warp own a row. Each has a part of one axis; shuffles reduce it."""

from dataclasses import replace

from ...analysis.axis_classes import AxisClasses
from ...ir import program
from ...ir.program import ARG_OPS, Assign, Axes, Axis, NotFusable, Program, all_axes
from ...ir.shapes import typical
from ...passes.tiling import Narrower, Tile, group_rows, narrow_buffer
from ..code import floor_power_of_two
from .thread import STATE, STATEMENT, ThreadSchedule

_SHORTEST = 16


class WarpSchedule(ThreadSchedule):
    scope = "warp"

    def split(self) -> tuple[Axes, Program]:
        rows, row = super().split()
        assigns = program.assignments(row.block)
        extents = [a.extent for s in program.assignments(row.loop.body) for a in all_axes(s)]
        length = max(extents, key=typical, default=0)
        if not isinstance(length, int) or length < _SHORTEST or length % 2:
            raise NotFusable(f"a row has no axis of a fixed, even length from {_SHORTEST} on")
        self.lanes = min(
            floor_power_of_two(length // (4 if length <= 32 else 8)), length & -length, 32
        )
        row = self._in_lanes(row, assigns, length)
        return self._side_by_side(rows, row) if length > 32 else (rows, row)

    def _in_lanes(self, row: Program, assigns: list[Assign], length: int) -> Program:
        classes, per_lane, lane = (
            AxisClasses(row.block),
            length // self.lanes,
            Axis.named("lane", self.lanes),
        )
        mixed = classes.remapped_classes()
        tiled_axes = {}
        for assign in assigns:
            tiled_axes[id(assign)] = axes = tuple(a for a in all_axes(assign) if a.extent == length)
            placed = assign.reduce_op in ARG_OPS and axes == assign.reduce_axes
            if len(axes) > 1 or placed or any(classes.of_axis(assign, a) in mixed for a in axes):
                raise NotFusable("the elements along a row's longest axis mix, other than in a sum")
        tiles = [Tile(per_lane * lane.value, Axis.named("p", per_lane), per_lane)]
        across_lanes = {classes.of_axis(a, axis) for a in assigns for axis in tiled_axes[id(a)]}
        private = {
            buffer: narrow_buffer(buffer, (dims,), tiles)
            for buffer in program.buffers(row.block)
            if (
                dims := tuple(
                    d
                    for d, _ in enumerate(buffer.shape)
                    if classes.of_dim(buffer, d) in across_lanes
                )
            )
        }
        narrower, partial = Narrower(tiles, private), set()

        def change(old: Assign) -> Assign:
            axes = tiled_axes[id(old)]
            new = narrower.assignment(old, (axes,))
            if axes and axes[0] in old.reduce_axes:
                partial.add(new.target)
            elif axes and old.target.kind == "local" and old.target not in private:
                raise NotFusable("it scatters along a row's longest axis")
            elif not axes and old.target.kind == "output":
                new = replace(new, predicate=new.predicate & lane.index.equals(0))
            return new

        states = tuple(private[s].buffer if s in private else s for s in row.states)
        row = replace(row.map(lambda block: program.map_assignments(block, change)), states=states)
        self.partial = partial
        return row

    def _side_by_side(self, rows: Axes, row: Program) -> tuple[Axes, Program]:
        """The same lanes take a few neighbouring rows, which then share their loads."""
        sizes = [typical(assign.work) for assign in program.assignments(row.block)]
        room = min(
            STATE // max(sum(typical(s.size) for s in row.states), 1), STATEMENT // max(sizes)
        )
        count = floor_power_of_two(min(room, 4))
        if not rows or not row.states or count == 1 or rows[-1].extent % count != 0:
            return rows, row
        groups, widener = group_rows(row, rows[-1], count, count)
        self.partial = {widener.buffers.get(target, target) for target in self.partial}
        return (*rows[:-1], groups), widener.widen_program(row)

    def functions(self) -> list[str]:
        row = self.row
        if all(
            isinstance(statement, Assign) for statement in row.before + row.loop.body + row.after
        ):
            return [f"template <> constexpr bool ROWS_KEEP_IN_STEP<{self.lanes}> = true;"]
        return []

    @property
    def owner(self) -> str:
        return f"{self.lanes} lanes"
