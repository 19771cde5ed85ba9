"""Recognises matrix products, and moves those that need no state out of the loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..ir import expr, program
from ..ir.expr import TRUE, Expr
from ..ir.program import Assign, Axes, NotFusable, Program
from ..ir.shapes import FIRST, LAST
from ..ir.verify import checked
from .shares import widened
from .simplify import batchable, defined_once, independent, prune, simplify


class ProductAxes(NamedTuple):
    """For each value of `batch`, the result at [m, n] sums `left[m, k] * right[k, n]`."""

    left: Expr
    right: Expr
    batch: Axes
    m: Axes
    n: Axes
    k: Axes


def match(assign: Assign, steady: Callable[[Expr], bool]) -> ProductAxes | None:
    """An operand that is `steady` goes on the right, as weights do."""
    if not assign.is_product:
        return None
    last = assign.axes[-1].symbol
    left, right = sorted(assign.value.args, key=lambda x: (steady(x), last in x.symbols))
    m = tuple(axis for axis in assign.axes if axis.symbol not in right.symbols)
    n = tuple(axis for axis in assign.axes if axis not in m and axis.symbol not in left.symbols)
    batch = tuple(axis for axis in assign.axes if axis not in m + n)
    return ProductAxes(left, right, batch, m, n, assign.reduce_axes)


def widest_load(x: Expr, axes: Axes) -> Expr | None:
    """The one that varies along most of the axes. Its type is that in which `x` is stored."""
    own = {axis.symbol for axis in axes}
    loads = [found for found in x.nodes() if found.buffer is not None]
    return max(reversed(loads), key=lambda load: len(load.symbols & own), default=None)


def inner_axis(load: Expr | None, axes: Axes) -> program.Axis | None:
    """The axis along which its elements lie side by side."""
    return next((a for a in axes if load and program.stride(load, a.symbol) == 1), None)


@checked
def products_first(whole: Program) -> tuple[Program, Program]:
    """A program that has, before an empty loop, the products of a span's steps; and the rest."""
    if whole.loop.go != TRUE or whole.loop.growing or not whole.states:
        raise NotFusable("it may stop early, or its state grows, or it has none")
    single = defined_once(whole.block) - set(whole.states)
    steady, changing = independent(whole.before, single, program.writes(whole.loop.body), set())
    free = batchable(whole.loop, single, program.writes(changing))
    counter = whole.loop.counter
    products = [a for a in program.assignments(free) if a.is_product]
    free = prune(free, [a.target for a in products])
    if not products:
        raise NotFusable("no product is free of the state")
    early, wide = widened(free, counter.symbol, FIRST, LAST - FIRST, LAST - FIRST)
    copies, read = [], {}
    for k, product in enumerate(products):
        result = wide[product.target]
        passed = replace(result, name=f"early{k}", kind="output")
        axes, at = program.space(result.shape)
        copies.append(Assign(axes, passed, at, result[at]))
        place = counter.index - expr.index(FIRST), *product.at
        value = replace(passed, kind="input")[place]
        read[product] = Assign(product.axes, product.target, product.at, value)
    before = prune((*steady, *early, *copies))
    idle = replace(whole.loop, body=())
    body = program.map_assignments(whole.loop.body, lambda assign: read.get(assign, assign))
    return (
        replace(whole, states=(), faults={}, before=before, loop=idle, after=()),
        simplify(replace(whole, loop=replace(whole.loop, body=body))),
    )
