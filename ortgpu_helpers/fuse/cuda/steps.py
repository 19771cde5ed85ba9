"""Writes the loop over a launch's steps, which every schedule has.

Where inputs are loaded ahead, they pass through two queues of `depth` steps each:

    a = <the inputs of steps t to t + depth>
    while (t < last) {
      b = <the inputs of the next depth steps>     // in flight during the steps below
      for (d = 0; d < depth; ++d) <a step that reads a[d]>
      a = b
    }
"""

from collections.abc import Collection

from ..analysis.work import has_metered_loop
from ..cxx.steps import StepControl
from ..ir.expr import TRUE
from ..ir.program import Loop, Program
from .actions import Actions, emit_all
from .code import DO_NOT_UNROLL, Code
from .hoisting import HoistedLoad


def new_code(loop_program: Program, must_stop: str = "") -> Code:
    """Return the empty body of a kernel for a program. Its faults are numbered from 1."""
    faults = {fault: str(k) for k, fault in enumerate(loop_program.faults, 1)}
    code = Code(faults, has_metered_loop(loop_program.loop.body))
    code.must_stop = must_stop
    return code


def is_stateless(row: Program) -> bool:
    """Return whether the steps are independent of each other, so that they can run side by side."""
    return not row.states and not row.after and row.loop.go == TRUE and not row.loop.growing


class StepLoop(StepControl):
    """Writes a loop in which `body` runs for the steps from `first` to `last`, which are C++."""

    def __init__(
        self, code: Code, loop: Loop, body: Actions, first: str = "first", last: str = "last"
    ) -> None:
        super().__init__(code, loop, code.text)
        self.code, self.body, self.first, self.last = code, body, first, last

    def begin(self) -> None:
        """Declare the loop's variables, which the code before the loop may need too."""
        self.code.line(f"i64 t = {self.first};")
        if self.is_fuelled:
            self.code.line("i64 left = fuel;")
        self.declare_growing_sizes()

    def running(self, steps: int = 1) -> str:
        """Return the test that so many more steps may run."""
        return self.condition(f"t + {steps} <= {self.last}")

    def step(self) -> None:
        """Write one step."""
        emit_all(self.code, self.body)
        self.advance()

    def run(self) -> None:
        """Write the plain loop over all steps."""
        with self.code.braces(f"while ({self.running()})", DO_NOT_UNROLL):
            self.step()

    def run_ahead(self, loads: Collection[HoistedLoad], depth: int, unrolled: bool) -> None:
        """Write a loop over all steps that makes these loads `depth` steps ahead.

        With `unrolled`, a faster loop comes first, which runs as long as the end is far off.
        """
        code = self.code
        for load in loads:
            queues = (f"{load.name}_{queue}[{depth}][{load.passes}] = {{}}" for queue in "ab")
            code.line(f"{load.fetch.c_type} {', '.join(queues)};")
        self._fill_queue(loads, "a", depth, ahead=0)
        if unrolled:
            self._run_unrolled(loads, depth)
        with code.braces(f"while ({self.running()})", DO_NOT_UNROLL):
            self._fill_queue(loads, "b", depth, ahead=depth)
            head = f"for (int d = 0; d < {depth} && {self.running()}; ++d)"
            with code.braces(head, DO_NOT_UNROLL):
                # Shifting the queue keeps its index constant, and so keeps it in registers.
                self._step_from(loads, "a[0]")
                code.line(" ".join(f"shift({load.name}_a);" for load in loads))
            code.line(" ".join(f"hand_over({load.name}_a, {load.name}_b);" for load in loads))

    def _run_unrolled(self, loads: Collection[HoistedLoad], depth: int) -> None:
        """Write a loop in which the queues alternate, so that nothing is copied or tested.

        An iteration takes two queues' worth of steps, and loads a third's.
        """
        code = self.code
        with code.braces(f"while ({self.running(3 * depth)})", DO_NOT_UNROLL):
            for current, following in ("a", "b"), ("b", "a"):
                self._fill_queue(loads, following, depth, ahead=depth, may_overrun=False)
                with code.counting("d", depth), code.only_if(*self.continue_conditions()):
                    self._step_from(loads, f"{current}[d]")

    def _fill_queue(
        self,
        loads: Collection[HoistedLoad],
        queue: str,
        depth: int,
        ahead: int,
        may_overrun: bool = True,
    ) -> None:
        """Load the inputs of `depth` steps, of which the first lies `ahead` steps from now."""
        code = self.code
        with code.counting("d", depth):
            code.define("later", f"t + {ahead} + d")
            with code.braces(f"if (later < {self.last})" if may_overrun else ""):
                code.define("t", "later")
                for load in loads:
                    with load.each_pass(code) as number:
                        load.fetch.read(code, f"{load.name}_{queue}[d][{number}]")

    def _step_from(self, loads: Collection[HoistedLoad], entry: str) -> None:
        """Write a step that takes its inputs from an `entry` of the queues, such as "a[0]"."""
        for load in loads:
            self.code.line(f"const auto& {load.name} = {load.name}_{entry};")
        self.step()

    def end(self, *is_reporter: str) -> None:
        """Tell the host if the fuel ran out, and where the loop stopped.

        The tests in `is_reporter` pick the threads that report the second.
        """
        if self.is_fuelled:
            with self.code.only_if("left < 0"):
                self.code.line("status->starved = 1;")
        if updates := self.status_updates():
            with self.code.only_if(*is_reporter):
                for update in updates:
                    self.code.line(f"{update};")
