"""Writes the kind of phase in which each thread takes the same elements of several statements.

    for i < n: a[i] = x[i] * 2
    for i < n: y[i] = a[i] + 1
    m = max over i < n: a[i]

becomes one loop, in which `a` never leaves the registers:

    for each tile of this thread:
      x0 = x[tile] * 2
      y[tile] = x0 + 1
      total0 = max(total0, x0)
    m = across_block(total0)

As here, all threads *cooperate* on a long reduction to a single value. A short reduction is done
serially, by the thread that has its result. All other reductions are left to `reduction`.

The package's docstring defines phases, tiles, passes and packs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from ... import symbolic as sym
from ...symbolic import Shape
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis
from ..ir.shapes import Values
from .accumulator import Accumulator
from .code import Code, boolean, position
from .cost import ACCESS_INSTRUCTIONS, COST_PARAMS, SHUFFLE_CYCLES, Cost
from .fetch import Fetch
from .phase import Phase, PhaseContext
from .sizes import is_multiple, static_bound, tile_volume, volume
from .thread_map import ThreadMap

_MAX_SERIAL = 16  # terms of a reduction. So few do not repay the shuffles that sharing them takes.
_TILE = 4  # elements of a thread in one pass, which make a full vector of float32

_START_CYCLES = 30  # for a block's first load from shared memory
_WARP_SHUFFLES = 5  # to fold 32 lanes
_BLOCK_FOLD_INSTRUCTIONS = 20  # to fold one value across a block
_SHUFFLE_INSTRUCTIONS = 3  # to exchange one value with another lane, and fold it


def is_serial(assign: Assign) -> bool:
    """Return whether an assignment reduces so few terms, if any, that one thread takes them all."""
    terms = volume(assign.reduce_axes)
    return isinstance(terms, int) and terms <= _MAX_SERIAL


def shared_axes(assign: Assign, threads: int) -> Axes:
    """Return the axes of an assignment that are shared out among so many threads."""
    if assign.axes or threads == 1 or is_serial(assign):
        return assign.axes
    return assign.reduce_axes


def is_cooperative(assign: Assign, threads: int) -> bool:
    """Return whether all the threads work together on an assignment's single result."""
    return shared_axes(assign, threads) != assign.axes


def _thread_map(extents: Shape, threads: int) -> ThreadMap:
    """Give a lone thread the whole space. Give others vectors, if there is one for every thread."""
    if threads == 1 or not extents:
        return ThreadMap(extents, tuple(sym.evaluate(n, {}) for n in extents), 1, "0", "c")
    bound = static_bound(sym.product(extents))
    is_large = not bound or bound >= _TILE * threads
    tile_shape = [1] * len(extents)
    if is_large and is_multiple(extents[-1], _TILE):
        tile_shape[-1] = _TILE
    return ThreadMap(extents, tuple(tile_shape), threads, "thread", "c")


class _Total(NamedTuple):
    """The array in which a reduction accumulates, and the axes that a thread reduces serially."""

    name: str
    accumulator: Accumulator
    serial_axes: Axes


def _accumulator_keys(assigns: Sequence[Assign]) -> list[Hashable]:
    """Return a key for each assignment. Reductions with equal keys can share an accumulator.

    Two that look alike cannot, if a statement between them writes a buffer that their terms read.
    """
    writes_so_far = Counter[Buffer]()
    keys: list[Hashable] = []
    for assign in assigns:
        versions = frozenset((buffer, writes_so_far[buffer]) for buffer, _ in assign.value.loads())
        keys.append((Accumulator.key(assign), versions))
        writes_so_far[assign.target] += 1
    return keys


class _Statement(NamedTuple):
    """One assignment of the phase."""

    original: Assign
    tiled: Assign
    """The assignment in terms of a thread's tile, with packs in place of its loads."""
    pack: str
    """The name of the pack for its results, if it needs one."""
    is_forwarded: bool
    """Whether later statements of the phase read that pack in place of the target."""
    accumulator_key: Hashable


class Elementwise(Phase):
    """A phase of assignments over the same index space.

    Nothing after the phase reads the `transient` buffers, so they are never stored.
    """

    def __init__(
        self, context: PhaseContext, assigns: Sequence[Assign], transient: Set[Buffer]
    ) -> None:
        super().__init__(context)
        self._transient = transient
        extents = program.extents(shared_axes(assigns[0], context.threads))
        self._thread_map = _thread_map(extents, context.threads)
        self.thread_maps = (self._thread_map,)
        self._forwarded: dict[Buffer, Expr] = {}
        self._totals: dict[Hashable, _Total] = {}
        self._statements: list[_Statement] = []

        keyed = list(zip(assigns, _accumulator_keys(assigns), strict=True))
        siblings = defaultdict[Hashable, list[Assign]](list)
        for assign, key in keyed:
            siblings[key].append(assign)
        written: set[Buffer] = set()
        for assign, key in keyed:
            self._add(assign, key, siblings[key], written)
            written.add(assign.target)

        self._cooperative = [x for x in self._statements if self._is_cooperative(x.original)]
        # `across_block` has a barrier, which is the end unless a store to memory follows it.
        self.ends_in_barrier = bool(self._cooperative) and all(
            x.original.target in context.registers for x in self._cooperative
        )

    def _is_cooperative(self, assign: Assign) -> bool:
        return is_cooperative(assign, self.context.threads)

    def _total(self, statement: _Statement) -> _Total:
        return self._totals[statement.accumulator_key]

    def _add(
        self, assign: Assign, key: Hashable, siblings: list[Assign], written: Set[Buffer]
    ) -> None:
        """Plan the next statement. Its `siblings`, itself included, share an accumulator `key`."""
        tile = self._thread_map.tile
        reduced = () if self._is_cooperative(assign) else assign.reduce_axes
        serial_axes = tuple(Axis.named(f"s{k}", axis.extent) for k, axis in enumerate(reduced))
        places = self._thread_map.places(shared_axes(assign, self.context.threads))
        places |= {old.symbol: new.value for old, new in zip(reduced, serial_axes, strict=True)}

        def forward(node: Expr) -> Expr:
            return self._forwarded.get(node.buffer, node) if node.buffer else node

        tiled = program.map_expressions(
            assign, lambda x: expr.substitute(expr.transform(x, forward), places)
        )
        # The packs of earlier results are written within the pass too.
        written = {*written, *(pack for x in self._forwarded.values() for pack, _ in x.loads())}
        if not assign.reduce_op:
            tiled = replace(tiled, value=self.with_packs(tiled.value, tile, written))
        elif key not in self._totals:
            term = self.with_packs(tiled.value, tile + serial_axes, written)
            self._totals[key] = _Total(
                f"total{len(self._totals)}", Accumulator.of(siblings, term, places), serial_axes
            )

        pack, is_forwarded = f"x{len(self._statements)}", self._can_forward(assign)
        self._forwarded.pop(assign.target, None)
        if is_forwarded:
            results = Fetch(tiled.target[tiled.at], TRUE, tile, 1)
            self._forwarded[assign.target] = results.element_of(pack)
        self._statements.append(_Statement(assign, tiled, pack, is_forwarded, key))

    def _can_forward(self, assign: Assign) -> bool:
        """Return whether each thread writes its whole tile of a local buffer that is in memory."""
        target = assign.target
        writes_tile = assign.at == program.indices(assign.axes) and assign.predicate == TRUE
        in_memory = target.kind == "local" and target not in self.context.registers
        return bool(assign.axes) and writes_tile and in_memory

    def emit(self, code: Code) -> None:
        block_totals = dict.fromkeys(self._total(x) for x in self._cooperative)
        with code.braces():
            for name, accumulator, _ in block_totals:
                accumulator.declare(code, name, 1)
            with self.each_pass(code, self._thread_map):
                self._emit_pass(code)
            for name, accumulator, _ in block_totals:
                fold = f"across_block<{self.context.threads}>"
                code.line(f"{name}[0] = {fold}({name}[0], {accumulator.combiner}, turn);")
            for statement in self._cooperative:
                assign, tiled = statement.original, statement.tiled
                name, accumulator, _ = self._total(statement)
                result = accumulator.result(assign, f"{name}[0]")
                code.store(tiled, result, *self._store_conditions(assign))

    def _emit_pass(self, code: Code) -> None:
        """Write all the statements for one tile."""
        accumulated: set[str] = set()
        for statement in self._statements:
            assign = statement.original
            if not assign.reduce_op:
                self._emit_store(code, statement, None)
                continue
            name, accumulator, _ = self._total(statement)
            is_cooperative = self._is_cooperative(assign)
            slot = "0" if is_cooperative else code.bare_text(position(self._thread_map.tile))
            cell = f"{name}[{slot}]"
            if name not in accumulated:
                accumulated.add(name)
                self._emit_accumulation(code, statement, cell)
            if not is_cooperative:
                self._emit_store(code, statement, accumulator.result(assign, cell))

    def _emit_accumulation(self, code: Code, statement: _Statement, cell: str) -> None:
        """Fold a tile's terms into `cell`, and then across the lanes that share the reduction."""
        assign, tile, context = statement.original, self._thread_map.tile, self.context
        name, accumulator, serial_axes = self._total(statement)
        if not self._is_cooperative(assign):
            accumulator.declare(code, name, tile_volume(tile))
        with code.unrolled(tile + serial_axes):
            accumulator.add(code, cell)
        if assign.target in context.lane_reductions:
            fold = f"across_lanes<{context.lanes}, {boolean(accumulator.op == 'add')}>"
            with code.unrolled(tile):
                code.line(f"{cell} = {fold}({cell}, {accumulator.combiner});")

    def _emit_store(self, code: Code, statement: _Statement, reduced: str | None) -> None:
        """Store a tile of results: the C++ in `reduced`, or else the statement's own value."""
        assign, tiled, pack, is_forwarded, _ = statement
        tile, context, target = self._thread_map.tile, self.context, assign.target
        is_stored = target not in self._transient
        store = Fetch.of(tiled.target[tiled.at], tiled.predicate, tile)
        in_vectors = (
            is_stored and store.width > 1 and store.axes == tile and target not in context.registers
        )
        needs_pack = in_vectors or is_forwarded
        slot = code.bare_text(position(tile))
        if needs_pack:
            layout = replace(store, axes=tile, width=store.width if in_vectors else 1)
            code.line(f"{layout.c_type} {pack} = {{}};")
        with code.only_if(*self._store_conditions(assign)), code.unrolled(tile):
            result = strip_parens(reduced or code.text(tiled.value))
            code.line(f"const {TYPES[target.dtype]} x = {result};")
            if needs_pack:
                code.line(f"{pack}.set({slot}, x);")
            if is_stored and not in_vectors:
                code.store(tiled, "x")
        if in_vectors:
            store.write(code, pack, is_global=target not in context.shared)

    def _store_conditions(self, assign: Assign) -> list[str]:
        """Return the tests for a store. All threads have a single value, but one stores it."""
        context = self.context
        if assign.axes or context.threads == 1 or assign.target in context.registers:
            return []
        return ["thread == 0"]

    def cost(self, values: Values) -> Cost:
        elements, context = tile_volume(self._thread_map.tile), self.context
        unreduced = (x.tiled.value for x in self._statements if not x.original.reduce_op)
        per_pass = self.pass_cost(unreduced, elements, self.depth(self._thread_map))
        once = Cost(waits=_START_CYCLES if context.threads > 1 else 0)
        for _, accumulator, serial_axes in self._totals.values():
            per_pass += self.element_cost(accumulator.value) * (elements * tile_volume(serial_axes))
        for statement in self._statements:
            assign, target = statement.original, statement.original.target
            if self._is_cooperative(assign):
                waits = _WARP_SHUFFLES * SHUFFLE_CYCLES + COST_PARAMS.block_barrier
                once += Cost(_BLOCK_FOLD_INSTRUCTIONS, waits)
            elif target in context.lane_reductions:
                rounds = context.lanes.bit_length() - 1
                per_pass += Cost(_SHUFFLE_INSTRUCTIONS * elements, SHUFFLE_CYCLES) * rounds
            elif target not in self._transient and target not in context.registers:
                is_global = target not in context.shared and assign.predicate == TRUE
                nbytes = target.dtype.itemsize if is_global else 0
                per_pass += Cost(ACCESS_INSTRUCTIONS, nbytes=nbytes) * elements
        return once + per_pass * self._thread_map.passes_for(values)
