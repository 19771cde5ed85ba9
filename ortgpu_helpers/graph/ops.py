"""Reading nodes the same way in every opset."""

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
"""They give new results on each call."""

SELECTING = frozenset(
    "Compress NonMaxSuppression NonZero StringNormalizer StringSplit Tokenizer Unique".split()
)
"""The data decide a size of their result."""

GUARDED, EMPTY = "scan_not_empty", "scan_empty"
"""The names of the If branch that a repaired Scan runs in, and of the other."""

ITERATING = ("Loop", "Scan", "SequenceMap", "LinearAttention")

ORT_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")

RESHAPED = frozenset(t for t in ir.DataType if t.name == "STRING" or (t and t.bitwidth >= 8))
"""The types that ORT's Reshape takes."""

# Arguments that were attributes in early opsets and are inputs now, in input order from 1.
_LATER_INPUTS = {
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
_GRAPH_KINDS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)

Use: TypeAlias = tuple[ir.Node, int]
"""A node, and the index of one of its inputs."""


class Unknown(Exception):
    """Something that a rule needs is not known until the model runs."""


class DependsOnData(Unknown):
    """An argument of a node is computed from the elements of tensors."""


class NotConstant(Unknown):
    """An argument of a node is a formula in sizes, where a plain number is needed."""


def op(node: ir.Node | None) -> str:
    """The operator's name if it is one of ONNX's own, else an empty string."""
    return node.op_type if node is not None and node.domain == "" else ""


def is_loop(node: ir.Node) -> bool:
    """Whether this is a Loop or a Scan."""
    return op(node) in ("Loop", "Scan")


def iterates(node: ir.Node) -> bool:
    """Whether this is a loop, or becomes one."""
    return op(node) in ITERATING


def has_plain_body(node: ir.Node) -> bool:
    """Whether this is a Loop, or a Scan from opset 9 on, whose body and attributes fit it."""
    if not is_loop(node) or "body" not in node.attributes:
        return False
    inputs, outputs = len(body(node).inputs), len(body(node).outputs)
    if node.op_type == "Loop":
        return inputs == max(len(node.inputs), 2) and outputs >= inputs - 1 and all(node.inputs[2:])
    # Opset 8 has one more input than its body.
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


def element_type(value: ir.Value) -> ir.DataType | None:
    """The declared type of a tensor's elements, or of those of a sequence's pieces."""
    return value.dtype if isinstance(value.type, ir.TensorType | ir.SequenceType) else None


def initializer(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer's tensor, unless it is only the default of an input."""
    return value.const_value if value.is_initializer() and not value.is_graph_input() else None


def is_constant(value: ir.Value) -> bool:
    """Whether a value is a fixed initializer or comes from a dense Constant node."""
    node = value.producer()
    if node is None:
        return initializer(value) is not None
    return op(node) == "Constant" and "sparse_value" not in node.attributes


def fixed_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a value that `is_constant`."""
    node = value.producer()
    if node is None:
        return initializer(value)
    return constant_tensor(node) if op(node) == "Constant" else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value."""
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def position(node: ir.Node, name: str) -> int | None:
    """Which input holds the argument `name` (`axes`, `starts`, `pads`, `min`...), if one does."""
    index = _LATER_INPUTS[node.op_type].index(name) + 1
    return index if index < len(node.inputs) and node.inputs[index] is not None else None


def integers(node: ir.Node, name: str, inputs: Sequence[Fact | None]) -> Shape | None:
    """An argument given as an attribute or as an input; `None` if absent. Raises `Unknown`."""
    index = position(node, name)
    if index is None:
        given = attribute(node, name)
        return None if given is None else (given,) if isinstance(given, int) else tuple(given)
    fact = inputs[index]
    if fact is None or fact.values is None:
        raise DependsOnData(f"{node.op_type}'s {name} depends on the data")
    return fact.values


def constants(node: ir.Node, name: str, inputs: Sequence[Fact | None]) -> tuple[int, ...] | None:
    """`integers`, which must be plain numbers."""
    given = integers(node, name, inputs)
    numbers = tuple(x for x in given or () if isinstance(x, int))
    if given is not None and given != numbers:
        raise NotConstant(f"{node.op_type}'s {name} is not constant")
    return None if given is None else numbers


def axes(node: ir.Node, inputs: Sequence[Fact | None], rank: int) -> tuple[int, ...] | None:
    """The `axes` argument, counted from the front; `None` if absent."""
    given = constants(node, "axes", inputs)
    return None if given is None else tuple(axis(a, rank) for a in given)


def axis(given: int, rank: int) -> int:
    """An axis counted from the front. Raises `Unknown` if there is no such axis."""
    if not -rank <= given < rank:
        raise Unknown(f"axis {given} is out of range for rank {rank}")
    return given % rank


def reduced_axes(node: ir.Node, inputs: Sequence[Fact | None], rank: int) -> tuple[int, ...]:
    """The axes that a Reduce node, ArgMax or ArgMin folds."""
    if node.op_type not in REDUCTIONS:
        return (axis(attribute(node, "axis", 0), rank),)
    every = () if attribute(node, "noop_with_empty_axes", 0) else tuple(range(rank))
    return axes(node, inputs, rank) or every


def splits_singly(node: ir.Node, inputs: Sequence[Fact | None]) -> bool:
    """Whether a SplitToSequence makes a piece of each index. ORT then honours `keepdims`."""
    split = inputs[1] if len(node.inputs) > 1 else None
    return split is None or (split.shape == () and split.scalar == 1)


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result. `...` becomes `.2 .1`."""
    left, arrow, right = equation.replace(" ", "").partition("->")

    def spell(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(f".{k}" for k in range(hidden if dots else 0, 0, -1)), *after]

    terms = list(zip(left.split(","), ranks, strict=True))
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in terms]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    operands = [spell(term, count) for (term, _), count in zip(terms, hidden, strict=True)]
    return operands, spell(right, max(hidden))


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """A Constant node's value, whichever attribute holds it; `None` for a sparse one."""
    if "sparse_value" in node.attributes:
        return None
    tensor: ir.TensorProtocol | None = attribute(node, "value")  # onnx-ir's way is far slower.
    return ir.convenience.get_const_tensor(node.outputs[0]) if tensor is None else tensor


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs in a node's attributes."""
    graphs: list[ir.Graph] = []
    for found in node.attributes.data.values():
        if found.type in _GRAPH_KINDS and not found.is_ref():
            graphs += [found.value] if found.type == ir.AttributeType.GRAPH else found.value
    return graphs


def home(node: ir.Node) -> ir.Graph:
    """The graph that a node is in."""
    assert node.graph is not None
    return node.graph


def body(node: ir.Node) -> ir.Graph:
    """A Loop's or a Scan's body."""
    return node.attributes["body"].as_graph()


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    """An If's graphs: then, else."""
    return node.attributes["then_branch"].as_graph(), node.attributes["else_branch"].as_graph()


def nodes(graph: ir.Graph) -> list[ir.Node]:
    """A graph's nodes, each followed by those of its subgraphs at every depth."""
    found = []
    for node in graph:
        found.append(node)
        for inner in subgraphs(node):
            found += nodes(inner)
    return found


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """A node, then those of its subgraphs at every depth."""
    return [node, *(inner for graph in subgraphs(node) for inner in nodes(graph))]


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The inputs and node outputs of a graph and of its subgraphs."""
    yield from graph.inputs
    for node in graph:
        yield from node.outputs
        for inner in subgraphs(node):
            yield from values(inner)


def captures(node: ir.Node) -> list[ir.Value]:
    """The outer values that a node's subgraphs read, in order of first use."""
    inside = nodes_within(node)[1:]
    if not (graphs := [graph for owner in (node, *inside) for graph in subgraphs(owner)]):
        return []
    own = {value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
    own.update(value for inner in inside for value in inner.outputs)
    read = [value for inner in inside for value in inner.inputs]
    read += [value for graph in graphs for value in graph.outputs]
    return [value for value in dict.fromkeys(read) if value is not None and value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs and its captures."""
    return [value for value in node.inputs if value is not None] + captures(node)


def is_used(*outputs: ir.Value) -> bool:
    """Whether anything reads one of these values."""
    return any(value.uses() or value.is_graph_output() for value in outputs)


def is_made_of(value: ir.Value | None, name: str) -> ir.Node | None:
    """The node behind a value, through Identity nodes, if its operator is `name`."""
    node = None if value is None else source(value).producer()
    return node if op(node) == name else None


def source(value: ir.Value) -> ir.Value:
    """The value behind any chain of Identity nodes."""
    while (node := value.producer()) is not None and op(node) == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value


@dataclass(frozen=True)
class ScanLayout:
    """A Scan's attributes from opset 9 on, with their defaults. Axes may be negative."""

    states: int
    input_axes: tuple[int, ...]
    input_directions: tuple[int, ...]
    output_axes: tuple[int, ...]
    output_directions: tuple[int, ...]

    @classmethod
    def of(cls, node: ir.Node) -> ScanLayout:
        inputs = attribute(node, "num_scan_inputs")
        states = len(node.inputs) - inputs
        outputs = len(body(node).outputs) - states
        return cls(
            states,
            *(
                tuple(attribute(node, f"scan_{side}_{what}") or [0] * count)
                for side, count in (("input", inputs), ("output", outputs))
                for what in ("axes", "directions")
            ),
        )


@dataclass(frozen=True)
class Carried:
    """One state: before the loop, entering and leaving the body, and after the loop."""

    initial: ir.Value
    current: ir.Value
    result: ir.Value
    final: ir.Value


class Ports:
    """The inputs and outputs of a loop that `has_plain_body`, by role. It follows edits.

        Loop(count, go, *initials) -> *finals, *stacks
            body(counter, go, *currents) -> goes_on, *returned, *pieces
        Scan(*initials, *scanned) -> *finals, *stacks
            body(*currents, *slices) -> *returned, *pieces

    The node may lack its last outputs.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node, self.body = node, body(node)
        self.is_scan = node.op_type == "Scan"
        self.first_input = 0 if self.is_scan else 2
        self.first_result = 0 if self.is_scan else 1

    @property
    def state_count(self) -> int:
        others: int = attribute(self.node, "num_scan_inputs") if self.is_scan else 2
        return max(len(self.node.inputs) - others, 0)

    @property
    def controls(self) -> Sequence[ir.Value | None]:
        """The trip count and the first condition, each `None` if absent, as both are in a Scan."""
        return (*self.node.inputs[: self.first_input], None, None)[:2]

    @property
    def goes_on(self) -> ir.Value | None:
        return None if self.is_scan else self.body.outputs[0]

    @property
    def initials(self) -> list[ir.Value]:
        return [*filter(None, self.node.inputs[self.first_input :][: self.state_count])]

    @property
    def scanned(self) -> list[ir.Value]:
        return [*filter(None, self.node.inputs[self.first_input + self.state_count :])]

    @property
    def currents(self) -> list[ir.Value]:
        return list(self.body.inputs)[self.first_input :][: self.state_count]

    @property
    def slices(self) -> list[ir.Value]:
        return list(self.body.inputs)[self.first_input + self.state_count :]

    @property
    def results(self) -> list[ir.Value]:
        """The body's output for each of the node's."""
        return list(self.body.outputs)[self.first_result :]

    @property
    def returned(self) -> list[ir.Value]:
        return self.results[: self.state_count]

    @property
    def pieces(self) -> list[ir.Value]:
        return self.results[self.state_count :]

    @property
    def stacks(self) -> list[ir.Value]:
        return list(self.node.outputs[self.state_count :])

    def state(self, k: int) -> Carried:
        initial = self.node.inputs[self.first_input + k]
        assert initial is not None
        current, result = (
            self.body.inputs[self.first_input + k],
            self.body.outputs[self.first_result + k],
        )
        return Carried(initial, current, result, self.node.outputs[k])

    @property
    def states(self) -> list[Carried]:
        return [self.state(k) for k in range(self.state_count)]


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give a new value of the same graph the old one's uses, name and declaration."""
    new.name, new.type, new.shape = old.name, old.type or new.type, old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    swap_output(old, new)
    old.replace_all_uses_with(new)


def swap_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is among its graph's outputs."""
    while old.is_graph_output() and old.graph is not None:
        old.graph.outputs[old.graph.outputs.index(old)] = new


def discard(*dead: ir.Node) -> None:
    """Take nodes out of one graph, so that nothing counts as read by them or their subgraphs."""
    for inner in (inner for node in dead for inner in nodes_within(node)):
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)
    if dead and dead[0].graph is not None:
        dead[0].graph.remove(dead)


def adopt(graph: ir.Graph, weight: ir.Value) -> None:
    """Make a value an initializer of this graph, under a name that is free there."""
    while weight.name in graph.initializers:
        weight.name = f"{weight.name}_"
    graph.register_initializer(weight)
