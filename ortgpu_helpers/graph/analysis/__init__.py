"""The symbolic evaluator over whole graphs, with If, Loop and Scan.

    analysis = Analysis(model.opset_imports)
    analysis.run(model.graph)                    # or run(graph, facts) for a caller's own inputs
    analysis[value]                              # a Fact that holds wherever the value is computed
    analysis.loops[node].counter, .trips, .steps

To evaluate one node, `analysis.facts.update(...)` what it reads and call `analysis.visit(node)`.

A fact in a body holds in every iteration. It is written in the sizes of the model's inputs, the
counters of the loops round it, and symbols that stand for a size or an integer "in this iteration";
`varies` tells those apart. The only declared shapes read are those of the model's inputs, which the
runtime enforces, and the ranks that custom operators give. A scan output has its piece's shape even
when empty, as `repair` makes it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Polynomial, Symbol
from .. import facts, ops
from ..facts import RAGGED, Fact
from . import schema
from .infer import RULES, infer
from .infer_math import value_range
from .site import Assume, agreed
from .state import StateFacts, join

_NAMED_ELEMENTS = 8  # Unknown integers get a symbol each in tensors up to this size.
_NAMED_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_ROUNDS = 4  # Passes over a body in which its state's sizes may settle.
# Passes multiply with nesting. Past this many visits a node, states are given up in a single pass.
_VISITS = 30
_SPARE_VISITS = 5000


@dataclass(frozen=True)
class LoopFacts:
    """What holds for a Loop or a Scan as a whole."""

    counter: Polynomial
    """The iteration number."""
    trips: Int
    """How many iterations run."""
    steps: tuple[Int | None, ...]
    """For each state: 0 if it is invariant, its increment if it is a counter, else `None`."""


class Analysis:
    """Facts about every value visited so far. See the module's text."""

    def __init__(self, opsets: Mapping[str, int], assume: Assume | None = None) -> None:
        self.opsets = opsets
        self.facts: dict[ir.Value, Fact] = {}
        self.loops: dict[ir.Node, LoopFacts] = {}
        self.opaque: set[Symbol] = set()
        """Sizes that are unknown only for want of a rule for some operator."""
        self.labels: dict[Int, str] = {}
        """The declared names of the inputs' sizes. Nothing makes sizes of one name equal."""
        self._assume = assume
        self._names: dict[object, str] = {}
        self._homes: dict[str, ir.Graph | None] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}
        self._captures: dict[ir.Node, list[ir.Value]] = {}
        self._budget = 0

    @classmethod
    def of(cls, model: ir.Model) -> Analysis:
        """The facts of a whole model."""
        analysis = cls(model.opset_imports)
        analysis.run(model.graph)
        return analysis

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self.facts and (tensor := ops.initializer(value)) is not None:
            self.facts[value] = facts.of_tensor(tensor)
        return self.facts.get(value) or Fact(ops.element_type(value))

    def shape(self, value: ir.Value) -> sym.Shape:
        """A value's shape. Raises `ops.Unknown` if its rank is unknown."""
        shape = self[value].shape
        if shape is None:
            raise ops.Unknown("a rank is not known before the model runs")
        return shape

    def label(self, size: Int) -> str | None:
        """The name of the inputs' sizes that this one comes from unchanged, if they share one."""
        label, *others = {self.labels.get(part) for part in sym.broadcast_parts(size)}
        return None if others else label

    def inputs(self, node: ir.Node) -> list[Fact | None]:
        """The facts of a node's inputs, as `infer` and `ops` take them."""
        return [None if value is None else self[value] for value in node.inputs]

    def reads(self, node: ir.Node) -> list[ir.Value]:
        """A node's inputs, and what its subgraphs captured when first asked."""
        if node not in self._captures:
            self._captures[node] = ops.captures(node)
        return [value for value in node.inputs if value is not None] + self._captures[node]

    def enclosing(self, graph: ir.Graph | None) -> Iterator[ir.Graph]:
        """A graph and those round it, from the inside out."""
        while graph is not None:
            yield graph
            graph = self._owners[graph].graph if graph in self._owners else None

    def loop_round(self, graph: ir.Graph | None) -> ir.Node | None:
        """The innermost Loop or Scan whose body is `graph` or holds it."""
        owners = (self._owners.get(outer) for outer in self.enclosing(graph))
        return next((owner for owner in owners if owner in self.loops), None)

    def adopt(self, node: ir.Node) -> None:
        """Note that a node's subgraphs are its own, without evaluating them."""
        self._owners.update(dict.fromkeys(ops.subgraphs(node), node))

    def owner(self, graph: ir.Graph) -> ir.Node | None:
        """The node that has `graph` as an attribute."""
        return self._owners.get(graph)

    def varies(self, x: Int, graph: ir.Graph) -> bool:
        """Whether `x` holds a symbol that has a meaning only within one run of `graph`."""
        return any(graph in self.enclosing(self._homes.get(s.name)) for s in sym.symbols(x))

    def enter(self, graph: ir.Graph) -> None:
        """Take the inputs of a model's main graph as they are declared."""
        for value in graph.inputs:
            shape = None
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                shape = tuple(
                    size if isinstance(size, int) and size >= 0 else self._symbol(graph, (value, k))
                    for k, size in enumerate(value.shape)
                )
                for declared, size in zip(value.shape, shape, strict=True):
                    if isinstance(declared, ir.SymbolicDim) and declared.value:
                        self.labels[size] = declared.value
            self._record(value, Fact(ops.element_type(value), shape))

    def run(self, graph: ir.Graph, inputs: Sequence[Fact] | None = None) -> list[Fact]:
        """Evaluate a graph and return the facts of its outputs."""
        if inputs is None:
            self.enter(graph)
        for value, fact in zip(graph.inputs, inputs or (), strict=False):
            self._record(value, fact)
        for node in graph:
            (self._visit if graph in self._owners else self.visit)(node)
        return [self[value] for value in graph.outputs]

    def visit(self, node: ir.Node) -> None:
        """Evaluate a node, and all within it, from the facts of what it reads."""
        self._budget = _SPARE_VISITS + _VISITS * sum(1 for _ in ops.nodes_within(node))
        self._visit(node)

    def namer(self, home: ir.Graph | None, key: object) -> Callable[[], Int]:
        """A source of new sizes that have their meaning in `home`."""
        ordinals = itertools.count()
        return lambda: self._symbol(home, (key, next(ordinals)))

    def _visit(self, node: ir.Node) -> None:
        self._budget -= 1
        fresh = self.namer(node.graph, node)

        def opaque() -> Int:
            size = fresh()
            self.opaque |= sym.symbols(size)
            return size

        self.adopt(node)
        if ops.op(node) == "If":
            found = self._if(node, fresh)
        elif ops.has_plain_body(node):
            found = (self._loop if node.op_type == "Loop" else self._scan)(node, fresh)
        elif ops.op(node) in RULES:
            found = infer(node, self.inputs(node), fresh=fresh, assume=self._assume)
        else:
            for graph in ops.subgraphs(node):
                self.run(graph, [Fact()] * len(graph.inputs))
            found = schema.infer(node, self.inputs(node), self.opsets, opaque)
        unsteady = any(self[value].unsteady for value in node.inputs)
        for k, value in enumerate(node.outputs):
            fact = found[k] if k < len(found) else Fact()
            self._record(
                value, replace(fact, unsteady=True) if unsteady and fact.shape is None else fact
            )

    def _symbol(
        self,
        home: ir.Graph | None,
        key: object,
        span: tuple[int, int] = (0, sym.MAX_SIZE),
        below: Int | None = None,
    ) -> Polynomial:
        """The same key gives the same symbol on every pass, so that passes can be compared."""
        name = self._names.setdefault((home, key), f"s{len(self._names)}_")
        self._homes[name] = home
        return sym.symbol(name, *span, below)

    def _record(self, value: ir.Value, fact: Fact) -> None:
        if fact.dtype is None:
            fact = replace(fact, dtype=ops.element_type(value))
        dtype, shape = fact.dtype, facts.small_sizes(fact.shape, _NAMED_ELEMENTS)
        indices = dtype in _NAMED_TYPES and not fact.sequence
        if dtype and indices and shape is not None and fact.values is None:
            named = (
                self._symbol(value.graph, (value, "at", k), value_range(dtype)) if x is None else x
                for k, x in enumerate(fact.elements or ())
            )
            fact = facts.of_values(dtype, shape, named)
        self.facts[value] = fact

    def _leave(self, fact: Fact, graph: ir.Graph, fresh: Callable[[], Int]) -> Fact:
        """A fact about an output of `graph`, as it reads from outside."""
        if fact.shape is None:
            return fact
        shape = tuple(
            (RAGGED if fact.sequence and k else fresh()) if self.varies(size, graph) else size
            for k, size in enumerate(fact.shape)
        )
        for old, new in zip(fact.shape, shape, strict=True):
            if old != new and sym.symbols(old) <= self.opaque:
                self.opaque |= sym.symbols(new)
        if fact.values is None or any(self.varies(x, graph) for x in fact.values):
            return Fact(fact.dtype, shape, sequence=fact.sequence)
        return fact

    def _if(self, node: ir.Node, fresh: Callable[[], Int]) -> list[Fact]:
        then, otherwise = (
            [self._leave(fact, graph, fresh) for fact in self.run(graph, [])]
            for graph in ops.branches(node)
        )
        condition = self[node.inputs[0]].scalar
        if isinstance(condition, int):
            return then if condition else otherwise

        def either(a: Fact, b: Fact) -> Fact:
            if condition is None or a.scalar is None or b.scalar is None or a.shape != b.shape:
                return join(a, b, lambda *_: fresh())
            return facts.of_values(
                a.dtype, a.shape or (), [sym.select(condition, a.scalar, b.scalar)]
            )

        return list(map(either, then, otherwise))

    def _loop(self, node: ir.Node, fresh: Callable[[], Int]) -> list[Fact]:
        body = ops.body(node)
        limit, go = (*self.inputs(node), None, None)[:2]
        most = None if limit is None else limit.scalar
        starts = 1 if go is None else go.scalar

        def evaluate(bound: Int | None) -> tuple[Polynomial, list[StateFacts]]:
            counter = self._symbol(body, "counter", below=bound)
            # ORT feeds these two as scalars, or with shape [1] if the body declares a rank above 0.
            shapes = [(1,) if value.shape else () for value in body.inputs[:2]]
            lead = [
                facts.of_values(ir.DataType.INT64, shapes[0], [counter]),
                facts.of_values(ir.DataType.BOOL, shapes[1], [1]),
            ]
            return counter, self._settle(
                node, counter, [self[v] for v in node.inputs[2:]], lead, []
            )

        counter, states = evaluate(most)
        goes_on = self[body.outputs[0]].scalar
        end = None if goes_on is None or self._budget < 0 else self._end(goes_on, counter, body)
        if end is not None:
            exact = goes_on == sym.less(counter + 1, end) and (limit is None or most is not None)
            if sym.less(0, end) == starts:
                starts = 1
            else:
                end = sym.maximum(end, 1)
            most = end if most is None else sym.minimum(most, end)
            counter, states = evaluate(most)
            goes_on = 1 if exact else None
        if most is not None and starts == 1 and goes_on == 1:
            trips = sym.maximum(most, 0)
        else:
            least = int(starts == 1 and (sym.le(1, most) if most is not None else limit is None))
            least = least if limit is None or limit.scalar is not None else 0
            below = None if most is None else sym.maximum(most, 0) + 1
            trips = self._symbol(node.graph, (node, "trips"), (least, sym.MAX_SIZE), below)
        self.loops[node] = LoopFacts(counter, trips, tuple(state.step for state in states))
        results = [self[value] for value in body.outputs[1:]]
        return self._outputs(node, states, results, itertools.repeat(0), fresh)

    def _end(self, goes_on: Int, counter: Polynomial, body: ir.Graph) -> Int | None:
        """`n`, for a body whose condition is `counter + 1 < n`, perhaps among others."""
        (variable,) = sym.symbols(counter)
        for part in _operands(goes_on):
            line = sym.linear(part, variable)
            if line and isinstance(line[0], int) and line[0] < 0 and not self.varies(line[1], body):
                end = sym.ceildiv(line[1], -line[0]) + 1
                if sym.le(goes_on, sym.less(counter + 1, end)):
                    return end
        return None

    def _scan(self, node: ir.Node, fresh: Callable[[], Int]) -> list[Fact]:
        layout, given = ops.ScanLayout.of(node), [self[value] for value in node.inputs]
        lengths, pieces = [], []
        for fact, axis in zip(given[layout.states :], layout.input_axes, strict=True):
            sizes = list(fact.shape or ())
            valid = -len(sizes) <= axis < len(sizes)
            lengths.append(sizes.pop(axis) if valid else fresh())
            pieces.append(Fact(fact.dtype, tuple(sizes) if valid else None))
        body, trips = ops.body(node), agreed(lengths)
        counter = self._symbol(body, "counter", below=trips)
        states = self._settle(node, counter, given[: layout.states], [], pieces)
        self.loops[node] = LoopFacts(counter, trips, tuple(state.step for state in states))
        results = [self[value] for value in body.outputs]
        return self._outputs(node, states, results, layout.output_axes, fresh)

    def _outputs(
        self,
        node: ir.Node,
        states: list[StateFacts],
        results: list[Fact],
        axes: Iterable[int],
        fresh: Callable[[], Int],
    ) -> list[Fact]:
        trips, found = self.loops[node].trips, []
        for state, result in zip(states, results, strict=False):
            last = self._leave(result, ops.body(node), fresh)
            if not sym.le(1, trips):
                last = join(state.initial, last, lambda *_: fresh())
            found.append(state.after(trips, last))
        pieces = zip(results[len(states) :], axes, strict=False)
        return found + [self.stacked(node, piece, axis, fresh) for piece, axis in pieces]

    def stacked(self, node: ir.Node, piece: Fact, axis: int, fresh: Callable[[], Int]) -> Fact:
        """The scan output that a loop makes of these pieces."""
        shape = self._leave(piece, ops.body(node), fresh).shape
        if shape is None:
            return Fact(piece.dtype)
        axis %= len(shape) + 1
        return Fact(piece.dtype, (*shape[:axis], self.loops[node].trips, *shape[axis:]))

    def _settle(
        self,
        node: ir.Node,
        counter: Polynomial,
        initial: list[Fact],
        lead: list[Fact],
        rest: list[Fact],
    ) -> list[StateFacts]:
        """Facts for a body: those of its first iteration, joined with those of all later ones."""
        body, serial = ops.body(node), itertools.count()
        carried = body.inputs[len(lead) : len(lead) + len(initial)]
        results = body.outputs[len(lead) // 2 :][: len(initial)]
        states = [
            StateFacts(fact, fact, 0 if ops.source(result) is value else None)
            for fact, value, result in zip(initial, carried, results, strict=True)
        ]
        rows = list(zip(states, carried, results, strict=True))

        def varies(x: Int) -> bool:
            return self.varies(x, body)

        def loose(*_: Int) -> Int:
            return self._symbol(body, ("state", next(serial)))

        def evaluate() -> None:
            self.run(body, [*lead, *(state.after(counter, state.form) for state in states), *rest])

        def unsettled() -> list[tuple[StateFacts, Fact]]:
            return [(s, self[out]) for s, v, out in rows if not s.holds(self[v], self[out], varies)]

        if self._budget < 0:
            for state in states:
                state.give_up()
            evaluate()
            return states
        evaluate()
        if [s for s, v, out in rows if s.guess(self[v], self[out], varies)]:
            evaluate()
        if not unsettled():
            return states
        first = {value: self[value] for value in ops.values(body)}
        for state, _, result in rows:
            state.form = self._leave(self[result], body, loose)
        for attempt in itertools.count(1):
            evaluate()
            if not (failed := unsettled()):
                break
            for state, fact in failed:
                state.form = join(state.form, fact, loose)
            if attempt >= _ROUNDS or self._budget < 0:
                for state in states:
                    state.give_up()
        for value, fact in first.items():
            either = functools.partial(self._either, value.graph)
            self._record(value, join(fact, self[value], either))
        self._revisit_inner_loops(body)
        return states

    def _either(self, home: ir.Graph | None, a: Int, b: Int) -> Int:
        size = self._symbol(home, ("either", a, b))
        if (label := self.label(a)) is not None and label == self.label(b):
            self.labels[size] = label
        return size

    def _revisit_inner_loops(self, body: ir.Graph) -> None:
        """Their trip counts are those of the later iterations alone, until they are redone."""
        for node in body:
            if any(ops.is_loop(inner) for inner in ops.nodes_within(node)):
                joined = {value: self[value] for value in node.outputs}
                self._visit(node)
                self.facts.update(joined)


def _operands(x: Int) -> Iterator[Int]:
    for atoms, _ in x.terms if isinstance(x, Polynomial) else ():
        for atom in atoms:
            if isinstance(atom, sym.Call):
                for operand in (atom.a, atom.b):
                    yield operand
                    yield from _operands(operand)
