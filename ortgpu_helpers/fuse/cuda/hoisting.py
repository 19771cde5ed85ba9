"""Loads that leave the step: weights are kept on chip, and inputs are loaded some steps ahead."""

from collections.abc import Iterator, Set
from contextlib import ExitStack
from dataclasses import dataclass, field

from ... import symbolic as sym
from ..ir.expr import Buffer
from ..ir.program import Axes
from .code import Code
from .cost import Cost
from .fetch import Fetch
from .phase import Hoisted, Hoister, ThreadMaps, passes_of

_MAX_PASSES = 32


@dataclass(frozen=True)
class EarlyLoad:
    name: str
    fetch: Fetch
    thread_maps: ThreadMaps
    passes: int
    in_registers: int
    """So many of the passes. Each thread has the rest to itself in shared memory."""
    offset: int
    symbols: Set[sym.Symbol]

    def fill(self, code: Code, pack: str, then: str = "") -> None:
        """Both texts have `{}` for the number of the pass."""
        with ExitStack() as stack:
            number = "0"
            for thread_map in self.thread_maps:
                stack.enter_context(
                    code.counting(
                        pass_number := f"{thread_map.letter}_turn", thread_map.passes or 0
                    )
                )
                thread_map.define(code, pass_number, self.fetch.symbols)
                number = (
                    f"{number} * {thread_map.passes} + {pass_number}"
                    if number != "0"
                    else pass_number
                )
            if then:
                code.line(f"{self.fetch.kind} {pack} = {{}};")
            self.fetch.read(code, pack.format(number))
            if then:
                code.line(then.format(number))


@dataclass
class LoadHoister(Hoister):
    """The budgets are each thread's, but for that of shared memory."""

    threads: int
    invariant: Set[Buffer]
    """The local buffers that no step writes."""
    varying: Set[sym.Symbol]
    """What a kept load may not depend on."""
    registers: int
    shared_bytes: int
    step: sym.Symbol | None = None
    ahead_registers: int = 0
    """For the loads of one step, if they depend on it."""
    kept: dict[object, EarlyLoad] = field(default_factory=dict)
    ahead: dict[object, EarlyLoad] = field(default_factory=dict)
    used_bytes: int = 0
    overflows: bool = False
    """Some weights did not fit."""

    def __post_init__(self) -> None:
        self.keeps_weights = bool(self.shared_bytes)

    def offer(self, fetch: Fetch, thread_maps: ThreadMaps, counters: Axes) -> Hoisted | None:
        load, passes = fetch.load, passes_of(thread_maps)
        if inner := tuple(axis for axis in counters if axis.symbol in fetch.symbols):
            fetch = Fetch.of(load, fetch.path, inner + fetch.axes)
        sizes = (size for thread_map in thread_maps for size in thread_map.needs(fetch.symbols))
        symbols = fetch.symbols.union(*map(sym.symbols, sizes)) - {a.symbol for a in fetch.axes}
        read = {buffer for x in (load, fetch.path) for buffer, _ in x.loads()}
        changing = any(buffer.kind == "local" and buffer not in self.invariant for buffer in read)
        key, varying = (fetch, thread_maps), symbols & self.varying
        if not passes or changing:
            return None
        if passes > _MAX_PASSES:
            self.overflows |= not varying
            return None
        if not varying:
            if key not in self.kept and not self._keep(fetch, thread_maps, passes, symbols):
                return None
            found = self.kept[key]
            words = fetch.registers * (1 - found.in_registers / passes)
            return Hoisted(fetch, f"{found.name}.get({{}})", Cost(2 * words))
        if varying == {self.step} and key not in self.ahead:
            if passes * fetch.registers > self.ahead_registers - self.step_registers:
                return None
            name = f"ahead{len(self.ahead)}"
            self.ahead[key] = EarlyLoad(name, fetch, thread_maps, passes, passes, 0, symbols)
        if key not in self.ahead:
            return None
        cost = Cost(3 * fetch.count / fetch.width, 0, fetch.nbytes)
        return Hoisted(fetch, f"{self.ahead[key].name}[{{}}]", cost)

    @property
    def step_registers(self) -> int:
        return sum(found.passes * found.fetch.registers for found in self.ahead.values())

    def _keep(
        self, fetch: Fetch, thread_maps: ThreadMaps, passes: int, symbols: Set[sym.Symbol]
    ) -> bool:
        held = min(self.registers // fetch.registers, passes)
        nbytes = (passes - held) * fetch.nbytes * self.threads
        if self.used_bytes + nbytes > self.shared_bytes:
            self.overflows = True
            return False
        place = passes, held, self.used_bytes
        self.kept[fetch, thread_maps] = EarlyLoad(
            f"kept{len(self.kept)}", fetch, thread_maps, *place, symbols
        )
        self.registers -= held * fetch.registers
        self.used_bytes += nbytes
        return True

    def declare(self, code: Code, start: str) -> None:
        """`start` points to the shared memory that was set aside."""
        for found in self.kept.values():
            shape = f"{found.fetch.kind}, {found.in_registers}, {self.threads}"
            rest = f"{start} + {found.offset}" if found.in_registers < found.passes else "nullptr"
            code.line(f"Kept<{shape}> {found.name}({rest});")

    def keep(self, code: Code, loads: list[EarlyLoad]) -> None:
        for found in loads:
            found.fill(code, "pack", f"{found.name}.set({{}}, pack);")

    def describe(self, depth: int = 1) -> Iterator[str]:
        for found in self.kept.values():
            place = f"{found.in_registers} of {found.passes} parts in registers"
            yield f"kept on chip, {place}: {found.fetch.load}"
        yield from (f"{depth} steps ahead: {found.fetch.load}" for found in self.ahead.values())
