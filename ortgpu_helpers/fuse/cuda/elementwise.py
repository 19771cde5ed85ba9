"""A phase in which each thread takes the same elements of several statements.

Short reductions are done there by one thread, and those to a single value by all together.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Shape
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis
from ..ir.shapes import Values
from .code import Code, position, static_bound
from .cost import PRICES, Cost
from .fetch import Fetch
from .phase import Accumulator, Phase, PhaseContext, size_of
from .thread_map import ThreadMap, is_multiple

SHORT_REDUCTION = 16
_VECTOR = 4


def is_short(assign: Assign) -> bool:
    length = sym.product(program.extents(assign.reduce_axes))
    return isinstance(length, int) and length <= SHORT_REDUCTION


def space_of(assign: Assign, threads: int) -> Axes:
    """The axes that are shared out."""
    return assign.axes if assign.axes or threads == 1 or is_short(assign) else assign.reduce_axes


def _thread_map(extents: Shape, threads: int) -> ThreadMap:
    if threads == 1 or not extents:
        return ThreadMap(extents, tuple(sym.evaluate(n, {}) for n in extents), 1, "0", "c")
    many = (static_bound(sym.product(extents)) or _VECTOR * threads) >= _VECTOR * threads
    last = _VECTOR if many and is_multiple(extents[-1], _VECTOR) else 1
    return ThreadMap(extents, (*[1] * (len(extents) - 1), last), threads, "thread", "c")


class Elementwise(Phase):
    """Nothing after the phase reads the `passing` buffers, so they are never stored."""

    def __init__(
        self, context: PhaseContext, assigns: Sequence[Assign], passing: Set[Buffer]
    ) -> None:
        super().__init__(context)
        self._passing, extents = passing, program.extents(space_of(assigns[0], context.threads))
        self._thread_map = thread_map = _thread_map(extents, context.threads)
        self.thread_maps = (thread_map,)
        self._results: dict[Buffer, Expr] = {}
        self._totals: dict[object, tuple[str, Accumulator, Axes]] = {}
        self._statements: list[tuple[Assign, Assign, Expr | None]] = []
        siblings: dict[object, list[Assign]] = {}
        for assign in assigns:
            siblings.setdefault(Accumulator.key(assign), []).append(assign)
        written: set[Buffer] = set()
        for assign in assigns:
            self._add(assign, siblings[Accumulator.key(assign)], written)
            written.add(assign.target)
        together = [old for old, _, _ in self._statements if self._is_together(old)]
        self.waits = bool(together) and all(a.target in context.registers for a in together)

    def _is_together(self, assign: Assign) -> bool:
        return space_of(assign, self.context.threads) != assign.axes

    def _add(self, old: Assign, siblings: list[Assign], written: Set[Buffer]) -> None:
        space, tile = space_of(old, self.context.threads), self._thread_map.tile
        serial = () if self._is_together(old) else old.reduce_axes
        inner = tuple(Axis.named(f"s{k}", axis.extent) for k, axis in enumerate(serial))
        places = self._thread_map.places(space)
        places |= {axis.symbol: new.value for axis, new in zip(serial, inner, strict=True)}

        def placed(x: Expr) -> Expr:
            x = expr.transform(x, lambda y: self._results.get(y.buffer, y) if y.buffer else y)
            return expr.substitute(x, places)

        new, result = program.map_expressions(old, placed), None
        unsafe = {*written, *(b for x in self._results.values() for b, _ in x.loads())}
        if not old.reduce_op:
            new = replace(new, value=self.with_fetches(new.value, tile, unsafe))
        elif siblings[0] is old:
            total = Accumulator.of(
                siblings, self.with_fetches(new.value, tile + inner, unsafe), places
            )
            self._totals[Accumulator.key(old)] = f"total{len(self._totals)}", total, inner
        self._results.pop(old.target, None)
        own = old.at == program.indices(old.axes) and old.predicate == TRUE and bool(old.axes)
        if own and old.target.kind == "local" and old.target not in self.context.registers:
            result = Fetch(new.target[new.at], TRUE, tile, 1).named(f"x{len(self._statements)}")
            self._results[old.target] = result
        self._statements.append((old, new, result))

    def emit(self, code: Code) -> None:
        together = [(old, new) for old, new, _ in self._statements if self._is_together(old)]
        wide = dict.fromkeys(self._totals[Accumulator.key(old)] for old, _ in together)
        with code.braces():
            for name, total, _ in wide:
                total.declare(code, name, 1)
            with self.each_pass(code, self._thread_map):
                started: set[str] = set()
                for k, (old, new, result) in enumerate(self._statements):
                    self._statement(code, old, new, f"x{k}", bool(result), started)
            for name, total, _ in wide:
                threads = self.context.threads
                code.line(f"{name}[0] = across_block<{threads}>({name}[0], {total.folder}, turn);")
            for old, new in together:
                name, total, _ = self._totals[Accumulator.key(old)]
                code.store(new, total.result(old, f"{name}[0]"), *self._leader(old))

    def _leader(self, assign: Assign) -> list[str]:
        """All threads work out a single value, but only one may write it to memory."""
        alone = assign.axes or self.context.threads == 1 or assign.target in self.context.registers
        return [] if alone else ["thread == 0"]

    def _statement(
        self, code: Code, old: Assign, new: Assign, pack: str, kept: bool, started: set[str]
    ) -> None:
        tile, context = self._thread_map.tile, self.context
        slot, value = strip_parens(code.text(position(tile))), ""
        if old.reduce_op:
            name, total, inner = self._totals[Accumulator.key(old)]
            cell = f"{name}[{'0' if self._is_together(old) else slot}]"
            if name not in started:
                started.add(name)
                if not self._is_together(old):
                    total.declare(code, name, size_of(tile))
                with code.unrolled(tile + inner):
                    total.add(code, cell)
                if old.target in context.partial:
                    shape = f"{context.lanes}, {str(total.op == 'add').lower()}"
                    with code.unrolled(tile):
                        code.line(f"{cell} = across_lanes<{shape}>({cell}, {total.folder});")
            if self._is_together(old):
                return
            value = total.result(old, cell)
        stored, leader = old.target not in self._passing, self._leader(old)
        out = Fetch.of(new.target[new.at], new.predicate, tile)
        wide = stored and out.width > 1 and out.axes == tile and old.target not in context.registers
        if wide or kept:
            code.line(
                f"{replace(out, axes=tile, width=out.width if wide else 1).kind} {pack} = {{}};"
            )
        with code.only_if(*leader), code.unrolled(tile):
            text = strip_parens(value or code.text(new.value))
            code.line(f"const {TYPES[old.target.dtype]} x = {text};")
            if wide or kept:
                code.line(f"{pack}.set({slot}, x);")
            if stored and not wide:
                code.store(new, "x")
        if wide:
            out.write(code, pack, old.target not in context.shared)

    def cost(self, values: Values) -> Cost:
        elements, context = size_of(self._thread_map.tile), self.context
        plain = (new.value for old, new, _ in self._statements if not old.reduce_op)
        each = self.pass_cost(plain, elements, self.depth(self._thread_map))
        once = Cost(waits=30 * (context.threads > 1))
        for _, total, inner in self._totals.values():
            each += self.arithmetic(total.value) * (elements * size_of(inner))
        for old, _, _ in self._statements:
            if self._is_together(old):
                once += Cost(20, 5 * 25 + PRICES.block_barrier)
            elif old.target in context.partial:
                each += Cost(3 * elements, 25) * (context.lanes.bit_length() - 1)
            elif old.target not in self._passing and old.target not in context.registers:
                far = old.target not in context.shared and old.predicate == TRUE
                each += Cost(2, 0, far * old.target.dtype.itemsize) * elements
        return once + each * self._thread_map.passes_for(values)
