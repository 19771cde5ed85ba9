"""Holds the passes and analyses that a grid runs on a program before it plans the stages."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from ..analysis.dependence import Invariance
from ..analysis.matmul import widest_load
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer
from ..ir.program import Assign, Block, If, Program, Statement, all_axes
from ..ir.verify import checked
from ..passes.factor import factor_axes
from ..passes.realign import realign_matmul
from ..passes.simplify import inline_slices
from .division import sliced_matmul
from .sizes import VECTOR_BYTES, fixed_volume

_MIN_REALIGNED = 1 << 18  # weights. With fewer, aligned loads do not repay the extra statement.


def _rewrite_statements(loop_program: Program, rewrite: Callable[[Statement], Block]) -> Program:
    """Replace every statement, from the innermost out, by those that `rewrite` gives for it."""

    def visit(block: Block) -> Block:
        return tuple(new for old in block for new in rewrite(program.with_blocks(old, visit)))

    return loop_program.map(visit)


def _branch_to_guard(statement: Statement) -> Block:
    """Turn an If that only picks a single value into an assignment, as no stage can span an If.

    `if c: y = a else: y = b` becomes `y = guard(c, a, b)`.
    """
    match statement:
        case If(test, (Assign() as then,), (Assign() as otherwise,)):
            is_single = not (then.at or all_axes(then) or all_axes(otherwise))
            is_unconditional = then.predicate == otherwise.predicate == TRUE
            if then.target is otherwise.target and is_single and is_unconditional:
                return (replace(then, value=expr.guard(test, then.value, otherwise.value)),)
    return (statement,)


@checked
def with_plain_indices(loop_program: Program) -> Program:
    """Return the program with its operands indexed by bare axes, wherever that can be arranged.

    Only then can statements share a task. For example, `a[64 * h + d]` becomes `a[h, d]`.
    """
    return inline_slices(factor_axes(_rewrite_statements(loop_program, _branch_to_guard)))


@checked
def with_aligned_weights(loop_program: Program) -> Program:
    """Return the program with `realign_matmul` applied to its large products."""
    invariance, write_counts = Invariance(loop_program), Counter(program.writes(loop_program.block))

    def realign(statement: Statement) -> Block:
        if isinstance(statement, Assign) and write_counts[statement.target] == 1:
            product = sliced_matmul(statement, invariance)
            if product and fixed_volume(product.n + product.k) >= _MIN_REALIGNED:
                return realign_matmul(statement, product, VECTOR_BYTES)
        return (statement,)

    return _rewrite_statements(loop_program, realign)


def weight_bytes(loop_program: Program) -> int:
    """Return the bytes of the sliced weights in the loop, or before it if the loop is empty."""
    invariance, total = Invariance(loop_program), 0
    for assign in program.assignments(loop_program.loop.body or loop_program.before):
        product = sliced_matmul(assign, invariance)
        if product is None or not invariance.is_invariant(product.right):
            continue
        if weights := widest_load(product.right, all_axes(assign)):
            elements = fixed_volume(product.batch + product.n + product.k)
            total += elements * int(weights.dtype.itemsize)
    return total


def uniform_buffers(loop_program: Program) -> set[Buffer]:
    """Return the single values of which every block computes its own copy, in registers.

    They are those that steer a branch or a loop, those that are written more than once, as a state
    is, and the single values that these are computed from.
    """
    block = loop_program.block
    assigns = program.assignments(block)
    arrays = {assign.target for assign in assigns if assign.axes or assign.target.shape}
    operands = defaultdict[Buffer, list[Buffer]](list)  # of each single value
    for assign in assigns:
        if assign.target.kind == "local" and assign.target not in arrays:
            operands[assign.target] += program.reads((assign,))

    control = (statement for statement in program.walk(block) if not isinstance(statement, Assign))
    worklist = [buffer for statement in control for buffer, _ in program.loads(statement)]
    worklist += (buffer for buffer, count in Counter(program.writes(block)).items() if count > 1)
    uniform = set()
    while worklist:
        buffer = worklist.pop()
        if buffer in operands:
            uniform.add(buffer)
            worklist += operands.pop(buffer)
    return uniform
