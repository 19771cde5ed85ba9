"""The stages of a schedule, and the ways to walk over them.

A *stage* is a piece of a program that becomes one call or one control structure in C++: a loop
nest, a call of a matrix product's micro-kernel, or an If or inner loop that holds further stages.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ...symbolic import Int
from ..analysis import work
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axes, Axis, Block, If, Loop, Statement
from .products import MatmulCall


@dataclass(eq=False)
class LoopNest:
    """Assignments with the same axes, which run in one nest of loops.

    Where one of them reads what another writes, it reads the element of the same iteration.
    """

    assigns: list[Assign]
    vector_axis: Axis | None = None
    """The axis, or the reduced axis, along which vectors run. Scalar code has none."""
    lanes: int = 1
    cycles: Int = 0
    """The estimated time of the whole nest."""
    in_registers: set[Buffer] = field(default_factory=set)
    """The buffers that nothing outside the nest reads, and that therefore need no memory."""

    @property
    def axes(self) -> Axes:
        return self.assigns[0].axes


@dataclass(frozen=True)
class ControlFlow:
    """An If with the stages of its two branches, or an inner loop with those of its body."""

    statement: If | Loop
    parts: tuple[list["Stage"], ...]


Leaf: TypeAlias = LoopNest | MatmulCall
Stage: TypeAlias = Leaf | ControlFlow


def counted_leaves(stages: Iterable[Stage], times: Int = 1) -> Iterator[tuple[Leaf, Int]]:
    """Yield each loop nest and product, with how often it runs if the `stages` run `times` times.

    Both branches of an If count as taken.
    """
    for stage in stages:
        if not isinstance(stage, ControlFlow):
            yield stage, times
            continue
        trips = work.trip_count(stage.statement) if isinstance(stage.statement, Loop) else 1
        for part in stage.parts:
            yield from counted_leaves(part, times * trips)


def leaves(stages: Iterable[Stage]) -> Iterator[Leaf]:
    """Yield each loop nest and product, in the order of the program."""
    return (leaf for leaf, _ in counted_leaves(stages))


def flat_statements(stages: Iterable[Stage]) -> Block:
    """Return the statements of these stages, with no nesting.

    An If or an inner loop is listed with empty blocks, and then what it held.
    """
    block: list[Statement] = []
    for stage in stages:
        if isinstance(stage, MatmulCall):
            block.append(replace(stage.assign, value=stage.term))
        elif isinstance(stage, LoopNest):
            block += stage.assigns
        else:
            block.append(program.with_blocks(stage.statement, lambda _: ()))
            for part in stage.parts:
                block += flat_statements(part)
    return tuple(block)


def nested_statements(stages: Sequence[Stage]) -> Block:
    """Return the statements of these stages, nested as the stages are."""
    block: list[Statement] = []
    for stage in stages:
        if not isinstance(stage, ControlFlow):
            block += flat_statements([stage])
        elif isinstance(stage.statement, If):
            block.append(If(stage.statement.condition, *map(nested_statements, stage.parts)))
        else:
            block.append(replace(stage.statement, body=nested_statements(stage.parts[0])))
    return tuple(block)
