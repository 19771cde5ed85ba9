"""How an index space is shared among threads."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from ... import symbolic as sym
from ...symbolic import Int, Shape
from ..cxx import integer
from ..ir import expr
from ..ir.expr import Expr
from ..ir.program import Axes, Axis
from ..ir.shapes import Values, value
from .code import Code, static_bound


def is_multiple(x: Int, factor: int) -> bool:
    return factor == 1 or x % factor == 0


@dataclass(frozen=True)
class ThreadMap:
    """The space is cut into tiles of `factors`. In each pass, each of `workers` takes one tile.

    A worker past the end repeats the last tile, so that it may load but must not store.
    """

    extents: Shape
    factors: tuple[int, ...]
    workers: int
    worker: str
    letter: str

    @cached_property
    def _groups(self) -> Shape:
        return tuple(map(sym.ceildiv, self.extents, self.factors))

    @cached_property
    def _radices(self) -> Shape:
        """With bounds for radices, a worker has the same tiles whatever the sizes."""
        return (*self._groups[:1], *(static_bound(n) or n for n in self._groups[1:]))

    @cached_property
    def count(self) -> Int:
        return sym.product(self._radices)

    @cached_property
    def passes(self) -> int | None:
        """At most, if that is known."""
        most = static_bound(self.count)
        return None if most is None else -(-most // self.workers)

    def passes_for(self, values: Values) -> int:
        return -(-value(self.count, values) // self.workers)

    def loop(self, name: str, step: int = 1) -> str:
        """The head of a loop over the passes."""
        if self.passes is not None:
            return f"for (u32 {name} = 0; {name} < {self.passes}; {name} += {step})"
        more = f"{name} * {self.workers} < {integer(self.count)}"
        return f"for (i64 {name} = 0; {more}; {name} += {step})"

    def _name(self, k: int) -> str:
        return f"{self.letter}{k}"

    @cached_property
    def _inside(self) -> list[Axis]:
        return [Axis.named(f"{self._name(k)}_", n) for k, n in enumerate(self.factors)]

    @property
    def tile(self) -> Axes:
        return tuple(axis for axis in self._inside if axis.extent != 1)

    @cached_property
    def _exact(self) -> list[Int]:
        return [
            (0 if n == 1 else Axis.named(self._name(k), n).value) * factor
            + (0 if factor == 1 else axis.value)
            for k, (n, factor, axis) in enumerate(
                zip(self._groups, self.factors, self._inside, strict=True)
            )
        ]

    def places(self, axes: Axes) -> dict[sym.Symbol, Int]:
        """Each axis in terms of the tile. One that a tile overhangs stops at its end."""
        return {
            axis.symbol: place if is_multiple(n, factor) else sym.minimum(place, n - 1)
            for axis, place, n, factor in zip(
                axes, self._exact, self.extents, self.factors, strict=True
            )
        }

    @property
    def within(self) -> Expr:
        """False where a tile overhangs."""
        return expr.every(
            expr.index(place) < expr.index(n)
            for place, n, factor in zip(self._exact, self.extents, self.factors, strict=True)
            if not is_multiple(n, factor)
        )

    def _used(self, symbols: Set[sym.Symbol] | None) -> list[int]:
        names = None if symbols is None else {symbol.name for symbol in symbols}
        many = (k for k, n in enumerate(self._groups) if n != 1)
        return [k for k in many if names is None or self._name(k) in names]

    def needs(self, symbols: Set[sym.Symbol]) -> Shape:
        """The sizes that `define` reads for these."""
        return tuple(self.extents[k] for k in self._used(symbols))

    def define(
        self,
        code: Code,
        pass_number: str,
        symbols: Set[sym.Symbol] | None = None,
        together: int = 1,
    ) -> str:
        """Declares the tile's place in a pass, or what `symbols` need. Gives whether it is real.

        The passes go in runs, so many `together`.
        """
        if self.count == self.workers == 1:
            return "true"
        flat, kind = self.letter, "u64" if self.passes is None else "u32"
        code.line(f"const {kind} {flat} = {pass_number} * {self.workers} + {self.worker};")
        spare = not is_multiple(self.count, self.workers * together) or self.count != static_bound(
            self.count
        )
        real = [f"{flat} < {kind}({integer(self.count)})"] * spare
        for k in self._used(symbols):
            stride, group = sym.product(self._radices[k + 1 :]), self._groups[k]
            text = flat if stride == 1 else f"{flat} / {kind}({integer(stride)})"
            text += f" % {kind}({integer(self._radices[k])})" if k else ""
            if group != self._radices[k] if k else spare:
                real += [f"{text} < {integer(group)}"] * bool(k)
                text = f"least({kind}({text}), {kind}({integer(group - 1)}))"
            code.define(self._name(k), text)
        return " && ".join(real) or "true"
