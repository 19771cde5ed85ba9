"""Cleans up a lowered program, in which the result of every node has a buffer of its own.

    loop t:
      for i: a[i] = exp(w[i])
      for i: b[i] = a[i] * x[t, i]
      for i: unused[i] = b[i] + 1
      for i: out[t, i] = tanh(b[i])

`unused` is *pruned*, as nothing needs it. `a` is *hoisted*, as it is the same in every step. `b` is
*inlined*, as each of its elements is read only once:

    for i: a[i] = exp(w[i])
    loop t:
      for i: out[t, i] = tanh(a[i] * x[t, i])

Only a buffer that one assignment writes completely is hoisted or inlined. Such buffers are called
`movable` here.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from dataclasses import replace
from functools import partial

from ... import symbolic as sym
from ..analysis.dependence import defined_once, split_invariant
from ..ir import expr, program
from ..ir.expr import MAX_INLINED_WEIGHT, Buffer, Expr
from ..ir.program import Assign, Block, If, Loop, Program, Statement, all_axes
from ..ir.verify import checked
from .in_place import in_place


@checked
def simplify(loop_program: Program) -> Program:
    """Return the program after pruning, hoisting, merging copies (see `in_place`) and inlining."""
    block = prune(loop_program.block)
    block = _hoist(block, defined_once(block))
    block = in_place(loop_program.with_block(block)).block
    block = prune(_inline(block, defined_once(block), _loaded_once(block), {}))
    written = set(program.writes(block))
    return replace(
        loop_program.with_block(block),
        states=tuple(state for state in loop_program.states if state in written),
        faults={flag: fault for flag, fault in loop_program.faults.items() if flag in written},
    )


@checked
def inline_slices(loop_program: Program) -> Program:
    """Inline each value of which elementwise statements read separate parts, as an LSTM's gates do.

        for i < 16: z[i] = a[i] + b[i]
        for i < 8: h[i] = tanh(z[i]) * sigmoid(z[i + 8])

    `z` has two loads, but together they read no more elements than it has. So this becomes

        for i < 8: h[i] = tanh(a[i] + b[i]) * sigmoid(a[i + 8] + b[i + 8])
    """
    block = loop_program.block
    elements_read = defaultdict[Buffer, sym.Int](int)
    for statement in program.walk(block):
        for buffer, _ in set(program.loads(statement)):
            if isinstance(statement, Assign) and not statement.reduce_op:
                elements_read[buffer] += statement.work
            else:
                elements_read[buffer] += 2 * buffer.size  # Any other reader counts as too many.
    read_once = {buffer for buffer, count in elements_read.items() if sym.le(count, buffer.size)}
    return loop_program.with_block(prune(_inline(block, defined_once(block), read_once, {})))


def prune(block: Block, roots: Iterable[Buffer] = ()) -> Block:
    """Return the block without its dead assignments, and without the branches that leaves empty.

    An assignment is dead if no output, fault, branch, loop or buffer in `roots` depends on it.
    """
    # Every local buffer starts as dead. It is listed with the buffers from which it is computed.
    dead: dict[Buffer, list[Buffer]] = {}
    needed = list(roots)
    for statement in program.walk(block):
        read = [buffer for buffer, _ in program.loads(statement)]
        if isinstance(statement, Assign) and statement.target.kind == "local":
            dead.setdefault(statement.target, []).extend(read)
        else:
            needed += read
    while needed:
        buffer = needed.pop()
        needed += dead.pop(buffer, [])

    def without_dead(block: Block) -> Block:
        kept: list[Statement] = []
        for old in block:
            statement = program.with_blocks(old, without_dead)
            if isinstance(statement, Assign) and statement.target in dead:
                continue
            if isinstance(statement, If) and not statement.then and not statement.otherwise:
                continue
            kept.append(statement)
        return tuple(kept)

    return without_dead(block)


def _hoist(block: Block, movable: Set[Buffer]) -> Block:
    """Move each loop's invariant assignments in front of that loop, the innermost loops first."""
    result: list[Statement] = []
    for old in block:
        statement = program.with_blocks(old, lambda inner: _hoist(inner, movable))
        if isinstance(statement, Loop):
            invariant, body = split_invariant(statement.body, movable, (), statement.varying)
            result += invariant
            statement = replace(statement, body=body)
        result.append(statement)
    return tuple(result)


def _loaded_once(block: Block) -> set[Buffer]:
    """Return the buffers with one load. Equal loads in a statement, as in `x * x`, count as one."""
    loads = Counter(
        buffer for statement in program.walk(block) for buffer, _ in set(program.loads(statement))
    )
    return {buffer for buffer, count in loads.items() if count == 1}


class _Definitions:
    """The assignments whose values may stand in for loads of their targets, at one point."""

    def __init__(self, assigns: Iterable[Assign]) -> None:
        self.by_target: dict[Buffer, Assign] = {}
        self._dependents: dict[Buffer, list[Buffer]] = defaultdict(list)
        for assign in assigns:
            self.add(assign)

    def add(self, assign: Assign) -> None:
        self.by_target[assign.target] = assign
        for buffer, _ in assign.value.loads():
            self._dependents[buffer].append(assign.target)

    def invalidate(self, overwritten: Buffer) -> None:
        """Forget the definitions that read a buffer, because its contents change."""
        for target in self._dependents.pop(overwritten, ()):
            self.by_target.pop(target, None)

    def copies_read_by(self, statement: Statement) -> dict[Buffer, Assign]:
        """Return the definitions without arithmetic whose targets the statement reads."""
        return {
            buffer: self.by_target[buffer]
            for buffer in program.reads([statement])
            if buffer in self.by_target and not self.by_target[buffer].value.operations
        }


def _inline(
    block: Block, movable: Set[Buffer], read_once: Set[Buffer], outer: dict[Buffer, Assign]
) -> Block:
    """Replace loads with the values that define them, where that repeats no costly work.

    A value with arithmetic is inlined only within its own block, if it is cheap or `read_once`. A
    mere copy is also inlined into nested blocks, which get such definitions as `outer`. The
    assignments that this makes dead are left for `prune`.
    """
    definitions = _Definitions(outer.values())
    result: list[Statement] = []
    for statement in block:
        for overwritten in set(program.writes([statement])) - movable:
            definitions.invalidate(overwritten)
        if isinstance(statement, Assign):
            statement = _expand_loads(statement, definitions.by_target)
            is_worthwhile = statement.target in read_once or _is_cheap(statement)
            if statement.target in movable and not statement.reduce_op and is_worthwhile:
                definitions.add(statement)
        else:
            copies = definitions.copies_read_by(statement)
            statement = program.with_blocks(
                statement, partial(_inline, movable=movable, read_once=read_once, outer=copies)
            )
        result.append(statement)
    return tuple(result)


def _is_cheap(assign: Assign) -> bool:
    """Return whether computing the value again in each reader costs less than storing it.

    That holds for a copy, and for one operation on smaller operands, such as `a[i] * b[j]`.
    """
    value = assign.value
    if not value.operations:
        return True
    if value.operations > 1 or value.op not in ("add", "sub", "mul"):
        return False
    axes = {axis.symbol for axis in assign.axes}
    return len(axes) > 1 and not any(axes <= operand.symbols for operand in value.args)


def _expand_loads(assign: Assign, definitions: dict[Buffer, Assign]) -> Assign:
    """Return the assignment with the value of a definition in place of each load that suits it."""
    axes = {axis.symbol for axis in all_axes(assign)}

    def expand(load: Expr) -> Expr:
        definition = definitions.get(load.buffer) if load.buffer else None
        if definition is None or definition.value.weight > MAX_INLINED_WEIGHT:
            return load
        at = [i.symbolic for i in load.args if i.symbolic is not None]
        if len(at) < len(load.args):
            return load  # An index that comes from the data cannot go into a formula.
        if definition.value.operations and not axes <= load.symbols:
            return load  # The load is broadcast, so the arithmetic would be repeated.
        places = dict(zip((axis.symbol for axis in definition.axes), at, strict=True))
        value = expr.substitute(definition.value, places)
        if assign.is_product and not program.is_affine(value, all_axes(assign)):
            return load  # The fast kernels for products need operands with fixed strides.
        return value

    if not any(buffer in definitions for buffer, _ in program.loads(assign)):
        return assign
    return program.map_expressions(assign, lambda x: expr.transform(x, expand))
