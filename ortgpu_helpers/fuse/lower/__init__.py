"""Lowers a stored model, which holds one Loop or Scan, to a `Program`.

The model's nodes before the loop make its inputs, and those after it rearrange its scan outputs.
`lower` passes over them several times, because it learns about the sizes as it goes (`sizes`,
`growth`). The first pass that learns nothing new gives the program.

    control     graphs, If, Loop and Scan
    call        one operator's node; `operators/` has a function for each operator
    functions   the operators that ONNX defines by graphs of others
    builder     tensors as functions of an index, and the statements so far
    placing     the nodes after the loop
    blockers    why a loop does not fuse
"""

import json
from dataclasses import replace

import onnx_ir as ir

from ...graph import ops
from ...symbolic import Shape
from ..ir.expr import DTYPES, Buffer
from ..ir.program import STEP, Axis, Condition, NotFusable, Program
from ..ir.shapes import Shapes, Signature
from ..refusal import Kind, Labels, Refusal, format_refusals, invalid
from . import blockers
from .builder import LazyTensor, ProgramBuilder
from .control import LengthError, LoopLowering, Scope, lower_nodes
from .growth import Growth
from .placing import write_rearranged
from .sizes import Restart, Sizes

__all__ = ["NAMES_KEY", "loop_of", "lower"]

NAMES_KEY = "sizes"
"""In a stored model's metadata: the name that the user's model has for each declared size."""


def loop_of(graph: ir.Graph) -> ir.Node:
    """Return the Loop or Scan of a stored model's graph."""
    for node in reversed(graph):
        if ops.is_loop(node):
            return node
    raise ValueError("the stored model has no Loop or Scan")


def lower(model: ir.Model, shapes: Shapes | None) -> tuple[Program, Signature]:
    """Return the program for these input shapes, or without any for the declared ones.

    Raise `NotFusable`, with every reason in its text, if the loop does not fuse.
    """
    graph, opset = model.graph, model.opset_imports[""]
    loop = loop_of(graph)
    blockers.accept(loop, opset)
    unknown_operators = blockers.unknown_operators(loop, opset)
    sizes = Sizes(graph.inputs, shapes)
    growth = Growth(sizes, loop)
    report = ""  # Of the first failure. A retry with sizes of 1 would only confuse the user.
    while True:
        sizes.start_pass()
        builder = ProgramBuilder(sizes, opset)
        builder.refusals += unknown_operators
        try:
            program = _Pass(builder, graph, growth).run()
        except Restart:
            continue
        except RecursionError:
            too_deep = Refusal(Kind.LARGE_LOOP, "its chains of operators are too long")
            raise NotFusable(format_refusals([too_deep])) from None
        except (NotFusable, ops.Unknown, LengthError) as error:
            if sizes.must_restart:
                continue
            if isinstance(error, LengthError):
                raise
            refusals = [*builder.refusals, *blockers.refusals_in(error)]
            report = report or format_refusals(refusals, _labels(model, sizes, growth))
            # A wrong guess at a size can make a node look invalid, but explains no other refusal.
            kinds = {refusal.kind for refusal in builder.refusals}
            if sizes.has_guessed and kinds == {Kind.INVALID}:
                raise blockers.Undecided(report) from None
            if unknown_operators or not sizes.retry_with_ones():
                raise NotFusable(report) from None
            growth = Growth(sizes, loop)
            continue
        if not sizes.must_restart:
            labels = _labels(model, sizes, growth)
            conditions = tuple(
                Condition(size, low, high, refusal.describe(labels))
                for (size, low, high), refusal in sizes.conditions.items()
            )
            return replace(program, conditions=conditions), sizes.signature


def _labels(model: ir.Model, sizes: Sizes, growth: Growth) -> Labels:
    """Return the words for our symbols in messages."""
    user_names = json.loads(model.metadata_props.get(NAMES_KEY, "{}"))
    of_inputs = {symbol: user_names.get(label, "?") for symbol, label in sizes.labels.items()}
    return of_inputs | {size.symbol.name: "its length" for size in growth.sizes}


class _Pass:
    """One pass over a stored model's graph."""

    def __init__(self, builder: ProgramBuilder, graph: ir.Graph, growth: Growth) -> None:
        self._builder, self._graph, self._growth = builder, graph, growth
        self._inputs = {
            value: Buffer(f"in{k}", "input", value.dtype or ir.DataType.UNDEFINED, shape)
            for k, (value, shape) in enumerate(zip(graph.inputs, builder.sizes.shapes, strict=True))
        }
        self._output_names = {value: f"out{k}" for k, value in enumerate(graph.outputs)}
        self._outputs: dict[ir.Value, Buffer] = {}  # Those of the graph that have a buffer so far.

    def run(self) -> Program:
        builder, graph = self._builder, self._graph
        nodes, node = list(graph), loop_of(graph)
        position = nodes.index(node)
        # `context.extract` reports an input of another type, since it has the user's name for it.
        scope: Scope = {
            value: LazyTensor.of(x) for value, x in self._inputs.items() if x.dtype in DTYPES
        }
        lacks_an_input = len(scope) < len(self._inputs)

        builder.lazy = True
        lower_nodes(builder, nodes[:position], scope)
        builder.lazy = False

        lowering = LoopLowering(builder, node, scope, self._buffer_for, self._growth)
        if lowering.count.symbolic is None:
            detail = "its trip count does not follow from the sizes"
            builder.refusals.append(Refusal(Kind.NOT_CONSTANT, detail))
        results = lowering.run(Axis.named(STEP, lowering.max_steps))
        if builder.refusals or lacks_an_input:
            raise blockers.Blocked
        stacked = tuple(self._outputs.values()) if node.op_type == "Loop" else ()
        after_loop = len(builder.block)
        for value, final in zip(node.outputs, results, strict=False):
            scope[value] = final
            if value in self._output_names and value not in self._outputs:
                self._write_final_state(value, final)

        lower_nodes(builder, nodes[position + 1 :], scope)
        loop = lowering.loop
        for value in [value for value in graph.outputs if value not in self._outputs]:
            if builder.refusals:
                raise blockers.Blocked
            x = scope[value]
            loop = write_rearranged(loop, x, self._buffer_for(value, x.dtype, x.shape))
        if any(self._outputs[value].dtype != value.dtype for value in graph.outputs):
            raise invalid("an output is not of its declared type")
        return Program(
            tuple(self._inputs.values()),
            tuple(self._outputs[value] for value in graph.outputs),
            stacked,
            tuple(lowering.state_buffers.values()),
            builder.faults,
            tuple(builder.block[: after_loop - 1]),
            loop,
            tuple(builder.block[after_loop:]),
        )

    def _buffer_for(self, value: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        """Return the output buffer for an output of the graph, and a local one for any other."""
        if value not in self._output_names:
            return self._builder.local(dtype, shape)
        buffer = Buffer(self._output_names[value], "output", dtype, shape)
        return self._outputs.setdefault(value, buffer)

    def _write_final_state(self, value: ir.Value, final: LazyTensor) -> None:
        """Emit a state's copy to its output, unless it is an input that passed through."""
        for buffer in self._inputs.values():
            if final.at == buffer.__getitem__ and final.shape == buffer.shape:
                self._outputs[value] = buffer
                return
        output = self._buffer_for(value, final.dtype, final.shape)
        self._builder.write(output, final, lambda at: at)
