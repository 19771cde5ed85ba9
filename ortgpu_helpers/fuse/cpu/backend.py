"""Offers the candidates for a loop on the CPU, and estimates what ORT's kernels would take instead.

Candidates differ in where their vectors run. Take a state of shape [batch, 3], whose rows are
independent. "vectors inside rows" puts the 3 elements of one row into a vector. "vectors across
row axis 0" puts one element of each of 16 rows into it.
"""

import math
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from ... import symbolic as sym
from .. import cpu_cost
from ..backend import Backend, Candidate, Lowered
from ..ir import program
from ..ir.program import Assign, Axes, Program
from ..ir.shapes import INNER, KEEP, TYPICAL, Values, value
from ..kernel import KernelSource
from ..passes import rows
from ..passes.in_place import in_place
from ..passes.promote_float16 import promote_float16
from ..passes.resumable import resumable
from ..passes.tiling import TiledAxis
from .config import DEFAULT_CONFIG, TileConfig
from .processor import Processor
from .render import SCOPE, render
from .schedule import TileSchedule
from .tiles import tile_rows

# Uses of each element of a factor. Up to this, a product waits for memory in ORT as it does here.
_MAX_MEMORY_BOUND_REUSE = 4
# Code is tuned for the nearest of these sizes. Few enough that a loop is compiled only a few times.
_TUNING_SIZES = (1, 2, 4, 8, 16, 64, 1024)
_TUNING_INNER_ITERATIONS = 8  # assumed for an inner loop whose length depends on the data


@dataclass(eq=False)
class CpuCandidate(Candidate):
    """One schedule of a loop, which runs on up to so many `threads`."""

    name: str
    loop_program: Program = field(repr=False)
    """The program as it was lowered, which has the node's inputs and outputs."""
    schedule: TileSchedule = field(repr=False)
    threads: int
    scope = SCOPE

    @property
    def config(self) -> TileConfig:
        return self.schedule.config

    def seconds(self, values: Values) -> float:
        """Return the estimated time of a step on one thread.

        The threads are left out so that the same candidate wins, and gives the same results, on
        any number of them.
        """
        return self.schedule.sizer.cycles(values) / cpu_cost.HERTZ

    @cached_property
    def kernels(self) -> Sequence[KernelSource]:
        return render(self.loop_program, self.schedule, self.threads)

    def __str__(self) -> str:
        return str(self.schedule)


class _PreparedLoop:
    """The passes and analyses that all candidates of a loop share, and those candidates."""

    def __init__(self, original: Program) -> None:
        self.original = original
        self.all_rows = resumable(in_place(promote_float16(original), every_copy=True))
        self.row_axes: Axes = ()
        self.one_row = self.all_rows
        if not original.loop.growing:
            self.row_axes, self.one_row = rows.split(self.all_rows, leading_only=False)
        products = [a for a in program.assignments(original.loop.body) if a.is_product]
        self.factors = set(program.reads(products))
        self.width_names = _width_names(original)
        self.candidates: dict[Hashable, dict[str, Candidate | str]] = {}


class CpuBackend(Backend):
    """Writes C++ for one kind of `processor`, to run on up to so many `threads`.

    One that `is_hopeful` prices ORT at its worst, which suits a session that goes on to measure.
    """

    alignment = 1

    def __init__(
        self,
        processor: Processor,
        threads: int,
        config: TileConfig = DEFAULT_CONFIG,
        is_hopeful: bool = False,
    ) -> None:
        self._processor = processor
        self._threads = threads
        self._config = config
        self._is_hopeful = is_hopeful
        self._prepared = WeakKeyDictionary[Lowered, _PreparedLoop]()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the settings, and not what has been worked out from them."""
        return type(self), (self._processor, self._threads, self._config, self._is_hopeful)

    @property
    def identity(self) -> str:
        return repr(self.__reduce__()[1])

    def candidates(
        self, lowered: Lowered, values: Values, constants: Set[int]
    ) -> dict[str, Candidate | str]:
        """Return the candidates by name. Runs of similar sizes share them, and so their code."""
        if lowered not in self._prepared:
            self._prepared[lowered] = _PreparedLoop(lowered.program)
        prepared = self._prepared[lowered]
        widths = {name: _nearest_tuning_size(values[name]) for name in prepared.width_names}
        has_rows = all(value(axis.extent, values) != 0 for axis in prepared.row_axes)
        key = (*widths.values(), has_rows, frozenset(constants))
        if key not in prepared.candidates:
            tuning_sizes = dict.fromkeys([*values, str(KEEP)], TYPICAL)
            tuning_sizes[str(INNER)] = _TUNING_INNER_ITERATIONS
            tuning_sizes |= widths
            tiled_axes = tile_rows(prepared.row_axes, self._config) if has_rows else []
            prepared.candidates[key] = self._build(prepared, tiled_axes, constants, tuning_sizes)
        return prepared.candidates[key]

    def _build(
        self,
        prepared: _PreparedLoop,
        tiled_axes: list[TiledAxis],
        constants: Set[int],
        tuning_sizes: Values,
    ) -> dict[str, Candidate | str]:
        """Return a candidate with vectors inside rows, and one with them along each row axis."""
        original = prepared.original
        weights = {x for k, x in enumerate(original.inputs) if k in constants} & prepared.factors
        vector_axes: dict[str, TiledAxis | None] = {"vectors inside rows": None}
        for k, tiled in enumerate(tiled_axes):
            vector_axes[f"vectors across row axis {k}"] = tiled
        candidates: dict[str, Candidate | str] = {}
        for name, vector_axis in vector_axes.items():
            schedule = TileSchedule(
                prepared.one_row if tiled_axes else prepared.all_rows,
                tiled_axes,
                vector_axis,
                self._processor,
                self._config,
                weights,
                tuning_sizes,
            )
            candidates[name] = CpuCandidate(name, original, schedule, self._threads)
        return candidates

    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        body, vector_bytes = lowered.program.loop.body, self._processor.vector_bytes
        seconds = cpu_cost.ort_step_seconds(
            body, lowered.nodes, values, vector_bytes, at_worst=self._is_hopeful
        )
        why = "its tensors or its products are large, so ORT's own kernels should be faster"
        return seconds, why

    def surely_wins(self, lowered: Lowered, values: Values) -> bool:
        """Return whether the loop has no product that ORT's kernels could be faster at."""
        assigns = program.assignments(lowered.program.loop.body)
        return all(_is_memory_bound(a, values) for a in assigns if a.is_product)


def _is_memory_bound(product: Assign, values: Values) -> bool:
    """Return whether it is a matrix product that uses some factor's elements only a few times."""
    if len(product.reduce_axes) != 1:
        return False
    axes = product.axes + product.reduce_axes
    reuses = (
        sym.product(axis.extent for axis in axes if axis.symbol not in load.symbols)
        for load in product.value.nodes()
        if load.buffer is not None
    )
    return min((value(reuse, values) for reuse in reuses), default=0) <= _MAX_MEMORY_BOUND_REUSE


def _width_names(loop_program: Program) -> list[str]:
    """Return the names of the sizes that shape a step's work, and are the same in every step."""
    constant_sizes = {size.symbol for size in loop_program.loop.growing if size.step == 0}
    symbols = {
        symbol
        for assign in program.assignments(loop_program.loop.body)
        for extent in program.extents(assign.axes + assign.reduce_axes)
        for symbol in sym.symbols(extent)
    }
    return sorted({s.name for s in symbols if s.below is None or s in constant_sizes})


def _nearest_tuning_size(size: int) -> int:
    """Return the tuning size whose ratio to `size` is nearest to 1."""
    positive = size + 0.1  # A size of 0 has no logarithm.
    return min(_TUNING_SIZES, key=lambda tuning_size: abs(math.log(positive / tuning_size)))
