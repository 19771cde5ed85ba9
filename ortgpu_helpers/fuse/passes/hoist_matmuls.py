"""Computes the matrix products that need no state for many steps at once, ahead of those steps.

One large product reuses its weights better than many small ones. So

    loop t:
      for j: a[j] = add over k: x[t, k] * w[k, j]
      for j: state[j] = tanh(state[j] + a[j])

becomes, for the steps from `start` on,

    for s < count, j: a[s, j] = add over k: x[start + s, k] * w[k, j]
    loop t:
      for j: state[j] = tanh(state[j] + a[t - start, j])

`hoist_in_blocks` does this for a few steps at a time, inside one kernel. `hoist_to_program` does it
for a whole span, in a program of its own.
"""

from collections.abc import Callable, Iterable, Set
from dataclasses import replace

from ..analysis.dependence import batchable, defined_once, split_invariant
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer
from ..ir.program import Assign, Block, Loop, NotFusable, Program, Statement
from ..ir.shapes import FIRST, LAST
from ..ir.verify import checked
from .simplify import prune, simplify
from .tiling import TiledAxis, Widener


def _hoistable(
    loop: Loop, movable: Set[Buffer], changing: Iterable[Buffer], wanted: Callable[[Assign], bool]
) -> list[Assign]:
    """Return the `wanted` assignments of a step that need no state, with those that feed them."""
    free = batchable(loop, movable, changing)
    roots = [assign.target for assign in program.assignments(free) if wanted(assign)]
    return program.assignments(prune(free, roots))


def hoist_in_blocks(
    loop_program: Program,
    steps: TiledAxis,
    is_early: Callable[[Assign], bool],
    is_late: Callable[[Statement], bool],
) -> tuple[Block, Program, Block]:
    """Return the code that precedes a block of steps, the program without it, and what follows.

    `steps` tiles the loop's counter. An assignment that `is_early` moves before the block if it
    needs no state. One that `is_late` moves after the block; no other may read what it writes.
    """
    loop = loop_program.loop
    early = _hoistable(loop, defined_once(loop_program.block), (), is_early)
    late = program.assignments(filter(is_late, loop.body))
    moved = {id(assign) for assign in early + late}
    if not moved:
        return (), loop_program, ()
    widener = Widener([steps], always=[*program.writes(early), *program.reads(late)])
    this_step = {steps: loop.counter.index - expr.index(steps.start)}
    body = tuple(
        widener.at_places(statement, this_step)
        for statement in loop.body
        if id(statement) not in moved
    )
    rest = replace(loop_program, loop=replace(loop, body=body))
    return tuple(map(widener.widen, early)), rest, tuple(map(widener.widen, late))


@checked
def hoist_to_program(loop_program: Program) -> tuple[Program, Program]:
    """Return a program that computes the products of a span's steps, and one that does the rest.

    The first has an empty loop, and an output for each product. The second reads those as inputs.
    Raise `NotFusable` if there is nothing to hoist.
    """
    loop = loop_program.loop
    if loop.go != TRUE or loop.growing or not loop_program.states:
        raise NotFusable("it may stop early, or its state grows, or it has none")
    movable = defined_once(loop_program.block) - set(loop_program.states)
    setup, unmoved = split_invariant(loop_program.before, movable, program.writes(loop.body), set())
    early = _hoistable(loop, movable, program.writes(unmoved), lambda assign: assign.is_product)
    if not early:
        raise NotFusable("no product is free of the state")
    span = TiledAxis(loop.counter, FIRST, LAST - FIRST, LAST - FIRST)
    products = [assign for assign in early if assign.is_product]
    widener = Widener([span], tuple(early), always=program.writes(products))
    stores: list[Assign] = []
    loads: dict[Assign, Assign] = {}
    for k, product in enumerate(products):
        result = widener.buffers[product.target]
        output = replace(result, name=f"early{k}", kind="output")
        axes, at = program.space(result.shape)
        stores.append(Assign(axes, output, at, result[at]))
        value = replace(output, kind="input")[loop.counter.index - expr.index(FIRST), *product.at]
        loads[product] = Assign(product.axes, product.target, product.at, value)
    before = prune((*setup, *map(widener.widen, early), *stores))
    body = program.map_assignments(loop.body, lambda assign: loads.get(assign, assign))
    return (
        replace(
            loop_program, states=(), faults={}, before=before, loop=replace(loop, body=()), after=()
        ),
        simplify(replace(loop_program, loop=replace(loop, body=body))),
    )
