"""What a grid does to a program, and finds out about it, before it plans the stages."""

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
from .division import fixed_part, sliced_matmul
from .fetch import VECTOR_BYTES

_LEAST_REALIGNED = 1 << 18  # weights


def _rewritten(loop_program: Program, change: Callable[[Statement], Block]) -> Program:
    def visit(block: Block) -> Block:
        return tuple(new for old in block for new in change(program.with_blocks(old, visit)))

    return loop_program.map(visit)


def _as_choice(old: Statement) -> Block:
    """An If that only picks a single value would part the stages round it."""
    match old:
        case If(test, (Assign() as a,), (Assign() as b,)) if a.target is b.target:
            if not a.at + all_axes(a) + all_axes(b) and a.predicate == b.predicate == TRUE:
                return (replace(a, value=expr.guard(test, a.value, b.value)),)
    return (old,)


@checked
def with_plain_indices(loop_program: Program) -> Program:
    return inline_slices(factor_axes(_rewritten(loop_program, _as_choice)))


@checked
def with_aligned_weights(loop_program: Program) -> Program:
    invariance, single = Invariance(loop_program), Counter(program.writes(loop_program.block))

    def change(old: Statement) -> Block:
        if isinstance(old, Assign) and single[old.target] == 1:
            product = sliced_matmul(old, invariance)
            if product and fixed_part(product.n + product.k) >= _LEAST_REALIGNED:
                return realign_matmul(old, product, VECTOR_BYTES)
        return (old,)

    return _rewritten(loop_program, change)


def weight_bytes(loop_program: Program) -> int:
    """Of the loop's products, or of those before it if it is empty."""
    invariance, total = Invariance(loop_program), 0
    for assign in program.assignments(loop_program.loop.body or loop_program.before):
        found = sliced_matmul(assign, invariance)
        if (
            found
            and invariance.is_invariant(found.right)
            and (load := widest_load(found.right, all_axes(assign)))
        ):
            total += fixed_part(found.batch + found.n + found.k) * int(load.dtype.itemsize)
    return total


def uniform_buffers(loop_program: Program) -> set[Buffer]:
    """The single values that steer the code or last, and those that they are made from."""
    assigns, counts = (
        program.assignments(loop_program.block),
        Counter(program.writes(loop_program.block)),
    )
    wide = {assign.target for assign in assigns if assign.axes or assign.target.shape}
    sources = defaultdict[Buffer, list[Buffer]](list)
    for assign in assigns:
        if assign.target.kind == "local" and assign.target not in wide:
            sources[assign.target] += program.reads((assign,))
    control = (found for found in program.walk(loop_program.block) if not isinstance(found, Assign))
    waiting = [buffer for found in control for buffer, _ in program.loads(found)]
    waiting += (buffer for buffer in counts if counts[buffer] > 1)
    found = set()
    while waiting:
        if (buffer := waiting.pop()) in sources:
            found.add(buffer)
            waiting += sources.pop(buffer)
    return found
