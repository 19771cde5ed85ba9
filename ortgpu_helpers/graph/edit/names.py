"""Makes the names of values and of nodes unique over a whole model, subgraphs included.

Edits leave duplicates: new values share one placeholder name, and a node that moves to another
graph may meet a namesake there. ONNX refers to values by name, so this must run before a model is
saved.

    x, x, x_1   ->   x, x_2, x_1
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import onnx_ir as ir

from .. import ops


class _NameAllocator:
    """Hands out each name once. A suffixed name never takes one of the `existing` names."""

    def __init__(self, existing: Iterable[str | None]) -> None:
        self._existing = set(existing)
        self._allocated: set[str] = set()
        self._last_suffix: collections.Counter[str] = collections.Counter()

    def allocate(self, stem: str) -> str:
        """Return `stem` the first time that it is asked for, and then `stem` with a number."""
        name = stem
        while name in self._allocated or (name != stem and name in self._existing):
            self._last_suffix[stem] += 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._allocated.add(name)
        return name


def make_unique(model: ir.Model) -> None:
    """Rename duplicates, and name every Loop and Scan. Model inputs and outputs keep theirs."""
    nodes = ops.nodes(model.graph)
    _rename_values(model.graph, nodes)
    _rename_nodes(nodes)


def _rename_values(main: ir.Graph, nodes: list[ir.Node]) -> None:
    graphs = [main, *(graph for node in nodes for graph in ops.subgraphs(node))]
    weights = [value for graph in graphs for value in graph.initializers.values()]
    # The first holder of a name keeps it, so the model's inputs and outputs come first.
    values = dict.fromkeys([*main.inputs, *main.outputs, *weights, *ops.values(main)])
    names = _NameAllocator(value.name for value in values)
    for value in values:
        if value.name:  # An empty name marks an optional output that is left out.
            value.name = names.allocate(value.name)


def _rename_nodes(nodes: list[ir.Node]) -> None:
    names = _NameAllocator(node.name for node in nodes)
    # Reports refer to loops by name, so loops come first, and those with a name first of all.
    for node in sorted(nodes, key=lambda node: (not ops.is_loop(node), not node.name)):
        if node.name or ops.is_loop(node):
            node.name = names.allocate(node.name or node.op_type)
