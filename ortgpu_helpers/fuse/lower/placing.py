"""Writes a scan output straight to where the nodes after the loop would move it."""

from dataclasses import replace

from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Loop, space
from ..refusal import Kind, Refusal
from .builder import LazyTensor


def placed(loop: Loop, final: LazyTensor, target: Buffer) -> Loop:
    """`final` shows a buffer that the loop fills, with its axes permuted or reversed."""
    axes, at = space(final.shape)
    load = final.at(at)
    sources: dict[Expr, tuple[int, bool]] = {}
    for k, i in enumerate(load.args):
        for axis in axes:
            if i in (axis.index, expr.index(axis.extent - 1 - axis.value)):
                sources[axis.index] = k, i != axis.index
    if (
        load.buffer is None
        or loop.go != expr.TRUE
        or not len(sources) == len(axes) == len(load.args)
    ):
        raise Refusal(Kind.UNUSUAL_FORM, "the nodes after it do more than rearrange a scan output")

    def place(assign: Assign, i: Expr, size: Expr) -> Expr:
        if i not in sources:
            return i
        k, backwards = sources[i]
        return size - 1 - assign.at[k] if backwards else assign.at[k]

    def change(assign: Assign) -> Assign:
        if assign.target is not load.buffer:
            return assign
        new = (place(assign, i, expr.index(size)) for i, size in zip(at, final.shape, strict=True))
        return replace(assign, target=target, at=tuple(new))

    return replace(loop, body=program.map_assignments(loop.body, change))
