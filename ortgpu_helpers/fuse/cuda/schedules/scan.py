"""A linear recurrence with few rows, in parallel along time.

Each chunk of steps is reduced to one `a * state + b`, those are combined into each chunk's first
state, and the chunks are run. If a state could grow much, or any result is not finite, or an index
is out of range, the same launch then runs all steps in their plain order.
"""

from collections.abc import Iterator
from dataclasses import replace

from .... import symbolic as sym
from ... import cxx
from ...cxx import TYPES
from ...ir import expr, program
from ...ir.expr import BOOL, FALSE, TRUE, Buffer
from ...ir.program import Assign, Block, NotFusable, Statement
from ...ir.shapes import Values, typical
from ...kernel import Parameter, Role, numbers
from ...passes.linear import with_slopes
from ...passes.simplify import prune
from .. import barriers
from ..code import Code
from ..geometry import SCAN_THREADS, ScanGeometry
from ..schedule import Schedule, ScheduleInput
from ..steps import StepLoop, new_code
from .thread import ThreadSchedule
from .warp import WarpSchedule

_MAX_STATE = 16  # values of a thread
_MIN_CHUNKS = 8
_CHUNKS, _ACROSS = sym.symbol("chunks"), sym.symbol("across")
_DOUBT = Buffer("doubt", "local", BOOL, ())


def _watched(block: Block) -> Block:
    """Notes whatever might have gone otherwise in the plain order."""
    found: list[Statement] = []
    for k, old in enumerate(program.assignments(block)):
        new, test = old, None
        if old.target.kind == "fault":
            new, test = replace(old, predicate=old.predicate & expr.index(_CHUNKS).equals(1)), TRUE
        elif old.target.kind == "output" and old.target.dtype.is_floating_point():
            x = expr.widen(old.value)
            test = ~(expr.apply("abs", x) < float("inf"))
        if test is not None:
            seen, fold = (
                replace(_DOUBT, name=f"doubt_{old.target.name}_{k}"),
                "max" * bool(old.axes),
            )
            found.append(Assign((), seen, (), old.predicate & test, TRUE, fold, old.axes))
            found.append(Assign((), _DOUBT, (), _DOUBT[()] | seen[()]))
        found.append(new)
    return tuple(found)


class _Untiled(ThreadSchedule):
    takes_tiles = False


class ScanSchedule(Schedule):
    geometry: ScanGeometry
    threads = ThreadSchedule.threads

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        if not schedule_input.parallel_scan:
            raise NotFusable("it is turned off")
        if sym.le(schedule_input.program.loop.counter.extent, 256):
            raise NotFusable("the loop is short")
        try:
            plain: ThreadSchedule = WarpSchedule(schedule_input)
        except NotFusable:
            plain = _Untiled(schedule_input)
        self._plain = plain
        self.scope, row = plain.scope, plain.row
        body, self._slopes = with_slopes(row)
        if sum(typical(state.size) for state in self._slopes) > _MAX_STATE:
            raise NotFusable(f"a thread would have over {_MAX_STATE} values of state")
        if any(not isinstance(statement, Assign) for statement in row.before + row.after):
            raise NotFusable("it has branches or loops outside its own")
        local = tuple(a for a in program.assignments(row.before) if a.target.kind == "local")
        before = prune(local, [*self._slopes, *program.reads(body)])
        for slope in self._slopes.values():
            axes, at = program.space(slope.shape)
            before += (Assign(axes, slope, at, expr.const(1, slope.dtype)),)
        self._summary = plain.running(
            replace(row, before=before, loop=replace(row.loop, body=body), after=())
        )
        clear = Assign((), _DOUBT, (), FALSE)
        watched = replace(row, before=(clear, *row.before), after=_watched(row.after))
        self._real = plain.running(
            replace(watched, loop=replace(row.loop, body=_watched(row.loop.body)))
        )
        self.geometry = ScanGeometry(
            plain.row_count,
            plain.lanes,
            self.threads,
            schedule_input.multiprocessors,
            checks=plain.geometry.checks,
        )

    def cycles(self, values: Values) -> float:
        """For a long run, so that no length calls for another kernel."""
        across = max(self.geometry.threads_per_chunk(values), 1)
        chunks = self.card.multiprocessors * SCAN_THREADS // across
        if chunks < _MIN_CHUNKS:
            raise NotFusable("its rows alone fill the GPU")
        passes = (
            variant.cycles_of(chunks * across, values) for variant in (self._summary, self._real)
        )
        return sum(passes) / chunks

    def functions(self) -> list[str]:
        return [*self._plain.functions(), cxx.header("scan.cuh", str(__package__))]

    def write(self) -> tuple[Code, list[Parameter]]:
        code, plain = new_code(self._plain.row), self._plain
        code.define("rows", sym.product(program.extents(plain.rows)))
        code.define("unit", f"{self.threads}LL * blockIdx.x + thread")
        code.define("chunk", "unit / across")
        code.define("row", f"least(unit % across / {plain.lanes}, rows - 1)")
        code.unravel(plain.rows, "row")
        with code.only_if("chunks > 1"):
            with code.only_if("chunk < chunks"):
                self._run(code, self._summary, "{state} = 0", "{pair} = {{{slope}, {state}}}")
            with code.only_if("unit == 0"):
                code.line("*(int*)doubts = 0;")
            code.line("grid_barrier(status);")
            for state in self._slopes:
                pairs = f"(Pair<{TYPES[state.dtype]}>*){state.name}_pairs"
                code.line(f"combine({pairs}, across * {state.size}, chunks, (int*)doubts);")
            code.line("grid_barrier(status);")
        code.line("i64 parts = chunks, length = span;")
        with code.braces("for (;;)"):
            with code.only_if("chunk < parts"):
                code.define("chunks", "parts")
                code.define("span", "length")
                self._run(code, self._real, "{state} = {pair}.b", "")
                barriers.emit(code, self._ending())
                code.line("if (doubt && chunks > 1) *(int*)doubts = 1;")
            code.line("if (parts == 1) break;")
            code.line("grid_barrier(status);")
            code.line("if (!*(volatile int*)doubts) break;")
            code.line("parts = 1, length = last - first;")
        own = [*numbers(["chunks", "span", "across"]), Parameter("status", Role.STATUS)]
        own.append(Parameter("doubts", Role.WORK, 4))
        own += (
            Parameter(f"{state.name}_pairs", Role.WORK, 2 * state.nbytes * _CHUNKS * _ACROSS)
            for state in self._slopes
        )
        return code, own

    def _ending(self) -> barriers.Actions:
        last = expr.index(sym.symbol("chunk") + 1).equals(expr.index(_CHUNKS))
        return (barriers.IfAction(program.If(last, (), ()), self._real.after, (), ()),)

    def _run(self, code: Code, variant: ThreadSchedule, start: str, end: str) -> None:
        """One chunk. The two texts are done for each value of state, the first after chunk 0."""

        def for_states(text: str) -> None:
            for state, slope in self._slopes.items():
                axes, at = program.space(state.shape)
                line = f"({code.offset(state[at])}) * across + unit % across"
                pair = (
                    f"((Pair<{TYPES[state.dtype]}>*){state.name}_pairs)[({line}) * chunks + chunk]"
                )
                with code.unrolled(axes):
                    names = {"state": code.text(state[at]), "slope": code.text(slope[at])}
                    code.line(text.format(pair=pair, **names) + ";")

        variant.declare(code)
        code.define("from", "first + chunk * span")
        code.define("until", "least(from + span, last)")
        steps = StepLoop(code, variant.row.loop, variant.body, "from", "until")
        steps.begin()
        barriers.emit(code, variant.before)
        variant.keep(code, by_row=True)
        with code.only_if("chunk > 0"):
            for_states(start)
        variant.write_steps(steps)
        if end:
            for_states(end)

    def describe(self) -> Iterator[str]:
        yield "in parallel along time, if the run is long; in each chunk of steps:"
        yield from self._plain.describe()
