"""ORT believes declared shapes. Those in each loop and after it become what is proved."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..facts import Fact
from ..records import Rewrite, count, note


def correct(analysis: Analysis, model: ir.Model, found: list[ir.Node]) -> Iterator[Rewrite]:
    cause: dict[ir.Value, ir.Node] = {}
    loops, stale = set(found), dict.fromkeys(found, 0)
    ports = [ops.Ports(node) for node in found if ops.has_plain_body(node)]
    pieces = {piece for each in ports for piece in each.pieces}
    ranked = _sources_of_ranks(analysis, ports)
    # A Scan's state keeps its shape, or the Scan fails.
    rigid = {
        result: analysis[initial]
        for each in ports
        for initial, result in zip(each.initials, each.returned, strict=True)
        if each.is_scan and analysis[result].shape is None
    }

    def redeclare(value: ir.Value) -> bool:
        fact, old = rigid.get(value, analysis[value]), value.shape
        public = value.graph is model.graph and value.is_graph_output()
        if fact.shape is not None:
            return _declare(analysis, value, fact, public)
        if old is not None and fact.unsteady and not (public or fact.sequence or value in pieces):
            value.shape = ir.Shape([None] * len(old)) if value in ranked else None
        return value.shape is not old and (
            value.shape is None or any(isinstance(x, int) for x in old or ())
        )

    def walk(graph: ir.Graph, within: ir.Node | None) -> None:
        for node in graph:
            reason = node if node in loops else within
            reason = reason or next((cause[v] for v in ops.reads(node) if v in cause), None)
            for inner in ops.subgraphs(node):
                if reason is not None:
                    stale[reason] += sum(map(redeclare, inner.inputs))
                walk(inner, reason)
                reason = reason or next((cause[v] for v in inner.outputs if v in cause), None)
            if reason is not None:
                cause.update(dict.fromkeys(node.outputs, reason))
                stale[reason] += sum(map(redeclare, node.outputs))

    walk(model.graph, None)
    for node, number in stale.items():
        if number:
            detail = f"dropped {count(number, 'declared shape')} that need not hold"
            yield note(node, "stale-shape", detail)


def _sources_of_ranks(analysis: Analysis, loops: list[ops.Ports]) -> set[ir.Value]:
    """The values whose declared ranks ORT needs, for a scan output or anything in a Scan."""
    work = [x for each in loops for x in (each.results if each.is_scan else each.pieces)]
    found: set[ir.Value] = set()
    while work:
        value = work.pop()
        if value in found or analysis[value].shape is not None:
            continue
        found.add(value)
        node = value.producer() or analysis.owner(value.graph)
        if value.shape is None and node is not None:
            work += filter(None, node.inputs)
            work += [result for graph in ops.subgraphs(node) for result in graph.outputs]
    return found


def _declare(analysis: Analysis, value: ir.Value, fact: Fact, public: bool) -> bool:
    """Declare what is proved. Returns whether a declared rank or size had to go."""
    shape, old = fact.shape or (), value.shape
    if not isinstance(value.type, ir.TensorType | None) or fact.sequence:
        value.shape = None if fact.sequence and not public else old
        return False
    # ORT would infer an output's sizes and their names, but cannot through our Ifs.
    sizes: list[int | str | ir.SymbolicDim | None] = [
        x if isinstance(x, int) else analysis.label(x) if public else None for x in shape
    ]
    stale = old is not None and len(old) != len(sizes)
    for k, (declared, size) in enumerate(zip(() if stale else old or (), shape, strict=False)):
        if isinstance(size, int):
            stale |= isinstance(declared, int) and size != declared
        elif not isinstance(declared, int):
            # ORT fuses nodes and shares buffers on the strength of these names.
            if declared.value is not None and (public or declared.value == analysis.label(size)):
                sizes[k] = declared
        elif sym.symbols(size) <= analysis.opaque or (public and not value.uses()):
            sizes[k] = declared
        else:
            stale = True
    if fact.dtype is not None:
        value.type, value.shape = value.type or ir.TensorType(fact.dtype), ir.Shape(sizes)
    return stale
