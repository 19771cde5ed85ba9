"""Decides whether our provider claims a Loop or Scan node that was not fused.

A claimed node runs on ONNX Runtime's own kernel, with our helpers in its slots. Any other is
declined, and left to the next provider. The result is an `Outcome` for the session's report.
"""

from .capi import api, values
from .state import Outcome, State, Target

FIRST_OPSETS = {"Loop": 1, "Scan": 9}
"""The oldest opset in which each operator's kernel has slots for a helper."""

_ROLES = {
    "Node_GetInputs": "input",
    "Node_GetOutputs": "output",
    "Node_GetImplicitInputs": "outer value",
}


class StringLoopError(RuntimeError):
    """A loop carries strings, and the session's CUDA provider would take it and crash."""


def decide(node: int, op_type: str, owner: str, target: Target, state: State) -> Outcome:
    """Return how a node will run. `owner` is the provider that has already claimed it, if any."""
    name = api.get_text("Node_GetName", node)
    not_fused = f"not fused: {state.unfused[name]}" if name in state.unfused else ""
    reason = _reason_to_decline(node, op_type, owner, target, state)
    if not reason:
        return Outcome(name, op_type, "helpers", not_fused or "fusion was not tried on it")
    return Outcome(name, op_type, "declined", f"{reason}; {not_fused}" if not_fused else reason)


def _reason_to_decline(node: int, op_type: str, owner: str, target: Target, state: State) -> str:
    """Return why our helpers should not run a node, or nothing if they should."""
    unmovable = _unmovable_values(node, op_type, target)  # This comes first, as it may raise.
    if api.get_int("Node_GetSinceVersion", node) < FIRST_OPSETS[op_type]:
        return "Scan of opset 8 has no helper slots"
    if unmovable:
        return unmovable[0]
    if owner:
        return f"{owner} comes first in this session"
    if target.mode == "standalone" and target.device.is_cuda and state.loops != "helpers":
        return (
            "with no CUDA provider its body runs on the CPU, so each iteration would cross the "
            "bus (install onnxruntime-gpu, or pass loops='helpers')"
        )
    return ""


def _unmovable_values(node: int, op_type: str, target: Target) -> list[str]:
    """Describe each value of a node that is not a tensor of a plain type.

    Beside the CUDA provider, raise `StringLoopError` if one of them holds strings.
    """
    descriptions = []
    for function, role in _ROLES.items():
        for value in filter(None, api.get_list(function, node)):
            type_info = api.get("GetValueInfoTypeInfo", value)
            problem = values.why_not_plain(values.read_type(type_info))
            if not problem:
                continue
            label = f"{role} {api.get_text('GetValueInfoName', value)!r}"
            if target.mode == "guest" and values.holds_strings(type_info):
                raise StringLoopError(f"it crashes on a {op_type} whose {label} holds strings")
            descriptions.append(f"{label} is {problem}")
    return descriptions
