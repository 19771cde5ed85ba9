"""Makes a loop write a scan output straight to where the nodes after the loop would move it.

Those nodes may only permute and reverse axes. For a Transpose, the loop before and after is:

    loop t < n0:                          loop t < n0:
      for i0 < n1: v3[t, i0] = v2[i0]       for i0 < n1: out0[i0, t] = v2[i0]
    (out0 is v3, transposed)
"""

from dataclasses import replace
from typing import NamedTuple

from ..ir import expr
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axes, Loop, map_assignments, space
from ..refusal import Kind, Refusal
from .builder import LazyTensor


class _Source(NamedTuple):
    """The axis of the loop's own buffer that an axis of the output runs along."""

    axis: int
    backwards: bool


def write_rearranged(loop: Loop, result: LazyTensor, output: Buffer) -> Loop:
    """Return the loop with its writes redirected to `output`.

    `result` is the output's value, which must be a view of a buffer that the loop fills.
    """
    axes, output_index = space(result.shape)
    load = result.at(output_index)
    sources = _sources(load, axes)
    is_permutation = len(sources) == len(axes) == len(load.args)
    if load.buffer is None or loop.go != expr.TRUE or not is_permutation:
        raise Refusal(Kind.UNUSUAL_FORM, "the nodes after it do more than rearrange a scan output")

    def redirected(assign: Assign) -> Assign:
        if assign.target is not load.buffer:
            return assign
        at = []
        for i, size in zip(output_index, result.shape, strict=True):
            if i not in sources:  # An axis of size 1.
                at.append(i)
                continue
            axis, backwards = sources[i]
            at.append(expr.index(size) - 1 - assign.at[axis] if backwards else assign.at[axis])
        return replace(assign, target=output, at=tuple(at))

    return replace(loop, body=map_assignments(loop.body, redirected))


def _sources(load: Expr, axes: Axes) -> dict[Expr, _Source]:
    """Return where the load uses each axis's index, either as it is or counted from the end."""
    sources = {}
    for position, i in enumerate(load.args):
        for axis in axes:
            if i == axis.index:
                sources[axis.index] = _Source(position, backwards=False)
            elif i == expr.index(axis.extent - 1 - axis.value):
                sources[axis.index] = _Source(position, backwards=True)
    return sources
