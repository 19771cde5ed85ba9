"""Operators that make tensors or rearrange them. They only change indices, and store nothing."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import DataType

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import Expr, Index, cast, guard, index, where, widen
from ...ir.program import Assign, NotFusable, space
from ...ir.shapes import varies
from ...refusal import Kind, Name, Refusal, data_dependent_shape, invalid
from ..builder import LazyTensor, ProgramBuilder, put, supported, without_ones
from ..call import LowerContext, Operator
from .indexing import distance


def _constant(call: LowerContext) -> LazyTensor:
    tensor = ops.constant_tensor(call.node)
    if tensor is None:
        raise Refusal(Kind.SPARSE, "it is sparse")
    return call.builder.constant(tensor)


def _constant_of_shape(call: LowerContext) -> LazyTensor:
    given = call.attribute("value")
    fill = expr.const(0, expr.FLOAT) if given is None else call.builder.constant(given).item
    return LazyTensor.filled(call.shape(), fill)


def chain(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """The parts one after another. An element is found by bisection."""
    if len(parts) == 1:
        return parts[0]
    a, b = (
        chain(parts[: len(parts) // 2], axis),
        chain(parts[len(parts) // 2 :], axis),
    )
    seam = index(a.shape[axis])

    def element(at: Index) -> Expr:
        in_first = at[axis] < seam
        if in_first == expr.TRUE:
            return a.at(at)
        second = b.at(put(at, axis, at[axis] - seam))
        return second if in_first == expr.FALSE else guard(in_first, a.at(at), second)

    return LazyTensor(a.dtype, put(a.shape, axis, a.shape[axis] + b.shape[axis]), element)


def _append(builder: ProgramBuilder, x: LazyTensor, piece: LazyTensor, axis: int) -> LazyTensor:
    assert x.room is not None
    buffer = x.room.buffer
    piece = builder.store(piece) if buffer in dict(piece.element.loads()) else piece
    (axes, at), length = space(piece.shape), x.shape[axis]
    x.room.taken = shape = put(x.shape, axis, length + piece.shape[axis])
    place = without_ones(put(at, axis, at[axis] + index(length)), shape)
    builder.block.append(Assign(axes, buffer, place, piece.at(at)))
    return replace(LazyTensor.of(buffer, shape), patch=(x.room.state, lambda _: None), room=x.room)


def _concat(call: LowerContext) -> LazyTensor:
    """A growing state is appended to in place."""
    axis, builder, first = call.axis(), call.builder, call[0]
    for x in call.operands:
        rest = put(first.shape, axis), put(x.shape, axis)
        call.sizes.same_shape(*rest, "its inputs differ on another axis than the joined one")
    parts = [x for x in call.operands if x.shape[axis] != 0] or [first]
    whole = chain(parts, axis)
    if len(parts) == 1:
        return whole
    if varies(first.shape[axis]):
        free = first.room and first.room.taken == first.shape and builder.depth == 1
        if free and first.room and first.room.holds(axis, whole.shape[axis]):
            return _append(builder, first, chain(parts[1:], axis), axis)
        if whole.rank > 2:  # A cache that products read too.
            return builder.store(whole)
    return replace(whole, joined=(axis, parts))


def _shape(call: LowerContext) -> LazyTensor:
    return LazyTensor.of_sizes(call[0].shape[call.attribute("start", 0) : call.attribute("end")])


def _moving_range(call: LowerContext, start: Expr, limit: Expr) -> Shape:
    """Its ends may come from the data, if the way between them does not."""
    known, length = call.inferred[0].shape, distance(start, limit)
    if (known and call.sizes.bounded(known[0])) or not start.dtype.is_integer():
        return call.shape()
    if length is None or not sym.le(0, length):
        raise data_dependent_shape()
    a, b = cast(start, expr.INT64), cast(limit, expr.INT64)
    fault = call.fault(NotFusable, "the range from {value} wraps round")
    call.builder.check((), lambda _: (a <= b) & (b - a).equals(index(length)), lambda _: a, fault)
    return (length,)


def _range(call: LowerContext) -> LazyTensor:
    start, limit, step = (widen(x.item) for x in call.operands)
    if start.number is None or limit.number is None or not step.number:
        shape = _moving_range(call, start, limit) if step.number == 1 else call.shape()
    else:
        span = limit.number - start.number
        if isinstance(span, float):  # ONNX rounds both the difference and the quotient.
            count = math.ceil((expr.const(span, step.dtype).number or 0) / step.number)
        else:
            count = -int(-span // step.number)
        shape = (max(count, 0),)
    dtype = call[0].dtype
    return LazyTensor(dtype, shape, lambda at: cast(start + cast(at[0], step.dtype) * step, dtype))


def _runs(old: Shape, new: Shape) -> list[tuple[int, int]]:
    """Places where both shapes can be cut with as many elements before the cut."""
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        before, after = (old[cuts[-1][0] : i], new[cuts[-1][1] : j]), (old[i:], new[j:])
        if all(before) and any(sym.product(a) == sym.product(b) for a, b in (before, after)):
            cuts.append((i, j))
    return [*cuts, (len(old), len(new))]


def _in_its_own_sizes(call: LowerContext) -> LazyTensor | None:
    """A Reshape's shape, if that repeats a changing size of the input by another formula."""
    wanted, old, sizes = call[1].fact.values or (), call[0].shape, call.sizes
    mine, theirs = (
        [n for n in a if not isinstance(n, int) and n not in b]
        for a, b in ((old, wanted), (wanted, old))
    )
    if -1 not in wanted or len(mine) != 1 or len(theirs) != 1 or not sizes.bounded(theirs[0]):
        return None
    (a,), (b,) = mine, theirs
    if sizes.fixed(a - b) or sizes.now(a) != sizes.now(b):
        return None
    sizes.same(a, b, "it changes the number of elements")
    return LazyTensor.of_sizes([a if n == b else n for n in wanted])


def _reshape(call: LowerContext) -> LazyTensor:
    """An axis that keeps its size keeps its index, which lets it be found to hold rows."""
    if call.node.op_type == "Reshape" and (plainer := _in_its_own_sizes(call)):
        return call.op("Reshape", call[0], plainer, **call.attributes("allowzero"))
    if call.node.op_type == "Reshape" and not call.attribute("allowzero"):
        # A size of 0 would stand for the old one, which gives every size a second case.
        for wanted, size in zip(call[1].fact.values or (), call.shape(), strict=False):
            if wanted not in (-1, size):
                call.sizes.expect_positive(wanted)
    x, shape = call[0], tuple(map(call.sizes.current, call.shape()))
    call.sizes.same(x.size, sym.product(shape), "it changes the number of elements")
    old, new = (tuple(size for size in sizes if size != 1) for sizes in (x.shape, shape))
    cuts = _runs(old, new)

    def place(at: Index) -> list[Expr]:
        given = [i for i, size in zip(at, shape, strict=True) if size != 1]
        found = itertools.chain.from_iterable(
            expr.unflatten(expr.flatten(given[j:end], new[j:end]), old[i:stop])
            for (i, j), (stop, end) in itertools.pairwise(cuts)
        )
        return [expr.ZERO if size == 1 else next(found) for size in x.shape]

    return x.view(shape, place)


def _squeeze(call: LowerContext) -> LazyTensor:
    x = call[0]
    axes = ops.axes(call.node, call.facts, x.rank) or [
        k for k, size in enumerate(x.shape) if size == 1 or call.sizes.decide(sym.equal(size, 1))
    ]
    for axis in axes:
        call.sizes.same(x.shape[axis], 1, "it removes an axis whose size is not 1")
    return x.without(axes)


def _transpose(call: LowerContext) -> LazyTensor:
    x = call[0]
    perm = list(call.attribute("perm") or range(x.rank)[::-1])
    if sorted(perm) != list(range(x.rank)):
        raise invalid(f"{perm} is no permutation of {x.rank} axes")
    return x.transposed(perm)


def _sizes(call: LowerContext, k: int) -> Shape:
    sizes = call[k].fact.values
    if sizes is None or not all(map(call.sizes.bounded, sizes)):
        raise data_dependent_shape()
    for size in sizes:
        call.sizes.require(size, 0, 2**63, "a size is negative")
    return sizes


def _expand(call: LowerContext) -> LazyTensor:
    x = call[0]
    return LazyTensor(x.dtype, call.sizes.broadcast(x.shape, _sizes(call, 1)), x.broadcast)


def _tile(call: LowerContext) -> LazyTensor:
    x = call[0]
    return x.view(
        [size * times for size, times in zip(x.shape, _sizes(call, 1), strict=True)],
        lambda at: [i % index(size) for i, size in zip(at, x.shape, strict=True)],
    )


def _split(call: LowerContext) -> list[LazyTensor]:
    x, axis = call[0], call.axis()
    lengths = [call.shape(k)[axis] for k in range(len(call.node.outputs))]
    *starts, end = itertools.accumulate(lengths, initial=0)
    call.sizes.same(end, x.shape[axis], "its parts do not add up to the whole")
    return [x.part(axis, *span) for span in zip(starts, lengths, strict=True)]


def _pad(call: LowerContext) -> LazyTensor:
    x, shape, mode = call[0], call.shape(), call.attribute("mode", "constant")
    pads = ops.integers(call.node, "pads", call.facts) or ()
    axes = ops.axes(call.node, call.facts, x.rank) or range(x.rank)
    given = call.optional(2)
    fill = given.item if given and given.size else expr.const(call.attribute("value", 0), x.dtype)
    kept: dict[int, tuple[Int, Int, Int]] = {}  # how much is added, how much is cut, what is left
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before != 0 or after != 0:
            cut = sym.maximum(-before, 0)
            left = x.shape[axis] - cut - sym.maximum(-after, 0)
            kept[axis] = before + cut, cut, left
            if mode != "constant":
                call.sizes.require(left, 1, 2**63, "nothing is left to repeat")

    def element(at: Index) -> Expr:
        place, inside = list(at), expr.TRUE
        for axis, (added, cut, left) in kept.items():
            i, size = at[axis] - index(added), index(left)
            if mode == "constant":
                inside &= (i >= 0) & (i < size)
            place[axis] = _fold_back(mode, i, size) + index(cut)
        return guard(inside, x.at(tuple(place)), fill)

    return LazyTensor(x.dtype, shape, element)


def _fold_back(mode: str, i: Expr, size: Expr) -> Expr:
    if mode == "constant":
        return i
    if mode == "edge":
        return expr.clamp(i, 0, size - 1)
    if mode == "wrap":
        return expr.apply("mod", i, size)
    if mode == "reflect":
        period = (size - 1) * 2
        i = expr.apply("mod", i, period)
        return expr.apply("min", i, period - i)
    raise Refusal(Kind.UNUSUAL_FORM, "its mode {} is not fused", (Name(mode),))


def _trilu(call: LowerContext) -> LazyTensor:
    x, given = call[0], call.optional(1)

    def element(at: Index) -> Expr:
        above, k = at[-1] - at[-2], expr.ZERO if given is None else given.item
        kept = above >= k if call.attribute("upper", 1) else above <= k
        return where(kept, x.at(at), expr.const(0, x.dtype))

    return LazyTensor(x.dtype, x.shape, element)


def _eye_like(call: LowerContext) -> LazyTensor:
    dtype, shift = (
        supported(DataType(call.attribute("dtype", call[0].dtype))),
        call.attribute("k", 0),
    )
    if call[0].rank != 2:
        raise invalid("its input is not a matrix")
    return LazyTensor(dtype, call[0].shape, lambda at: cast((at[1] - at[0]).equals(shift), dtype))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("Flatten", "Reshape", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Identity": lambda call: call[0],
    "Pad": _pad,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda call: LazyTensor.filled((), index(call[0].size)),
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
}
