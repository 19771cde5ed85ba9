"""Replaces each fusable Loop and Scan by one node that holds its ONNX. This needs no device."""

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.edit import names
from .. import loop
from ..backend import Backend, Lowered, Slower, require_fit
from ..ir.program import NotFusable
from ..lower import functions
from ..lower.blockers import Undecided, accept, unknown_operators
from ..refusal import Kind, Name, Refusal, format_refusals, invalid
from . import consumers, stored
from .extract import Extract, extract
from .unwrap import inlined

LOOPING = "Loop", "Scan", "LinearAttention"
"""ONNX defines the last by a Scan."""


@dataclass(frozen=True)
class Verdict:
    """What became of one Loop or Scan."""

    name: str
    op_type: str
    fused: bool
    reason: str


def holds_loop(node: ir.Node) -> bool:
    return ops.op(node) in LOOPING


def wrap(
    model: ir.Model,
    force: bool = False,
    backend: Backend | None = None,
    ort_runs: Callable[[bytes], bool] = lambda _: True,
) -> list[Verdict]:
    """Wraps in place, outermost first.

    Without `force`, a loop is left if `backend` expects it to be faster step by step at every size,
    and `ort_runs` its stored form.
    """
    if not any(map(holds_loop, model.graph.all_nodes())):
        return []
    wrapper = _Wrapper(model, Analysis.of(model), force, backend, ort_runs)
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
    ort_runs: Callable[[bytes], bool]

    def visit(self, graph: ir.Graph, only: Iterable[ir.Node] = ()) -> Iterator[Verdict]:
        for node in only or graph:
            if ops.is_loop(node):
                try:
                    cut, data = self._cut(node)
                except NotFusable as reason:
                    yield Verdict(node.name or "", node.op_type, False, str(reason))
                else:
                    for inner in filter(ops.is_loop, ops.nodes_within(node)):
                        why = "" if inner is node else f"inside the fused node {node.name!r}"
                        yield Verdict(inner.name or "", inner.op_type, True, why)
                    _replace(
                        graph, node, cut, self.analysis, stored.Context(data, force=self.force)
                    )
                    continue
            elif holds_loop(node):
                yield from self._visit_definition(graph, node)
            if ops.op(node) in ("If", "Loop", "Scan"):
                for inner_graph in ops.subgraphs(node):
                    yield from self.visit(inner_graph)
                continue
            # ORT may copy such a graph into a function, which does not import our domain.
            detail = "it is inside {}, which ORT expands"
            why = format_refusals([Refusal(Kind.INSIDE_FUNCTION, detail, (Name.of(node),))])
            for inner in filter(holds_loop, [*ops.nodes_within(node)][1:]):
                yield Verdict(inner.name or "", inner.op_type, False, why)

    def _visit_definition(self, graph: ir.Graph, node: ir.Node) -> list[Verdict]:
        """Puts the nodes that define an operator in its place, if their loop fuses."""
        name, opset = node.name or node.op_type, self.model.opset_imports.get("", 0)
        try:
            if not functions.is_function(node, opset):
                raise invalid(f"opset {opset} has no such operator")
            data, _ = functions.proto_of(node, self.analysis.inputs(node), opset)
        except Refusal as refusal:
            return [Verdict(name, node.op_type, False, format_refusals([refusal]))]
        body = ir.from_proto(onnx.GraphProto.FromString(data))
        for inner in body.all_nodes():
            inner.name = name if ops.is_loop(inner) else f"{name}/{inner.op_type}"
        nodes, results = inlined(body, [*filter(None, node.inputs)])
        graph.insert_before(node, nodes)
        for new in nodes:
            self.analysis.visit(new)
        verdicts = [replace(v, op_type=node.op_type) for v in self.visit(graph, nodes)]
        if not all(verdict.fused for verdict in verdicts):
            for new in reversed(nodes):
                ops.discard(new)
            return verdicts
        for old, result in zip(node.outputs, results, strict=True):
            if old.name:
                ops.take_over(old, result)
        ops.discard(node)
        return verdicts

    def _cut(self, node: ir.Node) -> tuple[Extract, bytes]:
        if ops.has_plain_body(node) and (after := consumers.moving_in(node, self.analysis)):
            with suppress(NotFusable):
                return self._try(node, after)
        return self._try(node, {})

    def _try(self, node: ir.Node, after: dict[ir.Value, list[ir.Node]]) -> tuple[Extract, bytes]:
        opset = self.model.opset_imports[""]
        accept(node, opset)
        cut = extract(node, self.analysis, opset, self.model.ir_version, after)
        data = ir.to_proto(cut.model).SerializeToString()
        lowered = loop.parse(data).declared
        if isinstance(lowered, Undecided):
            lowered = None
        if isinstance(lowered, NotFusable):
            listed = [format_refusals(cut.problems), *lowered.args]
            raise NotFusable("; ".join(filter(None, listed)))
        if reasons := cut.problems + unknown_operators(node, opset):
            raise NotFusable(format_refusals(reasons))
        if after and not lowered:
            raise NotFusable("only lowering can tell whether the nodes after it fit")
        if lowered and self.backend:
            weights = {k for k, x in enumerate(cut.inputs) if ops.is_constant(x)}
            try:
                _refuse_if_always_slower(self.backend, lowered, weights, force=self.force)
            except Slower:
                if self.ort_runs(data):
                    raise
        return cut, data


def _refuse_if_always_slower(
    backend: Backend, lowered: Lowered, weights: Set[int], *, force: bool
) -> None:
    *larger, smallest = lowered.samples()
    try:
        require_fit(backend, lowered, smallest, weights, force=force)
    except NotFusable:
        for sizes in larger:
            with suppress(NotFusable):
                require_fit(backend, lowered, sizes, weights, force=force)
                return
        raise


def _replace(
    graph: ir.Graph, node: ir.Node, cut: Extract, analysis: Analysis, context: stored.Context
) -> None:
    fused = stored.make_node(node.name or "", cut.inputs, len(cut.outputs), context)
    graph.insert_before(node, [*cut.nodes, fused])
    for old, new, inside in zip(cut.outputs, fused.outputs, cut.model.graph.outputs, strict=True):
        name = old.name or new.name
        ops.take_over(old, new)
        new.name, new.type, analysis.facts[new] = name, inside.type, analysis[old]
        new.shape = _shape_to_declare(new, analysis)
    read = [value for old in (node, *cut.moved) for value in ops.reads(old)]
    for old_node in *reversed(cut.moved), node:
        ops.discard(old_node)
    _sweep(read)


def _shape_to_declare(value: ir.Value, analysis: Analysis) -> ir.Shape | None:
    """ORT infers nothing through our node. A Scan further on needs ranks, and a caller names."""
    proved, old, public = analysis[value].shape, value.shape, value.is_graph_output()
    if proved is None:
        return old if public or old is None else ir.Shape([None] * len(old))
    declared = old if public and old is not None and len(old) == len(proved) else None
    sizes: list[int | str | ir.SymbolicDim | None] = []
    for k, size in enumerate(proved):
        given = declared[k] if declared is not None else ir.SymbolicDim(None)
        said = isinstance(given, int) or given.value is not None
        name = given if said else analysis.label(size) if public else None
        sizes.append(size if isinstance(size, int) else name)
    return ir.Shape(sizes)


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
