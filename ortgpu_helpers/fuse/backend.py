"""Defines what a back end must provide, and chooses the fastest way to run a lowered loop.

A *back end* writes kernels for one kind of device. It takes a `Lowered` loop, and gives several
*candidates*, each of which is one way to run that loop. `offers` estimates each candidate for the
sizes of one run. `choose` takes the fastest, unless ONNX Runtime (ORT) should be faster still by
running the loop *step by step*, with a kernel for each node.

Two kinds of mapping from a symbol's name to a number appear here:

- `sizes` has only the symbols of the inputs' shapes, such as `n0`.
- `values` also has those of one launch and one of its steps. `Lowered.for_span` adds them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .. import symbolic as sym
from ..symbolic import Int
from .ir.program import STEP, Assign, Loop, NotFusable, Program, all_axes, extents, walk
from .ir.shapes import FIRST, INNER, LAST, TYPICAL, Signature, Values, value
from .kernel import KernelSource

# Elements. With no run to ask, free sizes are tried at each of these, from a full card down to 1.
_SAMPLE_SIZES = (1 << 14, 1024, 256, 64, 16, 8, 4, 2, 1)
_SAMPLE_STEPS = 1000  # of such a run: enough that the cost of starting it hardly counts
_ASSUMED_INNER_ITERATIONS = 8  # of an inner loop whose trip count comes from the data
_MAX_LIKELY_STEPS = 1 << 24  # A larger trip count is taken to mean "until the condition fails".
_WIDTH_BITS = 3  # The binary digits of a width that rounding keeps. It adds less than a quarter.
_MAX_UNROUNDED_LENGTH = 2  # steps. Rounding to a power of two changes no length from 1 to this.


class Slower(NotFusable):
    """The loop can be fused, but should be faster step by step."""


@dataclass(frozen=True, eq=False)
class Lowered:
    """A loop as a program, with the input shapes for which that program is right."""

    program: Program
    signature: Signature
    nodes: int
    """The number of nodes that ORT would run in one step."""

    def usual(self, size: int = TYPICAL) -> Values:
        """Return the sizes of a run in which every free size is `size`."""
        return dict.fromkeys(self.signature.symbols, size)

    def samples(self) -> list[Values]:
        """Return the sizes of some runs of many steps, from the largest tensors to the smallest."""
        in_trip_count = sym.symbols(self.program.loop.counter.extent)
        lengths = {symbol.name: _SAMPLE_STEPS for symbol in in_trip_count}
        if all(name in lengths for name in self.signature.symbols):
            return [lengths]
        return [{**self.usual(size), **lengths} for size in _SAMPLE_SIZES]

    def _growth_formulas(self) -> list[Int]:
        """Return the formulas that say where each growing size starts, and how it rises."""
        growing = self.program.loop.growing
        return [formula for size in growing for formula in (size.first, size.base, size.step)]

    @cached_property
    def _lengths(self) -> set[str]:
        """The names of the sizes that set the number of steps, and nothing of a step's work."""
        loop = self.program.loop
        step_formulas = self._growth_formulas()
        for statement in walk(loop.body):
            if isinstance(statement, Assign):
                step_formulas.append(statement.work)
            elif isinstance(statement, Loop):
                step_formulas.append(statement.counter.extent)
        in_a_step = {symbol for formula in step_formulas for symbol in sym.symbols(formula)}
        return {symbol.name for symbol in sym.symbols(loop.counter.extent) - in_a_step}

    @cached_property
    def _widths(self) -> set[str]:
        """The names of the sizes that are only ever factors of an extent.

        Rounding another size could empty an axis, such as one of extent `n0 - n1`.
        """
        formulas = set(self._growth_formulas())
        for statement in walk(self.program.block):
            if isinstance(statement, Assign):
                formulas.update(extents(all_axes(statement)))
            elif isinstance(statement, Loop):
                formulas.add(statement.counter.extent)
        widths = set(self.signature.symbols)
        for formula in formulas:
            if not sym.is_product(formula):
                widths -= {symbol.name for symbol in sym.symbols(formula)}
        return widths

    def rounded(self, sizes: Values, *, widths: bool = True) -> Values:
        """Return a run's sizes rounded up, so that similar runs can share their estimates.

        With `widths`, each size in `_widths` keeps three binary digits. The size in `_lengths` goes
        up to a power of two, but if there are several they stay, as the steps may be a difference.
        """
        result = dict(sizes)
        if widths:
            for name in self._widths & result.keys():
                result[name] = _round_up_width(result[name])
        lengths = [name for name in self._lengths if result[name] > _MAX_UNROUNDED_LENGTH]
        if len(lengths) == 1:
            (name,) = lengths
            result[name] = 1 << (result[name] - 1).bit_length()
        return result

    def for_estimates(self, sizes: Values, *, widths: bool = True) -> Values:
        """Return the values for the middle step of a rounded run, which is taken as one launch."""
        rounded = self.rounded(sizes, widths=widths)
        steps = self.likely_steps(rounded)
        return self.for_span(rounded, 0, steps, (steps + 1) // 2)

    def likely_steps(self, sizes: Values) -> int:
        """Return the number of steps to expect of a run, which is at least 1."""
        trip_count = value(self.program.loop.counter.extent, sizes)
        if trip_count > _MAX_LIKELY_STEPS:
            return TYPICAL
        return max(trip_count, 1)

    def for_span(self, sizes: Values, first: int, last: int, step: int) -> Values:
        """Return every symbol's value in one `step` of a launch that runs `range(first, last)`."""
        values = {**sizes, str(FIRST): first, str(LAST): last, STEP: step}
        values[str(INNER)] = _ASSUMED_INNER_ITERATIONS
        for size in self.program.loop.growing:
            values[size.symbol.name] = value(size.at(step), sizes)
            values[str(size.capacity)] = max(value(size.at(t), sizes) for t in (first, last))
        return values


def _round_up_width(size: int) -> int:
    """Return the least number from `size` up that has only zeros after its leading digits."""
    unit = 1 << max(size.bit_length() - _WIDTH_BITS, 0)
    return (size + unit - 1) // unit * unit


class Candidate(ABC):
    """One way to run a program, whatever its sizes. It writes no source until `kernels` is read."""

    name: str
    """The name under which the back end offers it."""
    scope: str
    """The word by which reports say what shares a row's work, such as "thread" or "grid"."""

    @abstractmethod
    def seconds(self, values: Values) -> float:
        """Return the estimated time of one step. Raise `NotFusable` if it cannot take the sizes."""

    @property
    @abstractmethod
    def kernels(self) -> Sequence[KernelSource]:
        """The source of its kernels, in the order in which they are launched."""

    @abstractmethod
    def __str__(self) -> str:
        """Return its schedule in words."""


class Backend(ABC):
    """Offers the candidates for one kind of device. It may cache its work on each `Lowered`."""

    alignment: int
    """The alignment, in bytes, that its kernels need of each input and output."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """All the settings on which its candidates and its estimates depend, for a cache's keys."""

    @abstractmethod
    def candidates(
        self, lowered: Lowered, values: Values, constants: Set[int]
    ) -> dict[str, Candidate | str]:
        """Return, by name, each candidate or the reason why it does not apply to this loop.

        `constants` has the positions of the inputs that are the same in every run.
        """

    @abstractmethod
    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        """Return the estimated seconds of a step on ORT's own kernels, and a message.

        The message tells the user why the loop is not fused, should ORT be the faster.
        """

    def surely_wins(self, lowered: Lowered, values: Values) -> bool:
        """Return True only if a quick test shows that fusing beats running step by step."""
        return False


class Offer(NamedTuple):
    """A candidate with its estimate for one step, or else the reason why it does not apply."""

    name: str
    candidate: Candidate | None
    seconds: float
    """It is infinite if there is no candidate."""
    refusal: str = ""


def _offer(name: str, candidate: Candidate | str, values: Values) -> Offer:
    """Return the offer for one entry of `Backend.candidates`."""
    if isinstance(candidate, str):
        return Offer(name, None, float("inf"), candidate)
    try:
        return Offer(name, candidate, candidate.seconds(values))
    except NotFusable as reason:
        return Offer(name, None, float("inf"), str(reason))


def offers(
    backend: Backend, lowered: Lowered, sizes: Values, constants: Set[int] = frozenset()
) -> list[Offer]:
    """Return every offer for a run, the fastest first. Equal ones keep the back end's order."""
    values = lowered.for_estimates(sizes)
    candidates = backend.candidates(lowered, values, constants)
    unordered = (_offer(name, candidate, values) for name, candidate in candidates.items())
    return sorted(unordered, key=lambda offer: offer.seconds)


def require_fit(
    backend: Backend, lowered: Lowered, sizes: Values, constants: Set[int], *, force: bool
) -> None:
    """Raise what `choose` would raise, but build no candidate if the back end `surely_wins`."""
    if not backend.surely_wins(lowered, lowered.for_estimates(sizes)):
        choose(backend, lowered, sizes, constants, force=force)


def choose(
    backend: Backend,
    lowered: Lowered,
    sizes: Values,
    constants: Set[int] = frozenset(),
    *,
    force: bool = False,
) -> Candidate:
    """Return the fastest candidate for a run, or raise `NotFusable` if none applies.

    Unless `force` is set, raise `Slower` if running step by step should be faster.
    """
    ranked = offers(backend, lowered, sizes, constants)
    best = ranked[0]
    if best.candidate is None:
        reasons = dict.fromkeys(offer.refusal for offer in ranked)
        raise NotFusable("; ".join(reasons))
    if force:
        return best.candidate
    ort_seconds, _ = backend.step_by_step(lowered, lowered.for_estimates(sizes))
    if ort_seconds < best.seconds:
        # The message may quote sizes, so it is made from the run's own widths.
        _, message = backend.step_by_step(lowered, lowered.for_estimates(sizes, widths=False))
        raise Slower(message)
    return best.candidate
