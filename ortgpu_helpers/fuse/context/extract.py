"""Copies a loop out of its graph, into an ONNX model that stands alone.

`extract` takes a Loop or a Scan. It gives that model, and the outer values that become its inputs
and outputs. It does not change the outer graph; `wrap` does that.

All inputs of a fused node arrive in device memory, where the host cannot read them without waiting.
But the host can always read a tensor's shape. So shape arithmetic that feeds the loop is copied
into the model, and the sizes that it starts from travel as the shape of an empty tensor, a
*carrier*:

    Before:  to = Concat(Shape(other), [2]);  y = Loop(x) { Reshape(s, to) }
    Outside: carrier = ConstantOfShape(Concat([0], Shape(other)));  y = EPContext(x, carrier)
    Inside:  to = Concat(Shape(carrier)[1:], [2]);  y = Loop(x) { Reshape(s, to) }

A trip count travels in a carrier too.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...graph import facts, ops
from ...graph.analysis import Analysis
from ...graph.facts import Fact
from ..ir.expr import DTYPES
from ..lower import NAMES_KEY
from ..lower.operators import OPERATORS
from ..lower.sizes import EXPECTED
from ..refusal import Kind, Name, Refusal, unsupported_type
from . import producers

# A constant of up to this many elements is copied into the model, where lowering can read it. That
# covers shapes, axes and pads. A larger one is a weight, and stays outside as an input.
_MAX_EMBEDDED_ELEMENTS = 32

_MAX_COPY_DEPTH = 64  # nodes in a chain that is copied in. This bounds the recursion.
_MAX_TRIP_COUNT = 2**53  # ORT works out the length of a Slice in float64.

# The operators that may be computed both outside and inside, as they give the same result twice.
_DETERMINISTIC_OPERATORS = OPERATORS.keys() - ops.RANDOM

# Lowering takes these on small tensors even where the analysis does not know the elements.
_SIMPLE_OPERATORS = frozenset(
    "Add And Cast Concat Gather Greater Identity Less Mul Slice Squeeze Sub Unsqueeze".split()
)


@dataclass(frozen=True)
class Extract:
    """A loop's model, and what is needed to put a fused node in the loop's place."""

    model: ir.Model
    inputs: list[ir.Value]
    """The outer value for each input of the model."""
    outputs: list[ir.Value]
    """The outer value that each output of the model replaces."""
    prologue: list[ir.Node]
    """New nodes that compute some of the inputs. They go just before the fused node."""
    absorbed: list[ir.Node]
    """The outer nodes after the loop that the model contains too."""
    refusals: list[Refusal]
    """Reasons why the loop cannot fuse. If there are any, the model serves only to find more."""


def extract(
    node: ir.Node,
    analysis: Analysis,
    opset: int,
    ir_version: int,
    chains: Mapping[ir.Value, list[ir.Node]],
) -> Extract:
    """Copy a loop into a model. `chains` gives the nodes to take along after some outputs."""
    return _Extractor(node, analysis, opset).run(ir_version, chains)


class _NodeList(list[ir.Node]):
    """New nodes that are in no graph yet. Each method appends one, and returns its output."""

    def add(self, op: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        self.append(ir.node(op, inputs, attributes))
        return self[-1].outputs[0]

    def constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        return self.add("Constant", value=tensor)

    def integers(self, numbers: int | Sequence[int]) -> ir.Value:
        return self.constant(ir.tensor(np.array(numbers, np.int64)))


def _is_formula_in_sizes(fact: Fact) -> bool:
    """Return whether all elements are known from sizes. A symbol that can be negative is data."""
    if fact.values is None:
        return False
    return all(symbol.lo >= 0 for element in fact.values for symbol in sym.symbols(element))


class _Extractor:
    """Builds the model of one loop. "Outer" means the user's graph, and "inner" the new model."""

    def __init__(self, node: ir.Node, analysis: Analysis, opset: int) -> None:
        self._loop = node
        self._analysis = analysis
        self._opset = opset
        self._read_by_loop = set(ops.reads(node))
        self._subgraphs = {
            graph for owner in ops.nodes_within(node) for graph in ops.subgraphs(owner)
        }
        self._producers = producers.to_absorb(node, analysis)

        self._outer = _NodeList()  # goes before the fused node
        self._inner = _NodeList()  # goes before the loop, inside the model
        self._inputs: dict[ir.Value, ir.Value] = {}  # the model's input for an outer value
        self._copies: dict[ir.Value, ir.Value] = {}  # the inner value for any original one
        self._constants: dict[object, ir.Value] = {}  # embedded constants, by their contents
        self._carried_shapes: dict[ir.Value, ir.Value] = {}  # a carrier's shape, by outer tensor
        self._dim_names: dict[sym.Int, str] = {}  # the model's name for each open size
        self._labels: dict[str, str] = {}  # what the user calls each of those names
        self._shape_arithmetic: dict[ir.Value, bool] = {}  # the cache of `_is_shape_arithmetic`
        self._refusals: list[Refusal] = []

    def run(self, ir_version: int, chains: Mapping[ir.Value, list[ir.Node]]) -> Extract:
        """Copy the loop with all that goes with it, and assemble the model."""
        loop = self._copy_loop()
        absorbed = [node for chain in chains.values() for node in chain]
        epilogue = [self._copy_node(node) for node in absorbed]

        used = [value for value in self._loop.outputs if ops.is_used(value)]
        outputs = [
            chains[value][-1].outputs[0] if value in chains else value
            for value in used or [self._loop.outputs[0]]
        ]
        for value in outputs:
            self._declare_like(value, self._copies[value])
            self._check_type(value, self._analysis[value])
        if not self._inputs:  # ORT wants a fused node to have an input.
            self._carry_sizes(self._outer.integers([0]), [0])

        graph = ir.Graph(
            list(self._inputs.values()),
            [self._copies[value] for value in outputs],
            nodes=[*self._inner, loop, *epilogue],
            opset_imports={"": self._opset},
            name="fused",
        )
        _number_values(graph)
        model = ir.Model(graph, ir_version=ir_version)
        for node in graph.all_nodes():
            if node.domain:
                model.opset_imports[node.domain] = self._analysis.opsets.get(node.domain, 1)
        model.metadata_props[NAMES_KEY] = json.dumps(self._labels)
        return Extract(model, list(self._inputs), outputs, self._outer, absorbed, self._refusals)

    # Deciding how each value gets into the model

    def _inner_value(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """Return the model's counterpart of a value, and bring the value in if it has none yet."""
        if value in self._copies:
            return self._copies[value]
        tensor, producer = ops.fixed_tensor(value), value.producer()
        if tensor is not None and tensor.size <= _MAX_EMBEDDED_ELEMENTS:
            self._copies[value] = self._embed(tensor)
        elif tensor is not None and value.graph in self._subgraphs:  # a weight inside the loop
            weight = self._outer.constant(tensor)
            self._copies[value] = self._add_input(weight, self._analysis[value])
        elif producer is not None and self._is_shape_arithmetic(value):
            self._copy_shape_arithmetic(producer)
        elif producer is not None and depth < _MAX_COPY_DEPTH and self._absorbs(producer, value):
            self._inner.append(self._copy_node(producer, depth + 1))
        else:
            self._copies[value] = self._add_input(value, self._analysis[value])
        return self._copies[value]

    def _embed(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Return an inner constant with these contents. Equal constants share one node."""
        if tensor.dtype == ir.DataType.STRING:  # It has no raw bytes. Lowering will refuse it.
            return self._inner.constant(tensor)
        array = tensor.numpy()
        key = tensor.dtype, tensor.shape.numpy(), array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._inner.constant(ir.tensor(array, tensor.dtype))
        return self._constants[key]

    def _absorbs(self, producer: ir.Node, value: ir.Value) -> bool:
        """Return whether the kernel should compute `value` itself, and not take it as an input."""
        return (
            self._is_nearly_free(producer)
            or producer in self._producers
            or producers.is_dequantised(value, self._analysis)
        )

    def _is_nearly_free(self, node: ir.Node) -> bool:
        """Return whether a node computes on single numbers, or fills a tensor with one.

        That costs the kernel next to nothing, and would cost ORT a launch.
        """
        analysis = self._analysis
        operands = [value for value in node.inputs if value is not None]
        if not all(analysis[value].dtype in DTYPES for value in (*operands, *node.outputs)):
            return False
        if ops.op(node) in ("ConstantOfShape", "Expand"):
            shape = operands.pop()
            if not (_is_formula_in_sizes(analysis[shape]) and self._is_shape_arithmetic(shape)):
                return False
        elif not producers.is_fusable_elementwise(node):
            return False
        return all(facts.small_sizes(analysis[value].shape, 1) is not None for value in operands)

    def _is_shape_arithmetic(self, value: ir.Value, depth: int = 0) -> bool:
        """Return whether a value is a few numbers that follow from shapes and small constants."""
        if value not in self._shape_arithmetic:
            self._shape_arithmetic[value] = self._trace_shape_arithmetic(value, depth)
        return self._shape_arithmetic[value]

    def _trace_shape_arithmetic(self, value: ir.Value, depth: int) -> bool:
        """Answer `_is_shape_arithmetic` for a value that is not in its cache."""
        fact, producer = self._analysis[value], value.producer()
        if fact.dtype not in DTYPES:
            return False
        if facts.small_sizes(fact.shape, _MAX_EMBEDDED_ELEMENTS) is None:
            return False
        if ops.fixed_tensor(value) is not None:
            return True
        if producer is None:
            return False
        name = ops.op(producer)
        if name == "Shape":
            return self._analysis[producer.inputs[0]].rank is not None
        # Copy only what lowering is sure to take, since a refusal would cost the whole loop.
        will_lower = _is_formula_in_sizes(fact) or name in _SIMPLE_OPERATORS
        if not will_lower or name not in _DETERMINISTIC_OPERATORS or depth >= _MAX_COPY_DEPTH:
            return False
        return all(self._is_shape_arithmetic(operand, depth + 1) for operand in ops.reads(producer))

    def _copy_shape_arithmetic(self, node: ir.Node) -> None:
        """Copy a node in. The Shape of a tensor that the loop does not read comes by a carrier."""
        tensor = node.inputs[0]
        if ops.op(node) != "Shape" or tensor is None or tensor in self._read_by_loop:
            self._inner.append(self._copy_node(node))
            return
        shape = self._analysis[tensor].shape or ()
        axes = range(len(shape))[ops.attribute(node, "start", 0) : ops.attribute(node, "end")]
        if all(isinstance(shape[axis], int) for axis in axes):
            sizes = [sym.evaluate(shape[axis], {}) for axis in axes]
            self._copies[node.outputs[0]] = self._inner.integers(sizes)
            return
        if tensor not in self._carried_shapes:
            outer_shape = self._outer.add("Shape", tensor)
            self._carried_shapes[tensor] = self._carry_sizes(outer_shape, shape)
        indices = self._inner.integers([axis + 1 for axis in axes])  # past the carrier's leading 0
        carried = self._carried_shapes[tensor]
        self._copies[node.outputs[0]] = self._inner.add("Gather", carried, indices)

    # Carriers

    def _carry_sizes(self, sizes: ir.Value, symbolic_sizes: Sequence[sym.Int]) -> ir.Value:
        """Pass outer `sizes` in by a carrier, and return the inner value `[0, *sizes]`."""
        outer = self._outer
        shape = outer.add("Concat", outer.integers([0]), sizes, axis=0)
        carrier = outer.add("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, np.uint8)))
        return self._add_carrier(carrier, (0, *symbolic_sizes))

    def _add_carrier(self, carrier: ir.Value, shape: sym.Shape) -> ir.Value:
        """Make an empty outer tensor an input, and return the inner value that holds its shape."""
        carrier.type = ir.TensorType(ir.DataType.UINT8)
        return self._inner.add("Shape", self._add_input(carrier, Fact(ir.DataType.UINT8, shape)))

    def _trip_count(self, value: ir.Value) -> ir.Value:
        """Return the inner value for a Loop's trip count, by a carrier if it comes from the data.

        The count must stay on the host, but ORT would place a Reshape or arithmetic on the GPU. So
        only two operators touch it. Unique turns it into a vector of one element, and is chosen
        because ORT has it only for the CPU. Slice reads its bounds on the host on any provider.

        Two slices make the carrier's shape `[count, 0, 0]`, or `[?, 1, 0]` for a count below 1.
        """
        if _is_formula_in_sizes(self._analysis[value]) and self._is_shape_arithmetic(value):
            return self._inner_value(value)
        if self._opset < 11:  # There is no Unique yet.
            detail = "a trip count that is not a size needs opset 11 or later"
            self._refusals.append(Refusal(Kind.OLD_OPSET, detail))
        outer, inner = self._outer, self._inner
        count = outer.add("Unique", value)
        zero, one = outer.integers([0]), outer.integers([1])
        carrier = outer.constant(ir.tensor(np.zeros((_MAX_TRIP_COUNT + 1, 1, 0), np.uint8)))
        # This is `carrier[count:0:-1, count:1]`. The count must be where each slice starts, because
        # ORT reads an end of 2^31 - 1 as "to the end".
        carrier = outer.add("Slice", carrier, count, zero, zero, outer.integers([-1]))
        carrier = outer.add("Slice", carrier, count, one, one)
        shape = self._add_carrier(carrier, (sym.fresh(), sym.fresh(), 0))
        steps = inner.add("Gather", shape, inner.integers(0))
        is_below_one = inner.add("Gather", shape, inner.integers(1))
        return inner.add("Mul", steps, inner.add("Sub", inner.integers(1), is_below_one))

    # Inputs and declarations

    def _add_input(self, value: ir.Value, fact: Fact) -> ir.Value:
        """Add an input to the model for an outer value, and return it."""
        self._check_type(value, fact)
        dims = self._input_dims(value, fact)
        for axis, (dim, size) in enumerate(zip(dims or (), fact.shape or (), strict=False)):
            if not isinstance(dim, str):
                continue
            label = self._analysis.label(size)
            if label:
                self._labels[dim] = label
            elif value.name:
                self._labels.setdefault(dim, f"{value.name}.shape[{axis}]")
        dtype = fact.dtype if fact.dtype and not fact.sequence else ir.DataType.UNDEFINED
        shape = None if dims is None else ir.Shape(dims)
        self._inputs[value] = ir.Value(type=ir.TensorType(dtype), shape=shape)
        return self._inputs[value]

    def _input_dims(self, value: ir.Value, fact: Fact) -> list[int | str] | None:
        """Return the shape to declare for an input, or None if nothing tells its rank.

        Proved sizes come first. After an operator that the analysis has no rule for, the outer
        declaration is the best guess. It may be stale, so it is stored as only `EXPECTED`.
        """
        proved, declared = fact.shape, value.shape
        if proved is not None:
            dims = [self._dim(size) for size in proved]
        elif declared is not None:
            dims = [self._dim(sym.fresh()) for _ in declared]
        else:
            return None
        if declared is None or len(declared) != len(dims):
            return dims
        for axis, size in enumerate(declared):
            is_unproved = proved is None or sym.symbols(proved[axis]) & self._analysis.opaque
            if is_unproved and isinstance(size, int) and size >= 0:
                dims[axis] = f"{EXPECTED}{size}"
        return dims

    def _dim(self, size: sym.Int) -> int | str:
        """Return a constant size as it is, and a name for any other. Equal sizes share a name."""
        if isinstance(size, int):
            return size
        return self._dim_names.setdefault(size, f"d{len(self._dim_names)}")

    def _check_type(self, value: ir.Value, fact: Fact) -> None:
        """Record a refusal unless the value is a tensor of a type that fuses."""
        if fact.sequence or isinstance(value.type, ir.SequenceType | ir.OptionalType):
            detail = "{} is a sequence or an optional value"
            self._refusals.append(Refusal(Kind.SEQUENCE, detail, (Name(value.name),)))
        elif fact.dtype is None:
            detail = "the type of {} is not declared"
            self._refusals.append(Refusal(Kind.UNDECLARED_TYPE, detail, (Name(value.name),)))
        elif fact.dtype not in DTYPES:
            self._refusals.append(unsupported_type(fact.dtype, value.name))

    def _declare_like(self, value: ir.Value, copy: ir.Value) -> ir.Value:
        """Declare the type and the rank of `value` on its `copy`, and return the copy."""
        fact = self._analysis[value]
        if fact.sequence or (fact.dtype and fact.dtype not in DTYPES):
            self._check_type(value, fact)
        # A body's input keeps its declared rank, as that decides how ORT feeds a Loop's counter.
        rank_is_proved = value.producer() is not None and fact.rank is not None
        rank = fact.rank if value.shape is None or rank_is_proved else len(value.shape)
        copy.doc_string = value.name  # The copy is renamed, but messages need the user's name.
        copy.type = None if fact.dtype is None else ir.TensorType(fact.dtype)
        copy.shape = None if rank is None or fact.dtype is None else ir.Shape([None] * rank)
        return copy

    # Copying nodes

    def _copy_loop(self) -> ir.Node:
        """Return a copy of the loop itself."""
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(self._loop.inputs):
            if value is None:
                inputs.append(None)
            elif index == 0 and self._loop.op_type == "Loop":
                inputs.append(self._trip_count(value))
            else:
                inputs.append(self._inner_value(value))
        return self._clone(self._loop, inputs)

    def _copy_node(self, node: ir.Node, depth: int = 0) -> ir.Node:
        """Return a copy of a node that reads the inner counterparts of its inputs."""
        inputs = [None if x is None else self._inner_value(x, depth) for x in node.inputs]
        return self._clone(node, inputs)

    def _clone(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        """Return a copy of a node with these inputs, and note the counterparts of its outputs."""
        attributes = [
            ir.AttrGraph(name, self._copy_graph(attr.as_graph()))
            if attr.type == ir.AttributeType.GRAPH
            else attr
            for name, attr in node.attributes.items()
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            num_outputs=len(node.outputs),
            name=node.name,
        )
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            self._copies[old] = new
            if old.name == "" and not ops.is_loop(node):  # an optional output that is left out
                new.name = ""
        return copy

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        """Return a copy of a subgraph, with an Identity for each output.

        Declared sizes can be stale, so they are left behind. Constants are brought in when read.
        """
        inputs = [self._declare_like(value, ir.Value()) for value in graph.inputs]
        self._copies.update(zip(graph.inputs, inputs, strict=True))
        nodes = _NodeList()
        for node in graph:
            if not (ops.op(node) == "Constant" and ops.is_constant(node.outputs[0])):
                nodes.append(self._copy_node(node))
        outputs = [
            self._declare_like(value, nodes.add("Identity", self._inner_value(value)))
            for value in graph.outputs
        ]
        return ir.Graph(inputs, outputs, nodes=nodes, name="body")


def _number_values(graph: ir.Graph) -> None:
    """Name the values `v0`, `v1` and so on, which makes them unique across all subgraphs."""
    values = [*graph.inputs]
    for node in graph.all_nodes():
        values.extend(node.outputs)
        for subgraph in ops.subgraphs(node):
            values.extend(subgraph.inputs)
    for number, value in enumerate(values):
        if value.name != "":  # An empty name marks an optional output that is left out.
            value.name = f"v{number}"
