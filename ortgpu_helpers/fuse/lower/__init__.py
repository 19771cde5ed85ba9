"""From a stored model to a `Program`: graphs, and the three control-flow operators."""

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...graph.analysis.infer import infer
from ...graph.facts import Fact
from ...symbolic import Shape
from ..ir import expr
from ..ir.expr import INT64, TRUE, Buffer, Expr, Index, cast, index
from ..ir.program import ENDLESS, Assign, Axis, If, Loop, NotFusable, Program, space
from ..ir.shapes import Shapes, Signature
from .builder import (
    VARYING,
    LazyTensor,
    LowerContext,
    ProgramBuilder,
    describe,
    facts_of,
    put,
    supported,
    without_ones,
)
from .operators import OPERATORS
from .sizes import Restart, Sizes

MOST_NODES = 2000
MOST_LEVELS = 8
MOST_TENSORS = 100  # inputs and outputs
OLDEST_OPSET = 9

_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)

Scope = MutableMapping[ir.Value, LazyTensor]


class LengthError(ValueError):
    """A Scan's inputs are not equally long."""


def accept(node: ir.Node, opset: int) -> None:
    """Raises `NotFusable` for what shows without any shapes."""
    if opset < OLDEST_OPSET:
        raise NotFusable(f"its opset is {opset}, and fusion needs {OLDEST_OPSET} or later")
    level, count = [node], 0
    for _ in range(MOST_LEVELS):
        if any(ops.is_loop(outer) and not ops.has_plain_body(outer) for outer in level):
            raise NotFusable("a body does not match its node's inputs")
        level = [inner for outer in level for graph in ops.subgraphs(outer) for inner in graph]
        if (count := count + len(level)) > MOST_NODES:
            raise NotFusable(f"it has more than {MOST_NODES:,} nodes")
        for inner in level:
            if ops.op(inner) not in OPERATORS and ops.op(inner) not in _CONTROL:
                raise NotFusable(f"{describe(inner)} is not among the operators that fuse")
    if any(inner.op_type in _CONTROL for inner in level):
        raise NotFusable(f"it is nested more than {MOST_LEVELS} levels deep")


def lower(model: ir.Model, shapes: Shapes | None) -> tuple[Program, Signature]:
    """The program for these input shapes; without any, for the declared ones."""
    graph, opset = model.graph, model.opset_imports[""]
    accept(graph[-1], opset)
    if len(graph.inputs) + len(graph.outputs) > MOST_TENSORS:
        raise NotFusable(f"it reads and writes more than {MOST_TENSORS} tensors")
    sizes = Sizes(graph.inputs, shapes)
    while True:
        try:
            return _program(ProgramBuilder(sizes, opset), graph), sizes.signature
        except Restart:
            continue
        except LengthError:
            raise
        except RecursionError:
            raise NotFusable("its chains of operators are too long") from None
        except (ops.Unknown, *_MALFORMED) as error:
            raise NotFusable(f"it is malformed ({error!r})") from error


def _program(builder: ProgramBuilder, graph: ir.Graph) -> Program:
    inputs = tuple(
        Buffer(f"in{k}", "input", supported(value.dtype), builder.sizes.shapes[k])
        for k, value in enumerate(graph.inputs)
    )
    scope: Scope = dict(zip(graph.inputs, map(LazyTensor.of, inputs), strict=True))
    *prelude, node = graph
    _nodes(builder, prelude, scope)
    wanted = {value: f"out{k}" for k, value in enumerate(graph.outputs)}
    made: dict[ir.Value, Buffer] = {}

    def output(value: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        if value not in wanted:
            return builder.local(dtype, shape)
        return made.setdefault(value, Buffer(wanted[value], "output", dtype, shape))

    lowering = _Recurrence(builder, node, scope, output)
    if lowering.count.symbolic is None:
        raise NotFusable("its trip count does not follow from the sizes")
    results = lowering.run(Axis.named("t", lowering.steps()))
    stacked = tuple(made.values()) if node.op_type == "Loop" else ()
    for value, final in zip(node.outputs, results, strict=False):
        if value in wanted and value not in made:
            same = [x for x in inputs if final.at == x.__getitem__ and final.shape == x.shape]
            if same:
                made[value] = same[0]
            else:
                _write(builder, output(value, final.dtype, final.shape), final, lambda at: at)
    if any(made[value].dtype != value.dtype for value in graph.outputs):
        raise NotFusable("an output is not of its declared type")
    at = max(k for k, statement in enumerate(builder.block) if statement is lowering.loop)
    return Program(
        inputs,
        tuple(made[value] for value in graph.outputs),
        stacked,
        tuple(lowering.buffers.values()),
        builder.faults,
        tuple(builder.block[:at]),
        lowering.loop,
        tuple(builder.block[at + 1 :]),
    )


def _write(
    builder: ProgramBuilder, to: Buffer, x: LazyTensor, place: Callable[[Index], Index]
) -> None:
    axes, at = space(x.shape)
    if x.size != 0:
        builder.block.append(Assign(axes, to, place(at), x.at(at)))


def _nodes(builder: ProgramBuilder, nodes: Iterable[ir.Node], scope: Scope) -> None:
    for node in nodes:
        try:
            control = _CONTROL.get(ops.op(node))
            results = control(builder, node, scope) if control else _operator(builder, node, scope)
            scope.update(zip(node.outputs, results, strict=False))
        except (
            NotFusable,
            ops.Unknown,
            LengthError,
        ) as error:  # An inner Scan may never be reached.
            raise NotFusable(f"{describe(node)}: {error}") from None
        except _MALFORMED as error:
            raise NotFusable(f"{describe(node)} is malformed ({error!r})") from error


def _operator(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    inputs = [None if value is None else scope[value] for value in node.inputs]
    _check_types(node, inputs, builder.opset)
    inferred = _infer(builder.sizes, node, facts_of(inputs))
    made = OPERATORS[ops.op(node)](LowerContext(builder, node, inputs, inferred))
    results = [made] if isinstance(made, LazyTensor) else made
    if not all(builder.sizes.fixed(size) for x in results for size in x.shape):
        raise NotFusable(VARYING)
    return [
        x if any(x is given for given in inputs) else builder.settle(x.knowing(fact))
        for x, fact in zip(results, inferred, strict=False)
    ]


def _check_types(node: ir.Node, inputs: Sequence[LazyTensor | None], opset: int) -> None:
    """ORT never sees a fused body, so a node that it would refuse has to be left to it."""
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
    except onnx.defs.SchemaError:
        raise NotFusable(f"opset {opset} has no such operator") from None
    formals, chosen = schema.inputs, dict[str, ir.DataType]()
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    for k, x in enumerate(inputs):
        kind = formals[min(k, len(formals) - 1)].type_str
        if x and (
            f"tensor({x.dtype.name.lower()})" not in allowed.get(kind, [kind])
            or chosen.setdefault(kind, x.dtype) != x.dtype
        ):
            raise NotFusable(f"input {k} cannot be of type {x.dtype}")


def _infer(sizes: Sizes, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
    """TensorFlow's exports pass sizes through int32. The program then depends on their fitting."""
    assumed: list[tuple[sym.Int, int, int]] = []
    found = infer(node, inputs, assume=lambda *span: assumed.append(span))
    if found[0].dtype != ir.DataType.INT32 or found[0].values is None:
        return infer(node, inputs) if found[0].formula else found
    if not all(sizes.fixed(x) for x, _, _ in assumed):
        return infer(node, inputs)
    for span in assumed:
        sizes.require(*span, "a size does not fit int32")
    return found


def _graph(builder: ProgramBuilder, graph: ir.Graph, scope: Scope) -> list[LazyTensor]:
    _nodes(builder, graph, scope)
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
                    raise NotFusable("its branches give different types")
                builder.sizes.same_shape(shape, x.shape, "its branches give different shapes")
                builder.fill(buffer, x)
        blocks.append(tuple(block))
    builder.block.append(If(condition.item, *blocks))
    return [LazyTensor.of(*pair) for pair in merged]


def _inner_loop(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    def output(_: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        if lowering.stops or lowering.count.symbolic is None or not builder.sizes.fixed(shape[0]):
            raise NotFusable("the length of an inner loop's scan output must follow from the sizes")
        return builder.local(dtype, shape)

    lowering = _Recurrence(builder, node, scope, output)
    return lowering.run(Axis.named(builder.name("t"), lowering.steps()))


_CONTROL = {"If": _if, "Loop": _inner_loop, "Scan": _inner_loop}


@dataclass(frozen=True)
class _ScanPort:
    """How a Scan reads an input, or any loop writes a scan output."""

    axis: int = 0
    backwards: int = 0

    def place(self, counter: Axis, at: Index) -> Index:
        step = index(counter.extent - 1) - counter.index if self.backwards else counter.index
        return put(at, self.axis, step, drop=0)


class _Recurrence:
    """One Loop or Scan. A Scan is a counted loop with indexed loads."""

    loop: Loop

    def __init__(
        self,
        builder: ProgramBuilder,
        node: ir.Node,
        outer: Scope,
        output: Callable[[ir.Value, ir.DataType, Shape], Buffer],
    ) -> None:
        self.builder, self.node, self.output = builder, node, output
        self.body, self.scope = ops.body(node), ChainMap({}, outer)
        self.buffers: dict[ir.Value, Buffer] = {}
        self.count, self.go, self.stops = index(ENDLESS), TRUE, False
        self.scanned: list[tuple[LazyTensor, _ScanPort]] = []
        given = [None if value is None else outer[value] for value in node.inputs]
        self.is_scan = node.op_type == "Scan"
        if self.is_scan:
            layout = ops.ScanLayout.of(node)
            self.initial = [x for x in given[: layout.states] if x]
            self.strips = list(map(_ScanPort, layout.output_axes, layout.output_directions))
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
        finals = self._bind_states(counter)
        self._bind_steps(counter)
        go = builder.local(expr.BOOL, (), "go")
        with builder.nested() as block:
            _nodes(builder, self.body, self.scope)
            more = TRUE if self.is_scan else self.scope[self.body.outputs[0]].item
            self.stops = more != TRUE or self.go != TRUE
            stacks = self._stack(counter)
            if self.stops:
                builder.fill(go, LazyTensor.filled((), more))
            self._advance(finals)
        if self.stops:
            builder.fill(go, LazyTensor.filled((), self.go))
        self.loop = Loop(counter, self.count, go[()] if self.stops else TRUE, tuple(block))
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
            self.buffers[state] = buffer = self.builder.local(x.dtype, x.shape, "state")
            self.builder.fill(buffer, x)
            self.scope[state] = LazyTensor.of(buffer, x.shape)
            finals.append(self.scope[state])
            if (stride := strides[state]) is not None:
                now = cast(x.item, INT64) + counter.index * cast(stride, INT64)
                self.scope[state] = LazyTensor.filled(x.shape, cast(now, x.dtype))
        return finals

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
            strip = replace(strip, axis=ops.axis(strip.axis, x.rank + 1))
            shape = put(x.shape, strip.axis, counter.extent, drop=0)
            buffer = self.output(value, x.dtype, shape)

            def place(
                at: Index, strip: _ScanPort = strip, to: Buffer = buffer, n: Shape = shape
            ) -> Index:
                whole = strip.place(counter, at)
                return whole if to.kind == "output" else without_ones(whole, n)

            _write(self.builder, buffer, x, place)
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
            why = f"a state's shape changes from {list(old.shape)} to {list(new.shape)}"
            spreads = any(a == 1 and b != 1 for a, b in zip(old.shape, new.shape, strict=False))
            if new.dtype != old.dtype or (spreads and not builder.sizes.actual):
                raise NotFusable(why)
            builder.sizes.same_shape(old.shape, new.shape, why)
            if new.patch is not None and new.patch[0] is old:
                updates.append(partial(new.patch[1], buffer))
            else:
                updates.append(partial(builder.fill, buffer, builder.store(new)))
        for update in updates:
            update()
