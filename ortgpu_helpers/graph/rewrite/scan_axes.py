"""Folding the Transposes and reversals beside a Scan into its axes and directions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..analysis.infer import slice_ranges
from ..edit import loop
from ..edit.build import Builder
from ..records import Rewrite, count, note


def _permutation(analysis: Analysis, node: ir.Node) -> list[int]:
    return list(ops.attribute(node, "perm") or range(analysis[node.outputs[0]].rank or 0)[::-1])


def _moves_only(perm: list[int], axis: int) -> bool:
    """Whether the input's other axes keep their order."""
    others = [k for k in perm if k != axis]
    return others == sorted(others)


def _reverses(analysis: Analysis, node: ir.Node, axis: int) -> bool:
    shape = analysis[node.inputs[0]].shape if ops.op(node) == "Slice" else None
    if shape and shape == analysis[node.outputs[0]].shape:
        with contextlib.suppress(ops.Unknown):
            ranges = slice_ranges(node, analysis.inputs(node))
            taken = ranges.pop(ops.axis(axis, len(shape)), None)
            return taken is not None and taken.step == -1 and not ranges
    return False


def fold(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """The helper then does the transposition, or a fused kernel reads and writes in place."""
    if node.op_type != "Scan":
        return
    layout = ops.ScanLayout.of(node)
    inputs = [[*pair] for pair in zip(layout.input_axes, layout.input_directions, strict=True)]
    outputs = [[*pair] for pair in zip(layout.output_axes, layout.output_directions, strict=True)]
    folded, refused = 0, set()

    for k, way in enumerate(inputs, layout.states):
        while (value := node.inputs[k]) and (before := ops.source(value).producer()):
            perm = _permutation(analysis, before) if ops.op(before) == "Transpose" else []
            others = [
                n
                for n in before.outputs[0].consumers()
                if n is not node and ops.op(n) not in ("Shape", "Identity")
            ]
            if analysis.loop_round(before.graph) is not analysis.loop_round(node.graph):
                break  # It runs less often than the Scan.
            if not before.inputs or analysis[before.inputs[0]].shape is None:
                break  # The body may owe its ranks to it.
            if _reverses(analysis, before, way[0]):
                way[1] ^= 1
            elif not -len(perm) <= way[0] < len(perm):
                break
            elif not _moves_only(perm, perm[way[0]]):
                refused.add("a Transpose before it also reorders the other axes")
                break
            elif (
                any(ops.is_used(*n.outputs) for n in others) or before.outputs[0].is_graph_output()
            ):
                refused.add("a Transpose before it has other readers")
                break
            else:
                way[0] = perm[way[0]]
                _measure_before(analysis, before, perm)
            node.replace_input_with(k, before.inputs[0])
            folded += 1

    for value, way in zip(node.outputs[layout.states :], outputs, strict=True):
        last = value
        while (
            len(readers := [n for n in last.consumers() if ops.is_used(*n.outputs)]) == 1
            and not last.is_graph_output()
        ):
            (after,) = readers
            perm = _permutation(analysis, after) if ops.op(after) == "Transpose" else []
            if after.graph is not node.graph or after.inputs[0] is not last:
                break
            if _reverses(analysis, after, way[0]):
                way[1] ^= 1
            elif -len(perm) <= way[0] < len(perm) and _moves_only(perm, way[0] % len(perm)):
                way[0] = perm.index(way[0] % len(perm))
            elif ops.op(after) != "Identity":
                refused |= {"a Transpose after it also reorders the other axes"} if perm else set()
                break
            last = after.outputs[0]
            folded += after.op_type != "Identity"
        if last is not value:
            value.type, value.shape = last.type or value.type, last.shape
            analysis.facts[value] = analysis[last]
            loop.replace(analysis, last, value)

    if folded:
        for side, ways in (("input", inputs), ("output", outputs)):
            for what, column in zip(("axes", "directions"), zip(*ways, strict=True), strict=False):
                node.attributes.add(ir.AttrInt64s(f"scan_{side}_{what}", column))
        yield note(
            node, "scan-axes", f"folded {count(folded, 'node')} into its axes and directions"
        )
    for reason in sorted(refused):
        yield note(node, "scan-axes", reason, made=False)


def _measure_before(analysis: Analysis, transpose: ir.Node, perm: list[int]) -> None:
    """Have each Shape of a Transpose's result read its input."""
    for reader in transpose.outputs[0].consumers():
        if ops.op(reader) == "Shape":
            build = Builder.before(analysis, reader)
            axes = perm[ops.attribute(reader, "start", 0) : ops.attribute(reader, "end")]
            sizes = build.op("Gather", build.op("Shape", transpose.inputs[0]), build.constant(axes))
            loop.replace(analysis, reader.outputs[0], sizes)
