"""Lines of CUDA C++, and how they read and write buffers."""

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

_LONGEST_BOUND = 1 << 24


def static_bound(x: Int) -> int | None:
    """The most that it can be, if the source can be written for that."""
    most = sym.bounds(x)[1]
    return most if isinstance(x, int) or most <= _LONGEST_BOUND else None


def floor_power_of_two(x: int) -> int:
    """The largest power of two up to `x`, and at least 1."""
    return 1 << max(x, 1).bit_length() - 1


def ceil_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def preamble(threads: int) -> list[str]:
    """What every function starts with."""
    return [
        "extern __shared__ __align__(16) char shared[];",
        f"const u32 thread = threadIdx.x % {threads};",
        "const i64 quad = thread % 32 / 4;",
    ]


class Code(Writer):
    """`faults` has the text of each fault's number. With `is_fuelled`, `left` is the fuel left."""

    def __init__(self, faults: Mapping[Buffer, str], is_fuelled: bool) -> None:
        super().__init__()
        self.faults, self.is_fuelled = faults, is_fuelled
        self.registers: Set[Buffer] = frozenset()
        """The buffers that are variables. Any other is read through a pointer of its name."""
        self.aliases: Mapping[Buffer, str] = {}
        self.must_stop = ""
        """The call with which all threads that share a row agree on whether the launch must end."""
        self._unrolled: frozenset[sym.Symbol] = frozenset()

    def text(self, x: Expr) -> str:
        return cxx.expression(x, self._load)

    def name(self, buffer: Buffer) -> str:
        return self.aliases.get(buffer, buffer.name)

    def offset(self, load: Expr) -> str:
        assert load.buffer is not None
        x = expr.flatten(load.args, load.buffer.shape)
        return strip_parens(self.text(x) if x.symbolic is None else integer(x.symbolic))

    def _is_picked(self, load: Expr) -> bool:
        """An array stays in registers only while unrolling makes each index into it a constant."""
        return load.buffer in self.registers and not all(
            i.symbolic is not None and i.symbols <= self._unrolled for i in load.args
        )

    def _load(self, load: Expr) -> str:
        assert load.buffer is not None
        name = self.name(load.buffer)
        if load.buffer in self.registers and not load.args:
            return name
        if self._is_picked(load):
            return f"pick({name}, {self.offset(load)})"
        return f"{name}[{self.offset(load)}]"

    def store(self, assign: Assign, value: str, *conditions: str) -> None:
        target, place = assign.target, assign.target[assign.at]
        if target.kind == "fault":  # Once the fuel is spent, values mean nothing.
            conditions += ("left >= 0",) * self.is_fuelled
            action = f"fail(status, {self.faults[target]}, {strip_parens(value)})"
        elif self._is_picked(place):
            action = f"put({target.name}, {self.offset(place)}, {strip_parens(value)})"
        else:
            action = f"{self._load(place)} = {strip_parens(value)}"
        with self.only_if(self.text(assign.predicate), *conditions):
            self.line(f"{action};")

    def define(self, name: object, value: Int | str) -> None:
        text = value if isinstance(value, str) else integer(value)
        self.line(f"const i64 {name} = {strip_parens(text)};")

    def unravel(self, axes: Axes, flat: str) -> None:
        """Declares the axes' variables, given the row-major position."""
        for k, axis in enumerate(axes):
            stride = sym.product(program.extents(axes[k + 1 :]))
            text = flat if stride == 1 else f"{flat} / {integer(stride)}"
            self.define(axis.symbol, text + f" % {integer(axis.extent)}" * bool(k))

    @contextmanager
    def unrolled(self, axes: Axes, step: int = 1) -> Iterator[None]:
        """A scope with loops over short axes, of which the last goes in steps."""
        outer = self._unrolled
        self._unrolled |= {axis.symbol for axis in axes}
        with ExitStack() as stack:
            for axis in axes:
                name, more = axis.symbol, step if axis is axes[-1] else 1
                head = f"for (i64 {name} = 0; {name} < {axis.extent}; {name} += {more})"
                stack.enter_context(self.braces(head, 0))
            if not axes:
                stack.enter_context(self.braces())
            yield
        self._unrolled = outer

    def counting(self, name: str, count: int) -> AbstractContextManager[None]:
        """A scope in which a variable takes each value below `count`, unrolled."""
        return self.unrolled((Axis.named(name, count),))


def position(axes: Axes) -> Expr:
    """The row-major position in their space."""
    return expr.flatten(program.indices(axes), program.extents(axes))
