"""Gathers a grid's statements into stages, so that it waits at few barriers.

A stage is cut into tasks. Each is one block's tile of some axes, in every statement of the stage,
so that values pass between those within the block. Stages of one level do not depend on each other.
A statement joins the stage that makes what it reads; or else takes copies of the light statements
that it needs, as of a normalisation, into a stage of its own; or else waits for the next level.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..analysis.dependence import FAULT_ORDER, Access, fault_accesses, local_accesses
from ..ir import expr, program
from ..ir.expr import INT64, TRUE, Buffer, Index
from ..ir.program import ARG_OPS, Assign, all_axes
from ..ir.shapes import varies
from ..passes.tiling import TiledAxes, TiledDims, tiled_dims
from .division import MAX_WORK, Divider, Division
from .reduction import tensor_core_architecture

_MAX_MEMBERS, _MAX_COPIES = 48, 24
_MAX_UNRELATED_MEMBERS = 12  # members, for a statement that needs none of them to join
_NEGLIGIBLE_WORK = 1024  # elements, that every task may work out again however many tasks there are


class Member(NamedTuple):
    assign: Assign
    tiled_axes: TiledAxes
    is_copy: bool = False


@dataclass(eq=False)
class GridStage:
    level: int
    number: int
    extents: tuple[Shape, ...]
    tile_sizes: list[int]
    product: bool = False
    has_rows: bool = False
    """The first tile is of a product's rows."""
    replicated: bool = False
    """Each block runs it, and so knows the single values that it makes."""
    sizes_fixed: bool = False
    members: list[Member] = field(default_factory=list)
    defined: dict[Buffer, Member] = field(default_factory=dict)
    private: set[Buffer] = field(default_factory=set)
    """What it defines for itself alone."""

    def count(self, k: int) -> Int:
        return sym.ceildiv(sym.product(self.extents[k]), self.tile_sizes[k])

    def task(self, k: int) -> Int:
        most = min(sym.bounds(self.count(k))[1] - 1, sym.MAX_SIZE)
        return sym.symbol(f"r{k}", 0, most) if most > 0 else 0


class _Touch(NamedTuple):
    stage: GridStage
    dims: TiledDims | None


def _ordered_accesses(assign: Assign) -> list[Access]:
    """Return the accesses that decide where the assignment may be placed."""
    return [*local_accesses(assign), *fault_accesses(assign)]


class StagePlanner:
    """For one run of assignments. Each block has its own copy of the `uniform` buffers."""

    def __init__(self, divider: Divider, single: set[Buffer], uniform: Set[Buffer]) -> None:
        self._divider, self._single, self._uniform = divider, single, uniform
        self._stages: dict[int, list[GridStage]] = defaultdict(list)
        self._touches: dict[tuple[Buffer, bool], dict[_Touch, None]] = defaultdict(dict)
        self._versions: dict[Buffer, int] = defaultdict(int)
        self._sources: dict[Buffer, tuple[Assign, dict[Buffer, int]]] = {}

    def _is_ordered(self, buffer: Buffer) -> bool:
        return buffer is FAULT_ORDER or buffer in self._uniform

    def _conflicts(self, buffer: Buffer, writes: bool) -> list[_Touch]:
        return [*self._touches[buffer, True], *(self._touches[buffer, False] if writes else ())]

    def place(self, assign: Assign) -> None:
        divider = self._divider
        before = [
            (t, at)
            for b, at, writes in _ordered_accesses(assign)
            for t in self._conflicts(b, writes)
        ]
        level = max((touch.stage.level for touch, _ in before), default=0)
        replicated = assign.target in self._uniform
        replicated = replicated and not (
            divider.is_long(assign) and divider.divide(assign).tiled_axes
        )
        for touch, at in [] if replicated else before:
            tiled_axes = self._following(assign, touch, at) if touch.stage.level == level else None
            if tiled_axes is not None and self._join(touch.stage, assign, tiled_axes):
                return
        division = Division((), ()) if replicated else divider.divide(assign)
        if not self._settle(assign, division, level, replicated):
            placed = self._settle(assign, division, level + 1, replicated)
            assert placed

    def _following(self, assign: Assign, touch: _Touch, at: Index) -> TiledAxes | None:
        """The axes by which it would share a stage's tasks, if that is worth it."""
        stage, divider = touch.stage, self._divider
        own = {axis.index: axis for axis in all_axes(assign)}
        if (
            touch.dims is None
            or stage.replicated
            or not all(at[d] in own for ds in touch.dims for d in ds)
        ):
            return None
        tiled_axes = tuple(tuple(own[at[d]] for d in dims) for dims in touch.dims)
        every, product = sum(tiled_axes, ()), bool(divider.product(assign))
        reduced = [{axis in assign.reduce_axes for axis in axes} for axes in tiled_axes]
        if tuple(map(program.extents, tiled_axes)) != stage.extents or len({*every}) < len(every):
            return None
        if {True, False} in reduced or (product and not stage.product and divider.wide):
            return None
        work = divider.work(assign, tiled_axes) * math.prod(
            stage.tile_sizes[stage.has_rows :] * stage.sizes_fixed
        )
        if {True} not in reduced:
            most = MAX_WORK if assign.reduce_op else MAX_WORK // 4
            rowless = product and not stage.has_rows and tensor_core_architecture(assign)
            return (
                tiled_axes if work <= most and not divider.is_long(assign) and not rowless else None
            )
        if product:  # as a head's part of the projection after attention, where rows stay few
            few = not any(varies(n) for shape in stage.extents for n in shape) and not stage.product
            deep = divider.size(tuple(a for a in assign.reduce_axes if a not in every)) >= 32
            return tiled_axes if few and deep and work <= 2 * MAX_WORK else None
        return tiled_axes if divider.is_long(assign) and work <= MAX_WORK else None

    def _settle(self, assign: Assign, division: Division, level: int, replicated: bool) -> bool:
        """In a stage of this level that is cut as it likes: one that is there, or a new one."""
        tiled_axes, tile_sizes, product = division
        kind = tuple(map(program.extents, tiled_axes)), product, replicated
        for stage in self._stages[level][-_MAX_UNRELATED_MEMBERS:]:
            alike = (stage.extents, stage.product, stage.replicated) == kind
            fits = product or not stage.sizes_fixed or list(tile_sizes) >= stage.tile_sizes
            roomy = len(stage.members) < _MAX_UNRELATED_MEMBERS
            if alike and fits and roomy and self._join(stage, assign, tiled_axes):
                return True
        rows = bool(product and (found := self._divider.product(assign)) and found.m)
        number = len(self._stages[level])
        stage = GridStage(
            level, number, kind[0], list(tile_sizes), product, rows, replicated, product
        )
        self._stages[level].append(stage)
        if not (joined := self._join(stage, assign, tiled_axes)):
            self._stages[level].pop()
        return joined

    def _join(self, stage: GridStage, assign: Assign, tiled_axes: TiledAxes) -> bool:
        copies: dict[Buffer, Member] = {}
        split = any(axis in assign.reduce_axes for axes in tiled_axes for axis in axes)
        roomy = len(stage.members) < _MAX_MEMBERS
        if not (roomy and self._gather(stage, assign, tiled_axes, copies, not split)):
            return False
        if not self._affords(stage, copies):
            return False
        for copy in copies.values():
            self._enter(stage, copy)
        if tiled_axes and not stage.sizes_fixed:
            every = (
                Member(assign, tiled_axes),
                *(copy for copy in copies.values() if copy.tiled_axes[-1]),
            )
            stage.tile_sizes[-1] = min(
                stage.tile_sizes[-1], *(self._divider.tile_size(*x[:2]) for x in every)
            )
        if split:
            self._in_parts(stage, assign, tiled_axes)
        else:
            self._enter(stage, Member(assign, tiled_axes))
        return True

    def _gather(
        self,
        stage: GridStage,
        assign: Assign,
        tiled_axes: TiledAxes,
        copies: dict[Buffer, Member],
        stores: bool,
    ) -> bool:
        """Whether a task has all that the statement needs, given copies of some statements."""
        for buffer, at, writes in _ordered_accesses(assign):
            if writes and not stores:
                continue
            touches = [t for t in self._conflicts(buffer, writes) if t.stage.level >= stage.level]
            dims = tiled_dims(at, tiled_axes)
            if self._is_ordered(buffer):
                places = ((t.stage.level, t.stage.number) for t in touches)
                fine = all(place <= (stage.level, stage.number) for place in places)
            elif own := stage.defined.get(buffer) or copies.get(buffer):
                pairs = zip(tiled_dims(own.assign.at, own.tiled_axes), dims, strict=True)
                fine = all(theirs in ((), mine) for theirs, mine in pairs)
            else:
                fine = all(touch == (stage, dims) for touch in touches)
                fine = fine or self._copy(stage, buffer, dims, copies)
            if not fine:
                return False
        return True

    def _copy(
        self, stage: GridStage, buffer: Buffer, dims: TiledDims, copies: dict[Buffer, Member]
    ) -> bool:
        source, versions = self._sources.get(buffer, (None, {}))
        stale = any(self._versions[read] != n for read, n in versions.items())
        if source is None or stale or len(copies) >= _MAX_COPIES:
            return False
        pairs = zip((tuple(source.axes[d] for d in ds) for ds in dims), stage.extents, strict=True)
        tiled_axes = tuple(axes if program.extents(axes) == shape else () for axes, shape in pairs)
        light = self._divider.work(source, tiled_axes) <= MAX_WORK
        if done := light and self._gather(stage, source, tiled_axes, copies, stores=False):
            copies[buffer] = Member(source, tiled_axes, is_copy=True)
        return done

    def _affords(self, stage: GridStage, copies: dict[Buffer, Member]) -> bool:
        divider, total = self._divider, 0
        for assign, tiled_axes, _ in copies.values():
            tiles = list(enumerate(tiled_axes))
            tile_sizes = (stage.tile_sizes[k] for k, axes in tiles[stage.has_rows :] if axes)
            work = divider.work(assign, tiled_axes) * (
                math.prod(tile_sizes) if stage.sizes_fixed else 1
            )
            times = math.prod(divider.guess(stage.count(k)) for k, axes in tiles if not axes)
            total += work
            if total > MAX_WORK or (work > _NEGLIGIBLE_WORK and work * times > 256 * MAX_WORK):
                return False
        return True

    def _enter(self, stage: GridStage, member: Member) -> None:
        assign, tiled_axes, is_copy = member
        stage.members.append(member)
        for buffer, at, writes in _ordered_accesses(assign):
            if buffer not in stage.defined and not (writes and is_copy):
                dims, touches = tiled_dims(at, tiled_axes), self._touches[buffer, writes]
                if touches and next(iter(touches)).stage.level < stage.level:
                    touches.clear()
                if not touches or next(iter(touches)).stage.level == stage.level:
                    touches[_Touch(stage, dims if all(dims) else None)] = None
        target = assign.target
        self._versions[target] += not is_copy
        if target in self._single and target not in self._uniform:
            stage.defined[target] = member
            if not is_copy and not self._divider.product(assign):
                read = {b: self._versions[b] for b in program.reads((assign,)) if b.kind == "local"}
                self._sources[target] = assign, read

    def _in_parts(self, stage: GridStage, assign: Assign, tiled_axes: TiledAxes) -> None:
        """Each task reduces its tile, and another statement then reduces those parts."""
        stage.sizes_fixed, op = True, assign.reduce_op
        name = f"{assign.target.name}_{next(self._divider.serial)}"
        cuts = [k for k, axes in enumerate(tiled_axes) if axes[0] in assign.reduce_axes]
        over = tuple(self._divider.partial_axis(k, stage.count(k)) for k in cuts)
        own, tasks = program.indices(assign.axes), (expr.index(stage.task(k)) for k in cuts)
        parts = Buffer(
            f"{name}_parts", "local", assign.value.dtype, program.extents(over + assign.axes)
        )
        part = replace(assign, target=parts, at=(*tasks, *own), predicate=TRUE)
        self._enter(stage, Member(replace(part, reduce_op=ARG_OPS.get(op, op)), tiled_axes))
        value = parts[*program.indices(over), *own]
        if op not in ARG_OPS:
            return self.place(replace(assign, value=value, reduce_axes=over))
        places = replace(parts, name=f"{name}_places", dtype=INT64)
        self._enter(stage, Member(replace(part, target=places), tiled_axes))
        best = Buffer(
            f"{name}_best", "local", INT64, program.extents(assign.axes), holds_positions=True
        )
        self._single.add(best)
        self.place(Assign(assign.axes, best, own, value, TRUE, op, over))
        place = best[own] * stage.tile_sizes[cuts[0]] + places[best[own], *own]
        return self.place(replace(assign, value=place, reduce_op="", reduce_axes=()))

    def stages(self, wanted: Set[Buffer]) -> list[GridStage]:
        """In order, less what only copies use. Later code reads the `wanted` buffers."""
        found, needed = [], set[Buffer]()
        for stage in (s for level in sorted(self._stages)[::-1] for s in self._stages[level][::-1]):
            kept, inside = [], set[Buffer]()
            for member in reversed(stage.members):
                target = member.assign.target
                shared = not member.is_copy and (target in needed or target in wanted)
                if target not in stage.defined or shared or target in inside:
                    kept.append(member)
                    inside.update(program.reads((member.assign,)))
                    stage.private |= {target} if target in stage.defined and not shared else set()
            needed |= inside - stage.defined.keys()
            stage.members = kept[::-1]
            found += [stage] * bool(kept)
        return found[::-1]
