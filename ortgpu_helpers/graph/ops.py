"""Reads ONNX nodes and graphs the same way in every opset.

The functions here take `onnx_ir` nodes, values and graphs. They give an operator's arguments,
whether those are attributes or inputs, and they walk subgraphs. `Ports` names the inputs and
outputs of a Loop or a Scan. The last few functions are the smallest edits, on which `edit` builds.

Three terms recur throughout the package:

- A *state* is a loop-carried value.
- A *piece* is what one iteration adds to a scan output, or one tensor of a sequence.
- A *capture* is a value that a subgraph reads from a graph that encloses it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from ..symbolic import Shape
from .facts import Fact

REDUCTIONS = frozenset(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)

RANDOM = frozenset(
    """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)
"""The operators that can give a different result on each call."""

DATA_DEPENDENT_SIZE = frozenset(
    "Compress NonMaxSuppression NonZero StringNormalizer StringSplit Tokenizer Unique".split()
)
"""The operators whose result has a size that depends on the data."""

# A repair puts a Scan inside an If, to handle empty inputs apart. These graph names mark the two
# branches, so that the If is still recognised once the model has been saved and loaded.
GUARDED = "scan_not_empty"
EMPTY = "scan_empty"

ITERATING = ("Loop", "Scan", "SequenceMap", "LinearAttention")
"""The operators that are loops, or that ONNX defines by a loop."""

ORT_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
"""The operator domains that are built into ONNX Runtime (ORT)."""

RESHAPE_TYPES = frozenset(t for t in ir.DataType if t.name == "STRING" or (t and t.bitwidth >= 8))
"""The element types that ORT's Reshape accepts."""

# These arguments are attributes in early opsets and inputs in later ones. They are listed in the
# order of the inputs, starting from input 1.
_ARGUMENT_INPUTS = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value", "axes"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    **dict.fromkeys(REDUCTIONS, ("axes",)),
}
_GRAPH_ATTRIBUTE_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)

# A Loop's first two inputs are its trip count and its condition. Its body's first two are the
# iteration number and the condition.
_LOOP_CONTROLS = 2

Use: TypeAlias = tuple[ir.Node, int]
"""A node, and the index of one of its inputs."""


class Unknown(Exception):
    """Something that a rule needs is not known until the model runs."""


class DependsOnData(Unknown):
    """An argument of a node is computed from the elements of tensors."""


class NotConstant(Unknown):
    """An argument of a node is a formula in sizes, where a plain number is needed."""


# Kinds of node


def op(node: ir.Node | None) -> str:
    """Return the operator's name if it is in ONNX's default domain, or else an empty string."""
    return node.op_type if node is not None and node.domain == "" else ""


def is_loop(node: ir.Node) -> bool:
    """Return whether the node is a Loop or a Scan."""
    return op(node) in ("Loop", "Scan")


def iterates(node: ir.Node) -> bool:
    """Return whether the node is a loop, or expands into one."""
    return op(node) in ITERATING


def has_plain_body(node: ir.Node) -> bool:
    """Return whether the node is a well-formed Loop or Scan, which `Ports` can decode.

    Its inputs and attributes must match its body. A Scan of opset 8 never does, because it has one
    more input than its body.
    """
    if not is_loop(node) or "body" not in node.attributes:
        return False
    return _is_plain_loop(node) if node.op_type == "Loop" else _is_plain_scan(node)


def _is_plain_loop(node: ir.Node) -> bool:
    inputs, outputs = len(body(node).inputs), len(body(node).outputs)
    return (
        inputs == max(len(node.inputs), _LOOP_CONTROLS)
        and outputs >= inputs - 1  # The body returns all but the iteration number.
        and all(node.inputs[_LOOP_CONTROLS:])
    )


def _is_plain_scan(node: ir.Node) -> bool:
    inputs, outputs = len(body(node).inputs), len(body(node).outputs)
    if inputs != len(node.inputs) or not 1 <= attribute(node, "num_scan_inputs", 0) <= inputs:
        return False
    layout = ScanLayout.of(node)
    return (
        all(node.inputs)
        and outputs >= layout.states
        and len(layout.input_axes) == len(layout.input_directions) == inputs - layout.states
        and len(layout.output_axes) == len(layout.output_directions) == outputs - layout.states
        and {*layout.input_directions, *layout.output_directions} <= {0, 1}
    )


# Values and constants


def element_type(value: ir.Value) -> ir.DataType | None:
    """Return the declared element type of a tensor or of a sequence of tensors, if there is one."""
    return value.dtype if isinstance(value.type, ir.TensorType | ir.SequenceType) else None


def initializer(value: ir.Value) -> ir.TensorProtocol | None:
    """Return an initializer's tensor, or None if the value is no initializer or may be fed."""
    return value.const_value if value.is_initializer() and not value.is_graph_input() else None


def is_constant(value: ir.Value) -> bool:
    """Return whether a value is an initializer that cannot be fed, or a dense Constant's output."""
    node = value.producer()
    if node is None:
        return initializer(value) is not None
    return op(node) == "Constant" and "sparse_value" not in node.attributes


def fixed_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of a value that `is_constant`, or None for any other value."""
    node = value.producer()
    if node is None:
        return initializer(value)
    return constant_tensor(node) if op(node) == "Constant" else None


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """Return a Constant node's tensor, whichever attribute holds it, or None if it is sparse."""
    if "sparse_value" in node.attributes:
        return None
    tensor: ir.TensorProtocol | None = attribute(node, "value")
    if tensor is not None:  # This is the usual case, for which onnx-ir's function is far slower.
        return tensor
    return ir.convenience.get_const_tensor(node.outputs[0])


def is_used(*outputs: ir.Value) -> bool:
    """Return whether a node reads one of these values, or a graph returns one."""
    return any(value.uses() or value.is_graph_output() for value in outputs)


def producer_of_type(value: ir.Value | None, name: str) -> ir.Node | None:
    """Return the node that computes a value, past any Identity, or None unless it is a `name`."""
    node = None if value is None else source(value).producer()
    return node if op(node) == name else None


def source(value: ir.Value) -> ir.Value:
    """Return the value at the start of a chain of Identity nodes, which may be `value` itself."""
    node = value.producer()
    while node is not None and op(node) == "Identity" and node.inputs[0]:
        value = node.inputs[0]
        node = value.producer()
    return value


# Arguments. Here `inputs` holds the fact of each input of the node, or None for an absent one.


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return an attribute's value, or `default` if the node lacks the attribute."""
    attr = node.attributes.data.get(name)
    return default if attr is None else attr.value


def position(node: ir.Node, name: str) -> int | None:
    """Return the index of the input that gives an argument such as "axes", or None if none does."""
    index = _ARGUMENT_INPUTS[node.op_type].index(name) + 1
    return index if index < len(node.inputs) and node.inputs[index] is not None else None


def integers(node: ir.Node, name: str, inputs: Sequence[Fact | None]) -> Shape | None:
    """Return an argument's integers, from an attribute or an input, or None if it is absent.

    Raise `DependsOnData` if they depend on the data.
    """
    index = position(node, name)
    if index is None:
        value = attribute(node, name)
        if value is None:
            return None
        return (value,) if isinstance(value, int) else tuple(value)
    fact = inputs[index]
    if fact is None or fact.values is None:
        raise DependsOnData(f"{node.op_type}'s {name} depends on the data")
    return fact.values


def constants(node: ir.Node, name: str, inputs: Sequence[Fact | None]) -> tuple[int, ...] | None:
    """Return an argument as `integers` does, but raise `NotConstant` if it has any symbol."""
    values = integers(node, name, inputs)
    if values is None:
        return None
    numbers = tuple(x for x in values if isinstance(x, int))
    if numbers != values:
        raise NotConstant(f"{node.op_type}'s {name} is not constant")
    return numbers


def axes(node: ir.Node, inputs: Sequence[Fact | None], rank: int) -> tuple[int, ...] | None:
    """Return the `axes` argument, counted from the front, or None if it is absent."""
    numbers = constants(node, "axes", inputs)
    return None if numbers is None else tuple(axis(number, rank) for number in numbers)


def axis(number: int, rank: int) -> int:
    """Count a possibly negative axis from the front. Raise `Unknown` if it is out of range."""
    if not -rank <= number < rank:
        raise Unknown(f"axis {number} is out of range for rank {rank}")
    return number % rank


def reduced_axes(node: ir.Node, inputs: Sequence[Fact | None], rank: int) -> tuple[int, ...]:
    """Return the axes that a Reduce node, an ArgMax or an ArgMin reduces."""
    if node.op_type not in REDUCTIONS:
        return (axis(attribute(node, "axis", 0), rank),)
    default = () if attribute(node, "noop_with_empty_axes", 0) else tuple(range(rank))
    return axes(node, inputs, rank) or default


def splits_into_unit_pieces(node: ir.Node, inputs: Sequence[Fact | None]) -> bool:
    """Return whether a SplitToSequence cuts pieces of length 1. ORT then honours `keepdims`."""
    split = inputs[1] if len(node.inputs) > 1 else None
    return split is None or (split.shape == () and split.scalar == 1)


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return a label for each axis of each operand of an Einsum, and for each axis of its result.

    The axes that an ellipsis stands for are numbered from the right, as they broadcast. With ranks
    3 and 1, "...a,a" gives `[[".2", ".1", "a"], ["a"]]` and `[".2", ".1"]`.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:  # The result then has the letters that occur once, in alphabetical order.
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    operands, ellipsis_ranks = [], []
    for term, rank in zip(left.split(","), ranks, strict=True):
        ellipsis_rank = rank - (len(term) - len("...")) if "..." in term else 0
        operands.append(_term_labels(term, ellipsis_rank))
        ellipsis_ranks.append(ellipsis_rank)
    return operands, _term_labels(right, max(ellipsis_ranks))


def _term_labels(term: str, ellipsis_rank: int) -> list[str]:
    """Return the labels of one term of an Einsum's equation."""
    before, ellipsis, after = term.partition("...")
    numbered = [f".{k}" for k in range(ellipsis_rank, 0, -1)] if ellipsis else []
    return [*before, *numbered, *after]


# Subgraphs


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs in a node's attributes."""
    graphs: list[ir.Graph] = []
    for attr in node.attributes.data.values():
        if attr.type in _GRAPH_ATTRIBUTE_TYPES and not attr.is_ref():
            graphs += [attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value
    return graphs


def home(node: ir.Node) -> ir.Graph:
    """Return the graph that contains a node. The node must be in one."""
    assert node.graph is not None
    return node.graph


def body(node: ir.Node) -> ir.Graph:
    """Return the body of a Loop or a Scan."""
    return node.attributes["body"].as_graph()


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    """Return an If's then-branch and its else-branch."""
    return node.attributes["then_branch"].as_graph(), node.attributes["else_branch"].as_graph()


def nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return a graph's nodes, each followed by those of its subgraphs at every depth."""
    in_order = []
    for node in graph:
        in_order.append(node)
        for subgraph in subgraphs(node):
            in_order += nodes(subgraph)
    return in_order


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Return the node itself, followed by the nodes of its subgraphs at every depth."""
    return [node, *(inner for graph in subgraphs(node) for inner in nodes(graph))]


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the inputs and the node outputs of a graph and of its subgraphs."""
    yield from graph.inputs
    for node in graph:
        yield from node.outputs
        for subgraph in subgraphs(node):
            yield from values(subgraph)


def captures(node: ir.Node) -> list[ir.Value]:
    """Return the outer values that a node's subgraphs read, in order of first use."""
    inner_nodes = nodes_within(node)[1:]
    graphs = [graph for owner in (node, *inner_nodes) for graph in subgraphs(owner)]
    if not graphs:
        return []
    local = {value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
    local.update(value for inner in inner_nodes for value in inner.outputs)
    read = [value for inner in inner_nodes for value in inner.inputs]
    read += [value for graph in graphs for value in graph.outputs]
    return [value for value in dict.fromkeys(read) if value is not None and value not in local]


def reads(node: ir.Node) -> list[ir.Value]:
    """Return every value that a node depends on: its inputs, then its captures."""
    return [value for value in node.inputs if value is not None] + captures(node)


# The inputs and outputs of loops


@dataclass(frozen=True)
class ScanLayout:
    """A Scan's attributes from opset 9 on, with their defaults filled in.

    An axis may be negative. A direction is 0 for forwards and 1 for backwards.
    """

    states: int
    """How many states the Scan carries."""
    input_axes: tuple[int, ...]
    input_directions: tuple[int, ...]
    output_axes: tuple[int, ...]
    output_directions: tuple[int, ...]

    @classmethod
    def of(cls, node: ir.Node) -> ScanLayout:
        """Read the layout of a Scan node."""
        scan_inputs = attribute(node, "num_scan_inputs")
        states = len(node.inputs) - scan_inputs
        scan_outputs = len(body(node).outputs) - states

        def read(name: str, count: int) -> tuple[int, ...]:
            return tuple(attribute(node, name) or [0] * count)

        return cls(
            states=states,
            input_axes=read("scan_input_axes", scan_inputs),
            input_directions=read("scan_input_directions", scan_inputs),
            output_axes=read("scan_output_axes", scan_outputs),
            output_directions=read("scan_output_directions", scan_outputs),
        )


@dataclass(frozen=True)
class Carried:
    """The four values that stand for one state of a loop."""

    initial: ir.Value
    """The node's input."""
    current: ir.Value
    """The body's input."""
    result: ir.Value
    """The body's output."""
    final: ir.Value
    """The node's output."""


class Ports:
    """The inputs and outputs of a loop that `has_plain_body`, by their roles.

        Loop(*controls, *initials) -> *finals, *stacks
            body(counter, condition, *currents) -> goes_on, *returned, *pieces
        Scan(*initials, *scanned) -> *finals, *stacks
            body(*currents, *slices) -> *returned, *pieces

    Each property reads the node afresh, so an instance stays valid when the loop is edited. ONNX
    lets a node omit its last outputs, so there may be fewer `stacks` than `pieces`.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.body = body(node)
        self.is_scan = node.op_type == "Scan"
        self.first_input = 0 if self.is_scan else _LOOP_CONTROLS
        """The index of the first state among the node's inputs, and among the body's."""
        self.first_result = 0 if self.is_scan else 1
        """The index of the first state among the body's outputs."""

    @property
    def state_count(self) -> int:
        others: int = attribute(self.node, "num_scan_inputs") if self.is_scan else _LOOP_CONTROLS
        return max(len(self.node.inputs) - others, 0)

    @property
    def controls(self) -> Sequence[ir.Value | None]:
        """The trip count and the first condition. Each is None if absent, as both are in a Scan."""
        padded = (*self.node.inputs[: self.first_input], None, None)
        return padded[:_LOOP_CONTROLS]

    @property
    def goes_on(self) -> ir.Value | None:
        """The condition that a Loop's body returns, or None for a Scan."""
        return None if self.is_scan else self.body.outputs[0]

    @property
    def initials(self) -> list[ir.Value]:
        """The node's inputs that give each state its first value."""
        return [*filter(None, self.node.inputs[self.first_input :][: self.state_count])]

    @property
    def scanned(self) -> list[ir.Value]:
        """The node's inputs that a Scan slices."""
        return [*filter(None, self.node.inputs[self.first_input + self.state_count :])]

    @property
    def currents(self) -> list[ir.Value]:
        """The body's inputs that hold the states."""
        return list(self.body.inputs)[self.first_input :][: self.state_count]

    @property
    def slices(self) -> list[ir.Value]:
        """The body's inputs that hold this iteration's slice of each of `scanned`."""
        return list(self.body.inputs)[self.first_input + self.state_count :]

    @property
    def results(self) -> list[ir.Value]:
        """The body's output for each output of the node: `returned`, then `pieces`."""
        return list(self.body.outputs)[self.first_result :]

    @property
    def returned(self) -> list[ir.Value]:
        """The body's outputs that give each state its next value."""
        return self.results[: self.state_count]

    @property
    def pieces(self) -> list[ir.Value]:
        """The body's outputs that are stacked into scan outputs."""
        return self.results[self.state_count :]

    @property
    def stacks(self) -> list[ir.Value]:
        """The node's scan outputs."""
        return list(self.node.outputs[self.state_count :])

    def state(self, k: int) -> Carried:
        """Return the values of state `k`. The node must have an output for it."""
        initial = self.node.inputs[self.first_input + k]
        assert initial is not None
        return Carried(
            initial=initial,
            current=self.body.inputs[self.first_input + k],
            result=self.body.outputs[self.first_result + k],
            final=self.node.outputs[k],
        )

    @property
    def states(self) -> list[Carried]:
        return [self.state(k) for k in range(self.state_count)]


# The smallest edits


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, the name and the declaration of `old`, which is in the same graph."""
    new.name = old.name
    new.type = old.type or new.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    swap_output(old, new)
    old.replace_all_uses_with(new)


def swap_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is among its graph's outputs."""
    while old.is_graph_output() and old.graph is not None:
        old.graph.outputs[old.graph.outputs.index(old)] = new


def discard(*dead: ir.Node) -> None:
    """Remove nodes, all of one graph, and drop every use that they or their subgraphs make."""
    for node in dead:
        for inner in nodes_within(node):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
    if dead and dead[0].graph is not None:
        dead[0].graph.remove(dead)


def adopt(graph: ir.Graph, weight: ir.Value) -> None:
    """Make a value an initializer of this graph, under a name that is free there."""
    while weight.name in graph.initializers:
        weight.name = f"{weight.name}_"
    graph.register_initializer(weight)
