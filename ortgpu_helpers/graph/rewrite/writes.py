"""Where a ScatterND or a ScatterElements writes, found by evaluating its indices."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis

SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class Write:
    indices: tuple[Int | None, ...]
    """For each axis of the buffer its one index, or `None` for a run that starts at 0."""
    order: tuple[int, ...]
    """The axes with such a run, as the piece's elements are ordered."""
    sizes: tuple[Int, ...]
    """The length of each run. It may be less than the buffer's."""
    clipped: bool = False
    """Whether nothing is written once the moving index has passed the end."""

    def transposed(self, perm: list[int]) -> Write:
        """The same, in terms of the buffer before a Transpose."""
        indices = tuple(self.indices[perm.index(k)] for k in range(len(perm)))
        return replace(self, indices=indices, order=tuple(perm[k] for k in self.order))

    def is_apart_from(self, other: Write) -> bool:
        """A negative index may be a second name of a positive one."""
        return any(
            isinstance(x, int) and isinstance(y, int) and x != y and (x < 0) == (y < 0)
            for x, y in zip(self.indices, other.indices, strict=True)
        )


def locate(analysis: Analysis, node: ir.Node, single: int | None = None) -> Write | None:
    """Evaluate the indices at a symbolic position, and see which axes that position runs along.

    On the axis `single` there is taken to be one index.
    """
    shape, table = analysis[node.inputs[0]].shape, analysis[node.inputs[1]]
    if not shape or not table.shape or ops.attribute(node, "reduction", "none") != "none":
        return None
    lead = table.shape[:-1] if node.op_type == "ScatterND" else table.shape
    lead = tuple(1 if k == single else size for k, size in enumerate(lead))
    place = [0 if size == 1 else sym.fresh(below=size) for size in lead]
    if node.op_type == "ScatterElements":
        found: list[Int | None] = [*place]
        found[ops.axis(ops.attribute(node, "axis", 0), len(place))] = table.at(place)
    elif isinstance(table.shape[-1], int):
        found = [table.at([*place, k]) for k in range(table.shape[-1])]
    else:
        return None
    if None in found or len(found) > len(shape):
        return None
    runs: dict[int, Int] = {}
    for position, size in zip(place, lead, strict=True):
        if size != 1:
            axes = [k for k, x in enumerate(found) if x and sym.symbols(position) & sym.symbols(x)]
            if len(axes) != 1 or found[axes[0]] != position:
                return None
            runs[axes[0]] = size
    runs |= {k: 1 for k, x in enumerate(found) if x == 0 and shape[k] == 1}
    runs |= {k: shape[k] for k in range(len(found), len(shape))}
    indices = tuple(None if k in runs else found[k] for k in range(len(shape)))
    return Write(indices, tuple(runs), tuple(runs.values()))


def locate_clipped(analysis: Analysis, node: ir.Node) -> tuple[Write, ir.Value] | None:
    """A write to `[i : min(i + 1, n)]`, as Paddle exports it, and its piece where `i < n`."""
    owner, updates = analysis.loop_round(node.graph), ops.is_made_of(node.inputs[2], "Expand")
    shape, table = analysis[node.inputs[0]].shape, analysis[node.inputs[1]].shape
    if not (ops.op(node) == "ScatterElements" and owner and updates and shape and table):
        return None
    axis, (counter,) = (
        ops.axis(ops.attribute(node, "axis", 0), len(table)),
        sym.symbols(analysis.loops[owner].counter),
    )
    write = locate(analysis, node, axis) if counter in sym.symbols(table[axis]) else None
    index, piece = write and write.indices[axis], updates.inputs[0]
    if (
        write is None
        or piece is None
        or not isinstance(index, sym.Polynomial)
        or not sym.le(0, index)
    ):
        return None
    room = shape[axis] - (index - sym.of(counter))
    within, past = {counter: sym.fresh(below=room)}, {counter: room + sym.fresh()}
    sizes = tuple(1 if k == axis else size for k, size in enumerate(table))
    if (
        analysis.varies(room, ops.body(owner))
        or [sym.substitute(table[axis], case) for case in (within, past)] != [1, 0]
        or analysis[piece].shape != sizes
    ):
        return None
    return replace(write, clipped=True), piece


def unshaped(analysis: Analysis, value: ir.Value) -> ir.Value:
    """The same elements before any reshaping, which is done once, after the loop."""
    while (
        (node := value.producer()) and ops.op(node) in ("Reshape", "Unsqueeze") and node.inputs[0]
    ):
        before, after = analysis[node.inputs[0]].shape, analysis[value].shape
        if (
            before is None
            or after is None
            or [n for n in before if n != 1] != [n for n in after if n != 1]
        ):
            break
        value = node.inputs[0]
    return value
