"""Why a loop does not fuse: every reason at once, each with what the user can do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...graph.analysis import infer_layers, schema
from ...graph.analysis.infer import RULES, infer
from ..ir.expr import DTYPES
from ..ir.program import NotFusable
from .builder import LazyTensor, ProgramBuilder, describe, facts_of, supported
from .call import operator_of
from .functions import is_function
from .operators import OPERATORS
from .operators.random import SEEDED

MOST_NODES = 100_000
MOST_LEVELS = 8
OLDEST_OPSET = 9
MALFORMED = "malformed"

_CONTROL = ("If", "Loop", "Scan")
UNKNOWN = "is not among the operators that fuse"
_MOST_LISTED = 12
_NAME = r"'[^']*'"
_FIXED = "keep it at its largest size, and write into it at an index"
_OUTSIDE = "move it out of the loop, or write it with operators that do"
_ADVICE = {
    UNKNOWN: _OUTSIDE,
    "depends on the data|no bound is known": "pad to a fixed size and mask with Where",
    "changes its shape|shrinks in each|starts longer": _FIXED,
    "changes its type or its rank": "give it its later rank before the loop",
    "different shapes": "pad both to one shape",
    "rank differs between": "name the axes to squeeze",
    "tensors of type": "cast it outside the loop",
    "opset is|needs opset": "convert the model with onnx.version_converter",
    "must follow from the sizes": "write into a buffer of fixed size instead",
    "a sequence": "stack it into one tensor, or collect it as a scan output",
    "is not declared": "declare it, as onnx.shape_inference does",
    "not constant|trip count does not": "make it a constant, or an input's size",
    SEEDED: "remove the seed, or pass the draws in as an input",
    "training mode": "export the model for inference",
    "nodes$|levels deep|chains of operators": "cut it into several loops",
    "longer than [0-9]|2\\^31|does not fit int32": "cut that axis into shorter ones",
    "sums more than|own sequence": "leave the loop unfused, as ORT's own kernel should be faster",
    "is sparse": "store it as a dense tensor",
    "is not fused|unusual activation|is not whole": "write it with plainer operators",
    "ORT expands": "write it as a Loop",
}
_INVALID = "check what it is given, as ONNX does not allow that"


class Blocked(NotFusable):
    """It needs a node whose blocker is noted already."""


class Undecided(NotFusable):
    """The guesses about the declared sizes were wrong, so only a run can tell."""


def accept(node: ir.Node, opset: int) -> None:
    """Raises `NotFusable` for what shows without any shapes."""
    found = []
    if opset < OLDEST_OPSET:
        found.append(f"its opset is {opset}, and fusion needs {OLDEST_OPSET} or later")
    level, count = [node], 0
    for _ in range(MOST_LEVELS):
        if any(ops.is_loop(outer) and not ops.has_plain_body(outer) for outer in level):
            raise refusal([*found, "a body does not match its node's inputs"])
        level = [inner for outer in level for graph in ops.subgraphs(outer) for inner in graph]
        if (count := count + len(level)) > MOST_NODES:
            raise refusal([*found, f"it has more than {MOST_NODES:,} nodes"])
    if any(inner.op_type in _CONTROL for inner in level):
        found.append(f"it is nested more than {MOST_LEVELS} levels deep")
    if found:
        raise refusal(found)


def unknown_operators(node: ir.Node, opset: int) -> list[str]:
    return [
        f"{describe(inner)} {UNKNOWN}"
        for inner in ops.nodes_within(node)
        if operator_of(inner) not in OPERATORS
        and ops.op(inner) not in _CONTROL
        and not is_function(inner, opset)
    ]


def placeholders(
    builder: ProgramBuilder, node: ir.Node, inputs: Sequence[LazyTensor | None]
) -> list[LazyTensor]:
    """Stand-ins for the outputs of a node that failed, so that the nodes after it can be tried.

    A size that the evaluator cannot tell ends that, as it would make later nodes look wrong.
    """
    found, given = [], facts_of(inputs)
    rule = RULES.get(ops.op(node)) or infer_layers.RULES.get(node.domain, {}).get(node.op_type)
    if rule:
        results = infer(node, given, rule=rule)
    else:
        results = schema.infer(node, given, {node.domain: 1, "": builder.opset}, sym.fresh)
    for fact in results:
        dtype, shape = fact.dtype, fact.shape
        if dtype not in DTYPES or shape is None or not all(map(builder.sizes.bounded, shape)):
            break
        found.append(LazyTensor.of(builder.local(supported(dtype), shape), shape))
    return found


def _advice(reason: str) -> str:
    bare = re.sub(_NAME, "", reason)
    return next((what for sign, what in _ADVICE.items() if re.search(sign, bare)), _INVALID)


def are_misfits(reasons: Iterable[str]) -> bool:
    """Whether each says that a node's inputs do not fit it, and none names a limit of ours."""
    return all(_advice(reason) == _INVALID for reason in reasons)


def relabelled(reason: str, labels: Mapping[str, str]) -> str:
    """With the user's names for sizes in place of ours."""

    def label(found: re.Match[str]) -> str:
        return (
            labels.get(found[0], "?" if found[1] == "n" else "its length") if found[1] else found[0]
        )

    return re.sub(rf"{_NAME}|\b(n|g|spread)[0-9]+\b", label, reason)


def refusal(reasons: Iterable[str], labels: Mapping[str, str] | None = None) -> NotFusable:
    """Reasons that differ only in a name are folded. `labels` has the user's names for sizes."""
    groups: dict[str, list[str]] = defaultdict(list)
    for reason in filter(None, dict.fromkeys(part for r in reasons for part in r.split("; "))):
        groups[re.sub(_NAME, "", reason)].append(reason)
    lines = []
    for first, *others in list(groups.values())[:_MOST_LISTED]:
        line = relabelled(first, labels or {})
        line += f" (and {len(others):,} more like it)" * bool(others)
        lines.append(f"{line}: {_advice(first)}")
    if len(groups) > _MOST_LISTED:
        lines.append(f"and {len(groups) - _MOST_LISTED:,} other kinds")
    return NotFusable("; ".join(lines))
