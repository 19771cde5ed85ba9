"""Moves data nearer to where it is used, and earlier than when. These passes work on one row."""

from collections.abc import Callable
from dataclasses import replace

from ... import symbolic as sym
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Block, Loop, Program, Statement
from ..ir.shapes import FIRST, LAST
from ..passes.simplify import defined_once, independent, simplify

SHORT_LOOP = 8
"""An inner loop with a constant trip count up to this is unrolled."""


def _reads_locals(x: Expr) -> bool:
    return any(buffer.kind == "local" for buffer, _ in x.loads())


def _counters(block: Block) -> set[sym.Symbol]:
    return {loop.counter.symbol for loop in program.walk(block) if isinstance(loop, Loop)}


def _copy_of(x: Expr, load: Expr, axes: Axes) -> tuple[Axes, Axes, Expr]:
    """The `axes` that `x` varies along, in the order of `load`; then new axes, and `x` on those."""
    used = [axis for i in (*load.args, x) for axis in axes if axis.symbol in i.symbols]
    free = tuple(dict.fromkeys(used))
    new = tuple(Axis.named(f"i{k}", axis.extent) for k, axis in enumerate(free))
    values = {old.symbol: axis.value for old, axis in zip(free, new, strict=True)}
    return free, new, expr.substitute(x, values)


def odd_pitch(length: int, itemsize: int) -> int:
    """A row length at which the elements of a column lie in different banks of shared memory."""
    per_word = max(4 // itemsize, 1)
    return (-(-length // per_word) | 1) * per_word


def _with_copies(row: Program, change: Callable[[Assign, list[Assign]], Assign]) -> Program:
    """Changes each step's assignments, and puts the copies that this asks for before the loop."""
    copies: list[Assign] = []
    body = program.map_assignments(row.loop.body, lambda assign: change(assign, copies))
    return replace(row, before=(*row.before, *copies), loop=replace(row.loop, body=body))


def weights_on_chip(row: Program, room: int) -> Program:
    """Copies the inputs that each step's reductions read into local buffers, up to `room` bytes."""
    counters = _counters(row.block)

    def change(assign: Assign, copies: list[Assign]) -> Assign:
        def stage(x: Expr) -> Expr:
            nonlocal room
            if x.op == "guard":
                return x
            if x.buffer is None or x.buffer.kind != "input":
                return expr.rebuild(x, list(map(stage, x.args)))
            free, axes, value = _copy_of(x, x, assign.axes + assign.reduce_axes)
            shape = [size for size in program.extents(free) if isinstance(size, int)]
            if not 0 < len(shape) == len(free) or x.symbols & counters or _reads_locals(x):
                return x
            if free[-1] in assign.reduce_axes and len(free) > 1:
                shape[-1] = odd_pitch(shape[-1], int(x.dtype.itemsize))
            buffer = Buffer(f"weights{len(copies)}", "local", x.dtype, tuple(shape))
            for copy in copies:
                if (copy.value, program.extents(copy.axes)) == (value, program.extents(axes)):
                    return copy.target[program.indices(free)]
            if not sym.le(buffer.nbytes + 16, room):
                return x
            room = sym.evaluate(room - buffer.nbytes - 16, {})
            copies.append(Assign(axes, buffer, program.indices(axes), value))
            return buffer[program.indices(free)]

        return replace(assign, value=stage(assign.value)) if assign.reduce_op else assign

    return _with_copies(row, change)


def weights_in_registers(row: Program, threads: int) -> tuple[Program, set[Buffer]]:
    """Where each thread works out one element of a product, it keeps that element's weights."""
    room = min(128, 65536 // threads - 64)
    steady = defined_once(row.before) - set(program.writes(row.loop.body))
    counters = _counters(row.block)
    private: set[Buffer] = set()

    def change(assign: Assign, copies: list[Assign]) -> Assign:
        every = {axis.symbol for axis in assign.axes + assign.reduce_axes}
        count, length = (
            sym.product(program.extents(axes)) for axes in (assign.axes, assign.reduce_axes)
        )
        if not assign.is_product or not (sym.le(threads // 4, count) and sym.le(count, threads)):
            return assign

        def keep(x: Expr) -> Expr:
            nonlocal room
            read = {buffer for buffer, _ in x.loads()}
            if not (read <= steady and every <= x.symbols and sym.le(length, room)):
                return x
            if x.symbols & counters or not read:
                return x
            room = sym.evaluate(room - length, {})
            buffer = Buffer(
                f"own{len(copies)}", "local", x.dtype, program.extents(assign.reduce_axes)
            )
            private.add(buffer)
            at = program.indices(assign.reduce_axes)
            copies.append(Assign(assign.axes, buffer, at, x, reduce_axes=assign.reduce_axes))
            return buffer[at]

        return replace(assign, value=expr.rebuild(assign.value, list(map(keep, assign.value.args))))

    return _with_copies(row, change), private


def streams(
    row: Program, admit: Callable[[Assign, Expr], bool]
) -> tuple[Program, tuple[Assign, ...]]:
    """Gives each load that follows from the step number an assignment, which can run steps ahead.

    `admit` is asked about each one, and told which load it is for.
    """
    step, counters = row.loop.counter.symbol, _counters(row.loop.body)
    found: dict[tuple[Expr, tuple[sym.Int, ...]], Assign] = {}

    def extract(x: Expr, path: Expr, axes: Axes) -> Expr:
        if x.op == "guard":
            condition, a, b = x.args
            if _reads_locals(condition):
                return x
            a, b = extract(a, path & condition, axes), extract(b, path & ~condition, axes)
            return expr.guard(condition, a, b)
        if x.buffer is None or x.buffer.kind != "input" or _reads_locals(x):
            return expr.rebuild(x, [extract(arg, path, axes) for arg in x.args])
        guarded = expr.guard(path, x)
        free, new, value = _copy_of(guarded, x, axes)
        if step not in x.symbols or (guarded.symbols & counters) - {a.symbol for a in free}:
            return x
        key = value, program.extents(free)
        if key not in found:
            buffer = Buffer(f"ahead{len(found)}", "local", x.dtype, key[1])
            assign = Assign(new, buffer, program.indices(new), value)
            if not admit(assign, x):
                return x
            found[key] = assign
        return found[key].target[program.indices(free)]

    def visit(statement: Statement, outer: Axes) -> Statement:
        if isinstance(statement, Assign):
            axes = outer + statement.axes + statement.reduce_axes
            return replace(statement, value=extract(statement.value, TRUE, axes))
        if isinstance(statement, Loop) and sym.le(statement.counter.extent, SHORT_LOOP):
            outer = (*outer, statement.counter)
        return program.with_blocks(statement, lambda block: tuple(visit(s, outer) for s in block))

    body: list[Statement] = []
    for statement in row.loop.body:
        known = len(found)
        changed = visit(statement, ())
        body += (*list(found.values())[known:], changed)
    return replace(row, loop=replace(row.loop, body=tuple(body))), tuple(found.values())


def early_products(row: Program, rows: Axes) -> tuple[Program, Program, list[Buffer]] | None:
    """Splits off the matrix products that need no state, for a launch that takes all steps at once.

    Gives that launch's program, the rest, and the buffers that pass from one to the other.
    """
    single = defined_once(row.block) - set(row.states)
    steady, changing = independent(row.before, single, program.writes(row.loop.body), set())
    free, _ = independent(row.loop.body, single, program.writes(changing), set())
    products = [assign for assign in program.assignments(free) if assign.is_product]
    if not products or row.loop.go != TRUE:
        return None
    outer = (row.loop.counter.index - expr.index(FIRST), *program.indices(rows))
    passed, written, read = [], [], {}
    for k, product in enumerate(products):
        result, at = product.target, (*outer, *product.at)
        shape = (LAST - FIRST, *program.extents(rows), *result.shape)
        passed.append(Buffer(f"early{k}", "input", result.dtype, shape))
        read[product] = Assign(product.axes, result, product.at, passed[k][at])
        written.append(
            Assign(product.axes, replace(passed[k], kind="output"), at, result[product.at])
        )
    loop = replace(row.loop, body=(*free, *written))
    early = replace(row, states=(), before=steady, loop=loop, after=())
    body = program.map_assignments(row.loop.body, lambda assign: read.get(assign, assign))
    return simplify(early), simplify(replace(row, loop=replace(row.loop, body=body))), passed
