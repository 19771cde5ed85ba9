"""Loads into registers. They are made together and early, and as wide as their addresses allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ... import symbolic as sym
from ..cxx import TYPES, strip_parens
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Axes
from ..ir.shapes import value
from .code import Code, position
from .thread_map import ThreadMap, is_multiple

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Fetch:
    """A tile of one buffer. `path` must hold for it to be touched."""

    load: Expr
    path: Expr
    axes: Axes
    """Those of the tile along which it varies. A vector lies along the last."""
    width: int

    @classmethod
    def of(cls, load: Expr, path: Expr, tile: Axes) -> "Fetch":
        assert load.buffer is not None
        axes = tuple(axis for axis in tile if axis.symbol in load.symbols | path.symbols)
        # Nothing is known of an index from the data, not even that it equals another.
        at = [expr.index(sym.fresh()) if i.symbolic is None else i for i in load.args]
        offset = expr.flatten(at, load.buffer.shape).symbolic or 0
        for axis in axes:
            if axis.symbol not in path.symbols and program.stride(load, axis.symbol) == 1:
                width = VECTOR_BYTES // int(load.dtype.itemsize)
                while not all(is_multiple(x, width) for x in (offset - axis.value, axis.extent)):
                    width //= 2
                return cls(load, path, (*(a for a in axes if a is not axis), axis), width)
        return cls(load, path, axes, 1)

    @cached_property
    def symbols(self) -> frozenset[sym.Symbol]:
        return self.load.symbols | self.path.symbols

    @cached_property
    def count(self) -> int:
        return value(sym.product(program.extents(self.axes)), {})

    @property
    def nbytes(self) -> int:
        return self.count * int(self.load.dtype.itemsize)

    @property
    def registers(self) -> int:
        return max(self.nbytes // 4, self.count // self.width)

    @property
    def kind(self) -> str:
        return f"Pack<{TYPES[self.load.dtype]}, {self.count}, {self.width}>"

    def _address(self, code: Code) -> str:
        assert self.load.buffer is not None
        return f"{code.name(self.load.buffer)} + ({code.offset(self.load)})"

    def _vector(self, code: Code, pack: str) -> str:
        return f"{pack}.vectors[{code.text(position(self.axes))} / {self.width}]"

    def read(self, code: Code, pack: str) -> None:
        kind = f"const Vector<{TYPES[self.load.dtype]}, {self.width}>*"
        with code.unrolled(self.axes, self.width), code.only_if(code.text(self.path)):
            if self.width == 1:
                slot, item = (strip_parens(code.text(x)) for x in (position(self.axes), self.load))
                code.line(f"{pack}.set({slot}, {item});")
            else:
                code.line(f"{self._vector(code, pack)} = *({kind})({self._address(code)});")

    def write(self, code: Code, pack: str, is_global: bool) -> None:
        store = f"store_vector<{str(is_global).lower()}>"
        with code.unrolled(self.axes, self.width), code.only_if(code.text(self.path)):
            code.line(f"{store}({self._address(code)}, {self._vector(code, pack)});")

    def named(self, name: str) -> Expr:
        """The element of a pack that stands for the load."""
        return Buffer(name, "local", self.load.dtype, (self.count,))[position(self.axes),]


def replace_loads(
    x: Expr, tile: Axes, thread_maps: Sequence[ThreadMap], take: Callable[[Fetch], Expr | None]
) -> Expr:
    """Offers each load to `take`, which may give what to read in its place."""

    def visit(x: Expr, path: Expr) -> Expr:
        if x.op == "guard":
            test, a, b = x.args
            return expr.guard(test, visit(a, path & test), visit(b, path & ~test))
        if x.buffer is None:
            return expr.rebuild(x, [visit(arg, path) for arg in x.args])
        return take(Fetch.of(x, path, tile)) or x

    # A loop of unknown length makes no pass over nothing. An unrolled one does.
    sizes = (
        n for thread_map in thread_maps if thread_map.passes is not None for n in thread_map.extents
    )
    return visit(x, expr.every(expr.index(size) > 0 for size in sizes))
