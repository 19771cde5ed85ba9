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
from ..cxx import TYPES, bare
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import ARG_OPS, Assign, Axes
from . import cost
from .barriers import Action
from .code import Code
from .cost import PRICES, Effort
from .fetch import Fetch, extracted
from .spread import Spread

Spreads: TypeAlias = tuple[Spread, ...]


@dataclass(frozen=True)
class Surroundings:
    """What a phase knows of the threads that run it."""

    card: Limits
    threads: int
    """With 1, a thread runs the phase by itself."""
    registers: Set[Buffer]
    shared: Set[Buffer]
    hoist: Hoister | None
    budget: int
    """The registers that loads under way may fill."""
    counters: Axes = ()
    """Those of the short inner loops round the phase."""
    lanes: int = 1
    partial: Set[Buffer] = frozenset()
    """The targets of the reductions of which each of so many lanes has a part."""


class Hoister(ABC):
    """It takes over loads that can be made before the step that needs them."""

    keeps: bool

    @abstractmethod
    def offer(self, fetch: Fetch, spreads: Spreads, counters: Axes) -> Hoisted | None: ...


@dataclass(frozen=True)
class Hoisted:
    fetch: Fetch
    text: str
    """The pack, with `{}` for the number of the pass."""
    effort: Effort = field(default_factory=Effort)


def passes_of(spreads: Spreads) -> int | None:
    counts = [spread.passes for spread in spreads]
    return None if None in counts else math.prod(n or 0 for n in counts)


class Phase(Action):
    """Statements that a group of threads runs with no barrier between them."""

    spreads: Spreads
    most_under_way = 64
    """Bytes of one buffer, for each thread."""

    def __init__(self, where: Surroundings) -> None:
        self.where = where
        self._read: dict[Fetch, Expr] = {}
        self.hoisted: dict[str, Hoisted] = {}
        self.early: dict[str, Fetch] = {}
        """From global memory, for several passes at once."""
        self.late: dict[str, Fetch] = {}

    def fetching(self, x: Expr, tile: Axes, written: Set[Buffer] = frozenset()) -> Expr:
        """`x` with packs in place of its loads, but for those of buffers `written` in the phase."""
        where = self.where
        unrolled = {axis.symbol for axis in tile + where.counters}

        def take(fetch: Fetch) -> Expr | None:
            buffer, name = fetch.load.buffer, f"a{len(self._read)}"
            read = {b for y in (fetch.load, fetch.path) for b, _ in y.loads()}
            if fetch in self._read or buffer in where.registers or not written.isdisjoint(read):
                return self._read.get(fetch)
            if buffer and buffer.table and where.threads == 1 and fetch.symbols <= unrolled:
                return None  # It becomes a literal.
            if where.hoist and (found := where.hoist.offer(fetch, self.spreads, where.counters)):
                self.hoisted[name], fetch_as = found, found.fetch
            elif self._has_room(fetch):
                near = buffer in where.shared or where.threads == 1
                if near and fetch.width == 1 and (where.threads == 1 or not tile):
                    return None
                (self.late if near else self.early)[name] = fetch_as = fetch
            else:
                return None
            return self._read.setdefault(fetch, fetch_as.named(name))

        return extracted(x, tile, self.spreads, take)

    def _has_room(self, fetch: Fetch) -> bool:
        taken = sum(other.registers for other in (*self.early.values(), *self.late.values()))
        return taken + fetch.registers <= max(self.where.budget, 96)

    def depth(self, spread: Spread) -> int:
        """How many passes have their loads under way together."""
        most = 4
        if self.early:
            taken = sum(fetch.registers for fetch in self.early.values())
            widest = max(max(x.nbytes, 2 * x.count) for x in self.early.values())
            most = max(min(self.where.budget // taken, self.most_under_way // widest, 16), 1)
        if spread.passes is None:
            return most
        return spread.passes if not self.early and self.hoisted else _even(spread.passes, most)

    @contextmanager
    def each_pass(self, code: Code, spread: Spread, number: str = "") -> Iterator[None]:
        """The loops over a spread, in which every pack has its name.

        `number` is a sum's first term: the passes that come before these.
        """
        depth, turn = self.depth(spread), "0" if spread.passes == 1 else "(run + u)"

        def together() -> AbstractContextManager[None]:
            return code.braces() if spread.passes == 1 else code.counting("u", depth)

        with ExitStack() as stack:
            if spread.passes != 1:
                whole = bool(self.hoisted) or spread.passes == depth
                stack.enter_context(code.braces(spread.loop("run", depth), 1 - whole))
            cell = "0" if spread.passes == 1 else "u"
            for name, fetch in self.early.items():
                code.line(f"{fetch.kind} {name}_all[{depth}] = {{}};")
            if self.early:
                with together():
                    spread.define(code, turn, None, depth)
                    for name, fetch in self.early.items():
                        fetch.read(code, f"{name}_all[{cell}]")
                code.line(" ".join(f"pin({name}_all);" for name in self.early))
            with together(), code.provided(spread.define(code, turn, None, depth)):
                for name in self.early:
                    code.line(f"const auto& {name} = {name}_all[{cell}];")
                for name, found in self.hoisted.items():
                    code.line(f"const auto {name} = {found.text.format(f'{number}{turn}')};")
                for name, fetch in self.late.items():
                    code.line(f"{fetch.kind} {name} = {{}};")
                    fetch.read(code, name)
                yield

    def arithmetic(self, x: Expr) -> Effort:
        loose = [b for b, _ in set(x.loads()) if b in self.where.shared or b.kind == "input"]
        return Effort(cost.instructions(x, self.where.card) + 2 * len(loose))

    def pass_effort(self, values: Iterable[Expr], elements: int, depth: int) -> Effort:
        """Of one pass, in which each value is worked out for so many elements."""
        where, total = self.where, Effort(4, PRICES.round_trip * bool(self.early) / depth)
        for x in values:
            total += self.arithmetic(x) * elements
        for fetch in (*self.early.values(), *self.late.values()):
            far = fetch.load.buffer not in where.shared
            total += Effort(
                3 * fetch.count / fetch.width, 0, fetch.nbytes * far * self.share(fetch)
            )
        return sum((found.effort for found in self.hoisted.values()), total)

    def share(self, fetch: Fetch) -> float:
        """The part of a load that L1 does not serve, as other threads make the same one."""
        return 1 / math.prod(s.workers for s in self.spreads if not s.needs(fetch.symbols))


def _even(passes: int, most: int) -> int:
    return -(-passes // -(-passes // most)) if passes else 1


@dataclass(frozen=True)
class Total:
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
    ) -> Total:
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
            code.line(f"{cell}.take({bare(code.text(value))}, {bare(code.text(self.place))});")
        elif (self.op, value.op) == ("add", "mul") and value.dtype.is_floating_point():
            code.line(f"{cell} = fma({', '.join(map(code.text, value.args))}, {cell});")
        else:
            code.line(
                f"{cell} = {bare(cxx.operation(self.op, value.dtype, cell, code.text(value)))};"
            )

    @property
    def folder(self) -> str:
        plain = bare(cxx.operation(self.op, self.value.dtype, "a", "b"))
        folded = "a.better(b)" if self.place else plain
        return f"[]({self.kind} a, {self.kind} b) {{ return {folded}; }}"

    def result(self, assign: Assign, cell: str) -> str:
        if not self.place:
            return cell
        return f"i64({cell}.place)" if assign.reduce_op in ARG_OPS else f"{cell}.value"


def size_of(axes: Axes) -> int:
    """Of a tile."""
    return sym.evaluate(sym.product(program.extents(axes)), {})
