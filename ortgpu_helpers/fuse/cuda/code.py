"""The code inside a kernel's loops: phases, barriers, branches and inner loops."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ... import symbolic as sym
from .. import cxx
from ..cxx import TYPES, bare, integer
from ..cxx.writer import Writer
from ..ir import expr, program
from ..ir.expr import TRUE, Expr
from ..ir.program import Assign, Axes, Loop
from ..passes.work import metered
from .phases import Barrier, Branch, Phase, Repeat, Steps
from .schedule import MOST_PASSES, Schedule
from .staging import SHORT_LOOP


class Code(Writer):
    """Lines of C++ for one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.team = schedule, schedule.team
        super().__init__()
        self.faults = list(schedule.row.faults)
        inner = program.walk(schedule.row.loop.body)
        self.has_fuel = any(isinstance(found, Loop) and metered(found) for found in inner)
        self._unrolled: set[sym.Symbol] = set()

    def text(self, x: Expr) -> str:
        return cxx.expression(x, self._load)

    def _offset(self, load: Expr) -> tuple[str, bool]:
        """Its position in the buffer, and whether unrolling makes that a constant."""
        assert load.buffer is not None
        x = expr.flatten(load.args, load.buffer.shape)
        text = bare(self.text(x) if x.symbolic is None else integer(x.symbolic))
        return text, x.symbolic is not None and x.symbols <= self._unrolled

    def _load(self, load: Expr) -> str:
        assert load.buffer is not None
        name, place = load.buffer.name, self.schedule.places.get(load.buffer)
        if place == "value" or (place == "registers" and not load.buffer.shape):
            return name
        offset, constant = self._offset(load)
        if place == "registers" and not constant:
            return f"pick({name}, {offset})"
        return f"{name}({offset})" if load.buffer.kind == "table" else f"{name}[{offset}]"

    def store(self, assign: Assign, value: str) -> None:
        target, place = assign.target, self.schedule.places.get(assign.target)
        conditions = [self.text(assign.predicate)]
        if target.kind == "fault":
            # Once the fuel is spent, values mean nothing.
            conditions += ["left >= 0"] * self.has_fuel
            action = f"fail(status, {self.faults.index(target) + 1}, {bare(value)})"
        elif place == "value":
            action = f"const {TYPES[target.dtype]} {target.name} = {bare(value)}"
        elif place == "registers" and not (offset := self._offset(target[assign.at]))[1]:
            action = f"put({target.name}, {offset[0]}, {bare(value)})"
        else:
            action = f"{self._load(target[assign.at])} = {bare(value)}"
            if place != "registers" and not assign.axes:
                conditions.append(self.leader)
        with self.provided(*conditions):
            self.line(f"{action};")

    @property
    def leader(self) -> str:
        """True in one thread of the team."""
        return {"thread": "true", "block": "thread == 0", "grid": "worker == 0"}[self.team.scope]

    def unravel(self, axes: Axes, flat: str) -> None:
        """Declares the axes' variables, given the row-major position."""
        for k, axis in enumerate(axes):
            stride = sym.product(program.extents(axes[k + 1 :]))
            text = flat if stride == 1 else f"{flat} / {integer(stride)}"
            text += f" % {integer(axis.extent)}" if k else ""
            self.line(f"const i64 {axis.symbol} = {text};")

    @contextmanager
    def serial(self, axes: Axes, whole: bool) -> Iterator[None]:
        """One thread's loops over `axes`, unrolled if `whole` or short."""
        outer = set(self._unrolled)
        whole = whole or sym.le(sym.product(program.extents(axes)), 16)
        with ExitStack() as stack:
            for axis in axes:
                name, times = axis.symbol, 0 if whole else 8 if axis is axes[-1] else 1
                head = f"for (i64 {name} = 0; {name} < {integer(axis.extent)}; ++{name})"
                stack.enter_context(self.braces(head, times))
                self._unrolled |= {name} if whole else set()
            yield
        self._unrolled = outer

    def _share(self, axes: Axes) -> tuple[str, str, str, str, str]:
        """A position's type and range, this thread's number, and how many threads there are."""
        count = sym.product(program.extents(axes))
        if self.team.banded(axes):
            each = sym.product(program.extents(axes[1:]))
            low, high = (integer(sym.symbol(end) * each) for end in ("band_start", "band_end"))
            return "i64", low, high, "thread", str(self.team.threads)
        if self.team.scope == "grid":
            return "i64", "0", integer(count), "worker", "workers"
        kind = "u32" if sym.le(count, 2**30) else "i64"
        return kind, "0", integer(count), "thread", str(self.team.threads)

    @contextmanager
    def sweep(self, axes: Axes) -> Iterator[str]:
        """Each thread's elements of an index space. Gives their number among the thread's own."""
        shape = program.extents(axes)
        if self.team.scope == "thread" or not axes:
            with self.serial(axes, whole=True):
                yield bare(integer(expr.flatten(program.indices(axes), shape).symbolic or 0))
            return
        kind, low, high, thread, stride = self._share(axes)
        passes = sym.ceildiv(sym.product(shape), self.team.threads)
        flat, slot = "e", ""
        if self.team.scope == "grid" or not sym.le(passes, MOST_PASSES):
            start = thread if low == "0" else f"{low} + {thread}"
            head = self.braces(f"for ({kind} e = {start}; e < {high}; e += {stride})")
        elif passes == 1:
            head = self.braces("" if high == stride else f"if (thread < {high})")
            flat, slot = "thread", "0"
        else:
            most = min(sym.bounds(passes)[1], MOST_PASSES)  # A proof can be tighter than bounds.
            loop = f"for (u32 j = 0, e = thread; j < {most}; ++j, e += {stride})"
            head, slot = self.braces(f"{loop} if (e < {high})", 0), "j"
        with head:
            self.unravel(axes, flat)
            yield slot

    def steps(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, Barrier):
                self.line("__syncthreads();" if step == Barrier.BLOCK else "grid_barrier(status);")
            elif isinstance(step, Branch):
                with self.braces(f"if ({bare(self.text(step.statement.condition))})"):
                    self.steps(step.then)
                with self.braces("else"):
                    self.steps(step.otherwise)
            elif isinstance(step, Repeat):
                self._repeat(step)
            elif step.together:
                self._reduce_together(step)
            elif step.lanes > 1:
                self._reduce_in_lanes(step)
            else:
                with self.sweep(step.axes) as slot:
                    for assign in step.assigns:
                        self._assign(assign, slot)

    def _repeat(self, step: Repeat) -> None:
        loop, name = step.statement, step.statement.counter.symbol
        count = self.text(loop.count)
        conditions = [f"{name} < {name}_count"] + [self.text(loop.go)] * (loop.go != TRUE)
        conditions += ["--left >= 0"] * metered(loop)
        head = f"for (i64 {name} = 0, {name}_count = {count}; {' && '.join(conditions)}; ++{name})"
        short = loop.count.number is not None and loop.count.number <= SHORT_LOOP
        innermost = not any(isinstance(found, Loop) for found in program.walk(loop.body))
        with self.braces(head, 0 if short and innermost else 1):
            self.steps(step.body)

    def _assign(self, assign: Assign, slot: str) -> None:
        name = assign.target.name
        own = self.team.scope == "thread" or any(
            buffer in self.team.private and buffer.shape for buffer in program.buffers((assign,))
        )
        if any(assign.target is stream.target for stream in self.schedule.streams):
            self.store(assign, f"{name}_now[u][{slot}]")
        elif any(assign.target is tile.target for tile in self.schedule.tiles):
            cell = f"{name}_tile[thread * {self.schedule.pitch(assign)} + u]"
            if assign.target.kind == "local":
                self.store(assign, cell)
            else:
                self.line(f"{cell} = {bare(self.text(assign.value))};")
        elif assign.reduce_op:
            total = self._start(assign)
            with self.serial(assign.reduce_axes, own):
                self._accumulate(assign, total)
            self.store(assign, total)
        else:
            with self.serial(assign.reduce_axes, own):
                self.store(assign, self.text(assign.value))

    def _start(self, assign: Assign) -> str:
        total, dtype = f"{assign.target.name}_total", assign.value.dtype
        self.line(f"{TYPES[dtype]} {total} = {self.text(expr.identity(assign.reduce_op, dtype))};")
        return total

    def _accumulate(self, assign: Assign, total: str) -> None:
        value = cxx.operation(assign.reduce_op, assign.value.dtype, total, self.text(assign.value))
        if (assign.reduce_op, assign.value.op) == (
            "add",
            "mul",
        ) and not assign.value.dtype.is_integer():
            a, b = map(self.text, assign.value.args)
            value = f"fma({a}, {b}, {total})"
        self.line(f"{total} = {bare(value)};")

    @staticmethod
    def _folder(assign: Assign) -> str:
        kind = TYPES[assign.value.dtype]
        folded = bare(cxx.operation(assign.reduce_op, assign.value.dtype, "a", "b"))
        return f"[]({kind} a, {kind} b) {{ return {folded}; }}"

    def _reduce_together(self, phase: Phase) -> None:
        (assign,) = phase.assigns
        total, fold, threads = self._start(assign), self._folder(assign), self.team.threads
        with self.sweep(phase.axes):
            self._accumulate(assign, total)
        if self.team.scope == "block":
            self.store(assign, f"across_block<{threads}>({total}, {fold}, turn)")
        else:
            nothing = self.text(expr.identity(assign.reduce_op, assign.value.dtype))
            arguments = f"{total}, {nothing}, {fold}, turn, grid_turn, slots, status"
            self.store(assign, f"across_grid<{threads}>({arguments})")

    def _reduce_in_lanes(self, phase: Phase) -> None:
        """A warp's lanes stay together, for the shuffles. Spare ones repeat an element."""
        (assign, *rest), lanes = phase.assigns, phase.lanes
        kind, low, high, thread, stride = self._share(phase.axes)
        start = f"{low} + {thread} / 32 * {32 // lanes}"
        with self.braces(f"for ({kind} base = {start}; base < {high}; base += {stride} / {lanes})"):
            self.line(f"const {kind} wanted = base + thread % 32 / {lanes};")
            self.line(f"const {kind} e = least(wanted, {kind}({high} - 1));")
            self.unravel(phase.axes, "e")
            total, length = self._start(assign), sym.product(program.extents(assign.reduce_axes))
            kind = "u32" if sym.le(length, 2**30) else "i64"
            with self.braces(
                f"for ({kind} k = thread % {lanes}; k < {integer(length)}; k += {lanes})", 4
            ):
                self.unravel(assign.reduce_axes, "k")
                self._accumulate(assign, total)
            self.line(f"{total} = across_lanes<{lanes}>({total}, {self._folder(assign)});")
            with self.provided(f"thread % {lanes} == 0", "wanted == e"):
                self.store(assign, total)
                for later in rest:
                    self._assign(later, "")
