"""Finds every reason why a loop does not fuse, so that one report can list them all.

Some reasons show in the graph alone (`accept`, `unknown_operators`). The others show while nodes
are lowered. Lowering then records the refusal, and goes on with `placeholders` for the results.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...graph.analysis import infer_layers, schema
from ...graph.analysis.infer import RULES, infer
from ..ir.expr import DTYPES
from ..ir.program import NotFusable
from ..refusal import Kind, Name, Refusal, RefusalGroup, format_refusals, invalid
from .builder import LazyTensor, ProgramBuilder, facts_of, supported
from .call import operator_of
from .functions import is_function
from .operators import OPERATORS

MAX_NODES = 100_000
"""Nodes in a loop, at all depths. It bounds the time that lowering and compiling take."""
_MAX_NESTING = 8
"""Levels of If, Loop and Scan. Lowering and the back ends recurse once for each."""
_MIN_OPSET = 9
"""Before it, Scan has a batch axis and other inputs."""

MALFORMED = "malformed"
"""The word for a node whose lowering failed with a plain Python error."""

_CONTROL_FLOW = ("If", "Loop", "Scan")


class Blocked(NotFusable):
    """Lowering cannot go on without a node whose refusal is recorded already."""


class Undecided(NotFusable):
    """A guess about the declared sizes was wrong, so only a run can tell whether the loop fuses."""


def accept(node: ir.Node, opset: int) -> None:
    """Raise `NotFusable` if the loop's opset, size or nesting rules it out."""
    refusals = []
    if opset < _MIN_OPSET:
        detail = f"its opset is {opset}, and fusion needs {_MIN_OPSET} or later"
        refusals.append(Refusal(Kind.OLD_OPSET, detail))
    if refusal := _structural_refusal(node):
        refusals.append(refusal)
    if refusals:
        raise NotFusable(format_refusals(refusals))


def _structural_refusal(node: ir.Node) -> Refusal | None:
    """Walk the loop a level of nesting at a time, and return the first limit that it breaks."""
    level, count = [node], 0
    for _ in range(_MAX_NESTING):
        if any(ops.is_loop(outer) and not ops.has_plain_body(outer) for outer in level):
            return invalid("a body does not match its node's inputs")
        level = [inner for outer in level for graph in ops.subgraphs(outer) for inner in graph]
        count += len(level)
        if count > MAX_NODES:
            return Refusal(Kind.LARGE_LOOP, f"it has more than {MAX_NODES:,} nodes")
    if any(inner.op_type in _CONTROL_FLOW for inner in level):
        return Refusal(Kind.LARGE_LOOP, f"it is nested more than {_MAX_NESTING} levels deep")
    return None


def unknown_operators(node: ir.Node, opset: int) -> list[Refusal]:
    """Return a refusal for each node in the loop that has no lowering and is not a function."""
    return [
        unknown_operator(inner)
        for inner in ops.nodes_within(node)
        if operator_of(inner) not in OPERATORS
        and ops.op(inner) not in _CONTROL_FLOW
        and not is_function(inner, opset)
    ]


def unknown_operator(node: ir.Node) -> Refusal:
    detail = "{} is not among the operators that fuse"
    return Refusal(Kind.UNKNOWN_OPERATOR, detail, (Name.of(node),))


def malformed(node: ir.Node, error: Exception) -> Refusal:
    """Return the refusal of a node whose lowering failed with a plain Python error."""
    cause = repr(error).replace("{", "{{").replace("}", "}}")
    return invalid(f"{{}} is {MALFORMED} ({cause})", Name.of(node))


def refusals_in(error: Exception) -> list[Refusal]:
    """Return the refusals that an error from lowering, or from reading a node, stands for."""
    match error:
        case Refusal():
            return [error.with_traceback(None)]
        case RefusalGroup():
            return list(error.refusals)
        case Blocked():
            return []
        case ops.DependsOnData():
            return [Refusal(Kind.DATA_DEPENDENT, str(error))]
        case ops.NotConstant():
            return [Refusal(Kind.NOT_CONSTANT, str(error))]
    return [invalid(str(error))]


def placeholders(
    builder: ProgramBuilder, node: ir.Node, inputs: Sequence[LazyTensor | None]
) -> list[LazyTensor]:
    """Return stand-ins for the outputs of a refused node, so that later nodes can be tried.

    The list stops at the first output whose type or shape cannot be inferred. A guess there would
    make later nodes look wrong.
    """
    input_facts = facts_of(inputs)
    rule = RULES.get(ops.op(node)) or infer_layers.RULES.get(node.domain, {}).get(node.op_type)
    if rule:
        output_facts = infer(node, input_facts, rule=rule)
    else:
        opsets = {node.domain: 1, "": builder.opset}
        output_facts = schema.infer(node, input_facts, opsets, sym.fresh)
    stand_ins = []
    for fact in output_facts:
        dtype, shape = fact.dtype, fact.shape
        if dtype not in DTYPES or shape is None or not all(map(builder.sizes.is_computable, shape)):
            break
        stand_ins.append(LazyTensor.of(builder.local(supported(dtype), shape), shape))
    return stand_ins
