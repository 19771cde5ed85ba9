"""Lowers the operators that make tensors or rearrange them.

They only change the index at which their input is read, and emit no statement. The exception is a
Concat onto a growing state, which writes the new part behind the old in the state's own buffer.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_ir import DataType

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import Expr, Index, cast, guard, index, where, widen
from ...ir.program import Assign, NotFusable, space
from ...ir.shapes import varies
from ...refusal import Kind, Name, Refusal, data_dependent_shape, invalid
from ..builder import (
    Concatenation,
    InPlaceUpdate,
    LazyTensor,
    ProgramBuilder,
    SpareCapacity,
    splice,
    supported,
    without_ones,
)
from ..call import LowerContext, Operator
from .indexing import distance

_CHANGES_THE_COUNT = "it changes the number of elements"


def _constant(call: LowerContext) -> LazyTensor:
    tensor = ops.constant_tensor(call.node)
    if tensor is None:
        raise Refusal(Kind.SPARSE, "it is sparse")
    return call.builder.constant(tensor)


def _constant_of_shape(call: LowerContext) -> LazyTensor:
    tensor = call.attribute("value")
    value = expr.const(0, expr.FLOAT) if tensor is None else call.builder.constant(tensor).item
    return LazyTensor.filled(call.shape(), value)


def concatenated(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Return the parts one after another. Each element finds its part by bisection."""
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    head, tail = concatenated(parts[:middle], axis), concatenated(parts[middle:], axis)
    boundary = index(head.shape[axis])

    def element(at: Index) -> Expr:
        in_head = at[axis] < boundary
        if in_head == expr.TRUE:
            return head.at(at)
        of_tail = tail.at(splice(at, axis, at[axis] - boundary))
        return of_tail if in_head == expr.FALSE else guard(in_head, head.at(at), of_tail)

    length = head.shape[axis] + tail.shape[axis]
    return LazyTensor(head.dtype, splice(head.shape, axis, length), element)


def _append(
    builder: ProgramBuilder, spare: SpareCapacity, addition: LazyTensor, axis: int
) -> LazyTensor:
    """Emit a write behind what a state's buffer holds, and return all that it then holds."""
    if any(buffer is spare.buffer for buffer, _ in addition.element.loads()):
        addition = builder.store(addition)
    old_length = spare.filled[axis]
    shape = splice(spare.filled, axis, old_length + addition.shape[axis])
    spare.filled = shape
    axes, at = space(addition.shape)
    target = without_ones(splice(at, axis, at[axis] + index(old_length)), shape)
    builder.block.append(Assign(axes, spare.buffer, target, addition.at(at)))
    already_written = InPlaceUpdate(spare.state, lambda _: None)
    return replace(LazyTensor.of(spare.buffer, shape), update=already_written, spare=spare)


def _concat(call: LowerContext) -> LazyTensor:
    """Lower Concat. A growing state is appended to in place."""
    axis, builder, first = call.axis(), call.builder, call[0]
    for x in call.operands:
        call.sizes.unify_shapes(
            splice(first.shape, axis),
            splice(x.shape, axis),
            "its inputs differ on another axis than the joined one",
        )
    parts = [x for x in call.operands if x.shape[axis] != 0] or [first]
    result = concatenated(parts, axis)
    if len(parts) == 1:
        return result
    if varies(first.shape[axis]):
        spare = first.spare
        if (
            spare is not None
            and spare.filled == first.shape  # No other node has appended to the same tensor.
            and builder.depth == 1  # The node runs exactly once in each step.
            and spare.reserve(axis, result.shape[axis])
        ):
            return _append(builder, spare, concatenated(parts[1:], axis), axis)
        if result.rank > 2:  # It is likely a cache, which products read many times.
            return builder.store(result)
    return replace(result, concatenation=Concatenation(axis, parts))


def _shape(call: LowerContext) -> LazyTensor:
    return LazyTensor.of_sizes(call[0].shape[call.attribute("start", 0) : call.attribute("end")])


def _constant_range_length(span: int | float, step: int | float, dtype: DataType) -> int:
    if isinstance(span, float):  # ONNX rounds both the difference and the quotient.
        count = math.ceil((expr.const(span, dtype).number or 0) / step)
    else:
        count = -int(-span // step)
    return max(count, 0)


def _unit_range_shape(call: LowerContext, start: Expr, limit: Expr) -> Shape:
    """Return the shape of a Range with a step of 1.

    Its ends may come from the data, as in `Range(p, p + 4, 1)`, if their distance does not.
    """
    inferred = call.inferred[0].shape
    if (inferred and call.sizes.is_computable(inferred[0])) or not start.dtype.is_integer():
        return call.shape()
    length = distance(start, limit)
    if length is None or not sym.le(0, length):
        raise data_dependent_shape()
    start, limit = cast(start, expr.INT64), cast(limit, expr.INT64)
    has_length = (start <= limit) & (limit - start).equals(index(length))
    fault = call.fault(NotFusable, "the range from {value} wraps round")
    call.builder.check((), lambda _: has_length, lambda _: start, fault)
    return (length,)


def _range(call: LowerContext) -> LazyTensor:
    start, limit, step = (widen(x.item) for x in call.operands)
    shape: Shape
    if start.number is not None and limit.number is not None and step.number:
        shape = (_constant_range_length(limit.number - start.number, step.number, step.dtype),)
    elif step.number == 1:
        shape = _unit_range_shape(call, start, limit)
    else:
        shape = call.shape()
    dtype = call[0].dtype
    return LazyTensor(dtype, shape, lambda at: cast(start + cast(at[0], step.dtype) * step, dtype))


def _reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes into as many groups of axes as have equally many elements in both.

    For [a, 2, 3] and [a, 6], the groups are [a] with [a], and [2, 3] with [6].
    """
    groups = []
    old_start = new_start = 0
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        old_group, new_group = old[old_start:i], new[new_start:j]
        if not old_group or not new_group:
            continue
        # Either side of a cut may be the one on which the two formulas are alike.
        groups_match = sym.product(old_group) == sym.product(new_group)
        if groups_match or sym.product(old[i:]) == sym.product(new[j:]):
            groups.append((slice(old_start, i), slice(new_start, j)))
            old_start, new_start = i, j
    return [*groups, (slice(old_start, None), slice(new_start, None))]


def _reshaped(call: LowerContext) -> LazyTensor:
    """Return input 0 in the evaluator's shape for the result.

    Each group of axes is reshaped by itself. So an axis that keeps its size keeps its plain index,
    and later passes can see that no data moves along it.
    """
    x, shape = call[0], tuple(map(call.sizes.resolve, call.shape()))
    call.sizes.unify(x.size, sym.product(shape), _CHANGES_THE_COUNT)
    old = tuple(size for size in x.shape if size != 1)
    new = tuple(size for size in shape if size != 1)
    groups = _reshape_groups(old, new)

    def source(at: Index) -> list[Expr]:
        new_index = without_ones(at, shape)
        old_index: list[Expr] = []
        for old_group, new_group in groups:
            offset = expr.flatten(new_index[new_group], new[new_group])
            old_index += expr.unflatten(offset, old[old_group])
        remaining = iter(old_index)
        return [expr.ZERO if size == 1 else next(remaining) for size in x.shape]

    return x.view(shape, source)


def _target_in_input_sizes(call: LowerContext) -> LazyTensor | None:
    """Return a Reshape's target shape with one formula swapped for the input's own, or None.

    A model may reshape [g0, 8] to [n0 + t, -1, 4], where the two lengths are equal but are not
    written alike. Only with [g0, -1, 4] does the -1 come out as a plain number.
    """
    old, target, sizes = call[0].shape, call[1].fact.values or (), call.sizes
    only_old = [size for size in old if not isinstance(size, int) and size not in target]
    only_new = [size for size in target if not isinstance(size, int) and size not in old]
    if -1 not in target or len(only_old) != 1 or len(only_new) != 1:
        return None
    old_size, new_size = only_old[0], only_new[0]
    if not sizes.is_computable(new_size) or sizes.is_invariant(old_size - new_size):
        return None
    if sizes.concrete(old_size) != sizes.concrete(new_size):
        return None
    sizes.unify(old_size, new_size, _CHANGES_THE_COUNT)
    return LazyTensor.of_sizes([old_size if size == new_size else size for size in target])


def _reshape(call: LowerContext) -> LazyTensor:
    if target := _target_in_input_sizes(call):
        return call.op("Reshape", call[0], target, **call.attributes("allowzero"))
    if not call.attribute("allowzero"):
        # A target size of 0 stands for the old size, which gives each formula a second case.
        for requested, inferred in zip(call[1].fact.values or (), call.shape(), strict=False):
            if requested not in (-1, inferred):
                call.sizes.expect_positive(requested)
    return _reshaped(call)


def _squeeze(call: LowerContext) -> LazyTensor:
    """Lower Squeeze. With no axes given, the program is specialised on which sizes are 1."""
    x = call[0]
    axes = ops.axes(call.node, call.facts, x.rank) or [
        k for k, size in enumerate(x.shape) if size == 1 or call.sizes.branch_on(sym.equal(size, 1))
    ]
    for axis in axes:
        call.sizes.unify(x.shape[axis], 1, "it removes an axis whose size is not 1")
    return x.squeezed(axes)


def _transpose(call: LowerContext) -> LazyTensor:
    x = call[0]
    perm = list(call.attribute("perm") or reversed(range(x.rank)))
    if sorted(perm) != list(range(x.rank)):
        raise invalid(f"{perm} is no permutation of {x.rank} axes")
    return x.transposed(perm)


def _expand(call: LowerContext) -> LazyTensor:
    x, target = call[0], call.checked_shape(call[1].fact.values)
    return LazyTensor(x.dtype, call.sizes.broadcast(x.shape, target), x.broadcast)


def _tile(call: LowerContext) -> LazyTensor:
    x, repeats = call[0], call.checked_shape(call[1].fact.values)
    return x.view(
        [size * times for size, times in zip(x.shape, repeats, strict=True)],
        lambda at: [i % index(size) for i, size in zip(at, x.shape, strict=True)],
    )


def _split(call: LowerContext) -> list[LazyTensor]:
    x, axis = call[0], call.axis()
    lengths = [call.shape(k)[axis] for k in range(len(call.node.outputs))]
    *starts, end = itertools.accumulate(lengths, initial=0)
    call.sizes.unify(end, x.shape[axis], "its parts do not add up to the whole")
    return [x.sliced(axis, start, length) for start, length in zip(starts, lengths, strict=True)]


class _PaddedAxis(NamedTuple):
    """What Pad does to one axis. A negative pad crops."""

    added_before: Int
    cropped_before: Int
    kept: Int
    """How many elements of the input are left after cropping at both ends."""


def _pad(call: LowerContext) -> LazyTensor:
    x, shape, mode = call[0], call.shape(), call.attribute("mode", "constant")
    pads = ops.integers(call.node, "pads", call.facts) or ()
    axes = ops.axes(call.node, call.facts, x.rank) or range(x.rank)
    value = call.optional(2)
    fill = value.item if value and value.size else expr.const(call.attribute("value", 0), x.dtype)
    padded: dict[int, _PaddedAxis] = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before == 0 and after == 0:
            continue
        cropped = sym.maximum(-before, 0)
        kept = x.shape[axis] - cropped - sym.maximum(-after, 0)
        padded[axis] = _PaddedAxis(before + cropped, cropped, kept)
        if mode != "constant":
            call.sizes.require_at_least(kept, 1, "nothing is left to repeat")

    def element(at: Index) -> Expr:
        source, inside = list(at), expr.TRUE
        for axis, (added, cropped, kept) in padded.items():
            i = at[axis] - index(added)
            if mode == "constant":
                inside &= (i >= 0) & (i < index(kept))
            else:
                i = _into_range(mode, i, index(kept))
            source[axis] = i + index(cropped)
        return guard(inside, x.at(tuple(source)), fill)

    return LazyTensor(x.dtype, shape, element)


def _into_range(mode: str, i: Expr, size: Expr) -> Expr:
    """Return the position on an axis whose value Pad repeats at `i`, which may be outside it."""
    if mode == "edge":
        return expr.clamp(i, 0, size - 1)
    if mode == "wrap":
        return expr.apply("mod", i, size)
    if mode == "reflect":
        period = (size - 1) * 2
        phase = expr.apply("mod", i, period)
        return expr.apply("min", phase, period - phase)
    raise Refusal(Kind.UNUSUAL_FORM, "its mode {} is not fused", (Name(mode),))


def _trilu(call: LowerContext) -> LazyTensor:
    x, offset = call[0], call.optional(1)

    def element(at: Index) -> Expr:
        diagonal = at[-1] - at[-2]
        boundary = expr.ZERO if offset is None else offset.item
        is_kept = diagonal >= boundary if call.attribute("upper", 1) else diagonal <= boundary
        return where(is_kept, x.at(at), expr.const(0, x.dtype))

    return LazyTensor(x.dtype, x.shape, element)


def _eye_like(call: LowerContext) -> LazyTensor:
    x, diagonal = call[0], call.attribute("k", 0)
    dtype = supported(DataType(call.attribute("dtype", x.dtype)))
    if x.rank != 2:
        raise invalid("its input is not a matrix")
    return LazyTensor(dtype, x.shape, lambda at: cast((at[1] - at[0]).equals(diagonal), dtype))


OPERATORS: dict[str, Operator] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _reshaped,
    "Identity": lambda call: call[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: LazyTensor.filled((), index(call[0].size)),
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _reshaped,
}
