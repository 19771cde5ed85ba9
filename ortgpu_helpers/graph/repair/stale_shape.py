"""The `stale-shape` repair replaces the declared shapes in and after each loop by what is proved.

Exporters declare the shapes that they saw in one trace. ORT believes them, and fails on a run in
which they do not hold. For a state that grows:

    body(float[1] s) => (float[2] s2)    ->    body(float[?] s) => (float[?] s2)
        s2 = Concat(s, v)                          s2 = Concat(s, v)

A value that does not depend on any loop keeps its declaration.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..facts import Fact
from ..records import Rewrite, count, note


def correct(analysis: Analysis, model: ir.Model, loops: list[ir.Node]) -> Iterator[Rewrite]:
    """Redeclare each value that depends on a loop, and count the stale shapes by loop."""
    declarer = _Declarer(analysis, model.graph, loops)
    stale_counts = dict.fromkeys(loops, 0)
    loop_behind: dict[ir.Value, ir.Node] = {}  # For a value that depends on a loop, that loop.

    def first_loop_behind(values: Iterable[ir.Value]) -> ir.Node | None:
        return next((loop_behind[value] for value in values if value in loop_behind), None)

    def redeclare(values: Iterable[ir.Value], loop_node: ir.Node) -> None:
        for value in values:
            if declarer.redeclare(value):
                stale_counts[loop_node] += 1

    def walk(graph: ir.Graph, outer_cause: ir.Node | None) -> None:
        for node in graph:
            # The cause is the loop that this node is, lies within, or depends on.
            cause = node if node in stale_counts else outer_cause
            cause = cause or first_loop_behind(ops.reads(node))
            for subgraph in ops.subgraphs(node):
                if cause is not None:
                    redeclare(subgraph.inputs, cause)
                walk(subgraph, cause)
                cause = cause or first_loop_behind(subgraph.outputs)
            if cause is not None:
                loop_behind.update(dict.fromkeys(node.outputs, cause))
                redeclare(node.outputs, cause)

    walk(model.graph, None)
    for node, stale_count in stale_counts.items():
        if stale_count:
            detail = f"dropped {count(stale_count, 'declared shape')} that need not hold"
            yield note(node, "stale-shape", detail)


class _Declarer:
    """Gives one value at a time the declaration that its facts support."""

    def __init__(self, analysis: Analysis, main: ir.Graph, loops: list[ir.Node]) -> None:
        self._analysis, self._main = analysis, main
        all_ports = [ops.Ports(node) for node in loops if ops.has_plain_body(node)]
        self._pieces = {piece for ports in all_ports for piece in ports.pieces}
        self._needs_rank = _values_whose_rank_is_needed(analysis, all_ports)
        # A Scan's state keeps its shape or the Scan fails, so the initial value's fact will do.
        self._scan_state_facts: dict[ir.Value, Fact] = {}
        for ports in all_ports:
            for initial, result in zip(ports.initials, ports.returned, strict=True):
                if ports.is_scan and analysis[result].shape is None:
                    self._scan_state_facts[result] = analysis[initial]

    def redeclare(self, value: ir.Value) -> bool:
        """Correct a value's declaration, and return whether a declared rank or size had to go."""
        fact, old = self._scan_state_facts.get(value, self._analysis[value]), value.shape
        is_model_output = value.graph is self._main and value.is_graph_output()
        if fact.shape is not None:
            return _declare_proved_shape(self._analysis, value, fact, is_model_output)

        # No rank is proved. The declaration stays unless the rank is known to change as it runs.
        if old is None or not fact.rank_varies:
            return False
        if is_model_output or fact.sequence or value in self._pieces:
            return False
        if value in self._needs_rank:
            value.shape = ir.Shape([None] * len(old))
            return any(isinstance(size, int) for size in old)
        value.shape = None
        return True


def _values_whose_rank_is_needed(analysis: Analysis, all_ports: list[ops.Ports]) -> set[ir.Value]:
    """Return the values whose declared ranks ORT needs, though the analysis cannot prove them.

    ORT needs the rank of each piece of a Loop, and of each output of a Scan's body. It infers that
    from the nearest declarations before them.
    """
    pending: list[ir.Value] = []
    for ports in all_ports:
        pending += ports.results if ports.is_scan else ports.pieces
    needed: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in needed or analysis[value].shape is not None:
            continue
        needed.add(value)
        node = value.producer() or analysis.owner(value.graph)
        if value.shape is None and node is not None:
            pending += [operand for operand in node.inputs if operand is not None]
            pending += [output for graph in ops.subgraphs(node) for output in graph.outputs]
    return needed


def _declare_proved_shape(
    analysis: Analysis, value: ir.Value, fact: Fact, is_model_output: bool
) -> bool:
    """Declare a fact's shape, and return whether a declared rank or size had to go."""
    if fact.sequence:
        if not is_model_output:
            value.shape = None
        return False
    if not isinstance(value.type, ir.TensorType | None):
        return False

    proved, old = fact.shape or (), value.shape
    sizes: list[int | str | ir.SymbolicDim | None] = []
    for size in proved:
        if isinstance(size, int):
            sizes.append(size)
        else:
            # ORT would infer the name of an output's size, but cannot through the Ifs that we add.
            sizes.append(analysis.label(size) if is_model_output else None)

    has_other_rank = old is not None and len(old) != len(proved)
    is_stale = has_other_rank
    old_sizes = () if old is None or has_other_rank else old
    for axis, (declared, size) in enumerate(zip(old_sizes, proved, strict=False)):
        if isinstance(size, int):
            is_stale |= isinstance(declared, int) and declared != size
        elif not isinstance(declared, int):
            # ORT fuses nodes and shares buffers on the strength of a size's name. So a name stays
            # only where it is proved, or on an output, where users see it.
            name = declared.value
            if name is not None and (is_model_output or name == analysis.label(size)):
                sizes[axis] = declared
        elif sym.symbols(size) <= analysis.opaque:
            sizes[axis] = declared  # The analysis only lacks a rule, so nothing speaks against it.
        elif is_model_output and not value.uses():
            sizes[axis] = declared  # No node could be misled by it.
        else:
            is_stale = True
    if not value.is_graph_output():
        # ORT would refuse the model for a node that fails on an empty tensor, even if none runs it.
        sizes = [None if size == 0 else size for size in sizes]
    if fact.dtype is not None:
        value.type, value.shape = value.type or ir.TensorType(fact.dtype), ir.Shape(sizes)
    return is_stale
