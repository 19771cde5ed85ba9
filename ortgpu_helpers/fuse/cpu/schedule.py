"""Turns a loop's program into the stages that one tile of rows runs on the CPU.

A *tile* is a group of independent rows, which goes through all of its steps before the next tile
starts, so that its state stays in the cache. A *block of steps* is a run of consecutive steps, and
every name here with "block" in it means that, not the IR's `Block` of statements. Work that needs
no state is hoisted out of the step, and done for a whole block of steps at once:

    for each tile:
        before                  sets up the state
        for each block of steps:
            block_prologue      products of inputs with weights, and transposes of inputs
            for each step:
                body
            block_epilogue      transposes of outputs
        after                   writes the final state

Each of the five parts is a list of stages (see `stages.py`). `render.py` writes them as C++.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis.dependence import defined_once
from ..cpu_cost import L2_BYTES
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Program, stride
from ..ir.shapes import Values, value
from ..ir.verify import after_every_pass, verify, verify_fragment
from ..passes.hoist_matmuls import hoist_in_blocks
from ..passes.tiling import TiledAxis
from . import tiles
from .config import TileConfig
from .geometry import CutAxis, TileSizer, tile_values
from .nests import NestBuilder, mark_register_buffers, transposed_axes
from .packing import Packer
from .processor import Processor
from .products import MatmulCall
from .scratch import ScratchLayout
from .stages import (
    Leaf,
    LoopNest,
    Stage,
    counted_leaves,
    flat_statements,
    leaves,
    nested_statements,
)
from .tiles import BLOCK_CAPACITY, BLOCK_START, BLOCK_STEPS

# A tile's real size depends on its stages, so the stages are chosen for a middling tile.
_TUNING_TILE_ROWS = 64  # at most, along each axis
_TUNING_BLOCK_STEPS = 16


class TileSchedule:
    """The stages of one tile, with their scratch and their estimated cycles."""

    def __init__(
        self,
        loop_program: Program,
        tiled_axes: Sequence[TiledAxis],
        vector_axis: TiledAxis | None,
        processor: Processor,
        config: TileConfig,
        weights: Set[Buffer],
        tuning_sizes: Values,
    ) -> None:
        """Schedule `loop_program`, which is the program of one row along the `tiled_axes`.

        Rows lie side by side along `vector_axis`, if there is one. `weights` are the constant
        factors of products. Every choice is made for a run with the `tuning_sizes`.
        """
        self.tiled_axes = tiled_axes
        self.vector_axis = vector_axis
        self.processor = processor
        self.config = config
        self.dynamic_axes = [tiled for tiled in tiled_axes if tiled.is_cut]
        """The row axes whose tiles are sized anew for each run. Each tile has the others whole."""
        self.tile_starts = {s for tiled in self.dynamic_axes for s in sym.symbols(tiled.start)}
        """The symbols that say where a tile begins along each of those axes."""
        self._cut_axes = tuple(map(self._cut_axis, self.dynamic_axes))
        tile = [min(value(a.extent, tuning_sizes), _TUNING_TILE_ROWS) for a in self._cut_axes]
        self.tuning_sizes = {
            **tuning_sizes,
            **tile_values(self._cut_axes, tile, _TUNING_BLOCK_STEPS),
        }

        if tiled_axes:
            loop_program = tiles.tile_program(loop_program, tiled_axes, vector_axis)
        self.packer = Packer(weights, processor.vector_bytes, self.tuning_sizes)
        self._build_stages(loop_program)
        self.statements = flat_statements(self.stages)
        if after_every_pass():
            self._verify()
        read_by_condition = {buffer for buffer, _ in self.program.loop.go.loads()}
        mark_register_buffers(self.stages, defined_once(self.statements) - read_by_condition)

        repeated = leaves(self.block_prologue + self.body)
        self.products = [leaf for leaf in repeated if isinstance(leaf, MatmulCall)]
        self._weight_bytes = _weight_bytes(self.products)
        self.weights_exceed_l2 = value(self._weight_bytes, self.tuning_sizes) > L2_BYTES

    def _cut_axis(self, tiled: TiledAxis) -> CutAxis:
        names = str(tiled.start), str(tiled.count), str(tiled.capacity)
        return CutAxis(tiled.axis.extent, *names, is_vectorised=tiled is self.vector_axis)

    def _new_builder(self) -> NestBuilder:
        vector_bytes = self.processor.vector_bytes
        return NestBuilder(vector_bytes, self.config, self.tuning_sizes, self.packer)

    def _build_stages(self, tile_program: Program) -> None:
        """Hoist work out of the step, and group the statements of each part into stages."""
        builder, loop = self._new_builder(), tile_program.loop

        def is_worth_hoisting(assign: Assign) -> bool:
            """Return whether it is a product with fixed weights, or stages an input."""
            call = builder.as_product(assign) if assign.is_product else None
            if call is not None and call.b.symbols.isdisjoint(loop.varying):
                return True
            return tiles.stages_input(assign)

        block_of_steps = TiledAxis(loop.counter, BLOCK_START, BLOCK_STEPS, BLOCK_CAPACITY)
        prologue, self.program, epilogue = hoist_in_blocks(
            tile_program, block_of_steps, is_worth_hoisting, tiles.delivers_output
        )
        self.before = builder.build(self.program.before)
        self.block_prologue = builder.build(prologue)
        self.body = builder.build(self.program.loop.body)
        self.block_epilogue = builder.build(epilogue)
        self.after = builder.build(self.program.after)
        self.packing = self._new_builder().build(self.packer.statements)
        """The stages that pack the weights. They run once, in a launch of their own."""

    @property
    def stages(self) -> list[Stage]:
        """The stages of all five parts, in their order."""
        return self.before + self.block_prologue + self.body + self.block_epilogue + self.after

    @property
    def hoisted(self) -> list[Stage]:
        """The stages that run once for each block of steps."""
        return self.block_prologue + self.block_epilogue

    def _verify(self) -> None:
        """Check the stages as a program, in which one block of steps is the whole loop."""
        before = nested_statements(self.before + self.block_prologue)
        loop = replace(self.program.loop, body=nested_statements(self.body))
        after = nested_statements(self.block_epilogue + self.after)
        verify(replace(self.program, before=before, loop=loop, after=after))
        verify_fragment(nested_statements(self.hoisted + self.packing), ())

    @cached_property
    def scratch(self) -> ScratchLayout:
        limits: dict[Int, Int] = {tiled.count: tiled.capacity for tiled in self.dynamic_axes}
        limits[BLOCK_STEPS] = BLOCK_CAPACITY
        outside = self.before + self.hoisted + self.after
        return ScratchLayout(self.body, outside, self.program.loop.go, limits)

    @cached_property
    def sizer(self) -> TileSizer:
        """The formulas from which each run's tile size and estimated time follow."""
        return TileSizer(
            config=self.config,
            cut_axes=self._cut_axes,
            row_extents=tuple(tiled.axis.extent for tiled in self.tiled_axes),
            scratch_bytes=sum(self.scratch.slot_bytes),
            weight_bytes=self._weight_bytes,
            has_products=bool(self.products),
            all_weights_packed=all(call.kernel == "packed" for call in self.products),
            strided_tile_rows=self._strided_tile_rows(),
            block_cycles=self._total_cycles(self.hoisted),
            step_cycles=self._total_cycles(self.body),
        )

    def _total_cycles(self, stages: Sequence[Stage]) -> Int:
        total: Int = 0
        for leaf, times in counted_leaves(stages):
            if isinstance(leaf, LoopNest):
                total += times * leaf.cycles
            else:
                total += times * leaf.cycles(self.processor.vector_bytes, self.tuning_sizes)
        return total

    def _strided_tile_rows(self) -> int:
        """Return the rows that a tile should have if time is an inner axis in memory, or else 0.

        In an input or output such as `x[row, t]`, each row touches a cache line of its own, so few
        rows fit the cache. `TileConfig` has one number for a step that accesses it directly, and
        one for a tile that transposes it first. With 0, `TileSizer` goes by the tile's scratch.
        """
        step = self.program.loop.counter.symbol
        for assign in program.assignments(self.program.loop.body):
            for access in (*assign.value.nodes(), assign.target[assign.at]):
                if access.buffer is None or access.buffer.kind == "local":
                    continue
                if access.symbols & self.tile_starts and stride(access, step) in (1, -1):
                    return self.config.strided_rows
        if self.vector_axis and self.hoisted and not self.products:
            return self.config.transposed_rows  # With no products, only transposes are hoisted.
        return 0

    def __str__(self) -> str:
        return "\n".join(self._description())

    def _description(self) -> Iterator[str]:
        extents = " x ".join(str(tiled.axis.extent) for tiled in self.tiled_axes)
        tiling = f"tiles of {extents} rows" if extents else "no independent rows"
        yield f"{self.processor.name}; {tiling}"
        yield str(self.config)
        for when, stages in ("for several steps", self.hoisted), ("in a step", self.body):
            for leaf in leaves(stages):
                yield f"{when}: {_describe(leaf)}"


def _weight_bytes(products: Sequence[MatmulCall]) -> Int:
    """Return the bytes of the right operands that are not a tile's own, counting each once."""
    by_buffer = {p.b.buffer: p for p in products if p.b.buffer and p.b.buffer.kind != "local"}
    return sum(p.n.extent * p.k.extent * int(p.b.dtype.itemsize) for p in by_buffer.values())


def _describe(leaf: Leaf) -> str:
    """Return what a stage computes and how, in words."""
    if isinstance(leaf, MatmulCall):
        size = f"{leaf.rows} x {leaf.k.extent} x {leaf.n.extent}"
        return f"{leaf.assign.target.name} is a product of {size}, {leaf.kernel}"
    names = ", ".join(assign.target.name for assign in leaf.assigns)
    if leaf.vector_axis:
        return f"{names}, with {leaf.lanes} lanes along {leaf.vector_axis.extent}"
    if transposed_axes(leaf.assigns[0]):
        return f"{names}, with a transposing copy"
    return f"{names}, with no vectors"
