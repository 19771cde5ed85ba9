"""Which input sizes a kernel is specialised on, and which stay its arguments.

Each size starts as its declared number or as a symbol. Lowering then finds that some must be equal,
or 1, and starts again with that knowledge. So sizes that merely happen to agree in one run, or a
batch of 1, give the same kernel as any other.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...graph.analysis.site import agreed
from ...symbolic import Int, Shape
from ..ir.program import NotFusable
from ..ir.shapes import TYPICAL, Shapes, Signature, value

_NO_CAP = 10**9

EXPECTED = "about "
"""Before a number in the name of a size: it was declared so, but declarations can be stale."""


class Restart(Exception):
    """Something was learnt about the input sizes."""


class Sizes:
    """What lowering knows of the input sizes. Without `actual` shapes it expects the usual."""

    def __init__(self, inputs: Sequence[ir.Value], actual: Shapes | None) -> None:
        self.actual = actual is not None
        self._values: dict[str, int] = {}
        self._ranges: list[tuple[Int, int, int]] = []
        self._named: dict[tuple[str, int], Int] = {}
        self.shapes: list[Shape] = []
        for k, given in enumerate(inputs):
            declared = [str(size) for size in given.shape or ()]
            if actual is None:
                self.shapes.append(tuple(self._size(size, None) for size in declared))
                continue
            if len(declared) != len(actual[k]):
                declared = ["None"] * len(actual[k])
            self.shapes.append(tuple(map(self._size, declared, actual[k])))

    def _size(self, declared: str, actual: int | None) -> Int:
        number = declared.removeprefix(EXPECTED)
        if number.isdecimal() and actual in (None, int(number)):
            return int(number)
        name, actual = f"n{len(self._values)}", TYPICAL if actual is None else actual
        if declared != "None" and (declared, actual) in self._named:
            return self._named[declared, actual]
        self._values[name] = actual
        self._named[declared, actual] = sym.symbol(name)
        return sym.symbol(name)

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.shapes), tuple(dict.fromkeys(self._ranges)))

    def fixed(self, x: Int) -> bool:
        """Whether `x` follows from the input sizes alone."""
        return all(found.name in self._values for found in sym.symbols(x))

    def now(self, x: Int) -> int:
        """What `x` is in this run."""
        return value(x, self._values)

    def require(self, x: Int, lo: int, hi: int, otherwise: str) -> None:
        """Makes the program depend on `lo <= x <= hi`."""
        if sym.le(lo, x) and sym.le(x, hi):
            return
        never = sym.lt(x, lo) or sym.lt(hi, x)
        if never or not self.fixed(x) or (self.actual and not lo <= self.now(x) <= hi):
            raise NotFusable(otherwise)
        self._ranges.append((x, lo, hi))

    def decide(self, x: Int) -> bool:
        """A truth value that follows from the sizes. The program is specialised on it."""
        found = self.now(x)
        self._ranges.append((x, found, found))
        return bool(found)

    def same(self, a: Int, b: Int, otherwise: str) -> Int:
        """The one size that both must be."""
        if a == b:
            return a
        self.require(a - b, 0, 0, otherwise)
        for size, other in sorted([(a, b), (b, a)], key=lambda pair: str(pair[0]), reverse=True):
            atom = sym.as_atom(size)
            if isinstance(atom, sym.Symbol) and atom not in sym.symbols(other):
                self.shapes = [
                    tuple(sym.substitute(n, {atom: other}) for n in shape) for shape in self.shapes
                ]
                self._ranges.clear()
                raise Restart
        for whole, part in (a, b), (b, a):  # as a Reshape's counts, which differ by one size
            factor = whole // part if part != 0 else 0
            lone = sym.as_atom(factor) is not None and factor * part == whole and part != 1
            if lone and not (self.actual and self.now(factor) != 1):
                self.same(factor, 1, otherwise)
        return agreed((a, b))

    def uncapped(self, size: Int) -> Int:
        """TensorFlow's exports slice up to a billion, to mean the whole axis."""
        atom = sym.as_atom(size)
        if isinstance(atom, sym.Call) and atom.op == "min":
            for cap, whole in (atom.a, atom.b), (atom.b, atom.a):
                if isinstance(cap, int) and cap >= _NO_CAP and self.now(whole) <= cap:
                    self.require(whole, 0, cap, "a size is past the end of a Slice")
                    return whole
        return size

    def same_shape(self, a: Shape, b: Shape, otherwise: str) -> Shape:
        if len(a) != len(b):
            raise NotFusable(otherwise)
        return tuple(self.same(x, y, otherwise) for x, y in zip(a, b, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """The common shape. Afterwards each size is either that of the result or a plain 1."""
        rank = max(map(len, shapes))
        result: list[Int] = [1] * rank
        why = f"the shapes {', '.join(str(list(shape)) for shape in shapes)} do not broadcast"
        for shape in shapes:
            for k, size in enumerate(shape, rank - len(shape)):
                if result[k] == 1 or size == 1:
                    result[k] *= size
                    continue
                if self.actual and self.now(size) != self.now(result[k]):
                    self.same(size if self.now(size) == 1 else result[k], 1, why)
                result[k] = self.same(result[k], size, why)
        return tuple(result)
