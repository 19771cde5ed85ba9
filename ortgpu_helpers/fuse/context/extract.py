"""Cuts a loop out of its graph, as a model that stands alone.

All inputs of a fused node arrive in device memory, where the host cannot read them without a wait.
So shape arithmetic that feeds the loop is copied into the model, and the sizes that it starts from
arrive as the shape of an empty tensor. So does a trip count.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts, ops
from ...graph.analysis import Analysis
from ...graph.analysis.infer_math import BROADCASTING, UNARY
from ...graph.facts import Fact
from ..ir.expr import DTYPES
from ..lower import NAMES_KEY
from ..lower.operators import OPERATORS
from ..lower.sizes import EXPECTED
from ..refusal import Kind, Name, Refusal, unsupported_type
from . import producers

EMBEDDED = 32
"""A constant with more elements stays outside, as an input."""

_REPEATABLE = OPERATORS.keys() - ops.RANDOM
_DEEPEST = 64
_MOST_STEPS = 2**53  # ORT works out the length of a Slice in float64.


@dataclass(frozen=True)
class Extract:
    """A model, and the changes to the outer graph that putting it in the loop's place takes."""

    model: ir.Model
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    nodes: list[ir.Node]
    """They make inputs, and go before the fused node."""
    moved: list[ir.Node]
    """Those after the loop that the model holds too."""
    problems: list[Refusal]
    """With any, the model serves only to find further ones."""


class _Nodes(list[ir.Node]):
    """New nodes."""

    def add(self, op: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        self.append(ir.node(op, inputs, attributes))
        return self[-1].outputs[0]

    def constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        return self.add("Constant", value=tensor)

    def integers(self, numbers: int | Sequence[int]) -> ir.Value:
        return self.constant(ir.tensor(np.array(numbers, np.int64)))


def extract(
    node: ir.Node,
    analysis: Analysis,
    opset: int,
    ir_version: int,
    after: Mapping[ir.Value, list[ir.Node]],
) -> Extract:
    """`after` has, for some outputs, a chain of nodes to take along."""
    return _Extractor(node, analysis, opset).finish(ir_version, after)


def _followed(fact: Fact) -> bool:
    """Whether the elements are known in terms of sizes. Other unknowns can be negative."""
    return fact.values is not None and all(s.lo >= 0 for x in fact.values for s in sym.symbols(x))


class _Extractor:
    def __init__(self, node: ir.Node, analysis: Analysis, opset: int) -> None:
        self.node, self.analysis, self.opset = node, analysis, opset
        self.outer, self.inner = _Nodes(), _Nodes()
        self.inputs: dict[ir.Value, ir.Value] = {}
        self.copies: dict[ir.Value, ir.Value] = {}
        self._sizes: dict[sym.Int, str] = {}
        self._derived: dict[ir.Value, bool] = {}
        self._read = set(ops.reads(node))
        self._bodies = {graph for inner in ops.nodes_within(node) for graph in ops.subgraphs(inner)}
        self._producers = producers.moving_in(node, analysis)
        self._constants: dict[object, ir.Value] = {}
        self._carriers: dict[ir.Value, ir.Value] = {}
        self._labels: dict[str, str] = {}
        self.problems: list[Refusal] = []

    def finish(self, ir_version: int, after: Mapping[ir.Value, list[ir.Node]]) -> Extract:
        node = self.node
        inputs = [
            value
            and (self._trip_count(value) if (k, node.op_type) == (0, "Loop") else self._get(value))
            for k, value in enumerate(node.inputs)
        ]
        loop = self._clone(node, inputs)
        loop.name = node.name
        kept = [
            k for k, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()
        ]
        kept = kept or [0]
        moved = [found for chain in after.values() for found in chain]
        epilogue = [
            self._clone(found, [x and self._get(x) for x in found.inputs]) for found in moved
        ]
        outputs = [node.outputs[k] for k in kept]
        outputs = [after[value][-1].outputs[0] if value in after else value for value in outputs]
        for value in outputs:
            self._typed(value, self.copies[value])
            self._check(value, self.analysis[value])
        if not self.inputs:  # ORT wants a fused node to have an input.
            self._carrier(self.outer.integers([0]), [0])
        graph = ir.Graph(
            list(self.inputs.values()),
            [self.copies[value] for value in outputs],
            nodes=[*self.inner, loop, *epilogue],
            opset_imports={"": self.opset},
            name="fused",
        )
        values = [*graph.inputs]
        for inner in graph.all_nodes():
            values += (*inner.outputs, *(v for sub in ops.subgraphs(inner) for v in sub.inputs))
        for k, value in enumerate(values):
            value.name = value.name if value.name == "" else f"v{k}"
        model = ir.Model(graph, ir_version=ir_version)
        for inner in graph.all_nodes():
            if inner.domain:
                model.opset_imports[inner.domain] = self.analysis.opsets.get(inner.domain, 1)
        model.metadata_props[NAMES_KEY] = json.dumps(self._labels)
        return Extract(model, list(self.inputs), outputs, self.outer, moved, self.problems)

    def _check(self, value: ir.Value, fact: Fact) -> None:
        if fact.sequence or isinstance(value.type, ir.SequenceType | ir.OptionalType):
            detail = "{} is a sequence or an optional value"
            self.problems.append(Refusal(Kind.SEQUENCE, detail, (Name(value.name),)))
        elif fact.dtype is None:
            detail = "the type of {} is not declared"
            self.problems.append(Refusal(Kind.UNDECLARED_TYPE, detail, (Name(value.name),)))
        elif fact.dtype not in DTYPES:
            self.problems.append(unsupported_type(fact.dtype, value.name))

    def _get(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """What stands for an outer value, or an inner one that has been copied."""
        if value not in self.copies:
            tensor, producer = ops.fixed_tensor(value), value.producer()
            if tensor is not None and tensor.size <= EMBEDDED:
                key = tensor.dtype, tensor.shape.numpy(), tensor.numpy().tobytes()
                if key not in self._constants:
                    self._constants[key] = self.inner.constant(
                        ir.tensor(tensor.numpy(), tensor.dtype)
                    )
                self.copies[value] = self._constants[key]
            elif tensor is not None and value.graph in self._bodies:
                self.copies[value] = self._input(self.outer.constant(tensor), self.analysis[value])
            elif producer is not None and self._is_derived(value):
                self._derive(producer)
            elif (
                producer is not None
                and depth < _DEEPEST
                and (
                    self._saves_a_launch(producer)
                    or producer in self._producers
                    or producers.dequantises(value, self.analysis)
                )
            ):
                inputs = [x and self._get(x, depth + 1) for x in producer.inputs]
                self.inner.append(self._clone(producer, inputs))
            else:
                self.copies[value] = self._input(value, self.analysis[value])
        return self.copies[value]

    def _input(self, value: ir.Value, fact: Fact) -> ir.Value:
        self._check(value, fact)
        shape = None if fact.shape is None else [self._size(size) for size in fact.shape]
        if value.shape is not None and (shape is None or len(shape) == len(value.shape)):
            # Past an operator that the evaluator does not know, the declaration is the best guess.
            shape = [
                f"{EXPECTED}{declared}"
                if guess and isinstance(declared, int) and declared >= 0
                else size
                for k, declared in enumerate(value.shape)
                for guess in [
                    fact.shape is None or sym.symbols(fact.shape[k]) & self.analysis.opaque
                ]
                for size in [shape[k] if shape else self._size(sym.fresh())]
            ]
        for k, (name, size) in enumerate(zip(shape or (), fact.shape or (), strict=False)):
            if isinstance(name, str) and (label := self.analysis.label(size)):
                self._labels[name] = label
            elif isinstance(name, str) and value.name:
                self._labels.setdefault(name, f"{value.name}.shape[{k}]")
        dtype = fact.dtype if fact.dtype and not fact.sequence else ir.DataType.UNDEFINED
        self.inputs[value] = ir.Value(
            type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape)
        )
        return self.inputs[value]

    def _size(self, size: sym.Int) -> int | str:
        return (
            size if isinstance(size, int) else self._sizes.setdefault(size, f"d{len(self._sizes)}")
        )

    def _is_derived(self, value: ir.Value, depth: int = 0) -> bool:
        """Whether this is a few numbers that follow from shapes and small constants."""
        if value not in self._derived:
            producer, fact, tensor = value.producer(), self.analysis[value], ops.fixed_tensor(value)
            small = fact.dtype in DTYPES and facts.small_sizes(fact.shape, EMBEDDED) is not None
            if not small or tensor is not None or producer is None:
                found = small and tensor is not None
            elif ops.op(producer) == "Shape":
                found = self.analysis[producer.inputs[0]].rank is not None
            else:
                # Only what lowering is sure to take.
                plain = _followed(fact) or ops.op(producer) in _PLAIN
                found = plain and ops.op(producer) in _REPEATABLE and depth < _DEEPEST
                found = found and all(self._is_derived(x, depth + 1) for x in ops.reads(producer))
            self._derived[value] = found
        return self._derived[value]

    def _saves_a_launch(self, node: ir.Node) -> bool:
        """Arithmetic on single values, and filling a tensor, cost the kernel next to nothing."""
        given = [value for value in node.inputs if value is not None]
        if not all(self.analysis[value].dtype in DTYPES for value in (*given, *node.outputs)):
            return False
        if ops.op(node) in ("ConstantOfShape", "Expand"):
            sized = _followed(self.analysis[given[-1]]) and self._is_derived(given.pop())
        else:
            sized = ops.op(node) in UNARY | BROADCASTING and ops.op(node) in OPERATORS
        return sized and all(
            facts.small_sizes(self.analysis[x].shape, 1) is not None for x in given
        )

    def _derive(self, node: ir.Node) -> None:
        source = node.inputs[0]
        if ops.op(node) != "Shape" or source is None or source in self._read:
            self.inner.append(self._clone(node, [x and self._get(x) for x in node.inputs]))
            return
        shape = self.analysis[source].shape or ()
        wanted = range(len(shape))[ops.attribute(node, "start", 0) : ops.attribute(node, "end")]
        if all(isinstance(shape[k], int) for k in wanted):
            self.copies[node.outputs[0]] = self.inner.integers(
                [sym.evaluate(shape[k], {}) for k in wanted]
            )
            return
        if source not in self._carriers:
            self._carriers[source] = self._carrier(self.outer.add("Shape", source), shape)
        picks = self.inner.integers([k + 1 for k in wanted])
        self.copies[node.outputs[0]] = self.inner.add("Gather", self._carriers[source], picks)

    def _carrier(self, sizes: ir.Value, shape: Sequence[sym.Int]) -> ir.Value:
        whole = self.outer.add("Concat", self.outer.integers([0]), sizes, axis=0)
        empty = self.outer.add("ConstantOfShape", whole, value=ir.tensor(np.zeros(1, np.uint8)))
        return self._shape_of(empty, (0, *shape))

    def _shape_of(self, empty: ir.Value, shape: sym.Shape) -> ir.Value:
        """Passes in an empty tensor, and gives its shape inside."""
        empty.type = ir.TensorType(ir.DataType.UINT8)
        return self.inner.add("Shape", self._input(empty, Fact(ir.DataType.UINT8, shape)))

    def _trip_count(self, value: ir.Value) -> ir.Value:
        """Two slices of an empty tensor give the count, and whether it is below 1.

        ORT would put plain arithmetic on the GPU. It has Unique, which serves to flatten, only for
        the CPU, and it reads a Slice's bounds on the host.
        """
        if _followed(self.analysis[value]) and self._is_derived(value):
            return self._get(value)
        if self.opset < 11:
            detail = "a trip count that is not a size needs opset 11 or later"
            self.problems.append(Refusal(Kind.OLD_OPSET, detail))
        outer, inner = self.outer, self.inner
        count, zero, one = outer.add("Unique", value), outer.integers([0]), outer.integers([1])
        empty = outer.constant(ir.tensor(np.zeros((_MOST_STEPS + 1, 1, 0), np.uint8)))
        # The count is where each slice starts, since ORT reads an end of 2^31 - 1 as "to the end".
        empty = outer.add("Slice", empty, count, zero, zero, outer.integers([-1]))
        empty = outer.add("Slice", empty, count, one, one)
        shape = self._shape_of(empty, (sym.fresh(), sym.fresh(), 0))
        steps, none = (inner.add("Gather", shape, inner.integers(k)) for k in (0, 1))
        return inner.add("Mul", steps, inner.add("Sub", inner.integers(1), none))

    def _clone(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        attributes = [
            ir.AttrGraph(name, self._clone_graph(found.as_graph()))
            if found.type == ir.AttributeType.GRAPH
            else found
            for name, found in node.attributes.items()
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            num_outputs=len(node.outputs),
            name=node.name,
        )
        self.copies.update(zip(node.outputs, copy.outputs, strict=True))
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old.name == "" and not ops.is_loop(node):  # An optional output that is left out.
                new.name = ""
        return copy

    def _clone_graph(self, graph: ir.Graph) -> ir.Graph:
        """Declared sizes can be stale, so they stay behind. Each output gets its own node."""
        inputs = [self._typed(value, ir.Value()) for value in graph.inputs]
        self.copies.update(zip(graph.inputs, inputs, strict=True))
        nodes = _Nodes()
        for node in graph:
            if not (ops.op(node) == "Constant" and ops.is_constant(node.outputs[0])):
                nodes.append(self._clone(node, [x and self._get(x) for x in node.inputs]))
        outputs = [self._typed(x, nodes.add("Identity", self._get(x))) for x in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, name="body")

    def _typed(self, value: ir.Value, copy: ir.Value) -> ir.Value:
        fact = self.analysis[value]
        if fact.sequence or (fact.dtype and fact.dtype not in DTYPES):
            self._check(value, fact)
        proved = value.producer() is not None and fact.rank is not None
        rank = fact.rank if value.shape is None or proved else len(value.shape)
        copy.doc_string = value.name  # for messages
        copy.type = None if fact.dtype is None else ir.TensorType(fact.dtype)
        copy.shape = None if rank is None or fact.dtype is None else ir.Shape([None] * rank)
        return copy


_PLAIN = frozenset(
    "Add And Cast Concat Gather Greater Identity Less Mul Slice Squeeze Sub Unsqueeze".split()
)
