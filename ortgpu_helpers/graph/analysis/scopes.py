"""Records how graphs nest, and makes the evaluator's symbols.

Each symbol belongs to one graph, its *scope*, and has one value in each run of that graph. So a
symbol whose scope is a loop's body may change from one iteration to the next.

A *residue* is a symbol for the value that an integer type stores when an expression may overflow
it. If `n` is a size, then `Cast<to=INT32>(n)` gives a residue whose exact value is `n`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Polynomial, Symbol
from .. import ops
from . import overflow


class Scopes:
    """The nesting of graphs, and the scope of each symbol."""

    def __init__(self) -> None:
        self.residues: dict[Symbol, tuple[Int, ir.DataType]] = {}
        """For each residue, the exact expression and the type that it was reduced to."""
        self._name_by_key: dict[object, str] = {}
        self._scope_by_name: dict[str, ir.Graph | None] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}

    def enclosing(self, graph: ir.Graph | None) -> Iterator[ir.Graph]:
        """Yield a graph and then the graphs that enclose it, from the inside out."""
        while graph is not None:
            yield graph
            graph = self._owners[graph].graph if graph in self._owners else None

    def adopt(self, node: ir.Node) -> None:
        """Record a node as the owner of its subgraphs, without evaluating them."""
        self._owners.update(dict.fromkeys(ops.subgraphs(node), node))

    def owner(self, graph: ir.Graph | None) -> ir.Node | None:
        """Return the node that has `graph` as an attribute, or None for the main graph."""
        return None if graph is None else self._owners.get(graph)

    def varies(self, x: Int, graph: ir.Graph) -> bool:
        """Return whether `x` has a symbol whose scope is `graph`, or lies inside it."""
        return any(
            graph in self.enclosing(self._scope_by_name.get(symbol.name))
            for symbol in sym.symbols(x)
        )

    def symbol(
        self,
        scope: ir.Graph | None,
        key: object,
        span: tuple[int, int] = (0, sym.MAX_SIZE),
        below: Int | None = None,
    ) -> Polynomial:
        """Return the symbol for `key` in a scope, with the inclusive bounds `span`.

        A key gets the same name on every pass, so that the facts of two passes can be compared.
        """
        name = self._name_by_key.setdefault((scope, key), f"s{len(self._name_by_key)}_")
        self._scope_by_name[name] = scope
        return sym.symbol(name, *span, below)

    def namer(self, scope: ir.Graph | None, key: object) -> Callable[[], Int]:
        """Return a function that gives another unknown size in `scope` on each call."""
        ordinals = itertools.count()
        return lambda: self.symbol(scope, (key, next(ordinals)))

    def abbreviation(self, x: Int, span: tuple[int, int]) -> Polynomial:
        """Return a symbol for some function of `x`, in the innermost scope that `x` needs."""
        scopes = (self._scope_by_name.get(symbol.name) for symbol in sym.symbols(x))
        innermost = max(scopes, key=lambda graph: len([*self.enclosing(graph)]))
        return self.symbol(innermost, (x, span), span)

    def wrap(self, x: Int, dtype: ir.DataType) -> Int:
        """Return `x` as an integer type stores it: `x` itself if it fits, or else a residue."""
        if overflow.fits(x, dtype):
            return x
        # A sum or a product gives the same result whether its operands wrap, or only its result.
        x = self.unwrap(x, dtype.bitwidth)
        if isinstance(x, int):
            return overflow.wrapped(x, dtype)
        if overflow.fits(x, dtype):
            return x
        residue = self.abbreviation(x, overflow.value_range(dtype))
        self.residues.update(dict.fromkeys(residue.symbols, (x, dtype)))
        return residue

    def unwrap(self, x: Int, bits: int) -> Int:
        """Return an expression that equals `x` modulo `2**bits`, with fewer residues in it."""

        def exact_value(atom: sym.Atom) -> Int:
            if isinstance(atom, Symbol) and atom in self.residues:
                exact, dtype = self.residues[atom]
                if dtype.bitwidth >= bits:
                    return exact
            return sym.of(atom)

        if isinstance(x, int) or self.residues.keys().isdisjoint(x.symbols):
            return x
        return sum(
            coefficient * sym.product(map(exact_value, atoms)) for atoms, coefficient in x.terms
        )

    def varying_residues(self, x: Int, body: ir.Graph) -> dict[Symbol, Int]:
        """Return the residues in `x` that vary in a loop's body, each with its exact value."""
        varying = {}
        for symbol in sym.symbols(x):
            if symbol in self.residues:
                exact, _ = self.residues[symbol]
                if self.varies(exact, body):
                    varying[symbol] = exact
        return varying
