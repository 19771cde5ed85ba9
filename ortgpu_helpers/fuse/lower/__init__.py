"""From a stored model to a `Program`."""

import json
from dataclasses import replace

import onnx_ir as ir

from ...graph import ops
from ...symbolic import Shape
from ..ir.expr import DTYPES, Buffer
from ..ir.program import STEP, Axis, Condition, NotFusable, Program
from ..ir.shapes import Shapes, Signature
from ..refusal import Kind, Refusal, format_refusals, invalid
from . import blockers
from .builder import LazyTensor, ProgramBuilder
from .control import LengthError, Recurrence, Scope, lower_nodes, write
from .growth import Growth
from .placing import placed
from .sizes import Restart, Sizes

__all__ = ["NAMES_KEY", "loop_of", "lower"]

NAMES_KEY = "sizes"
"""In a stored model's metadata: the name that the user's model has for each declared size."""


def loop_of(graph: ir.Graph) -> ir.Node:
    """Nodes before it make its inputs, and nodes after it rearrange its scan outputs."""
    found = next(filter(ops.is_loop, reversed(graph)), None)
    if found is None:
        raise ValueError("the stored model has no Loop or Scan")
    return found


def lower(model: ir.Model, shapes: Shapes | None) -> tuple[Program, Signature]:
    """The program for these input shapes; without any, for the declared ones."""
    graph, opset = model.graph, model.opset_imports[""]
    blockers.accept(loop_of(graph), opset)
    unknown = blockers.unknown_operators(loop_of(graph), opset)
    sizes = Sizes(graph.inputs, shapes)
    growth = Growth(sizes, loop_of(graph))
    names, report = json.loads(model.metadata_props.get(NAMES_KEY, "{}")), ""

    def labels() -> dict[str, str]:
        inputs = {symbol: names.get(label, "?") for symbol, label in sizes.labels.items()}
        return inputs | {size.symbol.name: "its length" for size in growth.sizes}

    while True:
        sizes.start()
        builder = ProgramBuilder(sizes, opset)
        builder.blockers += unknown
        try:
            whole = _program(builder, graph, growth)
            if not sizes.stale:
                conditions = (
                    Condition(*span, why.describe(labels()))
                    for span, why in sizes.conditions.items()
                )
                return replace(whole, conditions=tuple(conditions)), sizes.signature
        except Restart:
            continue
        except RecursionError:
            too_deep = Refusal(Kind.LARGE_LOOP, "its chains of operators are too long")
            raise NotFusable(format_refusals([too_deep])) from None
        except (NotFusable, ops.Unknown, LengthError) as error:
            if sizes.stale:
                continue
            if isinstance(error, LengthError):
                raise
            refusals = [*builder.blockers, *blockers.refusals_in(error)]
            report = report or format_refusals(refusals, labels())
            if sizes.guessed and {refusal.kind for refusal in builder.blockers} == {Kind.INVALID}:
                raise blockers.Undecided(report) from None
            if unknown or not sizes.try_ones():
                raise NotFusable(report) from None
            growth = Growth(sizes, loop_of(graph))


def _program(builder: ProgramBuilder, graph: ir.Graph, growth: Growth) -> Program:
    inputs = tuple(
        Buffer(f"in{k}", "input", value.dtype or ir.DataType.UNDEFINED, builder.sizes.shapes[k])
        for k, value in enumerate(graph.inputs)
    )
    pairs = zip(graph.inputs, inputs, strict=True)
    scope: Scope = {value: LazyTensor.of(x) for value, x in pairs if x.dtype in DTYPES}
    lacks_an_input = len(scope) < len(inputs)  # `extract` says which, in the model's own names.
    node, nodes = loop_of(graph), list(graph)
    prelude, epilogue = nodes[: nodes.index(node)], nodes[nodes.index(node) + 1 :]
    builder.lazy = True
    lower_nodes(builder, prelude, scope)
    builder.lazy = False
    wanted = {value: f"out{k}" for k, value in enumerate(graph.outputs)}
    made: dict[ir.Value, Buffer] = {}

    def output(value: ir.Value, dtype: ir.DataType, shape: Shape) -> Buffer:
        if value not in wanted:
            return builder.local(dtype, shape)
        return made.setdefault(value, Buffer(wanted[value], "output", dtype, shape))

    lowering = Recurrence(builder, node, scope, output, growth)
    if lowering.count.symbolic is None:
        builder.blockers.append(
            Refusal(Kind.NOT_CONSTANT, "its trip count does not follow from the sizes")
        )
    results = lowering.run(Axis.named(STEP, lowering.steps()))
    if builder.blockers or lacks_an_input:
        raise blockers.Blocked
    stacked = tuple(made.values()) if node.op_type == "Loop" else ()
    for value, final in zip(node.outputs, results, strict=False):
        if value in wanted and value not in made:
            same = [x for x in inputs if final.at == x.__getitem__ and final.shape == x.shape]
            if same:
                made[value] = same[0]
            else:
                write(builder, output(value, final.dtype, final.shape), final, lambda at: at)
    scope.update(zip(node.outputs, results, strict=False))
    lower_nodes(builder, epilogue, scope)
    loop = lowering.loop
    for value in [value for value in graph.outputs if value not in made]:
        if builder.blockers:
            raise blockers.Blocked
        loop = placed(loop, final := scope[value], output(value, final.dtype, final.shape))
    if any(made[value].dtype != value.dtype for value in graph.outputs):
        raise invalid("an output is not of its declared type")
    at = max(k for k, statement in enumerate(builder.block) if statement is lowering.loop)
    return Program(
        inputs,
        tuple(made[value] for value in graph.outputs),
        stacked,
        tuple(lowering.buffers.values()),
        builder.faults,
        tuple(builder.block[:at]),
        loop,
        tuple(builder.block[at + 1 :]),
    )
