"""From a schedule to the source of a kernel: its parameters, its tiles, and the loop over steps."""

from collections.abc import Sequence
from itertools import takewhile

from ... import symbolic as sym
from .. import cxx, kernel
from ..cxx import TYPES, integer, strip_parens
from ..cxx.prelude import prelude
from ..cxx.steps import StepControl, inner_loop_head
from ..cxx.writer import Writer
from ..ir import program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Axis, If, Program
from ..ir.shapes import Values, typical, value
from ..kernel import ENTRY, KernelSource, Parameter, Role
from . import nests
from .functions import Function, load_text
from .geometry import CpuGeometry
from .products import MatmulCall
from .schedule import TileSchedule
from .stages import ControlFlow, LoopNest, Stage, leaves
from .tiles import BLOCK_CAPACITY, BLOCK_START, BLOCK_STEPS

# No fast-math: these only say that nothing reads errno or the exception flags.
OPTIONS = (
    *("-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    # Our loops have their vectors already, and GCC 12's own get a sum of reversed pairs wrong.
    *("-fno-tree-vectorize", "-ftree-slp-vectorize"),
)

SCOPE = "cpu"

_MAX_INLINED = 40  # stages. A longer step calls its functions, so that layers share their code.
_SHARED_CYCLES = 20_000  # A loop nest that can never take so long stays on one thread.


def render(loop_program: Program, schedule: TileSchedule, threads: int) -> list[KernelSource]:
    """The launch that packs weights, if any, and the one that runs the steps. One text has both."""
    writer = _Steps(schedule, loop_program)
    writer.everything()
    text, flags = writer.source(), (*OPTIONS, *schedule.processor.flags)

    def launch(packs: bool) -> KernelSource:
        geometry = CpuGeometry(schedule.sizer, threads, packs)
        # Packing has no outputs and no scratch yet.
        needed = (Role.INPUT, Role.PACKED, Role.NUMBER)
        parameters = (
            p if not packs or p.role in needed else Parameter(p.name, Role.NUMBER)
            for p in writer.parameters
        )
        return KernelSource(text, flags, tuple(parameters), SCOPE, geometry, once=packs)

    return [*[launch(packs=True)] * bool(schedule.packing), launch(packs=False)]


class _Steps(Writer):
    def __init__(self, schedule: TileSchedule, loop_program: Program) -> None:
        super().__init__()
        self._schedule, self._loop = schedule, schedule.program.loop
        packing = schedule.packer.statements
        self._block = (*packing, *schedule.statements)
        self._used = program.buffers(self._block)
        self._faults = {flag: k for k, flag in enumerate(loop_program.faults, 1)}
        self._control = StepControl(self, self._loop, self._text)
        self._metered = self._control.is_fuelled
        self._functions: dict[str, str] = {}
        names = [
            "packs",
            "tasks",
            "helpers",
            str(BLOCK_CAPACITY),
            *(str(c.capacity) for c in schedule.dynamic_axes),
        ]
        self.parameters = [
            *kernel.number_parameters(loop_program, self._block),
            *kernel.numbers(names),
            Parameter("pitch", Role.NUMBER, schedule.scratch.total_bytes()),
            Parameter("scratch", Role.WORK, schedule.scratch.total_bytes() * sym.symbol("tasks")),
        ]
        if self._faults or self._metered or self._loop.go != TRUE:
            self.parameters.append(Parameter("status", Role.STATUS))
        self._named = len(self.parameters)
        self.parameters += kernel.buffer_parameters(loop_program, self._used)
        self._numbers = {p.buffer: k for k, p in enumerate(self.parameters)}

    def source(self) -> str:
        processor = self._schedule.processor
        headers = [cxx.header(name, str(__package__)) for name in ("vector.h", "math.h", "host.h")]
        headers.insert(0, f"constexpr int VECTOR_BYTES = {processor.vector_bytes};")
        products = any(isinstance(s, MatmulCall) for s in leaves(self._schedule.stages))
        inlined = sum(1 for _ in leaves(self._schedule.body)) <= _MAX_INLINED
        kind = "static FUNCTION" if inlined else "static OUT_OF_LINE"
        count = len(self.parameters)
        lines = [
            *prelude(self._block, "\n".join(headers)),
            *[cxx.header("product.h", str(__package__))] * products,
            *(cxx.table(b, "static const", b.name) for b in self._used if b.kind == "table"),
            *(f"{kind} void {name}{text}" for text, name in self._functions.items()),
            *self.lines,
            f'extern "C" void {ENTRY}(const u64* const* given, const Host* host) {{',
            f"  u64 words[{count}];",
            f"  for (int k = 0; k < {count}; ++k) words[k] = *given[k];",
            f"  const i64 tasks = words[{[p.name for p in self.parameters].index('tasks')}];",
            "  Threads{host}.run(tasks, [&](i64 task) { run(words, host, task); });",
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _pointer(self, buffer: Buffer) -> str:
        kind, slots = TYPES[buffer.dtype], self._schedule.scratch.slot_of
        if buffer.kind == "fault":
            return f"status, {self._faults[buffer]}"
        if buffer.kind == "table":
            return f"({kind}*){buffer.name}"
        if buffer.kind != "local":
            return f"({kind}*)words[{self._numbers[buffer]}]"
        return f"({kind}*)slot[{slots[buffer]}]" if buffer.shape else f"&{buffer.name}"

    def _load(self, x: Expr) -> str:
        assert x.buffer is not None
        return load_text(x, f"({self._pointer(x.buffer)})", self._load)

    def _text(self, x: Expr) -> str:
        return cxx.expression(x, self._load)

    def everything(self) -> None:
        schedule = self._schedule
        slots, sizes = schedule.scratch.slot_of, schedule.scratch.slot_bytes
        with self.braces(
            "static void run(const u64* __restrict words, const Host* host, i64 task)"
        ):
            for k, (name, role, *_) in enumerate(self.parameters[: self._named]):
                kind = {Role.WORK: "char*", Role.STATUS: "Status*"}.get(role, "i64")
                self.line(f"{kind} const {name} = ({kind})words[{k}];")
            self.line("Threads threads{host, helpers};")
            with self.only_if("packs"):
                self._stages(schedule.packing)
                self.line("return;")
            self.line(f"char *slot[{len(sizes) + 1}], *next = scratch + task * pitch;")
            for k, nbytes in enumerate(sizes):
                self.line(f"slot[{k}] = next, next += ({integer(nbytes)} + 63) / 64 * 64;")
            for buffer in slots:
                if not buffer.shape:
                    self.line(f"{TYPES[buffer.dtype]} {buffer.name}{{}};")
            counts = [
                sym.ceildiv(tiled.axis.extent, tiled.capacity) for tiled in schedule.dynamic_axes
            ]
            head = f"for (i64 tile = task; tile < {integer(sym.product(counts))}; tile += tasks)"
            with self.braces(head):
                for k, tiled in enumerate(schedule.dynamic_axes):
                    number = (
                        f"tile / {integer(sym.product(counts[k + 1 :]))} % {integer(counts[k])}"
                    )
                    self.line(f"const i64 {tiled.start} = {number} * {tiled.capacity};")
                    left = f"{integer(tiled.axis.extent)} - {tiled.start}"
                    self.line(f"const i64 {tiled.count} = least<i64>({tiled.capacity}, {left});")
                self._tile()

    def _tile(self) -> None:
        """Write all that one tile of rows does. Hoisted code surrounds each block of steps."""
        schedule, control = self._schedule, self._control
        self.line("i64 t = first, left = fuel;")
        control.declare_growing_sizes()
        self._stages(schedule.before)
        with self.braces(f"while ({control.condition('t < last')})"):
            steps = f"least({BLOCK_CAPACITY}, last - t)" if schedule.hoisted else "last - t"
            self.line(f"const i64 {BLOCK_START} = t, {BLOCK_STEPS} = {steps};")
            self._stages(schedule.block_prologue)
            with self.braces(f"while ({control.condition(f't < {BLOCK_START} + {BLOCK_STEPS}')})"):
                if schedule.products:
                    self.line("threads.backwards = t & 1;")
                self._stages(schedule.body)
                control.advance()
            self._stages(schedule.block_epilogue)
        if control.is_fuelled:
            self.line("if (left < 0) status->starved = 1;")
        if updates := control.status_updates():
            self.line(f"if (tile == 0) {', '.join(updates)};")
        self._stages(schedule.after)

    def _stages(self, stages: Sequence[Stage]) -> None:
        if len(stages) > _MAX_INLINED:  # A compiler's time grows as the square of a function.
            for at in range(0, len(stages), _MAX_INLINED):
                with self.braces("[&]() OUT_OF_LINE"):
                    self._stages(stages[at : at + _MAX_INLINED])
                self.lines[-1] += "();"
            return
        for stage in stages:
            if pair := self._schedule.scratch.swappable_copy(stage):
                a, b = (f"slot[{self._schedule.scratch.slot_of[buffer]}]" for buffer in pair)
                self.line(f"next = {a}, {a} = {b}, {b} = next;")
            elif not isinstance(stage, ControlFlow):
                self._call(stage)
            elif isinstance(loop := stage.statement, If):
                with self.braces(f"if ({strip_parens(self._text(loop.condition))})"):
                    self._stages(stage.parts[0])
                with self.braces("else"):
                    self._stages(stage.parts[1])
            else:
                with self.braces(inner_loop_head(loop, self._text, "must_stop(stop)")):
                    self._stages(stage.parts[0])

    def _call(self, stage: LoopNest | MatmulCall) -> None:
        schedule, shared = self._schedule, None
        if isinstance(stage, LoopNest) and not schedule.tiled_axes:
            shared = _axis_to_share(stage, schedule.tuning_sizes)
        function = Function(
            stage,
            schedule.processor.vector_bytes,
            shared,
            schedule.weights_exceed_l2,
            schedule.tile_starts,
        )
        name = self._named_function(function.text)
        if isinstance(stage, LoopNest) and shared:
            name = self._named_function(function.threaded_wrapper(stage, name))
        arguments = ", ".join(["threads", *map(self._pointer, function.buffers), *function.symbols])
        # Once the fuel is spent, values mean nothing.
        checks = self._metered and any(b.kind == "fault" for b in function.buffers)
        self.line(f"{'if (left >= 0) ' * checks}{name}({arguments});")

    def _named_function(self, text: str) -> str:
        return self._functions.setdefault(text, f"stage{len(self._functions)}")


def _axis_to_share(nest: LoopNest, usual: Values) -> Axis | None:
    """The first that is usually longer than 1, of those whose values write places of their own."""
    if nests.transposed_axes(nest.assigns[0]) or typical(nest.cycles, 1024) <= _SHARED_CYCLES:
        return None
    apart = [*takewhile(lambda x: all(x.index in a.at for a in nest.assigns), nest.axes)]
    return min(apart, key=lambda axis: value(axis.extent, usual) <= 1, default=None)
