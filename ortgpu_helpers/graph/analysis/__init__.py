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
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Polynomial, Shape, Symbol
from .. import facts, ops
from ..facts import RAGGED, Fact
from . import infer_layers, schema
from .infer import RULES, infer
from .overflow import value_range
from .scopes import Scopes
from .site import Assume, agreed
from .state import StateFacts, join

_NAMED_ELEMENTS = 8  # Unknown integers get a symbol each in tensors up to this size.
_NAMED_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_PLAIN_ATTRIBUTES = [ir.AttributeType[x] for x in "INT INTS FLOAT FLOATS STRING TENSOR".split()]
_LONGEST_SIZE = 120  # A size with a longer text gets a symbol, so the work on a node is bounded.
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


class Analysis(Scopes):
    """Facts about every value visited so far. See the module's text."""

    def __init__(self, opsets: Mapping[str, int], assume: Assume | None = None) -> None:
        super().__init__()
        self.opsets = opsets
        self.facts: dict[ir.Value, Fact] = {}
        self.loops: dict[ir.Node, LoopFacts] = {}
        self.opaque: set[Symbol] = set()
        """Sizes that are unknown only for want of a rule for some operator."""
        self.labels: dict[Int, str] = {}
        """The declared names of the inputs' sizes. Nothing makes sizes of one name equal."""
        self.choices: dict[Int, tuple[Int, Int]] = {}
        """Sizes that an If chooses, each with what either branch gives."""
        self._assume = assume
        self._first: dict[ir.Graph, dict[ir.Value, Fact]] = {}
        self._captures: dict[ir.Node, list[ir.Value]] = {}
        self._rigid: dict[ir.Value, Shape] = {}
        self._budget = 0
        # Equal facts are one object, and each pass or layer that meets them again looks them up.
        self._distinct: dict[Hashable, Fact] = {}
        self._signatures: dict[ir.Node, Hashable] = {}
        self._inferred: dict[Hashable, list[Fact]] = {}

    @classmethod
    def of(cls, model: ir.Model) -> Analysis:
        """The facts of a whole model as it is now. Its last analysis is renewed, which is quick."""
        analysis = model.meta["analysis"] = model.meta.get("analysis") or cls(model.opset_imports)
        assert isinstance(analysis, Analysis)
        for outdated in analysis.facts, analysis.loops, analysis._captures, analysis._rigid:
            outdated.clear()
        analysis.run(model.graph)
        return analysis

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self.facts and (tensor := ops.initializer(value)) is not None:
            self._record(value, facts.of_tensor(tensor))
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

    def loop_round(self, graph: ir.Graph | None) -> ir.Node | None:
        """The innermost Loop or Scan whose body is `graph` or holds it."""
        owners = (self._owners.get(outer) for outer in self.enclosing(graph))
        return next((owner for owner in owners if owner in self.loops), None)

    def enter(self, graph: ir.Graph) -> None:
        """Take the inputs of a model's main graph as they are declared."""
        for value in graph.inputs:
            shape = None
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                shape = tuple(
                    size if isinstance(size, int) and size >= 0 else self.symbol(graph, (value, k))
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
        self._budget = _SPARE_VISITS + _VISITS * len(ops.nodes_within(node))
        self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        self._budget -= 1
        if node not in self._signatures:  # Only the attributes of loops are ever edited.
            self._signatures[node] = _signature(node)
        found = self._nested(node) if self._signatures[node] is None else self._plain(node)
        for value, fact in itertools.zip_longest(node.outputs, found[: len(node.outputs)]):
            fact = fact or Fact()
            if fact.shape is None and any(self[x].unsteady for x in node.inputs):
                fact = replace(fact, unsteady=True)
            self._record(value, fact)

    def _nested(self, node: ir.Node) -> list[Fact]:
        self.adopt(node)
        fresh = self.namer(node.graph, node)
        if ops.op(node) == "If":
            return self._if(node, fresh)
        if ops.has_plain_body(node):
            return (self._loop if node.op_type == "Loop" else self._scan)(ops.Ports(node), fresh)
        for graph in ops.subgraphs(node):
            self.run(graph, [Fact()] * len(graph.inputs))
        return []

    def _plain(self, node: ir.Node) -> list[Fact]:
        inputs = self.inputs(node)
        shared, own = (self._signatures[node], *inputs), (node, node.graph, *inputs)
        if found := self._inferred.get(shared) or self._inferred.get(own):
            return found
        named: list[Int] = []
        namer = self.namer(node.graph, node)

        def fresh() -> Int:
            named.append(namer())
            return named[-1]

        layer = infer_layers.RULES.get(node.domain, {}).get(node.op_type)
        if ops.op(node) in RULES:
            found = infer(node, inputs, fresh=fresh, assume=self._assume, wrap=self.wrap)
        else:
            found = infer(node, inputs, fresh=fresh, rule=layer) if layer else []
            if not found or found[0].shape is None:
                found, shared = schema.infer(node, inputs, self.opsets, fresh), own
            if node.op_type not in ops.SELECTING:
                self.opaque.update(*map(sym.symbols, named))
        self._inferred[own if named else shared] = found
        return found

    def _record(self, value: ir.Value, fact: Fact) -> None:
        if fact.dtype is None:
            fact = replace(fact, dtype=ops.element_type(value))
        if value in self._rigid and (fact.shape is None or any(map(self._is_vague, fact.shape))):
            fact = Fact(fact.dtype, self._rigid[value])
        known = self._distinct.get(fact.key)
        if known is None:
            known = self._complete(value, fact)
            known = self._distinct.setdefault(known.key, known)
        self.facts[value] = known

    def _complete(self, value: ir.Value, fact: Fact) -> Fact:
        """A symbol for each size that is too long to work with, and for a few unknown integers."""
        if fact.shape and any(len(str(size)) > _LONGEST_SIZE for size in fact.shape):
            return Fact(fact.dtype, tuple(map(self._shorten, fact.shape)), sequence=fact.sequence)
        dtype, shape = fact.dtype, facts.small_sizes(fact.shape, _NAMED_ELEMENTS)
        indices = dtype in _NAMED_TYPES and not fact.sequence
        if dtype and indices and shape is not None and fact.values is None:
            named = (
                self.symbol(value.graph, (value, "at", k), value_range(dtype)) if x is None else x
                for k, x in enumerate(fact.elements or ())
            )
            return facts.of_values(dtype, shape, named)
        return fact

    def _shorten(self, size: Int) -> Int:
        if isinstance(size, int) or len(size.text) <= _LONGEST_SIZE:
            return size
        short = self.abbreviation(size, (min(max(size.bounds[0], 0), 2), sym.MAX_SIZE))
        self.opaque |= short.symbols
        return short

    def _is_vague(self, size: Int) -> bool:
        return not self.opaque.isdisjoint(sym.symbols(size))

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
        if tuple(graph.name for graph in ops.branches(node)) == (ops.GUARDED, ops.EMPTY):
            return [Fact(fact.dtype, fact.shape) for fact in then]

        def chosen(a: Int, b: Int) -> Int:
            self.choices[size := fresh()] = a, b
            return size

        def either(a: Fact, b: Fact) -> Fact:
            if condition is None or a.scalar is None or b.scalar is None or a.shape != b.shape:
                return join(a, b, chosen)
            return facts.of_values(
                a.dtype, a.shape or (), [sym.select(condition, a.scalar, b.scalar)]
            )

        return list(map(either, then, otherwise))

    def _loop(self, ports: ops.Ports, fresh: Callable[[], Int]) -> list[Fact]:
        node, body = ports.node, ports.body
        limit, go = (None if value is None else self[value] for value in ports.controls)
        most = None if limit is None else limit.scalar
        starts = 1 if go is None else go.scalar

        def evaluate(bound: Int | None) -> tuple[Polynomial, list[StateFacts], Int | None]:
            counter = self.symbol(body, "counter", below=bound)
            # ORT feeds these two as scalars, or with shape [1] if the body declares a rank above 0.
            shapes = [(1,) if value.shape else () for value in body.inputs[:2]]
            lead = [
                facts.of_values(ir.DataType.INT64, shapes[0], [counter]),
                facts.of_values(ir.DataType.BOOL, shapes[1], [1]),
            ]
            return counter, self._settle(ports, counter, lead, []), self[ports.goes_on].scalar

        counter, states, goes_on = evaluate(most)
        end = None if goes_on is None or self._budget < 0 else self._end(goes_on, counter, body)
        if end is not None:
            # By induction: an iteration below `end` is followed only by another that is.
            entered = sym.less(0, end) == starts
            end = end if entered else sym.maximum(end, 1)
            bound = end if most is None else sym.minimum(most, end)
            plain = not self.moving_wraps(goes_on or 0, body)
            exact = goes_on == sym.less(counter + 1, end)
            counter, states, goes_on = evaluate(bound)
            exact |= goes_on == sym.less(counter + 1, end)
            if plain or (goes_on is not None and sym.le(goes_on, sym.less(counter + 1, end))):
                goes_on = 1 if exact and (limit is None or most is not None) else None
                most, starts = bound, 1 if entered else starts
            else:
                counter, states, goes_on = evaluate(most)
        if most is not None and starts == 1 and goes_on == 1:
            trips = sym.maximum(most, 0)
        else:
            least = int(starts == 1 and (sym.le(1, most) if most is not None else limit is None))
            least = least if limit is None or limit.scalar is not None else 0
            below = None if most is None else sym.maximum(most, 0) + 1
            trips = self.symbol(node.graph, (node, "trips"), (least, sym.MAX_SIZE), below)
        self.loops[node] = LoopFacts(counter, trips, tuple(state.step for state in states))
        return self._outputs(ports, states, itertools.repeat(0), fresh)

    def _end(self, goes_on: Int, counter: Polynomial, body: ir.Graph) -> Int | None:
        """`n`, for a condition that has `counter + 1 < n` in it, unless a counter wraps."""
        (variable,) = sym.symbols(counter)
        goes_on = sym.substitute(goes_on, self.moving_wraps(goes_on, body))
        for part in _operands(goes_on):
            line = sym.linear(part, variable)
            if line and isinstance(line[0], int) and line[0] < 0 and not self.varies(line[1], body):
                end = sym.ceildiv(line[1], -line[0]) + 1
                if sym.le(goes_on, sym.less(counter + 1, end)):
                    return end
        return None

    def _scan(self, ports: ops.Ports, fresh: Callable[[], Int]) -> list[Fact]:
        layout, lengths, slices = ops.ScanLayout.of(ports.node), [], []
        for value, axis in zip(ports.scanned, layout.input_axes, strict=True):
            sizes = list(self[value].shape or ())
            valid = -len(sizes) <= axis < len(sizes)
            lengths.append(sizes.pop(axis) if valid else fresh())
            slices.append(Fact(self[value].dtype, tuple(sizes) if valid else None))
        for initial, result in zip(ports.initials, ports.returned, strict=True):
            made, shape = ops.source(result), self[initial].shape
            self._rigid.pop(made, None)
            if shape is not None and made.graph is ports.body and made.producer():
                self._rigid[made] = shape
        trips = agreed(lengths)
        counter = self.symbol(ports.body, "counter", below=trips)
        states = self._settle(ports, counter, [], slices)
        self.loops[ports.node] = LoopFacts(counter, trips, tuple(state.step for state in states))
        return self._outputs(ports, states, layout.output_axes, fresh)

    def _outputs(
        self,
        ports: ops.Ports,
        states: list[StateFacts],
        axes: Iterable[int],
        fresh: Callable[[], Int],
    ) -> list[Fact]:
        trips, found = self.loops[ports.node].trips, []
        for state, result in zip(states, ports.returned, strict=True):
            last = state.initial if state.rigid else self._leave(self[result], ports.body, fresh)
            if not sym.le(1, trips):
                last = join(state.initial, last, lambda *_: fresh())
            found.append(state.after(trips, last))
        pieces = zip(ports.pieces, axes, strict=False)
        return found + [self.stacked(ports.node, x, axis, fresh) for x, axis in pieces]

    def piece(self, node: ir.Node, value: ir.Value) -> Fact:
        """The type and shape of a value that a loop stacks, which are those of its first."""
        first = self._first.get(ops.body(node), {}).get(ops.source(value))
        fact = self[value] if first is None or first.shape is None else first
        return Fact(self[value].dtype, fact.shape)

    def stacked(self, node: ir.Node, value: ir.Value, axis: int, fresh: Callable[[], Int]) -> Fact:
        """The scan output that a loop makes of a value."""
        piece = self.piece(node, value)
        shape = self._leave(piece, ops.body(node), fresh).shape
        if shape is None:
            return piece
        axis %= len(shape) + 1
        return Fact(piece.dtype, (*shape[:axis], self.loops[node].trips, *shape[axis:]))

    def _settle(
        self, ports: ops.Ports, counter: Polynomial, lead: list[Fact], rest: list[Fact]
    ) -> list[StateFacts]:
        """Facts for a body: those of its first iteration, joined with those of all later ones."""
        body, serial, rows = ports.body, itertools.count(), []
        for initial, *ends in zip(ports.initials, ports.currents, ports.returned, strict=True):
            fact, step = self[initial], 0 if ops.source(ends[1]) is ends[0] else None
            rigid = ports.is_scan and fact.shape is not None
            rows.append((StateFacts(self, body, fact, fact, step, rigid), ends[0], ends[1]))
        states = [state for state, _, _ in rows]

        def loose(*_: Int) -> Int:
            return self.symbol(body, ("state", next(serial)))

        def evaluate() -> None:
            self.run(body, [*lead, *(state.after(counter, state.form) for state in states), *rest])

        def unsettled() -> list[tuple[StateFacts, Fact]]:
            return [(s, self[out]) for s, v, out in rows if not s.holds(self[v], self[out])]

        self._first[body] = {}
        if self._budget < 0:
            for state in states:
                state.give_up()
            evaluate()
            return states
        evaluate()
        if [s for s, v, out in rows if s.guess(self[v], self[out])]:
            evaluate()
        if not unsettled():
            return states
        first = self._first[body] = {value: self[value] for value in ops.values(body)}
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
        size = self.symbol(home, ("either", a, b))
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


def _signature(node: ir.Node) -> Hashable:
    """What a rule reads of a node besides its inputs' facts; `None` if it has subgraphs."""
    if ops.subgraphs(node):
        return None
    parts: list[Hashable] = [node.domain, node.op_type, len(node.outputs)]
    for name, found in node.attributes.data.items():
        value = found.value
        if found.type == ir.AttributeType.TENSOR:
            known = facts.of_tensor(value)
            value = known.key if known.formula is None or known.elements is not None else node
        plain = found.type in _PLAIN_ATTRIBUTES and isinstance(value, Hashable)
        parts += name, value if plain else node
    return tuple(parts)


def _operands(x: Int) -> Iterator[Int]:
    for atoms, _ in x.terms if isinstance(x, Polynomial) else ():
        for atom in atoms:
            if isinstance(atom, sym.Call):
                for operand in (atom.a, atom.b):
                    yield operand
                    yield from _operands(operand)
