"""Operators whose indices can come from the data. Each is checked, and each access guarded."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....graph.analysis.infer import slice_ranges
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import INT64, Buffer, Expr, Index, cast, guard, index, where
from ...ir.program import Assign, Axis, Loop, NotFusable, space
from ...refusal import Kind, Name, Refusal, data_dependent_shape, invalid
from ..builder import Element, LazyTensor, put, without_ones
from ..call import LowerContext, Operator
from ..sizes import tidy

Placed = tuple[Index, Expr]
"""An index, and whether it is in range."""


def _from_front(i: Expr, size: Int) -> Expr:
    return where(i < 0, i + index(size), i)


def _checked(
    call: LowerContext, shape: Shape, given: Element, size: Int
) -> Callable[[Index], Placed]:
    """Indices into an axis of `size`, counted from the front."""

    def valid(at: Index) -> Expr:
        i = cast(given(at), INT64)
        return (i >= index(-size)) & (i < index(size))

    message = "index {value} is out of range for an axis of size {limit}"
    call.builder.check(shape, valid, given, call.fault(IndexError, message, size))
    return lambda at: ((_from_front(cast(given(at), INT64), size),), valid(at))


def _along(call: LowerContext, axis: int) -> Callable[[Index], Placed]:
    """Input 1 holds indices into one axis."""
    return _checked(call, call[1].shape, call[1].at, call[0].shape[axis])


def _elements(call: LowerContext) -> Callable[[Index], Placed]:
    """Each element of input 1 replaces one entry of its own index."""
    axis = call.axis()
    call.sizes.same(call[0].rank, call[1].rank, "its indices and its data differ in rank")
    for size, room in zip(put(call[1].shape, axis), put(call[0].shape, axis), strict=True):
        call.sizes.require(room - size, 0, 2**63, "its indices reach past its data")
    picked = _along(call, axis)
    return lambda at: (put(at, axis, *picked(at)[0]), picked(at)[1])


def _tuples(call: LowerContext, batch: int) -> tuple[Shape, Callable[[Index], Placed]]:
    """The last axis of input 1 holds the start of an index. Gives the shape of what is picked."""
    data, lead, depth = call[0], call[1].shape[:-1], call[1].shape[-1]
    if not isinstance(depth, int):
        depth = call.sizes.now(depth) if call.sizes.actual else 1
        call.sizes.guessed |= not call.sizes.actual
        call.sizes.same(call[1].shape[-1], depth, "its indices have no fixed length")
    call.sizes.require(data.rank - batch - depth, 0, 2**63, "its indices are too long")
    call.sizes.same_shape(lead[:batch], data.shape[:batch], "its batch sizes differ")

    def entry(k: int) -> Callable[[Index], Placed]:
        return _checked(call, lead, lambda at: call[1].at((*at, index(k))), data.shape[batch + k])

    entries = [entry(k) for k in range(depth)]

    def place(at: Index) -> Placed:
        found = [entry(at[: len(lead)]) for entry in entries]
        whole = (*at[:batch], *(i for (i,), _ in found), *at[len(lead) :])
        return whole, expr.every(valid for _, valid in found)

    return lead + data.shape[batch + depth :], place


def _picking(x: LazyTensor, shape: Shape, place: Callable[[Index], Placed]) -> LazyTensor:
    def element(at: Index) -> Expr:
        found, valid = place(at)
        return guard(valid, x.at(found))

    return LazyTensor(x.dtype, shape, element)


def _gather(call: LowerContext) -> LazyTensor:
    axis, rank = call.axis(), call[1].rank
    picked = _along(call, axis)

    def place(at: Index) -> Placed:
        found, valid = picked(at[axis : axis + rank])
        return put(at, axis, *found, drop=rank), valid

    return _picking(call[0], put(call[0].shape, axis, *call[1].shape), place)


def _scatter(
    call: LowerContext,
    updates: LazyTensor,
    shape: Shape,
    place: Callable[[Index], Placed],
    serial: range,
) -> LazyTensor:
    """With a reduction, updates that may meet go one after another, along the `serial` axes."""
    builder, data = call.builder, call[0]
    call.sizes.same_shape(shape, updates.shape, "its updates and indices differ in shape")
    fold = call.attribute("reduction", "none")
    if fold not in ("none", "add", "mul", "min", "max"):
        raise Refusal(Kind.UNUSUAL_FORM, "its reduction {} is not fused", (Name(fold),))
    serial = range(0) if fold == "none" else serial
    turns = shape[serial.start : serial.stop]

    def write(buffer: Buffer) -> None:
        if 0 in shape or 0 in data.shape:
            return
        turn = Axis.named(builder.name("t"), sym.product(turns))
        axes, at = space(put(shape, serial.start, drop=len(serial)))
        at = put(at, serial.start, *expr.unflatten(turn.index, turns), drop=0)
        (found, valid), value = place(at), updates.at(at)
        found = without_ones(found, data.shape)
        if fold != "none":
            old = expr.widen(guard(valid, buffer[found]))
            value = cast(expr.apply(fold, old, expr.widen(value)), data.dtype)
        assign = Assign(axes, buffer, found, value, valid)
        builder.block.append(
            Loop(turn, index(turn.extent), expr.TRUE, (assign,), scatters=True) if turns else assign
        )

    result = builder.local(data.dtype, data.shape)
    builder.fill(result, data)
    write(result)
    # If others read the result, `passes.in_place` saves the copy instead.
    unread = all(
        ops.op(user) == "Identity" and not user.outputs[0].uses()
        for user in call.node.outputs[0].consumers()
    )
    return replace(LazyTensor.of(result, data.shape), patch=(data.at, write) if unread else None)


def _scattering(lower: Callable[[LowerContext], LazyTensor]) -> Operator:
    """Stores the indices and updates first, since the write may go straight to the loop's state."""

    def stored(call: LowerContext, x: LazyTensor | None) -> LazyTensor | None:
        local = x and any(buffer.kind == "local" for buffer, _ in x.element.loads())
        return call.builder.store(x) if x and local else x

    return lambda call: lower(
        replace(call, inputs=[call[0], *(stored(call, x) for x in call.inputs[1:])])
    )


def _scatter_nd(call: LowerContext) -> LazyTensor:
    return _scatter(call, call[2], *_tuples(call, 0), range(call[1].rank - 1))


def _scatter_elements(call: LowerContext) -> LazyTensor:
    axis = call.axis()
    return _scatter(call, call[2], call[1].shape, _elements(call), range(axis, axis + 1))


def _tensor_scatter(call: LowerContext) -> LazyTensor:
    cache, update, axis = call[0], call[1], call.axis(-2)
    starts = call.optional(2) or LazyTensor.filled(cache.shape[:1], expr.ZERO)
    mode, size, length = call.attribute("mode", "linear"), cache.shape[axis], update.shape[axis]
    if mode not in ("linear", "circular") or not axis:
        raise invalid("its mode or its axis is not valid")
    call.sizes.same_shape(starts.shape, cache.shape[:1], "its indices do not fit its batch")
    call.sizes.require(size - length, 0, 2**63, "its update is longer than its cache")

    def valid(at: Index) -> Expr:
        start = starts.at(at[:1])
        return (start >= 0) & (expr.TRUE if mode == "circular" else start <= index(size - length))

    def place(at: Index) -> Placed:
        start = starts.at(at[:1])
        i = start + at[axis] if mode == "linear" else (start % index(size) + at[axis]) % index(size)
        return put(at, axis, i), valid(at)

    message = "an update at index {value} does not fit an axis of size {limit}"
    call.builder.check(starts.shape, valid, starts.at, call.fault(IndexError, message, size))
    return _scatter(call, update, put(cache.shape, axis, length), place, range(0))


def _squeezed(value: ir.Value, axis: int, rank: int) -> bool:
    """Whether the model would fail unless that axis has length 1."""
    for user in value.consumers():
        if ops.op(user) == "Squeeze" and user.graph is value.graph:
            given = user.inputs[1] if len(user.inputs) > 1 else None
            tensor = None if given is None else ir.convenience.get_const_tensor(given)
            axes = ops.attribute(user, "axes", ()) if tensor is None else tensor.numpy().ravel()
            if axis in axes or axis - rank in axes:
                return True
    return False


def distance(start: Expr, end: Expr) -> Int | None:
    """`end - start`, where the form of the two shows it."""

    def split(x: Expr) -> tuple[Expr | None, Int]:
        if x.op == "cast" and x.args[0].dtype.is_integer():
            return split(x.args[0])
        if x.symbolic is not None or x.number is not None:
            return None, int(x.number or 0) if x.symbolic is None else x.symbolic
        if x.op in ("add", "sub"):
            (a, m), (b, n) = map(split, x.args)
            if b is None or (a is None and x.op == "add"):
                return a or b, m + n if x.op == "add" else m - n
        return x, 0

    (a, m), (b, n) = split(start), split(end)
    return n - m if a == b else None


def _moving_window(call: LowerContext, k: int, axis: int) -> tuple[Expr, int, Int, Expr] | None:
    """The start, step, length and validity of a Slice whose bounds change from step to step."""
    if call.optional(1) is None:  # They are attributes.
        return None
    size, steps = call[0].shape[axis], call.optional(4)
    bounds = [cast(call[side].at((index(k),)), INT64) for side in (1, 2)]
    start, end = (expr.clamp(_from_front(i, size), 0, index(size)) for i in bounds)
    step = 1 if steps is None else int(steps.at((index(k),)).number or 0)
    length = distance(*bounds)
    if any(i.number is not None for i in bounds):  # With one end at rest, no window moves.
        length = None
    if step > 0 and _squeezed(call.node.outputs[0], axis, call[0].rank):
        length, valid = 1, (start < end) & (end - start <= step)
        message = "the range from {value}, on an axis of size {limit}, is not the one element that"
        fault = call.fault(IndexError, f"{message} Squeeze needs", size)
    elif step == 1 and length is not None and call.sizes.bounded(length) and sym.le(0, length):
        valid = (end - start).equals(index(length))
        fault = call.fault(
            NotFusable, "the range from {value} is cut short by a size of {limit}", size
        )
    else:
        return None
    call.builder.check((), lambda _: valid, lambda _: bounds[0], fault)
    return start, step, length, valid


def _slice(call: LowerContext) -> LazyTensor:
    x = call[0]
    shape, valid = list(x.shape), expr.TRUE
    moves: dict[int, tuple[Expr, int]] = {}
    for k, (axis, taken) in enumerate(slice_ranges(call.node, call.facts).items()):
        fixed = taken is not None and call.sizes.fixed(taken.length)
        if not fixed and (window := _moving_window(call, k, axis)):
            start, step, shape[axis], inside = window
            valid &= inside
        elif taken is not None and call.sizes.bounded(taken.length):
            start, step = index(taken.start), taken.step
            shape[axis] = call.sizes.uncapped(tidy(taken.length))
        else:
            raise data_dependent_shape()
        moves[axis] = start, 0 if shape[axis] == 1 else step

    def place(at: Sequence[Expr]) -> Placed:
        moved = (moves[k][0] + i * moves[k][1] if k in moves else i for k, i in enumerate(at))
        return tuple(moved), valid

    return _picking(x, tuple(shape), place)


def _one_hot(call: LowerContext) -> LazyTensor:
    given, depth, values = call[0], call[1].item, call[2]
    size = depth.symbolic if depth.number is None else int(depth.number)
    if size is None:
        raise data_dependent_shape()
    call.sizes.require(size, 1, 2**63, "its depth is not positive")
    axis = ops.axis(call.attribute("axis", -1), given.rank + 1)

    def element(at: Index) -> Expr:
        hot = _from_front(cast(given.at(put(at, axis)), INT64), size).equals(at[axis])
        return where(hot, values.at((index(1),)), values.at((index(0),)))

    return LazyTensor(values.dtype, put(given.shape, axis, size, drop=0), element)


OPERATORS: dict[str, Operator] = {
    "Gather": _gather,
    "GatherElements": lambda call: _picking(call[0], call[1].shape, _elements(call)),
    "GatherND": lambda call: _picking(call[0], *_tuples(call, call.attribute("batch_dims", 0))),
    "OneHot": _one_hot,
    "Scatter": _scattering(_scatter_elements),
    "ScatterElements": _scattering(_scatter_elements),
    "ScatterND": _scattering(_scatter_nd),
    "Slice": _slice,
    "TensorScatter": _scattering(_tensor_scatter),
}
