"""Keeps the fact of each value that the evaluator has visited.

`FactStore.record` takes a fact as a rule gives it and stores a tidied one. An overlong size is
abbreviated, and an unknown integer gets a symbol, so that later arithmetic on it can be followed:

    n: INT64[] = [unknown]   ->   n: INT64[] = [s7_]
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape, Symbol
from .. import facts, ops
from ..facts import RAGGED, Fact
from .overflow import value_range
from .scopes import Scopes

# Unknown elements get a symbol each in tensors of these types, which hold indices and conditions.
_NAMED_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_MAX_NAMED_ELEMENTS = 8  # That is enough for a shape. A longer tensor is probably data.
_MAX_SIZE_TEXT = 120  # characters. Abbreviating longer sizes bounds the work on each node.


class FactStore(Scopes):
    """The facts of values, and what is known about the symbols in their sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[ir.Value, Fact] = {}
        self.opaque: set[Symbol] = set()
        """Sizes that follow from other shapes, but by a rule that the evaluator lacks."""
        self.labels: dict[Int, str] = {}
        """The declared name of each size of an input. Sizes with the same name may still differ."""
        self.required_shapes: dict[ir.Value, Shape] = {}
        """The shape that a value must have, or the model fails, as a Scan's next state must."""
        self._interned: dict[Hashable, Fact] = {}  # Equal facts are one object, and so cache keys.

    def __getitem__(self, value: ir.Value | None) -> Fact:
        """Return a value's fact. One that was never visited has only its declared type."""
        if value is None:
            return Fact()
        if value not in self.facts and (tensor := ops.initializer(value)) is not None:
            self.record(value, facts.of_tensor(tensor))
        return self.facts.get(value) or Fact(ops.element_type(value))

    def shape(self, value: ir.Value) -> Shape:
        """Return a value's shape. Raise `ops.Unknown` if its rank is unknown."""
        shape = self[value].shape
        if shape is None:
            raise ops.Unknown("a rank is not known before the model runs")
        return shape

    def label(self, size: Int) -> str | None:
        """Return the declared name of an input's size, or of a broadcast of sizes that share it."""
        labels = {self.labels.get(part) for part in sym.broadcast_parts(size)}
        return labels.pop() if len(labels) == 1 else None

    def inputs(self, node: ir.Node) -> list[Fact | None]:
        """Return the fact of each input of a node, or None for an absent one."""
        return [None if value is None else self[value] for value in node.inputs]

    def record(self, value: ir.Value, fact: Fact) -> None:
        """Store a value's fact, tidied as the module's docstring describes."""
        if fact.dtype is None:
            fact = replace(fact, dtype=ops.element_type(value))
        if value in self.required_shapes and self._has_opaque_shape(fact):
            fact = Fact(fact.dtype, self.required_shapes[value])
        interned = self._interned.get(fact.key)
        if interned is None:
            tidied = self._tidy(value, fact)
            interned = self._interned.setdefault(tidied.key, tidied)
        self.facts[value] = interned

    def _has_opaque_shape(self, fact: Fact) -> bool:
        if fact.shape is None:
            return True
        return any(not self.opaque.isdisjoint(sym.symbols(size)) for size in fact.shape)

    def _tidy(self, value: ir.Value, fact: Fact) -> Fact:
        """Abbreviate overlong sizes, or else name the unknown elements of a small index tensor."""
        if fact.shape and any(len(str(size)) > _MAX_SIZE_TEXT for size in fact.shape):
            return Fact(fact.dtype, tuple(map(self._shorten, fact.shape)), sequence=fact.sequence)
        dtype = fact.dtype
        if dtype is None or dtype not in _NAMED_TYPES or fact.sequence:
            return fact
        shape = facts.small_sizes(fact.shape, _MAX_NAMED_ELEMENTS)
        if shape is None or fact.values is not None:
            return fact
        elements = (
            self.symbol(value.graph, (value, "at", k), value_range(dtype)) if x is None else x
            for k, x in enumerate(fact.elements or ())
        )
        return facts.of_values(dtype, shape, elements)

    def _shorten(self, size: Int) -> Int:
        """Return an opaque symbol in place of an overlong size, and any other size as it is."""
        if isinstance(size, int) or len(size.text) <= _MAX_SIZE_TEXT:
            return size
        # Of the lower bound, the rules need only whether the size can be 0, and whether 1.
        lower_bound = min(max(size.bounds[0], 0), 2)
        short = self.abbreviation(size, (lower_bound, sym.MAX_SIZE))
        self.opaque |= short.symbols
        return short

    def seen_from_outside(self, fact: Fact, graph: ir.Graph, fresh: Callable[[], Int]) -> Fact:
        """Restate a fact about an output of `graph` without the symbols that are local to it."""
        if fact.shape is None:
            return fact
        shape: list[Int] = []
        for axis, size in enumerate(fact.shape):
            if not self.varies(size, graph):
                shape.append(size)
                continue
            outer_size = RAGGED if fact.sequence and axis > 0 else fresh()
            if outer_size != size and sym.symbols(size) <= self.opaque:
                self.opaque |= sym.symbols(outer_size)
            shape.append(outer_size)
        if fact.values is None or any(self.varies(x, graph) for x in fact.values):
            return Fact(fact.dtype, tuple(shape), sequence=fact.sequence)
        return fact
