"""Finds facts for a loop's body that hold in every iteration.

`solve_body` takes a loop whose inputs have facts. It stores a fact for each value of the body, and
gives a `StateFacts` for each state. It works in up to three stages:

1. Evaluate the body on the initial states, and guess from the results which states are induction
   variables and which grow at a constant rate.
2. Evaluate it for a symbolic iteration under those guesses. If what it returns is what was assumed
   of the next iteration, the facts hold by induction. Most loops end here.
3. Otherwise, widen the assumptions until they do hold for the later iterations. Then join those
   facts with the facts of the first iteration.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from ...symbolic import Int, Polynomial
from .. import ops
from ..facts import Fact
from .state import StateFacts, join

if TYPE_CHECKING:
    from .evaluator import Analysis

# Passes over a body in stage 3, before the shapes of its states are given up. A change can take one
# pass to travel from each state to the next, and longer chains of states are rare.
_MAX_WIDENING_PASSES = 4


def solve_body(
    analysis: Analysis,
    ports: ops.Ports,
    counter: Polynomial,
    *,
    controls: Sequence[Fact] = (),
    slices: Sequence[Fact] = (),
) -> list[StateFacts]:
    """Evaluate a loop's body for all iterations, and return what holds for each state.

    `controls` are the facts of the body's inputs before the states, and `slices` of those after.
    """
    solver = _Solver(analysis, ports, counter, controls, slices)
    solver.solve()
    return [state.facts for state in solver.states]


class _State(NamedTuple):
    """A hypothesis about a state, with the body's input and output for that state."""

    facts: StateFacts
    current: ir.Value
    returned: ir.Value


class _Solver:
    """The search for one body's fixed point."""

    def __init__(
        self,
        analysis: Analysis,
        ports: ops.Ports,
        counter: Polynomial,
        controls: Sequence[Fact],
        slices: Sequence[Fact],
    ) -> None:
        self._analysis = analysis
        self._body = ports.body
        self._counter = counter
        self._controls = controls
        self._slices = slices
        self._ordinals = itertools.count()
        self.states: list[_State] = []
        for initial, current, returned in zip(
            ports.initials, ports.currents, ports.returned, strict=True
        ):
            fact = analysis[initial]
            hypothesis = StateFacts(
                analysis,
                ports.body,
                initial=fact,
                assumed=fact,
                step=0 if ops.source(returned) is current else None,
                has_fixed_shape=ports.is_scan and fact.shape is not None,
            )
            self.states.append(_State(hypothesis, current, returned))

    def solve(self) -> None:
        """Run the stages that the module's docstring lists."""
        analysis = self._analysis
        analysis.first_iteration[self._body] = {}
        if analysis.is_over_budget:
            self._give_up()
            self._evaluate()
            return
        self._evaluate()
        if self._guess():
            self._evaluate()
        if not self._refuted():
            return
        first = {value: analysis[value] for value in ops.values(self._body)}
        analysis.first_iteration[self._body] = first
        self._solve_later_iterations()
        for value, fact in first.items():
            either = functools.partial(self._either_size, value.graph)
            analysis.record(value, join(fact, analysis[value], either))
        self._revisit_inner_loops()

    def _evaluate(self) -> None:
        """Evaluate the body once, for the symbolic iteration and under the present hypotheses."""
        currents = [state.facts.after(self._counter, state.facts.assumed) for state in self.states]
        self._analysis.run(self._body, [*self._controls, *currents, *self._slices])

    def _guess(self) -> bool:
        """Let every state guess how it changes, and return whether any made a guess."""
        analysis = self._analysis
        guesses = [
            state.facts.guess(analysis[state.current], analysis[state.returned])
            for state in self.states
        ]
        return any(guesses)

    def _refuted(self) -> list[_State]:
        """Check every state against the last pass, and return those whose hypothesis failed."""
        analysis = self._analysis
        return [
            state
            for state in self.states
            if not state.facts.check(analysis[state.current], analysis[state.returned])
        ]

    def _give_up(self) -> None:
        for state in self.states:
            state.facts.give_up()

    def _solve_later_iterations(self) -> None:
        """Start from what the first iteration returns, and widen that until it is inductive.

        This ends at most one pass after `_give_up`. A state is then either invariant or has no
        shape, and `StateFacts.check` refutes neither.
        """
        analysis = self._analysis
        for state in self.states:
            state.facts.assumed = analysis.seen_from_outside(
                analysis[state.returned], self._body, self._varying_size
            )
        for passes in itertools.count(1):
            self._evaluate()
            refuted = self._refuted()
            if not refuted:
                return
            for state in refuted:
                state.facts.assumed = join(
                    state.facts.assumed, analysis[state.returned], self._varying_size
                )
            if passes >= _MAX_WIDENING_PASSES or analysis.is_over_budget:
                self._give_up()

    def _varying_size(self, *_: Int) -> Int:
        """Return a new symbol for a size of a state that may differ in each iteration."""
        return self._analysis.symbol(self._body, ("state", next(self._ordinals)))

    def _either_size(self, graph: ir.Graph | None, first: Int, later: Int) -> Int:
        """Return the symbol for a size that is `first` in the first iteration, and then `later`."""
        analysis = self._analysis
        size = analysis.symbol(graph, ("either", first, later))
        label = analysis.label(first)
        if label is not None and label == analysis.label(later):
            analysis.labels[size] = label
        return size

    def _revisit_inner_loops(self) -> None:
        """Evaluate inner loops again, as their `LoopFacts` hold only for the later iterations."""
        analysis = self._analysis
        for node in self._body:
            if any(ops.is_loop(inner) for inner in ops.nodes_within(node)):
                joined = {value: analysis[value] for value in node.outputs}
                analysis.evaluate_node(node)
                analysis.facts.update(joined)
