"""Keeps float16 intermediates in float32, as ORT's CPU provider does.

That provider computes a float16 model in float32, and rounds only what leaves a graph. So a model
may square 300 and take the root, although float16 ends at 65,504. Before, with `v` in float16:

    v[i] = f16(f32(x[i]) * f32(x[i]))
    out[i] = f16(sqrt(f32(v[i])))

After, with `v` in float32:

    v[i] = f32(x[i]) * f32(x[i])
    out[i] = f16(sqrt(v[i]))

States and outputs are still rounded, and so is a value that is marked as `rounded`.
"""

from collections import Counter
from dataclasses import replace

from ..ir import expr, program
from ..ir.expr import FLOAT, FLOAT16, Buffer, Expr
from ..ir.program import Assign, Block, Loop, Program, Statement
from ..ir.verify import checked


@checked
def promote_float16(loop_program: Program) -> Program:
    """Return the program with its computed float16 temporaries, and their casts, in float32."""
    if not _uses_float16(loop_program.block):
        return loop_program
    temporaries = _computed_temporaries(loop_program.block)
    promoted = {buffer: replace(buffer, dtype=FLOAT) for buffer in temporaries}

    def unrounded(x: Expr) -> Expr:
        """Return a float16 expression in float32, without the rounding that made it."""
        if x.op == "cast":
            return expr.cast(rewritten(x.args[0]), FLOAT)
        if x.op in ("where", "guard"):
            condition, a, b = x.args
            return expr.where(rewritten(condition), unrounded(a), unrounded(b), x.op)
        if x.buffer is not None and x.buffer in promoted:
            return promoted[x.buffer][map(rewritten, x.args)]
        return expr.cast(rewritten(x), FLOAT)

    def rewritten(x: Expr) -> Expr:
        """Return an expression of the same type, which rounds only where it must give float16."""
        if x.op == "cast" and x.args[0].dtype == FLOAT16:
            return expr.cast(unrounded(x.args[0]), x.dtype)
        if x.buffer in promoted:
            return expr.cast(unrounded(x), FLOAT16)
        return expr.rebuild(x, [rewritten(arg) for arg in x.args])

    def rewritten_statement(old: Statement) -> Statement:
        new = program.with_blocks(program.map_expressions(old, rewritten), rewritten_block)
        if isinstance(old, Assign) and isinstance(new, Assign) and old.target in promoted:
            return replace(new, target=promoted[old.target], value=unrounded(old.value))
        return new

    def rewritten_block(old: Block) -> Block:
        return tuple(map(rewritten_statement, old))

    return loop_program.with_block(rewritten_block(loop_program.block))


def _uses_float16(block: Block) -> bool:
    expressions = (x for statement in program.walk(block) for x in statement.expressions)
    return any(node.dtype == FLOAT16 for x in expressions for node in x.nodes())


def _carried_buffers(block: Block) -> set[Buffer]:
    """Return the buffers that are written both inside and outside a loop of the model."""
    writes = Counter(program.writes(block))
    carried: set[Buffer] = set()
    for loop in program.walk(block):
        if isinstance(loop, Loop) and not loop.is_within_operator:
            inside = Counter(program.writes(loop.body))
            carried.update(buffer for buffer, count in inside.items() if count < writes[buffer])
    return carried


def _computed_temporaries(block: Block) -> set[Buffer]:
    """Return the float16 locals that hold results of arithmetic, and that no loop carries."""
    carried = _carried_buffers(block)
    computed: set[Buffer] = set()

    def is_computed(x: Expr) -> bool:
        """Return whether a float16 value may have been rounded from a wider one."""
        if x.op in ("where", "guard"):
            return any(map(is_computed, x.args[1:]))
        return x.op == "cast" or x.buffer in computed

    for assign in program.assignments(block):
        target = assign.target
        is_temporary = target.kind == "local" and target not in carried
        if is_temporary and target.dtype == FLOAT16 and is_computed(assign.value):
            computed.add(target)
    return computed
