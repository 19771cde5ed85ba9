"""Names that are unique over a whole model, as moving nodes between graphs needs."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import onnx_ir as ir

from .. import ops


class _Names:
    def __init__(self, wanted: Iterable[str | None]) -> None:
        self._wanted = set(wanted)
        self._given: set[str] = set()
        self._repeats: collections.Counter[str] = collections.Counter()

    def give(self, stem: str) -> str:
        name = stem
        while name in self._given or (name != stem and name in self._wanted):
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._given.add(name)
        return name


def make_unique(model: ir.Model) -> None:
    """Rename what repeats, and name each Loop and Scan. The model's inputs and outputs stay."""
    nodes = ops.nodes(model.graph)
    graphs = [model.graph, *(graph for node in nodes for graph in ops.subgraphs(node))]
    weights = [value for graph in graphs for value in graph.initializers.values()]
    values = dict.fromkeys(
        [*model.graph.inputs, *model.graph.outputs, *weights, *ops.values(model.graph)]
    )
    names = _Names(value.name for value in values)
    for value in values:
        if value.name:  # An empty name is an optional output that is not wanted.
            value.name = names.give(value.name)
    names = _Names(node.name for node in nodes)
    for node in sorted(nodes, key=lambda node: (not ops.is_loop(node), not node.name)):
        if node.name or ops.is_loop(node):
            node.name = names.give(node.name or node.op_type)
