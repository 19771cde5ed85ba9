"""Takes a ScatterND or a ScatterElements, and gives the block of the buffer that it overwrites.

Exporters spell `buffer[:, t] = piece` as a large table of indices, built from Range, Expand and
Concat nodes. The analysis knows a formula for the table's elements. This module evaluates that
formula at a symbolic position, and so recovers `[:, t]` whichever nodes built the table.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import ops
from ..analysis import Analysis
from .counters import iteration_symbol

SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class Write:
    """A block of a buffer. On each axis it has one index, or a *span* of indices from 0.

    For example, `buffer[:b, t, :3]` is `Write((None, t, None), (0, 2), (b, 3))`.
    """

    indices: tuple[Int | None, ...]
    """For each axis of the buffer, its one index, or None where it has a span."""
    span_axes: tuple[int, ...]
    """The axes that have a span, in the order that the piece has them."""
    span_sizes: tuple[Int, ...]
    """The length of each span, which may be less than the buffer's size on that axis."""
    clipped: bool = False
    """Whether an index past the end writes nothing, where it would otherwise be an error."""

    def before_transpose(self, perm: list[int]) -> Write:
        """Return the same block, in the axes that the buffer had before a Transpose by `perm`."""
        indices = tuple(self.indices[perm.index(k)] for k in range(len(perm)))
        return replace(self, indices=indices, span_axes=tuple(perm[k] for k in self.span_axes))

    def is_disjoint_from(self, other: Write) -> bool:
        """Return whether the two blocks have different constant indices on some axis.

        The two must have one sign, as a negative index may name the same place as a positive one.
        """
        return any(
            isinstance(x, int) and isinstance(y, int) and x != y and (x < 0) == (y < 0)
            for x, y in zip(self.indices, other.indices, strict=True)
        )


def locate(analysis: Analysis, node: ir.Node, unit_axis: int | None = None) -> Write | None:
    """Return the block that a scatter overwrites, or None if its indices are not proved a block.

    If `unit_axis` is given, the table of indices is taken to have size 1 on that axis.
    """
    shape, table = analysis[node.inputs[0]].shape, analysis[node.inputs[1]]
    if not shape or not table.shape or ops.attribute(node, "reduction", "none") != "none":
        return None
    # The table has an entry for each position of a grid. An entry of ScatterND is a row of indices.
    grid = table.shape[:-1] if node.op_type == "ScatterND" else table.shape
    grid = tuple(1 if k == unit_axis else size for k, size in enumerate(grid))
    position = [0 if size == 1 else sym.fresh(below=size) for size in grid]

    target: list[Int | None]  # The buffer's indices that the entry at `position` writes to.
    if node.op_type == "ScatterElements":
        target = [*position]
        target[ops.axis(ops.attribute(node, "axis", 0), len(position))] = table.at(position)
    elif isinstance(table.shape[-1], int):
        target = [table.at([*position, k]) for k in range(table.shape[-1])]
    else:
        return None
    if None in target or len(target) > len(shape):
        return None

    spans = _spans_of_grid(grid, position, target)
    if spans is None:
        return None
    for axis, index in enumerate(target):
        if index == 0 and shape[axis] == 1:
            spans[axis] = 1  # The only index of an axis is all of it.
    for axis in range(len(target), len(shape)):
        spans[axis] = shape[axis]  # ScatterND overwrites all of the axes that it has no index for.
    indices = tuple(None if axis in spans else target[axis] for axis in range(len(shape)))
    return Write(indices, tuple(spans), tuple(spans.values()))


def _spans_of_grid(
    grid: Shape, position: list[Int], target: list[Int | None]
) -> dict[int, Int] | None:
    """Return the length of the span that each axis of the grid gives, by the buffer's axis.

    Returns None unless each coordinate of `position` is one index of `target`, and in no other.
    """
    spans: dict[int, Int] = {}
    for coordinate, size in zip(position, grid, strict=True):
        if size == 1:
            continue
        symbols = sym.symbols(coordinate)
        axes = [k for k, x in enumerate(target) if x is not None and symbols & sym.symbols(x)]
        if len(axes) != 1 or target[axes[0]] != coordinate:
            return None
        spans[axes[0]] = size
    return spans


def locate_clipped(analysis: Analysis, node: ir.Node) -> tuple[Write, ir.Value] | None:
    """Return the block and the piece of a write to `[i : min(i + 1, n)]`, or None for any other.

    Paddle exports `buffer[:, i] = piece` so. An Expand gives the piece size 1 on that axis while
    `i < n`, and size 0 after. The piece that is returned is the Expand's input.
    """
    loop_node, expand = (
        analysis.enclosing_loop(node.graph),
        ops.producer_of_type(node.inputs[2], "Expand"),
    )
    shape, table_shape = analysis[node.inputs[0]].shape, analysis[node.inputs[1]].shape
    if not (ops.op(node) == "ScatterElements" and loop_node and expand and shape and table_shape):
        return None
    axis = ops.axis(ops.attribute(node, "axis", 0), len(table_shape))
    iteration = iteration_symbol(analysis, loop_node)
    if iteration not in sym.symbols(table_shape[axis]):
        return None
    write, piece = locate(analysis, node, unit_axis=axis), expand.inputs[0]
    if write is None or piece is None:
        return None
    index = write.indices[axis]
    if not isinstance(index, sym.Polynomial) or not sym.le(0, index):
        return None

    # Prove that the first `capacity` iterations write one index each, and that the rest write none.
    capacity = shape[axis] - (index - sym.of(iteration))
    if analysis.varies(capacity, ops.body(loop_node)):
        return None
    size_within = sym.substitute(table_shape[axis], {iteration: sym.fresh(below=capacity)})
    size_past = sym.substitute(table_shape[axis], {iteration: capacity + sym.fresh()})
    piece_shape = tuple(1 if k == axis else size for k, size in enumerate(table_shape))
    if size_within != 1 or size_past != 0 or analysis[piece].shape != piece_shape:
        return None
    return replace(write, clipped=True), piece
