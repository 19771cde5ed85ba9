"""Lowers the operators whose indices can come from the data: gathers, scatters, Slice and OneHot.

A bad index must both be reported and do no harm. So a statement checks the indices, and every
access through them stands under the same condition. `y = Gather(x, picks)` becomes, in short:

    for i0 < n1: if not in_range(picks[i0]): fault0 = picks[i0]
    y[i0] is guard(in_range(picks[i0]), x[picks[i0]], 0)
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....graph.analysis.infer import slice_ranges
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import INT64, Buffer, Expr, Index, cast, guard, index, where
from ...ir.program import Assign, Loop, NotFusable, space
from ...refusal import Kind, Name, Refusal, data_dependent_shape, invalid
from ..builder import Element, InPlaceUpdate, LazyTensor, splice, without_ones
from ..call import LowerContext, Operator
from ..sizes import simplify_suffix_length


class _Access(NamedTuple):
    """An index into the data, or a part of one, and the condition under which it is in range."""

    at: Index
    is_valid: Expr


_IndexMap = Callable[[Index], _Access]
"""From an index into a gather's result, or into a scatter's updates, to the access to the data."""


def _from_front(i: Expr, size: Int) -> Expr:
    return where(i < 0, i + index(size), i)


def _axis_in_words(call: LowerContext, size: Int) -> str:
    """Return the words for an axis in the message of a fault whose limit is `size`."""
    return (
        "an axis of size {limit}" if call.sizes.is_invariant(size) else "an axis of changing size"
    )


def _checked_indices(call: LowerContext, shape: Shape, indices: Element, size: Int) -> _IndexMap:
    """Emit the check of a tensor of indices into one axis, and return the map that reads them."""

    def is_valid(at: Index) -> Expr:
        i = cast(indices(at), INT64)
        return (i >= index(-size)) & (i < index(size))

    message = "index {value} is out of range for " + _axis_in_words(call, size)
    call.builder.check(shape, is_valid, indices, call.fault(IndexError, message, size))
    return lambda at: _Access((_from_front(cast(indices(at), INT64), size),), is_valid(at))


def _indices_along(call: LowerContext, axis: int) -> _IndexMap:
    """Return `_checked_indices` for input 1, whose elements index one axis of input 0."""
    return _checked_indices(call, call[1].shape, call[1].at, call[0].shape[axis])


def _element_map(call: LowerContext) -> _IndexMap:
    """Return the map of GatherElements and ScatterElements: (i, j) to (i, indices[i, j])."""
    data, indices, axis = call[0], call[1], call.axis()
    call.sizes.unify(data.rank, indices.rank, "its indices and its data differ in rank")
    for used, size in zip(splice(indices.shape, axis), splice(data.shape, axis), strict=True):
        call.sizes.require_at_least(size - used, 0, "its indices reach past its data")
    along_axis = _indices_along(call, axis)

    def access(at: Index) -> _Access:
        position, is_valid = along_axis(at)
        return _Access(splice(at, axis, *position), is_valid)

    return access


def _tuple_map(call: LowerContext, batch_rank: int) -> tuple[Shape, _IndexMap]:
    """Return the shape that GatherND reads or ScatterND writes, and its map.

    Along the last axis of the indices lies a tuple, which is the start of an index into the data.
    """
    data, indices, sizes = call[0], call[1], call.sizes
    tuples, tuple_length = indices.shape[:-1], indices.shape[-1]
    if not isinstance(tuple_length, int):  # The result's rank depends on it.
        if sizes.is_for_a_run:
            tuple_length = sizes.concrete(tuple_length)
        else:
            tuple_length = 1
            sizes.has_guessed = True
        sizes.unify(indices.shape[-1], tuple_length, "its indices have no fixed length")
    sizes.require_at_least(data.rank - batch_rank - tuple_length, 0, "its indices are too long")
    sizes.unify_shapes(tuples[:batch_rank], data.shape[:batch_rank], "its batch sizes differ")

    def component(k: int) -> _IndexMap:
        size = data.shape[batch_rank + k]
        return _checked_indices(call, tuples, lambda at: indices.at((*at, index(k))), size)

    components = [component(k) for k in range(tuple_length)]

    def access(at: Index) -> _Access:
        parts = [component(at[: len(tuples)]) for component in components]
        into_data = (*at[:batch_rank], *(part.at[0] for part in parts), *at[len(tuples) :])
        return _Access(into_data, expr.every(part.is_valid for part in parts))

    return tuples + data.shape[batch_rank + tuple_length :], access


def _gathered(data: LazyTensor, shape: Shape, access: _IndexMap) -> LazyTensor:
    """Return the tensor that reads `data` through a map, with 0 where an index is not valid."""

    def element(at: Index) -> Expr:
        source, is_valid = access(at)
        return guard(is_valid, data.at(source))

    return LazyTensor(data.dtype, shape, element)


def _gather(call: LowerContext) -> LazyTensor:
    axis, rank = call.axis(), call[1].rank
    along_axis = _indices_along(call, axis)

    def access(at: Index) -> _Access:
        position, is_valid = along_axis(at[axis : axis + rank])
        return _Access(splice(at, axis, *position, drop=rank), is_valid)

    return _gathered(call[0], splice(call[0].shape, axis, *call[1].shape), access)


def _gather_elements(call: LowerContext) -> LazyTensor:
    return _gathered(call[0], call[1].shape, _element_map(call))


def _gather_nd(call: LowerContext) -> LazyTensor:
    shape, access = _tuple_map(call, call.attribute("batch_dims", 0))
    return _gathered(call[0], shape, access)


def _scatter(
    call: LowerContext, updates: LazyTensor, shape: Shape, access: _IndexMap, colliding: range
) -> LazyTensor:
    """Emit a copy of input 0 and the writes to it, and return that copy.

    Updates that differ only along the `colliding` axes of `shape` may have one target. With a
    reduction, those axes become an inner loop, so that such updates go one after another.
    """
    builder, data = call.builder, call[0]
    call.sizes.unify_shapes(shape, updates.shape, "its updates and indices differ in shape")
    reduction = call.attribute("reduction", "none")
    if reduction not in ("none", "add", "mul", "min", "max"):
        raise Refusal(Kind.UNUSUAL_FORM, "its reduction {} is not fused", (Name(reduction),))
    serial = range(0) if reduction == "none" else colliding
    serial_shape = shape[serial.start : serial.stop]

    def write_updates(buffer: Buffer) -> None:
        if 0 in shape or 0 in data.shape:
            return
        counter = builder.counter(sym.product(serial_shape))
        axes, parallel_index = space(splice(shape, serial.start, drop=len(serial)))
        serial_index = expr.unflatten(counter.index, serial_shape)
        at = splice(parallel_index, serial.start, *serial_index, drop=0)
        target, is_valid = access(at)
        target = without_ones(target, data.shape)
        value = updates.at(at)
        if reduction != "none":
            old = expr.widen(guard(is_valid, buffer[target]))
            value = cast(expr.apply(reduction, old, expr.widen(value)), data.dtype)
        assign = Assign(axes, buffer, target, value, is_valid)
        if serial_shape:
            count = index(counter.extent)
            builder.block.append(
                Loop(counter, count, expr.TRUE, (assign,), is_within_operator=True)
            )
        else:
            builder.block.append(assign)

    copy = builder.local(data.dtype, data.shape)
    builder.fill(copy, data)
    write_updates(copy)
    result = LazyTensor.of(copy, data.shape)
    # If the result only becomes a state, the writes can go straight to that state, and the copy is
    # dead code. If other nodes read the result, `passes.in_place` saves the copy instead.
    is_only_returned = all(
        ops.op(user) == "Identity" and not user.outputs[0].uses()
        for user in call.node.outputs[0].consumers()
    )
    if is_only_returned:
        return replace(result, update=InPlaceUpdate(data.at, write_updates))
    return result


def _with_stored_updates(lower: Callable[[LowerContext], LazyTensor]) -> Operator:
    """Wrap a scatter so that its indices and updates are stored first.

    Its writes may be emitted at the end of the step, when the states that they read have changed.
    """

    def wrapped(call: LowerContext) -> LazyTensor:
        data = call[0]
        others = [call.builder.store(x) if x and x.reads_locals else x for x in call.inputs[1:]]
        return lower(replace(call, inputs=[data, *others]))

    return wrapped


def _scatter_nd(call: LowerContext) -> LazyTensor:
    updates = call[2]
    shape, access = _tuple_map(call, batch_rank=0)
    return _scatter(call, updates, shape, access, colliding=range(call[1].rank - 1))


def _scatter_elements(call: LowerContext) -> LazyTensor:
    axis = call.axis()
    return _scatter(call, call[2], call[1].shape, _element_map(call), range(axis, axis + 1))


def _tensor_scatter(call: LowerContext) -> LazyTensor:
    """Lower TensorScatter, which writes a run of rows into a cache from a start for each batch."""
    cache, update, axis = call[0], call[1], call.axis(-2)
    starts = call.optional(2) or LazyTensor.filled(cache.shape[:1], expr.ZERO)
    mode, size, length = call.attribute("mode", "linear"), cache.shape[axis], update.shape[axis]
    if mode not in ("linear", "circular") or axis == 0:
        raise invalid("its mode or its axis is not valid")
    call.sizes.unify_shapes(starts.shape, cache.shape[:1], "its indices do not fit its batch")
    call.sizes.require_at_least(size - length, 0, "its update is longer than its cache")

    def is_valid(at: Index) -> Expr:
        start = starts.at(at[:1])
        fits = expr.TRUE if mode == "circular" else start <= index(size - length)
        return (start >= 0) & fits

    def access(at: Index) -> _Access:
        start = starts.at(at[:1])
        if mode == "circular":
            row = (start % index(size) + at[axis]) % index(size)
        else:
            row = start + at[axis]
        return _Access(splice(at, axis, row), is_valid(at))

    message = "an update at index {value} does not fit " + _axis_in_words(call, size)
    call.builder.check(starts.shape, is_valid, starts.at, call.fault(IndexError, message, size))
    return _scatter(call, update, splice(cache.shape, axis, length), access, colliding=range(0))


def _is_squeezed(value: ir.Value, axis: int, rank: int) -> bool:
    """Return whether a Squeeze removes that axis, so that the model fails unless its size is 1."""
    for user in value.consumers():
        if ops.op(user) != "Squeeze" or user.graph is not value.graph:
            continue
        axes_input = user.inputs[1] if len(user.inputs) > 1 else None
        tensor = None if axes_input is None else ir.convenience.get_const_tensor(axes_input)
        axes = ops.attribute(user, "axes", ()) if tensor is None else tensor.numpy().ravel()
        if axis in axes or axis - rank in axes:
            return True
    return False


def distance(start: Expr, end: Expr) -> Int | None:
    """Return `end - start` as a formula in sizes, or None if the two expressions do not show it.

    It is 3 for `x[i]` and `x[i] + 3`. Integers may wrap round, so a caller checks it at run time.
    """
    start_base, start_offset = _base_and_offset(start)
    end_base, end_offset = _base_and_offset(end)
    return end_offset - start_offset if start_base == end_base else None


def _base_and_offset(x: Expr) -> tuple[Expr | None, Int]:
    """Split an integer into a part that depends on the data, if any, plus a formula in sizes."""
    if x.op == "cast" and x.args[0].dtype.is_integer():
        return _base_and_offset(x.args[0])
    if x.symbolic is not None:
        return None, x.symbolic
    if x.number is not None:
        return None, int(x.number)
    if x.op in ("add", "sub"):
        (left, left_offset), (right, right_offset) = map(_base_and_offset, x.args)
        if x.op == "add" and (left is None or right is None):
            return left or right, left_offset + right_offset
        if x.op == "sub" and right is None:
            return left, left_offset - right_offset
    return x, 0


class _SliceWindow(NamedTuple):
    """What a Slice takes along one axis, and the condition under which it is that long."""

    start: Expr
    step: int
    length: Int
    is_valid: Expr = expr.TRUE


def _moving_window(call: LowerContext, k: int, axis: int) -> _SliceWindow | None:
    """Return the window of a Slice's k-th bounds if it moves but keeps its length, or else None.

    Slice clamps its bounds, so `x[t : t + 3]` is shorter at the end of the axis. Here it is taken
    to have the length 3, and a run-time check reports a step in which it has not.
    """
    if call.optional(1) is None:  # Before opset 10, the bounds are attributes.
        return None
    size, steps = call[0].shape[axis], call.optional(4)
    bounds = [cast(call[position].at((index(k),)), INT64) for position in (1, 2)]
    start, end = (expr.clamp(_from_front(i, size), 0, index(size)) for i in bounds)
    step = 1 if steps is None else int(steps.at((index(k),)).number or 0)
    both_ends_move = all(i.number is None for i in bounds)
    length = distance(*bounds) if both_ends_move else None
    if step > 0 and _is_squeezed(call.node.outputs[0], axis, call[0].rank):
        length = 1
        is_valid = (start < end) & (end - start <= step)
        where_from = "the range from {value}, on " + _axis_in_words(call, size)
        message = f"{where_from}, is not the one element that Squeeze needs"
        fault = call.fault(IndexError, message, size)
    elif (
        step == 1 and length is not None and call.sizes.is_computable(length) and sym.le(0, length)
    ):
        is_valid = (end - start).equals(index(length))
        # The model is valid with a short window, so the run is handed back to ORT.
        cause = "a size of {limit}" if call.sizes.is_invariant(size) else "a changing size"
        fault = call.fault(NotFusable, "the range from {value} is cut short by " + cause, size)
    else:
        return None
    call.builder.check((), lambda _: is_valid, lambda _: bounds[0], fault)
    return _SliceWindow(start, step, length, is_valid)


def _slice(call: LowerContext) -> LazyTensor:
    x, sizes = call[0], call.sizes
    windows: dict[int, _SliceWindow] = {}
    for k, (axis, inferred) in enumerate(slice_ranges(call.node, call.facts).items()):
        window = None
        if inferred is None or not sizes.is_invariant(inferred.length):
            window = _moving_window(call, k, axis)
        if window is None:
            if inferred is None or not sizes.is_computable(inferred.length):
                raise data_dependent_shape()
            length = sizes.without_sentinel_end(simplify_suffix_length(inferred.length))
            window = _SliceWindow(index(inferred.start), inferred.step, length)
        # A single element needs no step, and a huge one could overflow an index.
        windows[axis] = window._replace(step=0) if window.length == 1 else window
    is_valid = expr.every(window.is_valid for window in windows.values())

    def access(at: Index) -> _Access:
        source = list(at)
        for axis, window in windows.items():
            source[axis] = window.start + at[axis] * window.step
        return _Access(tuple(source), is_valid)

    shape = tuple(windows[k].length if k in windows else size for k, size in enumerate(x.shape))
    return _gathered(x, shape, access)


def _one_hot(call: LowerContext) -> LazyTensor:
    indices, depth, off_and_on = call[0], call[1].item, call[2]
    size = depth.symbolic if depth.number is None else int(depth.number)
    if size is None:
        raise data_dependent_shape()
    call.sizes.require_at_least(size, 1, "its depth is not positive")
    axis = ops.axis(call.attribute("axis", -1), indices.rank + 1)

    def element(at: Index) -> Expr:
        hot = _from_front(cast(indices.at(splice(at, axis)), INT64), size)
        return where(hot.equals(at[axis]), off_and_on.at((index(1),)), off_and_on.at((index(0),)))

    return LazyTensor(off_and_on.dtype, splice(indices.shape, axis, size, drop=0), element)


OPERATORS: dict[str, Operator] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Scatter": _with_stored_updates(_scatter_elements),
    "ScatterElements": _with_stored_updates(_scatter_elements),
    "ScatterND": _with_stored_updates(_scatter_nd),
    "Slice": _slice,
    "TensorScatter": _with_stored_updates(_tensor_scatter),
}
