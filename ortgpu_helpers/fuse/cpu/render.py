"""Writes a schedule as the C++ source of a kernel.

The source has the headers, a function for each distinct stage, and then:

    static void run(words, host, task)      does every `tasks`-th tile, as `schedule.py` shows
    extern "C" void fused_loop(given, host) calls `run` once for each task, on ORT's threads

`words` holds the kernel's parameters, each of which is an address or an integer.
"""

from collections.abc import Sequence
from itertools import takewhile

from ... import symbolic as sym
from .. import cxx, kernel
from ..cxx import TYPES, integer, strip_parens
from ..cxx.prelude import prelude
from ..cxx.steps import HAS_FUEL, StepControl, inner_loop_head
from ..cxx.writer import Writer
from ..ir import program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Axis, If, Program
from ..ir.shapes import Values, typical, value
from ..kernel import ENTRY, KernelSource, Parameter, Role
from .functions import StageFunction, element_text
from .geometry import CpuGeometry
from .nests import transposed_axes
from .products import MatmulCall
from .schedule import TileSchedule
from .scratch import SLOT_ALIGNMENT
from .stages import ControlFlow, Leaf, LoopNest, Stage, leaves
from .tiles import BLOCK_CAPACITY, BLOCK_START, BLOCK_STEPS

OPTIONS = (
    "-O2",
    "-ffp-contract=off",
    # These two are not fast-math. They only say that nothing reads errno or the exception flags.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    # Our loops have their vectors already, and GCC 12's own get a sum of reversed pairs wrong.
    "-fno-tree-vectorize",
    "-ftree-slp-vectorize",
)

SCOPE = "cpu"

# Stages in one C++ function. A compiler's time grows as the square of a function's length, so a
# longer step is cut up, and calls its stages where a shorter one inlines them.
_MAX_INLINED_STAGES = 40
# A loop nest gets no code for threads unless it takes over so many cycles when all of its unknown
# sizes are large. That is the least work that `Threads::share` in host.h divides.
_MIN_PARALLEL_CYCLES, _LARGE_SIZE = 20_000, 1024

_PACKING_ROLES = (Role.INPUT, Role.PACKED, Role.NUMBER)  # No outputs or scratch exist at that time.
_POINTER_TYPES = {Role.WORK: "char*", Role.STATUS: "Status*"}


def render(loop_program: Program, schedule: TileSchedule, threads: int) -> list[KernelSource]:
    """Return the kernel that packs the weights, if there are any, and the one that runs the steps.

    Both have the same text, so it is compiled once. The parameter `packs` tells them apart.
    """
    writer = _KernelWriter(schedule, loop_program)
    text, flags = writer.source(), (*OPTIONS, *schedule.processor.flags)
    kernels = []
    if schedule.packing:
        parameters = tuple(
            p if p.role in _PACKING_ROLES else Parameter(p.name, Role.NUMBER)
            for p in writer.parameters
        )
        geometry = CpuGeometry(schedule.sizer, threads, packs=True)
        kernels.append(KernelSource(text, flags, parameters, SCOPE, geometry, once=True))
    geometry = CpuGeometry(schedule.sizer, threads, packs=False)
    kernels.append(KernelSource(text, flags, tuple(writer.parameters), SCOPE, geometry))
    return kernels


def _header(name: str) -> str:
    return cxx.header(name, str(__package__))


class _KernelWriter(Writer):
    """Writes the function `run`, and collects the functions of the stages that it calls."""

    def __init__(self, schedule: TileSchedule, loop_program: Program) -> None:
        super().__init__()
        self._schedule = schedule
        self._scratch = schedule.scratch
        self._statements = (*schedule.packer.statements, *schedule.statements)
        self._buffers = program.buffers(self._statements)
        self._fault_numbers = {flag: k for k, flag in enumerate(loop_program.faults, 1)}
        self._control = StepControl(self, schedule.program.loop, self._expression)
        self._function_names: dict[str, str] = {}  # by the function's text
        self._variables = self._variable_parameters(loop_program)
        self.parameters = self._variables + kernel.buffer_parameters(loop_program, self._buffers)
        self._word_of = {p.buffer: k for k, p in enumerate(self.parameters)}
        self._run_function()

    def _variable_parameters(self, loop_program: Program) -> list[Parameter]:
        """Return the parameters that become variables of `run`: all but the program's buffers."""
        tile_sizes = (str(tiled.capacity) for tiled in self._schedule.dynamic_axes)
        task_bytes = self._scratch.total_bytes()
        parameters = [
            *kernel.number_parameters(loop_program, self._statements),
            *kernel.numbers(["packs", "tasks", "helpers", str(BLOCK_CAPACITY), *tile_sizes]),
            Parameter("pitch", Role.NUMBER, task_bytes),
            Parameter("scratch", Role.WORK, task_bytes * sym.symbol("tasks")),
        ]
        if self._fault_numbers or self._control.is_fuelled or self._control.loop.go != TRUE:
            parameters.append(Parameter("status", Role.STATUS))
        return parameters

    def source(self) -> str:
        """Return the whole translation unit."""
        schedule = self._schedule
        width = f"constexpr int VECTOR_BYTES = {schedule.processor.vector_bytes};"
        platform = "\n".join([width, *map(_header, ("vector.h", "math.h", "host.h"))])
        lines = prelude(self._statements, platform)
        if any(isinstance(leaf, MatmulCall) for leaf in leaves(schedule.stages)):
            lines.append(_header("product.h"))
        lines += [cxx.table(b, "static const", b.name) for b in self._buffers if b.kind == "table"]
        is_short = len(list(leaves(schedule.body))) <= _MAX_INLINED_STAGES
        inlining = "FUNCTION" if is_short else "OUT_OF_LINE"
        lines += [f"static {inlining} void {n}{text}" for text, n in self._function_names.items()]
        return "\n".join([*lines, *self.lines, *self._entry_point()]) + "\n"

    def _entry_point(self) -> list[str]:
        names = [parameter.name for parameter in self.parameters]
        return [
            f'extern "C" void {ENTRY}(const u64* const* given, const Host* host) {{',
            f"  u64 words[{len(names)}];",
            f"  for (int k = 0; k < {len(names)}; ++k) words[k] = *given[k];",
            f"  const i64 tasks = words[{names.index('tasks')}];",
            "  Threads{host}.run(tasks, [&](i64 task) { run(words, host, task); });",
            "}",
        ]

    def _argument(self, buffer: Buffer) -> str:
        """Return the C++ by which a buffer is passed to a stage: a pointer, or a fault's number."""
        element_type = TYPES[buffer.dtype]
        if buffer.kind == "fault":
            return f"status, {self._fault_numbers[buffer]}"
        if buffer.kind == "table":
            return f"({element_type}*){buffer.name}"
        if buffer.kind != "local":
            return f"({element_type}*)words[{self._word_of[buffer]}]"
        return f"({element_type}*){self._slot(buffer)}" if buffer.shape else f"&{buffer.name}"

    def _slot(self, buffer: Buffer) -> str:
        return f"slot[{self._scratch.slot_of[buffer]}]"

    def _element(self, load: Expr) -> str:
        assert load.buffer is not None
        return element_text(load, f"({self._argument(load.buffer)})", self._element)

    def _expression(self, x: Expr) -> str:
        return cxx.expression(x, self._element)

    def _run_function(self) -> None:
        head = "static void run(const u64* __restrict words, const Host* host, i64 task)"
        with self.braces(head):
            for k, parameter in enumerate(self._variables):
                c_type = _POINTER_TYPES.get(parameter.role, "i64")
                self.line(f"{c_type} const {parameter.name} = ({c_type})words[{k}];")
            self.line("Threads threads{host, helpers};")
            with self.only_if("packs"):
                self._stages(self._schedule.packing)
                self.line("return;")
            self._declare_scratch()
            self._loop_over_tiles()

    def _declare_scratch(self) -> None:
        """Write a pointer to each slot of this task's scratch, and a variable for each scalar."""
        slot_bytes, unit = self._scratch.slot_bytes, SLOT_ALIGNMENT
        # There is one spare pointer, because C++ has no empty arrays.
        self.line(f"char *slot[{len(slot_bytes) + 1}], *next = scratch + task * pitch;")
        for k, nbytes in enumerate(slot_bytes):
            padded = f"({integer(nbytes)} + {unit - 1}) / {unit} * {unit}"
            self.line(f"slot[{k}] = next, next += {padded};")
        for buffer in self._scratch.slot_of:
            if not buffer.shape:
                self.line(f"{TYPES[buffer.dtype]} {buffer.name}{{}};")

    def _loop_over_tiles(self) -> None:
        """Write the loop over this task's tiles, which are numbered in row-major order."""
        axes = self._schedule.dynamic_axes
        counts = [sym.ceildiv(tiled.axis.extent, tiled.capacity) for tiled in axes]
        total = integer(sym.product(counts))
        with self.braces(f"for (i64 tile = task; tile < {total}; tile += tasks)"):
            for k, tiled in enumerate(axes):
                position = f"tile / {integer(sym.product(counts[k + 1 :]))} % {integer(counts[k])}"
                remaining = f"{integer(tiled.axis.extent)} - {tiled.start}"
                self.line(f"const i64 {tiled.start} = {position} * {tiled.capacity};")
                self.line(f"const i64 {tiled.count} = least<i64>({tiled.capacity}, {remaining});")
            self._tile()

    def _tile(self) -> None:
        """Write all that one tile of rows does."""
        schedule, control = self._schedule, self._control
        self.line("i64 t = first, left = fuel;")
        control.declare_growing_sizes()
        self._stages(schedule.before)
        with self.braces(f"while ({control.condition('t < last')})"):
            self._block_of_steps()
        if control.is_fuelled:
            self.line("if (left < 0) status->starved = 1;")
        if updates := control.status_updates():
            self.line(f"if (tile == 0) {', '.join(updates)};")
        self._stages(schedule.after)

    def _block_of_steps(self) -> None:
        """Write one block. If nothing is hoisted, a block has all the steps of the launch."""
        schedule, control = self._schedule, self._control
        steps = f"least({BLOCK_CAPACITY}, last - t)" if schedule.hoisted else "last - t"
        self.line(f"const i64 {BLOCK_START} = t, {BLOCK_STEPS} = {steps};")
        self._stages(schedule.block_prologue)
        with self.braces(f"while ({control.condition(f't < {BLOCK_START} + {BLOCK_STEPS}')})"):
            if schedule.products:
                self.line("threads.backwards = t & 1;")
            self._stages(schedule.body)
            control.advance()
        self._stages(schedule.block_epilogue)

    def _stages(self, stages: Sequence[Stage]) -> None:
        if len(stages) <= _MAX_INLINED_STAGES:
            for stage in stages:
                self._stage(stage)
            return
        for start in range(0, len(stages), _MAX_INLINED_STAGES):
            with self.braces("[&]() OUT_OF_LINE"):
                self._stages(stages[start : start + _MAX_INLINED_STAGES])
            self.lines[-1] += "();"  # The lambda is called at once.

    def _stage(self, stage: Stage) -> None:
        if pair := self._scratch.swappable_copy(stage):
            target, source = map(self._slot, pair)
            self.line(f"next = {target}, {target} = {source}, {source} = next;")
        elif not isinstance(stage, ControlFlow):
            self._call(stage)
        elif isinstance(stage.statement, If):
            with self.braces(f"if ({strip_parens(self._expression(stage.statement.condition))})"):
                self._stages(stage.parts[0])
            with self.braces("else"):
                self._stages(stage.parts[1])
        else:
            with self.braces(inner_loop_head(stage.statement, self._expression, "must_stop(stop)")):
                self._stages(stage.parts[0])

    def _call(self, stage: Leaf) -> None:
        """Write the call of a stage's function, and keep that function's text."""
        schedule = self._schedule
        parallel_axis = None
        if isinstance(stage, LoopNest) and not schedule.tiled_axes:  # Else threads share the tiles.
            parallel_axis = _parallel_axis(stage, schedule.tuning_sizes)
        function = StageFunction(
            stage,
            schedule.processor.vector_bytes,
            parallel_axis,
            schedule.weights_exceed_l2,
            schedule.tile_starts,
            schedule.program.loop.counter.symbol,
        )
        name = self._function_name(function.text)
        if isinstance(stage, LoopNest) and parallel_axis:
            name = self._function_name(function.threaded_wrapper(stage, name))
        arguments = ["threads", *map(self._argument, function.buffers), *function.symbols]
        call = f"{name}({', '.join(arguments)});"
        if self._control.is_fuelled and any(b.kind == "fault" for b in function.buffers):
            # Once the fuel is spent, values mean nothing, and must not be reported as faults.
            call = f"if ({HAS_FUEL}) {call}"
        self.line(call)

    def _function_name(self, text: str) -> str:
        """Return the name of the function with this text, which is added if it is new."""
        return self._function_names.setdefault(text, f"stage{len(self._function_names)}")


def _parallel_axis(nest: LoopNest, tuning_sizes: Values) -> Axis | None:
    """Return the axis of a nest that threads should share, or None if it stays on one thread.

    Each value of that axis, and of the axes outside it, must write elements of its own. Of such
    axes, it is the first that is usually longer than 1.
    """
    if transposed_axes(nest.assigns[0]):
        return None
    if typical(nest.cycles, _LARGE_SIZE) <= _MIN_PARALLEL_CYCLES:
        return None
    independent = list(
        takewhile(lambda axis: all(axis.index in a.at for a in nest.assigns), nest.axes)
    )
    for axis in independent:
        if value(axis.extent, tuning_sizes) > 1:
            return axis
    return independent[0] if independent else None
