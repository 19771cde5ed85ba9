"""Writes lines of CUDA C++: expressions, stores and unrolled loops.

`Code` knows where each buffer lives, so the same statement can come out in several ways:

    y[i] = x      y is a pointer, or an array in registers at an index that unrolling makes constant
    put(y, i, x)  y is an array in registers, and i is known only at run time
    y = x         y is a single value in a register
"""

from collections.abc import Iterator, Mapping, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ... import symbolic as sym
from ...symbolic import Int
from .. import cxx
from ..cxx import integer, strip_parens
from ..cxx.writer import Writer
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axes, Axis
from .sizes import volume

UNROLL_FULLY, DO_NOT_UNROLL = 0, 1
"""Values for the `unroll` of `Code.braces`."""


def preamble(threads: int) -> list[str]:
    """Return the lines that every function starts with. A quad is four neighbouring lanes."""
    return [
        "extern __shared__ __align__(16) char shared[];",
        f"const u32 thread = threadIdx.x % {threads};",
        "const i64 quad = thread % 32 / 4;",
    ]


def boolean(condition: bool) -> str:
    return "true" if condition else "false"


def position(axes: Axes) -> Expr:
    """Return the row-major position of a point in the index space of these axes."""
    return expr.flatten(program.indices(axes), program.extents(axes))


class Code(Writer):
    """The body of one kernel or device function."""

    def __init__(self, faults: Mapping[Buffer, str], is_fuelled: bool) -> None:
        super().__init__()
        self.faults = faults
        """The C++ for the number under which each fault is reported."""
        self.is_fuelled = is_fuelled
        """Whether the code has the variable `left`, which holds the fuel of its inner loops."""
        self.registers: Set[Buffer] = frozenset()
        """The buffers that are variables. Any other is reached through a pointer."""
        self.aliases: Mapping[Buffer, str] = {}
        """The C++ for each buffer that does not go by its own name."""
        self.must_stop = ""
        """The call with which all threads that share a row agree on whether the launch must end."""
        self._unrolled: frozenset[sym.Symbol] = frozenset()

    def text(self, x: Expr) -> str:
        """Return the C++ for an expression."""
        return cxx.expression(x, self._element)

    def bare_text(self, x: Expr) -> str:
        """Return the C++ for an expression, with no parentheses round the whole."""
        return strip_parens(self.text(x))

    def name(self, buffer: Buffer) -> str:
        return self.aliases.get(buffer, buffer.name)

    def offset(self, load: Expr) -> str:
        """Return the C++ for the position of a load in its buffer, in elements."""
        assert load.buffer is not None
        flat = expr.flatten(load.args, load.buffer.shape)
        return strip_parens(self.text(flat) if flat.symbolic is None else integer(flat.symbolic))

    def _indexes_registers(self, load: Expr) -> bool:
        """Return whether an array in registers is accessed at an index that is not a constant.

        Plain indexing would then move the array to local memory. `pick` and `put` avoid that.
        """
        return load.buffer in self.registers and not all(
            index.symbolic is not None and index.symbols <= self._unrolled for index in load.args
        )

    def _element(self, load: Expr) -> str:
        assert load.buffer is not None
        name = self.name(load.buffer)
        if load.buffer in self.registers and not load.args:
            return name
        if self._indexes_registers(load):
            return f"pick({name}, {self.offset(load)})"
        return f"{name}[{self.offset(load)}]"

    def store(self, assign: Assign, value: str, *conditions: str) -> None:
        """Store `value` to an assignment's target, where its predicate and `conditions` hold."""
        target, element, value = assign.target, assign.target[assign.at], strip_parens(value)
        if target.kind == "fault":
            if self.is_fuelled:  # Once the fuel is spent, values mean nothing.
                conditions += ("left >= 0",)
            statement = f"fail(status, {self.faults[target]}, {value})"
        elif self._indexes_registers(element):
            statement = f"put({target.name}, {self.offset(element)}, {value})"
        else:
            statement = f"{self._element(element)} = {value}"
        with self.only_if(self.text(assign.predicate), *conditions):
            self.line(f"{statement};")

    def define(self, name: object, value: Int | str) -> None:
        """Declare an integer constant, given a formula or C++."""
        text = value if isinstance(value, str) else integer(value)
        self.line(f"const i64 {name} = {strip_parens(text)};")

    def unravel(self, axes: Axes, flat: str) -> None:
        """Declare the variables of the axes, given the C++ for a row-major position."""
        for k, axis in enumerate(axes):
            stride = volume(axes[k + 1 :])
            text = flat if stride == 1 else f"{flat} / {integer(stride)}"
            if k > 0:
                text += f" % {integer(axis.extent)}"
            self.define(axis.symbol, text)

    @contextmanager
    def unrolled(self, axes: Axes, step: int = 1) -> Iterator[None]:
        """Open a scope of unrolled loops over short axes. The last axis advances by `step`."""
        outer_symbols = self._unrolled
        self._unrolled |= {axis.symbol for axis in axes}
        with ExitStack() as stack:
            for axis in axes:
                name, increment = axis.symbol, step if axis is axes[-1] else 1
                head = f"for (i64 {name} = 0; {name} < {axis.extent}; {name} += {increment})"
                stack.enter_context(self.braces(head, UNROLL_FULLY))
            if not axes:
                stack.enter_context(self.braces())
            yield
        self._unrolled = outer_symbols

    def counting(self, name: str, count: int) -> AbstractContextManager[None]:
        """Open an unrolled loop in which a variable takes each value below `count`."""
        return self.unrolled((Axis.named(name, count),))
