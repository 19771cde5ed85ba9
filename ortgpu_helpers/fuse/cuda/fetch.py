"""Loads a thread's tile of a buffer into a pack of registers, in the widest vectors that align.

For a tile of 4 floats,

    for i < 4: y[4 * c + i] = x[4 * c + i] + 1

becomes

    Pack<float, 4, 4> a0;
    a0.vectors[0] = *(const Vector<float, 4>*)(x + 4 * c);    // one load of 16 bytes
    for i < 4: y[4 * c + i] = a0[i] + 1

Once a load stands apart from its use, it can also be made early. `phase` and `hoisting` do that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ... import symbolic as sym
from ..cxx import TYPES
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Axes
from .code import Code, boolean, position
from .sizes import VECTOR_BYTES, is_multiple, tile_volume
from .thread_map import ThreadMap

_REGISTER_BYTES = 4


@dataclass(frozen=True)
class Fetch:
    """The transfer of one tile between a buffer and a pack."""

    load: Expr
    condition: Expr
    """The buffer may be touched only where this holds."""
    axes: Axes
    """The axes of the tile along which the load varies. A vector lies along the last one."""
    width: int
    """The elements of one vector."""

    @classmethod
    def of(cls, load: Expr, condition: Expr, tile: Axes) -> "Fetch":
        """Return the fetch of a load over a tile, in the widest vectors that are proved aligned."""
        assert load.buffer is not None
        axes = tuple(axis for axis in tile if axis.symbol in load.symbols | condition.symbols)
        # Nothing is known of an index from the data, not even that it equals another.
        at = [expr.index(sym.fresh()) if index.symbolic is None else index for index in load.args]
        offset = expr.flatten(at, load.buffer.shape).symbolic or 0
        for axis in axes:
            if axis.symbol not in condition.symbols and program.stride(load, axis.symbol) == 1:
                start, width = offset - axis.value, VECTOR_BYTES // int(load.dtype.itemsize)
                while not (is_multiple(start, width) and is_multiple(axis.extent, width)):
                    width //= 2
                others = (other for other in axes if other is not axis)
                return cls(load, condition, (*others, axis), width)
        return cls(load, condition, axes, 1)

    @cached_property
    def symbols(self) -> frozenset[sym.Symbol]:
        return self.load.symbols | self.condition.symbols

    @property
    def buffers_read(self) -> set[Buffer]:
        """The fetched buffer, and any that its index or its condition reads."""
        return {buffer for x in (self.load, self.condition) for buffer, _ in x.loads()}

    @cached_property
    def count(self) -> int:
        """The elements of the pack."""
        return tile_volume(self.axes)

    @property
    def nbytes(self) -> int:
        return self.count * int(self.load.dtype.itemsize)

    @property
    def registers(self) -> int:
        """The registers that the pack fills. Narrow elements share one only within a vector."""
        return max(self.nbytes // _REGISTER_BYTES, self.count // self.width)

    @property
    def c_type(self) -> str:
        return f"Pack<{TYPES[self.load.dtype]}, {self.count}, {self.width}>"

    def _address(self, code: Code) -> str:
        assert self.load.buffer is not None
        return f"{code.name(self.load.buffer)} + ({code.offset(self.load)})"

    def _vector(self, code: Code, pack: str) -> str:
        return f"{pack}.vectors[{code.text(position(self.axes))} / {self.width}]"

    def read(self, code: Code, pack: str) -> None:
        """Write the loads that fill a pack."""
        with code.unrolled(self.axes, self.width), code.only_if(code.text(self.condition)):
            if self.width == 1:
                slot = code.bare_text(position(self.axes))
                code.line(f"{pack}.set({slot}, {code.bare_text(self.load)});")
            else:
                pointer = f"const Vector<{TYPES[self.load.dtype]}, {self.width}>*"
                code.line(f"{self._vector(code, pack)} = *({pointer})({self._address(code)});")

    def write(self, code: Code, pack: str, is_global: bool) -> None:
        """Write the stores that copy a pack to the buffer."""
        store = f"store_vector<{boolean(is_global)}>"
        with code.unrolled(self.axes, self.width), code.only_if(code.text(self.condition)):
            code.line(f"{store}({self._address(code)}, {self._vector(code, pack)});")

    def element_of(self, pack: str) -> Expr:
        """Return the element of a pack that stands for the load."""
        return Buffer(pack, "local", self.load.dtype, (self.count,))[position(self.axes),]


def replace_loads(
    x: Expr,
    tile: Axes,
    thread_maps: Sequence[ThreadMap],
    replacement: Callable[[Fetch], Expr | None],
) -> Expr:
    """Return `x` with each load replaced by what `replacement` gives for it, unless that is None.

    Each fetch gets the tests of the guards above its load as its condition.
    """

    def visit(node: Expr, condition: Expr) -> Expr:
        if node.op == "guard":
            test, then, otherwise = node.args
            return expr.guard(
                test, visit(then, condition & test), visit(otherwise, condition & ~test)
            )
        if node.buffer is None:
            return expr.rebuild(node, [visit(arg, condition) for arg in node.args])
        return replacement(Fetch.of(node, condition, tile)) or node

    # A fixed number of passes is made even over an empty space, where there is nothing to load.
    is_not_empty = expr.every(
        expr.index(extent) > 0
        for thread_map in thread_maps
        if thread_map.passes is not None
        for extent in thread_map.extents
    )
    return visit(x, is_not_empty)
