"""Takes a list, a growing tensor or a buffer, and gives the chain of additions that built it.

A *chain* is a list of links, oldest first. A link is one added `Piece`, a `LoopLink` with the chain
of one iteration, or an `IfLink` with the chain of each branch. For example:

    s = append(s, a)                   [Piece(a),
    for i in range(n):                  LoopLink([
        if wanted: s = append(s, b)         IfLink([[Piece(b)], []])])]

The rules `list`, `concat` and `scatter` differ in what one addition looks like, so each gives the
`Tracer` a function that recognises one. `stacking` turns a `LoopLink` into a scan output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from .. import ops


@dataclass(frozen=True)
class Piece:
    """One addition, in which `node` adds the tensor `value`."""

    node: ir.Node
    value: ir.Value
    position: Any
    """Where the piece goes. Each rule has its own hashable type for this."""


@dataclass(frozen=True, eq=False)
class LoopLink:
    """A loop, and the chain that each of its iterations adds to one state."""

    node: ir.Node
    current: ir.Value
    """The state as it enters the body."""
    body_chain: list[Link]
    """What one iteration adds. It is empty if the state only passes through."""


@dataclass(frozen=True, eq=False)
class IfLink:
    """An If, and the chains that its then and else branches add."""

    node: ir.Node
    branches: list[list[Link]]


Link: TypeAlias = Piece | LoopLink | IfLink


@dataclass(frozen=True)
class Addition:
    """The nodes that a rule recognises as one step of a chain."""

    nodes: Sequence[ir.Node]
    """The nodes from last to first. Each reads the next one's output."""
    input_index: int
    """The input of each node through which the container passes."""
    pieces: list[Piece]


@dataclass
class Tracer:
    """Walks chains backwards, and remembers the container's values along the way."""

    recognise: Callable[[ir.Node], Addition | None]
    """Returns the addition that ends at a node, or None if the node adds nothing."""
    values: dict[ir.Value, None] = field(default_factory=dict)
    """Every version of the container that was met, as an ordered set."""
    after_addition: set[ir.Value] = field(default_factory=set)
    """The versions that already hold the newest piece."""
    intermediates: set[ir.Value] = field(default_factory=set)
    """The values within an addition of several nodes, whose axes may be in another order."""
    _chain_uses: set[ops.Use] = field(default_factory=set)
    _chain_outputs: set[ir.Value] = field(default_factory=set)

    def trace_state(self, loop_node: ir.Node, state: ops.Carried) -> LoopLink | None:
        """Return what each iteration adds to a state, or None if the body does more than add."""
        origin, links = self._trace_output(state.result)
        return LoopLink(loop_node, state.current, links) if origin is state.current else None

    def trace(self, value: ir.Value, within: ir.Graph | None = None) -> tuple[ir.Value, list[Link]]:
        """Return the value at which the chain to `value` starts, and the chain.

        If `within` is given, the walk stops at the first value that no node of that graph makes.
        """
        newest_first: list[Link] = []
        while True:
            self.values[value] = None
            node = value.producer()
            if node is None or (within is not None and node.graph is not within):
                break
            step = self._step_back(node, value.index() or 0)
            if step is None:
                break
            value, links = step
            newest_first += reversed(links)
        return value, newest_first[::-1]

    def readers(self) -> list[ops.Use]:
        """Return the uses of the traced values that are no part of a chain.

        Raises `ops.Unknown` if a graph also outputs one of the values for some other purpose.
        """
        for value in self.values:
            times_output = 0 if value.graph is None else value.graph.outputs.count(value)
            times_expected = 1 if value in self._chain_outputs else 0
            if times_output > times_expected:
                raise ops.Unknown("it is also an output as a whole")
        uses = (use for value in self.values for use in value.uses())
        return [use for use in uses if use not in self._chain_uses]

    def _trace_output(self, output: ir.Value) -> tuple[ir.Value, list[Link]]:
        """Trace an output of a body or a branch, back to where its chain enters that graph."""
        self._chain_outputs.add(output)
        return self.trace(output, output.graph)

    def _step_back(self, node: ir.Node, k: int) -> tuple[ir.Value, Sequence[Link]] | None:
        """Return the container before a node's output `k`, and the links that the node adds.

        Returns None if that output is not an earlier container with something added.
        """
        if ops.op(node) == "If":
            return self._step_over_if(node, k)
        if ops.op(node) == "Loop" and ops.has_plain_body(node) and k < ops.Ports(node).state_count:
            return self._step_over_loop(node, k)
        addition = Addition([node], 0, []) if ops.op(node) == "Identity" else self.recognise(node)
        if addition is None:
            return None
        previous = addition.nodes[-1].inputs[addition.input_index]
        if previous is None:
            return None
        if addition.pieces and not self.after_addition:
            self.after_addition.update(self.values)
        self.intermediates.update(inner.outputs[0] for inner in addition.nodes[1:])
        self.values.update((inner.outputs[0], None) for inner in addition.nodes)
        self._chain_uses.update((inner, addition.input_index) for inner in addition.nodes)
        return previous, addition.pieces

    def _step_over_if(self, node: ir.Node, k: int) -> tuple[ir.Value, Sequence[Link]] | None:
        """Step back over an If, both of whose branches must start from the same container."""
        then_branch, else_branch = ops.branches(node)
        then_origin, then_links = self._trace_output(then_branch.outputs[k])
        else_origin, else_links = self._trace_output(else_branch.outputs[k])
        if then_origin is not else_origin:
            return None
        if not then_links and not else_links:
            return then_origin, []
        return then_origin, [IfLink(node, [then_links, else_links])]

    def _step_over_loop(self, node: ir.Node, k: int) -> tuple[ir.Value, Sequence[Link]] | None:
        """Step back over a Loop that carries the container as its state `k`."""
        ports = ops.Ports(node)
        state = ports.state(k)
        loop_link = self.trace_state(node, state)
        self._chain_uses.add((node, ports.first_input + k))
        if loop_link is None:
            return None
        return state.initial, [loop_link] if loop_link.body_chain else []


def pieces(links: Sequence[Link]) -> Iterator[Piece]:
    """Yield every piece of a chain, including those within its loops and branches."""
    for link in links:
        if isinstance(link, Piece):
            yield link
        elif isinstance(link, LoopLink):
            yield from pieces(link.body_chain)
        else:
            for branch in link.branches:
                yield from pieces(branch)


def adds_at_most_one(links: Sequence[Link]) -> bool:
    """Return whether a chain adds one piece or none, whichever branches are taken."""
    match links:
        case [] | [Piece()]:
            return True
        case [IfLink(branches=branches)]:
            return all(map(adds_at_most_one, branches))
    return False


def is_one_piece(links: Sequence[Link]) -> bool:
    """Return whether a chain is one piece, with no If or loop round it."""
    return len(links) == 1 and isinstance(links[0], Piece)
