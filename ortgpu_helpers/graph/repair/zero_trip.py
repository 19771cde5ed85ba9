"""The `zero-trip` repair gives a Loop's scan output its piece's shape after no iterations.

ORT gives such an output 0 for each size that the piece does not declare. Pieces of shape [B, 3]
then stack to [0, 0, 3], where they should give [0, B, 3].

    y = Loop(...)    ->    y = Reshape(Loop(...), [0, B, 0])

Reshape keeps a size that is given as 0, so this changes nothing if the loop did run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, Size
from ..records import Rewrite, count, note
from . import pieces

_MARK = "The shape of a scan output after no iterations."
"""The doc string of this repair's nodes. Saved models keep it, so it is never made twice."""


def restore_shapes(
    analysis: Analysis, loop_node: ir.Node, declared: pieces.Declared
) -> Iterator[Rewrite]:
    """Repair each scan output of a Loop that is not proved to run at least once."""
    if sym.le(1, analysis.loops[loop_node].trips):
        return
    before, ports = Builder.before(analysis, loop_node), ops.Ports(loop_node)
    restored = 0
    for output, piece in zip(ports.stacks, ports.pieces, strict=True):
        old_uses = output.uses()
        if not ops.is_used(output) or any(use.node.doc_string == _MARK for use in old_uses):
            continue
        result = _with_piece_shape(before, loop_node, output, piece, declared)
        if result is output:
            continue
        for new_reader in set(output.consumers()) - {use.node for use in old_uses}:
            new_reader.doc_string = _MARK
        analysis.facts[result] = analysis[output]
        loop.wrap(analysis, output, old_uses, result)
        output.shape = None
        loop.declare(output, analysis[output])
        restored += 1
    if restored:
        detail = f"the piece's shape is restored to {count(restored, 'scan output')} if empty"
        yield note(loop_node, "zero-trip", detail)


def _with_piece_shape(
    before: Builder,
    loop_node: ir.Node,
    output: ir.Value,
    piece: ir.Value,
    declared: pieces.Declared,
) -> ir.Value:
    """Return a scan output reshaped to its piece's sizes, or `output` if ORT needs no help."""
    analysis = before.analysis
    after = Builder.after(analysis, loop_node)
    piece_sizes = pieces.sizes(before, loop_node, piece, declared)

    target: list[Size] = [0]  # A 0 keeps the size that ORT gives.
    for size, declared_size in itertools.zip_longest(piece_sizes or (), piece.shape or ()):
        ort_knows_it = isinstance(size, int) and size == declared_size
        target.append(0 if size is None or ort_knows_it else size)
    result = output
    if any(target):
        shape = before.target(target)
        if any(isinstance(size, int) and size != 0 for size in target):
            # Such a number may be only declared, and false. So it applies only to an empty output.
            shape = after.op("Mul", shape, after.is_zero(after.length(output, 0)))
        result = after.op("Reshape", output, shape)

    if piece_sizes is not None and None not in piece_sizes:
        return result
    dry_run = pieces.DryRun.of(analysis, loop_node, piece)
    if dry_run is None:
        return result
    length = after.length(output, 0)
    sizes_so_far = after.slice(after.op("Shape", result), 0, 1, END)
    return after.reshape_as(result, [length, dry_run.shape(after, length, sizes_so_far)])
