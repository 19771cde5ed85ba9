"""Walks a graph in order, applies each node's rule, and stores the facts of its outputs.

A loop's body is evaluated several times, and a model is analysed again after each round of
rewrites. So the result for a node without subgraphs is cached, by its operator, its attributes and
the facts of its inputs. The package's docstring says what the facts promise.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import facts, ops
from ..facts import Fact
from . import control, infer_layers, schema
from .control import LoopFacts
from .infer import RULES, infer
from .site import Assume
from .store import FactStore

# Attributes of these types can be part of a cache key.
_KEYED_ATTRIBUTES = [ir.AttributeType[x] for x in "INT INTS FLOAT FLOATS STRING TENSOR".split()]

# The passes over nested bodies multiply, so each outermost node has a budget of node evaluations.
# Once that is spent, a body gets a single pass that claims little about its states.
_BASE_BUDGET = 5000
_BUDGET_PER_NODE = 30  # for each node that it contains


class Analysis(FactStore):
    """The facts of every value and loop visited so far."""

    def __init__(self, opsets: Mapping[str, int], assume: Assume | None = None) -> None:
        """See `infer` for the meaning of `assume`."""
        super().__init__()
        self.opsets = opsets
        self.loops: dict[ir.Node, LoopFacts] = {}
        self.choices: dict[Int, tuple[Int, Int]] = {}
        """For each size that an If chooses, what its then-branch and its else-branch give."""
        self.first_iteration: dict[ir.Graph, dict[ir.Value, Fact]] = {}
        """For each body, the facts of its first iteration, if later iterations differ."""
        self._assume = assume
        self._budget = 0
        self._captures: dict[ir.Node, list[ir.Value]] = {}
        self._signatures: dict[ir.Node, Hashable] = {}
        self._inferred: dict[Hashable, list[Fact]] = {}

    @classmethod
    def of(cls, model: ir.Model) -> Analysis:
        """Analyse a whole model. Its previous analysis is updated in place, to reuse the caches."""
        analysis = model.meta.get("analysis") or cls(model.opset_imports)
        assert isinstance(analysis, Analysis)
        model.meta["analysis"] = analysis
        analysis.facts.clear()
        analysis.loops.clear()
        analysis.required_shapes.clear()
        analysis._captures.clear()
        analysis.run(model.graph)
        return analysis

    # Queries

    def reads(self, node: ir.Node) -> list[ir.Value]:
        """Return `ops.reads(node)`, with the captures cached until the next `Analysis.of`."""
        if node not in self._captures:
            self._captures[node] = ops.captures(node)
        return [value for value in node.inputs if value is not None] + self._captures[node]

    def enclosing_loop(self, graph: ir.Graph | None) -> ir.Node | None:
        """Return the innermost Loop or Scan whose body is `graph` or contains it, if any."""
        owners = map(self.owner, self.enclosing(graph))
        return next((owner for owner in owners if owner in self.loops), None)

    def piece(self, node: ir.Node, value: ir.Value) -> Fact:
        """Return the type and shape of a value that a loop stacks.

        The loop fails unless all pieces have one shape, so that of the first iteration serves.
        """
        fact = self[value]
        first = self.first_iteration.get(ops.body(node), {}).get(ops.source(value))
        if first is not None and first.shape is not None:
            return Fact(fact.dtype, first.shape)
        return Fact(fact.dtype, fact.shape)

    def stacked(self, node: ir.Node, value: ir.Value, axis: int, fresh: Callable[[], Int]) -> Fact:
        """Return the fact of the scan output that a loop makes by stacking `value` along `axis`."""
        piece = self.piece(node, value)
        shape = self.seen_from_outside(piece, ops.body(node), fresh).shape
        if shape is None:
            return piece
        axis %= len(shape) + 1
        return Fact(piece.dtype, (*shape[:axis], self.loops[node].trips, *shape[axis:]))

    @property
    def is_over_budget(self) -> bool:
        """Whether the outermost node being visited has used up its evaluations."""
        return self._budget < 0

    # Evaluation

    def run(self, graph: ir.Graph, inputs: Sequence[Fact] | None = None) -> list[Fact]:
        """Evaluate a graph and return the facts of its outputs.

        Without `inputs`, the graph's inputs are taken as they are declared.
        """
        if inputs is None:
            for value in graph.inputs:
                self.record(value, self._declared_fact(graph, value))
        else:
            for value, fact in zip(graph.inputs, inputs, strict=False):
                self.record(value, fact)
        is_subgraph = self.owner(graph) is not None
        for node in graph:
            if is_subgraph:
                self.evaluate_node(node)
            else:
                self.visit(node)
        return [self[value] for value in graph.outputs]

    def _declared_fact(self, graph: ir.Graph, value: ir.Value) -> Fact:
        """Return the fact of a model's input, with a symbol for each size that is left open."""
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return Fact(ops.element_type(value))
        shape: list[Int] = []
        for axis, declared in enumerate(value.shape):
            if isinstance(declared, int) and declared >= 0:
                shape.append(declared)
                continue
            size = self.symbol(graph, (value, axis))
            if isinstance(declared, ir.SymbolicDim) and declared.value:
                self.labels[size] = declared.value
            shape.append(size)
        return Fact(ops.element_type(value), tuple(shape))

    def visit(self, node: ir.Node) -> None:
        """Evaluate a node and its subgraphs from the facts of what it reads, on a new budget."""
        self._budget = _BASE_BUDGET + _BUDGET_PER_NODE * len(ops.nodes_within(node))
        self.evaluate_node(node)

    def evaluate_node(self, node: ir.Node) -> None:
        """Evaluate a node on the current budget. A subclass may override this for some nodes."""
        self._budget -= 1
        if node not in self._signatures:  # Rewrites edit attributes only on nodes with subgraphs.
            self._signatures[node] = _signature(node)
        if self._signatures[node] is None:
            results = self._infer_nested(node)
        else:
            results = self._infer_cached(node)
        for k, value in enumerate(node.outputs):
            fact = results[k] if k < len(results) else Fact()
            if fact.shape is None and any(self[operand].rank_varies for operand in node.inputs):
                fact = replace(fact, rank_varies=True)
            self.record(value, fact)

    def _infer_nested(self, node: ir.Node) -> list[Fact]:
        """Evaluate a node's subgraphs, and return the facts of its outputs if it has a rule."""
        self.adopt(node)
        fresh = self.namer(node.graph, node)
        if ops.op(node) == "If":
            return control.infer_if(self, node, fresh)
        if ops.has_plain_body(node):
            rule = control.infer_loop if node.op_type == "Loop" else control.infer_scan
            return rule(self, ops.Ports(node), fresh)
        for graph in ops.subgraphs(node):
            self.run(graph, [Fact()] * len(graph.inputs))
        return []

    def _infer_cached(self, node: ir.Node) -> list[Fact]:
        """Return the facts of the outputs of a node without subgraphs.

        Nodes with the same signature and input facts share a result. That is not so if the result
        has new symbols, or comes from ONNX's inference, which also reads the node's declarations.
        """
        inputs = self.inputs(node)
        shared_key = (self._signatures[node], *inputs)
        private_key = (node, node.graph, *inputs)
        cached = self._inferred.get(shared_key) or self._inferred.get(private_key)
        if cached:
            return cached

        new_sizes: list[Int] = []
        next_size = self.namer(node.graph, node)

        def fresh() -> Int:
            new_sizes.append(next_size())
            return new_sizes[-1]

        asked_onnx = False
        if ops.op(node) in RULES:
            results = infer(node, inputs, fresh=fresh, assume=self._assume, wrap=self.wrap)
        else:
            rule = infer_layers.RULES.get(node.domain, {}).get(node.op_type)
            results = infer(node, inputs, fresh=fresh, rule=rule) if rule else []
            if not results or results[0].shape is None:
                results = schema.infer(node, inputs, self.opsets, fresh)
                asked_onnx = True
            if node.op_type not in ops.DATA_DEPENDENT_SIZE:
                self.opaque.update(*map(sym.symbols, new_sizes))
        self._inferred[private_key if new_sizes or asked_onnx else shared_key] = results
        return results


def _signature(node: ir.Node) -> Hashable:
    """Return a key for a node's operator and attributes, or None if the node has subgraphs."""
    if ops.subgraphs(node):
        return None
    parts: list[Hashable] = [node.domain, node.op_type, len(node.outputs)]
    for name, attr in node.attributes.data.items():
        parts += [name, _attribute_key(node, attr)]
    return tuple(parts)


def _attribute_key(node: ir.Node, attr: ir.Attr) -> Hashable:
    """Return a key for an attribute's value, or the node itself if values cannot be compared."""
    value = attr.value
    if attr.type == ir.AttributeType.TENSOR:
        fact = facts.of_tensor(value)
        is_read_on_demand = fact.formula is not None and fact.elements is None
        return node if is_read_on_demand else fact.key
    if attr.type in _KEYED_ATTRIBUTES and isinstance(value, Hashable):
        return value
    return node
