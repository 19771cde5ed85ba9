"""Finds the axes along which a loop falls into independent rows, and writes the code of one row."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axes, Axis, Block, Program, Statement
from ..ir.shapes import typical, varies
from ..ir.verify import checked

# A statement without some row axis is repeated by every row. It may have this much work:
_REPEATED_EACH_STEP = 64
_REPEATED_ONCE = 1 << 18

Family = Hashable


class _AxisClasses:
    """Axes that index each other unchanged, of statements and of local buffers, form a family."""

    def __init__(self, block: Block) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self.assigns = program.assignments(block)
        self.extents: dict[Family, Int] = {}
        mixed = [member for statement in program.walk(block) for member in self._join(statement)]
        self._mixed = {self.of(member) for member in mixed}
        for assign in self.assigns:
            found = self.along(assign)
            self._mixed.update(family for family in found if found.count(family) > 1)
            self.extents.update(zip(found, program.extents(assign.axes), strict=True))
        # A row lasts for the whole loop, so their number cannot follow the step.
        self._mixed.update(family for family, extent in self.extents.items() if varies(extent))

    def of(self, member: Hashable) -> Family:
        while (parent := self._parent.setdefault(member, member)) != member:
            self._parent[member] = member = self._parent[parent]
        return member

    def merge(self, member: Hashable, into: Hashable) -> None:
        self._parent[self.of(member)] = self.of(into)

    def along(self, assign: Assign) -> list[Family]:
        return [self.of((id(assign), k)) for k in range(len(assign.axes))]

    def separate(self, assign: Assign) -> list[Family]:
        """Those of its families along which no value is ever reduced, shifted or gathered."""
        return [family for family in self.along(assign) if family not in self._mixed]

    def _join(self, statement: Statement) -> list[Hashable]:
        """Returns the members along which this statement mixes elements."""
        mixed: list[Hashable] = []
        accesses = list(program.loads(statement))
        own: dict[tuple[Expr, Int], Hashable] = {}
        if isinstance(statement, Assign):
            own = {(a.index, a.extent): (id(statement), k) for k, a in enumerate(statement.axes)}
            accesses.append((statement.target, statement.at))
            if statement.target.kind == "local":  # A row cannot fill only its part of a whole.
                filled = {*zip(statement.at, statement.target.shape, strict=True)}
                mixed += (member for pair, member in own.items() if pair not in filled)
            elif statement.target.kind != "fault":
                mixed += (member for (i, _), member in own.items() if i not in statement.at)
        for buffer, at in accesses:
            for k, pair in enumerate(zip(at, buffer.shape, strict=True)):
                if buffer.kind == "local" and pair in own:
                    self.merge((buffer, k), own[pair])
                elif buffer.kind == "local":
                    mixed.append((buffer, k))
        return mixed

    def work_apart_from(self, assign: Assign, rows: list[Family]) -> Int:
        rest = (self.extents[family] for family in self.along(assign) if family not in rows)
        return sym.product((*rest, *program.extents(assign.reduce_axes)))


def _choose(whole: Program, families: _AxisClasses, leading_only: bool) -> list[Family]:
    def promise(assign: Assign) -> tuple[int, bool]:
        rows = sym.product(families.extents[family] for family in families.separate(assign))
        return typical(rows), assign.target.kind == "output"

    stepping = program.assignments(whole.loop.body)
    if not stepping:
        return []
    widest = max(stepping, key=promise)
    rows = families.separate(widest)
    if leading_only:
        leading = [row for k, row in enumerate(rows) if families.along(widest)[k] == row]
        rows = leading or rows[:1]
    # Recurrences that run side by side without meeting share their rows, if they have as many.
    for other in dict.fromkeys(f for assign in families.assigns for f in families.separate(assign)):
        for row in rows:
            if families.extents[other] == families.extents[row] and not any(
                {other, row} <= {*families.along(assign)} for assign in families.assigns
            ):
                families.merge(other, row)
                break
    each_step = {id(assign) for assign in stepping}

    def affordable(row: Family) -> bool:
        works = [(assign, families.work_apart_from(assign, rows)) for assign in families.assigns]
        usual = max(typical(work) for assign, work in works if row in families.along(assign))
        limits = max(usual, _REPEATED_ONCE), max(usual, _REPEATED_EACH_STEP)
        return all(
            row in families.along(assign)
            or (isinstance(work, int) and work <= limits[id(assign) in each_step])
            for assign, work in works
        )

    while (kept := list(filter(affordable, rows))) != rows:
        rows = kept
    return rows


@checked
def split(whole: Program, leading_only: bool) -> tuple[Axes, Program]:
    """The row axes, and the program of one row, whose local buffers have lost those axes.

    With `leading_only`, no row axis follows another kind, so each row's elements lie together.
    """
    families = _AxisClasses(whole.block)
    chosen = _choose(whole, families, leading_only)
    rows = {row: Axis.named(f"r{k}", families.extents[row]) for k, row in enumerate(chosen)}
    kept: dict[Buffer, list[int]] = defaultdict(list)
    narrowed: dict[Buffer, Buffer] = {}
    for buffer in program.buffers(whole.block):
        if buffer.kind == "local":
            kept[buffer] += (
                k for k, _ in enumerate(buffer.shape) if families.of((buffer, k)) not in rows
            )
            narrowed[buffer] = replace(buffer, shape=tuple(buffer.shape[k] for k in kept[buffer]))

    def narrow(x: Expr) -> Expr:
        if x.buffer is None or x.buffer not in narrowed:
            return x
        return narrowed[x.buffer][(x.args[k] for k in kept[x.buffer])]

    def localise(statement: Statement) -> Statement:
        if not isinstance(statement, Assign):
            return program.map_expressions(statement, lambda x: expr.transform(x, narrow))
        along = families.along(statement)
        axes, _ = program.space(tuple(families.extents[f] for f in along if f not in rows))
        unused = iter(axes)
        renamed = {
            axis.symbol: (rows[family] if family in rows else next(unused)).value
            for axis, family in zip(statement.axes, along, strict=True)
        }
        assign = program.map_expressions(
            statement, lambda x: expr.substitute(expr.transform(x, narrow), renamed)
        )
        place, when = narrow(assign.target[assign.at]), assign.predicate
        if assign.target.kind == "output":  # Of the rows that repeat it, the first writes it.
            when &= expr.every(rows[row].index.equals(0) for row in rows if row not in along)
        return replace(
            assign, axes=axes, target=place.buffer or assign.target, at=place.args, predicate=when
        )

    def visit(block: Block) -> Block:
        return tuple(program.with_blocks(localise(statement), visit) for statement in block)

    states = tuple(narrowed[state] for state in whole.states)
    row = replace(whole.with_block(visit(whole.block)), states=states, rows=tuple(rows.values()))
    return row.rows, row
