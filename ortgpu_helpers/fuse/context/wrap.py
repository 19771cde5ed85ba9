"""Replaces each fusable Loop and Scan by one node that holds its ONNX. This needs no device."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.edit import names
from .. import loop
from ..backend import Backend, Lowered, choose
from ..ir.program import NotFusable
from ..lower.blockers import accept, refusal, unknown_operators
from . import consumers, stored
from .extract import Extract, extract


@dataclass(frozen=True)
class Verdict:
    """What became of one Loop or Scan."""

    name: str
    op_type: str
    fused: bool
    reason: str


def wrap(model: ir.Model, force: bool = False, backend: Backend | None = None) -> list[Verdict]:
    """Wraps in place, outermost first.

    A loop is left if `backend` expects it to be faster step by step at every size, unless `force`.
    """
    if not any(map(ops.is_loop, model.graph.all_nodes())):
        return []
    wrapper = _Wrapper(model, Analysis.of(model), force, backend)
    verdicts = list(wrapper.visit(model.graph))
    if any(verdict.fused for verdict in verdicts):
        model.opset_imports.setdefault("com.microsoft", 1)
        names.make_unique(model)
    return verdicts


@dataclass(frozen=True)
class _Wrapper:
    model: ir.Model
    analysis: Analysis
    force: bool
    backend: Backend | None

    def visit(self, graph: ir.Graph) -> Iterator[Verdict]:
        for node in graph:
            if ops.is_loop(node):
                try:
                    cut, data = self._cut(node)
                except (NotFusable, ops.Unknown) as reason:
                    yield Verdict(node.name or "", node.op_type, False, str(reason))
                else:
                    for inner in filter(ops.is_loop, ops.nodes_within(node)):
                        why = "" if inner is node else f"inside the fused node {node.name!r}"
                        yield Verdict(inner.name or "", inner.op_type, True, why)
                    _replace(
                        graph, node, cut, self.analysis, stored.Context(data, force=self.force)
                    )
                    continue
            for inner_graph in ops.subgraphs(node):
                yield from self.visit(inner_graph)

    def _cut(self, node: ir.Node) -> tuple[Extract, bytes]:
        if ops.has_plain_body(node) and (after := consumers.moving_in(node, self.analysis)):
            with suppress(NotFusable, ops.Unknown):
                return self._try(node, after)
        return self._try(node, {})

    def _try(self, node: ir.Node, after: dict[ir.Value, list[ir.Node]]) -> tuple[Extract, bytes]:
        opset = self.model.opset_imports[""]
        accept(node, opset)
        unknown = unknown_operators(node)
        try:
            cut = extract(node, self.analysis, opset, self.model.ir_version, after)
        except (NotFusable, ops.Unknown) as reason:
            raise refusal([*unknown, str(reason)]) from None
        data = ir.to_proto(cut.model).SerializeToString()
        lowered = loop.parse(data).declared
        if isinstance(lowered, NotFusable):
            raise NotFusable(*lowered.args)
        if after and not lowered:
            raise NotFusable("only lowering can tell whether the nodes after it fit")
        if unknown:
            raise refusal(unknown)
        if lowered and self.backend:
            _refuse_if_always_slower(self.backend, lowered, force=self.force)
        return cut, data


def _refuse_if_always_slower(backend: Backend, lowered: Lowered, *, force: bool) -> None:
    *larger, smallest = lowered.samples()
    try:
        choose(backend, lowered, smallest, force=force)
    except NotFusable:
        for sizes in larger:
            with suppress(NotFusable):
                choose(backend, lowered, sizes, force=force)
                return
        raise


def _replace(
    graph: ir.Graph, node: ir.Node, cut: Extract, analysis: Analysis, context: stored.Context
) -> None:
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
    read = [value for old in (node, *cut.moved) for value in ops.reads(old)]
    for old_node in *reversed(cut.moved), node:
        ops.discard(old_node)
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
