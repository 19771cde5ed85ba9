"""Why a loop does not fuse: every reason at once, each with what the user can do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ...graph import ops
from ...graph.analysis.infer import infer
from ..ir.expr import DTYPES
from ..ir.program import NotFusable
from .builder import LazyTensor, ProgramBuilder, describe, facts_of
from .operators import OPERATORS
from .sizes import VARYING

MOST_NODES = 100_000
MOST_LEVELS = 8
OLDEST_OPSET = 9
MALFORMED = "malformed"

_CONTROL = ("If", "Loop", "Scan")
_UNKNOWN = "is not among the operators that fuse"
_MOST_LISTED = 12
_ADVICE = {
    _UNKNOWN: "move it out of the loop, or write it with operators that do",
    VARYING: "pad to a fixed size and mask with Where",
    "changes its shape": "keep it at its largest size, and write into it at an index",
    "changes its type or its rank": "give it its later rank before the loop",
    "different shapes": "pad both to one shape",
    "are not fused": "cast it outside the loop",
    "its opset is": "convert the model with onnx.version_converter",
    "must follow from the sizes": "write into a buffer of fixed size instead",
}


class Blocked(NotFusable):
    """It needs a node whose blocker is noted already."""


def operator_of(node: ir.Node) -> str:
    """Its key in `OPERATORS`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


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
            raise NotFusable(f"it has more than {MOST_NODES:,} nodes")
    if any(inner.op_type in _CONTROL for inner in level):
        found.append(f"it is nested more than {MOST_LEVELS} levels deep")
    if found:
        raise refusal(found)


def unknown_operators(node: ir.Node) -> list[str]:
    return [
        f"{describe(inner)} {_UNKNOWN}"
        for inner in ops.nodes_within(node)
        if operator_of(inner) not in OPERATORS and ops.op(inner) not in _CONTROL
    ]


def placeholders(
    builder: ProgramBuilder, node: ir.Node, scope: Mapping[ir.Value, LazyTensor]
) -> list[LazyTensor]:
    """Stand-ins for the outputs of a node that failed, so that the nodes after it can be tried."""
    found = []
    for fact in infer(node, facts_of([scope[value] if value else None for value in node.inputs])):
        dtype, shape = fact.dtype, fact.shape
        if (
            dtype is None
            or dtype not in DTYPES
            or shape is None
            or not all(map(builder.sizes.bounded, shape))
        ):
            break
        found.append(LazyTensor.of(builder.local(dtype, shape), shape))
    return found


def refusal(reasons: Iterable[str], labels: Mapping[str, str] | None = None) -> NotFusable:
    """Reasons that differ only in a name are folded. `labels` has the user's names for sizes."""
    groups: dict[str, list[str]] = defaultdict(list)
    for reason in filter(None, dict.fromkeys(part for r in reasons for part in r.split("; "))):
        groups[re.sub(r"'[^']*'", "", reason)].append(reason)
    lines = []
    for first, *others in list(groups.values())[:_MOST_LISTED]:
        line = re.sub(
            r"'[^']*'|\b(n|g|spread)[0-9]+\b",
            lambda m: (
                m[0] if not m[1] else (labels or {}).get(m[0], "?" if m[1] == "n" else "its length")
            ),
            first,
        )
        line += f" (and {len(others):,} more like it)" * bool(others)
        advice = next((what for sign, what in _ADVICE.items() if sign in first), None)
        lines.append(f"{line}: {advice}" if advice else line)
    if len(groups) > _MOST_LISTED:
        lines.append(f"and {len(groups) - _MOST_LISTED:,} other kinds")
    return NotFusable("; ".join(lines))
