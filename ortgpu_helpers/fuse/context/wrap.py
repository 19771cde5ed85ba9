"""Replaces each fusable Loop and Scan by one node that holds its ONNX. This needs no device."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.edit import names
from ..cuda.variants import Compiled
from ..ir.program import NotFusable
from ..lower import accept
from . import stored
from .extract import Extract, extract


@dataclass(frozen=True)
class Verdict:
    """What became of one Loop or Scan."""

    name: str
    op_type: str
    fused: bool
    reason: str


def wrap(model: ir.Model, force: bool = False) -> list[Verdict]:
    """Wraps in place, outermost first. With `force`, also where step by step should be faster."""
    if not any(map(ops.is_loop, model.graph.all_nodes())):
        return []
    analysis = Analysis(model.opset_imports)
    analysis.run(model.graph)
    verdicts = list(_visit(model, model.graph, analysis, force))
    if any(verdict.fused for verdict in verdicts):
        model.opset_imports.setdefault("com.microsoft", 1)
        names.make_unique(model)
    return verdicts


def _visit(model: ir.Model, graph: ir.Graph, analysis: Analysis, force: bool) -> Iterator[Verdict]:
    for node in graph:
        if ops.is_loop(node):
            try:
                cut = _try(model, node, analysis, force)
            except (NotFusable, ops.Unknown) as reason:
                yield Verdict(node.name or "", node.op_type, False, str(reason))
            else:
                for inner in filter(ops.is_loop, ops.nodes_within(node)):
                    reason_text = "" if inner is node else f"inside the fused node {node.name!r}"
                    yield Verdict(inner.name or "", inner.op_type, True, reason_text)
                _replace(graph, node, cut, analysis, force)
                continue
        for inner_graph in ops.subgraphs(node):
            yield from _visit(model, inner_graph, analysis, force)


def _try(model: ir.Model, node: ir.Node, analysis: Analysis, force: bool) -> Extract:
    opset = model.opset_imports[""]
    accept(node, opset)
    cut = extract(node, analysis, opset, model.ir_version)
    if all(value.shape is not None for value in cut.model.graph.inputs):
        compiled = Compiled(cut.model, None)
        if not force:
            compiled.refuse_if_slower(compiled.usual())
    return cut


def _replace(graph: ir.Graph, node: ir.Node, cut: Extract, analysis: Analysis, force: bool) -> None:
    context = stored.Context(ir.to_proto(cut.model).SerializeToString(), force=force)
    fused = stored.make_node(node.name or "", cut.inputs, len(cut.outputs), context)
    graph.insert_before(node, [*cut.nodes, fused])
    for old, new, inside in zip(cut.outputs, fused.outputs, cut.model.graph.outputs, strict=True):
        name, rank = old.name or new.name, analysis[old].rank
        ops.take_over(old, new)
        new.name, new.type, analysis.facts[new] = name, inside.type, analysis[old]
        if not new.is_graph_output() or new.shape is None:
            # ORT infers nothing through this node, and a Scan further on needs the ranks.
            sizes = analysis[old].shape or ()
            sure = [size if isinstance(size, int) else None for size in sizes]
            new.shape = None if rank is None else ir.Shape(sure)
    read = ops.reads(node)
    ops.discard(node)
    _sweep(read)


def _sweep(waiting: list[ir.Value]) -> None:
    """Drops the constants and shape arithmetic that only the loop read."""
    while waiting:
        value = waiting.pop()
        node, graph = value.producer(), value.graph
        outputs = [value] if node is None else node.outputs
        if graph is None or any(out.uses() or out.is_graph_output() for out in outputs):
            continue
        if node is not None and node.graph is not None:
            waiting += filter(None, node.inputs if ops.op(node) != "Shape" else ())
            ops.discard(node)
        elif isinstance(graph, ir.Graph) and value.name and ops.initializer(value) is not None:
            del graph.initializers[value.name]
