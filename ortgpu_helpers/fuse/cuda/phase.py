"""The base of both kinds of phase: it decides when each load is made, and writes the passes.

A load is *hoisted* out of the step if it can be. Otherwise one from global memory is *batched*:
the loads of several passes are issued before the first is used, so that their latencies overlap.
One from shared memory is made *in place*.

    for (run = 0; run < passes; run += 4) {
      for (u = 0; u < 4; ++u) a0_all[u] = <the tile of x in pass run + u>;    // batched
      for (u = 0; u < 4; ++u) {
        a0 = a0_all[u];
        a1 = kept0.get(run + u);                                              // hoisted
        a2 = <the tile of h in pass run + u>;                                 // in place
        <the statements, which read a0, a1 and a2>
      }
    }

The package's docstring defines phases, tiles, passes and packs.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from ...device.base import Limits
from ..ir.expr import Buffer, Expr
from ..ir.program import Axes
from . import cost
from .actions import Action
from .code import DO_NOT_UNROLL, UNROLL_FULLY, Code
from .cost import ACCESS_INSTRUCTIONS, COST_PARAMS, FETCH_INSTRUCTIONS, Cost
from .fetch import Fetch, replace_loads
from .sizes import ceil_div
from .thread_map import ThreadMap

ThreadMaps: TypeAlias = tuple[ThreadMap, ...]

_PACK_REGISTERS = 96  # that the packs of a single pass may fill, even on a smaller budget
_MAX_DEPTH = 16  # passes whose loads are in flight together. More would only lengthen the code.
_DEPTH_WITHOUT_BATCHES = 4  # passes that are unrolled just to spread the loop's overhead
_MIN_ELEMENT_BYTES = 2  # An element in flight counts as this much, as bytes take registers too.
_PASS_INSTRUCTIONS = 4  # to count a pass and find its tile


@dataclass(frozen=True)
class PhaseContext:
    """What a phase knows of the threads that run it."""

    card: Limits
    threads: int
    """With 1, a thread runs the phase by itself."""
    registers: Set[Buffer]
    """The buffers that live in registers."""
    shared: Set[Buffer]
    """The buffers that are small enough for shared memory."""
    hoister: Hoister | None
    load_registers: int
    """The registers of a thread that loads in flight may fill."""
    counters: Axes = ()
    """The counters of the unrolled inner loops round the phase."""
    lanes: int = 1
    """The lanes of a warp that share a row."""
    lane_reductions: Set[Buffer] = frozenset()
    """The targets of the reductions of which each of those lanes has only a part."""


class Hoister(ABC):
    """Takes over the loads that can be made before the step that needs them."""

    keeps_weights: bool
    """Whether it has shared memory in which to keep weights."""

    @abstractmethod
    def offer(self, fetch: Fetch, thread_maps: ThreadMaps, counters: Axes) -> Hoisted | None:
        """Take over a fetch and return where its values will be, or else return None."""


@dataclass(frozen=True)
class Hoisted:
    """A fetch that is made before the step, and what it then costs in each pass."""

    fetch: Fetch
    template: str
    """The C++ for its pack, with `{}` for the number of the pass."""
    cost: Cost = field(default_factory=Cost)


class Phase(Action):
    """Statements that a group of threads runs with no barrier between them."""

    thread_maps: ThreadMaps
    max_bytes_in_flight = 64
    """For one buffer and one thread. Four full vectors are enough to keep memory busy."""

    def __init__(self, context: PhaseContext) -> None:
        self.context = context
        self._pack_elements: dict[Fetch, Expr] = {}
        # Each of these is keyed by the name of the pack.
        self.hoisted: dict[str, Hoisted] = {}
        self._batched: dict[str, Fetch] = {}
        self._in_place: dict[str, Fetch] = {}

    def with_packs(self, x: Expr, tile: Axes, written: Set[Buffer] = frozenset()) -> Expr:
        """Return `x` with packs in place of its loads.

        Packs are filled at the start of a pass. So a load that depends on a buffer which earlier
        statements of the phase have `written` gets none, even if one was made before that write.
        """

        def pack_element(fetch: Fetch) -> Expr | None:
            if not written.isdisjoint(fetch.buffers_read):
                return None
            if fetch not in self._pack_elements:
                name = f"a{len(self._pack_elements)}"
                if planned := self._plan_fetch(name, fetch, tile):
                    self._pack_elements[fetch] = planned.element_of(name)
            return self._pack_elements.get(fetch)

        return replace_loads(x, tile, self.thread_maps, pack_element)

    def _plan_fetch(self, name: str, fetch: Fetch, tile: Axes) -> Fetch | None:
        """Decide when a pack is filled. Return its fetch, or None if the load needs no pack."""
        context, buffer = self.context, fetch.load.buffer
        is_alone = context.threads == 1
        if buffer in context.registers:
            return None
        unrolled = {axis.symbol for axis in tile + context.counters}
        if buffer and buffer.table and is_alone and fetch.symbols <= unrolled:
            return None  # The compiler makes a literal of it.
        if context.hoister:
            hoisted = context.hoister.offer(fetch, self.thread_maps, context.counters)
            if hoisted:
                self.hoisted[name] = hoisted
                return hoisted.fetch
        if not self._has_registers_for(fetch):
            return None
        if not is_alone and buffer not in context.shared:
            self._batched[name] = fetch
        elif fetch.width == 1 and (is_alone or not tile):
            return None  # A pack would neither widen the load nor save repeating it.
        else:
            self._in_place[name] = fetch
        return fetch

    def _fetches_in_pass(self) -> tuple[Fetch, ...]:
        return (*self._batched.values(), *self._in_place.values())

    def _has_registers_for(self, fetch: Fetch) -> bool:
        taken = sum(other.registers for other in self._fetches_in_pass())
        return taken + fetch.registers <= max(self.context.load_registers, _PACK_REGISTERS)

    def depth(self, thread_map: ThreadMap) -> int:
        """Return how many passes are unrolled together, and so have their loads in flight."""
        max_depth, batched = _DEPTH_WITHOUT_BATCHES, self._batched.values()
        if batched:
            by_registers = self.context.load_registers // sum(x.registers for x in batched)
            widest = max(max(x.nbytes, _MIN_ELEMENT_BYTES * x.count) for x in batched)
            max_depth = max(min(by_registers, self.max_bytes_in_flight // widest, _MAX_DEPTH), 1)
        passes = thread_map.passes
        if passes is None:
            return max_depth
        if self.hoisted and not batched:
            return passes
        if passes == 0:
            return 1
        batches = ceil_div(passes, max_depth)
        return ceil_div(passes, batches)  # Even batches waste the fewest passes.

    @contextmanager
    def each_pass(self, code: Code, thread_map: ThreadMap, earlier: str = "") -> Iterator[None]:
        """Open the loops over a thread map's passes, in which every pack goes by its name.

        Where an outer loop repeats these passes, `earlier` is C++ such as "round * 4 + ". It is put
        before the number of a pass to find a hoisted pack.
        """
        depth, is_single = self.depth(thread_map), thread_map.passes == 1
        pass_number, slot = ("0", "0") if is_single else ("(run + u)", "u")

        def passes_of_batch() -> AbstractContextManager[None]:
            return code.braces() if is_single else code.counting("u", depth)

        with ExitStack() as stack:
            if not is_single:
                # Hoisted packs stay in registers only if the number of each pass is a constant.
                unrolls = self.hoisted or thread_map.passes == depth
                head = thread_map.loop_head("run", depth)
                stack.enter_context(code.braces(head, UNROLL_FULLY if unrolls else DO_NOT_UNROLL))
            if self._batched:
                for name, fetch in self._batched.items():
                    code.line(f"{fetch.c_type} {name}_all[{depth}] = {{}};")
                with passes_of_batch():
                    thread_map.define(code, pass_number, depth=depth)
                    for name, fetch in self._batched.items():
                        fetch.read(code, f"{name}_all[{slot}]")
                code.line(" ".join(f"pin({name}_all);" for name in self._batched))
            with passes_of_batch():
                has_tile = thread_map.define(code, pass_number, depth=depth)
                with code.only_if(has_tile):
                    self._name_packs(code, slot, earlier + pass_number)
                    yield

    def _name_packs(self, code: Code, slot: str, pass_number: str) -> None:
        """Declare the packs of one pass, which has this `slot` in its batch."""
        for name in self._batched:
            code.line(f"const auto& {name} = {name}_all[{slot}];")
        for name, hoisted in self.hoisted.items():
            code.line(f"const auto {name} = {hoisted.template.format(pass_number)};")
        for name, fetch in self._in_place.items():
            code.line(f"{fetch.c_type} {name} = {{}};")
            fetch.read(code, name)

    def element_cost(self, x: Expr) -> Cost:
        """Return the cost of evaluating `x` once, with those of its loads that have no pack."""
        shared = self.context.shared
        loads = sum(1 for b, _ in set(x.loads()) if b in shared or b.kind == "input")
        return Cost(cost.instructions(x, self.context.card) + ACCESS_INSTRUCTIONS * loads)

    def pass_cost(self, expressions: Iterable[Expr], elements: int, depth: int) -> Cost:
        """Return the cost of one pass, which evaluates each expression for so many elements."""
        latency = COST_PARAMS.round_trip / depth if self._batched else 0
        total = Cost(_PASS_INSTRUCTIONS, latency)
        for x in expressions:
            total += self.element_cost(x) * elements
        for fetch in self._fetches_in_pass():
            total += Cost(FETCH_INSTRUCTIONS * fetch.count / fetch.width)
            if fetch.load.buffer not in self.context.shared:
                total += Cost(nbytes=fetch.nbytes / self._sharers(fetch))
        return sum((hoisted.cost for hoisted in self.hoisted.values()), total)

    def _sharers(self, fetch: Fetch) -> int:
        """Return how many workers make the very same load. L1 serves all but the first."""
        return math.prod(
            thread_map.workers
            for thread_map in self.thread_maps
            if not thread_map.extents_used(fetch.symbols)
        )
