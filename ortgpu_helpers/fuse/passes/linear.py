"""Finds loops in which each element of state becomes `a * state + b`, with no state in `a` or `b`.

Many such steps in a row are again of that form, so runs of steps can be computed side by side and
combined afterwards. The *slope* of a value is the factor by which it depends on the state that a
run started with. From the step

    for i: state[i] = a[t, i] * state[i] + b[t, i]
    for i: out[t, i] = tanh(state[i])

this module makes the step

    for i: state_slope[i] = a[t, i] * state_slope[i] + 0
    for i: state[i] = a[t, i] * state[i] + b[t, i]

Start `state_slope` as 1 and `state` as 0, and take some steps. The original steps would then have
taken any state `s` to `state_slope * s + state`.
"""

from dataclasses import replace

from ..ir import expr, program
from ..ir.expr import DOUBLE, FLOAT, TRUE, Buffer, Expr, Index
from ..ir.program import Assign, Block, NotFusable, Program, Statement
from .simplify import prune

_NOT_LINEAR = "its state is not float32 or float64, or does not become a * state + b"


def with_slopes(row: Program) -> tuple[Block, dict[Buffer, Buffer]]:
    """Return a step that updates only the states and their slopes, and each state's slope buffer.

    Raise `NotFusable` if the loop is not of the form that this module describes.
    """
    body = program.assignments(row.loop.body)
    carried = [state for state in row.states if state in program.reads(body)]
    has_control_flow = row.loop.go != TRUE or tuple(body) != row.loop.body
    if not carried or has_control_flow:
        raise NotFusable("it has no state, or has branches or inner loops, or may stop early")
    slopes = {state: _slope_buffer(state) for state in carried}
    state_behind = {state: state for state in carried}  # Each buffer may depend on only one state.
    step: list[Statement] = []
    local = tuple(assign for assign in body if assign.target.kind == "local")
    for assign in program.assignments(prune(local, carried)):
        target = assign.target
        read = program.reads((assign,))
        states_read = {state_behind[buffer] for buffer in read if buffer in state_behind}
        if states_read or target in state_behind:
            state = state_behind.setdefault(target, next(iter(states_read), target))
            mixes_states = bool(states_read - {state})
            if mixes_states or not _is_elementwise_float(assign, state):
                raise NotFusable(_NOT_LINEAR)
            slope = _slope(assign.value, slopes, assign.at) or expr.const(0, target.dtype)
            slopes.setdefault(target, _slope_buffer(target))
            step.append(replace(assign, target=slopes[target], value=slope))
        step.append(assign)
    return tuple(step), {state: slopes[state] for state in carried}


def _slope_buffer(buffer: Buffer) -> Buffer:
    return replace(buffer, name=f"{buffer.name}_slope")


def _is_elementwise_float(assign: Assign, state: Buffer) -> bool:
    """Return whether the assignment makes one float32 or float64 for each element of the state."""
    return (
        assign.at == program.indices(assign.axes)
        and assign.predicate == TRUE
        and not assign.reduce_op
        and program.extents(assign.axes) == state.shape
        and assign.target.dtype in (FLOAT, DOUBLE)
    )


def _slope(x: Expr, slopes: dict[Buffer, Buffer], at: Index) -> Expr | None:
    """Return the slope of an expression, or None if it does not depend on the state.

    Raise `NotFusable` if it is not linear, or if it reads the state at another index than `at`.
    """
    if x.buffer is not None and x.buffer in slopes and x.args == at:
        return slopes[x.buffer][at]
    arg_slopes = [_slope(arg, slopes, at) for arg in x.args]
    if not any(arg_slopes) and x.buffer not in slopes:
        return None
    zero = expr.const(0, x.dtype)
    match x.op, arg_slopes:
        case ("add" | "sub" | "neg", _):
            return expr.rebuild(x, [slope or zero for slope in arg_slopes])
        case ("mul" | "div", [Expr() as slope, None]):
            return expr.rebuild(x, [slope, x.args[1]])
        case ("mul", [None, Expr() as slope]):
            return x.args[0] * slope
        case ("where" | "guard", [None, a, b]):
            return expr.where(x.args[0], a or zero, b or zero, x.op)
    raise NotFusable(_NOT_LINEAR)
