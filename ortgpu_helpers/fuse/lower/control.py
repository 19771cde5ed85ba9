"""Graphs, and the three control-flow operators."""

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...symbolic import Shape
from ..ir import expr
from ..ir.expr import INT64, TRUE, Buffer, Expr, Index, cast, index
from ..ir.program import ENDLESS, Assign, Axis, If, Loop, NotFusable, space
from ..ir.shapes import upper, varies
from ..refusal import Kind, Name, Refusal, RefusalGroup, invalid
from . import functions
from .blockers import Blocked, malformed, placeholders, refusals_in, unknown_operator
from .builder import (
    LazyTensor,
    ProgramBuilder,
    Room,
    facts_of,
    put,
    without_ones,
)
from .call import lower_operator, operator_of
from .growth import Growth, Tallies, changes
from .operators import OPERATORS

_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)

Scope = MutableMapping[ir.Value, LazyTensor]


class LengthError(ValueError):
    """A Scan's inputs are not equally long."""


def write(
    builder: ProgramBuilder, to: Buffer, x: LazyTensor, place: Callable[[Index], Index]
) -> None:
    axes, at = space(x.shape)
    if x.size != 0:
        builder.block.append(Assign(axes, to, place(at), x.at(at)))


def lower_nodes(builder: ProgramBuilder, nodes: Iterable[ir.Node], scope: Scope) -> None:
    """A node that does not fuse is noted among the blockers, and the rest go on without it."""
    for node in nodes:
        if any(value is not None and value not in scope for value in node.inputs):
            continue
        inputs = [None if value is None else scope[value] for value in node.inputs]
        try:
            if control := _CONTROL.get(ops.op(node)):
                results = control(builder, node, scope)
            elif operator_of(node) in OPERATORS:
                results = lower_operator(builder, node, inputs, OPERATORS)
            else:
                results = _function(builder, node, inputs)
        except (NotFusable, ops.Unknown, LengthError) as error:  # An inner Scan may never run.
            builder.blockers += (why.at(builder.caller or node) for why in refusals_in(error))
            results = placeholders(builder, node, inputs)
        except _MALFORMED as error:
            # ORT has not checked the body, and will say so if the fault is really the model's.
            builder.blockers.append(malformed(builder.caller or node, error))
            continue
        scope.update(zip(node.outputs, results, strict=False))


def _function(
    builder: ProgramBuilder, node: ir.Node, inputs: Sequence[LazyTensor | None]
) -> list[LazyTensor]:
    if not functions.is_function(node, builder.opset):
        if builder.caller:
            raise Refusal(
                Kind.UNKNOWN_OPERATOR,
                f"it is defined by {node.op_type}, which is not among the operators that fuse",
            )
        builder.blockers.append(unknown_operator(node))
        raise Blocked
    data, opset = functions.proto_of(node, facts_of(inputs), builder.opset)
    graph = functions.parse(data)
    with builder.defining(node, opset):
        return _graph(builder, graph, dict(zip(graph.inputs, filter(None, inputs), strict=True)))


def _graph(builder: ProgramBuilder, graph: ir.Graph, scope: Scope) -> list[LazyTensor]:
    lower_nodes(builder, graph, scope)
    if not all(value in scope for value in graph.outputs):
        raise Blocked
    return [scope[value] for value in graph.outputs]


def _if(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    (condition,) = (scope[value] for value in node.inputs if value is not None)
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    known = condition.fact.scalar
    if known is not None and builder.sizes.fixed(known):
        return _graph(builder, branches[not builder.sizes.decide(known)], ChainMap({}, scope))
    merged: list[tuple[Buffer, Shape]] = []
    blocks = []
    for branch in branches:
        with builder.nested() as block:
            results = _graph(builder, branch, ChainMap({}, scope))
            merged = merged or [(builder.local(x.dtype, x.shape), x.shape) for x in results]
            for (buffer, shape), x in zip(merged, results, strict=True):
                if x.dtype != buffer.dtype:
                    raise invalid("its branches give different types")
                builder.sizes.same_shape(
                    shape,
                    x.shape,
                    Refusal(Kind.BRANCH_SHAPES, "its branches give different shapes"),
                )
                builder.fill(buffer, x, shape)
        blocks.append(tuple(block))
    builder.block.append(If(condition.item, *blocks))
    return [LazyTensor.of(*pair) for pair in merged]


def _inner_loop(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    def output(_: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        count = lowering.count.symbolic
        if lowering.stops or count is None or not builder.sizes.bounded(count):
            detail = "the length of an inner loop's scan output must follow from the sizes"
            raise Refusal(Kind.INNER_SCAN_OUTPUT, detail)
        return builder.local(dtype, shape)

    lowering = Recurrence(builder, node, scope, output)
    return lowering.run(Axis.named(builder.name("t"), lowering.steps()))


_CONTROL = {"If": _if, "Loop": _inner_loop, "Scan": _inner_loop}


def _capacity(size: sym.Int) -> sym.Int:
    try:
        return upper(size)
    except NotFusable:
        raise Refusal(Kind.DATA_DEPENDENT, "no bound is known for a size of {}", (size,)) from None


@dataclass(frozen=True)
class _ScanPort:
    """How a Scan reads an input, or any loop writes a scan output."""

    axis: int = 0
    backwards: int = 0

    def place(self, counter: Axis, at: Index) -> Index:
        step = index(counter.extent - 1) - counter.index if self.backwards else counter.index
        return put(at, self.axis, step, drop=0)


class Recurrence:
    """One Loop or Scan. A Scan is a counted loop with indexed loads."""

    loop: Loop

    def __init__(
        self,
        builder: ProgramBuilder,
        node: ir.Node,
        outer: Scope,
        output: Callable[[ir.Value, ir.DataType, Shape], Buffer],
        growth: Growth | None = None,
    ) -> None:
        """Only the outermost has a `growth`, which lets its states change their shapes."""
        self.growth = growth
        self.builder, self.node, self.output = builder, node, output
        self.body, self.scope = ops.body(node), ChainMap({}, outer)
        self.buffers: dict[ir.Value, Buffer] = {}
        self.count, self.go, self.stops = index(ENDLESS), TRUE, False
        self.scanned: list[tuple[LazyTensor, _ScanPort]] = []
        # A value of a type that does not fuse is left out, with all that follows from it.
        missing = LazyTensor.filled((), expr.FALSE)
        given = [None if value is None else outer.get(value, missing) for value in node.inputs]
        self._missing = [
            formal for formal, x in zip(self.body.inputs, given, strict=False) if x is missing
        ]
        self.is_scan = node.op_type == "Scan"
        if self.is_scan:
            layout = ops.ScanLayout.of(node)
            self.initial = [x for x in given[: layout.states] if x]
            self.strips = list(map(_ScanPort, layout.output_axes, layout.output_directions))
            if any(x is missing for x in given[layout.states :]):
                raise Blocked
            self._read_scan_inputs([x for x in given[layout.states :] if x], layout)
        else:
            count, go = (*given, None, None)[:2]
            self.initial = [x for x in given[2:] if x]
            self.strips = [_ScanPort()] * (len(self.body.outputs) - 1 - len(self.initial))
            self.count, self.go = count.item if count else self.count, go.item if go else TRUE
        self.states = list(self.body.inputs[0 if self.is_scan else 2 :])[: len(self.initial)]
        self.returned = list(self.body.outputs[0 if self.is_scan else 1 :])

    def _read_scan_inputs(self, inputs: list[LazyTensor], layout: ops.ScanLayout) -> None:
        for x, axis, way in zip(inputs, layout.input_axes, layout.input_directions, strict=True):
            self.scanned.append((x, _ScanPort(ops.axis(axis, x.rank), way)))
        sizes = self.builder.sizes
        first, *others = (x.shape[strip.axis] for x, strip in self.scanned)
        for other in others:
            why = "the scan inputs' sequence lengths differ"
            if sizes.actual and sizes.now(first) != sizes.now(other):
                values = f"{sizes.now(first)} and {sizes.now(other)}"
                raise LengthError(f"{why}: {values}")
            sizes.same(first, other, why)
        self.count = index(first)

    def steps(self) -> sym.Int:
        """The most steps that it can take."""
        return ENDLESS if self.count.symbolic is None else sym.maximum(self.count.symbolic, 0)

    def run(self, counter: Axis) -> list[LazyTensor]:
        """The final states, then the scan outputs."""
        builder = self.builder
        carried = list(zip(self.states, self.initial, self.returned, strict=False))
        tallies = self.growth.tallies(carried, self.scope) if self.growth else {}
        if self.growth:
            self.initial, tallies = self.growth.bind(counter, self.initial, tallies)
        finals = self._bind_states(counter)
        self._bind_steps(counter)
        for k, now in tallies.items():
            self.scope[self.states[k]] = LazyTensor.filled(self.initial[k].shape, index(now))
        for value in self._missing:
            self.scope.pop(value, None)
        go = builder.local(expr.BOOL, (), "go")
        with builder.nested(counter) as block:
            _graph(builder, self.body, self.scope)
            more = TRUE if self.is_scan else self.scope[self.body.outputs[0]].item
            self.stops = more != TRUE or self.go != TRUE
            self._compare_shapes(tallies)
            stacks = self._stack(counter)
            if self.stops:
                builder.fill(go, LazyTensor.filled((), more))
            self._advance(finals)
        if self.stops:
            builder.fill(go, LazyTensor.filled((), self.go))
        growing, condition = (
            self.growth.sizes if self.growth else (),
            go[()] if self.stops else TRUE,
        )
        self.loop = Loop(counter, self.count, condition, tuple(block), growing=growing)
        builder.block.append(self.loop)
        return [*finals, *stacks]

    def _bind_steps(self, counter: Axis) -> None:
        if not self.is_scan:
            for value, now in zip(self.body.inputs, (counter.index, TRUE), strict=False):
                self.scope[value] = LazyTensor.filled((1,) * min(len(value.shape or ()), 1), now)
        pieces = self.body.inputs[len(self.initial) :]
        for value, (x, strip) in zip(pieces, self.scanned, strict=False):
            self.scope[value] = x.view(put(x.shape, strip.axis), partial(strip.place, counter))

    def _bind_states(self, counter: Axis) -> list[LazyTensor]:
        """State that passes through is no state, and a counter is read in closed form."""
        carried = list(zip(self.states, self.initial, self.returned, strict=False))
        self.scope.update((state, x) for state, x, out in carried if ops.source(out) is state)
        strides = {state: self._stride(state, x, out) for state, x, out in carried}
        finals = []
        for state, x, _ in carried:
            if state in self.scope:
                finals.append(x)
                continue
            largest = tuple(map(_capacity, x.shape)) if self.growth else x.shape
            self.buffers[state] = buffer = self.builder.local(x.dtype, largest, "state")
            self.builder.fill(buffer, x)
            held = LazyTensor.of(buffer, x.shape)
            if self.growth and largest != x.shape:
                room = Room(buffer, held.at, partial(self.growth.holds, x.shape), x.shape)
                held = replace(held, room=room)
            self.scope[state] = held
            finals.append(held)
            if (stride := strides[state]) is not None:
                now = cast(x.item, INT64) + counter.index * cast(stride, INT64)
                self.scope[state] = LazyTensor.filled(x.shape, cast(now, x.dtype))
        return finals

    def _compare_shapes(self, tallies: Tallies) -> None:
        """A step must leave each state in the shape that the next one expects."""
        new = [self.scope[out] for out in self.returned[: len(self.states)]]
        names = [Name(state.doc_string or state.name) for state in self.states]
        rows = list(zip(names, self.initial, new, strict=True))
        if unsteady := [name for name, a, b in rows if (a.dtype, a.rank) != (b.dtype, b.rank)]:
            raise RefusalGroup(
                Refusal(Kind.CHANGING_RANK, "the state {} changes its type or its rank", (name,))
                for name in unsteady
            )
        if self.growth:
            self.growth.check(rows, tallies)
            return
        for name, a, b in rows:
            self.builder.sizes.same_shape(a.shape, b.shape, changes(name, a.shape, b.shape))

    def _stride(self, state: ir.Value, initial: LazyTensor, returned: ir.Value) -> Expr | None:
        node = ops.source(returned).producer()
        if node is None or ops.op(node) not in ("Add", "Sub") or not initial.dtype.is_integer():
            return None
        a, b = (ops.source(value) for value in node.inputs if value is not None)
        other = self.scope.get(b if a is state else a)
        if other is None or (initial.size, other.size) != (1, 1):
            return None
        if node.op_type == "Sub":
            return expr.const(0, other.dtype) - other.item if a is state else None
        return other.item if state in (a, b) else None

    def _stack(self, counter: Axis) -> list[LazyTensor]:
        stacks = []
        pieces = self.returned[len(self.states) :]
        values = self.node.outputs[len(self.states) :]
        for value, piece, strip in zip(values, pieces, self.strips, strict=False):
            x = self.scope[piece]
            steady = (
                tuple(sym.substitute(size, self.builder.sizes.steady) for size in x.shape)
                if self.growth
                else x.shape
            )
            name = Name(piece.doc_string or piece.name)
            why = Refusal(Kind.CHANGING_SHAPE, "the scan output {} changes its shape", (name,))
            for size, usual in zip(x.shape, steady, strict=True):
                self.builder.sizes.require(size - usual, 0, 0, why)
            x = replace(x, shape=steady)
            strip = replace(strip, axis=ops.axis(strip.axis, x.rank + 1))
            shape = put(x.shape, strip.axis, counter.extent, drop=0)
            buffer = self.output(value, x.dtype, shape)

            def place(
                at: Index, strip: _ScanPort = strip, to: Buffer = buffer, n: Shape = shape
            ) -> Index:
                whole = strip.place(counter, at)
                return whole if to.kind == "output" else without_ones(whole, n)

            write(self.builder, buffer, x, place)
            stacks.append(LazyTensor.of(buffer, shape))
        return stacks

    def _advance(self, finals: list[LazyTensor]) -> None:
        """All new values are worked out before any state changes, as they may feed each other."""
        builder = self.builder
        updates: list[Callable[[], None]] = []
        for state, old, out in zip(self.states, finals, self.returned, strict=False):
            if state not in self.buffers:
                continue
            buffer, new = self.buffers[state], self.scope[out]
            if new.patch is not None and new.patch[0] is old.at:
                updates.append(partial(new.patch[1], buffer))
            else:
                shape = [
                    n if self.growth and varies(m) else m
                    for m, n in zip(old.shape, new.shape, strict=True)
                ]
                whole = replace(builder.store(new), shape=tuple(shape))
                place = partial(without_ones, shape=old.shape)
                updates.append(partial(write, builder, buffer, whole, place))
        for update in updates:
            update()
