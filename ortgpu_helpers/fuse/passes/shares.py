"""The code for a share of some axes, and the reverse: a symbol that becomes an axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import expr, program
from ..ir.expr import Buffer, Expr, Index
from ..ir.program import ARG_OPS, Assign, Axes, Axis, Block

Held: TypeAlias = tuple[Axes, ...]
"""For each share, the axes of a statement that it is taken from, as if they were one; or none."""
Dims: TypeAlias = tuple[tuple[int, ...], ...]
"""The same for a buffer."""


class Share(NamedTuple):
    start: Int
    axis: Axis
    room: int
    """The most that its axis can have. With 1, the axis is left out."""


class Narrowed(NamedTuple):
    """What is left of a buffer of which only a share is kept."""

    buffer: Buffer
    dims: Dims


def dims_of(at: Index, held: Held) -> Dims:
    """Where an index has the held axes unchanged."""
    return tuple(
        tuple(at.index(a.index) for a in axes) if all(a.index in at for a in axes) else ()
        for axes in held
    )


def _replaced(items: Sequence[object], dims: Dims, new: Sequence[object | None]) -> tuple:  # type: ignore[type-arg]
    """The first of each share's entries becomes the new one, unless that is `None`. The rest go."""
    changes = {
        d: None if k else x for ds, x in zip(dims, new, strict=True) for k, d in enumerate(ds)
    }
    kept = (changes.get(d, item) for d, item in enumerate(items))
    return tuple(item for item in kept if item is not None)


def narrowed(buffer: Buffer, dims: Dims, shares: Sequence[Share]) -> Narrowed:
    rooms = [share.room if share.room > 1 else None for share in shares]
    return Narrowed(replace(buffer, shape=_replaced(buffer.shape, dims, rooms)), dims)


def localised(
    assign: Assign, held: Held, shares: Sequence[Share], private: Mapping[Buffer, Narrowed]
) -> Assign:
    """Where a share is of a reduced axis, the result is that of the share alone."""
    own = [share.axis if share.room > 1 else None for share in shares]
    places: dict[sym.Symbol, Int] = {}
    for axes, share, axis in zip(held, shares, own, strict=True):
        flat = share.start + (axis.value if axis else 0)
        for k, old in enumerate(axes):
            place = flat // sym.product(program.extents(axes[k + 1 :]))
            places[old.symbol] = place % old.extent if k else place

    def narrow(x: Expr) -> Expr:
        if x.buffer is None or x.buffer not in private:
            return x
        buffer, dims = private[x.buffer]
        return buffer[_replaced(x.args, dims, [axis and axis.index for axis in own])]

    def local(x: Expr) -> Expr:
        return expr.substitute(expr.transform(x, narrow), places)

    target, value = local(assign.target[assign.at]), local(assign.value)
    axes, over = (
        _replaced(old, dims_of(program.indices(old), held), own)
        for old in (assign.axes, assign.reduce_axes)
    )
    if assign.reduce_op in ARG_OPS and not over:
        value = expr.ZERO
    assert target.buffer is not None
    fold = assign.reduce_op if over else ""
    return Assign(axes, target.buffer, target.args, value, local(assign.predicate), fold, over)


def widened(
    block: Block, symbol: sym.Symbol, start: Int, extent: Int, room: Int
) -> tuple[Block, dict[Buffer, Buffer]]:
    """Does at once what the block does for `extent` values of a symbol, from `start` on.

    What depends on the symbol gets a new first axis. No branch or inner loop may depend on it.
    """
    axis, wide = Axis.named("x", extent), dict[Buffer, Buffer]()
    waiting = program.assignments(block)

    def depends(assign: Assign) -> bool:
        direct = any(symbol in x.symbols for x in assign.expressions)
        return direct or any(buffer in wide for buffer in program.buffers((assign,)))

    while True:
        known = len(wide)
        for assign in waiting:
            if assign.target.kind == "local" and assign.target not in wide and depends(assign):
                wide[assign.target] = replace(assign.target, shape=(room, *assign.target.shape))
        if len(wide) == known:
            break

    def load(x: Expr) -> Expr:
        return wide[x.buffer][axis.index, *x.args] if x.buffer in wide else x

    def change(assign: Assign) -> Assign:
        if not depends(assign):
            return assign
        new = program.map_expressions(
            assign, lambda x: expr.substitute(expr.transform(x, load), {symbol: start + axis.value})
        )
        if new.target in wide:
            new = replace(new, target=wide[new.target], at=(axis.index, *new.at))
        return replace(new, axes=(axis, *new.axes))

    return program.map_assignments(block, change), wide
