"""The evaluator's rules for If, Loop and Scan.

Each rule takes the analysis and a node, evaluates the node's subgraphs, and gives the facts of its
outputs. `fresh` makes a symbol for a size that is unknown outside the node. The rules for loops
also store a `LoopFacts`. They find the trip count of a while loop that really counts:

    k = Loop("", 0 < n, 0) { (i, _, k) -> i + 1 < n, k + 2 }     # trips = n, steps = (2,), k = 2*n
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Polynomial
from .. import facts, ops
from ..facts import Fact
from .fixed_point import solve_body
from .site import simplest_size
from .state import StateFacts, join

if TYPE_CHECKING:
    from .evaluator import Analysis


@dataclass(frozen=True)
class LoopFacts:
    """What is proved about a Loop or a Scan as a whole."""

    counter: Polynomial
    """The iteration number."""
    trips: Int
    """How many iterations run."""
    steps: tuple[Int | None, ...]
    """For each state: 0 if invariant, its increment if an induction variable, or else None."""


def infer_if(analysis: Analysis, node: ir.Node, fresh: Callable[[], Int]) -> list[Fact]:
    """Evaluate both branches, and return what holds whichever of them runs."""

    def outputs_of(branch: ir.Graph) -> list[Fact]:
        outputs = analysis.run(branch, [])
        return [analysis.seen_from_outside(fact, branch, fresh) for fact in outputs]

    then_branch, else_branch = ops.branches(node)
    then_facts, else_facts = outputs_of(then_branch), outputs_of(else_branch)
    condition = analysis[node.inputs[0]].scalar
    if isinstance(condition, int):
        return then_facts if condition else else_facts
    if (then_branch.name, else_branch.name) == (ops.GUARDED, ops.EMPTY):
        # A repair built this If, and its else-branch gives the shapes that the Scan should have.
        return [Fact(fact.dtype, fact.shape) for fact in then_facts]

    def chosen_size(a: Int, b: Int) -> Int:
        size = fresh()
        analysis.choices[size] = a, b
        return size

    def merge(a: Fact, b: Fact) -> Fact:
        if condition is None or a.scalar is None or b.scalar is None or a.shape != b.shape:
            return join(a, b, chosen_size)
        selected = sym.select(condition, a.scalar, b.scalar)
        return facts.of_values(a.dtype, a.shape or (), [selected])

    return list(map(merge, then_facts, else_facts))


def infer_loop(analysis: Analysis, ports: ops.Ports, fresh: Callable[[], Int]) -> list[Fact]:
    """Evaluate a Loop, store its `LoopFacts`, and return the facts of its outputs."""
    analysis.loops[ports.node], states = _LoopEvaluator(analysis, ports).evaluate()
    return _output_facts(analysis, ports, states, itertools.repeat(0), fresh)


class _BodyFacts(NamedTuple):
    """The result of evaluating a Loop's body under one bound on its counter."""

    counter: Polynomial
    states: list[StateFacts]
    condition: Int | None
    """The condition that the body returns, as 0 or 1."""


class _LoopEvaluator:
    """Evaluates a Loop's body and works out its trip count. Each of the two informs the other."""

    def __init__(self, analysis: Analysis, ports: ops.Ports) -> None:
        self._analysis = analysis
        self._ports = ports
        count, condition = ports.controls
        self._max_trips = None if count is None else analysis[count].scalar
        """An upper bound on the trip count, or None if there is none yet."""
        self._count_is_unknown = count is not None and self._max_trips is None
        """Whether the node has a trip count input whose value is unknown."""
        self._starts = 1 if condition is None else analysis[condition].scalar
        """1 if the first condition never stops a loop that `_max_trips` would let run."""

    def evaluate(self) -> tuple[LoopFacts, list[StateFacts]]:
        """Return the facts of the loop as a whole, and of each state."""
        body = self._evaluate_body(self._max_trips)
        end = self._implied_end(body)
        if end is not None:
            body = self._evaluate_below(end, body)
        steps = tuple(state.step for state in body.states)
        return LoopFacts(body.counter, self._trips(body), steps), body.states

    def _evaluate_body(self, bound: Int | None) -> _BodyFacts:
        """Evaluate the body with its counter below `bound`."""
        analysis, ports = self._analysis, self._ports
        counter = analysis.symbol(ports.body, "counter", below=bound)
        # ORT feeds these two as scalars, or with shape [1] if the body declares a rank above 0.
        counter_shape, condition_shape = ((1,) if x.shape else () for x in ports.body.inputs[:2])
        controls = [
            facts.of_values(ir.DataType.INT64, counter_shape, [counter]),
            facts.of_values(ir.DataType.BOOL, condition_shape, [1]),
        ]
        states = solve_body(analysis, ports, counter, controls=controls)
        return _BodyFacts(counter, states, analysis[ports.goes_on].scalar)

    def _implied_end(self, body: _BodyFacts) -> Int | None:
        """Return an invariant `end` such that the condition implies `counter + 1 < end`, or None.

        This assumes that no induction variable wraps round, which `_evaluate_below` then checks.
        """
        analysis, graph = self._analysis, self._ports.body
        if body.condition is None or analysis.is_over_budget:
            return None
        (counter,) = sym.symbols(body.counter)
        condition = sym.substitute(body.condition, analysis.varying_residues(body.condition, graph))
        # A comparison `a < b` appears as `min(max(b - a, 0), 1)`. Look for such a difference that
        # falls as the counter rises.
        for operand in _call_operands(condition):
            line = sym.linear(operand, counter)
            if line is None:
                continue
            slope, offset = line
            if isinstance(slope, int) and slope < 0 and not analysis.varies(offset, graph):
                end = sym.ceildiv(offset, -slope) + 1
                if sym.le(condition, sym.less(body.counter + 1, end)):
                    return end
        return None

    def _evaluate_below(self, end: Int, unbounded: _BodyFacts) -> _BodyFacts:
        """Evaluate the body again with its counter below `end`, and keep that bound if it holds.

        The proof is by induction: an iteration below `end` is followed only by another below `end`.
        If the loop runs exactly to the bound, the result has the condition 1.
        """
        starts_iff_positive = sym.less(0, end) == self._starts
        if not starts_iff_positive:
            end = sym.maximum(end, 1)  # The first iteration may run whatever `end` is.
        bound = end if self._max_trips is None else sym.minimum(self._max_trips, end)
        may_wrap = self._analysis.varying_residues(unbounded.condition or 0, self._ports.body)

        bounded = self._evaluate_body(bound)
        next_is_below = sym.less(bounded.counter + 1, end)
        if may_wrap and (bounded.condition is None or not sym.le(bounded.condition, next_is_below)):
            return self._evaluate_body(self._max_trips)  # Withdraw the facts that assumed it.

        self._max_trips = bound
        if starts_iff_positive:
            self._starts = 1
        stops_only_at_end = any(
            body.condition == sym.less(body.counter + 1, end) for body in (unbounded, bounded)
        )
        runs_to_bound = stops_only_at_end and not self._count_is_unknown
        return bounded._replace(condition=1 if runs_to_bound else None)

    def _trips(self, body: _BodyFacts) -> Int:
        """Return the exact trip count, or else a symbol with what bounds are proved."""
        max_trips, node = self._max_trips, self._ports.node
        if max_trips is not None and self._starts == 1 and body.condition == 1:
            return sym.maximum(max_trips, 0)
        runs_at_least_once = (
            self._starts == 1
            and not self._count_is_unknown
            and (max_trips is None or sym.le(1, max_trips))
        )
        span = (1 if runs_at_least_once else 0, sym.MAX_SIZE)
        below = None if max_trips is None else sym.maximum(max_trips, 0) + 1
        return self._analysis.symbol(node.graph, (node, "trips"), span, below)


def _call_operands(x: Int) -> Iterator[Int]:
    """Yield the operands of every call in an expression, outer calls first."""
    if not isinstance(x, Polynomial):
        return
    for atoms, _ in x.terms:
        for atom in atoms:
            if isinstance(atom, sym.Call):
                for operand in (atom.a, atom.b):
                    yield operand
                    yield from _call_operands(operand)


def infer_scan(analysis: Analysis, ports: ops.Ports, fresh: Callable[[], Int]) -> list[Fact]:
    """Evaluate a Scan, store its `LoopFacts`, and return the facts of its outputs."""
    layout = ops.ScanLayout.of(ports.node)
    lengths, slices = [], []
    for value, axis in zip(ports.scanned, layout.input_axes, strict=True):
        fact = analysis[value]
        sizes = list(fact.shape or ())
        if -len(sizes) <= axis < len(sizes):
            lengths.append(sizes.pop(axis))
            slices.append(Fact(fact.dtype, tuple(sizes)))
        else:
            lengths.append(fresh())
            slices.append(Fact(fact.dtype))
    _require_initial_shapes(analysis, ports)
    trips = simplest_size(lengths)
    counter = analysis.symbol(ports.body, "counter", below=trips)
    states = solve_body(analysis, ports, counter, slices=slices)
    analysis.loops[ports.node] = LoopFacts(counter, trips, tuple(state.step for state in states))
    return _output_facts(analysis, ports, states, layout.output_axes, fresh)


def _require_initial_shapes(analysis: Analysis, ports: ops.Ports) -> None:
    """Note that a Scan fails unless its body computes each state in that state's initial shape."""
    for initial, returned in zip(ports.initials, ports.returned, strict=True):
        computed, shape = ops.source(returned), analysis[initial].shape
        analysis.required_shapes.pop(computed, None)
        if shape is not None and computed.graph is ports.body and computed.producer():
            analysis.required_shapes[computed] = shape


def _output_facts(
    analysis: Analysis,
    ports: ops.Ports,
    states: list[StateFacts],
    output_axes: Iterable[int],
    fresh: Callable[[], Int],
) -> list[Fact]:
    """Return the facts of a loop's final states, followed by those of its scan outputs."""
    trips = analysis.loops[ports.node].trips
    outputs = []
    for state, returned in zip(states, ports.returned, strict=True):
        if state.has_fixed_shape:
            last = state.initial
        else:
            last = analysis.seen_from_outside(analysis[returned], ports.body, fresh)
        if not sym.le(1, trips):  # If no iteration runs, the output is the initial value.
            last = join(state.initial, last, lambda *_: fresh())
        outputs.append(state.after(trips, last))
    for piece, axis in zip(ports.pieces, output_axes, strict=False):
        outputs.append(analysis.stacked(ports.node, piece, axis, fresh))
    return outputs
