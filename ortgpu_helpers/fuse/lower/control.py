"""Lowers graphs, and the three control-flow operators: If, Loop and Scan.

`lower_nodes` takes nodes and a *scope*, which has the lazy tensor for each ONNX value so far. It
emits their statements and adds their results to the scope. A value that could not be lowered is
absent from the scope, and so is everything that follows from it.
"""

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
from ..ir.program import ENDLESS, Axis, If, Loop, NotFusable
from ..ir.shapes import upper_bound, varies
from ..refusal import Kind, Name, Refusal, RefusalGroup, invalid
from . import functions
from .blockers import Blocked, malformed, placeholders, refusals_in, unknown_operator
from .builder import LazyTensor, ProgramBuilder, SpareCapacity, facts_of, splice, without_ones
from .call import lower_operator, operator_of
from .growth import CarriedState, Growth, InductionValues, StateChange, changing_shape
from .operators import OPERATORS

Scope = MutableMapping[ir.Value, LazyTensor]
OutputBuffer = Callable[[ir.Value, ir.DataType, Shape], Buffer]
"""Gives the buffer that an output of a loop node is to be written to."""


class LengthError(ValueError):
    """A Scan's inputs are not equally long."""


def lower_nodes(builder: ProgramBuilder, nodes: Iterable[ir.Node], scope: Scope) -> None:
    """Lower nodes in order. One that does not fuse is recorded, and the rest go on without it."""
    for node in nodes:
        if any(value is not None and value not in scope for value in node.inputs):
            continue
        inputs = [None if value is None else scope[value] for value in node.inputs]
        blamed = builder.caller or node
        try:
            if lower_control := _CONTROL_FLOW.get(ops.op(node)):
                results = lower_control(builder, node, scope)
            elif operator_of(node) in OPERATORS:
                results = lower_operator(builder, node, inputs, OPERATORS)
            else:
                results = _lower_function(builder, node, inputs)
        except (NotFusable, ops.Unknown, LengthError) as error:  # An inner Scan may never run.
            builder.refusals += [refusal.at(blamed) for refusal in refusals_in(error)]
            results = placeholders(builder, node, inputs)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # ORT has not checked the body, and will say so if the fault is really the model's.
            builder.refusals.append(malformed(blamed, error))
            continue
        scope.update(zip(node.outputs, results, strict=False))


def _lower_graph(builder: ProgramBuilder, graph: ir.Graph, scope: Scope) -> list[LazyTensor]:
    """Return a graph's outputs. The scope must hold its inputs."""
    lower_nodes(builder, graph, scope)
    if not all(value in scope for value in graph.outputs):
        raise Blocked
    return [scope[value] for value in graph.outputs]


def _lower_function(
    builder: ProgramBuilder, node: ir.Node, inputs: Sequence[LazyTensor | None]
) -> list[LazyTensor]:
    """Lower a node that has no lowering of its own, by the graph that ONNX defines it with."""
    if not functions.is_function(node, builder.opset):
        if builder.caller:
            detail = f"it is defined by {node.op_type}, which is not among the operators that fuse"
            raise Refusal(Kind.UNKNOWN_OPERATOR, detail)
        builder.refusals.append(unknown_operator(node))
        raise Blocked
    data, opset = functions.proto_of(node, facts_of(inputs), builder.opset)
    graph = functions.parse(data)
    scope = dict(zip(graph.inputs, filter(None, inputs), strict=True))
    with builder.defining(node, opset):
        return _lower_graph(builder, graph, scope)


def _lower_if(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    """Lower an If. Both branches write their results to the same new buffers.

    If the condition follows from the input sizes, only the branch that this run takes is lowered.
    """
    (condition,) = (scope[value] for value in node.inputs if value is not None)
    then_branch, else_branch = ops.branches(node)
    formula = condition.fact.scalar
    if formula is not None and builder.sizes.is_invariant(formula):
        taken = then_branch if builder.sizes.branch_on(formula) else else_branch
        return _lower_graph(builder, taken, ChainMap({}, scope))
    different_shapes = Refusal(Kind.BRANCH_SHAPES, "its branches give different shapes")
    targets: list[tuple[Buffer, Shape]] = []
    blocks = []
    for branch in then_branch, else_branch:
        with builder.nested() as block:
            results = _lower_graph(builder, branch, ChainMap({}, scope))
            if not targets:
                targets = [(builder.local(x.dtype, x.shape), x.shape) for x in results]
            for (buffer, shape), x in zip(targets, results, strict=True):
                if x.dtype != buffer.dtype:
                    raise invalid("its branches give different types")
                builder.sizes.unify_shapes(shape, x.shape, different_shapes)
                builder.fill(buffer, x, shape)
        blocks.append(tuple(block))
    builder.block.append(If(condition.item, *blocks))
    return [LazyTensor.of(buffer, shape) for buffer, shape in targets]


def _lower_inner_loop(builder: ProgramBuilder, node: ir.Node, scope: Scope) -> list[LazyTensor]:
    """Lower a Loop or a Scan inside another. Its scan outputs go to local buffers."""

    def scan_output(_: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        count = lowering.count.symbolic
        if lowering.may_stop_early or count is None or not builder.sizes.is_computable(count):
            detail = "the length of an inner loop's scan output must follow from the sizes"
            raise Refusal(Kind.INNER_SCAN_OUTPUT, detail)
        return builder.local(dtype, shape)

    lowering = LoopLowering(builder, node, scope, scan_output)
    return lowering.run(builder.counter(lowering.max_steps))


_CONTROL_FLOW = {"If": _lower_if, "Loop": _lower_inner_loop, "Scan": _lower_inner_loop}


@dataclass(frozen=True)
class _ScanAxis:
    """The axis along which a scan input is read, or a scan output written, one slice a step."""

    axis: int = 0
    backwards: int = 0

    def index_of(self, counter: Axis, in_slice: Index) -> Index:
        """Return the index into the full tensor, given one into this step's slice."""
        step = index(counter.extent - 1) - counter.index if self.backwards else counter.index
        return splice(in_slice, self.axis, step, drop=0)


class LoopLowering:
    """Lowers one Loop or Scan. A Scan is a counted loop that reads a slice of its inputs a step.

    With one state, one scan output and a condition, `run` emits:

        state0[i] = initial[i]
        go = first condition
        loop t < count while go:
          ... the body, which reads state0 ...
          out0[t, i] = this step's slice
          go = the body's condition
          v1[i] = new state
          state0[i] = v1[i]
    """

    loop: Loop
    """The statement that `run` emitted."""

    def __init__(
        self,
        builder: ProgramBuilder,
        node: ir.Node,
        outer: Scope,
        output_buffer: OutputBuffer,
        growth: Growth | None = None,
    ) -> None:
        """Only the outermost loop has a `growth`, which lets its states change their shapes."""
        self._builder, self._output_buffer, self._growth = builder, output_buffer, growth
        self._ports = ports = ops.Ports(node)
        self._scope = ChainMap({}, outer)
        self.state_buffers: dict[ir.Value, Buffer] = {}
        """By the body's input. A state that passes through unchanged has none."""
        self.count = index(ENDLESS)
        self.may_stop_early = False
        self._first_condition = TRUE
        self._scan_inputs: list[tuple[LazyTensor, _ScanAxis]] = []
        # An input that could not be lowered gets a dummy, so that the rest of the body is tried.
        dummy = LazyTensor.filled((), expr.FALSE)
        self._unavailable = [
            formal
            for formal, actual in zip(ports.body.inputs, node.inputs, strict=False)
            if actual is not None and actual not in outer
        ]
        self._states = [
            CarriedState(formal, returned, outer.get(actual, dummy))
            for formal, returned, actual in zip(
                ports.currents, ports.returned, ports.initials, strict=True
            )
        ]
        if ports.is_scan:
            layout = ops.ScanLayout.of(node)
            self._output_axes = list(map(_ScanAxis, layout.output_axes, layout.output_directions))
            if not all(value in outer for value in ports.scanned):
                raise Blocked
            self._read_scan_inputs([outer[value] for value in ports.scanned], layout)
        else:
            self._output_axes = [_ScanAxis()] * len(ports.pieces)
            count, condition = ports.controls
            if count is not None:
                self.count = outer.get(count, dummy).item
            if condition is not None:
                self._first_condition = outer.get(condition, dummy).item

    def _read_scan_inputs(self, inputs: list[LazyTensor], layout: ops.ScanLayout) -> None:
        """Take the trip count from the scan inputs, which must all have that length."""
        axes = zip(layout.input_axes, layout.input_directions, strict=True)
        for x, (axis, backwards) in zip(inputs, axes, strict=True):
            self._scan_inputs.append((x, _ScanAxis(ops.axis(axis, x.rank), backwards)))
        sizes, detail = self._builder.sizes, "the scan inputs' sequence lengths differ"
        length, *others = (x.shape[along.axis] for x, along in self._scan_inputs)
        for other in others:
            if sizes.is_for_a_run and sizes.concrete(length) != sizes.concrete(other):
                raise LengthError(f"{detail}: {sizes.concrete(length)} and {sizes.concrete(other)}")
            sizes.unify(length, other, detail)
        self.count = index(length)

    @property
    def max_steps(self) -> sym.Int:
        return ENDLESS if self.count.symbolic is None else sym.maximum(self.count.symbolic, 0)

    def run(self, counter: Axis) -> list[LazyTensor]:
        """Emit the loop, and return its final states and then its scan outputs."""
        builder, ports = self._builder, self._ports
        induction = self._apply_growth(counter)
        finals = self._bind_states(counter)
        self._bind_step_inputs(counter, induction)
        go = builder.local(expr.BOOL, (), "go")
        with builder.nested(counter) as block:
            _lower_graph(builder, ports.body, self._scope)
            goes_on = TRUE if ports.goes_on is None else self._scope[ports.goes_on].item
            self.may_stop_early = goes_on != TRUE or self._first_condition != TRUE
            self._check_state_shapes(induction)
            stacks = self._write_scan_outputs(counter)
            if self.may_stop_early:
                builder.fill(go, LazyTensor.filled((), goes_on))
            self._update_states(finals)
        condition = TRUE
        if self.may_stop_early:
            builder.fill(go, LazyTensor.filled((), self._first_condition))
            condition = go[()]
        growing = self._growth.sizes if self._growth else ()
        self.loop = Loop(counter, self.count, condition, tuple(block), growing=growing)
        builder.block.append(self.loop)
        return [*finals, *stacks]

    def _apply_growth(self, counter: Axis) -> InductionValues:
        """Give the states the shapes that this pass assumes, and return the induction variables."""
        if self._growth is None:
            return {}
        induction = self._growth.induction_variables(self._states, self._scope)
        initial = [state.initial for state in self._states]
        reshaped, induction = self._growth.bind(counter, initial, induction)
        self._states = [
            state._replace(initial=x) for state, x in zip(self._states, reshaped, strict=True)
        ]
        return induction

    def _bind_states(self, counter: Axis) -> list[LazyTensor]:
        """Put the states in the body's scope, and return the tensors that hold their last values.

        A state that passes through unchanged needs no buffer. One that adds a fixed stride in each
        step is read as `initial + t * stride`, so that proofs about indices can use it.
        """
        for state in self._states:
            if ops.source(state.returned) is state.formal:
                self._scope[state.formal] = state.initial
        # The scope holds only invariant values at this point, so any stride found is invariant.
        strides = [self._stride(state) for state in self._states]
        finals = []
        for state, stride in zip(self._states, strides, strict=True):
            initial = state.initial
            if state.formal in self._scope:
                finals.append(initial)
                continue
            stored = self._allocate_state(state)
            finals.append(stored)
            if stride is None:
                self._scope[state.formal] = stored
            else:
                value = cast(initial.item, INT64) + counter.index * cast(stride, INT64)
                closed_form = LazyTensor.filled(initial.shape, cast(value, initial.dtype))
                self._scope[state.formal] = closed_form
        return finals

    def _allocate_state(self, state: CarriedState) -> LazyTensor:
        """Make a state's buffer, as large as it gets in one launch, and emit its first value."""
        initial = state.initial
        capacity = tuple(map(_capacity, initial.shape)) if self._growth else initial.shape
        buffer = self._builder.local(initial.dtype, capacity, "state")
        self.state_buffers[state.formal] = buffer
        self._builder.fill(buffer, initial)
        stored = LazyTensor.of(buffer, initial.shape)
        if self._growth is None or capacity == initial.shape:
            return stored
        reserve = partial(self._growth.reserve, initial.shape)
        return replace(stored, spare=SpareCapacity(buffer, stored.at, reserve, initial.shape))

    def _stride(self, state: CarriedState) -> Expr | None:
        """Return what each step adds to a single integer, if that is a value in the scope."""
        node = ops.source(state.returned).producer()
        if node is None or ops.op(node) not in ("Add", "Sub"):
            return None
        if not state.initial.dtype.is_integer() or state.initial.size != 1:
            return None
        left, right = (ops.source(value) for value in node.inputs if value is not None)
        amount = self._scope.get(right if left is state.formal else left)
        if amount is None or amount.size != 1:
            return None
        if node.op_type == "Sub":
            return expr.const(0, amount.dtype) - amount.item if left is state.formal else None
        return amount.item if state.formal in (left, right) else None

    def _bind_step_inputs(self, counter: Axis, induction: InductionValues) -> None:
        """Put in the body's scope those of its inputs that follow from the step's number."""
        ports, scope = self._ports, self._scope
        if not ports.is_scan:
            # The step's number and the condition may each be declared as a vector of one element.
            for formal, value in zip(ports.body.inputs, (counter.index, TRUE), strict=False):
                is_vector = formal.shape is not None and len(formal.shape) > 0
                scope[formal] = LazyTensor.filled((1,) if is_vector else (), value)
        for formal, (x, along) in zip(ports.slices, self._scan_inputs, strict=True):
            scope[formal] = x.view(splice(x.shape, along.axis), partial(along.index_of, counter))
        for k, total in induction.items():
            state = self._states[k]
            scope[state.formal] = LazyTensor.filled(state.initial.shape, index(total))
        for formal in self._unavailable:
            scope.pop(formal, None)

    def _check_state_shapes(self, induction: InductionValues) -> None:
        """Require that a step leaves each state in the shape that the next one expects."""
        changes = [
            StateChange(_user_name(state.formal), state.initial, self._scope[state.returned])
            for state in self._states
        ]
        refusals = [
            Refusal(Kind.CHANGING_RANK, "the state {} changes its type or its rank", (name,))
            for name, before, after in changes
            if (before.dtype, before.rank) != (after.dtype, after.rank)
        ]
        if refusals:
            raise RefusalGroup(refusals)
        if self._growth:
            self._growth.check(changes, induction)
            return
        for name, before, after in changes:
            refusal = changing_shape(name, before.shape, after.shape)
            self._builder.sizes.unify_shapes(before.shape, after.shape, refusal)

    def _write_scan_outputs(self, counter: Axis) -> list[LazyTensor]:
        """Emit this step's slice of each scan output, and return the full outputs."""
        ports = self._ports
        outputs = zip(ports.stacks, ports.pieces, self._output_axes, strict=False)
        return [self._write_scan_output(counter, *output) for output in outputs]

    def _write_scan_output(
        self, counter: Axis, output: ir.Value, piece: ir.Value, along: _ScanAxis
    ) -> LazyTensor:
        x = self._with_one_shape(piece)
        along = replace(along, axis=ops.axis(along.axis, x.rank + 1))
        shape = splice(x.shape, along.axis, counter.extent, drop=0)
        buffer = self._output_buffer(output, x.dtype, shape)

        def target(in_slice: Index) -> Index:
            at = along.index_of(counter, in_slice)
            return at if buffer.kind == "output" else without_ones(at, shape)

        self._builder.write(buffer, x, target)
        return LazyTensor.of(buffer, shape)

    def _with_one_shape(self, piece: ir.Value) -> LazyTensor:
        """Return a scan output's slice, and require that its shape is the same in every step."""
        x, sizes = self._scope[piece], self._builder.sizes
        if self._growth is None:
            return x
        shape = tuple(sym.substitute(size, sizes.in_typical_step) for size in x.shape)
        detail = "the scan output {} changes its shape"
        refusal = Refusal(Kind.CHANGING_SHAPE, detail, (_user_name(piece),))
        for size, typical in zip(x.shape, shape, strict=True):
            sizes.require(size - typical, 0, 0, refusal)
        return replace(x, shape=shape)

    def _update_states(self, finals: list[LazyTensor]) -> None:
        """Emit the new states. All are computed before any is written, as they read each other."""
        builder = self._builder
        writes: list[Callable[[], None]] = []
        for state, old in zip(self._states, finals, strict=True):
            if state.formal not in self.state_buffers:
                continue
            buffer, new = self.state_buffers[state.formal], self._scope[state.returned]
            if new.update is not None and new.update.base is old.at:
                writes.append(partial(new.update.apply, buffer))
                continue
            # Only a growing size takes its new formula. The others are proved equal to the old.
            shape = tuple(
                new_size if self._growth and varies(old_size) else old_size
                for old_size, new_size in zip(old.shape, new.shape, strict=True)
            )
            copy = replace(builder.store(new), shape=shape)
            target = partial(without_ones, shape=old.shape)
            writes.append(partial(builder.write, buffer, copy, target))
        for write in writes:
            write()


def _capacity(size: sym.Int) -> sym.Int:
    """Return the most that a state's size comes to in one launch."""
    try:
        return upper_bound(size)
    except NotFusable:
        raise Refusal(Kind.DATA_DEPENDENT, "no bound is known for a size of {}", (size,)) from None


def _user_name(value: ir.Value) -> Name:
    """Return a value's name in the user's model, which a stored model keeps as its doc string."""
    return Name(value.doc_string or value.name)
