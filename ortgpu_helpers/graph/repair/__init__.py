"""Changes that make ORT's own Loop and Scan kernels give the answers that ONNX specifies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..edit.build import Builder, Size, new_value
from ..records import Rewrite, count, note
from . import strings
from .empty_scan import guard


def repair(model: ir.Model) -> list[Rewrite]:
    """Repair every Loop and Scan of a model from `io.load`, in place. Repeating it adds nothing."""
    nodes = list(model.graph.all_nodes())
    found = [node for node in nodes if ops.is_loop(node) and "body" in node.attributes]
    if not found:
        return []
    records = []
    for node in [*found, *(node for node in nodes if ops.op(node) == "If")]:
        unnamed, copied = loop.complete(node), _separate_outputs(node, model.opset_imports[""])
        if unnamed and ops.is_loop(node):
            records.append(note(node, "unnamed-output", f"named {count(unnamed, 'output')}"))
        if copied and ops.is_loop(node):
            detail = f"copied {count(copied, 'body output')} that shared another value's memory"
            records.append(note(node, "aliased-output", detail))
    analysis = Analysis.of(model)
    for node in nodes:
        if ops.op(node) == "SplitToSequence" and ops.splits_singly(node, analysis.inputs(node)):
            # Given a split of 1, ORT honours `keepdims` but infers shapes as if it did not.
            node.resize_inputs(1)
            node.outputs[0].shape = None
    records += _correct_declarations(analysis, model, found)
    # A guard may copy its Scan, so the Loops within come first, and then Scans from the outside in.
    for node in found:
        if node.op_type == "Loop" and ops.has_plain_body(node):
            for mend in (_separate_controls, strings.carry, _restore_shapes):
                records += mend(analysis, node)
    for node in found:
        readable = ops.has_plain_body(node) or analysis.opsets[""] < 9
        if node.op_type == "Scan" and readable and (done := guard(analysis, node)):
            records.append(note(node, "empty-scan", done))
    names.make_unique(model)
    return records


def _separate_outputs(node: ir.Node, opset: int) -> int:
    """ORT needs each output of a subgraph to come from a node of its own."""
    copied = 0
    for graph in ops.subgraphs(node):
        seen = set()
        for k, value in enumerate(list(graph.outputs)):
            copyable = opset >= 14 or not isinstance(value.type, ir.SequenceType)
            if copyable and (value in seen or value.producer() is None):
                copy = new_value()
                copy.type, copy.shape = value.type, value.shape
                graph.append(ir.node("Identity", [value], outputs=[copy], name=""))
                graph.outputs[k] = copy
                copied += 1
            seen.add(value)
    return copied


def _separate_controls(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """ORT puts a graph's input in one memory only, but a GPU Loop reads these two on the host."""
    for k, name in enumerate(("trip count", "condition")):
        value = node.inputs[k]
        if value is None or (ops.source(value).producer() and value.graph is node.graph):
            continue
        if not ops.is_constant(value) and ops.source(value) in map(
            ops.source, filter(None, node.inputs[2:])
        ):
            build = Builder.before(analysis, node)  # ORT would remove an Identity.
            node.replace_input_with(k, build.op("Reshape", value, build.op("Shape", value)))
            yield note(node, "aliased-input", f"copied the {name}, which is also a state")


def _correct_declarations(
    analysis: Analysis, model: ir.Model, found: list[ir.Node]
) -> Iterator[Rewrite]:
    """ORT believes declared shapes. Keep those that are proved, in each loop and after it."""
    cause: dict[ir.Value, ir.Node] = {}
    loops, stale = set(found), dict.fromkeys(found, 0)

    def walk(graph: ir.Graph, within: ir.Node | None) -> None:
        for node in graph:
            after = next((cause[v] for v in ops.reads(node) if v in cause), None)
            reason = node if node in loops else within or after
            for inner in ops.subgraphs(node):
                if reason is not None:
                    stale[reason] += sum(_redeclare(analysis, value) for value in inner.inputs)
                walk(inner, reason)
                reason = reason or next((cause[v] for v in inner.outputs if v in cause), None)
            for value in node.outputs if reason is not None else ():
                assert reason is not None
                cause[value] = reason
                stale[reason] += _redeclare(
                    analysis, value, graph is model.graph and value.is_graph_output()
                )

    walk(model.graph, None)
    for node, number in stale.items():
        if number:
            yield note(
                node, "stale-shape", f"dropped {count(number, 'declared shape')} that need not hold"
            )


def _redeclare(analysis: Analysis, value: ir.Value, public: bool = False) -> bool:
    """Declare what is proved. Returns whether a declared rank or size had to go."""
    fact, old = analysis[value], value.shape
    if not isinstance(value.type, ir.TensorType | None) or fact.sequence:
        if fact.sequence and not public:
            value.shape = None
        return False
    if fact.shape is None:
        drop = old is not None and fact.unsteady and not public and not _is_piece(analysis, value)
        value.shape = None if drop else old
        return drop
    sizes: list[int | ir.SymbolicDim | None] = [
        x if isinstance(x, int) else None for x in fact.shape
    ]
    stale = old is not None and len(old) != len(sizes)
    for k, (declared, size) in enumerate(zip(() if stale else old or (), fact.shape, strict=False)):
        if not isinstance(declared, int):
            # ORT fuses nodes and shares buffers on the strength of these names.
            named = declared.value is not None and declared.value == analysis.label(size)
            sizes[k] = declared if public or named else sizes[k]
        elif isinstance(size, int):
            stale |= size != declared
        elif sym.symbols(size) <= analysis.opaque or (public and not value.uses()):
            sizes[k] = declared
        else:
            stale = True
    if fact.dtype is not None and (stale or not public):
        value.type, value.shape = value.type or ir.TensorType(fact.dtype), ir.Shape(sizes)
    return stale


def _is_piece(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a value is stacked, for which ORT needs a rank."""
    owner = None if value.graph is None else analysis.owner(value.graph)
    if owner is None or owner not in analysis.loops:
        return False
    return value in loop.results(owner)[loop.state_count(owner) :]


def _restore_shapes(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """After no iterations, ORT gives a scan output 0 for each size that is not declared."""
    if sym.le(1, analysis.loops[node].trips):
        return
    restored, build, first = 0, Builder.before(analysis, node), loop.state_count(node)
    for output, piece in zip(node.outputs[first:], loop.results(node)[first:], strict=True):
        readers = output.uses()
        if [use.node.doc_string for use in readers] == [_RESTORES]:
            continue
        sizes: list[Size] = [0] * (
            1 + (analysis[piece].rank or 0)
        )  # Reshape keeps a size given as 0.
        for k, size in enumerate(analysis[piece].shape or (), 1):
            if not isinstance(size, int) and not analysis.varies(size, ops.body(node)):
                with contextlib.suppress(ops.Unknown):
                    sizes[k] = build.size(size)
        if any(sizes):
            result = Builder.after(analysis, node).op("Reshape", output, build.target(sizes))
            analysis.facts[result] = analysis[output]
            if (reshape := result.producer()) is not None:
                reshape.doc_string = _RESTORES
            loop.wrap(analysis, output, readers, result)
            loop.declare(output, analysis[output])
            restored += 1
    if restored:
        detail = f"the piece's shape is restored to {count(restored, 'scan output')} if empty"
        yield note(node, "zero-trip", detail)


_RESTORES = "The shape of a scan output after no iterations."
