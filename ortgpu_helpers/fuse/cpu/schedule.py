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
from . import sweeps, tiles
from .processor import Processor
from .products import MatrixProduct, Packer
from .sweeps import Arranger, Stage, Sweep
from .tiles import AHEAD, FROM, STEPS

_L1_BYTES = 24 << 10  # that a tile may count on
_PRODUCT_ROWS = 96  # From this many on, a product gains no more from reusing its weights.
_STRIDED_ROWS = 8  # Each takes a line of the cache, perhaps all in one set.
_TURNED_ROWS, _TURNED_STEPS = 32, 128
_WORTH_THREADS = 250_000  # cycles of a whole launch


class TileSchedule:
    def __init__(
        self,
        whole: Program,
        cuts: Sequence[TiledAxis],
        inner: TiledAxis | None,
        processor: Processor,
        constants: Set[Buffer],
        usual: Values,
    ) -> None:
        """`whole` is the program of one row along the `cuts`. `usual` are the sizes to tune for."""
        self.cuts, self.inner, self.processor = cuts, inner, processor
        whole = tiles.tiled(whole, cuts, inner) if cuts else whole
        extents = {cut: value(cut.axis.extent, usual) for cut in self.free_cuts}
        usual = {**usual, **self._tile_values({c: min(n, 64) for c, n in extents.items()}, 16)}
        self.packer = Packer(constants, processor.vector_bytes, usual)
        arranger = Arranger(processor.vector_bytes, usual, self.packer)

        def is_early(assign: Assign) -> bool:
            """Return whether it is a product with fixed weights, or stages an input."""
            call = arranger.as_product(assign) if assign.is_product else None
            if call is not None and call.b.symbols.isdisjoint(whole.loop.varying):
                return True
            return tiles.stages_input(assign)

        steps = TiledAxis(whole.loop.counter, FROM, STEPS, AHEAD)
        early, self.program, late = hoist_in_blocks(whole, steps, is_early, tiles.delivers_output)
        blocks = self.program.before, early, self.program.loop.body, late, self.program.after
        self.parts = [*map(arranger.arrange, blocks)]
        self.before, self.early, self.body, self.late, self.after = self.parts
        self.packing = Arranger(processor.vector_bytes, usual, self.packer).arrange(
            tuple(self.packer.made.values())
        )
        self.block = tuple(
            s for part in self.parts for stage in part for s in sweeps.statements(stage)
        )
        if after_every_pass():
            self._verify()
        held = {b for b, _ in self.program.loop.go.loads()}
        sweeps.find_values(self.parts, defined_once(self.block) - held)
        self._cycles = [
            self._total(stages, usual) for stages in (self.early + self.late, self.body)
        ]
        self.products = [
            s for s, _ in sweeps.leaves(self.early + self.body) if isinstance(s, MatrixProduct)
        ]
        self.usual, self.far_weights = usual, value(self._weight_bytes, usual) > L2_BYTES

    def _verify(self) -> None:
        """Check the stages as a program, in which a block of steps is the whole loop."""
        before, early, body, late, after = (sweeps.as_block(p) for p in self.parts)
        loop = replace(self.program.loop, body=body)
        verify(replace(self.program, before=before + early, loop=loop, after=late + after))
        verify_fragment(early + late + sweeps.as_block(self.packing), ())

    @property
    def free_cuts(self) -> list[TiledAxis]:
        """Those whose tiles are sized for each run."""
        return [cut for cut in self.cuts if cut.start != 0]

    @cached_property
    def tile_starts(self) -> set[sym.Symbol]:
        """The symbols that say where a tile begins along each row axis."""
        return {symbol for cut in self.free_cuts for symbol in sym.symbols(cut.start)}

    def _tile_values(self, sizes: dict[TiledAxis, int], steps: int) -> dict[str, int]:
        found = {str(FROM): 0, str(STEPS): steps, str(AHEAD): steps}
        for cut, size in sizes.items():
            found |= {str(cut.start): 0, str(cut.count): size, str(cut.capacity): size}
        return found

    def _total(self, stages: Sequence[Stage], usual: Values) -> Int:
        return sum(
            times
            * (s.cycles if isinstance(s, Sweep) else s.cycles(self.processor.vector_bytes, usual))
            for s, times in sweeps.leaves(stages)
        )

    def room(self, buffer: Buffer) -> Int:
        """The most bytes that it needs in any tile and step."""
        most = {sym.as_atom(c.count): c.capacity for c in self.free_cuts} | {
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
            for buffer in program.buffers(sweeps.statements(stage))
        )

    @cached_property
    def _lasting(self) -> dict[Buffer, None]:
        """The buffers that are used outside a step."""
        stages = self.before + self.early + self.late + self.after
        block = tuple(statement for stage in stages for statement in sweeps.statements(stage))
        return dict.fromkeys([*program.buffers(block), *dict(self.program.loop.go.loads())])

    @cached_property
    def slots(self) -> tuple[dict[Buffer, int], list[Int]]:
        """Each local buffer's slot of scratch, and each slot's bytes.

        Buffers that live only within a step share a slot where they can.
        """
        in_registers = {
            buffer
            for part in self.parts
            for stage, _ in sweeps.leaves(part)
            if isinstance(stage, Sweep)
            for buffer in stage.values
        }
        in_memory = [
            buffer
            for buffer in {**self._lasting, **self._live_ranges}
            if buffer.kind == "local" and buffer not in in_registers
        ]
        temporaries = (b for b in in_memory if b.shape and b not in self._lasting)
        owners = reuse_buffers({b: self._live_ranges[b] for b in temporaries}, self.room)
        slots: dict[Buffer, int] = {}
        sizes: list[Int] = []
        for buffer in in_memory:
            owner = owners.get(buffer, buffer)
            if owner is buffer:
                slots[buffer] = len(sizes)
                sizes.append(self.room(buffer))
            else:
                slots[buffer] = slots[owner]
        return slots, sizes

    def swapped(self, stage: Stage) -> tuple[Buffer, Buffer] | None:
        """To and from, if it only copies a buffer of the step that is then done with."""
        if not isinstance(stage, Sweep) or len(stage.assigns) > 1 or not stage.axes:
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
        turns = self.inner and (self.early or self.late) and not self.products
        return _TURNED_ROWS if turns else 0

    def _tiling(self, values: Values, threads: int) -> tuple[dict[str, int], int]:
        """The values of a full tile's symbols, and how many tiles there are."""
        extents = {cut: value(cut.axis.extent, values) for cut in self.free_cuts}
        if any(value(cut.axis.extent, values) == 0 for cut in self.cuts):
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
        for cut in reversed(sorted(self.free_cuts, key=lambda cut: cut is self.inner)):  # noqa: C413
            sizes[cut] = self._piece(cut, extents[cut], -(-extents[cut] // rows))
            rows = max(rows // sizes[cut], 1)
        # Large weights are better shared out by columns, so that each thread reads only its own.
        if weights <= L2_BYTES or math.prod(extents.values()) >= _PRODUCT_ROWS * threads:
            for cut in self.free_cuts:
                others = math.prod(-(-extents[c] // sizes[c]) for c in sizes if c is not cut)
                pieces = -(-extents[cut] // sizes[cut])
                if others * pieces % threads and others * pieces < 8 * threads:
                    more = threads // math.gcd(others, threads)
                    sizes[cut] = self._piece(cut, extents[cut], -(-pieces // more) * more)
        wanted = _PRODUCT_ROWS * (1 if weights <= L2_BYTES else 4)
        wanted = wanted if self.products else _TURNED_ROWS * _TURNED_STEPS
        steps = min(
            -(-wanted // math.prod(sizes.values())), max(values["last"] - values["first"], 1)
        )
        count = math.prod(-(-extents[cut] // size) for cut, size in sizes.items())
        return self._tile_values(sizes, steps), count

    def _piece(self, cut: TiledAxis, extent: int, pieces: int) -> int:
        """The size of so many pieces. Those along vectors are whole lines of the cache."""
        size = -(-extent // pieces)
        unit = 1 if cut is not self.inner else min(self._rows_along_time or 16, 16)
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
        rows = " x ".join(str(cut.axis.extent) for cut in self.cuts)
        yield f"{self.processor.name}; " + (f"tiles of {rows} rows" if rows else "no rows apart")
        for when, stages in ("for several steps", self.early + self.late), ("in a step", self.body):
            for stage, _ in sweeps.leaves(stages):
                if isinstance(stage, MatrixProduct):
                    size = f"{stage.rows} x {stage.k.extent} x {stage.n.extent}"
                    yield f"{when}: {stage.assign.target.name} is a product of {size}, {stage.kind}"
                else:
                    names, along = ", ".join(a.target.name for a in stage.assigns), stage.along
                    how = f"{stage.lanes} lanes along {along.extent}" if along else "no vectors"
                    how = (
                        "a transposing copy"
                        if sweeps.turning(stage.assigns[0]) and not along
                        else how
                    )
                    yield f"{when}: {names}, with {how}"
