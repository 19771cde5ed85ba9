"""The candidates for a loop on the CPU, and what ORT's own kernels would take instead."""

import math
from collections.abc import Sequence, Set
from functools import cached_property
from weakref import WeakKeyDictionary

from ... import symbolic as sym
from .. import cpu_cost
from ..backend import Backend, Candidate, Lowered
from ..ir import program
from ..ir.program import Program
from ..ir.shapes import INNER, TYPICAL, Values, value
from ..kernel import KernelSource
from ..passes import rows
from ..passes.in_place import in_place
from ..passes.promote_float16 import promote_float16
from ..passes.resumable import resumable
from ..passes.tiling import TiledAxis
from .processor import Processor
from .render import SCOPE, render
from .schedule import TileSchedule
from .tiles import tile_rows

_FEW_USES = 4
_USUAL_SIZES = (1, 2, 4, 8, 16, 64, 1024)


class _Tiled(Candidate):
    scope = SCOPE

    def __init__(
        self, name: str, loop_program: Program, schedule: TileSchedule, threads: int
    ) -> None:
        self.name, self._program, self._schedule, self._threads = (
            name,
            loop_program,
            schedule,
            threads,
        )

    def seconds(self, values: Values) -> float:
        """On one thread, so that the choice, and with it each result, is the same on any number."""
        return self._schedule.cycles(values) / cpu_cost.HERTZ

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return render(self._program, self._schedule, self._threads)

    def __str__(self) -> str:
        return str(self._schedule)


class _Prepared:
    """What all of a program's candidates start from."""

    def __init__(self, loop_program: Program) -> None:
        self.loop_program = resumable(in_place(promote_float16(loop_program), every_copy=True))
        self.rows, self.row = (
            ((), self.loop_program)
            if loop_program.loop.growing
            else rows.split(self.loop_program, leading_only=False)
        )
        assigns = program.assignments(loop_program.loop.body)
        self.factors = {*program.reads([assign for assign in assigns if assign.is_product])}
        sizes = (n for a in assigns for n in program.extents(a.axes + a.reduce_axes))
        invariant = {size.symbol for size in loop_program.loop.growing if size.step == 0}
        self.widths = sorted(
            {s.name for n in sizes for s in sym.symbols(n) if s.below is None or s in invariant}
        )
        """The sizes on which the shape of a step's work depends."""
        self.found: dict[object, dict[str, Candidate | str]] = {}


class CpuBackend(Backend):
    alignment = 1

    def __init__(self, processor: Processor, threads: int) -> None:
        self._processor, self._threads = processor, threads
        self._prepared = WeakKeyDictionary[Lowered, _Prepared]()

    def candidates(
        self, lowered: Lowered, values: Values, constants: Set[int]
    ) -> dict[str, Candidate | str]:
        if lowered not in self._prepared:
            self._prepared[lowered] = _Prepared(lowered.program)
        prepared = self._prepared[lowered]
        # Runs of like sizes share their candidates, and so their code.
        usual = {name: _usual(values[name]) for name in prepared.widths}
        empty = any(value(axis.extent, values) == 0 for axis in prepared.rows)
        if (key := (*usual.values(), empty, frozenset(constants))) not in prepared.found:
            usual = {**dict.fromkeys([*values, "keep"], TYPICAL), str(INNER): 8, **usual}
            loop_program = lowered.program
            weights = {
                x for k, x in enumerate(loop_program.inputs) if k in constants
            } & prepared.factors
            tiled_axes = [] if empty else tile_rows(prepared.rows)
            ways: dict[str, TiledAxis | None] = {"vectors inside rows": None}
            ways |= {f"vectors across row axis {k}": tiled for k, tiled in enumerate(tiled_axes)}
            start = prepared.row if tiled_axes else prepared.loop_program
            prepared.found[key] = {
                name: _Tiled(
                    name,
                    loop_program,
                    TileSchedule(start, tiled_axes, inner, self._processor, weights, usual),
                    self._threads,
                )
                for name, inner in ways.items()
            }
        return prepared.found[key]

    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        body, vector_bytes = lowered.program.loop.body, self._processor.vector_bytes
        seconds = cpu_cost.ort_step_seconds(body, lowered.nodes, values, vector_bytes)
        why = "its products or convolutions are large, so ORT's own kernels should be faster"
        return seconds, why

    def surely_wins(self, lowered: Lowered, values: Values) -> bool:
        """ORT can win only by a product that uses each element of its factors many times."""
        for assign in program.assignments(lowered.program.loop.body):
            if assign.is_product:
                loads = (x for x in assign.value.nodes() if x.buffer is not None)
                axes = assign.axes + assign.reduce_axes
                uses = (
                    sym.product(a.extent for a in axes if a.symbol not in x.symbols) for x in loads
                )
                matrices = len(assign.reduce_axes) == 1
                if not matrices or min((value(n, values) for n in uses), default=0) > _FEW_USES:
                    return False
        return True


def _usual(size: int) -> int:
    """The one that is nearest, by ratio."""
    return min(_USUAL_SIZES, key=lambda usual: abs(math.log((size + 0.1) / usual)))
