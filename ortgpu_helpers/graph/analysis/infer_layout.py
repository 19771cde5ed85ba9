"""The evaluator's rules for operators that make, measure or rearrange tensors and sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Int, Shape
from .. import facts, ops
from ..facts import RAGGED, Fact
from .site import InferContext, Rule, agreed


@dataclass(frozen=True)
class SliceRange:
    """The indices `start + step * k` for `k < length`."""

    start: Int
    step: int
    length: Int


def from_front(index: Int, size: Int) -> Int:
    """An index that may count from the end, counted from the front."""
    return index + sym.less(index, 0) * size


def in_range(index: Int, size: Int) -> bool:
    """Whether an index, which may count from the end, is proved valid."""
    return sym.le(-size, index) and sym.lt(index, size)


def slice_ranges(node: ir.Node, inputs: Sequence[Fact | None]) -> dict[int, SliceRange | None]:
    """What a Slice takes on each axis that it names; `None` where that depends on the data."""
    site = InferContext(node, inputs, sym.fresh)
    shape = site.shape()
    starts, ends = (
        site.elements(k) if len(inputs) > 1 else site.attribute(name)
        for k, name in ((1, "starts"), (2, "ends"))
    )
    axes = ops.axes(node, inputs, len(shape)) or range(len(starts))
    steps = site.elements(4) if ops.position(node, "steps") else [1] * len(starts)
    return {
        axis: _clamp(start, end, step, shape[axis])
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def _clamp(start: Int | None, end: Int | None, step: Int | None, size: Int) -> SliceRange | None:
    if start is None or end is None or not isinstance(step, int) or step == 0:
        return None
    last = size if step > 0 else size - 1
    start = sym.minimum(sym.maximum(from_front(start, size), 0), last)
    if step < 0 and not isinstance(end, int) and not from_sizes(end):
        return None  # It may be one of these two.
    if end in (2**31 - 1, 2**63 - 1):  # ORT reads both as "to the end", in either direction.
        end = size if step > 0 else -1
    else:
        end = sym.minimum(sym.maximum(from_front(end, size), 0 if step > 0 else -1), last)
    span = end - start if step > 0 else start - end
    return SliceRange(start, step, sym.ceildiv(sym.maximum(span, 0), abs(step)))


def _slice(site: InferContext) -> Fact:
    shape = list(site.shape())
    try:
        ranges = slice_ranges(site.node, site.inputs)
    except (ops.Unknown, OverflowError):
        ranges = dict.fromkeys(range(len(shape)))
    for axis, taken in ranges.items():
        shape[axis] = site.fresh() if taken is None else taken.length

    def place(index: Shape) -> list[Int] | None:
        moved = list(index)
        for axis, taken in ranges.items():
            if taken is None:
                return None
            moved[axis] = taken.start + taken.step * index[axis]
        return moved

    return site.view(shape, place)


def _reshaped(site: InferContext, sizes: Sequence[Int]) -> Fact:
    old = site[0].shape
    if old is None:
        return site.result(sizes)

    def place(index: Shape) -> list[Int]:
        if [n for n in old if n != 1] == [n for n in sizes if n != 1]:
            kept = (i for i, n in zip(index, sizes, strict=True) if n != 1)
            return [0 if n == 1 else next(kept) for n in old]
        offset = sum(i * sym.product(sizes[k + 1 :]) for k, i in enumerate(index))
        return [offset // sym.product(old[k + 1 :]) % n for k, n in enumerate(old)]

    return site.result(sizes) if 0 in old else site.view(sizes, place)


def _vanishes_with(x: Int, size: Int) -> bool:
    atom = sym.as_atom(size)
    return x == size or (isinstance(atom, sym.Symbol) and sym.substitute(x, {atom: 0}) == 0)


def _reshape(site: InferContext) -> Fact:
    old, wanted = site[0].shape, site.elements(1)
    sizes: list[Int] = []
    for k, size in enumerate(wanted):
        if size is None or (size != -1 and not sym.le(0, size)):
            size = site.fresh()
        elif size != -1 and not site.attribute("allowzero") and not sym.le(1, size):
            # A zero stands for the old size on that axis.
            others = (*wanted[:k], *wanted[k + 1 :])
            if old is None:
                size = site.fresh()
            elif k < len(old) and not _vanishes_with(old[k], size):
                positive = all(other is not None and sym.le(1, other) for other in others)
                if not (positive and _vanishes_with(sym.product(old), size)):
                    size = size + (1 - sym.minimum(size, 1)) * old[k]
        sizes.append(size)
    if -1 in sizes:
        rest = -sym.product(sizes)
        sizes[sizes.index(-1)] = (
            sym.product(old) // rest if old is not None and rest else site.fresh()
        )
    return _reshaped(site, sizes)


def _flatten(site: InferContext) -> Fact:
    if site[0].shape is None:
        return site.result([site.fresh(), site.fresh()])
    shape, axis = site.shape(), site.attribute("axis", 1)
    return _reshaped(site, [sym.product(shape[:axis]), sym.product(shape[axis:])])


def _squeeze(site: InferContext) -> Fact:
    shape = site.shape()
    axes = ops.axes(site.node, site.inputs, len(shape))
    if not axes:
        if any(isinstance(size, sym.Polynomial) and not sym.le(2, size) for size in shape):
            raise ops.Unknown("a size may or may not be 1")
        axes = tuple(k for k, size in enumerate(shape) if size == 1)
    kept = [k for k in range(len(shape)) if k not in axes]
    return site.view(
        [shape[k] for k in kept],
        lambda index: [index[kept.index(k)] if k in kept else 0 for k in range(len(shape))],
    )


def _unsqueeze(site: InferContext) -> Fact:
    sizes = list(site.shape())
    rank = len(sizes) + len(ops.constants(site.node, "axes", site.inputs) or ())
    for axis in sorted(ops.axes(site.node, site.inputs, rank) or ()):
        sizes.insert(axis, 1)
    return _reshaped(site, sizes)


def _transpose(site: InferContext) -> Fact:
    perm = site.attribute("perm") or range(len(site.shape()))[::-1]
    if site[0].shape is None:
        return site.result(site.fresh() for _ in perm)
    back = [perm.index(k) for k in range(len(site.shape()))]
    return site.view([site.shape()[k] for k in perm], lambda index: [index[k] for k in back])


def _expand(site: InferContext) -> Fact:
    shape = facts.broadcast_shapes(site.shape(), site.sizes(1))
    return site.view(shape, lambda index: facts.broadcast_index(index, site.shape(), shape))


def _tile(site: InferContext) -> Fact:
    shape = site.shape()
    return site.view(
        [size * times for size, times in zip(shape, site.sizes(1), strict=True)],
        lambda index: [i % size for i, size in zip(index, shape, strict=True)],
    )


def _concat(site: InferContext) -> Fact:
    parts = [site[k] for k in range(len(site.inputs))]
    shapes = [part.shape for part in parts if part.shape is not None]
    # ORT lets an empty part have any sizes.
    full = [shape for shape in shapes if 0 not in shape] or shapes
    sure = [shape for shape in full if all(sym.le(1, size) for size in shape)]
    columns = [*zip(*(sure or full), strict=True)]
    sizes = [agreed(column) for column in columns]
    axis = ops.axis(site.attribute("axis"), len(sizes))
    for k, column in enumerate(columns):
        if k != axis and len({size for size in column if isinstance(size, int)}) > 1:
            sizes[k] = site.fresh()
    if len(shapes) < len(parts):
        return site.result([*sizes[:axis], site.fresh(), *sizes[axis + 1 :]])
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
    shape, picks, axis = site.shape(), site.shape(1), site.axis()
    end = axis + len(picks)

    def place(index: Shape) -> Shape | None:
        i = site[1].at(index[axis:end])
        if i is None or not in_range(i, shape[axis]):
            return None
        return (*index[:axis], from_front(i, shape[axis]), *index[end:])

    return site.view(shape[:axis] + picks + shape[axis + 1 :], place)


def _gather_nd(site: InferContext) -> Fact:
    *lead, depth = site.shape(1)
    return site.result((*lead, *site.shape()[site.attribute("batch_dims", 0) + depth :]))


def _pad(site: InferContext) -> Fact:
    sizes = list(site.shape())
    pads = site.attribute("pads") or site.elements(1)
    axes = ops.axes(site.node, site.inputs, len(sizes)) or range(len(sizes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        sizes[axis] = (
            site.fresh() if before is None or after is None else sizes[axis] + before + after
        )
    return site.result(sizes)


def _shape(site: InferContext) -> Fact:
    if site[0].shape is None:
        return site.result([site.fresh()])
    sizes = site.shape()[site.attribute("start", 0) : site.attribute("end")]
    return facts.of_values(site.dtype, (len(sizes),), sizes)


def _constant(site: InferContext) -> Fact:
    tensor = ops.constant_tensor(site.node)
    return Fact() if tensor is None else facts.of_tensor(tensor)


def _constant_of_shape(site: InferContext) -> Fact:
    given = site.attribute("value")
    fill = 0 if given is None else facts.of_tensor(given).scalar
    return site.result(site.sizes(0), lambda _: fill)


def _sequence(site: InferContext, length: Int, pieces: Sequence[Shape]) -> Fact:
    sizes = (column[0] if len({*column}) == 1 else RAGGED for column in zip(*pieces, strict=True))
    return Fact(site.dtype, (length, *sizes), sequence=True)


def _sequence_insert(site: InferContext) -> Fact:
    length, *piece = site.shape()
    return _sequence(site, length + 1, [site.shape(1), *([tuple(piece)] if length != 0 else [])])


def _piece(site: InferContext) -> list[Int]:
    if site.shape()[0] == 0:
        raise ops.Unknown("the sequence is empty")
    return [site.fresh() if size == RAGGED else size for size in site.shape()[1:]]


def _concat_from_sequence(site: InferContext) -> Fact:
    length, sizes = site.shape()[0], _piece(site)
    if site.attribute("new_axis", 0):
        sizes.insert(ops.axis(site.attribute("axis"), len(sizes) + 1), length)
    else:
        axis = ops.axis(site.attribute("axis"), len(sizes))
        if site.shape()[axis + 1] != RAGGED:
            sizes[axis] *= length
    return site.result(sizes)


def _split_to_sequence(site: InferContext) -> Fact:
    sizes, axis = list(site.shape()), site.axis()
    length, sizes[axis] = sizes[axis], 1
    if not ops.splits_singly(site.node, site.inputs):
        if not site.attribute("keepdims", 1):
            raise ops.Unknown("runtimes differ on keepdims=0 with a split")
        length, sizes[axis] = site.fresh(), RAGGED
    elif not site.attribute("keepdims", 1):
        del sizes[axis]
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
    "SequenceAt": lambda site: site.result(_piece(site)),
    "SequenceConstruct": lambda site: _sequence(
        site, len(site.inputs), [site.shape(k) for k in range(len(site.inputs))]
    ),
    "SequenceEmpty": lambda site: _sequence(site, 0, []),
    "SequenceInsert": _sequence_insert,
    "SequenceLength": lambda site: site.result((), lambda _: (site[0].shape or [None])[0]),
    "Shape": _shape,
    "Size": lambda site: site.result(
        (), lambda _: None if site[0].shape is None else sym.product(site.shape())
    ),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
