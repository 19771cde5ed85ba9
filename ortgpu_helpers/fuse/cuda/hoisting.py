"""Moves loads out of the step: weights are *kept* on chip, and inputs are loaded steps *ahead*.

    loop t:
      for j: h[j] = x[t, j] + add over k: s[k] * w[k, j]

becomes

    kept0 = <this thread's tiles of w>        # in registers, and the rest in shared memory
    loop t:
      ahead0 = <the tile of x[t], whose load was issued some steps ago>
      for j: h[j] = ahead0 + add over k: s[k] * kept0

This module chooses those loads. `steps` writes the queues of the ones that are made ahead.

The package's docstring defines phases, tiles, passes and packs.
"""

import math
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ... import symbolic as sym
from ..ir.expr import Buffer
from ..ir.program import Axes
from .code import Code
from .cost import ACCESS_INSTRUCTIONS, FETCH_INSTRUCTIONS, Cost
from .fetch import Fetch
from .phase import Hoisted, Hoister, ThreadMaps

_MAX_PASSES = 32  # of one hoisted load. They are all unrolled, so more would bloat the code.


@dataclass(frozen=True)
class HoistedLoad:
    """A fetch that fills one pack for each pass of its phase."""

    name: str
    fetch: Fetch
    thread_maps: ThreadMaps
    symbols: Set[sym.Symbol]
    """The symbols that its addresses depend on, other than the axes of its tile."""
    passes: int
    in_registers: int
    """The packs of this many passes are in registers, and the rest are in shared memory."""
    offset: int = 0
    """Where the rest start, in bytes from the start of the hoister's shared memory."""

    @contextmanager
    def each_pass(self, code: Code) -> Iterator[str]:
        """Open unrolled loops over all the passes, and yield the C++ for the number of a pass."""
        with ExitStack() as stack:
            number = ""
            for thread_map in self.thread_maps:
                counter = f"{thread_map.letter}_turn"
                stack.enter_context(code.counting(counter, thread_map.passes or 0))
                thread_map.define(code, counter, self.fetch.symbols)
                number = f"{number} * {thread_map.passes} + {counter}" if number else counter
            yield number


@dataclass
class LoadHoister(Hoister):
    """Takes over loads in the order in which they are offered, until its budgets are spent."""

    threads: int
    invariant: Set[Buffer]
    """The local buffers that no step writes."""
    varying: Set[sym.Symbol]
    """The symbols that a kept load may not depend on."""
    free_registers: int
    """What is left of each thread's budget for kept loads."""
    shared_limit: int
    """The bytes of shared memory that the whole block has for kept loads."""
    step: sym.Symbol | None = None
    """The loop's counter. A load that varies with this alone can be made ahead."""
    ahead_limit: int = 0
    """The registers that each thread has for one step's loads ahead."""
    kept: dict[tuple[Fetch, ThreadMaps], HoistedLoad] = field(default_factory=dict)
    ahead: dict[tuple[Fetch, ThreadMaps], HoistedLoad] = field(default_factory=dict)
    shared_bytes: int = 0
    """How much of `shared_limit` is taken."""
    overflows: bool = False
    """Whether some weights did not fit."""

    def __post_init__(self) -> None:
        self.keeps_weights = bool(self.shared_limit)

    def offer(self, fetch: Fetch, thread_maps: ThreadMaps, counters: Axes) -> Hoisted | None:
        # One pack serves all iterations of the unrolled loops round the load.
        if inner := tuple(axis for axis in counters if axis.symbol in fetch.symbols):
            fetch = Fetch.of(fetch.load, fetch.condition, inner + fetch.axes)
        passes = math.prod(thread_map.passes or 0 for thread_map in thread_maps)
        changes = any(b.kind == "local" and b not in self.invariant for b in fetch.buffers_read)
        if not passes or changes:  # Passes with no bound have been counted as none.
            return None

        extents = (n for thread_map in thread_maps for n in thread_map.extents_used(fetch.symbols))
        symbols = fetch.symbols.union(*map(sym.symbols, extents)) - {a.symbol for a in fetch.axes}
        varying = symbols & self.varying
        if passes > _MAX_PASSES:
            self.overflows |= not varying
            return None
        if not varying:
            return self._keep(fetch, thread_maps, symbols, passes)
        if varying == {self.step}:
            return self._load_ahead(fetch, thread_maps, symbols, passes)
        return None

    def _keep(
        self, fetch: Fetch, thread_maps: ThreadMaps, symbols: Set[sym.Symbol], passes: int
    ) -> Hoisted | None:
        """Keep a load that is the same in every step on chip, or return None if it does not fit."""
        if (fetch, thread_maps) not in self.kept:
            in_registers = min(self.free_registers // fetch.registers, passes)
            nbytes = (passes - in_registers) * fetch.nbytes * self.threads
            if self.shared_bytes + nbytes > self.shared_limit:
                self.overflows = True
                return None
            name, offset = f"kept{len(self.kept)}", self.shared_bytes
            self.kept[fetch, thread_maps] = HoistedLoad(
                name, fetch, thread_maps, symbols, passes, in_registers, offset
            )
            self.free_registers -= in_registers * fetch.registers
            self.shared_bytes += nbytes
        load = self.kept[fetch, thread_maps]
        shared_words = fetch.registers * (1 - load.in_registers / passes)
        return Hoisted(fetch, f"{load.name}.get({{}})", Cost(ACCESS_INSTRUCTIONS * shared_words))

    def _load_ahead(
        self, fetch: Fetch, thread_maps: ThreadMaps, symbols: Set[sym.Symbol], passes: int
    ) -> Hoisted | None:
        """Make a load some steps ahead, or return None if too few registers are left for that."""
        if (fetch, thread_maps) not in self.ahead:
            if self.ahead_registers + passes * fetch.registers > self.ahead_limit:
                return None
            self.ahead[fetch, thread_maps] = HoistedLoad(
                f"ahead{len(self.ahead)}", fetch, thread_maps, symbols, passes, in_registers=passes
            )
        cost = Cost(FETCH_INSTRUCTIONS * fetch.count / fetch.width, nbytes=fetch.nbytes)
        return Hoisted(fetch, f"{self.ahead[fetch, thread_maps].name}[{{}}]", cost)

    @property
    def ahead_registers(self) -> int:
        """The registers of a thread that one step's loads ahead fill."""
        return sum(load.passes * load.fetch.registers for load in self.ahead.values())

    def declare(self, code: Code, start: str) -> None:
        """Declare the kept packs. `start` is C++ that points to the hoister's shared memory."""
        for load in self.kept.values():
            arguments = f"{load.fetch.c_type}, {load.in_registers}, {self.threads}"
            rest = f"{start} + {load.offset}" if load.in_registers < load.passes else "nullptr"
            code.line(f"Kept<{arguments}> {load.name}({rest});")

    def describe(self, depth: int = 1) -> Iterator[str]:
        for load in self.kept.values():
            share = f"{load.in_registers} of {load.passes} parts in registers"
            yield f"kept on chip, {share}: {load.fetch.load}"
        for load in self.ahead.values():
            yield f"{depth} steps ahead: {load.fetch.load}"


def fill_kept(code: Code, loads: Iterable[HoistedLoad]) -> None:
    """Write the code that brings these kept loads on chip."""
    for load in loads:
        with load.each_pass(code) as number:
            code.line(f"{load.fetch.c_type} pack = {{}};")
            load.fetch.read(code, "pack")
            code.line(f"{load.name}.set({number}, pack);")
