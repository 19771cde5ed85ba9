"""Gathers a grid's statements into stages, so that the grid waits at few barriers.

A stage is divided into *tasks*. A task is one block's share of every statement in the stage, so
values pass between those statements within the block. Each stage has a *level*. Stages of one level
do not depend on each other, and a grid barrier stands between one level and the next.

    for j: a[j] = add over k: h[k] * w[k, j]
    for j: b[j] = tanh(a[j])
    s = add over j: b[j] * b[j]
    for j: c[j] = b[j] / sqrt(s)
    for i: y[i] = add over j: c[j] * v[j, i]

becomes

    level 0, a task for each slice of j:  a, b
    level 1, a task for each slice of i:  a copy of s, a copy of c, y

Statements are placed one by one, each in the first of these ways that works:

1. It *follows* an operand into the stage that computes it, and takes on that stage's cuts.
2. It goes into a stage of the same level that is cut as it would choose. Each task there computes
   its own *copies* of any light statements that it needs, such as `s` and `c` above.
3. It does the same at the next level.

These terms say how a stage is divided:

- A *cut* is one direction in which it is divided, such as rows or columns. Cuts are numbered `k`,
  and a statement's `TiledAxes` say which of its axes lie along each.
- A *tile* is a run of `tile_sizes[k]` values along one cut. A task has one tile of each cut, so
  cuts of 16 rows by 8 and of 64 columns by 16 give 2 * 4 tasks.
- *Work* is a number of points of a statement's index space, reduced axes included, with unknown
  sizes guessed by `division`. In a stage that is cut into a product's rows it is counted for one
  row, because more rows make the product itself longer in the same proportion.

Except in a product's stage, every cut but the last has tiles of 1.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..analysis.dependence import FAULT_ORDER, Access, fault_accesses, local_accesses
from ..ir import expr, program
from ..ir.expr import INT64, TRUE, Buffer, Index
from ..ir.program import ARG_OPS, Assign, all_axes
from ..ir.shapes import varies
from ..passes.tiling import TiledAxes, TiledDims, tiled_dims
from .division import MAX_WORK, UNDIVIDED, Divider, Division
from .tensor_cores import tensor_core_architecture

# These bound the length of one function, and so its registers and the time to compile it.
_MAX_MEMBERS = 48  # statements of a stage
_MAX_COPIES = 24  # statements that are copied for the sake of one
_MAX_UNRELATED_MEMBERS = 12  # statements of a stage that an unrelated one may still join

_MAX_STAGES_TRIED = 12  # of one level, from the last back, which keeps planning linear in time
_NEGLIGIBLE_WORK = 1024  # elements, that every task may compute again however many tasks there are
_MAX_REPEATS = 256  # times `MAX_WORK`, in all copies of a statement: about two waves of blocks
_ELEMENTWISE_DIVISOR = 4  # of `MAX_WORK`, for a statement that stores each element it computes
_MIN_SPLIT_DEPTH = 32  # terms of a split product in each task, to repay storing a partial result
# The work of a split product in each task. None of it is repeated, so it may exceed that of a copy.
# This much lets an attention head of 64 take its share of a projection to 1,024 columns.
_MAX_SPLIT_PRODUCT_WORK = 2 * MAX_WORK


class Member(NamedTuple):
    """A statement of a stage, and its axes along each of the stage's cuts."""

    assign: Assign
    tiled_axes: TiledAxes
    is_copy: bool = False
    """Whether it repeats a statement that was placed before, for the use of this stage alone."""


@dataclass(eq=False)
class GridStage:
    """Statements that are cut into the same tasks."""

    level: int
    number: int
    """Its place among the stages of its level."""
    extents: tuple[Shape, ...]
    """For each cut, the extents of the axes that lie along it."""
    tile_sizes: list[int]
    """For each cut, the length of a tile."""
    is_product: bool = False
    """Whether it is cut into the slices of a matrix product."""
    has_rows: bool = False
    """Whether the first cut is of that product's rows."""
    is_replicated: bool = False
    """Whether every block runs all of it, and so knows the single values that it computes."""
    sizes_fixed: bool = False
    """Until this is set, a new member may still shorten the tiles of the last cut."""
    members: list[Member] = field(default_factory=list)
    defined: dict[Buffer, Member] = field(default_factory=dict)
    """The buffers that are written just once, by a member."""
    private: set[Buffer] = field(default_factory=set)
    """The defined buffers that nothing outside a task reads."""

    @property
    def first_column_cut(self) -> int:
        """The number of the first cut that is not of a product's rows."""
        return 1 if self.has_rows else 0

    def has_tiles_within(self, tile_sizes: Sequence[int]) -> bool:
        """Return whether the stage's tiles are no longer than these, or can still be shortened.

        It must not be a product's stage, so that only the last cut can differ.
        """
        return not self.sizes_fixed or self.tile_sizes[-1] <= tile_sizes[-1]

    def tile_count(self, k: int) -> Int:
        """Return the number of tiles along cut `k`."""
        return sym.ceildiv(sym.product(self.extents[k]), self.tile_sizes[k])

    def tile_number(self, k: int) -> Int:
        """Return the symbol that says which tile of cut `k` a task has, or 0 if there is one."""
        last = min(sym.bounds(self.tile_count(k))[1] - 1, sym.MAX_SIZE)
        return sym.symbol(f"r{k}", 0, last) if last > 0 else 0


class _Use(NamedTuple):
    """A stage's access to a buffer."""

    stage: GridStage
    dims: TiledDims | None
    """The dimensions along which each task touches only its own tile, or None if it may stray."""


class _Definition(NamedTuple):
    """A statement that may be copied, and the version of each local buffer that it read."""

    assign: Assign
    operand_versions: dict[Buffer, int]


_Copies: TypeAlias = dict[Buffer, Member]


def _ordered_accesses(assign: Assign) -> list[Access]:
    """Return the accesses that decide where the assignment may be placed."""
    return [*local_accesses(assign), *fault_accesses(assign)]


class StagePlanner:
    """Plans one run of assignments: `place` each in order, and then call `stages`.

    The `uniform` buffers hold single values, of which each block has its own copy. The buffers in
    `defined_once` are those that one statement writes in full.
    """

    def __init__(self, divider: Divider, defined_once: set[Buffer], uniform: Set[Buffer]) -> None:
        self._divider, self._defined_once, self._uniform = divider, defined_once, uniform
        self._levels: dict[int, list[GridStage]] = defaultdict(list)
        self._latest_uses: dict[tuple[Buffer, bool], dict[_Use, None]] = defaultdict(dict)
        """The reads (False) or writes (True) of a buffer, at the highest level that has any."""
        self._versions: dict[Buffer, int] = defaultdict(int)
        """How often each buffer has been written."""
        self._definitions: dict[Buffer, _Definition] = {}

    def _conflicts(self, buffer: Buffer, writes: bool) -> list[_Use]:
        """Return the latest uses of a buffer that must come before a new read or write of it."""
        uses = list(self._latest_uses[buffer, True])
        if writes:
            uses += self._latest_uses[buffer, False]
        return uses

    def place(self, assign: Assign) -> None:
        """Put the next assignment into a stage."""
        dependences = [
            (use, at)
            for buffer, at, writes in _ordered_accesses(assign)
            for use in self._conflicts(buffer, writes)
        ]
        level = max((use.stage.level for use, _ in dependences), default=0)
        is_replicated = self._is_replicated(assign)
        if not is_replicated:
            for use, at in dependences:
                if use.stage.level == level and self._follow(assign, use, at):
                    return
        division = UNDIVIDED if is_replicated else self._divider.divide(assign)
        if not self._place_at_level(assign, division, level, is_replicated):
            is_placed = self._place_at_level(assign, division, level + 1, is_replicated)
            assert is_placed

    def _is_replicated(self, assign: Assign) -> bool:
        """Return whether every block runs a statement. A long reduction is first done in parts."""
        if assign.target not in self._uniform:
            return False
        return not (self._divider.is_long(assign) and self._divider.divide(assign).tiled_axes)

    def _follow(self, assign: Assign, use: _Use, at: Index) -> bool:
        """Try to join a stage that uses a buffer which the statement accesses at `at`."""
        stage, axes_by_index = use.stage, {axis.index: axis for axis in all_axes(assign)}
        if use.dims is None or stage.is_replicated:
            return False
        if not all(at[dim] in axes_by_index for dims in use.dims for dim in dims):
            return False
        tiled_axes = tuple(tuple(axes_by_index[at[dim]] for dim in dims) for dims in use.dims)
        flat = sum(tiled_axes, ())
        if tuple(map(program.extents, tiled_axes)) != stage.extents or len(set(flat)) < len(flat):
            return False
        return self._suits_tiles(assign, stage, tiled_axes) and self._join(
            stage, assign, tiled_axes
        )

    def _suits_tiles(self, assign: Assign, stage: GridStage, tiled_axes: TiledAxes) -> bool:
        """Return whether a statement would run well enough if it were cut as a stage is."""
        divider = self._divider
        is_product = divider.product(assign) is not None
        if is_product and divider.all_sizes_are_huge and not stage.is_product:
            return False  # With a huge number of rows, a product needs tiles that share its matrix.
        splits_terms = False  # Whether a cut lies along a reduced axis. See `_split_reduction`.
        for axes in tiled_axes:
            are_reduced = [axis in assign.reduce_axes for axis in axes]
            if any(are_reduced) and not all(are_reduced):
                return False
            splits_terms |= any(are_reduced)
        # This is the least work that a task can have: tiles of 1, unless their sizes are fixed.
        work = divider.work(assign, tiled_axes)
        if stage.sizes_fixed:
            work *= math.prod(stage.tile_sizes[stage.first_column_cut :])

        if not splits_terms:
            if is_product and not stage.has_rows and tensor_core_architecture(assign):
                return False  # Tensor cores need a tile of rows.
            limit = MAX_WORK if assign.reduce_op else MAX_WORK // _ELEMENTWISE_DIVISOR
            return work <= limit and not divider.is_long(assign)
        if not is_product:
            return divider.is_long(assign) and work <= MAX_WORK
        # Splitting a product suits, for example, one head's part of the projection after attention.
        if stage.is_product or any(varies(n) for shape in stage.extents for n in shape):
            return False
        tiled = sum(tiled_axes, ())
        depth = divider.guess_volume(tuple(a for a in assign.reduce_axes if a not in tiled))
        return depth >= _MIN_SPLIT_DEPTH and work <= _MAX_SPLIT_PRODUCT_WORK

    def _place_at_level(
        self, assign: Assign, division: Division, level: int, is_replicated: bool
    ) -> bool:
        """Try to put a statement into an old or a new stage of a level, cut by its `division`."""
        tiled_axes, tile_sizes, is_product = division
        extents, stages = tuple(map(program.extents, tiled_axes)), self._levels[level]
        for stage in stages[-_MAX_STAGES_TRIED:]:
            if (
                stage.extents == extents
                and stage.is_product == is_product
                and stage.is_replicated == is_replicated
                and (is_product or stage.has_tiles_within(tile_sizes))
                and len(stage.members) < _MAX_UNRELATED_MEMBERS
                and self._join(stage, assign, tiled_axes)
            ):
                return True

        product = self._divider.product(assign) if is_product else None
        stage = GridStage(
            level=level,
            number=len(stages),
            extents=extents,
            tile_sizes=list(tile_sizes),
            is_product=is_product,
            has_rows=product is not None and bool(product.m),
            is_replicated=is_replicated,
            sizes_fixed=is_product,
        )
        stages.append(stage)
        if self._join(stage, assign, tiled_axes):
            return True
        stages.pop()
        return False

    def _join(self, stage: GridStage, assign: Assign, tiled_axes: TiledAxes) -> bool:
        """Add a statement to a stage with the copies that it needs, or return False."""
        copies: _Copies = {}
        splits_terms = any(axis in assign.reduce_axes for axes in tiled_axes for axis in axes)
        if not (
            len(stage.members) < _MAX_MEMBERS
            and self._can_run_in(stage, assign, tiled_axes, copies, stores=not splits_terms)
            and self._can_afford(stage, copies)
        ):
            return False
        for copy in copies.values():
            self._add_member(stage, copy)
        member = Member(assign, tiled_axes)
        if tiled_axes and not stage.sizes_fixed:
            for tiled in member, *(copy for copy in copies.values() if copy.tiled_axes[-1]):
                tile_size = self._divider.tile_size(tiled.assign, tiled.tiled_axes)
                stage.tile_sizes[-1] = min(stage.tile_sizes[-1], tile_size)
        if splits_terms:
            self._split_reduction(stage, assign, tiled_axes)
        else:
            self._add_member(stage, member)
        return True

    def _can_run_in(
        self,
        stage: GridStage,
        assign: Assign,
        tiled_axes: TiledAxes,
        copies: _Copies,
        stores: bool,
    ) -> bool:
        """Return whether a task of the stage could run its share of a statement with no barrier.

        The copies that this takes are added to `copies`. Without `stores`, the result goes to a
        new buffer, so only the statement's reads count.
        """
        for buffer, at, writes in _ordered_accesses(assign):
            if writes and not stores:
                continue
            uses = [
                use for use in self._conflicts(buffer, writes) if use.stage.level >= stage.level
            ]
            dims = tiled_dims(at, tiled_axes)
            if buffer is FAULT_ORDER or buffer in self._uniform:
                # These pass between no blocks, so it is enough that the stages keep their order.
                positions = ((use.stage.level, use.stage.number) for use in uses)
                is_safe = all(position <= (stage.level, stage.number) for position in positions)
            elif definer := stage.defined.get(buffer) or copies.get(buffer):
                # The task must have computed either the same tile, or the whole dimension.
                pairs = zip(tiled_dims(definer.assign.at, definer.tiled_axes), dims, strict=True)
                is_safe = all(computed in ((), needed) for computed, needed in pairs)
            else:
                stays_in_task = all(use == _Use(stage, dims) for use in uses)
                is_safe = stays_in_task or self._copy(stage, buffer, dims, copies)
            if not is_safe:
                return False
        return True

    def _copy(self, stage: GridStage, buffer: Buffer, dims: TiledDims, copies: _Copies) -> bool:
        """Try to have each task compute the part of a buffer that it reads along these `dims`."""
        if buffer not in self._definitions or len(copies) >= _MAX_COPIES:
            return False
        source, operand_versions = self._definitions[buffer]
        if any(self._versions[operand] != n for operand, n in operand_versions.items()):
            return False  # An operand has been overwritten since.
        read_axes = (tuple(source.axes[dim] for dim in tile_dims) for tile_dims in dims)
        tiled_axes = tuple(
            axes if program.extents(axes) == extents else ()
            for axes, extents in zip(read_axes, stage.extents, strict=True)
        )
        if self._divider.work(source, tiled_axes) > MAX_WORK:
            return False
        if not self._can_run_in(stage, source, tiled_axes, copies, stores=False):
            return False
        copies[buffer] = Member(source, tiled_axes, is_copy=True)
        return True

    def _can_afford(self, stage: GridStage, copies: _Copies) -> bool:
        """Return whether the copies cost less than a barrier, for one task and for all together."""
        divider, task_work = self._divider, 0
        for assign, tiled_axes, _ in copies.values():
            work, repeats = divider.work(assign, tiled_axes), 1
            for k, axes in enumerate(tiled_axes):
                if not axes:  # Every task along this cut computes the same elements.
                    repeats *= divider.guess(stage.tile_count(k))
                elif stage.sizes_fixed and k >= stage.first_column_cut:
                    work *= stage.tile_sizes[k]
            task_work += work
            is_wasteful = work > _NEGLIGIBLE_WORK and work * repeats > _MAX_REPEATS * MAX_WORK
            if task_work > MAX_WORK or is_wasteful:
                return False
        return True

    def _add_member(self, stage: GridStage, member: Member) -> None:
        """Add a statement to a stage, and record what it reads and writes."""
        assign, tiled_axes, is_copy = member
        stage.members.append(member)
        for buffer, at, writes in _ordered_accesses(assign):
            if buffer not in stage.defined and not (writes and is_copy):
                dims = tiled_dims(at, tiled_axes)
                self._record_use(buffer, writes, _Use(stage, dims if all(dims) else None))
        target = assign.target
        if not is_copy:
            self._versions[target] += 1
        if target in self._defined_once and target not in self._uniform:
            stage.defined[target] = member
            if not is_copy and not self._divider.product(assign):
                operands = (buffer for buffer in program.reads((assign,)) if buffer.kind == "local")
                versions = {operand: self._versions[operand] for operand in operands}
                self._definitions[target] = _Definition(assign, versions)

    def _record_use(self, buffer: Buffer, writes: bool, use: _Use) -> None:
        uses = self._latest_uses[buffer, writes]
        latest_level = next(iter(uses), use).stage.level
        if use.stage.level > latest_level:
            uses.clear()
        if use.stage.level >= latest_level:
            uses[use] = None

    def _split_reduction(self, stage: GridStage, assign: Assign, tiled_axes: TiledAxes) -> None:
        """Have each task reduce its own tile, and place a statement that reduces those parts.

        With tiles of 1,024, `m = max over k < 32768: x[k]` becomes

            parts[task] = max over k < 1024: x[1024 * task + k]
            m = max over z < 32: parts[z]

        An argmax also stores each part's place in its tile, and looks up that of the best part.
        """
        stage.sizes_fixed = True
        op, axes = assign.reduce_op, assign.axes
        name = f"{assign.target.name}_{next(self._divider.serial_numbers)}"
        split_cuts = [k for k, tiled in enumerate(tiled_axes) if tiled[0] in assign.reduce_axes]
        part_axes = tuple(self._divider.partial_axis(k, stage.tile_count(k)) for k in split_cuts)
        task = tuple(expr.index(stage.tile_number(k)) for k in split_cuts)
        result = program.indices(axes)

        shape = program.extents(part_axes + axes)
        parts = Buffer(f"{name}_parts", "local", assign.value.dtype, shape)
        partial = replace(assign, target=parts, at=(*task, *result), predicate=TRUE)
        self._add_member(stage, Member(replace(partial, reduce_op=ARG_OPS.get(op, op)), tiled_axes))
        part = parts[*program.indices(part_axes), *result]
        if op not in ARG_OPS:
            self.place(replace(assign, value=part, reduce_axes=part_axes))
            return

        places = replace(parts, name=f"{name}_places", dtype=INT64)
        self._add_member(stage, Member(replace(partial, target=places), tiled_axes))
        best = Buffer(f"{name}_best", "local", INT64, program.extents(axes), holds_positions=True)
        self._defined_once.add(best)
        self.place(Assign(axes, best, result, part, TRUE, op, part_axes))
        place = best[result] * stage.tile_sizes[split_cuts[0]] + places[best[result], *result]
        self.place(replace(assign, value=place, reduce_op="", reduce_axes=()))

    def stages(self, live_out: Set[Buffer]) -> list[GridStage]:
        """Return the stages in order, given the buffers that later code reads.

        A statement is dropped if all its readers have copies of it.
        """
        ordered = [stage for level in sorted(self._levels) for stage in self._levels[level]]
        live = set(live_out)
        for stage in reversed(ordered):
            live |= _prune(stage, live)
        return [stage for stage in ordered if stage.members]


def _prune(stage: GridStage, live: Set[Buffer]) -> set[Buffer]:
    """Drop a stage's dead members and mark its private buffers. Return what it needs of others."""
    kept, read = [], set[Buffer]()
    for member in reversed(stage.members):
        target = member.assign.target
        is_private = target in stage.defined and (member.is_copy or target not in live)
        if is_private and target not in read:
            continue
        if is_private:
            stage.private.add(target)
        kept.append(member)
        read.update(program.reads((member.assign,)))
    stage.members = kept[::-1]
    return read - stage.defined.keys()
