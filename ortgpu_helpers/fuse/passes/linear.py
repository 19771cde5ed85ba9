"""Finds loops in which each element of state becomes `a * state + b`, with no state in a or b."""

from dataclasses import replace

from ..ir import expr, program
from ..ir.expr import DOUBLE, FLOAT, TRUE, Buffer, Expr, Index
from ..ir.program import Block, NotFusable, Program, Statement
from .simplify import prune

_WHY = "its state is not float32 or float64, or does not become a * state + b"


def with_slopes(row: Program) -> tuple[Block, dict[Buffer, Buffer]]:
    """The part of a step that makes the states, and a buffer for each that is multiplied by its a.

    So any run of steps takes a state s to `slope * s + state`, if they start as 1 and 0.
    """
    body = program.assignments(row.loop.body)
    carried = [state for state in row.states if state in program.reads(body)]
    if not carried or row.loop.go != TRUE or tuple(body) != row.loop.body:
        raise NotFusable("it has no state, or has branches or inner loops, or may stop early")
    slopes = {state: replace(state, name=f"{state.name}_slope") for state in carried}
    sources = {state: state for state in carried}
    found: list[Statement] = []
    local = tuple(assign for assign in body if assign.target.kind == "local")
    for assign in program.assignments(prune(local, carried)):
        target, own = assign.target, program.indices(assign.axes)
        used = {sources[buffer] for buffer in program.reads((assign,)) if buffer in sources}
        if used or target in sources:
            source = sources.setdefault(target, next(iter(used), target))
            plain = assign.at == own and assign.predicate == TRUE and not assign.reduce_op
            covers_state = program.extents(assign.axes) == source.shape
            if (
                used - {source}
                or not (plain and covers_state)
                or target.dtype not in (FLOAT, DOUBLE)
            ):
                raise NotFusable(_WHY)
            slope = _slope(assign.value, slopes, own) or expr.const(0, target.dtype)
            slopes.setdefault(target, replace(target, name=f"{target.name}_slope"))
            found.append(replace(assign, target=slopes[target], value=slope))
        found.append(assign)
    return tuple(found), {state: slopes[state] for state in carried}


def _slope(x: Expr, slopes: dict[Buffer, Buffer], own: Index) -> Expr | None:
    """`None` for what is free of the state."""
    if x.buffer is not None and x.buffer in slopes and x.args == own:
        return slopes[x.buffer][own]
    found = [_slope(arg, slopes, own) for arg in x.args]
    if not any(found) and x.buffer not in slopes:
        return None
    zero = expr.const(0, x.dtype)
    match x.op, found:
        case ("add" | "sub" | "neg", _):
            return expr.rebuild(x, [slope or zero for slope in found])
        case ("mul" | "div", [Expr() as slope, None]):
            return expr.rebuild(x, [slope, x.args[1]])
        case ("mul", [None, Expr() as slope]):
            return x.args[0] * slope
        case ("where" | "guard", [None, a, b]):
            return expr.where(x.args[0], a or zero, b or zero, x.op)
    raise NotFusable(_WHY)
