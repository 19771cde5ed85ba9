"""What the two kinds of phase have in common: their loads, and their running totals."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx_ir import DataType

from ... import symbolic as sym
from ...device.base import Limits
from .. import cxx
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axes
from . import cost
from .barriers import Action
from .code import Code
from .cost import PRICES, Cost
from .fetch import Fetch, replace_loads
from .thread_map import ThreadMap

ThreadMaps: TypeAlias = tuple[ThreadMap, ...]


@dataclass(frozen=True)
class PhaseContext:
    """What a phase knows of the threads that run it."""

    card: Limits
    threads: int
    """With 1, a thread runs the phase by itself."""
    registers: Set[Buffer]
    shared: Set[Buffer]
    hoister: Hoister | None
    budget: int
    """The registers that loads under way may fill."""
    counters: Axes = ()
    """Those of the short inner loops round the phase."""
    lanes: int = 1
    partial: Set[Buffer] = frozenset()
    """The targets of the reductions of which each of so many lanes has a part."""


class Hoister(ABC):
    """It takes over loads that can be made before the step that needs them."""

    keeps_weights: bool

    @abstractmethod
    def offer(self, fetch: Fetch, thread_maps: ThreadMaps, counters: Axes) -> Hoisted | None: ...


@dataclass(frozen=True)
class Hoisted:
    fetch: Fetch
    text: str
    """The pack, with `{}` for the number of the pass."""
    cost: Cost = field(default_factory=Cost)


def passes_of(thread_maps: ThreadMaps) -> int | None:
    counts = [thread_map.passes for thread_map in thread_maps]
    return None if None in counts else math.prod(n or 0 for n in counts)


class Phase(Action):
    """Statements that a group of threads runs with no barrier between them."""

    thread_maps: ThreadMaps
    max_bytes_in_flight = 64
    """Bytes of one buffer, for each thread."""

    def __init__(self, context: PhaseContext) -> None:
        self.context = context
        self._read: dict[Fetch, Expr] = {}
        self.hoisted: dict[str, Hoisted] = {}
        self.early: dict[str, Fetch] = {}
        """From global memory, for several passes at once."""
        self.late: dict[str, Fetch] = {}

    def with_fetches(self, x: Expr, tile: Axes, written: Set[Buffer] = frozenset()) -> Expr:
        """`x` with packs in place of its loads, but for those of buffers `written` in the phase."""
        context = self.context
        unrolled = {axis.symbol for axis in tile + context.counters}

        def take(fetch: Fetch) -> Expr | None:
            buffer, name = fetch.load.buffer, f"a{len(self._read)}"
            read = {b for y in (fetch.load, fetch.path) for b, _ in y.loads()}
            if fetch in self._read or buffer in context.registers or not written.isdisjoint(read):
                return self._read.get(fetch)
            if buffer and buffer.table and context.threads == 1 and fetch.symbols <= unrolled:
                return None  # It becomes a literal.
            if context.hoister and (
                found := context.hoister.offer(fetch, self.thread_maps, context.counters)
            ):
                self.hoisted[name], fetch_as = found, found.fetch
            elif self._has_room(fetch):
                near = buffer in context.shared or context.threads == 1
                if near and fetch.width == 1 and (context.threads == 1 or not tile):
                    return None
                (self.late if near else self.early)[name] = fetch_as = fetch
            else:
                return None
            return self._read.setdefault(fetch, fetch_as.named(name))

        return replace_loads(x, tile, self.thread_maps, take)

    def _has_room(self, fetch: Fetch) -> bool:
        taken = sum(other.registers for other in (*self.early.values(), *self.late.values()))
        return taken + fetch.registers <= max(self.context.budget, 96)

    def depth(self, thread_map: ThreadMap) -> int:
        """How many passes have their loads under way together."""
        most = 4
        if self.early:
            taken = sum(fetch.registers for fetch in self.early.values())
            widest = max(max(x.nbytes, 2 * x.count) for x in self.early.values())
            most = max(min(self.context.budget // taken, self.max_bytes_in_flight // widest, 16), 1)
        if thread_map.passes is None:
            return most
        return (
            thread_map.passes if not self.early and self.hoisted else _even(thread_map.passes, most)
        )

    @contextmanager
    def each_pass(self, code: Code, thread_map: ThreadMap, number: str = "") -> Iterator[None]:
        """The loops over a thread map, in which every pack has its name.

        `number` is a sum's first term: the passes that come before these.
        """
        depth, pass_number = self.depth(thread_map), "0" if thread_map.passes == 1 else "(run + u)"

        def together() -> AbstractContextManager[None]:
            return code.braces() if thread_map.passes == 1 else code.counting("u", depth)

        with ExitStack() as stack:
            if thread_map.passes != 1:
                unrolls = bool(self.hoisted) or thread_map.passes == depth
                stack.enter_context(code.braces(thread_map.loop("run", depth), 1 - unrolls))
            cell = "0" if thread_map.passes == 1 else "u"
            for name, fetch in self.early.items():
                code.line(f"{fetch.kind} {name}_all[{depth}] = {{}};")
            if self.early:
                with together():
                    thread_map.define(code, pass_number, None, depth)
                    for name, fetch in self.early.items():
                        fetch.read(code, f"{name}_all[{cell}]")
                code.line(" ".join(f"pin({name}_all);" for name in self.early))
            with together(), code.only_if(thread_map.define(code, pass_number, None, depth)):
                for name in self.early:
                    code.line(f"const auto& {name} = {name}_all[{cell}];")
                for name, found in self.hoisted.items():
                    code.line(f"const auto {name} = {found.text.format(f'{number}{pass_number}')};")
                for name, fetch in self.late.items():
                    code.line(f"{fetch.kind} {name} = {{}};")
                    fetch.read(code, name)
                yield

    def arithmetic(self, x: Expr) -> Cost:
        loose = [b for b, _ in set(x.loads()) if b in self.context.shared or b.kind == "input"]
        return Cost(cost.instructions(x, self.context.card) + 2 * len(loose))

    def pass_cost(self, values: Iterable[Expr], elements: int, depth: int) -> Cost:
        """Of one pass, in which each value is worked out for so many elements."""
        context, total = self.context, Cost(4, PRICES.round_trip * bool(self.early) / depth)
        for x in values:
            total += self.arithmetic(x) * elements
        for fetch in (*self.early.values(), *self.late.values()):
            far = fetch.load.buffer not in context.shared
            total += Cost(3 * fetch.count / fetch.width, 0, fetch.nbytes * far * self.share(fetch))
        return sum((found.cost for found in self.hoisted.values()), total)

    def share(self, fetch: Fetch) -> float:
        """The part of a load that L1 does not serve, as other threads make the same one."""
        return 1 / math.prod(s.workers for s in self.thread_maps if not s.needs(fetch.symbols))


def _even(passes: int, most: int) -> int:
    return -(-passes // -(-passes // most)) if passes else 1


@dataclass(frozen=True)
class Accumulator:
    """The running result of a reduction. An extreme and its place share one."""

    op: str
    value: Expr
    place: Expr | None
    """Along the reduced axis, if that is wanted."""

    @staticmethod
    def key(assign: Assign) -> object:
        fold = ARG_OPS.get(assign.reduce_op, assign.reduce_op)
        return fold, assign.value, assign.axes, assign.reduce_axes

    @classmethod
    def of(
        cls, assigns: Sequence[Assign], value: Expr, places: Mapping[sym.Symbol, sym.Int]
    ) -> Accumulator:
        first, wanted = assigns[0], any(a.reduce_op in ARG_OPS for a in assigns)
        place = expr.substitute(first.reduce_axes[0].index, places) if wanted else None
        if place and sym.le(first.reduce_axes[0].extent, 2**31):
            place = expr.Expr("cast", DataType.INT32, (place,))
        return cls(ARG_OPS.get(first.reduce_op, first.reduce_op), value, place)

    @property
    def kind(self) -> str:
        kind = TYPES[self.value.dtype]
        largest = str(self.op == "max").lower()
        return f"Best<{kind}, {TYPES[self.place.dtype]}, {largest}>" if self.place else kind

    def declare(self, code: Code, name: str, count: int) -> None:
        start = code.text(expr.identity(self.op, self.value.dtype))
        code.line(f"{self.kind} {name}[{count}];")
        code.line(f"fill({name}, {self.kind}{{{start}}});")

    def add(self, code: Code, cell: str) -> None:
        value = self.value
        if self.place:
            arguments = (strip_parens(code.text(x)) for x in (value, self.place))
            code.line(f"{cell}.take({', '.join(arguments)});")
        elif (self.op, value.op) == ("add", "mul") and value.dtype.is_floating_point():
            code.line(f"{cell} = fma({', '.join(map(code.text, value.args))}, {cell});")
        else:
            updated = cxx.operation(self.op, value.dtype, cell, code.text(value))
            code.line(f"{cell} = {strip_parens(updated)};")

    @property
    def folder(self) -> str:
        plain = strip_parens(cxx.operation(self.op, self.value.dtype, "a", "b"))
        folded = "a.better(b)" if self.place else plain
        return f"[]({self.kind} a, {self.kind} b) {{ return {folded}; }}"

    def result(self, assign: Assign, cell: str) -> str:
        if not self.place:
            return cell
        return f"i64({cell}.place)" if assign.reduce_op in ARG_OPS else f"{cell}.value"


def size_of(axes: Axes) -> int:
    """Of a tile."""
    return sym.evaluate(sym.product(program.extents(axes)), {})
