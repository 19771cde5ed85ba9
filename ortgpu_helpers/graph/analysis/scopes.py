"""How graphs nest, and the evaluator's symbols, each of which has its meaning in one graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Polynomial, Symbol
from .. import ops
from . import overflow


class Scopes:
    """The same key gives the same symbol on every pass, so that passes can be compared."""

    def __init__(self) -> None:
        self.residues: dict[Symbol, tuple[Int, ir.DataType]] = {}
        """Symbols for what an integer type makes of an expression that may not fit it."""
        self._names: dict[object, str] = {}
        self._homes: dict[str, ir.Graph | None] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}

    def enclosing(self, graph: ir.Graph | None) -> Iterator[ir.Graph]:
        """A graph and those round it, from the inside out."""
        while graph is not None:
            yield graph
            graph = self._owners[graph].graph if graph in self._owners else None

    def adopt(self, node: ir.Node) -> None:
        """Note that a node's subgraphs are its own, without evaluating them."""
        self._owners.update(dict.fromkeys(ops.subgraphs(node), node))

    def owner(self, graph: ir.Graph | None) -> ir.Node | None:
        """The node that has `graph` as an attribute."""
        return None if graph is None else self._owners.get(graph)

    def varies(self, x: Int, graph: ir.Graph) -> bool:
        """Whether `x` holds a symbol that has a meaning only within one run of `graph`."""
        return any(graph in self.enclosing(self._homes.get(s.name)) for s in sym.symbols(x))

    def symbol(
        self,
        home: ir.Graph | None,
        key: object,
        span: tuple[int, int] = (0, sym.MAX_SIZE),
        below: Int | None = None,
    ) -> Polynomial:
        name = self._names.setdefault((home, key), f"s{len(self._names)}_")
        self._homes[name] = home
        return sym.symbol(name, *span, below)

    def namer(self, home: ir.Graph | None, key: object) -> Callable[[], Int]:
        """A source of new sizes that have their meaning in `home`."""
        ordinals = itertools.count()
        return lambda: self.symbol(home, (key, next(ordinals)))

    def abbreviation(self, x: Int, span: tuple[int, int]) -> Polynomial:
        """A symbol for a function of `x`, which has a meaning wherever `x` has."""
        homes = (self._homes.get(found.name) for found in sym.symbols(x))
        home = max(homes, key=lambda graph: len([*self.enclosing(graph)]))
        return self.symbol(home, (x, span), span)

    def wrap(self, x: Int, dtype: ir.DataType) -> Int:
        """What an integer type makes of `x`. Sums and products wrap alike early or late."""
        if overflow.fits(x, dtype):
            return x
        x = self.unwrap(x, dtype.bitwidth)
        if isinstance(x, int):
            return overflow.wrapped(x, dtype)
        if overflow.fits(x, dtype):
            return x
        found = self.abbreviation(x, overflow.value_range(dtype))
        self.residues.update(dict.fromkeys(found.symbols, (x, dtype)))
        return found

    def unwrap(self, x: Int, bits: int) -> Int:
        """An expression that equals `x` in its last `bits` bits, with less wrapping in it."""

        def residue(atom: sym.Atom) -> Int:
            found = self.residues.get(atom) if isinstance(atom, Symbol) else None
            return found[0] if found and found[1].bitwidth >= bits else sym.of(atom)

        if isinstance(x, int) or self.residues.keys().isdisjoint(x.symbols):
            return x
        return sum(scale * sym.product(map(residue, atoms)) for atoms, scale in x.terms)

    def moving_wraps(self, x: Int, body: ir.Graph) -> dict[Symbol, Int]:
        """The residues in `x` that vary in a body, each with what it is unless it wraps."""
        found = {each: self.residues[each][0] for each in sym.symbols(x) if each in self.residues}
        return {each: exact for each, exact in found.items() if self.varies(exact, body)}
