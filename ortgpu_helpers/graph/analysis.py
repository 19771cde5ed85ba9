"""The symbolic evaluator over whole graphs, with If, Loop and Scan.

    known = Analysis(model.opset_imports)
    known.run(model.graph)                    # or run(graph, facts) for a caller's own inputs
    known[value]                              # a Fact that holds wherever the value is computed
    known.loops[node].counter, .trips, .steps

To evaluate one node, `known.facts.update(...)` what it reads and call `known.visit(node)`.

A fact in a body holds in every iteration. It is written in the sizes of the model's inputs, the
counters of the loops round it, and symbols that stand for a size or an integer "in this iteration";
`varies` tells those apart. The only declared shapes read are those of the model's inputs, which the
runtime enforces. A scan output has its piece's shape even when empty, as `repair` makes it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortgpu_helpers.graph import facts, ops, schema, sym
from ortgpu_helpers.graph.facts import RAGGED, Fact, Shape
from ortgpu_helpers.graph.infer import RULES, infer
from ortgpu_helpers.graph.infer_math import value_range
from ortgpu_helpers.graph.site import Assume, agreed
from ortgpu_helpers.graph.sym import Expr, Int, Symbol

_NAMED_ELEMENTS = 8  # Unknown integers get a symbol each in tensors up to this size.
_ROUNDS = 4  # Passes over a body in which its state's sizes may settle.
_VISITS = 200  # Past this many visits to one loop, its state is given up in a single pass.


@dataclass(frozen=True)
class LoopFacts:
    """What holds for a Loop or a Scan as a whole."""

    counter: Expr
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
        self._assume = assume
        self._names: dict[object, str] = {}
        self._homes: dict[str, ir.Graph | None] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}
        self._visits: dict[ir.Node, int] = {}

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self.facts and (tensor := ops.initializer(value)) is not None:
            self.facts[value] = facts.of_tensor(tensor)
        return self.facts.get(value) or Fact(ops.element_type(value))

    def inputs(self, node: ir.Node) -> list[Fact | None]:
        """The facts of a node's inputs, as `infer` and `ops` take them."""
        return [None if value is None else self[value] for value in node.inputs]

    def enclosing(self, graph: ir.Graph | None) -> Iterator[ir.Graph]:
        """A graph and those round it, from the inside out."""
        while graph is not None:
            yield graph
            graph = self._owners[graph].graph if graph in self._owners else None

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
            self._record(value, Fact(ops.element_type(value), shape))

    def run(self, graph: ir.Graph, inputs: Sequence[Fact] | None = None) -> list[Fact]:
        """Evaluate a graph and return the facts of its outputs."""
        if inputs is None:
            self.enter(graph)
        for value, fact in zip(graph.inputs, inputs or (), strict=False):
            self._record(value, fact)
        for node in graph:
            self.visit(node)
        return [self[value] for value in graph.outputs]

    def visit(self, node: ir.Node) -> None:
        """Evaluate a node, and all within it, from the facts of what it reads."""
        ordinals = itertools.count()

        def fresh() -> Int:
            return self._symbol(node.graph, (node, next(ordinals)))

        def opaque() -> Int:
            size = fresh()
            self.opaque |= sym.symbols(size)
            return size

        self._owners.update(dict.fromkeys(ops.subgraphs(node), node))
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
        for value, fact in zip(
            node.outputs, itertools.chain(found, itertools.repeat(Fact())), strict=False
        ):
            self._record(value, fact)

    def _symbol(
        self,
        home: ir.Graph | None,
        key: object,
        span: tuple[int, int] = (0, sym.MAX_SIZE),
        below: Int | None = None,
    ) -> Expr:
        """The same key gives the same symbol on every pass, so that passes can be compared."""
        name = self._names.setdefault((home, key), f"s{len(self._names)}_")
        self._homes[name] = home
        return sym.symbol(name, *span, below)

    def _record(self, value: ir.Value, fact: Fact) -> None:
        if fact.dtype is None:
            fact = replace(fact, dtype=ops.element_type(value))
        dtype, shape = fact.dtype, facts.small_sizes(fact.shape, _NAMED_ELEMENTS)
        indices = dtype in (ir.DataType.INT32, ir.DataType.INT64) and not fact.sequence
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
        otherwise, then = (
            [self._leave(fact, graph, fresh) for fact in self.run(graph, [])]
            for graph in (ops.attribute(node, name) for name in ("else_branch", "then_branch"))
        )
        condition = self[node.inputs[0]].scalar
        if isinstance(condition, int):
            return then if condition else otherwise
        return [_join(a, b, lambda *_: fresh()) for a, b in zip(then, otherwise, strict=False)]

    def _loop(self, node: ir.Node, fresh: Callable[[], Int]) -> list[Fact]:
        body = ops.body(node)
        limit, go, *initial = (*self.inputs(node), *[None] * (2 - len(node.inputs)))
        states = [fact or Fact() for fact in initial]
        most = None if limit is None else limit.scalar
        starts = 1 if go is None else go.scalar

        def evaluate(bound: Int | None) -> tuple[Expr, list[Fact], list[Int | None]]:
            counter = self._symbol(body, "counter", below=bound)
            # ORT feeds these two as scalars, or with shape [1] if the body declares a rank above 0.
            lead = [
                facts.of_values(dtype, (1,) if value.shape else (), [x])
                for value, dtype, x in zip(
                    body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), (counter, 1), strict=False
                )
            ]
            return counter, *self._settle(node, counter, states, lambda s: [*lead, *s], 1)

        counter, results, steps = evaluate(most)
        goes_on = results[0].scalar
        end = None if goes_on is None else self._end(goes_on, counter, body)
        if goes_on is not None and end is not None:
            exact = goes_on == sym.less(counter + 1, end)
            if starts is not None and sym.less(0, end) == starts:
                starts = 1
            else:
                end = sym.maximum(end, 1)
            most = end if most is None else sym.minimum(most, end)
            exact = exact and (limit is None or limit.scalar is not None)
            counter, results, steps = evaluate(most)
            goes_on = 1 if exact else None
        if most is not None and starts == 1 and goes_on == 1:
            trips = sym.maximum(most, 0)
        else:
            least = int(starts == 1 and (limit is None or sym.le(1, limit.scalar or 0)))
            below = None if most is None else sym.maximum(most, 0) + 1
            trips = self._symbol(node.graph, (node, "trips"), (least, sym.MAX_SIZE), below)
        self.loops[node] = LoopFacts(counter, trips, tuple(steps))
        return self._outputs(node, states, results[1:], itertools.repeat(0), fresh)

    def _end(self, goes_on: Int, counter: Expr, body: ir.Graph) -> Int | None:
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
        trips, states = agreed(lengths), given[: layout.states]
        counter = self._symbol(ops.body(node), "counter", below=trips)
        results, steps = self._settle(node, counter, states, lambda s: [*s, *pieces], 0)
        self.loops[node] = LoopFacts(counter, trips, tuple(steps))
        return self._outputs(node, states, results, layout.output_axes, fresh)

    def _outputs(
        self,
        node: ir.Node,
        initial: list[Fact],
        results: list[Fact],
        axes: Iterable[int],
        fresh: Callable[[], Int],
    ) -> list[Fact]:
        loop, found = self.loops[node], []
        results = [self._leave(fact, ops.body(node), fresh) for fact in results]
        for first, last, step in zip(initial, results, loop.steps, strict=False):
            if step is not None:
                found.append(_advance(first, step * loop.trips))
            else:
                found.append(
                    last if sym.le(1, loop.trips) else _join(first, last, lambda *_: fresh())
                )
        for piece, axis in zip(results[len(initial) :], axes, strict=False):
            sizes = list(piece.shape or ())
            sizes.insert(axis % (len(sizes) + 1), loop.trips)
            found.append(Fact(piece.dtype, None if piece.shape is None else tuple(sizes)))
        return found

    def _settle(
        self,
        node: ir.Node,
        counter: Expr,
        initial: list[Fact],
        feed: Callable[[list[Fact]], list[Fact]],
        skip: int,
    ) -> tuple[list[Fact], list[Int | None]]:
        """Facts for a body: those of its first iteration, joined with those of all later ones."""
        body = ops.body(node)
        carried = body.inputs[2 * skip : 2 * skip + len(initial)]
        steps: list[Int | None] = [
            0 if ops.source(result) is value else None
            for value, result in zip(carried, body.outputs[skip:], strict=False)
        ]

        def evaluate(shapes: Sequence[Fact]) -> list[Fact]:
            states = [
                Fact(fact.dtype, fact.shape, sequence=fact.sequence)
                if step is None
                else _advance(first, step * counter)
                for fact, first, step in zip(shapes, initial, steps, strict=True)
            ]
            return self.run(body, feed(states))[skip : skip + len(initial)]

        def holds(k: int, result: Fact) -> bool:
            """Whether what state `k` was taken to be is true of the next iteration too."""
            step, taken = steps[k], self[carried[k]]
            if step is not None and step != 0:
                if result.shape == taken.shape and result.scalar == step + (taken.scalar or 0):
                    return True
                steps[k] = None
                return False
            return step == 0 or _covers(taken, result, lambda size: self.varies(size, body))

        self._visits[node] = self._visits.get(node, 0) + 1
        blank = [Fact(fact.dtype) for fact in initial]
        if self._visits[node] > _VISITS:
            evaluate(blank)
            return [self[value] for value in body.outputs], steps

        results = evaluate(initial)
        for k, result in enumerate(results):
            before, after = self[carried[k]].scalar, result.scalar
            if steps[k] is None and before is not None and after is not None:
                counts = initial[k].scalar is not None and result.shape == initial[k].shape
                if counts and after != before and not self.varies(after - before, body):
                    steps[k] = after - before
        if any(steps):
            results = evaluate(initial)
        if [k for k, result in enumerate(results) if not holds(k, result)]:
            first = {value: self[value] for value in ops.values(body)}

            serial = itertools.count()

            def loose(*_: Int) -> Int:
                return self._symbol(body, ("state", next(serial)))

            later = [self._leave(result, body, loose) for result in results]
            for attempt in itertools.count(1):
                results = evaluate(later)
                failed = [k for k, result in enumerate(results) if not holds(k, result)]
                if not failed:
                    break
                for k in failed:
                    later[k] = _join(later[k], results[k], loose)
                if attempt >= _ROUNDS:
                    later = blank
                    steps[:] = [0 if step == 0 else None for step in steps]
            for value, fact in first.items():
                either = functools.partial(self._either, value.graph)
                self._record(value, _join(fact, self[value], either))
            self._revisit_inner_loops(body)
        return [self[value] for value in body.outputs], steps

    def _either(self, home: ir.Graph | None, a: Int, b: Int) -> Int:
        return self._symbol(home, ("either", a, b))

    def _revisit_inner_loops(self, body: ir.Graph) -> None:
        """They were last evaluated for the later iterations alone: redo them on the joined facts."""
        for node in body:
            if any(ops.is_loop(inner) for inner in ops.nodes_within(node)):
                joined = {value: self[value] for value in node.outputs}
                self.visit(node)
                self.facts.update(joined)


def _operands(x: Int) -> Iterator[Int]:
    for atoms, _ in x.terms if isinstance(x, Expr) else ():
        for atom in atoms:
            if isinstance(atom, sym.Call):
                for operand in (atom.a, atom.b):
                    yield operand
                    yield from _operands(operand)


def _advance(state: Fact, by: Int) -> Fact:
    if by == 0 or state.shape is None or state.scalar is None:
        return state
    return facts.of_values(state.dtype, state.shape, [state.scalar + by])


def _covers(taken: Fact, result: Fact, is_free: Callable[[Int], bool]) -> bool:
    if taken.shape is None or result.shape is None or taken.rank != result.rank:
        return taken.shape is None
    pairs = zip(taken.shape, result.shape, strict=True)
    return all(a in (b, RAGGED) or is_free(a) for a, b in pairs)


def _join(a: Fact, b: Fact, either: Callable[[Int, Int], Int]) -> Fact:
    """What is true of a value that is one of two. `either` names a size on which they differ."""
    dtype, first, second = a.dtype or b.dtype, a.shape, b.shape
    if a is b:
        return a
    if first is None or second is None:
        return Fact(dtype)
    if a.sequence and 0 in (first[0], second[0]):  # An empty sequence agrees with any pieces.
        pieces: Shape = second[1:] if first[0] == 0 else first[1:]
        first, second = (first[0], *pieces), (second[0], *pieces)
    if len(first) != len(second):
        return Fact(dtype)
    shape = tuple(
        x if x == y else RAGGED if a.sequence and k else either(x, y)
        for k, (x, y) in enumerate(zip(first, second, strict=True))
    )
    if first != second or a.formula is None or b.formula is None:
        return Fact(dtype, shape, sequence=a.sequence)
    return facts.of_formula(
        dtype, shape, lambda i: x if (x := a.at(i)) == b.at(i) else None, (a, b)
    )
