"""What a back end is: given a lowered loop, it offers candidates, each with an estimate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .. import symbolic as sym
from .ir.program import STEP, Assign, Loop, NotFusable, Program, walk
from .ir.shapes import INNER, TYPICAL, Signature, Values, value
from .kernel import KernelSource

_SAMPLES = (1 << 14, 1024, 256, 64, 16, 8, 4, 2, 1)
_USUAL_STEPS, _USUAL_INNER = 1000, 8
_LONGEST_ESTIMATED = 1 << 24  # steps


class Slower(NotFusable):
    """The loop can be fused, but should be faster step by step."""


@dataclass(frozen=True, eq=False)
class Lowered:
    """A loop as a program, and the input shapes for which that is right."""

    program: Program
    signature: Signature
    nodes: int
    """How many ORT would run in one step."""

    def usual(self, size: int = TYPICAL) -> Values:
        """The sizes of a run in which each that is not fixed is `size`."""
        return dict.fromkeys(self.signature.symbols, size)

    def samples(self) -> list[Values]:
        """The sizes of some runs, the widest first. The steps are many in all."""
        steps = sym.symbols(self.program.loop.counter.extent)
        lengths = {symbol.name: _USUAL_STEPS for symbol in steps}
        wide = [name for name in self.signature.symbols if name not in lengths]
        return [{**self.usual(size), **lengths} for size in _SAMPLES[: None if wide else 1]]

    @cached_property
    def _lengths(self) -> set[str]:
        """The sizes that say how many steps there are, and nothing of a step's work."""
        loop = self.program.loop
        sizes = [n for size in loop.growing for n in (size.first, size.base, size.step)]
        for found in walk(loop.body):
            if isinstance(found, Assign | Loop):
                sizes.append(found.work if isinstance(found, Assign) else found.counter.extent)
        others = {symbol for size in sizes for symbol in sym.symbols(size)}
        return {symbol.name for symbol in sym.symbols(loop.counter.extent) - others}

    @cached_property
    def _widths(self) -> set[str]:
        """The sizes that are only ever factors of an extent, so that rounding empties no axis."""
        loop_program = self.program
        extents = {
            n for size in loop_program.loop.growing for n in (size.first, size.base, size.step)
        }
        for found in walk(loop_program.block):
            if isinstance(found, Assign):
                extents.update(axis.extent for axis in found.axes + found.reduce_axes)
            elif isinstance(found, Loop):
                extents.add(found.counter.extent)
        others = {s.name for n in extents if not sym.is_product(n) for s in sym.symbols(n)}
        return {*self.signature.symbols} - others

    def rounded(self, sizes: Values, *, widths: bool = True) -> Values:
        """So that most new shapes need no new estimates.

        A length goes up to a power of two, and a width to a number of three binary digits.
        """
        if widths:
            sizes = {name: _short(n) if name in self._widths else n for name, n in sizes.items()}
        if len(lengths := [name for name in self._lengths if sizes[name] > 2]) != 1:
            return sizes
        return {**sizes, lengths[0]: 1 << (sizes[lengths[0]] - 1).bit_length()}

    def for_estimates(self, sizes: Values, *, widths: bool = True) -> Values:
        """A run's sizes, with the whole run as one span."""
        steps = self.likely_steps(sizes := self.rounded(sizes, widths=widths))
        return self.for_span(sizes, 0, steps, (steps + 1) // 2)

    def likely_steps(self, sizes: Values) -> int:
        """A huge trip count stands for a loop that stops by itself."""
        count = value(self.program.loop.counter.extent, sizes)
        return max(count if count <= _LONGEST_ESTIMATED else TYPICAL, 1)

    def for_span(self, sizes: Values, first: int, last: int, step: int) -> Values:
        """Every symbol's value in a launch, and in one of its steps."""
        values = {**sizes, "first": first, "last": last, STEP: step, str(INNER): _USUAL_INNER}
        for size in self.program.loop.growing:
            values[size.symbol.name] = value(size.at(step), sizes)
            values[str(size.capacity)] = max(value(size.at(t), sizes) for t in (first, last))
        return values


def _short(size: int) -> int:
    shift = max(size.bit_length() - 3, 0)
    return -(-size >> shift) << shift


class Candidate(ABC):
    """One way to run a program, whatever its sizes. Only `kernels` writes any source."""

    name: str
    scope: str

    @abstractmethod
    def seconds(self, values: Values) -> float:
        """The estimated time of one step. Raises `NotFusable` for sizes that it cannot take."""

    @property
    @abstractmethod
    def kernels(self) -> Sequence[KernelSource]:
        """In the order of their launches."""

    @abstractmethod
    def __str__(self) -> str:
        """Its schedule, in words."""


class Backend(ABC):
    """It may keep what it has worked out for a `Lowered`."""

    alignment: int
    """That its kernels need of each input and output, in bytes."""

    @abstractmethod
    def candidates(
        self, lowered: Lowered, values: Values, constants: Set[int]
    ) -> dict[str, Candidate | str]:
        """By name; a reason stands for one that does not apply. `constants` numbers inputs."""

    @abstractmethod
    def step_by_step(self, lowered: Lowered, values: Values) -> tuple[float, str]:
        """The estimated time of a step on ORT's own kernels, and what could make that the less."""

    def surely_wins(self, lowered: Lowered, values: Values) -> bool:
        """True only if that is plain with no candidate worked out."""
        return False


class Offer(NamedTuple):
    name: str
    candidate: Candidate | None
    seconds: float
    refusal: str = ""


def offers(
    backend: Backend, lowered: Lowered, sizes: Values, constants: Set[int] = frozenset()
) -> list[Offer]:
    """The fastest first. Of equals, the one that the back end lists first."""
    values, found = lowered.for_estimates(sizes), []
    for name, candidate in backend.candidates(lowered, values, constants).items():
        try:
            if isinstance(candidate, str):
                raise NotFusable(candidate)
            found.append(Offer(name, candidate, candidate.seconds(values)))
        except NotFusable as reason:
            found.append(Offer(name, None, float("inf"), str(reason)))
    return sorted(found, key=lambda offer: offer.seconds)


def require_fit(
    backend: Backend, lowered: Lowered, sizes: Values, constants: Set[int], *, force: bool
) -> None:
    """Raises what `choose` would."""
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
    """With `force`, even where going step by step should be faster."""
    best, *_ = found = offers(backend, lowered, sizes, constants)
    if best.candidate is None:
        raise NotFusable("; ".join(dict.fromkeys(offer.refusal for offer in found)))
    if not force and backend.step_by_step(lowered, lowered.for_estimates(sizes))[0] < best.seconds:
        raise Slower(backend.step_by_step(lowered, lowered.for_estimates(sizes, widths=False))[1])
    return best.candidate
