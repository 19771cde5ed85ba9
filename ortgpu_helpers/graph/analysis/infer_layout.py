"""The inference rules for operators that make, measure or rearrange tensors and sequences.

Each rule takes a site (see `site`) and gives the facts of the node's outputs. A rule for an
operator that only moves elements also maps each output index to an input index, so that known
elements stay known:

    s = [batch, 4, length];  Slice(s, starts=[1], ends=[3])   ->   INT64[2] = [4, length]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Int, Shape
from .. import facts, ops
from ..facts import RAGGED, Fact
from .site import InferContext, Rule, simplest_size

# ORT reads either of these as a Slice's end to mean "to the end", whichever way the slice steps.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@dataclass(frozen=True)
class SliceRange:
    """The indices `start + step * k` for each `k` below `length`."""

    start: Int
    step: int
    length: Int


def from_front(index: Int, size: Int) -> Int:
    """Return an index as counted from the front, where a negative one counts from the end."""
    return index + sym.less(index, 0) * size


def in_range(index: Int, size: Int) -> bool:
    """Return whether an index, which may count from the end, is proved valid."""
    return sym.le(-size, index) and sym.lt(index, size)


def slice_ranges(node: ir.Node, inputs: Sequence[Fact | None]) -> dict[int, SliceRange | None]:
    """Return what a Slice takes on each axis that it names, or None where the data decide that."""
    site = InferContext(node, inputs, sym.fresh)
    shape = site.shape()
    if len(inputs) > 1:
        starts, ends = site.elements(1), site.elements(2)
    else:  # Before opset 10 they are attributes.
        starts, ends = site.attribute("starts"), site.attribute("ends")
    axes = ops.axes(node, inputs, len(shape)) or range(len(starts))
    steps = site.elements(4) if ops.position(node, "steps") else [1] * len(starts)
    return {
        axis: _clamped_range(start, end, step, shape[axis])
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def _clamped_range(
    start: Int | None, end: Int | None, step: Int | None, size: Int
) -> SliceRange | None:
    """Clamp a Slice's arguments to an axis as ORT does, or return None if they are unknown."""
    if start is None or end is None or not isinstance(step, int) or step == 0:
        return None
    forwards = step > 0
    highest = size if forwards else size - 1
    start = sym.minimum(sym.maximum(from_front(start, size), 0), highest)
    if not forwards and not from_sizes(end):
        return None  # An end that comes from the data may be one of `_OPEN_ENDS`.
    if end in _OPEN_ENDS:
        end = size if forwards else -1
    else:
        lowest = 0 if forwards else -1
        end = sym.minimum(sym.maximum(from_front(end, size), lowest), highest)
    span = end - start if forwards else start - end
    return SliceRange(start, step, sym.ceildiv(sym.maximum(span, 0), abs(step)))


def _slice(site: InferContext) -> Fact:
    """Infer a Slice. If its axes are unknown, then so is every size of the result."""
    shape = list(site.shape())
    try:
        ranges = slice_ranges(site.node, site.inputs)
    except (ops.Unknown, OverflowError):
        ranges = dict.fromkeys(range(len(shape)))
    for axis, taken in ranges.items():
        shape[axis] = site.fresh() if taken is None else taken.length

    def input_index(index: Shape) -> list[Int] | None:
        source = list(index)
        for axis, taken in ranges.items():
            if taken is None:
                return None
            source[axis] = taken.start + taken.step * index[axis]
        return source

    return site.view(shape, input_index)


def _reshaped(site: InferContext, sizes: Sequence[Int]) -> Fact:
    """Return the fact of the first input with new sizes, and its elements in the same order."""
    old = site[0].shape
    if old is None or 0 in old:
        return site.result(sizes)

    def input_index(index: Shape) -> list[Int]:
        if [size for size in old if size != 1] == [size for size in sizes if size != 1]:
            # Only axes of size 1 come or go, so no division is needed.
            kept = (i for i, size in zip(index, sizes, strict=True) if size != 1)
            return [0 if size == 1 else next(kept) for size in old]
        offset = sum(i * sym.product(sizes[axis + 1 :]) for axis, i in enumerate(index))
        return [offset // sym.product(old[axis + 1 :]) % size for axis, size in enumerate(old)]

    return site.view(sizes, input_index)


def _is_zero_with(x: Int, size: Int) -> bool:
    """Return whether `x` is proved to be 0 whenever `size` is."""
    atom = sym.as_atom(size)
    return x == size or (isinstance(atom, sym.Symbol) and sym.substitute(x, {atom: 0}) == 0)


def _reshape(site: InferContext) -> Fact:
    """Infer a Reshape, in whose target -1 stands for the size that the others leave."""
    old, target = site[0].shape, site.elements(1)
    sizes = [_target_size(site, target, axis) for axis in range(len(target))]
    if -1 in sizes:
        others = -sym.product(sizes)
        if old is None or others == 0:
            sizes[sizes.index(-1)] = site.fresh()
        else:
            sizes[sizes.index(-1)] = sym.product(old) // others
    return _reshaped(site, sizes)


def _target_size(site: InferContext, target: Sequence[Int | None], axis: int) -> Int:
    """Return the size that one entry of a Reshape's target stands for. An entry of -1 stays -1."""
    old, entry = site[0].shape, target[axis]
    if entry == -1:
        return -1
    if entry is None or not sym.le(0, entry):
        return site.fresh()
    if site.attribute("allowzero") or sym.le(1, entry):
        return entry
    # The entry may be 0, which stands for the old size on that axis.
    if old is None:
        return site.fresh()
    if axis >= len(old) or _is_zero_with(old[axis], entry):
        return entry
    others = (*target[:axis], *target[axis + 1 :])
    others_are_positive = all(other is not None and sym.le(1, other) for other in others)
    if others_are_positive and _is_zero_with(sym.product(old), entry):
        return entry  # The input is then empty, so the Reshape fails unless this size is 0.
    entry_is_zero = 1 - sym.minimum(entry, 1)
    return entry + entry_is_zero * old[axis]


def _flatten(site: InferContext) -> Fact:
    if site[0].shape is None:
        return site.result([site.fresh(), site.fresh()])
    shape, axis = site.shape(), site.attribute("axis", 1)
    return _reshaped(site, [sym.product(shape[:axis]), sym.product(shape[axis:])])


def _squeeze(site: InferContext) -> Fact:
    """Infer a Squeeze. Without `axes`, the rank is known only if no open size can be 1."""
    shape = site.shape()
    axes = ops.axes(site.node, site.inputs, len(shape))
    if not axes:
        if any(isinstance(size, sym.Polynomial) and not sym.le(2, size) for size in shape):
            raise ops.Unknown("a size may or may not be 1")
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    kept = [axis for axis in range(len(shape)) if axis not in axes]

    def input_index(index: Shape) -> list[Int]:
        return [index[kept.index(axis)] if axis in kept else 0 for axis in range(len(shape))]

    return site.view([shape[axis] for axis in kept], input_index)


def _unsqueeze(site: InferContext) -> Fact:
    sizes = list(site.shape())
    new_rank = len(sizes) + len(ops.constants(site.node, "axes", site.inputs) or ())
    for axis in sorted(ops.axes(site.node, site.inputs, new_rank) or ()):
        sizes.insert(axis, 1)
    return _reshaped(site, sizes)


def _transpose(site: InferContext) -> Fact:
    perm = site.attribute("perm") or range(len(site.shape()))[::-1]
    shape = site[0].shape
    if shape is None:
        return site.result(site.fresh() for _ in perm)
    inverse = [perm.index(axis) for axis in range(len(shape))]
    return site.view([shape[axis] for axis in perm], lambda index: [index[k] for k in inverse])


def _expand(site: InferContext) -> Fact:
    shape = facts.broadcast_shapes(site.shape(), site.sizes(1))
    return site.view(shape, lambda index: facts.broadcast_index(index, site.shape(), shape))


def _tile(site: InferContext) -> Fact:
    shape = site.shape()
    return site.view(
        [size * repeats for size, repeats in zip(shape, site.sizes(1), strict=True)],
        lambda index: [i % size for i, size in zip(index, shape, strict=True)],
    )


def _concat(site: InferContext) -> Fact:
    """Infer a Concat. An element is known if its index is proved to fall within one part."""
    parts = [site[k] for k in range(len(site.inputs))]
    shapes = [part.shape for part in parts if part.shape is not None]
    # ORT lets an empty part have any sizes. So the other axes come from the parts that cannot be
    # empty or, failing that, from those that need not be.
    maybe_nonempty = [shape for shape in shapes if 0 not in shape] or shapes
    nonempty = [shape for shape in maybe_nonempty if all(sym.le(1, size) for size in shape)]
    columns = [*zip(*(nonempty or maybe_nonempty), strict=True)]
    sizes = [simplest_size(column) for column in columns]
    axis = ops.axis(site.attribute("axis"), len(sizes))
    for other_axis, column in enumerate(columns):
        constant_sizes = {size for size in column if isinstance(size, int)}
        if other_axis != axis and len(constant_sizes) > 1:
            sizes[other_axis] = site.fresh()
    if len(shapes) < len(parts):
        sizes[axis] = site.fresh()
        return site.result(sizes)
    sizes[axis] = sum(shape[axis] for shape in shapes)

    def formula(index: Shape) -> Int | None:
        i = index[axis]
        for part, shape in zip(parts, shapes, strict=True):
            if sym.lt(i, shape[axis]):
                return part.at((*index[:axis], i, *index[axis + 1 :]))
            if not sym.le(shape[axis], i):
                break
            i -= shape[axis]
        return None

    return site.result(sizes, formula)


def _split(site: InferContext) -> list[Fact]:
    """Infer a Split, whose lengths come from an input, from an attribute, or from its outputs."""
    shape, axis, count = site.shape(), site.axis(), len(site.node.outputs)
    if ops.position(site.node, "split") and site.sizes(1):
        lengths = site.sizes(1)
    else:
        # Without `num_outputs` the parts must be equal, and rounding up changes nothing.
        even = sym.ceildiv(shape[axis], count)
        last = shape[axis] - even * (count - 1) if site.attribute("num_outputs") else even
        lengths = site.attribute("split") or (even,) * (count - 1) + (last,)

    def part(start: Int, length: Int) -> Fact:
        return site.view(
            (*shape[:axis], length, *shape[axis + 1 :]),
            lambda index: (*index[:axis], index[axis] + start, *index[axis + 1 :]),
        )

    parts: list[Fact] = []
    start: Int = 0
    for length in lengths:
        parts.append(part(start, length))
        start += length
    return parts


def _gather(site: InferContext) -> Fact:
    """Infer a Gather, in whose result the axes of the indices replace the gathered axis."""
    shape, indices_shape, axis = site.shape(), site.shape(1), site.axis()
    end = axis + len(indices_shape)

    def input_index(index: Shape) -> Shape | None:
        i = site[1].at(index[axis:end])
        if i is None or not in_range(i, shape[axis]):
            return None
        return (*index[:axis], from_front(i, shape[axis]), *index[end:])

    return site.view(shape[:axis] + indices_shape + shape[axis + 1 :], input_index)


def _gather_nd(site: InferContext) -> Fact:
    *leading, index_length = site.shape(1)
    indexed_axes = site.attribute("batch_dims", 0) + index_length
    return site.result((*leading, *site.shape()[indexed_axes:]))


def _pad(site: InferContext) -> Fact:
    sizes = list(site.shape())
    pads = site.attribute("pads") or site.elements(1)
    axes = ops.axes(site.node, site.inputs, len(sizes)) or range(len(sizes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before is None or after is None:
            sizes[axis] = site.fresh()
        else:
            sizes[axis] = sizes[axis] + before + after
    return site.result(sizes)


def _shape(site: InferContext) -> Fact:
    if site[0].shape is None:
        return site.result([site.fresh()])
    sizes = site.shape()[site.attribute("start", 0) : site.attribute("end")]
    return facts.of_values(site.dtype, (len(sizes),), sizes)


def _size(site: InferContext) -> Fact:
    shape = site[0].shape
    return site.result((), lambda _: None if shape is None else sym.product(shape))


def _constant(site: InferContext) -> Fact:
    tensor = ops.constant_tensor(site.node)
    return Fact() if tensor is None else facts.of_tensor(tensor)


def _constant_of_shape(site: InferContext) -> Fact:
    tensor = site.attribute("value")
    fill = 0 if tensor is None else facts.of_tensor(tensor).scalar
    return site.result(site.sizes(0), lambda _: fill)


# Sequences. The shape in a sequence's fact is its length, followed by the shape of its pieces.


def _sequence(site: InferContext, length: Int, pieces: Sequence[Shape]) -> Fact:
    """Return the fact of a sequence, each of whose pieces has one of these shapes."""
    sizes = (column[0] if len({*column}) == 1 else RAGGED for column in zip(*pieces, strict=True))
    return Fact(site.dtype, (length, *sizes), sequence=True)


def _sequence_construct(site: InferContext) -> Fact:
    pieces = [site.shape(k) for k in range(len(site.inputs))]
    return _sequence(site, len(pieces), pieces)


def _sequence_insert(site: InferContext) -> Fact:
    length, *old_piece = site.shape()
    pieces = [site.shape(1)]
    if length != 0:
        pieces.append(tuple(old_piece))
    return _sequence(site, length + 1, pieces)


def _sequence_length(site: InferContext) -> Fact:
    shape = site[0].shape
    return site.result((), lambda _: shape[0] if shape else None)


def _piece_shape(site: InferContext) -> list[Int]:
    """Return the shape of one piece of the first input, with a symbol for each ragged size."""
    length, *piece = site.shape()
    if length == 0:
        raise ops.Unknown("the sequence is empty")
    return [site.fresh() if size == RAGGED else size for size in piece]


def _concat_from_sequence(site: InferContext) -> Fact:
    length, sizes = site.shape()[0], _piece_shape(site)
    if site.attribute("new_axis", 0):
        sizes.insert(ops.axis(site.attribute("axis"), len(sizes) + 1), length)
    else:
        axis = ops.axis(site.attribute("axis"), len(sizes))
        if site.shape()[axis + 1] != RAGGED:  # A ragged size's symbol can stand for the total.
            sizes[axis] *= length
    return site.result(sizes)


def _split_to_sequence(site: InferContext) -> Fact:
    """Infer a SplitToSequence. Its length is known only if it cuts pieces of length 1."""
    sizes, axis = list(site.shape()), site.axis()
    keepdims = site.attribute("keepdims", 1)
    if ops.splits_into_unit_pieces(site.node, site.inputs):
        length = sizes.pop(axis)
        if keepdims:
            sizes.insert(axis, 1)
    elif keepdims:
        length = site.fresh()
        sizes[axis] = RAGGED
    else:
        raise ops.Unknown("runtimes differ on keepdims=0 with a split")
    return _sequence(site, length, [tuple(sizes)])


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConcatFromSequence": _concat_from_sequence,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda site: site.result(site.shape(1)),
    "GatherND": _gather_nd,
    "Identity": lambda site: site[0],
    "Pad": _pad,
    "Reshape": _reshape,
    "SequenceAt": lambda site: site.result(_piece_shape(site)),
    "SequenceConstruct": _sequence_construct,
    "SequenceEmpty": lambda site: _sequence(site, 0, []),
    "SequenceInsert": _sequence_insert,
    "SequenceLength": _sequence_length,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
