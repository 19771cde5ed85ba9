"""Turns a stage of a grid into a *routine*: a device function in which each block runs its tasks.

    FUNCTION int stage0(<buffers and sizes>, u32 start, int offset, int held) {
      for (task = <this block's first>; task < <all tasks>; task += <blocks>) {
        r1 = task % slices, r0 = task / slices;          // which columns, and which rows
        if (held != slice) <load this slice's weights into shared memory>;
        <the stage's statements for this tile, as the phases of one block>
      }
      return held;
    }

A task's tiles along the axes of fixed length, other than a product's rows, make up its *slice*.
Given enough blocks, each has the same slice in every step, and so loads its weights only once.
`stages` defines tasks, cuts and tiles.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ... import symbolic as sym
from ...device.base import Limits
from ...symbolic import Int
from ..cxx import TYPES, integer
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Axis, Block
from ..ir.shapes import Values, typical, upper_bound, value
from ..ir.verify import verify_fragment
from ..kernel import free_symbols
from ..passes.tiling import Narrower, Tile, narrow_buffer, tiled_dims
from . import cost
from .actions import Actions, emit_all, total_cost
from .cards import architecture
from .code import DO_NOT_UNROLL, Code, preamble
from .cost import COST_PARAMS, Cost
from .group import BLOCK_BARRIER, ThreadGroup
from .hoisting import LoadHoister, fill_kept
from .sizes import is_multiple, volume
from .stages import GridStage
from .tensor_cores import ROWS, suits_tensor_cores

THREADS = 256  # of a grid's block: the most at which each thread can have all 255 registers
_VECTOR_LENGTHS = (1, 2, 4, 8, 16)  # elements
_TASK_INSTRUCTIONS = 40  # to find a task's tiles, which takes divisions
_READ_ONLY = ("input", "table")
_LAST_ROW = "last0"  # the name that `Routine._tile` gives to the last place along cut 0

Argument: TypeAlias = Buffer | Expr
"""A buffer or a float constant, in which stages that share a routine may differ."""


@dataclass(frozen=True)
class StageOptions:
    """What the routines of one kernel have in common."""

    card: Limits
    uniform: Set[Buffer]
    """The single values of which each block has its own copy."""
    shared_limit: int
    """The bytes of shared memory for a task's private buffers."""
    load_registers: int
    is_fuelled: bool
    counters: Set[sym.Symbol]
    """The loop counters and growing sizes of the whole program."""
    keeps_weights: bool = False
    invariant: Set[Buffer] = frozenset()
    """The local buffers that no step writes."""
    varying: Set[sym.Symbol] = frozenset()
    """The symbols that differ from step to step."""


class _CType(NamedTuple):
    """The C++ type of a parameter."""

    text: str
    is_pointer: bool = False


_INTEGER = _CType("i64")


class _Variant(NamedTuple):
    """The code of a task."""

    block: Block
    group: ThreadGroup
    actions: Actions


class Routine:
    """The function for some stages that have the same signature."""

    def __init__(
        self,
        name: str,
        stage: GridStage,
        calls: Sequence[list[Argument]],
        options: StageOptions,
    ) -> None:
        """`calls` has the arguments of each of those stages. The first are those of `stage`."""
        self.name, self.stage, self._options = name, stage, options
        self._is_shared = len(calls) > 1
        self._parameters: dict[int, Buffer] = {}
        """The buffer that stands for each argument which is passed, by the argument's number."""
        self._floats: dict[Expr, Buffer] = {}
        """The parameter for each float constant that differs between the calls."""
        self._choose_parameters(calls)
        uniform = options.uniform & set(self._parameters.values())
        self._variables = {*self._floats.values(), *uniform}

        self._last_places: dict[str, Int] = {}
        """The formula for each symbol that `_tile` makes up."""
        tiles = [self._tile(k) for k in range(len(stage.tile_sizes))]
        counts = {k: stage.tile_count(k) for k in range(len(tiles)) if stage.tile_count(k) != 1}
        sliced = [
            k
            for k, count in counts.items()
            if isinstance(count, int) and k >= stage.first_column_cut
        ]
        self._slice_axes = tuple(Axis.named(f"r{k}", counts[k]) for k in sliced)
        self._row_axes = tuple(Axis.named(f"r{k}", counts[k]) for k in counts if k not in sliced)
        self.slices = typical(volume(self._slice_axes))
        self.tasks = self.slices * volume(self._row_axes)
        originals = (member.assign for member in stage.members if not member.is_copy)
        self.work = sum(assign.work * (assign.value.operations + 1) for assign in originals)
        """The operations of all tasks together."""

        self.hoister = self._make_hoister([x for k, x in enumerate(tiles) if k not in sliced])
        self.variants = [self._variant(tiles)]
        """The code for any task, and perhaps for a task of one row, which need not pay for 8."""
        if self._needs_single_row_variant(tiles):
            self.variants.append(self._variant([tiles[0]._replace(capacity=1), *tiles[1:]]))
        self._latest_estimate: tuple[Values, float] = {}, 0

    def _choose_parameters(self, calls: Sequence[list[Argument]]) -> None:
        """Make parameters of the buffers that are not private, and of the floats that differ."""
        for k, argument in enumerate(calls[0]):
            if isinstance(argument, Buffer):
                if argument not in self.stage.private:
                    self._parameters[k] = argument
            elif any(call[k] != argument for call in calls):
                parameter = Buffer(f"number{k}", "local", argument.dtype, ())
                self._parameters[k] = self._floats[argument] = parameter

    def _tile(self, k: int) -> Tile:
        """Return a task's tile along cut `k`.

        If its length differs between tasks, a new symbol with a small bound stands for its last
        place. That counts in vectors, so that the length is still proved to be a multiple of one.
        """
        total, tile_size = sym.product(self.stage.extents[k]), self.stage.tile_sizes[k]
        start = tile_size * self.stage.tile_number(k)
        length: Int
        if is_multiple(total, tile_size):
            length = tile_size
        elif isinstance(total, int) and total <= tile_size:
            length = total
        else:
            unit = max(n for n in _VECTOR_LENGTHS if is_multiple(total, n) and tile_size % n == 0)
            length = unit * (sym.symbol(f"last{k}", 0, tile_size // unit - 1) + 1)
            self._last_places[f"last{k}"] = sym.minimum(total - start, tile_size) // unit - 1
        return Tile(start, Axis.named(f"p{k}", length), sym.bounds(length)[1])

    def _make_hoister(self, row_tiles: list[Tile]) -> LoadHoister:
        """Return a hoister that keeps what all tasks of a slice load, if the stage keeps any."""
        options = self._options
        varying = set(options.varying)
        for tile in row_tiles:
            varying |= sym.symbols(tile.start + tile.axis.extent)
        has_enough_blocks = self.slices <= architecture(options.card.arch).slices
        keeps_weights = options.keeps_weights and has_enough_blocks and not self.stage.is_replicated
        shared_limit = options.card.shared_bytes if keeps_weights else 0
        # Registers do not outlast a call, so none can keep weights.
        return LoadHoister(THREADS, options.invariant, varying, 0, shared_limit)

    def _needs_single_row_variant(self, tiles: list[Tile]) -> bool:
        """Return whether tasks have from 1 to 8 rows, and code for just 1 could share the weights.

        Weights that are kept for tensor cores are laid out for those alone.
        """
        stage, arch = self.stage, self._options.card.arch
        if not stage.has_rows or tiles[0].axis.extent != sym.symbol(_LAST_ROW, 0, ROWS - 1) + 1:
            return False
        on_tensor_cores = any(suits_tensor_cores(member.assign, arch) for member in stage.members)
        return not (on_tensor_cores and self.hoister.kept)

    def _variant(self, tiles: list[Tile]) -> _Variant:
        """Narrow the stage's statements to these tiles, and plan them for one block."""
        members, options = self.stage.members, self._options
        private = {
            assign.target: narrow_buffer(assign.target, tiled_dims(assign.at, tiled_axes), tiles)
            for assign, tiled_axes, _ in members
            if assign.target in self.stage.private
        }
        narrower = Narrower(tiles, private)
        narrowed = (narrower.assignment(assign, tiled_axes) for assign, tiled_axes, _ in members)
        block = tuple(program.map_expressions(x, self._with_float_parameters) for x in narrowed)
        verify_fragment(block, options.counters)
        group = ThreadGroup(
            options.card,
            THREADS,
            block,
            options.shared_limit,
            external=set(self._parameters.values()),
            variables=self._variables,
            load_registers=options.load_registers,
        )
        hoister = self.hoister if self.hoister.keeps_weights else None
        return _Variant(block, group, group.arrange(block, hoister))

    def _with_float_parameters(self, x: Expr) -> Expr:
        floats = self._floats
        return expr.transform(x, lambda node: floats[node][()] if node in floats else node)

    @cached_property
    def _context_parameters(self) -> dict[str, _CType]:
        """The variables of the kernel that every call passes on under their own names."""
        in_scratch = [buffer for variant in self.variants for buffer in variant.group.in_scratch]
        sizes = [extent for extents in self.stage.extents for extent in extents]
        sizes += (upper_bound(extent) for buffer in in_scratch for extent in buffer.shape)
        names = set(free_symbols(self.variants[0].block))
        names.update(symbol.name for size in sizes for symbol in sym.symbols(size))
        names -= {*self._last_places, *(f"r{k}" for k in range(len(self.stage.tile_sizes)))}

        parameters = dict.fromkeys(sorted(names), _INTEGER)
        if any(buffer.kind == "fault" for buffer in self._parameters.values()):
            parameters["status"] = _CType("Status*", is_pointer=True)
            if self._options.is_fuelled:
                parameters["left"] = _INTEGER
        if in_scratch:
            parameters["room"] = _CType("char*", is_pointer=True)
        return parameters

    def _c_type(self, buffer: Buffer) -> _CType:
        """Return the type in which a buffer is passed. A fault is passed as its number."""
        element = TYPES[buffer.dtype]
        if buffer.kind == "fault":
            return _CType("int")
        if buffer in self._variables:
            is_written = buffer in program.writes(self.variants[0].block)
            return _CType(f"{element}&" if is_written else element)
        if buffer.kind in _READ_ONLY:
            return _CType(f"const {element}* __restrict__", is_pointer=True)
        return _CType(f"{element}*", is_pointer=True)

    def definition(self, may_inline: bool) -> list[str]:
        """Return the lines of the function."""
        buffers, keeps_weights = self._parameters.values(), bool(self.hoister.kept)
        code = Code({b: b.name for b in buffers if b.kind == "fault"}, self._options.is_fuelled)
        c_types = {buffer.name: self._c_type(buffer) for buffer in buffers}
        c_types |= self._context_parameters
        parameters = [f"{c_type.text} {name}" for name, c_type in c_types.items()]
        if self.stage.is_product:
            parameters.append("u32 start")
        if keeps_weights:
            parameters += ["int offset", "int held"]
        # A replicated stage writes the kernel's variables, which a real call would put in memory.
        is_inline = self.stage.is_replicated or (may_inline and not self._is_shared)
        linkage = "FUNCTION" if is_inline else "SHARED_FUNCTION"
        result = "int" if keeps_weights else "void"

        with code.braces(f"{linkage} {result} {self.name}({', '.join(parameters)})"):
            for line in preamble(THREADS):
                code.line(line)
            for name, c_type in c_types.items():
                if c_type.is_pointer and not is_inline:
                    code.line(f"__builtin_assume(__isGlobal({name}));")
            if self.stage.is_replicated:
                self._write_task(code)
            else:
                self.hoister.declare(code, "shared + offset")
                self._write_task_loop(code)
            if keeps_weights:
                code.line("return held;")
        return code.lines

    def _write_task_loop(self, code: Code) -> None:
        """Write the loop over a block's tasks.

        Products fill the grid from the front and other stages from the back, so that the stages of
        one level tend to run on different blocks.
        """
        slices = self.slices
        if self.stage.is_product:
            first_task = "(blockIdx.x + gridDim.x - start % gridDim.x) % gridDim.x"
        else:
            first_task = "gridDim.x - 1 - blockIdx.x"
        stride = "gridDim.x"
        if self.hoister.kept:  # A multiple of the slices brings a block back to the same one.
            stride = f"gridDim.x < {slices} ? gridDim.x : gridDim.x / {slices} * {slices}"
        code.line(f"const u32 own = {first_task};")
        code.line(f"const u32 stride = {stride};")
        has_more = f"own < stride && task < {integer(self.tasks)}"
        with code.braces(f"for (i64 task = own; {has_more}; task += stride)", DO_NOT_UNROLL):
            code.line(f"const u32 slice = u64(task) % {slices};")
            code.unravel(self._slice_axes, "slice")
            code.unravel(self._row_axes, f"u64(task) / {slices}")
            for name, last in self._last_places.items():
                # The mask changes nothing, but tells the compiler that 32 bits are enough.
                code.define(name, f"u32({integer(last)}) & 0xffffff")
            if self.hoister.kept:
                with code.only_if("held != slice"):
                    fill_kept(code, self.hoister.kept.values())
                code.line("held = slice;")
            self._write_task(code)

    def _write_task(self, code: Code) -> None:
        heads = [f"if ({_LAST_ROW})", "else"] if len(self.variants) > 1 else [""]
        for head, (_, group, actions) in zip(heads, self.variants, strict=True):
            with code.braces(head):
                group.declare(code)
                emit_all(code, actions)
                if group.shared_bytes or group.in_scratch or group.has_cooperative_reduction:
                    BLOCK_BARRIER.emit(code)  # The block's next task uses the same memory.

    def call(self, code: Code, arguments: Sequence[Argument], trailing: Sequence[str]) -> str:
        """Return the C++ of a call with a stage's arguments, and then the `trailing` ones."""

        def text(argument: Argument) -> str:
            if isinstance(argument, Expr):
                return code.text(argument)
            return code.faults[argument] if argument.kind == "fault" else code.name(argument)

        passed = [text(arguments[k]) for k in self._parameters]
        return f"{self.name}({', '.join([*passed, *self._context_parameters, *trailing])})"

    def cycles(self, values: Values) -> float:
        """Return the cycles of one call. All calls of a step share one estimate."""
        latest_values, cycles = self._latest_estimate
        if latest_values is not values:
            cycles = self._estimate(values)
            self._latest_estimate = values, cycles
        return cycles

    def _estimate(self, values: Values) -> float:
        first_task = defaultdict(int, values)  # Every tile number is 0.
        first_task |= {
            name: max(value(last, first_task), 0) for name, last in self._last_places.items()
        }
        variant = self.variants[0] if first_task[_LAST_ROW] else self.variants[-1]
        task_cost = total_cost(variant.actions, first_task)
        task_cost += Cost(_TASK_INSTRUCTIONS, COST_PARAMS.block_barrier)
        blocks = values["blocks"]
        if self.hoister.kept and blocks < self.slices:  # Each task must load its weights anew.
            task_cost += Cost(0, COST_PARAMS.round_trip, self.hoister.shared_bytes / THREADS)
        elif self.hoister.kept:
            blocks -= blocks % self.slices
        tasks = value(self.tasks, values)
        return cost.cycles(task_cost, THREADS, tasks, blocks, self._options.card)

    def describe(self) -> Iterator[str]:
        stage = self.stage
        tiles = zip(stage.tile_sizes, stage.extents, strict=True)
        cuts = ", ".join(f"{size} of {sym.product(extents)}" for size, extents in tiles)
        scope = f"tasks of {cuts}" if cuts else "one task"
        if stage.is_replicated:
            scope = "every block"
        targets = (
            f"{assign.target.name} again" if is_copy else assign.target.name
            for assign, _, is_copy in stage.members
        )
        yield f"{self.name}, {scope}: {', '.join(targets)}"
        for line in (*self.variants[0].group.describe(), *self.hoister.describe()):
            yield f"  {line}"
