"""Lists what to run on a GPU, the most valuable first.

A part is one command. A stage is a group of parts that run at the same time, under one time limit.
`runner` takes the stages from here and runs them.
"""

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

_CASES_IN_A_PART = 10  # of `bench.kernels`, so that a failure or a time limit loses only a few
_TEST_HANG_SECONDS = HANG_SECONDS - 10  # A test must be ended before its whole part is.
_COMPILE_SECONDS = 10  # the most that `torch.compile`, a peer, gets for one case
_FIRST_TESTS = {
    "schedules": ("fuse/test_schedules.py", "fuse/test_barriers.py", "fuse/test_divided_warps.py"),
    "random": ("fuse/test_random.py", "fuse/test_random_growth.py"),
    "copies": ("kernels/test_families.py",),
}
_SANITIZED = _FIRST_TESTS | {"scopes": ("fuse/test_scopes.py",)}


class Part(NamedTuple):
    """One command, which is one row of the report."""

    name: str
    command: tuple[str, ...]
    shown: bool = False
    """Whether its output belongs in the report even if it passes."""


class Stage(NamedTuple):
    """Parts that run at the same time. A part that measures times has a stage to itself."""

    parts: Sequence[Part]
    seconds: float
    """The time after which its parts are stopped, so that later stages get to run."""


def selected(parts: Iterable[Part], words: Sequence[str]) -> list[Part]:
    """Return the parts that any of the words names.

    A word must match between hyphens, so `fused` selects `fused-12`, but `fused-1` does not.
    """
    return [part for part in parts if any(f"-{word}-" in f"-{part.name}-" for word in words)]


def stages(folder: Path, *, guest: bool, quick: bool = False) -> list[Stage]:
    """Return all stages, in order.

    `guest` says whether ONNX Runtime has its CUDA provider. Benchmarks save their data in `folder`.
    """
    plan = _Plan(folder, guest, quick)
    return [*plan.first_verdict(), plan.sanitizers(), *plan.rest()]


def _python(*words: object) -> tuple[str, ...]:
    """Return the command that runs a module with these arguments."""
    return sys.executable, "-m", *map(str, words)


def _paths(files: Iterable[str]) -> list[str]:
    return [f"tests/{name}" for name in files]


@dataclass(frozen=True)
class _Plan:
    """Builds the stages for one machine."""

    folder: Path
    guest: bool
    quick: bool

    def first_verdict(self) -> Iterator[Stage]:
        """Yield the stages that say whether we are right and fast. Their limits total 8 minutes."""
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
        prices = _python("bench.hardware.prices", *self._if_quick("--quick"))
        yield Stage([Part("prices", prices, shown=True)], 45)
        yield from (Stage([self._fused(number)], 40) for number in HEADLINES)

    def sanitizers(self) -> Stage:
        """Return the tests under compute-sanitizer, at small sizes, as it slows kernels down."""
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
        """Yield the remaining tests, and then the full benchmarks."""
        ignored = (f"--ignore={path}" for files in _FIRST_TESTS.values() for path in _paths(files))
        yield Stage([Part("other-tests", (*self._parallel_pytest(1), *ignored))], 420)
        demo = _python("ortgpu_helpers", "demo", "--device", "cuda")
        yield Stage([Part("demo", demo, shown=True)], 60)
        yield Stage([self._kernels("quick", "--quick")], 240)
        for number in range(len(large.cases(small=False))):
            if number not in HEADLINES:
                yield Stage([self._fused(number)], 120)
        names = [case.name for case in cases.load(cases.TINY if self.quick else cases.SUITE)]
        for k, first in enumerate(range(0, len(names), _CASES_IN_A_PART)):
            yield Stage([self._kernels(k, *names[first : first + _CASES_IN_A_PART])], 180)

    def _if_quick(self, option: str) -> list[str]:
        return [option] if self.quick else []

    def _pytest(self, *, small: bool) -> tuple[str, ...]:
        """Return the command that runs the GPU tests that this machine can run."""
        marks = ["gpu"]
        options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
        if not self.guest:
            marks.append("not guest")
        if small:
            marks.append("not hardware")
            options.append("--sizes=small")
        return _python("pytest", *options, "--gpu", "-m", " and ".join(marks))

    def _parallel_pytest(self, parts_in_stage: int) -> tuple[str, ...]:
        """Return such a command that uses its share of the cores.

        A test that hangs ends its worker, and another worker takes the tests that are left.
        """
        workers = max(len(os.sched_getaffinity(0)) // parts_in_stage, 1)
        options = f"--numprocesses={workers}", f"--hang-seconds={_TEST_HANG_SECONDS}"
        return *self._pytest(small=self.quick), *options

    def _fused(self, number: int) -> Part:
        """Return the part that times one case of `bench.fused`."""
        name = f"fused-{number}"
        options = "--number", number, "--json", self.folder / f"{name}.json"
        command = _python("bench.fused", "--device", "cuda", *options, *self._if_quick("--quick"))
        return Part(name, command, shown=True)

    def _kernels(self, suffix: object, *words: str) -> Part:
        """Return a part that runs `bench.kernels` with these further arguments."""
        name = f"kernels-{suffix}"
        options = "--compile-seconds", _COMPILE_SECONDS, "--output", self.folder / f"{name}.json"
        sizes = self._if_quick("--tiny")
        command = _python("bench.kernels", "--device", "cuda", *options, *sizes, *words)
        return Part(name, command, shown=True)
