"""The scan schedule: a linear recurrence with few rows runs in parallel along time.

For `state = a[t] * state + b[t]`, the steps are cut into chunks. Each row of each chunk gets its
own thread, or its own lanes, and one launch does this:

    1. Summarise: run the chunk from a state of 0, and multiply its a's into a *slope*. The chunk
       then takes any state s to `slope * s + state`. Chunk 0 starts from the real state.
    2. Combine: after a grid barrier, compose those pairs into the state before each chunk.
    3. Run: after another barrier, run each chunk from its true state, and store the outputs.

A *doubt* is anything that might have gone otherwise in the plain order: a state that could grow
much, a result that is not finite, or an index out of range. After a doubt, the same launch repeats
part 3 with all steps in a single chunk.
"""

from collections.abc import Iterator
from dataclasses import replace

from .... import symbolic as sym
from ... import cxx
from ...cxx import TYPES
from ...ir import expr, program
from ...ir.expr import BOOL, FALSE, TRUE, Buffer, Expr
from ...ir.program import Assign, Block, If, NotFusable, Program, Statement
from ...ir.shapes import Values, typical
from ...kernel import Parameter, Role, numbers
from ...passes.linear import with_slopes
from ...passes.simplify import prune
from ..actions import IfAction, emit_all
from ..code import Code
from ..geometry import SCAN_THREADS, ScanGeometry
from ..schedule import STATUS_PARAMETER, Schedule, ScheduleInput
from ..steps import StepLoop, new_code
from .thread import ThreadSchedule
from .warp import WarpSchedule

_MAX_STATE = 16  # values of a thread. Each needs a slope too, and a pair in scratch for each chunk.
_MAX_SHORT_LOOP = 256  # steps. A loop that is proved this short is not worth planning a scan for.
_MIN_CHUNKS = 8  # Fewer would not repay running every step twice.
_FLAG_BYTES = 4

_CHUNKS, _THREADS_PER_CHUNK = sym.symbol("chunks"), sym.symbol("across")
_DOUBT = Buffer("doubt", "local", BOOL, ())


def _with_doubts(block: Block) -> Block:
    """Return the statements with others that set `doubt` wherever the plain order might differ.

    `y[t] = v` is preceded by `doubt |= not abs(v) < inf`. A fault sets `doubt`, and is reported
    only in the plain order, so that the first one along time is the one that the user sees.
    """
    statements: list[Statement] = []
    for k, assign in enumerate(program.assignments(block)):
        target = assign.target
        if target.kind == "fault":
            statements += _note_doubt(assign, k, TRUE)
            assign = replace(assign, predicate=assign.predicate & expr.index(_CHUNKS).equals(1))
        elif target.kind == "output" and target.dtype.is_floating_point():
            is_finite = expr.apply("abs", expr.widen(assign.value)) < float("inf")
            statements += _note_doubt(assign, k, ~is_finite)
        statements.append(assign)
    return tuple(statements)


def _note_doubt(assign: Assign, number: int, test: Expr) -> Block:
    """Return statements that set `doubt` if `test` holds for any element that `assign` stores."""
    seen = replace(_DOUBT, name=f"doubt_{assign.target.name}_{number}")
    reduce_op = "max" if assign.axes else ""
    return (
        Assign((), seen, (), assign.predicate & test, TRUE, reduce_op, assign.axes),
        Assign((), _DOUBT, (), _DOUBT[()] | seen[()]),
    )


def _summarising(row: Program, body: Block, slopes: dict[Buffer, Buffer]) -> Program:
    """Return the program for part 1, whose `body` updates only the states and their slopes."""
    local = tuple(x for x in program.assignments(row.before) if x.target.kind == "local")
    before = prune(local, [*slopes, *program.reads(body)])
    for slope in slopes.values():
        axes, at = program.space(slope.shape)
        before += (Assign(axes, slope, at, expr.const(1, slope.dtype)),)
    return replace(row, before=before, loop=replace(row.loop, body=body), after=())


def _doubting(row: Program) -> Program:
    """Return the program for part 3, which is the row's own with `doubt` added."""
    return replace(
        row,
        before=(Assign((), _DOUBT, (), FALSE), *row.before),
        after=_with_doubts(row.after),
        loop=replace(row.loop, body=_with_doubts(row.loop.body)),
    )


def _pairs(state: Buffer) -> str:
    """Return the C++ for the array of a state's pairs."""
    return f"(Pair<{TYPES[state.dtype]}>*){state.name}_pairs"


class _UntiledSchedule(ThreadSchedule):
    """Time tiles need all lanes of a warp to be at the same step, which chunks are not."""

    takes_tiles = False


class ScanSchedule(Schedule):
    """Runs chunks of steps side by side, each as the warp or the thread schedule would."""

    geometry: ScanGeometry
    threads = ThreadSchedule.threads

    def __init__(self, schedule_input: ScheduleInput) -> None:
        super().__init__(schedule_input)
        if not schedule_input.parallel_scan:
            raise NotFusable("it is turned off")
        if sym.le(schedule_input.program.loop.counter.extent, _MAX_SHORT_LOOP):
            raise NotFusable("the loop is short")
        try:
            plain: ThreadSchedule = WarpSchedule(schedule_input)
        except NotFusable:
            plain = _UntiledSchedule(schedule_input)
        self._plain, self.scope, row = plain, plain.scope, plain.row
        body, self._slopes = with_slopes(row)
        if sum(typical(state.size) for state in self._slopes) > _MAX_STATE:
            raise NotFusable(f"a thread would have over {_MAX_STATE} values of state")
        if any(not isinstance(statement, Assign) for statement in row.before + row.after):
            raise NotFusable("it has branches or loops outside its own")
        self._summary = plain.with_row(_summarising(row, body, self._slopes))
        self._final = plain.with_row(_doubting(row))
        self.geometry = ScanGeometry(
            plain.row_count,
            plain.lanes,
            self.threads,
            schedule_input.multiprocessors,
            checks=plain.geometry.checks,
        )

    def cycles(self, values: Values) -> float:
        """Return the cycles of a step in a long run, so that no length calls for another kernel."""
        threads_per_chunk = max(self.geometry.threads_per_chunk(values), 1)
        chunks = self.card.multiprocessors * SCAN_THREADS // threads_per_chunk
        if chunks < _MIN_CHUNKS:
            raise NotFusable("its rows alone fill the GPU")
        threads = chunks * threads_per_chunk
        return sum(x.cycles_of(threads, values) for x in (self._summary, self._final)) / chunks

    def functions(self) -> list[str]:
        return [*self._plain.functions(), cxx.header("scan.cuh", str(__package__))]

    def write(self) -> tuple[Code, list[Parameter]]:
        # The C++ has `chunks` chunks, each of `span` steps and `across` threads.
        code, plain = new_code(self._plain.row), self._plain
        code.define("rows", plain.row_count)
        code.define("unit", f"{self.threads}LL * blockIdx.x + thread")
        code.define("chunk", "unit / across")
        code.define("row", f"least(unit % across / {plain.lanes}, rows - 1)")
        code.unravel(plain.rows, "row")
        with code.only_if("chunks > 1"):
            self._summarise_and_combine(code)
        self._run_until_sure(code)

        parameters = [*numbers(["chunks", "span", "across"]), STATUS_PARAMETER]
        parameters.append(Parameter("doubts", Role.WORK, _FLAG_BYTES))
        for state in self._slopes:
            nbytes = 2 * state.nbytes * _CHUNKS * _THREADS_PER_CHUNK
            parameters.append(Parameter(f"{state.name}_pairs", Role.WORK, nbytes))
        return code, parameters

    def _summarise_and_combine(self, code: Code) -> None:
        """Write parts 1 and 2."""
        with code.only_if("chunk < chunks"):
            self._run_chunk(code, self._summary, start="{state} = 0")
            self._for_each_state(code, "{pair} = {{{slope}, {state}}}")
        with code.only_if("unit == 0"):
            code.line("*(int*)doubts = 0;")
        code.line("grid_barrier(status);")
        for state in self._slopes:
            code.line(f"combine({_pairs(state)}, across * {state.size}, chunks, (int*)doubts);")
        code.line("grid_barrier(status);")

    def _run_until_sure(self, code: Code) -> None:
        """Write part 3, in a loop that repeats it with a single chunk if any thread has a doubt."""
        is_last_chunk = expr.index(sym.symbol("chunk") + 1).equals(expr.index(_CHUNKS))
        code.line("i64 parts = chunks, length = span;")
        with code.braces("for (;;)"):
            with code.only_if("chunk < parts"):
                code.define("chunks", "parts")
                code.define("span", "length")
                self._run_chunk(code, self._final, start="{state} = {pair}.b")
                IfAction(If(is_last_chunk, (), ()), self._final.after, (), ()).emit(code)
                code.line("if (doubt && chunks > 1) *(int*)doubts = 1;")
            code.line("if (parts == 1) break;")
            code.line("grid_barrier(status);")
            code.line("if (!*(volatile int*)doubts) break;")
            code.line("parts = 1, length = last - first;")

    def _run_chunk(self, code: Code, schedule: ThreadSchedule, start: str) -> None:
        """Write the steps of one chunk. In all but chunk 0, the template `start` sets the state."""
        schedule.declare(code)
        code.define("from", "first + chunk * span")
        code.define("until", "least(from + span, last)")
        steps = StepLoop(code, schedule.row.loop, schedule.body, "from", "until")
        steps.begin()
        emit_all(code, schedule.before)
        schedule.load_row_weights(code)
        with code.only_if("chunk > 0"):
            self._for_each_state(code, start)
        schedule.write_steps(steps)

    def _for_each_state(self, code: Code, template: str) -> None:
        """Write a statement for each value of state, from a template.

        In the template, `{state}` is that value, `{slope}` is its slope, and `{pair}` is this
        chunk's pair for it. The pairs of one value lie side by side, in the order of their chunks.
        """
        for state, slope in self._slopes.items():
            axes, at = program.space(state.shape)
            line = f"({code.offset(state[at])}) * across + unit % across"
            pair = f"({_pairs(state)})[({line}) * chunks + chunk]"
            with code.unrolled(axes):
                elements = {"state": code.text(state[at]), "slope": code.text(slope[at])}
                code.line(template.format(pair=pair, **elements) + ";")

    def describe(self) -> Iterator[str]:
        yield "in parallel along time, if the run is long; in each chunk of steps:"
        yield from self._plain.describe()
