"""The `invariant-state` rule has a body read a state that never changes from outside the loop.

    w = w0
    for i in range(n):              for i in range(n):
        h = MatMul(h, w)      ->        h = MatMul(h, w0)
        w = Identity(w)

The state is then dead, and `hoist` can see that work on it is the same in every iteration.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..records import Rewrite, count, note


def capture(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Use the initial value of each unchanging state, both within the loop and after it."""
    invariants = [state for state in ops.Ports(loop_node).states if _can_capture(analysis, state)]
    invariants = invariants[: len(loop_node.outputs) - 1]  # One output stays, and so the loop does.
    for state in invariants:
        loop.replace(analysis, state.current, state.initial)
        loop.replace(analysis, state.final, state.initial)
    if invariants:
        detail = f"stopped carrying {count(len(invariants), 'state')} that never changed"
        yield note(loop_node, "invariant-state", detail)


def _can_capture(analysis: Analysis, state: ops.Carried) -> bool:
    """Return whether a state never changes, and its initial value can stand for it everywhere."""
    if ops.source(state.result) is not state.current:
        return False
    if isinstance(state.current.type, ir.OptionalType):
        return False  # It is unwrapped on its way through the body, so its two ends differ in type.
    is_output_list = analysis[state.initial].sequence and state.final.is_graph_output()
    if is_output_list and analysis.opsets[""] < 14:
        return False  # `loop.replace` would need an Identity, which takes no list before opset 14.
    replaced = [state.current]
    if state.final.uses():
        replaced += [state.result, state.final]
    return not any(loop.loses_rank(analysis, value, state.initial) for value in replaced)
