"""A state that passes through unchanged is read from outside the body."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..records import Rewrite, count, note


def capture(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    unchanged = [state for state in ops.Ports(node).states if _can_go(analysis, state)]
    unchanged = unchanged[: len(node.outputs) - 1]  # The loop itself stays.
    for state in unchanged:
        loop.replace(analysis, state.current, state.initial)
        loop.replace(analysis, state.final, state.initial)
    if unchanged:
        detail = f"stopped carrying {count(len(unchanged), 'state')} that never changed"
        yield note(node, "invariant-state", detail)


def _can_go(analysis: Analysis, state: ops.Carried) -> bool:
    # Optionals are unwrapped on the way through a body, so the two ends may differ in type.
    if ops.source(state.result) is not state.current or isinstance(
        state.current.type, ir.OptionalType
    ):
        return False
    if (
        analysis.opsets[""] < 14
        and analysis[state.initial].sequence
        and state.final.is_graph_output()
    ):
        return False  # Identity takes no sequence, and `replace` would need one.
    ends = [state.current, *([state.result, state.final] if state.final.uses() else [])]
    return not any(loop.loses_rank(analysis, end, state.initial) for end in ends)
