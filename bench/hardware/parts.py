"""What to run on a GPU, the most valuable first. Each part is one command."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..fused import large
from ..kernels import cases

ROOT = Path(__file__).resolve().parents[2]
HANG_SECONDS = 60
"""A part that prints nothing for so long is taken to hang."""
HEADLINES = (8, 15, 16, 3, 22, 2)
"""The cases of `bench.fused` that come first: two LSTMs, Mamba twice, a decoder and a GRU."""

_CASES_IN_A_PART = 10
_FIRST_TESTS = {
    "schedules": ("fuse/test_schedules.py", "fuse/test_barriers.py", "fuse/test_divided_warps.py"),
    "random": ("fuse/test_random.py", "fuse/test_random_growth.py"),
    "copies": ("kernels/test_families.py",),
}
_SANITIZED = _FIRST_TESTS | {"scopes": ("fuse/test_scopes.py",)}


class Part(NamedTuple):
    name: str
    command: tuple[str, ...]
    shown: bool = False
    """Its output belongs in the report even if it passes."""


class Stage(NamedTuple):
    """Parts that run at the same time. One that measures times is alone."""

    parts: Sequence[Part]
    seconds: float
    """After so long they are stopped, and later stages have their turn."""


def selected(parts: Iterable[Part], words: Sequence[str]) -> list[Part]:
    """A word matches whole pieces of a name: `fused` is every such part, and `fused-1` is one."""
    return [part for part in parts if any(f"-{word}-" in f"-{part.name}-" for word in words)]


def stages(folder: Path, *, guest: bool, quick: bool = False) -> list[Stage]:
    """`guest` says whether ORT has its CUDA provider. Benchmarks save their data in `folder`."""
    plan = _Plan(folder, guest, quick)
    return [*plan.first_verdict(), plan.sanitizers(), *plan.rest()]


def _python(*words: object) -> tuple[str, ...]:
    return sys.executable, "-m", *map(str, words)


def _paths(files: Iterable[str]) -> list[str]:
    return [f"tests/{name}" for name in files]


@dataclass(frozen=True)
class _Plan:
    folder: Path
    guest: bool
    quick: bool

    def first_verdict(self) -> Iterator[Stage]:
        """Their limits add up to 8 minutes."""
        doctor = _python("ortgpu_helpers", "doctor", "--device", "cuda")
        yield Stage([Part("doctor", doctor, shown=True)], 45)
        tests = self._parallel_pytest(len(_FIRST_TESTS))
        yield Stage(
            [
                Part(name, (*tests, "-rfEp", *_paths(files)), shown=True)
                for name, files in _FIRST_TESTS.items()
            ],
            150,
        )
        prices = _python("bench.hardware.prices", *["--quick"] * self.quick)
        yield Stage([Part("prices", prices, shown=True)], 45)
        yield from (Stage([self._fused(number)], 40) for number in HEADLINES)

    def sanitizers(self) -> Stage:
        """Kernels run many times slower under them, so the sizes are small."""
        parts = []
        for tool in "memcheck", "racecheck", "synccheck":
            sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "9"
            sanitizer_options = "--report-api-errors", "no"  # Libraries try calls that may fail.
            for name, files in _SANITIZED.items():
                tests = *self._pytest(small=True), *_paths(files)
                parts.append(
                    Part(f"sanitizer-{tool}-{name}", (*sanitizer, *sanitizer_options, *tests))
                )
        return Stage(parts, 450)

    def rest(self) -> Iterator[Stage]:
        done = (f"--ignore={path}" for files in _FIRST_TESTS.values() for path in _paths(files))
        yield Stage([Part("other-tests", (*self._parallel_pytest(1), *done))], 420)
        demo = _python("ortgpu_helpers", "demo", "--device", "cuda")
        yield Stage([Part("demo", demo, shown=True)], 60)
        yield Stage([self._kernels("quick", "--quick")], 240)
        for number in range(len(large.cases(small=False))):
            if number not in HEADLINES:
                yield Stage([self._fused(number)], 120)
        names = [case.name for case in cases.load(cases.TINY if self.quick else cases.SUITE)]
        for k, first in enumerate(range(0, len(names), _CASES_IN_A_PART)):
            yield Stage([self._kernels(k, *names[first : first + _CASES_IN_A_PART])], 180)

    def _pytest(self, *, small: bool) -> tuple[str, ...]:
        marks = ["gpu", *["not guest"] * (not self.guest), *["not hardware"] * small]
        options = "-q", "--tb=short", "-p", "no:cacheprovider", *["--sizes=small"] * small
        return _python("pytest", *options, "--gpu", "-m", " and ".join(marks))

    def _parallel_pytest(self, sharers: int) -> tuple[str, ...]:
        """A test that hangs ends its worker, and another worker takes the tests that are left."""
        workers = max(len(os.sched_getaffinity(0)) // sharers, 1)
        hang = f"--hang-seconds={HANG_SECONDS - 10}"
        return *self._pytest(small=self.quick), f"--numprocesses={workers}", hang

    def _fused(self, number: int) -> Part:
        name = f"fused-{number}"
        options = "--number", number, "--json", self.folder / f"{name}.json"
        command = _python("bench.fused", "--device", "cuda", *options, *["--quick"] * self.quick)
        return Part(name, command, shown=True)

    def _kernels(self, suffix: object, *words: str) -> Part:
        name = f"kernels-{suffix}"
        options = "--compile-seconds", 10, "--output", self.folder / f"{name}.json"
        tiny = ["--tiny"] * self.quick
        command = _python("bench.kernels", "--device", "cuda", *options, *tiny, *words)
        return Part(name, command, shown=True)
