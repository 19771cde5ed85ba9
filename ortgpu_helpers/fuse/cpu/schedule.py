"""A loop on the CPU: its tiles of rows, the stages of each step, and how many threads take part."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis.dependence import defined_once
from ..analysis.liveness import LiveRange, copy_source, live_ranges, reuse_buffers
from ..cpu_cost import L2_BYTES
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, NotFusable, Program, stride
from ..ir.shapes import Values, upper, value
from ..ir.verify import after_every_pass, verify, verify_fragment
from ..kernel import Geometry
from ..passes.hoist_matmuls import hoist_in_blocks
from ..passes.tiling import TiledAxis
from . import nests, tiles
from .nests import LoopNest, NestBuilder, Stage
from .processor import Processor
from .products import MatmulCall, Packer
from .tiles import AHEAD, FROM, STEPS

_L1_BYTES = 24 << 10  # that a tile may count on
_PRODUCT_ROWS = 96  # From this many on, a product gains no more from reusing its weights.
_STRIDED_ROWS = 8  # Each takes a line of the cache, perhaps all in one set.
_TRANSPOSED_ROWS, _TRANSPOSED_STEPS = 32, 128
_WORTH_THREADS = 250_000  # cycles of a whole launch


class TileSchedule:
    def __init__(
        self,
        loop_program: Program,
        tiled_axes: Sequence[TiledAxis],
        inner: TiledAxis | None,
        processor: Processor,
        constants: Set[Buffer],
        usual: Values,
    ) -> None:
        """`loop_program` is the program of one row along the `tiled_axes`.

        `usual` are the sizes to tune for.
        """
        self.tiled_axes, self.inner, self.processor = tiled_axes, inner, processor
        loop_program = (
            tiles.tile_program(loop_program, tiled_axes, inner) if tiled_axes else loop_program
        )
        extents = {tiled: value(tiled.axis.extent, usual) for tiled in self.dynamic_axes}
        usual = {**usual, **self._tile_values({c: min(n, 64) for c, n in extents.items()}, 16)}
        self.packer = Packer(constants, processor.vector_bytes, usual)
        nest_builder = NestBuilder(processor.vector_bytes, usual, self.packer)

        def is_early(assign: Assign) -> bool:
            """Return whether it is a product with fixed weights, or stages an input."""
            call = nest_builder.as_product(assign) if assign.is_product else None
            if call is not None and call.b.symbols.isdisjoint(loop_program.loop.varying):
                return True
            return tiles.stages_input(assign)

        steps = TiledAxis(loop_program.loop.counter, FROM, STEPS, AHEAD)
        early, self.program, late = hoist_in_blocks(
            loop_program, steps, is_early, tiles.delivers_output
        )
        blocks = self.program.before, early, self.program.loop.body, late, self.program.after
        self.parts = [*map(nest_builder.build, blocks)]
        self.before, self.early, self.body, self.late, self.after = self.parts
        self.packing = NestBuilder(processor.vector_bytes, usual, self.packer).build(
            tuple(self.packer.packings.values())
        )
        self.block = tuple(
            s for part in self.parts for stage in part for s in nests.statements(stage)
        )
        if after_every_pass():
            self._verify()
        held = {b for b, _ in self.program.loop.go.loads()}
        nests.mark_register_buffers(self.parts, defined_once(self.block) - held)
        self._cycles = [
            self._total(stages, usual) for stages in (self.early + self.late, self.body)
        ]
        self.products = [
            s for s, _ in nests.leaves(self.early + self.body) if isinstance(s, MatmulCall)
        ]
        self.usual, self.far_weights = usual, value(self._weight_bytes, usual) > L2_BYTES

    def _verify(self) -> None:
        """Check the stages as a program, in which a block of steps is the whole loop."""
        before, early, body, late, after = (nests.as_block(p) for p in self.parts)
        loop = replace(self.program.loop, body=body)
        verify(replace(self.program, before=before + early, loop=loop, after=late + after))
        verify_fragment(early + late + nests.as_block(self.packing), ())

    @property
    def dynamic_axes(self) -> list[TiledAxis]:
        """Those whose tiles are sized for each run."""
        return [tiled for tiled in self.tiled_axes if tiled.start != 0]

    @cached_property
    def tile_starts(self) -> set[sym.Symbol]:
        """The symbols that say where a tile begins along each row axis."""
        return {symbol for tiled in self.dynamic_axes for symbol in sym.symbols(tiled.start)}

    def _tile_values(self, sizes: dict[TiledAxis, int], steps: int) -> dict[str, int]:
        found = {str(FROM): 0, str(STEPS): steps, str(AHEAD): steps}
        for tiled, size in sizes.items():
            found |= {str(tiled.start): 0, str(tiled.count): size, str(tiled.capacity): size}
        return found

    def _total(self, stages: Sequence[Stage], usual: Values) -> Int:
        return sum(
            times
            * (
                s.cycles
                if isinstance(s, LoopNest)
                else s.cycles(self.processor.vector_bytes, usual)
            )
            for s, times in nests.leaves(stages)
        )

    def capacity_bytes(self, buffer: Buffer) -> Int:
        """The most bytes that it needs in any tile and step."""
        most = {sym.as_atom(c.count): c.capacity for c in self.dynamic_axes} | {
            sym.as_atom(STEPS): AHEAD
        }
        sizes = (upper(sym.substitute(size, most)) for size in buffer.shape)  # type: ignore[arg-type]
        return sym.product(sizes) * int(buffer.dtype.itemsize)

    @cached_property
    def _live_ranges(self) -> dict[Buffer, LiveRange]:
        """The first and the last stage of a step that touch each buffer."""
        return live_ranges(
            (position, buffer)
            for position, stage in enumerate(self.body)
            for buffer in program.buffers(nests.statements(stage))
        )

    @cached_property
    def _lasting(self) -> dict[Buffer, None]:
        """The buffers that are used outside a step."""
        stages = self.before + self.early + self.late + self.after
        block = tuple(statement for stage in stages for statement in nests.statements(stage))
        return dict.fromkeys([*program.buffers(block), *dict(self.program.loop.go.loads())])

    @cached_property
    def slots(self) -> tuple[dict[Buffer, int], list[Int]]:
        """Each local buffer's slot of scratch, and each slot's bytes.

        Buffers that live only within a step share a slot where they can.
        """
        in_registers = {
            buffer
            for part in self.parts
            for stage, _ in nests.leaves(part)
            if isinstance(stage, LoopNest)
            for buffer in stage.in_registers
        }
        in_memory = [
            buffer
            for buffer in {**self._lasting, **self._live_ranges}
            if buffer.kind == "local" and buffer not in in_registers
        ]
        temporaries = (b for b in in_memory if b.shape and b not in self._lasting)
        owners = reuse_buffers({b: self._live_ranges[b] for b in temporaries}, self.capacity_bytes)
        slots: dict[Buffer, int] = {}
        sizes: list[Int] = []
        for buffer in in_memory:
            owner = owners.get(buffer, buffer)
            if owner is buffer:
                slots[buffer] = len(sizes)
                sizes.append(self.capacity_bytes(buffer))
            else:
                slots[buffer] = slots[owner]
        return slots, sizes

    def swappable_copy(self, stage: Stage) -> tuple[Buffer, Buffer] | None:
        """To and from, if it only copies a buffer of the step that is then done with."""
        if not isinstance(stage, LoopNest) or len(stage.assigns) > 1 or not stage.axes:
            return None
        source = copy_source(assign := stage.assigns[0])
        done = (
            source
            and source not in self._lasting
            and self.body[self._live_ranges[source].last] is stage
        )
        return (assign.target, source) if source and done else None

    @cached_property
    def scratch_bytes(self) -> Int:
        """For one thread."""
        return sum(sym.ceildiv(nbytes, 64) * 64 for nbytes in self.slots[1])

    @cached_property
    def _weight_bytes(self) -> Int:
        shared = {p.b.buffer: p for p in self.products if p.b.buffer and p.b.buffer.kind != "local"}
        return sum(p.n.extent * p.k.extent * int(p.b.dtype.itemsize) for p in shared.values())

    @cached_property
    def _rows_along_time(self) -> int:
        """The rows of a tile, if each has its steps side by side in memory. Else 0."""
        counter = self.program.loop.counter.symbol
        for assign in program.assignments(self.program.loop.body):
            for x in (*assign.value.nodes(), assign.target[assign.at]):
                if (
                    x.buffer
                    and x.buffer.kind != "local"
                    and x.symbols & self.tile_starts
                    and stride(x, counter) in (1, -1)
                ):
                    return _STRIDED_ROWS
        transposes = self.inner and (self.early or self.late) and not self.products
        return _TRANSPOSED_ROWS if transposes else 0

    def _tiling(self, values: Values, threads: int) -> tuple[dict[str, int], int]:
        """The values of a full tile's symbols, and how many tiles there are."""
        extents = {tiled: value(tiled.axis.extent, values) for tiled in self.dynamic_axes}
        if any(value(tiled.axis.extent, values) == 0 for tiled in self.tiled_axes):
            raise NotFusable("it has no rows")
        one = {**values, **self._tile_values(dict.fromkeys(extents, 1), 1)}
        weights = value(self._weight_bytes, one)
        rows = max(_L1_BYTES // max(value(sum(self.slots[1]), one), 1), 1)
        if weights > _L1_BYTES:
            near = weights <= L2_BYTES and all(p.kind == "packed" for p in self.products)
            rows = max(rows, _PRODUCT_ROWS * (1 if near else 4))
        elif self._rows_along_time:
            rows = self._rows_along_time
        sizes: dict[TiledAxis, int] = {}
        for tiled in reversed(sorted(self.dynamic_axes, key=lambda tiled: tiled is self.inner)):  # noqa: C413
            sizes[tiled] = self._piece(tiled, extents[tiled], -(-extents[tiled] // rows))
            rows = max(rows // sizes[tiled], 1)
        # Large weights are better shared out by columns, so that each thread reads only its own.
        if weights <= L2_BYTES or math.prod(extents.values()) >= _PRODUCT_ROWS * threads:
            for tiled in self.dynamic_axes:
                others = math.prod(-(-extents[c] // sizes[c]) for c in sizes if c is not tiled)
                pieces = -(-extents[tiled] // sizes[tiled])
                if others * pieces % threads and others * pieces < 8 * threads:
                    more = threads // math.gcd(others, threads)
                    sizes[tiled] = self._piece(tiled, extents[tiled], -(-pieces // more) * more)
        wanted = _PRODUCT_ROWS * (1 if weights <= L2_BYTES else 4)
        wanted = wanted if self.products else _TRANSPOSED_ROWS * _TRANSPOSED_STEPS
        steps = min(
            -(-wanted // math.prod(sizes.values())), max(values["last"] - values["first"], 1)
        )
        count = math.prod(-(-extents[tiled] // size) for tiled, size in sizes.items())
        return self._tile_values(sizes, steps), count

    def _piece(self, tiled: TiledAxis, extent: int, pieces: int) -> int:
        """The size of so many pieces. Those along vectors are whole lines of the cache."""
        size = -(-extent // pieces)
        unit = 1 if tiled is not self.inner else min(self._rows_along_time or 16, 16)
        return min(-(-size // unit) * unit, extent)

    def cycles(self, values: Values) -> float:
        """Of one step, on one thread."""
        tile, count = self._tiling(values, 1)
        early, body = (value(cycles, {**values, **tile}) for cycles in self._cycles)
        return count * (early / tile[str(STEPS)] + body + 4)

    def geometry(self, threads: int, values: Values, _resident: int) -> Geometry:
        worth = self.cycles(values) * (values["last"] - values["first"]) >= _WORTH_THREADS
        tile, count = self._tiling(values, threads if worth else 1)
        tasks = min(count, threads) if worth else 1
        return Geometry(1, values={**tile, "tasks": tasks, "helpers": threads if tasks == 1 else 1})

    def __str__(self) -> str:
        return "\n".join(self._describe())

    def _describe(self) -> Iterator[str]:
        rows = " x ".join(str(tiled.axis.extent) for tiled in self.tiled_axes)
        yield f"{self.processor.name}; " + (f"tiles of {rows} rows" if rows else "no rows apart")
        for when, stages in ("for several steps", self.early + self.late), ("in a step", self.body):
            for stage, _ in nests.leaves(stages):
                if isinstance(stage, MatmulCall):
                    size = f"{stage.rows} x {stage.k.extent} x {stage.n.extent}"
                    yield f"{when}: {stage.assign.target.name} is a product of {size}, {stage.kind}"
                else:
                    names, along = ", ".join(a.target.name for a in stage.assigns), stage.along
                    how = f"{stage.lanes} lanes along {along.extent}" if along else "no vectors"
                    how = (
                        "a transposing copy"
                        if nests.transposed_axes(stage.assigns[0]) and not along
                        else how
                    )
                    yield f"{when}: {names}, with {how}"
