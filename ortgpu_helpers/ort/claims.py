"""Which Loop and Scan nodes go through our helpers, and why the others do not."""

from .capi import api, values
from .state import Outcome, State, Target

FIRST_OPSETS = {"Loop": 1, "Scan": 9}


class StringLoopError(RuntimeError):
    """Beside the CUDA provider, which would take a loop that carries strings, and crash."""


def judge(node: int, op_type: str, owner: str, target: Target, state: State) -> Outcome:
    """`owner` is the provider that has the node already, if any."""
    name = api.get_text("Node_GetName", node)
    unfused = f"not fused: {state.unfused[name]}" if name in state.unfused else ""
    if problem := _problem(node, op_type, owner, target, state):
        return Outcome(name, op_type, "declined", "; ".join(filter(None, [problem, unfused])))
    return Outcome(name, op_type, "helpers", unfused or "fusion was not tried on it")


def _problem(node: int, op_type: str, owner: str, target: Target, state: State) -> str:
    problems = []
    if api.get_int("Node_GetSinceVersion", node) < FIRST_OPSETS[op_type]:
        problems.append("Scan of opset 8 has no helper slots")
    roles = {"Inputs": "input", "Outputs": "output", "ImplicitInputs": "outer value"}
    for function, role in roles.items():
        for value in filter(None, api.get_list(f"Node_Get{function}", node)):
            type_info = api.get("GetValueInfoTypeInfo", value)
            kind = values.read_type(type_info)
            if problem := kind if isinstance(kind, str) else values.unfit_type(kind):
                what = f"{role} {api.get_text('GetValueInfoName', value)!r}"
                if target.mode == "guest" and values.holds_strings(type_info):
                    raise StringLoopError(f"it crashes on a {op_type} whose {what} holds strings")
                problems.append(f"{what} is {problem}")
    if problems:
        return problems[0]
    if owner:
        return f"{owner} comes first in this session"
    on_a_bus = target.mode == "standalone" and target.device.is_cuda
    if on_a_bus and state.loops != "helpers":
        return (
            "with no CUDA provider its body runs on the CPU, so each iteration would cross the "
            "bus (install onnxruntime-gpu, or pass loops='helpers')"
        )
    return ""
