"""The `scan-axes` rule folds the Transposes and reversals beside a Scan into its attributes.

    t = Transpose(x, perm=[1, 0, 2])
    u = Scan(t[::-1])                   ->    y = Scan(x, scan_input_axes=[1],
    y = Transpose(u, perm=[1, 0, 2])                   scan_input_directions=[1],
                                                       scan_output_axes=[1])

Our Transpose helper then moves the data, or a fused kernel reads and writes them where they lie.
A Transpose can be folded only if it moves the scanned axis and keeps the others in order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop
from ..edit.build import Builder
from ..records import Rewrite, count, note


@dataclass
class _Traversal:
    """How a Scan walks one input or output. It is updated as each node is folded."""

    axis: int
    direction: int
    """This is 0 for forwards and 1 for backwards, as in ONNX."""
    folded_nodes: int = 0
    refusal: str | None = None
    """Why the next Transpose could not be folded, if there is one."""

    def reverse(self) -> None:
        self.direction = 1 - self.direction


def fold(analysis: Analysis, scan: ir.Node) -> Iterator[Rewrite]:
    """Fold what can be folded on each scanned input and scan output. A Loop is left alone."""
    if scan.op_type != "Scan":
        return
    layout = ops.ScanLayout.of(scan)
    inputs = list(map(_Traversal, layout.input_axes, layout.input_directions))
    outputs = list(map(_Traversal, layout.output_axes, layout.output_directions))
    for index, traversal in enumerate(inputs, layout.states):
        _fold_input(analysis, scan, index, traversal)
    for output, traversal in zip(scan.outputs[layout.states :], outputs, strict=True):
        _fold_output(analysis, scan, output, traversal)

    if folded := sum(traversal.folded_nodes for traversal in inputs + outputs):
        for side, traversals in ("input", inputs), ("output", outputs):
            if traversals:
                axes, directions = [x.axis for x in traversals], [x.direction for x in traversals]
                scan.attributes.add(ir.AttrInt64s(f"scan_{side}_axes", axes))
                scan.attributes.add(ir.AttrInt64s(f"scan_{side}_directions", directions))
        detail = f"folded {count(folded, 'node')} into its axes and directions"
        yield note(scan, "scan-axes", detail)
    for reason in sorted({x.refusal for x in inputs + outputs if x.refusal}):
        yield note(scan, "scan-axes", reason, made=False)


def _fold_input(analysis: Analysis, scan: ir.Node, index: int, traversal: _Traversal) -> None:
    """Have a Scan's input `index` skip the Transposes and reversals that produce it."""
    while True:
        value = scan.inputs[index]
        producer = None if value is None else ops.source(value).producer()
        if producer is None:
            return
        if analysis.enclosing_loop(producer.graph) is not analysis.enclosing_loop(scan.graph):
            return  # The producer runs less often than the Scan, so folding it would add work.
        if not producer.inputs or analysis[producer.inputs[0]].shape is None:
            return  # ORT may know the ranks in the body only through the producer.

        perm = _permutation(analysis, producer)
        if _reverses(analysis, producer, traversal.axis):
            traversal.reverse()
        elif not -len(perm) <= traversal.axis < len(perm):
            return
        elif not _moves_only(perm, perm[traversal.axis]):
            traversal.refusal = "a Transpose before it also reorders the other axes"
            return
        elif _has_other_readers(producer, scan):
            traversal.refusal = "a Transpose before it has other readers"
            return
        else:
            traversal.axis = perm[traversal.axis]
            _measure_before_transpose(analysis, producer, perm)
        scan.replace_input_with(index, producer.inputs[0])
        traversal.folded_nodes += 1


def _fold_output(
    analysis: Analysis, scan: ir.Node, output: ir.Value, traversal: _Traversal
) -> None:
    """Have a scan output stand for the result of the Transposes and reversals that follow it."""
    last = output
    while (reader := _sole_reader(last)) is not None and reader.graph is scan.graph:
        perm = _permutation(analysis, reader)
        has_axis = -len(perm) <= traversal.axis < len(perm)
        if _reverses(analysis, reader, traversal.axis):
            traversal.reverse()
            traversal.folded_nodes += 1
        elif has_axis and _moves_only(perm, traversal.axis % len(perm)):
            traversal.axis = perm.index(traversal.axis % len(perm))
            traversal.folded_nodes += 1
        elif ops.op(reader) != "Identity":
            if perm:
                traversal.refusal = "a Transpose after it also reorders the other axes"
            break
        last = reader.outputs[0]
    if last is not output:
        output.type, output.shape = last.type or output.type, last.shape
        analysis.facts[output] = analysis[last]
        loop.replace(analysis, last, output)


def _sole_reader(value: ir.Value) -> ir.Node | None:
    """Return the only node that needs a value, if that node takes it as its first input."""
    readers = [node for node in value.consumers() if ops.is_used(*node.outputs)]
    if len(readers) != 1 or value.is_graph_output() or readers[0].inputs[0] is not value:
        return None
    return readers[0]


def _has_other_readers(transpose: ir.Node, scan: ir.Node) -> bool:
    """Return whether a Transpose would still have to run if the Scan did not read it."""
    output = transpose.outputs[0]
    return output.is_graph_output() or any(
        node is not scan
        and ops.op(node) not in ("Shape", "Identity")
        and ops.is_used(*node.outputs)
        for node in output.consumers()
    )


def _permutation(analysis: Analysis, node: ir.Node) -> list[int]:
    """Return a Transpose's permutation. It is empty for any other node, or if it is unknown."""
    if ops.op(node) != "Transpose":
        return []
    rank = analysis[node.outputs[0]].rank or 0
    return list(ops.attribute(node, "perm") or reversed(range(rank)))


def _moves_only(perm: list[int], axis: int) -> bool:
    """Return whether a permutation keeps all of its input's axes but `axis` in their order."""
    others = [k for k in perm if k != axis]
    return others == sorted(others)


def _reverses(analysis: Analysis, node: ir.Node, axis: int) -> bool:
    """Return whether a node is a Slice that reverses all of `axis` and does nothing else."""
    if ops.op(node) != "Slice":
        return False
    shape = analysis[node.inputs[0]].shape
    if not shape or shape != analysis[node.outputs[0]].shape:
        return False
    try:
        ranges = slice_ranges(node, analysis.inputs(node))
        taken = ranges.pop(ops.axis(axis, len(shape)), None)
    except ops.Unknown:
        return False
    return taken is not None and taken.step == -1 and not ranges


def _measure_before_transpose(analysis: Analysis, transpose: ir.Node, perm: list[int]) -> None:
    """Have each Shape of a Transpose's result read its input, so that the Transpose can go."""
    for reader in transpose.outputs[0].consumers():
        if ops.op(reader) == "Shape":
            build = Builder.before(analysis, reader)
            axes = perm[ops.attribute(reader, "start", 0) : ops.attribute(reader, "end")]
            sizes = build.op("Gather", build.op("Shape", transpose.inputs[0]), build.constant(axes))
            loop.replace(analysis, reader.outputs[0], sizes)
