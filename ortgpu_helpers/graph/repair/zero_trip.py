"""After no iterations, ORT gives a Loop's scan output 0 for each size that is not declared."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder
from ..records import Rewrite, count, note
from . import pieces

_RESTORES = "The shape of a scan output after no iterations."


def restore(analysis: Analysis, node: ir.Node, declared: pieces.Declared) -> Iterator[Rewrite]:
    if sym.le(1, analysis.loops[node].trips):
        return
    restored, before, ports = 0, Builder.before(analysis, node), ops.Ports(node)
    for output, piece in zip(ports.stacks, ports.pieces, strict=True):
        readers = output.uses()
        if not ops.is_used(output) or any(use.node.doc_string == _RESTORES for use in readers):
            continue
        result = _restored(before, node, output, piece, declared)
        if result is not output:
            for reader in {*output.consumers()} - {use.node for use in readers}:
                reader.doc_string = _RESTORES
            analysis.facts[result] = analysis[output]
            loop.wrap(analysis, output, readers, result)
            output.shape = None
            loop.declare(output, analysis[output])
            restored += 1
    if restored:
        detail = f"the piece's shape is restored to {count(restored, 'scan output')} if empty"
        yield note(node, "zero-trip", detail)


def _restored(
    before: Builder, node: ir.Node, output: ir.Value, piece: ir.Value, declared: pieces.Declared
) -> ir.Value:
    analysis, build = before.analysis, Builder.after(before.analysis, node)
    found = pieces.sizes(before, node, piece, declared)
    # Reshape keeps a size that is given as 0. ORT itself knows those that the piece declares.
    pairs = itertools.zip_longest(found or (), piece.shape or ())
    sizes = [0, *(0 if x is None or (isinstance(x, int) and x == y) else x for x, y in pairs)]
    result = output
    if any(sizes):
        target = before.target(sizes)
        if any(isinstance(x, int) and x for x in sizes):  # That it was declared proves nothing.
            target = build.op("Mul", target, build.is_zero(build.length(output, 0)))
        result = build.op("Reshape", output, target)
    if (found is None or None in found) and (trial := pieces.Trial.of(analysis, node, piece)):
        length, rest = build.length(output, 0), build.slice(build.op("Shape", result), 0, 1, END)
        result = build.reshape_as(result, [length, trial.shape(build, length, rest)])
    return result
