"""Lowering stores every result. These passes hoist, inline and drop what they can."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ... import symbolic as sym
from ..analysis.dependence import defined_once, split_invariant
from ..ir import expr, program
from ..ir.expr import LONGEST_EXPRESSION, Buffer, Expr
from ..ir.program import Assign, Block, If, Loop, Program, Statement
from ..ir.verify import checked
from .in_place import in_place


@checked
def simplify(loop_program: Program) -> Program:
    block = prune(loop_program.block)
    block = in_place(loop_program.with_block(_hoist(block, defined_once(block)))).block
    block = prune(_inline(block, defined_once(block), _uses(block), {}))
    live = set(program.writes(block))
    return replace(
        loop_program.with_block(block),
        states=tuple(state for state in loop_program.states if state in live),
        faults={flag: fault for flag, fault in loop_program.faults.items() if flag in live},
    )


def _uses(block: Block) -> Counter[Buffer]:
    """An element that one statement reads twice, as for its square, counts once."""
    return Counter(b for found in program.walk(block) for b, _ in set(program.loads(found)))


def prune(block: Block, roots: Iterable[Buffer] = ()) -> Block:
    """Drops assignments that no output, fault, branch, loop or buffer in `roots` depends on."""
    sources: dict[Buffer, list[Buffer]] = {}
    waiting = list(roots)
    for statement in program.walk(block):
        read = [buffer for buffer, _ in program.loads(statement)]
        if isinstance(statement, Assign) and statement.target.kind == "local":
            sources.setdefault(statement.target, []).extend(read)
        else:
            waiting += read
    while waiting:
        waiting += sources.pop(waiting.pop(), [])

    def keep(block: Block) -> Block:
        return tuple(
            statement
            for statement in (program.with_blocks(old, keep) for old in block)
            if not (isinstance(statement, Assign) and statement.target in sources)
            and not (isinstance(statement, If) and not statement.then + statement.otherwise)
        )

    return keep(block)


def _hoist(block: Block, single: set[Buffer]) -> Block:
    result: list[Statement] = []
    for old in block:
        statement = program.with_blocks(old, lambda inner: _hoist(inner, single))
        if isinstance(statement, Loop):
            invariant, body = split_invariant(statement.body, single, (), statement.varying)
            result += invariant
            statement = replace(statement, body=body)
        result.append(statement)
    return tuple(result)


def _inline(
    block: Block, single: set[Buffer], uses: Counter[Buffer], outer: dict[Buffer, Assign]
) -> Block:
    """Inlines mere copies anywhere, and other values where each element is then computed once."""
    defined = dict(outer)
    readers: dict[Buffer, list[Buffer]] = defaultdict(list)
    for target, assign in outer.items():
        for buffer, _ in assign.value.loads():
            readers[buffer].append(target)
    result: list[Statement] = []
    for statement in block:
        for overwritten in set(program.writes([statement])) - single:
            for target in readers.pop(overwritten, ()):
                defined.pop(target, None)
        if isinstance(statement, Assign):
            statement = _expand(statement, defined)
            cheap = uses[statement.target] == 1 or _is_cheap(statement)
            if statement.target in single and not statement.reduce_op and cheap:
                defined[statement.target] = statement
                for buffer, _ in statement.value.loads():
                    readers[buffer].append(statement.target)
        else:
            wanted = filter(defined.__contains__, program.reads([statement]))
            copies = {to: defined[to] for to in wanted if not defined[to].value.operations}
            statement = program.with_blocks(
                statement, partial(_inline, single=single, uses=uses, outer=copies)
            )
        result.append(statement)
    return tuple(result)


def _is_cheap(assign: Assign) -> bool:
    """A copy, or one operation on values that are far fewer than its results."""
    value, own = assign.value, {axis.symbol for axis in assign.axes}
    smaller = all(not own <= x.symbols for x in value.args)
    return not value.operations or (
        value.operations == 1 and value.op in ("add", "sub", "mul") and len(own) > 1 and smaller
    )


def _expand(assign: Assign, defined: dict[Buffer, Assign]) -> Assign:
    own = {axis.symbol for axis in assign.axes + assign.reduce_axes}

    def expand(x: Expr) -> Expr:
        source = defined.get(x.buffer) if x.buffer else None
        at = [i.symbolic for i in x.args if i.symbolic is not None]
        if source is None or len(at) < len(x.args) or source.value.weight > LONGEST_EXPRESSION:
            return x
        if source.value.operations and not own <= x.symbols:
            return x
        places = dict(zip((axis.symbol for axis in source.axes), at, strict=True))
        found = expr.substitute(source.value, places)
        plain = not assign.is_product or program.is_affine(found, assign.axes + assign.reduce_axes)
        return found if plain else x

    if not any(buffer in defined for buffer, _ in program.loads(assign)):
        return assign
    return program.map_expressions(assign, lambda x: expr.transform(x, expand))


@checked
def inline_slices(loop_program: Program) -> Program:
    """Inlines values of which elementwise statements each take a part, as an LSTM's gates do."""
    single, taken = defined_once(loop_program.block), defaultdict[Buffer, sym.Int](int)
    for found in program.walk(loop_program.block):
        for buffer, _ in set(program.loads(found)):
            if isinstance(found, Assign) and not found.reduce_op:
                taken[buffer] += found.work
            else:
                taken[buffer] += 2 * buffer.size
    uses = Counter({buffer: 2 - sym.le(count, buffer.size) for buffer, count in taken.items()})
    return loop_program.with_block(prune(_inline(loop_program.block, single, uses, {})))
