"""The loop over a launch's steps, which every schedule has."""

from ..analysis.work import has_metered_loop
from ..cxx.steps import StepControl
from ..ir.expr import TRUE
from ..ir.program import Loop, Program
from . import barriers
from .barriers import Actions
from .code import Code
from .hoisting import LoadHoister


def new_code(row: Program, must_stop: str = "") -> Code:
    code = Code(
        {fault: str(k + 1) for k, fault in enumerate(row.faults)}, has_metered_loop(row.loop.body)
    )
    code.must_stop = must_stop
    return code


def is_stateless(row: Program) -> bool:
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
        barriers.emit(self.code, self.body)
        self.advance()

    def run(self) -> None:
        with self.code.braces(f"while ({self.running()})", 1):
            self.step()

    def run_ahead(self, hoister: LoadHoister, depth: int, unrolled: bool) -> None:
        """Loads for the next `depth` steps are under way during these.

        While the end is far, `unrolled` code tests nothing, and two queues take turns.
        """
        code, loads = self.code, hoister.ahead.values()
        if not loads:
            return self.run()

        def fetch(queue: str, ahead: int, tested: bool) -> None:
            with code.counting("d", depth):
                code.define("later", f"t + {ahead} + d")
                with code.braces(f"if (later < {self.last})" * tested):
                    code.define("t", "later")
                    for found in loads:
                        found.fill(code, f"{found.name}_{queue}[d][{{}}]")

        def step(place: str) -> None:
            for found in loads:
                code.line(f"const auto& {found.name} = {found.name}_{place};")
            self.step()

        for found in loads:
            queues = (f"{found.name}_{queue}[{depth}][{found.passes}] = {{}}" for queue in "ab")
            code.line(f"{found.fetch.kind} {', '.join(queues)};")
        fetch("a", 0, True)
        if unrolled:
            with code.braces(f"while ({self.running(3 * depth)})", 1):
                for now, then in "ab", "ba":
                    fetch(then, depth, False)
                    with code.counting("d", depth), code.only_if(*self.continue_conditions()):
                        step(f"{now}[d]")
        with code.braces(f"while ({self.running()})", 1):
            fetch("b", depth, True)
            with code.braces(f"for (int d = 0; d < {depth} && {self.running()}; ++d)", 1):
                step("a[0]")
                code.line(" ".join(f"shift({found.name}_a);" for found in loads))
            code.line(" ".join(f"hand_over({x.name}_a, {x.name}_b);" for x in loads))
        return None

    def end(self, *leader: str) -> None:
        """Tells the host how it went."""
        if self.is_fuelled:
            with self.code.only_if("left < 0"):
                self.code.line("status->starved = 1;")
        if updates := self.status_updates():
            with self.code.only_if(*leader):
                for update in updates:
                    self.code.line(f"{update};")
