"""Replaces each fusable Loop and Scan by one fused node that stores its ONNX.

    Before:  y = Loop(n, "", x) { ... reads the outer weight w ... }
    After:   y = EPContext(carrier of n, x, w)

`wrap` takes a model, changes it in place, and gives a `Verdict` for every loop. To decide, it
extracts the loop (see `extract`, which explains carriers) and lowers it. That needs no device.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from ...graph import ops
from ...graph.analysis import Analysis
from ...graph.edit import names
from .. import survey
from ..backend import Backend
from ..ir.program import NotFusable
from ..lower import functions
from ..lower.blockers import accept, unknown_operators
from ..refusal import Kind, Name, Refusal, format_refusals, invalid
from . import consumers, stored
from .extract import Extract, extract
from .unwrap import take_apart

_LOOPING_OPERATORS = ("Loop", "Scan", "LinearAttention")  # ONNX defines the last by a Scan.


@dataclass(frozen=True)
class Verdict:
    """Whether one loop was fused."""

    name: str
    op_type: str
    fused: bool
    reason: str
    """Why it was not. For a loop that was fused as part of another, this names the other."""


def wrap(
    model: ir.Model,
    force: bool = False,
    backend: Backend | None = None,
    ort_runs: Callable[[bytes], bool] = lambda _: True,
    remember: bool = False,
) -> list[Verdict]:
    """Wrap a model's loops in place, outermost first, and return a verdict for each.

    Without `force`, a loop is left alone if `backend` expects ORT to be faster at every size.
    `ort_runs` says whether ORT can run a stored loop at all. One that it cannot is fused anyway.
    With `remember`, what lowering shows is kept on disk for later processes.
    """
    if not any(map(_is_looping, model.graph.all_nodes())):
        return []
    wrapper = _Wrapper(model, Analysis.of(model), force, backend, ort_runs, remember)
    verdicts = list(wrapper.visit(model.graph))
    if any(verdict.fused for verdict in verdicts):
        model.opset_imports.setdefault("com.microsoft", 1)  # the domain of EPContext
        names.make_unique(model)
    return verdicts


def _is_looping(node: ir.Node) -> bool:
    return ops.op(node) in _LOOPING_OPERATORS


@dataclass(frozen=True)
class _Wrapper:
    """The walk over one model. The fields are the arguments of `wrap`, and the model's analysis."""

    model: ir.Model
    analysis: Analysis
    force: bool
    backend: Backend | None
    ort_runs: Callable[[bytes], bool]
    remember: bool

    def visit(self, nodes: Iterable[ir.Node]) -> Iterator[Verdict]:
        """Wrap the loops among these nodes, and look for further ones inside those that remain."""
        for node in nodes:
            if ops.is_loop(node):
                yield from self._visit_loop(node)
            elif ops.op(node) == "If":
                yield from self._visit_subgraphs(node)
            elif _is_looping(node):
                yield from self._visit_definition(node)
            else:
                yield from _refuse_nested_loops(node)

    def _visit_subgraphs(self, node: ir.Node) -> list[Verdict]:
        return [verdict for graph in ops.subgraphs(node) for verdict in self.visit(graph)]

    def _visit_loop(self, node: ir.Node) -> list[Verdict]:
        """Fuse a Loop or a Scan with all that it contains, or else try the loops inside it."""
        try:
            extracted, data = self._extract_best(node)
        except NotFusable as reason:
            verdicts = [Verdict(node.name or "", node.op_type, False, str(reason))]
        else:
            verdicts = []
            for inner in filter(ops.is_loop, ops.nodes_within(node)):
                remark = "" if inner is node else f"inside the fused node {node.name!r}"
                verdicts.append(Verdict(inner.name or "", inner.op_type, True, remark))
            _replace_loop(node, extracted, self.analysis, stored.Context(data, force=self.force))
            return verdicts
        return verdicts + self._visit_subgraphs(node)

    def _visit_definition(self, node: ir.Node) -> list[Verdict]:
        """Replace an operator by the nodes that ONNX defines it with, if their loop fuses."""
        name, opset = node.name or node.op_type, self.model.opset_imports.get("", 0)
        try:
            if not functions.is_function(node, opset):
                raise invalid(f"opset {opset} has no such operator")
            data, _ = functions.proto_of(node, self.analysis.inputs(node), opset)
        except Refusal as refusal:
            return [Verdict(name, node.op_type, False, format_refusals([refusal]))]
        definition = ir.from_proto(onnx.GraphProto.FromString(data))
        for inner in definition.all_nodes():
            inner.name = name if ops.is_loop(inner) else f"{name}/{inner.op_type}"
        nodes, results = take_apart(definition, [*filter(None, node.inputs)])
        ops.home(node).insert_before(node, nodes)
        for new in nodes:
            self.analysis.visit(new)
        verdicts = [replace(verdict, op_type=node.op_type) for verdict in self.visit(nodes)]
        if all(verdict.fused for verdict in verdicts):
            for old, result in zip(node.outputs, results, strict=True):
                if old.name:
                    ops.take_over(old, result)
            ops.discard(node)
        else:
            for new in reversed(nodes):
                ops.discard(new)
        return verdicts

    def _extract_best(self, node: ir.Node) -> tuple[Extract, bytes]:
        """Extract a loop with the nodes that rearrange its outputs or, failing that, alone."""
        chains = consumers.to_absorb(node, self.analysis) if ops.has_plain_body(node) else {}
        if chains:
            with suppress(NotFusable):
                return self._extract(node, chains)
        return self._extract(node, {})

    def _extract(
        self, node: ir.Node, chains: dict[ir.Value, list[ir.Node]]
    ) -> tuple[Extract, bytes]:
        """Return a loop's extract and its serialised model. Raise `NotFusable` to leave it be."""
        opset = self.model.opset_imports[""]
        accept(node, opset)
        extracted = extract(node, self.analysis, opset, self.model.ir_version, chains)
        data = ir.to_proto(extracted.model).SerializeToString()
        outline = survey.declared(data, remember=self.remember)
        if isinstance(outline, str):
            reports = [format_refusals(extracted.refusals), outline]
            raise NotFusable("; ".join(filter(None, reports)))
        refusals = extracted.refusals + unknown_operators(node, opset)
        if refusals:
            raise NotFusable(format_refusals(refusals))
        if chains and not outline:
            raise NotFusable("only lowering can tell whether the nodes after it fit")
        if outline and self.backend:
            weights = {k for k, value in enumerate(extracted.inputs) if ops.is_constant(value)}
            misfit = survey.misfit(
                data, self.backend, weights, force=self.force, remember=self.remember
            )
            if misfit and (not misfit.is_only_slower or self.ort_runs(data)):
                raise NotFusable(misfit.reason)
        return extracted, data


def _refuse_nested_loops(node: ir.Node) -> list[Verdict]:
    """Refuse the loops inside an operator such as SequenceMap.

    ORT may copy such an operator's graph into a function that does not import EPContext's domain.
    """
    loops = [inner for inner in ops.nodes_within(node)[1:] if _is_looping(inner)]
    if not loops:
        return []
    refusal = Refusal(Kind.INSIDE_FUNCTION, "it is inside {}, which ORT expands", (Name.of(node),))
    reason = format_refusals([refusal])
    return [Verdict(inner.name or "", inner.op_type, False, reason) for inner in loops]


def _replace_loop(
    node: ir.Node, extracted: Extract, analysis: Analysis, context: stored.Context
) -> None:
    """Put a fused node in a loop's place, and remove the nodes that it makes needless."""
    fused = stored.make_node(node.name or "", extracted.inputs, len(extracted.outputs), context)
    ops.home(node).insert_before(node, [*extracted.prologue, fused])
    inner_outputs = extracted.model.graph.outputs
    for old, new, inner in zip(extracted.outputs, fused.outputs, inner_outputs, strict=True):
        name = old.name or new.name
        ops.take_over(old, new)
        analysis.facts[new] = analysis[old]
        new.name = name
        new.type = inner.type
        new.shape = _shape_to_declare(new, analysis)
    replaced = [node, *extracted.absorbed]
    operands = [value for old_node in replaced for value in ops.reads(old_node)]
    for old_node in reversed(replaced):
        ops.discard(old_node)
    _remove_dead_producers(operands)


def _shape_to_declare(value: ir.Value, analysis: Analysis) -> ir.Shape | None:
    """Return the shape to declare for a fused node's output, as ORT infers none through it.

    A later Scan needs the rank. A graph's output also keeps the names of its sizes, for the caller.
    """
    proved, declared, is_output = analysis[value].shape, value.shape, value.is_graph_output()
    if proved is None:
        return declared if is_output or declared is None else ir.Shape([None] * len(declared))
    if declared is None or len(declared) != len(proved):
        declared = ir.Shape([None] * len(proved))
    dims: list[int | str | ir.SymbolicDim | None] = []
    for size, declared_dim in zip(proved, declared, strict=True):
        if isinstance(size, int):
            dims.append(size)
        elif not is_output:
            dims.append(None)
        elif isinstance(declared_dim, int) or declared_dim.value is not None:
            dims.append(declared_dim)
        else:
            dims.append(analysis.label(size))
    return ir.Shape(dims)


def _remove_dead_producers(worklist: list[ir.Value]) -> None:
    """Remove the constants and the nodes behind these values, where nothing reads them any more.

    This stops at a Shape, and so never removes a tensor of which only the shape was read.
    """
    while worklist:
        value = worklist.pop()
        node, graph = value.producer(), value.graph
        outputs = [value] if node is None else node.outputs
        if graph is None or ops.is_used(*outputs):
            continue
        if node is not None and node.graph is not None:
            if ops.op(node) != "Shape":
                worklist += filter(None, node.inputs)
            ops.discard(node)
        elif isinstance(graph, ir.Graph) and value.name and ops.initializer(value) is not None:
            del graph.initializers[value.name]
