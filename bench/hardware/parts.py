"""What to run on a GPU, the most valuable first. Each part is one command, and is short."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..fused import large
from ..kernels import cases

ROOT = Path(__file__).resolve().parents[2]
_AREAS = ("device", "kernels", "ort", "fuse", "front")
_CASES_IN_A_PART = 10
_SANITIZED = {
    "kernels": ("tests/kernels/test_families.py",),
    "loops": ("tests/fuse/test_scopes.py", "tests/fuse/test_barriers.py"),
}


class Part(NamedTuple):
    name: str
    command: tuple[str, ...]
    shown: bool = False
    """Its output belongs in the report even if it passes."""
    fine: tuple[int, ...] = (0,)
    """Exit codes."""


def _python(*words: object) -> tuple[str, ...]:
    return sys.executable, "-m", *map(str, words)


def parts(folder: Path, *, guest: bool) -> Iterator[Part]:
    """`guest` says whether ORT has its CUDA provider. Benchmarks save their data in `folder`."""
    marks = "gpu" if guest else "gpu and not guest"
    pytest = _python("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--gpu", "-m", marks)
    yield Part("doctor", _python("ortgpu_helpers", "doctor", "--device", "cuda"), shown=True)
    yield Part("demo", _python("ortgpu_helpers", "demo", "--device", "cuda"), shown=True)
    for area in _AREAS:
        for path in sorted((ROOT / "tests" / area).glob("test_*.py")):
            name = f"tests-{area}-{path.stem.removeprefix('test_')}"
            yield Part(name, (*pytest, str(path.relative_to(ROOT))), fine=(0, 5))  # 5: it has none

    kernels = _python("bench.kernels", "--device", "cuda", "--compile-seconds", 60, "--output")
    yield Part("kernels-quick", (*kernels, str(folder / "kernels-quick.json"), "--quick"), True)
    for k in range(len(large.cases(small=False))):
        words = "--device", "cuda", "--number", k, "--json", folder / f"fused-{k}.json"
        yield Part(f"fused-{k}", _python("bench.fused", *words), shown=True)
    names = [case.name for case in cases.load(cases.SUITE)]
    for k, first in enumerate(range(0, len(names), _CASES_IN_A_PART)):
        some = names[first : first + _CASES_IN_A_PART]
        yield Part(f"kernels-{k}", (*kernels, str(folder / f"kernels-{k}.json"), *some), True)

    for tool in "memcheck", "racecheck", "synccheck":
        sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "9"
        for name, files in _SANITIZED.items():
            yield Part(f"{tool}-{name}", (*sanitizer, *pytest, *files))
    yield Part("prices", _python("bench.hardware.prices"), shown=True)
