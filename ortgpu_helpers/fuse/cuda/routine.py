"""A stage as a function of its buffers. Stages that are alike, as in two layers, share one."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ... import symbolic as sym
from ...device.base import Limits
from ...symbolic import Int
from ..analysis.dependence import local_accesses
from ..cxx import TYPES, integer
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Axis, Block
from ..ir.shapes import Values, typical, upper, value
from ..ir.verify import verify_fragment
from ..kernel import free_symbols
from ..passes.tiling import Narrower, Tile, narrow_buffer, tiled_dims
from . import barriers
from .barriers import Action, Actions, ThreadAccess
from .cards import architecture
from .code import Code, preamble
from .cost import PRICES, Cost, cycles
from .group import BLOCK_BARRIER, ThreadGroup
from .hoisting import LoadHoister
from .reduction import ROWS, suits_tensor_cores
from .stages import GridStage
from .thread_map import is_multiple

THREADS = 256
_READ_ONLY = ("input", "table")
_LAST_ROW = "last0"


@dataclass(frozen=True)
class StageOptions:
    """What the routines of one kernel have in common."""

    card: Limits
    uniform: Set[Buffer]
    shared_limit: int
    budget: int
    is_fuelled: bool
    counters: Set[sym.Symbol]
    """The loop counters and growing sizes of the whole program."""
    keeps_weights: bool = False
    invariant: Set[Buffer] = frozenset()
    """The local buffers that no step writes."""
    varying: Set[sym.Symbol] = frozenset()


def stage_signature(
    stage: GridStage, options: StageOptions
) -> tuple[Hashable, list[Buffer | Expr]]:
    """All that its code depends on; and the buffers and floats that it leaves open."""
    slots: dict[Buffer | Expr, int] = {}

    def form(x: Expr) -> Hashable:
        if x.op == "const" and x.dtype.is_floating_point():
            return x.dtype, slots.setdefault(x, len(slots))
        slot = x.buffer and slots.setdefault(x.buffer, len(slots))
        return x.op, x.dtype, x.symbolic, x.number, slot, *map(form, x.args)

    members = [
        (
            a.axes,
            a.reduce_op,
            a.reduce_axes,
            tiled_axes,
            *map(form, (a.target[a.at], *a.expressions)),
        )
        for a, tiled_axes, _ in stage.members
    ]
    roles = stage.private, options.uniform, options.invariant
    buffers = [
        (b.kind, b.shape, *(b in role for role in roles)) for b in slots if isinstance(b, Buffer)
    ]
    cut = stage.extents, *stage.tile_sizes, stage.product, stage.has_rows, stage.replicated
    return (cut, *members, *buffers), list(slots)


class _CType(NamedTuple):
    """The C++ type of a parameter."""

    text: str
    is_pointer: bool = False


_INTEGER = _CType("i64")


class _Variant(NamedTuple):
    block: Block
    group: ThreadGroup
    actions: Actions


class Routine:
    """`uses` has the open buffers and floats of each stage that calls it, this one's first."""

    def __init__(
        self,
        name: str,
        stage: GridStage,
        uses: Sequence[list[Buffer | Expr]],
        options: StageOptions,
    ) -> None:
        self.name, self.stage, self._options = name, stage, options
        self._is_shared = len(uses) > 1
        self._inputs: dict[int, Buffer] = {}
        self._numbers: dict[Expr, Buffer] = {}
        for k, x in enumerate(uses[0]):
            if isinstance(x, Buffer):
                self._inputs |= {} if x in stage.private else {k: x}
            elif any(use[k] != x for use in uses):
                self._inputs[k] = self._numbers[x] = Buffer(f"number{k}", "local", x.dtype, ())
        self._variables = {*self._numbers.values(), *options.uniform & {*self._inputs.values()}}
        self._lasts: dict[str, Int] = {}
        tiles = [self._tile(k) for k in range(len(stage.tile_sizes))]
        counts = {k: stage.count(k) for k in range(len(tiles)) if stage.count(k) != 1}
        fixed = [k for k, n in counts.items() if isinstance(n, int) and k >= stage.has_rows]
        self._slices = tuple(Axis.named(f"r{k}", counts[k]) for k in fixed)
        self._rows = tuple(Axis.named(f"r{k}", n) for k, n in counts.items() if k not in fixed)
        self.slices = typical(sym.product(program.extents(self._slices)))
        self.tasks = self.slices * sym.product(program.extents(self._rows))
        self.work = sum(
            a.work * (a.value.operations + 1) for a, _, copy in stage.members if not copy
        )
        rows = (x.start + x.axis.extent for k, x in enumerate(tiles) if k not in fixed)
        varying = {*options.varying, *(symbol for x in rows for symbol in sym.symbols(x))}
        keeps_weights = (
            options.keeps_weights and self.slices <= architecture(options.card.arch).slices
        )
        room = options.card.shared_bytes * (keeps_weights and not stage.replicated)
        self.hoister = LoadHoister(THREADS, options.invariant, varying, 0, room)
        self.variants = [self._variant(tiles)]
        """For any task, and perhaps for one of a single row, which should not pay for eight."""
        tensors = any(suits_tensor_cores(a, options.card.arch) for a, _, _ in stage.members)
        some = stage.has_rows and tiles[0].axis.extent == sym.symbol(_LAST_ROW, 0, ROWS - 1) + 1
        if some and not (tensors and self.hoister.kept):
            self.variants.append(self._variant([tiles[0]._replace(capacity=1), *tiles[1:]]))
        self._latest: tuple[Values, float] = {}, 0

    def _tile(self, k: int) -> Tile:
        """Where its length differs from task to task, a small symbol stands for its last place."""
        total, tile_size = sym.product(self.stage.extents[k]), self.stage.tile_sizes[k]
        start, length = tile_size * self.stage.task(k), sym.minimum(total, tile_size)
        if is_multiple(total, tile_size):
            length = tile_size
        elif not isinstance(total, int) or total > tile_size:
            unit = max(n for n in (1, 2, 4, 8, 16) if is_multiple(total, n) and tile_size % n == 0)
            length = unit * (sym.symbol(f"last{k}", 0, tile_size // unit - 1) + 1)
            self._lasts[f"last{k}"] = sym.minimum(total - start, tile_size) // unit - 1
        return Tile(start, Axis.named(f"p{k}", length), sym.bounds(length)[1])

    def _variant(self, tiles: list[Tile]) -> _Variant:
        members, options = self.stage.members, self._options
        private = {
            a.target: narrow_buffer(a.target, tiled_dims(a.at, tiled_axes), tiles)
            for a, tiled_axes, _ in members
            if a.target in self.stage.private
        }

        def opened(x: Expr) -> Expr:
            return expr.transform(x, lambda y: self._numbers[y][()] if y in self._numbers else y)

        narrower = Narrower(tiles, private)
        local = (narrower.assignment(assign, tiled_axes) for assign, tiled_axes, _ in members)
        block = tuple(program.map_expressions(assign, opened) for assign in local)
        verify_fragment(block, options.counters)
        given = {*self._inputs.values()}, self._variables, options.budget
        group = ThreadGroup(options.card, THREADS, block, options.shared_limit, *given)
        return _Variant(
            block, group, group.arrange(block, self.hoister if self.hoister.keeps_weights else None)
        )

    @cached_property
    def _extras(self) -> dict[str, _CType]:
        """Further parameters, with their types."""
        sizes = [n for shape in self.stage.extents for n in shape]
        sizes += (
            upper(n) for variant in self.variants for b in variant.group.in_scratch for n in b.shape
        )
        names = {
            *free_symbols(self.variants[0].block),
            *(s.name for n in sizes for s in sym.symbols(n)),
        }
        names -= {*self._lasts, *(f"r{k}" for k in range(len(self.stage.tile_sizes)))}
        found = dict.fromkeys(sorted(names), _INTEGER)
        if any(buffer.kind == "fault" for buffer in self._inputs.values()):
            found["status"] = _CType("Status*", is_pointer=True)
            if self._options.is_fuelled:
                found["left"] = _INTEGER
        if any(variant.group.in_scratch for variant in self.variants):
            found["room"] = _CType("char*", is_pointer=True)
        return found

    def _parameter(self, buffer: Buffer) -> _CType:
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

    def text(self, may_inline: bool) -> list[str]:
        inputs, kept = self._inputs.values(), self.hoister.kept
        code = Code({b: b.name for b in inputs if b.kind == "fault"}, self._options.is_fuelled)
        given = {buffer.name: self._parameter(buffer) for buffer in inputs} | self._extras
        parameters = [f"{kind.text} {name}" for name, kind in given.items()]
        parameters += ["u32 start"] * self.stage.product + ["int offset", "int held"] * bool(kept)
        inline = self.stage.replicated or (may_inline and not self._is_shared)
        head = f"{'' if inline else 'SHARED_'}FUNCTION {'int' if kept else 'void'} {self.name}"
        with code.braces(f"{head}({', '.join(parameters)})"):
            for line in preamble(THREADS):
                code.line(line)
            for name in (name for name, kind in given.items() if kind.is_pointer and not inline):
                code.line(f"__builtin_assume(__isGlobal({name}));")
            if self.stage.replicated:
                self._task(code)
            else:
                self.hoister.declare(code, "shared + offset")
                self._tasks(code)
            if kept:
                code.line("return held;")
        return code.lines

    def _tasks(self, code: Code) -> None:
        """Products fill the grid from the front, and other stages from the back."""
        own = "(blockIdx.x + gridDim.x - start % gridDim.x) % gridDim.x"
        code.line(f"const u32 own = {own if self.stage.product else 'gridDim.x - 1 - blockIdx.x'};")
        whole_slices = (
            f"gridDim.x < {self.slices} ? gridDim.x : gridDim.x / {self.slices} * {self.slices}"
        )
        code.line(f"const u32 stride = {whole_slices if self.hoister.kept else 'gridDim.x'};")
        more = f"own < stride && task < {integer(self.tasks)}"
        with code.braces(f"for (i64 task = own; {more}; task += stride)", 1):
            code.line(f"const u32 slice = u64(task) % {self.slices};")
            code.unravel(self._slices, "slice")
            code.unravel(self._rows, f"u64(task) / {self.slices}")
            for name, last in self._lasts.items():
                code.define(name, f"u32({integer(last)}) & 0xffffff")
            if self.hoister.kept:  # With blocks enough, each has the same slice in every step.
                with code.only_if("held != slice"):
                    self.hoister.keep(code, list(self.hoister.kept.values()))
                code.line("held = slice;")
            self._task(code)

    def _task(self, code: Code) -> None:
        heads = [f"if ({_LAST_ROW})", "else"] if len(self.variants) > 1 else [""]
        for head, (_, group, actions) in zip(heads, self.variants, strict=True):
            with code.braces(head):
                group.declare(code)
                barriers.emit(code, actions)
                if group.shared_bytes or group.in_scratch or group.reduces_together:
                    BLOCK_BARRIER.emit(code)

    def call(self, code: Code, slots: Sequence[Buffer | Expr], *more: object) -> str:
        def argument(x: Buffer | Expr) -> str:
            if isinstance(x, Expr):
                return code.text(x)
            return code.faults[x] if x.kind == "fault" else code.name(x)

        given = (argument(slots[k]) for k in self._inputs)
        return f"{self.name}({', '.join(map(str, (*given, *self._extras, *more)))})"

    def cycles(self, values: Values) -> float:
        known, found = self._latest
        if known is not values:
            blocks, at = values["blocks"], defaultdict(int, values)
            at |= {name: max(value(last, at), 0) for name, last in self._lasts.items()}
            actions = self.variants[0 if at[_LAST_ROW] else -1].actions
            task_cost = barriers.total_cost(actions, at) + Cost(40, PRICES.block_barrier)
            if self.hoister.kept and blocks < self.slices:
                task_cost += Cost(0, PRICES.round_trip, self.hoister.used_bytes / THREADS)
            elif self.hoister.kept:
                blocks -= blocks % self.slices
            found = cycles(
                task_cost, THREADS, value(self.tasks, values), blocks, self._options.card
            )
            self._latest = values, found
        return found

    def describe(self) -> Iterator[str]:
        stage = self.stage
        pairs = zip(stage.extents, stage.tile_sizes, strict=True)
        cuts = ", ".join(f"{tile_size} of {sym.product(shape)}" for shape, tile_size in pairs)
        scope = "every block" if stage.replicated else f"tasks of {cuts}" if cuts else "one task"
        targets = (a.target.name + " again" * is_copy for a, _, is_copy in stage.members)
        yield f"{self.name}, {scope}: {', '.join(targets)}"
        yield from (
            f"  {line}" for line in (*self.variants[0].group.describe(), *self.hoister.describe())
        )


class StageCall(Action):
    slots: list[Buffer | Expr]
    routine: Routine
    start = 0
    """The block that takes the first task."""
    offset = 0
    """Of its weights in shared memory."""

    def __init__(self, stage: GridStage, uniform: Set[Buffer]) -> None:
        self.stage = stage
        every = (
            ThreadAccess(b, writes)
            for x in stage.members
            for b, _, writes in local_accesses(x.assign)
        )
        shared = (a for a in every if a.buffer not in uniform and a.buffer not in stage.private)
        self.accesses = list(dict.fromkeys(shared))

    def emit(self, code: Code) -> None:
        more: list[object] = [self.start] * self.stage.product
        if self.routine.hoister.kept:
            kept_slice = f"held{self.offset}"
            call = self.routine.call(code, self.slots, *more, self.offset, kept_slice)
            code.line(f"{kept_slice} = {call};")
        else:
            code.line(f"{self.routine.call(code, self.slots, *more)};")

    def cost(self, values: Values) -> Cost:
        return Cost(waits=self.routine.cycles(values))
